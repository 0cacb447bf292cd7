//! What `--dry-run` prints.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

use super::plan::Plan;
use super::report::{Check, DriveRecord, Verdict};
use crate::report::table::or_dash;
use nvmerail_device::admin::Identity;
use nvmerail_proto::text::{Bandwidth, Size, one_line, roughly};

#[derive(Serialize)]
struct PlannedStep {
    step: String,
    /// `None` if it goes on until the power is pulled.
    likely_seconds: Option<f64>,
}

#[derive(Default, Serialize)]
pub struct DryRun {
    dry_run: bool,
    /// These two are as in a report, where nothing has been checked.
    verdict: Verdict,
    checks: [Check; 0],
    drives: Vec<DriveRecord>,
    writes: bool,
    /// The flags that a real run still needs.
    needs: Vec<String>,
    steps: Vec<PlannedStep>,
    likely_seconds: Option<f64>,
    assumptions: Vec<String>,
}

impl DryRun {
    fn new(drives: Vec<DriveRecord>, writes: bool, needs: Vec<String>, steps: Vec<PlannedStep>) -> Self {
        let likely_seconds = steps.iter().map(|step| step.likely_seconds).sum();
        Self { dry_run: true, drives, writes, needs, steps, likely_seconds, ..Self::default() }
    }

    pub fn of_plan(plan: &Plan<'_>, drives: Vec<DriveRecord>, needs: Vec<String>) -> Self {
        let steps = plan.steps.iter().map(|&step| PlannedStep {
            step: plan.describe(step),
            likely_seconds: Some(plan.likely_time(step).as_secs_f64()),
        });
        let (has_drives, has_passes) =
            (!drives.is_empty(), plan.steps.iter().any(|&step| plan.bytes(step).is_some()));
        let rate = has_passes.then(|| format!("a pass over a drive runs at {}", Bandwidth(plan.bytes_per_s)));
        let rule = plan.profile.steady_state.as_ref().filter(|_| has_drives);
        let rounds = rule.map(|rule| {
            format!("a drive settles in {} of at most {} rounds", rule.likely_rounds(), rule.max_rounds)
        });
        let assumptions = rate.into_iter().chain(rounds).collect();
        Self { assumptions, ..Self::new(drives, has_drives && plan.profile.writes(), needs, steps.collect()) }
    }

    pub fn of_power_cut(step: &str, drives: Vec<DriveRecord>, writes: bool, needs: Vec<String>) -> Self {
        Self::new(drives, writes, needs, vec![PlannedStep { step: step.to_owned(), likely_seconds: None }])
    }
}

impl fmt::Display for DryRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for drive in &self.drives {
            let identity = |known: &Identity| {
                format!(", {}, serial {}, firmware {}", known.model, known.serial, known.firmware)
            };
            let identity = drive.identity.as_ref().map(identity).unwrap_or_default();
            let fate = if self.writes { "WOULD BE ERASED" } else { "would only be read" };
            writeln!(f, "{} ({}{identity}) {fate}", drive.name, Size(drive.capacity_bytes))?;
        }
        let time = |seconds: Option<f64>| or_dash(seconds.map(Duration::from_secs_f64).map(roughly));
        writeln!(f)?;
        for (number, step) in self.steps.iter().enumerate() {
            writeln!(f, "{:3}. {:>8}  {}", number + 1, time(step.likely_seconds), step.step)?;
        }
        if self.likely_seconds.is_some() {
            let lead = if self.assumptions.is_empty() { "" } else { ", if " };
            let assumed = self.assumptions.join(" and ");
            writeln!(f, "\nprojected: about {}{lead}{assumed}", time(self.likely_seconds))?;
        }
        if self.needs.is_empty() {
            Ok(())
        } else {
            writeln!(f, "a real run needs {}", one_line(&self.needs.join(" ")))
        }
    }
}
