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

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("nvmerail needs 64-bit Linux");

// Each module imports only from those listed below it.
mod cli;

#[cfg(test)]
mod simulation;

mod tools;

pub mod node;

pub mod client;

mod worker;

mod store;

#[allow(missing_docs, reason = "public only through `internals`")]
mod device;

#[allow(missing_docs, reason = "public only through `internals`")]
mod transport;

#[allow(missing_docs, reason = "partly public through `internals`")]
mod wire;

#[allow(missing_docs, reason = "public only through `internals`")]
mod memory;

#[allow(missing_docs, reason = "public only through `internals`")]
mod host;

mod stats;

pub mod config;

mod checksum;
#[cfg(any(test, fuzzing))]
mod fuzz_input;
mod os_error;
mod placement;
mod slots;
mod text;

mod limits;

/// The program's entry point.
#[doc(hidden)]
pub use cli::main;

/// For this project's own tests and benchmarks. It may change in any release.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
    pub use crate::checksum::{block_crcs, touch};
    pub use crate::config::seat::Seat;
    pub use crate::device::{
        Command, Completion, DRIVE_DEPTH, Device, DeviceError, Disk, DriveId, Drives, Io, OpenDrive, PageNo,
    };
    pub use crate::host::wake::{Waker, Watch};
    pub use crate::memory::{Arena, Region, Slice};
    pub use crate::node::check::check;
    pub use crate::node::launch::start_local;
    pub use crate::node::stand_ins::StandIns;
    pub use crate::transport::{ConnectionId, Fetch, PeerId, Sink, Transport};
    pub use crate::wire::{Op, Remote, Reply, Request, RequestId, Status};
    #[cfg(fuzzing)]
    pub use crate::{
        store::fuzzing::{checkpoint, header, journal},
        transport::redis,
        wire::fuzzing::wire,
    };
}
