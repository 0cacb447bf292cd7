//! One connection's requests in flight: their ids, their deadlines, and whether their replies add up.

use std::time::{Duration, Instant};

use slab::Slab;
use smallvec::SmallVec;

use super::{Completion, Error, ErrorKind, Operation, Outcome, Version};
use crate::checksum::chunk_digests;
use crate::config::Address;
use crate::limits::narrow;
use crate::text::Escaped;
use crate::transport::{Delivery, Link, LinkError};
use crate::wire::{CREDITS, Malformed, Op, Remote, Request, RequestId, Status};

/// The slowest transfer that still counts as progress, in bytes per second.
const SLOWEST: f64 = 16.0 * 1024.0 * 1024.0;

/// A completion, and whether a blocking call is waiting for it.
pub struct Finished {
    pub completion: Completion,
    pub is_blocking: bool,
}

struct Pending {
    op: Op,
    key: SmallVec<[u8; 64]>,
    tag: u64,
    is_blocking: bool,
    offset: u64,
    length: u64,
    capacity: usize,
    deadline: Instant,
    received: usize,
    version: Option<Version>,
    is_damaged: bool,
}

fn is_write(op: Op) -> bool {
    matches!(op, Op::Put | Op::Delete)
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
                Ok(Some(Err(Error::from_reply(&self.key, is_write(self.op), reply))))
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
        if self.op == Op::Get
            && self.received as u64 != reply.size.saturating_sub(self.offset).min(self.length)
        {
            return Err(Malformed("a value came with the wrong length"));
        }
        if self.is_damaged {
            let (key, drive) = (Escaped(&self.key), reply.drive);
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
        })))
    }
}

pub struct Connection {
    pub link: Box<dyn Link>,
    pending: Slab<Pending>,
    credits: usize,
    bytes_in_flight: usize,
    /// No deadline is earlier. It may be too early, which only costs a look.
    earliest_deadline: Option<Instant>,
    pub last_polled: Instant,
}

impl Connection {
    pub fn new(link: Box<dyn Link>, credits: usize) -> Self {
        let pending = Slab::with_capacity(CREDITS);
        Self {
            link,
            pending,
            credits: credits.min(CREDITS),
            bytes_in_flight: 0,
            earliest_deadline: None,
            last_polled: Instant::now(),
        }
    }

    pub fn in_flight(&self) -> usize {
        self.pending.len()
    }

    pub fn credits(&self) -> usize {
        self.credits
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.earliest_deadline.filter(|_| !self.pending.is_empty())
    }

    /// There must be a free credit, and the buffer must be registered.
    pub fn submit(&mut self, operation: Operation<'_>, is_blocking: bool, timeout: Duration, now: Instant) {
        let capacity = operation.capacity();
        let Operation { op, key, buffer, offset, length, condition, tag } = operation;
        let digests: SmallVec<[[u8; 4]; 16]> = match &buffer {
            Some(value) if op == Op::Put => chunk_digests(&value[..narrow(length)]).collect(),
            _ => SmallVec::new(),
        };
        self.bytes_in_flight += capacity;
        let deadline = now + timeout + Duration::from_secs_f64(self.bytes_in_flight as f64 / SLOWEST);
        self.earliest_deadline = Some(self.deadline().map_or(deadline, |earliest| earliest.min(deadline)));
        let pending = Pending {
            op,
            key: SmallVec::from_slice(key),
            tag,
            is_blocking,
            offset,
            length,
            capacity,
            deadline,
            received: 0,
            version: None,
            is_damaged: false,
        };
        let id = RequestId(narrow(self.pending.insert(pending)));
        let remote = Remote::default();
        self.link.submit(
            Request { id, op, condition, key, offset, length, capacity, remote, digests: &digests },
            buffer,
        );
    }

    /// Returns whether anything moved. After an error the connection must be closed.
    pub fn poll(&mut self, now: Instant, mut finish: impl FnMut(Finished)) -> Result<bool, LinkError> {
        self.last_polled = now;
        let moved = self.link.poll(&mut |delivery| {
            let index = delivery.reply.id.index();
            let pending = self.pending.get_mut(index).ok_or(Malformed("a reply to no request"))?;
            if let Some(result) = pending.on_reply(&delivery)? {
                let Pending { tag, is_blocking, capacity, .. } = self.pending.remove(index);
                self.bytes_in_flight -= capacity;
                finish(Finished {
                    completion: Completion { tag, buffer: delivery.into_buffer(), result },
                    is_blocking,
                });
            }
            Ok(())
        })?;
        // Only with nothing left to take, so that a caller who was away still gets what has come.
        if !moved {
            self.check_deadlines(now)?;
        }
        Ok(moved)
    }

    fn check_deadlines(&mut self, now: Instant) -> Result<(), LinkError> {
        let is_past = |deadline: Option<Instant>| deadline.is_some_and(|deadline| now >= deadline);
        if is_past(self.deadline()) {
            self.earliest_deadline = self.pending.iter().map(|(_, pending)| pending.deadline).min();
        }
        if is_past(self.deadline()) { Err(LinkError::TimedOut) } else { Ok(()) }
    }

    /// Fences the connection, and only then fails what was in flight and returns its buffers.
    pub fn close(self, address: &Address, cause: &LinkError, mut finish: impl FnMut(Finished)) {
        let mut loans = self.link.close();
        for (index, Pending { op, key, tag, is_blocking, .. }) in self.pending {
            let error = Error::from_link(address, cause);
            let error = if is_write(op) { Error::in_doubt(&key, error) } else { error };
            let buffer = loans.take(RequestId(narrow(index)));
            finish(Finished { completion: Completion { tag, buffer, result: Err(error) }, is_blocking });
        }
    }
}
