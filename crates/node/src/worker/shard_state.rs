//! What the workers of a shard share: the store, and a message queue for each worker.
//!
//! Invariant: each drive's journal and index have one writer, its owner. Other workers send it messages.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant, SystemTime};

use crossbeam_queue::SegQueue;
use crossbeam_utils::CachePadded;
use parking_lot::Mutex;

use super::client_rates::{self, SharedClients};
use super::feed::{ChangeFilter, Feed};
use super::message::{AdminReply, AdminRequest, Amendment, Answer, Message, Requester};
use super::moves::Moves;
use super::routing::Routing;
use super::slow_log::SlowLog;
use super::stopwatch::{PhaseCounters, PhaseTimes};
use nvmerail_device::{DeviceError, DriveId, DriveQueue};
use nvmerail_proto::config::WhenFull;
use nvmerail_proto::limits::{MAX_DRIVES, narrow};
use nvmerail_proto::placement::KeyHash;
use nvmerail_proto::slots::{SLOTS, Slot};
use nvmerail_proto::stats::{
    ClientRates, Counter, Counters, Distribution, DriveStatus, Latencies, MoveStatus, NodeStatus, TimedOp,
    Traffic,
};
use nvmerail_proto::wire::{Failure, Op, Request, Status, WorkerId};
use nvmerail_server::{ClientInfo, HandshakeConfig, Secrets};
use nvmerail_store::{Cell, Drive, DriveMap, Journal, Shard, SortKey, Superblock};
use nvmerail_sys::host::wake::Waker;
use nvmerail_sys::memory::Quota;

/// Describes the whole node, for a STATUS request.
pub type StatusFn = Box<dyn Fn() -> NodeStatus + Send + Sync>;

/// The clock of the leases. It must run on while the process is paused or the machine is suspended.
#[derive(Clone)]
pub struct LeaseClock(pub Arc<dyn Fn() -> Duration + Send + Sync>);

impl LeaseClock {
    #[inline]
    pub fn now(&self) -> Duration {
        (self.0)()
    }
}

/// The time since 1970, by which keys expire. It may be set back or forward at any moment.
#[derive(Clone)]
pub struct WallClock(pub Arc<dyn Fn() -> Duration + Send + Sync>);

impl WallClock {
    pub fn of_the_system() -> Self {
        Self(Arc::new(|| SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()))
    }

    pub fn now(&self) -> Duration {
        (self.0)()
    }

    pub fn now_ms(&self) -> u64 {
        narrow(self.now().as_millis())
    }
}

/// The part of one worker that other threads can reach.
pub(super) struct WorkerHandle {
    /// Bounded by the requests in flight, each of which has at most one message on its way.
    inbox: SegQueue<Message>,
    pub waker: Arc<Waker>,
    quota: Arc<Quota>,
    counters: CachePadded<Counters>,
    pub phases: CachePadded<PhaseCounters>,
    pub latencies: CachePadded<Latencies>,
    /// By position.
    pub traffic: Box<[Traffic]>,
    pub clients: Arc<SharedClients>,
    /// When its loop last ticked, in nanoseconds since the epoch.
    ticked_ns: Counter,
    is_drained: AtomicBool,
}

/// What a key's hashes decide: its place in an index, which has its slot and so its shard, and its drive's position.
#[derive(Clone, Copy)]
pub struct KeyHashes {
    pub sort_key: SortKey,
    pub position: usize,
}

impl KeyHashes {
    #[inline]
    pub fn of(key: &[u8], drives: &DriveMap) -> Self {
        let (hash, slot) = (KeyHash::of(key), Slot::of(key));
        Self { sort_key: SortKey::new(slot, hash), position: drives.position_of(hash, slot) }
    }
}

/// The drive that a key belongs to.
#[derive(Clone, Copy)]
pub struct KeyDrive<'a> {
    pub id: DriveId,
    pub drive: &'a Drive,
    pub sort_key: SortKey,
    pub clock: &'a WallClock,
    /// The time that a snapshot goes by.
    pub as_of_ms: Option<u64>,
}

