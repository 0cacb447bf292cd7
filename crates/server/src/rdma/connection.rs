//! The node's end of one RDMA connection: its frames, its credits, and its goodbye.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::port::Port;
use crate::close_reason::{CloseReason, report};
use crate::connection_table::{Needs, ServerConnection};
use crate::session::Session;
use crate::{ConnectionId, Fetch, HandshakeConfig, Sink};
use nvmerail_net::ConnectionError;
use nvmerail_net::rdma::REPLY_WINDOW;
use nvmerail_net::rdma::endpoint::Endpoint;
use nvmerail_net::rdma::messages::Work;
use nvmerail_net::rdma::queue_pair::{Posted, QueuePair};
use nvmerail_net::rdma::verbs::{WorkCompletion, failed_with};
use nvmerail_proto::queue_sizes::{QueueSizes, SEND_DEPTH};
use nvmerail_proto::wire::{
    CREDITS, Frame, Head, Kind, MAX_INLINE, Malformed, Remote, Request, RequestId, Segment,
};
use nvmerail_sys::memory::{Charge, Quota, Slice};

/// How long a last frame may take to arrive.
const GOODBYE_LIMIT: Duration = Duration::from_secs(1);
/// An idle queue pair learns nothing of a client whose machine or cable has gone, so it is probed.
const PROBE_AFTER: Duration = Duration::from_secs(10);

/// Any transfer beyond one for each request holds arena memory.
const QUEUED: usize = CREDITS;
/// What an entry of the send queue takes on the heap, staged and posted.
const SEND_ENTRY_BYTES: usize = 256;

pub enum Outgoing {
    Frame { head: Head, payload: Option<(Slice, Target)>, ends_request: bool },
    Fetch(Fetch, Remote),
}

/// A place in the client's memory for one request.
#[derive(Clone, Copy)]
pub struct Target {
    pub id: RequestId,
    pub buffer: Remote,
    pub offset: usize,
}

impl Target {
    fn in_buffer(self) -> Remote {
        Remote { address: self.buffer.address.wrapping_add(self.offset as u64), ..self.buffer }
    }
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
    pub port: Arc<Port>,
    pub session: Session,
    pub outgoing: VecDeque<Outgoing>,
    /// By the id of each request, the buffers of one that has several. Empty until the client sends such a request.
    segments: Vec<Vec<Segment>>,
    /// The next transfer was spilled, and the arena has no free space to restore it to.
    awaits_arena: bool,
    /// The receives that the client has posted and we have not used.
    sends_left: u32,
    state: ConnectionState,
    heard_at: Instant,
    charge: Charge,
}

impl Connection {
    /// What one is charged on a port of these sizes.
    pub fn bytes(sizes: QueueSizes) -> usize {
        let queues = QUEUED * size_of::<Outgoing>() + SEND_DEPTH * SEND_ENTRY_BYTES;
        size_of::<Self>() + queues + sizes.connection_bytes()
    }

    pub fn new(endpoint: Endpoint, port: Arc<Port>, session: Session, charge: Charge) -> Self {
        Self {
            queue_pair: QueuePair::new(endpoint, &port.arena),
            port,
            heard_at: session.pace.progressed,
            session,
            outgoing: VecDeque::with_capacity(QUEUED),
            segments: Vec::new(),
            awaits_arena: false,
            sends_left: REPLY_WINDOW,
            state: ConnectionState::Serving,
            charge,
        }
    }

    /// Returns whether the next transfer can be posted now. If it was spilled, restores it to the arena first.
    pub fn prepare_next(&mut self) -> bool {
        let is_serving = self.state == ConnectionState::Serving;
        let Some(next) = self.outgoing.front_mut().filter(|_| is_serving) else { return false };
        let can_go = match next {
            Outgoing::Frame { head, .. } => {
                self.sends_left > 0 && self.queue_pair.has_space(2, head.bytes().len())
            }
            Outgoing::Fetch(..) => self.queue_pair.has_space(2, 0),
        };
        self.awaits_arena = can_go && !next.slice().is_none_or(|slice| slice.buf_mut().restore());
        can_go && !self.awaits_arena
    }

    fn is_waiting(&self) -> bool {
        self.has_unstaged() || !self.queue_pair.is_idle()
    }

    fn has_unstaged(&self) -> bool {
        !self.outgoing.is_empty() || self.queue_pair.is_scattering()
    }

