//! Several nodes whose slots move and whose drives come and go, while clients race and anything may crash or stall.
//!
//! Every history must be linearizable. In a seed with no fault, no operation may fail. In the end every move must
//! finish, and leave nothing behind.

use std::cell::RefCell;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Duration;

use slab::Slab;

use super::device::SimulatedDisk;
use super::etcd::{SimulatedEtcd, SimulatedSurroundings};
use super::machine::{Hardware, Machine};
use super::medium::{Odds, Presence, RunLog};
use super::network::{SimulatedNetwork, address_of};
use super::remount::Arriving;
use super::run::Tally;
use super::scenario::{MAX_DEPTH, MAX_DRIVES, MAX_USERS, Scenario, layout};
use super::workload::{Intent, Kind, LARGEST, Workload};
use crate::cluster::{Candidate, ClusterState, Goal, Id, Load};
use crate::coordinator::{Coordinator, Settings};
use crate::lifecycle::{Cause, Mounter, Seat};
use crate::worker::{RESIZE, ShardState, Stage};
use nvmerail_client::{Buffer, Client, ErrorKind, Operation, Options};
use nvmerail_device::DriveId;
use nvmerail_proto::config::WhenFull;
use nvmerail_proto::limits::{BLOCK, PAGE, narrow};
use nvmerail_proto::slots::{SLOTS, SlotSet};
use nvmerail_store::ShardScan;

const MAX_NODES: usize = 3;
const SHUT_OUT: &str = "caches whose drives shut each other out";
const STEP: Duration = Duration::from_millis(2);
/// With no more faults, whatever is under way must end within this many steps.
const STEP_LIMIT: u64 = 400_000;

struct Simulator {
    hardware: Vec<Hardware>,
    buffers: Vec<Buffer>,
}

struct Node<'a> {
    machine: Machine<'a>,
    /// `None` while it is down.
    coordinator: Option<Pin<Box<dyn Future<Output = ()>>>>,
    down_until: u64,
    boots: usize,
}

/// Each is off in most seeds, so that none hides the others.
#[derive(Clone, Copy, Default, PartialEq)]
struct Faults {
    crashes: bool,
    network: bool,
    etcd: bool,
    drives: bool,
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
    settings: Settings,
    faults: Faults,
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

    fn run(&mut self, seed: u64) -> Tally {
        self.run_changed(seed, |_| {})
    }

    fn run_changed(&mut self, seed: u64, change: impl FnOnce(&mut Scenario)) -> Tally {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut scenario, network, record) =
            (scenario(&mut random), SimulatedNetwork::new(), Rc::<RunLog>::default());
        change(&mut scenario);
        let mut workload = Workload::new(scenario.key_lengths.iter().copied(), scenario.sizes.clone());
        (workload.is_cache, workload.lists_by_slot) = (scenario.when_full == WhenFull::Evict, true);
        let count = random.usize(1..=MAX_NODES);
        let node = |(number, hardware)| {
            let drives = (number, random.usize(1..=MAX_DRIVES));
            let machine = Machine::among_others(
                scenario.clone(),
                random.fork(),
                hardware,
                drives,
                network.clone(),
                Rc::clone(&record),
            );
            Node { machine, coordinator: None, down_until: 0, boots: 0 }
        };
        let nodes = self.hardware[..count].iter().enumerate().map(node).collect();
        let etcd = SimulatedEtcd::new(
            ClusterState::new("simulated", Id([1; 16]), &[]),
            network.state().now,
            random.fork(),
        );
        let mut one_in = |odds: u8| random.u8(..odds) == 0;
        let faults = Faults { crashes: one_in(2), network: one_in(3), etcd: one_in(3), drives: one_in(4) };
        let settings = Settings {
            most_slots_in_a_batch: SLOTS >> random.u8(..3),
            drive_timeout: Duration::from_secs(1),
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
            settings,
            faults: Faults::default(),
            has_had_faults: false,
        };
        run.form_cluster();
        run.users = (0..scenario.users).map(|_| run.new_user()).collect();
        (run.faults, run.has_had_faults) = (faults, faults != Faults::default());
        run.etcd.borrow_mut().has_stragglers = faults.etcd;
        run.operate();
        run.settle();
        run.workload.check();
        run.record.tally.take()
    }
}

