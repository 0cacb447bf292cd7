//! Following a cluster's slots as they move: fetching a newer map, and sending operations again under it.
//!
//! Invariants:
//! - Only an operation that has certainly had no effect is sent again.
//! - One request for the map is in flight at a time, and a map never gives way to an older one.

use std::time::{Duration, Instant};

use super::{RemoteShard, Routes};
use crate::job::{Diverted, Job};
use crate::{Buffer, Error, ErrorKind, Operation};
use nvmerail_net::ConnectionError;
use nvmerail_proto::config::ClusterMap;
use nvmerail_proto::limits::{CHUNK, PAGE, narrow};
use nvmerail_proto::wire::Op;

/// How long a failure is held back to see whether its slot has moved, and how long the answer to that holds.
const CHECK_LIMIT: Duration = Duration::from_secs(1);
const CHECK_LIFE: Duration = Duration::from_millis(100);
/// Between two tries while nodes disagree about a slot. It doubles from the first to the longest.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Following {
    /// The shard that is being asked for its map, and since when.
    asking: Option<(usize, Instant)>,
    /// When the last request that was answered had left.
    checked_at: Option<Instant>,
    /// A shard that is known to have a newer map.
    pub newer_at: Option<usize>,
    last_asked: usize,
    buffer: Option<Buffer>,
    capacity: usize,
    pause: Duration,
    pub retry_at: Option<Instant>,
}

impl Following {
    /// The operations in flight that are the client's own.
    pub fn requests(&self) -> usize {
        self.asking.is_some().into()
    }
}

impl Routes {
    /// Returns whether it did anything.
    #[inline]
    pub(super) fn follow(&mut self, now: Instant) -> bool {
        let has_work =
            self.done.map.is_some() || !self.done.diverted.is_empty() || self.following.newer_at.is_some();
        has_work && self.follow_now(now)
    }

    fn follow_now(&mut self, now: Instant) -> bool {
        let mut moved = self.take_map(now);
        let is_due = self.following.retry_at.take_if(|due| now >= *due).is_some();
        for diverted in std::mem::take(&mut self.done.diverted) {
            moved |= self.redirect(diverted, is_due, now);
        }
        if self.done.diverted.is_empty() {
            self.following.retry_at = None;
            self.following.pause = if is_due { self.following.pause } else { Duration::ZERO };
        } else if self.following.retry_at.is_none() {
            self.following.pause = (2 * self.following.pause).clamp(FIRST_PAUSE, LONGEST_PAUSE);
            self.following.retry_at = Some(now + self.following.pause);
        }
        if self.following.asking.is_none()
            && let Some(shard) = self.following.newer_at.take()
        {
            self.ask_for_map(shard, now);
            moved = true;
        }
        moved || !self.done.diverted.iter().all(|diverted| diverted.job.diverted_at.is_some())
    }

    /// Sends it again, fails it, or has it wait on. Returns `false` for the last.
    fn redirect(&mut self, mut diverted: Diverted, is_due: bool, now: Instant) -> bool {
        let Diverted { job, error, shard, .. } = &mut diverted;
        let (is_new, since) = (job.diverted_at.is_none(), *job.diverted_at.get_or_insert(now));
        let (waited, theirs) = (now.saturating_duration_since(since), error.epoch());
        let is_checked = self.following.checked_at.is_some_and(|checked| checked + CHECK_LIFE >= since);
        let is_behind = theirs.is_some_and(|epoch| epoch > self.cluster.epoch());
        if waited < self.timeout
            && (self.shard_of(job) != *shard || (theirs.is_some() && !is_behind && is_due))
        {
            self.send(diverted.job, now);
            return true;
        }
        if waited >= self.timeout || (theirs.is_none() && (is_checked || waited >= CHECK_LIMIT)) {
            let Diverted { job, error, shard, nic } = diverted;
            let disputed = || {
                Error::new(
                    ErrorKind::Unavailable,
                    format!("the nodes disagree about a slot ({error}); see `nvmerail cluster status`"),
                )
            };
            self.done.complete(job, Err(if theirs.is_some() { disputed() } else { error }), shard, nic);
            return true;
        }
        if (is_new || is_due) && self.following.asking.is_none() {
            let source = if is_behind { Some(*shard) } else { self.any_shard_but(*shard) };
            if source.is_none() && theirs.is_none() {
                self.done.complete(diverted.job, Err(diverted.error), diverted.shard, diverted.nic);
                return true;
            }
            self.following.newer_at = self.following.newer_at.or(source);
        }
        self.done.diverted.push(diverted);
        false
    }

