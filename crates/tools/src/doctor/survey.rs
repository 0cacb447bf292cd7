//! The facts that the checks work on: drives, ports, and the shards that they make up.

use std::collections::BTreeSet;
use std::fmt;

use itertools::Itertools;
use serde::Serialize;

use super::probes::Probes;
use super::this_process::Process;
use crate::system::binding::USERSPACE;
use nvmerail_device::{self as device, DriveName};
use nvmerail_node::config::{Config, ShardConfig};
use nvmerail_node::{self as node, NodeError, Placement};
use nvmerail_proto::config::Backend;
use nvmerail_proto::text::{count, shell_word};
use nvmerail_sys::host::PciAddress;
use nvmerail_sys::host::ceiling::{Ceiling, Source};
use nvmerail_sys::host::nvme::{self, BlockDevice, block_device_of};
use nvmerail_sys::host::pci::PciePath;
use nvmerail_sys::host::port::Port;
use nvmerail_sys::host::topology::{Attachment, Cpu, Topology};
use nvmerail_sys::host::vfio::Unfit;

/// An NVMe controller, or the disk under a config's path.
#[derive(Clone, Default)]
pub struct Drive {
    pub name: String,
    pub route: Option<PciePath>,
    pub numa_node: Option<usize>,
    pub driver: Option<String>,
    pub is_nvme: bool,
    /// The kernel's name for the controller, such as `nvme0`.
    pub controller: Option<String>,
    pub model: Option<String>,
    pub serial: Option<String>,
    pub block_devices: Vec<String>,
}

impl Drive {
    fn at(topology: &Topology, address: PciAddress) -> Self {
        let device = format!("bus/pci/devices/{address}");
        let controller = topology.list(&format!("{device}/nvme")).into_iter().next();
        let folder = format!("{device}/nvme/{}", controller.as_deref().unwrap_or_default());
        // With multipath, the queue that counts is that of the hidden path.
        let is_namespace = |name: &String| block_device_of(name).is_some();
        Self {
            name: format!("pci:{address}"),
            route: PciePath::of(topology, address),
            numa_node: topology.numa_nodes(&Attachment::Pci(address)).first().copied(),
            driver: topology.target(&format!("{device}/driver")),
            is_nvme: topology.read(&format!("{device}/class")).is_some_and(|class| class == nvme::CLASS),
            controller,
            model: topology.read(&format!("{folder}/model")),
            serial: topology.read(&format!("{folder}/serial")),
            block_devices: topology.list(&folder).into_iter().filter(is_namespace).collect(),
        }
    }

    pub fn address(&self) -> Option<PciAddress> {
        self.route.as_ref().map(|route| route.address)
    }

    pub fn source(&self) -> Source<'_> {
        Source::drive(&self.name, self.route.as_ref())
    }
}

#[derive(Serialize)]
pub struct Shard {
    pub number: usize,
    pub numa_node: Option<usize>,
    #[serde(serialize_with = "drive_names")]
    pub drives: Vec<Drive>,
    #[serde(rename = "nics", serialize_with = "port_names")]
    pub ports: Vec<Port>,
    /// Of the workers. Only a config has them.
    #[serde(serialize_with = "cpu_ids")]
    pub cpus: Vec<Cpu>,
    pub ceiling: Option<Ceiling>,
    /// The side that reports no speed, and so may be the slower one.
    pub unknown: Vec<&'static str>,
}

fn drive_names<S: serde::Serializer>(drives: &[Drive], to: S) -> Result<S::Ok, S::Error> {
    to.collect_seq(drives.iter().map(|drive| &drive.name))
}

fn port_names<S: serde::Serializer>(ports: &[Port], to: S) -> Result<S::Ok, S::Error> {
    to.collect_seq(ports.iter().map(|port| &port.name))
}

fn cpu_ids<S: serde::Serializer>(cpus: &[Cpu], to: S) -> Result<S::Ok, S::Error> {
    to.collect_seq(cpus.iter().map(|cpu| cpu.id))
}

