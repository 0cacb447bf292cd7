//! The network and the clock, as the real client sees them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use crate::simulation::transport::{Door, SharedPipe, SimulatedTransport, dial};
use crate::worker::Team;
use nvmerail_client::network::{Dialed, Network};
use nvmerail_net::{Call, LinkError};
use nvmerail_proto::config::Seat;
use nvmerail_proto::wire::{CREDITS, Frame, Timestamp, Welcome};
use nvmerail_server::Gate;

pub struct State {
    pub now: Instant,
    /// Empty while the node is down.
    doors: Vec<(Gate, Door)>,
    pipes: Vec<SharedPipe>,
}

#[derive(Clone)]
pub struct SimulatedNetwork(Arc<Mutex<State>>);

impl SimulatedNetwork {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(State { now: Instant::now(), doors: Vec::new(), pipes: Vec::new() })))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }
}

impl State {
    pub fn listen(&mut self, team: &Team, worker: usize) -> SimulatedTransport {
        let (workers, quota) = (team.quotas().count(), Arc::clone(team.quota(worker)));
        let gate = Gate { token: None, worker, workers, seat: Seat::alone(), quota, epoch: team.epoch };
        let door = Door::default();
        self.doors.push((gate.clone(), Arc::clone(&door)));
        SimulatedTransport::new(gate, door)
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
        self.doors.clear();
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
        let (gate, door) = state.doors.get(usize::from(call.worker.unwrap_or(0))).ok_or(LinkError::Closed)?;
        let (worker, workers, map) = (gate.worker, gate.workers, gate.seat.map.fingerprint());
        let clock = Some(Timestamp::at(gate.epoch, state.now));
        let welcome = Welcome { worker, workers, credits: CREDITS, shard: 0, is_alone: true, map, clock };
        let (link, pipe) = dial(gate, door, state.now);
        state.pipes.retain(|pipe| !pipe.lock().is_cut);
        state.pipes.push(pipe);
        Ok((link, welcome))
    }

    fn now(&self) -> Instant {
        self.state().now
    }

    fn run_aside(&self, work: Box<dyn FnOnce() + Send>) {
        work();
    }
}
