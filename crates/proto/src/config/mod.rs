//! The settings that clients need as well as nodes, and the reading of config files.

mod address;
mod as_text;
mod assignment;
mod cluster;
mod error;
pub mod file;
pub mod host_port;
pub mod settings;
mod token;

use serde::Deserialize;

pub use address::{Address, Scheme};
pub use assignment::ShardAssignment;
pub use cluster::{ClusterMap, Fingerprint, MapShard};
pub use error::{BadValue, ConfigError};
pub use host_port::HostPort;
pub use settings::{Backend, Idle, Pages, Switch, Verify, WhenFull, parse_flag};
pub use token::Token;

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
