//! `qualify`: from unknown hardware to a verdict with evidence.
//!
//! A `plan` lists the steps. The `procedure` carries them out on a `testbed` and leaves the evidence in
//! the `report`, from which `evaluate` derives every check anew after each step.
//!
//! - Nothing is written until `consent` has found every namespace that would be erased named.
//! - A report says "pass" only once the run has ended, with no required check skipped.
//! - A shortfall that the host may have caused is a skip, never a failure.

mod acknowledgements;
mod advice;
mod baseline;
mod cause;
mod consent;
mod dry_run;
mod evaluate;
mod measurement;
mod network;
mod plan;
mod power_cut;
mod procedure;
mod profile;
mod report;
mod scheduler;
#[cfg(test)]
mod simulation;
mod stamp;
mod steady;
mod tally;
mod task;
mod testbed;
mod worker;
mod worker_pool;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use self::baseline::Baseline;
pub use self::dry_run::DryRun;
pub use self::network::Server;
pub use self::profile::Profile;
pub use self::report::Report;

use self::acknowledgements::{Log, LoggedRun};
use self::plan::Plan;
use self::procedure::Procedure;
use self::report::{Check, Folder};
use self::scheduler::LoadScheduler;
use self::testbed::Testbed;
use self::worker::Controls;
use self::worker_pool::WorkerPool;
use crate::ToolError;
use crate::drivers::Drivers;
use nvmerail_device::Access;
use nvmerail_node::config::Config;
use nvmerail_proto::config::Backend;
use nvmerail_sys::host::boot_id;

pub enum Mode {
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
    pub mode: Mode,
    pub destroy: Vec<String>,
    pub out: Destination,
    pub dry_run: bool,
    pub interrupted: Arc<AtomicBool>,
}

pub enum Outcome {
    DryRun(DryRun),
    /// With the failure, if any, that came after the evidence was in.
    Ran(Box<Report>, Result<(), ToolError>),
}

impl Qualification {
    /// The drives are those of the config's one shard, which may have none.
    pub fn run(&self, config: &Config) -> Result<Outcome, ToolError> {
        if let Destination::Named(path) = &self.out {
            Folder::check_writable(path)?;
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
        let outcome = WorkerPool::open(&config, access, scheduler::bytes_for_a_drive(&self.profile))
            .and_then(|mut worker_pool| self.run_on(Some(&mut worker_pool)));
        match (outcome, drivers.restore()) {
            (Ok(Outcome::Ran(report, saved)), restored) => {
                Ok(Outcome::Ran(report, ToolError::both(saved, restored)))
            }
            (Err(error), restored) => Err(ToolError::both(Err(error), restored).expect_err("one has failed")),
            (dry_run, _) => dry_run,
        }
    }

    fn writes(&self) -> bool {
        match self.mode {
            Mode::Profile { .. } => self.profile.writes(),
            Mode::WriteUntilCut(_) => true,
            Mode::VerifyAfterCut(_) => false,
        }
    }

    fn run_on(&self, testbed: Option<&mut dyn Testbed>) -> Result<Outcome, ToolError> {
        let is_profile = matches!(self.mode, Mode::Profile { .. });
        let report =
            Report::new(if is_profile { &self.profile.name } else { "power-cut" }, testbed.as_deref());
        let subjects = testbed.as_ref().map_or(&[][..], |testbed| testbed.subjects());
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
        match (&self.mode, testbed.map(|testbed| LoadScheduler::new(testbed, controls))) {
            (Mode::Profile { server, baseline }, scheduler) => {
                self.follow_profile(scheduler, server.as_deref(), baseline.as_ref(), report, needs)
            }
            (_, None) => Err(ToolError::Usage("a power-cut check needs a drive; name one".to_owned())),
            (Mode::WriteUntilCut(log), _) if self.dry_run => {
                Log::check_unused(log)?;
                let step = "write and flush until the power is pulled, and log each acknowledgement";
                Ok(Outcome::DryRun(DryRun::of_power_cut(step, report.drives, true, needs)))
            }
            (Mode::WriteUntilCut(log), Some(mut scheduler)) => {
                let log = Log::create(log)?;
                self.record(
                    report,
                    |_| power_cut::pending(),
                    |report, _| power_cut::write(&mut scheduler, &report.drives, log),
                )
            }
            (Mode::VerifyAfterCut(log), Some(mut scheduler)) => {
                let logged = LoggedRun::read(log)?;
                let (places, boot) = (power_cut::match_drives(&logged, &report.drives)?, boot_id());
                if self.dry_run {
                    let step = "read back every write that the log has";
                    return Ok(Outcome::DryRun(DryRun::of_power_cut(step, report.drives, false, needs)));
                }
                let evaluate =
                    |report: &mut Report| power_cut::checks(&logged, &places, report, boot.as_deref());
                self.record(report, evaluate, |report, _| {
                    power_cut::verify(&mut scheduler, &logged, &places, report)
                })
            }
        }
    }

    fn follow_profile(
        &self,
        mut scheduler: Option<LoadScheduler<'_>>,
        server: Option<&Server>,
        baseline: Option<&Baseline>,
        mut report: Report,
        needs: Vec<String>,
    ) -> Result<Outcome, ToolError> {
        let subjects = scheduler.as_ref().map_or(&[][..], |scheduler| scheduler.testbed.subjects());
        let plan = Plan::new(&self.profile, subjects, server.map_or(0, |server| server.shards.len()));
        baseline.inspect(|baseline| baseline.warn_of_gaps(&report.drives, &self.profile, server.is_some()));
        if self.dry_run {
            return Ok(Outcome::DryRun(DryRun::of_plan(&plan, report.drives, needs)));
        }
        // Find out that no worker can start before a purge erases anything.
        scheduler.as_mut().map_or(Ok(()), LoadScheduler::get_ready)?;
        report.profile_text = Some(self.profile.text.clone());
        server.inspect(|server| server.add_to(&mut report));
        let evaluate = |report: &mut Report| {
            report.baseline = baseline.map(|baseline| baseline.compare(report));
            let checks = evaluate::checks(&self.profile, report);
            report.next_steps = advice::next_steps(&self.profile, report, &checks);
            checks
        };
        self.record(report, evaluate, |report, checkpoint| {
            Procedure { plan, scheduler: scheduler.as_mut(), server, report, checkpoint }.run()
        })
    }

    /// Does `work`, with the report evaluated and saved before it, whenever it asks, and after it.
    fn record(
        &self,
        mut report: Report,
        evaluate: impl Fn(&mut Report) -> Vec<Check>,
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
            let checks = evaluate(report);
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
