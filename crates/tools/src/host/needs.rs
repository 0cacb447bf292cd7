//! What a config needs of the machine: which controllers under which driver, and how many hugepages where.

use std::collections::{BTreeMap, BTreeSet};

use super::record::Record;
use crate::system::binding::{KERNEL, USERSPACE};
use nvmerail_device::{self as device, DriveName};
use nvmerail_node::config::Config;
use nvmerail_node::{self as node, NodeError};
use nvmerail_proto::config::{Backend, Pages};
use nvmerail_sys::host::hugepages::Pool;
use nvmerail_sys::host::nvme::{self, Controller};
use nvmerail_sys::host::topology::Attachment;
use nvmerail_sys::memory::{HUGE_1G, HUGE_2M};

/// For SPDK itself, on each NUMA node that has a worker.
pub const SPDK_BYTES: u64 = 128 << 20;

pub struct Needs {
    pub driver: &'static str,
    /// Each once, with the first name that the config has for it.
    pub controllers: Vec<(DriveName, Controller)>,
    pub pages: BTreeMap<Pool, u64>,
}

impl Needs {
    pub fn of(config: &Config, record: &Record, notes: &mut Vec<String>) -> Result<Self, NodeError> {
        let driver = choose_driver(config, notes);
        let (mut controllers, mut attachments) = (Vec::<(_, Controller)>::new(), Vec::new());
        for shard in &config.shards {
            let mut found = Vec::new();
            for name in &shard.drives {
                if let DriveName::Path(path) = name {
                    found.extend(
                        device::identity(path).map(|(device, _)| (name.clone(), Attachment::Block(device))),
                    );
                } else if let Some(controller) = find(name, record, notes) {
                    found.push((name.clone(), Attachment::Pci(controller.address)));
                    if controllers.iter().all(|(_, other)| other.address != controller.address) {
                        controllers.push((name.clone(), controller));
                    }
                }
            }
            attachments.push(found);
        }
        let arenas = node::arena_places(config, attachments, notes)?;
        let spdk_drives = if driver == USERSPACE { controllers.len() } else { 0 };
        Ok(Self { driver, controllers, pages: pages(config, &arenas, spdk_drives) })
    }
}

fn choose_driver(config: &Config, notes: &mut Vec<String>) -> &'static str {
    match (config.backend == Backend::Spdk).then(|| device::probe_shim(&config.spdk)) {
        Some(Ok(_)) => USERSPACE,
        Some(Err(error)) => {
            notes.push(format!("the drives get the kernel's driver, and the node will not start: {error}"));
            KERNEL
        }
        None => KERNEL,
    }
}

/// One that is missing is no error, since the node would start without it.
pub fn find(name: &DriveName, record: &Record, notes: &mut Vec<String>) -> Option<Controller> {
    let (found, advice) = match name {
        DriveName::Pci { address, .. } => (Controller::at(*address), "put it back, or correct `drives`"),
        DriveName::Serial { serial, .. } => {
            let serial_of = |controller: &Controller| {
                let moved = record.controllers.iter().find(|moved| moved.address == controller.address);
                controller.serial().or_else(|| moved?.serial.clone())
            };
            let found =
                nvme::controllers().into_iter().find(|found| serial_of(found).as_ref() == Some(serial));
            (found, "if something else has taken it from the kernel's driver, name it by pci:")
        }
        _ => return None,
    };
    if found.is_none() {
        notes.push(format!("drive {name} was not found, and is left alone; {advice}"));
    }
    found
}

/// `arenas` has the NUMA node of each worker's.
pub fn pages(config: &Config, arenas: &[Option<usize>], spdk_drives: usize) -> BTreeMap<Pool, u64> {
    let mut pages = BTreeMap::new();
    let mut claim = |page_bytes: usize, numa_node, bytes: u64| {
        *pages.entry(Pool { page_bytes, numa_node }).or_default() += bytes.div_ceil(page_bytes as u64);
    };
    // Pages of 1 GiB are seldom to be had once the machine runs, so `auto` does not ask for them.
    let page_bytes = match config.memory.pages {
        Pages::Huge1G => Some(HUGE_1G),
        Pages::Auto | Pages::Huge2M => Some(HUGE_2M),
        _ => None,
    };
    if let Some(page_bytes) = page_bytes {
        arenas.iter().for_each(|&node| claim(page_bytes, node, config.memory.per_worker));
    }
    if spdk_drives > 0 {
        // A page for each drive covers its recovery, and another each worker's queue pair to it.
        let per_drive = (spdk_drives * HUGE_2M) as u64;
        BTreeSet::from_iter(arenas)
            .into_iter()
            .for_each(|&node| claim(HUGE_2M, node, SPDK_BYTES + per_drive));
        arenas.iter().for_each(|&node| claim(HUGE_2M, node, per_drive));
    }
    pages
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claims(memory: &str, spdk_drives: usize) -> Vec<(usize, usize, u64)> {
        let config =
            Config::parse(&format!("memory = {{ {memory} }}\n[[shard]]\ndrives = ['d']"), "n.toml").unwrap();
        let pages = pages(&config, &[Some(1), Some(1), Some(0)], spdk_drives).into_iter();
        pages.map(|(pool, pages)| (pool.page_bytes >> 20, pool.numa_node.unwrap(), pages)).collect()
    }

    #[test]
    fn each_arena_is_rounded_up_on_its_own_node_and_spdk_gets_small_hugepages_beside_it() {
        assert_eq!(claims("per_worker = '5MiB'", 0), [(2, 0, 3), (2, 1, 6)]);
        assert_eq!(claims("pages = '1g'", 3), [(2, 0, 70), (2, 1, 73), (1024, 0, 1), (1024, 1, 2)]);
        assert_eq!(claims("pages = 'thp'", 0), []);
    }
}
