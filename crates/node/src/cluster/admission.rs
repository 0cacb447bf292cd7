//! Nodes coming into the map, and going out of it. No stored key may be stranded or hidden by either.

use super::{ClusterError, ClusterState, Group, Id, ShardEntry, refuse};
use nvmerail_proto::config::Address;
use nvmerail_proto::slots::{SLOTS, SlotSet};
use nvmerail_proto::text::count;

/// What a starting node knows of one of its shards.
#[derive(Clone, Debug, Default)]
pub struct Candidate {
    /// `None` if none of its drives can be read.
    pub id: Option<Id>,
    /// `None` if only `advertise` could tell.
    pub addresses: Option<Vec<Address>>,
    pub has_joined: bool,
    /// The slots that it last served.
    pub served: SlotSet,
    /// Also if a drive that might is missing.
    pub holds_keys: bool,
    pub is_cache: bool,
}

impl ClusterState {
    /// Adds a node, or ties the shards of a map file to their drives. For a member it changes nothing.
    pub fn admit(&mut self, node: &str, shards: &[Candidate]) -> Result<(), ClusterError> {
        let is_ours =
            |entry: &ShardEntry| entry.id.is_some() && shards.iter().any(|shard| shard.id == entry.id);
        if let Some((_, other)) = self.members().find(|(_, entry)| is_ours(entry) && entry.node != node) {
            return refuse(format!(
                "these drives are those of node {}, not {node}; correct `cluster.node`",
                other.node
            ));
        }
        let numbers = self.shards_of(node);
        let entries = || numbers.iter().map(|&number| &self.shards[number]);
        if !entries().any(is_ours) && shards.iter().any(|shard| shard.has_joined) {
            return Err(ClusterError::Removed(node.to_owned()));
        }
        if numbers.is_empty() {
            return self.add(node, shards);
        }
        // Other nodes have taken over all that it had, so it may come back with erased drives.
        let is_vacant = |number: usize| self.shards[number].is_away && self.held_by(number).is_empty();
        let is_erased = |shard: &Candidate| shard.id.is_some() && !shard.has_joined && !shard.holds_keys;
        let returns_erased = |(&number, shard): (&usize, &Candidate)| is_vacant(number) && is_erased(shard);
        let erased = Vec::from_iter(numbers.iter().zip(shards).map(returns_erased));
        if !entries().any(is_ours) && entries().any(|entry| entry.id.is_some()) && erased.contains(&false) {
            let is_last_copy = |group: &Group| matches!(group.copies[..], [only] if numbers.contains(&only));
            if self.replicas > 1 && shards.iter().all(is_erased) && !self.groups.iter().any(is_last_copy) {
                return refuse(format!(
                    "the name {node} is taken by a node with other drives; choose another `cluster.node`. If this is that node \
                     with its drives erased, start it again in a few seconds, once the others have taken its slots over"
                ));
            }
            return refuse(format!(
                "the name {node} is taken by a node with other drives; choose another `cluster.node`. If that node's \
                 drives are gone for good, first run `nvmerail cluster remove {node} --accept-data-loss`"
            ));
        }
        if numbers.len() != shards.len() {
            let (there, here) = (count(numbers.len(), "shard"), shards.len());
            return refuse(format!(
                "node {node} has joined with {there}, but its config has {here}; put the earlier ones back"
            ));
        }
        for (place, (&number, shard)) in numbers.iter().zip(shards).enumerate() {
            let slots = self.slots_of(number);
            let entry = &mut self.shards[number];
            if entry.id != shard.id && is_ours(entry) {
                return refuse(format!(
                    "the shards of node {node} stand in another order than when it joined; put them back"
                ));
            }
            if erased[place] && entry.id != shard.id {
                (entry.id, entry.losses, self.planned_at) = (shard.id, 0, self.epoch);
            }
            if entry.id.is_none() && shard.id.is_some() {
                if shard.served != slots {
                    return refuse(format!(
                        "the map gives slots {} to shard {place} of node {node}, but its drives have served {}; check \
                         `cluster.node` and the map file. If the drives were erased, run `nvmerail cluster remove {node} --accept-data-loss`",
                        slots,
                        if shard.served.is_empty() { "none".to_owned() } else { shard.served.to_string() }
                    ));
                }
                (entry.id, entry.is_cache) = (shard.id, shard.is_cache);
            }
        }
        Ok(())
    }

    fn add(&mut self, node: &str, shards: &[Candidate]) -> Result<(), ClusterError> {
        let is_awaited = |&(number, entry): &(usize, &ShardEntry)| {
            entry.id.is_none()
                && shards
                    .iter()
                    .any(|shard| !shard.served.is_empty() && shard.served == self.slots_of(number))
        };
        if let Some((_, ShardEntry { node: named, .. })) = self.members().find(is_awaited) {
            return refuse(format!(
                "the map has no node {node}, and these drives have served the slots of {named}; set `cluster.node` to that"
            ));
        }
        let holds_keys = shards.iter().any(|shard| shard.holds_keys);
        let was_alone = shards.iter().map(|shard| shard.served.len()).sum::<usize>() == SLOTS;
        if holds_keys && !(was_alone && self.unassigned().len() == SLOTS && self.unsettled().is_empty()) {
            return refuse(format!(
                "node {node} holds keys, which the cluster would hide. Only a lone node may bring keys, and only before \
                 any slot has been dealt out; if it is the member of a map file, run `nvmerail cluster init --from` with \
                 that file. Otherwise copy its values into the cluster before you format it"
            ));
        }
        let mut number = 0;
        for Candidate { id, addresses, served, is_cache, .. } in shards {
            let Some(addresses) = addresses.clone() else {
                return refuse(format!(
                    "node {node} listens on a wildcard, which tells others nothing; set `advertise` in each [[shard]]"
                ));
            };
            if id.is_none() {
                return refuse(format!(
                    "node {node} cannot join while one of its shards has no drive; bring those back"
                ));
            }
            if self.members().any(|(_, other)| other.id.is_some() && other.is_cache != *is_cache) {
                return refuse(format!(
                    "node {node} has another `when_full` than the cluster's nodes; give it the same"
                ));
            }
            if *is_cache && self.replicas > 1 {
                return refuse(format!(
                    "node {node} is a cache, which keeps one copy of each slot, and the cluster keeps {}; change its `when_full`, or run `nvmerail cluster replicas 1`",
                    self.replicas
                ));
            }
            number = (number..)
                .find(|&free| self.shards.get(free).is_none_or(|entry| entry.node.is_empty()))
                .unwrap_or(number);
            self.shards.resize(self.shards.len().max(number + 1), ShardEntry::default());
            self.shards[number] = ShardEntry {
                node: node.to_owned(),
                addresses,
                id: *id,
                is_cache: *is_cache,
                ..ShardEntry::default()
            };
            if holds_keys {
                self.give(served, number);
            }
        }
        Ok(())
    }

