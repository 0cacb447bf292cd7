//! What the machine has: CPUs, NICs, NVMe drives and who is using them, and a way to sleep.

pub mod arp;
pub mod block_queue;
pub mod ceiling;
pub mod cpu;
#[cfg(any(test, feature = "testing"))]
pub mod fake;
pub mod files;
pub mod flow_control;
pub mod fork;
pub mod headroom;
pub mod hugepages;
pub mod in_use;
pub mod nic;
pub mod nvme;
pub mod pci;
mod pci_address;
pub mod pending_file;
pub mod port;
pub mod topology;
pub mod vfio;
pub mod wake;

use std::path::Path;

pub use pci_address::PciAddress;

/// A sysfs attribute, without its padding.
pub fn attribute(path: impl AsRef<Path>) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().to_owned())
}

/// The bytes in a row such as `MemTotal:  8 kB`, of a table in `/proc`.
pub(crate) fn kib_field<'a>(table: impl IntoIterator<Item = &'a str>, name: &str) -> Option<u64> {
    let field = table.into_iter().find_map(|row| row.strip_prefix(name)?.strip_prefix(':'))?;
    Some(field.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

/// The names in a directory, sorted; none if it cannot be read.
pub fn names_in(directory: impl AsRef<Path>) -> Vec<String> {
    let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}

/// Bytes from the kernel's random generator.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("Linux always has a random generator");
    bytes
}

/// The same for all processes of one machine, also across containers.
pub fn boot_id() -> Option<String> {
    attribute("/proc/sys/kernel/random/boot_id")
}

/// The path of the cgroup that shares out this process's CPU time.
pub fn cpu_cgroup() -> String {
    cgroup_in(&attribute("/proc/self/cgroup").unwrap_or_default(), "cpu")
}

/// The path that a process's table of cgroups gives for a controller.
fn cgroup_in(table: &str, controller: &str) -> String {
    let with = |controller: &str| {
        let mut rows = table.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        rows.find(|(controllers, _)| controllers.split(',').any(|own| own == controller))
    };
    with(controller).or_else(|| with("")).map_or("/", |(_, path)| path).to_owned()
}

/// The limit on locked memory, as text for a message.
pub fn memlock_limit() -> String {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Memlock).current;
    limit.map_or("unlimited".to_owned(), |bytes| nvmerail_proto::text::Size(bytes).to_string())
}

/// Raises the soft limits on locked memory and open files as far as the hard limits allow.
pub fn raise_limits() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    for resource in [Resource::Memlock, Resource::Nofile] {
        let maximum = getrlimit(resource).maximum;
        // Whatever the old limit then prevents is reported where it happens.
        let _ = setrlimit(resource, Rlimit { current: maximum, maximum });
    }
}

/// Whether this process was started with the signal ignored.
pub fn ignores_signal(signal: i32) -> bool {
    let status = attribute("/proc/self/status").unwrap_or_default();
    let mask =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}

/// Whether the path lies on a file system that lives in RAM.
pub fn is_in_ram(path: &Path) -> bool {
    const RAMFS_MAGIC: i64 = 0x8584_58f6;
    rustix::fs::statfs(path).is_ok_and(|fs| [libc::TMPFS_MAGIC, RAMFS_MAGIC].contains(&fs.f_type))
}

/// The bytes that an ordinary user can still write to the path's file system.
pub fn free_space(path: &Path) -> std::io::Result<u64> {
    let fs = rustix::fs::statvfs(path)?;
    Ok(fs.f_bavail.saturating_mul(fs.f_frsize))
}

pub fn kernel_is_at_least(major: u32, minor: u32) -> bool {
    let kernel = rustix::system::uname();
    let release = kernel.release().to_string_lossy();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse::<u32>().ok());
    (numbers.next().flatten(), numbers.next().flatten()) >= (Some(major), Some(minor))
}
