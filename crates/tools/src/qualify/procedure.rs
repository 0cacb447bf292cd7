//! Carrying a plan out. Each step leaves its evidence in the report, which is then evaluated and saved.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::measurement::{Measurement, describe_absence};
use super::network::Server;
use super::plan::{Plan, Step};
use super::profile::{Load, Order, SteadyState, Verification};
use super::report::{Checkpoint, DriveRecord, Group, Report};
use super::scheduler::LoadScheduler;
use super::stamp::Audit;
use super::steady::Track;
use super::task::{Action, Task, Walk};
use crate::{ToolError, progress};
use nvmerail_proto::limits::{PAGE, narrow};
use nvmerail_proto::text::roughly;

const PRECONDITION_BLOCK: usize = 128 << 10;
const SAMPLES: u64 = 1024;

pub struct Procedure<'a, 'b> {
    pub plan: Plan<'a>,
    /// `None` where there are no drives.
    pub scheduler: Option<&'a mut LoadScheduler<'b>>,
    pub server: Option<&'a Server>,
    pub report: &'a mut Report,
    pub checkpoint: Checkpoint<'a>,
}

impl Procedure<'_, '_> {
    pub fn run(mut self) -> Result<(), ToolError> {
        for number in 0..self.plan.steps.len() {
            let (step, started) = (self.plan.steps[number], Instant::now());
            let outcome = self.show_progress(number, |procedure| procedure.carry_out(step));
            self.plan.learn(step, started.elapsed());
            // Also after a step that failed, so that the report has the drives' last state.
            if let Some(scheduler) = &self.scheduler {
                self.report.observe(scheduler);
            }
            outcome?;
            (self.checkpoint)(self.report);
        }
        Ok(())
    }

    fn show_progress<T>(&mut self, number: usize, work: impl FnOnce(&mut Self) -> T) -> T {
        let (plan, step, started) = (&self.plan, self.plan.steps[number], Instant::now());
        let (likely, afterwards, bytes) =
            (plan.likely_time(step), plan.time_from(number + 1), plan.bytes(step));
        let moved = self
            .scheduler
            .as_ref()
            .map(|scheduler| Arc::clone(&scheduler.controls.moved))
            .unwrap_or_default();
        moved.store(0, Ordering::Relaxed);
        let label = format!("step {} of {}: {}", number + 1, plan.steps.len(), plan.describe(step));
        let measure = || {
            let elapsed = started.elapsed();
            let by_bytes = bytes.map(|bytes| moved.load(Ordering::Relaxed) as f64 / bytes as f64);
            let whole = by_bytes
                .filter(|&done| done > 1e-3)
                .map_or(likely, |done| elapsed.div_f64(done))
                .max(elapsed);
            let thousandths = narrow(elapsed.as_millis() * 1000 / whole.as_millis().max(1));
            (thousandths, format!("about {} left in all", roughly(whole - elapsed + afterwards)))
        };
        progress::show_with_remark(&label, measure, || work(self))
    }

    fn carry_out(&mut self, step: Step) -> Result<(), ToolError> {
        let (profile, report, checkpoint) = (self.plan.profile, &mut *self.report, &mut *self.checkpoint);
        let Some(scheduler) = self.scheduler.as_deref_mut().filter(|_| !matches!(step, Step::Network)) else {
            return self.server.map_or(Ok(()), |server| server.qualify(profile, report, checkpoint));
        };
        let mut on_drives = OnDrives { scheduler, report, warm_up: profile.warm_up };
        match step {
            Step::Purge => on_drives.purge()?,
            Step::Precondition => on_drives.precondition(profile.precondition.into())?,
            Step::Sample => on_drives.sample()?,
            Step::Settle { drive } => {
                profile.steady_state.iter().try_for_each(|rule| on_drives.settle(drive, rule, checkpoint))?
            }
            Step::Measure { drive, load, time } => {
                let measured = on_drives.alone(drive, load, time)?;
                on_drives.report.drives[drive].measurements.extend(measured);
            }
            Step::Sweep { drive, load, time } => {
                let measured = on_drives.alone(drive, load, time)?;
                on_drives.report.drives[drive].sweeps.extend(measured);
            }
            Step::Together { load, time } => on_drives.together(load, time)?,
            Step::Verify(pass) => on_drives.verify(pass)?,
            Step::Network => {}
        }
        Ok(())
    }
}

struct OnDrives<'a, 'b> {
    scheduler: &'a mut LoadScheduler<'b>,
    report: &'a mut Report,
    warm_up: Duration,
}

