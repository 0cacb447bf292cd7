//! The learner's connections to another shard. They are those of ordinary clients, which the loop polls.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;

use nvmerail_client::network::Network;
use nvmerail_client::{Buffer, Client, Completion, Condition, Error, ErrorKind, Operation, Options, Version};
use nvmerail_proto::config::{Address, Scheme, ShardAssignment};
use nvmerail_proto::limits::narrow;
use nvmerail_proto::wire::{Failure, FeedConfirm, FeedPage, FeedPoll, Op, Status};
use nvmerail_server::Fetch;
use nvmerail_sys::host::wake::Watch;
use nvmerail_sys::memory::{LentSlice, Slice};

/// A source that takes longer counts as down. The learner's buffers wait that long.
const TIMEOUT: Duration = Duration::from_secs(3);
/// So that a move is not bound to one of the source's cores.
const CONNECTIONS: usize = 2;
const POLL: u64 = 0;
const CONFIRM: u64 = 1;

/// How a node reaches the others.
#[derive(Clone)]
pub struct PeerConfig {
    pub network: Arc<dyn Network>,
    pub options: Options,
}

pub enum Arrival {
    Page(Result<FeedPage, Failure>),
    Confirmed(Result<(), Failure>),
    /// With the number of the task, and the tag of its fetch.
    Read(usize, u64, Result<Slice, Failure>),
}

pub struct Peer {
    shard: usize,
    address: Address,
    /// Apart, so that no lease waits behind values.
    feed: Link,
    values: Link,
    page_buffer: Option<Buffer>,
    reads: Slab<(usize, u64, LentSlice)>,
}

struct Link {
    /// Taken only as it is dropped.
    client: Option<Client>,
    network: Arc<dyn Network>,
    descriptor: Option<OwnedFd>,
}

/// RDMA if both shards have it.
fn address_of(shard: usize, own: &ShardAssignment) -> Option<&Address> {
    let has_rdma = own.shard().addresses.iter().any(|address| address.scheme() == Scheme::Rdma);
    let native = own.map.shards().get(shard)?.addresses.iter().filter(|address| address.is_native());
    native.min_by_key(|address| ((address.scheme() == Scheme::Rdma) != has_rdma, address.is_loopback()))
}

fn failure_of(error: &Error) -> Failure {
    let status = match error.kind() {
        ErrorKind::NotFound => Status::NotFound,
        ErrorKind::ConditionFailed => Status::ConditionFailed,
        ErrorKind::Corrupt => Status::Corrupt,
        ErrorKind::Io => Status::Io,
        _ => Status::Unavailable,
    };
    status.because(error.to_string())
}

impl Link {
    fn client(&mut self) -> &mut Client {
        self.client.as_mut().expect("it has not been dropped")
    }

    fn is_busy(&self) -> bool {
        self.client.as_ref().is_some_and(|client| client.outstanding() > 0)
    }

    fn poll(&mut self) -> Option<Completion> {
        self.is_busy().then(|| self.client().poll())?
    }

    fn arm(&mut self) -> bool {
        let Some(Ok(armed)) = self.client.as_mut().map(Client::descriptor) else { return false };
        self.descriptor = self.descriptor.take().or_else(|| armed.try_clone_to_owned().ok());
        self.descriptor.is_some()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // Destroying a queue pair blocks.
        let client = self.client.take();
        self.network.run_aside(Box::new(move || drop(client)));
    }
}

impl Peer {
    /// It connects when it is first used.
    pub fn new(shard: usize, own: &ShardAssignment, config: &PeerConfig) -> Result<Self, Failure> {
        let address = address_of(shard, own).expect("a map gives each member an address").clone();
        let theirs = ShardAssignment { number: shard, ..own.clone() };
        let link = |connections| {
            let (network, options) =
                (Arc::clone(&config.network), config.options.clone().timeout(TIMEOUT).workers(connections));
            let client = Client::with_map(Arc::clone(&network), &theirs, address.clone(), &options);
            Ok(Link { client: Some(client.map_err(|error| failure_of(&error))?), network, descriptor: None })
        };
        Ok(Self {
            shard,
            feed: link(1)?,
            values: link(CONNECTIONS)?,
            address,
            page_buffer: None,
            reads: Slab::new(),
        })
    }

