//! The rules of a connection at the node, whatever carries it: the token first, then the credits.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::close_reason::CloseReason;
use crate::pace::Pace;
use crate::{ClientId, ConnectionId, HANDSHAKE_LIMIT, Sink};
use nvmerail_proto::config::{ShardAssignment, Token};
use nvmerail_proto::wire::{
    CREDITS, Challenge, Frame, Head, Hello, Kind, Malformed, Renewal, Request, Timestamp, Transcript,
};
use nvmerail_sys::host::random;
use nvmerail_sys::memory::Quota;

/// What one worker needs to let clients in.
#[derive(Clone)]
pub struct HandshakeConfig {
    pub token: Option<Token>,
    pub worker: usize,
    pub workers: usize,
    pub assignment: ShardAssignment,
    pub quota: Arc<Quota>,
    /// Where the shard's clock starts.
    pub epoch: Instant,
}

enum State {
    Proving(Box<Transcript>),
    Denied,
    Open(ClientId),
}

pub struct Session {
    state: State,
    /// Requests whose last reply has not left yet.
    in_flight: usize,
    /// It stands at the connection's start until that is open.
    pub pace: Pace,
}

impl Session {
    pub fn begin(handshake: &HandshakeConfig, hello: &Hello, now: Instant) -> (Self, Challenge) {
        let challenge = Challenge::new(handshake.token.is_some(), random());
        let transcript = Transcript::new(handshake.token.as_ref(), hello, &challenge);
        (Self { state: State::Proving(Box::new(transcript)), in_flight: 0, pace: Pace::new(now) }, challenge)
    }

    /// Takes a proof, a request or a renewal. Returns a frame to send, if the handshake needs one.
    pub fn receive(
        &mut self,
        handshake: &HandshakeConfig,
        connection: ConnectionId,
        frame: &Frame<'_>,
        sink: &mut dyn Sink,
    ) -> Result<Option<Head>, Malformed> {
        match &self.state {
            State::Open(client) if frame.kind == Kind::Request => {
                if self.in_flight == CREDITS {
                    return Err(Malformed("more requests than credits"));
                }
                sink.request(*client, &Request::decode(frame)?, frame.inline);
                self.in_flight += 1;
                Ok(None)
            }
            State::Open(client) if frame.kind == Kind::Renew => {
                sink.renewed(*client, Renewal::decode(frame)?).map(|()| None)
            }
            State::Proving(transcript) if transcript.accepts(frame) => {
                let clock = Timestamp::at(handshake.epoch, self.pace.progressed);
                let head = transcript.welcome(
                    handshake.worker,
                    handshake.workers,
                    CREDITS,
                    &handshake.assignment,
                    clock,
                );
                self.state = State::Open(sink.opened(connection));
                Ok(Some(head))
            }
            State::Proving(_) => {
                self.state = State::Denied;
                Ok(Some(CloseReason::Denied.frame()))
            }
            _ => Err(Malformed("unexpected frame")),
        }
    }

    pub fn reply_left(&mut self) {
        self.in_flight -= 1;
    }

    pub fn note_progress(&mut self, now: Instant) {
        if self.is_open() {
            self.pace = Pace::new(now);
        }
    }

    pub fn note_moved(&mut self, bytes: usize) {
        self.pace.note_moved(bytes);
    }

    /// Call it when the oldest transfer has moved.
    pub fn review_progress(&mut self, now: Instant, waiting: bool) {
        if !waiting || self.pace.has_moved_enough() {
            self.note_progress(now);
        }
    }

    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open(_))
    }

    pub fn is_denied(&self) -> bool {
        matches!(self.state, State::Denied)
    }

    /// Why it [is overdue](Self::is_overdue), if it is.
    pub fn overdue(&mut self, now: Instant, waiting: bool, stall_limit: Duration) -> Option<CloseReason> {
        let why = if self.is_open() { CloseReason::Stalled(stall_limit) } else { CloseReason::Late };
        self.is_overdue(now, waiting, stall_limit).then_some(why)
    }

    /// `waiting` says that the node has bytes to move and needs the client for that.
    pub fn is_overdue(&mut self, now: Instant, waiting: bool, stall_limit: Duration) -> bool {
        if !waiting {
            self.note_progress(now);
        }
        let limit = if self.is_open() { stall_limit } else { HANDSHAKE_LIMIT };
        self.pace.is_behind(now, limit)
    }

    pub fn end(self, sink: &mut dyn Sink) {
        if let State::Open(client) = self.state {
            sink.closed(client);
        }
    }
}
