//! The node's end of one RDMA connection: its frames, its credits, and its last words.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::port::Port;
use crate::close_reason::{CloseReason, report};
use crate::session::Session;
use crate::{ConnectionId, Fetch, HandshakeConfig, MAX_CONNECTIONS, Sink};
use nvmerail_net::ConnectionError;
use nvmerail_net::rdma::REPLY_WINDOW;
use nvmerail_net::rdma::queue_pair::{Endpoint, MESSAGE_BYTES, Posted, QueuePair, Work};
use nvmerail_net::rdma::verbs::{CompletionQueue, failed_with};
use nvmerail_proto::wire::{CREDITS, Frame, Head, Kind, MAX_INLINE, Malformed, Remote};
use nvmerail_sys::memory::{Charge, Quota, Slice};

/// How long a last frame may take to arrive.
const GOODBYE_LIMIT: Duration = Duration::from_secs(1);
/// An idle queue pair learns nothing of a client whose machine or cable has gone, so it is probed.
const PROBE_AFTER: Duration = Duration::from_secs(10);

const QUEUED: usize = 2 * CREDITS;
pub const CONNECTION_BYTES: usize = MESSAGE_BYTES + QUEUED * size_of::<Outgoing>();

pub enum Outgoing {
    Frame { head: Head, payload: Option<(Slice, Remote)>, ends_request: bool },
    Fetch(Fetch, Remote),
}

