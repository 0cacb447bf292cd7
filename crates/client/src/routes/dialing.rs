//! Keeping a client connected: dialling beside the traffic, and handling each result.
//!
//! A shard of another cluster is refused while any connection to ours is left. Once none is, the
//! whole cluster has been replaced, and the client takes the new one.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use slab::Slab;

use super::{Following, RemoteShard, Route, Routes};
use crate::cluster_view::ClusterView;
use crate::dial::{Known, Reached, dial};
use crate::job::Completions;
use crate::network::Network;
use crate::options::Spread;
use crate::path::Failure;
use crate::{Error, ErrorKind, Options};
use nvmerail_net::{Call, ConnectionError};
use nvmerail_proto::config::Address;
use nvmerail_proto::limits::narrow;
use nvmerail_sys::host::nic::Interface;
use nvmerail_sys::host::wake::Waker;

/// How long connecting waits for other nodes from which nothing comes. The dials go on after that.
const SILENCE_LIMIT: Duration = Duration::from_secs(5);
/// These fail the connect even where another NIC or node works.
const FATAL: [ErrorKind; 3] = [ErrorKind::MapMismatch, ErrorKind::Denied, ErrorKind::Memory];

/// The result of one dial.
struct DialResult {
    /// The client's, and the shard's.
    generation: (u64, u64),
    shard: usize,
    nic: usize,
    worker: usize,
    began: Instant,
    ended: Instant,
    /// The last that was tried.
    address: Address,
    outcome: Result<Reached, ConnectionError>,
}

pub struct Dialing {
    pub waker: Arc<Waker>,
    /// No path has a dial due before this.
    pub due: Option<Instant>,
    spread: Spread,
    limit: Duration,
    in_flight: usize,
    /// Counts the clusters that the client has turned to.
    generation: u64,
    reply_to: Sender<DialResult>,
    results: Receiver<DialResult>,
}

impl Dialing {
    /// Makes the next poll check which paths need a dial.
    pub fn schedule(&mut self, now: Instant) {
        self.due = Some(now);
    }
}

impl Routes {
    /// Connects to the seed, through the first NIC that works.
    pub fn connect(network: Arc<dyn Network>, seed: Address, options: &Options) -> Result<Self, Error> {
        let nics = options.interfaces()?;
        let try_from = |nic: usize| {
            let (from, worker) = (nics.get(nic).map(|nic| nic.address), options.spread.worker(0, 0, 1));
            let call =
                Call { address: seed.clone(), from, worker, deadline: network.now() + options.timeout };
            let reached = dial(&*network, &call, Known::Nothing);
            reached
                .map(|reached| (nic, reached))
                .map_err(|cause| Error::from_connection(&seed, nics.get(nic), &cause))
        };
        let (nic, mut reached) = (1..nics.len())
            .fold(try_from(0), |outcome, nic| outcome.or_else(|first| try_from(nic).map_err(|_| first)))?;

        let map = reached.map.take().expect("no map was known");
        let (cluster, now) = (ClusterView::new(map, seed.clone(), &reached.welcome), network.now());
        let mut routes = Self::new(network, cluster, nics, options)?;
        routes.install(nic, 0, seed, reached, now);
        routes.fan_out()?;
        Ok(routes)
    }

    /// With no connection yet.
    pub fn new(
        network: Arc<dyn Network>,
        cluster: ClusterView,
        nics: Vec<Interface>,
        options: &Options,
    ) -> Result<Self, Error> {
        let waker =
            Waker::new().map_err(|cause| Error::from_connection(&cluster.seed, None, &cause.into()))?;
        let ((reply_to, results), now) = (mpsc::channel(), network.now());
        let dialing = Dialing {
            waker: Arc::new(waker),
            due: Some(now),
            spread: options.spread,
            limit: options.timeout,
            in_flight: 0,
            generation: 0,
            reply_to,
            results,
        };
        let mut routes = Self {
            network,
            nic_loads: vec![0; nics.len().max(1)],
            nics,
            timeout: options.timeout,
            cluster,
            shards: Vec::new(),
            open: Slab::new(),
            dialing,
            following: Following::default(),
            done: Completions::default(),
            parked: 0,
            busy: Vec::new(),
            in_flight: 0,
            in_doubt: Vec::new(),
            nic_turn: 0,
        };
        routes.reset_shards(now);
        Ok(routes)
    }

