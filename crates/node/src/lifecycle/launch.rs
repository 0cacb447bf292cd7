//! Starting a node. Every check comes before the first write to a drive, and the quick ones first.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::admin::{self, AdminThread};
use super::control::spawn_periodic;
use super::coordinating::spawn_coordinator;
use super::cpus::{Placement, ShardDevices};
use super::error::Cause;
use super::listener::spawn_acceptor;
use super::membership::Seat;
use super::monitor::Monitor;
use super::mount::Opened;
use super::mount::Parallel;
use super::mounter::Mounter;
use super::policy::check_may_evict;
use super::secrets::NodeSecrets;
use super::status::StatusReporter;
use super::threads::WorkerPlan;
use super::{Control, IoOverrides, Node, NodeError, cpus, membership, mount, reserve, sweeping, threads};
use crate::cluster::{ClusterError, Etcd, Peers};
use crate::config::{Config, ShardConfig};
use crate::coordinator::Member;
use crate::worker::{LearnerConfig, LeaseClock, PeerConfig, Routing, ShardState, WallClock};
use nvmerail_client::Options;
use nvmerail_device::{Access, Drives, since_boot};
use nvmerail_proto::config::{Address, ConfigError, Switch, Token, WhenFull};
use nvmerail_proto::slots::RecordedSlots;
use nvmerail_proto::stats::ShardStatus;
use nvmerail_server::{Acceptor, Binding, Frontend, RedisSettings};
use nvmerail_store::{Journals, Refused, Shard};
use nvmerail_sys::host::cpu;
use nvmerail_sys::host::topology::Topology;
use nvmerail_sys::host::wake::Waker;

/// A shard's listeners, bound but not accepting yet.
struct ShardListeners {
    wakers: Vec<Arc<Waker>>,
    frontend: Frontend,
    acceptors: Vec<Box<dyn Acceptor>>,
    addresses: Vec<Address>,
}

/// A shard's drives, recovered and open for writing.
struct MountedShard {
    placement: Placement,
    /// The CPU of each worker's SQPOLL thread, if they have one.
    pollers: Vec<usize>,
    drives: Arc<Drives>,
    store: Shard,
    journals: Journals,
    routing: Routing,
    member: Option<Member>,
}

/// What to do about the drives of a store if the config is that of a cache.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum StoreToCache {
    Refuse,
    Allow,
}

struct Launch<'a> {
    config: &'a Config,
    /// What the node proves as a client of others, and of itself.
    token: Option<Token>,
    secrets: Arc<NodeSecrets>,
    /// A benchmark's substitute for the listeners.
    local: Option<Arc<dyn IoOverrides>>,
    control: Arc<Control>,
    notes: Vec<String>,
}

impl Node {
    /// Recovers the drives and starts serving. It returns once clients can connect.
    ///
    /// A drive that is missing or damaged does not stop it, but shows in [`status`](Self::status).
    pub fn start(config: &Config) -> Result<Self, NodeError> {
        if config.shards.iter().any(|shard| shard.listen.is_empty()) {
            let problem = "is missing; give each shard an address such as [\"tcp://127.0.0.1:7400\"]";
            return Err(ConfigError::setting("listen", problem).into());
        }
        Ok(launch(config, None, StoreToCache::Refuse)?)
    }
}

