//! One worker's RDMA connections, on NICs that may come and go.

use std::io;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::accept::{ConnectRequest, RdmaListeners};
use super::connection::{Connection, Outgoing, at, id_of};
use super::port::Port;
use crate::accept_queues::AcceptQueues;
use crate::close_reason::report;
use crate::connection_table::{ConnectionTable, Needs};
use crate::session::Session;
use crate::{ConnectionId, Fetch, HandshakeConfig, ListenError, MAX_CONNECTIONS, Sink, Transport};
use nvmerail_net::rdma::cm::{Channel, EventKind, Id};
use nvmerail_net::rdma::queue_pair::{self, COMPLETIONS_PER_CONNECTION, Endpoint, RECEIVES};
use nvmerail_proto::config::RdmaConfig;
use nvmerail_proto::limits::narrow;
use nvmerail_proto::wire::{Hello, Refusal, Remote, Reply};
use nvmerail_sys::host::wake::Watch;
use nvmerail_sys::memory::{Arena, Region, Slice};

/// Reading the event channel is a system call, so a busy worker does it rarely.
const EVENT_INTERVAL: Duration = Duration::from_millis(20);

/// The first client on a new NIC, which waits for the worker's port there.
struct Opening {
    port: JoinHandle<io::Result<Port>>,
    client: (ConnectRequest, Hello),
}

pub struct RdmaTransport {
    // In the order in which they must be dropped.
    connections: ConnectionTable<Connection>,
    ports: Vec<Port>,
    opening: Option<Opening>,
    region: Arc<Region>,
    channel: Arc<Channel>,
    config: HandshakeConfig,
    accepted: Arc<AcceptQueues<(ConnectRequest, Hello)>>,
    settings: RdmaConfig,
    /// A multiple of `MAX_CONNECTIONS` that grows with each connection. Adding its id gives its `owner`.
    serial: u32,
    /// Closed connections whose flushed work may still be in a completion queue.
    draining: usize,
    events_due: Option<Instant>,
}

impl RdmaTransport {
    pub fn new(
        config: &HandshakeConfig,
        listeners: &RdmaListeners,
        arena: &Arena,
    ) -> Result<Self, ListenError> {
        let nics = listeners.nics.iter().filter_map(Weak::upgrade);
        let ports = nics.map(|nic| Port::open(nic, listeners.settings, Arc::clone(arena.region())));
        Ok(Self {
            connections: ConnectionTable::new(&config.quota),
            ports: ports.collect::<io::Result<_>>().map_err(ListenError::Register)?,
            opening: None,
            region: Arc::clone(arena.region()),
            channel: Channel::new()?,
            config: config.clone(),
            accepted: Arc::clone(&listeners.queues),
            settings: listeners.settings,
            serial: 0,
            draining: 0,
            events_due: None,
        })
    }

