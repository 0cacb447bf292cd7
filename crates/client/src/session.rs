//! The requests in flight on one [`ClientConnection`]: their ids, deadlines and the validation of replies.
//!
//! Invariants:
//! - A request's id is its index in `pending`, which never holds more than the node's credits.
//! - A job's buffer is returned only after its last reply, or after the connection has been fenced.

use std::time::{Duration, Instant};

use slab::Slab;
use smallvec::SmallVec;

use crate::job::Job;
use crate::network::Network;
use crate::node_clock::NodeClock;
use crate::{Error, ErrorKind, Lifetime, Outcome, Version};
use nvmerail_net::connection::is_copied;
use nvmerail_net::{ClientConnection, ConnectionError, Delivery};
use nvmerail_proto::checksum::{BlockCrcs, chunk_digests, for_each_block_crc};
use nvmerail_proto::limits::{BLOCK, CHUNK, narrow};
use nvmerail_proto::text::Escaped;
use nvmerail_proto::wire::{
    CREDITS, Malformed, Op, Remote, Renewal, Request, RequestId, Status, Timestamp, Welcome,
};
use nvmerail_sys::memory::BufferList;

/// The slowest transfer that still counts as progress, in bytes per second.
const SLOWEST: f64 = 16.0 * 1024.0 * 1024.0;
/// How far ahead a write's first deadline lies, and so the longest wait before "outcome unknown" is
/// reported. It doubles each time that the write turns out to be late.
const FIRST_LEASE: Duration = Duration::from_secs(1);
const LONGEST_LEASE: Duration = Duration::from_secs(16);

/// The time in which the node may order a write.
#[derive(Clone, Copy)]
struct Lease {
    start: Instant,
    length: Duration,
}

impl Lease {
    fn end(self) -> Instant {
        self.start + self.length
    }
}

struct Pending {
    job: Job,
    /// When it times out.
    deadline: Instant,
    lease: Option<Lease>,
    received: usize,
    version: Option<Version>,
    is_damaged: bool,
}

impl Pending {
    /// `Some` at the last reply.
    fn on_reply(
        &mut self,
        Delivery { reply, intact, .. }: &Delivery<'_>,
    ) -> Result<Option<Result<Outcome, Error>>, Malformed> {
        if reply.status != Status::Ok {
            return if reply.more {
                Err(Malformed("an error that is not the last reply"))
            } else {
                Ok(Some(Err(Error::from_reply(&self.job.key, self.job.is_write(), reply))))
            };
        }
        if reply.piece.len > 0 && reply.piece.offset != self.received
            || self.version.is_some_and(|seen| Some(seen) != reply.version)
        {
            return Err(Malformed("the pieces of a value do not fit together"));
        }
        self.received += reply.piece.len;
        self.version = reply.version;
        self.is_damaged |= !intact;
        if reply.more {
            return Ok(None);
        }
        if matches!(self.job.op, Op::Get | Op::Copy)
            && self.received as u64 != reply.size.saturating_sub(self.job.offset).min(self.job.length)
        {
            return Err(Malformed("a value came with the wrong length"));
        }
        if self.is_damaged {
            let (key, drive) = (Escaped(&self.job.key), reply.drive);
            let message = format!(
                "key \"{key}\" from the drive at position {drive} (`nvmerail status` names it) failed its CRC \
                 at the client; if it does again, store the value anew"
            );
            return Ok(Some(Err(Error::new(ErrorKind::Corrupt, message))));
        }
        Ok(Some(Ok(Outcome {
            version: reply.version.unwrap_or(Version(0)),
            size: reply.size,
            len: self.received,
            lifetime: matches!(self.job.op, Op::Stat | Op::Touch).then(|| Lifetime::decode(reply.text)),
        })))
    }
}

fn digests_of(value: &BufferList, len: usize) -> SmallVec<[[u8; 4]; 16]> {
    if let [only] = &value.0[..] {
        return chunk_digests(&only[..len]).collect();
    }
    let digest = |start: usize| {
        let mut crcs = BlockCrcs::default();
        for_each_block_crc(BLOCK, value.pieces(start..len.min(start + CHUNK)), |crc| crcs.push(crc));
        crcs.digest().to_le_bytes()
    };
    (0..len).step_by(CHUNK).map(digest).collect()
}

