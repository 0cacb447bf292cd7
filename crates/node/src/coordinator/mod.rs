//! The coordinator of a shard: the one thread that decides which slots it serves, and from which drives.
//!
//! ```text
//! offer a batch -> the learner copies it -> pause it -> the learner is level -> record that it is given up -> switch
//! ```
//! For a resize the record is the switch. For a move to another shard, a compare-and-swap of the map follows.
//!
//! It is written with `async`, but has no runtime. On its own thread every wait simply blocks. The simulator instead
//! suspends it at each one, and drops it there for a crash.
#![allow(clippy::await_holding_lock, reason = "others only try that lock, and wait between tries")]

mod drives;
mod member;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

pub use self::member::Member;

use crate::cluster::{ClusterError, ClusterState, Revision};
use crate::lifecycle::Mounter;
use crate::worker::{Batch, Offer, RESIZE, Routing, ShardState, Stage};
use nvmerail_proto::limits::narrow;
use nvmerail_proto::slots::SLOTS;
use nvmerail_store::Superblock;

/// How often it looks at the drives and at etcd when nothing wakes it.
const POLL: Duration = Duration::from_millis(250);
const IDLE_POLL: Duration = Duration::from_secs(1);
/// The same while it waits for workers.
const SHORT_POLL: Duration = Duration::from_millis(1);
/// A batch has about this much, so that little is lost with a session, and little is stored twice.
const BATCH_BYTES: u64 = 4 << 30;
const BATCH_KEYS: u64 = 100_000;
/// How long a pause waits for the writes before it. That doubles for each pause in a row that they outlast.
const FIRST_PATIENCE: Duration = Duration::from_millis(50);
const LONGEST_PATIENCE: Duration = Duration::from_secs(4);
/// How long it then waits for the learner, plus the time for its backlog at the slowest rate.
const LEARNER_LIMIT: Duration = Duration::from_millis(500);
const SLOWEST_LEARNER: f64 = 64.0 * 1024.0 * 1024.0;
/// A learner that has been silent for this long gives way to one that waits. At a low rate one value may take longer,
/// so this doubles until a batch has moved.
const FIRST_SILENCE_LIMIT: Duration = Duration::from_secs(10);

/// What it needs of the world, so that the simulator can stand in for that.
pub trait Surroundings {
    fn now(&self) -> Instant;
    /// It may end early.
    async fn pause(&self, most: Duration);
    /// `None` if the map is still that of `known`.
    async fn read_map(
        &self,
        known: Option<Revision>,
    ) -> Result<Option<(ClusterState, Revision)>, ClusterError>;
    /// See [`Etcd::swap`](crate::cluster::Etcd::swap).
    async fn swap_map(
        &self,
        expected: Revision,
        next: &ClusterState,
    ) -> Result<Option<Revision>, ClusterError>;
    /// The map by which some other node of `map` serves, if that node answers.
    async fn ask_a_peer(&self, map: &ClusterState) -> Option<ClusterState>;
}

#[derive(Clone, Copy)]
pub struct Settings {
    pub most_slots_in_a_batch: usize,
    /// How long a cache waits for a drive.
    pub drive_timeout: Duration,
}

pub struct Coordinator<S> {
    world: S,
    settings: Settings,
    mounter: Arc<Mounter>,
    state: Arc<ShardState>,
    member: Option<Member>,
    patience: Duration,
    silence_limit: Duration,
    next_pause: Instant,
    /// For each position whose drive is out, since when.
    outages: BTreeMap<usize, Instant>,
}

impl<S: Surroundings> Coordinator<S> {
    pub fn new(world: S, settings: Settings, mounter: Arc<Mounter>, member: Option<Member>) -> Self {
        let (state, next_pause) = (Arc::clone(&mounter.shard_state), world.now());
        Self {
            world,
            settings,
            mounter,
            state,
            member,
            patience: FIRST_PATIENCE,
            silence_limit: FIRST_SILENCE_LIMIT,
            next_pause,
            outages: BTreeMap::new(),
        }
    }

    pub async fn run(mut self) {
        self.reroute(|_| {}).await;
        loop {
            self.follow_map().await;
            self.look_after_drives().await;
            self.review_offer().await;
            self.hand_over_if_ready().await;
            let is_idle = self.member.is_none()
                && self.outages.is_empty()
                && !self.state.routing().drives.is_resizing();
            self.world.pause(if is_idle { IDLE_POLL } else { POLL }).await;
        }
    }

