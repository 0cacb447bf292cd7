//! Planning which slots move where. It is a pure function of the map and of what the shards hold.

use std::collections::BTreeMap;

use super::groups::put_first;
use super::{ClusterError, ClusterState, Move, refuse};
use nvmerail_proto::limits::narrow;
use nvmerail_proto::slots::{SLOTS, Slot, SlotSet};
use nvmerail_proto::text::{Size, count};

/// No plan fills a shard beyond this many hundredths, since keys are not spread perfectly evenly.
const FULLEST: u64 = 90;

/// What a shard holds, and could hold.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub bytes: u64,
    pub capacity: u64,
    pub keys: u64,
    pub max_keys: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goal {
    /// Every shard that is not draining gets slots in proportion to its capacity.
    Balance,
    /// Only the slots of draining shards move, and those that no shard has.
    Drain,
    /// Only the latter.
    Assign,
    /// As for a drain, but the backups are also spread by capacity.
    Replicate,
}

/// Splits `whole` in proportion to the weights, with nothing left over.
pub(super) fn apportion(whole: usize, weights: &[u64]) -> Vec<usize> {
    let (total, mut sum, mut given) =
        (weights.iter().map(|&weight| u128::from(weight)).sum::<u128>().max(1), 0, 0);
    let share = |&weight: &u64| {
        sum += u128::from(weight);
        let upto: usize = narrow(whole as u128 * sum / total);
        upto - std::mem::replace(&mut given, upto)
    };
    weights.iter().map(share).collect()
}

impl ClusterState {
    /// Replaces the plan. `loads` has each shard that can take part, and for each other one the reason.
    pub fn plan(
        &mut self,
        goal: Goal,
        drops: bool,
        loads: &BTreeMap<usize, Result<Load, String>>,
    ) -> Result<(), ClusterError> {
        let before = self.clone();
        let load = |number: usize| match loads.get(&number) {
            Some(Ok(load)) if before.shards[number].id.is_some() => Ok(*load),
            other => {
                let (node, why) = (&before.shards[number].node, other.and_then(|load| load.clone().err()));
                refuse(format!(
                    "node {node} cannot take part, so nothing was changed: {}",
                    why.unwrap_or("it has only just joined; try again".to_owned())
                ))
            }
        };
        if self.members().any(|(_, shard)| {
            self.members()
                .any(|(_, other)| other.id.and(shard.id).is_some() && other.is_cache != shard.is_cache)
        }) {
            return refuse(
                "some nodes are caches and some are stores, so no slot may move; give all the same `when_full`",
            );
        }
        if drops && self.members().any(|(_, shard)| !shard.is_cache) {
            return refuse("only a cache may drop its values; leave --drop out");
        }
        let is_taker = |&number: &usize| {
            !self.shards[number].is_draining && (goal == Goal::Balance || load(number).is_ok())
        };
        let takers = Vec::from_iter(self.members().map(|(number, _)| number).filter(is_taker));
        if takers.is_empty() {
            return refuse(
                "no node can take slots, so nothing was changed; start another, or give slots to a drained one with `nvmerail cluster rebalance --undrain NODE`",
            );
        }
        if goal != Goal::Assign {
            self.check_replicas(&takers)?;
        }
        for &number in &takers {
            self.shards[number].capacity = load(number)?.capacity;
        }
        // What a draining node has in its other shards can still be saved.
        let is_stuck = |number: usize| {
            load(number).is_err()
                && before.shards_of(&before.shards[number].node).into_iter().any(|other| load(other).is_ok())
        };
        let is_leaving = |number: usize| {
            before.shards[number].is_draining
                && (goal == Goal::Balance || (goal != Goal::Assign && !is_stuck(number)))
        };
        self.plan_from_the_copies();
        self.plan_primaries(&takers, goal, is_leaving);
        self.change_groups(&SlotSet::all(), |state, group| {
            group.planned.retain(|&number| !is_leaving(number));
            group.planned.truncate(state.replicas);
        });
        self.add_backups(&SlotSet::all(), &takers);
        if matches!(goal, Goal::Balance | Goal::Replicate) {
            self.balance_backups(&takers);
        }
        self.drops = drops;
        let moves = self.moves();
        takers.iter().try_for_each(|&to| self.check_room(to, &moves, load))?;
        if (&self.groups, drops) != (&before.groups, before.drops) {
            self.planned_at = self.epoch;
        }
        Ok(())
    }

    fn check_replicas(&self, takers: &[usize]) -> Result<(), ClusterError> {
        let nodes =
            std::collections::BTreeSet::from_iter(takers.iter().map(|&number| &self.shards[number].node));
        if self.replicas > 1 && self.shards[takers[0]].is_cache {
            refuse(
                "a cache keeps one copy of each slot, since evictions would make copies differ; nothing was changed",
            )
        } else if nodes.len() < self.replicas {
            refuse(format!(
                "{} copies need as many nodes, and only {} can take slots, so nothing was changed; start another, or ask \
                 for fewer with `nvmerail cluster replicas`",
                self.replicas,
                count(nodes.len(), "node")
            ))
        } else {
            Ok(())
        }
    }

