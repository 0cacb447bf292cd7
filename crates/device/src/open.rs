//! One open drive, under either driver.

use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crate::admin::Admin;
use crate::ioctl::{KernelAdmin, KernelReservations};
use crate::kernel::{Access, KernelDrive};
use crate::lease::Renewer;
use crate::owner_page::{Owner, PageIo};
use crate::reservation::{self, ReservationError};
use crate::reserve::DriveFile;
use crate::spdk::{QueuePair, SpdkDrive};
use crate::{DeviceError, DriveName, IoError, Lease, NoAdmin, PageCount, PageNo};
use nvmerail_sys::host::topology::Attachment;

/// A drive stays open, and locked, for as long as one of these or a queue to it exists.
#[derive(Clone)]
pub struct OpenDrive(pub(super) Handle);

#[derive(Clone)]
pub(super) enum Handle {
    Spdk(Arc<SpdkDrive>),
    Kernel(Arc<KernelDrive>),
}

/// What keeps other nodes off a drive that they can reach too.
#[derive(Default)]
pub struct Exclusion {
    pub renewer: OnceLock<Renewer>,
    /// Set if it cannot be reserved: this node's name on its owner page, and whether it may write that.
    by_owner_page: OnceLock<(u32, Access)>,
}

/// What one thread needs to send I/O to a drive. Any thread may make it, since that can block.
pub struct DriveQueue(Queue);

enum Queue {
    Spdk(QueuePair),
    Kernel(Arc<KernelDrive>),
}

impl DriveQueue {
    pub(super) fn of_kernel(drive: &Arc<KernelDrive>) -> Self {
        Self(Queue::Kernel(Arc::clone(drive)))
    }

    pub(super) fn into_kernel(self) -> Arc<KernelDrive> {
        let Queue::Kernel(drive) = self.0 else { unreachable!("a node has one backend") };
        drive
    }

    pub(super) fn into_spdk(self) -> QueuePair {
        let Queue::Spdk(pair) = self.0 else { unreachable!("a node has one backend") };
        pair
    }
}

impl OpenDrive {
    /// It may wait for the drive as long as `io_timeout`.
    pub fn open_queue(&self) -> Result<DriveQueue, DeviceError> {
        Ok(match &self.0 {
            Handle::Spdk(drive) => DriveQueue(Queue::Spdk(QueuePair::open(drive)?)),
            Handle::Kernel(drive) => DriveQueue::of_kernel(drive),
        })
    }

    pub(super) fn is_on_a_fabric(&self) -> bool {
        match &self.0 {
            Handle::Spdk(drive) => drive.pci_address().is_none(),
            Handle::Kernel(drive) => drive.is_on_a_fabric,
        }
    }

    /// Keeps other nodes off an NVMe-oF namespace while it is open. Returns a note if that takes an owner page.
    pub(super) fn reserve(&self, holder: u32, access: Access) -> Result<Option<String>, DeviceError> {
        let acquired = match &self.0 {
            Handle::Spdk(drive) => reservation::acquire(drive.reservation_queue()?, holder),
            Handle::Kernel(drive) => KernelReservations::of_namespace(&drive.file)
                .and_then(|commands| reservation::acquire(commands, holder)),
        };
        let drive = self.name().clone();
        match acquired {
            Ok(renewer) => _ = self.exclusion().renewer.set(renewer),
            Err(ReservationError::Impossible(why)) => {
                _ = self.exclusion().by_owner_page.set((holder, access));
                return Ok(Some(format!(
                    "fell back to an owner page to keep a second node off drive {drive}: {why}"
                )));
            }
            Err(cause) => return Err(DeviceError::Reservation { drive, cause }),
        }
        Ok(None)
    }

    fn exclusion(&self) -> &Exclusion {
        match &self.0 {
            Handle::Spdk(drive) => &drive.exclusion,
            Handle::Kernel(drive) => &drive.exclusion,
        }
    }

    /// See [`Disk::needs_an_owner_page`](crate::Disk::needs_an_owner_page).
    pub fn needs_an_owner_page(&self) -> bool {
        self.exclusion().by_owner_page.get().is_some()
    }

    /// See [`Disk::claim`](crate::Disk::claim).
    pub(super) fn claim(&self, at: PageNo, access: Access) -> Result<bool, IoError> {
        let Exclusion { renewer, by_owner_page } = self.exclusion();
        let (None, Some(&(holder, granted))) = (renewer.get(), by_owner_page.get()) else { return Ok(true) };
        let drive: Box<dyn PageIo> = match &self.0 {
            Handle::Spdk(drive) => Box::new(drive.reservation_queue().map_err(|_| IoError::Gone)?),
            Handle::Kernel(drive) => Box::new(drive.file.try_clone()?),
        };
        let owner = Owner::new(drive, at, holder);
        if [access, granted].contains(&Access::Read) {
            return Ok(owner.finds_it_free());
        }
        Ok(owner.claim()?.is_some_and(|claimed| renewer.set(claimed).is_ok()))
    }

    pub fn lease(&self) -> Option<Lease> {
        self.exclusion().renewer.get().map(|renewer| renewer.lease.clone())
    }

    /// Why it must not be used any more, although its I/O may go on working.
    pub(super) fn loss(&self) -> Option<&'static str> {
        if self.lease().is_some_and(|lease| lease.is_over()) {
            return Some(Lease::LOSS);
        }
        let is_unlinked = |file: DriveFile<'_>| file.0.metadata().is_ok_and(|found| found.nlink() == 0);
        self.file().is_some_and(is_unlinked).then_some("its file was deleted or replaced")
    }

    /// For how long after it is closed the drive may still carry out writes that were given up on.
    pub fn late_write_window(&self) -> Duration {
        match &self.0 {
            // Taking a reservation aborts them.
            Handle::Spdk(drive) if self.needs_an_owner_page() => drive.late_write_window(),
            _ => Duration::ZERO,
        }
    }

    pub fn pages(&self) -> PageCount {
        match &self.0 {
            Handle::Spdk(drive) => drive.pages,
            Handle::Kernel(drive) => drive.pages,
        }
    }

    /// Where on the machine it is. A file is where its file system is.
    pub fn attachment(&self) -> Option<Attachment> {
        match &self.0 {
            Handle::Spdk(drive) => drive.pci_address().map(Attachment::Pci),
            Handle::Kernel(drive) => Some(Attachment::Block(drive.identity?.0)),
        }
    }

    pub fn admin(&self) -> Result<Arc<dyn Admin>, NoAdmin> {
        match &self.0 {
            Handle::Spdk(drive) => Ok(Arc::clone(drive) as Arc<dyn Admin>),
            Handle::Kernel(drive) => Ok(Arc::new(KernelAdmin::of_namespace(&drive.file)?)),
        }
    }

    /// `None` for a device.
    pub fn file(&self) -> Option<DriveFile<'_>> {
        let Handle::Kernel(drive) = &self.0 else { return None };
        drive.file.metadata().is_ok_and(|found| found.is_file()).then_some(DriveFile(&drive.file))
    }

    pub fn name(&self) -> &DriveName {
        match &self.0 {
            Handle::Spdk(drive) => &drive.name,
            Handle::Kernel(drive) => &drive.name,
        }
    }

    pub(super) fn kernel(&self) -> &Arc<KernelDrive> {
        let Handle::Kernel(drive) = &self.0 else { unreachable!("a node has one backend") };
        drive
    }

    pub(super) fn spdk(&self) -> &Arc<SpdkDrive> {
        let Handle::Spdk(drive) = &self.0 else { unreachable!("a node has one backend") };
        drive
    }
}
