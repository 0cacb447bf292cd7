//! What a shard reports of its cluster, and of the keys that it moves.

use serde::{Deserialize, Serialize};

/// A shard's place in its cluster, in a [`ShardStatus`](super::ShardStatus).
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct MemberStatus {
    /// Of the map that it serves by.
    pub epoch: u64,
    /// Why it does not follow etcd: that does not answer, or has a map which the shard refuses.
    pub etcd_error: Option<String>,
    /// How often it has lost the keys of a drive, which was replaced or given up.
    pub lost_drives: u32,
    /// The slots that it holds as a backup.
    pub backup_slots: u64,
    /// Those of its own slots that have too few copies.
    pub short_slots: u64,
    /// A projection of when they will have them all. `None` if none is short, or their repair is stuck.
    pub repair_s_left: Option<u64>,
    /// Times since the start that it has taken slots over from a primary, or gone on without a backup.
    pub failovers: u64,
    /// The damaged values that it has replaced from another copy since the start.
    pub repaired_values: u64,
}

/// The moves in a [`ShardStatus`](super::ShardStatus). The counts start with the node.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct MoveStatus {
    /// The slots that other shards have yet to copy from it.
    pub slots_to_give: u64,
    /// The slots that it has yet to copy from them.
    pub slots_to_take: u64,
    /// Whether a drive is being added or removed.
    pub is_resizing: bool,
    /// The slots whose keys have yet to move between its drives for that.
    pub slots_to_resize: u64,
    /// The values that it has copied in, apart from the clients' writes that have reached it meanwhile.
    pub copied_values: u64,
    /// Their bytes.
    pub copied_bytes: u64,
    /// Times that it has paused some slots to hand them over.
    pub pauses: u64,
    /// How long those pauses took together.
    pub paused_ns: u64,
    /// Why a move makes no progress, and the fix.
    pub stalled: Option<String>,
}
