//! Which shards hold each slot, and the steps by which that comes to be as planned.
//!
//! Invariants:
//! - Every shard in a slot's `copies` has every write that was acknowledged or read.
//! - Only a slot's primary adds to them, and no step here takes the last one out.
//! - They lie on different nodes.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::{ClusterState, MAX_REPLICAS};
use nvmerail_proto::limits::narrow;
use nvmerail_proto::slots::{SLOTS, Slot, SlotSet};

/// A run of slots that have the same shards.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Group {
    pub slots: RangeInclusive<u16>,
    /// The primary, and then its backups.
    pub copies: Vec<usize>,
    /// What `copies` is to become. A shard that is only here is a learner.
    pub planned: Vec<usize>,
}

/// The slots that one shard has yet to copy from another.
pub struct Move {
    /// `None` for slots that no shard has.
    pub from: Option<usize>,
    pub to: usize,
    pub slots: SlotSet,
}

impl Group {
    pub fn primary(&self) -> Option<usize> {
        self.copies.first().copied()
    }

    pub fn backups(&self) -> &[usize] {
        self.copies.get(1..).unwrap_or_default()
    }

    pub fn learners(&self) -> impl Iterator<Item = usize> {
        self.planned.iter().copied().filter(|shard| !self.copies.contains(shard))
    }

    /// The shards that copy from its primary.
    pub fn followers(&self) -> impl Iterator<Item = usize> {
        self.backups().iter().copied().chain(self.learners().filter(|_| !self.copies.is_empty()))
    }

    /// Whether the shard has keys of it, or is getting them.
    pub fn involves(&self, shard: usize) -> bool {
        self.primary() == Some(shard) || self.followers().any(|follower| follower == shard)
    }

    pub fn is_settled(&self) -> bool {
        self.primary() == self.planned.first().copied()
            && self.copies.len() == self.planned.len()
            && self.learners().next().is_none()
    }
}

/// Moves `shard` to the front, if it is there.
pub(super) fn put_first(shards: &mut [usize], shard: usize) {
    if let Some(place) = shards.iter().position(|&other| other == shard) {
        shards[..=place].rotate_right(1);
    }
}

impl ClusterState {
    pub fn slots_where(&self, is_chosen: impl Fn(&Group) -> bool) -> SlotSet {
        self.groups.iter().filter(|group| is_chosen(group)).map(|group| group.slots.clone()).collect()
    }

    /// Those of which it is the primary.
    pub fn slots_of(&self, shard: usize) -> SlotSet {
        self.slots_where(|group| group.primary() == Some(shard))
    }

    /// Those of which it has a complete copy.
    pub fn held_by(&self, shard: usize) -> SlotSet {
        self.slots_where(|group| group.copies.contains(&shard))
    }

    pub fn unassigned(&self) -> SlotSet {
        self.slots_where(|group| group.copies.is_empty())
    }

    pub fn unsettled(&self) -> SlotSet {
        self.slots_where(|group| !group.is_settled())
    }

    /// Those that have some copies, but too few.
    pub fn short(&self) -> SlotSet {
        self.slots_where(|group| (1..self.replicas).contains(&group.copies.len()))
    }

    pub fn group_of(&self, Slot(slot): Slot) -> &Group {
        &self.groups[self.groups.partition_point(|group| *group.slots.end() < slot)]
    }

    pub fn moves(&self) -> Vec<Move> {
        let mut pairs = BTreeMap::<_, Vec<_>>::new();
        for group in &self.groups {
            group
                .learners()
                .for_each(|to| pairs.entry((to, group.primary())).or_default().push(group.slots.clone()));
        }
        pairs
            .into_iter()
            .map(|((to, from), runs)| Move { from, to, slots: runs.into_iter().collect() })
            .collect()
    }

    pub(super) fn are_groups_sound(&self) -> bool {
        let is_member = |&shard: &usize| self.shards.get(shard).is_some_and(|entry| !entry.node.is_empty());
        let are_apart = |shards: &[usize]| {
            let is_alone =
                |place: usize| shards[..place].iter().all(|&other| !self.share_a_node(other, shards[place]));
            shards.len() <= MAX_REPLICAS && shards.iter().all(is_member) && (0..shards.len()).all(is_alone)
        };
        let end = self.groups.iter().try_fold(0, |next, group| {
            let is_sound = *group.slots.start() == next
                && (next..=Slot::LAST.0).contains(group.slots.end())
                && are_apart(&group.copies)
                && are_apart(&group.planned)
                && (group.copies.is_empty() || !group.planned.is_empty());
            is_sound.then(|| group.slots.end() + 1)
        });
        end == Some(narrow(SLOTS))
    }