impl Shard {
    fn new(
        number: usize,
        Placement { numa_node, cpus }: Placement,
        drives: Vec<Drive>,
        ports: Vec<Port>,
    ) -> Self {
        let of_drives = Ceiling::of(&drives.iter().map(Drive::source).collect::<Vec<_>>());
        let of_ports = Ceiling::of(&ports.iter().map(Source::port).collect::<Vec<_>>());
        let sides = [("drives", &of_drives), ("NICs", &of_ports)].into_iter();
        let unknown = sides.filter(|(_, ceiling)| ceiling.is_none()).map(|(side, _)| side).collect();
        Self {
            number,
            numa_node,
            drives,
            ports,
            cpus,
            ceiling: Ceiling::lowest([of_drives, of_ports]),
            unknown,
        }
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "shard {}", self.number)?;
        self.numa_node.iter().try_for_each(|node| write!(f, " on NUMA node {node}"))?;
        write!(f, ": {}, {}; ", count(self.drives.len(), "drive"), count(self.ports.len(), "NIC"))?;
        match (&self.ceiling, self.unknown.first()) {
            (Some(ceiling), None) => write!(f, "ceiling {ceiling}"),
            (Some(ceiling), Some(side)) => write!(f, "ceiling {ceiling}; no speed is known for its {side}"),
            (None, _) => write!(f, "no ceiling is known, since neither reports a speed"),
        }
    }
}

pub struct Survey<'a> {
    pub topology: &'a Topology,
    pub process: &'a Process,
    pub probes: &'a Probes,
    pub config: Option<&'a Config>,
    /// All that the machine has. The checks look only at those of the shards.
    pub all_drives: Vec<Drive>,
    pub all_ports: Vec<Port>,
    pub shards: Vec<Shard>,
    pub missing: Vec<DriveName>,
}

impl<'a> Survey<'a> {
    pub fn take(
        topology: &'a Topology,
        process: &'a Process,
        probes: &'a Probes,
        config: Option<&'a Config>,
    ) -> Result<Self, NodeError> {
        let on_bus = topology.list("bus/pci/devices").into_iter().filter_map(|name| name.parse().ok());
        let all_drives =
            on_bus.map(|address| Drive::at(topology, address)).filter(|drive| drive.is_nvme).collect();
        let (all_ports, shards, missing) = (Port::all(topology), Vec::new(), Vec::new());
        let mut survey = Self { topology, process, probes, config, all_drives, all_ports, shards, missing };
        survey.shards = match config {
            Some(config) => survey.shards_of(config)?,
            None => survey.shard_for_each_numa_node(),
        };
        Ok(survey)
    }

    fn shard_for_each_numa_node(&self) -> Vec<Shard> {
        // Beside RDMA NICs, the others are there for management.
        let has_rdma = self.all_ports.iter().any(|port| port.rdma_device.is_some());
        let carries = |port: &&Port| if has_rdma { port.rdma_device.is_some() } else { port.is_up };
        let ports = self.all_ports.iter().filter(carries);
        let nodes = self
            .all_drives
            .iter()
            .map(|drive| drive.numa_node)
            .chain(ports.clone().map(|port| port.numa_node));
        let mut nodes = BTreeSet::from_iter(nodes);
        // What has no place goes with the first shard.
        let first = nodes.iter().copied().flatten().next();
        nodes.retain(|node| node.is_some() || first.is_none());
        let shard = |(number, numa_node)| {
            let drives = self.all_drives.iter().filter(|drive| drive.numa_node.or(first) == numa_node);
            let ports = ports.clone().filter(|port| port.numa_node.or(first) == numa_node);
            let placement = Placement { numa_node, cpus: Vec::new() };
            Shard::new(number, placement, drives.cloned().collect(), ports.cloned().collect())
        };
        nodes.into_iter().enumerate().map(shard).collect()
    }

    fn shards_of(&mut self, config: &Config) -> Result<Vec<Shard>, NodeError> {
        let (mut drives, mut attachments) = (Vec::new(), Vec::new());
        for shard in &config.shards {
            let (mut own, mut places) = (Vec::new(), Vec::new());
            for name in &shard.drives {
                match self.find(name) {
                    Some((drive, place)) => {
                        own.push(Drive { name: name.to_string(), ..drive });
                        places.extend(place.map(|place| (name.clone(), place)));
                    }
                    None => self.missing.push(name.clone()),
                }
            }
            drives.push(own);
            attachments.push(places);
        }
        let placements =
            node::placements(config, (self.topology, &self.process.cpus), attachments, &mut Vec::new())?;
        let parts = config.shards.iter().enumerate().zip(placements).zip(drives);
        let shards = parts.map(|(((number, shard), placement), drives): (((_, &ShardConfig), _), _)| {
            let nics = node::carriers(&shard.listen).into_iter();
            Shard::new(
                number,
                placement,
                drives,
                nics.map(|nic| Port::of(self.topology, &nic.name)).collect(),
            )
        });
        Ok(shards.collect())
    }

