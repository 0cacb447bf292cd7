//! The benchmark: store a working set, run a load at each depth, and remove the set again.

mod load;
mod local;
mod pattern;
mod remote;
mod report;
mod schedule;
mod setup;
mod tally;
mod working_set;
mod workload;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub use local::Local;
pub use pattern::Recipe;
pub use remote::Remote;
pub use report::{Latency, Outcome, Report, Run};
pub use setup::{Setup, describe_nodes};
pub use working_set::WorkingSet;
pub use workload::{Mix, Workload};

use self::load::Job;
use self::tally::Tally;
use crate::ToolError;
use nvmerail_proto::limits::{BLOCK, CHUNK, PAGE};
use nvmerail_proto::stats::{DriveStatus, NodeStatus, ShardStatus};
use nvmerail_proto::text::count;

const DEFAULT_WORKING_SET: u64 = 1 << 30;
const MAX_DEFAULT_KEYS: u64 = 65_536;
/// The busy share at which a thread has no time to spare. Its empty polls take the rest.
pub const SATURATED: f64 = 0.8;
pub const MAX_WARM_UP: Duration = Duration::from_millis(500);

/// What the benchmark runs against: a node in this process, or one over the network.
pub trait Target {
    fn setup(&mut self) -> Result<Setup, ToolError>;

    /// A hash tag for each shard, if each must be given only its own keys.
    fn tags(&self) -> Vec<String> {
        Vec::new()
    }

    fn run(&mut self, job: &Job) -> Result<Tally, ToolError>;
}

#[derive(Clone)]
pub struct Plan {
    pub mixes: Vec<Mix>,
    pub sizes: Vec<usize>,
    pub depths: Vec<usize>,
    pub rate: Option<f64>,
    pub keys: Option<u64>,
    pub time: Duration,
    /// Ends the runs early. The keys are still removed.
    pub interrupted: Arc<AtomicBool>,
}

impl Plan {
    pub fn workloads(&self, size_bytes: usize) -> impl Iterator<Item = Workload> {
        let of_op = move |&op| {
            self.depths.iter().map(move |&depth| Workload { op, size_bytes, depth, rate: self.rate })
        };
        self.mixes.iter().flat_map(of_op)
    }

    /// The values in flight beside the working set: an overwrite needs space for the old and the new.
    pub fn overwrites(&self) -> u64 {
        let writes = self.mixes.iter().any(|&mix| mix != Mix::Get);
        self.depths.iter().max().filter(|_| writes).map_or(0, |&depth| depth as u64)
    }
}

/// The report has the runs that finished, whatever the outcome.
pub fn run(target: &mut dyn Target, plan: &Plan) -> Result<(Report, Result<(), ToolError>), ToolError> {
    let setup = target.setup()?;
    let mut runs: Vec<Run> = Vec::new();
    let mut leftovers = None;
    let outcome = plan.sizes.iter().try_for_each(|&size| {
        let shards = setup.shards().into_iter().map(|(shard, _)| shard);
        let keys = plan.keys.unwrap_or_else(|| default_keys(shards, plan.overwrites(), size));
        let mut set =
            WorkingSet::new(&Recipe::new(size, keys, target.tags()), &plan.interrupted).with_progress();
        let measured = set.store(target).and_then(|()| {
            plan.workloads(size).try_for_each(|workload| {
                runs.push(measure(target, &set, workload, plan)?);
                Ok(())
            })
        });
        leftovers = leftovers.take().or(set.remove(target, set.reached()).err());
        measured
    });
    let errors = count(runs.iter().map(|run| run.outcome.figures.errors).sum::<u64>(), "operation");
    let first = runs.iter().find_map(|run| run.outcome.first_error.as_ref());
    let failed = first.map(|first| ToolError::Wrong(format!("{errors} failed, the first with: {first}")));
    let outcome = ToolError::both(failed.map_or(outcome, Err), leftovers.map_or(Ok(()), Err));
    Ok((Report { setup, runs }, outcome))
}

fn measure(
    target: &mut dyn Target,
    set: &WorkingSet,
    workload: Workload,
    plan: &Plan,
) -> Result<Run, ToolError> {
    let before = target.setup()?;
    let tally = set.load(target, workload, MAX_WARM_UP.min(plan.time / 10), plan.time, fastrand::u64(..))?;
    if plan.interrupted.load(Ordering::Relaxed) {
        return Err(ToolError::Interrupted);
    }
    // A node that has gone has made the run fail, and the run says how.
    let after = target.setup().ok();
    Ok(Run::new(workload, set.keys(), &tally, &before, after.as_ref().unwrap_or(&before)))
}

/// What a value takes of a drive, at most.
pub fn footprint(size: usize) -> u64 {
    let headers = if size > BLOCK { size.div_ceil(CHUNK) } else { 0 };
    (size.max(1).next_multiple_of(PAGE) + headers * PAGE) as u64
}

/// An upper bound on the number of values of this size that the node's drives can hold.
pub fn capacity_for(node: &NodeStatus, size: usize) -> u64 {
    node.drives().map(|drive| drive.max_keys.min(drive.capacity_bytes / size.max(1) as u64)).sum()
}

pub fn most_default_keys(size: usize) -> u64 {
    (DEFAULT_WORKING_SET / (size as u64).max(1)).clamp(1, MAX_DEFAULT_KEYS)
}

/// 1 GiB, or less if that would fill the fullest drive more than half. All `overwrites` may be at one drive.
pub fn default_keys<'a>(
    shards: impl ExactSizeIterator<Item = &'a ShardStatus>,
    overwrites: u64,
    size: usize,
) -> u64 {
    let capacity = |drive: &DriveStatus| {
        (drive.free_bytes / footprint(size)).saturating_sub(overwrites).min(drive.max_keys - drive.keys) / 2
    };
    let in_shard = |shard: &ShardStatus| {
        shard.drives.iter().map(capacity).min().unwrap_or(0) * shard.drives.len() as u64
    };
    let count = shards.len() as u64;
    (shards.map(in_shard).min().unwrap_or(0) * count).clamp(1, most_default_keys(size))
}
