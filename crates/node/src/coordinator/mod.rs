//! The coordinator of a shard: the one thread that decides which slots it serves, from which drives, and with which backups.
//!
//! It is written with `async`, but has no runtime. On its own thread every wait simply blocks. The simulator instead
//! suspends it at each one, and drops it there for a crash.
#![allow(clippy::await_holding_lock, reason = "others only try that lock, and wait between tries")]

mod drives;
mod handover;
mod member;
mod redundancy;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

pub use self::member::Member;

use self::handover::Pacing;
use crate::cluster::{ClusterError, ClusterState, Revision};
use crate::lifecycle::Mounter;
use crate::worker::{Routing, ShardState};
use nvmerail_store::Superblock;

/// How often it looks at the drives and at etcd when nothing wakes it.
const POLL: Duration = Duration::from_millis(250);
const IDLE_POLL: Duration = Duration::from_secs(1);
/// The same while it waits for workers.
const SHORT_POLL: Duration = Duration::from_millis(1);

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
    /// The maps by which up to `most` other shards of `map` serve, as far as those answer.
    async fn ask_peers(&self, map: &ClusterState, most: usize) -> Vec<ClusterState>;
}

#[derive(Clone, Copy)]
pub struct Settings {
    pub most_slots_in_a_batch: usize,
    /// How long a cache waits for a drive.
    pub drive_timeout: Duration,
    /// How long a primary waits for a learner before it plans another.
    pub rebuild_after: Duration,
    /// The most bytes that a shard learns in a second.
    pub rate: u64,
}

pub struct Coordinator<S> {
    world: S,
    settings: Settings,
    mounter: Arc<Mounter>,
    state: Arc<ShardState>,
    member: Option<Member>,
    pacing: Pacing,
    /// For each position whose drive is out, since when.
    outages: BTreeMap<usize, Instant>,
}

impl<S: Surroundings> Coordinator<S> {
    pub fn new(world: S, settings: Settings, mounter: Arc<Mounter>, member: Option<Member>) -> Self {
        let (state, pacing) = (Arc::clone(&mounter.shard_state), Pacing::new(world.now()));
        Self { world, settings, mounter, state, member, pacing, outages: BTreeMap::new() }
    }

    pub async fn run(mut self) {
        self.begin_following().await;
        loop {
            self.follow_map().await;
            self.look_after_drives().await;
            self.hand_over_if_ready().await;
            self.report_redundancy();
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
}
