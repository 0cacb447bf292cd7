//! Why VFIO will not hand a device over.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::nvme::Kind;
use super::{attribute, in_use, memlock_limit, names_in};
use crate::config::PciAddress;

/// The width of the addresses that SPDK gives to devices.
const ADDRESS_BITS: u64 = 48;
/// About what SPDK locks for the queues of one more controller.
const CONTROLLER_BYTES: u64 = 8 << 20;

fn device(address: PciAddress) -> PathBuf {
    PathBuf::from(format!("/sys/bus/pci/devices/{address}"))
}

fn node_of(group: &Path) -> Option<PathBuf> {
    Some(Path::new("/dev/vfio").join(group.file_name()?))
}

/// Says which other process has the device, if one does. VFIO gives a group to one at a time.
pub fn user_of(address: PciAddress) -> Option<String> {
    let node = node_of(&device(address).join("iommu_group").canonicalize().ok()?)?;
    let ways = [(Kind::Character, node.metadata().ok()?.rdev())];
    in_use::process_with_open(&ways).or_else(|| {
        // One of another user's, or in another container, shows only in this.
        let is_busy =
            std::fs::File::open(&node).is_err_and(|error| error.raw_os_error() == Some(libc::EBUSY));
        (is_busy && !in_use::has_open(std::process::id(), &ways))
            .then(|| "open in another process".to_owned())
    })
}

/// The cause and the fix, where the host shows one.
pub fn obstacle(address: PciAddress) -> Option<String> {
    let device = device(address);
    // A drive that has just been pulled says nothing about the IOMMU.
    device.exists().then_some(())?;
    let lacks_access = || no_access(&device.join("iommu_group").canonicalize().ok()?);
    unfit(address, &[]).or_else(lacks_access).or_else(low_memlock)
}

/// What in the hardware keeps VFIO from the device, even once all of `ours` are bound to it.
pub fn unfit(address: PciAddress, ours: &[PciAddress]) -> Option<String> {
    let device = device(address);
    let Ok(group) = device.join("iommu_group").canonicalize() else {
        return Some("the IOMMU is off; turn it on in the firmware, and boot with intel_iommu=on".to_owned());
    };
    shared_group(&group, ours).or_else(|| narrow_iommu(&device))
}

/// VFIO counts all memory that a device can reach against the limit. SPDK does not notice when it
/// runs out, and gives the device addresses that the IOMMU refuses, so ask before SPDK takes more.
pub fn low_memlock() -> Option<String> {
    let limit = getrlimit(Resource::Memlock).current?;
    let is_exempt = capabilities(None).ok()?.effective.contains(CapabilitySet::IPC_LOCK);
    let status = attribute("/proc/self/status")?;
    let field = status.lines().find_map(|line| line.strip_prefix("HugetlbPages:"))?;
    let kib: u64 = field.split_whitespace().next()?.parse().ok()?;
    (!is_exempt && limit < (kib << 10) + CONTROLLER_BYTES).then(|| {
        format!(
            "the memlock limit is only {}; raise it (`ulimit -l`, LimitMEMLOCK) to cover every \
             worker's arena and 128 MiB more",
            memlock_limit()
        )
    })
}

fn shared_group(group: &Path, ours: &[PciAddress]) -> Option<String> {
    let is_foreign = |name: &String| ours.iter().all(|own| own.to_string() != *name);
    names_in(group.join("devices")).into_iter().filter(is_foreign).find_map(|other| {
        let driver = std::fs::read_link(group.join("devices").join(&other).join("driver")).ok()?;
        let driver = driver.file_name()?.to_str()?;
        (!matches!(driver, "vfio-pci" | "pci-stub" | "pcieport")).then(|| {
            format!(
                "it shares its IOMMU group with {other}, which is bound to {driver}; bind that to \
                 vfio-pci too, or move the drive to a slot with a group of its own"
            )
        })
    })
}

fn narrow_iommu(device: &Path) -> Option<String> {
    let capabilities = u64::from_str_radix(&attribute(device.join("iommu/intel-iommu/cap"))?, 16).ok()?;
    let bits = (capabilities >> 16 & 0x3f) + 1;
    (bits < ADDRESS_BITS).then(|| {
        format!(
            "the IOMMU addresses only {bits} bits, and SPDK needs {ADDRESS_BITS}; give a virtual \
             machine's IOMMU aw-bits={ADDRESS_BITS}, or use the uring backend"
        )
    })
}

fn no_access(group: &Path) -> Option<String> {
    let node = node_of(group)?;
    let wanted = rustix::fs::Access::READ_OK | rustix::fs::Access::WRITE_OK;
    rustix::fs::access(&node, wanted).err().map(|cause| {
        format!("this user cannot open {} ({cause}); run as root, or change its owner", node.display())
    })
}
