//! The report that `status` returns.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::{Activity, ClientRates, Distribution, MemberStatus, MoveStatus, RdmaStatus, SlowRequest};
use crate::config::{Address, Backend, Pages, Verify, WhenFull};

/// A node's report on itself.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeStatus {
    /// The node's release.
    pub version: String,
    /// Its name in its cluster, if it is in one.
    #[serde(default)]
    pub name: Option<String>,
    /// Seconds since it started.
    pub uptime_s: u64,
    /// The full path of its config, if it was started from a file.
    #[serde(default)]
    pub config_file: Option<String>,
    /// Whether some drive does not serve, some listener is down, or some shard does not serve its slots.
    #[serde(default)]
    pub degraded: bool,
    /// The backend in use; never `auto`.
    pub backend: Backend,
    /// What it checks of the payload that it reads.
    pub verify: Verify,
    /// Whether it is a store or a cache.
    #[serde(default)]
    pub when_full: WhenFull,
    /// What the scrub may read from any one drive in a second. 0 is off, and an older node does not say.
    #[serde(default)]
    pub scrub_bytes_per_s: Option<u64>,
    /// Where it serves its metrics, if it does.
    #[serde(default)]
    pub metrics: Option<SocketAddr>,
    /// The lines of its log that were dropped, because standard error did not take them.
    #[serde(default)]
    pub dropped_log_lines: u64,
    /// Its memory budget. An older node has none.
    #[serde(default)]
    pub memory: Option<MemoryStatus>,
    /// The tokens and passwords that it takes.
    #[serde(default)]
    pub secrets: SecretsStatus,
    /// Each fallback that an `auto` setting took, and how to get better.
    pub notes: Vec<String>,
    /// Its shards.
    pub shards: Vec<ShardStatus>,
}

/// The secrets in a [`NodeStatus`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct SecretsStatus {
    /// How many tokens it takes, read-only ones included.
    pub tokens: usize,
    /// The same for Redis passwords.
    pub passwords: usize,
    /// When it last read their files, in milliseconds since 1970.
    pub read_at_ms: u64,
    /// Why the last reload failed, so that it has kept the secrets from before.
    pub error: Option<String>,
}

/// The memory budget in a [`NodeStatus`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct MemoryStatus {
    /// All that the node may take.
    pub budget_bytes: u64,
    /// What that follows from, in words.
    pub source: String,
    /// The part for the arenas, the RDMA queues and the program.
    pub fixed_bytes: u64,
    /// What the keys of all drives take.
    pub index_bytes: u64,
    /// What they may take.
    pub index_limit_bytes: u64,
    /// Whether some drive's keys have used up their share. A store then refuses new ones, and a cache evicts.
    pub index_is_full: bool,
    /// What connections, requests and their buffers take beside the arenas.
    pub client_bytes: u64,
    /// What they may take.
    pub client_limit_bytes: u64,
    /// Times that a client could not be given memory since the node started.
    pub client_refusals: u64,
}

/// One shard in a [`NodeStatus`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ShardStatus {
    /// Its number in the cluster, or in the node if that is in none.
    #[serde(default)]
    pub number: usize,
    /// The slots that it serves, such as `0-8191`.
    #[serde(default)]
    pub slots: String,
    /// Why it does not serve some of them for now, whatever the state of their drives.
    #[serde(default)]
    pub error: Option<String>,
    /// `None` if its node is in no cluster.
    #[serde(default)]
    pub member: Option<MemberStatus>,
    /// The keys that move to it, from it, or between its drives.
    #[serde(default)]
    pub moves: MoveStatus,
    /// The NUMA node of its NICs and drives, if the machine says.
    #[serde(default)]
    pub numa_node: Option<usize>,
    /// Where it listens.
    pub listen: Vec<Address>,
    /// Where others are told to reach it, if its config says.
    #[serde(default)]
    pub advertise: Vec<Address>,
    /// Those of its listeners that take no clients for now.
    #[serde(default)]
    pub listeners_down: Vec<ListenerDown>,
    /// Its RDMA connections, if it listens for any.
    #[serde(default)]
    pub rdma: Option<RdmaStatus>,
    /// The clients that loaded it most in the last second, the busiest first.
    #[serde(default)]
    pub clients: Vec<ClientRates>,
    /// The latest entries of its log of slow requests, the newest first.
    #[serde(default)]
    pub slow_requests: Vec<SlowRequest>,
    /// Its workers.
    pub workers: Vec<WorkerStatus>,
    /// Its drives.
    pub drives: Vec<DriveStatus>,
}

/// A listener in a [`ShardStatus`] that takes no clients. The node keeps trying it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ListenerDown {
    /// As it stands in `listen`.
    pub address: Address,
    /// The cause and the fix.
    pub error: String,
}

impl ListenerDown {
    #[doc(hidden)]
    pub fn new(address: Address, error: String) -> Self {
        Self { address, error }
    }
}

impl ShardStatus {
    /// Why the listener on this address is down, if it is.
    pub fn listener_error(&self, address: &Address) -> Option<&str> {
        self.listeners_down.iter().find(|down| down.address == *address).map(|down| down.error.as_str())
    }
}