impl KeyDrive<'_> {
    pub fn now_ms(&self) -> u64 {
        self.as_of_ms.unwrap_or_else(|| self.clock.now_ms())
    }

    /// Shows `inspect` the value of the request's key, if it has one. Fails if that has expired, or breaks the request's condition.
    #[inline(always)]
    pub fn look_up<T>(
        &self,
        request: &Request<'_>,
        inspect: impl FnOnce(Cell<'_>) -> T,
    ) -> Result<Option<T>, Answer> {
        self.drive
            .index
            .with(
                self.sort_key,
                request.key,
                #[inline(always)]
                |value| match request.condition.holds_for(Some(value.version())) {
                    _ if value.has_expired(|| self.now_ms()) && request.op != Op::Copy => {
                        Err(Answer { awaits_expiry: true, ..Answer::default() })
                    }
                    true => Ok(inspect(value)),
                    false => Err(Answer::about(Status::ConditionFailed, Some(&value))),
                },
            )
            .transpose()
    }
}

/// How far the workers are in letting go of a failed drive. Nothing is sent: each receiver disconnects.
pub struct Released {
    /// Once none looks at its index or sends it an I/O.
    pub closed: Receiver<()>,
    /// Once it has given back every I/O, which may be never.
    pub drained: Receiver<()>,
}

pub struct ShardState {
    pub shard: Shard,
    /// The newest. A worker goes by its own copy.
    routing: Mutex<Arc<Routing>>,
    pub moves: Moves,
    feed: Mutex<Feed>,
    pub(super) unconfirmed: Arc<ChangeFilter>,
    pub clock: LeaseClock,
    pub wall_clock: WallClock,
    pub slow_log: Mutex<SlowLog>,
    /// By position. See [`BulkWrites`](super::bulk_writes::BulkWrites).
    pub(super) writes_limited_until: [AtomicU64; MAX_DRIVES],
    pub when_full: WhenFull,
    /// Whether a record or a part of an upload has been written since the start.
    pub has_seen_uploads: AtomicBool,
    /// Where the shard's clock starts.
    pub epoch: Instant,
    /// By the name of each drive that is out, why it has not come back.
    pub remount_errors: Mutex<BTreeMap<String, String>>,
    workers: Vec<WorkerHandle>,
    node_status: StatusFn,
    admin_requests: SegQueue<(AdminRequest, Requester)>,
}

impl ShardState {
    /// `wakers` has one entry for each worker.
    pub fn new(
        shard: Shard,
        routing: Routing,
        when_full: WhenFull,
        wakers: &[Arc<Waker>],
        node_status: StatusFn,
        (epoch, clock, wall_clock): (Instant, LeaseClock, WallClock),
    ) -> Self {
        let handle = |waker| WorkerHandle {
            inbox: SegQueue::new(),
            waker: Arc::clone(waker),
            quota: Quota::unlimited(),
            counters: CachePadded::default(),
            phases: CachePadded::default(),
            latencies: CachePadded::default(),
            traffic: (0..MAX_DRIVES).map(|_| Traffic::default()).collect(),
            clients: Arc::default(),
            ticked_ns: Counter::default(),
            is_drained: AtomicBool::new(false),
        };
        let (workers, unconfirmed) = (wakers.iter().map(handle).collect(), Arc::default());
        Self {
            shard,
            routing: Mutex::new(Arc::new(routing)),
            moves: Moves::default(),
            feed: Mutex::new(Feed::new(&unconfirmed)),
            unconfirmed,
            clock,
            wall_clock,
            slow_log: Mutex::default(),
            writes_limited_until: [const { AtomicU64::new(0) }; MAX_DRIVES],
            when_full,
            has_seen_uploads: AtomicBool::new(false),
            epoch,
            remount_errors: Mutex::default(),
            workers,
            node_status,
            admin_requests: SegQueue::new(),
        }
    }

