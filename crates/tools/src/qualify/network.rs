//! Measuring a running node, shard by shard: first from its memory alone, then from its drives.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::profile::Profile;
use super::report::{Checkpoint, Report, ShardRecord, Stage};
use super::scheduler::trial_time;
use crate::ToolError;
use crate::bench::{self, Mix, Outcome, Recipe, Remote, SATURATED, WorkingSet, Workload};
use nvmerail_client::{Client, Options, RdmaStatus, ShardStatus};
use nvmerail_proto::config::{Address, Scheme};
use nvmerail_proto::limits::CHUNK;
use nvmerail_proto::stats::CLIENT_FAILED_COMPLETIONS;
use nvmerail_sys::host::ceiling::{Ceiling, Hardware, Source};
use nvmerail_sys::host::cpu;
use nvmerail_sys::host::nic::Interface;
use nvmerail_sys::host::port::{Port, growth};
use nvmerail_sys::host::topology::Topology;

pub struct Server {
    url: String,
    is_rdma: bool,
    options: Options,
    nics: Vec<String>,
    interrupted: Arc<AtomicBool>,
    /// The numbers of those that have slots.
    pub shards: Vec<usize>,
}

/// One shard, while it is measured.
struct ShardTest<'a> {
    server: &'a Server,
    profile: &'a Profile,
    shard: usize,
    control: Client,
    record: &'a mut ShardRecord,
}

impl Server {
    /// Fails now, and not after the drives' hours, if the node cannot be qualified.
    pub fn reach(
        url: &Address,
        options: Options,
        nics: Vec<String>,
        interrupted: Arc<AtomicBool>,
    ) -> Result<Self, ToolError> {
        let is_rdma = url.scheme() == Scheme::Rdma;
        let mut server =
            Self { url: url.to_string(), is_rdma, options, nics, interrupted, shards: Vec::new() };
        let mut client = server.connect()?;
        server.shards =
            client.map().members().filter(|&shard| client.map().tag_for(shard).is_some()).collect();
        if server.shards.is_empty() {
            return Err(ToolError::failed("no shard has a slot yet; run `nvmerail cluster rebalance` first"));
        }
        server.shards.iter().try_for_each(|&shard| client.hardware(shard).map(drop))?;
        Ok(server)
    }

    fn connect(&self) -> Result<Client, ToolError> {
        Ok(Client::connect_with(&self.url, self.options.clone().single_connection())?)
    }

    pub fn add_to(&self, report: &mut Report) {
        report.server = Some(self.url.clone());
        report.shards = self
            .shards
            .iter()
            .map(|shard| ShardRecord { name: format!("shard {shard}"), ..ShardRecord::default() })
            .collect();
    }

    pub fn qualify(
        &self,
        profile: &Profile,
        report: &mut Report,
        checkpoint: Checkpoint<'_>,
    ) -> Result<(), ToolError> {
        for (place, &shard) in self.shards.iter().enumerate() {
            let record = &mut report.shards[place];
            ShardTest { server: self, profile, shard, control: self.connect()?, record }.run()?;
            checkpoint(report);
        }
        Ok(())
    }
}