/// One worker in a [`ShardStatus`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WorkerStatus {
    /// The CPU that it is pinned to.
    pub cpu: usize,
    /// The kernel's id of its thread, for `perf` and `strace`.
    pub thread_id: u32,
    /// The NUMA node that its arena is bound to.
    pub numa_node: Option<usize>,
    /// The pages that its arena lies on.
    pub pages: Pages,
    /// The size of its arena.
    pub arena_bytes: u64,
    /// How it reaches the drives, in words.
    pub io: String,
    /// What it has done.
    #[serde(flatten)]
    pub activity: Activity,
}

/// Whether a drive serves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DriveState {
    /// It serves.
    Ok,
    /// It was not there when the node started. Its keys are unavailable.
    Missing,
    /// Its keys are unavailable.
    #[default]
    #[serde(other)]
    Failed,
}

impl DriveState {
    #[doc(hidden)]
    pub const ALL: [Self; 3] = [Self::Ok, Self::Missing, Self::Failed];

    #[doc(hidden)]
    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Missing => "missing",
            Self::Failed => "failed",
        }
    }
}

/// One drive in a [`ShardStatus`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct DriveStatus {
    /// Its name in the config.
    pub name: String,
    /// Its position in the shard, which never changes.
    pub position: usize,
    /// Whether it is being emptied for its removal.
    pub is_leaving: bool,
    /// Whether it serves.
    pub state: DriveState,
    /// Why it does not.
    pub error: Option<String>,
    /// Why the node has not brought it back yet, or has stopped trying.
    pub remount_error: Option<String>,
    /// Times that it has come back after a failure since the node started.
    pub remounts: u64,
    /// The keys that it holds.
    pub keys: u64,
    /// The keys that it has room for.
    pub max_keys: u64,
    /// How many more it has room for, if they are as long as those are on average.
    pub free_keys: u64,
    /// The RAM that its keys take.
    pub index_bytes: u64,
    /// Their share of the memory budget.
    pub index_limit_bytes: u64,
    /// The size of its data area.
    pub capacity_bytes: u64,
    /// The part of that which is free.
    pub free_bytes: u64,
    /// The part of that which values over 64 KiB can use. A free page with no free neighbour is of no use to them.
    pub free_bytes_for_large_values: u64,
    /// The unit that it prefers to be written in, or 4 KiB if it names none.
    pub write_unit_bytes: u64,
    /// Whether freed space is deallocated on it.
    pub deallocates: bool,
    /// The part of the free space that has yet to be.
    pub deallocation_backlog_bytes: u64,
    /// The space that has been since it was mounted.
    pub deallocated_bytes: u64,
    /// Its reads since the node started, the scrub's included.
    pub reads: u64,
    /// Their bytes.
    pub read_bytes: u64,
    /// Its writes since the node started, those of metadata included.
    pub writes: u64,
    /// Their bytes.
    pub written_bytes: u64,
    /// How long it took over each read since the node started.
    pub read_latency: Distribution,
    /// The same for its writes.
    pub write_latency: Distribution,
    /// The same for its flushes. A drive with no volatile cache gets none.
    pub flush_latency: Distribution,
    /// The keys that have a time of expiry.
    pub expiring_keys: u64,
    /// The mean of those times, in seconds since 1970.
    pub mean_expiry_s: u64,
    /// The values that have been deleted on expiry since it was mounted.
    pub expirations: u64,
    /// The space of the values that are pinned against eviction.
    pub pinned_bytes: u64,
    /// The values that a cache has deleted to make room since it was mounted.
    pub evictions: u64,
    /// Their sizes, added up.
    pub evicted_bytes: u64,
    /// Checkpoints written since it was formatted.
    pub checkpoints: u64,
    /// Times that its writes had to wait for a checkpoint to end since it was mounted.
    pub journal_stalls: u64,
    /// Reads and writes of values that it has failed since the node started.
    pub io_errors: u64,
    /// Times since the node started that an I/O succeeded only because it was sent again.
    pub retries: u64,
    /// Times that the scrub has read all of it since it was mounted.
    pub scrub_passes: u64,
    /// How far it has come in its current pass, from 0 to 1. It is 1 between passes.
    pub scrub_progress: f64,
    /// What the scrub may read from it in a second.
    pub scrub_bytes_per_s: u64,
    /// The seconds that a whole pass is expected to take. `None` if the scrub is off.
    pub scrub_pass_s: Option<u64>,
    /// The bytes of records that the scrub has checked since it was mounted.
    pub scrubbed_bytes: u64,
    /// Pages of metadata that were rewritten from their other copy, at the start and since.
    pub repaired_pages: u64,
    /// The stored values that a GET or the scrub could not read back, up to 4,096.
    pub damaged_key_count: u64,
    /// The first 4 KiB of their keys, escaped as `ls` shows them.
    pub damaged_keys: Vec<String>,
}

impl NodeStatus {
    /// The workers of all shards.
    pub fn workers(&self) -> impl Iterator<Item = &WorkerStatus> {
        self.shards.iter().flat_map(|shard| &shard.workers)
    }

    /// The listeners of all shards that are down.
    pub fn listeners_down(&self) -> impl Iterator<Item = &ListenerDown> {
        self.shards.iter().flat_map(|shard| &shard.listeners_down)
    }

    /// The drives of all shards.
    pub fn drives(&self) -> impl Iterator<Item = &DriveStatus> {
        self.shards.iter().flat_map(|shard| &shard.drives)
    }
}
