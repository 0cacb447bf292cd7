//! The protocol state of a connection at the node, on any transport: authentication, then credits.
//!
//! Invariants:
//! - The worker hears nothing of a client until it has proved a token.
//! - At most [`CREDITS`] requests are in flight, each until its last reply has left.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::close_reason::CloseReason;
use crate::pace::Pace;
use crate::secrets::Secret;
use crate::{ClientId, ClientInfo, ConnectionId, Secrets, Sink};
use nvmerail_net::ConnectionError;
use nvmerail_proto::config::ShardAssignment;
use nvmerail_proto::wire::{
    CREDITS, Challenge, Frame, Head, Hello, Kind, Malformed, Renewal, Request, Status, Timestamp, Transcript,
    WorkerId,
};
use nvmerail_sys::host::random;
use nvmerail_sys::memory::Quota;

/// What one worker needs to admit and authenticate clients.
#[derive(Clone)]
pub struct HandshakeConfig {
    pub tokens: Secrets,
    pub worker: WorkerId,
    pub workers: usize,
    /// As of the worker's start. [`Sink::assignment`] has the current one.
    pub assignment: ShardAssignment,
    pub quota: Arc<Quota>,
    /// Where the shard's clock starts.
    pub epoch: Instant,
}

enum State {
    Proving(Box<(Hello, Challenge, Arc<ClientInfo>)>),
    Open(ClientId, Arc<Secret>),
}

pub struct Session {
    state: State,
    /// Requests whose last reply has not left yet.
    in_flight: usize,
    /// Not reset during the handshake, so until then it holds the time of connecting.
    pub pace: Pace,
}

impl Session {
    pub fn begin(
        config: &HandshakeConfig,
        hello: &Hello,
        info: Arc<ClientInfo>,
        now: Instant,
    ) -> (Self, Challenge) {
        let challenge = Challenge::new(config.tokens.count() > 0, random());
        let state = State::Proving(Box::new((*hello, challenge, info)));
        (Self { state, in_flight: 0, pace: Pace::new(now) }, challenge)
    }

    /// Takes a proof, a request or a renewal. Returns a frame to send, if the handshake needs one.
    pub fn receive(
        &mut self,
        config: &HandshakeConfig,
        connection: ConnectionId,
        frame: &Frame<'_>,
        sink: &mut dyn Sink,
    ) -> Result<Option<Head>, ConnectionError> {
        match &self.state {
            State::Open(client, secret) if frame.kind == Kind::Request => {
                if self.in_flight == CREDITS {
                    return Err(Malformed("more requests than credits").into());
                }
                let request = Request::decode(frame)?;
                if secret.is_withdrawn() {
                    let text = "the node no longer takes this connection's token; connect with a current one";
                    sink.refuse(*client, request.id, Status::TokenWithdrawn.because(text));
                } else if secret.is_read_only && !request.op.only_reads() {
                    let text = "this token may only read; use one from the node's `token_file`";
                    sink.refuse(*client, request.id, Status::ReadOnly.because(text));
                } else {
                    sink.request(*client, &request, &frame.inline[..request.inline_len()]);
                }
                self.in_flight += 1;
                Ok(None)
            }
            State::Open(client, _) if frame.kind == Kind::Renew => {
                sink.renewed(*client, Renewal::decode(frame)?)?;
                Ok(None)
            }
            State::Proving(greetings) => {
                let (hello, challenge, info) = &**greetings;
                let secret =
                    config.tokens.find(|token| Transcript::new(token, hello, challenge).accepts(frame));
                let secret = secret.ok_or(ConnectionError::TokenWrong)?;
                let transcript = Transcript::new(secret.token.as_ref(), hello, challenge);
                let clock = Timestamp::at(config.epoch, self.pace.progressed);
                let head =
                    transcript.welcome(config.worker, config.workers, CREDITS, sink.assignment(), clock);
                self.state = State::Open(sink.opened(connection, Some(Arc::clone(info))), secret);
                Ok(Some(head))
            }
            State::Open(..) => Err(Malformed("unexpected frame").into()),
        }
    }

    pub fn reply_sent(&mut self) {
        self.in_flight -= 1;
    }

    pub fn note_progress(&mut self, now: Instant) {
        if self.is_open() {
            self.pace = Pace::new(now);
        }
    }

    /// Call it when the oldest transfer has moved.
    pub fn review_progress(&mut self, now: Instant, waiting: bool) {
        if !waiting || self.pace.has_moved_enough() {
            self.note_progress(now);
        }
    }

    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open(..))
    }

    pub fn unauthenticated_since(&self) -> Option<Instant> {
        (!self.is_open()).then_some(self.pace.progressed)
    }

    /// Why it has timed out, if it has. `waiting` says that the node needs the client to move some bytes.
    pub fn overdue(&mut self, now: Instant, waiting: bool, stall_limit: Duration) -> Option<CloseReason> {
        if !waiting {
            self.note_progress(now);
        }
        self.pace.overdue(now, self.is_open(), stall_limit)
    }

    /// See [`ServerConnection::try_rest`](crate::connection_table::ServerConnection::try_rest).
    pub fn try_rest(&mut self, waiting: bool) -> bool {
        (self.is_open() && !waiting).then(|| self.pace.rest()).is_some()
    }

    pub fn end(self, sink: &mut dyn Sink) {
        if let State::Open(client, _) = self.state {
            sink.closed(client);
        }
    }
}
