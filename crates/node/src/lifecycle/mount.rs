//! Blocking work on all drives at once, a thread for each.

use super::error::Cause;
use crate::config::Config;
use nvmerail_device::{Absences, Access, Disk, DriveId, DriveName, Drives};
use nvmerail_proto::stats::DriveState;
use nvmerail_store::{Absent, Disks, Outcomes, ShardScan, StoreError};
use nvmerail_sys::host::{cpu, random};

pub(super) struct Parallel<'a>(pub &'a Drives);

impl Disks for Parallel<'_> {
    type Error = Cause;

    fn on_each<I: Send, O: Send>(
        &mut self,
        inputs: Vec<(DriveId, I)>,
        work: impl Fn(&mut dyn Disk, I) -> Result<O, StoreError> + Sync,
    ) -> Result<Outcomes<O>, Cause> {
        in_parallel(inputs, |(id, input)| Ok((id, work(&mut self.0.disk(id)?, input))))
    }

    fn cpus(&self) -> usize {
        std::thread::available_parallelism().map_or(1, usize::from)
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
}

pub(super) fn open(config: &Config, access: Access, notes: &mut Vec<String>) -> Result<Vec<Opened>, Cause> {
    let names: Vec<_> = config.shards.iter().map(|shard| &shard.drives[..]).collect();
    let opened = Drives::open_present(&config.device(), &names, access, notes)?.into_iter().zip(names);
    let named = |((drives, absences), names): (_, &[DriveName])| Opened {
        drives,
        names: names.iter().map(DriveName::to_string).collect(),
        absences,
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
        ShardScan::take(&mut Parallel(&self.drives), self.names.clone(), absent.collect())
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