    /// Takes in one client, if there is one and its NIC is ready.
    fn admit(&mut self, now: Instant, sink: &mut dyn Sink) -> bool {
        let (request, hello) = match self.opening.take_if(|opening| opening.port.is_finished()) {
            Some(Opening { port, client }) => {
                match port.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)) {
                    Ok(port) => self.ports.push(port),
                    Err(error) => {
                        refuse(&client.0.id, ListenError::Register(error));
                        return true;
                    }
                }
                client
            }
            None if self.opening.is_some() => return false,
            None => match self.accepted.next(self.config.worker) {
                Some(client) => client,
                None => return false,
            },
        };
        if let Some(displaced) = self.connections.displace(now) {
            self.close(displaced, sink);
        }
        self.find_port(request, hello, now);
        true
    }

    /// Opens the connection on the port of its NIC, or starts opening that port.
    fn find_port(&mut self, request: ConnectRequest, hello: Hello, now: Instant) {
        let nic = match request.id.bound_nic() {
            Ok(nic) => nic,
            Err(error) => return refuse(&request.id, error),
        };
        if let Some(port) = self.ports.iter().position(|port| port.is_on(&nic)) {
            return self.open(request, &hello, port, now);
        }
        match Port::open_in_background(nic, self.settings, Arc::clone(&self.region)) {
            Ok(port) => self.opening = Some(Opening { port, client: (request, hello) }),
            Err(error) => refuse(&request.id, error),
        }
    }

    fn open(&mut self, request: ConnectRequest, hello: &Hello, port: usize, now: Instant) {
        let ConnectRequest { mut id, reads } = request;
        let port = &self.ports[port];
        let mut reserve = || {
            let admitted = self.connections.admit().ok_or_else(|| io::Error::other(Refusal::Busy))?;
            id.migrate(&self.channel)?;
            let users = self.connections.len() + self.draining + 1;
            port.completions.reserve(users * COMPLETIONS_PER_CONNECTION).map(|()| admitted)
        };
        let (key, charge) = match reserve() {
            Ok(admitted) => admitted,
            Err(error) => return refuse(&id, error),
        };
        self.serial = self.serial.wrapping_add(narrow(MAX_CONNECTIONS));
        let owner = self.serial + narrow::<u32, _>(key.0);
        let mut endpoint = match Endpoint::new(id, &port.completions, RECEIVES, owner) {
            Ok(endpoint) => endpoint,
            Err((id, error)) => return refuse(&id, error),
        };
        let (session, challenge) = Session::begin(&self.config, hello, now);
        let accepted = (0..RECEIVES)
            .try_for_each(|index| endpoint.post_receive(index))
            .and_then(|()| endpoint.id.accept(&challenge, reads.min(port.arena.domain.reads_out)));
        match accepted {
            Ok(()) => self.connections.insert(key, Connection::new(endpoint, port, owner, session, charge)),
            Err(error) => {
                self.draining += 1;
                refuse(&endpoint.id, format_args!("cannot accept it ({error}); it may have given up"));
            }
        }
    }

    fn close(&mut self, id: ConnectionId, sink: &mut dyn Sink) {
        self.draining += 1;
        self.connections.remove(id).close(sink);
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
        for port in &self.ports {
            count += port.completions.poll(|completion| {
                let (owner, _) = queue_pair::decode(completion.id);
                let id = id_of(owner);
                if let Some(connection) = self.connections.live(id).filter(|found| found.owner == owner) {
                    let needs = connection.on_completion(completion, &self.config, now, sink);
                    self.connections.schedule(id, needs);
                }
            });
        }
        if count == 0 {
            self.draining = 0;
        }
        count > 0
    }

    fn poll_events(&mut self, now: Instant) {
        if self.events_due.is_some_and(|due| now < due) {
            return;
        }
        self.events_due = Some(now + EVENT_INTERVAL);
        while let Some(event) = self.channel.next() {
            if !matches!(event.kind, EventKind::Progress) {
                close_if(&mut self.connections, |found| found.queue_pair.endpoint.id.token() == event.token);
            }
        }
        self.close_dead_ports();
    }

    /// Closes the connections of a failed port, and drops the port once they are gone.
    fn close_dead_ports(&mut self) {
        let Some(dead) = self.ports.iter().position(|port| port.completions.is_dead()) else { return };
        let is_on_it = |found: &Connection| Arc::ptr_eq(&found.completions, &self.ports[dead].completions);
        close_if(&mut self.connections, is_on_it);
        if !self.connections.iter().any(is_on_it) {
            self.ports.remove(dead).close_in_background();
        }
    }
}

fn close_if(connections: &mut ConnectionTable<Connection>, is_lost: impl Fn(&Connection) -> bool) {
    connections.visit_all(|_, connection| if is_lost(connection) { Needs::Close } else { Needs::Nothing });
}

fn refuse(id: &Id, reason: impl std::fmt::Display) {
    report(id.peer(), reason);
    id.reject(Refusal::Busy);
}

impl Transport for RdmaTransport {
    fn poll(&mut self, now: Instant, sink: &mut dyn Sink) -> bool {
        let busy = self.poll_completions(now, sink);
        self.poll_events(now);
        // Those that the last flush left behind get free memory before new requests do.
        self.connections.visit_unflushed(|_, connection| {
            connection.prepare_next();
            Needs::Flush
        });
        // One at a time: making or destroying a queue pair takes several system calls.
        match self.connections.next_to_close() {
            Some(id) => {
                self.close(id, sink);
                true
            }
            None => self.admit(now, sink) || busy,
        }
    }

    fn send(&mut self, connection: ConnectionId, reply: &Reply<'_>, payload: Option<Slice>, remote: Remote) {
        let payload = payload.map(|slice| (slice, at(remote, reply.piece.offset)));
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
    }

    fn reclaim(&mut self, now: Instant, spill_budget: &mut usize) {
        self.connections.reclaim(now, spill_budget);
    }

    fn arm(&mut self) {
        self.ports.iter().for_each(|port| port.completions.arm());
        self.events_due = None;
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) -> bool {
        watch.readable(self.channel.fd());
        self.ports.iter().for_each(|port| watch.readable(port.completions.fd()));
        self.connections.is_idle() && self.opening.is_none()
    }
}
