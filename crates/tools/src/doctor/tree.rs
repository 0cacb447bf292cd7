//! The machine as a tree: NUMA nodes, the switches below them, and the drives and NICs below those.

use std::collections::BTreeSet;
use std::fmt;

use itertools::Itertools;
use serde::Serialize;

use super::survey::{Drive, Survey};
use nvmerail_proto::text::{Bandwidth, Size, one_line};
use nvmerail_sys::host::PciAddress;
use nvmerail_sys::host::hugepages::Pool;
use nvmerail_sys::host::pci::{Link, PciePath};
use nvmerail_sys::host::port::Port;
use nvmerail_sys::memory::{HUGE_1G, HUGE_2M};

#[derive(Serialize)]
pub struct Branch {
    kind: &'static str,
    name: String,
    details: Vec<String>,
    address: Option<PciAddress>,
    link: Option<Link>,
    children: Vec<Branch>,
}

impl Branch {
    fn new(kind: &'static str, name: String, details: impl IntoIterator<Item = Option<String>>) -> Self {
        let details = details.into_iter().flatten().collect();
        Self { kind, name, details, address: None, link: None, children: Vec::new() }
    }

    fn numa_node(survey: &Survey<'_>, node: Option<usize>) -> Self {
        let Some(number) = node else { return Self::new("numa_node", "unknown".to_owned(), []) };
        let cpus = survey.topology.read(&format!("devices/system/node/node{number}/cpulist"));
        let bytes = |page_bytes| {
            Pool { page_bytes, numa_node: node }.total_in(survey.topology).unwrap_or(0) * page_bytes as u64
        };
        let hugepages = format!("{} of hugepages", Size(bytes(HUGE_2M) + bytes(HUGE_1G)));
        Self::new("numa_node", number.to_string(), [cpus.map(|list| format!("CPUs {list}")), Some(hugepages)])
    }

    fn drive(drive: &Drive) -> Self {
        let serial = drive.serial.as_ref().map(|serial| format!("serial {serial}"));
        let driver = drive.driver.as_ref().map(|driver| format!("driver {driver}"));
        let name =
            if drive.block_devices.is_empty() { drive.name.clone() } else { drive.block_devices.join(" ") };
        Self::new("drive", name, [drive.model.clone(), serial, driver])
    }

    fn port(port: &Port) -> Self {
        let rate = port.gbit_per_s.map(|rate| format!("{rate} Gb/s"));
        let (mtu, down) =
            (port.mtu.map(|mtu| format!("MTU {mtu}")), (!port.is_up).then(|| "down".to_owned()));
        Self::new("nic", port.name.clone(), [port.rdma_device.clone(), rate, mtu, down])
    }

    /// Puts a device below the switches on its route, which it adds where they are new.
    fn hang(&mut self, leaf: Self, route: Option<&PciePath>) {
        let (own, mut parent) = (route.and_then(PciePath::own_link), self);
        let links = route.map_or(&[][..], |route| &route.links);
        for link in links.iter().skip(own.iter().len()).rev() {
            let known = parent.children.iter().position(|child| child.link.as_ref() == Some(link));
            if known.is_none() {
                let switch = Self::new("switch", String::new(), []);
                parent.children.push(Self { address: Some(link.device), link: Some(link.clone()), ..switch });
            }
            let place = known.unwrap_or(parent.children.len() - 1);
            parent = &mut parent.children[place];
        }
        parent.children.push(Self { address: route.map(|route| route.address), link: own.cloned(), ..leaf });
    }

    fn label(&self) -> String {
        let kind = match self.kind {
            "numa_node" => "NUMA node",
            "nic" => "NIC",
            other => other,
        };
        let place = self
            .address
            .filter(|address| !self.name.contains(&address.to_string()))
            .map(|address| format!("at {address}"));
        let link = self.link.iter().map(|link| {
            let of = (link.speed != link.device_can).then(|| format!(" of {}", link.device_can));
            let of = of.unwrap_or_default();
            format!("PCIe {}{of} ({})", link.speed, Bandwidth(link.speed.bytes_per_s()))
        });
        let head =
            [kind, &self.name].into_iter().chain(place.as_deref()).filter(|word| !word.is_empty()).join(" ");
        let details = self.details.iter().cloned().chain(link).join(", ");
        one_line(&if details.is_empty() { head } else { format!("{head}: {details}") })
    }

    fn draw(&self, indent: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.label())?;
        self.children.iter().enumerate().try_for_each(|(place, child)| {
            let (twig, below) =
                if place + 1 == self.children.len() { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            write!(f, "{indent}{twig}")?;
            child.draw(&format!("{indent}{below}"), f)
        })
    }
}

impl fmt::Display for Branch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.draw("", f)
    }
}

pub fn grow(survey: &Survey<'_>) -> Vec<Branch> {
    let nodes = survey.numa_nodes();
    // With one node, the firmware need not say that a device is on it.
    let only = nodes.first().copied().filter(|_| nodes.len() == 1);
    let others = survey.drives().into_iter().filter(|drive| !drive.is_nvme);
    let drives = survey
        .all_drives
        .iter()
        .chain(others)
        .map(|drive| (drive.numa_node, &drive.route, Branch::drive(drive)));
    let ports = survey.all_ports.iter().map(|port| (port.numa_node, &port.route, Branch::port(port)));
    let leaves: Vec<_> =
        drives.chain(ports).map(|(node, route, leaf)| (node.or(only), route, leaf)).collect();
    let places =
        BTreeSet::from_iter(nodes.into_iter().map(Some).chain(leaves.iter().map(|(node, ..)| *node)));
    let mut roots: Vec<_> = places.iter().map(|&node| Branch::numa_node(survey, node)).collect();
    for (node, route, leaf) in leaves {
        roots[places.range(..node).count()].hang(leaf, route.as_ref());
    }
    roots
}
