//! From a drive's name to where it is now, which depends on the driver that has it.

use std::path::PathBuf;

use crate::{DeviceError, DriveName};
use nvmerail_proto::config::Backend;
use nvmerail_sys::host::PciAddress;
use nvmerail_sys::host::nvme::{self, Controller};

pub enum Location {
    Kernel(PathBuf),
    /// One of these controllers; a serial number can only be read once SPDK has attached.
    Vfio(Vec<PciAddress>),
    Fabric,
}

pub fn locate(drive: &DriveName) -> Result<Location, DeviceError> {
    let missing = || DeviceError::Missing(drive.clone());
    match drive {
        DriveName::Path(path) => Ok(Location::Kernel(path.clone())),
        DriveName::Fabric { .. } => Ok(Location::Fabric),
        DriveName::Pci { address, .. } => {
            let controller = Controller::at(*address).ok_or_else(missing)?;
            match controller.driver.as_deref() {
                Some("nvme") => kernel_namespace(drive, &controller),
                _ if controller.is_userspace() => Ok(Location::Vfio(vec![*address])),
                None => Err(DeviceError::Unbound(drive.clone())),
                Some(other) => Err(DeviceError::WrongDriver {
                    drive: drive.clone(),
                    found: format!("is bound to {other}"),
                    backend: Backend::Auto,
                    fix: "bind it to nvme or to vfio-pci",
                }),
            }
        }
        DriveName::Serial { serial, .. } => {
            let all = nvme::controllers();
            if let Some(controller) = all.iter().find(|found| found.serial().as_ref() == Some(serial)) {
                return kernel_namespace(drive, controller);
            }
            let unnamed = all.iter().filter(|found| found.is_userspace());
            let candidates: Vec<_> = unnamed.map(|found| found.address).collect();
            if candidates.is_empty() { Err(missing()) } else { Ok(Location::Vfio(candidates)) }
        }
    }
}

/// The number of the drive's block device, or of the one that its file lies on.
pub fn block_device_under(drive: &DriveName) -> Option<u64> {
    Some(super::identity(&kernel_path(drive)?)?.0)
}

/// `None` unless it is a file, or the kernel's driver has it.
pub fn kernel_path(drive: &DriveName) -> Option<PathBuf> {
    if let Ok(Location::Kernel(path)) = locate(drive) { Some(path) } else { None }
}

fn kernel_namespace(drive: &DriveName, controller: &Controller) -> Result<Location, DeviceError> {
    let mut namespaces = controller.namespaces();
    let ids: Vec<_> = namespaces.iter().map(|namespace| namespace.id).collect();
    Ok(Location::Kernel(namespaces.swap_remove(choose_namespace(drive, &ids)?).device))
}

/// The index in `ids` of the namespace that the name picks, or of the only one.
pub fn choose_namespace(drive: &DriveName, ids: &[u32]) -> Result<usize, DeviceError> {
    let chosen = match drive.namespace() {
        Some(wanted) => ids.iter().position(|&id| id == wanted),
        None => (ids.len() == 1).then_some(0),
    };
    chosen.ok_or_else(|| DeviceError::Namespace { drive: drive.clone(), found: ids.to_vec() })
}
