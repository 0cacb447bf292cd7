//! One seed: clients race while the machine fails and crashes, and then every invariant must hold.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use slab::Slab;

use super::machine::{Hardware, Machine};
use super::medium::{Odds, Presence};
use super::network::ONLY_NODE;
use super::remount;
use super::scenario::{MAX_DEPTH, MAX_USERS, Scenario};
use super::workload::{Intent, Kind, LARGEST, Workload};
use nvmerail_client::{Buffer, Client, Error, ErrorKind};
use nvmerail_proto::config::WhenFull;
use nvmerail_proto::limits::narrow;
use nvmerail_proto::slots::SlotSet;
use nvmerail_store::Scan;

/// With no more faults, whatever is under way must end within this many steps.
const STEP_LIMIT: u64 = 400_000;

pub type Tally = BTreeMap<&'static str, u64>;

/// Runs seeds, one after another.
pub struct Simulator {
    hardware: Hardware,
    buffers: Vec<Buffer>,
}

impl Simulator {
    pub fn new() -> Self {
        Self { hardware: Hardware::new(), buffers: Buffer::allocate(MAX_USERS * MAX_DEPTH, LARGEST).unwrap() }
    }

    /// Panics if anything is wrong. Returns a hash of every reply and its step, and what happened.
    pub fn run(&mut self, seed: u64) -> (u64, Tally) {
        self.run_altered(seed, |scenario| scenario)
    }

    pub fn run_altered(&mut self, seed: u64, alter: impl FnOnce(Scenario) -> Scenario) -> (u64, Tally) {
        let mut random = fastrand::Rng::with_seed(seed);
        let scenario = alter(Scenario::from(&mut random));
        let mut workload = Workload::new(scenario.key_lengths.iter().copied(), scenario.sizes.clone());
        (workload.is_cache, workload.asks_if_present) =
            (scenario.when_full == WhenFull::Evict, scenario.asks_if_present);
        workload.has_expiry = scenario.has_expiry;
        let mut machine = Machine::new(scenario, random.fork(), &self.hardware);
        assert!(machine.boot(usize::MAX));
        let timeout = Duration::from_secs(if machine.scenario.has_network_faults { 4 } else { 100_000 });
        let users = (0..machine.scenario.users).map(|_| User::new(machine.connect(timeout))).collect();
        let positions = workload
            .names()
            .map(|name| machine.shard_state().routing().drives.position_of_key(name))
            .collect();
        let (buffers, trace) = (&mut self.buffers, DefaultHasher::new());
        let mut run = Run { machine, workload, users, positions, buffers, random, trace, garbled_at: None };
        run.run_with_faults();
        run.settle();
        run.workload.check();
        for _ in 0..run.workload.writes_that_waited_through_a_recovery {
            run.machine.record.count("writes that waited through a recovery");
        }
        (run.trace.finish(), run.machine.record.tally.take())
    }
}

struct User {
    client: Client,
    /// Each with the step at which it began.
    in_flight: Slab<(Intent, u64)>,
    /// The operations that may still be waiting for a connection.
    parked: Vec<usize>,
    stalled_until: u64,
}

impl User {
    fn new(client: Client) -> Self {
        Self { client, in_flight: Slab::new(), parked: Vec::new(), stalled_until: 0 }
    }
}

pub struct Run<'a> {
    pub machine: Machine<'a>,
    workload: Workload,
    users: Vec<User>,
    /// Of each key's drive.
    positions: Vec<usize>,
    buffers: &'a mut Vec<Buffer>,
    random: fastrand::Rng,
    trace: DefaultHasher,
    /// The last step at which a payload was garbled.
    garbled_at: Option<u64>,
}