pub(super) struct ClientSession {
    pub connection: Box<dyn ClientConnection>,
    pending: Slab<Pending>,
    pub credits: usize,
    bytes_in_flight: usize,
    /// `None` if the node takes no notice of deadlines.
    clock: Option<NodeClock>,
    /// No deadline is earlier. It may be too early, which only costs a scan.
    earliest_deadline: Option<Instant>,
    pub last_polled: Instant,
    /// When something last moved, or when it ceased to be idle.
    pub silent_since: Instant,
    /// The node no longer takes its token, and refuses all that follows.
    pub is_withdrawn: bool,
}

impl ClientSession {
    /// `now` must have been read after the welcome came.
    pub fn new(connection: Box<dyn ClientConnection>, welcome: &Welcome, now: Instant) -> Self {
        let (pending, credits) = (Slab::with_capacity(CREDITS), welcome.credits.min(CREDITS));
        let clock = welcome.clock.map(|reading| NodeClock::new(reading, now));
        Self {
            connection,
            pending,
            credits,
            bytes_in_flight: 0,
            clock,
            earliest_deadline: None,
            last_polled: now,
            silent_since: now,
            is_withdrawn: false,
        }
    }

    /// Makes sure that [`submit`](Self::submit) can take the job.
    pub fn prepare(&mut self, job: &Job) -> Result<(), ConnectionError> {
        if job.is_write() && self.clock.is_none() {
            return Err(ConnectionError::NoDeadlines);
        }
        let mut needed = job.buffers.0.iter().filter(|_| !is_copied(job.capacity));
        needed.try_for_each(|buffer| self.connection.register(buffer.region()))
    }

    pub fn has_credit(&self) -> bool {
        self.pending.len() < self.credits && !self.is_withdrawn
    }

    pub fn in_flight(&self) -> usize {
        self.pending.len()
    }

