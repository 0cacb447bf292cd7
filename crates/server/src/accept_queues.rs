//! Handing a new connection from the thread that accepts it to the worker that will serve it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crossbeam_queue::ArrayQueue;

use nvmerail_proto::wire::{Hello, Refusal};
use nvmerail_sys::host::wake::Waker;

const WAITING: usize = 256;

pub struct AcceptQueues<C> {
    accept_queues: Vec<(ArrayQueue<C>, Arc<Waker>)>,
    turn: AtomicUsize,
}

impl<C> AcceptQueues<C> {
    pub fn new(wakers: &[Arc<Waker>]) -> Self {
        let accept_queues = wakers.iter().map(|waker| (ArrayQueue::new(WAITING), Arc::clone(waker)));
        Self { accept_queues: accept_queues.collect(), turn: AtomicUsize::new(0) }
    }

    /// Passes the connection to that worker, or to the next in turn.
    pub fn pass(&self, connection: C, worker: Option<usize>) -> Result<(), (C, Refusal)> {
        let in_turn = || self.turn.fetch_add(1, Ordering::Relaxed) % self.accept_queues.len();
        let Some((queue, waker)) = self.accept_queues.get(worker.unwrap_or_else(in_turn)) else {
            return Err((connection, Refusal::NoSuchWorker));
        };
        queue.push(connection).map_err(|connection| (connection, Refusal::Busy))?;
        waker.wake();
        Ok(())
    }

    pub fn next(&self, worker: usize) -> Option<C> {
        let queue = &self.accept_queues[worker].0;
        if queue.is_empty() { None } else { queue.pop() }
    }
}

impl<C> AcceptQueues<(C, Hello)> {
    /// Passes the connection to the worker that its hello names, if it names one.
    pub fn admit(&self, connection: C, hello: &[u8]) -> Result<(), (C, Refusal)> {
        let hello = match Hello::decode(hello) {
            Ok(hello) => hello,
            Err(refusal) => return Err((connection, refusal)),
        };
        let worker = hello.worker();
        self.pass((connection, hello), worker).map_err(|((connection, _), refusal)| (connection, refusal))
    }
}
