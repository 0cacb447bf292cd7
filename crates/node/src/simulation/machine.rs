//! A simulated node: real workers and a real store, on simulated drives, that boots and crashes.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::device::{Media, SimulatedDevice, SimulatedDisks};
use super::medium::{Medium, Presence, RunLog};
use super::network::{ONLY_NODE, SimulatedNetwork, address_of};
use super::redis_transport::RedisListener;
use super::scenario::{MAX_DRIVES, MAX_WORKERS, Scenario};
use crate::coordinator::Member;
use crate::lifecycle::{Mounter, Seat};
use crate::worker::{LearnerConfig, Parts, PeerConfig, ShardState, Worker, min_arena};
use nvmerail_client::{Client, Operation, Options};
use nvmerail_device::DriveId;
use nvmerail_proto::config::{Pages, ShardAssignment};
use nvmerail_proto::limits::MAX_RECORD;
use nvmerail_proto::stats::DriveState;
use nvmerail_server::Transport;
use nvmerail_store::{Absent, Disks, ShardScan, plan_shard};
use nvmerail_sys::host::wake::Waker;
use nvmerail_sys::memory::{Arena, Buf, Region};

const MAX_SPARE_SLABS: usize = 16;

/// What is slow to make, and so serves one seed after another.
pub struct Hardware {
    arenas: Vec<Arena>,
    wakers: Vec<Arc<Waker>>,
}

impl Hardware {
    pub fn new() -> Self {
        Self::with_spare_slabs(MAX_SPARE_SLABS)
    }

    pub fn with_spare_slabs(spare: usize) -> Self {
        let size = min_arena(MAX_DRIVES) + spare * MAX_RECORD;
        let arena = |_| Arena::new(Region::map(size, Pages::Auto, None, &mut Vec::new()).unwrap());
        let wakers = (0..MAX_WORKERS).map(|_| Arc::new(Waker::new().unwrap()));
        Self { arenas: (0..MAX_WORKERS).map(arena).collect(), wakers: wakers.collect() }
    }

    pub fn free_bytes(&self) -> usize {
        self.arenas.iter().map(Arena::free_bytes).sum()
    }
}

pub struct Machine<'a> {
    pub scenario: Scenario,
    pub record: Rc<RunLog>,
    pub media: Media,
    pub network: SimulatedNetwork,
    pub random: fastrand::Rng,
    pub workers: Vec<Worker>,
    pub shard_state: Option<Arc<ShardState>>,
    pub mounter: Option<Arc<Mounter>>,
    /// Whether its last start was refused although every drive was there.
    pub needs_an_operator: bool,
    pub clock_speed: f64,
    pub redis: Option<RedisListener>,
    node: usize,
    hardware: &'a Hardware,
    /// Makes each arena as small as the scenario says.
    _withheld: Vec<Buf>,
    /// Of each arena, when its worker had just started.
    idle_free_bytes: Vec<usize>,
}

impl<'a> Machine<'a> {
    /// The drives are formatted and sound.
    pub fn new(scenario: Scenario, random: fastrand::Rng, hardware: &'a Hardware) -> Self {
        let drives = scenario.layouts.len();
        Self::among_others(
            scenario,
            random,
            hardware,
            (ONLY_NODE, drives),
            SimulatedNetwork::new(),
            Rc::default(),
        )
    }

    /// Only its first `drives` are formatted.
    pub fn among_others(
        scenario: Scenario,
        mut random: fastrand::Rng,
        hardware: &'a Hardware,
        (node, drives): (usize, usize),
        network: SimulatedNetwork,
        record: Rc<RunLog>,
    ) -> Self {
        let medium = |&layout| RefCell::new(Medium::new(layout, random.fork(), Rc::clone(&record)));
        let media: Media = Rc::new(scenario.layouts.iter().map(medium).collect());
        media.iter().for_each(|medium| medium.borrow_mut().has_volatile_cache = scenario.has_volatile_cache);
        let mut superblocks = plan_shard(&scenario.layouts[..drives], || random.u128(..).to_le_bytes());
        // An empty drive of format 1 differs only in that number.
        superblocks.iter_mut().for_each(|own| own.version = random.u32(1..=own.version));
        let mut disks =
            SimulatedDisks { media: Rc::clone(&media), random: random.fork(), ios_until_crash: usize::MAX };
        let formatted = disks.on_each((0..).map(DriveId).zip(superblocks).collect(), |disk, own| {
            nvmerail_store::format(disk, &own)
        });
        assert!(formatted.unwrap().iter().all(|(_, outcome)| outcome.is_ok()));

        let slabs = min_arena(media.len().div_ceil(scenario.workers)) / MAX_RECORD + scenario.spare_slabs;
        let mut withheld = Vec::new();
        for arena in &hardware.arenas[..scenario.workers] {
            let mut all: Vec<_> = std::iter::from_fn(|| arena.take(MAX_RECORD)).collect();
            assert_eq!(all.len(), arena.region().size() / MAX_RECORD, "a buffer was leaked");
            withheld.extend(all.drain(slabs..));
            // A read that moves nothing shows what was there, which must not depend on other seeds.
            all.iter_mut().for_each(|buf| buf.fill(0));
        }
        Self {
            scenario,
            record,
            media,
            network,
            node,
            mounter: None,
            needs_an_operator: false,
            clock_speed: 1.0,
            redis: None,
            random,
            workers: Vec::new(),
            shard_state: None,
            hardware,
            _withheld: withheld,
            idle_free_bytes: Vec::new(),
        }
    }

