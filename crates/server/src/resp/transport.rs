//! One worker's Redis connections.

use std::io;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use slab::Slab;

use super::Host;
use super::connection::{CONNECTION_BYTES, Connection};
use crate::accept_queues::AcceptQueues;
use crate::admission::admit;
use crate::close_reason::{CloseReason, report};
use crate::poller::Poller;
use crate::{ConnectionId, Dialect, Fetch, MAX_CONNECTIONS, Sink, Transport};
use nvmerail_net::socket::offer;
use nvmerail_proto::wire::{Refusal, Remote, Reply};
use nvmerail_sys::host::wake::Watch;
use nvmerail_sys::memory::{Quota, Slice, Use};

/// The connections of one worker that may have large buffers at once.
const OVERFLOWS: usize = 4;
/// Asking for events is a system call, which a worker on SPDK and RDMA otherwise never makes. So
/// connections that have been silent for `QUIET` are looked at only once in each `GLANCE`.
const QUIET: Duration = Duration::from_millis(2);
const GLANCE: Duration = Duration::from_micros(50);

struct Entry {
    connection: Connection,
    /// What epoll has been asked for.
    interest: EventFlags,
    is_stirred: bool,
    is_unflushed: bool,
    is_doomed: bool,
}

pub struct RespTransport {
    host: Host,
    worker: usize,
    quota: Arc<Quota>,
    accept_queues: Arc<AcceptQueues<TcpStream>>,
    poller: Poller,
    entries: Slab<Entry>,
    /// Those that get a turn at the next poll even without an event, and those with replies to write.
    /// Either list may name a key that has since been closed, or given to another.
    stirred: Vec<usize>,
    unflushed: Vec<usize>,
    last_active: Instant,
    next_look: Option<Instant>,
}

pub fn turn_away(socket: &TcpStream) {
    report(socket.peer_addr().ok(), Refusal::Busy);
    offer(socket, b"-ERR max number of clients reached\r\n");
}

impl RespTransport {
    pub fn new(
        host: Host,
        worker: usize,
        quota: Arc<Quota>,
        accept_queues: Arc<AcceptQueues<TcpStream>>,
    ) -> io::Result<Self> {
        Ok(Self {
            host,
            worker,
            quota,
            accept_queues,
            poller: Poller::new()?,
            entries: Slab::new(),
            stirred: Vec::with_capacity(2 * MAX_CONNECTIONS),
            unflushed: Vec::with_capacity(2 * MAX_CONNECTIONS),
            last_active: Instant::now(),
            next_look: None,
        })
    }

    fn open(&mut self, socket: TcpStream, now: Instant, sink: &mut dyn Sink) {
        let has_place = |this: &Self| this.entries.len() < MAX_CONNECTIONS;
        if !has_place(self) || self.quota.room(Use::Basic) < CONNECTION_BYTES {
            self.displace_a_stranger(sink);
        }
        let (key, interest) = (self.entries.vacant_key(), EventFlags::IN);
        let charge = has_place(self).then(|| admit(&socket, &self.quota, CONNECTION_BYTES)).flatten();
        let Some(charge) = charge.filter(|_| self.poller.add(&socket, key, interest).is_ok()) else {
            return turn_away(&socket);
        };
        match Connection::new(ConnectionId(key), socket, &self.host, now, charge) {
            Ok(connection) => {
                self.entries.insert(Entry {
                    connection,
                    interest,
                    is_stirred: false,
                    is_unflushed: false,
                    is_doomed: false,
                });
                self.stir(key);
            }
            Err(socket) => self.poller.remove(&socket),
        }
    }

    /// So that those without the password cannot keep out those who have it.
    fn displace_a_stranger(&mut self, sink: &mut dyn Sink) {
        let strangers = self.entries.iter().filter(|(_, entry)| !entry.connection.is_trusted());
        if let Some((key, oldest)) = strangers.min_by_key(|(_, entry)| entry.connection.pace.progressed) {
            oldest.connection.dismiss(CloseReason::Displaced);
            self.close(key, sink);
        }
    }

    fn close(&mut self, key: usize, sink: &mut dyn Sink) {
        let mut connection = self.entries.remove(key).connection;
        self.poller.remove(&connection.socket);
        connection.conversation.end(sink);
    }

    fn stir(&mut self, key: usize) {
        if !std::mem::replace(&mut self.entries[key].is_stirred, true) {
            self.stirred.push(key);
        }
    }

    /// It is closed at the next poll, which is where the worker can be told.
    fn doom(&mut self, key: usize) {
        self.entries[key].is_doomed = true;
        self.stir(key);
    }