    pub fn leads_to(&self, shard: usize, own: &ShardAssignment) -> bool {
        self.shard == shard && address_of(shard, own) == Some(&self.address)
    }

    pub fn is_busy(&self) -> bool {
        self.feed.is_busy() || self.values.is_busy()
    }

    pub fn send_poll(&mut self, poll: &FeedPoll) {
        let buffer = self.page_buffer.take().unwrap_or_else(|| vec![0; FeedPage::CAPACITY].into());
        self.feed
            .client()
            .submit(Operation::at(self.shard, Op::Feed, &poll.encode(), 0, Some(buffer)).tag(POLL));
    }

    pub fn send_confirm(&mut self, confirm: &FeedConfirm) {
        self.feed
            .client()
            .submit(Operation::at(self.shard, Op::Confirm, &confirm.encode(), 0, None).tag(CONFIRM));
    }

    /// The bytes go from the source's arena straight into ours.
    pub fn read(
        &mut self,
        task: usize,
        key: &[u8],
        version: Version,
        Fetch { tag, offset, into, .. }: Fetch,
    ) {
        let (buffer, lent) = into.lend();
        let operation = Operation::at(self.shard, Op::Copy, key, offset.0 as u64, Some(buffer));
        let place = self.reads.insert((task, tag, lent));
        self.values.client().submit(operation.only(Condition::IfVersion(version)).tag(place as u64));
    }

    /// Ends the reads of the tasks that `is_chosen` picks. They still arrive, as failures.
    pub fn cancel_reads(&mut self, is_chosen: impl Fn(usize) -> bool) {
        self.values
            .client()
            .cancel(|place| self.reads.get(narrow(place)).is_some_and(|&(task, ..)| is_chosen(task)));
    }

    /// Ends all that is in flight, in the same way.
    pub fn cancel_all(&mut self) {
        self.feed.client().cancel(|_| true);
        self.cancel_reads(|_| true);
    }

    pub fn poll(&mut self) -> Option<Arrival> {
        self.poll_feed().or_else(|| self.poll_values())
    }

    fn poll_feed(&mut self) -> Option<Arrival> {
        let done = self.feed.poll()?;
        let result = done.result.map_err(|error| failure_of(&error));
        if done.tag == CONFIRM {
            return Some(Arrival::Confirmed(result.map(drop)));
        }
        self.page_buffer = done.buffer;
        let decode = |len| FeedPage::decode(&self.page_buffer.as_deref().unwrap_or_default()[..len]);
        let page = result.and_then(|outcome| {
            decode(outcome.len).map_err(|rule| Status::Unavailable.because(rule.to_string()))
        });
        Some(Arrival::Page(page))
    }

    fn poll_values(&mut self) -> Option<Arrival> {
        let done = self.values.poll()?;
        let (task, tag, lent) = self.reads.remove(narrow(done.tag));
        // A buffer that its NIC has not let go of is leaked.
        let slice = done.buffer.map(|buffer| lent.take_back(buffer));
        let whole = |len| {
            slice
                .filter(|slice| slice.size() == len)
                .ok_or_else(|| Status::Unavailable.because("a read came back short"))
        };
        Some(Arrival::Read(
            task,
            tag,
            done.result.map_err(|error| failure_of(&error)).and_then(|outcome| whole(outcome.len)),
        ))
    }

    /// Comes last before a sleep. `false` means that the worker must not sleep.
    pub fn arm(&mut self) -> bool {
        [&mut self.feed, &mut self.values].into_iter().all(|link| !link.is_busy() || link.arm())
    }

    pub fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        let busy = [&self.feed, &self.values].into_iter().filter(|link| link.is_busy());
        busy.filter_map(|link| link.descriptor.as_ref())
            .for_each(|descriptor| watch.readable(descriptor.as_fd()));
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.cancel_reads(|_| true);
        while !self.reads.is_empty() && self.poll_values().is_some() {}
    }
}
