//! Deleting the keys that a shard no longer needs: those of slots that it has given away, and old copies after a resize.

use std::collections::VecDeque;

use super::super::context::Context;
use super::super::routing::Routing;
use super::tasks::{Host, Origin, Task, Tasks};
use nvmerail_proto::limits::narrow;
use nvmerail_proto::slots::{Slot, SlotSet};
use nvmerail_proto::wire::FeedEntry;
use nvmerail_store::{Mounts, Scan, Shard, SortKey};

/// A scan stops for a step after so many of its own, and while so many keys wait.
const SCAN_STEPS: usize = 32;
const ENOUGH_KEYS: usize = 1024;

/// All that decides which keys are needless. While it stays the same, none becomes so.
#[derive(Clone, PartialEq, Eq)]
struct Purge {
    mounts: Mounts,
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
    fn of(shard: &Shard, routing: &Routing) -> Option<Self> {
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
    fn slots_since(&self, earlier: Option<&Self>) -> SlotSet {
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

fn is_needless(key: &[u8], position: usize, routing: &Routing) -> bool {
    let drives = &routing.drives;
    routing.kept.as_ref().is_some_and(|kept| !kept.contains(Slot::of(key)))
        || (drives.is_resizing() && drives.has_left(key, position))
        || (routing.deletes_strays && drives.position_of_key(key) != position)
}

#[derive(Default)]
pub struct Purger {
    /// With the number of the routing that has called for it.
    running: Option<(Purge, u64, Scan)>,
    done: Option<Purge>,
    waiting: VecDeque<Task>,
    /// Whether another may be needed.
    is_due: bool,
}

impl Purger {
    pub fn is_idle(&self) -> bool {
        self.running.is_none() && !self.is_due
    }

    /// Call it at each tick, and whenever the routing has changed.
    pub fn review(&mut self, routing: &Routing) {
        self.waiting.retain(|task| is_needless(&task.entry.key, task.position, routing));
        self.is_due = true;
    }

    /// It begins anew at the next review.
    pub fn give_up(&mut self) {
        (self.running, self.is_due) = (None, false);
        self.waiting.clear();
    }

    /// Until a pause has ended, another worker may look for a key on the drive that it has just left.
    fn may_work(&self, cx: &Context) -> bool {
        !self.is_idle() && cx.routing.paused.is_none()
    }

    /// Starts the next task, and returns whether there was one.
    pub fn start_task(&mut self, tasks: &mut Tasks, host: &mut Host<'_>) -> bool {
        let may_start = |task: &Task| self.may_work(host.cx) && !tasks.is_at_work_on(task.sort_key, false);
        let task = self.waiting.front().is_some_and(may_start).then(|| self.waiting.pop_front()).flatten();
        task.map(|task| tasks.start(task, host)).is_some()
    }

    /// Finds the next keys. Returns whether it did anything.
    pub fn advance(&mut self, tasks: &Tasks, cx: &Context) -> bool {
        if !self.may_work(cx) {
            return false;
        }
        let (shard, routing) = (&cx.shard_state.shard, &*cx.routing);
        match &mut self.running {
            Some((_, _, scan)) if !scan.is_over() => {
                let has_room = self.waiting.len() < ENOUGH_KEYS;
                for _ in 0..SCAN_STEPS {
                    if self.waiting.len() < ENOUGH_KEYS {
                        scan.step(shard, |position, value| {
                            let (key, origin) = (value.key(), Origin::Purge);
                            let task = || Task {
                                origin,
                                sort_key: SortKey::of(key),
                                position,
                                entry: FeedEntry::absent(key.into()),
                            };
                            self.waiting.extend(is_needless(key, position, routing).then(task));
                        });
                    }
                }
                has_room
            }
            // A copy that is still on its way would land behind the scan.
            _ if !self.waiting.is_empty()
                || tasks.running().any(|task| {
                    task.origin == Origin::Purge || is_needless(&task.entry.key, task.position, routing)
                }) =>
            {
                false
            }
            Some((purge, number, _)) => {
                if Purge::of(shard, routing).is_some_and(|now| now.mounts == purge.mounts) {
                    note_purged(*number, cx);
                    self.done = Some(purge.clone());
                }
                (self.running, self.is_due) = (None, true);
                true
            }
            None => {
                self.is_due = false;
                match Purge::of(shard, routing) {
                    Some(purge) if self.done.as_ref() != Some(&purge) => {
                        let scan = Scan::new(shard, purge.slots_since(self.done.as_ref()));
                        self.running = Some((purge, routing.number, scan));
                    }
                    Some(_) => note_purged(routing.number, cx),
                    None => {}
                }
                self.running.is_some()
            }
        }
    }
}

fn note_purged(number: u64, cx: &Context) {
    if std::mem::replace(&mut cx.shard_state.moves.lock().purged, number) != number {
        cx.shard_state.moves.wake_coordinator();
    }
}