    /// They take turns, since any may be down or behind. Those that are known to be down are left out.
    fn any_shard_but(&self, unwanted: usize) -> Option<usize> {
        let (count, last) = (self.cluster.map.shards().len(), self.following.last_asked);
        let may_answer = |&shard: &usize| {
            shard != unwanted
                && self.cluster.check_reachable(shard).is_ok()
                && self.shards[shard].outage(None).is_none()
        };
        (1..=count).map(|step| (last + step) % count).find(may_answer)
    }

    fn ask_for_map(&mut self, shard: usize, now: Instant) {
        let capacity = self.following.capacity.max(PAGE);
        let kept = self.following.buffer.take().filter(|buffer| buffer.size() >= capacity);
        let buffer = kept.unwrap_or_else(|| vec![0; capacity].into());
        (self.following.asking, self.following.last_asked) = (Some((shard, now)), shard);
        self.send(Job::new(Operation::at(shard, Op::Map, b"", 0, buffer), false), now);
    }

    fn take_map(&mut self, now: Instant) -> bool {
        let Some((mut buffers, result)) = self.done.map.take() else { return false };
        let (shard, asked_at) = self.following.asking.take().expect("a map comes only when it was asked for");
        self.following.buffer = buffers.0.pop();
        match result {
            Ok(outcome) => {
                self.following.checked_at = Some(asked_at);
                let bytes =
                    self.following.buffer.as_ref().filter(|_| outcome.version.0 > self.cluster.epoch());
                if let Some(map) = bytes.and_then(|bytes| ClusterMap::decode(&bytes[..outcome.len])) {
                    self.update_map(map, outcome.version.0, now);
                }
            }
            Err(error) if error.kind() == ErrorKind::BufferTooSmall && self.following.capacity < CHUNK => {
                self.following.capacity =
                    narrow::<usize, _>(error.size.min(CHUNK as u64)).next_power_of_two();
                self.following.newer_at = Some(shard);
            }
            // Whoever still waits has another shard asked.
            Err(_) => {}
        }
        true
    }

    fn update_map(&mut self, map: ClusterMap, epoch: u64, now: Instant) {
        let known = self.cluster.map.shards().len().min(self.shards.len());
        let gone = Vec::from_iter((0..known).filter(|&shard| !self.cluster.is_same_shard(&map, shard)));
        let is_gone = |(key, route): (usize, &super::Route)| gone.contains(&route.shard).then_some(key);
        for key in Vec::from_iter(self.open.iter().filter_map(is_gone)) {
            self.busy.retain(|&other| other != key);
            self.close(key, &ConnectionError::Closed, now, |_| false);
        }
        self.cluster = self.cluster.updated(map, epoch);
        let parked = Vec::from_iter(self.shards.iter_mut().flat_map(|remote| remote.parked.drain(..)));
        self.parked = 0;
        for shard in gone.into_iter().chain(self.shards.len()..self.cluster.map.shards().len()) {
            let fresh = RemoteShard { generation: epoch, ..self.new_shard(shard, now) };
            if shard < self.shards.len() { self.shards[shard] = fresh } else { self.shards.push(fresh) }
        }
        self.dialing.schedule(now);
        parked.into_iter().for_each(|(job, _)| self.send(job, now));
    }
}
