//! How a run differs from an earlier one.

use serde::Serialize;

use super::{Bound, Cause, Check, Unit};
use crate::qualify::profile::Peers;

#[derive(Serialize)]
pub struct Change {
    pub subject: String,
    /// Then and now.
    pub firmware: [String; 2],
    pub workload: String,
    pub figure: &'static str,
    pub unit: Unit,
    pub before: f64,
    pub now: f64,
    /// Now over before.
    pub ratio: f64,
    /// Why a change for the worse need not be the subject's doing.
    pub excuse: Option<String>,
}

impl Change {
    pub fn new(
        subject: &str,
        workload: &str,
        unit: Unit,
        (before, now): (f64, f64),
        excuse: Option<String>,
    ) -> Self {
        let (subject, workload, firmware) =
            (subject.to_owned(), workload.to_owned(), ["-"; 2].map(String::from));
        let figure = if unit == Unit::Us { "p99" } else { "rate" };
        Self { subject, firmware, workload, figure, unit, before, now, ratio: now / before, excuse }
    }
}

#[derive(Serialize)]
pub struct Comparison {
    pub file: String,
    pub started: String,
    pub changes: Vec<Change>,
}

impl Comparison {
    pub fn checks(&self, subject: &str, limits: &Peers) -> Vec<Check> {
        let check = |change: &Change| {
            let (name, bound, limit) = match change.unit {
                Unit::Us => ("baseline_p99", Bound::AtMost, limits.max_percent_of_baseline_p99),
                _ => ("baseline", Bound::AtLeast, limits.min_percent_of_baseline),
            };
            let [now, before] = [change.now, change.before].map(|figure| change.unit.show(figure));
            let check = Check::compare(
                name,
                Ok(100.0 * change.ratio),
                (bound, limit, Unit::Percent),
                Cause::Regression,
            )
            .of_workload(&change.workload);
            match &change.excuse {
                Some(excuse) if check.cause.is_some() => check.skip(format!("it got worse, but {excuse}")),
                _ => check.with_detail(format!("{now}, and {before} in the baseline")),
            }
        };
        let checks: Vec<_> =
            self.changes.iter().filter(|change| change.subject == subject).map(check).collect();
        if checks.is_empty() {
            vec![Check::skipped("baseline", "no figure of its kind is in both the baseline and this run")]
        } else {
            checks
        }
    }
}
