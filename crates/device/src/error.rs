//! What can go wrong with a drive.

use std::io;

use crate::DriveName;
use crate::reservation::ReservationError;
use nvmerail_proto::config::Backend;
use nvmerail_proto::os_error::{self, BAD_PATH, DENIED, NO_ROOM, explain};
use nvmerail_proto::text::Size;
use nvmerail_sys::host::memlock_limit;
use nvmerail_sys::memory::MemoryError;

/// One operation failed.
// Success is written as the tag alone. With a narrower one, copying a result stalls on that store.
#[derive(Clone, Copy, Debug, thiserror::Error, PartialEq, Eq)]
#[repr(u64)]
pub enum IoError {
    #[error("{}", io::Error::from_raw_os_error(*.0))]
    Os(i32),
    /// The status code type in the high byte and the status code in the low one.
    #[error("NVMe status {0:#06x}{name}", name = status_name(*.0))]
    Nvme(u16),
    #[error("the drive ends before the place asked for")]
    PastEnd,
    #[error("the drive did not answer in time")]
    TimedOut,
    #[error("the drive is gone")]
    Gone,
}

/// Those that a failing drive gives, with the names of the NVMe specification.
fn status_name(status: u16) -> &'static str {
    match status {
        0x004 => " (data transfer error)",
        0x006 => " (internal error)",
        0x080 => " (LBA out of range)",
        0x081 => " (capacity exceeded)",
        0x082 => " (namespace not ready)",
        0x083 => " (reservation conflict)",
        0x280 => " (write fault)",
        0x281 => " (unrecovered read error)",
        0x282..=0x284 => " (end-to-end check error)",
        0x286 => " (access denied)",
        _ => "",
    }
}

impl IoError {
    /// Whether the file system or thin volume under the drive is full. The drive itself is sound.
    pub fn is_no_space(self) -> bool {
        matches!(self, Self::Os(number) if NO_ROOM.contains(&number))
    }

    /// `; advice`, or nothing.
    pub fn advice(self) -> String {
        let number = if let Self::Os(number) = self { number } else { libc::EIO };
        os_error::advice(&io::Error::from_raw_os_error(number), &[])
    }
}

impl From<io::Error> for IoError {
    fn from(error: io::Error) -> Self {
        error.raw_os_error().map_or(Self::PastEnd, Self::Os)
    }
}

/// Why a drive takes no admin commands.
#[derive(Debug, thiserror::Error)]
pub enum NoAdmin {
    #[error("it is a file, not an NVMe drive")]
    File,
    #[error("it is not an NVMe drive")]
    NotNvme,
    #[error(transparent)]
    Os(#[from] io::Error),
}

/// A drive or a backend cannot be opened.
#[derive(Debug, thiserror::Error)]
pub enum DeviceError {
    #[error("drive {0} was not found; put it back, or correct `drives`")]
    Missing(DriveName),
    #[error("cannot open drive {drive} {}", opening(cause))]
    Open { drive: DriveName, cause: io::Error },
    #[error("drive {0} is neither a block device nor a regular file; correct `drives`")]
    WrongKind(DriveName),
    #[error("drive {drive} is in use: {user}; release it first")]
    InUse { drive: DriveName, user: String },
    #[error("cannot use drive {drive}: {cause}")]
    Reservation { drive: DriveName, cause: ReservationError },
    #[error("cannot reach the target of drive {drive} ({cause}); check that it runs, and its address")]
    Unreachable { drive: DriveName, cause: io::Error },
    #[error("{0} and {1} are the same drive; remove one from `drives`")]
    Twice(String, String),
    #[error("drive {drive} {}", match drive.namespace() {
        Some(id) => format!("was not found: its controller has no namespace {id}, only {found:?}; put it back, or correct `drives`"),
        None => format!("has namespaces {found:?}; end its name in /N to pick one of them"),
    })]
    Namespace { drive: DriveName, found: Vec<u32> },
    #[error(
        "drive {drive} has sectors of {sector} B with {metadata} B of metadata; reformat it to \
         512 B or 4 KiB without metadata (`nvme format --lbaf`)"
    )]
    SectorFormat { drive: DriveName, sector: u32, metadata: u32 },
    #[error(
        "cannot tell whether drive {drive} has sector metadata, which nvmerail does not support: Identify \
         failed ({cause}); run as root, or use Linux 6.8 or later"
    )]
    UnknownFormat { drive: DriveName, cause: IoError },
    #[error("drive {0} is zoned, or has another command set than plain NVM; use a conventional namespace")]
    CommandSet(DriveName),
    #[error("cannot start a thread {}", os_error::spawning(.0))]
    Thread(io::Error),
    #[error("cannot make a file descriptor {}", explain(.0, &[]))]
    NoDescriptor(io::Error),
    #[error(
        "this kernel refuses NVMe commands on a part of a fixed buffer; use Linux 6.12 or later, or set \
         uring.fixed_buffers = \"auto\""
    )]
    FixedCommands,
    #[error(
        "polling for NVMe commands can crash this kernel; use Linux 6.8 or later, set uring.iopoll = \"auto\", \
         or set backend = \"uring\", which polls safely"
    )]
    PolledCommands,
    #[error("drive {drive} {found}, which the {backend} backend cannot use; {fix}")]
    WrongDriver { drive: DriveName, found: String, backend: Backend, fix: &'static str },
    #[error("io_uring is not available {}, or set backend = \"sync\"", explain(.0, &[
        (DENIED, "allow it in kernel.io_uring_disabled and in the container's seccomp profile"),
        (&[libc::ENOSYS], "use a kernel that has it and a seccomp profile that allows it"),
        (&[libc::EINVAL, libc::EOPNOTSUPP], "use a newer kernel"),
    ]))]
    NoUring(io::Error),
    #[error("cannot set up a ring for io_uring {}", explain(.0, &[(&[libc::ENOMEM], &ring_memory())]))]
    Ring(io::Error),
    #[error("io_uring takes no NVMe commands ({0}); use Linux 6.1 or later, or set backend = \"uring\"")]
    NoPassthru(io::Error),
    #[error(
        "drive {0} is not a whole NVMe namespace, which the passthru backend needs; set backend = \"uring\""
    )]
    NoNamespace(DriveName),
    #[error("cannot open {path:?} for NVMe commands {}", opening(cause))]
    NoCommandPath { path: std::path::PathBuf, cause: io::Error },
    #[error(
        "cannot register {} with io_uring {}",
        Size::of(*len), explain(cause, &[(&[libc::ENOMEM], &more_locked_memory())])
    )]
    FixedBuffers { len: usize, cause: io::Error },
    #[error("cannot register the ring itself {}", explain(.0, &[
        (&[libc::EINVAL], "use Linux 5.18 or later, or set uring.fixed_files = \"auto\""),
    ]))]
    FixedRing(io::Error),
    #[error(
        "drive {0} cannot be polled; use an NVMe drive, not a file, with nvme's poll_queues=N, where N is the number of CPUs, or set uring.iopoll = \"auto\""
    )]
    NoPolling(DriveName),
    #[error(
        "drive {drive} failed a polled read ({cause}); see the kernel's log, or set uring.iopoll = \"auto\""
    )]
    PolledRead { drive: DriveName, cause: IoError },
    #[error(
        "cannot load the SPDK shim ({0}); build it with `make -C spdk`, then set spdk.shim or NVMERAIL_SPDK_SHIM to it"
    )]
    NoShim(String),
    #[error(
        "SPDK did not start (error {0}); reserve hugepages (vm.nr_hugepages), mount hugetlbfs, and run as root or with access to it and to /dev/vfio"
    )]
    SpdkStart(i32),
    #[error(
        "SPDK cannot attach to drive {0}; {why}",
        why = .1.as_deref().unwrap_or("check that it is reachable, and that no other process has it")
    )]
    SpdkAttach(DriveName, Option<String>),
    #[error("this node has mounted drives as often as one run allows; restart it")]
    TooManyMounts,
    #[error("drive {0} has no I/O queue left for another worker, or memory for it ran out; {fix}", fix = more_queues(.0))]
    SpdkQueue(DriveName),
    #[error(
        "SPDK cannot map the arena for DMA (error {0}); raise the memlock limit (now {limit}), and \
         check that the IOMMU addresses 48 bits",
        limit = memlock_limit()
    )]
    SpdkMap(i32),
    #[error(
        "SPDK needs reserved hugepages for drives on PCIe; run `nvmerail host setup`, and \
         set memory.pages to auto, 2m or 1g"
    )]
    SpdkPages,
    #[error(transparent)]
    Memory(#[from] MemoryError),
    #[error(
        "drive {0} is not bound to any driver, as when it fails its probe; see the kernel's log, or bind it to nvme or vfio-pci"
    )]
    Unbound(DriveName),
}