    pub fn move_status(&self) -> MoveStatus {
        let (routing, shared) = (self.routing(), self.moves.lock());
        let mut status = shared.status.clone();
        status.is_resizing = routing.drives.is_resizing();
        status.slots_to_resize =
            u64::from(status.is_resizing) * (SLOTS - routing.drives.members().moved_slots()) as u64;
        status.stalled = shared.stalls.iter().flatten().next().cloned();
        status
    }

    pub fn routing(&self) -> Arc<Routing> {
        Arc::clone(&self.routing.lock())
    }

    /// Nothing is sent to the receiver. It disconnects once every worker goes by the change, and no write to a
    /// paused slot is in flight.
    pub fn reroute(&self, change: impl FnOnce(&mut Routing)) -> Receiver<()> {
        let (mut routing, (waiter, done)) = (self.routing.lock(), mpsc::channel());
        *routing = Arc::new(routing.changed(change));
        self.workers()
            .for_each(|worker| self.post(worker, Message::Reroute(Arc::clone(&routing), waiter.clone())));
        done
    }

    /// Afterwards it wakes the workers that wait for what `work` has done.
    pub fn with_feed<T>(&self, work: impl FnOnce(&mut Feed) -> T) -> T {
        let mut feed = self.feed.lock();
        let (outcome, woken) = (work(&mut feed), std::mem::take(&mut feed.woken));
        drop(feed);
        woken.into_iter().for_each(|(event, worker)| self.post(worker, Message::Feed(event)));
        outcome
    }

    /// The one worker that writes a drive's journal and index.
    pub fn owner_of(&self, drive: DriveId) -> WorkerId {
        WorkerId(self.shard.drive(drive).superblock.position % self.workers.len())
    }

