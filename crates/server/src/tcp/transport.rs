//! One worker's TCP connections.

use std::collections::VecDeque;
use std::io;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use zerocopy::IntoBytes;

use crate::accept_queues::AcceptQueues;
use crate::close_reason::{CloseReason, report};
use crate::connection_table::{ConnectionTable, Needs, ServerConnection};
use crate::poller::Poller;
use crate::session::Session;
use crate::{
    CHANGES_PER_POLL, ClientInfo, ConnectionId, Fetch, HandshakeConfig, MAX_CONNECTIONS, Sink, Transport,
};
use nvmerail_net::ConnectionError;
use nvmerail_net::socket::offer;
use nvmerail_net::tcp::stream::{Inbound, Outbound};
use nvmerail_proto::config::Scheme;
use nvmerail_proto::wire::{
    CREDITS, Challenge, Head, Hello, Kind, Malformed, Refusal, Remote, Reply, Transfer,
};
use nvmerail_sys::host::wake::Watch;
use nvmerail_sys::memory::{Charge, Quota, Slice};

#[derive(Default)]
struct Outgoing {
    payload: Option<Slice>,
    ends_request: bool,
    is_pull: bool,
}

const STAGING: usize = 16 << 10;
/// Any frame beyond one for each request holds arena memory.
const QUEUED_FRAMES: usize = CREDITS;
/// What each connection is charged.
const BYTES: usize = size_of::<Connection>() + STAGING + QUEUED_FRAMES * size_of::<(Head, Outgoing)>();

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
    /// The socket is full, so epoll watches it for output too.
    is_blocked: bool,
    _charge: Charge,
}

impl Connection {
    fn is_waiting(&self) -> bool {
        !self.outbound.is_empty() || !self.pulls.is_empty()
    }

    fn needs(&self) -> Needs {
        if self.is_blocked || self.outbound.is_empty() { Needs::Nothing } else { Needs::Flush }
    }

    /// Makes one write.
    fn write(&mut self, id: ConnectionId, poller: &Poller, now: Instant) -> io::Result<Needs> {
        let written = self.outbound.write(
            |parts| poller.send(&self.socket, id, parts),
            &(),
            |(), outgoing| outgoing.payload.as_ref().map_or(&[], Slice::bytes),
            |outgoing| {
                self.unsent_pulls -= usize::from(outgoing.is_pull);
                if outgoing.ends_request {
                    self.session.reply_sent();
                }
            },
        )?;
        self.session.pace.note_moved(written.bytes);
        // Taking replies does not excuse a client that leaves a pull unanswered.
        if self.pulls.len() <= self.unsent_pulls {
            self.session.review_progress(now, self.is_waiting());
        }
        if written.blocked {
            poller.change(&self.socket, id, EventFlags::IN | EventFlags::OUT)?;
            self.is_blocked = true;
        }
        Ok(self.needs())
    }

    fn receive(
        &mut self,
        id: ConnectionId,
        config: &HandshakeConfig,
        now: Instant,
        sink: &mut dyn Sink,
    ) -> Result<(), ConnectionError> {
        self.inbound.begin();
        loop {
            if let (Some(arrived), Some(pull)) = (self.arriving, self.pulls.front_mut()) {
                let rest = &mut pull.into.bytes_mut()[arrived..];
                if rest.is_empty() {
                    self.arriving = None;
                    let Fetch { tag, into, .. } = self.pulls.pop_front().expect("it was just seen");
                    sink.fetched(tag, Some(into));
                    self.session.review_progress(now, self.is_waiting());
                    continue;
                }
                let count = self.inbound.bulk(&self.socket, rest)?;
                if count == 0 {
                    return Ok(());
                }
                self.arriving = Some(arrived + count);
                self.session.pace.note_moved(count);
            } else if let Some(frame) = self.inbound.frame()? {
                if frame.kind == Kind::Data {
                    let answered = Transfer::decode(&frame)?;
                    let pull = self.pulls.front_mut().filter(|pull| pull.transfer() == answered);
                    let pull = pull.ok_or(Malformed("data that was not asked for"))?;
                    pull.into.bytes_mut()[..frame.inline.len()].copy_from_slice(frame.inline);
                    self.arriving = Some(frame.inline.len());
                } else if let Some(head) = self.session.receive(config, id, &frame, sink)? {
                    self.outbound.push(head, Outgoing::default());
                }
            } else if self.inbound.fill(&self.socket)? == 0 {
                return Ok(());
            }
        }
    }
}

impl ServerConnection for Connection {
    fn unauthenticated_since(&self) -> Option<Instant> {
        self.session.unauthenticated_since()
    }

    fn disconnect(&mut self, why: CloseReason, _: Instant) -> Needs {
        report(self.socket.peer_addr().ok(), why);
        if self.outbound.is_at_boundary() {
            offer(&self.socket, why.frame().bytes());
        }
        Needs::Close
    }

    fn expire(&mut self, now: Instant, stall_limit: Duration) -> Needs {
        let why = self.session.overdue(now, self.is_waiting(), stall_limit);
        why.map_or(Needs::Nothing, |why| self.disconnect(why, now))
    }

    fn try_rest(&mut self) -> bool {
        self.session.try_rest(self.is_waiting())
    }

    fn reclaim(&mut self, now: Instant, spill_budget: &mut usize, quota: &Arc<Quota>) -> Option<CloseReason> {
        let payloads = self.outbound.payloads().filter_map(|outgoing| outgoing.payload.as_mut());
        let slices = payloads.chain(self.pulls.iter_mut().map(|pull| &mut pull.into));
        self.session.pace.reclaim(now, spill_budget, quota, slices)
    }
}