    pub fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.pending.iter().map(|(_, pending)| &pending.job)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.earliest_deadline.filter(|_| !self.pending.is_empty())
    }

    /// There must be a free credit, and the job must have been prepared.
    pub fn submit(&mut self, mut job: Job, timeout: Duration, now: Instant) {
        assert!(self.has_credit(), "a request was submitted without a credit");
        if self.pending.is_empty() {
            self.silent_since = now;
        }
        let Job { op, offset, length, capacity, condition, retention, .. } = job;
        let buffers = std::mem::take(&mut job.buffers);
        let digests = if op.is_put() { digests_of(&buffers, narrow(length)) } else { SmallVec::new() };
        self.bytes_in_flight += capacity;
        let deadline = now + timeout + Duration::from_secs_f64(self.bytes_in_flight as f64 / SLOWEST);
        self.earliest_deadline = Some(self.deadline().map_or(deadline, |earliest| earliest.min(deadline)));
        let clock = self.clock.filter(|_| job.is_write());
        let lease =
            clock.map(|clock| Lease { start: now.max(clock.seen_at), length: FIRST_LEASE.min(timeout) });
        let offset = clock.zip(lease).map_or(offset, |(clock, lease)| clock.passed_by(lease.end()).to_u64());
        let index = self.pending.insert(Pending {
            job,
            deadline,
            lease,
            received: 0,
            version: None,
            is_damaged: false,
        });
        let (id, key, remote) = (RequestId(narrow(index)), &self.pending[index].job.key, Remote::default());
        self.connection.submit(
            Request {
                id,
                op,
                condition,
                retention,
                key,
                offset,
                length,
                capacity,
                remote,
                has_segments: false,
                digests: &digests,
            },
            buffers,
        );
    }

    /// Returns whether anything moved. After an error the connection must be closed. A job that has no result is to be sent again.
    pub fn poll(
        &mut self,
        network: &dyn Network,
        now: Instant,
        mut finish: impl FnMut(Job, Option<Result<Outcome, Error>>),
    ) -> Result<bool, ConnectionError> {
        self.last_polled = now;
        let (moved, mut has_renewed) = self.exchange(network, &mut finish)?;
        // Renewals leave at once, since the caller may stay away for longer than their leases last.
        while has_renewed {
            (_, has_renewed) = self.exchange(network, &mut finish)?;
        }
        if self.is_withdrawn && self.pending.is_empty() {
            return Err(ConnectionError::TokenWrong);
        } else if moved {
            self.silent_since = now;
        } else {
            // Only with nothing left to take, so that a caller who was away still gets what has come.
            self.check_deadlines(now)?;
        }
        Ok(moved)
    }

    /// Returns whether anything moved, and whether it has queued renewals.
    fn exchange(
        &mut self,
        network: &dyn Network,
        finish: &mut impl FnMut(Job, Option<Result<Outcome, Error>>),
    ) -> Result<(bool, bool), ConnectionError> {
        let (mut reading, mut late) = (None, Vec::new());
        let moved = self.connection.poll(&mut |delivery| {
            let reply = &delivery.reply;
            let pending = self.pending.get_mut(reply.id.index()).ok_or(Malformed("a reply to no request"))?;
            if let (Some(lease), Status::Ok) = (pending.lease, reply.status) {
                let clock =
                    Timestamp::decode(reply.text).ok_or(Malformed("a reply lacks the node's clock"))?;
                reading = Some((clock, lease.start));
                if reply.more {
                    late.push(reply.id);
                    return Ok(());
                }
            }
            if let Some(result) = pending.on_reply(&delivery)? {
                let job = self.pending.remove(reply.id.index()).job;
                self.bytes_in_flight -= job.capacity;
                let is_withdrawn = reply.status == Status::TokenWithdrawn;
                self.is_withdrawn |= is_withdrawn;
                finish(Job { buffers: delivery.into_buffers(), ..job }, (!is_withdrawn).then_some(result));
            }
            Ok(())
        })?;
        if let (Some(clock), Some((reading, asked_at))) = (&mut self.clock, reading) {
            // Read anew, since the time of the poll may be from before the node's reading.
            let now = network.now();
            clock.observe(reading, asked_at, now);
            late.iter().try_for_each(|&id| self.renew(id, now))?;
        }
        Ok((moved, !late.is_empty()))
    }

    /// The node has just answered, so the write does not time out before its new lease ends.
    fn renew(&mut self, id: RequestId, now: Instant) -> Result<(), Malformed> {
        let (Some(clock), Some(Pending { lease: Some(lease), deadline, .. })) =
            (self.clock, self.pending.get_mut(id.index()))
        else {
            return Err(Malformed("a write ended while it was late"));
        };
        *lease = Lease { start: now, length: LONGEST_LEASE.min(2 * lease.length) };
        *deadline = lease.end().max(*deadline);
        self.connection.renew(Renewal { id, deadline: clock.passed_by(lease.end()) });
        Ok(())
    }

    fn check_deadlines(&mut self, now: Instant) -> Result<(), ConnectionError> {
        let is_past = |deadline: Option<Instant>| deadline.is_some_and(|deadline| now >= deadline);
        if is_past(self.deadline()) {
            self.earliest_deadline = self.pending.iter().map(|(_, pending)| pending.deadline).min();
        }
        if is_past(self.deadline()) { Err(ConnectionError::TimedOut) } else { Ok(()) }
    }

    /// Fences the connection, and only then returns what was in flight, with its buffers. Each write
    /// comes with the time until which the node may still order it.
    pub fn close(self) -> impl Iterator<Item = (Job, Option<Instant>)> {
        let mut buffers = self.connection.close();
        let with_buffer = move |(index, pending): (usize, Pending)| {
            let job = Job { buffers: buffers.take(RequestId(narrow(index))), ..pending.job };
            (job, pending.lease.map(Lease::end))
        };
        self.pending.into_iter().map(with_buffer)
    }
}
