//! Finding the keys that a shard no longer needs: those of slots that it has given away, and old copies after a resize.

use super::super::routing::Routing;
use nvmerail_proto::limits::narrow;
use nvmerail_proto::slots::{Slot, SlotSet};
use nvmerail_store::{Mounts, Shard};

/// All that decides which keys are needless. While it stays the same, none becomes so.
#[derive(Clone, PartialEq, Eq)]
pub struct Purge {
    pub mounts: Mounts,
    kept: Option<SlotSet>,
    /// A slot may have been kept for a while and then no more, and a purge has passed over its keys meanwhile.
    kept_since: u64,
    members_epoch: u64,
    /// The slots in which all drives have given keys up, and those in which any has.
    moved_slots: (usize, usize),
    deletes_strays: bool,
}

impl Purge {
    /// `None` while a drive is out, unless it is about to be given up.
    pub fn of(shard: &Shard, routing: &Routing) -> Option<Self> {
        let serving = shard.positions().filter_map(|position| Some(shard.serving(position).ok()?.0));
        let mounts = if routing.deletes_strays { serving.collect() } else { shard.mounts().ok()? };
        let (members, deletes_strays) = (routing.drives.members(), routing.deletes_strays);
        let moved_slots = (members.moved_slots(), routing.drives.begun_slots());
        Some(Self {
            mounts,
            kept: routing.kept.clone(),
            kept_since: routing.kept_since,
            members_epoch: members.epoch,
            moved_slots,
            deletes_strays,
        })
    }

    /// The slots that may have needless keys, if `earlier` has been carried out.
    pub fn slots_since(&self, earlier: Option<&Self>) -> SlotSet {
        let is_alike =
            |earlier: &&Self| (&earlier.mounts, earlier.members_epoch) == (&self.mounts, self.members_epoch);
        let first = earlier.filter(is_alike).map_or(0, |earlier| earlier.moved_slots.0);
        let resized: SlotSet = (first..self.moved_slots.1).map(|slot| Slot(narrow(slot))).collect();
        match &self.kept {
            _ if self.deletes_strays => SlotSet::all(),
            Some(kept) => SlotSet::all().without(kept).with(&resized),
            None => resized,
        }
    }
}

pub fn is_needless(key: &[u8], position: usize, routing: &Routing) -> bool {
    let drives = &routing.drives;
    routing.kept.as_ref().is_some_and(|kept| !kept.contains(Slot::of(key)))
        || (drives.is_resizing() && drives.has_left(key, position))
        || (routing.deletes_strays && drives.position_of_key(key) != position)
}
