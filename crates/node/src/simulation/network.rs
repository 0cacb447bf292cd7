//! The network and the clock, as the real client sees them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::transport::{AcceptQueue, SharedPipe, SimulatedTransport, dial};
use crate::worker::ShardState;
use nvmerail_client::network::{Dialed, Network};
use nvmerail_net::{Call, ConnectionError};
use nvmerail_proto::wire::{CREDITS, Frame, Timestamp, Welcome, WorkerId};
use nvmerail_server::HandshakeConfig;

pub struct State {
    pub now: Instant,
    /// Empty while the node is down.
    accept_queues: Vec<(HandshakeConfig, AcceptQueue)>,
    pipes: Vec<SharedPipe>,
}

#[derive(Clone)]
pub struct SimulatedNetwork(Arc<Mutex<State>>);

impl SimulatedNetwork {
    pub fn new() -> Self {
        let state = State { now: Instant::now(), accept_queues: Vec::new(), pipes: Vec::new() };
        Self(Arc::new(Mutex::new(state)))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }
}

impl State {
    pub fn listen(&mut self, shard_state: &ShardState, worker: WorkerId) -> SimulatedTransport {
        let handshake = shard_state.handshake(worker, None);
        let accept_queue = AcceptQueue::default();
        self.accept_queues.push((handshake.clone(), Arc::clone(&accept_queue)));
        SimulatedTransport::new(handshake, accept_queue)
    }

    /// Ends a connection. Only the start of what was on its way in each direction arrives.
    fn cut(pipe: &SharedPipe, random: &mut fastrand::Rng) {
        let pipe = &mut *pipe.lock();
        pipe.up.truncate(random.usize(..=pipe.up.len()));
        pipe.down.truncate(random.usize(..=pipe.down.len()));
        pipe.is_cut = true;
    }

    pub fn cut_one(&mut self, random: &mut fastrand::Rng) {
        if !self.pipes.is_empty() {
            Self::cut(&self.pipes.swap_remove(random.usize(..self.pipes.len())), random);
        }
    }

    /// Keeps what one client sends from the node for a while, as a proxy or a paused node would.
    /// The client may see its connection break meanwhile. The node still gets it all.
    pub fn hold_one(&mut self, random: &mut fastrand::Rng) {
        if let Some(pipe) = random.choice(&self.pipes) {
            let pipe = &mut *pipe.lock();
            pipe.held_until = Some(self.now + Duration::from_millis(random.u64(..8000)));
            pipe.is_cut |= !pipe.up.is_empty() && random.bool();
        }
    }

    pub fn shut_down(&mut self, random: &mut fastrand::Rng) {
        self.accept_queues.clear();
        self.pipes.drain(..).for_each(|pipe| Self::cut(&pipe, random));
    }

    /// Flips a bit in a payload that is on its way. Returns whether there was one.
    pub fn garble(&mut self, random: &mut fastrand::Rng) -> bool {
        let payload_len = |bytes: &[u8]| Frame::parse(bytes).unwrap().unwrap().payload_len;
        self.pipes.iter().any(|pipe| {
            let pipe = &mut *pipe.lock();
            let found = pipe.up.iter_mut().chain(&mut pipe.down).find(|bytes| payload_len(bytes) > 0);
            found.is_some_and(|bytes| {
                let at = bytes.len() - 1 - random.usize(..payload_len(bytes));
                bytes[at] ^= 1;
                true
            })
        })
    }
}

impl Network for SimulatedNetwork {
    fn dial(&self, call: &Call) -> Dialed {
        let mut state = self.state();
        let (handshake, accept_queue) =
            state.accept_queues.get(usize::from(call.worker.unwrap_or(0))).ok_or(ConnectionError::Closed)?;
        let (worker, workers, map) =
            (handshake.worker, handshake.workers, handshake.assignment.map.fingerprint());
        let clock = Some(Timestamp::at(handshake.epoch, state.now));
        let welcome = Welcome { worker, workers, credits: CREDITS, shard: 0, is_alone: true, map, clock };
        let (connection, pipe) = dial(handshake, accept_queue, state.now);
        state.pipes.retain(|pipe| !pipe.lock().is_cut);
        state.pipes.push(pipe);
        Ok((connection, welcome))
    }

    fn now(&self) -> Instant {
        self.state().now
    }

    fn run_aside(&self, work: Box<dyn FnOnce() + Send>) {
        work();
    }
}
