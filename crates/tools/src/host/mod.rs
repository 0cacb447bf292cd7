//! Preparing a machine for a node, and putting it back. Every check comes before the first change.

mod change;
mod needs;
mod record;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fmt, io};

use itertools::Itertools;
use serde::Serialize;

pub use self::needs::{SPDK_BYTES, pages as hugepages_for};

use self::change::Change;
use self::needs::Needs;
use self::record::{Grown, HostLock, Moved, Record, RecordError};
use crate::system::binding::{self, Binding, USERSPACE};
use nvmerail_device::{self as device, DriveName};
use nvmerail_node::NodeError;
use nvmerail_node::config::Config;
use nvmerail_proto::text::{Size, one_line};
use nvmerail_sys::host::hugepages::{self, MOUNT_POINT};
use nvmerail_sys::host::nvme::Controller;
use nvmerail_sys::host::vfio;

#[derive(Debug, thiserror::Error)]
pub enum HostError {
    #[error(transparent)]
    Node(#[from] NodeError),
    #[error("changing drivers and hugepages needs root; use sudo, or see what it would do with --dry-run")]
    NotRoot,
    #[error(transparent)]
    Record(#[from] RecordError),
    #[error("nothing was changed: drive {drive} is in use: {user}; release it first")]
    InUse { drive: String, user: String },
    #[error("nothing was changed: SPDK could not use drive {drive}: {why}")]
    NoVfio { drive: String, why: String },
    #[error("nothing was changed: this machine has no hugepages of {0}; change memory.pages")]
    NoPool(Size),
    #[error("could not {change} ({cause}); `nvmerail host reset` undoes what was done")]
    Change { change: String, cause: io::Error },
}

/// It is filled as the work goes, so after an error it has the changes that were made.
#[derive(Default, Serialize)]
pub struct Report {
    dry_run: bool,
    changes: Vec<Change>,
    notes: Vec<String>,
}

impl Report {
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.notes.is_empty()
    }

    /// Returns the lock, unless this is a dry run.
    fn begin(&mut self, dry_run: bool) -> Result<Option<HostLock>, HostError> {
        self.dry_run = dry_run;
        if !rustix::process::geteuid().is_root() {
            dry_run.then_some(()).ok_or(HostError::NotRoot)?;
            self.notes.push("without root, it cannot be seen whether a drive is in use".to_owned());
        }
        Ok((!dry_run).then(HostLock::take).transpose()?)
    }

    fn carry_out(&mut self, changes: Vec<Change>) -> Result<(), HostError> {
        for change in changes {
            if !self.dry_run {
                change.apply().map_err(|cause| HostError::Change { change: change.to_string(), cause })?;
            }
            self.changes.push(change);
        }
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = if self.dry_run { "would" } else { "did  " };
        self.changes.iter().try_for_each(|change| writeln!(f, "{verb} {change}"))?;
        self.notes.iter().try_for_each(|note| writeln!(f, "note: {}", one_line(note)))?;
        if self.changes.is_empty() { writeln!(f, "no changes") } else { Ok(()) }
    }
}

/// The controllers of the config's `pci:` and `serial:` drives that are there, each once.
pub fn controllers_of(config: &Config) -> Result<Vec<(DriveName, Controller)>, HostError> {
    let record = Record::load()?;
    let find = |name: &DriveName| Some((name.clone(), needs::find(name, &record, &mut Vec::new())?));
    Ok(config.drives().filter_map(find).unique_by(|(_, controller)| controller.address).collect())
}

/// Waits until the kernel has found all of the config's drives, as it does only some time into a boot.
pub fn await_drives(config: &Config, limit: Duration, interrupted: &AtomicBool) {
    let is_there = |name: &DriveName| match name {
        DriveName::Fabric { .. } => true,
        _ if device::kernel_path(name).is_some_and(|path| path.exists()) => true,
        _ => Record::load().is_ok_and(|record| {
            needs::find(name, &record, &mut Vec::new()).is_some_and(|controller| controller.is_userspace())
        }),
    };
    let deadline = Instant::now() + limit;
    while !config.drives().all(is_there) && Instant::now() < deadline && !interrupted.load(Ordering::Relaxed)
    {
        std::thread::sleep(Duration::from_millis(100));
    }
}

pub fn setup(config: &Config, dry_run: bool, report: &mut Report) -> Result<(), HostError> {
    let (lock, mut record) = (report.begin(dry_run)?, Record::load()?);
    let needs = Needs::of(config, &record, &mut report.notes)?;
    // Memory first: if there is too little, the drives are still where they were.
    let mut changes = reserve(&needs, config.file().unwrap_or_default(), &mut record)?;
    if needs.driver == USERSPACE && !needs.controllers.is_empty() && hugepages::mounts().is_empty() {
        record.has_mounted = true;
        changes.push(Change::Mount);
    }
    changes.extend(bind(&needs, &mut record)?);
    lock.as_ref().map_or(Ok(()), |lock| lock.save(&record))?;
    report.carry_out(changes)
}

/// It never shrinks a pool, which others may have grown.
fn reserve(needs: &Needs, config: String, record: &mut Record) -> Result<Vec<Change>, HostError> {
    record.pools.iter_mut().for_each(|grown| _ = grown.claims.remove(&config));
    let mut changes = Vec::new();
    for (&pool, &claim) in &needs.pages {
        let (from, free) =
            pool.total().zip(pool.free()).ok_or(HostError::NoPool(Size::of(pool.page_bytes)))?;
        let place = record.pools.iter().position(|grown| grown.pool == pool).unwrap_or_else(|| {
            let used_before = from.saturating_sub(free);
            record.pools.push(Grown {
                pool,
                total_before: from,
                used_before,
                has_grown: false,
                claims: BTreeMap::new(),
            });
            record.pools.len() - 1
        });
        let grown = &mut record.pools[place];
        grown.claims.insert(config.clone(), claim);
        let pages = grown.wanted();
        grown.has_grown |= pages > from;
        changes.extend((pages > from).then_some(Change::Reserve { pool, from, pages }));
    }
    Ok(changes)
}

fn bind(needs: &Needs, record: &mut Record) -> Result<Vec<Change>, HostError> {
    let ours: Vec<_> = needs.controllers.iter().map(|(_, controller)| controller.address).collect();
    let mut changes = Vec::new();
    for (name, controller) in &needs.controllers {
        let (address, to) = (controller.address, Binding::to(needs.driver));
        if controller.driver == to.driver {
            continue;
        }
        if let Some(why) = vfio::unfit(address, &ours).filter(|_| needs.driver == USERSPACE) {
            return Err(HostError::NoVfio { drive: name.to_string(), why });
        }
        changes.push(rebind(name, controller, to)?);
        match record.controllers.iter_mut().find(|moved| moved.address == address) {
            Some(moved) => moved.serial = controller.serial().or(moved.serial.take()),
            None => {
                record.controllers.push(Moved {
                    address,
                    serial: controller.serial(),
                    before: Binding::of(controller),
                });
            }
        }
    }
    Ok(changes)
}

fn rebind(name: impl fmt::Display, controller: &Controller, to: Binding) -> Result<Change, HostError> {
    match (controller.driver != to.driver).then(|| binding::user_of(controller)).flatten() {
        Some(user) => Err(HostError::InUse { drive: name.to_string(), user }),
        None => Ok(Change::Bind { address: controller.address, from: controller.driver.clone(), to }),
    }
}

/// Undoes every setup since the boot.
pub fn reset(dry_run: bool, report: &mut Report) -> Result<(), HostError> {
    let (lock, record) = (report.begin(dry_run)?, Record::load()?);
    let mut changes = Vec::new();
    for Moved { address, before, .. } in record.controllers {
        match Controller::at(address) {
            Some(now) if Binding::of(&now) == before => {}
            Some(now) => changes.push(rebind(format_args!("pci:{address}"), &now, before)?),
            None => report.notes.push(format!("drive pci:{address} is gone, so it was not moved back")),
        }
    }
    if record.has_mounted && hugepages::mounts().iter().any(|path| path == MOUNT_POINT) {
        changes.push(Change::Unmount);
    }
    for grown in record.pools.iter().filter(|grown| grown.has_grown) {
        let from = grown.pool.total().filter(|&now| now > grown.total_before);
        changes.extend(from.map(|from| Change::Reserve {
            pool: grown.pool,
            from,
            pages: grown.total_before,
        }));
    }
    report.carry_out(changes)?;
    lock.map_or(Ok(()), |lock| Ok(lock.save(&Record::default())?))
}
