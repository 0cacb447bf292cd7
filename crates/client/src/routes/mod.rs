//! A client's connections to the workers of all shards, and which of them an operation takes.
//!
//! Invariants:
//! - Every connection leads to the shard that it is filed under, and that shard is of our cluster.
//! - Nothing here waits. An operation with no connection to take is parked, or fails at once.
//! - A write whose connection broke is reported only once its node can no longer order it.

mod dialing;
mod following;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;

use self::dialing::Dialing;
use self::following::Following;
use crate::cluster_view::ClusterView;
use crate::job::{Completions, Diverted, Job};
use crate::network::Network;
use crate::path::NicPath;
use crate::session::ClientSession;
use crate::{Buffer, Error, ErrorKind};
use nvmerail_net::ConnectionError;
use nvmerail_proto::config::Address;
use nvmerail_proto::wire::{CREDITS, Op};
use nvmerail_sys::host::nic::Interface;
use nvmerail_sys::host::wake::Watch;

/// A connection unused for this long is checked before use: a write sent to a node that has
/// restarted would be in doubt for no reason.
const STALE: Duration = Duration::from_millis(1);
/// While its shard answers on others, that check may cost system calls only this often.
const RECHECK: Duration = Duration::from_millis(100);
/// A NIC that goes down wakes no one.
const LONGEST_SLEEP: Duration = Duration::from_millis(250);

pub struct Route {
    pub session: ClientSession,
    pub shard: usize,
    pub nic: usize,
    pub worker: usize,
    pub address: Address,
    pub checked_at: Instant,
}

/// The client's side of one shard.
pub struct RemoteShard {
    /// One for each NIC.
    pub paths: Vec<NicPath>,
    /// How many of each path's routes are to be connected.
    pub workers: usize,
    /// How many workers the shard has, and which of them the first route leads to.
    pub all_workers: usize,
    pub first_worker: usize,
    pub worker_loads: Vec<usize>,
    pub is_wanted: bool,
    /// Tells its dials from those of an earlier shard with the same number.
    generation: u64,
    /// Of all its connections, so 0 if there are none.
    pub credits: usize,
    /// Each with the time when it was parked.
    pub parked: VecDeque<(Job, Instant)>,
    in_flight: usize,
    heard_at: Instant,
    turn: usize,
}

impl RemoteShard {
    pub fn new(nics: usize, is_wanted: bool, now: Instant) -> Self {
        Self {
            paths: (0..nics).map(|_| NicPath::new(now)).collect(),
            workers: 1,
            all_workers: 1,
            first_worker: 0,
            worker_loads: vec![0],
            is_wanted,
            generation: 0,
            credits: 0,
            parked: VecDeque::new(),
            in_flight: 0,
            heard_at: now,
            turn: 0,
        }
    }

    /// Why it is down, if every path has failed at `since` or later.
    fn outage(&self, since: Option<Instant>) -> Option<&Error> {
        let has_failed =
            |path: &NicPath| path.failure.as_ref().is_some_and(|failure| Some(failure.at) >= since);
        let first = self.paths[0].failure.as_ref().map(|failure| &failure.error);
        first.filter(|_| self.credits == 0 && self.paths.iter().all(has_failed))
    }
}

/// A write whose connection broke.
struct InDoubt {
    until: Instant,
    job: Job,
    error: Error,
    shard: usize,
    nic: Option<usize>,
}

pub struct Routes {
    pub network: Arc<dyn Network>,
    /// Empty if the routing table chooses. That counts as one NIC.
    pub nics: Vec<Interface>,
    pub timeout: Duration,
    pub cluster: ClusterView,
    pub shards: Vec<RemoteShard>,
    pub open: Slab<Route>,
    pub dialing: Dialing,
    following: Following,
    pub done: Completions,
    pub parked: usize,
    /// The routes with operations in flight. There may be a thousand others.
    busy: Vec<usize>,
    in_flight: usize,
    in_doubt: Vec<InDoubt>,
    nic_loads: Vec<usize>,
    nic_turn: usize,
}

impl Routes {
    pub fn unfinished(&self) -> usize {
        let Completions { diverted, maps, .. } = &self.done;
        self.in_flight + self.parked + self.in_doubt.len() + diverted.len() + maps.len()
            - self.following.requests()
    }

