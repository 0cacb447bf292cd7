//! The partitions behind one lock. They split as they grow and merge as they shrink, so that each stays
//! small however unevenly the keys fall into slots.
//!
//! Invariants:
//! - There is at least one. They are in order, and each ends where the next starts.
//! - Each starts at a sort key that a cursor can name.

use smallvec::{SmallVec, smallvec};

use super::partition::{Cell, CellHead, Packed, Partition, len_of_cell};
use crate::{SortKey, Value};

/// A partition with more bytes splits. Rebuilding one then takes some microseconds.
const MAX_BYTES: usize = 16 << 10;
/// A partition has spare room for one part in this many, and may have as much garbage.
pub const SLACK: usize = 16;

pub struct Group(SmallVec<[Partition; 1]>);

impl Group {
    pub fn new(start: SortKey) -> Self {
        Self(smallvec![Partition::new(start)])
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.0[0].start);
    }

    /// Replaces all that it has. The cells must be in order, and of different keys.
    pub fn fill(&mut self, cells: &[(SortKey, Packed<'_>)]) {
        let start = self.0[0].start;
        self.0.clear();
        self.append(start, cells);
    }

    fn append(&mut self, start: SortKey, cells: &[(SortKey, Packed<'_>)]) {
        let bytes: usize = cells.iter().map(|(_, (cell, _))| cell.len()).sum();
        if bytes > MAX_BYTES
            && let Some(cut) = roundest_between(cells[0].0, cells[cells.len() - 1].0)
        {
            let (low, high) = cells.split_at(cells.partition_point(|(key, _)| *key < cut));
            self.append(start, low);
            return self.append(cut, high);
        }
        let mut partition = Partition::new(start);
        partition.rebuild(|| true, cells.iter().map(|(_, cell)| *cell), 0, usize::MAX);
        self.0.push(partition);
    }

    fn place_of(&self, sort_key: SortKey) -> usize {
        self.0[1..].partition_point(|partition| partition.start <= sort_key)
    }

    #[inline(always)]
    pub fn partition(&mut self, sort_key: SortKey) -> &mut Partition {
        let place = if self.0.len() == 1 { 0 } else { self.place_of(sort_key) };
        &mut self.0.as_mut_slice()[place]
    }

    pub fn partitions(&mut self) -> &mut [Partition] {
        &mut self.0
    }

    /// Where the partition of `sort_key` ends, unless it is the last.
    pub fn end_of_partition(&self, sort_key: SortKey) -> Option<SortKey> {
        self.0.get(self.place_of(sort_key) + 1).map(|next| next.start)
    }

    /// `on_replaced` gets the old value, and whether it is held. If only the attributes change, the holds pass to the new one.
    pub fn insert(
        &mut self,
        sort_key: SortKey,
        head: &CellHead,
        value: &Value,
        slack: usize,
        on_replaced: impl FnOnce(&Value, bool),
    ) {
        let (partition, len) = (self.partition(sort_key), len_of_cell(value));
        let (mut reused, mut head) = (None, *head);
        if let Some(slot) = partition.find(sort_key, has_key(value.key()), |_, slot| slot) {
            let old = partition.cell(slot);
            if old.is_held() && old.shares_records_with(value) {
                head = partition.pass_holds_on(slot, &head);
            }
            let old = partition.cell(slot);
            on_replaced(&old, old.is_held());
            if !old.is_held() && len_of_cell(&old) == len {
                return partition.overwrite(slot, &head, value);
            }
            reused = partition.retire(slot).then_some(slot);
        }
        while !self.partition(sort_key).has_room(len) {
            let place = self.place_of(sort_key);
            if self.0[place].bytes() <= MAX_BYTES || !self.split(place, slack) {
                self.rebuild(place, len, slack);
            }
            reused = None;
        }
        self.partition(sort_key).push(sort_key, &head, value, reused);
        self.collect_garbage(sort_key);
    }

    /// `on_removed` gets the value, and whether it is held.
    pub fn remove(&mut self, sort_key: SortKey, key: &[u8], on_removed: impl FnOnce(&Value, bool)) {
        let partition = self.partition(sort_key);
        if let Some(slot) = partition.find(sort_key, has_key(key), |_, slot| slot) {
            let old = partition.cell(slot);
            on_removed(&old, old.is_held());
            partition.retire(slot);
            self.collect_garbage(sort_key);
        }
    }

    fn rebuild(&mut self, place: usize, room: usize, slack: usize) {
        self.0[place].rebuild(|| true, std::iter::empty(), room, slack);
    }

    /// `false` if its keys are too alike.
    fn split(&mut self, place: usize, slack: usize) -> bool {
        let old = &self.0[place];
        let cells = Vec::from_iter(old.packed().map(|cell| (SortKey::of(cell.1.key()), cell)));
        let (least, most) = cells
            .iter()
            .fold((u64::MAX, 0), |(least, most), (SortKey(key), _)| (least.min(*key), most.max(*key)));
        let Some(cut) = roundest_between(SortKey(least), SortKey(most)) else { return false };
        let mut high = Partition::new(cut);
        high.rebuild(|| true, cells.iter().filter(|(key, _)| *key >= cut).map(|(_, cell)| *cell), 0, slack);
        let mut are_low = Vec::from_iter(cells.iter().map(|(key, _)| *key < cut)).into_iter();
        self.0[place].rebuild(|| are_low.next() == Some(true), std::iter::empty(), 0, slack);
        self.0.insert(place + 1, high);
        true
    }

    fn collect_garbage(&mut self, sort_key: SortKey) {
        let place = self.place_of(sort_key);
        let bytes = self.0[place].bytes();
        if self.0[place].garbage() <= bytes / SLACK {
            return;
        }
        let is_small = |other: &Partition| bytes == 0 || bytes + other.bytes() <= MAX_BYTES / 2;
        let mut neighbours = place.checked_sub(1).into_iter().chain([place + 1]);
        let Some(other) = neighbours.find(|&other| self.0.get(other).is_some_and(is_small)) else {
            return self.rebuild(place, 0, SLACK);
        };
        let high = self.0.remove(place.max(other));
        self.0[place.min(other)].rebuild(|| true, high.packed(), 0, SLACK);
        if self.0.len() < self.0.capacity() / 4 {
            self.0.shrink_to_fit();
        }
    }
}

/// Where a partition is cut, so that those of all drives end at the same sort keys. `None` if no cursor lies between.
fn roundest_between(SortKey(least): SortKey, SortKey(most): SortKey) -> Option<SortKey> {
    let bit = (least ^ most).checked_ilog2().filter(|&bit| bit >= SortKey::BELOW_A_CURSOR)?;
    Some(SortKey(most >> bit << bit))
}

#[inline]
pub fn has_key(key: &[u8]) -> impl Fn(&Cell<'_>) -> bool {
    move |cell| cell.is_current() && cell.key() == key
}
