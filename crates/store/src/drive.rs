//! A mounted drive, as all workers of its shard share it.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use parking_lot::{Mutex, MutexGuard, RwLock};

use crate::allocator::Allocator;
use crate::extent::Extent;
use crate::health::Health;
use crate::index::{Cell, CellHead, Index, SLACK};
use crate::recency::Clock;
use crate::usage::SharedUsage;
use crate::{
    CheckpointWriter, Damage, Draft, Entry, Hold, Journal, Layout, Record, RecordCheck, SortKey, Summary,
    Superblock, Usage, Value,
};
use nvmerail_device::{IoError, Lease, PageCount};
use nvmerail_proto::limits::{BLOCK, PAGE};
use nvmerail_proto::stats::{Counter, DriveState, DriveStatus};
use nvmerail_proto::text::{Escaped, Size};
use nvmerail_proto::wire::{Failure, Status, Version};
use nvmerail_sys::memory::trim_heap;

pub const MAX_EPOCH: u32 = u32::MAX - 1;

/// How much of a status one drive may fill with the names of damaged keys.
const NAMED_DAMAGE_BYTES: usize = 4096;

pub struct Drive {
    pub name: String,
    pub superblock: Superblock,
    pub index: Index,
    pub health: Health,
    pub clock: Clock,
    lease: Option<Lease>,
    unloaded: Once,
    /// Apart, so that writes do not take the cache lines that reads need.
    written: CachePadded<Written>,
}

#[derive(Default)]
struct Written {
    allocator: Mutex<Allocator>,
    next_version: AtomicU64,
    usage: SharedUsage,
    index_changes: RwLock<()>,
    checkpoints: Counter,
    /// The sequence up to which the journal is durable.
    durable_until: Counter,
    journal_stalls: Counter,
    scrub_rate: Counter,
    scrub_pass_s: Counter,
    expirations: Counter,
    evictions: Counter,
    evicted_bytes: Counter,
    has_space_waiters: AtomicBool,
    claimed_pages: AtomicU64,
    map_pages: Counter,
}

impl Drive {
    pub(super) fn new(
        name: String,
        superblock: Superblock,
        index: Index,
        allocator: Allocator,
        usage: Usage,
        clock: Clock,
        lease: Option<Lease>,
    ) -> Self {
        let written = Written { allocator: Mutex::new(allocator), ..Written::default() }.into();
        let drive = Self {
            name,
            superblock,
            index,
            health: Health::default(),
            clock,
            lease,
            unloaded: Once::new(),
            written,
        };
        drive.written.usage.set(usage);
        drive.note_map_pages(drive.superblock.stored_map.pages());
        drive
    }

    pub fn layout(&self) -> &Layout {
        &self.superblock.layout
    }

    #[inline]
    pub fn check_of<'a>(&self, value: &'a Summary, record: &'a Record) -> RecordCheck<'a> {
        RecordCheck { drive: self.superblock.drive, value, record }
    }

    pub fn check_of_draft<'a>(&self, draft: &'a Draft, record: &'a Record) -> RecordCheck<'a> {
        self.check_of(&draft.summary, record)
    }

    /// They count up from there, and so never wrap to 0. A key repeats one that it has had, on any drive,
    /// only by a chance of 2^-63.
    pub(super) fn start_versions(&self, random: u64) {
        self.written.next_version.store(1 + (random >> 1), Ordering::Relaxed);
    }

    pub fn new_version(&self) -> Version {
        Version(self.written.next_version.fetch_add(1, Ordering::Relaxed))
    }

    /// For a value that is about to be written.
    pub fn draft(&self, sort_key: SortKey, key: &[u8], size: usize, version: Version) -> Draft {
        // An entry is longer without a header, which must not keep a value of format 1 from being overwritten.
        let capacity = self.layout().checkpoint_capacity();
        let is_index_full = self.usage().bytes + (capacity / 16).min(PAGE as u64) > capacity;
        Draft::new(sort_key, key, version, size, size > BLOCK || is_index_full)
    }

    /// Frees the space of a value that will not be stored. No I/O of ours may still touch it.
    pub fn discard(&self, draft: Draft) {
        self.free(draft.extents());
    }

