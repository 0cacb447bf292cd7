//! A conversation on its socket, and the limits on how long a client may keep the node waiting.

use std::io::{self, Read};
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use socket2::SockRef;

use super::Host;
use super::conversation::Conversation;
use super::greeting::Client;
use super::output::{SMALL_BACKLOG, USUAL_BACKLOG};
use crate::close_reason::{CloseReason, report};
use crate::pace::Pace;
use crate::{ConnectionId, HANDSHAKE_LIMIT, Sink};
use nvmerail_net::socket::{moved, offer};
use nvmerail_proto::limits::CHUNK;
use nvmerail_sys::memory::{Charge, Use};

/// Many clients send a whole pipeline before they read a reply. Such a one may have this much
/// buffered in each direction, or both ends would wait for each other.
const OVERFLOW: usize = 32 << 20;
/// What every connection is charged for its buffers. Beyond that they count as bulk.
pub const CONNECTION_BYTES: usize = 128 << 10;

pub struct Connection {
    pub socket: TcpStream,
    pub conversation: Conversation,
    pub pace: Pace,
    pub awaits_room: bool,
    pub may_overflow: bool,
    /// Since the last tick.
    has_written: bool,
    /// Our side is shut. Closing with input unread would reset the connection, and the last replies with it.
    is_lingering: bool,
    _charge: Charge,
    bulk: Charge,
}

