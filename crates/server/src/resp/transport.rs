//! One worker's Redis connections.

use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;

use super::connection::Connection;
use super::{Host, RedisSettings};
use crate::accept_queues::AcceptQueues;
use crate::close_reason::report;
use crate::connection_table::{ConnectionTable, Needs};
use crate::poller::Poller;
use crate::{
    CHANGES_PER_POLL, ConnectionId, Dialect, Fetch, HandshakeConfig, MAX_CONNECTIONS, Sink, Transport,
};
use nvmerail_net::socket::offer;
use nvmerail_proto::config::ShardAssignment;
use nvmerail_proto::wire::{Refusal, Remote, Reply, WorkerId};
use nvmerail_sys::host::wake::Watch;
use nvmerail_sys::memory::Slice;

/// The connections of one worker that may have large buffers at once.
const OVERFLOWS: usize = 4;
/// Asking for events is a system call, which a worker on SPDK and RDMA otherwise never makes. So once
/// all connections have been silent for `IDLE_AFTER`, it asks only every `IDLE_POLL_INTERVAL`.
const IDLE_AFTER: Duration = Duration::from_millis(2);
const IDLE_POLL_INTERVAL: Duration = Duration::from_micros(50);

pub struct RespTransport {
    host: Host,
    worker: WorkerId,
    accepted: Arc<AcceptQueues<TcpStream>>,
    poller: Poller,
    connections: ConnectionTable<Connection>,
    /// Those to serve at the next poll even without an event. An id here may have been closed or reused
    /// since, so it counts only if its connection `is_ready`.
    ready: Vec<ConnectionId>,
    last_active: Instant,
    next_poll: Option<Instant>,
}

pub fn refuse(socket: &TcpStream) {
    report(socket.peer_addr().ok(), Refusal::Busy);
    offer(socket, b"-ERR max number of clients reached\r\n");
}

impl RespTransport {
    pub fn new(
        config: &HandshakeConfig,
        accepted: &Arc<AcceptQueues<TcpStream>>,
        settings: RedisSettings,
        poller: Poller,
    ) -> Self {
        Self {
            host: Host { assignment: config.assignment.clone(), settings },
            worker: config.worker,
            accepted: Arc::clone(accepted),
            poller,
            connections: ConnectionTable::new(&config.quota),
            ready: Vec::with_capacity(2 * MAX_CONNECTIONS),
            last_active: Instant::now(),
            next_poll: None,
        }
    }

    fn open(&mut self, socket: TcpStream, now: Instant, sink: &mut dyn Sink) {
        if let Some(displaced) = self.connections.displace(now, Connection::BYTES) {
            self.close(displaced, sink);
        }
        let Some((id, charge)) = self.poller.admit(&socket, &self.connections, Connection::BYTES) else {
            return refuse(&socket);
        };
        match Connection::new(id, socket, &self.host, now, charge) {
            Ok(mut connection) => {
                connection.mark_ready(&mut self.ready);
                self.connections.insert(id, connection);
            }
            Err(socket) => self.poller.remove(&socket),
        }
    }

    fn close(&mut self, id: ConnectionId, sink: &mut dyn Sink) {
        let mut connection = self.connections.remove(id);
        self.poller.remove(&connection.socket);
        connection.session.end(sink);
    }

    fn serve(&mut self, id: ConnectionId, flags: EventFlags, now: Instant, sink: &mut dyn Sink) {
        let is_broken = flags.intersects(EventFlags::ERR | EventFlags::HUP);
        let Some(connection) = self.connections.live(id).filter(|_| !is_broken) else {
            return self.close(id, sink);
        };
        connection.is_blocked &= !flags.contains(EventFlags::OUT);
        let Ok(wants_more) = connection.serve(flags.contains(EventFlags::IN), &self.host, now, sink) else {
            return self.close(id, sink);
        };
        if wants_more {
            connection.mark_ready(&mut self.ready);
        }
        let needs = connection.review(&self.poller);
        self.connections.schedule(id, needs);
    }

    fn resume(&mut self, id: ConnectionId) {
        if let Some(connection) = self.connections.live(id) {
            let needs = connection.resume(&self.poller, &mut self.ready);
            self.connections.schedule(id, needs);
        }
    }
}

impl Transport for RespTransport {
    fn dialect(&self) -> Dialect {
        Dialect::Redis
    }

    fn full_charge(&self) -> usize {
        MAX_CONNECTIONS * Connection::BYTES
    }

    fn reassign(&mut self, assignment: &ShardAssignment) {
        self.host.assignment.clone_from(assignment);
    }

    fn poll(&mut self, now: Instant, sink: &mut dyn Sink) -> bool {
        let mut busy = false;
        self.poller.reap_sends(sink);
        for _ in 0..CHANGES_PER_POLL {
            let Some(socket) = self.accepted.next(self.worker) else { break };
            self.open(socket, now, sink);
            busy = true;
        }
        // Those that become ready meanwhile wait for the next poll.
        let turns = self.ready.len();
        busy |= turns > 0;
        for _ in 0..CHANGES_PER_POLL {
            let Some(id) = self.connections.next_to_close() else { break };
            self.close(id, sink);
            busy = true;
        }
        if !busy && (self.connections.len() == 0 || self.next_poll.is_some_and(|due| now < due)) {
            return false;
        }
        for turn in 0..turns {
            let id = self.ready[turn];
            if self.connections.live(id).is_some_and(|connection| std::mem::take(&mut connection.is_ready)) {
                self.serve(id, EventFlags::empty(), now, sink);
            }
        }
        self.ready.drain(..turns);
        busy |= self.poller.poll();
        while let Some((id, flags)) = self.poller.next() {
            self.serve(id, flags, now, sink);
        }
        if busy {
            self.last_active = now;
        }
        let is_idle = now.saturating_duration_since(self.last_active) > IDLE_AFTER;
        self.next_poll = is_idle.then(|| now + IDLE_POLL_INTERVAL);
        busy
    }

    fn send(&mut self, id: ConnectionId, reply: &Reply<'_>, payload: Option<Slice>, _: Remote) {
        self.connections[id].session.on_reply_from(&self.host, reply, payload);
        self.resume(id);
    }

    fn fetch(&mut self, id: ConnectionId, fetch: Fetch, _: Remote) {
        self.connections[id].session.on_fetch(fetch);
        self.resume(id);
    }

    fn flush(&mut self, now: Instant) -> bool {
        let busy =
            self.connections.visit_unflushed(|_, connection| match connection.write(&self.poller, now) {
                Ok(()) => connection.resume(&self.poller, &mut self.ready),
                Err(_) => Needs::Close,
            });
        if busy {
            (self.last_active, self.next_poll) = (now, None);
        }
        busy
    }

    fn expire(&mut self, now: Instant, stall_limit: Duration) {
        let mut overflows = self.connections.active().filter(|connection| connection.may_overflow).count();
        self.connections.visit_active(|connection| {
            if connection.review_buffers() && !connection.may_overflow && overflows < OVERFLOWS {
                (connection.may_overflow, overflows) = (true, overflows + 1);
                connection.mark_ready(&mut self.ready);
                return Needs::Nothing;
            }
            connection.review(&self.poller)
        });
        self.connections.expire(now, stall_limit);
    }

    fn reclaim(&mut self, now: Instant, spill_budget: &mut usize) {
        self.connections.reclaim(now, spill_budget);
    }

    fn arm(&mut self) {
        self.next_poll = None;
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) -> bool {
        self.poller.watch(watch);
        self.ready.is_empty() && self.connections.is_idle()
    }
}