    /// Forgets the plan, but for the learners of copies that are missing.
    fn plan_from_the_copies(&mut self) {
        self.change_groups(&SlotSet::all(), |state, group| {
            let earlier = std::mem::replace(&mut group.planned, group.copies.clone());
            for &learner in earlier.iter().filter(|&&number| !state.shards[number].is_draining) {
                let is_apart = group.planned.iter().all(|&other| !state.share_a_node(other, learner));
                if (1..state.replicas).contains(&group.planned.len()) && is_apart {
                    group.planned.push(learner);
                }
            }
            earlier.first().into_iter().for_each(|&primary| put_first(&mut group.planned, primary));
        });
    }

    fn plan_primaries(&mut self, takers: &[usize], goal: Goal, is_leaving: impl Fn(usize) -> bool) {
        let capacities = Vec::from_iter(takers.iter().map(|&number| self.shards[number].capacity));
        let shares: BTreeMap<_, _> = takers.iter().copied().zip(apportion(SLOTS, &capacities)).collect();
        let slots_of = |number| self.slots_where(|group| group.planned.first() == Some(&number));
        let mut pool = Vec::from_iter(self.unassigned().iter());
        for (number, _) in self.members() {
            let kept = match shares.get(&number) {
                Some(&share) if goal == Goal::Balance => share,
                _ if is_leaving(number) => 0,
                _ => SLOTS,
            };
            pool.extend(slots_of(number).iter().skip(kept));
        }
        let lacks = Vec::from_iter(
            shares.iter().map(|(number, share)| share.saturating_sub(slots_of(*number).len()) as u64),
        );
        let mut rest: &[Slot] = &pool;
        for (&to, share) in takers.iter().zip(apportion(pool.len(), &lacks)) {
            let slots = rest.split_off(..share).unwrap_or_default().iter().copied().collect();
            self.change_groups(&slots, |state, group| {
                group.planned.retain(|&other| !state.share_a_node(other, to));
                group.planned.insert(0, to);
            });
        }
    }

    /// The part of its source's load that a move takes along, if keys are spread evenly.
    pub fn share_of(&self, each: &Move, whole: u64) -> u64 {
        let all = each.from.filter(|_| !self.drops).map_or(0, |from| self.held_by(from).len());
        narrow((u128::from(whole) * each.slots.len() as u128).checked_div(all as u128).unwrap_or(0))
    }

    fn check_room(
        &self,
        to: usize,
        moves: &[Move],
        load: impl Fn(usize) -> Result<Load, ClusterError>,
    ) -> Result<(), ClusterError> {
        let (own, mut bytes, mut keys) = (load(to)?, 0, 0);
        for (each, from) in
            moves.iter().filter(|each| each.to == to).filter_map(|each| Some((each, each.from?)))
        {
            let theirs = load(from)?;
            (bytes, keys) =
                (bytes + self.share_of(each, theirs.bytes), keys + self.share_of(each, theirs.keys));
        }
        let lacks = if bytes > 0 && own.bytes + bytes > own.capacity / 100 * FULLEST {
            format!("{} more, and has {} free", Size(bytes), Size(own.capacity - own.bytes))
        } else if keys > 0 && own.keys + keys > own.max_keys * FULLEST / 100 {
            format!("{keys} more keys, and has room for {}", own.max_keys - own.keys)
        } else {
            return Ok(());
        };
        let (node, fix) = (
            &self.shards[to].node,
            if self.shards[to].is_cache { "add --drop" } else { "delete some values" },
        );
        refuse(format!(
            "there is no room, so nothing was changed: node {node} would get about {lacks}, of which a move leaves a \
             tenth of the whole alone; add a node or a drive first, or {fix}"
        ))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::cluster::{Candidate, Id};

    fn joined(count: usize) -> ClusterState {
        let mut state = ClusterState::new("c", Id::default(), 1, &[]);
        for number in 0..count {
            let addresses = Some(vec![format!("tcp://h{number}").parse().unwrap()]);
            let shard = Candidate { id: Some(Id([narrow(number); 16])), addresses, ..Candidate::default() };
            state.admit(&format!("n{number}"), &[shard]).unwrap();
        }
        state
    }

    fn loads(capacities: &[u64], bytes: u64) -> BTreeMap<usize, Result<Load, String>> {
        capacities
            .iter()
            .map(|&capacity| Ok(Load { bytes, capacity, keys: 0, max_keys: 1 }))
            .enumerate()
            .collect()
    }

    /// Returns how many slots have been copied.
    fn carry_out(state: &mut ClusterState, goal: Goal, capacities: &[u64]) -> usize {
        *state = state.changed(|state| state.plan(goal, false, &loads(capacities, 0))).unwrap();
        settle(state)
    }

    fn settle(state: &mut ClusterState) -> usize {
        let (copied, shards) =
            (state.moves().iter().map(|each| each.slots.len()).sum(), 0..state.shards.len());
        shards.clone().for_each(|shard| state.take_unassigned(shard));
        for learner in shards.map(Some).chain([None]) {
            state.change_groups(&SlotSet::all(), |state, group| {
                group.copies = state.next_copies(group, learner)
            });
            assert!(state.are_groups_sound());
        }
        assert!(state.unsettled().is_empty());
        copied
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(32))]