    pub fn shard_of(&self, job: &Job) -> usize {
        match job.shard {
            Some(shard) => shard,
            None if self.shards.len() == 1 => 0,
            None => job.slot().map_or(self.cluster.home, |slot| self.cluster.map.shard_for(slot)),
        }
    }

    pub fn has_capacity_at(&self, shard: usize) -> bool {
        self.shards.get(shard).is_none_or(|remote| {
            remote.in_flight + remote.parked.len() + self.done.diverted.len()
                < if remote.credits > 0 { remote.credits } else { CREDITS }
        })
    }

    pub fn send(&mut self, job: Job, now: Instant) {
        let shard = self.shard_of(&job);
        if shard >= self.cluster.map.shards().len() {
            let problem = format!("the cluster has no shard {shard}");
            return self.done.push(job, Err(Error::new(ErrorKind::Invalid, problem)), shard, None);
        }
        // The shard of the first connection has not been dialled for its other workers yet.
        if !self.shards[shard].is_wanted && self.shards[shard].workers > 1 {
            self.shards[shard].is_wanted = true;
            self.dialing.schedule(now);
        }
        match self.pick(shard, job.failed_nic, now) {
            Some(route) => self.submit(route, job, now),
            None => self.park(shard, job, now),
        }
    }

    fn submit(&mut self, key: usize, job: Job, now: Instant) {
        let route = &mut self.open[key];
        if let Err(cause) = route.session.prepare(&job) {
            let (shard, nic, error) = (route.shard, route.nic, self.error_on(&self.open[key], &cause));
            return self.done.push(job, Err(error), shard, self.named_nic(nic));
        }
        if route.session.in_flight() == 0 {
            self.busy.push(key);
        }
        let (remote, weight) = (&mut self.shards[route.shard], job.weight());
        remote.worker_loads[route.worker] += weight;
        self.nic_loads[route.nic] += weight;
        (remote.in_flight, self.in_flight) = (remote.in_flight + 1, self.in_flight + 1);
        (remote.turn, self.nic_turn) = (route.worker + 1, route.nic + 1);
        route.session.submit(job, self.timeout, now);
    }

    /// Parks an operation until its shard has been dialled, unless it is known to be down and the
    /// wait would keep the caller from the others.
    fn park(&mut self, shard: usize, job: Job, now: Instant) {
        let remote = &mut self.shards[shard];
        let mut refusal = self.cluster.check_reachable(shard).err();
        if let Some(error) = remote.outage(None).filter(|_| !self.open.is_empty()) {
            let is_slow = |path: &NicPath| path.failure.as_ref().is_some_and(|failure| failure.was_slow);
            if job.is_blocking && !remote.paths.iter().any(is_slow) {
                remote.paths.iter_mut().for_each(|path| path.redial_now(now));
            } else {
                refusal = Some(error.clone());
            }
        }
        if let Some(error) = refusal {
            return self.done.push(job, Err(error), shard, None);
        }
        remote.is_wanted = true;
        remote.parked.push_back((job, now));
        self.parked += 1;
        self.dialing.schedule(now);
        self.poll_dials(now);
    }

    /// Sends what now has a connection, and fails what has waited for a dial in vain.
    fn unpark(&mut self, now: Instant) -> bool {
        let mut any = false;
        for shard in 0..self.shards.len() {
            while let Some(&(Job { failed_nic, .. }, since)) = self.shards[shard].parked.front() {
                let route = self.pick(shard, failed_nic, now);
                let outage = || self.shards[shard].outage(Some(since)).cloned().map(Err);
                let Some(outcome) = route.map(Ok).or_else(outage) else { break };
                let (job, _) = self.shards[shard].parked.pop_front().expect("it was just seen");
                (self.parked, any) = (self.parked - 1, true);
                match outcome {
                    Ok(route) => self.submit(route, job, now),
                    Err(error) => self.done.push(job, Err(error), shard, None),
                }
            }
        }
        any
    }

    /// A connection that has a free credit and still seems to be alive.
    fn pick(&mut self, shard: usize, avoided_nic: Option<usize>, now: Instant) -> Option<usize> {
        let since = |then| now.saturating_duration_since(then);
        loop {
            let key = self.least_loaded(shard, avoided_nic)?;
            let Route { session, checked_at, .. } = &self.open[key];
            if session.in_flight() > 0 || since(session.last_polled) <= STALE {
                return Some(key);
            }
            let is_thorough = since(self.shards[shard].heard_at) > STALE || since(*checked_at) > RECHECK;
            if self.check(key, is_thorough, now) {
                return Some(key);
            }
        }
    }

