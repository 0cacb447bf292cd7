//! Sharing tasks out among workers, and adding workers until the drives are the limit.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use itertools::Itertools;

use super::measurement::Measurement;
use super::profile::{Load, Profile};
use super::tally::{Faults, Tally};
use super::task::Task;
use super::testbed::Testbed;
use super::worker::{Controls, Job, Share};
use crate::ToolError;
use crate::bench::SATURATED;
use nvmerail_device::DRIVE_DEPTH;
use nvmerail_proto::config::Backend;
use nvmerail_proto::limits::CHUNK;
use nvmerail_proto::text::{Bandwidth, count};
use nvmerail_sys::host::PciAddress;
use nvmerail_sys::host::pci::PciePath;
use nvmerail_sys::memory::Arena;

/// The share of a PCIe link's rate that is left for payload after packet headers.
pub const FULL_LINK: f64 = 0.8;
/// For a task of fixed length, whose speed is not evaluated.
const STEPS_DEPTH: usize = 32;
const STEPS_WORKERS: usize = 4;

/// The CPUs that work on each of some drives.
type Assignments = Vec<Vec<usize>>;

pub struct LoadScheduler<'a> {
    pub testbed: &'a mut dyn Testbed,
    pub controls: Controls,
    /// For each drive, over the whole run.
    pub faults: Vec<Faults>,
}

/// The arena that a worker needs for one drive.
pub fn bytes_for_a_drive(profile: &Profile) -> usize {
    let timed = profile.loads().map(|load| Arena::footprint(load.depth.min(DRIVE_DEPTH), load.size));
    let sizes = profile.verifications.iter().flat_map(|pass| [pass.write_size, pass.read_size]);
    timed.chain(sizes.chain([CHUNK / 8]).map(|size| Arena::footprint(STEPS_DEPTH, size))).max().unwrap_or(0)
}

/// The run that finds out whether the workers can keep up.
pub fn trial_time(time: Duration) -> Duration {
    (time / 10).min(Duration::from_millis(250))
}

impl<'a> LoadScheduler<'a> {
    pub fn new(testbed: &'a mut dyn Testbed, controls: Controls) -> Self {
        Self { faults: vec![Faults::default(); testbed.subjects().len()], testbed, controls }
    }

    /// Starts the first worker.
    pub fn get_ready(&mut self) -> Result<(), ToolError> {
        self.assignment(&[0], 1).map(drop)
    }

    pub fn working_drives(&self) -> Vec<usize> {
        (0..self.faults.len()).filter(|&drive| self.faults[drive].abandoned.is_none()).collect()
    }

    fn blocks(&self) -> bool {
        self.testbed.io_setup().backend == Some(Backend::Sync)
    }

    /// Up to `each` CPUs for each drive. Drives share one only where there are too few to go round.
    fn assignment(&mut self, drives: &[usize], each: usize) -> Result<Assignments, ToolError> {
        let (mut assignments, mut taken) = (vec![Vec::new(); drives.len()], Vec::<usize>::new());
        for (round, place) in (0..each.min(self.testbed.most_workers())).cartesian_product(0..drives.len()) {
            let wanted = self.testbed.subjects()[drives[place]].cpus.clone();
            let may_add_worker = taken.len() < self.testbed.most_workers();
            let mut refusal = None;
            let mut free = wanted.iter().copied().filter(|cpu| may_add_worker && !taken.contains(cpu));
            let own = free.find(|&cpu| self.testbed.spawn(cpu).map_err(|why| refusal = Some(why)).is_ok());
            let drives_on =
                |cpu: &usize| assignments.iter().filter(|own: &&Vec<_>| own.contains(cpu)).count();
            let shared = || wanted.iter().copied().filter(|cpu| taken.contains(cpu)).min_by_key(drives_on);
            match own.or_else(|| shared().filter(|_| round == 0)) {
                Some(cpu) => assignments[place].push(cpu),
                None if round == 0 => return Err(refusal.unwrap_or_else(|| ToolError::failed(""))),
                None => {}
            }
            taken.extend(own);
        }
        Ok(assignments)
    }

    /// Returns a tally for each drive.
    fn run(
        &mut self,
        tasks: Vec<(usize, Task)>,
        assignments: &Assignments,
        depth: usize,
    ) -> Result<Vec<Tally>, ToolError> {
        let (blocks, mut shares) = (self.blocks(), BTreeMap::<usize, Vec<Share>>::new());
        let mut totals: Vec<_> = tasks.iter().map(|(drive, _)| Tally::new(*drive)).collect();
        for ((drive, task), cpus) in tasks.into_iter().zip(assignments) {
            let (task, is_file) = (Arc::new(task), self.testbed.subjects()[drive].is_file);
            for (number, &cpu) in cpus.iter().enumerate() {
                let depth = ((depth + number) / cpus.len()).min(self.depth_of_a_worker());
                shares.entry(cpu).or_default().push(Share { drive, is_file, depth, task: Arc::clone(&task) });
            }
        }
        let job = |(cpu, shares)| (cpu, Job { shares, controls: self.controls.clone(), blocks });
        for tally in self.testbed.run(shares.into_iter().map(job).collect())? {
            self.faults[tally.drive].merge(tally.faults.clone());
            totals.iter_mut().find(|total| total.drive == tally.drive).expect("it had a task").merge(tally);
        }
        if let Some((tally, problem)) =
            totals.iter().find_map(|tally| Some((tally, tally.faults.of_the_host.as_ref()?)))
        {
            let name = &self.testbed.subjects()[tally.drive].name;
            return Err(ToolError::Wrong(format!(
                "on {name}, {problem}. That is not the drive's doing; check the free space and this user's limits"
            )));
        }
        if self.controls.interrupted.load(Ordering::Relaxed) {
            Err(ToolError::Interrupted)
        } else {
            Ok(totals)
        }
    }