    /// Returns `false` if the deadline came first.
    async fn wait_until(&self, deadline: Option<Instant>, mut is_reached: impl FnMut() -> bool) -> bool {
        while !is_reached() {
            if deadline.is_some_and(|deadline| self.world.now() >= deadline) {
                return false;
            }
            self.world.pause(SHORT_POLL).await;
        }
        true
    }

    /// `None` once no one is left to answer.
    async fn answer<T>(&self, answers: &Receiver<T>) -> Option<T> {
        loop {
            match answers.try_recv() {
                Err(TryRecvError::Empty) => self.world.pause(SHORT_POLL).await,
                answer => return answer.ok(),
            }
        }
    }

    async fn reroute(&self, change: impl FnOnce(&mut Routing)) {
        self.answer(&self.state.reroute(change)).await;
    }

    /// No drive is mounted or amended by anyone else while it is held.
    async fn lock<'a>(&self, mounter: &'a Mounter) -> MutexGuard<'a, Superblock> {
        loop {
            match mounter.try_lock() {
                Some(newest) => return newest,
                None => self.world.pause(SHORT_POLL).await,
            }
        }
    }

    /// Has each drive that serves record what `of` gives for its position. Returns those that have, each with whether it holds `map`.
    async fn record(&self, of: impl Fn(usize) -> Superblock, map: Option<Arc<[u8]>>) -> Vec<(usize, bool)> {
        let mut recorded = Vec::new();
        for (position, answer) in self.mounter.amend_all(of, map) {
            recorded.extend(self.answer(&answer).await.map(|has_map| (position, has_map)));
        }
        recorded
    }

    fn note_stall(&self, why: Option<String>) {
        self.state.moves.lock().stalls[1] = why;
    }

    /// The slots that are left of a move from this shard, and whether it drops their values.
    fn rest_of(&self, move_id: u64, routing: &Routing) -> Option<(RangeInclusive<u16>, bool)> {
        let moved = routing.drives.members().moved_slots();
        match (move_id, routing.drives.is_resizing()) {
            _ if routing.is_minority => None,
            (RESIZE, true) => (moved < SLOTS)
                .then(|| (narrow(moved)..=narrow(SLOTS - 1), self.state.moves.lock().resize_drops)),
            (_, false) => self.member.as_ref()?.rest_of(move_id, &routing.served),
            _ => None,
        }
    }

    /// Withdraws an offer that has no future, and makes the next. A resize goes before any move to another shard.
    async fn review_offer(&mut self) {
        let (routing, now) = (self.state.routing(), self.world.now());
        let mut wanted = std::mem::take(&mut self.state.moves.lock().feed.wanted);
        if let Some(member) = &mut self.member {
            member.note_wanted(&wanted);
        }
        wanted.insert(0, RESIZE);
        wanted.retain(|&move_id| self.rest_of(move_id, &routing).is_some());
        let offered = self.state.moves.lock().feed.offer.as_mut().map(|offer| {
            (offer.batch.clone(), offer.drops, offer.silence(now), offer.is_valid_on(&self.state.shard))
        });
        if let Some((batch, drops, silence, is_valid)) = offered {
            wanted.retain(|&move_id| move_id != batch.move_id);
            let is_current = |(rest, is_dropped): (RangeInclusive<u16>, bool)| {
                rest.start() == batch.slots.start() && is_dropped == drops
            };
            let is_abandoned = !wanted.is_empty() && silence > self.silence_limit;
            if is_valid && !is_abandoned && self.rest_of(batch.move_id, &routing).is_some_and(is_current) {
                return self.state.moves.lock().feed.wanted = wanted;
            }
            if is_abandoned {
                self.silence_limit *= 2;
            }
            self.withdraw(|_| {}).await;
        }
        let Some((move_id, (rest, drops))) =
            wanted.first().and_then(|&id| Some((id, self.rest_of(id, &routing)?)))
        else {
            return self.note_stall(None);
        };
        let mounts = match self.state.shard.mounts() {
            Ok(mounts) => mounts,
            Err(failure) => {
                return self.note_stall(Some(format!("a move needs every drive, but {}", failure.text)));
            }
        };
        let last = (*rest.end()).min(rest.start() + narrow::<u16, _>(self.batch_size(&routing) - 1));
        let batch = Batch { move_id, slots: *rest.start()..=last, is_paused: false };
        self.reroute(|routing| routing.batch = Some(batch.clone())).await;
        self.note_stall(None);
        let feed = &mut self.state.moves.lock().feed;
        (feed.offer, feed.wanted) =
            (Some(Offer::new(batch, drops, mounts, self.world.now())), wanted.split_off(1));
    }

    fn batch_size(&self, routing: &Routing) -> usize {
        let usages = || self.state.shard.drives().map(|(_, drive)| drive.usage());
        let (bytes, keys): (u64, u64) =
            (usages().map(|usage| usage.pages.bytes()).sum(), usages().map(|usage| usage.keys).sum());
        let slots = routing.served.len().max(1) as u64;
        let fitting = (BATCH_BYTES * slots / bytes.max(1)).min(BATCH_KEYS * slots / keys.max(1));
        narrow(fitting.clamp(1, self.settings.most_slots_in_a_batch as u64))
    }

    /// Ends the offer, and any pause, together with another change.
    async fn withdraw(&self, change: impl FnOnce(&mut Routing)) {
        self.state.moves.lock().feed.offer = None;
        self.reroute(|routing| {
            routing.batch = None;
            change(routing);
        })
        .await;
    }

    fn with_offer<T>(&self, work: impl FnOnce(&mut Offer) -> T) -> T {
        work(self.state.moves.lock().feed.offer.as_mut().expect("only the coordinator withdraws an offer"))
    }

    async fn hand_over_if_ready(&mut self) {
        let began = self.world.now();
        let (batch, backlog) = {
            let shared = self.state.moves.lock();
            let is_listening = |offer: &&Offer| {
                began.saturating_duration_since(offer.heard_at) < POLL && began >= self.next_pause
            };
            let Some(offer) = shared.feed.offer.as_ref().filter(is_listening) else { return };
            // Slots that have been given up are served again only once etcd answers.
            let Some(backlog) =
                offer.last_backlog().filter(|_| offer.batch.move_id == RESIZE || shared.etcd_error.is_none())
            else {
                return;
            };
            (offer.batch.clone(), backlog)
        };
        let drained =
            self.state.reroute(|routing| routing.batch = Some(Batch { is_paused: true, ..batch.clone() }));
        let is_drained = || drained.try_recv() == Err(TryRecvError::Disconnected);
        if self.wait_until(Some(began + self.patience), is_drained).await {
            self.patience = FIRST_PATIENCE;
            self.note_stall(None);
            self.with_offer(|offer| offer.stage = Stage::Paused);
            let deadline =
                self.world.now() + LEARNER_LIMIT + Duration::from_secs_f64(backlog as f64 / SLOWEST_LEARNER);
            self.wait_until(Some(deadline), || self.with_offer(|offer| offer.stage != Stage::Paused)).await;
        } else {
            self.patience = LONGEST_PATIENCE.min(2 * self.patience);
            self.note_stall(
                (self.patience == LONGEST_PATIENCE)
                    .then(|| "a client is slow to finish a write to the slots that move next".to_owned()),
            );
        }
        let is_level = self.with_offer(|offer| {
            offer.stage = if offer.stage == Stage::Level { Stage::Level } else { Stage::Open };
            offer.stage == Stage::Level
        });
        match (is_level, batch.move_id) {
            (false, _) => self.reroute(|routing| routing.batch = Some(batch)).await,
            (true, RESIZE) => self.switch_drives(&batch).await,
            (true, _) => self.give_up_slots(&batch).await,
        }
        if is_level {
            self.silence_limit = FIRST_SILENCE_LIMIT;
        }
        let took = self.world.now().saturating_duration_since(began);
        // So that a move which cannot end takes a fifth of its slots' time at most.
        self.next_pause = began + if is_level { Duration::ZERO } else { 5 * took };
        let status = &mut self.state.moves.lock().status;
        (status.pauses, status.paused_ns) =
            (status.pauses + 1, status.paused_ns + narrow::<u64, _>(took.as_nanos()));
        self.state.moves.wake_coordinator();
    }
}
