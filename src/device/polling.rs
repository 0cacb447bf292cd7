//! Choosing between a polled ring and interrupts.

use super::{Command, DRAIN_LIMIT, Device, DeviceError, DriveId, Io, IoError, OpenDrive, PageNo, blocking};
use crate::config::Switch;
use crate::limits::PAGE;
use crate::memory::Arena;

/// `open` makes a device that polls, or one that does not.
pub fn choose<D: Device>(
    drives: &[(DriveId, OpenDrive)],
    arena: &Arena,
    wanted: Switch,
    notes: &mut Vec<String>,
    open: impl Fn(bool) -> Result<D, DeviceError>,
) -> Result<D, DeviceError> {
    if wanted == Switch::Off {
        return open(false);
    }
    let (_, unpolled) = match drives.iter().find(|(_, drive)| !drive.kernel().has_poll_queues) {
        Some(drive) => drive,
        None => {
            let mut device = open(true)?;
            match drives.iter().find(|(id, _)| !can_read(&mut device, *id, arena)) {
                Some(drive) => drive,
                None => return Ok(device),
            }
        }
    };
    let drive = unpolled.kernel();
    if wanted == Switch::On {
        return Err(DeviceError::NoPolling(drive.name.clone()));
    }
    if drive.file.metadata().is_ok_and(|found| !found.is_file()) {
        notes.push(format!(
            "fell back to interrupts: drive {} has no poll queues; use an NVMe drive directly, and load nvme with poll_queues=N",
            drive.name
        ));
    }
    open(false)
}

/// Only real I/O shows whether a ring, as it is set up, works on a drive.
pub fn can_read(device: &mut dyn Device, drive: DriveId, arena: &Arena) -> bool {
    let Some(buf) = arena.take(PAGE) else { return false };
    let io = Io { drive, tag: 0, command: Command::Read(PageNo(0), buf.slice(0..PAGE)) };
    let done = blocking::complete(device, io, DRAIN_LIMIT);
    // A media error is the drive's, not the ring's.
    done.is_some_and(|done| !matches!(done.result, Err(IoError::Os(libc::EOPNOTSUPP | libc::EINVAL))))
}
