//! Formatting a config's drives: all of them, or none.

use std::sync::atomic::{AtomicBool, Ordering};

use super::contents::{contents, refuse_owned_drives};
use super::error::Cause;
use super::mount::{self, Opened, Parallel, in_parallel};
use super::{NodeError, budget, reserve};
use crate::config::{Config, ShardConfig};
use nvmerail_device::{Access, DriveId, DriveName, Drives, OpenDrive, PageCount};
use nvmerail_proto::config::ConfigError;
use nvmerail_store::{Disks, INDEX_BYTES_PER_KEY, Layout, plan_shard};
use nvmerail_sys::host::random;

/// One drive after [`format()`].
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Formatted {
    /// Its name in the config.
    pub name: String,
    /// The size of its data area.
    pub capacity_bytes: u64,
    /// The keys that it has space for.
    pub max_keys: u64,
    /// The RAM that its index takes when full, at most, without the keys' own bytes.
    pub index_bytes: u64,
}

/// Makes an empty store on the drives of each of the config's shards.
///
/// If one of them holds any data and is not named in `destroy`, nothing is written to any.
pub fn format(config: &Config, destroy: &[DriveName]) -> Result<Vec<Formatted>, NodeError> {
    format_unless(config, destroy, &AtomicBool::new(false))
}

/// The same, but `is_interrupted` ends it at any time before the first write.
pub fn format_unless(
    config: &Config,
    destroy: &[DriveName],
    is_interrupted: &AtomicBool,
) -> Result<Vec<Formatted>, NodeError> {
    config.validate()?;
    if let Some(stray) = destroy.iter().find(|named| !config.drives().any(|drive| is_same(drive, named))) {
        let listed = config.drives().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        let problem = format!(
            "does not have {stray}, which --destroy names, in a shard to be formatted; it has {listed}"
        );
        return Err(ConfigError::setting("drives", problem).into());
    }
    let mut opened = mount::open(config, Access::Write, &mut Vec::new())?;
    if let Some((_, error)) = opened.iter_mut().find_map(|shard| shard.absences.drain(..).next()) {
        return Err(Cause::Device(error).into());
    }
    opened.iter().try_for_each(|shard| refuse_owned_drives(&shard.drives))?;
    let memory = budget::most_for_keys(config)?;
    let pages: PageCount =
        opened.iter().flat_map(|shard| shard.drives.held()).map(|(_, drive)| drive.pages()).sum();
    let plan = |(opened, shard): (&Opened, &ShardConfig)| {
        let layout = |(_, drive): (_, OpenDrive)| {
            let share = budget::part(memory, drive.pages().0, pages.0.max(1));
            Layout::plan(
                drive.pages(),
                shard.max_keys.or(Some(Layout::default_max_keys(drive.pages(), share))),
            )
            .map_err(|error| Cause::Store { drive: drive.name().to_string(), error })
        };
        opened.drives.held().into_iter().map(layout).collect::<Result<Vec<_>, _>>()
    };
    let layouts = opened.iter().zip(&config.shards).map(plan).collect::<Result<Vec<_>, _>>()?;
    refuse_data(&opened, destroy, is_interrupted)?;
    let of_shard = |(opened, layouts): (&Opened, &Vec<Layout>)| {
        reserve::opened_with(&opened.drives, (0..).map(DriveId).zip(layouts.iter().copied()))
    };
    reserve::before_format(&Vec::from_iter(opened.iter().zip(&layouts).flat_map(of_shard)))?;
    if is_interrupted.load(Ordering::Relaxed) {
        return Err(Cause::Cancelled.into());
    }
    Ok(in_parallel(opened.iter().zip(layouts), |(opened, layouts)| write(opened, &layouts))?.concat())
}

/// Fails if a drive holds data that it may not erase. It reads all drives at once, until one is refused.
fn refuse_data(shards: &[Opened], destroy: &[DriveName], is_interrupted: &AtomicBool) -> Result<(), Cause> {
    let is_refused = AtomicBool::new(false);
    let is_cancelled = || is_refused.load(Ordering::Relaxed) || is_interrupted.load(Ordering::Relaxed);
    let check = |drives: &Drives, drive: &OpenDrive| {
        let found = contents(drives, drive, &mut drives.disk_of(drive)?, is_cancelled)?;
        found.map_or(Ok(()), |what| Err(Cause::HoldsData { drive: drive.name().to_string(), what }))
    };
    let all =
        shards.iter().flat_map(|shard| shard.drives.held().into_iter().map(|(_, it)| (&shard.drives, it)));
    let kept = all.filter(|(_, drive)| !destroy.iter().any(|named| is_same(drive.name(), named)));
    let outcomes = in_parallel(kept, |(drives, drive)| {
        Ok(check(drives, &drive).inspect_err(|_| is_refused.store(true, Ordering::Relaxed)))
    })?;
    let causes = outcomes.into_iter().filter_map(Result::err);
    causes.min_by_key(|cause| matches!(cause, Cause::Cancelled)).map_or(Ok(()), Err)
}

fn write(Opened { drives, names, .. }: &Opened, layouts: &[Layout]) -> Result<Vec<Formatted>, Cause> {
    let superblocks = (0..).map(DriveId).zip(plan_shard(layouts, random)).collect();
    let outcomes =
        Parallel::new(drives).on_each(superblocks, |disk, own| nvmerail_store::format(disk, &own))?;
    let describe = |((id, outcome), layout): ((DriveId, Result<(), _>), &Layout)| {
        let (name, max_keys) = (names[id.0].clone(), layout.max_keys);
        outcome.map_err(|error| Cause::Store { drive: name.clone(), error })?;
        let index_bytes = max_keys * INDEX_BYTES_PER_KEY;
        Ok(Formatted { name, capacity_bytes: layout.data_bytes(), max_keys, index_bytes })
    };
    outcomes.into_iter().zip(layouts).map(describe).collect()
}

pub(super) fn is_same(drive: &DriveName, named: &DriveName) -> bool {
    match (drive, named) {
        (DriveName::Path(a), DriveName::Path(b)) => {
            a == b || a.canonicalize().is_ok_and(|a| b.canonicalize().is_ok_and(|b| a == b))
        }
        _ => drive == named,
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::Scaffold;

    #[test]
    fn an_interrupted_format_writes_nothing_and_data_is_named_before_the_checks_that_it_ended() {
        let folder = tempfile::tempdir().unwrap();
        let config = Scaffold::new().drive_size(16 << 20).shards(2).create(folder.path()).unwrap();
        let (paths, blank) = (Vec::from_iter(config.drives().map(ToString::to_string)), vec![0xff; 16 << 20]);
        paths.iter().for_each(|path| fs::write(path, &blank).unwrap());
        for destroy in [Vec::new(), config.drives().cloned().collect()] {
            let error = format_unless(&config, &destroy, &AtomicBool::new(true)).unwrap_err().to_string();
            assert!(error.contains("told to stop"), "{error}");
        }
        assert!(paths.iter().all(|path| fs::read(path).unwrap() == blank));

        let last = paths.last().unwrap();
        fs::write(last, vec![7; blank.len()]).unwrap();
        let error = format(&config, &[]).unwrap_err().to_string();
        assert!(error.contains(&format!("{last} holds data")), "{error}");
    }
}