    /// After anything that may have changed what the connection waits for.
    fn review(&mut self, key: usize) {
        let Entry { connection, interest, is_unflushed, is_doomed, .. } = &mut self.entries[key];
        if *is_doomed || !connection.fits_the_budget() {
            return self.doom(key);
        }
        if !connection.conversation.output.is_empty()
            && !connection.awaits_room
            && !std::mem::replace(is_unflushed, true)
        {
            self.unflushed.push(key);
        }
        let wanted = connection.interest();
        if std::mem::replace(interest, wanted) != wanted
            && self.poller.change(&connection.socket, key, wanted).is_err()
        {
            self.doom(key);
        }
    }

    fn serve(&mut self, key: usize, flags: EventFlags, now: Instant, sink: &mut dyn Sink) {
        let Entry { connection, is_doomed, .. } = &mut self.entries[key];
        connection.awaits_room &= !flags.contains(EventFlags::OUT);
        let is_over = *is_doomed || flags.intersects(EventFlags::ERR | EventFlags::HUP);
        let outcome =
            (!is_over).then(|| connection.serve(flags.contains(EventFlags::IN), &self.host, now, sink));
        match outcome {
            Some(Ok(wants_more)) => {
                if wants_more {
                    self.stir(key);
                }
                self.review(key);
            }
            _ => self.close(key, sink),
        }
    }

    fn after_the_worker(&mut self, key: usize) {
        if self.entries[key].connection.conversation.has_work() {
            self.stir(key);
        }
        self.review(key);
    }
}

impl Transport for RespTransport {
    fn dialect(&self) -> Dialect {
        Dialect::Redis
    }

    fn poll(&mut self, now: Instant, sink: &mut dyn Sink) -> bool {
        while let Some(socket) = self.accept_queues.next(self.worker) {
            self.open(socket, now, sink);
        }
        // Those that are stirred meanwhile wait for the next poll.
        let turns = self.stirred.len();
        if turns == 0 && (self.entries.is_empty() || self.next_look.is_some_and(|look| now < look)) {
            return false;
        }
        for turn in 0..turns {
            let key = self.stirred[turn];
            if self.entries.get_mut(key).is_some_and(|entry| std::mem::take(&mut entry.is_stirred)) {
                self.serve(key, EventFlags::empty(), now, sink);
            }
        }
        self.stirred.drain(..turns);
        let has_events = self.poller.look();
        let busy = turns > 0 || has_events;
        while let Some((key, flags)) = self.poller.next() {
            self.serve(key, flags, now, sink);
        }
        if busy {
            self.last_active = now;
        }
        self.next_look = (now.saturating_duration_since(self.last_active) > QUIET).then(|| now + GLANCE);
        busy
    }

    fn send(
        &mut self,
        ConnectionId(key): ConnectionId,
        reply: &Reply<'_>,
        payload: Option<Slice>,
        _: Remote,
    ) {
        self.entries[key].connection.conversation.on_reply(reply, payload);
        self.after_the_worker(key);
    }

    fn fetch(&mut self, ConnectionId(key): ConnectionId, fetch: Fetch, _: Remote) {
        self.entries[key].connection.conversation.on_fetch(fetch);
        self.after_the_worker(key);
    }

    fn flush(&mut self, now: Instant) -> bool {
        let turns = self.unflushed.len();
        if turns == 0 {
            return false;
        }
        for turn in 0..turns {
            let key = self.unflushed[turn];
            let Some(entry) =
                self.entries.get_mut(key).filter(|entry| entry.is_unflushed && !entry.is_doomed)
            else {
                continue;
            };
            entry.is_unflushed = false;
            match entry.connection.write(now) {
                Ok(()) => self.after_the_worker(key),
                Err(_) => self.doom(key),
            }
        }
        self.unflushed.drain(..turns);
        (self.last_active, self.next_look) = (now, None);
        true
    }

    fn expire(&mut self, now: Instant, stall_limit: Duration) {
        let mut overflows = self.entries.iter().filter(|(_, entry)| entry.connection.may_overflow).count();
        for key in 0..self.entries.capacity() {
            let Some(Entry { connection, is_doomed: false, .. }) = self.entries.get_mut(key) else {
                continue;
            };
            if connection.is_overdue(now, stall_limit) {
                self.doom(key);
            } else if connection.review_buffers() && !connection.may_overflow && overflows < OVERFLOWS {
                (connection.may_overflow, overflows) = (true, overflows + 1);
                self.stir(key);
            } else {
                self.review(key);
            }
        }
    }

    fn reclaim(&mut self, now: Instant, allowance: &mut usize) {
        for key in 0..self.entries.capacity() {
            if self
                .entries
                .get_mut(key)
                .is_some_and(|entry| !entry.is_doomed && entry.connection.reclaim(now, allowance))
            {
                self.doom(key);
            }
        }
    }

    fn arm(&mut self) {
        self.next_look = None;
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) -> bool {
        self.poller.watch(watch);
        self.stirred.is_empty() && self.unflushed.is_empty()
    }
}
