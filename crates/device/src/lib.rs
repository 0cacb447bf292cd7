//! Drives, behind one trait with a backend for each way to reach them.
//!
//! Every accepted [`Io`] gets exactly one [`Completion`], which returns its buffer. A device that
//! is dropped while the hardware still has a buffer leaks that buffer.

pub mod admin;
mod blank;
mod blocking;
mod config;
mod discard;
mod drives;
mod error;
mod in_flight;
mod io;
mod ioctl;
mod kernel;
mod lease;
mod locate;
mod name;
mod nvme_command;
mod open;
mod owner_page;
mod pages;
mod passthru;
mod polling;
mod reservation;
mod reserve;
mod ring;
mod spdk;
mod spdk_device;
mod sync;
mod uring;

use std::time::Duration;

pub use blank::{BlankCheck, Blankness, is_blank};
pub use blocking::{Blocking, Disk, READ_AHEAD};
pub use config::{DeviceConfig, SpdkConfig, UringConfig};
pub use drives::{Absences, Drives};
pub use error::{DeviceError, IoError, NoAdmin};
pub use io::{Command, Completion, DRIVE_DEPTH, DriveId, Io};
pub use ioctl::{KernelAdmin, sector_metadata};
pub use kernel::{Access, identity};
pub use lease::{Lease, since_boot};
pub use locate::{block_device_under, kernel_path};
pub use name::DriveName;
pub use open::{DriveQueue, OpenDrive};
pub use pages::{PageCount, PageNo};
pub use reserve::DriveFile;
pub use ring::probe as probe_uring;
pub use spdk::probe_shim;

use nvmerail_sys::host::wake::Watch;

/// How long a device that is being dropped waits for its operations.
const DRAIN_LIMIT: Duration = Duration::from_secs(3);

/// One thread's queues to the drives of a shard.
pub trait Device {
    /// Takes the queue to one more drive, without blocking.
    fn attach(&mut self, id: DriveId, queue: DriveQueue) -> Result<(), DeviceError>;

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

    /// Without one, a write is durable once it has completed, and [`Command::Flush`] is needless.
    fn has_volatile_cache(&self, _id: DriveId) -> bool {
        true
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
