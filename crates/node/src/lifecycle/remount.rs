//! Trying again and again to bring a drive back that has failed, or was absent at the start.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::error::Cause;
use super::mounter::wait;
use super::shard_drives::{Claim, ShardDrives};
use nvmerail_device::{DeviceError, DriveId, DriveName, OpenDrive};
use nvmerail_store::StoreError;
use nvmerail_sys::host::in_use;

/// The pause between two tries doubles from the first to the longest.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(16);
const STOP_CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// A drive that fails this often within the window stays out.
const MOST_FAILURES: usize = 5;
const FAILURE_WINDOW: Duration = Duration::from_secs(3600);

/// When a drive last failed, in service or in a recovery. Being out of reach is no failure.
#[derive(Default)]
pub(super) struct Failures(VecDeque<Instant>);

impl Failures {
    fn note(&mut self, now: Instant) {
        self.0.retain(|&failure| now - failure < FAILURE_WINDOW);
        self.0.push_back(now);
    }

    fn are_too_many(&self) -> bool {
        self.0.len() >= MOST_FAILURES
    }
}

pub(super) struct Remount {
    shard: Arc<ShardDrives>,
    name: DriveName,
    /// All of the node's drives.
    ours: Vec<DriveName>,
    number: u64,
}

impl Remount {
    /// It takes over from any earlier one for the same drive.
    pub fn new(shard: &Arc<ShardDrives>, name: DriveName, ours: Vec<DriveName>) -> Self {
        let number = shard.with_outage(&name, |outage| {
            outage.newest_remount += 1;
            outage.newest_remount
        });
        Self { shard: Arc::clone(shard), name, ours, number }
    }

    /// Closes the failed drive first.
    pub fn run_after_failure(self, claim: Claim, id: DriveId, drive: OpenDrive) -> Result<(), Cause> {
        if !drive.lease().is_some_and(|lease| lease.is_over()) {
            self.note_failure();
        }
        self.show(format!("drive {} has not ended the I/O that it was given", self.name));
        wait(&self.shard.mounter.shard_state.release(id).drained, || self.shard.pause())?;
        let window = self.shard.note_closing(&drive);
        drop((drive, claim));
        self.show(format!("drive {} will be tried again after {:?}", self.name, window + FIRST_PAUSE));
        self.sleep(window)?;
        self.run()
    }

    /// Returns once the drive serves, is no longer needed, or is given up on.
    pub fn run(self) -> Result<(), Cause> {
        let (mut pause, mut last_error) = (FIRST_PAUSE, String::new());
        while !self.shard.with_outage(&self.name, |outage| outage.failures.are_too_many()) {
            self.sleep(pause)?;
            pause = LONGEST_PAUSE.min(2 * pause);
            let Some(claim) = self.shard.try_claim(&self.name) else { continue };
            if !self.is_needed() {
                return Ok(());
            }
            if last_error.is_empty() {
                self.show(format!("drive {} is being opened", self.name));
            }
            let began = Instant::now();
            match self.try_once(&claim) {
                Ok(()) => {
                    self.shard.end_outage(&self.name);
                    tracing::warn!(drive = %self.name, "drive {} is back in service", self.name);
                    return Ok(());
                }
                Err(_) if self.shard.control.is_stopping() => return Err(Cause::Stopping),
                Err(error) => {
                    let text = error.to_string();
                    if text != last_error {
                        tracing::warn!(drive = %self.name, "not back in service: {text}");
                    }
                    self.show(text.clone());
                    last_error = text;
                    match error {
                        Cause::Store { error: StoreError::Replaced, .. } => return Ok(()),
                        // The try may have been a whole recovery, which must not run all the time.
                        Cause::Store { .. } | Cause::Membership(_) => pause = pause.max(4 * began.elapsed()),
                        _ => {}
                    }
                }
            }
        }
        let last = if last_error.is_empty() { last_error } else { format!(". The last time: {last_error}") };
        let text = format!(
            "drive {} has failed {MOST_FAILURES} times within an hour, so it stays out; restart the node to \
             try it again, or replace it if it is faulty{last}",
            self.name
        );
        tracing::error!(drive = %self.name, "not back in service: {text}");
        self.show(text);
        Ok(())
    }

    fn is_needed(&self) -> bool {
        let shard = self.shard.shard();
        self.shard.with_outage(&self.name, |outage| outage.newest_remount) == self.number
            && !self.shard.is_serving(&self.name)
            && !shard.outages().is_empty()
    }

    fn try_once(&self, claim: &Claim) -> Result<(), Cause> {
        let mut opened = self.shard.open(claim, &self.ours)?;
        let own = self.shard.mounter.identify(&mut opened)?;
        // Someone may be copying it back, and not be done.
        if let DriveName::Path(path) = &self.name
            && let Some(user) = in_use::user_of_file(path)
        {
            return Err(DeviceError::InUse { drive: self.name.clone(), user }.into());
        }
        self.show(format!("drive {} is being recovered", self.name));
        let outcome = self.shard.mounter.remount(&mut opened, own);
        // One that the workers cannot take is counted as it is closed.
        let is_the_drive_s_fault =
            matches!(outcome, Err(Cause::Store { error: StoreError::Io(_) | StoreError::Damaged(_), .. }));
        if is_the_drive_s_fault {
            self.note_failure();
        }
        outcome
    }

    fn note_failure(&self) {
        self.shard.with_outage(&self.name, |outage| outage.failures.note(Instant::now()));
    }

    /// Puts it in the status.
    fn show(&self, text: String) {
        self.shard.mounter.shard_state.remount_errors.lock().insert(self.name.to_string(), text);
    }

    fn sleep(&self, time: Duration) -> Result<(), Cause> {
        let end = Instant::now() + time;
        while !self.shard.control.is_stopping() {
            let Some(left) = end.checked_duration_since(Instant::now()) else { return Ok(()) };
            std::thread::sleep(left.min(STOP_CHECK_INTERVAL));
        }
        Err(Cause::Stopping)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_failures_within_one_hour_keep_a_drive_out() {
        let stays_out = |minutes_apart: u64| {
            let (mut failures, first) = (Failures::default(), Instant::now());
            (0..100).position(|nth| {
                failures.note(first + Duration::from_secs(60 * minutes_apart * nth));
                failures.are_too_many()
            })
        };
        assert_eq!([0, 14, 15].map(stays_out), [Some(4), Some(4), None]);
    }
}