impl Run<'_> {
    fn now(&self) -> u64 {
        self.record.step.get()
    }

    fn one_in(&mut self, odds: u32) -> bool {
        self.random.u32(..odds) == 0
    }

    fn states(&self) -> impl Iterator<Item = &Arc<ShardState>> {
        self.nodes.iter().filter_map(|node| node.machine.shard_state.as_ref())
    }

    fn new_user(&self) -> (Client, Slab<Intent>) {
        let options = Options::new().timeout(Duration::from_secs(if self.faults == Faults::default() {
            600
        } else {
            4
        }));
        let (network, map) = (Arc::new(self.network.clone()), self.etcd.borrow().map.assignment(0));
        (Client::with_map(network, &map, address_of(0), &options).unwrap(), Slab::new())
    }

    /// The first node has all slots, as a lone one that has joined does.
    fn form_cluster(&mut self) {
        for number in 0..self.nodes.len() {
            assert!(self.boot(number, usize::MAX));
        }
        self.run_until("the map to be recorded", |run| {
            run.states().all(|state| {
                state.routing().kept.is_some() && state.routing().epoch() == Some(run.etcd.borrow().map.epoch)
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

    fn crash(&mut self, number: usize) {
        let node = &mut self.nodes[number];
        let Some(state) = node.machine.shard_state.clone() else { return };
        let stage =
            state.moves.lock().feed.offer.as_ref().map(|offer| (offer.batch.move_id == RESIZE, offer.stage));
        self.record.count(match stage {
            None if state.routing().sources.is_empty() => "crashes outside a move",
            None => "crashes of a learner",
            Some((true, Stage::Open)) => "crashes while drives copied",
            Some((true, Stage::Paused)) => "crashes while a resize paused",
            Some((true, _)) => "crashes while drives switched",
            Some((false, Stage::Open)) => "crashes of a source while it was copied",
            Some((false, Stage::Paused)) => "crashes of a source while it paused",
            Some((false, Stage::Level)) => "crashes of a source while it gave slots up",
            Some((false, _)) => "crashes of a source after the swap",
        });
        (node.coordinator, node.boots) = (None, node.boots + 1);
        node.machine.crash(self.random.u8(..4) > 0);
        node.down_until = self.record.step.get() + (1 << self.random.u8(..11));
    }

    fn step(&mut self) {
        self.record.step.set(self.now() + 1);
        let now = self.network.state().now + STEP;
        self.network.state().now = now;
        self.etcd.borrow_mut().step(now, &self.record);
        for number in 0..self.nodes.len() {
            let node = &mut self.nodes[number];
            if let Some(coordinator) = &mut node.coordinator {
                node.machine.take_turn(now);
                if self.random.u8(..3) == 0 {
                    assert!(coordinator.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
                }
            } else if self.record.step.get() >= node.down_until {
                self.restart(number);
            }
        }
        self.inject_fault();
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

    /// Faults come more often while slots are paused, since that is when the steps of a move follow fastest.
    fn inject_fault(&mut self) {
        let is_paused = self.states().any(|state| state.routing().paused().is_some());
        if !self.one_in(if is_paused { 60 } else { 200 }) {
            return;
        }
        let (number, time) =
            (self.random.usize(..self.nodes.len()), Duration::from_millis(1 << self.random.u8(4..13)));
        match self.random.u8(..12) {
            0..3 if self.faults.crashes => self.crash(number),
            3 if self.faults.network => self.network.state().cut_one(&mut self.random),
            4 if self.faults.network => self.network.state().hold_one(&mut self.random),
            5 if self.faults.network => {
                self.network.state().cut_off(number, time);
                self.record.count("partitions");
            }
            6 if self.faults.network => _ = self.network.state().garble(&mut self.random),
            7 | 8 if self.faults.etcd => {
                self.etcd.borrow_mut().stalled_until = self.network.state().now + time;
                self.record.count("stalls of etcd");
            }
            9 if self.faults.drives => {
                let mut medium =
                    self.nodes[number].machine.media[self.random.usize(..MAX_DRIVES)].borrow_mut();
                medium.presence = Presence::Gone;
                medium.trouble("pulled drives");
            }
            _ => {}
        }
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

    fn submit(&mut self, user: usize, intent: Intent) {
        let ((client, in_flight), name) =
            (&mut self.users[user], self.workload.names().nth(intent.key).unwrap());
        client.submit(Workload::operation(&intent, name, self.buffers).tag(in_flight.insert(intent) as u64));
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

    /// What an operator might do, whether or not the last order has been carried out.
    fn operate(&mut self) {
        for _ in 0..self.random.usize(2..8) {
            (0..self.random.u64(..1500)).for_each(|_| self.step_under_load());
            let (number, medium) = (self.random.usize(..self.nodes.len()), self.random.usize(..MAX_DRIVES));
            if self.nodes.len() > 1 && self.random.bool() {
                self.plan_moves()
            } else {
                self.change_drive(number, medium)
            }
            while self.faults.drives && !self.one_in(4) {
                (0..self.random.u64(..400)).for_each(|_| self.step_under_load());
                let (number, medium) =
                    (self.random.usize(..self.nodes.len()), self.random.usize(..MAX_DRIVES));
                self.change_drive(number, medium);
            }
        }
        (0..self.random.u64(..3000)).for_each(|_| self.step_under_load());
    }

    fn plan_moves(&mut self) {
        let load = |_| Ok(Load { capacity: self.random.u64(1..4), ..Load::default() });
        let loads = (0..self.nodes.len()).map(load).enumerate().collect();
        let (draining, drops) =
            (self.random.usize(..=self.nodes.len()), self.workload.is_cache && self.one_in(3));
        let etcd = &mut *self.etcd.borrow_mut();
        self.record.count(if etcd.map.moves.is_empty() { "plans" } else { "plans that replaced others" });
        let next = etcd.map.changed(|map| {
            map.shards
                .iter_mut()
                .enumerate()
                .for_each(|(number, shard)| shard.is_draining = number == draining);
            map.plan(Goal::Balance, drops, &loads)
        });
        etcd.write(next.unwrap());
    }

    /// Removes the drive if it serves, and otherwise brings it back or adds it. The node may crash meanwhile.
    fn change_drive(&mut self, number: usize, medium: usize) {
        let Node { machine, boots, .. } = &self.nodes[number];
        let Some(mounter) = machine.mounter.clone() else { return };
        let (media, boots, shard) = (Rc::clone(&machine.media), *boots, &mounter.shard_state.shard);
        let serving =
            shard.drives().find(|(_, drive)| drive.name == medium.to_string() && !drive.has_failed());
        let ios_until_crash =
            if self.faults.crashes && self.one_in(4) { self.random.usize(1..40) } else { usize::MAX };
        let (random, drops) = (self.random.fork(), self.workload.is_cache && self.one_in(3));
        let pause = &mut || {
            self.step_under_load();
            if self.nodes[number].boots == boots { Ok(()) } else { Err(Cause::Stopping) }
        };
        mounter.shard_state.moves.lock().resize_drops = drops;
        let (what, outcome) = match serving {
            Some((_, drive)) => {
                ("removals of drives", mounter.begin_removal(drive.superblock.position, pause))
            }
            None => {
                if std::mem::replace(&mut media[medium].borrow_mut().presence, Presence::Present)
                    == Presence::Gone
                {
                    media[medium].borrow_mut().cut_power();
                }
                let disk = SimulatedDisk { media, id: DriveId(medium), ios_until_crash };
                let mut drive =
                    Arriving { disk, shard_state: Arc::clone(&mounter.shard_state), random, pause };
                let changed = bring_in(&mounter, &mut drive);
                if drive.disk.ios_until_crash == 0 {
                    self.crash(number);
                }
                changed
            }
        };
        self.record.count(if outcome.is_ok() {
            what
        } else {
            "changes of drives that were refused or cut short"
        });
    }

    fn run_until(&mut self, what: &str, is_reached: impl Fn(&Self) -> bool) {
        let deadline = self.now() + STEP_LIMIT;
        while !is_reached(self) {
            let report = || {
                Vec::from_iter(self.states().map(|state| {
                    (state.move_status(), state.routing().error(), state.moves.lock().etcd_error.clone())
                }))
            };
            assert!(self.now() < deadline, "gave up waiting for {what}: {:#?}", report());
            self.step();
        }
    }

    fn finish_operations(&mut self) {
        self.run_until("every operation to end", |run| {
            run.users.iter().all(|(_, in_flight)| in_flight.is_empty())
        });
    }

    fn settle(&mut self) {
        let had_bad_drives = std::mem::take(&mut self.faults).drives;
        self.etcd.borrow_mut().has_stragglers = false;
        (0..self.nodes.len()).filter(|_| had_bad_drives).for_each(|number| self.crash(number));
        self.finish_operations();
        self.run_until("every node to start", |run| {
            run.nodes.iter().all(|node| node.coordinator.is_some() || node.machine.needs_an_operator)
        });
        if self.nodes.iter().any(|node| node.machine.needs_an_operator) {
            // Drives that fail in turn, each while another is being taken out, can end up shutting each other out.
            assert!(had_bad_drives && self.workload.is_cache, "a node does not start");
            return self.record.count(SHUT_OUT);
        }
        self.run_until("every move to end", |run| {
            let map = &run.etcd.borrow().map;
            let is_settled = |state: &&Arc<ShardState>| {
                let routing = state.routing();
                routing.epoch() == Some(map.epoch)
                    && routing.kept.is_some()
                    && !routing.drives.is_resizing()
                    && routing.error().is_none()
                    && state.moves.lock().purged == routing.number
            };
            map.moves.is_empty() && run.states().filter(is_settled).count() == run.nodes.len()
        });
        for state in self.states() {
            let stored: u64 = state.shard.status().iter().map(|drive| drive.keys).sum();
            assert_eq!(
                state.shard.key_count(&state.routing().served),
                Ok(stored),
                "keys of other shards are left"
            );
        }
        (self.users, self.has_had_faults) = (vec![self.new_user()], false);
        for kind in [Kind::Get { offset: 0, length: u64::MAX }, Kind::Delete] {
            for key in 0..self.workload.names().count() {
                self.run_until("a free buffer", |run| run.users[0].1.len() < MAX_DEPTH);
                let intent = self.workload.begin(key, kind);
                self.submit(0, intent);
            }
            self.finish_operations();
        }
        self.run_until("all space to come back", |run| {
            run.states()
                .flat_map(|state| state.shard.status())
                .all(|drive| drive.keys == 0 && drive.free_bytes == drive.capacity_bytes)
        });
    }
}

fn bring_in(mounter: &Mounter, drive: &mut Arriving<'_>) -> (&'static str, Result<(), Cause>) {
    match mounter.identify(drive) {
        Ok(own) => ("drives that came back", mounter.remount(drive, own)),
        Err(Cause::Stopping) => ("", Err(Cause::Stopping)),
        Err(_) => {
            let layout = drive.disk.media[drive.disk.id.0].borrow().layout;
            ("additions of drives", mounter.add(drive, layout).map(drop))
        }
    }
}

#[test]
fn no_seed_loses_or_hides_a_key_that_moves() {
    let expected = [
        "swaps",
        "swaps that lost a race",
        "swaps that landed after their sender had gone",
        "late swaps that were fenced off",
        "plans that replaced others",
        "additions of drives",
        "removals of drives",
        "drives that came back",
        "partitions",
        "stalls of etcd",
        "crashes of a learner",
        "crashes of a source while it was copied",
        "crashes of a source while it paused",
        "crashes of a source while it gave slots up",
        "crashes of a source after the swap",
        "crashes while drives copied",
        "crashes while a resize paused",
        "crashes while drives switched",
    ];
    super::run_seeds_with(0..400, &expected, Simulator::new, Simulator::run);
    // A cache calls off the take-out of a drive, and only some of the others record that.
    assert!(!Simulator::new().run(6301).contains_key(SHUT_OUT));
    // A move is cancelled during its pause, and the source's next change of the map loses a race.
    Simulator::new().run(10046);
}

#[test]
fn slow_learners_of_one_source_do_not_take_the_offer_from_each_other_for_ever() {
    // Each key then takes longer than a source first waits. In this seed one source has two learners.
    assert!(Simulator::new().run_changed(11, |scenario| scenario.move_rate = 1400).contains_key("swaps"));
}

#[test]
fn a_purge_goes_back_for_slots_that_were_kept_while_it_passed_them() {
    let hardware = Hardware::new();
    for steps in 1..8 {
        let mut random = fastrand::Rng::with_seed(steps);
        let layouts = vec![layout(2000, 12, 256)];
        let mut machine =
            Machine::new(Scenario { layouts, workers: 1, ..scenario(&mut random) }, random, &hardware);
        assert!(machine.boot(usize::MAX));
        let mut client = machine.connect(Duration::from_secs(3600));
        for key in 0..100 {
            let buffer = client.buffers(1, PAGE).unwrap().remove(0);
            machine.finish(&mut client, Operation::put(&[key], buffer, 1));
        }
        for (kept, steps) in
            [(SlotSet::default(), steps), (SlotSet::all(), steps), (SlotSet::default(), 20_000)]
        {
            machine.shard_state().reroute(|routing| routing.kept = Some(kept));
            (0..steps).for_each(|_| machine.step());
        }
        assert_eq!(machine.shard_state().shard.status()[0].keys, 0, "after {steps} steps");
    }
}
