//! A mounted drive, as all workers of its shard share it.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;

use super::allocator::Allocator;
use super::entry::encoded_len;
use super::index::Index;
use super::{Entry, Layout, Record, RecordHeader, Superblock, Value};
use crate::limits::PAGE;
use crate::placement::KeyHash;
use crate::stats::{Counter, DriveState, DriveStatus};
use crate::text::Size;
use crate::wire::{Failure, Status, Version};

/// A version is an epoch above a counter of this many bits.
pub const COUNTER_BITS: u32 = 40;
pub const MAX_EPOCH: u32 = (1 << (64 - COUNTER_BITS)) - 16;

/// What an index would take in a checkpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub keys: u64,
    pub bytes: u64,
}

impl Usage {
    pub fn of(value: Option<&Value>) -> Self {
        value.map_or(Self::default(), |value| Self { keys: 1, bytes: encoded_len(value) as u64 })
    }

    pub fn replacing(self, old: Self, new: Self) -> Self {
        Self { keys: self.keys - old.keys + new.keys, bytes: self.bytes - old.bytes + new.bytes }
    }

    pub fn fits(&self, layout: &Layout) -> bool {
        self.keys <= layout.max_keys && self.bytes <= layout.checkpoint_capacity()
    }
}

pub struct Drive {
    pub name: String,
    pub superblock: Superblock,
    pub index: Index,
    failure: OnceLock<String>,
    /// Apart, so that writes do not take the cache lines that reads need.
    written: CachePadded<Written>,
}

struct Written {
    allocator: Mutex<Allocator>,
    next_version: AtomicU64,
    keys: Counter,
    entry_bytes: Counter,
    checkpoints: Counter,
}

impl Drive {
    pub(super) fn new(
        name: String,
        superblock: Superblock,
        index: Index,
        allocator: Allocator,
        usage: Usage,
    ) -> Self {
        let written = Written {
            allocator: Mutex::new(allocator),
            next_version: AtomicU64::new(u64::from(superblock.epoch) << COUNTER_BITS),
            keys: Counter::default(),
            entry_bytes: Counter::default(),
            checkpoints: Counter::default(),
        };
        let drive =
            Self { name, superblock, index, failure: OnceLock::new(), written: CachePadded::new(written) };
        drive.set_usage(usage);
        drive
    }

    pub fn layout(&self) -> &Layout {
        &self.superblock.layout
    }

    pub fn header<'a>(&self, value: &'a Value, record: &'a Record) -> RecordHeader<'a> {
        RecordHeader { drive: self.superblock.drive, value, record }
    }

    /// Takes space and a version for a value that is about to be written.
    pub fn reserve(&self, key: &[u8], size: usize) -> Result<Value, Failure> {
        let Some(extents) = self.written.allocator.lock().allocate(size, key.len()) else {
            let (free, size) = (Size(self.free_bytes()), Size::of(size));
            return Err(Status::Full.because(format!(
                "drive {} is full: a value of {size} and its headers do not fit in the {free} that \
                 is free; delete some values (an overwrite needs room for both)",
                self.name
            )));
        };
        let version = Version(self.written.next_version.fetch_add(1, Ordering::Relaxed));
        Ok(Value::new(key, version, size, &extents))
    }

    /// Lets go of a value. The last holder frees its space, so no I/O of ours may still touch it.
    #[inline]
    pub fn release(&self, value: Value) {
        value.release(|extents| {
            let mut allocator = self.written.allocator.lock();
            extents.for_each(|extent| allocator.free(extent));
        });
    }

    /// Changes the index. Only the journal's owner calls this, and only for a durable entry.
    pub fn apply(&self, hash: KeyHash, entry: Entry) {
        let mut usage = self.usage();
        let old = apply(&self.index, &mut usage, hash, entry);
        self.set_usage(usage);
        if let Some(old) = old {
            self.release(old);
        }
    }

    pub fn usage(&self) -> Usage {
        Usage { keys: self.written.keys.get(), bytes: self.written.entry_bytes.get() }
    }

    fn set_usage(&self, usage: Usage) {
        self.written.keys.set(usage.keys);
        self.written.entry_bytes.set(usage.bytes);
    }

    pub(super) fn note_checkpoint(&self, number: u64) {
        self.written.checkpoints.set(number);
    }

    /// The epoch for a page written now. It runs half an epoch ahead of the versions, so that a
    /// counter which carries into the next epoch is still below every later mount.
    pub(super) fn page_epoch(&self) -> u32 {
        let ahead = self.written.next_version.load(Ordering::Relaxed) + (1 << (COUNTER_BITS - 1));
        (ahead >> COUNTER_BITS) as u32
    }

    /// Stops the drive from serving until it is recovered again.
    pub fn fail(&self, reason: String) {
        if self.failure.set(reason.clone()).is_ok() {
            tracing::error!("drive {} has failed: {reason}", self.name);
        }
    }

    pub fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    #[inline]
    pub fn check_available(&self) -> Result<(), Failure> {
        self.failure.get().map_or(Ok(()), |reason| {
            let text = format!("drive {} has failed ({reason}); check it, then restart the node", self.name);
            Err(Status::Unavailable.because(text))
        })
    }

    fn free_bytes(&self) -> u64 {
        self.written.allocator.lock().free_pages() * PAGE as u64
    }

    pub fn status(&self) -> DriveStatus {
        let error = self.failure.get().cloned();
        DriveStatus {
            name: self.name.clone(),
            position: self.superblock.position,
            state: if error.is_some() { DriveState::Failed } else { DriveState::Ok },
            error,
            keys: self.usage().keys,
            max_keys: self.layout().max_keys,
            capacity_bytes: self.layout().data_bytes(),
            free_bytes: self.free_bytes(),
            checkpoints: self.written.checkpoints.get(),
        }
    }
}

/// Returns the value that the entry displaces. Applying an entry twice changes nothing.
pub(super) fn apply(index: &Index, usage: &mut Usage, hash: KeyHash, entry: Entry) -> Option<Value> {
    let new = Usage::of(entry.value());
    let old = match entry {
        Entry::Put(value) => index.insert(hash, value),
        Entry::Delete(key) => index.remove(hash, &key),
    };
    *usage = usage.replacing(Usage::of(old.as_ref()), new);
    old
}
