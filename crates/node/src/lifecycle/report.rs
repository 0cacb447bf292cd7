//! The node's status: what was settled at the start, and what its shards count now.

use std::net::SocketAddr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use parking_lot::Mutex;

use super::budget::Budget;
use super::error::Cause;
use super::peers::Dispute;
use crate::config::Config;
use crate::worker::ShardState;
use nvmerail_proto::config::{Address, Backend, ShardAssignment};
use nvmerail_proto::stats::{DROPPED_LOG_LINES, ListenerDown, NodeStatus, ShardStatus};

pub(super) struct StatusSource {
    started: Instant,
    /// The shards are weak, since each of them holds this source.
    settled: Mutex<(NodeStatus, Vec<Weak<ShardState>>)>,
    dispute: Mutex<Dispute>,
    budget: OnceLock<Budget>,
}

impl StatusSource {
    pub fn new(
        config: &Config,
        assignment: &ShardAssignment,
        backend: Backend,
        metrics: Option<SocketAddr>,
    ) -> Self {
        let mut status = NodeStatus::default();
        status.version = env!("CARGO_PKG_VERSION").to_owned();
        status.name = Some(assignment.shard().node.clone()).filter(|name| !name.is_empty());
        status.config_file = config.file();
        status.backend = backend;
        status.verify = config.verify;
        status.when_full = config.when_full;
        status.scrub_bytes_per_s = Some(config.scrub.pace(config.drives()).rate);
        status.metrics = metrics;
        Self {
            started: Instant::now(),
            settled: Mutex::new((status, Vec::new())),
            dispute: Mutex::default(),
            budget: OnceLock::new(),
        }
    }

    pub fn add_shard(&self, shard: ShardStatus, shared: &Arc<ShardState>) {
        let (status, shards) = &mut *self.settled.lock();
        status.shards.push(shard);
        shards.push(Arc::downgrade(shared));
    }

    pub fn add_notes(&self, notes: Vec<String>) {
        let known = &mut self.settled.lock().0.notes;
        for note in notes {
            if !known.contains(&note) {
                known.push(note);
            }
        }
    }

    /// `None` means that it takes clients.
    pub fn set_listener_fault(&self, address: &Address, fault: Option<String>) {
        let shards = &mut self.settled.lock().0.shards;
        if let Some(shard) = shards.iter_mut().find(|shard| shard.listen.contains(address)) {
            shard.listeners_down.retain(|down| down.address != *address);
            shard.listeners_down.extend(fault.map(|error| ListenerDown::new(address.clone(), error)));
        }
    }

    /// All shards must have been added.
    pub fn set_budget(&self, config: &Config) -> Result<(), Cause> {
        let arenas = self.status().workers().map(|worker| worker.arena_bytes).sum();
        Budget::settle(config, &self.shards(), arenas).map(|budget| _ = self.budget.set(budget))
    }

    /// Halts the shards or lets them serve, as `dispute` says. Returns the one before.
    pub fn set_dispute(&self, dispute: Dispute) -> Dispute {
        self.shards().iter().for_each(|shared| shared.halt.set(dispute.halt.clone()));
        std::mem::replace(&mut self.dispute.lock(), dispute)
    }

    pub fn shards(&self) -> Vec<Arc<ShardState>> {
        self.settled.lock().1.iter().filter_map(Weak::upgrade).collect()
    }

    pub fn oldest_tick(&self) -> Option<Instant> {
        self.shards().iter().flat_map(|shared| shared.last_ticks()).min()
    }

    pub fn status(&self) -> NodeStatus {
        let (mut status, shards) = self.settled.lock().clone();
        status.uptime_s = self.started.elapsed().as_secs();
        status.dropped_log_lines = DROPPED_LOG_LINES.load(Ordering::Relaxed);
        for (shard, shared) in status.shards.iter_mut().zip(shards.iter().map(Weak::upgrade)) {
            let Some(shared) = shared else { continue };
            shard.drives = shared.drive_status();
            for (id, worker) in shared.workers().zip(&mut shard.workers) {
                worker.activity = shared.counters(id).read();
            }
        }
        status.memory = self.budget.get().map(|budget| budget.status(&status, &self.shards()));
        let Dispute { notes, halt } = self.dispute.lock().clone();
        status.notes.extend(notes);
        status.degraded = halt.is_some()
            || status.drives().any(|drive| drive.error.is_some())
            || status.listeners_down().next().is_some();
        status.halted = halt;
        status
    }
}
