//! Following a cluster's slots as they move or fail over: fetching a newer map, and sending operations again under it.
//!
//! Invariants:
//! - Only an operation that has certainly had no effect is sent again.
//! - A map never gives way to an older one.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::{RemoteShard, Route, Routes};
use crate::job::{Diverted, Job};
use crate::{Buffer, Error, ErrorKind, Operation};
use nvmerail_net::ConnectionError;
use nvmerail_proto::config::ClusterMap;
use nvmerail_proto::limits::{CHUNK, PAGE, narrow};
use nvmerail_proto::wire::Op;

/// How long a failure is held back to see whether its slot has moved, and how long the answer to that holds.
const CHECK_LIMIT: Duration = Duration::from_secs(1);
const CHECK_LIFE: Duration = Duration::from_millis(100);
/// How long it is tried again if its slot has a backup. After that, the shard's next failures are reported at once.
const FAILOVER_LIMIT: Duration = Duration::from_secs(10);
/// A shard that has been silent for this long may have been replaced. The others are then asked, at this interval.
const SILENCE: Duration = Duration::from_secs(1);
const LOOK_INTERVAL: Duration = Duration::from_millis(200);
/// One that has handed its slots over in good order says so within this time.
const REDIRECT_LIMIT: Duration = Duration::from_millis(400);
/// Between two tries while nodes disagree about a slot. It doubles from the first to the longest.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Following {
    /// The shards that are being asked for their maps, and since when.
    asking: Vec<(usize, Instant)>,
    next_look: Option<Instant>,
    /// Since when the map has shown that some silent shard has been replaced.
    replaced_at: Option<Instant>,
    /// The shards whose failover has been awaited in vain under this map, each with its last failure.
    overdue: BTreeMap<usize, Instant>,
    /// When an operation last had to wait.
    waited_at: Option<Instant>,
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
        self.asking.len()
    }

    /// One request at a time is enough, unless it has gone to a shard that hangs.
    fn may_ask(&self, now: Instant) -> bool {
        self.asking.iter().all(|&(_, since)| now.saturating_duration_since(since) >= LOOK_INTERVAL)
    }

    fn is_asking(&self, shard: usize) -> bool {
        self.asking.iter().any(|&(asked, _)| asked == shard)
    }
}

impl Routes {
    /// Returns whether it did anything.
    #[inline]
    pub(super) fn follow(&mut self, now: Instant) -> bool {
        let is_look_due = self.done.follows_moves && self.following.next_look.is_none_or(|due| now >= due);
        let has_left = is_look_due && self.leave_silent_shards(now);
        let has_work =
            !self.done.maps.is_empty() || !self.done.diverted.is_empty() || self.following.newer_at.is_some();
        (has_work && self.follow_now(now)) | has_left
    }

    /// A node that hangs or has lost its power closes no connection. Returns whether this has closed any.
    fn leave_silent_shards(&mut self, now: Instant) -> bool {
        self.following.next_look = Some(now + LOOK_INTERVAL);
        let is_long = |since: Instant| now.saturating_duration_since(since) >= SILENCE;
        let is_silent = |&key: &usize| {
            let session = &self.open[key].session;
            is_long(session.silent_since) && session.jobs().any(|job| job.slot().is_some())
        };
        let is_replaced = |&key: &usize| {
            let Route { session, shard, .. } = &self.open[key];
            self.cluster.map.shards()[*shard].is_away
                && session.jobs().any(|job| self.shard_of(job) != *shard)
        };
        let (mut replaced, others): (Vec<_>, Vec<_>) =
            self.busy.iter().copied().filter(is_silent).partition(is_replaced);
        self.following.replaced_at.take_if(|_| replaced.is_empty());
        if !replaced.is_empty() && now < *self.following.replaced_at.get_or_insert(now) + REDIRECT_LIMIT {
            replaced.clear();
        }
        let is_dialed_in_vain = |&shard: &usize| {
            self.shards[shard].parked.iter().any(|(job, since)| is_long(*since) && job.slot().is_some())
        };
        let silent = others.first().map(|&key| self.open[key].shard);
        if let Some(shard) = silent.or_else(|| (0..self.shards.len()).find(is_dialed_in_vain)) {
            self.following.newer_at = self.following.newer_at.or(self.any_shard_but(shard));
        }
        for &key in &replaced {
            self.busy.retain(|&other| other != key);
            self.close(key, &ConnectionError::TimedOut, now, |_| true);
        }
        if !replaced.is_empty() {
            self.take_parked().into_iter().for_each(|(job, _)| self.send(job, now));
        }
        !replaced.is_empty()
    }

