//! This machine's network interfaces, by address, by name, or by the name of their RDMA device.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::path::Path;

use super::topology::{Attachment, Topology};
use super::{attribute, names_in};

const RDMA_DEVICES: &str = "/sys/class/infiniband";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub address: IpAddr,
}

impl Interface {
    /// One for each address, IPv4 first.
    fn all() -> io::Result<Vec<Self>> {
        // An alias such as `eth0:1` has no entry of its own in sysfs.
        let interface = |found: if_addrs::Interface| Self {
            name: found.name.split(':').next().unwrap_or_default().to_owned(),
            address: found.ip(),
        };
        let mut all: Vec<_> = if_addrs::get_if_addrs()?.into_iter().map(interface).collect();
        all.sort_by_key(|interface| interface.address.is_ipv6());
        Ok(all)
    }

    pub fn with_address(address: IpAddr) -> Option<Self> {
        // Loopback has all of its addresses, although it lists only one.
        let has_it =
            |own: &Self| own.address == address || (own.address.is_loopback() && address.is_loopback());
        Self::all().ok()?.into_iter().find(has_it).map(|found| Self { address, ..found })
    }

    /// Takes `192.0.2.1`, `eth2` or `mlx5_0`. The error says what there is instead.
    pub fn find(word: &str) -> Result<Self, String> {
        let all = Self::all().map_err(|cause| format!("cannot list this machine's NICs ({cause})"))?;
        let found = word.parse().map_or_else(
            |_| {
                let is_rdma = names_in(RDMA_DEVICES).iter().any(|device| device == word);
                let names = if is_rdma { interfaces_of(word) } else { vec![word.to_owned()] };
                all.iter().find(|interface| names.contains(&interface.name)).cloned()
            },
            Self::with_address,
        );
        found.ok_or_else(|| {
            let known = all.iter().map(|Self { name, address }| format!("{name} ({address})"));
            let known: Vec<_> = known.chain(names_in(RDMA_DEVICES)).collect();
            format!("this machine has no NIC {word:?} with an IP address; it has {}", known.join(", "))
        })
    }

    pub fn numa_nodes(&self, topology: &Topology) -> BTreeSet<usize> {
        topology.numa_nodes(&Attachment::Interface(self.name.clone()))
    }
}

/// RoCE lists them with its GIDs, VLANs and bonds included. InfiniBand shares a PCI device with them.
fn interfaces_of(device: &str) -> Vec<String> {
    let directory = Path::new(RDMA_DEVICES).join(device);
    let ports = names_in(directory.join("ports")).into_iter();
    let tables = ports.map(|port| directory.join("ports").join(port).join("gid_attrs/ndevs"));
    let by_gid = tables
        .flat_map(|table| names_in(&table).into_iter().filter_map(move |gid| attribute(table.join(gid))));
    by_gid.chain(names_in(directory.join("device/net"))).collect()
}
