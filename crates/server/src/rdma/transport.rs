//! One worker's RDMA connections, on NICs that may come and go.

use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use slab::Slab;

use super::connection::{CONNECTION_BYTES, Connection, Outgoing, at, key_of};
use super::port::Port;
use crate::accept_queues::AcceptQueues;
use crate::close_reason::{CloseReason, report};
use crate::session::Session;
use crate::{ConnectionId, Fetch, HandshakeConfig, ListenError, MAX_CONNECTIONS, Sink, Transport};
use nvmerail_net::rdma::cm::{Channel, EventKind, Id};
use nvmerail_net::rdma::nic::Nic;
use nvmerail_net::rdma::queue_pair::{self, COMPLETIONS_PER_CONNECTION, Endpoint, RECEIVES};
use nvmerail_net::rdma::verbs::WorkCompletion;
use nvmerail_proto::config::RdmaConfig;
use nvmerail_proto::limits::narrow;
use nvmerail_proto::wire::{Hello, Refusal, Remote, Reply};
use nvmerail_sys::host::wake::Watch;
use nvmerail_sys::memory::{Arena, Region, Slice, Use};

/// Reading the event channel is a system call, so a busy worker does it rarely.
const EVENT_INTERVAL: Duration = Duration::from_millis(20);

/// The first client on a new NIC, which waits for the worker's port there.
struct Opening {
    port: JoinHandle<io::Result<Port>>,
    client: (Newcomer, Hello),
}

pub struct RdmaTransport {
    // In the order in which they must be dropped.
    connections: Slab<Connection>,
    ports: Vec<Port>,
    opening: Option<Opening>,
    region: Arc<Region>,
    channel: Arc<Channel>,
    handshake: HandshakeConfig,
    accept_queues: Arc<AcceptQueues<(Newcomer, Hello)>>,
    settings: RdmaConfig,
    opened: u32,
    /// Closed connections whose flushed work may still be in a completion queue.
    draining: usize,
    events_due: Option<Instant>,
    unflushed: Vec<usize>,
    /// Those to close in a poll, which is where the worker can be told.
    ended: Vec<usize>,
}

impl RdmaTransport {
    pub fn new(
        handshake: HandshakeConfig,
        accept_queues: Arc<AcceptQueues<(Newcomer, Hello)>>,
        settings: RdmaConfig,
        nics: impl Iterator<Item = Arc<Nic>>,
        arena: &Arena,
    ) -> Result<Self, ListenError> {
        let ports = nics.map(|nic| Port::open(nic, settings, Arc::clone(arena.region())));
        Ok(Self {
            connections: Slab::new(),
            ports: ports.collect::<io::Result<_>>().map_err(ListenError::Register)?,
            opening: None,
            region: Arc::clone(arena.region()),
            channel: Channel::new()?,
            handshake,
            accept_queues,
            settings,
            opened: 0,
            draining: 0,
            events_due: None,
            unflushed: Vec::with_capacity(MAX_CONNECTIONS),
            ended: Vec::new(),
        })
    }

    /// Takes in one client, if there is one and its NIC is ready.
    fn admit(&mut self, now: Instant, sink: &mut dyn Sink) -> bool {
        let (newcomer, hello) = match self.opening.take_if(|opening| opening.port.is_finished()) {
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
            None => match self.accept_queues.next(self.handshake.worker) {
                Some(client) => client,
                None => return false,
            },
        };
        if self.connections.len() == MAX_CONNECTIONS
            || self.handshake.quota.room(Use::Basic) < CONNECTION_BYTES
        {
            self.displace_a_stranger(now, sink);
        }
        if let Err((id, error)) = self.place(newcomer, hello, now) {
            refuse(&id, error);
        }
        true
    }

    /// So that those without the token cannot keep out those who have it.
    fn displace_a_stranger(&mut self, now: Instant, sink: &mut dyn Sink) {
        let strangers = self.connections.iter_mut().filter(|(_, connection)| !connection.session.is_open());
        if let Some((key, oldest)) =
            strangers.min_by_key(|(_, connection)| connection.session.pace.progressed)
        {
            oldest.dismiss(CloseReason::Displaced, now, &mut self.ended);
            self.close(key, sink);
        }
    }

    fn place(&mut self, newcomer: Newcomer, hello: Hello, now: Instant) -> Result<(), (Id, io::Error)> {
        let nic = match newcomer.id.bound_nic() {
            Ok(nic) => nic,
            Err(error) => return Err((newcomer.id, error)),
        };
        if let Some(port) = self.ports.iter().position(|port| port.is_on(&nic)) {
            return self.open(newcomer, &hello, port, now);
        }
        match Port::open_aside(nic, self.settings, Arc::clone(&self.region)) {
            Ok(port) => self.opening = Some(Opening { port, client: (newcomer, hello) }),
            Err(error) => return Err((newcomer.id, error)),
        }
        Ok(())
    }