    /// Recovers the drives, in at most `ios_until_crash` I/Os. Returns whether the node is up.
    pub fn boot(&mut self, ios_until_crash: usize) -> bool {
        let is_up = self.boot_as(ios_until_crash, |_| Some(Seat::alone(ShardAssignment::alone()))).is_some();
        let drives = self.shard_state.iter().flat_map(|shard_state| shard_state.shard.status());
        for drive in drives.filter(|drive| drive.error.is_some()) {
            assert!(self.media[drive.position].borrow().troubled_until == u64::MAX, "{drive:?}");
        }
        is_up
    }

    /// The same for a node that `find_seat` gives its place. If it is up, returns what its coordinator needs.
    pub fn boot_as(
        &mut self,
        ios_until_crash: usize,
        find_seat: impl FnOnce(&ShardScan) -> Option<Seat>,
    ) -> Option<Option<Member>> {
        let (mut absent, now) = (Vec::new(), self.record.step.get());
        for (index, medium) in self.media.iter().enumerate() {
            let mut medium = medium.borrow_mut();
            medium.is_in_checkpoint = false;
            medium.needs_an_owner_page = self.scenario.is_shared_from.is_some_and(|step| now >= step);
            if medium.presence == Presence::Present {
                medium.troubled_until = medium.troubled_until.min(now);
            } else {
                absent.push(Absent {
                    drive: DriveId(index),
                    position: None,
                    state: DriveState::Missing,
                    reason: String::new(),
                });
            }
        }
        let mut disks =
            SimulatedDisks { media: Rc::clone(&self.media), random: self.random.fork(), ios_until_crash };
        let names = (0..self.media.len()).map(|index| index.to_string()).collect();
        let has_all_drives = absent.is_empty();
        let scan = match ShardScan::take(&mut disks, names, absent) {
            _ if disks.ios_until_crash == 0 => return None,
            // A drive that was taken out is there, and the one that has its position is not.
            Err(refusal) if refusal.0.contains("was replaced") => {
                self.needs_an_operator = has_all_drives;
                return None;
            }
            scan => scan.unwrap(),
        };
        let seat = find_seat(&scan)?;
        let mounted = scan.mount(&mut disks, (&seat.slots, seat.cluster), self.scenario.when_full);
        let (shard, members, mut journals) = Some(mounted).filter(|_| disks.ios_until_crash > 0)?.unwrap();
        if shard.has_no_drive() {
            return None;
        }
        let routing = seat.routing(&shard, &members, self.scenario.when_full);
        let peers =
            PeerConfig { network: Arc::new(self.network.seen_from(self.node)), options: Options::new() };

        let Scenario { workers, verify, io_timeout, scrub, deallocate, queue_depth: depth, tail, .. } =
            self.scenario;
        let shard_state = Arc::new(ShardState::new(
            shard,
            routing,
            self.scenario.when_full,
            &self.hardware.wakers[..workers],
            Box::new(|| unreachable!()),
            (
                self.network.state().now,
                self.network.lease_clock(self.clock_speed),
                self.network.wall_clock(self.node),
            ),
        ));
        shard_state.quotas().for_each(|quota| quota.set_limit(self.scenario.quota));
        (0..self.media.len())
            .for_each(|position| shard_state.shard.limit_index(position, self.scenario.index_limit));
        for (worker, arena) in shard_state.workers().zip(self.hardware.arenas.iter().cloned()) {
            let (media, record, random) =
                (Rc::clone(&self.media), Rc::clone(&self.record), self.random.fork());
            let mut transports: Vec<Box<dyn Transport>> =
                vec![Box::new(self.network.state().listen(self.node, &shard_state, worker))];
            transports.extend(self.redis.as_ref().map(|listener| listener.transport(worker)));
            self.workers.push(Worker::new(Parts {
                worker,
                shard_state: Arc::clone(&shard_state),
                verify,
                io_timeout,
                scrub,
                deallocate,
                learner: LearnerConfig { rate: self.scenario.move_rate, peers: peers.clone() },
                times_stages: false,
                slow_request: Duration::from_millis(100),
                // The default, and then limits that the small values of most seeds reach too.
                per_drive: [8 << 20, 256 << 10, 16 << 10][worker.0],
                writes_beside_reads: [2 << 20, 0, 0][worker.0],
                arena,
                device: Box::new(SimulatedDevice { media, record, random, depth, tail, pending: Vec::new() }),
                transports,
                journals: journals
                    .extract_if(.., |(drive, _)| shard_state.owner_of(*drive) == worker)
                    .collect(),
            }));
        }
        self.idle_free_bytes = self.hardware.arenas.iter().map(Arena::free_bytes).collect();
        self.mounter = Mounter::new(&shard_state).map(Arc::new);
        (self.shard_state, self.needs_an_operator) = (Some(shard_state), false);
        Some(seat.member)
    }

