//! The kernel's pools of reserved hugepages, and the file system that SPDK takes them through.

use std::{fs, io};

use rustix::mount::{MountFlags, UnmountFlags};
use serde::{Deserialize, Serialize};

use super::attribute;
use super::topology::Topology;

/// Our own, since a mount on /dev/hugepages could hide one with pages of another size.
pub const MOUNT_POINT: &str = "/run/nvmerail-hugepages";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Pool {
    pub page_bytes: usize,
    /// `None` is the whole machine's.
    pub numa_node: Option<usize>,
}

impl Pool {
    /// Below `/sys`.
    fn folder(self) -> String {
        let owner =
            self.numa_node.map_or("kernel/mm".to_owned(), |node| format!("devices/system/node/node{node}"));
        format!("{owner}/hugepages/hugepages-{}kB", self.page_bytes / 1024)
    }

    fn file(self, name: &str) -> String {
        format!("/sys/{}/{name}", self.folder())
    }

    /// The file that sets its size.
    pub fn setting(self) -> String {
        self.file("nr_hugepages")
    }

    /// `None` if the machine has no such pool.
    pub fn total(self) -> Option<u64> {
        self.total_in(&Topology::of_this_machine())
    }

    pub fn total_in(self, topology: &Topology) -> Option<u64> {
        topology.read(&format!("{}/nr_hugepages", self.folder()))?.parse().ok()
    }

    pub fn free(self) -> Option<u64> {
        attribute(self.file("free_hugepages"))?.parse().ok()
    }

    /// Pages that are in use leave a shrunken pool when they are freed. One that cannot grow enough
    /// goes back to its old size, or it would keep most of the machine's memory.
    pub fn resize(self, pages: u64) -> io::Result<()> {
        let before = self.total().unwrap_or(0);
        fs::write(self.setting(), pages.to_string())?;
        match self.total().unwrap_or(0) {
            got if got < pages => {
                fs::write(self.setting(), before.to_string())?;
                Err(io::Error::other(format!(
                    "the kernel found only {got}; free some memory, ask for less, or reserve them at boot"
                )))
            }
            _ => Ok(()),
        }
    }
}

/// Where hugetlbfs is mounted with pages of 2 MiB.
pub fn mounts() -> Vec<String> {
    let mount_point = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [_, path, "hugetlbfs", options, ..] if options.contains("pagesize=2M") => Some(path.to_owned()),
        _ => None,
    };
    attribute("/proc/self/mounts").unwrap_or_default().lines().filter_map(mount_point).collect()
}

pub fn mount() -> io::Result<()> {
    fs::create_dir_all(MOUNT_POINT)?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    Ok(rustix::mount::mount("hugetlbfs", MOUNT_POINT, "hugetlbfs", flags, c"pagesize=2M")?)
}

pub fn unmount() -> io::Result<()> {
    Ok(rustix::mount::unmount(MOUNT_POINT, UnmountFlags::empty())?)
}
