//! Redis connections through memory, for the simulator. The sessions are real.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use slab::Slab;

use nvmerail_proto::wire::{Remote, Reply, WorkerId};
use nvmerail_server::{ConnectionId, Dialect, Fetch, MemoryConnection, RedisSettings, Sink, Transport};
use nvmerail_sys::host::wake::Watch;
use nvmerail_sys::memory::Slice;

#[derive(Default)]
pub struct Stream {
    pub commands: VecDeque<u8>,
    pub replies: Vec<u8>,
    /// The most bytes that move each way in one step.
    pub speed: usize,
    pub is_cut: bool,
}

type SharedStream = Rc<RefCell<Stream>>;

#[derive(Clone, Default)]
pub struct RedisListener {
    pub settings: RedisSettings,
    waiting: Rc<RefCell<Vec<(WorkerId, SharedStream)>>>,
}

impl RedisListener {
    pub fn dial(&self, worker: WorkerId, speed: usize) -> SharedStream {
        let stream = Rc::new(RefCell::new(Stream { speed, ..Stream::default() }));
        self.waiting.borrow_mut().push((worker, Rc::clone(&stream)));
        stream
    }

    pub fn transport(&self, worker: WorkerId) -> Box<dyn Transport> {
        self.waiting.borrow_mut().clear();
        Box::new(RedisTransport { listener: self.clone(), worker, connections: Slab::new() })
    }
}

struct RedisTransport {
    listener: RedisListener,
    worker: WorkerId,
    connections: Slab<(MemoryConnection, SharedStream)>,
}

impl Transport for RedisTransport {
    fn dialect(&self) -> Dialect {
        Dialect::Redis
    }

    fn poll(&mut self, _: Instant, sink: &mut dyn Sink) -> bool {
        let RedisListener { settings, waiting } = &self.listener;
        for (_, stream) in waiting.borrow_mut().extract_if(.., |(worker, _)| *worker == self.worker) {
            let id = ConnectionId(self.connections.vacant_key());
            self.connections
                .insert((MemoryConnection::new(id, sink.assignment().clone(), settings.clone()), stream));
        }
        let cut = self.connections.iter().find(|(_, (_, stream))| stream.borrow().is_cut).map(|(id, _)| id);
        cut.into_iter().for_each(|id| self.connections.remove(id).0.close(sink));
        for (_, (connection, stream)) in &mut self.connections {
            let Stream { commands, speed, .. } = &mut *stream.borrow_mut();
            connection.receive(commands, *speed, sink);
        }
        true
    }

    fn send(&mut self, connection: ConnectionId, reply: &Reply<'_>, payload: Option<Slice>, _: Remote) {
        self.connections[connection.0].0.on_reply(reply, payload);
    }

    fn fetch(&mut self, connection: ConnectionId, fetch: Fetch, _: Remote) {
        self.connections[connection.0].0.on_fetch(fetch);
    }

    fn flush(&mut self, _: Instant) -> bool {
        for (_, (connection, stream)) in &mut self.connections {
            let Stream { replies, speed, .. } = &mut *stream.borrow_mut();
            connection.send(replies, *speed);
        }
        true
    }

    fn expire(&mut self, _: Instant, _: Duration) {}

    fn watch<'a>(&'a self, _: &mut Watch<'a>) -> bool {
        false
    }
}
