//! A shard's drive positions, how they change, and which of them has a key meanwhile.
//!
//! Invariants:
//! - A resize moves a key only if its position under the new weights differs from that under the previous ones.
//! - Whether such a key has moved is up to its previous drive alone, so no crash can leave two drives in disagreement.
//! - Every change raises the generation of each vacant position, which shuts out a drive that had or nearly got it.

use nvmerail_proto::limits::MAX_DRIVES;
use nvmerail_proto::placement::{KeyHash, Placement};
use nvmerail_proto::slots::{SLOTS, Slot};

/// One position in a shard. Every drive records all of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Member {
    pub weight: u64,
    /// It rises whenever the position changes hands.
    pub generation: u64,
    /// During a resize, the weight that it had before.
    pub previous_weight: u64,
    /// During a resize, the number of slots, from the first, in which it has given up the keys that move.
    pub moved_slots: usize,
}

impl Member {
    pub fn is_vacant(&self) -> bool {
        self.weight == 0 && self.previous_weight == 0
    }

    pub fn is_leaving(&self) -> bool {
        self.weight == 0 && self.previous_weight > 0
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Members {
    /// It rises whenever the positions or weights change.
    pub epoch: u64,
    /// It rises whenever a drive's keys are given up, so that a cluster can tell that the shard lacks some.
    pub losses: u32,
    pub all: Vec<Member>,
}

impl Members {
    pub fn with_weights(weights: impl IntoIterator<Item = u64>) -> Self {
        Self {
            epoch: 0,
            losses: 0,
            all: weights.into_iter().map(|weight| Member { weight, ..Member::default() }).collect(),
        }
    }

    pub fn is_occupied(&self, position: usize) -> bool {
        self.all.get(position).is_some_and(|member| !member.is_vacant())
    }

    pub fn occupied(&self) -> impl Iterator<Item = usize> {
        (0..self.all.len()).filter(|&position| self.is_occupied(position))
    }

    pub fn is_resizing(&self) -> bool {
        self.all.iter().any(|member| member.previous_weight > 0)
    }

    /// The slots in which every drive has given up the keys that move.
    pub fn moved_slots(&self) -> usize {
        self.occupied().map(|position| self.all[position].moved_slots).min().unwrap_or(0)
    }

    /// Whether a drive that holds `position` and has recorded `own` is the one that belongs there.
    pub fn has_drive(&self, position: usize, own: &Self) -> bool {
        self.is_occupied(position) && own.all[position].generation >= self.all[position].generation
    }

    /// Takes in how far the drive at `position` has itself recorded the resize.
    pub fn learn_progress(&mut self, position: usize, own: &Self) {
        if self.is_resizing() && own.is_resizing() {
            for (at, member) in self.all.iter_mut().enumerate() {
                let known = if at == position { own.all[at].moved_slots } else { own.moved_slots() };
                member.moved_slots = member.moved_slots.max(known);
            }
        }
    }

    fn changed(&self, change: impl Fn(usize, &mut Member)) -> Self {
        let mut all = self.all.clone();
        for (position, member) in all.iter_mut().enumerate() {
            change(position, member);
            member.generation += u64::from(member.is_vacant());
        }
        Self { epoch: self.epoch + 1, losses: self.losses, all }
    }

    /// With a vacant position that no earlier drive can claim. `None` if the shard has all that it can have.
    pub fn with_a_vacancy(&self) -> Option<(Self, usize)> {
        let position = (0..MAX_DRIVES).find(|&position| !self.is_occupied(position))?;
        let mut longer = self.clone();
        longer.all.resize(self.all.len().max(position + 1), Member::default());
        Some((longer.changed(|_, _| {}), position))
    }

    /// At the start of a resize that gives `position` this weight.
    pub fn resized(&self, position: usize, weight: u64) -> Self {
        assert!(!self.is_resizing(), "one resize runs at a time");
        self.changed(|at, member| {
            member.previous_weight = member.weight;
            member.weight = if at == position { weight } else { member.weight };
        })
    }

    /// At its end.
    pub fn settled(&self) -> Self {
        self.changed(|_, member| (member.previous_weight, member.moved_slots) = (0, 0))
    }

    /// With these drives and their keys gone at once. Some other must stay.
    pub fn without(&self, lost: &[usize]) -> Self {
        let left =
            || self.occupied().filter(|position| !lost.contains(position)).map(|position| self.all[position]);
        let has_target = left().any(|member| member.weight > 0);
        let goes_on = has_target && left().any(|member| member.previous_weight > 0);
        Self { losses: self.losses + 1, ..self.clone() }.changed(|position, member| {
            let Member { weight, generation, previous_weight, .. } = *member;
            if lost.contains(&position) {
                *member = Member { generation, ..Member::default() };
            } else if !goes_on {
                let weight = if has_target { weight } else { previous_weight };
                *member = Member { weight, generation, ..Member::default() };
            }
        })
    }
}

/// Which position has each key.
#[derive(Clone, Debug)]
pub struct DriveMap {
    members: Members,
    target: Placement,
    previous: Option<Placement>,
}

impl DriveMap {
    pub fn new(members: &Members) -> Self {
        let placement = |weight: fn(&Member) -> u64| Placement::new(members.all.iter().map(weight).collect());
        Self {
            members: members.clone(),
            target: placement(|member| member.weight),
            previous: members.is_resizing().then(|| placement(|member| member.previous_weight)),
        }
    }

    pub fn members(&self) -> &Members {
        &self.members
    }

    #[inline]
    pub fn is_resizing(&self) -> bool {
        self.previous.is_some()
    }

    #[inline]
    pub fn position_of(&self, hash: KeyHash, Slot(slot): Slot) -> usize {
        let previous = self.previous.as_ref().map(|previous| previous.position_of(hash));
        let has_it_still = |&position: &usize| usize::from(slot) >= self.members.all[position].moved_slots;
        previous.filter(has_it_still).unwrap_or_else(|| self.target_of(hash))
    }

    pub fn position_of_key(&self, key: &[u8]) -> usize {
        self.position_of(KeyHash::of(key), Slot::of(key))
    }

    /// Where a key lies once the resize has ended.
    #[inline]
    pub fn target_of(&self, hash: KeyHash) -> usize {
        self.target.position_of(hash)
    }

    /// Whether the drive at `position` serves this key, and has yet to give it up.
    pub fn is_leaving(&self, key: &[u8], position: usize) -> bool {
        self.position_of_key(key) == position && self.target_of(KeyHash::of(key)) != position
    }

    /// Whether the drive at `position` has given this key up.
    pub fn has_left(&self, key: &[u8], position: usize) -> bool {
        self.position_of_key(key) != position && self.target_of(KeyHash::of(key)) != position
    }

    /// The slots in which some drive has given keys up.
    pub fn begun_slots(&self) -> usize {
        self.members.all.iter().map(|member| member.moved_slots).max().unwrap_or(0).min(SLOTS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn weights(members: &Members) -> Vec<(u64, u64)> {
        members.all.iter().map(|member| (member.previous_weight, member.weight)).collect()
    }

    #[test]
    fn a_position_that_is_used_again_shuts_its_earlier_drive_out() {
        let first = Members::with_weights([5, 5]);
        let (vacant, position) = first.resized(0, 0).settled().with_a_vacancy().unwrap();
        let again = vacant.resized(position, 7);
        assert_eq!((position, weights(&again)), (0, vec![(0, 7), (5, 5)]));
        assert!(!again.has_drive(0, &first) && again.has_drive(1, &first) && again.has_drive(0, &again));
    }

    #[test]
    fn a_resize_ends_when_all_of_its_sources_or_all_of_its_targets_are_lost() {
        let removing = Members::with_weights([5, 6]).resized(0, 0);
        assert_eq!(weights(&removing.without(&[1])), [(0, 5), (0, 0)]);
        let adding = Members::with_weights([5]).with_a_vacancy().unwrap().0.resized(1, 6);
        assert_eq!(weights(&adding.without(&[0])), [(0, 0), (0, 6)]);
        let of_three = Members::with_weights([5, 6, 7]).resized(0, 0);
        assert_eq!(weights(&of_three.without(&[1])), [(5, 0), (0, 0), (7, 7)]);
    }
}
