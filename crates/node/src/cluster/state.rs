//! The map: the shards, their slots, and the moves that are under way.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{ClusterError, refuse};
use nvmerail_proto::config::{Address, ClusterMap, MapShard, MapVersion, ShardAssignment};
use nvmerail_proto::limits::CHUNK;
use nvmerail_proto::serde_as_text;
use nvmerail_proto::slots::SlotSet;

/// That of a cluster or of a shard. It is random.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Id(pub [u8; 16]);

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

impl std::str::FromStr for Id {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        u128::from_str_radix(text, 16).map(|number| Self(number.to_be_bytes()))
    }
}

serde_as_text!(Id);

/// Unknown fields are refused, since writing the map back would lose them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClusterState {
    pub name: String,
    pub identity: Id,
    pub epoch: u64,
    /// A shard's number is its place here. One that was removed leaves an empty entry, for the next that joins.
    pub shards: Vec<ShardEntry>,
    pub moves: Vec<Move>,
    /// The id of the last move that was planned.
    pub last_move: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ShardEntry {
    pub node: String,
    pub addresses: Vec<Address>,
    pub slots: SlotSet,
    /// That on its drives. `None` until a shard from a map file has first started.
    pub id: Option<Id>,
    pub is_cache: bool,
    /// It is then given no slot.
    pub is_draining: bool,
}

/// Slots that are to go to another shard. They go in batches, each of which is taken out of here.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Move {
    pub id: u64,
    /// `None` for slots that no shard has.
    pub from: Option<usize>,
    pub to: usize,
    pub slots: SlotSet,
    /// Whether a cache drops their values instead of copying them.
    pub drops: bool,
}

impl ClusterState {
    /// With the shards of a map file, if any.
    pub fn new(name: &str, identity: Id, shards: &[MapShard]) -> Self {
        let entry = |MapShard { node, addresses, slots, .. }: &MapShard| ShardEntry {
            node: node.clone(),
            addresses: addresses.clone(),
            slots: slots.clone(),
            ..ShardEntry::default()
        };
        let shards = shards.iter().map(entry).collect();
        Self { name: name.to_owned(), identity, epoch: 1, shards, moves: Vec::new(), last_move: 0 }
    }

    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a map holds only text and numbers")
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, ClusterError> {
        let state: Self = serde_json::from_slice(bytes).or_else(|cause| {
            refuse(format!(
                "the cluster's map cannot be read ({cause}); upgrade nvmerail if a later release wrote it"
            ))
        })?;
        state.check().map(|()| state)
    }

    /// The next map, with a change made to it.
    pub fn changed(
        &self,
        change: impl FnOnce(&mut Self) -> Result<(), ClusterError>,
    ) -> Result<Self, ClusterError> {
        let mut next = Self { epoch: self.epoch + 1, ..self.clone() };
        change(&mut next)?;
        next.check()?;
        if next.encode().len() > CHUNK {
            return refuse(
                "the cluster's map would be larger than 1 MiB; give the shards fewer or shorter addresses",
            );
        }
        Ok(next)
    }

    fn check(&self) -> Result<(), ClusterError> {
        let mut unmoved = SlotSet::all();
        for Move { id, from, to, slots, .. } in &self.moves {
            let source =
                from.map_or(Some(self.unassigned()), |from| Some(self.shards.get(from)?.slots.clone()));
            let is_sound = (1..=self.last_move).contains(id)
                && *from != Some(*to)
                && self.shards.get(*to).is_some_and(|shard| shard.id.is_some())
                && !slots.is_empty()
                && source.is_some_and(|source| slots.without(&source.within(&unmoved)).is_empty());
            if !is_sound {
                return refuse(format!(
                    "move {id} of the cluster's map does not fit its shards; put the earlier map back"
                ));
            }
            unmoved = unmoved.without(slots);
        }
        if self.shards.is_empty() { Ok(()) } else { self.client_map().map(drop) }
    }

    fn client_map(&self) -> Result<ClusterMap, ClusterError> {
        let shard = |entry: &ShardEntry| {
            let mut shard = MapShard::default();
            (shard.node, shard.addresses, shard.slots) =
                (entry.node.clone(), entry.addresses.clone(), entry.slots.clone());
            shard
        };
        ClusterMap::of_members(self.shards.iter().map(shard).collect())
            .or_else(|error| refuse(error.to_string()))
    }

    pub fn is_later_than(&self, version: MapVersion) -> bool {
        self.identity.0 == version.cluster && self.epoch > version.epoch
    }

    pub fn version(&self) -> MapVersion {
        MapVersion { cluster: self.identity.0, epoch: self.epoch }
    }

    /// What one of its shards tells clients.
    pub fn assignment(&self, number: usize) -> ShardAssignment {
        let map = Arc::new(self.client_map().expect("a map with a shard has been checked"));
        ShardAssignment { map, number, version: Some(self.version()) }
    }

    pub fn members(&self) -> impl Iterator<Item = (usize, &ShardEntry)> + Clone {
        self.shards.iter().enumerate().filter(|(_, shard)| !shard.node.is_empty())
    }

    /// Whether no node has joined, so that nothing is lost with this map.
    pub fn is_unused(&self) -> bool {
        self.shards.iter().all(|shard| shard.id.is_none())
    }

    /// In the order of the node's config.
    pub fn shards_of(&self, node: &str) -> Vec<usize> {
        self.members().filter(|(_, shard)| shard.node == node).map(|(number, _)| number).collect()
    }

    pub fn unassigned(&self) -> SlotSet {
        self.shards.iter().fold(SlotSet::all(), |free, shard| free.without(&shard.slots))
    }

    /// The slots of the moves that `is_chosen` picks.
    pub fn moving(&self, is_chosen: impl Fn(&Move) -> bool) -> SlotSet {
        self.moves
            .iter()
            .filter(|each| is_chosen(each))
            .fold(SlotSet::default(), |all, each| all.with(&each.slots))
    }

    /// Gives some slots of a move to its learner.
    pub fn swap(&mut self, move_id: u64, slots: &SlotSet) -> Result<(), ClusterError> {
        let is_it = |each: &&mut Move| each.id == move_id && slots.without(&each.slots).is_empty();
        let Some(each) = self.moves.iter_mut().find(is_it) else {
            return refuse("the move has been cancelled");
        };
        each.slots = each.slots.without(slots);
        each.from
            .into_iter()
            .for_each(|from| self.shards[from].slots = self.shards[from].slots.without(slots));
        self.shards[each.to].slots = self.shards[each.to].slots.with(slots);
        self.moves.retain(|each| !each.slots.is_empty());
        Ok(())
    }
}
