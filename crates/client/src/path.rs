//! The connections from one NIC to one shard, and when to dial the next that is missing.

use std::time::{Duration, Instant};

use crate::Error;

const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const LAST_BACKOFF: Duration = Duration::from_secs(1);
/// After this long with no further try, a failure says nothing about the present.
const FAILURE_LIFE: Duration = Duration::from_secs(2);

pub struct Failure {
    pub error: Error,
    pub at: Instant,
    /// Whether it took long to fail, as it does when a machine is gone and not just its process.
    pub was_slow: bool,
}

/// It has at most one dial in flight.
pub struct NicPath {
    /// For each worker, the key of its connection.
    pub routes: Vec<Option<usize>>,
    /// Of the last dial.
    pub failure: Option<Failure>,
    is_dialing: bool,
    failures: usize,
    redial_at: Instant,
    backoff: Duration,
}

impl NicPath {
    pub fn new(now: Instant) -> Self {
        let (routes, failure) = (vec![None], None);
        Self { routes, failure, is_dialing: false, failures: 0, redial_at: now, backoff: FIRST_BACKOFF }
    }

    fn missing(&self, workers: usize) -> impl Iterator<Item = usize> {
        (0..workers).filter(|&worker| self.routes[worker].is_none())
    }

    /// Whether it has all its connections, or has tried.
    pub fn is_settled(&self, workers: usize) -> bool {
        self.failure.is_some() || self.missing(workers).next().is_none()
    }

    /// `None` if there is nothing to dial, or a dial is in flight.
    pub fn due(&self, workers: usize) -> Option<Instant> {
        (!self.is_dialing && self.missing(workers).next().is_some()).then_some(self.redial_at)
    }

    pub fn redial_now(&mut self, now: Instant) {
        self.redial_at = now;
    }

    /// Returns the worker to dial.
    pub fn begin(&mut self, workers: usize, now: Instant) -> usize {
        self.is_dialing = true;
        self.failure.take_if(|failure| now.saturating_duration_since(failure.at) > FAILURE_LIFE);
        // A restarted node may have fewer workers, but has the first. Otherwise one that refuses
        // must not keep the path from the others.
        let missing: Vec<_> = self.missing(workers).collect();
        missing[if missing.len() == workers { 0 } else { self.failures % missing.len() }]
    }

    pub fn succeed(&mut self, worker: usize, route: usize) {
        self.routes[worker] = Some(route);
        (self.is_dialing, self.failure, self.backoff) = (false, None, FIRST_BACKOFF);
    }

    pub fn fail(&mut self, error: Error, began: Instant, at: Instant) {
        self.failure = Some(Failure { error, at, was_slow: at - began > LAST_BACKOFF });
        (self.is_dialing, self.failures) = (false, self.failures + 1);
        self.redial_at = at + self.backoff;
        self.backoff = LAST_BACKOFF.min(self.backoff * 2);
    }
}