    fn depth_of_a_worker(&self) -> usize {
        if self.blocks() { 1 } else { DRIVE_DEPTH }
    }

    /// Runs tasks of fixed length, each on its drive, all at once. One on an abandoned drive is dropped.
    pub fn complete(
        &mut self,
        tasks: impl IntoIterator<Item = (usize, Task)>,
    ) -> Result<Vec<Tally>, ToolError> {
        let tasks: Vec<_> =
            tasks.into_iter().filter(|(drive, _)| self.faults[*drive].abandoned.is_none()).collect();
        let drives: Vec<_> = tasks.iter().map(|(drive, _)| *drive).collect();
        // A file system and the kernel's interrupts need a CPU too.
        let each = ((self.testbed.most_workers() - 1) / drives.len().max(1)).clamp(1, STEPS_WORKERS);
        let assignments = self.assignment(&drives, each)?;
        self.run(tasks, &assignments, STEPS_DEPTH)
    }

    /// Runs a load on all of `drives` at once. `None` if one of them had to be abandoned.
    pub fn measure(
        &mut self,
        drives: &[usize],
        load: Load,
        warm_up: Duration,
        time: Duration,
    ) -> Result<Option<Vec<Measurement>>, ToolError> {
        let mut each = load.depth.div_ceil(self.depth_of_a_worker());
        let (mut assignments, mut is_trial) = (self.assignment(drives, each)?, true);
        loop {
            let (warm_up, time) =
                if is_trial { (trial_time(time) / 4, trial_time(time)) } else { (warm_up, time) };
            let task = |&drive: &usize| {
                (drive, Task::timed(load, self.testbed.subjects()[drive].pages, warm_up, time))
            };
            let tallies = self.run(drives.iter().map(task).collect(), &assignments, load.depth)?;
            if tallies.iter().any(|tally| tally.faults.abandoned.is_some()) {
                return Ok(None);
            }
            if tallies.iter().any(|tally| tally.busy_share >= SATURATED) {
                each = load.depth.min(2 * each);
                let more = self.assignment(drives, each)?;
                if more.concat().len() > assignments.concat().len() {
                    (assignments, is_trial) = (more, true);
                    continue;
                }
            }
            if !std::mem::take(&mut is_trial) {
                let sum_up = |(tally, own): (&Tally, &Vec<_>)| self.sum_up(load, tally, own, &assignments);
                return Ok(Some(tallies.iter().zip(&assignments).map(sum_up).collect()));
            }
        }
    }

    fn sum_up(&self, load: Load, tally: &Tally, own: &[usize], assignments: &Assignments) -> Measurement {
        let (subject, workers) = (&self.testbed.subjects()[tally.drive], count(own.len(), "worker"));
        let measurement = Measurement::new(load, tally, own.len());
        let is_shared = assignments.iter().filter(|cpus| cpus.contains(&own[0])).count() > 1;
        let is_too_shallow = own.len() * self.depth_of_a_worker() < load.depth;
        let host_bound = if is_too_shallow || tally.was_starved || (self.blocks() && is_shared) {
            Some(format!("{workers} could not keep {} operations in flight", load.depth))
        } else if subject.throttle.is_some() {
            subject.throttle.clone()
        } else if self.blocks() {
            Some(
                "the sync backend cannot tell the host's delays from the drive's; use another --backend"
                    .into(),
            )
        } else if tally.busy_share >= SATURATED {
            let busy = 100.0 * tally.busy_share;
            Some(format!("with {workers}, and no more to be had, one was busy {busy:.0}% of the time"))
        } else {
            subject.address.and_then(|address| self.full_uplink(address, &measurement))
        };
        Measurement { host_bound, ..measurement }
    }

    /// Says so if the load filled a PCIe route that is narrower than the drive's own link.
    fn full_uplink(&self, address: PciAddress, measurement: &Measurement) -> Option<String> {
        let route = PciePath::of(self.testbed.topology(), address)?;
        let (carried, own) = (route.bytes_per_s()?, route.own_link()?.device_can.bytes_per_s());
        let problem = "its way to the CPU is slower than the drive's own link could be";
        (carried < own && measurement.bytes_per_s() >= FULL_LINK * carried)
            .then(|| format!("{problem}, and carries only {}", Bandwidth(carried)))
    }
}
