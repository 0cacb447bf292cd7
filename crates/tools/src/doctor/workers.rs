//! The checks of where the workers run, and of their memory.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use itertools::Itertools;

use super::check::{Check, Finding, conclude, seen};
use super::survey::{Shard, Survey};
use crate::host::hugepages_for;
use nvmerail_node::config::Config;
use nvmerail_proto::config::Pages;
use nvmerail_proto::text::{Size, count, shell_word};
use nvmerail_sys::host::hugepages::Pool;
use nvmerail_sys::host::topology::Cpu;

const NO_WORKERS: &str = "only a config has workers; give one with -c";

pub fn checks(survey: &Survey<'_>) -> Vec<Check> {
    [numa, hugepages, cpu_0, hyperthreads, governor, quota].iter().flat_map(|check| check(survey)).collect()
}

fn workers(survey: &Survey<'_>) -> Vec<Cpu> {
    survey.shards.iter().flat_map(|shard| shard.cpus.clone()).collect()
}

fn numa(survey: &Survey<'_>) -> Vec<Check> {
    let has_nics = survey.shards.iter().any(|shard| !shard.ports.is_empty());
    let finding = |shard: &Shard| {
        let home = shard.numa_node?;
        let drives = shard.drives.iter().map(|drive| (format!("drive {}", drive.name), drive.numa_node));
        let ports = shard.ports.iter().map(|port| (format!("NIC {}", port.name), port.numa_node));
        let cpus = shard.cpus.iter().map(|cpu| (format!("the worker on CPU {}", cpu.id), cpu.numa_node));
        let stray = |(name, node): (String, Option<usize>)| {
            Some(format!("{name} is on node {}", node.filter(|&node| node != home)?))
        };
        let strays: Vec<_> = drives.chain(ports).chain(cpus).filter_map(stray).collect();
        if !strays.is_empty() {
            let found =
                format!("shard {} belongs on NUMA node {home}, but {}", shard.number, strays.join(", and "));
            let change = format!("give shard {} only drives, NICs and `cpus` of node {home}", shard.number);
            return Some(Finding::fail(found, survey.edit_config(&change)));
        }
        let found = format!(
            "NUMA node {home} has {} and no NIC, so their data crosses between sockets",
            count(shard.drives.len(), "drive")
        );
        let fix =
            format!("dmidecode -t slot  # put a NIC in a slot of node {home}, or the drives beside a NIC");
        (survey.config.is_none() && has_nics && shard.ports.is_empty()).then(|| Finding::warn(found, fix))
    };
    let nodes: BTreeSet<_> =
        survey.process.cpus.iter().map(|&id| survey.topology.cpu(id).numa_node).collect();
    let is_known = nodes.len() == 1 || survey.shards.iter().any(|shard| shard.numa_node.is_some());
    let well = seen(
        is_known,
        "no shard is split across NUMA nodes",
        "the firmware does not say where the devices are",
    );
    conclude("numa", survey.shards.iter().filter_map(finding), well)
}

/// With no config, those of one worker beside each shard.
fn wanted_pages(survey: &Survey<'_>) -> BTreeMap<Pool, u64> {
    let Some(config) = survey.config else {
        let nodes: Vec<_> = survey.shards.iter().map(|shard| shard.numa_node).collect();
        return hugepages_for(&Config::default(), if nodes.is_empty() { &[None] } else { &nodes }, 0);
    };
    let arenas =
        survey.shards.iter().flat_map(|shard| shard.cpus.iter().map(|cpu| shard.numa_node.or(cpu.numa_node)));
    let on_pci = survey.drives().iter().filter(|drive| drive.is_nvme && survey.wants_spdk()).count();
    hugepages_for(config, &arenas.collect::<Vec<_>>(), on_pci)
}

fn hugepages(survey: &Survey<'_>) -> Vec<Check> {
    let pages = survey.config.map_or(Pages::Auto, |config| config.memory.pages);
    let total = |pool: Pool| pool.total_in(survey.topology).unwrap_or(0);
    let wanted = wanted_pages(survey);
    let short = wanted.iter().filter(|(pool, wanted)| total(**pool) < **wanted).map(|(&pool, needed)| {
        let place = pool.numa_node.map_or("the machine".to_owned(), |node| format!("NUMA node {node}"));
        let (has, size) = (total(pool), Size::of(pool.page_bytes));
        let spare_elsewhere = survey
            .numa_nodes()
            .into_iter()
            .map(|node| Pool { numa_node: Some(node), ..pool })
            .filter(|&other| {
                pool.numa_node.is_some() && total(other) > wanted.get(&other).copied().unwrap_or(0)
            })
            .map(|other| format!("; node {} has {}", other.numa_node.unwrap_or(0), total(other)));
        let found = format!(
            "{place} has {has} hugepages of {size} and needs {needed}{}",
            spare_elsewhere.collect::<String>()
        );
        let fix = match survey.config {
            Some(_) => format!("nvmerail host setup -c {}", survey.config_file()),
            None => format!("echo {needed} >{}  # that many for each worker", pool.setting()),
        };
        Finding::warn(found, fix).fails_if(pages != Pages::Auto || survey.wants_spdk())
    });
    let chosen = matches!(pages, Pages::Small | Pages::Transparent).then(|| {
        let found = format!("the config puts the arenas on {}", pages.describe());
        Finding::warn(found, survey.edit_config("set memory.pages = \"auto\"")).fails_if(survey.wants_spdk())
    });
    let bytes = wanted.keys().map(|&pool| total(pool) * pool.page_bytes as u64).sum();
    let otherwise = Ok(format!("{} are reserved where the workers need them", Size(bytes)));
    conclude("hugepages", short.chain(chosen), otherwise)
}

