//! How many rounds an experiment has, and how long they will take.

use std::time::Duration;

use super::order;
use super::run::warm_up;
use super::samples::points;
use crate::bench::Plan;
use nvmerail_proto::text::{count, roughly};

/// To start a node, recover its drives and stop it again, if they hold few keys.
const START: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
pub struct Schedule {
    pub arms: usize,
    /// What `--pairs` asks for.
    pub pairs: Option<usize>,
}

impl Schedule {
    pub fn rounds(self) -> usize {
        self.pairs.unwrap_or(order::default_rounds(self.arms))
    }

    pub fn likely_time(self, plan: &Plan) -> Duration {
        let one_of_each_size: Duration =
            plan.sizes.iter().map(|&size| START + time_of_a_run(plan, size)).sum();
        one_of_each_size.mul_f64(order::runs(self.arms, self.rounds()) as f64)
    }

    pub fn announce(self, plan: &Plan) {
        tracing::info!(
            "{} of {} will take about {}, plus the time to store the values; --pairs, --time and --depth set that",
            count(self.rounds(), "round"),
            count(self.arms, "arm"),
            roughly(self.likely_time(plan))
        );
    }

    /// Why the order is not balanced, if it is not.
    pub fn imbalance(self) -> Option<String> {
        let (rounds, cycle) = (self.rounds(), order::cycle(self.arms));
        (self.arms > 1 && !rounds.is_multiple_of(cycle)).then(|| {
            format!(
                "in {rounds} rounds, some arms follow each other more often than others; give --pairs a multiple of \
                 {cycle}, or leave it out"
            )
        })
    }
}

pub fn time_of_a_run(plan: &Plan, size: usize) -> Duration {
    points(plan, size, 0).iter().map(|point| point.time(plan)).map(|time| warm_up(time) + time).sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::Mix;

    #[test]
    fn the_estimate_counts_each_warm_up_probe_start_and_lead_in() {
        let plan = Plan {
            mixes: vec![Mix::Get],
            sizes: vec![4096, 1 << 20],
            depths: vec![1, 32],
            rate: None,
            keys: None,
            time: Duration::from_secs(1),
            interrupted: std::sync::Arc::default(),
        };
        // Two sizes, each with 35 runs of 1.2 + 1.2 + 0.6 + 0.25 s.
        assert_eq!(Schedule { arms: 4, pairs: None }.likely_time(&plan), Duration::from_millis(227_500));
    }

    #[test]
    fn rounds_that_cannot_be_balanced_get_a_note() {
        let note = |pairs| Schedule { arms: 4, pairs }.imbalance();
        assert!(note(Some(6)).unwrap().contains("a multiple of 4") && note(Some(4)).or(note(None)).is_none());
    }
}
