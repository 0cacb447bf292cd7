//! A Redis session on its socket, and the limits on how long a client may keep the node waiting.

use std::io::{self, Read};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;

use super::Host;
use super::client::Client;
use super::output::{SMALL_BACKLOG, USUAL_BACKLOG};
use super::session::RespSession;
use crate::close_reason::{CloseReason, report};
use crate::connection_table::{Needs, ServerConnection};
use crate::pace::Pace;
use crate::poller::Poller;
use crate::{ConnectionId, Sink};
use nvmerail_net::socket::{moved, offer};
use nvmerail_proto::limits::CHUNK;
use nvmerail_sys::memory::{Charge, Quota, Use};

/// Many clients send a whole pipeline before they read a reply. Such a client may have this much
/// buffered in each direction, or both ends would wait for each other.
const OVERFLOW: usize = 32 << 20;

pub struct Connection {
    pub socket: TcpStream,
    pub session: RespSession,
    pace: Pace,
    /// What epoll has been asked for.
    interest: EventFlags,
    /// It is on the transport's ready list.
    pub is_ready: bool,
    /// The socket took less than the last write offered.
    pub is_blocked: bool,
    pub may_overflow: bool,
    /// Since the last tick.
    has_written: bool,
    /// Our side is shut. Closing with input unread would reset the connection, and the last replies with it.
    is_lingering: bool,
    _charge: Charge,
    bulk: Charge,
}

impl Connection {
    /// What each is charged. Beyond this its buffers are charged as bulk.
    pub const BYTES: usize = 128 << 10;

    /// Hands the socket back if the client has gone already.
    pub fn new(
        id: ConnectionId,
        socket: TcpStream,
        host: &Host,
        now: Instant,
        charge: Charge,
    ) -> Result<Self, TcpStream> {
        let (Ok(remote), Ok(local)) = (socket.peer_addr(), socket.local_addr()) else { return Err(socket) };
        let session = RespSession::new(id, Client::new(remote, local, host));
        Ok(Self {
            socket,
            session,
            pace: Pace::new(now),
            interest: EventFlags::IN,
            is_ready: false,
            is_blocked: false,
            may_overflow: false,
            has_written: false,
            is_lingering: false,
            bulk: Charge::empty(charge.quota(), Use::Bulk),
            _charge: charge,
        })
    }

    fn overflow(&self) -> usize {
        if self.may_overflow { OVERFLOW } else { 0 }
    }

    fn is_authenticated(&self) -> bool {
        self.session.client.is_authenticated()
    }

    pub fn mark_ready(&mut self, ready: &mut Vec<ConnectionId>) {
        if !std::mem::replace(&mut self.is_ready, true) {
            ready.push(self.session.id);
        }
    }

    /// Call it after a reply, a fetch or a write, any of which may unblock the next command.
    pub fn resume(&mut self, poller: &Poller, ready: &mut Vec<ConnectionId>) -> Needs {
        if self.session.has_work() {
            self.mark_ready(ready);
        }
        self.review(poller)
    }

    /// Updates its memory charge and its epoll interest, after anything that may have changed them.
    pub fn review(&mut self, poller: &Poller) -> Needs {
        self.session.output.is_short_of_memory = self.bulk.quota().available(Use::Bulk) < CHUNK;
        if !self.charge_buffers() {
            self.session.shed_memory();
            if !self.charge_buffers() {
                return self.announce_close(CloseReason::OverBudget);
            }
        }
        let mut wanted = EventFlags::empty();
        wanted.set(EventFlags::IN, self.session.input.has_space(self.overflow()));
        wanted.set(EventFlags::OUT, self.is_blocked);
        if std::mem::replace(&mut self.interest, wanted) != wanted
            && poller.change(&self.socket, self.session.id, wanted).is_err()
        {
            return Needs::Close;
        }
        if self.is_blocked || self.session.output.is_empty() { Needs::Nothing } else { Needs::Flush }
    }