pub(super) fn launch(
    config: &Config,
    local: Option<Arc<dyn IoOverrides>>,
    store_to_cache: StoreToCache,
) -> Result<Node, Cause> {
    config.validate()?;
    let mut launch = Launch {
        config,
        token: config.token()?,
        secrets: Arc::new(NodeSecrets::read(config)?),
        local,
        control: Arc::default(),
        notes: Vec::new(),
    };
    let has_etcd = config.cluster.node.is_some() && launch.local.is_none();
    let etcd = has_etcd.then(|| Etcd::new(&config.cluster)).transpose()?;
    let mut bindings = match launch.local {
        Some(_) => Vec::new(),
        None => Binding::plan(config.shards.iter().flat_map(|shard| &shard.listen), config.metrics.as_ref())?,
    }
    .into_iter();
    let mut all_listeners =
        config.shards.iter().map(|shard| launch.bind(shard, &mut bindings)).collect::<Result<Vec<_>, _>>()?;
    let monitor = bindings.next().map(|binding| Monitor::start(&binding, &launch.control)).transpose()?;
    let mounted_shards = launch.recover(&all_listeners, etcd, store_to_cache)?;
    let drives = mounted_shards.iter().map(|shard| Arc::downgrade(&shard.drives)).collect();

    let metrics = monitor.as_ref().map(|monitor| monitor.address);
    let reporter = Arc::new(StatusReporter::new(
        config,
        mounted_shards[0].drives.backend(),
        metrics,
        Arc::clone(&launch.secrets),
    ));
    reporter.add_notes(std::mem::take(&mut launch.notes));
    let mut node = Node {
        reporter,
        addresses: all_listeners.iter().flat_map(|listeners| listeners.addresses.clone()).collect(),
        admin: Arc::new(Mutex::new(AdminThread::new(config.clone(), Arc::clone(&launch.control)))),
        control: Arc::clone(&launch.control),
        threads: Vec::new(),
        monitor,
    };
    let acceptors: Vec<_> =
        all_listeners.iter_mut().flat_map(|listeners| std::mem::take(&mut listeners.acceptors)).collect();
    let (mut full_charge, mut coordinators) = (0, Vec::new());
    for ((listeners, mut shard), own) in all_listeners.into_iter().zip(mounted_shards).zip(&config.shards) {
        let member = shard.member.take().filter(|_| has_etcd);
        let (charge, mounter) = launch.start_workers(&mut node, listeners, shard, &own.advertise)?;
        full_charge = full_charge.max(charge);
        coordinators.extend(mounter.map(|mounter| (mounter, member)));
    }
    node.reporter.set_budget(config, full_charge)?;
    for (mounter, member) in coordinators {
        node.threads.push(spawn_coordinator(config, mounter, member, launch.peers(), &node.control)?);
    }
    let admin = Arc::clone(&node.admin);
    node.threads.push(spawn_periodic("admin", &node.control, admin::TICK, move || admin.lock().tick())?);
    for (address, acceptor) in node.addresses.iter().zip(acceptors) {
        node.threads.push(spawn_acceptor(
            address.clone(),
            acceptor,
            Arc::clone(&node.reporter),
            &node.control,
        )?);
    }
    node.threads.extend(sweeping::spawn_sweeper(config, launch.token, &node)?);
    if let Some(monitor) = &node.monitor {
        node.threads.push(monitor.open(Arc::clone(&node.reporter), drives)?);
    }
    Ok(node)
}

