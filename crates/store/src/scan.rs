//! A walk over the keys of some slots on all drives of a shard, in steps that are short enough for the loop.

use std::ops::RangeInclusive;

use crate::{Shard, SortKey, Value};
use nvmerail_proto::slots::{Slot, SlotSet};

/// It visits each key that is there throughout once. It passes over drives that do not serve.
pub struct Scan {
    slots: SlotSet,
    /// The drives that are left. It is at the last of them.
    positions: Vec<usize>,
    next: SortKey,
    expired_by: Option<u64>,
}

impl Scan {
    pub fn new(shard: &Shard, slots: SlotSet) -> Self {
        Self { slots, positions: shard.positions().collect(), next: SortKey::default(), expired_by: None }
    }

    /// Only over the values that have expired by `now`.
    pub fn of_expired(shard: &Shard, slots: SlotSet, now: u64) -> Self {
        let drives = shard.drives().filter(|(_, drive)| drive.usage().expiring_keys > 0);
        let positions = drives.map(|(_, drive)| drive.superblock.position).collect();
        Self { slots, positions, next: SortKey::default(), expired_by: Some(now) }
    }

    pub fn is_over(&self) -> bool {
        self.positions.is_empty()
    }

    /// Visits a few hundred values at most, each with its drive's position.
    pub fn step(&mut self, shard: &Shard, mut visit: impl FnMut(usize, &Value)) {
        let Some(&position) = self.positions.last() else { return };
        let from = |run: RangeInclusive<u16>| self.next.max(SortKey::first_of(Slot(*run.start())));
        let place = self.slots.run_from(self.next.slot()).map(from).zip(shard.serving(position).ok());
        let next = place.and_then(|(from, (_, drive))| {
            drive.index.scan_some(from, self.expired_by, |value| {
                if self.slots.contains(Slot::of(value.key())) {
                    visit(position, &value);
                }
            })
        });
        self.next = next.unwrap_or_default();
        self.positions.truncate(self.positions.len() - usize::from(next.is_none()));
    }
}