    fn open(
        &mut self,
        Newcomer { mut id, reads }: Newcomer,
        hello: &Hello,
        port: usize,
        now: Instant,
    ) -> Result<(), (Id, io::Error)> {
        let port = &self.ports[port];
        let mut make_room = || {
            let has_place = self.connections.len() < MAX_CONNECTIONS;
            let charge =
                has_place.then(|| self.handshake.quota.charge(Use::Basic, CONNECTION_BYTES)).flatten();
            let charge = charge.ok_or_else(|| io::Error::other(Refusal::Busy))?;
            id.migrate(&self.channel)?;
            let users = self.connections.len() + self.draining + 1;
            port.completions.reserve(users * COMPLETIONS_PER_CONNECTION).map(|()| charge)
        };
        let charge = match make_room() {
            Ok(charge) => charge,
            Err(error) => return Err((id, error)),
        };
        self.opened = self.opened.wrapping_add(narrow(MAX_CONNECTIONS));
        let owner = self.opened + narrow::<u32, _>(self.connections.vacant_key());
        let mut endpoint = Endpoint::new(id, &port.completions, RECEIVES, owner)?;
        let (session, challenge) = Session::begin(&self.handshake, hello, now);
        let accepted = (0..RECEIVES)
            .try_for_each(|slot| endpoint.post_receive(slot))
            .and_then(|()| endpoint.id.accept(&challenge, reads.min(port.arena.domain.reads_out)));
        match accepted {
            Ok(()) => _ = self.connections.insert(Connection::new(endpoint, port, owner, session, charge)),
            Err(error) => {
                self.draining += 1;
                refuse(&endpoint.id, format_args!("cannot accept it ({error}); it may have given up"));
            }
        }
        Ok(())
    }

    fn close(&mut self, key: usize, sink: &mut dyn Sink) {
        self.unflushed.retain(|&other| other != key);
        self.ended.retain(|&other| other != key);
        self.draining += 1;
        self.connections.remove(key).close(sink);
    }

    fn queue(&mut self, ConnectionId(key): ConnectionId, outgoing: Outgoing) {
        let connection = &mut self.connections[key];
        if connection.outgoing.is_empty() {
            // Rewinds the ring, so that a shallow queue keeps to the same few cache lines.
            connection.outgoing.clear();
        }
        connection.outgoing.push_back(outgoing);
        if !std::mem::replace(&mut connection.is_unflushed, true) {
            self.unflushed.push(key);
        }
    }

    fn poll_completions(&mut self, now: Instant, sink: &mut dyn Sink) -> bool {
        let mut count = 0;
        for port in &self.ports {
            count += port.completions.poll(|WorkCompletion { id, outcome }| {
                let (owner, work) = queue_pair::decode(id);
                let key = key_of(owner);
                let is_owner = |connection: &&mut Connection| connection.owner == owner;
                let Some(connection) = self.connections.get_mut(key).filter(is_owner) else { return };
                connection.on_completion((work, outcome), &self.handshake, now, sink, &mut self.ended);
                if !connection.outgoing.is_empty() && !std::mem::replace(&mut connection.is_unflushed, true) {
                    self.unflushed.push(key);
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
            let mut all = self.connections.iter_mut().map(|(_, connection)| connection);
            if !matches!(event.kind, EventKind::Progress)
                && let Some(connection) =
                    all.find(|found| found.queue_pair.endpoint.id.token() == event.token)
            {
                connection.end(&mut self.ended);
            }
        }
        self.leave_dead_ports();
    }

    /// Ends their connections, and gives up each port once those have been closed.
    fn leave_dead_ports(&mut self) {
        let Some(dead) = self.ports.iter().position(|port| port.completions.is_dead()) else { return };
        let mut is_used = false;
        for (_, connection) in &mut self.connections {
            if Arc::ptr_eq(&connection.completions, &self.ports[dead].completions) {
                connection.end(&mut self.ended);
                is_used = true;
            }
        }
        if !is_used {
            self.ports.remove(dead).close_aside();
        }
    }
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
        self.unflushed.iter().for_each(|&key| _ = self.connections[key].ready_the_next());
        // One at a time: making or destroying a queue pair takes several system calls.
        match self.ended.pop() {
            Some(key) => {
                self.close(key, sink);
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
        let busy = !self.unflushed.is_empty();
        self.unflushed.retain(|&key| {
            let connection = &mut self.connections[key];
            if connection.flush().is_err() {
                connection.end(&mut self.ended);
            }
            connection.is_unflushed = connection.awaits_the_arena;
            connection.is_unflushed
        });
        busy
    }

    fn expire(&mut self, now: Instant, stall_limit: Duration) {
        for (_, connection) in &mut self.connections {
            connection.expire(now, stall_limit, &mut self.ended);
        }
    }

    fn reclaim(&mut self, now: Instant, allowance: &mut usize) {
        for (_, connection) in &mut self.connections {
            connection.reclaim(now, allowance, &self.handshake.quota, &mut self.ended);
        }
    }

    fn arm(&mut self) {
        self.ports.iter().for_each(|port| port.completions.arm());
        self.events_due = None;
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) -> bool {
        watch.readable(self.channel.fd());
        self.ports.iter().for_each(|port| watch.readable(port.completions.fd()));
        self.ended.is_empty() && self.unflushed.is_empty() && self.opening.is_none()
    }
}

pub struct Newcomer {
    pub id: Id,
    /// The RDMA READs that the client answers at once.
    pub reads: u8,
}