    fn find(&self, name: &DriveName) -> Option<(Drive, Option<Attachment>)> {
        let moved =
            self.process.controllers.iter().find(|(known, _)| known == name).map(|(_, address)| *address);
        let is_it = |drive: &&Drive| match name {
            DriveName::Pci { address, .. } => drive.address() == Some(*address),
            DriveName::Serial { serial, .. } => {
                drive.serial.as_ref() == Some(serial) || drive.address() == moved
            }
            _ => false,
        };
        match name {
            DriveName::Fabric { .. } => Some((Drive::default(), None)),
            DriveName::Path(path) => {
                let (number, _) = device::identity(path)?;
                Some((self.disk(number), Some(Attachment::Block(number))))
            }
            _ => self
                .all_drives
                .iter()
                .find(is_it)
                .map(|drive| (drive.clone(), drive.address().map(Attachment::Pci))),
        }
    }

    fn disk(&self, number: u64) -> Drive {
        let cards = self.topology.pci_devices(&Attachment::Block(number));
        let drive = if let [card] = cards[..] { Drive::at(self.topology, card) } else { Drive::default() };
        if drive.is_nvme {
            return drive;
        }
        let own = format!("dev/block/{}:{}", rustix::fs::major(number), rustix::fs::minor(number));
        let whole = if self.topology.read(&format!("{own}/partition")).is_some() { own + "/.." } else { own };
        Drive { block_devices: self.topology.target(&whole).into_iter().collect(), ..drive }
    }

    /// Those of the shards, each piece of hardware once.
    pub fn drives(&self) -> Vec<&Drive> {
        let drives = self.shards.iter().flat_map(|shard| &shard.drives);
        drives.unique_by(|drive| (drive.address(), &drive.block_devices)).collect()
    }

    /// The block devices of the NVMe namespaces that the shards use, such as `nvme0n1`.
    pub fn namespaces(&self) -> Vec<String> {
        let Some(config) = self.config else {
            let paths = self.drives().into_iter().flat_map(|drive| &drive.block_devices);
            return paths.filter_map(|path| block_device_of(path)).unique().collect();
        };
        let of_name = |name: &DriveName| match name {
            DriveName::Path(path) => {
                let disk =
                    BlockDevice::of(&path.metadata().ok()?).filter(|disk| disk.namespace().is_some())?;
                Some(disk.path()?.file_name()?.to_str()?.to_owned())
            }
            _ => {
                let id_of = |path: &String| self.topology.read(&format!("block/{path}/nsid"))?.parse().ok();
                let is_it = |path: &&String| name.namespace().is_none_or(|id| id_of(path) == Some(id));
                block_device_of(self.find(name)?.0.block_devices.iter().find(is_it)?)
            }
        };
        config.drives().filter_map(of_name).unique().collect()
    }

    pub fn ports(&self) -> Vec<&Port> {
        self.shards.iter().flat_map(|shard| &shard.ports).unique_by(|port| &port.name).collect()
    }

    /// Each with the name of its drive or NIC.
    pub fn routes(&self) -> Vec<(String, &PciePath)> {
        let drives = self.drives().into_iter().map(|drive| (drive.source().name, &drive.route));
        let ports = self.ports().into_iter().map(|port| (Source::port(port).name, &port.route));
        drives.chain(ports).filter_map(|(name, route)| Some((name, route.as_ref()?))).collect()
    }

    /// Each NVMe drive, with what keeps VFIO from it even once all of them are handed over.
    pub fn unfit_for_vfio(&self) -> Vec<(&Drive, Option<Unfit>)> {
        let drives = self.drives().into_iter().filter(|drive| drive.is_nvme);
        let ours: Vec<_> = drives.clone().filter_map(Drive::address).collect();
        drives.zip(&ours).map(|(drive, &address)| (drive, Unfit::of(self.topology, address, &ours))).collect()
    }

    pub fn numa_nodes(&self) -> BTreeSet<usize> {
        self.topology
            .list("devices/system/node")
            .iter()
            .filter_map(|name| name.strip_prefix("node")?.parse().ok())
            .collect()
    }

    pub fn backend(&self) -> Backend {
        self.config.map_or(Backend::Auto, |config| config.backend)
    }

    /// Whether a node would go through SPDK.
    pub fn wants_spdk(&self) -> bool {
        let is_handed_over = |drive: &&Drive| drive.driver.as_deref() == Some(USERSPACE);
        let is_fabric = |name: &DriveName| matches!(name, DriveName::Fabric { .. });
        self.config.is_some_and(|config| match config.backend {
            Backend::Auto => self.drives().iter().any(is_handed_over) || config.drives().any(is_fabric),
            named => named == Backend::Spdk,
        })
    }

    pub fn config_file(&self) -> String {
        let file = self.config.and_then(|config| config.source.as_ref());
        shell_word(&file.map_or("node.toml".into(), |path| path.to_string_lossy()))
    }

    pub fn edit_config(&self, change: &str) -> String {
        format!("\"${{EDITOR:-vi}}\" {}  # {change}", self.config_file())
    }
}
