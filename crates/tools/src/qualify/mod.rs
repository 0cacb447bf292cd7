//! `qualify`: from unknown hardware to a verdict with evidence.
//!
//! A `plan` lists the steps. The `procedure` carries them out on a `rig` and leaves the evidence in
//! the `report`, from which `judge` derives every check anew after each step.
//!
//! - Nothing is written until `consent` has found every namespace that would be erased named.
//! - A report says "pass" only once the run has ended, with no required check skipped.
//! - A shortfall that the host may have caused is a skip, never a failure.

mod acknowledgements;
mod advice;
mod baseline;
mod cause;
mod consent;
mod crew;
mod foreman;
mod judge;
mod measurement;
mod network;
mod plan;
mod power_cut;
mod procedure;
mod profile;
mod rehearsal;
mod report;
mod rig;
#[cfg(test)]
mod simulation;
mod stamp;
mod steady;
mod tally;
mod task;
mod worker;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use self::baseline::Baseline;
pub use self::network::Server;
pub use self::profile::Profile;
pub use self::rehearsal::Rehearsal;
pub use self::report::Report;

use self::acknowledgements::{Log, Testimony};
use self::crew::Crew;
use self::foreman::Foreman;
use self::plan::Plan;
use self::procedure::Procedure;
use self::report::{Check, Folder};
use self::rig::Rig;
use self::worker::Controls;
use crate::ToolError;
use crate::drivers::Drivers;
use nvmerail_device::Access;
use nvmerail_node::config::Config;
use nvmerail_proto::config::Backend;
use nvmerail_sys::host::boot_id;

pub enum Trial {
    Profile {
        server: Option<Box<Server>>,
        baseline: Option<Baseline>,
    },
    /// Each with the path of the log.
    WriteUntilCut(PathBuf),
    VerifyAfterCut(PathBuf),
}

pub enum Destination {
    Named(PathBuf),
    /// One that the user has not asked for, so a run goes on without it.
    Usual(PathBuf),
}

pub struct Qualification {
    pub profile: Profile,
    pub trial: Trial,
    pub destroy: Vec<String>,
    pub out: Destination,
    pub dry_run: bool,
    pub interrupted: Arc<AtomicBool>,
}

pub enum Outcome {
    Rehearsed(Rehearsal),
    /// With the failure, if any, that came after the evidence was in.
    Ran(Box<Report>, Result<(), ToolError>),
}

impl Qualification {
    /// The drives are those of the config's one shard, which may have none.
    pub fn run(&self, config: &Config) -> Result<Outcome, ToolError> {
        if let Destination::Named(path) = &self.out {
            Folder::rehearse(path)?;
        }
        if config.drives().next().is_none() {
            return self.run_on(None);
        }
        let mut drivers = Drivers::survey(config)?;
        drivers.check(config)?;
        let backend = if self.dry_run { Backend::Auto } else { config.backend };
        drivers.give_to(backend)?;
        // With no --destroy the run is refused in any case, and then no drive is even opened for writing.
        let access = if self.writes() && !self.dry_run && !self.destroy.is_empty() {
            Access::Write
        } else {
            Access::Read
        };
        let mut config = config.clone();
        (config.backend, config.io_timeout) = (backend, self.profile.io_timeout);
        let outcome = Crew::open(&config, access, foreman::bytes_for_a_drive(&self.profile))
            .and_then(|mut crew| self.run_on(Some(&mut crew)));
        match (outcome, drivers.restore()) {
            (Ok(Outcome::Ran(report, saved)), restored) => {
                Ok(Outcome::Ran(report, ToolError::both(saved, restored)))
            }
            (Err(error), restored) => Err(ToolError::both(Err(error), restored).expect_err("one has failed")),
            (rehearsed, _) => rehearsed,
        }
    }

    fn writes(&self) -> bool {
        match self.trial {
            Trial::Profile { .. } => self.profile.writes(),
            Trial::WriteUntilCut(_) => true,
            Trial::VerifyAfterCut(_) => false,
        }
    }

