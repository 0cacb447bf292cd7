//! The limits that cgroups (version 2) put on I/O to a disk.

use std::fmt;
use std::path::Path;

use rustix::fs::{major, makedev, minor};

use nvmerail_sys::host::topology::Topology;

pub struct Limit {
    group: String,
    pub device: u64,
    /// Such as `riops=400`.
    terms: Vec<String>,
}

/// Those of `cgroup` and of every one above it.
pub fn limits(topology: &Topology, cgroup: &str) -> Vec<Limit> {
    let mut limits = Vec::new();
    for group in Path::new(cgroup).ancestors().map(Path::to_string_lossy) {
        let of_line = |line: &str| {
            let (device, terms) = line.split_once(' ')?;
            let (major, minor) = device.split_once(':')?;
            let terms = terms.split(' ').filter(|term| !term.ends_with("=max")).map(str::to_owned).collect();
            Some(Limit {
                group: group.to_string(),
                device: makedev(major.parse().ok()?, minor.parse().ok()?),
                terms,
            })
        };
        limits
            .extend(topology.read(&file_of(&group)).iter().flat_map(|text| text.lines().filter_map(of_line)));
    }
    limits
}

fn file_of(group: &str) -> String {
    format!("fs/cgroup{}/io.max", group.trim_end_matches('/'))
}

impl Limit {
    pub fn file(&self) -> String {
        format!("/sys/{}", file_of(&self.group))
    }

    pub fn disk(&self) -> String {
        format!("{}:{}", major(self.device), minor(self.device))
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cgroup {} limits disk {} to {}", self.group, self.disk(), self.terms.join(" "))
    }
}
