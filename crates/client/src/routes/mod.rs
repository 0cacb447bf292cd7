//! A client's connections to the workers of all shards, and which of them an operation takes.
//!
//! Invariants:
//! - Every connection leads to the shard that it is filed under, and that shard has our map.
//! - Nothing here waits. An operation with no connection to take is parked, or fails at once.
//! - A write whose connection broke is reported only once its node can no longer order it.

mod dialing;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;

use self::dialing::Dialing;
use crate::connection::Connection;
use crate::directory::Directory;
use crate::lane::Lane;
use crate::network::Network;
use crate::order::{Done, Order};
use crate::{Buffer, Error, ErrorKind};
use nvmerail_net::ConnectionError;
use nvmerail_proto::config::Address;
use nvmerail_proto::wire::CREDITS;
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
    pub connection: Connection,
    pub shard: usize,
    pub nic: usize,
    pub worker: usize,
    pub address: Address,
    pub checked_at: Instant,
}

/// The client's side of one shard.
pub struct Remote {
    /// One for each NIC.
    pub lanes: Vec<Lane>,
    /// How many of each lane's routes are to be connected.
    pub workers: usize,
    pub worker_loads: Vec<usize>,
    pub is_wanted: bool,
    /// Of all its connections, so 0 if there are none.
    pub credits: usize,
    /// Each with the time when it was parked.
    pub parked: VecDeque<(Order, Instant)>,
    in_flight: usize,
    heard_at: Instant,
    turn: usize,
}

impl Remote {
    pub fn new(nics: usize, is_wanted: bool, now: Instant) -> Self {
        Self {
            lanes: (0..nics).map(|_| Lane::new(now)).collect(),
            workers: 1,
            worker_loads: vec![0],
            is_wanted,
            credits: 0,
            parked: VecDeque::new(),
            in_flight: 0,
            heard_at: now,
            turn: 0,
        }
    }

    /// Why it is down, if every lane has failed at `since` or later.
    fn outage(&self, since: Option<Instant>) -> Option<&Error> {
        let has_failed = |lane: &Lane| lane.failure.as_ref().is_some_and(|failure| Some(failure.at) >= since);
        let first = self.lanes[0].failure.as_ref().map(|failure| &failure.error);
        first.filter(|_| self.credits == 0 && self.lanes.iter().all(has_failed))
    }
}

/// A write whose connection broke.
struct InDoubt {
    until: Instant,
    order: Order,
    error: Error,
    shard: usize,
    nic: Option<usize>,
}