impl Run<'_> {
    fn now(&self) -> u64 {
        self.machine.record.step.get()
    }

    fn one_in(&mut self, odds: u32) -> bool {
        self.random.u32(..odds) == 0
    }

    fn run_with_faults(&mut self) {
        let Scenario { crashes, life, odds, has_rot, .. } = self.machine.scenario;
        for medium in self.machine.media.iter() {
            let medium = &mut *medium.borrow_mut();
            (medium.odds, medium.is_faulty) = (odds, has_rot || odds.errors > 0 || odds.lies > 0);
        }
        for _ in 0..crashes {
            let (mut end, aims_at_checkpoint) = (self.now() + self.random.u64(..life), self.one_in(3));
            while self.now() < end {
                self.step();
                if self.machine.scenario.remounts && self.one_in(50) {
                    let position = self.random.usize(..self.machine.media.len());
                    remount::try_to_bring_back(self, position);
                }
                if aims_at_checkpoint
                    && self.machine.media.iter().any(|medium| medium.borrow().is_in_checkpoint)
                {
                    end = end.min(self.now() + self.random.u64(..80));
                }
            }
            self.reboot();
        }
        (0..self.random.u64(..life)).for_each(|_| self.step());
    }

    fn reboot(&mut self) {
        loop {
            self.machine.crash(self.random.u8(..4) > 0);
            for medium in self.machine.media.iter().filter(|_| self.random.u8(..4) > 0) {
                medium.borrow_mut().presence = Presence::Present;
            }
            let crashes_again = self.one_in(3);
            let ios_until_crash =
                if crashes_again { self.random.usize(1..28 * self.machine.media.len()) } else { usize::MAX };
            if self.machine.boot(ios_until_crash) {
                break;
            }
            if crashes_again {
                self.machine.record.count("crashes during recovery");
            }
        }
        for (key, &position) in self.positions.iter().enumerate() {
            if self.machine.shard_state().shard.serving(position).is_ok() {
                self.workload.note_recovery(key);
            }
        }
    }

    pub fn step(&mut self) {
        self.machine.step();
        if self.one_in(40) {
            self.inject_fault();
        }
        if self.machine.scenario.has_expiry && self.one_in(300) {
            self.machine.network.state().set_wall_clock(ONLY_NODE, &mut self.random);
            self.machine.record.count("wall clocks that were set");
        }
        self.workload.note_wall_times(self.machine.network.state().wall_times(1));
        let user = self.random.usize(..self.users.len());
        if self.users[user].stalled_until > self.now() {
            return;
        }
        self.collect(user);
        if self.users[user].in_flight.len() < self.machine.scenario.user_depth
            && let Some(intent) = self.workload.choose(&mut self.random)
        {
            self.submit(user, intent);
        }
    }

    fn inject_fault(&mut self) {
        let Scenario { has_rot, has_outages, has_network_faults, .. } = self.machine.scenario;
        let (now, drive) = (self.now(), self.random.usize(..self.machine.media.len()));
        let mut medium = self.machine.media[drive].borrow_mut();
        match self.random.u8(..64) {
            0..24 if has_rot => (0..8).for_each(|_| medium.rot()),
            24..26 if has_outages && medium.presence == Presence::Present => {
                let is_pulled = self.random.bool();
                medium.presence = if is_pulled { Presence::Gone } else { Presence::Frozen };
                medium.trouble(if is_pulled { "pulled drives" } else { "frozen drives" });
            }
            26..36 if medium.presence == Presence::Frozen => medium.presence = Presence::Present,
            36..42 if has_network_faults => {
                self.machine.network.state().cut_one(&mut self.random);
                self.machine.record.count("cut connections");
            }
            42..45 if has_network_faults => {
                let user = self.random.usize(..self.users.len());
                self.users[user].stalled_until = now + self.random.u64(..1000);
                self.machine.record.count("stalled clients");
            }
            45..50 if has_network_faults && self.machine.network.state().garble(&mut self.random) => {
                self.garbled_at = Some(now);
                self.machine.record.count("garbled payloads");
            }
            50..56 if has_network_faults => {
                self.machine.network.state().hold_one(&mut self.random);
                self.machine.record.count("late deliveries");
            }
            _ => {}
        }
    }

    fn submit(&mut self, user: usize, intent: Intent) {
        self.note_parked(user);
        if let Kind::Put { id, size } = intent.kind {
            self.machine.record.note_put(intent.key, super::workload::bytes_of(id, size));
        }
        let (now, User { client, in_flight, parked, .. }) = (self.now(), &mut self.users[user]);
        let name = self.workload.names().nth(intent.key).expect("an intent names a key");
        let tag = in_flight.insert((intent, now));
        client.submit(Workload::operation(&intent, name, self.buffers).tag(tag as u64));
        parked.push(tag);
        parked.retain(|_| client.has_parked());
    }

    /// Comes before each call that could send them.
    fn note_parked(&mut self, user: usize) {
        let User { client, in_flight, parked, .. } = &mut self.users[user];
        parked.retain(|&tag| client.has_parked() && in_flight.contains(tag));
        parked.iter().for_each(|&tag| self.workload.note_unsent(&mut in_flight[tag].0));
    }

    fn collect(&mut self, user: usize) {
        self.note_parked(user);
        while let Some(done) = self.users[user].client.poll() {
            let (intent, began) = self.users[user].in_flight.remove(narrow(done.tag));
            let result = done.result.as_ref().map(|outcome| (outcome.version, outcome.len));
            (self.now(), user, intent.key, result.map_err(|error| error.kind() as u8)).hash(&mut self.trace);
            match self.workload.end(intent, &done) {
                Some(error) => self.machine.record.count(self.excuse(error, &intent, began)),
                None => self.machine.record.count("answered operations"),
            }
            self.buffers.extend(done.buffer);
        }
    }

    /// Panics unless a fault explains the error.
    fn excuse(&self, error: &Error, intent: &Intent, began: u64) -> &'static str {
        let Machine { scenario, media, record, .. } = &self.machine;
        let is_troubled = |position: usize| media[position].borrow().troubled_until >= began.max(1);
        let has_bad_drive = match intent.kind {
            Kind::List { .. } => (0..media.len()).any(is_troubled),
            _ => is_troubled(self.positions[intent.key]),
        };
        let is_touched = record.excused_at.borrow().get(&intent.key).is_some_and(|&at| at >= began);
        // A client learns of a crash only when it next uses each connection.
        let may_be_cut = scenario.has_network_faults || scenario.crashes > 0;
        // Without a coordinator, such a cache stays so until it is started again.
        let is_minority = error.to_string().contains("half of its drives");
        match error.kind() {
            ErrorKind::Unavailable if is_minority => "caches with too few drives",
            ErrorKind::Full if scenario.when_full == WhenFull::Evict => {
                assert!(error.to_string().contains("split the value"), "a cache refused {intent:?}: {error}");
                "values larger than a cache"
            }
            ErrorKind::Full if error.to_string().contains("max_keys") => "full indexes",
            ErrorKind::Full if error.to_string().contains("memory budget") => "indexes at the memory budget",
            ErrorKind::Full => "full drives",
            ErrorKind::Corrupt if is_touched || self.garbled_at >= Some(began) => "damage that was caught",
            ErrorKind::Io if is_touched || has_bad_drive => "I/O errors that were reported",
            ErrorKind::Unavailable if has_bad_drive => "unavailable keys",
            ErrorKind::Unavailable if scenario.has_network_faults && error.to_string().contains("renew") => {
                "late writes that were dropped"
            }
            ErrorKind::OutcomeUnknown if may_be_cut || has_bad_drive => "writes in doubt",
            ErrorKind::Connection if may_be_cut => "broken connections",
            ErrorKind::TimedOut if scenario.has_network_faults => "timeouts",
            _ => panic!("no fault explains this failure of {intent:?}: {error}"),
        }
    }

    fn run_until(&mut self, what: &str, is_reached: impl Fn(&Self) -> bool) {
        let deadline = self.now() + STEP_LIMIT;
        while !is_reached(self) {
            assert!(self.now() < deadline, "gave up waiting for {what}");
            self.machine.step();
            self.workload.note_wall_times(self.machine.network.state().wall_times(1));
            (0..self.users.len()).for_each(|user| self.collect(user));
        }
    }

    fn finish_operations(&mut self) {
        self.run_until("every operation to end", |run| {
            run.users.iter().all(|user| user.in_flight.is_empty())
        });
    }

    /// Ends the faults. Then everything must finish, every key must read as its history says, and
    /// deleting them all must give back every page of every drive and arena.
    fn settle(&mut self) {
        let heal = |run: &Self| {
            for medium in run.machine.media.iter() {
                let mut medium = medium.borrow_mut();
                medium.odds = Odds::default();
                if medium.presence == Presence::Frozen || run.machine.shard_state.is_none() {
                    medium.presence = Presence::Present;
                }
            }
        };
        heal(self);
        self.finish_operations();
        self.run_until("the buffers", |run| run.machine.has_all_buffers_back());
        if self.machine.media.iter().any(|medium| medium.borrow().troubled_until == u64::MAX) {
            self.machine.crash(true);
            heal(self);
            assert!(self.machine.boot(usize::MAX));
        }
        // A new client, for which no fault excuses anything but a damaged record.
        self.users = vec![User::new(self.machine.connect(Duration::from_secs(100_000)))];
        (self.machine.scenario.has_network_faults, self.machine.scenario.crashes) = (false, 0);
        self.machine.step();
        self.run_until("the room of expired keys", |run| {
            let (shard_state, mut expired) = (run.machine.shard_state(), 0);
            let mut scan =
                Scan::of_expired(&shard_state.shard, SlotSet::all(), shard_state.wall_clock.now_ms());
            while !scan.is_over() {
                scan.step(&shard_state.shard, |_, _| expired += 1);
            }
            expired == 0
        });
        self.for_each_key(Kind::Get { offset: 0, length: u64::MAX });
        // A write whose client has gone may hold its space until the node hears of that.
        self.for_each_key(Kind::Delete);
        self.run_until("all space to come back", |run| {
            let drives = run.machine.shard_state().shard.status();
            drives.iter().all(|drive| drive.keys == 0 && drive.free_bytes == drive.capacity_bytes)
        });
    }

    fn for_each_key(&mut self, kind: Kind) {
        for key in 0..self.positions.len() {
            self.run_until("a free buffer", |run| run.users[0].in_flight.len() < MAX_DEPTH);
            let intent = self.workload.begin(key, kind);
            self.submit(0, intent);
        }
        self.finish_operations();
    }
}
