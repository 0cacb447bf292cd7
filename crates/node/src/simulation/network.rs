//! The network and the clock, as the real client sees them.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::scenario::MAX_NODES;
use super::transport::{AcceptQueue, Pipe, SharedPipe, SimulatedTransport, dial};
use crate::worker::{LeaseClock, ShardState, WallClock};
use nvmerail_client::network::{Dialed, Network};
use nvmerail_net::{Call, ConnectionError};
use nvmerail_proto::config::{Address, Scheme, ShardAssignment};
use nvmerail_proto::limits::narrow;
use nvmerail_proto::wire::{CREDITS, Frame, Timestamp, Welcome, WorkerId};
use nvmerail_server::{HandshakeConfig, Secrets};

/// The node of a simulation that has only one.
pub const ONLY_NODE: usize = 0;

pub fn address_of(node: usize) -> Address {
    Address::new(Scheme::Tcp, ([192, 0, 2, 1], narrow(1 + node)).into())
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Party {
    Node(usize),
    Clients,
    Etcd,
}

struct Listener {
    node: usize,
    shard_state: Weak<ShardState>,
    handshake: HandshakeConfig,
    accept_queue: AcceptQueue,
}

pub struct State {
    pub now: Instant,
    began: Instant,
    /// By node: how far its wall clock is from the time since the start.
    wall_offsets: [Duration; MAX_NODES],
    /// The highest that a wall clock showed when it was set.
    wall_peak: Duration,
    /// From whom nothing reaches whom, and until when.
    partitions: Vec<(Party, Party, Instant)>,
    /// One for each worker that is up.
    listeners: Vec<Listener>,
    pipes: Vec<SharedPipe>,
}

#[derive(Clone)]
pub struct SimulatedNetwork {
    state: Arc<Mutex<State>>,
    /// The node that dials through it, or `None` for a client.
    origin: Option<usize>,
}

impl SimulatedNetwork {
    pub fn new() -> Self {
        let now = Instant::now();
        let state = State {
            now,
            began: now,
            wall_offsets: [Duration::from_secs(1 << 30); MAX_NODES],
            wall_peak: Duration::ZERO,
            partitions: Vec::new(),
            listeners: Vec::new(),
            pipes: Vec::new(),
        };
        Self { state: Arc::new(Mutex::new(state)), origin: None }
    }

    pub fn seen_from(&self, node: usize) -> Self {
        Self { origin: Some(node), ..self.clone() }
    }

    /// For a node whose clock runs `speed` times as fast as it should.
    pub fn lease_clock(&self, speed: f64) -> LeaseClock {
        let state = Arc::downgrade(&self.state);
        LeaseClock(Arc::new(move || {
            let state = state.upgrade().expect("the network outlives its nodes");
            let state = state.lock();
            (state.now - state.began).mul_f64(speed) + Duration::from_secs(1000)
        }))
    }

    pub fn wall_clock(&self, node: usize) -> WallClock {
        let state = Arc::downgrade(&self.state);
        WallClock(Arc::new(move || {
            state.upgrade().expect("the network outlives its nodes").lock().wall_time(node)
        }))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }
}

impl State {
    fn wall_time(&self, node: usize) -> Duration {
        self.now - self.began + self.wall_offsets[node]
    }

    /// The lowest of the first so many nodes, and the highest that any has shown, in milliseconds.
    pub fn wall_times(&self, nodes: usize) -> (u64, u64) {
        let times = (0..nodes).map(|node| narrow(self.wall_time(node).as_millis()));
        times.fold((u64::MAX, narrow(self.wall_peak.as_millis())), |(low, high), time| {
            (low.min(time), high.max(time))
        })
    }

    /// Up to two seconds back, or one forward.
    pub fn set_wall_clock(&mut self, node: usize, random: &mut fastrand::Rng) {
        self.wall_peak = self.wall_peak.max(self.wall_time(node));
        self.wall_offsets[node] = Duration::from_millis(((1 << 30) - 2) * 1000 + random.u64(..3000));
    }

    pub fn listen(
        &mut self,
        node: usize,
        shard_state: &Arc<ShardState>,
        worker: WorkerId,
    ) -> SimulatedTransport {
        let (handshake, accept_queue) =
            (shard_state.handshake(worker, Secrets::default()), AcceptQueue::default());
        let transport = SimulatedTransport::new(handshake.clone(), Arc::clone(&accept_queue));
        self.listeners.push(Listener {
            node,
            shard_state: Arc::downgrade(shard_state),
            handshake,
            accept_queue,
        });
        transport
    }

    /// In either direction, since a request needs both.
    pub fn are_parted(&self, one: Party, other: Party) -> bool {
        self.partitions
            .iter()
            .any(|&(from, to, until)| self.now < until && [(one, other), (other, one)].contains(&(from, to)))
    }

    /// In one direction. What is sent meanwhile arrives afterwards.
    pub fn part(&mut self, from: Party, to: Party, time: Duration) {
        let (now, until) = (self.now, self.now + time);
        self.partitions.retain(|&(_, _, until)| now < until);
        self.partitions.push((from, to, until));
        for mut pipe in self.pipes.iter().map(|pipe| pipe.lock()) {
            let ends = (pipe.origin.map_or(Party::Clients, Party::Node), Party::Node(pipe.node));
            if ends == (from, to) {
                pipe.held_until = pipe.held_until.max(Some(until));
            } else if ends == (to, from) {
                pipe.mute_until = pipe.mute_until.max(Some(until));
            }
        }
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

    pub fn shut_down(&mut self, node: usize, random: &mut fastrand::Rng) {
        self.listeners.retain(|listener| listener.node != node);
        let is_its = |pipe: &Pipe| pipe.node == node || pipe.origin == Some(node);
        self.pipes.extract_if(.., |pipe| is_its(&pipe.lock())).for_each(|pipe| Self::cut(&pipe, random));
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
        let (mut state, node) = (self.state(), usize::from(call.address.port()) - 1);
        if state.are_parted(self.origin.map_or(Party::Clients, Party::Node), Party::Node(node)) {
            return Err(ConnectionError::TimedOut);
        }
        let mut listeners = state.listeners.iter().filter(|listener| listener.node == node);
        let Listener { shard_state, handshake, accept_queue, .. } =
            listeners.nth(call.worker.unwrap_or(0).into()).ok_or(ConnectionError::Closed)?;
        let ShardAssignment { map, number: shard, version } =
            shard_state.upgrade().unwrap().routing().assignment.clone();
        let (worker, workers, clock) =
            (handshake.worker, handshake.workers, Some(Timestamp::at(handshake.epoch, state.now)));
        let welcome = Welcome {
            worker,
            workers,
            credits: CREDITS,
            shard,
            is_alone: version.is_none(),
            map: map.fingerprint(),
            version,
            clock,
        };
        let (connection, pipe) = dial(handshake, accept_queue, state.now);
        pipe.lock().node = node;
        pipe.lock().origin = self.origin;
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
