//! Planning which slots move where. It is a pure function of the map and of what the shards hold.

use std::collections::BTreeMap;

use super::{ClusterError, ClusterState, Move, refuse};
use nvmerail_proto::limits::narrow;
use nvmerail_proto::slots::{SLOTS, Slot, SlotSet};
use nvmerail_proto::text::Size;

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
}

/// Splits `whole` in proportion to the weights, with nothing left over.
fn apportion(whole: usize, weights: &[u64]) -> Vec<usize> {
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
    /// Replaces the moves. `loads` has each shard that can take part, and for each other one the reason.
    pub fn plan(
        &mut self,
        goal: Goal,
        drops: bool,
        loads: &BTreeMap<usize, Result<Load, String>>,
    ) -> Result<(), ClusterError> {
        let load = |number: usize| match loads.get(&number) {
            Some(Ok(load)) if self.shards[number].id.is_some() => Ok(*load),
            other => {
                let (node, why) = (&self.shards[number].node, other.and_then(|load| load.clone().err()));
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
        let capacities =
            takers.iter().map(|&number| Ok(load(number)?.capacity)).collect::<Result<Vec<_>, _>>()?;
        let targets: BTreeMap<_, _> = takers.iter().copied().zip(apportion(SLOTS, &capacities)).collect();

        let mut pool = Vec::from_iter(self.unassigned().iter().map(|slot| (None, slot)));
        for (number, shard) in self.members() {
            let kept = match (goal, targets.get(&number)) {
                (Goal::Balance, Some(&target)) => target,
                // What its node has in its other shards can still be saved.
                (Goal::Drain, _)
                    if load(number).is_err()
                        && self.shards_of(&shard.node).into_iter().any(|other| load(other).is_ok()) =>
                {
                    SLOTS
                }
                (Goal::Balance | Goal::Drain, _) if shard.is_draining => 0,
                _ => SLOTS,
            };
            pool.extend(shard.slots.iter().skip(kept).map(|slot| (Some(number), slot)));
        }
        let lacks = Vec::from_iter(
            targets
                .iter()
                .map(|(&number, target)| target.saturating_sub(self.shards[number].slots.len()) as u64),
        );
        let (mut rest, mut moves): (&[(Option<usize>, Slot)], _) = (&pool, Vec::new());
        for (&to, share) in takers.iter().zip(apportion(pool.len(), &lacks)) {
            for run in rest.split_off(..share).unwrap_or_default().chunk_by(|a, b| a.0 == b.0) {
                let slots: SlotSet = run.iter().map(|(_, slot)| *slot).collect();
                moves.push(Move { id: 0, from: run[0].0, to, slots, drops });
            }
        }
        for &to in &takers {
            self.check_room(to, &moves, load)?;
        }
        for each in &mut moves {
            // One that is under way keeps its id, and so what it has copied.
            let earlier = self.moves.iter().find(|earlier| Move { id: 0, ..(*earlier).clone() } == *each);
            each.id = earlier.map_or(self.last_move + 1, |earlier| earlier.id);
            self.last_move = self.last_move.max(each.id);
        }
        self.moves = moves;
        Ok(())
    }

    /// The part of its source's load that a move takes along, if keys are spread evenly.
    pub fn share_of(&self, each: &Move, whole: u64) -> u64 {
        let all = each.from.filter(|_| !each.drops).map_or(0, |from| self.shards[from].slots.len());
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
        let mut state = ClusterState::new("c", Id::default(), &[]);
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

    /// Returns how many slots have moved.
    fn carry_out(state: &mut ClusterState, goal: Goal, capacities: &[u64]) -> usize {
        *state = state.changed(|state| state.plan(goal, false, &loads(capacities, 0))).unwrap();
        let moved = state.moving(|_| true).len();
        state.moves.clone().iter().for_each(|each| state.swap(each.id, &each.slots).unwrap());
        moved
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
            prop_assert!(moved <= state.shards[last].slots.len() + capacities.len());
            let total: u64 = capacities.iter().sum();
            for (shard, capacity) in state.shards.iter().zip(&capacities) {
                prop_assert!((shard.slots.len() as u64).abs_diff(capacity * SLOTS as u64 / total) <= 1);
            }
            prop_assert_eq!(carry_out(&mut state, Goal::Balance, &capacities), 0);

            state.shards[0].is_draining = true;
            let own = state.shards[0].slots.len();
            prop_assert_eq!(carry_out(&mut state, Goal::Drain, &capacities), own);
            prop_assert!(state.shards[0].slots.is_empty() && state.unassigned().is_empty());
        }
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
        assert!(drain(with_down(2)).unwrap().moves.iter().all(|each| each.to == 1));
        assert!(drain(with_down(0)).unwrap_err().contains("node n0 cannot take part"));
    }
}
