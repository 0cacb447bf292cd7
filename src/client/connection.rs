//! One connection's requests in flight: their ids, their deadlines, and whether their replies add up.

use std::time::{Duration, Instant};

use slab::Slab;
use smallvec::SmallVec;

use super::order::Order;
use super::{Error, ErrorKind, Outcome, Version};
use crate::checksum::chunk_digests;
use crate::limits::narrow;
use crate::text::Escaped;
use crate::transport::{Delivery, Link, LinkError};
use crate::wire::{CREDITS, Malformed, Op, Remote, Request, RequestId, Status};

/// The slowest transfer that still counts as progress, in bytes per second.
const SLOWEST: f64 = 16.0 * 1024.0 * 1024.0;

struct Pending {
    order: Order,
    deadline: Instant,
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
                Ok(Some(Err(Error::from_reply(&self.order.key, self.order.is_write(), reply))))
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
        if self.order.op == Op::Get
            && self.received as u64 != reply.size.saturating_sub(self.order.offset).min(self.order.length)
        {
            return Err(Malformed("a value came with the wrong length"));
        }
        if self.is_damaged {
            let (key, drive) = (Escaped(&self.order.key), reply.drive);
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

pub(super) struct Connection {
    pub link: Box<dyn Link>,
    pending: Slab<Pending>,
    credits: usize,
    bytes_in_flight: usize,
    /// No deadline is earlier. It may be too early, which only costs a look.
    earliest_deadline: Option<Instant>,
    pub last_polled: Instant,
}

impl Connection {
    pub fn new(link: Box<dyn Link>, credits: usize, now: Instant) -> Self {
        let (pending, credits) = (Slab::with_capacity(CREDITS), credits.min(CREDITS));
        Self { link, pending, credits, bytes_in_flight: 0, earliest_deadline: None, last_polled: now }
    }

    pub fn has_credit(&self) -> bool {
        self.pending.len() < self.credits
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
    pub fn submit(&mut self, mut order: Order, timeout: Duration, now: Instant) {
        let Order { op, offset, length, capacity, condition, .. } = order;
        let buffer = order.buffer.take();
        let digests: SmallVec<[[u8; 4]; 16]> = match &buffer {
            Some(value) if op == Op::Put => chunk_digests(&value[..narrow(length)]).collect(),
            _ => SmallVec::new(),
        };
        self.bytes_in_flight += capacity;
        let deadline = now + timeout + Duration::from_secs_f64(self.bytes_in_flight as f64 / SLOWEST);
        self.earliest_deadline = Some(self.deadline().map_or(deadline, |earliest| earliest.min(deadline)));
        let index =
            self.pending.insert(Pending { order, deadline, received: 0, version: None, is_damaged: false });
        let (id, key, remote) = (RequestId(narrow(index)), &self.pending[index].order.key, Remote::default());
        self.link.submit(
            Request { id, op, condition, key, offset, length, capacity, remote, digests: &digests },
            buffer,
        );
    }

    /// Returns whether anything moved. After an error the connection must be closed.
    pub fn poll(
        &mut self,
        now: Instant,
        mut finish: impl FnMut(Order, Result<Outcome, Error>),
    ) -> Result<bool, LinkError> {
        self.last_polled = now;
        let moved = self.link.poll(&mut |delivery| {
            let index = delivery.reply.id.index();
            let pending = self.pending.get_mut(index).ok_or(Malformed("a reply to no request"))?;
            if let Some(result) = pending.on_reply(&delivery)? {
                let order = self.pending.remove(index).order;
                self.bytes_in_flight -= order.capacity;
                finish(Order { buffer: delivery.into_buffer(), ..order }, result);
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

    /// Fences the connection, and only then returns what was in flight, with its buffers.
    pub fn close(self) -> impl Iterator<Item = Order> {
        let mut loans = self.link.close();
        let with_buffer = move |(index, pending): (usize, Pending)| Order {
            buffer: loans.take(RequestId(narrow(index))),
            ..pending.order
        };
        self.pending.into_iter().map(with_buffer)
    }
}