    /// Fails if the drive of that key does not serve.
    #[inline(always)]
    pub(super) fn route(&self, hashes: KeyHashes) -> Result<KeyDrive<'_>, Failure> {
        let serving = self.shard.serving(hashes.position);
        serving.map(|(id, drive)| KeyDrive {
            id,
            drive,
            sort_key: hashes.sort_key,
            clock: &self.wall_clock,
            as_of_ms: None,
        })
    }

    pub(super) fn forward(&self, request: AdminRequest, requester: Requester) {
        self.admin_requests.push((request, requester));
    }

    pub fn next_admin_request(&self) -> Option<(AdminRequest, Requester)> {
        self.admin_requests.pop()
    }

    pub fn reply(&self, Requester { worker, index }: Requester, reply: AdminReply) {
        self.post(worker, Message::AdminReply(index, reply));
    }

    pub fn workers(&self) -> impl Iterator<Item = WorkerId> + use<> {
        (0..self.workers.len()).map(WorkerId)
    }

    /// Has a drive record what `newest` says of the shard, and a map. See [`Amendment`] for the answer.
    pub fn amend(&self, drive: DriveId, newest: Superblock, map: Option<Arc<[u8]>>) -> Receiver<bool> {
        let (waiter, answer) = mpsc::channel();
        self.post(self.owner_of(drive), Message::Amend(drive, Box::new(Amendment { newest, map, waiter })));
        answer
    }

    pub fn release(&self, drive: DriveId) -> Released {
        let ((on_closed, closed), (on_drained, drained)) = (mpsc::channel(), mpsc::channel());
        let message = || Message::Release { drive, closed: on_closed.clone(), drained: on_drained.clone() };
        self.workers().for_each(|worker| self.post(worker, message()));
        Released { closed, drained }
    }

    /// Gives every worker one of the queues to a new drive. Each answers once.
    pub fn attach(&self, id: DriveId, queues: Vec<DriveQueue>) -> Receiver<Result<(), DeviceError>> {
        let (report, answers) = mpsc::channel();
        for (worker, queue) in self.workers().zip(queues) {
            self.post(worker, Message::Attach(id, Box::new(queue), report.clone()));
        }
        answers
    }

    /// Gives a new drive's journal to its owner.
    pub fn adopt(&self, id: DriveId, journal: Journal) -> Receiver<()> {
        let (done, answer) = mpsc::channel();
        self.post(self.owner_of(id), Message::Adopt(id, Box::new(journal), done));
        answer
    }

    /// What a worker tells the clients that connect to it.
    pub fn handshake(&self, worker: WorkerId, tokens: Secrets) -> HandshakeConfig {
        let (assignment, quota) = (self.routing().assignment.clone(), Arc::clone(self.quota(worker)));
        HandshakeConfig { tokens, worker, workers: self.workers.len(), assignment, quota, epoch: self.epoch }
    }

    pub fn counters(&self, worker: WorkerId) -> &Counters {
        &self.workers[worker.0].counters
    }

    pub fn quota(&self, worker: WorkerId) -> &Arc<Quota> {
        &self.workers[worker.0].quota
    }

    pub fn quotas(&self) -> impl Iterator<Item = &Arc<Quota>> {
        self.workers.iter().map(|handle| &handle.quota)
    }

    pub(super) fn worker(&self, worker: WorkerId) -> &WorkerHandle {
        &self.workers[worker.0]
    }

    /// Of all workers together, by [`TimedOp`].
    pub fn latency_distributions(&self) -> [Distribution; TimedOp::NAMES.len()] {
        let of_op = |op: usize| self.workers.iter().map(move |handle| &handle.latencies[op]);
        std::array::from_fn(|op| of_op(op).fold(Distribution::default(), Distribution::with))
    }

    /// By position, with the traffic of all workers.
    pub fn drive_status(&self) -> Vec<DriveStatus> {
        let mut drives = self.shard.status();
        for status in &mut drives {
            if status.error.is_some() {
                status.remount_error = self.remount_errors.lock().get(&status.name).cloned();
            }
            for traffic in self.workers.iter().map(|handle| &handle.traffic[status.position]) {
                status.retries += traffic.retries.get();
                status.reads += traffic.reads.get();
                status.read_bytes += traffic.read_bytes.get();
                status.writes += traffic.writes.get();
                status.written_bytes += traffic.written_bytes.get();
                status.read_latency = status.read_latency.with(&traffic.read_latency);
                status.write_latency = status.write_latency.with(&traffic.write_latency);
                status.flush_latency = status.flush_latency.with(&traffic.flush_latency);
            }
        }
        drives
    }

    pub fn busiest_clients(&self) -> Vec<ClientRates> {
        client_rates::busiest(self.workers.iter().map(|handle| &*handle.clients))
    }

    pub(super) fn open_connections(&self) -> Vec<Arc<ClientInfo>> {
        self.workers
            .iter()
            .flat_map(|handle| Vec::from_iter(handle.clients.open.lock().values().cloned()))
            .collect()
    }

    pub(super) fn note_tick(&self, worker: WorkerId, now: Instant) {
        self.workers[worker.0].ticked_ns.set(narrow(now.saturating_duration_since(self.epoch).as_nanos()));
    }

    /// When each worker's loop last ticked. Even an idle one does several times a second.
    pub fn last_ticks(&self) -> impl Iterator<Item = Instant> {
        self.workers.iter().map(|handle| self.epoch + Duration::from_nanos(handle.ticked_ns.get()))
    }

    /// One for each worker. They stay at 0 unless the workers time their phases.
    pub fn stage_times(&self) -> impl Iterator<Item = PhaseTimes> {
        self.workers.iter().map(|handle| handle.phases.read())
    }

    pub fn status(&self) -> NodeStatus {
        (self.node_status)()
    }

    pub fn note_drained(&self, worker: WorkerId) {
        self.workers[worker.0].is_drained.store(true, Ordering::Release);
    }

    pub(super) fn is_drained(&self) -> bool {
        self.workers.iter().all(|handle| handle.is_drained.load(Ordering::Acquire))
    }

    pub(super) fn post(&self, worker: WorkerId, message: Message) {
        self.workers[worker.0].inbox.push(message);
        self.workers[worker.0].waker.wake();
    }

    pub(super) fn next_message(&self, worker: WorkerId) -> Option<Message> {
        let inbox = &self.workers[worker.0].inbox;
        if inbox.is_empty() { None } else { inbox.pop() }
    }
}