pub struct Routes {
    pub network: Arc<dyn Network>,
    /// Empty if the routing table chooses. That counts as one NIC.
    pub nics: Vec<Interface>,
    pub timeout: Duration,
    pub directory: Directory,
    pub shards: Vec<Remote>,
    pub open: Slab<Route>,
    pub dialing: Dialing,
    pub done: Done,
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
        self.in_flight + self.parked + self.in_doubt.len()
    }

    pub fn shard_of(&self, order: &Order) -> usize {
        match order.shard {
            Some(shard) => shard,
            None if order.op.is_on_key() => self.directory.map.shard_of(&order.key),
            None => self.directory.home,
        }
    }

    pub fn has_room_for(&self, order: &Order) -> bool {
        self.shards.get(self.shard_of(order)).is_none_or(|remote| {
            remote.in_flight + remote.parked.len() < if remote.credits > 0 { remote.credits } else { CREDITS }
        })
    }

    pub fn send(&mut self, order: Order, now: Instant) {
        let shard = self.shard_of(&order);
        if shard >= self.shards.len() {
            let problem = format!("the cluster has no shard {shard}; start the listing again from cursor 0");
            return self.done.push(order, Err(Error::new(ErrorKind::Invalid, problem)), shard, None);
        }
        match self.pick(shard, order.failed_nic, now) {
            Some(route) => self.submit(route, order, now),
            None => self.park(shard, order, now),
        }
    }

    fn submit(&mut self, key: usize, order: Order, now: Instant) {
        let route = &mut self.open[key];
        if let Err(cause) = route.connection.prepare(&order) {
            let (shard, nic, error) = (route.shard, route.nic, self.blame(&self.open[key], &cause));
            return self.done.push(order, Err(error), shard, self.named_nic(nic));
        }
        if route.connection.in_flight() == 0 {
            self.busy.push(key);
        }
        let (remote, weight) = (&mut self.shards[route.shard], order.weight());
        remote.worker_loads[route.worker] += weight;
        self.nic_loads[route.nic] += weight;
        (remote.in_flight, self.in_flight) = (remote.in_flight + 1, self.in_flight + 1);
        (remote.turn, self.nic_turn) = (route.worker + 1, route.nic + 1);
        route.connection.submit(order, self.timeout, now);
    }

    /// Parks an operation until its shard has been dialled, unless it is known to be down and the
    /// wait would keep the caller from the others.
    fn park(&mut self, shard: usize, order: Order, now: Instant) {
        let remote = &mut self.shards[shard];
        let mut refusal = self.directory.check_reachable(shard).err();
        if let Some(error) = remote.outage(None).filter(|_| !self.open.is_empty()) {
            let is_slow = |lane: &Lane| lane.failure.as_ref().is_some_and(|failure| failure.was_slow);
            if order.is_blocking && !remote.lanes.iter().any(is_slow) {
                remote.lanes.iter_mut().for_each(|lane| lane.hurry(now));
            } else {
                refusal = Some(error.clone());
            }
        }
        if let Some(error) = refusal {
            return self.done.push(order, Err(error), shard, None);
        }
        remote.is_wanted = true;
        remote.parked.push_back((order, now));
        self.parked += 1;
        self.dialing.review(now);
        self.tend(now);
    }

    /// Sends what now has a connection, and fails what has waited for a dial in vain.
    fn unpark(&mut self, now: Instant) -> bool {
        let mut any = false;
        for shard in 0..self.shards.len() {
            while let Some(&(Order { failed_nic, .. }, since)) = self.shards[shard].parked.front() {
                let route = self.pick(shard, failed_nic, now);
                let outage = || self.shards[shard].outage(Some(since)).cloned().map(Err);
                let Some(verdict) = route.map(Ok).or_else(outage) else { break };
                let (order, _) = self.shards[shard].parked.pop_front().expect("it was just seen");
                (self.parked, any) = (self.parked - 1, true);
                match verdict {
                    Ok(route) => self.submit(route, order, now),
                    Err(error) => self.done.push(order, Err(error), shard, None),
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
            let Route { connection, checked_at, .. } = &self.open[key];
            if connection.in_flight() > 0 || since(connection.last_polled) <= STALE {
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
        for nic in from(self.nic_turn, remote.lanes.len()) {
            for worker in from(remote.turn, remote.worker_loads.len()) {
                let cost = (Some(nic) == avoided_nic, self.nic_loads[nic] + remote.worker_loads[worker]);
                if let Some(key) = remote.lanes[nic].routes[worker]
                    && best.is_none_or(|(least, _)| cost < least)
                    && self.open[key].connection.has_credit()
                {
                    best = Some((cost, key));
                }
            }
        }
        best.map(|(_, key)| key)
    }

    /// Takes in all that a connection has, and returns whether it is still open.
    pub fn check(&mut self, key: usize, is_thorough: bool, now: Instant) -> bool {
        if is_thorough {
            self.open[key].connection.link.arm();
            self.open[key].checked_at = now;
        }
        while self.open.contains(key) && self.poll(key, now) {}
        self.open.contains(key)
    }

    /// Does all that can be done without waiting. Returns whether there was anything.
    pub fn pump(&mut self, now: Instant) -> bool {
        let mut moved = self.tend(now);
        if self.parked > 0 {
            moved |= self.unpark(now);
        }
        // Backwards, since a route that falls idle gives its place to the last.
        for place in (0..self.busy.len()).rev() {
            moved |= self.poll(self.busy[place], now);
        }
        for InDoubt { order, error, shard, nic, .. } in
            self.in_doubt.extract_if(.., |write| now >= write.until)
        {
            self.done.push(order, Err(error), shard, nic);
            moved = true;
        }
        moved
    }

    fn poll(&mut self, key: usize, now: Instant) -> bool {
        let named_nic = self.named_nic(self.open[key].nic);
        let Route { connection, shard, nic, worker, .. } = &mut self.open[key];
        let (remote, was_busy) = (&mut self.shards[*shard], connection.in_flight() > 0);
        let polled = connection.poll(&*self.network, now, |order, result| {
            remote.worker_loads[*worker] -= order.weight();
            self.nic_loads[*nic] -= order.weight();
            (remote.in_flight, self.in_flight) = (remote.in_flight - 1, self.in_flight - 1);
            remote.heard_at = now;
            self.done.push(order, result, *shard, named_nic);
        });
        if was_busy && (polled.is_err() || connection.in_flight() == 0) {
            let place = self.busy.iter().position(|&other| other == key).expect("it was busy");
            self.busy.swap_remove(place);
        }
        polled.unwrap_or_else(|cause| {
            self.close(key, &cause, now);
            true
        })
    }

    /// Fences the connection, and only then hands back its buffers. Reads go on through another NIC.
    fn close(&mut self, key: usize, cause: &ConnectionError, now: Instant) {
        let route = self.open.remove(key);
        let (error, named_nic) = (self.blame(&route, cause), self.named_nic(route.nic));
        let Route { connection, shard, nic, worker, .. } = route;
        let remote = &mut self.shards[shard];
        remote.lanes[nic].routes[worker] = None;
        remote.credits -= connection.credits;
        for (order, lease_end) in connection.close() {
            remote.worker_loads[worker] -= order.weight();
            self.nic_loads[nic] -= order.weight();
            (remote.in_flight, self.in_flight) = (remote.in_flight - 1, self.in_flight - 1);
            if order.can_be_repeated()
                && order.repeats + 1 < self.nics.len()
                && error.kind() != ErrorKind::TimedOut
            {
                remote
                    .parked
                    .push_back((Order { repeats: order.repeats + 1, failed_nic: Some(nic), ..order }, now));
                self.parked += 1;
            } else if let Some(until) = lease_end {
                let error = Error::in_doubt(&order.key, &error);
                self.in_doubt.push(InDoubt { until, order, error, shard, nic: named_nic });
            } else {
                self.done.push(order, Err(error.clone()), shard, named_nic);
            }
        }
        self.dialing.review(now);
    }

    fn named_nic(&self, nic: usize) -> Option<usize> {
        (!self.nics.is_empty()).then_some(nic)
    }

    fn blame(&self, route: &Route, cause: &ConnectionError) -> Error {
        Error::from_link(
            self.directory.describe(route.shard, &route.address),
            self.nics.get(route.nic),
            cause,
        )
    }

    pub fn register(&mut self, buffer: &Buffer) -> Result<(), Error> {
        for key in self.open.iter().map(|(key, _)| key).collect::<Vec<_>>() {
            let registered = self.open[key].connection.link.register(buffer.region());
            // A NIC that has gone is for the next operation to find.
            let error = registered.err().map(|cause| self.blame(&self.open[key], &cause));
            error.filter(|error| error.kind() == ErrorKind::Memory).map_or(Ok(()), Err)?;
        }
        Ok(())
    }

    /// Sleeps until a connection, a dial or a deadline needs the client, unless one does already.
    pub fn sleep(&mut self, now: Instant, longest: Duration) {
        self.busy.iter().for_each(|&key| self.open[key].connection.link.arm());
        self.dialing.waker.prepare();
        if self.pump(now) {
            return self.dialing.waker.cancel();
        }
        let (mut watch, busy) = (Watch::default(), self.busy.iter().map(|&key| &self.open[key].connection));
        busy.clone().for_each(|connection| connection.link.watch(&mut watch));
        let deadlines = busy
            .filter_map(Connection::deadline)
            .chain(self.dialing.due)
            .chain(self.in_doubt.iter().map(|write| write.until));
        let limit = deadlines
            .map(|deadline| deadline.saturating_duration_since(now))
            .fold(LONGEST_SLEEP.min(longest), Duration::min);
        self.dialing.waker.sleep(watch, limit);
    }
}
