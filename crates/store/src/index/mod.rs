//! One drive's keys in memory, in the order of their [`SortKey`]s, and in many groups so that workers rarely
//! meet at a lock.
//!
//! Invariants:
//! - Any worker reads and holds. Only the journal's owner inserts and removes, and only what is durable.
//! - A call works on one small partition, however many keys there are.
//! - A value that is held can be found by its [`Hold`], even once it has been replaced or deleted.

mod group;
mod partition;
#[cfg(test)]
mod tests;

use std::ops::Deref;
use std::sync::Arc;

use crossbeam_utils::CachePadded;
use spin::Yield;
use spin::mutex::{SpinMutex, SpinMutexGuard};

pub use self::group::SLACK;
pub use self::partition::{Cell, CellHead, Packed};

use self::group::{Group, has_key};
use self::partition::{Partition, Place, len_of_cell};
use crate::value::Summary;
use crate::{SortKey, Value};
use nvmerail_proto::limits::narrow;
use nvmerail_proto::slots::{SLOTS, Slot, SlotSet};
use nvmerail_proto::stats::Counter;
use nvmerail_proto::wire::Version;
use nvmerail_sys::memory::prefetch;

/// What a key counts for in the memory budget beyond its own bytes and an eighth of them, if its value is
/// headerless and in one extent.
pub const INDEX_BYTES_PER_KEY: u64 = 58;
/// A key's slots in its partition's table, and its part of the partition itself.
const TABLE_BYTES: u64 = 6;
/// Recovery sorts a copy of every extent.
const SORTED_EXTENT_BYTES: u64 = 8;

/// Few enough for one partition, which then lies beside its lock.
const KEYS_PER_GROUP: u64 = 256;

/// About as many loads as a core can have on their way.
pub const PRELOADS: usize = 16;

/// What a value counts for in the memory budget, with the most spare room and garbage that it can have.
pub fn memory_of(value: &Value) -> u64 {
    let packed = len_of_cell(value) as u64 + TABLE_BYTES;
    packed + (2 * packed).div_ceil(SLACK as u64) + SORTED_EXTENT_BYTES * value.extents().len() as u64
}

/// It keeps a value's space from being reused. Hand it to [`Drive::release`](crate::Drive::release) when done.
#[must_use]
pub struct Hold {
    summary: Summary,
    place: Place,
    /// It tells a value from its repaired copy, which has the same version.
    first_extent: [u8; 8],
    is_released: bool,
}

impl Deref for Hold {
    type Target = Summary;

    #[inline]
    fn deref(&self) -> &Summary {
        &self.summary
    }
}

pub struct Index {
    /// They are held for well under a microsecond, and this lock takes one atomic operation where others take two.
    groups: Arc<[CachePadded<SpinMutex<Group, Yield>>]>,
    /// How many keys each group has. They lie together, so that adding them up is quick.
    keys: Arc<[Counter]>,
    /// For each slot, the sum of its values' [digests](Value::digest).
    digests: Arc<[Counter]>,
    shift: u32,
}

impl Index {
    pub fn new(max_keys: u64) -> Self {
        let count = (max_keys / KEYS_PER_GROUP).clamp(64, SLOTS as u64).next_power_of_two();
        let shift = 64 - count.ilog2();
        let groups = (0..count).map(|number| SpinMutex::new(Group::new(SortKey(number << shift))).into());
        let zeros = |count| (0..count).map(|_| Counter::default()).collect();
        Self { groups: groups.collect(), keys: zeros(count), digests: zeros(SLOTS as u64), shift }
    }

    pub fn group_count(&self) -> usize {
        self.groups.len()
    }

    /// The RAM that it takes with no key in it.
    pub fn base_memory(&self) -> u64 {
        (size_of_val(&*self.groups) + size_of_val(&*self.keys) + size_of_val(&*self.digests)) as u64
    }

    #[inline]
    pub(super) fn group_of(&self, sort_key: SortKey) -> usize {
        narrow(sort_key.0 >> self.shift)
    }

