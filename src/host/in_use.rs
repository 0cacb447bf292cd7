//! Whether something else is using a block device.

use std::fs::OpenOptions;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use super::nvme::{BlockDevice, Kind};
use super::{attribute, names_in};
use crate::text::one_line;

pub const CLAIMED: &str = "mounted, swap, or held by LVM, RAID or another process";

/// Says who uses the block device, if anyone does.
pub fn user_of(device: &Path) -> Option<String> {
    // The kernel's own users, of the device or of a partition, all hold an exclusive claim.
    let claim = OpenOptions::new().read(true).custom_flags(libc::O_EXCL).open(device);
    if claim.is_err_and(|error| error.raw_os_error() == Some(libc::EBUSY)) {
        return Some(CLAIMED.to_owned());
    }
    let number = device.metadata().ok()?.rdev();
    process_with_open(&BlockDevice::new(number).ways_to(number))
}

pub(super) fn has_open(pid: u32, nodes: &[(Kind, u64)]) -> bool {
    names_in(format!("/proc/{pid}/fd")).iter().any(|fd| {
        let link = format!("/proc/{pid}/fd/{fd}");
        // Look at the name first: `stat` on a hung network file system would hang us too.
        std::fs::read_link(&link).is_ok_and(|target| target.starts_with("/dev"))
            && std::fs::metadata(&link).is_ok_and(|target| {
                let kind = if target.file_type().is_block_device() { Kind::Block } else { Kind::Character };
                nodes.contains(&(kind, target.rdev()))
            })
    })
}

pub(super) fn process_with_open(nodes: &[(Kind, u64)]) -> Option<String> {
    let own = std::process::id();
    let pids = names_in("/proc").into_iter().filter_map(|name| name.parse().ok());
    let pid = pids.filter(|&pid| pid != own).find(|&pid| has_open(pid, nodes))?;
    let name = attribute(format!("/proc/{pid}/comm")).unwrap_or_default();
    Some(format!("open in process {pid} ({})", one_line(&name)))
}
