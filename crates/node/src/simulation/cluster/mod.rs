//! Several nodes whose slots move and fail over, and whose drives come and go, while clients race and anything may crash or stall.
//!
//! Every history must be linearizable. In a seed with no fault, no operation may fail. In the end every slot must have
//! its planned copies, those must be the same, and nothing may be left behind.

mod etcd;
mod faults;
mod operator;
mod tests;

use std::cell::RefCell;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use slab::Slab;

use self::etcd::{SimulatedEtcd, SimulatedSurroundings};
use self::faults::Faults;
use super::machine::{Hardware, Machine};
use super::medium::{Odds, Presence, RunLog};
use super::network::{SimulatedNetwork, address_of};
use super::run::Tally;
use super::scenario::{MAX_DEPTH, MAX_DRIVES, MAX_NODES, MAX_USERS, Scenario, layout};
use super::workload::{Intent, Kind, LARGEST, Workload};
use crate::cluster::{Candidate, ClusterState, Group, Id, MAX_REPLICAS};
use crate::coordinator::{Coordinator, Settings};
use crate::lifecycle::Seat;
use crate::worker::ShardState;
use nvmerail_client::{Buffer, Client, ErrorKind, Operation, Options};
use nvmerail_proto::config::{Verify, WhenFull};
use nvmerail_proto::limits::{BLOCK, PAGE, narrow};
use nvmerail_proto::slots::{SLOTS, SlotSet};
use nvmerail_proto::wire::Op;
use nvmerail_store::{ShardScan, SortKey};

/// With no more faults, whatever is under way must end within this many steps.
const STEP_LIMIT: u64 = 400_000;

/// What a seed is about.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Theme {
    /// With one copy of each slot.
    Moves,
    Backups,
    /// One long fault after another, in long steps.
    Failovers,
    /// Backups take over too early, so that only leases keep the old primary from serving.
    FalseSuspicions,
    /// The first node's values rot, and nothing else goes wrong.
    Damage,
}

struct Simulator {
    hardware: Vec<Hardware>,
    buffers: Vec<Buffer>,
}

struct Node<'a> {
    machine: Machine<'a>,
    /// `None` while it is down.
    coordinator: Option<Pin<Box<dyn Future<Output = ()>>>>,
    /// It is down or paused until then.
    away_until: Instant,
    paused_at: Option<Instant>,
    boots: usize,
}

struct Run<'a> {
    nodes: Vec<Node<'a>>,
    network: SimulatedNetwork,
    etcd: Rc<RefCell<SimulatedEtcd>>,
    record: Rc<RunLog>,
    users: Vec<(Client, Slab<Intent>)>,
    depth: usize,
    workload: Workload,
    buffers: &'a mut Vec<Buffer>,
    random: fastrand::Rng,
    step_time: Duration,
    /// The copies that it began with.
    replicas: usize,
    settings: Settings,
    faults: Faults,
    next_fault: Instant,
    /// When the last has ended.
    calm_at: Instant,
    /// Whether an operation may fail.
    has_had_faults: bool,
}

/// With room for every key on every drive, so that no move waits for space.
fn scenario(random: &mut fastrand::Rng) -> Scenario {
    let drawn = Scenario::from(random);
    let (keys, largest) = match random.u8(..32) {
        0 => (3, LARGEST),
        1..8 => (12, 2 * BLOCK),
        _ => (random.usize(4..=32), 3 * PAGE),
    };
    let pages = 300 + 2 * (keys + MAX_USERS * MAX_DEPTH / 2) * largest / PAGE;
    Scenario {
        layouts: (0..MAX_DRIVES).map(|_| layout(random.u64(1..3) * pages as u64, 3, 64)).collect(),
        key_lengths: (0..keys).map(|_| random.usize(1..40)).collect(),
        sizes: vec![0, random.usize(..PAGE), random.usize(..=largest), largest],
        when_full: if random.u8(..4) == 0 { WhenFull::Evict } else { WhenFull::Refuse },
        spare_slabs: [0, 1, 8][random.usize(..3)],
        tail: drawn.tail.min(60),
        queue_depth: drawn.queue_depth.max(3),
        io_timeout: Duration::from_secs(3600),
        quota: u64::MAX,
        index_limit: u64::MAX,
        odds: Odds::default(),
        is_shared_from: None,
        ..drawn
    }
}