    fn take_parked(&mut self) -> Vec<(Job, Instant)> {
        self.parked = 0;
        self.shards.iter_mut().flat_map(|remote| remote.parked.drain(..)).collect()
    }

    fn follow_now(&mut self, now: Instant) -> bool {
        let mut moved = self.take_map(now);
        let is_due = self.following.retry_at.take_if(|due| now >= *due).is_some();
        for diverted in std::mem::take(&mut self.done.diverted) {
            moved |= self.redirect(diverted, is_due, now);
        }
        if self.done.diverted.is_empty() {
            self.following.retry_at = None;
        } else if self.following.retry_at.is_none() {
            if self.following.waited_at.replace(now).is_none_or(|last| now > last + 2 * LONGEST_PAUSE) {
                self.following.pause = Duration::ZERO;
            }
            self.following.pause = (2 * self.following.pause).clamp(FIRST_PAUSE, LONGEST_PAUSE);
            self.following.retry_at = Some(now + self.following.pause);
        }
        if self.following.may_ask(now)
            && let Some(shard) =
                self.following.newer_at.take().filter(|&shard| !self.following.is_asking(shard))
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
        job.awaits_failover |= job.slot().is_some_and(|slot| self.cluster.map.has_backup(slot));
        let overdue = &mut self.following.overdue;
        let is_overdue =
            waited >= FAILOVER_LIMIT || overdue.get(shard).is_some_and(|&last| now < last + FAILOVER_LIMIT);
        if is_overdue && job.awaits_failover {
            overdue.insert(*shard, now);
        }
        let awaits_failover = theirs.is_none() && job.awaits_failover && !is_overdue;
        let is_worth_a_try = is_due && (awaits_failover || (theirs.is_some() && !is_behind));
        if waited < self.timeout && (self.shard_of(job) != *shard || is_worth_a_try) {
            if awaits_failover && is_due && self.following.may_ask(now) {
                self.following.newer_at = self.following.newer_at.or(self.any_shard_but(*shard));
            }
            self.send(diverted.job, now);
            return true;
        }
        if waited >= self.timeout
            || (theirs.is_none() && !awaits_failover && (is_checked || waited >= CHECK_LIMIT))
        {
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
        if (is_new || is_due) && self.following.may_ask(now) {
            let source = if is_behind { Some(*shard) } else { self.any_shard_but(*shard) };
            if source.is_none() && theirs.is_none() && !awaits_failover {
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
                && !self.following.is_asking(shard)
                && self.cluster.check_reachable(shard).is_ok()
                && self.shards[shard].outage(None).is_none()
        };
        (1..=count).map(|step| (last + step) % count).find(may_answer)
    }

    fn ask_for_map(&mut self, shard: usize, now: Instant) {
        let capacity = self.following.capacity.max(PAGE);
        let kept = self.following.buffer.take().filter(|buffer| buffer.size() >= capacity);
        let buffer = kept.unwrap_or_else(|| vec![0; capacity].into());
        self.following.asking.push((shard, now));
        self.following.last_asked = shard;
        self.send(Job::new(Operation::at(shard, Op::Map, b"", 0, Some(buffer)), false), now);
    }

    fn take_map(&mut self, now: Instant) -> bool {
        let Some((shard, mut buffers, result)) = self.done.maps.pop() else { return false };
        let place = self.following.asking.iter().position(|&(asked, _)| asked == shard);
        let (_, asked_at) =
            self.following.asking.remove(place.expect("a map comes only when it was asked for"));
        self.following.buffer = buffers.0.pop();
        match result {
            Ok(outcome) => {
                self.following.checked_at = self.following.checked_at.max(Some(asked_at));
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
        let is_gone = |(key, route): (usize, &Route)| gone.contains(&route.shard).then_some(key);
        for key in Vec::from_iter(self.open.iter().filter_map(is_gone)) {
            self.busy.retain(|&other| other != key);
            self.close(key, &ConnectionError::Closed, now, |_| false);
        }
        self.cluster = self.cluster.updated(map, epoch);
        let parked = self.take_parked();
        for shard in gone.into_iter().chain(self.shards.len()..self.cluster.map.shards().len()) {
            let fresh = RemoteShard { generation: epoch, ..self.new_shard(shard, now) };
            if shard < self.shards.len() { self.shards[shard] = fresh } else { self.shards.push(fresh) }
        }
        self.following.next_look = None;
        self.following.overdue.clear();
        self.dialing.schedule(now);
        parked.into_iter().for_each(|(job, _)| self.send(job, now));
    }
}
