//! From a config to a running node: drives, recovery, pinned workers and listeners.

mod check;
mod cpus;
mod error;
mod format;
mod keeper;
mod mount;
mod scaffold;
mod threads;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Instant;

use parking_lot::Mutex;

pub(crate) use check::Checker;
pub use check::{Checked, check};
pub use error::NodeError;
pub use format::{Formatted, format};
pub use scaffold::Scaffold;

use self::error::Cause;
use self::keeper::Keeper;
use self::mount::Parallel;
use self::threads::WorkerPlan;
use crate::config::{Address, Config};
use crate::device::Access;
use crate::host::wake::Waker;
use crate::stats::{NodeStatus, ShardStatus, WorkerStatus};
use crate::text::count;
use crate::transport::{Frontend, Gate, Transport};
use crate::wire::Replacement;
use crate::worker::Team;

/// Makes a worker's transports, given the worker's waker.
pub(crate) type LocalTransport = Arc<dyn Fn(Arc<Waker>) -> Vec<Box<dyn Transport>> + Send + Sync>;

/// A running node. Dropping it stops it.
pub struct Node {
    team: Arc<Team>,
    addresses: Vec<Address>,
    control: Arc<Control>,
    keeper: Arc<Mutex<Keeper>>,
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
    ///
    /// A drive that is missing or damaged does not stop it, but shows in [`status`](Self::status).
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
        let (drives, survey) = mount::survey(config, Access::Write, &mut notes)?;
        let (store, mut journals) = survey.mount(&mut Parallel(&drives))?;
        threads::check_arena(config, store.positions().div_ceil(cpus.len()))?;
        drives.retain(|id| store.holders().any(|(holder, _)| holder == id));
        let (drives, newest) = (Arc::new(drives), store.drive(journals[0].0).superblock.clone());

        let facts = Arc::new(Mutex::new(NodeStatus {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            uptime_s: 0,
            config_file: config.file(),
            degraded: false,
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
        let keeper = Arc::new(Mutex::new(Keeper {
            config: config.clone(),
            team: Arc::clone(&team),
            drives: Arc::clone(&drives),
            control: Arc::clone(&control),
            newest,
        }));
        let mut node = Self { team, addresses, control, keeper, threads: Vec::new() };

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
        node.threads.push(threads::spawn_keeper(Arc::clone(&node.keeper), &node.control)?);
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

/// Replaces a drive of a node that is not running, by running it for that long with no listeners.
pub(crate) fn replace_offline(config: &Config, order: &Replacement) -> Result<usize, NodeError> {
    let named = order.drive.parse().map_err(|error| Cause::Replace(format!("{error}")))?;
    let new = keeper::listed_as(config, &named)?;
    if let Ok((_, survey)) = mount::survey(config, Access::Read, &mut Vec::new())
        && let Some((_, found)) =
            survey.recovered.iter().find(|(id, _)| config.shards[0].drives[id.0] == *new)
    {
        let (position, keys) = (found.superblock.position, count(found.usage.keys, "key"));
        let problem = format!(
            "drive {new} holds position {position} with {keys} and is sound, so there is nothing to replace"
        );
        return Err(Cause::Replace(problem).into());
    }
    // Whatever the new drive holds must not stop the start.
    let mut others = config.clone();
    others.shards[0].drives.retain(|drive| drive != new);
    if others.shards[0].drives.is_empty() {
        return Err(Cause::Replace("the node has no other drive; use `nvmerail format`".to_owned()).into());
    }
    let node = Node::start_local(&others, Arc::new(|_| Vec::new()))?;
    let position = {
        let mut keeper = node.keeper.lock();
        keeper.config = config.clone();
        keeper.replace(order)?
    };
    node.stop().map(|()| position)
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
    shard.drives = team.shard.status();
    status.degraded = shard.drives.iter().any(|drive| drive.error.is_some());
    for (index, worker) in shard.workers.iter_mut().enumerate() {
        worker.activity = team.counters(index).read();
    }
    status
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::host::wake::Watch;
    use crate::memory::Slice;
    use crate::transport::{ConnectionId, Fetch, Sink};
    use crate::wire::{Remote, Reply};

    /// Panics once, on whichever worker polls it first after the flag is set.
    struct Mine(Arc<AtomicBool>);

    impl Transport for Mine {
        fn poll(&mut self, _: Instant, _: &mut dyn Sink) -> bool {
            assert!(!self.0.swap(false, Ordering::Relaxed), "a planted panic");
            false
        }

        fn send(&mut self, _: ConnectionId, _: &Reply<'_>, _: Option<Slice>, _: Remote) {}

        fn fetch(&mut self, _: ConnectionId, _: Fetch, _: Remote) {}

        fn flush(&mut self, _: Instant) -> bool {
            false
        }

        fn expire(&mut self, _: Instant, _: Duration) {}

        fn watch<'a>(&'a self, _: &mut Watch<'a>) -> bool {
            true
        }
    }

    #[test]
    fn one_worker_s_panic_ends_every_thread_and_frees_the_drives() {
        let folder = tempfile::tempdir().unwrap();
        let config = Scaffold::new().drive_size(16 << 20).workers(2).create(folder.path()).unwrap();
        let trigger = Arc::new(AtomicBool::new(false));
        let shared = Arc::clone(&trigger);
        let node =
            Node::start_local(&config, Arc::new(move |_| vec![Box::new(Mine(Arc::clone(&shared)))])).unwrap();
        trigger.store(true, Ordering::Relaxed);
        let deadline = Instant::now() + Duration::from_secs(60);
        while !node.threads.iter().all(JoinHandle::is_finished) {
            assert!(Instant::now() < deadline, "a thread went on");
            std::thread::sleep(Duration::from_millis(10));
        }
        assert!(!node.is_running() && node.stop().unwrap_err().to_string().contains("panicked"));
        check(&config).unwrap();
    }
}
