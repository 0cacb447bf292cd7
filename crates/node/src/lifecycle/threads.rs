//! The threads of a node: how a worker is built on its own CPU and run.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread::JoinHandle;

use super::control::{Control, spawn};
use super::error::Cause;
use super::{IoOverrides, zero_copy};
use crate::config::Config;
use crate::worker::{LearnerConfig, Parts, ShardState, Worker, min_arena};
use nvmerail_device::{DriveId, Drives};
use nvmerail_proto::config::{Address, ConfigError};
use nvmerail_proto::limits::{CHUNK, narrow};
use nvmerail_proto::stats::WorkerStatus;
use nvmerail_proto::text::{Size, count};
use nvmerail_server::{Frontend, HandshakeConfig};
use nvmerail_store::Journal;
use nvmerail_sys::host::cpu;
use nvmerail_sys::host::wake::Waker;
use nvmerail_sys::memory::{Arena, Region};

pub(super) struct WorkerPlan {
    pub cpu: usize,
    /// For the kernel's SQPOLL thread.
    pub poller_cpu: Option<usize>,
    /// For its arena.
    pub numa_node: Option<usize>,
    pub handshake: HandshakeConfig,
    pub config: Config,
    pub learner: LearnerConfig,
    pub shard_state: Arc<ShardState>,
    pub drives: Arc<Drives>,
    pub frontend: Arc<Frontend>,
    pub addresses: Vec<Address>,
    pub local: Option<(Arc<dyn IoOverrides>, Arc<Waker>)>,
    pub journals: Vec<(DriveId, Journal)>,
}

/// What a worker got, what all the connections that it can hold would take, and what it had to fall back to.
type Started = Result<(WorkerStatus, u64, Vec<String>), Cause>;

/// The most of the drives at these positions that one worker owns.
pub(super) fn most_journals(positions: impl Iterator<Item = usize> + Clone, workers: usize) -> usize {
    (0..workers)
        .map(|worker| positions.clone().filter(|position| position % workers == worker).count())
        .max()
        .unwrap_or(0)
}

pub(super) fn check_arena(config: &Config, journals: usize) -> Result<(), ConfigError> {
    let least = min_arena(journals).next_multiple_of(CHUNK) as u64;
    if config.memory.per_worker >= least {
        return Ok(());
    }
    let problem = format!(
        "is too small for a worker with the journals of {}; give at least {}",
        count(journals, "drive"),
        Size(least)
    );
    Err(ConfigError::setting("memory.per_worker", problem))
}

pub(super) fn spawn_worker(
    name: String,
    plan: WorkerPlan,
    control: &Arc<Control>,
) -> Result<(JoinHandle<()>, Receiver<Started>), Cause> {
    let (report, ready) = mpsc::channel();
    let thread = spawn(name, control, move |control| {
        let (idle, id, shard_state, mut notes) =
            (plan.config.idle, plan.handshake.worker, Arc::clone(&plan.shard_state), Vec::new());
        match build(plan, &mut notes) {
            Ok((mut worker, status, full_charge)) => {
                let _ = report.send(Ok((status, full_charge, notes)));
                worker.run(idle, || control.is_stopping());
            }
            Err(error) => {
                shard_state.note_drained(id);
                let _ = report.send(Err(error));
            }
        }
    })?;
    Ok((thread, ready))
}

/// Pinning comes first, so that all that the worker allocates is on its own NUMA node.
fn build(plan: WorkerPlan, notes: &mut Vec<String>) -> Result<(Worker, WorkerStatus, u64), Cause> {
    let WorkerPlan { cpu, handshake, config, .. } = plan;
    cpu::pin(&[cpu]).map_err(Cause::Affinity)?;
    let arena = Arena::new(Region::map(
        narrow(config.memory.per_worker),
        config.memory.pages,
        plan.numa_node,
        notes,
    )?);
    // The NICs go first: they cannot do without locked memory, and io_uring can.
    let transports = match &plan.local {
        Some((overrides, waker)) => overrides.transports(&handshake.assignment, Arc::clone(waker)),
        None => {
            let journals = most_journals(plan.shard_state.shard.positions(), handshake.workers);
            let zero_copy = zero_copy::open(&config, &plan.addresses, &arena, journals, notes)?;
            plan.frontend.transports(&handshake, &arena, zero_copy, notes)?
        }
    };
    let full_charge = transports.iter().map(|transport| transport.full_charge() as u64).sum();
    let mut device = plan.drives.device_polled_from(plan.poller_cpu, &arena, notes)?;
    if let Some((overrides, _)) = &plan.local {
        device = overrides.device(device);
    }
    let region = arena.region();
    let mut status = WorkerStatus::default();
    status.cpu = cpu;
    status.thread_id = cpu::thread_id();
    status.numa_node = region.numa_node();
    status.pages = region.pages();
    status.arena_bytes = region.size() as u64;
    status.io = device.describe();
    let parts = Parts {
        worker: handshake.worker,
        shard_state: plan.shard_state,
        verify: config.verify,
        io_timeout: plan.drives.io_timeout(),
        scrub: config.scrub.pace(config.drives()),
        deallocate: config.deallocate,
        learner: plan.learner,
        times_stages: config.times_stages,
        slow_request: config.slow_request,
        arena,
        per_drive: narrow(config.memory.per_drive),
        writes_beside_reads: narrow(config.memory.writes_beside_reads),
        device,
        transports,
        journals: plan.journals,
    };
    Ok((Worker::new(parts), status, full_charge))
}
