//! One worker's RDMA connections, on NICs that may come and go.
//!
//! It only posts and polls. Every call that could wait for the kernel is made by its [setup thread](super::setup).

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::accept::RdmaListeners;
use super::connection::{Connection, Outgoing, Target};
use super::port::{Port, PortPlan};
use super::setup::{Job, News, Offer, SetupThread};
use crate::connection_table::{ConnectionTable, Needs};
use crate::session::Session;
use crate::{
    CHANGES_PER_POLL, ClientInfo, ConnectionId, Fetch, HandshakeConfig, ListenError, MAX_CONNECTIONS,
    RdmaReport, Sink, Transport,
};
use nvmerail_net::rdma::messages::Work;
use nvmerail_net::rdma::queue_pair::{Outstanding, QueuePair};
use nvmerail_net::rdma::verbs::note_failure;
use nvmerail_proto::config::Scheme;
use nvmerail_proto::limits::narrow;
use nvmerail_proto::wire::{Remote, Reply};
use nvmerail_sys::host::vfio::lockable_bytes;
use nvmerail_sys::host::wake::Watch;
use nvmerail_sys::memory::{Arena, Charge, Slice};

/// The queues of all ports take at most one part in this many of the memlock limit.
const MEMLOCK_PART: usize = 4;
/// Each tick looks among this many ids for connections to probe, so that a crowd's probes are spread out.
const PROBE_SWEEP: usize = 512;

/// For the numbers of queue pairs, which no client chooses and every completion looks up.
#[derive(Default)]
struct NumberHasher(u64);

