//! Admin and reservation commands through the kernel's NVMe driver.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::admin::{ALL_NAMESPACES, Admin, AdminCommand, Geometry};
use crate::nvme_command::{NvmeCommand, result_of};
use crate::reservation::{ReservationCommand, ReservationError, Reservations};
use crate::{IoError, NoAdmin};
use nvmerail_proto::limits::narrow;
use nvmerail_sys::host::nvme::BlockDevice;

const NVME_IOCTL_ADMIN_CMD: libc::Ioctl = 0xc048_4e41_u32 as libc::Ioctl;
const NVME_IOCTL_IO_CMD: libc::Ioctl = 0xc048_4e43_u32 as libc::Ioctl;

pub struct KernelAdmin {
    file: File,
    namespace: u32,
}

impl KernelAdmin {
    /// Takes the block device of a namespace, or of one of its partitions.
    pub fn of_namespace(file: &File) -> Result<Self, NoAdmin> {
        let block = file.metadata().ok().as_ref().and_then(BlockDevice::of).ok_or(NoAdmin::File)?;
        // No ioctl can tell: a mapped volume passes them on to the drive below, a purge included.
        let namespace = block.namespace().ok_or(NoAdmin::NotNvme)?;
        Ok(Self { file: file.try_clone()?, namespace })
    }

    /// Takes a name such as `nvme0`. It can be asked only about the controller as a whole.
    pub fn of_controller(name: &str) -> io::Result<Self> {
        Ok(Self { file: File::open(Path::new("/dev").join(name))?, namespace: ALL_NAMESPACES })
    }
}

/// The bytes of metadata in each sector of an open block device. Only NVMe has any that could reach us.
///
/// An error means that nothing can tell: the drive did not, and this kernel's sysfs does not.
pub fn sector_metadata(file: &File) -> Result<u32, IoError> {
    let block = BlockDevice::of(&file.metadata()?);
    let Some((namespace, block)) = block.and_then(|block| Some((block.namespace()?, block))) else {
        return Ok(0);
    };
    let identified = Geometry::read(&KernelAdmin { file: file.try_clone()?, namespace });
    identified.map(|found| found.metadata_bytes).or_else(|error| block.metadata_bytes().ok_or(error))
}

impl Admin for KernelAdmin {
    fn namespace(&self) -> u32 {
        self.namespace
    }

    fn send(&self, command: AdminCommand, reply: &mut [u8]) -> Result<(), IoError> {
        let AdminCommand { opcode, namespace, word_10, limit } = command;
        let command = NvmeCommand {
            opcode,
            namespace,
            words_10_to_15: [word_10, 0, 0, 0, 0, 0],
            timeout_ms: narrow(limit.as_millis()),
            ..NvmeCommand::default()
        };
        send(&self.file, NVME_IOCTL_ADMIN_CMD, command, reply)
    }
}

pub struct KernelReservations(KernelAdmin);

impl KernelReservations {
    pub fn of_namespace(file: &File) -> Result<Self, ReservationError> {
        let number = file.metadata().map_err(IoError::from)?.rdev();
        let block = BlockDevice::new(number);
        if block.number() != Some(number) || block.namespace().is_none() {
            return Err(ReservationError::Impossible(
                "a partition or a volume cannot be reserved; use a whole namespace",
            ));
        }
        KernelAdmin::of_namespace(file).map(Self).map_err(|error| match error {
            NoAdmin::Os(error) => IoError::from(error).into(),
            NoAdmin::File | NoAdmin::NotNvme => IoError::Gone.into(),
        })
    }
}

impl Reservations for KernelReservations {
    fn send(&mut self, command: ReservationCommand, data: &mut [u8]) -> Result<(), IoError> {
        let ReservationCommand { opcode, word_10, word_11 } = command;
        // It keeps the kernel's own timeout, since one that expires resets the controller.
        let command = NvmeCommand {
            opcode,
            namespace: self.0.namespace,
            words_10_to_15: [word_10, word_11, 0, 0, 0, 0],
            ..NvmeCommand::default()
        };
        send(&self.0.file, NVME_IOCTL_IO_CMD, command, data)
    }
}

fn send(file: &File, queue: libc::Ioctl, mut command: NvmeCommand, data: &mut [u8]) -> Result<(), IoError> {
    command.address = if data.is_empty() { 0 } else { data.as_mut_ptr() as u64 };
    command.len = narrow(data.len());
    // SAFETY: the kernel writes only to `command` and `data`, and is done with both when it returns.
    match unsafe { libc::ioctl(file.as_raw_fd(), queue, &raw mut command) } {
        ..0 => Err(io::Error::last_os_error().into()),
        status => result_of(status),
    }
}
