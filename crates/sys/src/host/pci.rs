//! The PCIe links between a device and its CPU, and the errors that have been counted on them.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::topology::Topology;
use crate::host::PciAddress;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Speed {
    pub gt_per_s: f64,
    pub width: u32,
}

impl Speed {
    /// In each direction, after the line code and before the headers of packets.
    pub fn bytes_per_s(self) -> f64 {
        let code = match self.gt_per_s {
            ..8.0 => 8.0 / 10.0,
            ..64.0 => 128.0 / 130.0,
            _ => 242.0 / 256.0,
        };
        self.gt_per_s * 1e9 * code * f64::from(self.width) / 8.0
    }

    fn is_below(self, other: Self) -> bool {
        self.gt_per_s < other.gt_per_s || self.width < other.width
    }

    fn common(self, other: Self) -> Self {
        Self { gt_per_s: self.gt_per_s.min(other.gt_per_s), width: self.width.min(other.width) }
    }
}

impl fmt::Display for Speed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} GT/s x{}", self.gt_per_s, self.width)
    }
}

/// From a port down to a device or a switch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Link {
    pub device: PciAddress,
    /// `None` for a device that is part of the chipset, or of a virtual machine.
    pub port: Option<PciAddress>,
    pub speed: Speed,
    pub device_can: Speed,
    /// What both of its ends can do.
    pub capability: Speed,
}

impl Link {
    /// The same for all functions of one card.
    pub fn id(&self) -> PciAddress {
        self.port.unwrap_or(self.device)
    }

    pub fn is_downtrained(&self) -> bool {
        self.speed.is_below(self.capability)
    }

    pub fn is_held_back_by_its_slot(&self) -> bool {
        self.capability.is_below(self.device_can)
    }
}

/// Since the boot, over a device and every bridge above it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Errors {
    pub correctable: u64,
    pub uncorrectable: u64,
}

/// A device's way to its CPU.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PciePath {
    pub address: PciAddress,
    /// Upwards, without those that report no speed.
    pub links: Vec<Link>,
    /// `None` where the firmware keeps error reporting to itself.
    pub errors: Option<Errors>,
}

impl PciePath {
    /// `None` if no such device is on the bus.
    pub fn of(topology: &Topology, address: PciAddress) -> Option<Self> {
        let directory = topology.resolve(&format!("bus/pci/devices/{address}"))?;
        let hops: Vec<PciAddress> =
            directory.ancestors().filter_map(|hop| hop.file_name()?.to_str()?.parse().ok()).collect();
        // Inside a switch, the way from one port to the next is no link.
        let links = hops.chunks(2).filter_map(|ends| link(topology, ends[0], ends.get(1).copied())).collect();
        let errors = hops.iter().filter_map(|&hop| errors(topology, hop)).reduce(|below, above| Errors {
            correctable: below.correctable + above.correctable,
            uncorrectable: below.uncorrectable + above.uncorrectable,
        });
        Some(Self { address, links, errors })
    }

    pub fn own_link(&self) -> Option<&Link> {
        self.links.first().filter(|link| link.device == self.address)
    }

    /// That of its narrowest link.
    pub fn bytes_per_s(&self) -> Option<f64> {
        self.links.iter().map(|link| link.speed.bytes_per_s()).reduce(f64::min)
    }
}

fn speed(topology: &Topology, address: PciAddress, which: &str) -> Option<Speed> {
    let read = |what| topology.read(&format!("bus/pci/devices/{address}/{which}_link_{what}"));
    let gt_per_s = read("speed")?.split(' ').next()?.parse().ok().filter(|&rate: &f64| rate > 0.0)?;
    // Some devices that have no link give all ones.
    Some(Speed { gt_per_s, width: read("width")?.parse().ok().filter(|width| (1..=32).contains(width))? })
}

fn link(topology: &Topology, device: PciAddress, port: Option<PciAddress>) -> Option<Link> {
    let (now, device_can) = (speed(topology, device, "current")?, speed(topology, device, "max")?);
    let port_can = port.and_then(|port| speed(topology, port, "max")).unwrap_or(device_can);
    Some(Link { device, port, speed: now, device_can, capability: device_can.common(port_can) })
}

fn errors(topology: &Topology, address: PciAddress) -> Option<Errors> {
    let total = |kind: &str| {
        let table = topology.read(&format!("bus/pci/devices/{address}/aer_dev_{kind}"))?;
        table.lines().find_map(|line| line.strip_prefix("TOTAL_ERR_")?.split(' ').nth(1)?.parse::<u64>().ok())
    };
    Some(Errors { correctable: total("correctable")?, uncorrectable: total("nonfatal")? + total("fatal")? })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::fake::{Board, GEN4_X4, GEN4_X16, GEN5_X4};

    #[test]
    fn a_lane_carries_what_its_generation_s_line_code_leaves() {
        let megabytes = |gt_per_s| (Speed { gt_per_s, width: 1 }.bytes_per_s() / 1e6).round();
        assert_eq!([2.5, 5.0, 8.0, 16.0, 32.0].map(megabytes), [250.0, 500.0, 985.0, 1969.0, 3938.0]);
    }

    #[test]
    fn a_route_has_the_link_of_the_device_and_that_of_its_switch_and_the_errors_of_all() {
        let mut board = Board::new();
        let switch = board.switch(0, GEN4_X16);
        let drive = board.drive_under(&switch, GEN4_X4);
        board.count_errors(drive, 3, 0);
        board.count_errors(switch.address, 4, 1);
        let route = PciePath::of(&board.topology(), drive).unwrap();
        let links: Vec<_> = route.links.iter().map(|link| (link.device, link.speed)).collect();
        assert_eq!(links, [(drive, GEN4_X4), (switch.address, GEN4_X16)]);
        assert_eq!(route.errors, Some(Errors { correctable: 7, uncorrectable: 1 }));
    }

    #[test]
    fn a_slower_slot_is_no_downtraining() {
        let mut board = Board::new();
        let drive = board.drive(0, GEN4_X4);
        board.set_speed(drive, "max", GEN5_X4);
        let verdict = |board: &Board| {
            let link = PciePath::of(&board.topology(), drive).unwrap().links.remove(0);
            (link.is_downtrained(), link.is_held_back_by_its_slot())
        };
        assert_eq!(verdict(&board), (false, true));
        board.set_speed(drive, "current", Speed { width: 2, ..GEN4_X4 });
        assert_eq!(verdict(&board), (true, true));
    }
}
