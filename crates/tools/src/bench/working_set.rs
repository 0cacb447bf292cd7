//! The values that a benchmark works on: storing them, running a load on them, and removing them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::load::{Job, Work};
use super::pattern::{Pattern, Recipe};
use super::tally::Tally;
use super::{Target, Workload};
use crate::{ToolError, progress};
use nvmerail_proto::limits::narrow;
use nvmerail_proto::text::{Size, count};
use nvmerail_proto::wire::Op;

/// What storing and removing keep in flight.
const BULK_BYTES: usize = 16 << 20;
const MAX_BULK_DEPTH: usize = 128;

pub struct WorkingSet {
    pattern: Arc<Pattern>,
    interrupted: Arc<AtomicBool>,
    shows_progress: bool,
    read: Op,
    reached: u64,
}

impl WorkingSet {
    pub fn new(recipe: &Recipe, interrupted: &Arc<AtomicBool>) -> Self {
        let (pattern, interrupted) = (Arc::new(Pattern::new(recipe)), Arc::clone(interrupted));
        Self { pattern, interrupted, shows_progress: false, read: Op::Get, reached: 0 }
    }

    pub fn with_progress(self) -> Self {
        Self { shows_progress: true, ..self }
    }

    /// Its values need not be stored, since a load on it reads only the node's memory.
    pub fn in_memory(self) -> Self {
        Self { read: Op::Probe, ..self }
    }

    pub fn keys(&self) -> u64 {
        self.pattern.keys
    }

    /// The keys below this may have been stored through this handle.
    pub fn reached(&self) -> u64 {
        self.reached
    }

    pub fn store(&mut self, target: &mut dyn Target) -> Result<(), ToolError> {
        let size = self.pattern.size();
        let label = format!("storing {} of {}", count(self.keys(), "value"), Size::of(size));
        let job = self.job(target, Work::Store, (BULK_BYTES / size.max(1)).clamp(1, MAX_BULK_DEPTH));
        let tally = self.perform(target, &label, &job);
        let furthest = job.cursors.iter().map(|cursor| cursor.load(Ordering::Relaxed)).max().unwrap_or(0);
        self.reached = self.keys().min(furthest * job.cursors.len() as u64);
        tally?.first_error.map_or(Ok(()), |error| Err(ToolError::Fill(error)))
    }

    /// The same `seed` picks the same keys in the same order.
    pub fn load(
        &self,
        target: &mut dyn Target,
        workload: Workload,
        warm_up: Duration,
        time: Duration,
        seed: u64,
    ) -> Result<Tally, ToolError> {
        let job = self.job(target, Work::Random { mix: workload.op, warm_up, time }, workload.depth);
        self.perform(target, &workload.to_string(), &Job { rate: workload.rate, seed, ..job })
    }

    /// Removes the first `keys`, also after an interruption.
    pub fn remove(&self, target: &mut dyn Target, keys: u64) -> Result<(), ToolError> {
        let job = self.job(target, Work::Remove { keys }, MAX_BULK_DEPTH);
        let tally = self.perform(target, "removing them", &job)?;
        let (count, prefix) = (keys - tally.total.ops(), self.pattern.prefix.clone());
        tally.first_error.map_or(Ok(()), |cause| Err(ToolError::Leftovers { count, prefix, cause }))
    }

    fn job(&self, target: &dyn Target, work: Work, depth: usize) -> Job {
        Job {
            work,
            depth,
            rate: None,
            read: self.read,
            seed: 0,
            pattern: Arc::clone(&self.pattern),
            group: 0,
            cursors: (0..target.tags().len().max(1)).map(|_| AtomicU64::new(0)).collect(),
            done: Arc::default(),
            interrupted: Arc::clone(&self.interrupted),
        }
    }

    fn perform(&self, target: &mut dyn Target, label: &str, job: &Job) -> Result<Tally, ToolError> {
        let started = Instant::now();
        let measure = || {
            let (done, elapsed) = (job.done.load(Ordering::Relaxed), started.elapsed());
            let thousandths = match job.work {
                Work::Random { warm_up, time, .. } => {
                    narrow(elapsed.as_millis() * 1000 / (warm_up + time).as_millis().max(1))
                }
                _ => done * 1000 / job.pattern.keys,
            };
            (thousandths, format!("{:.0} ops/s", done as f64 / elapsed.as_secs_f64()))
        };
        if self.shows_progress { progress::show(label, measure, || target.run(job)) } else { target.run(job) }
    }
}