    /// Shows `change` each group. It returns for how many of the slots its change holds, and is then shown the rest.
    pub(super) fn split_groups(&mut self, mut change: impl FnMut(&Self, &mut Group) -> usize) {
        for mut rest in std::mem::take(&mut self.groups) {
            while !rest.slots.is_empty() {
                let mut head = rest.clone();
                let count: u16 = narrow(change(self, &mut head).clamp(1, rest.slots.len()));
                let (first, last) = (*rest.slots.start(), rest.slots.start() + count - 1);
                match self.groups.last_mut() {
                    Some(before) if (&before.copies, &before.planned) == (&head.copies, &head.planned) => {
                        before.slots = *before.slots.start()..=last;
                    }
                    _ => self.groups.push(Group { slots: first..=last, ..head }),
                }
                rest.slots = last + 1..=*rest.slots.end();
            }
        }
    }

    pub(super) fn change_groups(&mut self, slots: &SlotSet, mut change: impl FnMut(&Self, &mut Group)) {
        self.split_groups(|state, group| match slots.run_from(Slot(*group.slots.start())) {
            Some(run) if run.start() == group.slots.start() => {
                change(state, group);
                run.len()
            }
            run => run.map_or(SLOTS, |run| (run.start() - group.slots.start()).into()),
        });
    }

    /// For slots whose keys the shard has brought along.
    pub(super) fn give(&mut self, slots: &SlotSet, shard: usize) {
        self.change_groups(slots, |_, group| (group.copies, group.planned) = (vec![shard], vec![shard]));
    }

    /// Gives a shard the slots that are planned for it and that no shard has. It must hold no key of them.
    pub fn take_unassigned(&mut self, shard: usize) {
        self.change_groups(&self.unassigned(), |_, group| {
            group.copies.extend(group.planned.first().filter(|&&planned| planned == shard));
        });
    }

    /// A group's copies after one step towards its plan, in which a learner that is level may join them.
    pub fn next_copies(&self, group: &Group, learner: Option<usize>) -> Vec<usize> {
        let (mut copies, is_here) = (group.copies.clone(), |&shard: &usize| !self.shards[shard].is_away);
        if let Some(learner) =
            learner.filter(|&shard| is_here(&shard) && group.learners().any(|other| other == shard))
        {
            copies.retain(|&other| !self.share_a_node(other, learner));
            copies.push(learner);
        }
        while copies.len() > self.replicas
            && let Some(place) = copies.iter().rposition(|shard| !group.planned.contains(shard))
        {
            copies.remove(place);
        }
        group
            .planned
            .first()
            .copied()
            .filter(is_here)
            .into_iter()
            .for_each(|shard| put_first(&mut copies, shard));
        copies
    }

    /// Takes that step for those of `slots` that `primary` still has.
    pub fn advance(&mut self, primary: usize, slots: &SlotSet, learner: Option<usize>) {
        self.change_groups(&slots.within(&self.slots_of(primary)), |state, group| {
            group.copies = state.next_copies(group, learner);
        });
    }

    /// Takes a shard's copies of these slots out, but for last ones. It is then their learner.
    pub fn leave(&mut self, shard: usize, slots: &SlotSet) {
        self.change_groups(slots, |_, group| {
            if group.copies.len() > 1 {
                group.copies.retain(|&other| other != shard);
            }
        });
    }

    /// Has a primary go on without a backup that does not answer.
    pub fn drop_backup(&mut self, primary: usize, backup: usize) {
        let slots = self.slots_of(primary).within(&self.held_by(backup));
        self.shards[backup].is_away |= !slots.is_empty();
        self.leave(backup, &slots);
    }

    /// Has a backup take the place of a primary that does not answer.
    pub fn take_over(&mut self, backup: usize, primary: usize) {
        let slots = self.slots_of(primary).within(&self.held_by(backup));
        self.change_groups(&slots, |_, group| put_first(&mut group.copies, backup));
        self.drop_backup(backup, primary);
    }
}
