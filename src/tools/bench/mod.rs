//! The benchmark: store a working set, run a closed loop at each depth, and remove the set again.

mod load;
mod local;
mod pattern;
mod remote;
mod report;
mod setup;
mod tally;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

pub use local::Local;
pub use remote::Remote;
pub use report::{Report, Run};
pub use setup::{Setup, describe_nodes};

use self::load::{Job, Work};
use self::pattern::Pattern;
use self::tally::Tally;
use super::{ToolError, progress};
use crate::stats::{DriveStatus, ShardStatus};
use crate::text::{Size, count};

const DEFAULT_WORKING_SET: u64 = 1 << 30;
const MAX_DEFAULT_KEYS: u64 = 65_536;
const MAX_WARM_UP: Duration = Duration::from_millis(500);
/// What storing and removing keep in flight.
const CHORE_BYTES: usize = 16 << 20;
const MAX_CHORE_DEPTH: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Mix {
    Get,
    Put,
    /// 70% GET and 30% PUT
    Mixed,
}

impl Mix {
    fn name(self) -> &'static str {
        match self {
            Self::Get => "get",
            Self::Put => "put",
            Self::Mixed => "mixed",
        }
    }
}

pub struct Plan {
    pub mixes: Vec<Mix>,
    pub sizes: Vec<usize>,
    pub depths: Vec<usize>,
    pub keys: Option<u64>,
    pub time: Duration,
    /// Ends the runs early. The keys are still removed.
    pub interrupted: Arc<AtomicBool>,
}

/// Something that can carry out a job.
pub trait Target {
    fn setup(&mut self) -> Result<Setup, ToolError>;

    /// A hash tag for each shard, if each must be given only its own keys.
    fn tags(&self) -> Vec<String> {
        Vec::new()
    }

    fn run(&mut self, job: &Job) -> Result<Tally, ToolError>;
}

/// The report has the runs that finished, whatever the outcome.
pub fn run(target: &mut dyn Target, plan: &Plan) -> Result<(Report, Result<(), ToolError>), ToolError> {
    let setup = target.setup()?;
    let mut runs: Vec<Run> = Vec::new();
    let mut leftovers = None;
    let outcome = plan.sizes.iter().try_for_each(|&size| {
        let keys = plan.keys.unwrap_or_else(|| default_keys(&setup, plan, size));
        let pattern = Arc::new(Pattern::new(size, keys, target.tags()));
        let mut session = Session { target, setup: &setup, plan, pattern, reached: 0 };
        let measured = session.measure(&mut runs);
        leftovers = leftovers.take().or(session.clean_up().err());
        measured
    });
    let errors = count(runs.iter().map(|run| run.figures.errors).sum::<u64>(), "operation");
    let first = runs.iter().find_map(|run| run.first_error.as_ref());
    let failed = first.map(|first| ToolError::Wrong(format!("{errors} failed, the first with: {first}")));
    let outcome = match (failed.or(outcome.err()), leftovers) {
        (Some(failed), Some(leftovers)) => Err(ToolError::Wrong(format!("{failed}. Also, {leftovers}"))),
        (failed, leftovers) => failed.or(leftovers).map_or(Ok(()), Err),
    };
    Ok((Report { setup, runs }, outcome))
}

/// 1 GiB, or less if that would fill the fullest drive more than half.
fn default_keys(setup: &Setup, plan: &Plan, size: usize) -> u64 {
    let footprint = (size as u64).next_multiple_of(4096) + 4096;
    // An overwrite needs room for both values, and all those in flight may be at one drive.
    let writes = plan.mixes.iter().any(|&mix| mix != Mix::Get);
    let in_flight = plan.depths.iter().max().filter(|_| writes).map_or(0, |&depth| depth as u64);
    let room = |drive: &DriveStatus| {
        (drive.free_bytes / footprint).saturating_sub(in_flight).min(drive.max_keys - drive.keys) / 2
    };
    let in_shard =
        |shard: &ShardStatus| shard.drives.iter().map(room).min().unwrap_or(0) * shard.drives.len() as u64;
    let shards = setup.shards();
    let fitting = shards.iter().map(|(shard, _)| in_shard(shard)).min().unwrap_or(0) * shards.len() as u64;
    (DEFAULT_WORKING_SET / (size as u64).max(1)).min(fitting).clamp(1, MAX_DEFAULT_KEYS)
}

/// The runs of one value size.
struct Session<'a> {
    target: &'a mut dyn Target,
    setup: &'a Setup,
    plan: &'a Plan,
    pattern: Arc<Pattern>,
    /// The keys below this may have been stored.
    reached: u64,
}

impl Session<'_> {
    fn measure(&mut self, runs: &mut Vec<Run>) -> Result<(), ToolError> {
        let (keys, size) = (self.pattern.keys, self.pattern.size());
        let label = format!("storing {} of {}", count(keys, "value"), Size::of(size));
        let depth = (CHORE_BYTES / size.max(1)).clamp(1, MAX_CHORE_DEPTH);
        if let Some(error) = self.perform(&label, Work::Store, depth)?.first_error {
            return Err(ToolError::Fill(error));
        }
        for (&mix, &depth) in
            self.plan.mixes.iter().flat_map(|mix| self.plan.depths.iter().map(move |depth| (mix, depth)))
        {
            let label = format!("{} {} at depth {depth}", mix.name(), Size::of(size));
            let work =
                Work::Random { mix, warm_up: MAX_WARM_UP.min(self.plan.time / 10), time: self.plan.time };
            let tally = self.perform(&label, work, depth)?;
            if self.plan.interrupted.load(Ordering::Relaxed) {
                return Err(ToolError::Interrupted);
            }
            runs.push(Run::new(mix, size, depth, keys, &tally, self.setup));
        }
        Ok(())
    }

    fn clean_up(&mut self) -> Result<(), ToolError> {
        let tally = self.perform("removing them", Work::Remove { keys: self.reached }, MAX_CHORE_DEPTH)?;
        let (count, prefix) = (self.reached - tally.total.ops(), self.pattern.prefix.clone());
        tally.first_error.map_or(Ok(()), |cause| Err(ToolError::Leftovers { count, prefix, cause }))
    }

    fn perform(&mut self, label: &str, work: Work, depth: usize) -> Result<Tally, ToolError> {
        let job = Job {
            work,
            depth,
            pattern: Arc::clone(&self.pattern),
            started: Instant::now(),
            group: 0,
            cursors: (0..self.pattern.groups()).map(|_| AtomicU64::new(0)).collect(),
            done: Arc::new(AtomicU64::new(0)),
            interrupted: Arc::clone(&self.plan.interrupted),
        };
        let measure = || {
            let (done, elapsed) = (job.done.load(Ordering::Relaxed), job.started.elapsed());
            let thousandths = match work {
                Work::Random { warm_up, time, .. } => {
                    crate::limits::narrow(elapsed.as_millis() * 1000 / (warm_up + time).as_millis().max(1))
                }
                _ => done * 1000 / job.pattern.keys,
            };
            (thousandths, format!("{:.0} ops/s", done as f64 / elapsed.as_secs_f64()))
        };
        let tally = progress::show(label, measure, || self.target.run(&job));
        if work == Work::Store {
            let furthest = job.cursors.iter().map(|cursor| cursor.load(Ordering::Relaxed)).max().unwrap_or(0);
            self.reached = self.pattern.keys.min(furthest * job.cursors.len() as u64);
        }
        tally
    }
}
