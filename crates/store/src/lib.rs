//! The durable store: its disk format, index, allocator, journal and recovery.
//!
//! Nothing here starts I/O of its own. Workers carry the bytes that it encodes, and format and
//! recovery run on whatever [`Disk`](nvmerail_device::Disk) they are given. `docs/format.md` gives
//! the bytes.
//!
//! Invariants:
//! - The index holds only what the journal or a checkpoint holds durably.
//! - A value's space is free again only once it is out of the index and its last reader is done.
//! - A key never gets the same version twice, on any drive. Two keys may share one.

mod allocator;
mod audit;
mod checkpoint;
mod checkpoint_head;
mod draft;
mod drive;
mod entry;
mod error;
mod extent;
mod format;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod health;
mod index;
mod inspect;
mod journal;
mod layout;
mod loader;
mod members;
mod mount;
mod page;
#[cfg(test)]
mod properties;
mod recency;
mod record;
mod recovery;
mod scan;
mod shard;
mod sort_key;
mod stored_map;
mod superblock;
mod usage;
mod value;

pub use allocator::{Extents, NoSpace};
pub use audit::{Area, Verdict};
pub use checkpoint::CheckpointWriter;
pub use draft::{Draft, Need};
pub use drive::Drive;
pub use entry::Entry;
pub use error::StoreError;
pub use extent::Record;
pub use format::{format, plan_drive, plan_shard};
pub use index::{Cell, Hold, INDEX_BYTES_PER_KEY, PRELOADS};
pub use inspect::inspect;
pub use journal::Journal;
pub use layout::{BATCH_PAGES, Layout, Mirrored};
pub use loader::Resources;
pub use members::{DriveMap, Member, Members};
pub use mount::{Absent, Disks, Journals, Outcomes, Refused, ShardScan};
pub use recency::{Victim, Victims};
pub use record::{Damage, RecordCheck};
pub use recovery::{Recovered, recover};
pub use scan::Scan;
pub use shard::{ListLimits, ListOutcome, Mounts, Shard};
pub use sort_key::SortKey;
pub use superblock::Superblock;
pub use usage::Usage;
pub use value::{Attributes, Summary, Value, ValueBuf};