    fn run_on(&self, rig: Option<&mut dyn Rig>) -> Result<Outcome, ToolError> {
        let is_profile = matches!(self.trial, Trial::Profile { .. });
        let report = Report::new(if is_profile { &self.profile.name } else { "power-cut" }, rig.as_deref());
        let subjects = rig.as_ref().map_or(&[][..], |rig| rig.subjects());
        let drives: Vec<_> = subjects
            .iter()
            .zip(&report.drives)
            .map(|(subject, drive)| (subject, drive.identity.as_ref()))
            .collect();
        let purges = is_profile && self.profile.purge;
        let needs =
            if self.writes() { consent::missing(&drives, purges, &self.destroy)? } else { Vec::new() };
        if !needs.is_empty() && !self.dry_run {
            return Err(consent::refusal(&needs, &drives, purges));
        }
        if !self.writes() && !self.destroy.is_empty() {
            tracing::warn!("this run only reads, so --destroy has no effect; `--profile full` writes");
        }
        let controls = Controls {
            io_timeout: self.profile.io_timeout,
            interrupted: Arc::clone(&self.interrupted),
            moved: Arc::default(),
        };
        match (&self.trial, rig.map(|rig| Foreman::new(rig, controls))) {
            (Trial::Profile { server, baseline }, foreman) => {
                self.follow_profile(foreman, server.as_deref(), baseline.as_ref(), report, needs)
            }
            (_, None) => Err(ToolError::Usage("a power-cut check needs a drive; name one".to_owned())),
            (Trial::WriteUntilCut(log), _) if self.dry_run => {
                Log::check_unused(log)?;
                let step = "write and flush until the power is pulled, and log each acknowledgement";
                Ok(Outcome::Rehearsed(Rehearsal::of_power_cut(step, report.drives, true, needs)))
            }
            (Trial::WriteUntilCut(log), Some(mut foreman)) => {
                let log = Log::create(log)?;
                self.record(
                    report,
                    |_| power_cut::pending(),
                    |report, _| power_cut::write(&mut foreman, &report.drives, log),
                )
            }
            (Trial::VerifyAfterCut(log), Some(mut foreman)) => {
                let testimony = Testimony::read(log)?;
                let (places, boot) = (power_cut::match_drives(&testimony, &report.drives)?, boot_id());
                if self.dry_run {
                    let step = "read back every write that the log has";
                    return Ok(Outcome::Rehearsed(Rehearsal::of_power_cut(
                        step,
                        report.drives,
                        false,
                        needs,
                    )));
                }
                let judge =
                    |report: &mut Report| power_cut::checks(&testimony, &places, report, boot.as_deref());
                self.record(report, judge, |report, _| {
                    power_cut::verify(&mut foreman, &testimony, &places, report)
                })
            }
        }
    }

    fn follow_profile(
        &self,
        mut foreman: Option<Foreman<'_>>,
        server: Option<&Server>,
        baseline: Option<&Baseline>,
        mut report: Report,
        needs: Vec<String>,
    ) -> Result<Outcome, ToolError> {
        let subjects = foreman.as_ref().map_or(&[][..], |foreman| foreman.rig.subjects());
        let plan = Plan::new(&self.profile, subjects, server.map_or(0, |server| server.shards));
        baseline.inspect(|baseline| baseline.warn_of_gaps(&report.drives, &self.profile, server.is_some()));
        if self.dry_run {
            return Ok(Outcome::Rehearsed(Rehearsal::of_plan(&plan, report.drives, needs)));
        }
        // A purge must not come before the news that no worker can start.
        foreman.as_mut().map_or(Ok(()), Foreman::get_ready)?;
        report.profile_text = Some(self.profile.text.clone());
        server.inspect(|server| server.enter_in(&mut report));
        let judge = |report: &mut Report| {
            report.baseline = baseline.map(|baseline| baseline.compare(report));
            let checks = judge::checks(&self.profile, report);
            report.next_steps = advice::next_steps(&self.profile, report, &checks);
            checks
        };
        self.record(report, judge, |report, checkpoint| {
            Procedure { plan, foreman: foreman.as_mut(), server, report, checkpoint }.run()
        })
    }

    /// Does `work`, with the report judged and saved before it, whenever it asks, and after it.
    fn record(
        &self,
        mut report: Report,
        judge: impl Fn(&mut Report) -> Vec<Check>,
        work: impl FnOnce(&mut Report, report::Checkpoint<'_>) -> Result<(), ToolError>,
    ) -> Result<Outcome, ToolError> {
        let folder = match &self.out {
            Destination::Named(path) => Some(Folder::prepare(path)?),
            Destination::Usual(path) => Folder::prepare(path)
                .inspect_err(|error| tracing::warn!("no files will be saved: {error}"))
                .ok(),
        };
        folder
            .iter()
            .for_each(|folder| tracing::info!("the report is kept up to date in {:?}", folder.path()));
        let save = |report: &mut Report| {
            let checks = judge(report);
            report.conclude(checks);
            folder.as_ref().map_or(Ok(()), |folder| folder.save(report))
        };
        save(&mut report)?;
        // A full disk must not end hours of work, since the terminal still gets the report.
        let outcome =
            work(&mut report, &mut |report| save(report).unwrap_or_else(|error| tracing::warn!("{error}")));
        report.end(&outcome);
        let saved = save(&mut report);
        Ok(Outcome::Ran(Box::new(report), saved))
    }
}
