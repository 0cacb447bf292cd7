//! The node's end of one RDMA connection: its frames, its credits, and its goodbye.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::port::Port;
use crate::close_reason::{CloseReason, report};
use crate::connection_table::{Needs, ServerConnection};
use crate::session::Session;
use crate::{ConnectionId, Fetch, HandshakeConfig, MAX_CONNECTIONS, Sink};
use nvmerail_net::ConnectionError;
use nvmerail_net::rdma::REPLY_WINDOW;
use nvmerail_net::rdma::queue_pair::{Endpoint, MESSAGE_BYTES, Posted, QueuePair, Work, decode};
use nvmerail_net::rdma::verbs::{CompletionQueue, WorkCompletion, failed_with};
use nvmerail_proto::wire::{CREDITS, Frame, Head, Kind, MAX_INLINE, Malformed, Remote};
use nvmerail_sys::memory::{Charge, Quota, Slice};

/// How long a last frame may take to arrive.
const GOODBYE_LIMIT: Duration = Duration::from_secs(1);
/// An idle queue pair learns nothing of a client whose machine or cable has gone, so it is probed.
const PROBE_AFTER: Duration = Duration::from_secs(10);

const QUEUED: usize = 2 * CREDITS;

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
enum ConnectionState {
    Serving,
    /// Its last frame is on its way, and nothing more is taken or sent.
    Closing {
        until: Instant,
    },
}

pub struct Connection {
    pub queue_pair: QueuePair,
    pub completions: Arc<CompletionQueue>,
    /// Its id, and a serial number that tells its completions from a predecessor's.
    pub owner: u32,
    pub session: Session,
    pub outgoing: VecDeque<Outgoing>,
    /// The next transfer was spilled, and the arena has no free space to restore it to.
    awaits_arena: bool,
    /// The receives that the client has posted and we have not used.
    sends_left: u32,
    state: ConnectionState,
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
            awaits_arena: false,
            sends_left: REPLY_WINDOW,
            state: ConnectionState::Serving,
            _charge,
        }
    }

    /// Returns whether the next transfer can be posted now. If it was spilled, restores it to the arena first.
    pub fn prepare_next(&mut self) -> bool {
        let has_space =
            self.state == ConnectionState::Serving && self.queue_pair.endpoint.free_entries() >= 2;
        let Some(next) = self.outgoing.front_mut().filter(|_| has_space) else { return false };
        let can_go = self.sends_left > 0 || matches!(next, Outgoing::Fetch(..));
        self.awaits_arena = can_go && !next.slice().is_none_or(|slice| slice.buf_mut().restore());
        can_go && !self.awaits_arena
    }

    fn is_waiting(&self) -> bool {
        !self.outgoing.is_empty() || !self.queue_pair.is_idle()
    }

    pub fn on_completion(
        &mut self,
        WorkCompletion { id, outcome }: WorkCompletion,
        config: &HandshakeConfig,
        now: Instant,
        sink: &mut dyn Sink,
    ) -> Needs {
        self.heard_at = now;
        let outcome = match (decode(id).1, outcome) {
            (_, Err(status)) => Err(failed_with(status).into()),
            (Work::Send { through }, Ok(_)) => self.on_sent(through, now, sink),
            (Work::Receive { .. }, Ok(_)) if self.state != ConnectionState::Serving => Ok(()),
            (Work::Receive { index }, Ok(len)) => self.on_received(index, len, config, sink),
        };
        match outcome {
            Ok(()) if self.outgoing.is_empty() => Needs::Nothing,
            Ok(()) => Needs::Flush,
            Err(ConnectionError::Malformed(rule)) => self.disconnect(rule.into(), now),
            Err(ConnectionError::TokenWrong) => self.disconnect(CloseReason::Denied, now),
            Err(error) => {
                tracing::debug!("closing an RDMA connection: {error}");
                Needs::Close
            }
        }
    }

    fn on_sent(&mut self, through: u32, now: Instant, sink: &mut dyn Sink) -> Result<(), ConnectionError> {
        for posted in self.queue_pair.complete(through) {
            self.session.pace.note_moved(posted.size());
            if let Posted::Read { tag, into } = posted {
                sink.fetched(tag, Some(into));
            }
        }
        self.session.review_progress(now, self.is_waiting());
        let is_goodbye_sent = self.state != ConnectionState::Serving && self.queue_pair.is_idle();
        if is_goodbye_sent { Err(ConnectionError::Closed) } else { Ok(()) }
    }

    fn on_received(
        &mut self,
        index: usize,
        len: usize,
        config: &HandshakeConfig,
        sink: &mut dyn Sink,
    ) -> Result<(), ConnectionError> {
        // SAFETY: this is the buffer's completion, and it is posted again only below.
        let bytes = unsafe { self.queue_pair.endpoint.received(index, len) };
        let frame = Frame::parse(bytes)?.ok_or(Malformed("short frame"))?;
        let granted = self.sends_left.checked_add(frame.receives).filter(|&left| left <= REPLY_WINDOW);
        self.sends_left = granted.ok_or(Malformed("more credit than receives"))?;
        if frame.kind != Kind::Credit
            && let Some(head) = self.session.receive(config, id_of(self.owner), &frame, sink)?
        {
            self.outgoing.push_back(Outgoing::Frame { head, payload: None, ends_request: false });
        }
        Ok(self.queue_pair.endpoint.post_receive(index)?)
    }

    /// Tells the worker of each fetch that will not come, and that the connection is gone.
    pub fn close(self, sink: &mut dyn Sink) {
        let fetch_of =
            |next: &Outgoing| if let Outgoing::Fetch(fetch, _) = next { Some(fetch.tag) } else { None };
        let unposted = self.outgoing.iter().filter_map(fetch_of);
        self.queue_pair.reads().chain(unposted).for_each(|tag| sink.fetched(tag, None));
        self.session.end(sink);
    }

    pub fn flush(&mut self) -> Needs {
        self.awaits_arena = false;
        while self.prepare_next()
            && let Some(next) = self.outgoing.pop_front()
        {
            match next {
                Outgoing::Fetch(fetch, from) => {
                    self.queue_pair.stage_read(fetch.tag, fetch.into, at(from, fetch.offset.0));
                }
                Outgoing::Frame { head, payload, ends_request } => {
                    match payload {
                        // The queue pair keeps their order, so the reply arrives after the data.
                        Some((slice, to)) if slice.size() > MAX_INLINE => {
                            self.queue_pair.stage_write(slice, to);
                            self.queue_pair.stage_send(head.bytes(), &[]);
                        }
                        Some((slice, _)) => self.queue_pair.stage_send(head.bytes(), slice.bytes()),
                        None => self.queue_pair.stage_send(head.bytes(), &[]),
                    }
                    self.sends_left -= 1;
                    if ends_request {
                        self.session.reply_sent();
                    }
                }
            }
        }
        match self.queue_pair.endpoint.post() {
            Ok(_) if self.awaits_arena => Needs::Flush,
            Ok(_) => Needs::Nothing,
            Err(_) => Needs::Close,
        }
    }
}

