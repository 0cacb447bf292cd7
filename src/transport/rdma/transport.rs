//! One worker's RDMA connections: for each NIC, one completion queue and one registration of the arena.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;

use super::REPLY_WINDOW;
use super::accept::Newcomer;
use super::cm::{Channel, EventKind};
use super::queue_pair::{self, Endpoint, Posted, QueuePair, SEND_DEPTH, Work};
use super::verbs::{CompletionQueue, Domain, Nic, Registration, Use, WorkCompletion, failed_with};
use crate::config::RdmaConfig;
use crate::host::wake::Watch;
use crate::limits::narrow;
use crate::memory::{Arena, Region, Slice};
use crate::transport::doors::Doors;
use crate::transport::session::Session;
use crate::transport::{ConnectionId, Fetch, Gate, LinkError, ListenError, MAX_CONNECTIONS, Sink, Transport};
use crate::wire::{CREDITS, Frame, Head, Hello, Kind, MAX_INLINE, Malformed, Refusal, Remote, Reply};

/// Every request, and the two credit frames that can be on their way beside them.
const RECEIVES: usize = CREDITS + 2;
const COMPLETIONS_PER_CONNECTION: usize = RECEIVES + SEND_DEPTH;
/// Reading the event channel is a system call, so a busy worker does it rarely.
const EVENT_INTERVAL: Duration = Duration::from_millis(20);

enum Outgoing {
    Frame { head: Head, payload: Option<(Slice, Remote)>, ends_request: bool },
    Fetch(Fetch, Remote),
}

struct Connection {
    queue_pair: QueuePair,
    /// Its key, and a serial number that tells its completions from a predecessor's.
    owner: u32,
    session: Session,
    outgoing: VecDeque<Outgoing>,
    /// The receives that the client has posted and we have not used.
    sends_left: u32,
    is_unflushed: bool,
}

