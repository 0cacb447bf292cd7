//! Verifying a stopped node's drives without writing to them.

use std::sync::atomic::{AtomicU64, Ordering};

use super::NodeError;
use super::error::Cause;
use super::mount::{self, Opened, Parallel, in_parallel};
use crate::config::Config;
use nvmerail_device::Access;
use nvmerail_store::{Disks, ShardScan, inspect};

/// One drive after [`check`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Checked {
    /// Its name in the config.
    pub name: String,
    /// Why it could not be checked. A node would not serve it either.
    pub error: Option<String>,
    /// The keys that it holds.
    pub keys: u64,
    /// The bytes of records that were read.
    pub checked_bytes: u64,
    /// Pages of metadata with one good copy. A crash leaves some too. The next start rewrites them.
    pub repairable_pages: u64,
    /// Each key whose value cannot be read back whole, with the reason.
    pub damaged: Vec<(Vec<u8>, String)>,
}

/// Reads all metadata and every record of a node that is not running, and writes nothing.
pub fn check(config: &Config) -> Result<Vec<Checked>, NodeError> {
    Checker::open(config)?.run(&AtomicU64::new(0))
}

/// A check whose metadata has been read.
pub struct Checker(Vec<ShardChecker>);

struct ShardChecker {
    opened: Opened,
    scan: ShardScan,
}

impl Checker {
    pub fn open(config: &Config) -> Result<Self, NodeError> {
        config.validate()?;
        let opened = mount::open(config, Access::Read, &mut Vec::new())?;
        Ok(Self(in_parallel(opened, |opened| Ok(ShardChecker { scan: opened.scan()?, opened }))?))
    }

    pub fn total_bytes(&self) -> u64 {
        self.0.iter().flat_map(|shard| &shard.scan.recovered).map(|(_, found)| found.used_bytes()).sum()
    }

    /// `done` counts up to [`total_bytes`](Self::total_bytes).
    pub fn run(&self, done: &AtomicU64) -> Result<Vec<Checked>, NodeError> {
        Ok(in_parallel(&self.0, |shard| shard.run(done))?.concat())
    }
}

impl ShardChecker {
    fn run(&self, done: &AtomicU64) -> Result<Vec<Checked>, Cause> {
        let Opened { drives, names, .. } = &self.opened;
        let mut all: Vec<_> =
            names.iter().map(|name| Checked { name: name.clone(), ..Checked::default() }).collect();
        let inputs = self.scan.recovered.iter().map(|(id, found)| (*id, found)).collect();
        let outcomes = Parallel::new(drives).on_each(inputs, |disk, found| {
            inspect(disk, found, |bytes| _ = done.fetch_add(bytes as u64, Ordering::Relaxed))
        })?;
        for ((id, outcome), (_, found)) in outcomes.into_iter().zip(&self.scan.recovered) {
            let drive = &mut all[id.0];
            (drive.keys, drive.repairable_pages) = (found.usage.keys, found.pages_to_repair() as u64);
            match outcome {
                Ok(damaged) => {
                    drive.checked_bytes = found.used_bytes();
                    drive.damaged = damaged.into_iter().map(|(key, why)| (key.into(), why)).collect();
                }
                Err(error) => drive.error = Some(format!("drive {} {error}", drive.name)),
            }
        }
        self.scan.absent.iter().for_each(|gone| all[gone.drive.0].error = Some(gone.reason.clone()));
        let unlisted = self.scan.missing().into_iter().filter(|(_, vacancy)| !names.contains(&vacancy.name));
        all.extend(unlisted.map(|(_, gone)| Checked {
            name: gone.name,
            error: Some(gone.reason),
            ..Checked::default()
        }));
        Ok(all)
    }
}
