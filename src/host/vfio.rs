//! Why VFIO will not hand a device over.

use std::path::{Path, PathBuf};

use super::{attribute, names_in};
use crate::config::PciAddress;

/// The width of the addresses that SPDK gives to devices.
const ADDRESS_BITS: u64 = 48;

/// The cause and the fix, where the host shows one.
pub fn obstacle(address: PciAddress) -> Option<String> {
    let device = PathBuf::from(format!("/sys/bus/pci/devices/{address}"));
    let Ok(group) = device.join("iommu_group").canonicalize() else {
        return Some("the IOMMU is off; turn it on in the firmware, and boot with intel_iommu=on".to_owned());
    };
    shared_group(&group).or_else(|| narrow_iommu(&device)).or_else(|| no_access(&group))
}

fn shared_group(group: &Path) -> Option<String> {
    names_in(group.join("devices")).into_iter().find_map(|other| {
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
    let node = Path::new("/dev/vfio").join(group.file_name()?);
    let wanted = rustix::fs::Access::READ_OK | rustix::fs::Access::WRITE_OK;
    rustix::fs::access(&node, wanted).err().map(|cause| {
        format!("this user cannot open {} ({cause}); run as root, or change its owner", node.display())
    })
}
