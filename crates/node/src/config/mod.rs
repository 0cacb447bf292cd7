//! A node's configuration, as `node.toml` holds it. `docs/config.md` describes every key.

mod cluster;
mod load;
#[cfg(test)]
mod properties;
mod scrub;
mod secrets;

use std::path::PathBuf;
use std::time::Duration;

use nvmerail_device::{DeviceConfig, DriveName, SpdkConfig, UringConfig};
use nvmerail_proto::config::{
    Address, Backend, HostPort, Idle, Pages, RdmaConfig, Switch, Verify, WhenFull, host_port, settings,
};
use serde::Deserialize;

pub use cluster::{ClusterConfig, MovesConfig};
pub use scrub::ScrubConfig;
pub(crate) use scrub::{ScrubPace, ScrubWork};

/// Everything that a node needs to start.
///
/// ```
/// # use {nvmerail_node::config::Config, nvmerail_proto::config::Backend};
/// let text = r#"
///     backend = "uring"
///     [[shard]]
///     listen = ["tcp://127.0.0.1:7400"]
///     drives = ["drive-0.img"]
/// "#;
/// let config = Config::parse(text, "/srv/node/node.toml")?;
/// assert_eq!(config.backend, Backend::Uring);
/// assert_eq!(config.shards[0].drives[0].to_string(), "/srv/node/drive-0.img");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// How drives are reached.
    pub backend: Backend,
    /// The file with the tokens, one of which a client must prove.
    pub token_file: Option<PathBuf>,
    /// The file with the tokens of clients that may only read.
    pub read_only_token_file: Option<PathBuf>,
    /// Allows listening beyond loopback without a token or password.
    #[serde(deserialize_with = "settings::flag")]
    pub insecure: bool,
    /// Whether the node is a store or a cache.
    pub when_full: WhenFull,
    /// What the node checks of the payload that it reads.
    pub verify: Verify,
    /// What a worker does when it has no work.
    pub idle: Idle,
    /// How long a drive may take over one operation before it is marked failed. Zero is `auto`.
    #[serde(deserialize_with = "settings::time_or_auto")]
    pub io_timeout: Duration,
    /// How long the writer of a large file may be silent before the parts that it has stored are freed.
    #[serde(deserialize_with = "settings::time")]
    pub upload_timeout: Duration,
    /// A request that takes longer than this for each MiB is logged as slow.
    #[serde(deserialize_with = "settings::time")]
    pub slow_request: Duration,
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
    /// Settings of the `tcp://` and `redis://` transports.
    pub tcp: TcpConfig,
    /// Settings of the `rdma://` transport.
    pub rdma: RdmaConfig,
    /// Settings of the `redis://` transport.
    pub redis: RedisConfig,
    /// The cluster that the node belongs to.
    pub cluster: ClusterConfig,
    /// Moving keys between shards and between drives.
    pub moves: MovesConfig,
    /// The `[[shard]]` tables.
    #[serde(rename = "shard")]
    pub shards: Vec<ShardConfig>,
    /// The file that it was loaded from, where a running node looks up a replacement drive.
    #[serde(skip)]
    #[doc(hidden)]
    pub source: Option<PathBuf>,
    /// Has the workers time each phase of their loop.
    #[serde(skip)]
    #[doc(hidden)]
    pub times_stages: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            backend: Backend::default(),
            token_file: None,
            read_only_token_file: None,
            insecure: false,
            when_full: WhenFull::default(),
            verify: Verify::default(),
            idle: Idle::default(),
            io_timeout: Duration::ZERO,
            upload_timeout: Duration::from_secs(60),
            slow_request: Duration::from_millis(10),
            metrics: None,
            scrub: ScrubConfig::default(),
            deallocate: DeallocateConfig::default(),
            memory: MemoryConfig::default(),
            uring: UringConfig::default(),
            spdk: SpdkConfig::default(),
            tcp: TcpConfig::default(),
            rdma: RdmaConfig::default(),
            redis: RedisConfig::default(),
            cluster: ClusterConfig::default(),
            moves: MovesConfig::default(),
            shards: Vec::new(),
            source: None,
            times_stages: false,
        }
    }
}

impl Config {
    /// The settings that concern the drives.
    #[doc(hidden)]
    pub fn device(&self) -> DeviceConfig {
        let Self { backend, io_timeout, .. } = *self;
        DeviceConfig { backend, io_timeout, uring: self.uring.clone(), spdk: self.spdk.clone() }
    }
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
    /// The most of its arena that a worker has at one drive, in bytes.
    #[serde(deserialize_with = "settings::size")]
    pub per_drive: u64,
    /// The most of that which large writes take while the drive also has small reads.
    #[serde(deserialize_with = "settings::size")]
    pub writes_beside_reads: u64,
    /// All the memory that the node may take, in bytes. `None` is `auto`.
    #[serde(deserialize_with = "settings::size_or_auto")]
    pub budget: Option<u64>,
}

impl Default for MemoryConfig {
    fn default() -> Self {
        Self {
            pages: Pages::Auto,
            per_worker: 128 << 20,
            per_drive: 8 << 20,
            writes_beside_reads: 2 << 20,
            budget: None,
        }
    }
}

/// The `[tcp]` table.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct TcpConfig {
    /// Has the NIC take large values straight from the arena.
    pub zero_copy: Switch,
}

/// The `[redis]` table.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct RedisConfig {
    /// The file with the passwords, one of which a Redis client must send. It crosses the wire in clear.
    pub password_file: Option<PathBuf>,
    /// The file with the passwords of clients that may only read.
    pub read_only_password_file: Option<PathBuf>,
    /// Has one connection's writes take effect in the order sent. `auto` is on in a store, and off in a cache.
    pub ordered_writes: Switch,
    /// Lets FLUSHDB and FLUSHALL delete every key.
    #[serde(deserialize_with = "settings::flag")]
    pub allow_flush: bool,
}

/// One `[[shard]]` table: the listeners, workers and drives of one NUMA node.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ShardConfig {
    /// Where clients connect.
    pub listen: Vec<Address>,
    /// Where clients and other nodes reach it, if that is not where it listens.
    pub advertise: Vec<Address>,
    /// The CPU of each worker.
    pub cpus: Option<Vec<usize>>,
    /// The number of workers, when `cpus` does not give it.
    #[serde(deserialize_with = "settings::some_count")]
    pub workers: Option<usize>,
    /// The drives, in any order.
    pub drives: Vec<DriveName>,
    /// The keys that `format` reserves index space for on each drive.
    #[serde(deserialize_with = "settings::some_count")]
    pub max_keys: Option<u64>,
}

impl ShardConfig {
    /// The number of workers that the shard runs.
    pub fn worker_count(&self) -> usize {
        self.cpus.as_ref().map(Vec::len).or(self.workers).unwrap_or(1)
    }
}
