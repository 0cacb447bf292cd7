//! Which NUMA node each shard belongs on, and which CPU each of its workers gets.

use std::collections::{BTreeMap, BTreeSet};

use super::error::{Cause, NodeError};
use crate::config::{Config, ShardConfig};
use nvmerail_device::DriveName;
use nvmerail_proto::config::{Address, ConfigError, Scheme};
use nvmerail_sys::host::cpu;
use nvmerail_sys::host::nic::Interface;
use nvmerail_sys::host::topology::{Attachment, Cpu, Topology};

/// One shard, as far as it matters for where it runs.
pub(super) struct ShardDevices<'a> {
    pub number: usize,
    pub config: &'a ShardConfig,
    /// Each with its name. RDMA NICs come first.
    pub nics: Vec<(String, Attachment)>,
    pub drives: Vec<(String, Attachment)>,
}

/// Where one shard runs.
#[derive(Debug, PartialEq, Eq)]
pub struct Placement {
    /// That of its NIC, or else of most of its drives.
    pub numa_node: Option<usize>,
    /// One for each worker.
    pub cpus: Vec<Cpu>,
}

impl Placement {
    pub fn arena_node(&self, cpu: &Cpu) -> Option<usize> {
        self.numa_node.or(cpu.numa_node)
    }

    pub fn arena_nodes(&self) -> impl Iterator<Item = Option<usize>> {
        self.cpus.iter().map(|cpu| self.arena_node(cpu))
    }
}

/// Where a start would put each shard, given where its drives are.
pub fn placements(
    config: &Config,
    (topology, allowed): (&Topology, &[usize]),
    drives: Vec<Vec<(DriveName, Attachment)>>,
    notes: &mut Vec<String>,
) -> Result<Vec<Placement>, NodeError> {
    let shards = config.shards.iter().enumerate().zip(drives);
    let shards: Vec<_> = shards
        .map(|((number, shard), drives)| ShardDevices::new(number, shard, &shard.listen, drives))
        .collect();
    Ok(place(topology, allowed, &shards, notes)?)
}

/// The NUMA node that a start would bind each worker's arena to.
pub fn arena_places(
    config: &Config,
    drives: Vec<Vec<(DriveName, Attachment)>>,
    notes: &mut Vec<String>,
) -> Result<Vec<Option<usize>>, NodeError> {
    let allowed = cpu::allowed().map_err(Cause::Thread)?;
    let placements = placements(config, (&Topology::of_this_machine(), &allowed), drives, notes)?;
    Ok(placements.iter().flat_map(Placement::arena_nodes).collect())
}

/// The NICs that carry a shard's data. A wildcard address names none.
pub fn carriers(listen: &[Address]) -> Vec<Interface> {
    // Beside RDMA, TCP is often on a management NIC, whose place does not matter.
    let has_rdma = listen.iter().any(|address| address.scheme() == Scheme::Rdma);
    let carriers = listen.iter().filter(|address| !has_rdma || address.scheme() == Scheme::Rdma);
    let mut nics: Vec<_> = carriers.filter_map(|address| Interface::with_address(address.ip()?)).collect();
    nics.dedup_by(|a, b| a.name == b.name);
    nics
}

impl<'a> ShardDevices<'a> {
    /// `listen` has the addresses that it really got.
    pub fn new(
        number: usize,
        config: &'a ShardConfig,
        listen: &[Address],
        drives: Vec<(DriveName, Attachment)>,
    ) -> Self {
        let (nics, drives) = (carriers(listen).into_iter(), drives.into_iter());
        Self {
            number,
            config,
            nics: nics.map(|nic| (format!("NIC {}", nic.name), Attachment::Interface(nic.name))).collect(),
            drives: drives.map(|(name, attachment)| (format!("drive {name}"), attachment)).collect(),
        }
    }

