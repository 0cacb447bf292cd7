//! Which operation comes next. It does no I/O.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::Mix;
use super::pattern::Pattern;
use super::tally::{Tally, Way};
use crate::wire::Op;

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
    /// Which of the pattern's groups of keys it works on.
    pub group: usize,
    /// For each group, how many of its keys have been taken to store or remove.
    pub cursors: Arc<[AtomicU64]>,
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
        let Job { work, pattern, group, cursors, interrupted, .. } = &self.job;
        let (first, stride) = (*group as u64, cursors.len() as u64);
        let own_keys = pattern.keys.saturating_sub(first).div_ceil(stride);
        let in_turn = |keys| {
            Some(first + stride * cursors[*group].fetch_add(1, Ordering::Relaxed)).filter(|&key| key < keys)
        };
        let (op, key) = match *work {
            _ if self.tally.total.errors >= MAX_ERRORS || own_keys == 0 => return None,
            Work::Remove { keys } => (Op::Delete, in_turn(keys)?),
            _ if interrupted.load(Ordering::Relaxed) => return None,
            Work::Store if self.tally.total.errors > 0 => return None,
            Work::Store => (Op::Put, in_turn(pattern.keys)?),
            Work::Random { time, .. } if now >= self.measured_from + time => return None,
            Work::Random { mix, .. } => {
                let reads =
                    mix == Mix::Get || (mix == Mix::Mixed && self.random.u8(..100) < MIXED_GET_PERCENT);
                (if reads { Op::Get } else { Op::Put }, first + stride * self.random.u64(..own_keys))
            }
        };
        Some(Task { op, key, started: now })
    }

    pub fn end(&mut self, task: Task, way: Way, outcome: Result<(), String>, now: Instant) {
        self.unreported += 1;
        if self.unreported == 16 {
            self.job.done.fetch_add(std::mem::take(&mut self.unreported), Ordering::Relaxed);
        }
        let tally = &mut self.tally;
        if let Err(error) = outcome {
            tally.note_error(way, error);
        } else if now >= self.measured_from {
            tally.note_success(way, now - task.started);
            tally.in_flight += now - task.started.max(self.measured_from);
            tally.elapsed = now - self.measured_from;
        }
    }
}

pub fn wrong_bytes(name: &[u8]) -> String {
    format!("key \"{}\" came back with bytes that were never stored under it", crate::text::Escaped(name))
}
