//! A node's configuration, as `node.toml` holds it. `docs/config.md` describes every key.

mod address;
pub(crate) mod as_text;
mod cluster;
mod drive;
mod error;
pub(crate) mod file;
mod host_port;
mod load;
#[cfg(test)]
mod properties;
mod scrub;
#[allow(missing_docs, reason = "public only through `internals`")]
pub(crate) mod seat;
pub(crate) mod settings;
mod token;

use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;

pub use address::{Address, Scheme};
pub(crate) use cluster::Fingerprint;
pub use cluster::{ClusterMap, MapShard};
pub use drive::{DriveName, PciAddress};
pub use error::{BadValue, ConfigError};
pub use host_port::HostPort;
pub use scrub::ScrubConfig;
pub(crate) use scrub::ScrubPace;
pub(crate) use seat::Seat;
pub(crate) use settings::parse_flag;
pub use settings::{Backend, Idle, Pages, Switch, Verify, WhenFull};
pub use token::Token;

/// Everything that a node needs to start.
///
/// ```
/// use nvmerail::config::{Backend, Config};
///
/// let text = r#"
///     backend = "uring"
///     [[shard]]
///     listen = ["tcp://127.0.0.1:7400"]
///     drives = ["drive-0.img"]
/// "#;
/// let config = Config::parse(text, "/srv/node/node.toml")?;
/// assert_eq!(config.backend, Backend::Uring);
/// assert_eq!(config.shards[0].drives[0].to_string(), "/srv/node/drive-0.img");
/// # Ok::<(), nvmerail::config::ConfigError>(())
/// ```
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// How drives are reached.
    pub backend: Backend,
    /// The file with the token that clients must prove.
    pub token_file: Option<PathBuf>,
    /// Allows listening beyond loopback without a token or password.
    #[serde(deserialize_with = "settings::flag")]
    pub insecure: bool,
    /// Whether the node is a store or a cache.
    pub when_full: WhenFull,
    /// What the node checks of the payload that it reads.
    pub verify: Verify,
    /// What a worker does when it has no work.
    pub idle: Idle,
    /// How long a drive may take over one operation before it is marked failed.
    #[serde(deserialize_with = "settings::time")]
    pub io_timeout: Duration,
    /// Where metrics, health and readiness are served over HTTP.
    #[serde(deserialize_with = "host_port::http_address")]
    pub metrics: Option<HostPort>,
    /// The background check of what is stored.
    pub scrub: ScrubConfig,
    /// Telling NVMe drives which space is free.
    pub deallocate: DeallocateConfig,
    /// The workers' arenas, and the node's memory budget.
    pub memory: MemoryConfig,
    /// Settings of the `uring` backend.
    pub uring: UringConfig,
    /// Settings of the `spdk` backend.
    pub spdk: SpdkConfig,
    /// Settings of the `rdma://` transport.
    pub rdma: RdmaConfig,
    /// Settings of the `redis://` transport.
    pub redis: RedisConfig,
    /// The cluster that the node belongs to.
    pub cluster: ClusterConfig,
    /// The `[[shard]]` tables.
    #[serde(rename = "shard")]
    pub shards: Vec<ShardConfig>,
    /// The file that it was loaded from, where a running node looks up a replacement drive.
    #[serde(skip)]
    pub(crate) source: Option<PathBuf>,
    /// Has the workers time each stage of their loop.
    #[serde(skip)]
    pub(crate) times_stages: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            backend: Backend::default(),
            token_file: None,
            insecure: false,
            when_full: WhenFull::default(),
            verify: Verify::default(),
            idle: Idle::default(),
            io_timeout: Duration::from_secs(20),
            metrics: None,
            scrub: ScrubConfig::default(),
            deallocate: DeallocateConfig::default(),
            memory: MemoryConfig::default(),
            uring: UringConfig::default(),
            spdk: SpdkConfig::default(),
            rdma: RdmaConfig::default(),
            redis: RedisConfig::default(),
            cluster: ClusterConfig::default(),
            shards: Vec::new(),
            source: None,
            times_stages: false,
        }
    }
}

