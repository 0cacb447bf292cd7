//! The node's end of its connections: listeners, and a [`Transport`] for each of TCP, RDMA and Redis.
//!
//! A transport's queues need no limit of their own. A connection has at most
//! [`CREDITS`](nvmerail_proto::wire::CREDITS) requests, and everything else queued holds arena memory.

mod accept_queues;
mod binding;
mod client_info;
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
mod secrets;
mod session;
mod tcp;
mod zero_copy;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use binding::Binding;
pub use client_info::ClientInfo;
pub use error::ListenError;
pub use frontend::Frontend;
pub use listener::Listener;
pub use rdma_report::RdmaReport;
#[cfg(fuzzing)]
pub use resp::fuzzing::redis;
pub use resp::{MemoryConnection, RedisSettings, Span};
pub use secrets::Secrets;
pub use session::{HandshakeConfig, Session};
pub use zero_copy::ZeroCopy;

use nvmerail_proto::config::ShardAssignment;
use nvmerail_proto::limits::MAX_CONNECTIONS;
use nvmerail_proto::offset::ValueOffset;
use nvmerail_proto::stats::{NodeStatus, SlowRequest};
use nvmerail_proto::wire::{
    Condition, Failure, Malformed, Remote, Renewal, Reply, Request, RequestId, Retention, Transfer, Version,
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

/// What is known of a snapshot's reads before they are made.
pub struct Findings {
    /// The version that the first will return, if it finds one.
    pub first: Option<Version>,
    /// Of the first that is sure to fail.
    pub failure: Option<Failure>,
}

/// What has come of [`Sink::take_snapshot`].
pub enum Snapshot {
    Taken(Findings),
    /// A request for each of these keys would have to wait, or be redirected. Try again once a STAT of each has been answered.
    Blocked(Vec<Box<[u8]>>),
}

/// Where a transport reports what happened.
pub trait Sink: RedisSink {
    fn opened(&mut self, connection: ConnectionId, info: Option<Arc<ClientInfo>>) -> ClientId;
    fn request(&mut self, client: ClientId, request: &Request<'_>, inline: &[u8]);
    /// Takes a request only to answer it so.
    fn refuse(&mut self, client: ClientId, id: RequestId, failure: Failure);
    /// Fails unless the worker has reported that write as late.
    fn renewed(&mut self, client: ClientId, renewal: Renewal) -> Result<(), Malformed>;
    /// Once for every fetch. `None` means that the connection ended first.
    fn fetched(&mut self, tag: u64, slice: Option<Slice>);
    fn closed(&mut self, client: ClientId);
    fn sent_without_copy(&mut self, _bytes: u64) {}
    fn assignment(&self) -> &ShardAssignment;
}

/// What Redis commands need of the worker besides.
pub trait RedisSink {
    /// Gives a PUT the options that came behind its value. The fetch with this tag must not have ended.
    fn restrict(&mut self, tag: u64, condition: Condition, retention: Retention);
    /// The client's later writes take effect after those that it has sent so far.
    fn fence(&mut self, client: ClientId);
    /// Looks these reads up at one moment. Each is then started by [`next_of_snapshot`](Self::next_of_snapshot), in order.
    fn take_snapshot(
        &mut self,
        client: ClientId,
        count: usize,
        reads: &mut dyn Iterator<Item = Request<'_>>,
    ) -> Result<Snapshot, Failure>;
    /// `request` must be that read.
    fn next_of_snapshot(&mut self, client: ClientId, request: &Request<'_>);
    fn drop_snapshot(&mut self, client: ClientId);
    fn note_command(&mut self);
    /// Fails as a request for this key would fail at once.
    fn check_key(&self, key: &[u8]) -> Result<(), Failure>;
    /// Of the shard's own slots, expired or not.
    fn key_count(&self) -> Result<u64, Failure>;
    fn status(&self) -> NodeStatus;
    /// The wall clock, since 1970.
    fn time(&self) -> Duration;
    /// Of the whole shard.
    fn clients(&self) -> Vec<Arc<ClientInfo>>;
    /// The same, the newest first.
    fn slow_requests(&self) -> Vec<SlowRequest>;
    fn forget_slow_requests(&self);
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
