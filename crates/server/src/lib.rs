//! The node's end of its connections: listeners, and a [`Transport`] for each of TCP, RDMA and Redis.
//!
//! A transport's queues need no limit of their own. A connection has at most
//! [`CREDITS`](nvmerail_proto::wire::CREDITS) requests, and everything else queued holds arena memory.

mod accept_queues;
mod binding;
mod close_reason;
mod connection_table;
mod error;
mod frontend;
mod listener;
mod pace;
mod poller;
#[cfg(feature = "rdma")]
mod rdma;
mod rdma_report;
mod resp;
mod session;
mod tcp;
mod zero_copy;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

pub use binding::Binding;
pub use error::ListenError;
pub use frontend::Frontend;
pub use listener::Listener;
pub use rdma_report::RdmaReport;
pub use resp::Span;
#[cfg(fuzzing)]
pub use resp::fuzzing::redis;
pub use session::{HandshakeConfig, Session};
pub use zero_copy::ZeroCopy;

use nvmerail_proto::config::ShardAssignment;
use nvmerail_proto::limits::MAX_CONNECTIONS;
use nvmerail_proto::offset::ValueOffset;
use nvmerail_proto::stats::NodeStatus;
use nvmerail_proto::wire::{
    Condition, Failure, Malformed, Remote, Renewal, Reply, Request, RequestId, Transfer,
};
use nvmerail_sys::host::wake::Watch;
use nvmerail_sys::memory::Slice;

/// Whether this build has the `rdma` feature.
pub const HAS_RDMA: bool = cfg!(feature = "rdma");
/// The connections that a transport opens in one poll, and closes, so that a crowd never stalls the loop.
const CHANGES_PER_POLL: usize = 16;
/// How long a client has for each half of the handshake.
pub const HANDSHAKE_LIMIT: Duration = Duration::from_secs(5);

/// A transport's name for a connection. It is valid until [`Sink::closed`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnectionId(pub usize);

/// The worker's name for a connection that has proved its token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClientId(pub usize);

/// A part of a PUT, to be brought from the client into the arena.
pub struct Fetch {
    /// The worker's handle for it, returned unchanged.
    pub tag: u64,
    pub id: RequestId,
    pub offset: ValueOffset,
    pub into: Slice,
}

impl Fetch {
    /// The part to ask the client for.
    pub fn transfer(&self) -> Transfer {
        Transfer { id: self.id, offset: self.offset.0, len: self.into.size() }
    }
}

/// What a transport's clients expect of the worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Native,
    /// No CRCs travel, the replies of a connection leave in order, and a GET's range is a [`Span`].
    Redis,
}

/// Where a transport reports what happened.
pub trait Sink {
    fn opened(&mut self, connection: ConnectionId) -> ClientId;
    fn request(&mut self, client: ClientId, request: &Request<'_>, inline: &[u8]);
    /// Fails unless the worker has reported that write as late.
    fn renewed(&mut self, client: ClientId, renewal: Renewal) -> Result<(), Malformed>;
    /// Once for every fetch. `None` means that the connection ended first.
    fn fetched(&mut self, tag: u64, slice: Option<Slice>);
    fn closed(&mut self, client: ClientId);
    fn sent_without_copy(&mut self, _bytes: u64) {}

    /// Gives a PUT a condition that came behind its value. The fetch with this tag must not have ended.
    fn restrict(&mut self, tag: u64, condition: Condition);
    /// Fails as a request for this key would fail at once.
    fn check_key(&self, key: &[u8]) -> Result<(), Failure>;
    fn assignment(&self) -> &ShardAssignment;
    /// Of this shard.
    fn key_count(&self) -> Result<u64, Failure>;
    fn status(&self) -> NodeStatus;
}

/// One listener. It passes each new client to a worker.
pub trait Acceptor: Send {
    /// The bound address, with the port that it really got.
    fn local(&self) -> SocketAddr;

    /// Why it takes no clients for now, as of the last [`accept`](Self::accept).
    fn fault(&self) -> Option<String>;

    /// Does what can be done without waiting.
    fn accept(&mut self);

    fn watch<'a>(&'a self, watch: &mut Watch<'a>);
}

/// One worker's connections of one kind.
pub trait Transport {
    /// Comes before any reply that goes by a new map.
    fn reassign(&mut self, _assignment: &ShardAssignment) {}

    fn dialect(&self) -> Dialect {
        Dialect::Native
    }

    /// What the worker's quota would be charged for all the connections that this can hold.
    fn full_charge(&self) -> usize {
        0
    }

    /// Takes in connections, requests and fetched data. Returns whether there were any.
    fn poll(&mut self, now: Instant, sink: &mut dyn Sink) -> bool;

    /// Queues a reply. The payload is dropped once the network is done with it.
    fn send(&mut self, connection: ConnectionId, reply: &Reply<'_>, payload: Option<Slice>, remote: Remote);

    fn fetch(&mut self, connection: ConnectionId, fetch: Fetch, remote: Remote);

    /// Puts what has been queued on the wire. Returns whether anything moved.
    fn flush(&mut self, now: Instant) -> bool;

    /// Closes connections that are late with the handshake, or have moved under 1 MiB in `stall_limit`.
    fn expire(&mut self, now: Instant, stall_limit: Duration);

    /// Memory is short, so this takes back the buffers that slow clients hold. It spills about
    /// `spill_budget` bytes at most, and subtracts them.
    fn reclaim(&mut self, _now: Instant, _spill_budget: &mut usize) {}

    /// Asks for a signal at the next event. One more `poll` must come before the sleep.
    fn arm(&mut self) {}

    /// Adds what signals an event. `false` means that the worker must not sleep.
    fn watch<'a>(&'a self, watch: &mut Watch<'a>) -> bool;
}
