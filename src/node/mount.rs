//! Blocking work on all drives of a shard at once, a thread for each.

use super::error::Cause;
use crate::config::{Config, DriveName};
use crate::device::{Access, Disk, DriveId, Drives};
use crate::stats::DriveState;
use crate::store::{Absent, Disks, Outcomes, StoreError, Survey};

pub(super) struct Parallel<'a>(pub &'a Drives);

impl Disks for Parallel<'_> {
    type Error = Cause;

    fn on_each<I: Send, O: Send>(
        &mut self,
        inputs: Vec<(DriveId, I)>,
        work: impl Fn(&mut dyn Disk, I) -> Result<O, StoreError> + Sync,
    ) -> Result<Outcomes<O>, Cause> {
        let (drives, work) = (self.0, &work);
        std::thread::scope(|scope| {
            let spawn = |(id, input)| {
                let run = move || Ok((id, work(&mut drives.disk(id)?, input)));
                std::thread::Builder::new().spawn_scoped(scope, run).map_err(Cause::Thread)
            };
            let threads = inputs.into_iter().map(spawn).collect::<Result<Vec<_>, _>>()?;
            let outcomes: Vec<_> = threads.into_iter().map(|thread| thread.join()).collect();
            outcomes.into_iter().map(|outcome| outcome.map_err(|_| Cause::Panicked)?).collect()
        })
    }
}

/// Opens the drives that are there and reads their metadata. It writes nothing.
pub(super) fn survey(
    config: &Config,
    access: Access,
    notes: &mut Vec<String>,
) -> Result<(Drives, Survey), Cause> {
    let names = &config.shards[0].drives;
    let (drives, absences) = Drives::open_present(config, names, access, notes)?;
    let absent = absences.into_iter().map(|(drive, error)| Absent {
        drive,
        position: None,
        state: DriveState::Missing,
        reason: error.to_string(),
    });
    let names = names.iter().map(DriveName::to_string).collect();
    let survey = Survey::take(&mut Parallel(&drives), names, absent.collect())?;
    Ok((drives, survey))
}