impl Outgoing {
    fn slice(&mut self) -> Option<&mut Slice> {
        match self {
            Self::Frame { payload, .. } => payload.as_mut().map(|(slice, _)| slice),
            Self::Fetch(fetch, _) => Some(&mut fetch.into),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Serving,
    /// Its last frame is on its way, and nothing more is taken or sent.
    Leaving {
        until: Instant,
    },
    Ended,
}

pub struct Connection {
    pub queue_pair: QueuePair,
    pub completions: Arc<CompletionQueue>,
    /// Its key, and a serial number that tells its completions from a predecessor's.
    pub owner: u32,
    pub session: Session,
    pub outgoing: VecDeque<Outgoing>,
    pub is_unflushed: bool,
    /// The next transfer was spilled, and found no room to come back to.
    pub awaits_the_arena: bool,
    /// The receives that the client has posted and we have not used.
    sends_left: u32,
    stage: Stage,
    heard_at: Instant,
    _charge: Charge,
}

impl Connection {
    pub fn new(endpoint: Endpoint, port: &Port, owner: u32, session: Session, _charge: Charge) -> Self {
        Self {
            queue_pair: QueuePair::new(endpoint, &port.arena),
            completions: Arc::clone(&port.completions),
            owner,
            heard_at: session.pace.progressed,
            session,
            outgoing: VecDeque::with_capacity(QUEUED),
            is_unflushed: false,
            awaits_the_arena: false,
            sends_left: REPLY_WINDOW,
            stage: Stage::Serving,
            _charge,
        }
    }

    /// Adds it to those that are to be closed, once.
    pub fn end(&mut self, ended: &mut Vec<usize>) {
        if std::mem::replace(&mut self.stage, Stage::Ended) != Stage::Ended {
            ended.push(key_of(self.owner));
        }
    }

    /// Gives the reason to the log, and to the client if the send queue has room.
    pub fn dismiss(&mut self, why: CloseReason, now: Instant, ended: &mut Vec<usize>) {
        if self.stage != Stage::Serving {
            return;
        }
        report(self.queue_pair.endpoint.id.peer(), why);
        if self.queue_pair.endpoint.room() > 0 {
            self.queue_pair.stage_send(why.frame().bytes(), &[]);
            if self.queue_pair.endpoint.post().is_ok() {
                return self.stage = Stage::Leaving { until: now + GOODBYE_LIMIT };
            }
        }
        self.end(ended);
    }

    pub fn expire(&mut self, now: Instant, stall_limit: Duration, ended: &mut Vec<usize>) {
        if matches!(self.stage, Stage::Leaving { until } if now >= until) {
            self.end(ended);
        } else if let Some(why) = self.session.overdue(now, self.is_waiting(), stall_limit) {
            self.dismiss(why, now, ended);
        } else if self.stage == Stage::Serving
            && self.queue_pair.is_idle()
            && now.saturating_duration_since(self.heard_at) > PROBE_AFTER
        {
            self.queue_pair.stage_probe();
            if self.queue_pair.endpoint.post().is_err() {
                self.end(ended);
            }
        }
    }

    /// Only a client that grants no receives is slow in a way that this can help: what has been posted
    /// is up to the NICs, and they may be using its memory.
    pub fn reclaim(
        &mut self,
        now: Instant,
        allowance: &mut usize,
        quota: &Arc<Quota>,
        ended: &mut Vec<usize>,
    ) {
        if self.sends_left == 0
            && let Some(why) = self.session.pace.reclaim(
                now,
                allowance,
                quota,
                self.outgoing.iter_mut().filter_map(Outgoing::slice),
            )
        {
            self.dismiss(why, now, ended);
        }
    }

    /// Brings the next transfer's bytes back into the arena, if it could be posted. Returns whether it can.
    pub fn ready_the_next(&mut self) -> bool {
        let has_room = self.stage == Stage::Serving && self.queue_pair.endpoint.room() >= 2;
        let Some(next) = self.outgoing.front_mut().filter(|_| has_room) else { return false };
        let can_go = self.sends_left > 0 || matches!(next, Outgoing::Fetch(..));
        self.awaits_the_arena = can_go && !next.slice().is_none_or(|slice| slice.buf_mut().restore());
        can_go && !self.awaits_the_arena
    }

    fn is_waiting(&self) -> bool {
        !self.outgoing.is_empty() || !self.queue_pair.is_idle()
    }

    pub fn on_completion(
        &mut self,
        (work, outcome): (Work, Result<usize, u32>),
        handshake: &HandshakeConfig,
        now: Instant,
        sink: &mut dyn Sink,
        ended: &mut Vec<usize>,
    ) {
        self.heard_at = now;
        let outcome = match (self.stage, work, outcome) {
            (Stage::Ended, ..) | (Stage::Leaving { .. }, Work::Receive { .. }, Ok(_)) => return,
            (.., Err(status)) => Err(failed_with(status).into()),
            (_, Work::Send { through }, Ok(_)) => self.on_sent(through, now, sink),
            (_, Work::Receive { slot }, Ok(len)) => self.on_received(slot, len, handshake, sink),
        };
        match outcome {
            Ok(()) => {}
            Err(ConnectionError::Malformed(rule)) => self.dismiss(rule.into(), now, ended),
            Err(ConnectionError::TokenWrong) => self.dismiss(CloseReason::Denied, now, ended),
            Err(error) => {
                tracing::debug!("closing an RDMA connection: {error}");
                self.end(ended);
            }
        }
    }

    fn on_sent(&mut self, through: u32, now: Instant, sink: &mut dyn Sink) -> Result<(), ConnectionError> {
        for posted in self.queue_pair.complete(through) {
            self.session.note_moved(posted.size());
            if let Posted::Read { tag, into } = posted {
                sink.fetched(tag, Some(into));
            }
        }
        self.session.review_progress(now, self.is_waiting());
        let has_left = self.stage != Stage::Serving && self.queue_pair.is_idle();
        if has_left { Err(ConnectionError::Closed) } else { Ok(()) }
    }

    fn on_received(
        &mut self,
        slot: usize,
        len: usize,
        handshake: &HandshakeConfig,
        sink: &mut dyn Sink,
    ) -> Result<(), ConnectionError> {
        // SAFETY: this is the slot's completion, and it is posted again only below.
        let bytes = unsafe { self.queue_pair.endpoint.received(slot, len) };
        let frame = Frame::parse(bytes)?.ok_or(Malformed("short frame"))?;
        let granted = self.sends_left.checked_add(frame.receives).filter(|&left| left <= REPLY_WINDOW);
        self.sends_left = granted.ok_or(Malformed("more credit than receives"))?;
        if frame.kind != Kind::Credit
            && let Some(head) =
                self.session.receive(handshake, ConnectionId(key_of(self.owner)), &frame, sink)?
        {
            if self.session.is_denied() {
                return Err(ConnectionError::TokenWrong);
            }
            self.outgoing.push_back(Outgoing::Frame { head, payload: None, ends_request: false });
        }
        Ok(self.queue_pair.endpoint.post_receive(slot)?)
    }

    /// Tells the worker of each fetch that will not come, and that the connection is gone.
    pub fn close(self, sink: &mut dyn Sink) {
        let fetch_of =
            |next: &Outgoing| if let Outgoing::Fetch(fetch, _) = next { Some(fetch.tag) } else { None };
        let unposted = self.outgoing.iter().filter_map(fetch_of);
        self.queue_pair.reads().chain(unposted).for_each(|tag| sink.fetched(tag, None));
        self.session.end(sink);
    }

    pub fn flush(&mut self) -> io::Result<bool> {
        self.awaits_the_arena = false;
        while self.ready_the_next() {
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

pub fn at(buffer: Remote, offset: usize) -> Remote {
    Remote { address: buffer.address.wrapping_add(offset as u64), ..buffer }
}

pub fn key_of(owner: u32) -> usize {
    owner as usize % MAX_CONNECTIONS
}