    /// Kills the process. The drives keep their caches unless `cuts_power`.
    pub fn crash(&mut self, cuts_power: bool) {
        self.count_crash_conditions();
        self.workers.clear();
        (self.shard_state, self.mounter) = (None, None);
        self.network.state().shut_down(self.node, &mut self.random);
        self.record.count("crashes");
        if self.media.iter().any(|medium| medium.borrow().is_in_checkpoint) {
            self.record.count("crashes during a checkpoint");
        }
        if cuts_power && self.media.iter().filter(|medium| medium.borrow_mut().cut_power()).count() > 0 {
            self.record.count("power cuts with unflushed writes");
        }
    }

    fn count_crash_conditions(&self) {
        let Some(shard_state) = &self.shard_state else { return };
        if shard_state.shard.status().iter().any(|drive| drive.evictions > 0) {
            self.record.count("crashes after evictions");
        }
        if shard_state.shard.status().iter().any(|drive| drive.expirations > 0) {
            self.record.count("crashes after keys expired");
        }
        if shard_state.workers().any(|worker| shard_state.counters(worker).deallocation_waits.get() > 0) {
            self.record.count("crashes after writes waited for a deallocation");
        }
        if shard_state.workers().any(|worker| shard_state.counters(worker).late_writes.get() > 0) {
            self.record.count("crashes after late writes");
        }
        if self.hardware.arenas.iter().any(Arena::has_spilled) {
            self.record.count("crashes while buffers were spilled");
        }
        if shard_state.shard.drives().any(|(_, drive)| drive.has_space_waiters()) {
            self.record.count("crashes while writes waited for evictions");
        }
    }

    /// Moves the clock on, and gives one worker a turn.
    pub fn step(&mut self) {
        self.record.step.set(self.record.step.get() + 1);
        let now = self.network.state().now + self.scenario.step_time;
        self.network.state().now = now;
        self.take_turn(now);
    }

    pub fn take_turn(&mut self, now: Instant) {
        let turn = self.random.usize(..self.workers.len());
        self.workers[turn].step(now);
    }

    pub fn connect(&self, timeout: Duration) -> Client {
        let (network, address) = (Arc::new(self.network.clone()), address_of(self.node));
        Client::connect_over(network, address, &Options::new().timeout(timeout)).unwrap()
    }

    /// Steps until the operation has succeeded.
    pub fn finish(&mut self, client: &mut Client, operation: Operation<'_>) {
        client.submit(operation);
        let done = (0..100_000).find_map(|_| {
            self.step();
            client.poll()
        });
        done.unwrap().result.unwrap();
    }

    pub fn shard_state(&self) -> &ShardState {
        self.shard_state.as_ref().expect("the node is up")
    }

    pub fn has_all_buffers_back(&self) -> bool {
        self.hardware
            .arenas
            .iter()
            .zip(&self.idle_free_bytes)
            .all(|(arena, &idle)| arena.free_bytes() >= idle && !arena.has_spilled())
    }
}
