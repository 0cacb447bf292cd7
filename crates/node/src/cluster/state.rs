//! The map: the shards, which of them hold each slot, and which are to.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{ClusterError, Group, refuse};
use nvmerail_proto::config::{Address, ClusterMap, MapShard, MapVersion, ShardAssignment};
use nvmerail_proto::limits::CHUNK;
use nvmerail_proto::serde_as_text;
use nvmerail_proto::slots::Slot;

pub const MAX_REPLICAS: usize = 3;

/// That of a cluster or of a shard. It is random.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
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
    /// They have every slot once, in order.
    pub groups: Vec<Group>,
    /// How many copies each slot is to have.
    pub replicas: usize,
    /// The epoch of the last change that may have made a learner drop what it had copied.
    pub planned_at: u64,
    /// Whether a cache drops the values of the slots that move, instead of copying them.
    pub drops: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ShardEntry {
    pub node: String,
    pub addresses: Vec<Address>,
    /// That on its drives. `None` until a shard from a map file has first started.
    pub id: Option<Id>,
    pub is_cache: bool,
    /// It is then given no slot.
    pub is_draining: bool,
    /// It has failed or stopped, and has not said since that it is back.
    pub is_away: bool,
    /// In bytes.
    pub capacity: u64,
    /// How many drives it had lost when it got its copies. If its drives count more, those are incomplete.
    pub losses: u32,
}

impl ClusterState {
    /// With the shards of a map file, if any.
    pub fn new(name: &str, identity: Id, replicas: usize, shards: &[MapShard]) -> Self {
        let entry = |MapShard { node, addresses, .. }: &MapShard| ShardEntry {
            node: node.clone(),
            addresses: addresses.clone(),
            ..ShardEntry::default()
        };
        let mut state = Self {
            name: name.to_owned(),
            identity,
            epoch: 1,
            shards: shards.iter().map(entry).collect(),
            groups: vec![Group { slots: 0..=Slot::LAST.0, copies: Vec::new(), planned: Vec::new() }],
            replicas,
            planned_at: 0,
            drops: false,
        };
        shards.iter().enumerate().for_each(|(number, shard)| state.give(&shard.slots, number));
        state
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

    /// Whether it says anything else than `other`.
    pub fn differs_from(&self, other: &Self) -> bool {
        Self { epoch: other.epoch, ..self.clone() } != *other
    }

    fn check(&self) -> Result<(), ClusterError> {
        if !(1..=MAX_REPLICAS).contains(&self.replicas) || !self.are_groups_sound() {
            return refuse("the slots of the cluster's map do not fit its shards; put the earlier map back");
        }
        if self.shards.is_empty() { Ok(()) } else { self.client_map().map(drop) }
    }

    fn client_map(&self) -> Result<ClusterMap, ClusterError> {
        let shard = |(number, entry): (usize, &ShardEntry)| {
            let mut shard = MapShard::default();
            (shard.node, shard.addresses) = (entry.node.clone(), entry.addresses.clone());
            (shard.slots, shard.is_away) = (self.slots_of(number), entry.is_away);
            shard.backed =
                self.slots_where(|group| group.primary() == Some(number) && group.copies.len() > 1);
            shard
        };
        ClusterMap::of_members(self.shards.iter().enumerate().map(shard).collect())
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

    pub fn number_of(&self, id: Id) -> Option<usize> {
        self.shards.iter().position(|shard| shard.id == Some(id))
    }

    pub(super) fn share_a_node(&self, one: usize, other: usize) -> bool {
        self.shards[one].node == self.shards[other].node
    }
}