impl Launch<'_> {
    fn bind(
        &self,
        shard: &ShardConfig,
        bindings: impl Iterator<Item = Binding>,
    ) -> Result<ShardListeners, Cause> {
        let workers = shard.worker_count();
        let wakers = (0..workers).map(|_| self.control.new_waker()).collect::<Result<Vec<_>, _>>()?;
        let listen = if self.local.is_some() { &[][..] } else { &shard.listen };
        let node_workers = self.config.shards.iter().map(ShardConfig::worker_count).sum();
        let redis = RedisSettings {
            passwords: self.secrets.passwords.clone(),
            orders_writes: match self.config.redis.ordered_writes {
                Switch::Auto => self.config.when_full == WhenFull::Refuse,
                switch => switch == Switch::On,
            },
            allows_flush: self.config.redis.allow_flush,
        };
        let (frontend, acceptors) =
            Frontend::bind(listen, bindings, self.config.rdma, &redis, &wakers, node_workers)?;
        threads::check_arena(self.config, shard.drives.len().div_ceil(workers))?;
        let actual =
            |(asked, local): (&Address, _)| Address::at(asked.scheme(), asked.place().bound_to(local));
        let addresses =
            listen.iter().zip(acceptors.iter().map(|acceptor| acceptor.local())).map(actual).collect();
        Ok(ShardListeners { wakers, frontend, acceptors, addresses })
    }

    fn recover(
        &mut self,
        all_listeners: &[ShardListeners],
        etcd: Option<Etcd>,
        store_to_cache: StoreToCache,
    ) -> Result<Vec<MountedShard>, Cause> {
        let (config, topology) = (self.config, Topology::of_this_machine());
        let opened = mount::open(config, Access::Write, &mut self.notes)?;
        let devices = |index: usize| {
            let shard = &config.shards[index];
            // With no listeners, a benchmark still runs where the node would.
            let listen = if self.local.is_some() { &shard.listen } else { &all_listeners[index].addresses };
            ShardDevices::new(index, shard, listen, opened[index].drives.attachments())
        };
        let shards: Vec<_> = (0..opened.len()).map(devices).collect();
        let allowed = cpu::allowed().map_err(Cause::Affinity)?;
        let placements = cpus::place(&topology, &allowed, &shards, &mut self.notes)?;
        let has_pollers = config.uring.sqpoll && opened[0].drives.backend().has_a_ring();
        let pollers =
            has_pollers.then(|| cpus::place_pollers(&topology, &allowed, &placements)).transpose()?;
        let mut pollers = pollers.into_iter().flatten();

        // An index lies on the NUMA node that builds it.
        let near = |placement: &Placement| {
            let is_near = |&id: &usize| topology.cpu(id).numa_node == placement.cpus[0].numa_node;
            allowed.iter().copied().filter(is_near).collect()
        };
        let scans = mount::scan_all(&opened, placements.iter().map(near))?;
        self.notes.extend(scans.iter().flat_map(|scan| &scan.surplus).map(|(_, note)| note.clone()));
        if config.when_full == WhenFull::Evict && store_to_cache == StoreToCache::Refuse {
            for (Opened { names, .. }, scan) in opened.iter().zip(&scans) {
                scan.recovered.iter().try_for_each(|(id, found)| check_may_evict(&names[id.0], found))?;
            }
        }
        let listed = |(listeners, shard): (&ShardListeners, &ShardConfig)| {
            if self.local.is_some() { shard.listen.clone() } else { listeners.addresses.clone() }
        };
        let bound = Vec::from_iter(all_listeners.iter().zip(&config.shards).map(listed));
        let seats = match membership::find_seats(config, &bound, &scans, etcd, &self.peers()) {
            // Its drives record that they serve no slot, since at a later start no one may answer.
            Err(removed @ Cause::Cluster(ClusterError::Removed(_))) => {
                for (opened, scan) in opened.into_iter().zip(scans) {
                    let (drives, cluster) =
                        (Arc::new(opened.drives), scan.newest().and_then(|own| own.cluster));
                    scan.mount(
                        &mut Parallel::new(&drives),
                        (&RecordedSlots::default(), cluster),
                        config.when_full,
                    )?;
                }
                return Err(removed);
            }
            seats => seats?,
        };
        let recovered = opened.iter().zip(&scans).flat_map(|(opened, scan)| {
            reserve::opened_with(&opened.drives, scan.recovered.iter().map(|(id, found)| (*id, found)))
        });
        self.notes.extend(reserve::before_serving(&Vec::from_iter(recovered)));

        let mut mounted_shards = Vec::new();
        for (((opened, scan), placement), seat) in opened.into_iter().zip(scans).zip(placements).zip(seats) {
            let drives = Arc::new(opened.drives);
            let (store, members, journals) =
                scan.mount(&mut Parallel::new(&drives), (&seat.slots, seat.cluster), config.when_full)?;
            threads::check_arena(config, threads::most_journals(store.positions(), placement.cpus.len()))?;
            let (routing, Seat { member, .. }) = (seat.routing(&store, &members, config.when_full), seat);
            drives.retain(|id| store.drives().any(|(own, _)| own == id));
            let pollers = pollers.next().unwrap_or_default();
            mounted_shards.push(MountedShard {
                placement,
                pollers,
                drives,
                store,
                journals,
                routing,
                member,
            });
        }
        if mounted_shards.iter().all(|shard| shard.store.has_no_drive()) {
            let drives = mounted_shards.iter().flat_map(|shard| shard.store.status());
            let reasons: Vec<_> = drives.filter_map(|drive| drive.error).collect();
            return Err(Refused(format!("no drive can serve: {}", reasons.join(". "))).into());
        }
        Ok(mounted_shards)
    }

    fn peers(&self) -> Peers {
        let options = Options::new().token(self.token.clone()).rdma(self.config.rdma);
        Peers { own_name: self.config.cluster.node.clone().unwrap_or_default(), options }
    }

    /// Returns once they all run, with the most that one's connections could take, and the shard's mounter.
    fn start_workers(
        &self,
        node: &mut Node,
        listeners: ShardListeners,
        shard: MountedShard,
        advertise: &[Address],
    ) -> Result<(u64, Option<Arc<Mounter>>), Cause> {
        let MountedShard { placement, pollers, drives, store, mut journals, routing, .. } = shard;
        let reporter = Arc::clone(&node.reporter);
        let shard_state = Arc::new(ShardState::new(
            store,
            routing,
            self.config.when_full,
            &listeners.wakers,
            Box::new(move || reporter.status()),
            (Instant::now(), LeaseClock(Arc::new(since_boot)), WallClock::of_the_system()),
        ));
        let frontend = Arc::new(listeners.frontend);
        let mounter = Mounter::new(&shard_state).map(Arc::new);
        node.admin.lock().add_shard(Arc::clone(&shard_state), mounter.clone(), Arc::clone(&drives));
        let Peers { options, .. } = self.peers();
        let network = Arc::new(options.dialer());
        let learner = LearnerConfig { rate: self.config.moves.rate, peers: PeerConfig { network, options } };

        let mut starting = Vec::new();
        for (worker, (cpu, waker)) in shard_state.workers().zip(placement.cpus.iter().zip(listeners.wakers)) {
            let plan = WorkerPlan {
                cpu: cpu.id,
                poller_cpu: pollers.get(worker.0).copied(),
                numa_node: placement.arena_node(cpu),
                handshake: shard_state.handshake(worker, self.secrets.tokens.clone()),
                config: self.config.clone(),
                learner: learner.clone(),
                shard_state: Arc::clone(&shard_state),
                drives: Arc::clone(&drives),
                frontend: Arc::clone(&frontend),
                addresses: listeners.addresses.clone(),
                local: self.local.clone().map(|local| (local, waker)),
                journals: journals
                    .extract_if(.., |(drive, _)| shard_state.owner_of(*drive) == worker)
                    .collect(),
            };
            let name = format!("worker-{}", node.threads.len());
            let (thread, ready) = threads::spawn_worker(name, plan, &node.control)?;
            node.threads.push(thread);
            starting.push(ready);
        }
        let mut status = ShardStatus::default();
        status.numa_node = placement.numa_node;
        (status.listen, status.advertise) = (listeners.addresses, advertise.to_vec());
        let mut most = 0;
        for ready in starting {
            let (worker, full_charge, notes) = ready.recv().map_err(|_| Cause::Panicked)??;
            most = most.max(full_charge);
            status.workers.push(worker);
            node.reporter.add_notes(notes);
        }
        node.reporter.add_shard(status, &shard_state, frontend.rdma_report());
        Ok((most, mounter))
    }
}

/// Starts with no listeners, and with `local` in their place.
pub fn start_local(config: &Config, local: Arc<dyn IoOverrides>) -> Result<Node, NodeError> {
    Ok(launch(config, Some(local), StoreToCache::Refuse)?)
}
