//! Adding a drive to a running shard, or removing one. Both messages travel as JSON.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Resize {
    /// Its name in the node's config.
    pub drive: String,
    pub is_removal: bool,
    pub is_dry_run: bool,
    /// Lets a new drive be erased.
    pub destroy: bool,
    /// Has a cache drop the values that would move.
    pub drop: bool,
    /// Lets a failed drive be removed, with its keys.
    pub accept_data_loss: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ResizePlan {
    /// The shard's place in the node's config.
    pub shard: usize,
    pub position: usize,
    /// An estimate.
    pub bytes_to_move: u64,
}