    fn numa_node(&self, topology: &Topology, notes: &mut Vec<String>) -> Option<usize> {
        let mut found: BTreeMap<usize, Vec<&str>> = BTreeMap::new();
        for (name, attachment) in self.nics.iter().chain(&self.drives) {
            for node in topology.numa_nodes(attachment) {
                found.entry(node).or_default().push(name);
            }
        }
        if found.len() > 1 {
            let places = found.iter().map(|(node, names)| format!("{} on node {node}", names.join(", ")));
            notes.push(format!(
                "shard {} is split across NUMA nodes ({}); give each shard the NIC and drives of one",
                self.number,
                places.collect::<Vec<_>>().join("; ")
            ));
        }
        let of_nic = self.nics.iter().map(|(_, nic)| topology.numa_nodes(nic)).find(|nodes| nodes.len() == 1);
        let of_most = || found.iter().rev().max_by_key(|(_, names)| names.len()).map(|(node, _)| *node);
        of_nic.and_then(|nodes| nodes.first().copied()).or_else(of_most)
    }
}

/// A CPU that no worker has for each worker's SQPOLL thread, on the worker's NUMA node where there is one.
pub(super) fn place_pollers(
    topology: &Topology,
    allowed: &[usize],
    placements: &[Placement],
) -> Result<Vec<Vec<usize>>, ConfigError> {
    let workers: Vec<_> = placements.iter().flat_map(|placement| &placement.cpus).map(|cpu| cpu.id).collect();
    let mut spare: Vec<_> =
        allowed.iter().filter(|id| !workers.contains(id)).map(|&id| topology.cpu(id)).collect();
    if spare.len() < workers.len() {
        let problem = format!(
            "needs a second CPU for each worker, {} in all, and there are {}; use fewer workers, or turn it off",
            2 * workers.len(),
            allowed.len()
        );
        return Err(ConfigError::setting("uring.sqpoll", problem));
    }
    let mut beside = |worker: &Cpu| {
        let near = spare.iter().rposition(|cpu| cpu.numa_node == worker.numa_node);
        spare.remove(near.unwrap_or(0)).id
    };
    Ok(placements.iter().map(|placement| placement.cpus.iter().map(&mut beside).collect()).collect())
}

