//! The steps of a run, in order, and how long each is likely to take.

use std::time::Duration;

use itertools::Itertools;

use super::measurement::GIB;
use super::profile::{Load, Pattern, Profile, Verification};
use super::scheduler::trial_time;
use super::testbed::Subject;
use nvmerail_proto::limits::PAGE;
use nvmerail_proto::text::{Size, count};

/// For a pass over a drive, until one has been timed, unless the profile's limits say more.
const ASSUMED_BYTES_PER_S: f64 = GIB;
const PURGE_TIME: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub enum Step {
    Purge,
    Precondition,
    /// Looks for blank pages.
    Sample,
    Settle {
        drive: usize,
    },
    Measure {
        drive: usize,
        load: Load,
        time: Duration,
    },
    /// One depth of a curve.
    Sweep {
        drive: usize,
        load: Load,
        time: Duration,
    },
    Together {
        load: Load,
        time: Duration,
    },
    Verify(Verification),
    Network,
}

pub struct Plan<'a> {
    pub profile: &'a Profile,
    pub steps: Vec<Step>,
    names: Vec<String>,
    sizes: Vec<u64>,
    shards: usize,
    /// Of one drive, in a pass over all of it.
    pub bytes_per_s: f64,
}

impl<'a> Plan<'a> {
    /// `shards` is 0 where there is no server.
    pub fn new(profile: &'a Profile, subjects: &[Subject], shards: usize) -> Self {
        let mut steps = Vec::new();
        if !subjects.is_empty() {
            // All purges come first, since one may reach another drive under test.
            steps.extend(profile.purge.then_some(Step::Purge));
            steps.extend((profile.precondition > 0).then_some(Step::Precondition));
            steps.push(Step::Sample);
            (0..subjects.len()).for_each(|drive| steps.extend(alone(profile, drive)));
            let together =
                profile.workloads.iter().filter(|workload| workload.together && subjects.len() > 1);
            for workload in together {
                steps.push(Step::Together { load: workload.load(), time: profile.time_of(workload) });
            }
            steps.extend(profile.verifications.iter().copied().map(Step::Verify));
        }
        steps.extend((shards > 0).then_some(Step::Network));
        let sequential =
            profile.workloads.iter().filter(|workload| workload.load().pattern == Pattern::Sequential);
        Self {
            profile,
            steps,
            names: subjects.iter().map(|subject| subject.name.to_string()).collect(),
            sizes: subjects.iter().map(|subject| subject.pages * PAGE as u64).collect(),
            shards,
            bytes_per_s: sequential
                .filter_map(|workload| Some(workload.min_throughput.as_ref()?.amount))
                .reduce(f64::min)
                .unwrap_or(ASSUMED_BYTES_PER_S),
        }
    }

    pub fn describe(&self, step: Step) -> String {
        match step {
            Step::Purge => "purge each drive".to_owned(),
            Step::Precondition => {
                format!("write each drive over, {}", count(self.profile.precondition, "time"))
            }
            Step::Sample => "see whether each drive is written".to_owned(),
            Step::Settle { drive } => format!("{}: run to steady state", self.names[drive]),
            Step::Measure { drive, load, .. } | Step::Sweep { drive, load, .. } => {
                format!("{}: {load}", self.names[drive])
            }
            Step::Together { load, .. } => format!("all drives together: {load}"),
            Step::Verify(Verification { write_size, read_size, .. }) => {
                format!(
                    "write a pattern over each drive in {} blocks, and verify it in {} blocks",
                    Size::of(write_size),
                    Size::of(read_size)
                )
            }
            Step::Network => format!(
                "read from the memory of {}, then from values stored there for the while",
                count(self.shards, "shard")
            ),
        }
    }

    /// How often it goes over each drive.
    fn passes(&self, step: Step) -> u64 {
        match step {
            Step::Precondition => self.profile.precondition.into(),
            Step::Verify(_) => 2,
            _ => 0,
        }
    }

    /// What it moves on all drives, if that is fixed.
    pub fn bytes(&self, step: Step) -> Option<u64> {
        Some(self.passes(step) * self.sizes.iter().sum::<u64>()).filter(|&bytes| bytes > 0)
    }

    fn longest_way(&self, step: Step) -> f64 {
        self.passes(step) as f64 * self.sizes.iter().copied().max().unwrap_or(0) as f64
    }

    pub fn learn(&mut self, step: Step, took: Duration) {
        if self.passes(step) > 0 {
            self.bytes_per_s = self.longest_way(step) / took.as_secs_f64().max(1e-3);
        }
    }

    pub fn likely_time(&self, step: Step) -> Duration {
        let timed = |time: Duration| trial_time(time) * 5 / 4 + self.profile.warm_up.min(time) + time;
        match step {
            Step::Purge => PURGE_TIME,
            Step::Sample => Duration::from_millis(100),
            Step::Precondition | Step::Verify(_) => {
                Duration::try_from_secs_f64(self.longest_way(step) / self.bytes_per_s)
                    .unwrap_or(Duration::MAX)
                    .min(Duration::from_secs(u32::MAX.into()))
            }
            Step::Settle { .. } => self.profile.steady_state.as_ref().map_or(Duration::ZERO, |rule| {
                timed(rule.time).mul_f64((rule.track.len() * rule.likely_rounds()) as f64)
            }),
            Step::Measure { time, .. } | Step::Sweep { time, .. } | Step::Together { time, .. } => {
                timed(time)
            }
            Step::Network => {
                (2 * timed(self.profile.time) + Duration::from_secs(2)).mul_f64(self.shards as f64)
            }
        }
    }

    pub fn time_from(&self, first: usize) -> Duration {
        self.steps[first..].iter().map(|&step| self.likely_time(step)).sum()
    }
}

fn alone(profile: &Profile, drive: usize) -> Vec<Step> {
    let mut steps = Vec::from_iter(profile.steady_state.as_ref().map(|_| Step::Settle { drive }));
    for workload in &profile.workloads {
        let (load, time) = (workload.load(), profile.time_of(workload));
        steps.push(Step::Measure { drive, load, time });
        let depths = workload.sweep.iter().copied().sorted().dedup().filter(|&depth| depth != load.depth);
        steps.extend(depths.map(|depth| Step::Sweep { drive, load: Load { depth, ..load }, time: time / 5 }));
    }
    steps
}
