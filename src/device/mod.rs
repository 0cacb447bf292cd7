//! Drives, behind one trait with a backend for each way to reach them.
//!
//! Every accepted [`Io`] gets exactly one [`Completion`], which returns its buffer. A device that
//! is dropped while the hardware still has a buffer leaks that buffer.

pub mod admin;
mod blocking;
mod discard;
mod drives;
mod error;
mod ioctl;
mod kernel;
mod locate;
mod nvme_command;
mod open;
mod passthru;
mod polling;
mod ring;
mod roster;
mod spdk;
mod spdk_device;
mod sync;
mod uring;

use std::ops::Add;
use std::time::Duration;

pub use blocking::{Blocking, Disk};
pub use drives::{Absences, Drives};
pub use error::{DeviceError, IoError};
pub use ioctl::KernelAdmin;
pub use kernel::{Access, identity};
pub use locate::{block_device_under, kernel_path};
pub use open::OpenDrive;
pub use ring::probe as probe_uring;
pub use spdk::probe_shim;

use crate::host::wake::Watch;
use crate::limits::PAGE;
use crate::memory::{Buf, Slice};

/// The most operations that one worker has at one drive.
pub const DRIVE_DEPTH: usize = 256;
/// How long a device that is being dropped waits for its operations.
const DRAIN_LIMIT: Duration = Duration::from_secs(3);

/// A drive's place in its shard's `drives` list. A replacement gets the next number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DriveId(pub usize);

/// An offset on a drive, in 4 KiB pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PageNo(pub u64);

impl PageNo {
    pub fn byte_offset(self) -> u64 {
        self.0 * PAGE as u64
    }
}

impl Add<usize> for PageNo {
    type Output = Self;

    fn add(self, pages: usize) -> Self {
        Self(self.0 + pages as u64)
    }
}

/// A slice is a whole number of pages, from the arena that the device was opened with.
pub enum Command {
    Read(PageNo, Slice),
    Write(PageNo, Slice),
    /// Makes durable every write to the drive, by any worker, that completed before this was sent.
    Flush,
    /// Tells the drive that this many pages hold nothing. It may then return anything for them.
    Deallocate(PageNo, u64),
}

pub struct Io {
    pub drive: DriveId,
    /// The submitter's own note, returned untouched.
    pub tag: u64,
    pub command: Command,
}

impl Io {
    pub fn size(&self) -> usize {
        match &self.command {
            Command::Read(_, slice) | Command::Write(_, slice) => slice.size(),
            Command::Flush | Command::Deallocate(..) => 0,
        }
    }

    pub fn into_buf(self) -> Option<Buf> {
        match self.command {
            Command::Read(_, slice) | Command::Write(_, slice) => Some(slice.into_buf()),
            Command::Flush | Command::Deallocate(..) => None,
        }
    }
}

pub struct Completion {
    pub io: Io,
    /// `Ok` means that every byte moved.
    pub result: Result<(), IoError>,
}

/// One thread's queues to the drives of a shard.
pub trait Device {
    /// Opens a queue to one more drive.
    fn attach(&mut self, id: DriveId, drive: &OpenDrive) -> Result<(), DeviceError>;

    /// Lets go of a failed drive, without blocking. What it still has completes once the hardware
    /// is done with the buffers, which may be never.
    fn detach(&mut self, id: DriveId);

    /// What the backend knows to be wrong with a drive as a whole.
    fn fault(&self, _id: DriveId) -> Option<IoError> {
        None
    }

    /// Whether it takes [`Command::Deallocate`] for a drive.
    fn can_deallocate(&self, _id: DriveId) -> bool {
        false
    }

    /// Queues an operation for an attached drive, or hands it back if its drive's queue is full.
    fn submit(&mut self, io: Io) -> Result<(), Io>;

    /// Sends what has been queued to the drives.
    fn ring(&mut self);

    fn reap(&mut self) -> Option<Completion>;

    /// Adds what signals a completion. `false` means that only polling will find the next one.
    fn watch<'a>(&'a self, watch: &mut Watch<'a>) -> bool;

    /// Whether an operation may need a thread of the kernel's, which polling could keep off the CPU.
    fn awaits_a_kernel_thread(&self) -> bool {
        false
    }

    /// How it reaches the drives, for people.
    fn describe(&self) -> String;
}