/// The `[cluster]` table.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ClusterConfig {
    /// The file with the [`ClusterMap`]. With none, the node's own shards share all slots.
    pub map: Option<PathBuf>,
    /// The node's name in the map, needed where its `listen` addresses do not show it.
    pub node: Option<String>,
    /// Lets a node start with other slots than its drives have recorded. It is no key of the
    /// file, where it would stay on.
    #[serde(skip)]
    pub accept_new_slots: bool,
}

/// The `[deallocate]` table.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct DeallocateConfig {
    /// The most freed bytes that each drive is told of in a second. 0 turns it off.
    #[serde(deserialize_with = "settings::rate")]
    pub rate: u64,
}

impl Default for DeallocateConfig {
    fn default() -> Self {
        Self { rate: 1 << 30 }
    }
}

/// The `[memory]` table.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct MemoryConfig {
    /// The pages that arenas lie on.
    pub pages: Pages,
    /// The size of each worker's arena, in bytes.
    #[serde(deserialize_with = "settings::size")]
    pub per_worker: u64,
    /// All the memory that the node may take, in bytes. `None` is `auto`.
    #[serde(deserialize_with = "settings::size_or_auto")]
    pub budget: Option<u64>,
}

impl Default for MemoryConfig {
    fn default() -> Self {
        Self { pages: Pages::Auto, per_worker: 128 << 20, budget: None }
    }
}

/// The `[uring]` table.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct UringConfig {
    /// Registers the arena, so that no I/O pins pages.
    pub fixed_buffers: Switch,
    /// Polls the drives for completions instead of taking interrupts.
    pub iopoll: Switch,
    /// Registers the drives and the ring itself, so that no I/O looks a descriptor up.
    pub fixed_files: Switch,
    /// Has a kernel thread for each worker take its submissions. That thread needs a CPU of its own.
    #[serde(deserialize_with = "settings::flag")]
    pub sqpoll: bool,
    /// Chosen for each worker at the start.
    #[serde(skip)]
    pub(crate) sqpoll_cpu: Option<usize>,
}

/// The `[spdk]` table.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct SpdkConfig {
    /// The path of `libnvmerail_spdk.so`, if it is not in a usual place.
    pub shim: Option<PathBuf>,
}

/// The `[rdma]` table, and the same settings for a client.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct RdmaConfig {
    /// The RoCE traffic class: DSCP times four, plus the ECN bits.
    #[serde(deserialize_with = "settings::some_count")]
    pub traffic_class: Option<u8>,
    /// Lets the NIC reorder its PCIe writes to registered memory.
    #[serde(deserialize_with = "settings::flag")]
    pub relaxed_ordering: bool,
}

/// The `[redis]` table.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct RedisConfig {
    /// The file with the password that Redis clients must send. It crosses the wire in clear.
    pub password_file: Option<PathBuf>,
}

/// One `[[shard]]` table: the listeners, workers and drives of one NUMA node.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ShardConfig {
    /// Where clients connect.
    pub listen: Vec<Address>,
    /// The CPU of each worker.
    pub cpus: Option<Vec<usize>>,
    /// The number of workers, when `cpus` does not give it.
    #[serde(deserialize_with = "settings::some_count")]
    pub workers: Option<usize>,
    /// The drives, in any order.
    pub drives: Vec<DriveName>,
    /// The keys that `format` makes room for on each drive.
    #[serde(deserialize_with = "settings::some_count")]
    pub max_keys: Option<u64>,
}

impl ShardConfig {
    /// The number of workers that the shard runs.
    pub fn worker_count(&self) -> usize {
        self.cpus.as_ref().map(Vec::len).or(self.workers).unwrap_or(1)
    }
}
