//! Finding NVMe controllers and namespaces in sysfs, whichever driver has them.

use std::fs::Metadata;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::block_queue::QueueLimits;
use super::{PciAddress, attribute, names_in};

/// The PCI class of an NVMe controller.
pub const CLASS: &str = "0x010802";
const PCI_DEVICES: &str = "/sys/bus/pci/devices";

/// A PCI device's folder in sysfs.
pub fn folder_of(address: PciAddress) -> PathBuf {
    Path::new(PCI_DEVICES).join(address.to_string())
}

/// An NVMe controller on the PCI bus.
pub struct Controller {
    pub address: PciAddress,
    pub driver: Option<String>,
}

/// A namespace as the kernel's driver shows it.
pub struct Namespace {
    pub id: u32,
    pub device: PathBuf,
}

pub fn controllers() -> Vec<Controller> {
    names_in(PCI_DEVICES).into_iter().filter_map(|name| Controller::at(name.parse().ok()?)).collect()
}

impl Controller {
    /// `None` if no device is there, or one of another kind.
    pub fn at(address: PciAddress) -> Option<Self> {
        let directory = folder_of(address);
        (attribute(directory.join("class"))? == CLASS).then_some(())?;
        let driver = std::fs::read_link(directory.join("driver")).ok();
        Some(Self { address, driver: driver.and_then(|link| Some(link.file_name()?.to_str()?.to_owned())) })
    }

    /// Whether it is bound to the driver that SPDK reaches it through.
    pub fn is_userspace(&self) -> bool {
        self.driver.as_deref() == Some("vfio-pci")
    }

    fn kernel_directory(&self) -> Option<PathBuf> {
        let parent = folder_of(self.address).join("nvme");
        Some(parent.join(names_in(&parent).first()?))
    }

    /// Known only while the kernel's driver has the controller.
    pub fn serial(&self) -> Option<String> {
        attribute(self.kernel_directory()?.join("serial"))
    }

    /// That of its own character device, such as `/dev/nvme0`.
    pub fn device_number(&self) -> Option<u64> {
        device_number(self.kernel_directory()?)
    }

    pub fn namespaces(&self) -> Vec<Namespace> {
        self.kernel_directory().map_or_else(Vec::new, |directory| namespaces_in(&directory))
    }
}

fn namespaces_in(directory: &Path) -> Vec<Namespace> {
    let namespace = |name: String| {
        let id = attribute(directory.join(&name).join("nsid"))?.parse().ok()?;
        Some(Namespace { id, device: Path::new("/dev").join(block_device_of(&name)?) })
    };
    names_in(directory).into_iter().filter_map(namespace).collect()
}

/// With multipath, a controller lists the hidden path `nvme0c1n2` of the block device `nvme0n2`.
pub fn block_device_of(name: &str) -> Option<String> {
    let (owner, namespace) = name.strip_prefix("nvme")?.split_once('n')?;
    Some(format!("nvme{}n{namespace}", owner.split('c').next()?))
}

/// Device numbers are unique only within a kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Block,
    Character,
}

fn device_number(directory: impl AsRef<Path>) -> Option<u64> {
    let text = attribute(directory.as_ref().join("dev"))?;
    let (major, minor) = text.split_once(':')?;
    Some(rustix::fs::makedev(major.parse().ok()?, minor.parse().ok()?))
}

/// A namespace's character device, such as `/dev/ng0n1`.
pub struct GenericDevice {
    pub path: PathBuf,
    pub number: u64,
    pub namespace: u32,
    pub sector: usize,
    pub limits: QueueLimits,
}

fn folder_of_block_device(number: u64) -> PathBuf {
    format!("/sys/dev/block/{}:{}", rustix::fs::major(number), rustix::fs::minor(number)).into()
}

/// What sysfs knows about a block device, or about the disk that a partition is on.
pub struct BlockDevice(PathBuf);

impl BlockDevice {
    pub fn new(device_number: u64) -> Self {
        let directory = folder_of_block_device(device_number);
        Self(if directory.join("partition").exists() { directory.join("..") } else { directory })
    }

    /// `None` for any other kind of file.
    pub fn of(file: &Metadata) -> Option<Self> {
        file.file_type().is_block_device().then(|| Self::new(file.rdev()))
    }

    /// That of the whole disk.
    pub fn number(&self) -> Option<u64> {
        device_number(&self.0)
    }

    /// That of the whole disk.
    pub fn path(&self) -> Option<PathBuf> {
        Some(Path::new("/dev").join(self.0.canonicalize().ok()?.file_name()?))
    }

    /// Every device that reaches the bytes of `own`, which is this disk or one of its partitions.
    pub fn ways_to(&self, own: u64) -> Vec<(Kind, u64)> {
        let disk = device_number(&self.0);
        let children = names_in(&self.0).into_iter().map(|name| self.0.join(name));
        let partitions = children.filter(|child| disk == Some(own) && child.join("partition").exists());
        let blocks = partitions.filter_map(device_number).chain(disk).chain([own]);
        let passthrough = self.generic_directory().and_then(device_number);
        blocks
            .map(|number| (Kind::Block, number))
            .chain(passthrough.map(|number| (Kind::Character, number)))
            .collect()
    }