        #[test]
        fn slots_follow_capacity_and_only_those_that_must_move_do(capacities in prop::collection::vec(1_u64 << 30..1 << 46, 3..9)) {
            let (mut state, last) = (joined(capacities.len()), capacities.len() - 1);
            state.shards[last].is_draining = true;
            prop_assert_eq!(carry_out(&mut state, Goal::Balance, &capacities), SLOTS);
            state.shards[last].is_draining = false;
            let moved = carry_out(&mut state, Goal::Balance, &capacities);
            prop_assert!(moved <= state.slots_of(last).len() + capacities.len());
            let total: u64 = capacities.iter().sum();
            for (shard, capacity) in capacities.iter().enumerate() {
                prop_assert!((state.slots_of(shard).len() as u64).abs_diff(capacity * SLOTS as u64 / total) <= 1);
            }
            prop_assert_eq!(carry_out(&mut state, Goal::Balance, &capacities), 0);

            state.shards[0].is_draining = true;
            let own = state.slots_of(0).len();
            prop_assert_eq!(carry_out(&mut state, Goal::Drain, &capacities), own);
            prop_assert!(state.slots_of(0).is_empty() && state.unassigned().is_empty());
        }
    }

    #[test]
    fn copies_are_even_and_a_new_node_is_all_that_copies() {
        for (nodes, replicas) in [(3, 2), (4, 2), (9, 2), (4, 3), (5, 3), (12, 3)] {
            let (mut state, capacities) = (ClusterState { replicas, ..joined(nodes) }, vec![1 << 40; nodes]);
            state.shards[0].is_draining = true;
            carry_out(&mut state, Goal::Balance, &capacities);
            state.shards[0].is_draining = false;
            let (copied, share) =
                (carry_out(&mut state, Goal::Balance, &capacities), replicas * SLOTS / nodes);
            let held = Vec::from_iter((0..nodes).map(|shard| state.held_by(shard).len()));
            assert!(held.iter().all(|held| held.abs_diff(share) <= share / 20), "{held:?} of {replicas}");
            assert!(copied <= share + share / 10, "{copied} of {replicas} on {nodes}");
            assert_eq!((carry_out(&mut state, Goal::Balance, &capacities), state.short().len()), (0, 0));
        }
    }

    #[test]
    fn the_copies_of_a_lost_node_are_rebuilt_on_many_and_from_many() {
        let mut state = ClusterState { replicas: 2, ..joined(10) };
        carry_out(&mut state, Goal::Balance, &[1 << 40; 10]);
        let held = state.held_by(0);
        (1..10).for_each(|other| state.take_over(other, 0));
        (1..10).for_each(|other| state.drop_backup(other, 0));
        assert_eq!(state.short(), held);
        (1..10).for_each(|other| state.rebuild(other, &[0]));
        let ends = |end: fn(&Move) -> Option<usize>| {
            std::collections::BTreeSet::from_iter(state.moves().iter().map(end)).len()
        };
        assert!(ends(|each| each.from) >= 7 && ends(|each| Some(each.to)) >= 7);
        assert_eq!((settle(&mut state), state.short().len(), state.held_by(0).len()), (held.len(), 0, 0));
    }

    #[test]
    fn copies_need_as_many_nodes_and_the_last_one_is_never_dropped() {
        let plan = |state: &ClusterState| {
            state.changed(|state| state.plan(Goal::Balance, false, &loads(&[1000; 2], 0)))
        };
        let mut state = ClusterState { replicas: 3, ..joined(2) };
        assert!(plan(&state).unwrap_err().to_string().contains("3 copies need as many nodes"));
        state.replicas = 2;
        carry_out(&mut state, Goal::Balance, &[1000; 2]);
        state.leave(0, &SlotSet::all());
        state.take_over(0, 1);
        state.leave(1, &SlotSet::all());
        state.rebuild(1, &[0]);
        assert_eq!((state.slots_of(1), state.moves()[0].slots.len()), (SlotSet::all(), SLOTS));
    }

    #[test]
    fn a_drain_needs_room_elsewhere_and_its_own_node_but_no_other() {
        let mut state = joined(3);
        carry_out(&mut state, Goal::Balance, &[1000; 3]);
        state.shards[0].is_draining = true;
        let drain = |loads| {
            state.changed(|state| state.plan(Goal::Drain, false, &loads)).map_err(|error| error.to_string())
        };
        assert!(drain(loads(&[1000; 3], 590)).is_ok());
        assert!(drain(loads(&[1000; 3], 610)).unwrap_err().contains("no room"));
        let with_down = |number| {
            BTreeMap::from_iter(loads(&[1000; 3], 100).into_iter().chain([(number, Err("down".to_owned()))]))
        };
        assert!(drain(with_down(2)).unwrap().moves().iter().all(|each| each.to == 1));
        assert!(drain(with_down(0)).unwrap_err().contains("node n0 cannot take part"));
    }
}
