//! What the workers of a shard share: the store, and a mailbox each.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use crossbeam_queue::SegQueue;
use crossbeam_utils::CachePadded;
use parking_lot::Mutex;

use super::message::{Answer, Message, Order, Requester};
use super::stopwatch::{StageCounters, StageTimes};
use nvmerail_device::{DeviceError, DriveId, OpenDrive};
use nvmerail_proto::config::{ShardAssignment, WhenFull};
use nvmerail_proto::limits::{MAX_MOUNTS, narrow};
use nvmerail_proto::stats::{
    Counter, Counters, Distribution, DriveStatus, Latencies, NodeStatus, TimedOp, Traffic,
};
use nvmerail_proto::wire::{Failure, Status};
use nvmerail_store::{Journal, Shard, Superblock};
use nvmerail_sys::host::wake::Waker;
use nvmerail_sys::memory::Quota;

/// Describes the whole node, for a STATUS request.
pub type Reporter = Box<dyn Fn() -> NodeStatus + Send + Sync>;

struct Member {
    /// Bounded by the requests in flight, each of which has at most one message on its way.
    mail: SegQueue<Message>,
    waker: Arc<Waker>,
    quota: Arc<Quota>,
    counters: CachePadded<Counters>,
    stages: CachePadded<StageCounters>,
    latencies: CachePadded<Latencies>,
    /// By drive.
    traffic: CachePadded<[Traffic; MAX_MOUNTS]>,
    /// When its loop last ticked, in nanoseconds since the epoch.
    ticked_ns: Counter,
    is_drained: AtomicBool,
}

/// Keeps a shard from serving keys while its map is in doubt.
#[derive(Default)]
pub struct Halt {
    /// So that a request need not take the lock.
    is_on: AtomicBool,
    reason: Mutex<Option<String>>,
}

impl Halt {
    pub fn set(&self, reason: Option<String>) {
        let mut current = self.reason.lock();
        self.is_on.store(reason.is_some(), Ordering::Relaxed);
        *current = reason;
    }

    #[inline]
    pub(super) fn check(&self) -> Result<(), Failure> {
        let reason = self.is_on.load(Ordering::Relaxed).then(|| self.reason.lock().clone()).flatten();
        reason.map_or(Ok(()), |reason| Err(Status::Unavailable.because(reason)))
    }
}

pub struct ShardState {
    pub shard: Shard,
    pub assignment: ShardAssignment,
    pub when_full: WhenFull,
    pub halt: Halt,
    /// Where the shard's clock starts.
    pub epoch: Instant,
    members: Vec<Member>,
    reporter: Reporter,
    orders: SegQueue<(Order, Requester)>,
}

impl ShardState {
    /// `wakers` has one entry for each worker.
    pub fn new(
        shard: Shard,
        assignment: ShardAssignment,
        when_full: WhenFull,
        wakers: &[Arc<Waker>],
        reporter: Reporter,
        epoch: Instant,
    ) -> Self {
        let member = |waker| Member {
            mail: SegQueue::new(),
            waker: Arc::clone(waker),
            quota: Quota::unlimited(),
            counters: CachePadded::default(),
            stages: CachePadded::default(),
            latencies: CachePadded::default(),
            traffic: CachePadded::new(std::array::from_fn(|_| Traffic::default())),
            ticked_ns: Counter::default(),
            is_drained: AtomicBool::new(false),
        };
        let members = wakers.iter().map(member).collect();
        Self {
            shard,
            assignment,
            when_full,
            halt: Halt::default(),
            epoch,
            members,
            reporter,
            orders: SegQueue::new(),
        }
    }

    /// The one worker that writes a drive's journal and index.
    pub fn owner_of(&self, drive: DriveId) -> usize {
        self.shard.drive(drive).superblock.position % self.members.len()
    }

    pub(super) fn order(&self, order: Order, requester: Requester) {
        self.orders.push((order, requester));
    }

    pub fn next_order(&self) -> Option<(Order, Requester)> {
        self.orders.pop()
    }

    pub fn answer_survey(&self, Requester { worker, slot }: Requester, document: Vec<u8>, capacity: usize) {
        self.post(worker, Message::Document(slot, document, capacity));
    }

    /// Answers a replacement with the position that was filled.
    pub fn answer(&self, Requester { worker, slot }: Requester, outcome: Result<usize, Failure>) {
        let answer = outcome.map_or_else(Answer::from, |size| Answer { size, ..Answer::default() });
        self.post(worker, Message::Verdict(slot, answer));
    }