fn cpu_0(survey: &Survey<'_>) -> Vec<Check> {
    let finding = workers(survey).iter().any(|cpu| cpu.id == 0).then(|| {
        let found = "a worker is on CPU 0, which takes most of the kernel's own work".to_owned();
        Finding::warn(found, survey.edit_config("leave 0 out of `cpus`, or lower `workers`"))
    });
    conclude("worker_on_cpu_0", finding, seen(survey.config.is_some(), "no worker is on CPU 0", NO_WORKERS))
}

fn hyperthreads(survey: &Survey<'_>) -> Vec<Check> {
    let mut cores = BTreeMap::<_, Vec<_>>::new();
    workers(survey).iter().for_each(|cpu| cores.entry(cpu.core).or_default().push(cpu.id));
    let crowded: Vec<_> =
        cores.values().filter(|cpus| cpus.len() > 1).map(|cpus| format!("{cpus:?}")).collect();
    let finding = (!crowded.is_empty()).then(|| {
        let found = format!("the workers on CPUs {} share a core", crowded.join(" and "));
        Finding::warn(
            found,
            survey.edit_config("name one CPU of each core in `cpus` (see lscpu -e), or lower `workers`"),
        )
    });
    let otherwise = seen(survey.config.is_some(), "each worker has a core of its own", NO_WORKERS);
    conclude("hyperthreads", finding, otherwise)
}

fn governor(survey: &Survey<'_>) -> Vec<Check> {
    let own = workers(survey).into_iter().map(|cpu| cpu.id).collect();
    let cpus: Vec<_> = if survey.config.is_some() { own } else { survey.process.cpus.clone() };
    let read = |id| survey.topology.read(&format!("devices/system/cpu/cpu{id}/cpufreq/scaling_governor"));
    let governors = BTreeMap::from_iter(cpus.iter().filter_map(read).counts());
    let findings = governors.iter().filter(|(name, _)| *name != "performance").map(|(name, &cpus)| {
        let fix = "echo performance | tee /sys/devices/system/cpu/cpu*/cpufreq/scaling_governor".to_owned();
        Finding::warn(format!("the governor of {} is {name}", count(cpus, "CPU")), fix)
    });
    let otherwise =
        seen(!governors.is_empty(), "performance", "the kernel does not set this CPU's frequency");
    conclude("governor", findings, otherwise)
}

/// A quota on any cgroup above this one counts too.
fn quota(survey: &Survey<'_>) -> Vec<Check> {
    let (mut findings, mut has_cgroups) = (Vec::new(), false);
    let wanted = if survey.config.is_some() { workers(survey).len() } else { survey.process.cpus.len() };
    for group in Path::new(&survey.process.cgroup).ancestors().map(|group| group.to_string_lossy()) {
        let (unified, old) = (
            format!("fs/cgroup{}", group.trim_end_matches('/')),
            format!("fs/cgroup/cpu{}", group.trim_end_matches('/')),
        );
        let read = |folder: &str, file: &str| survey.topology.read(&format!("{folder}/{file}"));
        has_cgroups |= survey.topology.resolve(&unified).is_some();
        let limit =
            read(&unified, "cpu.max").map(|both| (both, "max", format!("{unified}/cpu.max"))).or_else(|| {
                let both =
                    format!("{} {}", read(&old, "cpu.cfs_quota_us")?, read(&old, "cpu.cfs_period_us")?);
                Some((both, "-1", format!("{old}/cpu.cfs_quota_us")))
            });
        findings.extend(limit.and_then(|(both, none, file)| {
            let (quota, period) = both.split_once(' ')?;
            let cpus = quota.parse::<u64>().ok()? as f64 / period.parse::<f64>().ok()?;
            let found = format!(
                "cgroup {group} has a quota of {cpus:.2} CPUs, and stops all workers when it runs out"
            );
            let fix = format!(
                "echo {none} >{}  # or drop CPUQuota=, or the container's limit",
                shell_word(&format!("/sys/{file}"))
            );
            Some(Finding::warn(found, fix).fails_if(survey.config.is_some() && cpus < wanted as f64))
        }));
    }
    let otherwise = seen(has_cgroups, "this process's cgroup has none", "no cgroup file system is mounted");
    conclude("cpu_quota", findings, otherwise)
}