    /// The one whose worker and NIC have the least outstanding between them. Equals take turns.
    fn least_loaded(&self, shard: usize, avoided_nic: Option<usize>) -> Option<usize> {
        let remote = &self.shards[shard];
        let from = |turn: usize, count: usize| (turn.min(count)..count).chain(0..turn.min(count));
        let mut best: Option<((bool, usize), usize)> = None;
        for nic in from(self.nic_turn, remote.paths.len()) {
            for worker in from(remote.turn, remote.worker_loads.len()) {
                let cost = (Some(nic) == avoided_nic, self.nic_loads[nic] + remote.worker_loads[worker]);
                if let Some(key) = remote.paths[nic].routes[worker]
                    && best.is_none_or(|(least, _)| cost < least)
                    && self.open[key].session.has_credit()
                {
                    best = Some((cost, key));
                }
            }
        }
        best.map(|(_, key)| key)
    }

    pub fn awaits_only_writes(&self) -> bool {
        self.busy.iter().all(|&key| self.open[key].session.jobs().all(Job::is_write))
    }

    /// Takes in all that a connection has, and returns whether it is still open.
    pub fn check(&mut self, key: usize, is_thorough: bool, now: Instant) -> bool {
        if is_thorough {
            self.open[key].session.connection.arm();
            self.open[key].checked_at = now;
        }
        while self.open.contains(key) && self.poll(key, now) {}
        self.open.contains(key)
    }

    /// Does all that can be done without waiting. Returns whether there was anything.
    pub fn pump(&mut self, now: Instant) -> bool {
        let mut moved = self.poll_dials(now);
        if self.parked > 0 {
            moved |= self.unpark(now);
        }
        // Backwards, since a route that falls idle gives its place to the last.
        for place in (0..self.busy.len()).rev() {
            moved |= self.poll(self.busy[place], now);
        }
        for InDoubt { job, error, shard, nic, .. } in self.in_doubt.extract_if(.., |write| now >= write.until)
        {
            self.done.push(job, Err(error), shard, nic);
            moved = true;
        }
        moved | self.follow(now)
    }

    fn poll(&mut self, key: usize, now: Instant) -> bool {
        let named_nic = self.named_nic(self.open[key].nic);
        let Route { session, shard, nic, worker, .. } = &mut self.open[key];
        let (remote, was_busy) = (&mut self.shards[*shard], session.in_flight() > 0);
        let polled = session.poll(&*self.network, now, |job, result| {
            remote.worker_loads[*worker] -= job.weight();
            self.nic_loads[*nic] -= job.weight();
            (remote.in_flight, self.in_flight) = (remote.in_flight - 1, self.in_flight - 1);
            remote.heard_at = now;
            if let Some(result) = result {
                return self.done.push(job, result, *shard, named_nic);
            }
            remote.parked.push_back((job, now));
            (remote.is_wanted, self.parked) = (true, self.parked + 1);
        });
        if was_busy && (polled.is_err() || session.in_flight() == 0) {
            let place = self.busy.iter().position(|&other| other == key).expect("it was busy");
            self.busy.swap_remove(place);
        }
        polled.unwrap_or_else(|cause| {
            self.close(key, &cause, now, |_| false);
            true
        })
    }

    /// Ends the jobs that `is_chosen` picks. One that has left can be stopped only by closing its connection.
    pub fn cancel(&mut self, now: Instant, is_chosen: impl Fn(&Job) -> bool) {
        for (shard, remote) in self.shards.iter_mut().enumerate() {
            let (chosen, others): (VecDeque<_>, _) =
                remote.parked.drain(..).partition(|(job, _)| is_chosen(job));
            (remote.parked, self.parked) = (others, self.parked - chosen.len());
            chosen.into_iter().for_each(|(job, _)| self.done.push(job, Err(Error::cancelled()), shard, None));
        }
        let is_chosen = |job: &Job| job.op != Op::Map && is_chosen(job);
        for Diverted { job, shard, .. } in
            Vec::from_iter(self.done.diverted.extract_if(.., |diverted| is_chosen(&diverted.job)))
        {
            self.done.push(job, Err(Error::cancelled()), shard, None);
        }
        let has_any = |key: &mut usize| self.open[*key].session.jobs().any(is_chosen);
        for key in Vec::from_iter(self.busy.extract_if(.., has_any)) {
            self.close(key, &ConnectionError::Cancelled, now, |job| !is_chosen(job));
        }
    }