    /// The same for one that was finished.
    pub fn discard_value(&self, value: &Value) {
        self.free(value.extents());
    }

    fn free(&self, extents: impl Iterator<Item = Extent>) {
        let mut allocator = self.space();
        // Its list of free space may be gone, and the next recovery works that out anew.
        if !self.has_failed() {
            extents.for_each(|extent| allocator.free(extent));
        }
    }

    /// Adds to the pages that unfinished values may grow to, unless eviction could not free so many. The first always may.
    pub fn try_claim(&self, pages: PageCount) -> bool {
        let most = self.capacity_pages().0.saturating_sub(self.usage().pinned_pages.0);
        let add = |claimed| Some(claimed + pages.0).filter(|&sum| claimed == 0 || sum <= most);
        self.written.claimed_pages.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).is_ok()
    }

    pub fn end_claim(&self, pages: PageCount) {
        self.written.claimed_pages.fetch_sub(pages.0, Ordering::Relaxed);
    }

    pub fn capacity_pages(&self) -> PageCount {
        self.layout().data_pages()
            - PageCount(u64::from(self.superblock.owner_page.is_some()) + self.written.map_pages.get())
    }

    pub(super) fn note_map_pages(&self, pages: PageCount) {
        self.written.map_pages.set(pages.0);
    }

    /// The pages that are neither free nor in the index: unfinished writes, and old values that are still being read.
    pub fn pages_in_transfer(&self) -> PageCount {
        let capacity = self.capacity_pages();
        capacity - capacity.min(self.free_pages() + self.usage().pages)
    }

    /// The RAM of its keys, and of its list of free space.
    pub fn memory(&self) -> u64 {
        self.usage().memory + self.space().memory()
    }

    pub fn no_space_for(&self, size: usize) -> Failure {
        let (all, in_runs) = (self.free_pages(), self.space().free_pages_for_large_values());
        let (free, which) = match size > BLOCK && in_runs < all {
            true => (in_runs, " for values over 64 KiB"),
            false => (all, ""),
        };
        let (free, size) = (Size(free.bytes()), Size::of(size));
        let transfers = match self.pages_in_transfer().bytes() {
            0 => String::new(),
            bytes => format!(", or try again when the transfers that hold {} have ended", Size(bytes)),
        };
        Status::Full.because(format!(
            "drive {} is full: a value of {size}, with any headers, does not fit in the {free} that \
             is free{which}; delete some values (an overwrite needs room for both){transfers}",
            self.name
        ))
    }

    /// For a write that the file system under a sparse drive file refused.
    pub fn no_space_below(&self) -> Failure {
        Status::Full.because(format!(
            "drive {} is full: its file system has no room left; free some there",
            self.name
        ))
    }

    pub fn space(&self) -> MutexGuard<'_, Allocator> {
        self.written.allocator.lock()
    }

    /// Whether PUTs wait for space. In a cache, a new PUT must then queue behind them.
    pub fn has_space_waiters(&self) -> bool {
        self.written.has_space_waiters.load(Ordering::Relaxed)
    }

    pub fn set_space_waiters(&self, has_space_waiters: bool) {
        self.written.has_space_waiters.store(has_space_waiters, Ordering::Relaxed);
    }

    pub fn note_expired(&self) {
        self.written.expirations.add(1);
    }

    /// The owner holds it for writing while it changes the index. A read of one key has no need of it.
    pub fn index_changes(&self) -> &RwLock<()> {
        &self.written.index_changes
    }

    pub fn note_evicted(&self, size: usize) {
        self.written.evictions.add(1);
        self.written.evicted_bytes.add(size as u64);
    }

    /// The last hold on a value that is out of the index frees its space, so no I/O of ours may still touch it.
    #[inline(always)]
    pub fn release(&self, hold: &mut Hold) {
        // The index may be gone, or be that of the next mount.
        if !self.has_failed() {
            self.index.release(hold, |value| self.free(value.extents()));
        }
    }

    /// Changes the index. Only the journal's owner calls this, and only for a durable entry.
    pub fn apply(&self, sort_key: SortKey, entry: &Entry, checkpoint: Option<&CheckpointWriter>) {
        let mut displaced = Usage::default();
        let on_displaced = |old: &Value, is_held: bool| {
            displaced = Usage::of(Some(old));
            if !is_held && !entry.value().is_some_and(|new| new.shares_records_with(old)) {
                self.free(old.extents());
            }
        };
        match entry {
            Entry::Put(value) => {
                let skips_checkpoint = checkpoint.is_some_and(|writer| writer.has_yet_to_reach(sort_key));
                let head = CellHead::new(self.clock.now(), skips_checkpoint);
                self.index.insert(sort_key, &head, value, SLACK, on_displaced);
            }
            Entry::Delete(key) => self.index.remove(sort_key, key, on_displaced),
        }
        self.written.usage.set(self.usage().replacing(displaced, Usage::of(entry.value())));
    }

    #[inline]
    pub fn usage(&self) -> Usage {
        self.written.usage.get()
    }

    pub(super) fn note_checkpoint(&self, number: u64) {
        self.written.checkpoints.set(number);
    }

    /// Comes before the writes that `journal` has made durable are acknowledged.
    pub fn note_durable(&self, journal: &Journal) {
        self.written.durable_until.set(journal.durable_until);
    }

    pub(super) fn durable_until(&self) -> u64 {
        self.written.durable_until.get()
    }

    /// Writes have begun to wait for a checkpoint, because the journal is full.
    pub fn note_journal_stall(&self) {
        self.written.journal_stalls.add(1);
    }

    /// The bytes that the scrub may now read in a second, and how long it expects a pass to take.
    pub fn note_scrub_pace(&self, rate: u64, pass: Duration) {
        self.written.scrub_rate.set(rate);
        self.written.scrub_pass_s.set(pass.as_secs().max(1));
    }

    /// Stops the drive from serving until it is recovered again.
    pub fn fail(&self, reason: String) {
        if self.health.failure.set(reason.clone()).is_ok() {
            tracing::error!(drive = self.name, "drive {} has failed: {reason}", self.name);
        }
    }

    /// The same for a drive that has left its shard.
    pub fn retire(&self) {
        let _ = self.health.failure.set("it has been removed".to_owned());
    }

    /// Frees the memory of a failed drive. Every worker must have seen it fail, or one might miss a key.
    pub fn unload(&self) {
        assert!(self.has_failed(), "a drive that serves keeps its index");
        // Only once, since the next drive in its position takes the index's groups over.
        self.unloaded.call_once(|| {
            self.index.clear();
            *self.space() = Allocator::default();
            self.written.usage.set(Usage { memory: 0, ..self.usage() });
            // Another thread builds the next index, and would not get what this one took.
            trim_heap();
        });
    }

    /// Takes over from the failed drive that had its position.
    pub(super) fn succeed(&mut self, failed: &Self) {
        failed.unload();
        self.index.take_groups_of(&failed.index);
        if self.superblock.drive == failed.superblock.drive {
            self.health.remounts = failed.health.remounts + 1;
            *self.health.io_errors.get_mut() = failed.health.io_errors.load(Ordering::Relaxed);
        }
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.health.failure.get().is_some()
    }

    #[inline(always)]
    pub fn check_available(&self) -> Result<(), Failure> {
        if self.lease.is_none() && !self.has_failed() { Ok(()) } else { self.check_lease_and_health() }
    }

    fn check_lease_and_health(&self) -> Result<(), Failure> {
        // Here, so that a node which was paused neither answers from its index nor writes.
        if self.lease.as_ref().is_some_and(Lease::is_over) {
            self.fail(Lease::LOSS.to_owned());
        }
        self.health.failure.get().map_or(Ok(()), |reason| {
            let text = format!("drive {} has failed ({reason}); `nvmerail status` shows whether it is coming back, and `nvmerail drive replace` puts in another", self.name);
            Err(Status::Unavailable.because(text))
        })
    }

    /// Records that a value cannot be read back, and returns the failure for its reader.
    pub fn report_damage(&self, value: &Hold, damage: Damage) -> Failure {
        let drive = &self.name;
        self.report(value, |key| Status::Corrupt.because(format!(
            "drive {drive} holds a damaged record ({damage}) of key \"{key}\"; unless another copy repairs it, store the value again, or delete it"
        )))
    }

    /// As [`report_damage`](Self::report_damage), where the drive gave an error instead of bytes.
    pub fn report_unreadable(&self, value: &Hold, error: IoError) -> Failure {
        self.health.note_io_error();
        let drive = &self.name;
        self.report(value, |key| {
            Status::Io
                .because(format!("drive {drive} failed ({error}) to read key \"{key}\"; check the drive"))
        })
    }

    fn report(&self, value: &Hold, about: impl FnOnce(Escaped<'_>) -> Failure) -> Failure {
        if let Err(failure) = self.check_available() {
            return failure;
        }
        let key = self.held(value, |value| value.key().to_vec());
        let failure = about(Escaped(&key));
        if self.health.note_damaged(&key, value.version) {
            tracing::error!(drive = self.name, key = %Escaped(&key), "{}", failure.text);
        }
        failure
    }

    /// The whole value has been read back, so an earlier error was transient.
    pub fn note_sound(&self, value: &Hold) {
        if self.health.has_damaged() {
            self.health.note_sound(&self.held(value, |value| value.key().to_vec()));
        }
    }

    /// The key's damaged value has been replaced by a sound copy.
    pub fn note_repaired(&self, key: &[u8]) {
        self.health.note_sound(key);
    }

    /// The caller must have found the drive available in this step of its worker, so that the index is still there.
    pub fn held<T>(&self, hold: &Hold, read: impl FnOnce(&Value) -> T) -> T {
        self.index.with_held(hold, read)
    }

    pub fn free_pages(&self) -> PageCount {
        self.space().free_pages()
    }

    /// Without its traffic, which each worker counts for itself.
    pub fn status(&self) -> DriveStatus {
        let error = self.health.failure.get().cloned();
        // Once the drive has failed, its read errors say nothing about single keys.
        let damaged = self.health.damaged(|key, version| {
            error.is_none()
                && self.index.with(SortKey::of(key), key, |value: Cell<'_>| value.version()) == Some(version)
        });
        let mut budget = NAMED_DAMAGE_BYTES;
        let fits = |name: &String| budget.checked_sub(name.len()).inspect(|left| budget = *left).is_some();
        let mut status = DriveStatus::default();
        status.name = self.name.clone();
        status.position = self.superblock.position;
        status.state = if error.is_some() { DriveState::Failed } else { DriveState::Ok };
        status.error = error;
        status.keys = self.usage().keys;
        status.max_keys = self.layout().max_keys;
        status.free_keys = self.usage().free_keys(self.layout());
        status.index_bytes = self.memory();
        status.capacity_bytes = self.capacity_pages().bytes();
        let space = self.space();
        status.free_bytes = space.free_pages().bytes();
        status.free_bytes_for_large_values = space.free_pages_for_large_values().bytes();
        status.deallocates = space.is_deallocating();
        status.deallocation_backlog_bytes = space.backlog_pages().bytes();
        status.deallocated_bytes = space.deallocated_pages().bytes();
        status.write_unit_bytes = space.write_unit().bytes();
        drop(space);
        let usage = self.usage();
        status.expiring_keys = usage.expiring_keys;
        status.mean_expiry_s = usage.expiry_sum / usage.expiring_keys.max(1);
        status.expirations = self.written.expirations.get();
        status.pinned_bytes = usage.pinned_pages.bytes();
        status.evictions = self.written.evictions.get();
        status.evicted_bytes = self.written.evicted_bytes.get();
        status.checkpoints = self.written.checkpoints.get();
        status.journal_stalls = self.written.journal_stalls.get();
        status.scrub_bytes_per_s = self.written.scrub_rate.get();
        status.scrub_pass_s = Some(self.written.scrub_pass_s.get()).filter(|&seconds| seconds > 0);
        status.io_errors = self.health.io_errors.load(Ordering::Relaxed);
        status.remounts = self.health.remounts;
        status.scrub_passes = self.health.scrub_passes.get();
        status.scrub_progress = f64::from_bits(self.health.scrub_progress.get());
        status.scrubbed_bytes = self.health.scrubbed_bytes.get();
        status.repaired_pages = self.health.repaired_pages.get();
        status.damaged_key_count = damaged.len() as u64;
        status.damaged_keys = damaged.iter().map(|key| Escaped(key).to_string()).take_while(fits).collect();
        status
    }
}