impl Connection {
    /// Hands the socket back if the client has gone already.
    pub fn new(
        id: ConnectionId,
        socket: TcpStream,
        host: &Host,
        now: Instant,
        charge: Charge,
    ) -> Result<Self, TcpStream> {
        let (Ok(remote), Ok(local)) = (socket.peer_addr(), socket.local_addr()) else { return Err(socket) };
        let conversation = Conversation::new(id, Client::new(remote, local, host));
        Ok(Self {
            socket,
            conversation,
            pace: Pace::new(now),
            awaits_room: false,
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

    pub fn is_trusted(&self) -> bool {
        self.conversation.client.is_trusted
    }

    pub fn interest(&self) -> EventFlags {
        let mut flags = EventFlags::empty();
        flags.set(EventFlags::IN, self.conversation.input.has_room(self.overflow()));
        flags.set(EventFlags::OUT, self.awaits_room);
        flags
    }

    /// Reads about 1 MiB at most, and acts on what it has. Returns whether it wants another turn.
    pub fn serve(
        &mut self,
        mut is_readable: bool,
        host: &Host,
        now: Instant,
        sink: &mut dyn Sink,
    ) -> io::Result<bool> {
        let usual = if self.conversation.output.is_short_of_memory { SMALL_BACKLOG } else { USUAL_BACKLOG };
        let (mut allowance, backlog) = (CHUNK, usual + self.overflow());
        let wants_more = loop {
            if is_readable {
                let (count, may_have_more) = self.read(sink)?;
                self.note_moved(count, now);
                allowance = allowance.saturating_sub(count);
                is_readable = may_have_more && allowance > 0;
            }
            let wants_more = self.conversation.advance(host, backlog, sink);
            if wants_more || !is_readable || self.conversation.open_upload().is_none() {
                break wants_more;
            }
        };
        if let Some(complaint) = self.conversation.complaint.take() {
            report(Some(self.conversation.client.remote), complaint);
        }
        if self.conversation.has_said_all() {
            if self.conversation.input.is_last {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            if !std::mem::replace(&mut self.is_lingering, true) {
                self.pace = Pace::new(now);
                self.socket.shutdown(Shutdown::Write)?;
            }
        }
        Ok(wants_more)
    }

    /// Returns how many bytes came, and whether they filled all the room that there was.
    fn read(&mut self, sink: &mut dyn Sink) -> io::Result<(usize, bool)> {
        let (overflow, mut is_full) = (self.overflow(), false);
        let mut read = |into: &mut [u8]| {
            moved((&self.socket).read(into)).inspect(|&count| is_full = count == into.len())
        };
        let outcome = match self.conversation.open_upload() {
            Some(upload) => read(upload.room()).inspect(|&count| upload.note_filled(count, sink)),
            None => self.conversation.input.fill(overflow, read),
        };
        match outcome {
            // The commands that came before still count.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                self.conversation.input.is_last = true;
                Ok((0, false))
            }
            outcome => outcome.map(|count| (count, is_full)),
        }
    }

    /// Makes one write.
    pub fn write(&mut self, now: Instant) -> io::Result<()> {
        let socket = SockRef::from(&self.socket);
        let (count, is_all) = self
            .conversation
            .output
            .write(|parts| moved(socket.send_vectored_with_flags(parts, libc::MSG_NOSIGNAL)))?;
        (self.awaits_room, self.has_written) = (!is_all, self.has_written || count > 0);
        self.note_moved(count, now);
        if self.conversation.output.is_empty() && !self.conversation.awaits_an_upload() {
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

    /// Nothing buys more time for the password, or for closing.
    fn note_progress(&mut self, now: Instant) {
        if self.is_trusted() && !self.is_lingering {
            self.pace = Pace::new(now);
        }
    }

    /// Charges what its buffers have grown to. If they cannot be made to fit, it has been told why.
    pub fn fits_the_budget(&mut self) -> bool {
        let Self { conversation, bulk, .. } = self;
        let excess = |conversation: &Conversation| conversation.memory().saturating_sub(CONNECTION_BYTES);
        conversation.output.is_short_of_memory = bulk.quota().room(Use::Bulk) < CHUNK;
        let fits = bulk.try_resize(excess(conversation)) || {
            conversation.shed_memory();
            bulk.try_resize(excess(conversation))
        };
        if !fits {
            self.dismiss(CloseReason::OverTheBudget);
        }
        fits
    }

    /// Spills its buffers if it is slow. Returns whether it must go instead, and then it has been told why.
    pub fn reclaim(&mut self, now: Instant, allowance: &mut usize) -> bool {
        if self.bulk.quota().is_nearly_used_up() {
            self.conversation.shed_memory();
            self.bulk.try_resize(self.conversation.memory().saturating_sub(CONNECTION_BYTES));
        }
        let is_its_turn = self.awaits_room || self.conversation.awaits_an_upload();
        let why = self.pace.reclaim(now, allowance, self.bulk.quota(), self.conversation.slices());
        why.filter(|_| is_its_turn).map(|why| self.dismiss(why)).is_some()
    }

    /// Call it once a tick. Returns whether each end is waiting for the other to read.
    pub fn review_buffers(&mut self) -> bool {
        let Conversation { input, output, .. } = &mut self.conversation;
        output.is_short_of_memory |= !self.has_written && self.bulk.quota().is_short();
        let is_deadlocked = !std::mem::take(&mut self.has_written)
            && self.awaits_room
            && !input.has_room(0)
            && !input.is_last;
        if !self.awaits_room && input.shrink() & output.shrink() {
            self.may_overflow = false;
        }
        is_deadlocked && self.is_trusted()
    }

    /// If so, the client and the log have been told why.
    pub fn is_overdue(&mut self, now: Instant, stall_limit: Duration) -> bool {
        if !self.conversation.is_waiting() {
            self.note_progress(now);
        }
        let (limit, why) = match (self.is_lingering, self.is_trusted()) {
            (true, _) => return self.pace.is_behind(now, HANDSHAKE_LIMIT),
            (_, false) => (HANDSHAKE_LIMIT, CloseReason::Late),
            (_, true) => (stall_limit, CloseReason::Stalled(stall_limit)),
        };
        self.pace.is_behind(now, limit).then(|| self.dismiss(why)).is_some()
    }

    /// A trusted client is not told: it would take the words for a reply, or for a part of a value.
    pub fn dismiss(&self, why: CloseReason) {
        report(Some(self.conversation.client.remote), why);
        if !self.is_trusted() && self.conversation.output.is_empty() {
            offer(&self.socket, format!("-NOAUTH this connection is closed because {why}\r\n").as_bytes());
        }
    }
}
