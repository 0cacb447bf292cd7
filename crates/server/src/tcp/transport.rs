//! One worker's TCP connections.

use std::collections::VecDeque;
use std::io;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use slab::Slab;
use zerocopy::IntoBytes;

use crate::accept_queues::AcceptQueues;
use crate::admission::admit;
use crate::close_reason::{CloseReason, report};
use crate::poller::Poller;
use crate::session::Session;
use crate::{ConnectionId, Fetch, HandshakeConfig, MAX_CONNECTIONS, Sink, Transport};
use nvmerail_net::ConnectionError;
use nvmerail_net::socket::offer;
use nvmerail_net::tcp::stream::{Inbound, Outbound, STAGING};
use nvmerail_proto::wire::{
    CREDITS, Challenge, Head, Hello, Kind, Malformed, Refusal, Remote, Reply, Transfer,
};
use nvmerail_sys::host::wake::Watch;
use nvmerail_sys::memory::{Charge, Slice, Use};

#[derive(Default)]
struct Outgoing {
    payload: Option<Slice>,
    ends_request: bool,
    is_pull: bool,
}

const QUEUED_FRAMES: usize = 2 * CREDITS;
const CONNECTION_BYTES: usize = STAGING + QUEUED_FRAMES * size_of::<(Head, Outgoing)>();

struct Connection {
    socket: TcpStream,
    session: Session,
    inbound: Inbound,
    outbound: Outbound<Outgoing>,
    /// The client answers pulls in order.
    pulls: VecDeque<Fetch>,
    /// Those still in `outbound`, which the client cannot have seen.
    unsent_pulls: usize,
    /// How much of the first pull's payload has come, once its head has.
    arriving: Option<usize>,
    awaits_room: bool,
    _charge: Charge,
}

impl Connection {
    fn is_waiting(&self) -> bool {
        !self.outbound.is_empty() || !self.pulls.is_empty()
    }

    /// Gives the reason to the log, and to the client if the stream can take a frame.
    fn dismiss(&self, why: CloseReason) {
        report(self.socket.peer_addr().ok(), why);
        if self.outbound.is_at_boundary() {
            offer(&self.socket, why.frame().bytes());
        }
    }

    /// Makes one write. Returns whether the socket is full.
    fn write(&mut self, now: Instant) -> io::Result<bool> {
        let written = self.outbound.write(
            &self.socket,
            &(),
            |(), outgoing| outgoing.payload.as_ref().map_or(&[], Slice::bytes),
            |outgoing| {
                self.unsent_pulls -= usize::from(outgoing.is_pull);
                if outgoing.ends_request {
                    self.session.reply_left();
                }
            },
        )?;
        self.session.note_moved(written.bytes);
        // Taking replies does not excuse a client that leaves a pull unanswered.
        if self.pulls.len() <= self.unsent_pulls {
            self.session.review_progress(now, self.is_waiting());
        }
        Ok(written.blocked)
    }

    fn receive(
        &mut self,
        id: ConnectionId,
        handshake: &HandshakeConfig,
        now: Instant,
        sink: &mut dyn Sink,
    ) -> Result<(), ConnectionError> {
        self.inbound.begin();
        loop {
            if let (Some(arrived), Some(pull)) = (self.arriving, self.pulls.front_mut()) {
                let rest = &mut pull.into.bytes_mut()[arrived..];
                if rest.is_empty() {
                    self.arriving = None;
                    self.pulls
                        .pop_front()
                        .into_iter()
                        .for_each(|pull| sink.fetched(pull.tag, Some(pull.into)));
                    self.session.review_progress(now, self.is_waiting());
                    continue;
                }
                let count = self.inbound.bulk(&self.socket, rest)?;
                if count == 0 {
                    return Ok(());
                }
                self.arriving = Some(arrived + count);
                self.session.note_moved(count);
            } else if let Some(frame) = self.inbound.frame()? {
                if frame.kind == Kind::Data {
                    let answered = Transfer::decode(&frame)?;
                    let pull = self.pulls.front_mut().filter(|pull| transfer_of(pull) == answered);
                    let pull = pull.ok_or(Malformed("data that was not asked for"))?;
                    pull.into.bytes_mut()[..frame.inline.len()].copy_from_slice(frame.inline);
                    self.arriving = Some(frame.inline.len());
                } else if let Some(head) = self.session.receive(handshake, id, &frame, sink)? {
                    if self.session.is_denied() {
                        return Err(ConnectionError::TokenWrong);
                    }
                    self.outbound.push(head, Outgoing::default());
                }
            } else if self.inbound.fill(&self.socket)? == 0 {
                return Ok(());
            }
        }
    }
}

