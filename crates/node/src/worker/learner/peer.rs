//! The learner's connection to the shard that it copies from. It is an ordinary client, which the loop polls.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;
use zerocopy::IntoBytes;

use nvmerail_client::network::Network;
use nvmerail_client::{Buffer, Client, Condition, Error, ErrorKind, Operation, Options, Version};
use nvmerail_proto::config::{Address, Scheme, ShardAssignment};
use nvmerail_proto::limits::narrow;
use nvmerail_proto::wire::{Failure, FeedPage, FeedRequest, Op, Status};
use nvmerail_server::Fetch;
use nvmerail_sys::host::wake::Watch;
use nvmerail_sys::memory::{LentSlice, Slice};

/// A source that takes longer counts as down. The learner's buffers wait that long.
const TIMEOUT: Duration = Duration::from_secs(3);
/// So that a move is not bound to one of the source's cores.
const CONNECTIONS: usize = 2;
const FEED: u64 = u64::MAX;

/// How a node reaches the others.
#[derive(Clone)]
pub struct PeerConfig {
    pub network: Arc<dyn Network>,
    pub options: Options,
}

pub enum Arrival {
    Page(Result<FeedPage, Failure>),
    /// With the number of the task, and the tag of its fetch.
    Read(usize, u64, Result<Slice, Failure>),
}

pub struct Peer {
    shard: usize,
    address: Address,
    /// Taken only as it is dropped.
    client: Option<Client>,
    network: Arc<dyn Network>,
    page_buffer: Option<Buffer>,
    reads: Slab<(usize, u64, LentSlice)>,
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

impl Peer {
    pub fn new(shard: usize, own: &ShardAssignment, config: &PeerConfig) -> Result<Self, Failure> {
        let address = address_of(shard, own).expect("a map gives each member an address").clone();
        let options = config.options.clone().timeout(TIMEOUT).workers(CONNECTIONS);
        let theirs = ShardAssignment { number: shard, ..own.clone() };
        let client = Client::with_map(Arc::clone(&config.network), &theirs, address.clone(), &options);
        let (client, network) =
            (Some(client.map_err(|error| failure_of(&error))?), Arc::clone(&config.network));
        Ok(Self { shard, address, client, network, page_buffer: None, reads: Slab::new(), descriptor: None })
    }

    pub fn leads_to(&self, shard: usize, own: &ShardAssignment) -> bool {
        self.shard == shard && address_of(shard, own) == Some(&self.address)
    }

    fn client(&mut self) -> &mut Client {
        self.client.as_mut().expect("it has not been dropped")
    }

    pub fn ask_for_page(&mut self, request: FeedRequest) {
        let buffer = self.page_buffer.take().unwrap_or_else(|| vec![0; FeedPage::CAPACITY].into());
        let operation = Operation::at(self.shard, Op::Feed, request.as_bytes(), 0, buffer);
        self.client().submit(operation.tag(FEED));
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
        let operation = Operation::at(self.shard, Op::Copy, key, offset.0 as u64, buffer);
        let place = self.reads.insert((task, tag, lent));
        self.client().submit(operation.only(Condition::IfVersion(version)).tag(place as u64));
    }

    pub fn poll(&mut self) -> Option<Arrival> {
        let done = self.client.as_mut()?.poll()?;
        let result = done.result.map_err(|error| failure_of(&error));
        if done.tag == FEED {
            self.page_buffer = done.buffer;
            let decode = |len| FeedPage::decode(&self.page_buffer.as_deref().unwrap_or_default()[..len]);
            let page = result.and_then(|outcome| {
                decode(outcome.len).map_err(|rule| Status::Unavailable.because(rule.to_string()))
            });
            return Some(Arrival::Page(page));
        }
        let (task, tag, lent) = self.reads.remove(narrow(done.tag));
        // A buffer that its NIC has not let go of is leaked.
        let slice = done.buffer.map(|buffer| lent.take_back(buffer));
        let whole = |len| {
            slice
                .filter(|slice| slice.size() == len)
                .ok_or_else(|| Status::Unavailable.because("a read came back short"))
        };
        Some(Arrival::Read(task, tag, result.and_then(|outcome| whole(outcome.len))))
    }

    /// Comes last before a sleep. `false` means that the worker must not sleep.
    pub fn arm(&mut self) -> bool {
        let Some(Ok(armed)) = self.client.as_mut().map(Client::descriptor) else { return false };
        self.descriptor = self.descriptor.take().or_else(|| armed.try_clone_to_owned().ok());
        self.descriptor.is_some()
    }

    pub fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        self.descriptor.iter().for_each(|descriptor| watch.readable(descriptor.as_fd()));
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.client().cancel(|_| true);
        while !self.reads.is_empty() && self.poll().is_some() {}
        // Destroying a queue pair blocks.
        let client = self.client.take();
        self.network.run_aside(Box::new(move || drop(client)));
    }
}
