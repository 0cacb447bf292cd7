//! The learner's end of the requests that it makes of its own worker. To those it is a client like any other.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use nvmerail_proto::wire::{Failure, Piece, Remote, Reply, RequestId, Status};
use nvmerail_server::{ConnectionId, Fetch, Sink, Transport};
use nvmerail_sys::host::wake::Watch;
use nvmerail_sys::memory::Slice;

/// Reads have a share of the arena apart from that of the writes, which wait for them.
pub const WRITES: ConnectionId = ConnectionId(0);
pub const READS: ConnectionId = ConnectionId(1);

pub enum Event {
    /// A write needs the next part of its value.
    Fetch(Fetch),
    Piece(RequestId, Box<Piece>, Slice),
    Ended(ConnectionId, RequestId, Result<(), Failure>),
}

#[derive(Clone, Default)]
pub struct Port(Rc<RefCell<VecDeque<Event>>>);

impl Port {
    pub fn next_event(&self) -> Option<Event> {
        self.0.borrow_mut().pop_front()
    }

    pub fn is_empty(&self) -> bool {
        self.0.borrow().is_empty()
    }
}

impl Transport for Port {
    fn poll(&mut self, _: Instant, _: &mut dyn Sink) -> bool {
        false
    }

    fn send(&mut self, connection: ConnectionId, reply: &Reply<'_>, payload: Option<Slice>, _: Remote) {
        let mut events = self.0.borrow_mut();
        events.extend(payload.map(|slice| Event::Piece(reply.id, Box::new(reply.piece), slice)));
        let failure =
            (reply.status != Status::Ok).then(|| reply.status.because(String::from_utf8_lossy(reply.text)));
        events.extend((!reply.more).then(|| Event::Ended(connection, reply.id, failure.map_or(Ok(()), Err))));
    }

    fn fetch(&mut self, _: ConnectionId, fetch: Fetch, _: Remote) {
        self.0.borrow_mut().push_back(Event::Fetch(fetch));
    }

    fn flush(&mut self, _: Instant) -> bool {
        false
    }

    fn expire(&mut self, _: Instant, _: Duration) {}

    fn watch<'a>(&'a self, _: &mut Watch<'a>) -> bool {
        self.is_empty()
    }
}