    /// Has a drive record the members and epoch of `newest`. No answer comes if it has failed.
    pub fn amend(&self, drive: DriveId, newest: &Superblock) -> Receiver<()> {
        let (done, answer) = mpsc::channel();
        self.post(self.owner_of(drive), Message::Amend(drive, Box::new(newest.clone()), done));
        answer
    }

    /// Has every worker open a queue to a new drive. Each answers once.
    pub fn attach(&self, id: DriveId, drive: &OpenDrive) -> Receiver<Result<(), DeviceError>> {
        let (report, answers) = mpsc::channel();
        (0..self.members.len())
            .for_each(|worker| self.post(worker, Message::Attach(id, drive.clone(), report.clone())));
        answers
    }

    /// Gives a new drive's journal to its owner.
    pub fn adopt(&self, id: DriveId, journal: Journal) -> Receiver<()> {
        let (done, answer) = mpsc::channel();
        self.post(self.owner_of(id), Message::Adopt(id, Box::new(journal), done));
        answer
    }

    pub fn counters(&self, worker: usize) -> &Counters {
        &self.members[worker].counters
    }

    pub fn quota(&self, worker: usize) -> &Arc<Quota> {
        &self.members[worker].quota
    }

    pub fn quotas(&self) -> impl Iterator<Item = &Arc<Quota>> {
        self.members.iter().map(|member| &member.quota)
    }

    pub(super) fn latencies(&self, worker: usize) -> &Latencies {
        &self.members[worker].latencies
    }

    /// Of all workers together, by [`TimedOp`].
    pub fn latency_distributions(&self) -> [Distribution; TimedOp::NAMES.len()] {
        std::array::from_fn(|op| {
            self.members
                .iter()
                .map(|member| &member.latencies[op])
                .fold(Distribution::default(), Distribution::with)
        })
    }

    pub(super) fn traffic(&self, worker: usize) -> &[Traffic] {
        &self.members[worker].traffic[..]
    }

    /// By position, with the traffic of all workers.
    pub fn drive_status(&self) -> Vec<DriveStatus> {
        let mut drives = self.shard.status();
        for (id, drive) in self.shard.holders() {
            let status = &mut drives[drive.superblock.position];
            for traffic in self.members.iter().map(|member| &member.traffic[id.0]) {
                status.reads += traffic.reads.get();
                status.read_bytes += traffic.read_bytes.get();
                status.writes += traffic.writes.get();
                status.written_bytes += traffic.written_bytes.get();
            }
        }
        drives
    }

    pub(super) fn note_tick(&self, worker: usize, now: Instant) {
        self.members[worker].ticked_ns.set(narrow(now.saturating_duration_since(self.epoch).as_nanos()));
    }

    /// When each worker's loop was last seen to turn. Even an idle one does several times a second.
    pub fn last_ticks(&self) -> impl Iterator<Item = Instant> {
        self.members.iter().map(|member| self.epoch + Duration::from_nanos(member.ticked_ns.get()))
    }

    pub(super) fn stage_counters(&self, worker: usize) -> &StageCounters {
        &self.members[worker].stages
    }

    /// One for each worker. They stay at 0 unless the workers time their stages.
    pub fn stage_times(&self) -> impl Iterator<Item = StageTimes> {
        self.members.iter().map(|member| member.stages.read())
    }

    pub fn waker(&self, worker: usize) -> &Waker {
        &self.members[worker].waker
    }

    pub fn wake_all(&self) {
        self.members.iter().for_each(|member| member.waker.wake());
    }

    pub fn status(&self) -> NodeStatus {
        (self.reporter)()
    }

    pub fn note_drained(&self, worker: usize) {
        self.members[worker].is_drained.store(true, Ordering::Release);
    }

    pub(super) fn is_drained(&self) -> bool {
        self.members.iter().all(|member| member.is_drained.load(Ordering::Acquire))
    }

    pub(super) fn post(&self, worker: usize, message: Message) {
        self.members[worker].mail.push(message);
        self.members[worker].waker.wake();
    }

    pub(super) fn next_message(&self, worker: usize) -> Option<Message> {
        let mail = &self.members[worker].mail;
        if mail.is_empty() { None } else { mail.pop() }
    }
}