impl ShardTest<'_> {
    fn run(&mut self) -> Result<(), ToolError> {
        let Hardware { ports, drives } = self.control.hardware(self.shard)?;
        (self.record.node_ports, self.record.client_ports) = (ports, self.client_ports()?);
        let of = |ports: &[Port], end: &str| {
            let ceiling = Ceiling::of(&ports.iter().map(Source::port).collect::<Vec<_>>())?;
            Some(Ceiling { set_by: format!("{} of the {end}", ceiling.set_by), ..ceiling })
        };
        let given = self.profile.network.gbit_per_s.as_ref().map(|rate| Ceiling {
            bytes_per_s: rate.amount,
            set_by: format!("the profile's rate of {rate}"),
        });
        self.record.port_rate = Ceiling::lowest([
            of(&self.record.node_ports, "node"),
            of(&self.record.client_ports, "client"),
            given,
        ]);
        self.record.ceiling = Ceiling::lowest([self.record.port_rate.clone(), drives])
            .filter(|_| self.record.port_rate.is_some());
        let (at_node, at_client) = (self.status()?.rdma, CLIENT_FAILED_COMPLETIONS.read());
        let measured = self.measure_both_stages();
        // The client's own come first, since the node may be out of reach by now.
        if self.server.is_rdma {
            self.record.note_rdma_errors("client", at_client, CLIENT_FAILED_COMPLETIONS.read());
        }
        let counted = self.count_port_errors().and_then(|()| self.count_node_rdma_errors(at_node));
        ToolError::both(measured, counted)
    }

    fn count_node_rdma_errors(&mut self, before: Option<RdmaStatus>) -> Result<(), ToolError> {
        if let Some((before, after)) = before.zip(self.status()?.rdma).filter(|_| self.server.is_rdma) {
            self.record.note_rdma_errors("node", before.failed_completions, after.failed_completions);
        }
        Ok(())
    }

    fn client_ports(&self) -> Result<Vec<Port>, ToolError> {
        let mut interfaces = self.server.options.interfaces()?;
        if interfaces.is_empty() {
            let addresses = self.control.addresses_of(self.shard);
            interfaces.extend(
                addresses.iter().filter_map(|address| Interface::towards(address.host(), address.port())),
            );
            interfaces.dedup_by(|a, b| a.name == b.name);
        }
        Ok(interfaces.iter().map(|nic| Port::of(&Topology::of_this_machine(), &nic.name)).collect())
    }

    fn count_port_errors(&mut self) -> Result<(), ToolError> {
        let (of_node, of_client) = (self.control.hardware(self.shard)?.ports, self.client_ports()?);
        let ShardRecord { node_ports, client_ports, port_errors, port_congestion, .. } = &mut *self.record;
        for (end, before, after) in [("node", node_ports, of_node), ("client", client_ports, of_client)] {
            for (before, after) in before.iter().zip(after).filter(|(before, _)| !before.errors.is_empty()) {
                let name = format!("the {end}'s {}", before.name);
                port_errors.insert(name.clone(), growth(&before.errors, &after.errors));
                port_congestion.insert(name, growth(&before.congestion, &after.congestion));
            }
        }
        Ok(())
    }

    fn measure_both_stages(&mut self) -> Result<(), ToolError> {
        let most_keys = (self.profile.network.working_set / CHUNK as u64).max(1);
        let keys = bench::default_keys([&self.status()?].into_iter(), 0, CHUNK).min(most_keys);
        let recipe = Recipe::new(CHUNK, keys, Vec::from_iter(self.control.map().tag_for(self.shard)));
        let mut set = WorkingSet::new(&recipe, &self.server.interrupted);
        self.record.from_memory =
            Some(self.measure(&WorkingSet::new(&recipe, &self.server.interrupted).in_memory())?);
        let mut remote = self.remote(1)?;
        let measured = set
            .store(&mut remote)
            .and_then(|()| self.measure(&set))
            .map(|stage| self.record.from_drives = Some(stage));
        ToolError::both(measured, set.remove(&mut remote, set.reached()))
    }

    fn remote(&self, threads: usize) -> Result<Remote, ToolError> {
        Remote::connect(&self.server.url, &self.server.options, &self.server.nics, threads)
    }

    fn status(&mut self) -> Result<ShardStatus, ToolError> {
        let mut shards = self.control.status_through(Some(self.shard))?.shards.into_iter();
        shards
            .find(|shard| shard.number == self.shard)
            .ok_or_else(|| ToolError::Wrong(format!("the node does not report on shard {}", self.shard)))
    }

    /// Adds threads until the client is not the limit.
    fn measure(&mut self, set: &WorkingSet) -> Result<Stage, ToolError> {
        let (depth, time) = (self.profile.network.depth, self.profile.time);
        let most = cpu::allowed().map_or(1, |cpus| cpus.len()).min(depth);
        let mut threads = self.server.nics.len().clamp(1, most);
        while threads < most && self.load(set, threads, trial_time(time))?.client_busy_share >= SATURATED {
            threads = most.min(2 * threads);
        }
        self.load(set, threads, time)
    }

    fn load(&mut self, set: &WorkingSet, threads: usize, time: Duration) -> Result<Stage, ToolError> {
        let workload =
            Workload { op: Mix::Get, size_bytes: CHUNK, depth: self.profile.network.depth, rate: None };
        let (mut remote, before, started) = (self.remote(threads)?, self.status()?, Instant::now());
        let tally =
            set.load(&mut remote, workload, self.profile.warm_up.min(time), time, fastrand::u64(..))?;
        let (outcome, elapsed) = (Outcome::new(&tally, CHUNK), started.elapsed());
        self.record.errors += outcome.figures.errors;
        self.record.first_error = self.record.first_error.take().or(outcome.first_error);
        if self.server.interrupted.load(Ordering::Relaxed) {
            return Err(ToolError::Interrupted);
        }
        let after = self.status()?;
        let workers = after.workers.iter().zip(&before.workers);
        let busy = workers.map(|(now, then)| now.activity.busy_ns.saturating_sub(then.activity.busy_ns));
        Ok(Stage {
            gib_per_s: outcome.figures.gib_per_s,
            latency_us: outcome.figures.latency_us,
            threads,
            client_busy_share: outcome.client_busy_share.unwrap_or(0.0),
            node_busy_share: busy.max().unwrap_or(0) as f64 / 1e9 / elapsed.as_secs_f64(),
        })
    }
}
