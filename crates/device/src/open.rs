//! One open drive, under either driver.

use std::sync::Arc;

use crate::admin::Admin;
use crate::ioctl::KernelAdmin;
use crate::kernel::KernelDrive;
use crate::reserve::DriveFile;
use crate::spdk::SpdkDrive;
use crate::{DriveName, NoAdmin, PageCount};
use nvmerail_sys::host::topology::Attachment;

/// A drive stays open, and locked, for as long as one of these or a queue to it exists.
#[derive(Clone)]
pub struct OpenDrive(pub(super) Handle);

#[derive(Clone)]
pub(super) enum Handle {
    Spdk(Arc<SpdkDrive>),
    Kernel(Arc<KernelDrive>),
}

impl OpenDrive {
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