impl Connection {
    fn on_completion(
        &mut self,
        work: Work,
        len: usize,
        gate: &Gate,
        now: Instant,
        sink: &mut dyn Sink,
    ) -> Result<(), LinkError> {
        match work {
            Work::Send { through } => {
                for posted in self.queue_pair.complete(through) {
                    if let Posted::Read { tag, into } = posted {
                        sink.fetched(tag, Some(into));
                    }
                }
                self.session.note_progress(now);
            }
            Work::Receive { slot } => {
                // SAFETY: this is the slot's completion, and it is posted again only below.
                let bytes = unsafe { self.queue_pair.endpoint.received(slot, len) };
                let frame = Frame::parse(bytes)?.ok_or(Malformed("short frame"))?;
                let granted =
                    self.sends_left.checked_add(frame.receives).filter(|&left| left <= REPLY_WINDOW);
                self.sends_left = granted.ok_or(Malformed("more credit than receives"))?;
                if frame.kind != Kind::Credit
                    && let Some(head) =
                        self.session.receive(gate, ConnectionId(key_of(self.owner)), &frame, sink)?
                {
                    self.outgoing.push_back(Outgoing::Frame { head, payload: None, ends_request: false });
                }
                self.queue_pair.endpoint.post_receive(slot)?;
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<bool> {
        while self.queue_pair.endpoint.room() >= 2 {
            let can_go = |next: &mut Outgoing| self.sends_left > 0 || matches!(next, Outgoing::Fetch(..));
            if !self.outgoing.front_mut().is_some_and(can_go) {
                break;
            }
            match self.outgoing.pop_front() {
                Some(Outgoing::Fetch(fetch, from)) => {
                    self.queue_pair.stage_read(fetch.tag, fetch.into, at(from, fetch.offset));
                }
                Some(Outgoing::Frame { head, payload, ends_request }) => {
                    match payload {
                        // The queue pair keeps their order, so the reply vouches for the write.
                        Some((slice, to)) if slice.size() > MAX_INLINE => {
                            self.queue_pair.stage_write(slice, to);
                            self.queue_pair.stage_send(head.bytes(), &[]);
                        }
                        Some((slice, _)) => self.queue_pair.stage_send(head.bytes(), slice.bytes()),
                        None => self.queue_pair.stage_send(head.bytes(), &[]),
                    }
                    self.sends_left -= 1;
                    if ends_request {
                        self.session.reply_left();
                    }
                }
                None => {}
            }
        }
        self.queue_pair.endpoint.post()
    }
}

fn at(buffer: Remote, offset: usize) -> Remote {
    Remote { address: buffer.address.wrapping_add(offset as u64), ..buffer }
}

fn key_of(owner: u32) -> usize {
    owner as usize % MAX_CONNECTIONS
}

struct Port {
    completions: Arc<CompletionQueue>,
    arena: Registration,
}

pub struct RdmaTransport {
    // In the order in which they must be dropped.
    connections: Slab<Connection>,
    ports: Vec<Port>,
    region: Arc<Region>,
    channel: Arc<Channel>,
    gate: Gate,
    doors: Arc<Doors<Newcomer>>,
    settings: RdmaConfig,
    opened: u32,
    /// Closed connections whose flushed work may still be in a completion queue.
    draining: usize,
    events_due: Option<Instant>,
    unflushed: Vec<usize>,
    /// Those to close at the next poll, which is where the worker can be told.
    doomed: Vec<usize>,
}

impl RdmaTransport {
    pub fn new(
        gate: Gate,
        doors: Arc<Doors<Newcomer>>,
        settings: RdmaConfig,
        nics: &[Nic],
        arena: &Arena,
    ) -> Result<Self, ListenError> {
        let mut transport = Self {
            connections: Slab::new(),
            ports: Vec::new(),
            region: Arc::clone(arena.region()),
            channel: Channel::new()?,
            gate,
            doors,
            settings,
            opened: 0,
            draining: 0,
            events_due: None,
            unflushed: Vec::with_capacity(MAX_CONNECTIONS),
            doomed: Vec::new(),
        };
        for &nic in nics {
            transport.port_on(nic).map_err(ListenError::Register)?;
        }
        Ok(transport)
    }

    fn port_on(&mut self, nic: Nic) -> io::Result<usize> {
        if let Some(known) = self.ports.iter().position(|port| port.arena.domain.nic == nic) {
            return Ok(known);
        }
        let domain = Domain::new(nic, self.settings)?;
        // SAFETY: `self.region` is dropped after `self.ports`.
        let arena = unsafe { Registration::new(&domain, &self.region, Use::Arena) }?;
        self.ports.push(Port {
            completions: CompletionQueue::new(&domain, 8 * COMPLETIONS_PER_CONNECTION)?,
            arena,
        });
        Ok(self.ports.len() - 1)
    }

    fn open(&mut self, Newcomer { mut id, reads }: Newcomer, hello: &Hello, now: Instant) -> io::Result<()> {
        let mut make_room = || {
            if self.connections.len() == MAX_CONNECTIONS {
                return Err(io::Error::other("the worker has all the connections that it takes"));
            }
            id.migrate(&self.channel)?;
            let port = self.port_on(id.nic().ok_or(io::ErrorKind::NotConnected)?)?;
            let users = self.connections.len() + self.draining + 1;
            self.ports[port].completions.reserve(users * COMPLETIONS_PER_CONNECTION).map(|()| port)
        };
        let port = &{ make_room() }.inspect_err(|_| id.reject(Refusal::Busy))?;
        let port = &self.ports[*port];
        self.opened = self.opened.wrapping_add(narrow(MAX_CONNECTIONS));
        let owner = self.opened + narrow::<u32, _>(self.connections.vacant_key());
        let mut endpoint = Endpoint::new(id, &port.completions, RECEIVES, owner).map_err(|(id, error)| {
            id.reject(Refusal::Busy);
            error
        })?;
        let (session, challenge) = Session::begin(&self.gate, hello, now);
        (0..RECEIVES)
            .try_for_each(|slot| endpoint.post_receive(slot))
            .and_then(|()| endpoint.id.accept(&challenge, reads.min(port.arena.domain.reads_out)))
            .inspect_err(|_| self.draining += 1)?;
        self.connections.insert(Connection {
            queue_pair: QueuePair::new(endpoint, &port.arena),
            owner,
            session,
            outgoing: VecDeque::with_capacity(2 * CREDITS),
            sends_left: REPLY_WINDOW,
            is_unflushed: false,
        });
        Ok(())
    }

    fn close(&mut self, key: usize, sink: &mut dyn Sink) {
        let Some(Connection { queue_pair, session, outgoing, .. }) = self.connections.try_remove(key) else {
            return;
        };
        self.unflushed.retain(|&other| other != key);
        self.draining += 1;
        let unposted = outgoing
            .iter()
            .filter_map(|next| if let Outgoing::Fetch(fetch, _) = next { Some(fetch.tag) } else { None });
        queue_pair.reads().chain(unposted).for_each(|tag| sink.fetched(tag, None));
        session.end(sink);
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
                let live =
                    |connection: &&mut Connection| connection.owner == owner && !self.doomed.contains(&key);
                let Some(connection) = self.connections.get_mut(key).filter(live) else { return };
                let outcome = outcome.map_err(|status| failed_with(status).into());
                if let Err(error) =
                    outcome.and_then(|len| connection.on_completion(work, len, &self.gate, now, sink))
                {
                    tracing::debug!("closing an RDMA connection: {error}");
                    self.doomed.push(key);
                } else if !connection.outgoing.is_empty()
                    && !std::mem::replace(&mut connection.is_unflushed, true)
                {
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
            if !matches!(event.kind, EventKind::Progress) {
                let mut all = self.connections.iter();
                let ended =
                    all.find(|(_, connection)| connection.queue_pair.endpoint.id.token() == event.token);
                self.doomed.extend(ended.map(|(key, _)| key));
            }
        }
    }
}

impl Transport for RdmaTransport {
    fn poll(&mut self, now: Instant, sink: &mut dyn Sink) -> bool {
        let mut busy = self.poll_completions(now, sink);
        self.poll_events(now);
        while let Some(key) = self.doomed.pop() {
            self.close(key, sink);
            busy = true;
        }
        // One at a time: setting a queue pair up takes several system calls.
        if let Some((newcomer, hello)) = self.doors.next(self.gate.worker) {
            if let Err(error) = self.open(newcomer, &hello, now) {
                tracing::warn!("refused an RDMA client: {error}");
            }
            busy = true;
        }
        busy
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
        for key in self.unflushed.drain(..) {
            let connection = &mut self.connections[key];
            connection.is_unflushed = false;
            if connection.flush().is_err() {
                self.doomed.push(key);
            }
        }
        busy
    }

    fn expire(&mut self, now: Instant, stall_limit: Duration) {
        for (key, connection) in &mut self.connections {
            let waiting = !connection.outgoing.is_empty() || !connection.queue_pair.is_idle();
            if connection.session.is_overdue(now, waiting, stall_limit) {
                self.doomed.push(key);
            }
        }
    }

    fn arm(&mut self) {
        self.ports.iter().for_each(|port| port.completions.arm());
        self.events_due = None;
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) -> bool {
        watch.readable(self.channel.fd());
        self.ports.iter().for_each(|port| watch.readable(port.completions.fd()));
        self.doomed.is_empty() && self.unflushed.is_empty()
    }
}
