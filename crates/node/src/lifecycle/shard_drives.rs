//! A running shard's real drives: opening one for the [`Mounter`], and who is at work on which.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::error::Cause;
use super::mounter::{Incoming, Mounter};
use super::remount::Failures;
use super::{Control, reserve};
use nvmerail_device::{Blocking, Disk, DriveId, DriveName, DriveQueue, Drives, OpenDrive};
use nvmerail_store::{Recovered, Shard};

/// Between two looks at whether the workers have answered.
const POLL: Duration = Duration::from_millis(10);

pub(super) struct ShardDrives {
    pub mounter: Arc<Mounter>,
    pub drives: Arc<Drives>,
    pub control: Arc<Control>,
    outages: Mutex<HashMap<DriveName, Outage>>,
}

/// What is known of a drive that is, or has been, out of service.
#[derive(Default)]
pub(super) struct Outage {
    /// The threads that have it open or are closing it.
    claims: usize,
    /// Until then, a write that was given up on may still land on it.
    unsettled_until: Option<Instant>,
    /// Of the threads that are trying to bring it back, only the one with this number goes on.
    pub newest_remount: u64,
    pub failures: Failures,
}

/// Keeps other threads from opening a drive.
pub(super) struct Claim {
    shard: Arc<ShardDrives>,
    pub name: DriveName,
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.shard.with_outage(&self.name, |outage| outage.claims -= 1);
    }
}

impl ShardDrives {
    pub fn new(mounter: Arc<Mounter>, drives: Arc<Drives>, control: Arc<Control>) -> Self {
        Self { mounter, drives, control, outages: Mutex::default() }
    }

    pub fn shard(&self) -> &Shard {
        &self.mounter.shard_state.shard
    }

    pub fn with_outage<T>(&self, name: &DriveName, change: impl FnOnce(&mut Outage) -> T) -> T {
        change(self.outages.lock().entry(name.clone()).or_default())
    }

    /// Comes when its queues have gone, and before its claim ends. Returns how long it must now be left alone.
    pub fn note_closing(&self, drive: &OpenDrive) -> Duration {
        let window = drive.late_write_window();
        self.with_outage(drive.name(), |outage| outage.unsettled_until = Some(Instant::now() + window));
        window
    }

    /// Ends the tries to bring back any drive but these.
    pub fn give_up_on_all_but(&self, listed: &[DriveName]) {
        let mut outages = self.outages.lock();
        let unlisted = outages.iter_mut().filter(|(name, _)| !listed.contains(name));
        unlisted.for_each(|(_, outage)| outage.newest_remount += 1);
    }

    pub fn end_outage(&self, name: &DriveName) {
        self.mounter.shard_state.remount_errors.lock().remove(&name.to_string());
    }

    /// `None` while another thread has one, and while an earlier write may still land.
    pub fn try_claim(self: &Arc<Self>, name: &DriveName) -> Option<Claim> {
        let is_free = self.with_outage(name, |outage| {
            let is_free =
                outage.claims == 0 && outage.unsettled_until.is_none_or(|end| end <= Instant::now());
            outage.claims += usize::from(is_free);
            is_free
        });
        is_free.then(|| Claim { shard: Arc::clone(self), name: name.clone() })
    }

    /// Takes the drives that have failed out of use. Each comes with a claim that lasts while it closes.
    pub fn take_failed(self: &Arc<Self>) -> Vec<(Claim, DriveId, OpenDrive)> {
        for (id, reason) in self.drives.losses() {
            self.shard().try_drive(id).into_iter().for_each(|drive| drive.fail(reason.to_owned()));
        }
        let failed = self.drives.retain(|id| self.shard().try_drive(id).is_none_or(|it| !it.has_failed()));
        let claimed = |(id, drive): (DriveId, OpenDrive)| {
            self.with_outage(drive.name(), |outage| outage.claims += 1);
            (Claim { shard: Arc::clone(self), name: drive.name().clone() }, id, drive)
        };
        failed.into_iter().map(claimed).collect()
    }

    pub fn is_serving(&self, name: &DriveName) -> bool {
        self.shard().drives().any(|(_, drive)| !drive.has_failed() && drive.name == name.to_string())
    }

    /// `ours` lists all of the node's drives.
    pub fn open(&self, claim: &Claim, ours: &[DriveName]) -> Result<Opened<'_>, Cause> {
        let mut notes = Vec::new();
        let drive = self.drives.open_one(&claim.name, ours, &mut notes)?;
        let control = Arc::clone(&self.control);
        let disk = self.drives.disk_of(&drive)?.until(move || control.is_stopping());
        Ok(Opened { shard: self, disk: Some(disk), drive, notes })
    }

    pub fn pause(&self) -> Result<(), Cause> {
        std::thread::sleep(POLL);
        if self.control.is_stopping() { Err(Cause::Stopping) } else { Ok(()) }
    }
}

pub(super) struct Opened<'a> {
    shard: &'a ShardDrives,
    disk: Option<Blocking>,
    pub drive: OpenDrive,
    notes: Vec<String>,
}

impl Drop for Opened<'_> {
    fn drop(&mut self) {
        if self.disk.take().is_some() {
            self.shard.note_closing(&self.drive);
        }
    }
}

impl Incoming for Opened<'_> {
    fn name(&self) -> String {
        self.drive.name().to_string()
    }

    fn disk(&mut self) -> &mut dyn Disk {
        self.disk.as_mut().expect("the workers have not got the drive yet")
    }

    fn reserve_space(&self, recovered: &Recovered) {
        let notes = reserve::before_serving(&[(self.drive.clone(), recovered)]);
        notes.iter().for_each(|note| tracing::warn!("{note}"));
    }

    fn register(&mut self) -> Result<DriveId, Cause> {
        // A worker may need its queue.
        self.disk = None;
        self.notes.iter().for_each(|note| tracing::warn!("{note}"));
        Ok(self.shard.drives.add(self.drive.clone())?)
    }

    fn open_queue(&self) -> Result<DriveQueue, Cause> {
        Ok(self.drive.open_queue()?)
    }

    fn pause(&mut self) -> Result<(), Cause> {
        self.shard.pause()
    }
}
