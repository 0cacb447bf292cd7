//! A shard's entry in the cluster map.

use std::sync::Arc;

use super::{Address, ClusterMap, MapShard};
use crate::slots::{RecordedSlots, SlotSet};

/// One shard's place in a map.
#[derive(Clone, Debug)]
pub struct ShardAssignment {
    pub map: Arc<ClusterMap>,
    pub number: usize,
    /// `None` for a node that is in no cluster.
    pub version: Option<MapVersion>,
}

/// Which cluster a map is of, and how new it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MapVersion {
    pub cluster: [u8; 16],
    /// From 1.
    pub epoch: u64,
}

impl ShardAssignment {
    /// For each shard of a node that is in no cluster, given its addresses.
    pub fn without_map(shards: impl IntoIterator<Item = Vec<Address>>) -> Vec<Self> {
        let map = Arc::new(ClusterMap::own(shards));
        (0..map.shards().len()).map(|number| Self { map: Arc::clone(&map), number, version: None }).collect()
    }

    /// The assignment of a cluster with one shard.
    #[cfg(any(test, feature = "testing"))]
    pub fn alone() -> Self {
        static ASSIGNMENT: std::sync::LazyLock<ShardAssignment> =
            std::sync::LazyLock::new(|| ShardAssignment::without_map([Vec::new()]).remove(0));
        ASSIGNMENT.clone()
    }

    pub fn shard(&self) -> &MapShard {
        &self.map.shards()[self.number]
    }

    pub fn slots(&self) -> &SlotSet {
        &self.shard().slots
    }

    pub fn recorded_slots(&self) -> RecordedSlots {
        RecordedSlots { slots: self.slots().clone(), division: self.division() }
    }

    pub fn division(&self) -> u64 {
        let shards = self.map.shards_of(&self.shard().node).into_iter();
        let words = shards.flat_map(|number| *self.map.shards()[number].slots.0);
        xxhash_rust::xxh3::xxh3_64(&words.flat_map(u64::to_le_bytes).collect::<Vec<_>>())
    }
}
