//! Blocking work on all drives at once, a thread for each.

use super::budget;
use super::error::Cause;
use crate::config::Config;
use nvmerail_device::{Absences, Access, Disk, DriveId, DriveName, Drives};
use nvmerail_proto::stats::DriveState;
use nvmerail_store::{Absent, Disks, Outcomes, Resources, ShardScan, StoreError};
use nvmerail_sys::host::{cpu, random};

/// Recovery may use this part of the keys' memory for sorting. The budget overstates each key by more than that.
const SPARE_PART: u64 = 16;

pub(super) struct Parallel<'a> {
    drives: &'a Drives,
    spare_bytes: u64,
}

impl<'a> Parallel<'a> {
    pub fn new(drives: &'a Drives) -> Self {
        Self { drives, spare_bytes: 0 }
    }
}

impl Disks for Parallel<'_> {
    type Error = Cause;

    fn on_each<I: Send, O: Send>(
        &mut self,
        inputs: Vec<(DriveId, I)>,
        work: impl Fn(&mut dyn Disk, I) -> Result<O, StoreError> + Sync,
    ) -> Result<Outcomes<O>, Cause> {
        in_parallel(inputs, |(id, input)| Ok((id, work(&mut self.drives.disk(id)?, input))))
    }

    fn resources(&mut self) -> Resources {
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        Resources { threads, spare_bytes: self.spare_bytes.max(Resources::FEW.spare_bytes) }
    }

    fn random(&mut self) -> u64 {
        u64::from_le_bytes(random())
    }
}

/// The drives of one shard that could be opened, and why the others could not.
pub(super) struct Opened {
    pub drives: Drives,
    pub names: Vec<String>,
    pub absences: Absences,
    spare_bytes: u64,
}

pub(super) fn open(config: &Config, access: Access, notes: &mut Vec<String>) -> Result<Vec<Opened>, Cause> {
    let names: Vec<_> = config.shards.iter().map(|shard| &shard.drives[..]).collect();
    let opened = Drives::open_present(&config.device(), &names, access, notes)?.into_iter().zip(names);
    // Where the limits cannot be read, the node says so as it settles its budget.
    let spare_bytes = budget::most_for_keys(config).unwrap_or(0) / SPARE_PART / config.shards.len() as u64;
    let named = |((drives, absences), names): (_, &[DriveName])| Opened {
        drives,
        names: names.iter().map(DriveName::to_string).collect(),
        absences,
        spare_bytes,
    };
    Ok(opened.map(named).collect())
}

impl Opened {
    /// Reads the metadata. It writes nothing.
    pub fn scan(&self) -> Result<ShardScan, Cause> {
        let absent = self.absences.iter().map(|(drive, error)| Absent {
            drive: *drive,
            position: None,
            state: DriveState::Missing,
            reason: error.to_string(),
        });
        ShardScan::take(
            &mut Parallel { drives: &self.drives, spare_bytes: self.spare_bytes },
            self.names.clone(),
            absent.collect(),
        )
    }
}

/// Scans all shards at once, each on its own set of CPUs.
pub(super) fn scan_all(
    shards: &[Opened],
    cpus: impl Iterator<Item = Vec<usize>>,
) -> Result<Vec<ShardScan>, Cause> {
    in_parallel(shards.iter().zip(cpus), |(shard, cpus)| {
        cpu::pin(&cpus).map_err(Cause::Affinity)?;
        shard.scan()
    })
}

/// Gives each input a thread.
pub(super) fn in_parallel<I: Send, O: Send>(
    inputs: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<O, Cause> + Sync,
) -> Result<Vec<O>, Cause> {
    let work = &work;
    std::thread::scope(|scope| {
        let spawn = |input| {
            std::thread::Builder::new().spawn_scoped(scope, move || work(input)).map_err(Cause::Thread)
        };
        let threads = inputs.into_iter().map(spawn).collect::<Result<Vec<_>, _>>()?;
        let outcomes: Vec<_> = threads.into_iter().map(|thread| thread.join()).collect();
        outcomes.into_iter().map(|outcome| outcome.map_err(|_| Cause::Panicked)?).collect()
    })
}
