//! Why a drive cannot be formatted or mounted. The caller adds the drive's name.

use nvmerail_device::IoError;
use nvmerail_proto::text::Size;
use nvmerail_sys::host::headroom::Headroom;

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum StoreError {
    #[error(
        "is not formatted for nvmerail; check `drives`, or use `nvmerail format` for a new node and `nvmerail drive add` or `drive replace` for a new drive"
    )]
    NotFormatted,
    #[error(
        "has disk format {version} with features {features:#x}, which this release cannot read; upgrade nvmerail"
    )]
    NewerFormat { version: u32, features: u64 },
    #[error("cannot be used: another node has reserved it; stop that node, or correct `drives`")]
    Owned,
    #[error("holds {}, but needs at least {}; use a larger drive or a lower `max_keys`", Size(*size), Size(*needed))]
    TooSmall { size: u64, needed: u64 },
    #[error("holds {}, but was formatted at {}; restore its size", Size(*size), Size(*formatted))]
    Shrunk { size: u64, formatted: u64 },
    #[error("was formatted for another node or shard; correct `drives`")]
    Foreign,
    #[error(
        "and drive {0} disagree: one of them was formatted for another node or shard, and nothing shows which; correct `drives`"
    )]
    Mismatched(String),
    #[error("is a copy of drive {0}; remove one of them from `drives`")]
    Copy(String),
    #[error(
        "was replaced or given up, and its values are out of date; take it out of `drives`, and list any drive that replaced it"
    )]
    Replaced,
    #[error(
        "has lost writes that were acknowledged, as if it had been restored from an older image; put the \
         newer state back, or restart the node to serve what is left"
    )]
    RolledBack,
    #[error(
        "is not one of its shard's drives, and is not used; run `nvmerail drive add`, or take it out of `drives`"
    )]
    Surplus,
    #[error("is damaged: {0}; restore it, or use `nvmerail drive replace`")]
    Damaged(&'static str),
    #[error("has been mounted too many times; copy its values to a newly formatted node")]
    EpochsExhausted,
    #[error(
        "has more keys than fit in {0}; nothing was changed, so give the node more memory or lower `memory.per_worker`"
    )]
    OutOfMemory(Headroom),
    #[error("failed an I/O ({0}){advice}", advice = .0.advice())]
    Io(#[from] IoError),
}