impl Simulator {
    fn new() -> Self {
        let buffers = Buffer::allocate(MAX_USERS * MAX_DEPTH, LARGEST).unwrap();
        Self { hardware: (0..MAX_NODES).map(|_| Hardware::new()).collect(), buffers }
    }

    fn run(&mut self, seed: u64, theme: Theme) -> Tally {
        self.run_changed(seed, theme, |scenario| match theme {
            Theme::Moves => {}
            Theme::Backups | Theme::FalseSuspicions => scenario.when_full = WhenFull::Refuse,
            Theme::Failovers => {
                (scenario.when_full, scenario.tail, scenario.scrub.rate) = (WhenFull::Refuse, 0, 0);
                scenario.sizes.iter_mut().for_each(|size| *size %= 3 * PAGE);
                scenario.workers = 1 + usize::from(scenario.workers == 3);
            }
            Theme::Damage => (scenario.when_full, scenario.verify) = (WhenFull::Refuse, Verify::Crc),
        })
    }

    fn run_changed(&mut self, seed: u64, theme: Theme, change: impl FnOnce(&mut Scenario)) -> Tally {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut scenario, network, record) =
            (scenario(&mut random), SimulatedNetwork::new(), Rc::<RunLog>::default());
        change(&mut scenario);
        let mut workload = Workload::new(scenario.key_lengths.iter().copied(), scenario.sizes.clone());
        (workload.is_cache, workload.is_cluster) = (scenario.when_full == WhenFull::Evict, true);
        workload.has_expiry = scenario.has_expiry;
        let replicas = if theme == Theme::Moves { 1 } else { random.usize(2..=MAX_REPLICAS) };
        let counts = match theme {
            Theme::Moves => 1..=MAX_NODES - 1,
            Theme::Failovers if random.bool() => MAX_NODES..=MAX_NODES,
            _ => replicas..=MAX_NODES,
        };
        let (count, now) = (random.usize(counts), network.state().now);
        let node = |(number, hardware)| {
            let drives = (number, random.usize(1..=MAX_DRIVES));
            let mut machine = Machine::among_others(
                scenario.clone(),
                random.fork(),
                hardware,
                drives,
                network.clone(),
                Rc::clone(&record),
            );
            machine.clock_speed = [0.96, 1.0, 1.04][random.usize(..3)];
            Node { machine, coordinator: None, away_until: now, paused_at: None, boots: 0 }
        };
        let nodes = self.hardware[..count].iter().enumerate().map(node).collect();
        let etcd = SimulatedEtcd::new(
            ClusterState::new("simulated", Id([1; 16]), replicas, &[]),
            now,
            random.fork(),
        );
        let mut one_in = |odds: u8| random.u8(..odds) == 0;
        let faults = match theme {
            Theme::Moves | Theme::Backups => Faults {
                crashes: one_in(2),
                pauses: one_in(3),
                network: one_in(3),
                etcd: one_in(3),
                drives: one_in(4),
                ..Faults::default()
            },
            Theme::FalseSuspicions => Faults { network: true, false_suspicions: true, ..Faults::default() },
            Theme::Failovers => {
                let (crashes, pauses, etcd, drives) = (!one_in(4), !one_in(4), one_in(4), one_in(8));
                Faults {
                    crashes,
                    pauses,
                    network: !(crashes && pauses && one_in(3)),
                    etcd,
                    drives,
                    are_long: true,
                    false_suspicions: false,
                }
            }
            Theme::Damage => Faults::default(),
        };
        let settings = Settings {
            most_slots_in_a_batch: if theme == Theme::Failovers { SLOTS } else { SLOTS >> random.u8(..3) },
            drive_timeout: Duration::from_secs(1),
            rebuild_after: Duration::from_secs(
                if random.u8(..if theme == Theme::Failovers { 8 } else { 2 }) == 0 { 4 } else { 600 },
            ),
            rate: scenario.move_rate,
        };
        let mut run = Run {
            nodes,
            network,
            etcd: Rc::new(RefCell::new(etcd)),
            record,
            users: Vec::new(),
            depth: scenario.user_depth,
            workload,
            buffers: &mut self.buffers,
            random,
            step_time: Duration::from_millis(if theme == Theme::Failovers { 40 } else { 2 }),
            replicas,
            settings,
            faults: Faults::default(),
            next_fault: now,
            calm_at: now,
            has_had_faults: false,
        };
        run.form_cluster();
        (run.faults, run.has_had_faults) = (faults, !faults.are_off());
        run.users = (0..scenario.users).map(|_| run.new_user()).collect();
        run.etcd.borrow_mut().has_stragglers = faults.etcd;
        match theme {
            Theme::Damage => run.let_values_rot(),
            Theme::Failovers => run.operate(4000),
            _ => run.operate(1500),
        }
        run.settle();
        run.workload.check();
        run.record.tally.take()
    }
}