fn opening(cause: &io::Error) -> String {
    explain(cause, &[(BAD_PATH, "check its path"), (DENIED, "check that this user may read and write it")])
}

/// Some kernels count a ring as locked memory.
fn ring_memory() -> String {
    format!("raise the memlock limit (now {}), or free some memory", memlock_limit())
}

fn more_locked_memory() -> String {
    let limit = memlock_limit();
    format!(
        "the memlock limit is {limit}, so raise it (`ulimit -l`, LimitMEMLOCK) or lower memory.per_worker"
    )
}

fn more_queues(drive: &DriveName) -> String {
    match drive {
        // SPDK's heap for these has a fixed size.
        DriveName::Fabric { .. } => "use fewer workers".to_owned(),
        _ => format!(
            "use fewer workers, reserve more hugepages, or raise the memlock limit (now {})",
            memlock_limit()
        ),
    }
}

impl DeviceError {
    /// Only a refusal says that io_uring is not to be had. Any other error is a shortage of the moment.
    pub(super) fn of_ring(cause: io::Error) -> Self {
        match cause.raw_os_error() {
            Some(libc::EPERM | libc::EACCES | libc::ENOSYS | libc::EINVAL | libc::EOPNOTSUPP) => {
                Self::NoUring(cause)
            }
            _ => Self::Ring(cause),
        }
    }

    /// Whether a node that runs on the same drive would cause this.
    pub fn is_in_use(&self) -> bool {
        matches!(self, Self::InUse { .. } | Self::Reservation { cause: ReservationError::HeldByANode, .. })
    }

    /// Whether a dead or pulled drive can cause this, as opposed to a wrong config or host.
    pub fn is_absence(&self) -> bool {
        match self {
            Self::Missing(_) | Self::Unbound(_) | Self::SpdkAttach(_, None) => true,
            Self::Unreachable { .. } | Self::Reservation { cause: ReservationError::Io(_), .. } => true,
            Self::Namespace { drive, found } => found.is_empty() || drive.namespace().is_some(),
            Self::WrongDriver { drive: DriveName::Serial { .. }, backend, .. } => *backend != Backend::Spdk,
            Self::UnknownFormat { cause, .. } => !matches!(cause, IoError::Os(code) if DENIED.contains(code)),
            Self::Open { cause, .. } => {
                matches!(cause.raw_os_error(), Some(libc::EIO | libc::ENXIO | libc::ENODEV | libc::ENOMEDIUM))
            }
            _ => false,
        }
    }
}