    #[inline(always)]
    fn lock(&self, sort_key: SortKey) -> SpinMutexGuard<'_, Group> {
        self.groups[self.group_of(sort_key)].lock()
    }

    #[inline(always)]
    pub fn with<T>(&self, sort_key: SortKey, key: &[u8], read: impl FnOnce(Cell<'_>) -> T) -> Option<T> {
        self.lock(sort_key).partition(sort_key).find(
            sort_key,
            has_key(key),
            #[inline(always)]
            |cell, _| read(cell),
        )
    }

    /// `None` unless its key still has that version.
    pub fn with_version<T>(
        &self,
        sort_key: SortKey,
        version: Version,
        read: impl FnOnce(Cell<'_>) -> T,
    ) -> Option<T> {
        let is_it = |cell: &Cell<'_>| cell.is_current() && is_version(cell, sort_key, version);
        self.lock(sort_key).partition(sort_key).find(sort_key, is_it, |cell, _| read(cell))
    }

    pub(super) fn digest(&self, Slot(slot): Slot) -> u64 {
        self.digests[usize::from(slot)].get()
    }

    fn change_digest(&self, sort_key: SortKey, old: Option<&Value>, new: Option<&Value>) {
        let (sum, of) =
            (&self.digests[usize::from(sort_key.slot().0)], |value: &Value| value.digest(sort_key));
        sum.set(sum.get().wrapping_sub(old.map_or(0, of)).wrapping_add(new.map_or(0, of)));
    }

    /// It visits only the keys of groups that lie partly outside `slots`.
    pub(super) fn count_in(&self, slots: &SlotSet) -> u64 {
        let width = SLOTS / self.groups.len();
        let count = |group: usize| {
            let inside =
                (group * width..(group + 1) * width).filter(|&slot| slots.contains(Slot(narrow(slot))));
            match inside.count() {
                0 => 0,
                all if all == width => self.keys[group].get(),
                _ => {
                    let (mut next, mut keys) = (Some(SortKey((group as u64) << self.shift)), 0);
                    while let Some(from) = next.filter(|&from| self.group_of(from) == group) {
                        next =
                            self.scan(from, |value| keys += u64::from(slots.contains(Slot::of(value.key()))));
                    }
                    keys
                }
            }
        };
        (0..self.groups.len()).map(count).sum()
    }

    /// The index must not have been cleared since.
    pub(super) fn with_held<T>(&self, hold: &Hold, read: impl FnOnce(&Value) -> T) -> T {
        read(&self.lock(hold.sort_key).partition(hold.sort_key).held(hold))
    }

    /// `on_last` gets the value if it is out of the index, and this was its last hold.
    #[inline(always)]
    pub(super) fn release(&self, hold: &mut Hold, on_last: impl FnOnce(&Value)) {
        assert!(!std::mem::replace(&mut hold.is_released, true), "a hold was released twice");
        if let Some(cell) = self.lock(hold.sort_key).partition(hold.sort_key).release(hold) {
            on_last(&cell);
        }
    }

    #[inline]
    pub(super) fn prefetch_group(&self, sort_key: SortKey) {
        let group = &self.groups[self.group_of(sort_key)];
        prefetch(group);
        prefetch(std::ptr::from_ref(group).wrapping_byte_add(64));
    }

    /// Prefetches what up to [`PRELOADS`] look-ups will read in their groups. The second pass needs what the first has fetched.
    pub fn preload<'a>(keys: impl Iterator<Item = (&'a Self, SortKey)>) {
        let mut locked = [const { None }; PRELOADS];
        for (place, (index, key)) in locked.iter_mut().zip(keys) {
            // It never waits for a lock, so holding several cannot deadlock.
            if let Some(mut group) = index.groups[index.group_of(key)].try_lock() {
                group.partition(key).prefetch_slot(key);
                *place = Some((group, key));
            }
        }
        for (mut group, key) in locked.iter_mut().filter_map(Option::take) {
            group.partition(key).prefetch_cell(key);
        }
    }

    /// `on_replaced` gets the old value, and whether it is held. A partition that has to grow gets spare room
    /// for one part in `slack`.
    pub(super) fn insert(
        &self,
        sort_key: SortKey,
        head: &CellHead,
        value: &Value,
        slack: usize,
        on_replaced: impl FnOnce(&Value, bool),
    ) {
        debug_assert_eq!(sort_key, SortKey::of(value.key()));
        let mut added = 1;
        self.lock(sort_key).insert(sort_key, head, value, slack, |old, is_held| {
            added = 0;
            self.change_digest(sort_key, Some(old), None);
            on_replaced(old, is_held);
        });
        self.change_digest(sort_key, None, Some(value));
        self.keys[self.group_of(sort_key)].add(added);
    }

    pub(super) fn remove(&self, sort_key: SortKey, key: &[u8], on_removed: impl FnOnce(&Value, bool)) {
        self.lock(sort_key).remove(sort_key, key, |old, is_held| {
            let keys = &self.keys[self.group_of(sort_key)];
            keys.set(keys.get() - 1);
            self.change_digest(sort_key, Some(old), None);
            on_removed(old, is_held);
        });
    }

    pub(super) fn is_empty(&self, group: usize) -> bool {
        self.keys[group].get() == 0
    }

    /// Gives a group that has no keys and no holds all of its cells at once, in order.
    pub(super) fn fill(&self, group: usize, cells: &[(SortKey, Packed<'_>)]) {
        self.groups[group].lock().fill(cells);
        self.keys[group].set(cells.len() as u64);
        cells.iter().for_each(|&(sort_key, (_, value))| self.change_digest(sort_key, None, Some(value)));
    }

    /// Frees a group's spare room, and visits its values.
    pub(super) fn shrink(&self, group: usize, mut visit: impl FnMut(&Value)) {
        for partition in self.groups[group].lock().partitions() {
            if !partition.is_tight() {
                // A copy fills a gap in the heap. Shrinking it in place would leave one, too small to use.
                let old = std::mem::replace(partition, Partition::new(partition.start));
                partition.rebuild(|| true, old.packed(), 0, usize::MAX);
            }
            partition.for_each(|cell| visit(&cell));
        }
    }

    pub(super) fn clear(&self) {
        self.groups.iter().for_each(|group| group.lock().clear());
        self.keys.iter().chain(&*self.digests).for_each(|counter| counter.set(0));
    }

    /// Moves into the groups of an index that has been cleared, but that can never be dropped.
    pub(super) fn take_groups_of(&mut self, unused: &Self) {
        self.digests.iter().zip(unused.digests.iter()).for_each(|(own, kept)| kept.set(own.get()));
        self.digests = Arc::clone(&unused.digests);
        if self.shift == unused.shift {
            let pairs = self.groups.iter().zip(unused.groups.iter());
            pairs.for_each(|(own, kept)| std::mem::swap(&mut *own.lock(), &mut *kept.lock()));
            self.keys.iter().zip(unused.keys.iter()).for_each(|(own, kept)| kept.set(own.get()));
            (self.groups, self.keys) = (Arc::clone(&unused.groups), Arc::clone(&unused.keys));
        }
    }

    /// Visits a few hundred values at most, in no order: all from `from` up to the sort key that it returns,
    /// or to the end if that is `None`. So the keys of one slot can be listed without a look at the others.
    pub fn scan(&self, from: SortKey, visit: impl FnMut(Cell<'_>)) -> Option<SortKey> {
        self.scan_some(from, None, visit)
    }

    /// With a time, it visits only the values that have expired by then.
    pub(super) fn scan_some(
        &self,
        from: SortKey,
        expired_by: Option<u64>,
        mut visit: impl FnMut(Cell<'_>),
    ) -> Option<SortKey> {
        let mut group = self.lock(from);
        let partition = group.partition(from);
        let is_whole = partition.start == from;
        let visit = |cell: Cell<'_>| {
            if is_whole || SortKey::of(cell.key()) >= from {
                visit(cell);
            }
        };
        match expired_by {
            Some(now) => partition.for_each_expired(now, visit),
            None => partition.for_each(visit),
        }
        let next_group = || (self.group_of(from) as u64 + 1).checked_mul(1 << self.shift).map(SortKey);
        group.end_of_partition(from).or_else(next_group)
    }

    /// Visits every value, locking one partition at a time.
    pub(super) fn for_each(&self, mut visit: impl FnMut(Cell<'_>)) {
        let mut next = Some(SortKey::default());
        while let Some(from) = next {
            next = self.scan(from, &mut visit);
        }
    }

    /// The starts of `count` partitions at even distances among the keys, the first `phase` / 2^32 of such a
    /// distance from the lowest.
    pub fn spread(&self, count: u32, phase: u32) -> impl Iterator<Item = SortKey> {
        let total: u64 = self.keys.iter().map(Counter::get).sum();
        let (mut group, mut before) = (0, 0);
        (0..count).map_while(move |nth| {
            let rank =
                (u128::from(nth) << 32 | u128::from(phase)) * u128::from(total) / (u128::from(count) << 32);
            let rank: u64 = narrow(rank);
            let keys = loop {
                let keys = self.keys.get(group)?.get();
                if rank < before + keys {
                    break keys;
                }
                (group, before) = (group + 1, before + keys);
            };
            let mut locked = self.groups[group].lock();
            let partitions = locked.partitions();
            Some(partitions[narrow::<usize, _>((rank - before) * partitions.len() as u64 / keys)].start)
        })
    }

    /// Visits up to `each` values from each of `places` partitions that are [spread](Self::spread) out.
    pub(super) fn sample(&self, places: u32, each: usize, random: u32, mut visit: impl FnMut(Cell<'_>)) {
        for (nth, start) in (1..).zip(self.spread(places, random)) {
            self.lock(start).partition(start).sample(random.wrapping_mul(nth), each, &mut visit);
        }
    }
}

/// Two keys may share a version.
#[inline]
fn is_version(value: &Value, sort_key: SortKey, version: Version) -> bool {
    value.version() == version && SortKey::hash_part_of(value.key()) == sort_key.hash_part()
}