pub struct TcpTransport {
    config: HandshakeConfig,
    accepted: Arc<AcceptQueues<(TcpStream, Hello)>>,
    poller: Poller,
    connections: ConnectionTable<Connection>,
}

impl TcpTransport {
    pub fn new(
        config: &HandshakeConfig,
        accepted: &Arc<AcceptQueues<(TcpStream, Hello)>>,
        poller: Poller,
    ) -> Self {
        Self {
            config: config.clone(),
            accepted: Arc::clone(accepted),
            poller,
            connections: ConnectionTable::new(&config.quota),
        }
    }

    fn open(&mut self, socket: TcpStream, hello: &Hello, now: Instant, sink: &mut dyn Sink) {
        if let Some(displaced) = self.connections.displace(now, BYTES) {
            self.close(displaced, sink);
        }
        let Some((id, _charge)) = self.poller.admit(&socket, &self.connections, BYTES) else {
            return refuse(&socket, Refusal::Busy);
        };
        let info = ClientInfo::new(Scheme::Tcp, socket.peer_addr().ok());
        let (session, challenge) = Session::begin(&self.config, hello, info, now);
        offer(&socket, challenge.as_bytes());
        let connection = Connection {
            socket,
            session,
            inbound: Inbound::new(STAGING),
            outbound: Outbound::with_capacity(QUEUED_FRAMES),
            pulls: VecDeque::new(),
            unsent_pulls: 0,
            arriving: None,
            is_blocked: false,
            _charge,
        };
        self.connections.insert(id, connection);
    }

    fn close(&mut self, id: ConnectionId, sink: &mut dyn Sink) {
        let connection = self.connections.remove(id);
        self.poller.remove(&connection.socket);
        connection.pulls.into_iter().for_each(|pull| sink.fetched(pull.tag, None));
        connection.session.end(sink);
    }

    fn serve(
        &mut self,
        id: ConnectionId,
        flags: EventFlags,
        now: Instant,
        sink: &mut dyn Sink,
    ) -> Result<Needs, ConnectionError> {
        let connection = self.connections.live(id).ok_or(ConnectionError::Closed)?;
        if flags.contains(EventFlags::OUT) && connection.is_blocked {
            self.poller.change(&connection.socket, id, EventFlags::IN)?;
            connection.is_blocked = false;
        }
        if flags != EventFlags::OUT {
            connection.receive(id, &self.config, now, sink)?;
        }
        Ok(connection.needs())
    }

    fn queue(&mut self, id: ConnectionId, head: Head, outgoing: Outgoing) {
        let connection = &mut self.connections[id];
        connection.outbound.push(head, outgoing);
        let needs = connection.needs();
        self.connections.schedule(id, needs);
    }
}

impl Transport for TcpTransport {
    fn full_charge(&self) -> usize {
        MAX_CONNECTIONS * BYTES
    }

    fn poll(&mut self, now: Instant, sink: &mut dyn Sink) -> bool {
        let mut busy = false;
        self.poller.reap_sends(sink);
        for _ in 0..CHANGES_PER_POLL {
            let Some(id) = self.connections.next_to_close() else { break };
            self.close(id, sink);
            busy = true;
        }
        for _ in 0..CHANGES_PER_POLL {
            let Some((socket, hello)) = self.accepted.next(self.config.worker) else { break };
            self.open(socket, &hello, now, sink);
            busy = true;
        }
        if self.connections.len() == 0 {
            return busy;
        }
        busy |= self.poller.poll();
        while let Some((id, flags)) = self.poller.next() {
            match self.serve(id, flags, now, sink) {
                Ok(needs) => self.connections.schedule(id, needs),
                Err(error) => {
                    let connection = &mut self.connections[id];
                    match error {
                        ConnectionError::Malformed(rule) => _ = connection.disconnect(rule.into(), now),
                        ConnectionError::TokenWrong => _ = connection.disconnect(CloseReason::Denied, now),
                        _ => tracing::debug!("closing a TCP connection: {error}"),
                    }
                    self.close(id, sink);
                }
            }
        }
        busy
    }

    fn send(&mut self, id: ConnectionId, reply: &Reply<'_>, payload: Option<Slice>, _: Remote) {
        self.queue(id, reply.encode(), Outgoing { payload, ends_request: !reply.more, is_pull: false });
    }

    fn fetch(&mut self, id: ConnectionId, fetch: Fetch, _: Remote) {
        self.queue(
            id,
            fetch.transfer().encode(Kind::Pull),
            Outgoing { is_pull: true, ..Outgoing::default() },
        );
        let connection = &mut self.connections[id];
        connection.pulls.push_back(fetch);
        connection.unsent_pulls += 1;
    }

    fn flush(&mut self, now: Instant) -> bool {
        self.connections
            .visit_unflushed(|id, connection| connection.write(id, &self.poller, now).unwrap_or(Needs::Close))
    }

    fn expire(&mut self, now: Instant, stall_limit: Duration) {
        self.connections.expire(now, stall_limit);
    }

    fn reclaim(&mut self, now: Instant, spill_budget: &mut usize) {
        self.connections.reclaim(now, spill_budget);
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) -> bool {
        self.poller.watch(watch);
        self.connections.is_idle()
    }
}

pub fn refuse(socket: &TcpStream, refusal: Refusal) {
    report(socket.peer_addr().ok(), refusal);
    offer(socket, Challenge::refusing(refusal).as_bytes());
}