    /// The numbers of a node's shards, or an error that lists the nodes.
    pub fn find(&self, node: &str) -> Result<Vec<usize>, ClusterError> {
        let mut names = Vec::from_iter(self.members().map(|(_, shard)| shard.node.as_str()));
        names.dedup();
        let unknown = || {
            ClusterError::Refused(format!("the cluster has no node {node:?}; it has [{}]", names.join(", ")))
        };
        Some(self.shards_of(node)).filter(|numbers| !numbers.is_empty()).ok_or_else(unknown)
    }

    /// Slots of which it has the last copy then belong to no shard.
    pub fn remove(&mut self, node: &str, accepts_data_loss: bool) -> Result<(), ClusterError> {
        let numbers = self.find(node)?;
        let slots: usize = numbers.iter().map(|&number| self.held_by(number).len()).sum();
        if slots > 0 && !accepts_data_loss {
            return refuse(format!(
                "node {node} still has {}; run `nvmerail cluster drain {node}` first. If it is gone for good, add --accept-data-loss",
                count(slots, "slot")
            ));
        }
        self.change_groups(&SlotSet::all(), |_, group| {
            group.copies.retain(|number| !numbers.contains(number));
            if group.planned.iter().any(|number| numbers.contains(number)) {
                group.planned.clone_from(&group.copies);
            }
        });
        self.planned_at = self.epoch;
        numbers.into_iter().for_each(|number| self.shards[number] = ShardEntry::default());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn candidate(id: u8) -> Candidate {
        let addresses = Some(vec![format!("tcp://192.0.2.{id}").parse().unwrap()]);
        Candidate { id: Some(Id([id; 16])), addresses, ..Candidate::default() }
    }

    fn with_keys(id: u8) -> Candidate {
        Candidate { holds_keys: true, served: SlotSet::all(), ..candidate(id) }
    }

    #[test]
    fn only_the_first_node_brings_keys_and_no_other_takes_its_name_or_its_drives() {
        let empty = ClusterState::new("c", Id::default(), 1, &[]);
        let state = empty.changed(|state| state.admit("a", &[with_keys(1)])).unwrap();
        assert_eq!(state.slots_of(0), SlotSet::all());
        for (node, shards, expected) in [
            ("b", vec![with_keys(2)], "holds keys"),
            ("a", vec![candidate(2)], "name a is taken"),
            ("b", vec![candidate(1)], "those of node a"),
            ("a", vec![candidate(1), candidate(2)], "joined with 1 shard"),
            ("b", vec![Candidate { has_joined: true, ..candidate(2) }], "has been removed"),
            ("b", vec![Candidate { is_cache: true, ..candidate(2) }], "`when_full`"),
            ("b", vec![Candidate { addresses: None, ..candidate(2) }], "`advertise`"),
            ("b", vec![Candidate { id: Some(Id([2; 16])), ..candidate(1) }], "twice"),
        ] {
            let said = state.changed(|state| state.admit(node, &shards)).unwrap_err().to_string();
            assert!(said.contains(expected), "{said}");
        }
    }

    #[test]
    fn erased_drives_take_a_node_s_name_only_once_it_is_away_and_holds_nothing() {
        let mut state = ClusterState::new("c", Id::default(), 2, &[]);
        state.admit("a", &[with_keys(1)]).and_then(|()| state.admit("b", &[candidate(2)])).unwrap();
        state.groups[0].planned.push(1);
        state.advance(0, &SlotSet::all(), Some(1));
        assert!(state.admit("a", &[candidate(3)]).unwrap_err().to_string().contains("in a few seconds"));
        state.take_over(1, 0);
        assert!(state.admit("a", &[with_keys(3)]).is_err());
        state.admit("a", &[candidate(3)]).unwrap();
        assert_eq!((state.shards[0].id, state.moves()[0].to), (Some(Id([3; 16])), 0));
    }

    #[test]
    fn a_removed_node_leaves_the_numbers_of_the_others_alone() {
        let mut state = ClusterState::new("c", Id::default(), 1, &[]);
        state.admit("a", &[candidate(1)]).and_then(|()| state.admit("b", &[candidate(2)])).unwrap();
        state.remove("a", false).and_then(|()| state.admit("c", &[candidate(3), candidate(4)])).unwrap();
        assert_eq!((state.shards_of("b"), state.shards_of("c")), (vec![1], vec![0, 2]));
        assert_eq!(ClusterState::decode(&state.encode()).unwrap(), state);
    }
}
