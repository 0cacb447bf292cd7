//! From a config to a running node: drives, recovery, pinned workers and listeners.

mod cpus;
mod error;
mod format;
mod mount;
mod scaffold;
mod threads;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Instant;

use parking_lot::Mutex;

pub use error::NodeError;
pub use format::{Formatted, format};
pub use scaffold::Scaffold;

use self::error::Cause;
use self::threads::WorkerPlan;
use crate::config::{Address, Config};
use crate::device::{DriveId, Drives};
use crate::host::wake::Waker;
use crate::stats::{NodeStatus, ShardStatus, WorkerStatus};
use crate::transport::{Frontend, Gate, Transport};
use crate::worker::Team;

/// Makes a worker's only transport, given the worker's waker.
pub(crate) type LocalTransport = Arc<dyn Fn(Arc<Waker>) -> Box<dyn Transport> + Send + Sync>;

/// A running node. Dropping it stops it.
pub struct Node {
    team: Arc<Team>,
    addresses: Vec<Address>,
    control: Arc<Control>,
    threads: Vec<JoinHandle<()>>,
}

/// What all of a node's threads watch.
struct Control {
    stopping: AtomicBool,
    wakers: Mutex<Vec<Arc<Waker>>>,
}

impl Control {
    fn stop(&self) {
        self.stopping.store(true, Ordering::SeqCst);
        self.wakers.lock().iter().for_each(|waker| waker.wake());
    }

    fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }

    fn new_waker(&self) -> Result<Arc<Waker>, Cause> {
        Waker::new()
            .map(Arc::new)
            .inspect(|waker| self.wakers.lock().push(Arc::clone(waker)))
            .map_err(Cause::Thread)
    }
}

impl Node {
    /// Recovers the drives and starts serving. It returns once clients can connect.
    pub fn start(config: &Config) -> Result<Self, NodeError> {
        if config.shards.iter().any(|shard| shard.listen.is_empty()) {
            let problem = "is missing; give the shard an address such as [\"tcp://127.0.0.1:7400\"]";
            return Err(crate::config::ConfigError::setting("listen", problem).into());
        }
        Ok(Self::launch(config, None)?)
    }

    /// Starts with no listeners, and with `local` in their place.
    pub(crate) fn start_local(config: &Config, local: LocalTransport) -> Result<Self, NodeError> {
        Ok(Self::launch(config, Some(local))?)
    }

    fn launch(config: &Config, local: Option<LocalTransport>) -> Result<Self, Cause> {
        config.validate()?;
        let shard = &config.shards[0];
        let (token, mut notes) = (config.token()?, Vec::new());
        let cpus = cpus::choose(shard, &mut notes)?;
        let control = Arc::new(Control { stopping: AtomicBool::new(false), wakers: Mutex::default() });
        let wakers = cpus.iter().map(|_| control.new_waker()).collect::<Result<Vec<_>, _>>()?;

        // The quick checks come first, so that a busy port is not found only after a long recovery.
        let listen = if local.is_some() { &[][..] } else { &shard.listen };
        let (frontend, acceptors) = Frontend::bind(listen, config.rdma, &wakers)?;
        let addresses: Vec<_> = acceptors.iter().map(|acceptor| acceptor.address()).collect();
        threads::check_arena(config, shard.drives.len().div_ceil(cpus.len()))?;
        let drives = Arc::new(Drives::open(config, &shard.drives, &mut notes)?);
        let (store, journals) = mount::mount(&drives)?;

        let facts = Arc::new(Mutex::new(NodeStatus {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            uptime_s: 0,
            backend: drives.backend(),
            verify: config.verify,
            notes,
            shards: vec![ShardStatus { listen: addresses.clone(), workers: Vec::new(), drives: Vec::new() }],
        }));
        let (known, started) = (Arc::clone(&facts), Instant::now());
        let team = Arc::new(Team::new(
            store,
            &wakers,
            Box::new(move |team| report(known.lock().clone(), team, started)),
        ));
        let mut node = Self { team, addresses, control, threads: Vec::new() };

        let mut journals: Vec<_> =
            journals.into_iter().enumerate().map(|(drive, journal)| (DriveId(drive), journal)).collect();
        let frontend = Arc::new(frontend);
        let mut starting = Vec::new();
        for (index, (&cpu, waker)) in cpus.iter().zip(wakers).enumerate() {
            let plan = WorkerPlan {
                cpu,
                gate: Gate { token: token.clone(), worker: index, workers: cpus.len() },
                config: config.clone(),
                team: Arc::clone(&node.team),
                drives: Arc::clone(&drives),
                frontend: Arc::clone(&frontend),
                local: local.clone().map(|local| (local, waker)),
                journals: journals.extract_if(.., |(drive, _)| node.team.owner_of(*drive) == index).collect(),
            };
            let (thread, ready) = threads::spawn_worker(plan, &node.control)?;
            node.threads.push(thread);
            starting.push(ready);
        }
        for ready in starting {
            let (worker, notes) = ready.recv().map_err(|_| Cause::Panicked)??;
            add_worker(&mut facts.lock(), worker, notes);
        }
        for acceptor in acceptors {
            node.threads.push(threads::spawn_acceptor(acceptor, &node.control)?);
        }
        Ok(node)
    }

    /// Where it listens, in the config's order, with the ports that it got.
    pub fn addresses(&self) -> &[Address] {
        &self.addresses
    }

    /// The same report that clients get.
    pub fn status(&self) -> NodeStatus {
        self.team.status()
    }

    /// `false` once one of its threads has died, which stops the others.
    pub fn is_running(&self) -> bool {
        !self.control.is_stopping()
    }

    /// Refuses new requests, gives those in flight a few seconds to finish, and frees the drives.
    pub fn stop(mut self) -> Result<(), NodeError> {
        self.join()
    }

    fn join(&mut self) -> Result<(), NodeError> {
        self.control.stop();
        let panics = self.threads.drain(..).filter_map(|thread| thread.join().err()).count();
        if panics == 0 { Ok(()) } else { Err(Cause::Panicked.into()) }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // A panic has been printed already, and `stop` is for those who want it as an error.
        let _ = self.join();
    }
}

impl std::fmt::Debug for Node {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Node").field("addresses", &self.addresses).finish_non_exhaustive()
    }
}

fn add_worker(facts: &mut NodeStatus, worker: WorkerStatus, notes: Vec<String>) {
    facts.shards[0].workers.push(worker);
    for note in std::mem::take(&mut facts.notes).into_iter().chain(notes) {
        if !facts.notes.contains(&note) {
            facts.notes.push(note);
        }
    }
}

/// Adds what changes to what was settled at the start.
fn report(mut status: NodeStatus, team: &Team, started: Instant) -> NodeStatus {
    status.uptime_s = started.elapsed().as_secs();
    let shard = &mut status.shards[0];
    shard.drives = team.shard.drives().iter().map(|drive| drive.status()).collect();
    for (index, worker) in shard.workers.iter_mut().enumerate() {
        worker.activity = team.counters(index).read();
    }
    status
}