    /// It stands beside the block device. Only their last numbers are sure to be the same.
    fn generic_directory(&self) -> Option<PathBuf> {
        let own = self.0.canonicalize().ok()?;
        let (_, instance) = own.file_name()?.to_str()?.strip_prefix("nvme")?.split_once('n')?;
        let is_twin = |name: &String| {
            name.strip_prefix("ng")
                .and_then(|rest| rest.split_once('n'))
                .is_some_and(|(_, last)| last == instance)
        };
        Some(own.with_file_name(names_in(own.parent()?).into_iter().find(is_twin)?))
    }

    /// `None` unless `own` is a whole NVMe namespace.
    pub fn generic_device(&self, own: u64) -> Option<GenericDevice> {
        let directory = self.generic_directory().filter(|_| device_number(&self.0) == Some(own))?;
        Some(GenericDevice {
            path: Path::new("/dev").join(directory.file_name()?),
            number: device_number(&directory)?,
            namespace: self.namespace()?,
            sector: attribute(self.0.join("queue/logical_block_size"))?.parse().ok()?,
            // Only the hardware limits an NVMe command.
            limits: QueueLimits::by_size(&self.0, "max_hw_sectors_kb")?,
        })
    }

    /// For I/O to `own`, which is this disk or one of its partitions.
    pub fn limits(&self, own: u64) -> Option<QueueLimits> {
        QueueLimits::of_block_device(&self.0, &folder_of_block_device(own))
    }

    /// For direct I/O to a file on it. Only the file system knows where on the disk that lies.
    pub fn limits_for_files(&self) -> Option<QueueLimits> {
        QueueLimits::by_size(&self.0, "max_sectors_kb")
    }

    /// `None` unless it is an NVMe namespace itself, rather than a volume on top of one.
    pub fn namespace(&self) -> Option<u32> {
        attribute(self.0.join("nsid"))?.parse().ok()
    }

    pub fn can_deallocate(&self) -> bool {
        self.namespace().is_some()
            && attribute(self.0.join("queue/discard_max_bytes")).is_some_and(|most| most != "0")
    }

    /// Only NVMe is taken at its word: another kind of drive may turn its cache on later.
    pub fn has_volatile_cache(&self) -> bool {
        self.namespace().is_none()
            || attribute(self.0.join("queue/write_cache")).as_deref() != Some("write through")
    }

    /// Whether it is, or is a volume on top of, an NVMe-oF namespace, which other machines may reach too.
    pub fn is_on_a_fabric(&self) -> bool {
        self.rests_on(Self::is_remote)
    }

    /// Whether one of those has a volatile cache.
    pub fn has_a_remote_cache(&self) -> bool {
        self.rests_on(|device| device.is_remote() && device.has_volatile_cache())
    }

    fn is_remote(&self) -> bool {
        // With multipath, `device` is the subsystem, and the controllers lie within it.
        let device = self.0.join("device");
        let controllers = names_in(&device).into_iter().map(|name| device.join(name)).chain([device.clone()]);
        let mut transports = controllers.filter_map(|controller| attribute(controller.join("transport")));
        self.namespace().is_some() && transports.any(|transport| transport != "pcie")
    }

    /// Whether it, or any device below it, passes the test.
    fn rests_on(&self, test: fn(&Self) -> bool) -> bool {
        let below = self.0.join("slaves");
        let mut numbers = names_in(&below).into_iter().filter_map(|name| device_number(below.join(name)));
        test(self) || numbers.any(|number| Self::new(number).rests_on(test))
    }

    pub fn is_zoned(&self) -> bool {
        attribute(self.0.join("queue/zoned")).as_deref() == Some("host-managed")
    }

    /// A mapped volume may claim to have them, and then refuses large polled writes.
    pub fn has_poll_queues(&self) -> bool {
        self.namespace().is_some() && attribute(self.0.join("queue/io_poll")).as_deref() == Some("1")
    }

    /// The bytes of metadata or protection information that each sector carries. `None` before Linux 6.8.
    pub fn metadata_bytes(&self) -> Option<u32> {
        attribute(self.0.join("metadata_bytes"))?.parse().ok()
    }

    /// The other namespaces of the same NVMe controller.
    pub fn siblings(&self) -> Vec<Namespace> {
        let Some(own) = self.namespace() else { return Vec::new() };
        let namespaces = namespaces_in(&self.0.join("device")).into_iter();
        namespaces.filter(|other| other.id != own).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_multipath_name_leads_to_its_block_device() {
        assert_eq!(block_device_of("nvme12n1").as_deref(), Some("nvme12n1"));
        assert_eq!(block_device_of("nvme0c11n2").as_deref(), Some("nvme0n2"));
        assert_eq!(block_device_of("ng0n1"), None);
    }
}
