//! The Rust client of nvmerail. It builds without the storage engine.
//!
//! The `nvmerail` crate exports it as `nvmerail::client`, and has the overview. Start with [`Client`].
#![warn(missing_docs)]

mod blocking;
mod cluster_view;
mod dial;
mod error;
mod files;
mod job;
#[doc(hidden)]
pub mod network;
mod node_clock;
mod operation;
mod options;
mod path;
mod pipeline;
mod routes;
mod session;
mod stat;
mod status;

pub use blocking::{Entry, Listing, Page, Value};
pub use error::{Error, ErrorKind};
pub use files::{File, FileWriter, MAX_PLAIN_FILE};
pub use operation::{Completion, Operation, Outcome};
pub use options::Options;
pub use pipeline::Client;
pub use stat::Stat;
pub use status::{ClusterStatus, NodeReport};

pub use nvmerail_proto::config::{Address, ClusterMap, RdmaConfig, Token};
pub use nvmerail_proto::limits::{MAX_BUFFERS, MAX_KEY, MAX_VALUE};
pub use nvmerail_proto::stats::{
    Activity, ClientRates, Distribution, DriveState, DriveStatus, ListenerDown, MemberStatus, MemoryStatus,
    MoveStatus, NodeStatus, RdmaStatus, SecretsStatus, ShardStatus, SlowRequest, WorkerStatus,
};
pub use nvmerail_proto::wire::{Condition, Expiry, Lifetime, Version};
pub use nvmerail_sys::memory::Buffer;
#[doc(hidden)]
pub use {files::Sweeper, operation::check_value_size};