impl Hasher for NumberHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes
            .iter()
            .for_each(|&byte| self.0 = (self.0 ^ u64::from(byte)).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

struct ServedPort {
    port: Arc<Port>,
    by_number: HashMap<u32, ConnectionId, BuildHasherDefault<NumberHasher>>,
}

impl From<Arc<Port>> for ServedPort {
    fn from(port: Arc<Port>) -> Self {
        Self { port, by_number: HashMap::default() }
    }
}

pub struct RdmaTransport {
    connections: ConnectionTable<Connection>,
    by_token: HashMap<usize, ConnectionId>,
    /// What closed connections hold until their queue pairs are destroyed, by token.
    closed: HashMap<usize, (Outstanding, Charge)>,
    ports: Vec<ServedPort>,
    setup: SetupThread,
    config: HandshakeConfig,
    report: Arc<RdmaReport>,
    next_to_probe: usize,
}

impl RdmaTransport {
    pub fn new(
        config: &HandshakeConfig,
        listeners: &RdmaListeners,
        arena: &Arena,
        notes: &mut Vec<String>,
    ) -> Result<Self, ListenError> {
        let queue_bytes = |limit: u64| {
            let of_a_port =
                narrow::<usize, _>(limit) / (listeners.node_workers * listeners.nics.len().max(1));
            // Half of what its arena leaves is for the connections.
            (of_a_port / MEMLOCK_PART).min(of_a_port.saturating_sub(arena.region().size()) / 2)
        };
        let plan = PortPlan {
            settings: listeners.settings,
            region: Arc::clone(arena.region()),
            queue_bytes: lockable_bytes().map_or(usize::MAX, queue_bytes),
        };
        let nics = listeners.nics.iter().filter_map(Weak::upgrade);
        let ports = nics.map(|nic| Port::open(nic, &plan, notes)).collect::<Result<Vec<_>, _>>()?;
        ports.iter().for_each(|port| listeners.report.note_port(port.sizes, true));
        Ok(Self {
            connections: ConnectionTable::new(&config.quota),
            by_token: HashMap::new(),
            closed: HashMap::new(),
            setup: SetupThread::spawn(listeners, config.worker, plan, &ports)?,
            ports: ports.into_iter().map(ServedPort::from).collect(),
            config: config.clone(),
            report: Arc::clone(&listeners.report),
            next_to_probe: 0,
        })
    }

    fn on_news(&mut self, news: News, now: Instant, sink: &mut dyn Sink) {
        match news {
            News::Port(port) => self.ports.push(port.into()),
            News::Offer(offer) => self.admit(offer, now, sink),
            News::Ended(token) => {
                if let Some(&id) = self.by_token.get(&token) {
                    self.connections.schedule(id, Needs::Close);
                }
            }
            News::Destroyed { token, is_released } => self.on_destroyed(token, is_released),
        }
    }

    fn served(&mut self, port: &Arc<Port>) -> Option<&mut ServedPort> {
        self.ports.iter_mut().find(|served| Arc::ptr_eq(&served.port, port))
    }

    fn admit(&mut self, offer: Box<Offer>, now: Instant, sink: &mut dyn Sink) {
        let bytes = Connection::bytes(offer.port.sizes);
        if let Some(displaced) = self.connections.displace(now, bytes) {
            // The new one takes over its charge at once, though the memory goes a moment later.
            self.close(displaced, sink).resize(0);
        }
        let admitted = self.connections.admit(bytes);
        let Some(((id, charge), served)) = admitted.zip(self.served(&offer.port)) else {
            return self.setup.ask(Job::Refuse(offer));
        };
        let Offer { endpoint, port, hello, reads } = *offer;
        served.by_number.insert(endpoint.number, id);
        self.by_token.insert(endpoint.id.token(), id);
        let info = ClientInfo::new(Scheme::Rdma, endpoint.id.peer());
        let (session, challenge) = Session::begin(&self.config, &hello, info, now);
        self.setup.ask(Job::Accept {
            id: Arc::clone(&endpoint.id),
            challenge,
            reads: reads.min(port.arena.domain.reads_out),
            shares_receives: port.receives.is_some(),
        });
        self.connections.insert(id, Connection::new(endpoint, port, session, charge));
    }

    fn close(&mut self, id: ConnectionId, sink: &mut dyn Sink) -> &mut Charge {
        let remains = self.connections.remove(id).close(sink);
        self.hand_back(remains)
    }

    fn hand_back(&mut self, (queue_pair, port, charge): (QueuePair, Arc<Port>, Charge)) -> &mut Charge {
        let (endpoint, outstanding) = queue_pair.into_parts();
        let token = endpoint.id.token();
        self.by_token.remove(&token);
        self.served(&port).map(|served| served.by_number.remove(&endpoint.number));
        self.setup.ask(Job::Close(Box::new(endpoint), port));
        &mut self.closed.entry(token).insert_entry((outstanding, charge)).into_mut().1
    }

    fn on_destroyed(&mut self, token: usize, is_released: bool) {
        if let Some((outstanding, _)) = self.closed.remove(&token).filter(|_| is_released) {
            // SAFETY: the setup thread has fenced the endpoint with this token, and no other had it meanwhile.
            unsafe { outstanding.release() };
        }
    }

    fn queue(&mut self, id: ConnectionId, outgoing: Outgoing) {
        let queue = &mut self.connections[id].outgoing;
        if queue.is_empty() {
            // Rewinds the ring, so that a shallow queue keeps to the same few cache lines.
            queue.clear();
        }
        queue.push_back(outgoing);
        self.connections.schedule(id, Needs::Flush);
    }

    fn poll_completions(&mut self, now: Instant, sink: &mut dyn Sink) -> bool {
        let mut count = 0;
        for ServedPort { port, by_number } in &self.ports {
            count += port.poll(|completion| {
                let id = by_number
                    .get(&completion.queue_pair)
                    .copied()
                    .filter(|&id| self.connections[id].queue_pair.endpoint.may_have_posted(completion.id));
                if let Err(status) = completion.outcome {
                    let peer = id.and_then(|id| self.connections[id].queue_pair.endpoint.id.peer());
                    note_failure(&self.report.failed_completions, status, port.nic(), peer);
                }
                if let Some(id) = id
                    && let Some(connection) = self.connections.live(id)
                {
                    let needs = connection.on_completion(id, completion, &self.config, now, sink);
                    self.connections.schedule(id, needs);
                }
                // At once, so that no client can keep a shared receive from the others.
                if let (Some(receives), Work::Receive { index }) = (&port.receives, Work::of(completion.id)) {
                    receives.post(index);
                }
            });
        }
        count > 0
    }

    /// Closes the connections of a failed port, and lets go of the port once they are gone.
    fn close_dead_port(&mut self) -> bool {
        let Some(dead) = self.ports.iter().position(|served| served.port.is_dead()) else { return false };
        if self.ports[dead].by_number.is_empty() {
            self.setup.ask(Job::Forget(self.ports.remove(dead).port));
        } else {
            let ids = self.ports[dead].by_number.values().take(CHANGES_PER_POLL);
            ids.for_each(|&id| self.connections.schedule(id, Needs::Close));
        }
        true
    }
}

impl Transport for RdmaTransport {
    fn full_charge(&self) -> usize {
        let all = self.ports.iter().map(|served| served.port.sizes);
        let count = all.clone().map(|sizes| sizes.queue_pairs).sum::<usize>().min(MAX_CONNECTIONS);
        count * all.map(Connection::bytes).max().unwrap_or(0)
    }

    fn poll(&mut self, now: Instant, sink: &mut dyn Sink) -> bool {
        let mut busy = self.poll_completions(now, sink);
        for _ in 0..CHANGES_PER_POLL {
            let Some(news) = self.setup.next() else { break };
            self.on_news(news, now, sink);
            busy = true;
        }
        busy |= self.close_dead_port();
        // Those that the last flush left behind get free memory before new requests do.
        self.connections.visit_unflushed(|_, connection| {
            connection.prepare_next();
            Needs::Flush
        });
        for _ in 0..CHANGES_PER_POLL {
            let Some(id) = self.connections.next_to_close() else { break };
            self.close(id, sink);
            busy = true;
        }
        busy
    }

    fn send(&mut self, connection: ConnectionId, reply: &Reply<'_>, payload: Option<Slice>, remote: Remote) {
        let payload =
            payload.map(|slice| (slice, Target { id: reply.id, buffer: remote, offset: reply.piece.offset }));
        self.queue(connection, Outgoing::Frame { head: reply.encode(), payload, ends_request: !reply.more });
    }

    fn fetch(&mut self, connection: ConnectionId, fetch: Fetch, remote: Remote) {
        self.queue(connection, Outgoing::Fetch(fetch, remote));
    }

    fn flush(&mut self, _: Instant) -> bool {
        self.connections.visit_unflushed(|_, connection| connection.flush())
    }

    fn expire(&mut self, now: Instant, stall_limit: Duration) {
        self.connections.expire(now, stall_limit);
        for id in (self.next_to_probe..).take(PROBE_SWEEP).map(ConnectionId) {
            if let Some(needs) = self.connections.live(id).and_then(|found| found.probe_if_silent(now)) {
                self.connections.schedule(id, needs);
            }
        }
        self.next_to_probe = (self.next_to_probe + PROBE_SWEEP) % MAX_CONNECTIONS;
    }

    fn reclaim(&mut self, now: Instant, spill_budget: &mut usize) {
        self.connections.reclaim(now, spill_budget);
    }

    fn arm(&mut self) {
        self.ports.iter().for_each(|served| served.port.completions.arm());
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) -> bool {
        self.ports.iter().for_each(|served| watch.readable(served.port.completions.fd()));
        self.connections.is_idle()
    }
}

impl Drop for RdmaTransport {
    fn drop(&mut self) {
        for id in std::mem::take(&mut self.by_token).into_values() {
            let remains = self.connections.remove(id).abandon();
            self.hand_back(remains);
        }
        self.setup.stop();
        while let Some(news) = self.setup.next() {
            if let News::Destroyed { token, is_released } = news {
                self.on_destroyed(token, is_released);
            }
        }
    }
}
