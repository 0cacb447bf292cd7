//! Formatting a config's drives: all of them, or none.

use super::error::Cause;
use super::mount::{self, Opened, Parallel, in_parallel};
use super::{NodeError, reserve};
use crate::config::{Config, ShardConfig};
use nvmerail_device::{Access, Disk, DriveId, DriveName};
use nvmerail_proto::config::ConfigError;
use nvmerail_proto::text::Size;
use nvmerail_store::{Disks, INDEX_BYTES_PER_KEY, Layout, StoreError, Superblock, first_data, plan_shard};
use nvmerail_sys::host::random;

const QUICK_TO_READ: u64 = 8 << 30;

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
    let layouts =
        in_parallel(opened.iter().zip(&config.shards), |(opened, shard)| plan(opened, shard, destroy))?;
    let of_shard = |(opened, layouts): (&Opened, &Vec<Layout>)| {
        reserve::opened_with(&opened.drives, (0..).map(DriveId).zip(layouts.iter().copied()))
    };
    reserve::before_format(&Vec::from_iter(opened.iter().zip(&layouts).flat_map(of_shard)))?;
    Ok(in_parallel(opened.iter().zip(layouts), |(opened, layouts)| write(opened, &layouts))?.concat())
}

/// Fails if a drive holds data that it may not erase.
fn plan(opened: &Opened, shard: &ShardConfig, destroy: &[DriveName]) -> Result<Vec<Layout>, Cause> {
    let inspected = on_each(opened, &shard.drives, |disk, name, drive| {
        let layout = Layout::plan(disk.pages(), shard.max_keys)?;
        let may_erase = destroy.iter().any(|named| is_same(drive, named));
        Ok((layout, if may_erase { None } else { contents(disk, name)? }))
    })?;
    let unless_used = |((layout, contents), drive): ((_, Option<String>), &String)| {
        contents.map_or(Ok(layout), |what| Err(Cause::HoldsData { drive: drive.clone(), what }))
    };
    inspected.into_iter().zip(&opened.names).map(unless_used).collect()
}

fn write(opened: &Opened, layouts: &[Layout]) -> Result<Vec<Formatted>, Cause> {
    on_each(opened, plan_shard(layouts, random), |disk, name, superblock| {
        nvmerail_store::format(disk, &superblock)?;
        let (capacity_bytes, max_keys) = (superblock.layout.data_bytes(), superblock.layout.max_keys);
        let index_bytes = max_keys * INDEX_BYTES_PER_KEY;
        Ok(Formatted { name: name.to_owned(), capacity_bytes, max_keys, index_bytes })
    })
}

/// Runs `work` on every drive, each with its name and its own input. One failure fails all.
fn on_each<I: Send, O: Send>(
    Opened { drives, names, .. }: &Opened,
    inputs: impl IntoIterator<Item = I>,
    work: impl Fn(&mut dyn Disk, &str, I) -> Result<O, StoreError> + Sync,
) -> Result<Vec<O>, Cause> {
    let inputs = (0..).map(DriveId).zip(names.iter().zip(inputs)).collect();
    let outcomes = Parallel(drives).on_each(inputs, |disk, (name, input)| work(disk, name, input))?;
    let named = |(id, outcome): (DriveId, Result<O, _>)| {
        outcome.map_err(|error| Cause::Store { drive: names[id.0].clone(), error })
    };
    outcomes.into_iter().map(named).collect()
}

/// What is on the drive, in words; `None` if it is blank.
pub(super) fn contents(disk: &mut dyn Disk, name: &str) -> Result<Option<String>, StoreError> {
    match Superblock::read(disk) {
        Err(StoreError::NotFormatted) => {
            let size = disk.pages().bytes();
            if size > QUICK_TO_READ {
                tracing::info!(
                    "reading all {} of drive {name} to see that it is blank; --destroy skips this",
                    Size(size)
                );
            }
            Ok(first_data(disk)?.map(|offset| format!("data (at byte {offset})")))
        }
        Err(error @ StoreError::Io(_)) => Err(error),
        _ => Ok(Some("an nvmerail store".to_owned())),
    }
}

pub(super) fn is_same(drive: &DriveName, named: &DriveName) -> bool {
    match (drive, named) {
        (DriveName::Path(a), DriveName::Path(b)) => {
            a == b || a.canonicalize().is_ok_and(|a| b.canonicalize().is_ok_and(|b| a == b))
        }
        _ => drive == named,
    }
}
