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

mod blocking;
mod connection;
mod dial;
mod directory;
mod error;
mod lane;
pub(crate) mod network;
mod node_clock;
mod operation;
mod options;
mod order;
mod pipeline;
mod routes;
mod stat;
mod status;

pub use blocking::{Entry, Listing, Page, Value};
pub(crate) use dial::{Known, dial};
pub use error::{Error, ErrorKind};
pub(crate) use operation::check_value_size;
pub use operation::{Completion, Operation, Outcome};
pub use options::Options;
pub use pipeline::Client;
pub use stat::Stat;

pub use crate::limits::{MAX_KEY, MAX_VALUE};
pub use crate::memory::Buffer;
pub use crate::stats::{
    Activity, ClusterStatus, DriveState, DriveStatus, ListenerDown, MemoryStatus, NodeReport, NodeStatus,
    ShardStatus, WorkerStatus,
};
pub use crate::wire::{Condition, Version};
