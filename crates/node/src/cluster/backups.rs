//! Planning where the backups lie.
//!
//! Those of one primary are spread over several shards, so that its load and its repair are too if it fails.

use std::collections::BTreeMap;

use super::groups::put_first;
use super::planner::apportion;
use super::{ClusterState, Group};
use nvmerail_proto::slots::{SLOTS, SlotSet};

/// The slots of one primary are cut into about this many runs.
const SPREAD: usize = 8;

/// For each shard that takes backups: its capacity, and for how many slots it is planned as one.
struct Takers(BTreeMap<usize, (u64, usize)>);

impl Takers {
    fn new(state: &ClusterState, numbers: &[usize]) -> Self {
        let mut takers =
            Self(numbers.iter().map(|&number| (number, (state.shards[number].capacity, 0))).collect());
        for group in &state.groups {
            for backup in group.planned.iter().skip(1) {
                takers.0.entry(*backup).and_modify(|(_, slots)| *slots += group.slots.len());
            }
        }
        takers
    }

    fn run_len(&self, group: &Group) -> usize {
        group.slots.len().min(SLOTS.div_ceil(SPREAD * self.0.len().max(1)))
    }

    fn slots(&mut self, number: usize) -> &mut usize {
        &mut self.0.get_mut(&number).expect("it is a taker").1
    }

    /// The one with the fewest for its capacity, on another node than each of `others`.
    fn emptiest(&self, state: &ClusterState, others: &[usize]) -> Option<usize> {
        self.emptiest_among(state, others, |_| true)
    }

    fn emptiest_among(
        &self,
        state: &ClusterState,
        others: &[usize],
        is_chosen: impl Fn(usize) -> bool,
    ) -> Option<usize> {
        let fullness =
            |&(capacity, slots): &(u64, usize)| ((slots as u128) << 64) / u128::from(capacity.max(1));
        let apart = self
            .0
            .iter()
            .filter(|(number, _)| others.iter().all(|&other| !state.share_a_node(other, **number)));
        apart
            .filter(|(number, _)| is_chosen(**number))
            .min_by_key(|(_, taker)| fullness(taker))
            .map(|(&number, _)| number)
    }
}

impl ClusterState {
    /// Plans the backups that these slots lack, as far as the takers' nodes allow.
    pub(super) fn add_backups(&mut self, slots: &SlotSet, takers: &[usize]) {
        let mut takers = Takers::new(self, takers);
        self.split_groups(|state, group| {
            let (run_len, before) = (takers.run_len(group), group.planned.len());
            while slots.includes_range(&group.slots)
                && (1..state.replicas).contains(&group.planned.len())
                && let Some(backup) = takers.emptiest(state, &group.planned)
            {
                *takers.slots(backup) += run_len;
                group.planned.push(backup);
            }
            if group.planned.len() > before { run_len } else { SLOTS }
        });
    }

    /// Moves planned backups until the takers have them in proportion to their capacity, as far as their nodes allow.
    pub(super) fn balance_backups(&mut self, numbers: &[usize]) {
        let capacities = Vec::from_iter(numbers.iter().map(|&number| self.shards[number].capacity));
        let shares: BTreeMap<_, _> =
            numbers.iter().copied().zip(apportion((self.replicas - 1) * SLOTS, &capacities)).collect();
        // Shards that have a copy already go first, since that moves no data.
        self.shift_backups(&shares, |group, shard| group.copies.contains(&shard));
        self.shift_backups(&shares, |_, _| true);
    }

    fn shift_backups(&mut self, shares: &BTreeMap<usize, usize>, may_take: impl Fn(&Group, usize) -> bool) {
        let (mut takers, mut has_moved) = (Takers::new(self, &Vec::from_iter(shares.keys().copied())), true);
        while std::mem::take(&mut has_moved) {
            self.split_groups(|state, group| {
                for place in 1..group.planned.len() {
                    let mut others = group.planned.clone();
                    let from = others.remove(place);
                    let Some(to) = takers
                        .emptiest_among(state, &others, |to| may_take(group, to))
                        .filter(|_| shares.contains_key(&from))
                    else {
                        continue;
                    };
                    let surplus = takers.slots(from).saturating_sub(shares[&from]);
                    let count =
                        surplus.min(shares[&to].saturating_sub(*takers.slots(to))).min(takers.run_len(group));
                    if count > 0 {
                        *takers.slots(from) -= count;
                        *takers.slots(to) += count;
                        (group.planned[place], has_moved) = (to, true);
                        return count;
                    }
                }
                SLOTS
            });
        }
    }

    /// Plans other shards for the copies that a primary's slots lack, also in place of the learners that are `gone`.
    /// One of those stays where no other can take its place.
    pub fn rebuild(&mut self, primary: usize, gone: &[usize]) {
        let is_taker = |(number, shard): (usize, &super::ShardEntry)| {
            (shard.capacity > 0 && !shard.is_draining && !shard.is_away && !gone.contains(&number))
                .then_some(number)
        };
        let (numbers, own) = (Vec::from_iter(self.members().filter_map(is_taker)), self.slots_of(primary));
        let (before, takers) = (self.groups.clone(), Takers::new(self, &numbers));
        self.change_groups(&own, |state, group| {
            for lost in Vec::from_iter(group.learners().filter(|learner| gone.contains(learner))) {
                let mut others = Vec::from_iter(group.planned.iter().copied().filter(|&other| other != lost));
                if others.is_empty() {
                    group.planned = vec![primary];
                } else if takers.emptiest(state, &others).is_some() {
                    put_first(&mut others, primary);
                    group.planned = others;
                }
            }
        });
        self.add_backups(&own, &numbers);
        if self.groups != before {
            self.planned_at = self.epoch;
            gone.iter().for_each(|&number| self.shards[number].is_away = true);
        }
    }
}
