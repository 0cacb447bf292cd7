//! Whether something else is using a block device or a file.

use std::fs::OpenOptions;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::nvme::{BlockDevice, Kind};
use super::{attribute, names_in};
use nvmerail_proto::text::one_line;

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

/// Says who uses any other part of the disk that a partition is on.
pub fn user_of_disk_under(partition: &Path) -> Option<String> {
    let own = partition.metadata().ok().filter(|found| found.file_type().is_block_device())?.rdev();
    let disk = BlockDevice::new(own);
    let path = disk.path().filter(|_| disk.number() != Some(own))?;
    Some(format!("a part of its disk {} is {}", path.display(), user_of(&path)?))
}

/// Says who uses a regular file, as far as that can be seen.
pub fn user_of_file(file: &Path) -> Option<String> {
    let path = file.canonicalize().ok().filter(|path| path.is_file())?;
    let backs = |device: &String| {
        attribute(format!("/sys/block/{device}/loop/backing_file"))
            .is_some_and(|name| path == Path::new(&name))
    };
    let is_swap = attribute("/proc/swaps").is_some_and(|table| {
        table.lines().any(|line| line.split_whitespace().next().is_some_and(|name| path == Path::new(name)))
    });
    let by_kernel =
        names_in("/sys/block").into_iter().find(backs).map(|device| format!("behind /dev/{device}"));
    by_kernel
        .or(is_swap.then(|| "swap".to_owned()))
        .or_else(|| first_process(|pid| descriptors(pid).any(|(_, target)| target == path)))
}

/// Each as its link, and the name that it leads to.
fn descriptors(pid: u32) -> impl Iterator<Item = (String, PathBuf)> {
    let links = names_in(format!("/proc/{pid}/fd")).into_iter().map(move |fd| format!("/proc/{pid}/fd/{fd}"));
    links.filter_map(|link| Some((link.clone(), std::fs::read_link(link).ok()?)))
}

pub(super) fn has_open(pid: u32, nodes: &[(Kind, u64)]) -> bool {
    // Look at the name first: `stat` on a hung network file system would hang us too.
    descriptors(pid).filter(|(_, name)| name.starts_with("/dev")).any(|(link, _)| {
        std::fs::metadata(link).is_ok_and(|target| {
            let kind = if target.file_type().is_block_device() { Kind::Block } else { Kind::Character };
            nodes.contains(&(kind, target.rdev()))
        })
    })
}

pub fn process_with_open(nodes: &[(Kind, u64)]) -> Option<String> {
    first_process(|pid| has_open(pid, nodes))
}

fn first_process(has_it_open: impl Fn(u32) -> bool) -> Option<String> {
    let own = std::process::id();
    let pids = names_in("/proc").into_iter().filter_map(|name| name.parse().ok());
    let pid = pids.filter(|&pid| pid != own).find(|&pid| has_it_open(pid))?;
    let name = attribute(format!("/proc/{pid}/comm")).unwrap_or_default();
    Some(format!("open in process {pid} ({})", one_line(&name)))
}