/// Places all shards together, so that none takes a CPU on another's NUMA node that the other needs.
pub(super) fn place(
    topology: &Topology,
    allowed: &[usize],
    shards: &[ShardDevices<'_>],
    notes: &mut Vec<String>,
) -> Result<Vec<Placement>, ConfigError> {
    let mut placements = Vec::new();
    for devices in shards {
        let named = devices.config.cpus.as_deref().unwrap_or_default();
        if let Some(cpu) = named.iter().find(|cpu| !allowed.contains(cpu)) {
            let problem = format!("has CPU {cpu}, which this process may not use; choose from {allowed:?}");
            return Err(ConfigError::setting("cpus", problem));
        }
        let cpus = named.iter().map(|&id| topology.cpu(id)).collect();
        placements.push(Placement { numa_node: devices.numa_node(topology, notes), cpus });
    }
    let mut pool = CpuPool::new(topology, allowed, placements.iter().flat_map(|placement| &placement.cpus));
    let homes = home_nodes(&pool, shards, &placements);

    // Shards take turns, and none leaves its NUMA node until all have had what theirs can give.
    for stays_home in [true, false] {
        for _ in 0..shards.iter().map(|devices| devices.config.worker_count()).max().unwrap_or(0) {
            for ((devices, placement), &home) in shards.iter().zip(&mut placements).zip(&homes) {
                if placement.cpus.len() < devices.config.worker_count() {
                    placement.cpus.extend(pool.take(home, stays_home));
                }
            }
        }
    }
    for ((devices, placement), home) in shards.iter().zip(&placements).zip(homes) {
        warn_of_remote_cpus(devices, placement, home, notes);
    }
    pool.warn_of_sharing(notes);
    Ok(placements)
}

/// The NUMA node for each shard's workers. A shard with no place of its own takes the emptiest.
fn home_nodes(pool: &CpuPool, shards: &[ShardDevices<'_>], placements: &[Placement]) -> Vec<Option<usize>> {
    let mut free_cpus: BTreeMap<Option<usize>, usize> = BTreeMap::new();
    pool.cpus.iter().for_each(|(cpu, _)| *free_cpus.entry(cpu.numa_node).or_default() += 1);
    let claim = |free_cpus: &mut BTreeMap<_, usize>, node, devices: &ShardDevices<'_>| {
        free_cpus.entry(node).and_modify(|left| *left = left.saturating_sub(devices.config.worker_count()));
        node
    };
    let settled = shards.iter().zip(placements).map(|(devices, placement)| {
        let node = placement.numa_node.or_else(|| placement.cpus.first()?.numa_node)?;
        claim(&mut free_cpus, Some(node), devices)
    });
    let settled: Vec<_> = settled.collect();
    let home = |(devices, settled): (_, Option<usize>)| {
        let emptiest = *free_cpus.iter().rev().max_by_key(|(_, left)| **left)?.0;
        settled.or_else(|| claim(&mut free_cpus, emptiest, devices))
    };
    shards.iter().zip(settled).map(home).collect()
}

fn warn_of_remote_cpus(
    devices: &ShardDevices<'_>,
    placement: &Placement,
    home: Option<usize>,
    notes: &mut Vec<String>,
) {
    let remote: BTreeSet<_> =
        placement.cpus.iter().filter(|cpu| cpu.numa_node != home).map(|cpu| cpu.id).collect();
    if let (Some(node), false) = (home, remote.is_empty()) {
        let fix = if devices.config.cpus.is_some() { "choose `cpus` there" } else { "use fewer workers" };
        notes.push(format!(
            "shard {} is split across NUMA nodes: it belongs on node {node}, but has workers on CPUs {:?}; {fix}",
            devices.number,
            Vec::from_iter(remote)
        ));
    }
}

/// The CPUs that the process may use, each with the number of workers on it.
struct CpuPool {
    cpus: Vec<(Cpu, usize)>,
    /// The workers on each core.
    cores: BTreeMap<usize, usize>,
}

impl CpuPool {
    fn new<'a>(topology: &Topology, allowed: &[usize], taken: impl Iterator<Item = &'a Cpu>) -> Self {
        let mut pool =
            Self { cpus: allowed.iter().map(|&id| (topology.cpu(id), 0)).collect(), cores: BTreeMap::new() };
        taken.for_each(|&cpu| pool.occupy(cpu));
        pool
    }

    fn occupy(&mut self, taken: Cpu) {
        self.cpus.iter_mut().filter(|(cpu, _)| *cpu == taken).for_each(|(_, workers)| *workers += 1);
        *self.cores.entry(taken.core).or_default() += 1;
    }

    /// With `stays_home`, only a CPU of `home` that has no worker yet will do.
    fn take(&mut self, home: Option<usize>, stays_home: bool) -> Option<Cpu> {
        // CPU 0 takes most of the kernel's own work, which its hyperthread feels too.
        let drawbacks = |(cpu, workers): &&(Cpu, usize)| {
            let on_core = self.cores.get(&cpu.core).copied().unwrap_or(0);
            (*workers, cpu.numa_node != home, cpu.id == 0, on_core, cpu.core == 0)
        };
        let (best, workers) = *self.cpus.iter().min_by_key(drawbacks)?;
        (!stays_home || (workers == 0 && best.numa_node == home)).then(|| self.occupy(best))?;
        Some(best)
    }

    fn warn_of_sharing(&self, notes: &mut Vec<String>) {
        let ids = |matches: &dyn Fn(Cpu, usize) -> bool| -> Vec<usize> {
            self.cpus.iter().filter(|(cpu, workers)| matches(*cpu, *workers)).map(|(cpu, _)| cpu.id).collect()
        };
        let overloaded = ids(&|_, workers| workers > 1);
        let siblings = ids(&|cpu, workers| workers > 0 && self.cores[&cpu.core] > workers);
        if !overloaded.is_empty() {
            notes.push(format!(
                "some workers share a CPU ({overloaded:?}), which slows them all; use fewer workers"
            ));
        } else if !siblings.is_empty() {
            notes.push(format!(
                "workers share the hyperthreads of a core (CPUs {siblings:?}), which slows each; use fewer workers"
            ));
        }
    }
}

#[cfg(test)]
mod tests;
