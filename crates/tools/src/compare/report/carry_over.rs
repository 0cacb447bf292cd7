//! Finding an arm whose result depends on which arm ran before it.

use std::fmt;

use serde::Serialize;

use super::summary::throughput_of;
use crate::bench::Workload;
use crate::compare::order;
use crate::compare::readings::{Metric, Readings};
use crate::compare::statistics::gap;

/// A smaller effect is not worth a warning.
const NOTABLE: f64 = 1.2;

#[derive(Serialize)]
pub struct CarryOver {
    arm: String,
    after: String,
    #[serde(flatten)]
    workload: Workload,
    metric: Metric,
    /// Of the runs that came after that arm, over the rest.
    ratio: f64,
    runs: usize,
}

/// An arm's name, and for each workload its readings round by round.
pub type Runs<'a> = (&'a str, Vec<(Workload, &'a [Readings])>);

/// For each pair of arms, the workload that shows the effect most.
pub fn find(arms: &[Runs<'_>]) -> Vec<CarryOver> {
    let tests = arms.iter().map(|(_, workloads)| workloads.len() * (arms.len() - 1)).sum();
    let mut found = Vec::new();
    for (place, (arm, workloads)) in arms.iter().enumerate() {
        let rounds = workloads.iter().map(|(_, samples)| samples.len()).max().unwrap_or(0);
        let before: Vec<_> = (0..rounds).map(|round| order::before(arms.len(), round, place)).collect();
        for (other, (after, _)) in arms.iter().enumerate().filter(|&(other, _)| other != place) {
            let effect = |&(workload, samples): &(Workload, &[Readings])| {
                let metric = if workload.rate.is_some() { Metric::P50 } else { throughput_of(&workload) };
                let [following, rest] = [true, false].map(|follows| {
                    let runs = samples.iter().zip(&before).filter(|&(_, &last)| (last == other) == follows);
                    runs.filter_map(|(run, _)| run.get(metric)).collect::<Vec<_>>()
                });
                let ratio =
                    gap(&following, &rest, tests).filter(|ratio| ratio.max(1.0 / ratio) >= NOTABLE)?;
                let (arm, after) = ((*arm).to_owned(), (*after).to_owned());
                Some(CarryOver { arm, after, workload, metric, ratio, runs: following.len() })
            };
            let size = |effect: &CarryOver| effect.ratio.ln().abs();
            found.extend(workloads.iter().filter_map(effect).max_by(|a, b| size(a).total_cmp(&size(b))));
        }
    }
    found
}

impl fmt::Display for CarryOver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { arm, after, workload, metric, ratio, runs } = self;
        let what = if *metric == Metric::P50 { "median latency" } else { "throughput" };
        write!(
            f,
            "Carry-over: {arm} had {ratio:.2}x its usual {what} in the {runs} runs that followed {after} \
             ({workload}). Its figures mix both states, so confirm them in a comparison without that arm."
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::Mix;

    const WORKLOAD: Workload = Workload { op: Mix::Get, size_bytes: 1 << 20, depth: 32, rate: None };
    const NAMES: [&str; 4] = ["plain", "fixed", "files", "hugepages"];

    /// Runs scatter by 8%. `factor` takes an arm's place, that of the arm before it, and the round.
    fn experiment(seed: u64, factor: impl Fn(usize, usize, usize) -> f64) -> Vec<CarryOver> {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut run = |place, round| {
            let noise = distrs::Normal::ppf(random.f64().max(1e-12), 0.0, 0.08).exp();
            Readings::from_iter([(
                Metric::GibPerS,
                noise * factor(place, order::before(4, round, place), round),
            )])
        };
        let samples = [0, 1, 2, 3]
            .map(|place| (0..order::default_rounds(4)).map(|round| run(place, round)).collect::<Vec<_>>());
        find(
            &NAMES
                .into_iter()
                .zip(samples.iter().map(|runs| vec![(WORKLOAD, &runs[..])]))
                .collect::<Vec<_>>(),
        )
    }

    #[test]
    fn an_arm_that_is_three_times_faster_after_another_is_flagged() {
        for seed in 0..100 {
            let found =
                experiment(seed, |place, before, _| if (place, before) == (2, 3) { 3.0 } else { 1.0 });
            let effect = found.iter().find(|effect| effect.arm == "files").unwrap();
            assert!(effect.after == "hugepages" && effect.runs == 2 && (2.3..3.9).contains(&effect.ratio));
        }
    }

    #[test]
    fn a_faster_arm_a_drift_or_one_odd_run_is_seldom_taken_for_a_carry_over() {
        let factors: [fn(usize, usize, usize) -> f64; 3] = [
            |place, _, _| if place == 3 { 3.0 } else { 1.0 },
            |_, _, round| 1.0 + 0.1 * round as f64,
            |place, _, round| if (place, round) == (2, 1) { 3.0 } else { 1.0 },
        ];
        for factor in factors {
            let alarms = (0..1000).filter(|&seed| !experiment(seed, factor).is_empty()).count();
            assert!(alarms <= 50, "{alarms}");
        }
    }
}
