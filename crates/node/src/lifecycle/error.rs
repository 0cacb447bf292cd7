//! Why a node cannot be made, formatted or started.

use std::io;
use std::path::{Path, PathBuf};

use crate::cluster::ClusterError;
use nvmerail_device::DeviceError;
use nvmerail_proto::config::ConfigError;
use nvmerail_proto::os_error::{NO_ROOM, explain, reading, spawning, writing};
use nvmerail_proto::text::{Size, shell_word};
use nvmerail_server::ListenError;
use nvmerail_store::{Refused, StoreError};
use nvmerail_sys::memory::MemoryError;

/// Why a node cannot be made, formatted or started. Its text names the cause and the fix.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct NodeError(Box<Cause>);

impl NodeError {
    /// Whether the config is wrong in itself, rather than at odds with the machine or the drives.
    pub fn is_bad_config(&self) -> bool {
        matches!(*self.0, Cause::Config(_) | Cause::Listen(ListenError::Collision(..)))
    }

    /// A file of a new node could not be made.
    #[doc(hidden)]
    pub fn writing(path: &Path, cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::AlreadyExists => Cause::Exists(path.to_owned()).into(),
            _ => Cause::Write { path: path.to_owned(), cause }.into(),
        }
    }

    /// Whether a node that is running on the same drives would explain it.
    #[doc(hidden)]
    pub fn may_be_running(&self) -> bool {
        // That node may also have taken the hugepages that SPDK needs to start.
        matches!(&*self.0, Cause::Device(error) if error.is_in_use() || matches!(error, DeviceError::SpdkStart(_)))
    }
}

impl From<Cause> for NodeError {
    fn from(cause: Cause) -> Self {
        Self(Box::new(cause))
    }
}

impl From<ConfigError> for NodeError {
    fn from(error: ConfigError) -> Self {
        Cause::Config(error).into()
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Device(#[from] DeviceError),
    #[error(transparent)]
    Listen(#[from] ListenError),
    #[error("{0}{fix}", fix = if .0.is_about_the_pages() { ", or change `memory.pages` or `memory.per_worker`" } else { "" })]
    Memory(#[from] MemoryError),
    #[error(transparent)]
    Refused(#[from] Refused),
    #[error("{0}")]
    Replace(String),
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    #[error("{0}")]
    Membership(String),
    #[error("drive {drive} {error}")]
    Store { drive: String, error: StoreError },
    #[error(
        "drive {drive} holds {what}, so nothing was formatted; to erase it, give `nvmerail format` --destroy {}",
        shell_word(drive)
    )]
    HoldsData { drive: String, what: String },
    #[error("told to stop, so no drive was formatted; run the command again")]
    Cancelled,
    #[error("{0:?} exists already, so nothing was written; choose another folder, or remove it")]
    Exists(PathBuf),
    #[error("the drives need {}, but {directory:?} has {} free; make fewer or smaller drives, or use another folder", Size(*needed), Size(*free))]
    NoSpace { directory: PathBuf, needed: u64, free: u64 },
    #[error(
        "nothing was formatted: the {} of metadata of drive {drive} cannot be reserved {}",
        Size(*needed), explain(cause, &[(NO_ROOM, "free some room on its file system, make the file smaller, or lower `max_keys`")])
    )]
    Unreserved { drive: String, needed: u64, cause: io::Error },
    #[error("cannot write {path:?} {}", writing(cause, "check the folder and its permissions"))]
    Write { path: PathBuf, cause: io::Error },
    #[error("interrupted, so the new files were removed again")]
    Interrupted,
    #[error("the node is shutting down; try again when it is back")]
    Stopping,
    #[error("position {0} has a drive that serves, so nothing was changed")]
    Occupied(usize),
    #[error("cannot start a thread {}", spawning(.0))]
    Thread(io::Error),
    #[error("cannot read the limits on memory {}", reading(.0, "mount /proc"))]
    MemoryLimits(io::Error),
    #[error("cannot make a file descriptor {}", explain(.0, &[]))]
    Descriptor(io::Error),
    #[error("cannot choose a thread's CPUs {}", explain(.0, &[(&[libc::EINVAL], "give `cpus` only those that this process may use")]))]
    Affinity(io::Error),
    #[error(
        "a thread of the node panicked, so the node stopped; acknowledged writes are safe, and this is a bug to report"
    )]
    Panicked,
}
