//! Which operation comes next. It does no I/O.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::Mix;
use super::pattern::Pattern;
use super::schedule::Schedule;
use super::tally::{DataPath, Tally};
use nvmerail_proto::text::Escaped;
use nvmerail_proto::wire::{Op, Status};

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
    /// Operations to start in a second, whenever the earlier ones end. `None` is a closed loop.
    pub rate: Option<f64>,
    /// What a read asks for: the key's value, or as many bytes from the memory of its shard.
    pub read: Op,
    /// Seeds the choice of keys.
    pub seed: u64,
    pub pattern: Arc<Pattern>,
    /// Which of the pattern's groups of keys it works on.
    pub group: usize,
    /// For each group, how many of its keys have been taken to store or remove.
    pub cursors: Arc<[AtomicU64]>,
    /// For the progress bar.
    pub done: Arc<AtomicU64>,
    pub interrupted: Arc<AtomicBool>,
}

impl Job {
    /// The share of thread `number`, which keeps `depth` in flight out of `total`.
    pub fn part(&self, number: usize, depth: usize, total: usize) -> Self {
        let rate = self.rate.filter(|_| depth > 0).map(|rate| rate * depth as f64 / total as f64);
        Self { depth, rate, seed: self.seed.wrapping_add(number as u64), ..self.clone() }
    }

    pub fn writes(&self) -> bool {
        !matches!(self.work, Work::Remove { .. } | Work::Random { mix: Mix::Get, .. })
    }
}

#[derive(Clone, Copy)]
pub struct Task {
    pub op: Op,
    pub key: u64,
    /// Its latency runs from here, so one that had to wait for its turn shows it.
    due: Instant,
    /// It is in flight from here.
    sent: Instant,
}

pub struct Load {
    pub job: Job,
    tally: Tally,
    measured_from: Instant,
    schedule: Option<Schedule>,
    is_over: bool,
    random: fastrand::Rng,
    unreported: u64,
}

impl Load {
    pub fn new(job: Job, now: Instant) -> Self {
        let mut random = fastrand::Rng::with_seed(job.seed);
        let (warm_up, schedule) = match job.work {
            Work::Random { warm_up, time, .. } => {
                (warm_up, job.rate.map(|rate| Schedule::new(rate, random.f64(), now, warm_up + time)))
            }
            _ => (Duration::ZERO, None),
        };
        let (tally, measured_from) = (Tally::default(), now + warm_up);
        Self { job, tally, measured_from, schedule, is_over: false, random, unreported: 0 }
    }

    /// When the next operation is to start, if a schedule says so.
    pub fn due(&self) -> Option<Instant> {
        self.schedule.as_ref().filter(|_| !self.is_over)?.due()
    }

    /// `None` if there is nothing to start now. Unless something is [`due`](Self::due), that is the end.
    pub fn next(&mut self, now: Instant) -> Option<Task> {
        let due = match &self.schedule {
            Some(schedule) if schedule.has_lapsed(now) => None,
            Some(schedule) => schedule.due(),
            None => Some(now),
        };
        let is_early = due.is_some_and(|due| due > now);
        if is_early && !self.job.interrupted.load(Ordering::Relaxed) {
            return None;
        }
        let task = due.and_then(|due| self.choose(due, now));
        self.is_over = task.is_none();
        self.schedule.iter_mut().filter(|_| task.is_some()).for_each(Schedule::advance);
        task
    }

    fn choose(&mut self, due: Instant, sent: Instant) -> Option<Task> {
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
            Work::Random { time, .. } if due >= self.measured_from + time => return None,
            Work::Random { mix, .. } => {
                let reads = self.random.u8(..100) < mix.get_percent();
                (if reads { self.job.read } else { Op::Put }, first + stride * self.random.u64(..own_keys))
            }
        };
        Some(Task { op, key, due, sent })
    }

    pub fn end(&mut self, task: Task, path: DataPath, outcome: Result<(), OpError>, now: Instant) {
        self.unreported += 1;
        if self.unreported == 16 {
            self.job.done.fetch_add(std::mem::take(&mut self.unreported), Ordering::Relaxed);
        }
        let tally = &mut self.tally;
        if let Err(error) = outcome {
            tally.note_error(path, error.to_string());
        } else if now >= self.measured_from {
            tally.note_success(path, now - task.due);
            tally.in_flight += now - task.sent.max(self.measured_from);
            tally.elapsed = now - self.measured_from;
        }
    }

    pub fn finish(mut self) -> Tally {
        if let (Some(schedule), Work::Random { warm_up, time, .. }) = (self.schedule, self.job.work) {
            (self.tally.unsent, self.tally.elapsed) =
                (schedule.left_after(warm_up), self.tally.elapsed.max(time));
        }
        self.tally
    }
}

#[derive(Debug, thiserror::Error)]
pub enum OpError {
    #[error("key \"{}\" came back with bytes that were never stored under it", Escaped(.0))]
    WrongBytes(Vec<u8>),
    #[error("the node answered {0:?}")]
    Status(Status),
    #[error("{}", String::from_utf8_lossy(.0))]
    Refused(Vec<u8>),
    #[error(transparent)]
    Client(nvmerail_client::Error),
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::{Outcome, Recipe};

    const MS: Duration = Duration::from_millis(1);

    /// One operation at a time for a second, at 100 a second, against a server that takes `service`.
    fn open_loop(warm_up: Duration, service: impl Fn(u64) -> Duration) -> Tally {
        let mut now = Instant::now();
        let job = Job {
            work: Work::Random { mix: Mix::Get, warm_up, time: 1000 * MS },
            depth: 1,
            rate: Some(100.0),
            read: Op::Get,
            seed: 1,
            pattern: Arc::new(Pattern::new(&Recipe::new(1, 1, Vec::new()))),
            group: 0,
            cursors: Arc::new([AtomicU64::new(0)]),
            done: Arc::default(),
            interrupted: Arc::default(),
        };
        let mut load = Load::new(job, now);
        while let Some(due) = load.due() {
            assert!(due <= now || load.next(now).is_none(), "it started early");
            now = now.max(due);
            if let Some(task) = load.next(now) {
                now += service(load.tally.total.ops());
                load.end(task, DataPath { shard: 0, nic: None }, Ok(()), now);
            }
        }
        load.finish()
    }

    #[test]
    fn a_stall_counts_against_every_operation_that_was_due_during_it() {
        let tally = open_loop(Duration::ZERO, |number| if number == 10 { 200 * MS } else { MS });
        let latency = &tally.total.latency_ns;
        // The k-th after it takes 200 - 9k ms. A closed loop would have seen one slow operation.
        assert_eq!((latency.len(), latency.count_between(100_000_000, u64::MAX), tally.unsent), (100, 12, 0));
    }

    #[test]
    fn a_rate_that_cannot_be_met_ends_in_time_and_counts_what_was_not_sent() {
        let tally = open_loop(Duration::ZERO, |_| 100 * MS);
        assert_eq!((tally.total.ops(), tally.unsent), (20, 80));
    }

    #[test]
    fn an_operation_that_waits_for_its_turn_is_not_in_flight() {
        let depth = |service| Outcome::new(&open_loop(100 * MS, |_| service), 1).achieved_depth;
        let (behind, half_idle) = (depth(100 * MS), depth(5 * MS));
        assert!((behind - 1.0).abs() < 1e-9 && (half_idle - 0.5).abs() < 0.01, "{behind} and {half_idle}");
    }

    #[test]
    fn what_was_due_in_the_warm_up_is_not_counted_as_unsent() {
        assert_eq!(open_loop(500 * MS, |_| 1000 * MS).unsent, 100);
    }
}
