//! Which operation comes next, and the tally of those that have ended. It does no I/O.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use super::Mix;
use super::pattern::Pattern;
use crate::wire::Op;

const HOUR_NS: u64 = 3_600_000_000_000;
const MIXED_GET_PERCENT: u8 = 70;
/// A run that fails this often is not measuring anything.
const MAX_ERRORS: u64 = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Work {
    /// Every key once.
    Store,
    /// Uniformly random keys.
    Random {
        mix: Mix,
        warm_up: Duration,
        time: Duration,
    },
    Remove {
        keys: u64,
    },
}

/// Several threads may share one job, each with a part of its depth.
#[derive(Clone)]
pub struct Job {
    pub work: Work,
    pub depth: usize,
    pub pattern: Arc<Pattern>,
    pub started: Instant,
    /// The next key to store or remove.
    pub cursor: Arc<AtomicU64>,
    /// For the progress bar.
    pub done: Arc<AtomicU64>,
    pub interrupted: Arc<AtomicBool>,
}

#[derive(Clone, Copy)]
pub struct Task {
    pub op: Op,
    pub key: u64,
    started: Instant,
}

/// It counts the operations that ended after the warm-up. Those in flight at the end run out, so
/// that the slowest are not lost from the percentiles.
pub struct Tally {
    pub ops: u64,
    pub errors: u64,
    pub first_error: Option<String>,
    pub latency_ns: Histogram<u64>,
    /// The time that operations spent in flight after the warm-up, added up.
    pub in_flight: Duration,
    pub elapsed: Duration,
}

impl Default for Tally {
    fn default() -> Self {
        let latency_ns = Histogram::new_with_max(HOUR_NS, 3).expect("the bounds are valid");
        Self {
            ops: 0,
            errors: 0,
            first_error: None,
            latency_ns,
            in_flight: Duration::ZERO,
            elapsed: Duration::ZERO,
        }
    }
}

impl Tally {
    pub fn merge(&mut self, other: Self) {
        self.ops += other.ops;
        self.errors += other.errors;
        self.first_error = self.first_error.take().or(other.first_error);
        self.latency_ns += other.latency_ns;
        self.in_flight += other.in_flight;
        self.elapsed = self.elapsed.max(other.elapsed);
    }
}

pub struct Load {
    pub job: Job,
    pub tally: Tally,
    measured_from: Instant,
    random: fastrand::Rng,
    unreported: u64,
}

impl Load {
    pub fn new(job: Job, now: Instant) -> Self {
        let warm_up = if let Work::Random { warm_up, .. } = job.work { warm_up } else { Duration::ZERO };
        Self {
            job,
            tally: Tally::default(),
            measured_from: now + warm_up,
            random: fastrand::Rng::new(),
            unreported: 0,
        }
    }

    /// `None` once there is no more to start.
    pub fn next(&mut self, now: Instant) -> Option<Task> {
        let Job { work, pattern, cursor, interrupted, .. } = &self.job;
        let in_turn = |keys| Some(cursor.fetch_add(1, Ordering::Relaxed)).filter(|&key| key < keys);
        let (op, key) = match *work {
            _ if self.tally.errors >= MAX_ERRORS => return None,
            Work::Remove { keys } => (Op::Delete, in_turn(keys)?),
            _ if interrupted.load(Ordering::Relaxed) => return None,
            Work::Store if self.tally.errors > 0 => return None,
            Work::Store => (Op::Put, in_turn(pattern.keys)?),
            Work::Random { time, .. } if now >= self.measured_from + time => return None,
            Work::Random { mix, .. } => {
                let reads =
                    mix == Mix::Get || (mix == Mix::Mixed && self.random.u8(..100) < MIXED_GET_PERCENT);
                (if reads { Op::Get } else { Op::Put }, self.random.u64(..pattern.keys))
            }
        };
        Some(Task { op, key, started: now })
    }

    pub fn end(&mut self, task: Task, outcome: Result<(), String>, now: Instant) {
        self.unreported += 1;
        if self.unreported == 16 {
            self.job.done.fetch_add(std::mem::take(&mut self.unreported), Ordering::Relaxed);
        }
        let tally = &mut self.tally;
        if let Err(error) = outcome {
            tally.errors += 1;
            tally.first_error.get_or_insert(error);
        } else if now >= self.measured_from {
            tally.ops += 1;
            tally
                .latency_ns
                .saturating_record(u64::try_from((now - task.started).as_nanos()).unwrap_or(u64::MAX));
            tally.in_flight += now - task.started.max(self.measured_from);
            tally.elapsed = now - self.measured_from;
        }
    }
}

pub fn wrong_bytes(name: &[u8]) -> String {
    format!("key \"{}\" came back with bytes that were never stored under it", crate::text::Escaped(name))
}
