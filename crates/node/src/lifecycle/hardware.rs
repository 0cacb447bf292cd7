//! What a node tells a client about the NICs and drives of a shard.

use std::collections::BTreeSet;

use nvmerail_device::DriveName;
use nvmerail_sys::host::ceiling::{Ceiling, Hardware, Source};
use nvmerail_sys::host::nic::Interface;
use nvmerail_sys::host::pci::PciePath;
use nvmerail_sys::host::port::Port;
use nvmerail_sys::host::topology::{Attachment, Topology};

/// The ports that have the addresses in `hosts`, and the most that the named drives can move at once.
pub(super) fn describe(hosts: &str, drives: impl Iterator<Item = (DriveName, Attachment)>) -> Hardware {
    let topology = Topology::of_this_machine();
    let nics = hosts.split(' ').filter_map(|host| Interface::with_address(host.parse().ok()?));
    let names = BTreeSet::from_iter(nics.map(|nic| nic.name));
    let route = |(name, place)| match topology.pci_devices(&place)[..] {
        [card] => (name, PciePath::of(&topology, card)),
        _ => (name, None),
    };
    let routes: Vec<_> = drives.map(route).collect();
    let sources: Vec<_> = routes.iter().map(|(name, route)| Source::drive(name, route.as_ref())).collect();
    Hardware {
        ports: names.iter().map(|name| Port::of(&topology, name)).collect(),
        drives: Ceiling::of(&sources),
    }
}
