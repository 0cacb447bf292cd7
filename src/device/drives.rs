//! A shard's open drives: the choice of backend, and a queue to them for each thread.

use std::path::PathBuf;
use std::sync::Arc;

use super::kernel::{KernelDrive, identity};
use super::locate::{Location, locate};
use super::spdk::{self, SpdkDevice, SpdkDrive};
use super::sync::SyncDevice;
use super::uring::{self, UringDevice};
use super::{Blocking, Device, DeviceError, DriveId};
use crate::config::{Backend, Config, DriveName, Pages, UringConfig};
use crate::limits::MAX_RECORD;
use crate::memory::{Arena, Region};

pub struct Drives {
    names: Vec<DriveName>,
    handles: Handles,
}

enum Handles {
    Spdk(Vec<Arc<SpdkDrive>>),
    Uring(Vec<Arc<KernelDrive>>, UringConfig),
    Sync(Vec<Arc<KernelDrive>>),
}

impl Drives {
    /// Opens and locks every drive. What `auto` had to settle for is added to `notes`.
    pub fn open(config: &Config, names: &[DriveName], notes: &mut Vec<String>) -> Result<Self, DeviceError> {
        let locations = names.iter().map(locate).collect::<Result<Vec<_>, _>>()?;
        // A serial number that the kernel does not know may just be a missing drive.
        let is_kernel = |location: &Location| matches!(location, Location::Kernel(_));
        let backend = match config.backend {
            Backend::Auto if !locations.iter().any(is_kernel) => Backend::Spdk,
            Backend::Auto => match uring::probe() {
                Ok(()) => Backend::Uring,
                Err(error) => {
                    notes.push(format!("fell back to the sync backend: {error}"));
                    Backend::Sync
                }
            },
            Backend::Uring => uring::probe().map(|()| Backend::Uring)?,
            explicit => explicit,
        };
        let mut placed = names.iter().zip(&locations);
        if let Some((drive, location)) = placed.find(|(_, at)| is_kernel(at) == (backend == Backend::Spdk)) {
            return Err(wrong_driver(drive, location, backend));
        }
        let handles = match backend {
            Backend::Spdk => Handles::Spdk(spdk::open(&config.spdk, names, &locations)?),
            Backend::Sync => Handles::Sync(open_kernel(names, locations, notes)?),
            _ => Handles::Uring(open_kernel(names, locations, notes)?, config.uring.clone()),
        };
        Ok(Self { names: names.to_vec(), handles })
    }

    pub fn backend(&self) -> Backend {
        match self.handles {
            Handles::Spdk(_) => Backend::Spdk,
            Handles::Uring(..) => Backend::Uring,
            Handles::Sync(_) => Backend::Sync,
        }
    }

    pub fn names(&self) -> &[DriveName] {
        &self.names
    }

    /// Opens the calling thread's queues to all drives, and registers `arena` with the backend.
    pub fn device(&self, arena: &Arena, notes: &mut Vec<String>) -> Result<Box<dyn Device>, DeviceError> {
        Ok(match &self.handles {
            Handles::Spdk(drives) => Box::new(SpdkDevice::open(drives, arena)?),
            Handles::Uring(drives, config) => Box::new(UringDevice::open(drives, arena, config, notes)?),
            Handles::Sync(drives) => Box::new(SyncDevice::new(drives.clone())),
        })
    }

    /// Opens one drive for the calling thread to block on.
    pub fn disk(&self, drive: DriveId) -> Result<Blocking, DeviceError> {
        let arena = |pages| Region::map(MAX_RECORD, pages, None, &mut Vec::new()).map(Arena::new);
        Ok(match &self.handles {
            Handles::Spdk(drives) => {
                let arena = arena(Pages::Auto)?;
                let device = SpdkDevice::open(&drives[drive.0..=drive.0], &arena)?;
                Blocking::new(Box::new(device), arena, drives[drive.0].pages)
            }
            Handles::Uring(drives, _) | Handles::Sync(drives) => {
                let device = SyncDevice::new(drives[drive.0..=drive.0].to_vec());
                Blocking::new(Box::new(device), arena(Pages::Small)?, drives[drive.0].pages)
            }
        })
    }
}

fn open_kernel(
    names: &[DriveName],
    locations: Vec<Location>,
    notes: &mut Vec<String>,
) -> Result<Vec<Arc<KernelDrive>>, DeviceError> {
    let path = |location| if let Location::Kernel(path) = location { Some(path) } else { None };
    let paths: Vec<PathBuf> = locations.into_iter().filter_map(path).collect();
    let identities: Vec<_> = paths.iter().map(|path| identity(path)).collect();
    let open = |(index, name): (usize, &DriveName)| {
        let own = identities[index];
        if let Some(first) = identities[..index].iter().position(|&other| own.is_some() && other == own) {
            return Err(DeviceError::Twice(names[first].to_string(), name.to_string()));
        }
        KernelDrive::open(name, &paths[index], &paths, notes).map(Arc::new)
    };
    names.iter().enumerate().map(open).collect()
}

fn wrong_driver(drive: &DriveName, location: &Location, backend: Backend) -> DeviceError {
    let rebind = "bind all of the drives to nvme, or all to vfio-pci for the spdk backend";
    let (found, fix) = match (drive, location) {
        (DriveName::Path(_), _) => {
            ("is a path", "name an NVMe drive by pci: or serial:, or set backend = \"uring\"")
        }
        (_, Location::Fabric) => {
            ("is an NVMe-oF target", "use it with backend = \"spdk\" and no kernel drives")
        }
        (_, Location::Kernel(_)) => ("is bound to the kernel's driver", rebind),
        (DriveName::Serial { .. }, _) => ("is missing or bound to vfio-pci", rebind),
        _ => ("is bound to vfio-pci", rebind),
    };
    DeviceError::WrongDriver { drive: drive.clone(), found: found.to_owned(), backend, fix }
}