impl OnDrives<'_, '_> {
    fn purge(&mut self) -> Result<(), ToolError> {
        for (subject, record) in self.scheduler.testbed.subjects().iter().zip(&mut self.report.drives) {
            if self.scheduler.controls.interrupted.load(Ordering::Relaxed) {
                return Err(ToolError::Interrupted);
            }
            record.purge(subject);
        }
        Ok(())
    }

    /// `task` takes a drive's size in pages. `keep` gets each drive's audit.
    fn on_each(
        &mut self,
        task: impl Fn(u64) -> Task,
        keep: impl Fn(&mut DriveRecord, Audit),
    ) -> Result<(), ToolError> {
        let subjects = self.scheduler.testbed.subjects().iter().enumerate();
        let tasks: Vec<_> =
            subjects.map(|(drive, subject)| (drive, task(subject.pages).for_drive(drive))).collect();
        for tally in self.scheduler.complete(tasks)? {
            keep(&mut self.report.drives[tally.drive], tally.audit);
        }
        Ok(())
    }

    fn write_over(&mut self, block: usize, order: Order, laps: u64, run: u64) -> Result<(), ToolError> {
        for lap in 0..laps {
            let write = |pages| {
                let walk = Walk::new(pages, block, order);
                Task::steps(Action::Write, walk, lap * walk.blocks()..(lap + 1) * walk.blocks(), run)
            };
            self.on_each(write, |_, _| ())?;
        }
        self.on_each(|_| Task::flush(), |_, _| ())
    }

    fn precondition(&mut self, laps: u64) -> Result<(), ToolError> {
        self.write_over(PRECONDITION_BLOCK, Order::Ascending, laps, fastrand::u64(..))
    }

    fn sample(&mut self) -> Result<(), ToolError> {
        let sample = |pages| {
            Task::steps(Action::Check, Walk::new(pages, PAGE, Order::Scattered), 0..SAMPLES.min(pages), 0)
        };
        self.on_each(sample, |record, audit| {
            record.blank_percent = (audit.pages > 0).then(|| 100.0 * audit.blank as f64 / audit.pages as f64)
        })
    }

    fn alone(&mut self, drive: usize, load: Load, time: Duration) -> Result<Option<Measurement>, ToolError> {
        if !self.scheduler.working_drives().contains(&drive) {
            return Ok(None);
        }
        let measured = self.scheduler.measure(&[drive], load, self.warm_up.min(time), time)?;
        Ok(measured.and_then(|mut measured| measured.pop()))
    }

    fn settle(
        &mut self,
        drive: usize,
        rule: &SteadyState,
        checkpoint: Checkpoint<'_>,
    ) -> Result<(), ToolError> {
        let mut tracks: Vec<_> =
            rule.track.iter().map(|load| Track { workload: load.to_string(), ..Track::default() }).collect();
        let mut last_host_bound = vec![0; tracks.len()];
        for round in 0..rule.max_rounds {
            for ((track, &load), last) in tracks.iter_mut().zip(&rule.track).zip(&mut last_host_bound) {
                let Some(measured) = self.alone(drive, load, rule.time)? else { return Ok(()) };
                track.ops_per_s.push(measured.ops_per_s);
                let could_unsettle =
                    100.0 * measured.away_share >= rule.max_slope_percent.min(rule.max_range_percent);
                let host_bound =
                    measured.host_bound.or(could_unsettle.then(|| describe_absence(measured.away_share)));
                *last = if host_bound.is_some() { round } else { *last };
                track.host_bound =
                    host_bound.or(track.host_bound.take()).filter(|_| round - *last < rule.window);
            }
            self.report.drives[drive].steady_state.clone_from(&tracks);
            self.report.observe(self.scheduler);
            checkpoint(self.report);
            if tracks.iter().all(|track| track.is_steady(rule)) {
                break;
            }
        }
        Ok(())
    }

    fn together(&mut self, load: Load, time: Duration) -> Result<(), ToolError> {
        let drives = self.scheduler.working_drives();
        if drives.len() > 1
            && let Some(members) = self.scheduler.measure(&drives, load, self.warm_up.min(time), time)?
        {
            let group = Group::new(load, drives.into_iter().zip(members), &self.report.drives);
            self.report.groups.push(group);
        }
        Ok(())
    }

    fn verify(&mut self, pass: Verification) -> Result<(), ToolError> {
        let run = fastrand::u64(..);
        self.write_over(pass.write_size, pass.write_order, 1, run)?;
        let check = |pages| {
            let walk = Walk::new(pages, pass.read_size, pass.read_order);
            Task::steps(Action::Check, walk, 0..walk.blocks(), run)
        };
        self.on_each(check, |record, audit| record.audits.push(audit))
    }
}
