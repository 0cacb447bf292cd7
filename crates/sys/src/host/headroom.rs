//! How much more memory this process can take before the machine, its cgroup or its rlimits stop it.

use std::path::Path;
use std::{fmt, fs, io};

use rustix::process::{Resource, getrlimit};

use super::{cgroup_in, kib_field};
use nvmerail_proto::text::Size;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Source {
    Machine,
    Cgroup,
    AddressSpace,
    Data,
}

/// What is left under the tightest limit. Other processes' use is not counted, since it comes and goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Headroom {
    pub bytes: u64,
    source: Source,
    pub limit: u64,
}

impl Headroom {
    pub fn now() -> io::Result<Self> {
        Self::from(|path| fs::read_to_string(path), |resource| getrlimit(resource).current)
    }

    fn from(
        read: impl Fn(&str) -> io::Result<String>,
        rlimit: impl Fn(Resource) -> Option<u64>,
    ) -> io::Result<Self> {
        let tables = [read("/proc/meminfo")?, read("/proc/self/status")?];
        let field = |name: &str| kib_field(tables.iter().flat_map(|table| table.lines()), name);
        let sum = |names: &[&str]| names.iter().filter_map(|name| field(name)).sum::<u64>();
        let resident = sum(&["RssAnon", "RssShmem", "VmSwap", "VmPTE"]);
        let limits = [
            (Source::Machine, field("MemTotal"), resident + sum(&["Hugetlb"])),
            (Source::Cgroup, cgroup_limit(&read)?, resident),
            (Source::AddressSpace, rlimit(Resource::As), sum(&["VmSize"])),
            (Source::Data, rlimit(Resource::Data), sum(&["VmData"])),
        ];
        let left = |(source, limit, used): (Source, Option<u64>, u64)| {
            let limit = limit.unwrap_or(u64::MAX);
            Self { bytes: limit.saturating_sub(used), source, limit }
        };
        Ok(limits.into_iter().map(left).min_by_key(|headroom| headroom.bytes).expect("there are limits"))
    }
}

/// The least of this process's cgroup and those above it, in either version.
fn cgroup_limit(read: &impl Fn(&str) -> io::Result<String>) -> io::Result<Option<u64>> {
    let read_if_there = |path: &str| match read(path) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied) => {
            Ok(String::new())
        }
        other => other,
    };
    let own = cgroup_in(&read_if_there("/proc/self/cgroup")?, "memory");
    let files = Path::new(&own).ancestors().flat_map(|group| {
        let group = group.to_string_lossy();
        let group = group.trim_end_matches('/');
        [
            format!("{group}/memory.max"),
            format!("{group}/memory.high"),
            format!("/memory{group}/memory.limit_in_bytes"),
        ]
    });
    let texts: io::Result<Vec<_>> =
        files.map(|file| read_if_there(&format!("/sys/fs/cgroup{file}"))).collect();
    Ok(texts?.iter().filter_map(|text| text.trim().parse().ok()).min())
}

/// Names the limit.
impl fmt::Display for Headroom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let limit = Size(self.limit);
        match self.source {
            Source::Machine => write!(f, "the machine's {limit}"),
            Source::Cgroup => write!(f, "the cgroup's limit of {limit}"),
            Source::AddressSpace => write!(f, "the limit of {limit} on address space (ulimit -v)"),
            Source::Data => write!(f, "the limit of {limit} on data (ulimit -d)"),
        }
    }
}

/// Under an rlimit on memory, has all threads share one heap. Call it before any is started.
///
/// glibc would reserve 64 MiB of address space for each thread, and take a whole page for each
/// allocation of a thread for which that fails.
#[allow(unsafe_code)]
pub fn share_one_heap_under_an_rlimit() {
    #[cfg(target_env = "gnu")]
    if [Resource::As, Resource::Data].into_iter().any(|resource| getrlimit(resource).current.is_some()) {
        // SAFETY: it takes two integers, and only changes how later allocations are placed.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn headroom(files: &[(&str, &str)], address_space: Option<u64>) -> (u64, String) {
        let usual = [
            ("/proc/meminfo", "MemTotal:  8388608 kB\nHugetlb:   1048576 kB"),
            ("/proc/self/status", "VmSize:\t  307200 kB\nRssAnon:\t  102400 kB"),
            ("/proc/self/cgroup", "0::/system.slice/node.service"),
        ];
        let read = |path: &str| {
            files
                .iter()
                .chain(&usual)
                .find(|file| file.0 == path)
                .map(|file| format!("{}\n", file.1))
                .ok_or(io::ErrorKind::NotFound.into())
        };
        let found =
            Headroom::from(read, |resource| address_space.filter(|_| resource == Resource::As)).unwrap();
        (found.bytes / MIB, found.to_string())
    }

    #[test]
    fn the_tightest_limit_counts_less_what_is_used_under_it() {
        assert_eq!(headroom(&[], None), (7068, "the machine's 8 GiB".to_owned()));
        let nested = [
            ("/sys/fs/cgroup/system.slice/node.service/memory.max", "max"),
            ("/sys/fs/cgroup/system.slice/memory.high", "536870912"),
        ];
        assert_eq!(headroom(&nested, None), (412, "the cgroup's limit of 512 MiB".to_owned()));
        assert_eq!(headroom(&nested, Some(600 * MIB)).0, 300);
    }

    #[test]
    fn a_container_with_cgroups_of_version_1_sees_its_own_at_the_root() {
        let files = [
            ("/proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/docker/0123\n0::/"),
            ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "268435456"),
        ];
        assert_eq!(headroom(&files, None).0, 156);
    }
}