impl ServerConnection for Connection {
    const BYTES: usize = MESSAGE_BYTES + QUEUED * size_of::<Outgoing>();

    fn unauthenticated_since(&self) -> Option<Instant> {
        self.session.unauthenticated_since()
    }

    /// The close waits for the goodbye frame, which destroying the queue pair would discard.
    fn disconnect(&mut self, why: CloseReason, now: Instant) -> Needs {
        if self.state != ConnectionState::Serving {
            return Needs::Nothing;
        }
        report(self.queue_pair.endpoint.id.peer(), why);
        if self.queue_pair.endpoint.free_entries() == 0 {
            return Needs::Close;
        }
        self.queue_pair.stage_send(why.frame().bytes(), &[]);
        self.state = ConnectionState::Closing { until: now + GOODBYE_LIMIT };
        self.queue_pair.endpoint.post().map_or(Needs::Close, |_| Needs::Nothing)
    }

    fn expire(&mut self, now: Instant, stall_limit: Duration) -> Needs {
        if let ConnectionState::Closing { until } = self.state {
            if now >= until { Needs::Close } else { Needs::Nothing }
        } else if let Some(why) = self.session.overdue(now, self.is_waiting(), stall_limit) {
            self.disconnect(why, now)
        } else if self.queue_pair.is_idle() && now.saturating_duration_since(self.heard_at) > PROBE_AFTER {
            self.queue_pair.stage_probe();
            self.queue_pair.endpoint.post().map_or(Needs::Close, |_| Needs::Nothing)
        } else {
            Needs::Nothing
        }
    }

    /// It helps only with a client that grants no receives. Posted work cannot be spilled, because the
    /// NICs may be using its memory.
    fn reclaim(&mut self, now: Instant, spill_budget: &mut usize, quota: &Arc<Quota>) -> Option<CloseReason> {
        if self.sends_left > 0 {
            return None;
        }
        let slices = self.outgoing.iter_mut().filter_map(Outgoing::slice);
        self.session.pace.reclaim(now, spill_budget, quota, slices)
    }
}

pub fn at(buffer: Remote, offset: usize) -> Remote {
    Remote { address: buffer.address.wrapping_add(offset as u64), ..buffer }
}

pub fn id_of(owner: u32) -> ConnectionId {
    ConnectionId(owner as usize % MAX_CONNECTIONS)
}
