//! All that a run has found. It is whole at every moment, so that it can be saved after each step.

mod check;
mod comparison;
mod folder;
mod html;
mod ocp;
mod path;
mod record;
mod sheet;
mod tables;
mod terminal;

use std::time::SystemTime;

use itertools::Itertools;
use serde::Serialize;

pub use self::check::{Bound, Check, Status, Unit, Verdict};
pub use self::comparison::{Change, Comparison};
pub use self::folder::Folder;
pub use self::path::{ShardRecord, Stage};
pub use self::record::{BLANK_PERCENT, DriveRecord, Group, Member, Purge};
pub use super::cause::Cause;
use super::scheduler::LoadScheduler;
use super::testbed::{IoSetup, Testbed};
use crate::ToolError;
use crate::report::word;
use crate::system::machine::Machine;
use nvmerail_proto::text::{count, shell_word};

#[derive(Default, Serialize)]
pub struct Report {
    pub verdict: Verdict,
    /// Each check that keeps the verdict from being a pass, as a sentence.
    pub reasons: Vec<String>,
    /// How to get a verdict, if nothing failed and yet it is no pass.
    pub next_steps: Vec<String>,
    /// Whether it went through all of its steps.
    pub finished: bool,
    pub stopped_by: Option<String>,
    #[serde(skip)]
    has_error: bool,
    /// Its name, or `power-cut`.
    pub profile: String,
    pub profile_text: Option<String>,
    pub command_line: String,
    pub started: String,
    pub updated: String,
    pub machine: Machine,
    #[serde(flatten)]
    pub io_setup: IoSetup,
    pub checks: Vec<Check>,
    pub drives: Vec<DriveRecord>,
    pub groups: Vec<Group>,
    pub server: Option<String>,
    pub shards: Vec<ShardRecord>,
    pub baseline: Option<Comparison>,
}

fn now() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now()).to_string()
}

impl Report {
    pub fn new(profile: &str, testbed: Option<&dyn Testbed>) -> Self {
        let mut words = std::env::args_os().skip(1).map(|word| shell_word(&word.to_string_lossy()));
        let records = |testbed: &dyn Testbed| {
            testbed.subjects().iter().map(|subject| DriveRecord::new(subject, testbed.topology())).collect()
        };
        Self {
            profile: profile.to_owned(),
            command_line: format!("nvmerail {}", words.join(" ")),
            started: now(),
            updated: now(),
            machine: Machine::this(),
            io_setup: testbed.map(Testbed::io_setup).unwrap_or_default(),
            drives: testbed.map(records).unwrap_or_default(),
            ..Self::default()
        }
    }

    /// Takes down the state of every drive.
    pub fn observe(&mut self, LoadScheduler { testbed, faults, .. }: &LoadScheduler<'_>) {
        self.io_setup = testbed.io_setup();
        for ((record, subject), faults) in self.drives.iter_mut().zip(testbed.subjects()).zip(faults) {
            record.observe(subject, testbed.topology());
            record.faults.clone_from(faults);
        }
    }

    pub fn end(&mut self, outcome: &Result<(), ToolError>) {
        self.finished = outcome.is_ok();
        self.has_error = !matches!(outcome, Ok(()) | Err(ToolError::Interrupted));
        self.stopped_by = outcome.as_ref().err().map(ToString::to_string);
    }

    pub fn conclude(&mut self, checks: Vec<Check>) {
        let why = self.stopped_by.as_deref().unwrap_or("it is still going, or was killed");
        let unfinished =
            (!self.finished).then(|| Check::skipped("finished", format!("the run has not ended: {why}")));
        self.checks = unfinished.into_iter().chain(checks).collect();
        self.verdict = Verdict::of(&self.checks, self.has_error);
        self.reasons = self.reasons();
        self.updated = now();
    }

    /// Failures come first. Skips for one reason are listed once, with the number of the others.
    fn reasons(&self) -> Vec<String> {
        let blocking = self.checks.iter().filter(|check| check.blocks_a_pass());
        let (failures, skips): (Vec<_>, Vec<_>) = blocking.partition(|check| check.status == Status::Fail);
        let alike = skips.iter().counts_by(|check| &check.detail);
        let skips =
            skips.iter().unique_by(|check| &check.detail).map(|check| match alike[&check.detail] - 1 {
                0 => check.to_string(),
                more => format!("{check}. The same goes for {}", count(more, "more check")),
            });
        failures.iter().map(ToString::to_string).chain(skips).collect()
    }

    pub fn summary(&self) -> String {
        let number = |status| self.checks.iter().filter(|check| check.status == status).count();
        let (passed, failed, skipped) = (number(Status::Pass), number(Status::Fail), number(Status::Skip));
        format!("{} passed, {failed} failed, {skipped} skipped", count(passed, "check"))
    }

    /// Whether it ran to its end and nothing failed, but too little was checked for a pass.
    pub fn is_only_unproven(&self) -> bool {
        self.finished && self.verdict == Verdict::Incomplete
    }

    /// Only a pass is a success, so that a script cannot accept hardware that was not proven.
    pub fn outcome(&self) -> Result<(), ToolError> {
        match self.reasons.first().filter(|_| self.verdict != Verdict::Pass) {
            Some(reason) => Err(ToolError::Wrong(format!("the verdict is {}: {reason}", word(self.verdict)))),
            None => Ok(()),
        }
    }
}

/// Evaluates the report as it stands, and saves it.
pub type Checkpoint<'a> = &'a mut dyn FnMut(&mut Report);