    fn reset_shards(&mut self, now: Instant) {
        self.shards = (0..self.cluster.map.shards().len()).map(|shard| self.new_shard(shard, now)).collect();
        self.done.follows_moves = self.cluster.version.is_some();
    }

    pub(super) fn new_shard(&self, shard: usize, now: Instant) -> RemoteShard {
        let is_eager = self.dialing.spread == Spread::EveryWorker;
        RemoteShard::new(self.nics.len().max(1), is_eager && self.cluster.check_reachable(shard).is_ok(), now)
    }

    /// Waits for the other connections. A node or a NIC that is down is no error, but a wrong one is.
    fn fan_out(&mut self) -> Result<(), Error> {
        // With one path, the seed's own shard must take every connection.
        let strict = (self.nics.len() <= 1).then_some(self.cluster.home);
        let mut heard_at = self.network.now();
        loop {
            let now = self.network.now();
            heard_at = if self.pump(now) { now } else { heard_at };
            let mut is_waiting = false;
            for (shard, remote) in self.shards.iter().enumerate().filter(|(_, remote)| remote.is_wanted) {
                let is_strict = Some(shard) == strict;
                for path in &remote.paths {
                    if let Some(Failure { error, .. }) = &path.failure
                        && (is_strict || FATAL.contains(&error.kind()))
                    {
                        return Err(error.clone());
                    }
                    is_waiting |=
                        !path.is_settled(remote.workers) && (is_strict || now - heard_at < SILENCE_LIMIT);
                }
            }
            if !is_waiting {
                return Ok(());
            }
            self.sleep(now, Duration::MAX, |_| false);
        }
    }

    /// Takes the results that have come, and starts the dials that are due. Returns whether any came.
    pub fn poll_dials(&mut self, now: Instant) -> bool {
        let mut any = false;
        loop {
            while self.dialing.in_flight > 0
                && let Ok(result) = self.dialing.results.try_recv()
            {
                (self.dialing.in_flight, any) = (self.dialing.in_flight - 1, true);
                let own =
                    self.shards.get(result.shard).map(|remote| (self.dialing.generation, remote.generation));
                if Some(result.generation) == own {
                    self.on_dial_result(result, now);
                    self.dialing.schedule(now);
                }
            }
            if self.dialing.due.take_if(|due| now >= *due).is_none() {
                return any;
            }
            let nics = self.nics.len().max(1);
            for (shard, nic) in (0..self.shards.len() * nics).map(|path| (path / nics, path % nics)) {
                let remote = &self.shards[shard];
                match remote.paths[nic].due(remote.workers).filter(|_| remote.is_wanted) {
                    Some(due) if now >= due => self.start_dial(shard, nic, now),
                    later => self.dialing.due = later.into_iter().chain(self.dialing.due).min(),
                }
            }
        }
    }

    fn start_dial(&mut self, shard: usize, nic: usize, began: Instant) {
        let remote = &mut self.shards[shard];
        let worker = remote.paths[nic].begin(remote.workers, began);
        let asked = self.dialing.spread.worker(worker, remote.first_worker, remote.all_workers);
        let addresses = self.cluster.addresses(shard, nic + worker);
        let from = self.nics.get(nic).map(|nic| nic.address);
        let known = self.cluster.version.map_or(Known::Map(self.cluster.fingerprint), Known::Cluster);
        let (limit, generation) =
            (self.dialing.limit, (self.dialing.generation, self.shards[shard].generation));
        let (network, waker) = (Arc::clone(&self.network), Arc::clone(&self.dialing.waker));
        let reply_to = self.dialing.reply_to.clone();
        self.dialing.in_flight += 1;
        self.network.run_aside(Box::new(move || {
            let mut last = None;
            for address in addresses {
                let call = Call { address, from, worker: asked, deadline: network.now() + limit };
                let (outcome, _) = last.insert((dial(&*network, &call, known), call.address));
                if outcome.is_ok() {
                    break;
                }
            }
            let (outcome, address) = last.expect("only a shard that has an address is dialled");
            let result =
                DialResult { generation, shard, nic, worker, began, ended: network.now(), address, outcome };
            // The client may have been dropped meanwhile.
            let _ = reply_to.send(result);
            waker.wake();
        }));
    }