fn transfer_of(fetch: &Fetch) -> Transfer {
    Transfer { id: fetch.id, offset: fetch.offset, len: fetch.into.size() }
}

pub struct TcpTransport {
    handshake: HandshakeConfig,
    accept_queues: Arc<AcceptQueues<(TcpStream, Hello)>>,
    poller: Poller,
    connections: Slab<Connection>,
    /// Those with frames to write and room in their socket.
    unflushed: Vec<usize>,
    /// Those to close at the next poll, which is where the worker can be told.
    doomed: Vec<usize>,
}

impl TcpTransport {
    pub fn new(
        handshake: HandshakeConfig,
        accept_queues: Arc<AcceptQueues<(TcpStream, Hello)>>,
    ) -> io::Result<Self> {
        Ok(Self {
            handshake,
            accept_queues,
            poller: Poller::new()?,
            connections: Slab::new(),
            unflushed: Vec::with_capacity(MAX_CONNECTIONS),
            doomed: Vec::new(),
        })
    }

    fn open(&mut self, socket: TcpStream, hello: &Hello, now: Instant, sink: &mut dyn Sink) {
        let has_place = |this: &Self| this.connections.len() < MAX_CONNECTIONS;
        if !has_place(self) || self.handshake.quota.room(Use::Basic) < CONNECTION_BYTES {
            self.displace_a_stranger(sink);
        }
        let key = self.connections.vacant_key();
        let charge =
            has_place(self).then(|| admit(&socket, &self.handshake.quota, CONNECTION_BYTES)).flatten();
        let Some(_charge) = charge.filter(|_| self.poller.add(&socket, key, EventFlags::IN).is_ok()) else {
            return refuse(&socket, Refusal::Busy);
        };
        let (session, challenge) = Session::begin(&self.handshake, hello, now);
        offer(&socket, challenge.as_bytes());
        self.connections.insert(Connection {
            socket,
            session,
            inbound: Inbound::new(),
            outbound: Outbound::with_capacity(QUEUED_FRAMES),
            pulls: VecDeque::new(),
            unsent_pulls: 0,
            arriving: None,
            awaits_room: false,
            _charge,
        });
    }

    /// So that those without the token cannot keep out those who have it.
    fn displace_a_stranger(&mut self, sink: &mut dyn Sink) {
        let strangers = self.connections.iter().filter(|(_, connection)| !connection.session.is_open());
        if let Some((key, oldest)) =
            strangers.min_by_key(|(_, connection)| connection.session.pace.progressed)
        {
            oldest.dismiss(CloseReason::Displaced);
            self.close(key, sink);
        }
    }

    fn close(&mut self, key: usize, sink: &mut dyn Sink) {
        let Some(connection) = self.connections.try_remove(key) else { return };
        self.poller.remove(&connection.socket);
        self.unflushed.retain(|&other| other != key);
        connection.pulls.into_iter().for_each(|pull| sink.fetched(pull.tag, None));
        connection.session.end(sink);
    }

    fn serve(
        &mut self,
        key: usize,
        flags: EventFlags,
        now: Instant,
        sink: &mut dyn Sink,
    ) -> Result<(), ConnectionError> {
        let connection = &mut self.connections[key];
        let mut was_waiting = connection.outbound.is_empty();
        if flags.contains(EventFlags::OUT) && connection.awaits_room {
            self.poller.change(&connection.socket, key, EventFlags::IN)?;
            connection.awaits_room = false;
            was_waiting = true;
        }
        if flags != EventFlags::OUT {
            connection.receive(ConnectionId(key), &self.handshake, now, sink)?;
        }
        if was_waiting && !connection.outbound.is_empty() {
            self.unflushed.push(key);
        }
        Ok(())
    }

