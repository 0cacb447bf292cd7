//! Recovering all drives of a shard at once, a thread for each.

use super::error::Cause;
use crate::device::{Disk, DriveId, Drives};
use crate::store::{Journal, Shard, StoreError, Superblock, check_membership, recover};
use crate::text::count;

/// Runs `work` on every drive in parallel, each with its own input.
pub(super) fn on_each<I: Send, O: Send>(
    drives: &Drives,
    inputs: impl IntoIterator<Item = I>,
    work: impl Fn(&mut dyn Disk, &str, I) -> Result<O, StoreError> + Sync,
) -> Result<Vec<O>, Cause> {
    std::thread::scope(|scope| {
        let spawn = |(index, input): (usize, I)| {
            let (drive, work) = (drives.names()[index].to_string(), &work);
            let run = move || {
                work(&mut drives.disk(DriveId(index))?, &drive, input)
                    .map_err(|error| Cause::Store { drive, error })
            };
            std::thread::Builder::new().spawn_scoped(scope, run).map_err(Cause::Thread)
        };
        let threads = inputs.into_iter().enumerate().map(spawn).collect::<Result<Vec<_>, _>>()?;
        let outcomes: Vec<_> = threads.into_iter().map(|thread| thread.join()).collect();
        outcomes.into_iter().map(|outcome| outcome.map_err(|_| Cause::Panicked)?).collect()
    })
}

/// Nothing is written until every drive has been read and found to belong.
pub(super) fn mount(drives: &Drives) -> Result<(Shard, Vec<Journal>), Cause> {
    let names: Vec<_> = drives.names().iter().map(ToString::to_string).collect();
    let superblocks = on_each(drives, &names, |disk, _, _| Superblock::read(disk))?;
    check_membership(&superblocks, &names)
        .map_err(|(id, error)| Cause::Store { drive: names[id.0].clone(), error })?;
    let recovered = on_each(drives, superblocks, |disk, _, superblock| recover(disk, superblock))?;

    // One epoch for the shard, so that a drive which joins later cannot reuse a version.
    let epoch = recovered.iter().map(|drive| drive.epoch).max().unwrap_or(0).saturating_add(1);
    let mounted = on_each(drives, recovered, |disk, name, recovered| {
        if recovered.pages_to_repair() > 0 {
            tracing::warn!(
                "drive {name}: rewriting {} of metadata from the other copy",
                count(recovered.pages_to_repair(), "page")
            );
        }
        recovered.mount(disk, name.to_owned(), epoch)
    })?;
    let (drives, journals) = mounted.into_iter().unzip();
    Ok((Shard::new(drives), journals))
}