    pub fn on_completion(
        &mut self,
        own_id: ConnectionId,
        WorkCompletion { id, outcome, .. }: WorkCompletion,
        config: &HandshakeConfig,
        now: Instant,
        sink: &mut dyn Sink,
    ) -> Needs {
        self.heard_at = now;
        let outcome = match (Work::of(id), outcome) {
            (_, Err(status)) => Err(failed_with(status).into()),
            (Work::Send { through }, Ok(_)) => self.on_sent(through, now, sink),
            (Work::Receive { .. }, Ok(_)) if self.state != ConnectionState::Serving => Ok(()),
            (Work::Receive { index }, Ok(len)) => self.on_received(own_id, index, len, config, sink),
        };
        match outcome {
            Ok(()) if !self.has_unstaged() => Needs::Nothing,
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
        own_id: ConnectionId,
        index: usize,
        len: usize,
        config: &HandshakeConfig,
        sink: &mut dyn Sink,
    ) -> Result<(), ConnectionError> {
        // SAFETY: this is the buffer's completion, and it is posted again only after the frame's last use.
        let bytes = unsafe { self.queue_pair.endpoint.received(index, len) };
        let frame = Frame::parse(bytes)?.ok_or(Malformed("short frame"))?;
        let granted = self.sends_left.checked_add(frame.receives).filter(|&left| left <= REPLY_WINDOW);
        self.sends_left = granted.ok_or(Malformed("more credit than receives"))?;
        let may_change_segments = frame.payload_len > 0 || !self.segments.is_empty();
        if frame.kind == Kind::Request && may_change_segments && self.session.is_open() {
            note_segments(&mut self.segments, &mut self.charge, &frame)?;
        }
        if frame.kind != Kind::Credit
            && let Some(head) = self.session.receive(config, own_id, &frame, sink)?
        {
            self.outgoing.push_back(Outgoing::Frame { head, payload: None, ends_request: false });
        }
        Ok(self.queue_pair.endpoint.post_own_receive(index)?)
    }

    /// Tells the worker of each fetch that will not come, and that the connection is gone.
    pub fn close(self, sink: &mut dyn Sink) -> (QueuePair, Arc<Port>, Charge) {
        let fetch_of =
            |next: &Outgoing| if let Outgoing::Fetch(fetch, _) = next { Some(fetch.tag) } else { None };
        let unposted = self.outgoing.iter().filter_map(fetch_of);
        self.queue_pair.reads().chain(unposted).for_each(|tag| sink.fetched(tag, None));
        self.session.end(sink);
        (self.queue_pair, self.port, self.charge)
    }

    /// The same where the worker has stopped.
    pub fn abandon(self) -> (QueuePair, Arc<Port>, Charge) {
        (self.queue_pair, self.port, self.charge)
    }

    pub fn probe_if_silent(&mut self, now: Instant) -> Option<Needs> {
        let is_silent = now.saturating_duration_since(self.heard_at) > PROBE_AFTER;
        (is_silent && self.queue_pair.is_idle()).then(|| {
            self.queue_pair.stage_probe();
            self.queue_pair.endpoint.post().map_or(Needs::Close, |_| Needs::Nothing)
        })
    }

    pub fn flush(&mut self) -> Needs {
        self.awaits_arena = false;
        while self.state == ConnectionState::Serving
            && self.queue_pair.stage_pieces()
            && self.prepare_next()
            && let Some(next) = self.outgoing.pop_front()
        {
            let segments_of = |id: RequestId| self.segments.get(id.index()).filter(|found| !found.is_empty());
            match next {
                Outgoing::Fetch(Fetch { tag, id, offset, into }, buffer) => match segments_of(id) {
                    Some(segments) => {
                        let pieces = Segment::locate(segments, offset.0, into.size());
                        self.queue_pair.scatter(Posted::Read { tag, into }, pieces);
                    }
                    None => self.queue_pair.stage_read(
                        tag,
                        into,
                        Target { id, buffer, offset: offset.0 }.in_buffer(),
                    ),
                },
                Outgoing::Frame { head, payload, ends_request } => {
                    match payload {
                        // The queue pair keeps their order, so the reply arrives after the data.
                        Some((from, to)) if from.size() > MAX_INLINE => {
                            if let Some(segments) = segments_of(to.id) {
                                let pieces = Segment::locate(segments, to.offset, from.size());
                                self.queue_pair.scatter(Posted::Write { from }, pieces);
                                self.outgoing.push_front(Outgoing::Frame {
                                    head,
                                    payload: None,
                                    ends_request,
                                });
                                continue;
                            }
                            self.queue_pair.stage_write(from, to.in_buffer());
                            self.queue_pair.stage_send(head.bytes(), None);
                        }
                        small => self.queue_pair.stage_send(head.bytes(), small.map(|(slice, _)| slice)),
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

/// Replaces the segments under a request's id. The table never shrinks, so that steady requests allocate nothing.
fn note_segments(
    table: &mut Vec<Vec<Segment>>,
    charge: &mut Charge,
    frame: &Frame<'_>,
) -> Result<(), Malformed> {
    let request = Request::decode(frame)?;
    let segments = Segment::of_request(&request, frame)?;
    if !segments.is_empty() {
        table.resize_with(CREDITS, Vec::new);
    }
    let Some(own) = table.get_mut(request.id.index()) else {
        return if segments.is_empty() { Ok(()) } else { Err(Malformed("a request's id is too large")) };
    };
    let growth = segments.len().saturating_sub(own.capacity()) * size_of::<Segment>();
    if growth > 0 && !charge.try_resize(charge.bytes() + growth) {
        return Err(Malformed("the node's memory budget has no room for more segments"));
    }
    own.clear();
    own.reserve_exact(segments.len());
    own.extend_from_slice(segments);
    Ok(())
}

impl ServerConnection for Connection {
    fn unauthenticated_since(&self) -> Option<Instant> {
        self.session.unauthenticated_since()
    }

    /// The close waits for the goodbye frame, which destroying the queue pair would discard.
    fn disconnect(&mut self, why: CloseReason, now: Instant) -> Needs {
        if self.state != ConnectionState::Serving {
            return Needs::Nothing;
        }
        report(self.queue_pair.endpoint.id.peer(), why);
        let goodbye = why.frame();
        if !self.queue_pair.has_space(1, goodbye.bytes().len()) {
            return Needs::Close;
        }
        self.queue_pair.stage_send(goodbye.bytes(), None);
        self.state = ConnectionState::Closing { until: now + GOODBYE_LIMIT };
        self.queue_pair.endpoint.post().map_or(Needs::Close, |_| Needs::Nothing)
    }

    fn expire(&mut self, now: Instant, stall_limit: Duration) -> Needs {
        if let ConnectionState::Closing { until } = self.state {
            if now >= until { Needs::Close } else { Needs::Nothing }
        } else if let Some(why) = self.session.overdue(now, self.is_waiting(), stall_limit) {
            self.disconnect(why, now)
        } else {
            Needs::Nothing
        }
    }

    fn try_rest(&mut self) -> bool {
        self.state == ConnectionState::Serving && self.session.try_rest(self.is_waiting())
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