    fn queue(&mut self, ConnectionId(key): ConnectionId, head: Head, outgoing: Outgoing) {
        let outbound = &mut self.connections[key].outbound;
        if outbound.is_empty() {
            self.unflushed.push(key);
        }
        outbound.push(head, outgoing);
    }
}

impl Transport for TcpTransport {
    fn poll(&mut self, now: Instant, sink: &mut dyn Sink) -> bool {
        let mut busy = !self.doomed.is_empty();
        while let Some(key) = self.doomed.pop() {
            self.close(key, sink);
        }
        while let Some((socket, hello)) = self.accept_queues.next(self.handshake.worker) {
            self.open(socket, &hello, now, sink);
            busy = true;
        }
        if self.connections.is_empty() {
            return busy;
        }
        busy |= self.poller.look();
        while let Some((key, flags)) = self.poller.next() {
            if let Err(error) = self.serve(key, flags, now, sink) {
                match error {
                    ConnectionError::Malformed(rule) => self.connections[key].dismiss(rule.into()),
                    ConnectionError::TokenWrong => self.connections[key].dismiss(CloseReason::Denied),
                    _ => tracing::debug!("closing a TCP connection: {error}"),
                }
                self.close(key, sink);
            }
        }
        busy
    }

    fn send(&mut self, connection: ConnectionId, reply: &Reply<'_>, payload: Option<Slice>, _: Remote) {
        self.queue(
            connection,
            reply.encode(),
            Outgoing { payload, ends_request: !reply.more, is_pull: false },
        );
    }

    fn fetch(&mut self, connection: ConnectionId, fetch: Fetch, _: Remote) {
        let pull = transfer_of(&fetch).encode(Kind::Pull);
        self.queue(connection, pull, Outgoing { is_pull: true, ..Outgoing::default() });
        let connection = &mut self.connections[connection.0];
        connection.pulls.push_back(fetch);
        connection.unsent_pulls += 1;
    }

    fn flush(&mut self, now: Instant) -> bool {
        let busy = !self.unflushed.is_empty();
        self.unflushed.retain(|&key| {
            let connection = &mut self.connections[key];
            let mut write = || {
                if connection.write(now)? {
                    let interest = EventFlags::IN | EventFlags::OUT;
                    self.poller.change(&connection.socket, key, interest)?;
                    connection.awaits_room = true;
                }
                io::Result::Ok(!connection.awaits_room && !connection.outbound.is_empty())
            };
            write().inspect_err(|_| self.doomed.push(key)).unwrap_or(false)
        });
        busy
    }

    fn expire(&mut self, now: Instant, stall_limit: Duration) {
        for (key, connection) in &mut self.connections {
            if let Some(why) = connection.session.overdue(now, connection.is_waiting(), stall_limit) {
                connection.dismiss(why);
                self.doomed.push(key);
            }
        }
    }

    fn reclaim(&mut self, now: Instant, allowance: &mut usize) {
        for (key, connection) in &mut self.connections {
            let Connection { session, outbound, pulls, .. } = connection;
            let payloads = outbound.payloads().filter_map(|outgoing| outgoing.payload.as_mut());
            let slices = payloads.chain(pulls.iter_mut().map(|pull| &mut pull.into));
            if let Some(why) = session.pace.reclaim(now, allowance, &self.handshake.quota, slices) {
                connection.dismiss(why);
                self.doomed.push(key);
            }
        }
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) -> bool {
        self.poller.watch(watch);
        self.doomed.is_empty() && self.unflushed.is_empty()
    }
}

pub fn refuse(socket: &TcpStream, refusal: Refusal) {
    report(socket.peer_addr().ok(), refusal);
    offer(socket, Challenge::refusing(refusal).as_bytes());
}