impl Run<'_> {
    fn now(&self) -> u64 {
        self.record.step.get()
    }

    fn time(&self) -> Instant {
        self.network.state().now
    }

    fn one_in(&mut self, odds: u32) -> bool {
        self.random.u32(..odds) == 0
    }

    fn states(&self) -> impl Iterator<Item = &Arc<ShardState>> {
        self.nodes.iter().filter_map(|node| node.machine.shard_state.as_ref())
    }

    fn new_user(&self) -> (Client, Slab<Intent>) {
        let options = Options::new().timeout(Duration::from_secs(if self.faults.are_off() {
            600
        } else {
            4 * self.replicas as u64
        }));
        let (network, map) = (Arc::new(self.network.clone()), self.etcd.borrow().map.assignment(0));
        (Client::with_map(network, &map, address_of(0), &options).unwrap(), Slab::new())
    }

    /// The first node has all slots, as a lone one that has joined does.
    fn form_cluster(&mut self) {
        for number in 0..self.nodes.len() {
            assert!(self.boot(number, usize::MAX));
        }
        if self.replicas > 1 {
            self.plan(self.replicas);
        }
        self.run_until("the map to be recorded", |run| {
            run.etcd.borrow().map.unsettled().is_empty()
                && run.states().all(|state| {
                    state.routing().kept.is_some()
                        && state.routing().epoch() == Some(run.etcd.borrow().map.epoch)
                })
        });
    }

    /// A node goes by the map on its drives, as if etcd were down, unless they have none.
    fn boot(&mut self, number: usize, ios_until_crash: usize) -> bool {
        let (node, etcd) = (&mut self.nodes[number], &self.etcd);
        let is_cache = node.machine.scenario.when_full == WhenFull::Evict;
        let find_seat = |scan: &ShardScan| {
            let (own, addresses) = (scan.newest()?, vec![address_of(number)]);
            let (id, served) = (Some(Id(own.shard.0)), SlotSet::all());
            let candidate = Candidate {
                id,
                addresses: Some(addresses.clone()),
                served,
                holds_keys: number == 0,
                is_cache,
                has_joined: false,
            };
            let etcd = &mut *etcd.borrow_mut();
            if own.cluster.is_none() {
                etcd.write(etcd.map.changed(|map| map.admit(&format!("n{number}"), &[candidate])).unwrap());
            }
            Some(Seat::in_cluster(
                Seat::stored_map(scan).unwrap_or(etcd.map.clone()),
                number,
                scan,
                addresses,
            ))
        };
        let Some(member) = node.machine.boot_as(ios_until_crash, find_seat) else { return false };
        let world =
            SimulatedSurroundings { node: number, network: self.network.clone(), etcd: Rc::clone(etcd) };
        let mounter = node.machine.mounter.clone().unwrap();
        node.coordinator = Some(Box::pin(Coordinator::new(world, self.settings, mounter, member).run()));
        true
    }

    fn step(&mut self) {
        self.record.step.set(self.now() + 1);
        let now = self.time() + self.step_time;
        self.network.state().now = now;
        self.etcd.borrow_mut().step(now, &self.record);
        for number in 0..self.nodes.len() {
            let node = &mut self.nodes[number];
            match &mut node.coordinator {
                _ if now < node.away_until => {}
                Some(coordinator) => {
                    // A worker may have been paused just after it had read the time.
                    match node.paused_at.take() {
                        Some(before) => {
                            node.machine.workers.iter_mut().for_each(|worker| _ = worker.step(before))
                        }
                        None => node.machine.take_turn(now),
                    }
                    // Once in 6 ms on average.
                    for _ in 0..(self.step_time.as_millis() + self.random.u128(..6)) / 6 {
                        assert!(
                            coordinator.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending()
                        );
                    }
                }
                None => self.restart(number),
            }
        }
        self.inject_fault();
        if self.workload.has_expiry && self.one_in(300) {
            self.network.state().set_wall_clock(self.random.usize(..self.nodes.len()), &mut self.random);
        }
        self.workload.note_wall_times(self.network.state().wall_times(self.nodes.len()));
        (0..self.users.len()).for_each(|user| self.collect(user));
    }

    fn restart(&mut self, number: usize) {
        let has_bad_drives = self.faults.drives;
        for medium in
            self.nodes[number].machine.media.iter().filter(|_| !has_bad_drives || self.random.bool())
        {
            medium.borrow_mut().presence = Presence::Present;
        }
        let ios_until_crash =
            if self.faults.crashes && self.one_in(4) { self.random.usize(1..80) } else { usize::MAX };
        if !self.boot(number, ios_until_crash) {
            self.nodes[number].machine.crash(true);
        }
    }

    /// A value is damaged only while nothing is being written, so its other copies are sound.
    fn let_values_rot(&mut self) {
        for _ in 0..8 {
            (0..300).for_each(|_| self.step_under_load());
            self.finish_operations();
            let state = self.nodes[0].machine.shard_state.clone().unwrap();
            for (name, (_, drive)) in
                self.workload.names().flat_map(|name| state.shard.drives().map(move |drive| (name, drive)))
            {
                let record = drive.index.with(SortKey::of(name), name, |value| {
                    self.random.choice(Vec::from_iter(value.records()))
                });
                let medium = &self.nodes[0].machine.media[drive.name.parse::<usize>().unwrap()];
                record
                    .flatten()
                    .into_iter()
                    .for_each(|record| medium.borrow_mut().spoil(record.extent.start));
            }
        }
        (0..self.nodes[0].machine.shard_state().moves.lock().member.repaired_values)
            .for_each(|_| self.record.count("repaired values"));
    }

    fn step_under_load(&mut self) {
        self.step();
        let user = self.random.usize(..self.users.len());
        if self.users[user].1.len() < self.depth
            && self.one_in(3)
            && let Some(intent) = self.workload.choose(&mut self.random)
        {
            self.submit(user, intent);
        }
    }

    /// During faults, some reads go to any node at all, as those of a client with an old map would.
    fn submit(&mut self, user: usize, intent: Intent) {
        let is_whole_read = matches!(intent.kind, Kind::Get { offset: 0, length: u64::MAX });
        let node = (is_whole_read && !self.faults.are_off() && self.one_in(3))
            .then(|| self.random.usize(..self.nodes.len()));
        let ((client, in_flight), name) =
            (&mut self.users[user], self.workload.names().nth(intent.key).unwrap());
        let operation = match node {
            Some(node) => Operation::at(node, Op::Get, name, 0, self.buffers.pop()).only(intent.condition),
            None => Workload::operation(&intent, name, self.buffers),
        };
        client.submit(operation.tag(in_flight.insert(intent) as u64));
    }

    fn collect(&mut self, user: usize) {
        while let Some(done) = self.users[user].0.poll() {
            let intent = self.users[user].1.remove(narrow(done.tag));
            self.record.count(match self.workload.end(intent, &done) {
                None => "answered operations",
                Some(error) if self.has_had_faults && error.kind() != ErrorKind::Invalid => {
                    "operations that failed in a fault"
                }
                Some(error) => panic!("no fault explains this failure of {intent:?}: {error}"),
            });
            self.buffers.extend(done.buffer);
        }
    }

    fn run_until(&mut self, what: &str, is_reached: impl Fn(&Self) -> bool) {
        let deadline = self.now() + STEP_LIMIT;
        while !is_reached(self) {
            let report = || {
                Vec::from_iter(self.states().map(|state| {
                    (
                        state.move_status(),
                        state.routing().error(),
                        state.moves.lock().member.etcd_error.clone(),
                    )
                }))
            };
            assert!(
                self.now() < deadline,
                "gave up waiting for {what}: {:?}\n{:?}",
                report(),
                self.etcd.borrow().map
            );
            self.step();
        }
    }

    fn finish_operations(&mut self) {
        self.run_until("every operation to end", |run| {
            run.users.iter().all(|(_, in_flight)| in_flight.is_empty())
        });
    }

    fn visit_every_key(&mut self, kind: Kind) {
        for key in 0..self.workload.names().count() {
            self.run_until("a free buffer", |run| run.users[0].1.len() < MAX_DEPTH);
            let intent = self.workload.begin(key, kind);
            self.submit(0, intent);
        }
        self.finish_operations();
    }

    fn check_copies(&self) {
        let (states, map) = (Vec::from_iter(self.states()), &self.etcd.borrow().map);
        for Group { slots, copies, .. } in &map.groups {
            let digests = |&number: &usize| states[number].shard.digests(&SlotSet::of(slots.clone()));
            assert!(
                copies[1..].iter().all(|copy| digests(copy) == digests(&copies[0])),
                "the copies of slots {slots:?} differ"
            );
        }
    }

    fn settle(&mut self) {
        let had_bad_drives = std::mem::take(&mut self.faults).drives;
        self.etcd.borrow_mut().has_stragglers = false;
        (0..self.nodes.len()).filter(|_| had_bad_drives).for_each(|number| self.crash(number));
        self.finish_operations();
        self.run_until("every node to start", |run| {
            run.time() >= run.calm_at
                && run.nodes.iter().all(|node| node.coordinator.is_some() || node.machine.needs_an_operator)
        });
        if self.nodes.iter().any(|node| node.machine.needs_an_operator) {
            // Drives that fail in turn, each while another is being taken out, can end up shutting each other out.
            assert!(had_bad_drives && (self.workload.is_cache || self.replicas > 1), "a node does not start");
            return self.record.count("nodes whose drives shut each other out");
        }
        // Only an operator's word, or another drive, would bring these back.
        let is_lost = |run: &Self| {
            let is_unfit = |&number: &usize| {
                run.nodes[number]
                    .machine
                    .shard_state
                    .as_ref()
                    .is_some_and(|state| !state.routing().is_fit(&state.shard))
            };
            let (map, lacks_a_drive) =
                (&run.etcd.borrow().map, run.states().any(|state| state.shard.mounts().is_err()));
            run.replicas > 1
                && had_bad_drives
                && (lacks_a_drive || map.groups.iter().any(|group| group.copies.iter().all(is_unfit)))
        };
        self.run_until("every move to end", |run| {
            let map = &run.etcd.borrow().map;
            let is_settled = |state: &&Arc<ShardState>| {
                let routing = state.routing();
                routing.epoch() == Some(map.epoch)
                    && routing.kept == Some(map.held_by(routing.assignment.number))
                    && !routing.is_changing()
                    && !routing.drives.is_resizing()
                    && routing.error().is_none()
                    && state.moves.lock().purged == routing.number
                    && state.with_feed(|feed| feed.permit(state.clock.now())).slots == routing.served
            };
            run.now() % 16 == 0
                && (is_lost(run)
                    || map.unsettled().is_empty()
                        && run.states().filter(is_settled).count() == run.nodes.len())
        });
        if is_lost(self) {
            self.users = vec![self.new_user()];
            self.visit_every_key(Kind::Get { offset: 0, length: u64::MAX });
            return self.record.count("shards that wait for an operator");
        }
        for (number, state) in self.states().enumerate() {
            let stored: u64 = state.shard.status().iter().map(|drive| drive.keys).sum();
            assert_eq!(
                state.shard.key_count(&self.etcd.borrow().map.held_by(number)),
                Ok(stored),
                "keys of other shards are left"
            );
        }
        (self.users, self.has_had_faults) = (vec![self.new_user()], false);
        self.visit_every_key(Kind::Get { offset: 0, length: u64::MAX });
        // The copies differ while a key expires.
        self.run_until("the keys to expire", |run| {
            run.states()
                .flat_map(|state| state.shard.drives())
                .all(|(_, drive)| drive.usage().expiring_keys == 0)
        });
        self.check_copies();
        self.visit_every_key(Kind::Delete);
        self.run_until("all space to come back", |run| {
            run.states()
                .flat_map(|state| state.shard.status())
                .all(|drive| drive.keys == 0 && drive.free_bytes == drive.capacity_bytes)
        });
    }
}