    /// Fences the connection, and only then hands back its buffers. Reads go on through another NIC, and so
    /// do those that `is_spared` picks.
    fn close(&mut self, key: usize, cause: &ConnectionError, now: Instant, is_spared: impl Fn(&Job) -> bool) {
        let route = self.open.remove(key);
        let (error, named_nic) = (self.error_on(&route, cause), self.named_nic(route.nic));
        let Route { session, shard, nic, worker, .. } = route;
        let remote = &mut self.shards[shard];
        remote.paths[nic].routes[worker] = None;
        remote.credits -= session.credits;
        for (job, lease_end) in session.close() {
            remote.worker_loads[worker] -= job.weight();
            self.nic_loads[nic] -= job.weight();
            (remote.in_flight, self.in_flight) = (remote.in_flight - 1, self.in_flight - 1);
            let has_another_nic = job.repeats + 1 < self.nics.len()
                && !matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Cancelled);
            if job.can_be_repeated() && (has_another_nic || is_spared(&job)) {
                remote
                    .parked
                    .push_back((Job { repeats: job.repeats + 1, failed_nic: Some(nic), ..job }, now));
                (remote.is_wanted, self.parked) = (true, self.parked + 1);
            } else if let Some(until) = lease_end {
                let error = Error::in_doubt(&job.key, &error);
                self.in_doubt.push(InDoubt { until, job, error, shard, nic: named_nic });
            } else {
                self.done.push(job, Err(error.clone()), shard, named_nic);
            }
        }
        self.dialing.schedule(now);
    }

    fn named_nic(&self, nic: usize) -> Option<usize> {
        (!self.nics.is_empty()).then_some(nic)
    }

    fn error_at(&self, shard: usize, nic: usize, address: &Address, cause: &ConnectionError) -> Error {
        Error::from_connection(self.cluster.describe(shard, address), self.nics.get(nic), cause)
    }

    fn error_on(&self, route: &Route, cause: &ConnectionError) -> Error {
        self.error_at(route.shard, route.nic, &route.address, cause)
    }

    pub fn register(&mut self, buffer: &Buffer) -> Result<(), Error> {
        for key in self.open.iter().map(|(key, _)| key).collect::<Vec<_>>() {
            let registered = self.open[key].session.connection.register(buffer.region());
            // A NIC that has gone is for the next operation to find.
            let error = registered.err().map(|cause| self.error_on(&self.open[key], &cause));
            error.filter(|error| error.kind() == ErrorKind::Memory).map_or(Ok(()), Err)?;
        }
        Ok(())
    }

    /// Asks for a signal at the next event. Returns `false` instead if there is work already.
    pub fn arm(&mut self, now: Instant) -> bool {
        self.busy.iter().for_each(|&key| self.open[key].session.connection.arm());
        self.dialing.waker.prepare();
        !self.pump(now)
    }

    /// What to wait on once it is armed, besides its waker, and for how long.
    pub fn watch(&self, now: Instant) -> (Watch<'_>, Duration) {
        let (mut watch, busy) = (Watch::default(), self.busy.iter().map(|&key| &self.open[key].session));
        busy.clone().for_each(|session| session.connection.watch(&mut watch));
        let deadlines = busy
            .filter_map(ClientSession::deadline)
            .chain(self.dialing.due)
            .chain(self.following.retry_at)
            .chain(self.in_doubt.iter().map(|write| write.until));
        (
            watch,
            deadlines
                .map(|deadline| deadline.saturating_duration_since(now))
                .fold(LONGEST_SLEEP, Duration::min),
        )
    }

    /// Sleeps until a connection, a dial or a deadline needs the client, unless one does already or `is_reached`.
    pub fn sleep(&mut self, now: Instant, longest: Duration, is_reached: impl Fn(&Self) -> bool) {
        if !self.arm(now) || is_reached(self) {
            return self.dialing.waker.cancel();
        }
        let (watch, limit) = self.watch(now);
        self.dialing.waker.sleep(watch, limit.min(longest));
    }
}
