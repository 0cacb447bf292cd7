//! The changes that one follower has yet to confirm.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::LEAST_COST;
use nvmerail_proto::limits::narrow;
use nvmerail_proto::slots::SlotSet;
use nvmerail_store::{Drive, Entry, SortKey, Value};

const BUCKETS: usize = 1 << 14;

/// Counts the unconfirmed changes of all followers by their keys' hashes, so that most reads take no lock to see that theirs has none.
pub struct ChangeFilter(Box<[AtomicU32]>);

impl Default for ChangeFilter {
    fn default() -> Self {
        Self((0..BUCKETS).map(|_| AtomicU32::new(0)).collect())
    }
}

impl ChangeFilter {
    #[inline]
    fn bucket(&self, SortKey(sort_key): SortKey) -> &AtomicU32 {
        &self.0[narrow::<usize, _>(sort_key % BUCKETS as u64)]
    }

    /// Ask after the look-up. A change is counted before it is in the index, whose lock orders the two.
    #[inline]
    pub fn may_have(&self, sort_key: SortKey) -> bool {
        self.bucket(sort_key).load(Ordering::Relaxed) > 0
    }
}

pub struct Change {
    pub sort_key: SortKey,
    pub key: Box<[u8]>,
    /// About how many bytes it takes to copy.
    cost: usize,
    /// 1 if it has created its key, and -1 if it has deleted it.
    pub added_keys: i8,
}

pub struct Changes {
    filter: Arc<ChangeFilter>,
    by_number: BTreeMap<u64, Change>,
    by_key: BTreeSet<(SortKey, u64)>,
    /// About how much RAM they take.
    pub memory: usize,
}

impl Change {
    /// For an entry that `drive` has yet to put in its index.
    pub fn of(sort_key: SortKey, entry: &Entry, drive: &Drive) -> Self {
        let existed = drive.index.with(sort_key, entry.key(), |_| ()).is_some();
        Self {
            sort_key,
            key: entry.key().into(),
            cost: entry.value().map_or(0, Value::size).max(LEAST_COST),
            added_keys: i8::from(entry.value().is_some()) - i8::from(existed),
        }
    }

    fn memory(&self) -> usize {
        self.key.len() + 3 * size_of::<Self>()
    }
}

impl Changes {
    pub fn new(filter: &Arc<ChangeFilter>) -> Self {
        Self { filter: Arc::clone(filter), by_number: BTreeMap::new(), by_key: BTreeSet::new(), memory: 0 }
    }

    pub fn add(&mut self, number: u64, change: Change) {
        self.filter.bucket(change.sort_key).fetch_add(1, Ordering::Relaxed);
        self.by_key.insert((change.sort_key, number));
        self.memory += change.memory();
        self.by_number.insert(number, change);
    }

    fn remove(&mut self, number: u64) {
        let change = self.by_number.remove(&number).expect("its number was just looked up");
        self.filter.bucket(change.sort_key).fetch_sub(1, Ordering::Relaxed);
        self.by_key.remove(&(change.sort_key, number));
        self.memory -= change.memory();
    }

    /// Those with these numbers that are of the same key.
    fn of_key<'a>(&'a self, change: &'a Change, numbers: RangeInclusive<u64>) -> impl Iterator<Item = u64> {
        let alike =
            self.by_key.range((change.sort_key, *numbers.start())..=(change.sort_key, *numbers.end()));
        alike.map(|&(_, number)| number).filter(|number| self.by_number[number].key == change.key)
    }

    /// Also the earlier ones of its key.
    pub fn confirm(&mut self, number: u64) {
        let confirmed =
            self.by_number.get(&number).map(|change| Vec::from_iter(self.of_key(change, 0..=number)));
        confirmed.into_iter().flatten().for_each(|number| self.remove(number));
    }

    pub fn retain(&mut self, slots: &SlotSet) {
        let others = self.by_key.iter().filter(|(sort_key, _)| !slots.contains(sort_key.slot()));
        Vec::from_iter(others.map(|&(_, number)| number)).into_iter().for_each(|number| self.remove(number));
    }

    /// Those after `number` that are the last of their keys.
    pub fn after(&self, number: u64) -> impl Iterator<Item = (u64, &Change)> {
        let later = self.by_number.range(number + 1..).map(|(&number, change)| (number, change));
        later.filter(|(number, change)| self.of_key(change, number + 1..=u64::MAX).next().is_none())
    }

    /// Whether it has one of these keys and slots, up to the number `until`.
    pub fn has_any(&self, keys: &RangeInclusive<SortKey>, slots: &SlotSet, until: u64) -> bool {
        let mut among = self.by_key.range((*keys.start(), 0)..=(*keys.end(), u64::MAX));
        among.any(|&(sort_key, number)| number <= until && slots.contains(sort_key.slot()))
    }

    pub fn within(&self, slots: &SlotSet) -> impl Iterator<Item = (&u64, &Change)> {
        self.by_number.iter().filter(|(_, change)| slots.contains(change.sort_key.slot()))
    }

    pub fn cost_of(&self, slots: &SlotSet) -> usize {
        self.within(slots).map(|(_, change)| change.cost).sum()
    }
}

impl Drop for Changes {
    fn drop(&mut self) {
        self.retain(&SlotSet::default());
    }
}
