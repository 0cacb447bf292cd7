//! A kernel-bypass NVMe storage node, and its client.
//!
//! - [`client`] stores and reads values, with blocking calls or pipelined with no copy.
//! - [`config`] describes a node.
//! - [`node`] runs one inside your own process.
//!
//! ```
//! use nvmerail::client::Client;
//! use nvmerail::node::{Node, Scaffold};
//!
//! let directory = tempfile::tempdir()?;
//! let config = Scaffold::new().drive_size(32 << 20).listen(["tcp://127.0.0.1:0".parse()?]).create(directory.path())?;
//! let node = Node::start(&config)?;
//!
//! let mut client = Client::connect(&node.addresses()[0].to_string())?;
//! client.put("greeting", b"hello")?;
//! assert_eq!(client.get("greeting")?.unwrap().bytes, b"hello");
//! node.stop()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![warn(missing_docs)]

mod cli;

/// The program's entry point.
#[doc(hidden)]
pub use cli::main;

pub mod client {
    //! The client: simple blocking calls, and a pipelined interface that copies nothing.
    //!
    //! Every byte that is read is checked against CRCs that go back to the client that wrote it. A
    //! write is never sent twice: if its connection breaks, its error is [`ErrorKind::OutcomeUnknown`].
    //! By then the node can no longer order it, so it never undoes a write that begins later.
    //!
    //! ```
    //! # let directory = tempfile::tempdir()?;
    //! # let scaffold = nvmerail::node::Scaffold::new().drive_size(32 << 20).listen(["tcp://127.0.0.1:0".parse()?]);
    //! # let node = nvmerail::node::Node::start(&scaffold.create(directory.path())?)?;
    //! # let url = node.addresses()[0].to_string();
    //! use nvmerail::client::{Client, Condition, ErrorKind, Operation};
    //!
    //! let mut client = Client::connect(&url)?;
    //! let first = client.put("counter", b"1")?;
    //! client.put_if("counter", b"2", Condition::IfVersion(first))?;
    //! let stale = client.put_if("counter", b"3", Condition::IfVersion(first));
    //! assert_eq!(stale.unwrap_err().kind(), ErrorKind::ConditionFailed);
    //!
    //! // Eight reads at once, each straight into a buffer of its own.
    //! for buffer in client.buffers(8, 4096)? {
    //!     client.submit(Operation::get(b"counter", buffer));
    //! }
    //! while let Some(done) = client.wait() {
    //!     assert_eq!(&done.buffer.unwrap()[..done.result?.len], b"2");
    //! }
    //! # Ok::<(), Box<dyn std::error::Error>>(())
    //! ```

    pub use nvmerail_client::{
        Activity, Buffer, Client, ClientRates, ClusterStatus, Completion, Condition, Distribution,
        DriveState, DriveStatus, Entry, Error, ErrorKind, Expiry, File, FileWriter, Lifetime, ListenerDown,
        Listing, MAX_BUFFERS, MAX_KEY, MAX_PLAIN_FILE, MAX_VALUE, MemoryStatus, NodeReport, NodeStatus,
        Operation, Options, Outcome, Page, RdmaStatus, SecretsStatus, ShardStatus, SlowRequest, Stat, Value,
        Version, WorkerStatus,
    };
}

pub mod config {
    //! A node's configuration, as `node.toml` holds it. `docs/config.md` describes every key.

    pub use nvmerail_device::{DriveName, SpdkConfig, UringConfig};
    pub use nvmerail_node::config::{
        ClusterConfig, Config, DeallocateConfig, MemoryConfig, MovesConfig, RedisConfig, ScrubConfig,
        ShardConfig, TcpConfig,
    };
    pub use nvmerail_proto::config::{
        Address, Backend, BadValue, ClusterMap, ConfigError, HostPort, Idle, MapShard, Pages, RdmaConfig,
        Scheme, Switch, Token, Verify, WhenFull,
    };
    pub use nvmerail_sys::host::PciAddress;
}

pub mod node {
    //! Running a node inside your own process.

    pub use nvmerail_node::{Formatted, Node, NodeError, Scaffold, format, make_cache};
}