    fn on_dial_result(&mut self, result: DialResult, now: Instant) {
        let DialResult { shard, nic, worker, began, ended, address, outcome, .. } = result;
        let error = match outcome {
            Ok(mut reached) => match reached.map.take() {
                None if reached.welcome.shard == shard => {
                    if reached.welcome.version.is_some_and(|theirs| theirs.epoch > self.cluster.epoch()) {
                        self.following.newer_at = Some(shard);
                    }
                    return self.install(nic, worker, address, reached, ended);
                }
                None => self.cluster.misdirection(shard, &address, reached.welcome.shard),
                // A member that has been reformatted would say "not found" for every key.
                Some(map)
                    if (reached.welcome.version.is_none() && self.cluster.map.nodes().len() > 1)
                        || self.has_live_connection(now) =>
                {
                    self.cluster.disagreement(shard, &address, &map)
                }
                Some(map) => {
                    self.adopt_map(ClusterView::new(map, address.clone(), &reached.welcome), now);
                    return self.install(nic, worker, address, reached, ended);
                }
            },
            Err(cause) => self.cluster.unreachable(self.error_at(shard, nic, &address, &cause)),
        };
        self.shards[shard].paths[nic].fail(error, began, ended);
    }

    fn has_live_connection(&mut self, now: Instant) -> bool {
        let keys: Vec<_> = self.open.iter().map(|(key, _)| key).collect();
        keys.into_iter().any(|key| self.check(key, true, now))
    }

    /// No connection may be open.
    fn adopt_map(&mut self, cluster: ClusterView, now: Instant) {
        let is_one_shard = self.shards.len() == 1 && cluster.map.shards().len() == 1;
        let parked: Vec<_> = self.shards.iter_mut().flat_map(|remote| remote.parked.drain(..)).collect();
        (self.cluster, self.parked) = (cluster, 0);
        self.dialing.generation += 1;
        self.reset_shards(now);
        for (job, _) in parked {
            let shard = self.shard_of(&job);
            let placed = match job.slot().is_some() || is_one_shard {
                true => self.cluster.check_reachable(shard),
                false => Err(Error::map_changed()),
            };
            match placed {
                Ok(()) => {
                    self.shards[shard].is_wanted = true;
                    self.shards[shard].parked.push_back((job, now));
                    self.parked += 1;
                }
                Err(error) => self.done.push(job, Err(error), shard, None),
            }
        }
    }

    fn install(
        &mut self,
        nic: usize,
        worker: usize,
        address: Address,
        reached: Reached,
        checked_at: Instant,
    ) {
        let Reached { session, welcome, .. } = reached;
        let (shard, remote) = (welcome.shard, &mut self.shards[welcome.shard]);
        remote.all_workers = welcome.workers;
        remote.workers = match self.dialing.spread {
            Spread::EveryWorker => welcome.workers,
            Spread::AtMost(most) => most.min(welcome.workers),
            Spread::OneWorker(_) => 1,
        };
        if worker == 0 {
            remote.first_worker = welcome.worker.0;
        }
        // Never shorter, since connections to workers that are no more may not have been closed yet.
        let len = remote.worker_loads.len().max(remote.workers).max(worker + 1);
        remote.worker_loads.resize(len, 0);
        remote.paths.iter_mut().for_each(|path| path.routes.resize(len, None));
        remote.credits += session.credits;
        let key = self.open.insert(Route { session, shard, nic, worker, address, checked_at });
        remote.paths[nic].succeed(worker, key);
    }

    /// Why the last dial failed, for each NIC and shard where it did.
    pub fn dial_errors(&self) -> impl Iterator<Item = &Error> {
        let paths = self.shards.iter().flat_map(|remote| &remote.paths);
        paths.filter_map(|path| Some(&path.failure.as_ref()?.error))
    }
}

impl Spread {
    /// What to ask for in the hello of a path's route, where the first route has reached worker `first` of `all`.
    fn worker(self, route: usize, first: usize, all: usize) -> Option<u16> {
        match self {
            Self::EveryWorker => Some(narrow(route)),
            Self::AtMost(_) => (route > 0).then(|| narrow((first + route) % all)),
            Self::OneWorker(worker) => Some(worker),
        }
    }
}
