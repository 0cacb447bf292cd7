//! The settings that clients need as well as nodes, and the reading of config files.

mod address;
mod as_text;
mod assignment;
mod cluster;
mod error;
pub mod file;
pub mod host_port;
mod rdma;
pub mod settings;
mod token;

pub use address::{Address, Scheme};
pub use assignment::{MapVersion, ShardAssignment};
pub use cluster::{ClusterMap, Fingerprint, MapShard};
pub use error::{BadValue, ConfigError};
pub use host_port::HostPort;
pub use rdma::RdmaConfig;
pub use settings::{Backend, Idle, Pages, Switch, Verify, WhenFull, parse_flag};
pub use token::Token;
