//! A shard's open drives: the choice of backend, and a queue to them for each thread.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use crate::discard::Discarding;
use crate::kernel::{Access, KernelDrive, identity};
use crate::locate::{Location, kernel_path, locate};
use crate::open::{Handle, OpenDrive};
use crate::passthru::PassthruDevice;
use crate::spdk::Attacher;
use crate::spdk_device::SpdkDevice;
use crate::sync::SyncDevice;
use crate::uring::UringDevice;
use crate::{BlankCheck, Blocking, Device, DeviceConfig, DeviceError, DriveId, DriveName, UringConfig, ring};
use nvmerail_proto::config::{Backend, Pages, Switch};
use nvmerail_proto::limits::{MAX_MOUNTS, MAX_RECORD, narrow};
use nvmerail_proto::os_error::check_descriptors;
use nvmerail_sys::host::topology::Attachment;
use nvmerail_sys::memory::{Arena, Region};

/// What the shards of a node share. Two of them may have namespaces of one controller.
struct Pool {
    attacher: Mutex<Attacher>,
    /// By shard and id. `None` is a drive that is absent or has been released.
    open: Mutex<Vec<Vec<Option<OpenDrive>>>>,
    /// Gives each drive's name the holder that reserves it.
    holders: RandomState,
}

impl Pool {
    fn reserve(&self, drive: &OpenDrive, access: Access) -> Result<Option<String>, DeviceError> {
        drive.reserve(narrow(self.holders.hash_one(drive.name()) >> 32), access)
    }

    /// All at once, since a controller may take seconds to shut down.
    fn close(&self) {
        let open = Vec::from_iter(self.open.lock().iter_mut().flatten().filter_map(Option::take));
        std::thread::scope(|scope| {
            for drive in open {
                // With no thread to be had, the drive closes here.
                let _ =
                    std::thread::Builder::new().name("close".to_owned()).spawn_scoped(scope, || drop(drive));
            }
        });
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.close();
    }
}

pub struct Drives {
    pool: Arc<Pool>,
    shard: usize,
    backend: Backend,
    access: Access,
    uring: UringConfig,
    io_timeout: Duration,
    is_polled: AtomicBool,
}

pub type Absences = Vec<(DriveId, DeviceError)>;

impl Drives {
    /// Opens and locks every one of `names`. What `auto` had to settle for is added to `notes`.
    pub fn open(
        config: &DeviceConfig,
        names: &[DriveName],
        notes: &mut Vec<String>,
    ) -> Result<Self, DeviceError> {
        let (drives, absences) = Self::open_present(config, &[names], Access::Write, notes)?.remove(0);
        absences.into_iter().next().map_or(Ok(drives), |(_, error)| Err(error))
    }

    /// Opens the drives of several shards, with one backend. One that may be dead or pulled is only reported.
    pub fn open_present(
        config: &DeviceConfig,
        shards: &[&[DriveName]],
        access: Access,
        notes: &mut Vec<String>,
    ) -> Result<Vec<(Self, Absences)>, DeviceError> {
        check_descriptors().map_err(DeviceError::NoDescriptor)?;
        let ours = shards.concat();
        let locations: Vec<_> = ours.iter().filter_map(|name| locate(name).ok()).collect();
        let needs_pci = locations.iter().any(|at| matches!(at, Location::Vfio(_)));
        let backend = choose_backend(config.backend, &locations, notes)?;
        let pool = Arc::new(Pool {
            attacher: Mutex::new(Attacher::new(config, needs_pci)),
            open: Mutex::new(vec![Vec::new(); shards.len()]),
            holders: RandomState::new(),
        });
        let open_shard = |(shard, names): (usize, &&[DriveName])| {
            let drives = Self {
                pool: Arc::clone(&pool),
                shard,
                backend,
                access,
                uring: config.uring.clone(),
                io_timeout: config.io_timeout_on(backend),
                is_polled: AtomicBool::new(false),
            };
            let mut absences = Vec::new();
            for (index, name) in names.iter().enumerate() {
                let opened = drives.open_unreserved(name, &ours, notes);
                drives.table().push(opened.as_ref().ok().cloned());
                match opened {
                    Err(error) if error.is_absence() => absences.push((DriveId(index), error)),
                    other => drop(other?),
                }
            }
            Ok((drives, absences))
        };
        let mut opened =
            shards.iter().enumerate().map(open_shard).collect::<Result<Vec<_>, DeviceError>>()?;
        Self::reserve_all(&mut opened, notes).map(|()| opened)
    }