    /// Reads about 1 MiB at most, and acts on what it has. Returns whether it wants another turn.
    pub fn serve(
        &mut self,
        mut is_readable: bool,
        host: &Host,
        now: Instant,
        sink: &mut dyn Sink,
    ) -> io::Result<bool> {
        let usual = if self.session.output.is_short_of_memory { SMALL_BACKLOG } else { USUAL_BACKLOG };
        let (mut read_budget, backlog) = (CHUNK, usual + self.overflow());
        let wants_more = loop {
            if is_readable {
                let (count, may_have_more) = self.read(sink)?;
                self.note_moved(count, now);
                read_budget = read_budget.saturating_sub(count);
                is_readable = may_have_more && read_budget > 0;
            }
            let wants_more = self.session.advance(host, backlog, sink);
            if wants_more || !is_readable || self.session.open_upload().is_none() {
                break wants_more;
            }
        };
        if let Some(close_cause) = self.session.close_cause.take() {
            report(Some(self.session.client.remote), close_cause);
        }
        if self.session.is_finished() {
            if self.session.input.is_last {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            if !std::mem::replace(&mut self.is_lingering, true) {
                self.pace = Pace::new(now);
                self.socket.shutdown(Shutdown::Write)?;
            }
        }
        Ok(wants_more)
    }

    /// Returns how many bytes came, and whether they filled the buffer.
    fn read(&mut self, sink: &mut dyn Sink) -> io::Result<(usize, bool)> {
        let (overflow, mut is_full) = (self.overflow(), false);
        let mut read = |into: &mut [u8]| {
            moved((&self.socket).read(into)).inspect(|&count| is_full = count == into.len())
        };
        let outcome = match self.session.open_upload() {
            Some(upload) => read(upload.unfilled()).inspect(|&count| upload.note_filled(count, sink)),
            None => self.session.input.fill(overflow, read),
        };
        match outcome {
            // The commands that came before still count.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                self.session.input.is_last = true;
                Ok((0, false))
            }
            outcome => outcome.map(|count| (count, is_full)),
        }
    }

    /// Makes one write.
    pub fn write(&mut self, poller: &Poller, now: Instant) -> io::Result<()> {
        let id = self.session.id;
        let (count, is_all) = self.session.output.write(|parts| poller.send(&self.socket, id, parts))?;
        (self.is_blocked, self.has_written) = (!is_all, self.has_written || count > 0);
        self.note_moved(count, now);
        if self.session.output.is_empty() && !self.session.awaits_an_upload() {
            self.note_progress(now);
        }
        Ok(())
    }

    fn note_moved(&mut self, bytes: usize, now: Instant) {
        self.pace.note_moved(bytes);
        if self.pace.has_moved_enough() {
            self.note_progress(now);
        }
    }

    /// Traffic does not extend the time limit for AUTH, or for closing.
    fn note_progress(&mut self, now: Instant) {
        if self.is_authenticated() && !self.is_lingering {
            self.pace = Pace::new(now);
        }
    }

    /// Charges as bulk what its buffers have grown to beyond the basic charge. Returns whether that fits.
    fn charge_buffers(&mut self) -> bool {
        self.bulk.try_resize(self.session.memory().saturating_sub(Self::BYTES))
    }

    /// An authenticated client is not told: it would take the text for a reply, or for part of a value.
    fn announce_close(&self, why: CloseReason) -> Needs {
        report(Some(self.session.client.remote), why);
        if !self.is_authenticated() && self.session.output.is_empty() {
            offer(&self.socket, format!("-NOAUTH this connection is closed because {why}\r\n").as_bytes());
        }
        Needs::Close
    }

    /// Call it once a tick. Returns whether each end is waiting for the other to read.
    pub fn review_buffers(&mut self) -> bool {
        let RespSession { input, output, .. } = &mut self.session;
        output.is_short_of_memory |= !self.has_written && self.bulk.quota().is_short();
        let is_deadlocked = !std::mem::take(&mut self.has_written)
            && self.is_blocked
            && !input.has_space(0)
            && !input.is_last;
        if !self.is_blocked && input.shrink() & output.shrink() {
            self.may_overflow = false;
        }
        is_deadlocked && self.is_authenticated()
    }
}

impl ServerConnection for Connection {
    fn unauthenticated_since(&self) -> Option<Instant> {
        (!self.is_authenticated()).then_some(self.pace.progressed)
    }

    fn disconnect(&mut self, why: CloseReason, _: Instant) -> Needs {
        self.announce_close(why)
    }

    fn expire(&mut self, now: Instant, stall_limit: Duration) -> Needs {
        if !self.session.is_waiting() {
            self.note_progress(now);
        }
        // A client has as long to close its side as for the handshake, and is not reported if it does not.
        match self.pace.overdue(now, self.is_authenticated() && !self.is_lingering, stall_limit) {
            Some(_) if self.is_lingering => Needs::Close,
            Some(why) => self.disconnect(why, now),
            None => Needs::Nothing,
        }
    }

    /// One whose buffers have grown stays active, so that they can be shrunk when memory is short.
    fn try_rest(&mut self) -> bool {
        let holds_more = self.may_overflow || self.session.memory() > Self::BYTES;
        let is_timed = !self.is_authenticated() || self.is_lingering || self.session.is_waiting();
        (!holds_more && !is_timed).then(|| self.pace.rest()).is_some()
    }

    fn reclaim(&mut self, now: Instant, spill_budget: &mut usize, quota: &Arc<Quota>) -> Option<CloseReason> {
        if quota.is_nearly_used_up() {
            self.session.shed_memory();
            self.charge_buffers();
        }
        let awaits_client = self.is_blocked || self.session.awaits_an_upload();
        self.pace.reclaim(now, spill_budget, quota, self.session.slices()).filter(|_| awaits_client)
    }
}
