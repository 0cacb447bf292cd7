//! Why VFIO will not hand a device over.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::nvme::{Kind, folder_of};
use super::topology::Topology;
use super::{PciAddress, attribute, in_use, kib_field, memlock_limit};
use nvmerail_proto::os_error::{DENIED, explain};

/// The width of the addresses that SPDK gives to devices.
const ADDRESS_BITS: u64 = 48;
/// About what SPDK locks for the queues of one more controller.
const CONTROLLER_BYTES: u64 = 8 << 20;

fn node_of(group: &Path) -> Option<PathBuf> {
    Some(Path::new("/dev/vfio").join(group.file_name()?))
}

/// Says which other process has the device, if one does. VFIO gives a group to one at a time.
pub fn user_of(address: PciAddress) -> Option<String> {
    let node = node_of(&folder_of(address).join("iommu_group").canonicalize().ok()?)?;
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
    let device = folder_of(address);
    // A drive that has just been pulled says nothing about the IOMMU.
    device.exists().then_some(())?;
    let lacks_access = || no_access(&device.join("iommu_group").canonicalize().ok()?);
    unfit(address, &[]).or_else(lacks_access).or_else(low_memlock)
}

/// What in the hardware keeps VFIO from the device, even once all of `ours` are bound to it.
pub fn unfit(address: PciAddress, ours: &[PciAddress]) -> Option<String> {
    Unfit::of(&Topology::of_this_machine(), address, ours).map(|why| why.to_string())
}

#[derive(Debug, thiserror::Error)]
pub enum Unfit {
    #[error("the IOMMU is off; turn it on in the firmware, and boot with intel_iommu=on")]
    NoIommu,
    #[error(
        "it shares its IOMMU group with {other}, which is bound to {driver}; bind that to \
         vfio-pci too, or move the drive to a slot with a group of its own"
    )]
    SharedGroup { other: String, driver: String },
    #[error(
        "the IOMMU addresses only {0} bits, and SPDK needs {ADDRESS_BITS}; give a virtual \
         machine's IOMMU aw-bits={ADDRESS_BITS}, or use the uring backend"
    )]
    Narrow(u64),
}

impl Unfit {
    pub fn of(topology: &Topology, address: PciAddress, ours: &[PciAddress]) -> Option<Self> {
        let device = format!("bus/pci/devices/{address}");
        if topology.resolve(&format!("{device}/iommu_group")).is_none() {
            return Some(Self::NoIommu);
        }
        let members = format!("{device}/iommu_group/devices");
        let is_foreign = |name: &String| ours.iter().all(|own| own.to_string() != *name);
        let shared = topology.list(&members).into_iter().filter(is_foreign).find_map(|other| {
            let driver = topology.target(&format!("{members}/{other}/driver"))?;
            let is_harmless = matches!(driver.as_str(), "vfio-pci" | "pci-stub" | "pcieport");
            (!is_harmless).then_some(Self::SharedGroup { other, driver })
        });
        shared.or_else(|| {
            let capabilities = topology.read(&format!("{device}/iommu/intel-iommu/cap"))?;
            let bits = (u64::from_str_radix(&capabilities, 16).ok()? >> 16 & 0x3f) + 1;
            (bits < ADDRESS_BITS).then_some(Self::Narrow(bits))
        })
    }
}

/// The most that this process may lock. `None` is no limit.
pub fn lockable_bytes() -> Option<u64> {
    let is_exempt = capabilities(None).ok()?.effective.contains(CapabilitySet::IPC_LOCK);
    getrlimit(Resource::Memlock).current.filter(|_| !is_exempt)
}

/// VFIO counts all memory that a device can reach against the limit. SPDK does not notice when it
/// runs out, and gives the device addresses that the IOMMU refuses, so ask before SPDK takes more.
pub fn low_memlock() -> Option<String> {
    let limit = lockable_bytes()?;
    let locked = kib_field(attribute("/proc/self/status")?.lines(), "HugetlbPages")?;
    (limit < locked + CONTROLLER_BYTES).then(|| {
        format!(
            "the memlock limit is only {}; raise it (`ulimit -l`, LimitMEMLOCK) to cover every \
             worker's arena and 128 MiB more",
            memlock_limit()
        )
    })
}

fn no_access(group: &Path) -> Option<String> {
    let node = node_of(group)?;
    let wanted = rustix::fs::Access::READ_OK | rustix::fs::Access::WRITE_OK;
    rustix::fs::access(&node, wanted).err().map(|cause| {
        let why = explain(&cause.into(), &[(DENIED, "run as root, or change its owner")]);
        format!("this user cannot open {} {why}", node.display())
    })
}
