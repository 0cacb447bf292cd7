//! From an inventory to a config: one shard for each NUMA node that has free drives.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};

use serde::Serialize;

use super::inventory::{Inventory, Nic};
use crate::ToolError;
use nvmerail_device::DriveName;
use nvmerail_node::TOKEN;
use nvmerail_proto::config::{Address, Backend, Scheme, WhenFull};
use nvmerail_proto::limits::MAX_DRIVES;
use nvmerail_proto::text::one_line;

const FIRST_PORT: u16 = 7400;
const METRICS: &str = "127.0.0.1:7409";
/// A worker for each drive, but no more than it takes to fill the fastest NIC.
const MOST_WORKERS: usize = 8;

#[derive(Default)]
pub struct DiscoverOptions {
    pub takes_drives_with_data: bool,
    pub workers: Option<usize>,
    pub max_keys: Option<u64>,
    pub when_full: WhenFull,
}

#[derive(Serialize)]
pub struct Shard {
    pub numa_node: Option<usize>,
    pub listen: Vec<Address>,
    pub workers: usize,
    pub drives: Vec<DriveName>,
}

/// It displays as the text of `node.toml`.
#[derive(Serialize)]
pub struct Proposal {
    pub backend: Backend,
    pub shards: Vec<Shard>,
    /// What was left out or settled for, and why.
    pub notes: Vec<String>,
    #[serde(skip)]
    when_full: WhenFull,
    #[serde(skip)]
    max_keys: Option<u64>,
}

impl Proposal {
    pub(super) fn for_machine(machine: &Inventory, options: &DiscoverOptions) -> Result<Self, ToolError> {
        if machine.drives.is_empty() {
            let found = if machine.left_out.is_empty() {
                "it has none".to_owned()
            } else {
                machine.left_out.join(". ")
            };
            return Err(ToolError::Wrong(format!(
                "nothing was written, since this machine has no free NVMe drive: {found}. Without --discover, `init` makes drive files"
            )));
        }
        let mut notes = machine.left_out.clone();
        notes.extend(machine.why_not_spdk.iter().map(|why| format!("the backend is not spdk: {why}")));
        let nics = choose_nics(machine, &mut notes);

        // What has no place goes with the first shard.
        let first = machine.drives.iter().filter_map(|drive| drive.numa_node).min();
        let mut shards = Vec::<Shard>::new();
        for numa_node in BTreeSet::from_iter(machine.drives.iter().map(|drive| drive.numa_node.or(first))) {
            let own = machine.drives.iter().filter(|drive| drive.numa_node.or(first) == numa_node);
            let mut drives: Vec<_> = own.map(|drive| drive.name.clone()).collect();
            let beyond = drives.split_off(drives.len().min(MAX_DRIVES));
            notes.extend(beyond.iter().map(|name| format!("drive {name} is one more than a shard takes")));

            let mut near: Vec<_> =
                nics.iter().copied().filter(|nic| nic.numa_node.or(first) == numa_node).collect();
            if near.is_empty() && !nics.is_empty() {
                near.push(nics[shards.len() % nics.len()]);
                notes.push(format!(
                    "shard {} has no NIC on its NUMA node, which costs bandwidth",
                    shards.len()
                ));
            }
            let cores =
                machine.cores.get(&numa_node).copied().unwrap_or_else(|| machine.cores.values().sum());
            // One core stays for the rest of the machine.
            let workers =
                options.workers.unwrap_or(drives.len().min(MOST_WORKERS).min(cores.saturating_sub(1)).max(1));
            shards.push(Shard { numa_node, listen: listen_on(&near, &shards), workers, drives });
        }
        let backend = if machine.why_not_spdk.is_none() { Backend::Spdk } else { Backend::Auto };
        Ok(Self { backend, shards, notes, when_full: options.when_full, max_keys: options.max_keys })
    }
}

/// Beside RDMA NICs, the others are there for management.
fn choose_nics<'a>(machine: &'a Inventory, notes: &mut Vec<String>) -> Vec<&'a Nic> {
    let has_rdma = machine.nics.iter().any(|nic| nic.has_rdma);
    let note = match (machine.nics.is_empty(), has_rdma) {
        (true, _) => Some("no NIC is up and has an address, so only this machine can reach the node"),
        (_, false) => Some("no RDMA NIC is up and has an address, so the node serves TCP alone"),
        _ if !nvmerail_server::HAS_RDMA => {
            Some("this build lacks the `rdma` feature, so the node serves TCP alone")
        }
        _ => None,
    };
    notes.extend(note.map(str::to_owned));
    machine.nics.iter().filter(|nic| nic.has_rdma == has_rdma).collect()
}

