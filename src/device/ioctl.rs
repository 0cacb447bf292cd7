//! Admin commands through the kernel's NVMe driver.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use super::IoError;
use super::admin::{ALL_NAMESPACES, Admin, AdminCommand};
use crate::limits::narrow;

const NVME_IOCTL_ID: libc::Ioctl = 0x4e40;
const NVME_IOCTL_ADMIN_CMD: libc::Ioctl = 0xc048_4e41_u32 as libc::Ioctl;
/// The status code and its type, without the hints on retrying.
const STATUS_BITS: i32 = 0x7ff;

/// The kernel's `struct nvme_passthru_cmd`.
#[derive(Default)]
#[repr(C)]
struct Passthru {
    opcode: u8,
    flags: [u8; 3],
    namespace: u32,
    words_2_and_3: u64,
    metadata: u64,
    address: u64,
    metadata_len: u32,
    len: u32,
    word_10: u32,
    words_11_to_15: [u32; 5],
    timeout_ms: u32,
    result: u32,
}

const _: () = assert!(size_of::<Passthru>() == 0x48);

/// Unlike a read's or a write's, a command's result is 0 or an error.
pub(super) fn result_of(outcome: i32) -> Result<(), IoError> {
    match outcome {
        0 => Ok(()),
        ..0 => Err(IoError::Os(-outcome)),
        _ => Err(IoError::Nvme(narrow(outcome & STATUS_BITS))),
    }
}

pub struct KernelAdmin {
    file: File,
    namespace: u32,
}

impl KernelAdmin {
    /// Takes the block device of a namespace, or of one of its partitions.
    pub(super) fn of_namespace(file: &File) -> Result<Self, String> {
        if !file.metadata().is_ok_and(|found| found.file_type().is_block_device()) {
            return Err("it is a file, not an NVMe drive".to_owned());
        }
        // SAFETY: this request takes no argument, and another driver refuses it.
        let namespace = unsafe { libc::ioctl(file.as_raw_fd(), NVME_IOCTL_ID) };
        let namespace = namespace.try_into().map_err(|_| "it is not an NVMe drive".to_owned())?;
        Ok(Self { file: file.try_clone().map_err(|cause| cause.to_string())?, namespace })
    }

    /// Takes a name such as `nvme0`. It can be asked only about the controller as a whole.
    pub fn of_controller(name: &str) -> io::Result<Self> {
        Ok(Self { file: File::open(Path::new("/dev").join(name))?, namespace: ALL_NAMESPACES })
    }
}

impl Admin for KernelAdmin {
    fn namespace(&self) -> u32 {
        self.namespace
    }

    fn send(&self, command: AdminCommand, reply: &mut [u8]) -> Result<(), IoError> {
        let AdminCommand { opcode, namespace, word_10, limit } = command;
        let mut request = Passthru {
            opcode,
            namespace,
            word_10,
            address: if reply.is_empty() { 0 } else { reply.as_mut_ptr() as u64 },
            len: narrow(reply.len()),
            timeout_ms: narrow(limit.as_millis()),
            ..Passthru::default()
        };
        // SAFETY: the kernel writes only to `request` and `reply`, and is done with both when it returns.
        match unsafe { libc::ioctl(self.file.as_raw_fd(), NVME_IOCTL_ADMIN_CMD, &raw mut request) } {
            ..0 => Err(io::Error::last_os_error().into()),
            status => result_of(status),
        }
    }
}
