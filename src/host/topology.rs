//! Which NUMA node the CPUs, NICs and drives are on, as sysfs tells it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::{attribute, names_in};
use crate::config::PciAddress;

/// No real stack of bonds, VLANs or mapped devices is deeper.
const MAX_STACK: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cpu {
    pub id: usize,
    /// `None` on a kernel without NUMA.
    pub numa_node: Option<usize>,
    /// The lowest id among the hyperthreads of its core.
    pub core: usize,
}

/// Something that does DMA, by a name that leads to it in sysfs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Attachment {
    Pci(PciAddress),
    /// By its device number.
    Block(u64),
    Interface(String),
}

pub struct Topology {
    root: PathBuf,
}

impl Topology {
    pub fn of_this_machine() -> Self {
        Self::under("/sys")
    }

    pub fn under(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    pub fn cpu(&self, id: usize) -> Cpu {
        let directory = self.root.join(format!("devices/system/cpu/cpu{id}"));
        let numa_node = names_in(&directory).iter().find_map(|name| name.strip_prefix("node")?.parse().ok());
        let siblings = attribute(directory.join("topology/thread_siblings_list"));
        let core = siblings.and_then(|list| list.split([',', '-']).next()?.parse().ok());
        Cpu { id, numa_node, core: core.unwrap_or(id) }
    }

    /// None if the firmware does not say, and several for a bond or a RAID that spans them.
    pub fn numa_nodes(&self, attachment: &Attachment) -> BTreeSet<usize> {
        let path = match attachment {
            Attachment::Pci(address) => format!("bus/pci/devices/{address}"),
            Attachment::Block(number) => {
                format!("dev/block/{}:{}", rustix::fs::major(*number), rustix::fs::minor(*number))
            }
            Attachment::Interface(name) => format!("class/net/{name}"),
        };
        numa_nodes_at(&self.root.join(path), MAX_STACK)
    }
}

fn numa_nodes_at(link: &Path, depth: usize) -> BTreeSet<usize> {
    let Some(mut directory) = link.canonicalize().ok().filter(|_| depth > 0) else { return BTreeSet::new() };
    if let Some(node) =
        directory.ancestors().find_map(|above| attribute(above.join("numa_node"))?.parse().ok())
    {
        return [node].into();
    }
    if directory.join("partition").exists() {
        directory.pop();
    }
    // A virtual device is where those below it are. For multipath NVMe, those are its subsystem's controllers.
    let below =
        [("", "lower_"), ("slaves", ""), ("device", "nvme")].into_iter().flat_map(|(folder, prefix)| {
            let folder = directory.join(folder);
            let names = names_in(&folder).into_iter().filter(move |name| name.starts_with(prefix));
            names.map(move |name| folder.join(name)).filter(|path| path.is_symlink())
        });
    below.flat_map(|link| numa_nodes_at(&link, depth - 1)).collect()
}
