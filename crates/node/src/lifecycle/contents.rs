//! What a drive holds before it is formatted. For a large drive, finding that out takes long.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use super::NodeError;
use super::error::Cause;
use super::mount::in_parallel;
use nvmerail_device::{Access, Blankness, Disk, Drives, OpenDrive};
use nvmerail_proto::text::{Bandwidth, Size, roughly};
use nvmerail_store::{StoreError, Superblock};

const FIRST_REPORT: Duration = Duration::from_secs(2);
const REPORT_INTERVAL: Duration = Duration::from_secs(30);

/// What is on the drive, in words; `None` if it is blank. It logs its progress.
///
/// `is_cancelled` is asked after each read, and ends it with [`Cause::Cancelled`].
pub(super) fn contents(
    drives: &Drives,
    drive: &OpenDrive,
    disk: &mut dyn Disk,
    is_cancelled: impl Fn() -> bool,
) -> Result<Option<String>, Cause> {
    let name = drive.name();
    let on_drive = |error| Cause::Store { drive: name.to_string(), error };
    match Superblock::read(disk) {
        Err(StoreError::NotFormatted) => {}
        Err(error @ StoreError::Io(_)) => return Err(on_drive(error)),
        _ => return Ok(Some("an nvmerail store".to_owned())),
    }
    let (began, mut progress) = (Instant::now(), Progress::new(drive.pages().bytes()));
    let found = drives.blank_check(drive)?.run(|blank| {
        if let Some(report) = progress.report(began.elapsed(), blank.bytes()) {
            tracing::info!("checking that drive {name} is blank: {report}; --destroy skips this");
        }
        if is_cancelled() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    match found.map_err(|error| on_drive(error.into()))? {
        Blankness::Blank => Ok(None),
        Blankness::DataAt(page) => Ok(Some(format!("data (at byte {})", page.byte_offset()))),
        Blankness::Unknown => Err(Cause::Cancelled),
    }
}

/// Fails if another node is rewriting the drive's owner page. A reservation has been checked as it was opened.
pub(super) fn refuse_if_owned(drive: &OpenDrive, disk: &mut dyn Disk) -> Result<(), Cause> {
    match disk.needs_an_owner_page().then(|| Superblock::claim(disk, Access::Read)) {
        Some(Err(error @ StoreError::Owned)) => Err(Cause::Store { drive: drive.name().to_string(), error }),
        _ => Ok(()),
    }
}

/// Fails if another node has one of the drives, as their owner pages show.
pub fn refuse_owned_drives(drives: &Drives) -> Result<(), NodeError> {
    let shared = drives.held().into_iter().filter(|(_, drive)| drive.needs_an_owner_page());
    Ok(in_parallel(shared, |(_, drive)| refuse_if_owned(&drive, &mut drives.disk_of(&drive)?)).map(drop)?)
}

struct Progress {
    total: u64,
    next_report: Duration,
}

impl Progress {
    fn new(total: u64) -> Self {
        Self { total, next_report: FIRST_REPORT }
    }

    /// `None` unless one is due.
    fn report(&mut self, elapsed: Duration, done: u64) -> Option<String> {
        if elapsed < self.next_report {
            return None;
        }
        self.next_report = elapsed + REPORT_INTERVAL;
        let rate = done as f64 / elapsed.as_secs_f64();
        let left = Duration::try_from_secs_f64((self.total - done) as f64 / rate).ok()?;
        let (percent, total) = (u128::from(done) * 100 / u128::from(self.total), Size(self.total));
        Some(format!("{percent}% of {total} at {}, with {} to go", Bandwidth(rate), roughly(left)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_check_reports_early_and_then_now_and_then_with_the_time_left() {
        let mut progress = Progress::new(100 << 30);
        let report = |second| Some((second, progress.report(Duration::from_secs(second), second << 30)?));
        let (seconds, reports): (Vec<_>, Vec<_>) = (0..100).filter_map(report).unzip();
        assert_eq!(seconds, [2, 32, 62, 92]);
        let (rate, left) = (Bandwidth(f64::from(1 << 30)), roughly(Duration::from_secs(38)));
        assert_eq!(reports[2], format!("62% of 100 GiB at {rate}, with {left} to go"));
    }
}