    /// All at once, since after a crash each waits for its old reservation to expire.
    fn reserve_all(shards: &mut [(Self, Absences)], notes: &mut Vec<String>) -> Result<(), DeviceError> {
        std::thread::scope(|scope| {
            let mut reserving = Vec::new();
            for (shard, (drives, _)) in shards.iter().enumerate() {
                for (id, drive) in drives.held().into_iter().filter(|(_, drive)| drive.is_on_a_fabric()) {
                    let (pool, access) = (Arc::clone(&drives.pool), drives.access);
                    let thread =
                        std::thread::Builder::new().spawn_scoped(scope, move || pool.reserve(&drive, access));
                    reserving.push((shard, id, thread.map_err(DeviceError::Thread)?));
                }
            }
            for (shard, id, thread) in reserving {
                let (drives, absences) = &mut shards[shard];
                match thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)) {
                    Err(error) if error.is_absence() => {
                        drives.retain(|other| other != id);
                        absences.push((id, error));
                    }
                    other => notes.extend(other?),
                }
            }
            Ok(())
        })
    }

    fn table(&self) -> MappedMutexGuard<'_, Vec<Option<OpenDrive>>> {
        MutexGuard::map(self.pool.open.lock(), |shards| &mut shards[self.shard])
    }

    /// Opens a drive that is not open yet. `ours` lists all of the node's drives.
    pub fn open_one(
        &self,
        name: &DriveName,
        ours: &[DriveName],
        notes: &mut Vec<String>,
    ) -> Result<OpenDrive, DeviceError> {
        let drive = self.open_unreserved(name, ours, notes)?;
        if drive.is_on_a_fabric() {
            notes.extend(self.pool.reserve(&drive, self.access)?);
        }
        Ok(drive)
    }

    fn open_unreserved(
        &self,
        name: &DriveName,
        ours: &[DriveName],
        notes: &mut Vec<String>,
    ) -> Result<OpenDrive, DeviceError> {
        let outcome = self.open_unchecked(name, ours, notes);
        // With no descriptors left, sysfs reads fail, and the drive would seem missing or to have no limits.
        check_descriptors().map_err(DeviceError::NoDescriptor).and(outcome)
    }

    fn open_unchecked(
        &self,
        name: &DriveName,
        ours: &[DriveName],
        notes: &mut Vec<String>,
    ) -> Result<OpenDrive, DeviceError> {
        if self.table().len() == MAX_MOUNTS {
            return Err(DeviceError::TooManyMounts);
        }
        // No handle is kept meanwhile, since that would hold a failed drive open.
        let name_if_open = |is_it: &dyn Fn(&OpenDrive) -> bool| {
            self.pool
                .open
                .lock()
                .iter()
                .flatten()
                .flatten()
                .find(|other| is_it(other))
                .map(|it| it.name().clone())
        };
        let twice = |first: DriveName| Err(DeviceError::Twice(first.to_string(), name.to_string()));
        match (locate(name)?, self.backend) {
            (location @ (Location::Vfio(_) | Location::Fabric), Backend::Spdk) => {
                let drive = self.pool.attacher.lock().open(name, &location)?;
                match name_if_open(&|other| other.spdk().is_same(&drive)) {
                    Some(first) => twice(first),
                    None => Ok(OpenDrive(Handle::Spdk(Arc::new(drive)))),
                }
            }
            (Location::Kernel(path), Backend::Uring | Backend::Passthru | Backend::Sync) => {
                let own = identity(&path);
                if let Some(first) = name_if_open(&|other| own.is_some() && other.kernel().identity == own) {
                    return twice(first);
                }
                // A replacement may be newer than the caller's list.
                let open = Vec::from_iter(
                    self.pool.open.lock().iter().flatten().flatten().map(|it| it.name().clone()),
                );
                let ours: Vec<_> = ours.iter().chain(&open).filter_map(kernel_path).collect();
                let mut drive = KernelDrive::open(name, &path, &ours, self.access, notes)?;
                if self.backend == Backend::Passthru {
                    drive.open_command_path(self.access)?;
                }
                if self.is_polled.load(Ordering::Relaxed) && !drive.has_poll_queues {
                    return Err(DeviceError::NoPolling(name.clone()));
                }
                Ok(OpenDrive(Handle::Kernel(Arc::new(drive))))
            }
            (location, backend) => Err(wrong_driver(name, &location, backend)),
        }
    }

    /// Gives a drive from [`open_one`](Self::open_one) the next id.
    pub fn add(&self, drive: OpenDrive) -> Result<DriveId, DeviceError> {
        let mut open = self.table();
        if open.len() == MAX_MOUNTS {
            return Err(DeviceError::TooManyMounts);
        }
        open.push(Some(drive));
        Ok(DriveId(open.len() - 1))
    }

    /// Hands out every drive that `is_wanted` refuses. Each closes once that handle and its queues are gone.
    pub fn retain(&self, is_wanted: impl Fn(DriveId) -> bool) -> Vec<(DriveId, OpenDrive)> {
        let mut open = self.table();
        let unwanted = (0..open.len()).map(DriveId).filter(|&id| !is_wanted(id));
        unwanted.filter_map(|id| Some((id, open[id.0].take()?))).collect()
    }

    /// Closes the drives of all shards of the node.
    pub fn close_all(&self) {
        self.pool.close();
    }

    /// The drives that must not be used any more although they answer, each with the reason.
    pub fn losses(&self) -> Vec<(DriveId, &'static str)> {
        self.held().into_iter().filter_map(|(id, drive)| Some((id, drive.loss()?))).collect()
    }

    /// Where on the machine each open drive is.
    pub fn attachments(&self) -> Vec<(DriveName, Attachment)> {
        let locate = |(_, drive): (_, OpenDrive)| Some((drive.name().clone(), drive.attachment()?));
        self.held().into_iter().filter_map(locate).collect()
    }

    pub fn held(&self) -> Vec<(DriveId, OpenDrive)> {
        let open = self.table();
        open.iter().enumerate().filter_map(|(index, drive)| Some((DriveId(index), drive.clone()?))).collect()
    }

    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// With `auto` worked out.
    pub fn io_timeout(&self) -> Duration {
        self.io_timeout
    }

    /// Opens the calling thread's queues to all drives, and registers `arena` with the backend.
    pub fn device(&self, arena: &Arena, notes: &mut Vec<String>) -> Result<Box<dyn Device>, DeviceError> {
        self.device_polled_from(None, arena, notes)
    }

    /// With the CPU for an SQPOLL thread, which otherwise gets those of the calling thread.
    pub fn device_polled_from(
        &self,
        sqpoll_cpu: Option<usize>,
        arena: &Arena,
        notes: &mut Vec<String>,
    ) -> Result<Box<dyn Device>, DeviceError> {
        self.device_for(&self.held(), arena, &UringConfig { sqpoll_cpu, ..self.uring }, notes)
    }

    fn device_for(
        &self,
        drives: &[(DriveId, OpenDrive)],
        arena: &Arena,
        uring: &UringConfig,
        notes: &mut Vec<String>,
    ) -> Result<Box<dyn Device>, DeviceError> {
        fn attach_all<D: Device>(mut device: D, drives: &[(DriveId, OpenDrive)]) -> Result<D, DeviceError> {
            drives.iter().try_for_each(|(id, drive)| device.attach(*id, drive.open_queue()?)).map(|()| device)
        }
        Ok(match self.backend {
            Backend::Spdk => {
                let environment = self.pool.attacher.lock().start()?;
                Box::new(attach_all(SpdkDevice::new(environment, arena)?, drives)?)
            }
            Backend::Sync => Box::new(Discarding::new(attach_all(SyncDevice::new(), drives)?, drives)?),
            Backend::Passthru => {
                let device = PassthruDevice::open(drives, arena, uring, notes)?;
                self.is_polled.fetch_or(device.is_polled(), Ordering::Relaxed);
                Box::new(Discarding::new(device, drives)?)
            }
            _ => {
                let device = UringDevice::open(drives, arena, uring, notes)?;
                self.is_polled.fetch_or(device.is_polled(), Ordering::Relaxed);
                Box::new(Discarding::new(device, drives)?)
            }
        })
    }

    /// Opens one of the open drives for the calling thread to block on.
    pub fn disk(&self, id: DriveId) -> Result<Blocking, DeviceError> {
        let drive = self.table()[id.0].clone();
        self.disk_of(&drive.expect("only an open drive is asked for"))
    }

    pub fn disk_of(&self, drive: &OpenDrive) -> Result<Blocking, DeviceError> {
        let (device, arena) = self.plain_device(drive, 1)?;
        Ok(Blocking::new(device, arena, drive.clone(), self.io_timeout))
    }

    /// Opens a queue of the calling thread's for that alone.
    pub fn blank_check(&self, drive: &OpenDrive) -> Result<BlankCheck, DeviceError> {
        // All drives may be checked at once, and SPDK cannot do without reserved hugepages.
        let share =
            BlankCheck::SPDK_BUFFERS / self.pool.open.lock().iter().map(Vec::len).sum::<usize>().max(1);
        let depth =
            BlankCheck::DEPTH.min(if self.backend == Backend::Spdk { share.max(1) } else { usize::MAX });
        let (device, arena) = match self.plain_device(drive, depth) {
            Err(DeviceError::SpdkPages) => {
                let name = drive.name();
                tracing::warn!("too few hugepages are free to read drive {name} at full speed; reserve more");
                self.plain_device(drive, 1)?
            }
            opened => opened?,
        };
        Ok(BlankCheck::new(device, arena, drive.clone(), self.io_timeout))
    }

    /// A queue to one drive, with an arena of `records` buffers.
    fn plain_device(
        &self,
        drive: &OpenDrive,
        records: usize,
    ) -> Result<(Box<dyn Device>, Arena), DeviceError> {
        let arena = Arena::new(Region::map(records * MAX_RECORD, Pages::Auto, None, &mut Vec::new())?);
        let plain = UringConfig { fixed_buffers: Switch::Off, iopoll: Switch::Off, ..UringConfig::default() };
        Ok((self.device_for(&[(DriveId(0), drive.clone())], &arena, &plain, &mut Vec::new())?, arena))
    }
}

fn choose_backend(
    asked: Backend,
    found: &[Location],
    notes: &mut Vec<String>,
) -> Result<Backend, DeviceError> {
    // A serial number that the kernel does not know may just be a missing drive.
    let has_kernel_drive = found.iter().any(|at| matches!(at, Location::Kernel(_)));
    match asked {
        Backend::Auto if !has_kernel_drive => Ok(Backend::Spdk),
        Backend::Auto => match ring::probe() {
            Err(refusal @ DeviceError::NoUring(_)) => {
                notes.push(format!("fell back to the sync backend: {refusal}"));
                Ok(Backend::Sync)
            }
            probed => probed.map(|()| Backend::Uring),
        },
        Backend::Uring | Backend::Passthru => ring::probe().map(|()| asked),
        explicit => Ok(explicit),
    }
}

fn wrong_driver(drive: &DriveName, location: &Location, backend: Backend) -> DeviceError {
    let rebind = "bind all of the drives to nvme, or all to vfio-pci for the spdk backend, as `nvmerail host setup` does";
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
