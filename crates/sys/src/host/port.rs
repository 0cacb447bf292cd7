//! A NIC's port: its rate, and what it has counted of errors and congestion.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::pci::PciePath;
use super::topology::{Attachment, Topology};

/// Of the interface, of InfiniBand's standard set, and of the mlx5 and Soft-RoCE drivers.
const ERRORS: [&str; 20] = [
    "rx_errors",
    "tx_errors",
    "rx_crc_errors",
    "rx_missed_errors",
    "symbol_error",
    "link_error_recovery",
    "link_downed",
    "port_rcv_errors",
    "port_rcv_remote_physical_errors",
    "port_xmit_discards",
    "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
    "out_of_sequence",
    "packet_seq_err",
    "implied_nak_seq_err",
    "local_ack_timeout_err",
    "rx_icrc_encapsulated",
    "out_of_seq_request",
    "rcvd_seq_err",
    "retry_exceeded_err",
];
const CONGESTION: [&str; 4] =
    ["port_xmit_wait", "np_cnp_sent", "rp_cnp_handled", "np_ecn_marked_roce_packets"];

pub type Counters = BTreeMap<String, u64>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Port {
    /// That of its interface, or else of its RDMA device.
    pub name: String,
    pub rdma_device: Option<String>,
    pub numa_node: Option<usize>,
    /// `None` for a bond over several cards, and for a port that is only software.
    pub route: Option<PciePath>,
    pub is_up: bool,
    /// `None` for a port that is only software, since its rate is made up.
    pub gbit_per_s: Option<f64>,
    /// Only for Ethernet.
    pub mtu: Option<u32>,
    pub errors: Counters,
    pub congestion: Counters,
}

impl Port {
    /// Every port of a card, and every other one that has an RDMA device.
    pub fn all(topology: &Topology) -> Vec<Self> {
        let rdma = rdma_ports(topology);
        let interfaces = topology.list("class/net").into_iter().filter_map(|name| {
            let own = rdma.iter().find(|port| port.interfaces.first() == Some(&name));
            let has_card = topology.resolve(&format!("class/net/{name}/device")).is_some();
            (has_card || own.is_some()).then(|| Self::read(topology, &name, own))
        });
        let bare = rdma.iter().filter(|port| port.interfaces.is_empty());
        interfaces.chain(bare.map(|port| Self::read(topology, &port.device, Some(port)))).collect()
    }

    pub fn of(topology: &Topology, interface: &str) -> Self {
        let ports = rdma_ports(topology);
        let rdma = ports.iter().find(|port| port.interfaces.iter().any(|own| own == interface));
        Self::read(topology, interface, rdma)
    }

    fn read(topology: &Topology, name: &str, rdma: Option<&RdmaPort>) -> Self {
        let of_interface = |file: &str| topology.read(&format!("class/net/{name}/{file}"));
        let of_rdma = |file: &str| topology.read(&format!("{}/{file}", rdma?.directory));
        let attachment = match rdma {
            Some(port) if port.interfaces.is_empty() => Attachment::Rdma(port.device.clone()),
            _ => Attachment::Interface(name.to_owned()),
        };
        let (cards, nodes) = (topology.pci_devices(&attachment), topology.numa_nodes(&attachment));
        let is_infiniband = of_rdma("link_layer").is_some_and(|layer| layer == "InfiniBand");
        // An RDMA device rounds Ethernet's rate to one that InfiniBand has.
        let rate = match is_infiniband {
            true => of_rdma("rate").and_then(|text| text.split(' ').next()?.parse().ok()),
            false => of_interface("speed").and_then(|megabits| Some(megabits.parse::<f64>().ok()? / 1000.0)),
        };
        let counters = |names: &[&str]| {
            let count = |name: &str| {
                let in_rdma =
                    ["counters", "hw_counters"].iter().find_map(|set| of_rdma(&format!("{set}/{name}")));
                in_rdma.or_else(|| of_interface(&format!("statistics/{name}")))?.parse().ok()
            };
            names.iter().filter_map(|&name| Some((name.to_owned(), count(name)?))).collect()
        };
        Self {
            name: name.to_owned(),
            rdma_device: rdma.map(|port| port.device.clone()),
            numa_node: nodes.first().copied().filter(|_| nodes.len() == 1),
            route: cards.first().filter(|_| cards.len() == 1).and_then(|&card| PciePath::of(topology, card)),
            is_up: of_rdma("state").map_or_else(
                || of_interface("carrier").is_some_and(|carrier| carrier == "1"),
                |state| state.ends_with("ACTIVE"),
            ),
            gbit_per_s: rate.filter(|&rate| rate > 0.0 && !cards.is_empty()),
            mtu: of_interface("mtu").and_then(|mtu| mtu.parse().ok()).filter(|_| !is_infiniband),
            errors: counters(&ERRORS),
            congestion: counters(&CONGESTION),
        }
    }

    pub fn bytes_per_s(&self) -> Option<f64> {
        self.gbit_per_s.map(|rate| rate * 1e9 / 8.0)
    }
}

/// The counters that have risen, each by how much.
pub fn growth(before: &Counters, after: &Counters) -> Counters {
    let risen = |(name, now): (&String, &u64)| Some((name.clone(), now.checked_sub(*before.get(name)?)?));
    after.iter().filter_map(risen).filter(|(_, by)| *by > 0).collect()
}

/// Those above zero, as `symbol_error 3, link_downed 1`.
pub fn describe(counters: &Counters) -> String {
    let counted = counters.iter().filter(|(_, count)| **count > 0);
    counted.map(|(name, count)| format!("{name} {count}")).collect::<Vec<_>>().join(", ")
}

pub(super) struct RdmaPort {
    pub device: String,
    directory: String,
    /// Its own comes first.
    pub interfaces: Vec<String>,
}

/// Whether some RDMA NIC has a link.
pub fn is_any_rdma_port_up(topology: &Topology) -> bool {
    let state = |port: &RdmaPort| topology.read(&format!("{}/state", port.directory));
    rdma_ports(topology).iter().filter_map(state).any(|state| state.ends_with("ACTIVE"))
}

/// RoCE lists its interfaces with its GIDs, VLANs and bonds included. InfiniBand shares a PCI device with them.
pub(super) fn rdma_ports(topology: &Topology) -> Vec<RdmaPort> {
    let mut ports = Vec::new();
    for device in topology.list("class/infiniband") {
        for number in topology.list(&format!("class/infiniband/{device}/ports")) {
            let directory = format!("class/infiniband/{device}/ports/{number}");
            let table = format!("{directory}/gid_attrs/ndevs");
            let by_gid =
                topology.list(&table).into_iter().filter_map(|gid| topology.read(&format!("{table}/{gid}")));
            let is_this_port = |name: &String| {
                let place = topology.read(&format!("class/net/{name}/dev_port"));
                place
                    .and_then(|place| place.parse::<u32>().ok())
                    .is_none_or(|place| (place + 1).to_string() == number)
            };
            let on_card = topology.list(&format!("class/infiniband/{device}/device/net"));
            let interfaces = by_gid.chain(on_card.into_iter().filter(is_this_port)).collect();
            ports.push(RdmaPort { device: device.clone(), directory, interfaces });
        }
    }
    ports
}
