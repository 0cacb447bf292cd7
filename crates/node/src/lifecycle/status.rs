//! The node's status: what was fixed at the start, and what its shards count now.

use std::net::SocketAddr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use parking_lot::Mutex;

use super::budget::Budget;
use super::error::Cause;
use super::secrets::NodeSecrets;
use crate::config::Config;
use crate::worker::ShardState;
use nvmerail_proto::config::{Address, Backend};
use nvmerail_proto::stats::{DROPPED_LOG_LINES, ListenerDown, NodeStatus, ShardStatus};
use nvmerail_server::RdmaReport;

/// Where a shard's live figures are.
#[derive(Clone)]
struct LiveShard {
    /// Weak, since it holds this reporter.
    state: Weak<ShardState>,
    rdma: Option<Arc<RdmaReport>>,
}

pub(super) struct StatusReporter {
    started: Instant,
    fixed: Mutex<(NodeStatus, Vec<LiveShard>)>,
    budget: OnceLock<Budget>,
    pub secrets: Arc<NodeSecrets>,
}

impl StatusReporter {
    pub fn new(
        config: &Config,
        backend: Backend,
        metrics: Option<SocketAddr>,
        secrets: Arc<NodeSecrets>,
    ) -> Self {
        let mut status = NodeStatus::default();
        status.version = env!("CARGO_PKG_VERSION").to_owned();
        status.name = config.cluster.node.clone();
        status.config_file = config.file();
        status.backend = backend;
        status.verify = config.verify;
        status.when_full = config.when_full;
        status.scrub_bytes_per_s = Some(config.scrub.pace(config.drives()).rate);
        status.metrics = metrics;
        Self {
            started: Instant::now(),
            fixed: Mutex::new((status, Vec::new())),
            budget: OnceLock::new(),
            secrets,
        }
    }

    pub fn add_shard(
        &self,
        shard: ShardStatus,
        shard_state: &Arc<ShardState>,
        rdma: Option<Arc<RdmaReport>>,
    ) {
        let (status, shards) = &mut *self.fixed.lock();
        status.shards.push(shard);
        shards.push(LiveShard { state: Arc::downgrade(shard_state), rdma });
    }

    pub fn add_notes(&self, notes: Vec<String>) {
        let known = &mut self.fixed.lock().0.notes;
        for note in notes {
            if !known.contains(&note) {
                known.push(note);
            }
        }
    }

    /// `None` means that it takes clients.
    pub fn set_listener_fault(&self, address: &Address, fault: Option<String>) {
        let shards = &mut self.fixed.lock().0.shards;
        if let Some(shard) = shards.iter_mut().find(|shard| shard.listen.contains(address)) {
            shard.listeners_down.retain(|down| down.address != *address);
            shard.listeners_down.extend(fault.map(|error| ListenerDown::new(address.clone(), error)));
        }
    }

    /// All shards must have been added.
    pub fn set_budget(&self, config: &Config, full_charge: u64) -> Result<(), Cause> {
        let status = self.status();
        let queues = status.shards.iter().filter_map(|shard| Some(shard.rdma.as_ref()?.queue_bytes));
        let dma_bytes = status.workers().map(|worker| worker.arena_bytes).chain(queues).sum();
        Budget::divide(config, &self.shards(), dma_bytes, full_charge)
            .map(|budget| _ = self.budget.set(budget))
    }

    pub fn shards(&self) -> Vec<Arc<ShardState>> {
        self.fixed.lock().1.iter().filter_map(|live| live.state.upgrade()).collect()
    }

    pub fn oldest_tick(&self) -> Option<Instant> {
        self.shards().iter().flat_map(|shard_state| shard_state.last_ticks()).min()
    }

    pub fn status(&self) -> NodeStatus {
        let (mut status, shards) = self.fixed.lock().clone();
        status.uptime_s = self.started.elapsed().as_secs();
        status.secrets = self.secrets.status.lock().clone();
        status.dropped_log_lines = DROPPED_LOG_LINES.load(Ordering::Relaxed);
        for (shard, live) in status.shards.iter_mut().zip(shards) {
            let Some(shard_state) = live.state.upgrade() else { continue };
            shard.rdma = live.rdma.map(|report| report.read());
            shard.drives = shard_state.drive_status();
            let (routing, slow_log) = (shard_state.routing(), shard_state.slow_log.lock().clone());
            shard.clients = shard_state.busiest_clients();
            shard.slow_requests = slow_log.for_the_status();
            (shard.number, shard.slots) = (routing.assignment.number, routing.assignment.slots().to_string());
            (shard.error, shard.moves) = (routing.error(), shard_state.move_status());
            shard.member = routing.epoch().map(|epoch| {
                let mut member = shard_state.moves.lock().member.clone();
                (member.epoch, member.lost_drives) = (epoch, routing.drives.members().losses);
                member
            });
            for (id, worker) in shard_state.workers().zip(&mut shard.workers) {
                worker.activity = shard_state.counters(id).read();
            }
        }
        let fastest_scrub = status.drives().map(|drive| drive.scrub_bytes_per_s).max();
        status.scrub_bytes_per_s = status.scrub_bytes_per_s.max(fastest_scrub);
        status.memory = self.budget.get().map(|budget| budget.status(&status, &self.shards()));
        status.degraded = status.shards.iter().any(|shard| shard.error.is_some())
            || status.drives().any(|drive| drive.error.is_some())
            || status.listeners_down().next().is_some();
        status
    }
}
