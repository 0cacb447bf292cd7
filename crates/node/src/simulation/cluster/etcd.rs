//! An etcd that is slow, stalls, and may carry out a swap long after its sender has given up or died.

use std::cell::RefCell;
use std::rc::Rc;
use std::task::Poll;
use std::time::{Duration, Instant};

use crate::cluster::{ClusterError, ClusterState, Revision};
use crate::coordinator::Surroundings;
use crate::simulation::medium::RunLog;
use crate::simulation::network::{Party, SimulatedNetwork};

const TIMEOUT: Duration = Duration::from_secs(2);

struct Swap {
    sender: usize,
    due: Instant,
    expected: Revision,
    next: ClusterState,
    /// Its sender holds the other reference for as long as it waits.
    outcome: Rc<RefCell<Option<Option<Revision>>>>,
}

pub struct SimulatedEtcd {
    pub map: ClusterState,
    pub stalled_until: Instant,
    /// Whether some swaps take many seconds.
    pub has_stragglers: bool,
    revision: Revision,
    swaps: Vec<Swap>,
    random: fastrand::Rng,
}

impl SimulatedEtcd {
    pub fn new(map: ClusterState, now: Instant, random: fastrand::Rng) -> Self {
        Self {
            map,
            stalled_until: now,
            has_stragglers: false,
            revision: Revision(1),
            swaps: Vec::new(),
            random,
        }
    }

    pub fn write(&mut self, next: ClusterState) -> Revision {
        (self.map, self.revision) = (next, Revision(self.revision.0 + 1));
        self.revision
    }

    pub fn step(&mut self, now: Instant, record: &RunLog) {
        while let Some(place) = self.swaps.iter().position(|swap| now >= swap.due.max(self.stalled_until)) {
            let Swap { sender, expected, next, outcome, .. } = self.swaps.remove(place);
            if expected == self.revision {
                self.count_changes(sender, &next, record);
            }
            let written = (expected == self.revision).then(|| self.write(next));
            record.count(match (written, Rc::strong_count(&outcome)) {
                (Some(_), 1) => "swaps that landed after their sender had gone",
                (None, 1) => "late swaps that were fenced off",
                (Some(_), _) => "swaps",
                (None, _) => "swaps that lost a race",
            });
            outcome.replace(Some(written));
        }
    }

    fn count_changes(&self, sender: usize, next: &ClusterState, record: &RunLog) {
        let (own, others) =
            (self.map.slots_of(sender), self.map.slots_of(sender).with(&self.map.unassigned()));
        let takes_over = !others.includes(&next.slots_of(sender));
        let has_joined = |shard| !self.map.held_by(shard).includes(&next.held_by(shard).within(&own));
        for (has_happened, what) in [
            (takes_over, "failovers"),
            (takes_over && !self.map.short().is_empty(), "failovers during a repair"),
            (!self.map.short().includes(&next.short().within(&own)), "backups that were dropped"),
            ((0..next.shards.len()).any(has_joined), "learners that were promoted"),
            (!next.slots_of(sender).includes(&own), "handovers"),
            (
                self.map
                    .groups
                    .iter()
                    .map(|group| &group.planned)
                    .ne(next.groups.iter().map(|group| &group.planned))
                    && next.planned_at == next.epoch,
                "rebuilds",
            ),
        ] {
            has_happened.then(|| record.count(what));
        }
    }

    fn delay(&mut self) -> Duration {
        Duration::from_millis(self.random.u64(..20))
    }
}

/// What one node's coordinator sees.
pub struct SimulatedSurroundings {
    pub node: usize,
    pub network: SimulatedNetwork,
    pub etcd: Rc<RefCell<SimulatedEtcd>>,
}

impl SimulatedSurroundings {
    async fn wait<T>(
        &self,
        deadline: Instant,
        mut outcome: impl FnMut() -> Option<T>,
    ) -> Result<T, ClusterError> {
        while self.now() < deadline {
            let is_reachable = !self.network.state().are_parted(Party::Node(self.node), Party::Etcd)
                && self.now() >= self.etcd.borrow().stalled_until;
            match is_reachable.then(&mut outcome).flatten() {
                Some(found) => return Ok(found),
                None => self.pause(Duration::ZERO).await,
            }
        }
        Err(ClusterError::Unreachable("etcd does not answer".to_owned()))
    }

    async fn travel(&self, deadline: Instant) -> Result<(), ClusterError> {
        let due = self.now() + self.etcd.borrow_mut().delay();
        self.wait(deadline, || (self.now() >= due).then_some(())).await
    }
}

impl Surroundings for SimulatedSurroundings {
    fn now(&self) -> Instant {
        self.network.state().now
    }

    /// A long one ends at any time, as if a worker had woken it.
    async fn pause(&self, most: Duration) {
        let share = self.etcd.borrow_mut().random.f64();
        let (end, mut has_paused) = (self.now() + most.mul_f64(share * share), false);
        std::future::poll_fn(|_| {
            if std::mem::replace(&mut has_paused, true) && self.now() >= end {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        })
        .await;
    }

    async fn read_map(
        &self,
        known: Option<Revision>,
    ) -> Result<Option<(ClusterState, Revision)>, ClusterError> {
        let deadline = self.now() + TIMEOUT;
        self.travel(deadline).await?;
        let revision = self.etcd.borrow().revision;
        let found = (known != Some(revision)).then(|| (self.etcd.borrow().map.clone(), revision));
        self.travel(deadline).await.map(|()| found)
    }

    async fn swap_map(
        &self,
        expected: Revision,
        next: &ClusterState,
    ) -> Result<Option<Revision>, ClusterError> {
        let (now, outcome) = (self.now(), Rc::default());
        if !self.network.state().are_parted(Party::Node(self.node), Party::Etcd) {
            let etcd = &mut *self.etcd.borrow_mut();
            let is_straggler = etcd.has_stragglers && etcd.random.u8(..4) == 0;
            let due = now + etcd.delay() * if is_straggler { 250 } else { 1 };
            etcd.swaps.push(Swap {
                sender: self.node,
                due,
                expected,
                next: next.clone(),
                outcome: Rc::clone(&outcome),
            });
        }
        let written = self.wait(now + TIMEOUT, || *outcome.borrow()).await?;
        self.travel(now + TIMEOUT).await.map(|()| written)
    }

    /// No peer could be further ahead than this.
    async fn ask_peers(&self, _: &ClusterState, _: usize) -> Vec<ClusterState> {
        vec![self.etcd.borrow().map.clone()]
    }
}