/// Loopback comes last, and lets the commands on this machine do without `--server`.
fn listen_on(nics: &[&Nic], earlier: &[Shard]) -> Vec<Address> {
    let on_free_port = |scheme, host: IpAddr| {
        let mut addresses = (FIRST_PORT..).map(|port| Address::new(scheme, (host, port).into()));
        addresses.find(|address| earlier.iter().all(|shard| !shard.listen.contains(address)))
    };
    let rdma = nics
        .iter()
        .filter(|nic| nic.has_rdma && nvmerail_server::HAS_RDMA)
        .map(|nic| (Scheme::Rdma, nic.address));
    let tcp = nics.iter().map(|nic| (Scheme::Tcp, nic.address));
    let loopback =
        (earlier.is_empty() || nics.is_empty()).then_some((Scheme::Tcp, Ipv4Addr::LOCALHOST.into()));
    rdma.chain(tcp).chain(loopback).filter_map(|(scheme, host)| on_free_port(scheme, host)).collect()
}

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn list(f: &mut fmt::Formatter<'_>, key: &str, items: &[impl fmt::Display]) -> fmt::Result {
            writeln!(f, "{key} = [")?;
            items.iter().try_for_each(|item| writeln!(f, "    \"{item}\","))?;
            writeln!(f, "]")
        }
        writeln!(f, "# Proposed by `nvmerail init --discover`. Relative paths start from this file.")?;
        self.notes.iter().try_for_each(|note| writeln!(f, "# Note: {}", one_line(note)))?;
        writeln!(f, "backend = \"{}\"\ntoken_file = \"{TOKEN}\"", self.backend)?;
        writeln!(f, "when_full = \"{}\"\nmetrics = \"{METRICS}\"", self.when_full)?;
        writeln!(f, "\n[memory]\npages = \"auto\"\nper_worker = \"128MiB\"")?;
        for Shard { numa_node, listen, workers, drives } in &self.shards {
            writeln!(f)?;
            numa_node.iter().try_for_each(|node| writeln!(f, "# NUMA node {node}"))?;
            writeln!(f, "[[shard]]\nworkers = {workers}")?;
            self.max_keys.iter().try_for_each(|keys| writeln!(f, "max_keys = {keys}"))?;
            list(f, "listen", listen)?;
            list(f, "drives", drives)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::super::inventory::FreeDrive;
    use super::*;
    use nvmerail_node::config::Config;

    /// Takes the NUMA node of each drive, and of each NIC with whether it has RDMA.
    fn machine(drives: &[usize], nics: &[(usize, bool)]) -> Inventory {
        let drive = |(index, &node): (u8, &usize)| FreeDrive {
            name: format!("serial:S{index}").parse().unwrap(),
            address: format!("{index:02x}:00.0").parse().unwrap(),
            numa_node: Some(node),
        };
        let nic = |(index, &(node, has_rdma))| Nic {
            address: [192, 0, 2, index].into(),
            numa_node: Some(node),
            has_rdma,
        };
        Inventory {
            drives: (0..).zip(drives).map(drive).collect(),
            nics: (1..).zip(nics).map(nic).collect(),
            cores: [(Some(0), 16), (Some(1), 3)].into(),
            left_out: vec!["a note\nthat = \"is no key\"".to_owned()],
            ..Inventory::default()
        }
    }

    /// Each shard's drives, workers and TCP addresses, as the text reads back.
    fn shape(machine: &Inventory) -> Vec<(usize, usize, String)> {
        let text = Proposal::for_machine(machine, &DiscoverOptions::default()).unwrap().to_string();
        let shard = |shard: &nvmerail_node::config::ShardConfig| {
            let tcp = shard.listen.iter().filter(|address| address.scheme() == Scheme::Tcp);
            let hosts: Vec<_> = tcp.map(|address| format!("{}:{}", address.host(), address.port())).collect();
            (shard.drives.len(), shard.worker_count(), hosts.join(" "))
        };
        Config::parse(&text, "node.toml").unwrap().shards.iter().map(shard).collect()
    }

    #[test]
    fn each_numa_node_with_drives_gets_a_shard_on_its_own_rdma_nic_and_keeps_a_core_free() {
        let shards = shape(&machine(&[1, 0, 1, 0, 1, 0], &[(0, false), (1, true), (0, true)]));
        assert_eq!(
            shards,
            [(3, 3, "192.0.2.3:7400 127.0.0.1:7400".to_owned()), (3, 2, "192.0.2.2:7400".to_owned())]
        );
    }

    #[test]
    fn shards_without_a_nic_of_their_own_take_the_next_port_of_another_or_of_loopback() {
        assert_eq!(shape(&machine(&[0, 1], &[(0, false)]))[1].2, "192.0.2.1:7401");
        assert_eq!(shape(&machine(&[0, 1], &[]))[1].2, "127.0.0.1:7401");
    }

    #[test]
    fn with_no_free_drive_it_says_why_each_was_left_out() {
        let said =
            Proposal::for_machine(&machine(&[], &[]), &DiscoverOptions::default()).err().unwrap().to_string();
        assert!(said.contains("no free NVMe drive: a note"), "{said}");
    }
}
