//! Everything that a request works with: memory, the drives, its client and the other workers.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::ShardState;
use super::arena_scheduler::{ArenaScheduler, Purpose};
use super::clients::Clients;
use super::feed::Permit;
use super::latency::Timer;
use super::learner::LearnerConfig;
use super::message::{Answer, Message, Requester};
use super::progress::{Abort, Caller, Progress, RequestIndex, Resource};
use super::put::Committing;
use super::queues::{Queues, Tag};
use super::routing::Routing;
use super::stopwatch::{LoopPhase, Stopwatch};
use crate::config::{DeallocateConfig, ScrubPace};
use nvmerail_device::{Command, Device, DriveId};
use nvmerail_proto::config::Verify;
use nvmerail_proto::limits::narrow;
use nvmerail_proto::offset::ValueOffset;
use nvmerail_proto::stats::Counters;
use nvmerail_proto::wire::{Failure, Reply, Status, Timestamp, WorkerId};
use nvmerail_server::{ClientId, Fetch, Transport};
use nvmerail_store::{Drive, Extents, Hold, Journal};
use nvmerail_sys::memory::{Arena, Buf, Slice};

/// Everything that a worker is built from.
pub struct Parts {
    pub worker: WorkerId,
    pub shard_state: Arc<ShardState>,
    pub verify: Verify,
    pub io_timeout: Duration,
    pub scrub: ScrubPace,
    pub deallocate: DeallocateConfig,
    pub learner: LearnerConfig,
    pub times_stages: bool,
    /// A request that takes longer for each MiB is logged.
    pub slow_request: Duration,
    /// At least [`min_arena`](super::min_arena) large.
    pub arena: Arena,
    /// The most of it that requests have at one drive.
    pub per_drive: usize,
    /// The most of that in [bulk writes](super::bulk_writes).
    pub writes_beside_reads: usize,
    pub device: Box<dyn Device>,
    pub transports: Vec<Box<dyn Transport>>,
    /// Of the drives that [`ShardState::owner_of`] gives to this worker.
    pub journals: Vec<(DriveId, Journal)>,
}

pub struct Context {
    pub worker: WorkerId,
    pub shard_state: Arc<ShardState>,
    pub routing: Arc<Routing>,
    /// The requests that wait for the next one, or for an expired key to be deleted.
    pub held: Vec<RequestIndex>,
    /// Those that have done enough for one step, and go on in the next.
    pub yielded: Vec<RequestIndex>,
    /// `None` while one runs, and on all but the first worker.
    pub next_expiry_pass: Option<Instant>,
    pub is_draining: bool,
    /// The requests that wait for each [`FeedEvent`](super::feed::FeedEvent).
    pub awaiting_feed: [Vec<RequestIndex>; 2],
    pub permit: Permit,
    /// The client whose writes are the learner's.
    pub learner: Option<ClientId>,
    pub verify: Verify,
    pub queues: Queues,
    pub transports: Vec<Box<dyn Transport>>,
    pub clients: Clients,
    pub memory: ArenaScheduler,
    /// The time of this step.
    pub now: Instant,
    pub stopwatch: Stopwatch,
    pub timer: Timer,
    pub slow_request_ns: u64,
    own_messages: VecDeque<Message>,
}

impl Context {
    pub fn new(parts: Parts) -> Self {
        let drives = parts.shard_state.shard.drives().map(|(id, drive)| (id, drive.superblock.position));
        let queues = Queues::new(parts.device, drives);
        Self {
            worker: parts.worker,
            memory: ArenaScheduler {
                arena: parts.arena,
                quota: Arc::clone(parts.shard_state.quota(parts.worker)),
                waiting: Default::default(),
                per_drive: parts.per_drive,
                has_several_drives: parts.shard_state.shard.drive_count() > 1,
            },
            now: parts.shard_state.epoch,
            routing: parts.shard_state.routing(),
            held: Vec::new(),
            yielded: Vec::new(),
            next_expiry_pass: (parts.worker.0 == 0).then_some(parts.shard_state.epoch),
            is_draining: false,
            clients: Clients::new(
                Arc::clone(&parts.shard_state.worker(parts.worker).clients),
                parts.shard_state.epoch,
            ),
            slow_request_ns: narrow(parts.slow_request.as_nanos()),
            awaiting_feed: Default::default(),
            permit: Permit::default(),
            learner: None,
            shard_state: parts.shard_state,
            verify: parts.verify,
            queues,
            transports: parts.transports,
            stopwatch: Stopwatch::new(parts.times_stages),
            timer: Timer::default(),
            own_messages: VecDeque::new(),
        }
    }

    #[inline(always)]
    pub fn drive(&self, drive: DriveId) -> &Drive {
        self.shard_state.shard.drive(drive)
    }

    pub fn counters(&self) -> &Counters {
        self.shard_state.counters(self.worker)
    }

    pub fn clock(&self) -> Timestamp {
        Timestamp::at(self.shard_state.epoch, self.now)
    }

    pub fn requester(&self, index: RequestIndex) -> Requester {
        Requester { worker: self.worker, index }
    }

    /// Takes a buffer for a request, or names what it has to wait for.
    #[inline(always)]
    pub fn take(&mut self, caller: &Caller, purpose: Purpose, len: usize) -> Result<Buf, Resource> {
        self.memory.take(len, caller.client, &self.clients, purpose, &self.queues)
    }

    /// Fails once the client has gone or the drive has failed.
    #[inline]
    pub fn check_alive(&self, caller: &Caller, drive: DriveId) -> Result<(), Abort> {
        self.clients.get(caller.client).connection.ok_or(Abort::Cancelled)?;
        Ok(self.drive(drive).check_available()?)
    }

    #[inline(always)]
    pub fn submit(&mut self, drive: DriveId, tag: Tag, command: Command) {
        self.stopwatch.time(
            LoopPhase::Submit,
            #[inline(always)]
            || self.queues.submit(drive, tag, command),
        );
    }

    /// A reply to a client that has gone is dropped.
    #[inline(always)]
    pub fn send(&mut self, caller: &Caller, reply: &Reply<'_>, payload: Option<Slice>) {
        let client = self.clients.get(caller.client);
        if let Some(connection) = client.connection {
            let transport = &mut self.transports[client.transport];
            self.stopwatch
                .time(LoopPhase::Send, || transport.send(connection, reply, payload, caller.remote));
        }
    }

    /// Sends the last reply of a request.
    pub fn answer(&mut self, caller: &Caller, answer: &Answer) -> Progress {
        let Answer { status, version, size, ref text, ref lifetime, .. } = *answer;
        let clock = caller.deadline.filter(|_| status == Status::Ok).map(|_| self.clock().encode());
        let text = clock
            .as_ref()
            .map_or(if text.is_empty() { lifetime.encode() } else { text.as_bytes() }, |clock| clock);
        let reply = Reply { id: caller.id, status, version, size: size as u64, text, ..Reply::default() };
        self.send(caller, &reply, None);
        Progress::Done
    }

    pub fn abort(&mut self, caller: &Caller, abort: Abort) -> Progress {
        match abort {
            // A Redis connection that cancels a SET stays open, and waits for this reply.
            Abort::Cancelled => self.answer(caller, &Answer::about(Status::Io, None)),
            Abort::Failed(failure) => self.answer(caller, &failure.into()),
        }
    }

    /// Asks for a new deadline.
    pub fn report_late(&mut self, caller: &Caller) {
        let text = &self.clock().encode();
        self.send(caller, &Reply { id: caller.id, more: true, text, ..Reply::default() }, None);
    }

    /// The caller must be connected.
    pub fn fetch(&mut self, caller: &Caller, tag: u64, offset: ValueOffset, into: Slice) {
        let client = self.clients.get(caller.client);
        let connection = client.connection.expect("a request checks its connection before it fetches");
        let fetch = Fetch { tag, id: caller.id, offset, into };
        self.transports[client.transport].fetch(connection, fetch, caller.remote);
    }

    pub fn post(&mut self, worker: WorkerId, message: Message) {
        if worker == self.worker {
            self.own_messages.push_back(message)
        } else {
            self.shard_state.post(worker, message)
        }
    }

    /// Call it whenever a write of a client has been sent to its drive's owner, or has ended.
    pub fn resume_writes(&mut self, client: ClientId) {
        while let Some(index) = self.clients.get_mut(client).write_order.take_next() {
            self.own_messages.push_back(Message::Resume(index));
        }
    }

    /// Tells a PUT that waits for space what it got.
    pub fn grant(&mut self, Requester { worker, index }: Requester, outcome: Result<Extents, Failure>) {
        self.post(worker, Message::Granted(index, outcome));
    }

    /// Tells a write what became of its change. An eviction has no requester.
    pub fn decide(&mut self, requester: Option<Requester>, answer: impl Into<Answer>) {
        if let Some(Requester { worker, index }) = requester {
            self.post(worker, Message::Returned(index, Committing::Decided(answer.into())));
        }
    }

    /// Has a damaged value replaced from another copy. Returns `false` if there is none.
    #[cold]
    pub fn ask_for_repair(&mut self, drive: DriveId, value: &Hold, waiter: Option<RequestIndex>) -> bool {
        let has_copies = !self.routing.other_copies(value.sort_key.slot()).is_empty()
            && self.drive(drive).check_available().is_ok();
        if has_copies {
            let key = self.drive(drive).held(value, |value| value.key().into());
            self.post(
                WorkerId(0),
                Message::Repair(key, value.version, waiter.map(|index| self.requester(index))),
            );
        }
        has_copies
    }

    /// Whether it has left itself something for the next step.
    #[inline]
    pub fn has_own_work(&self) -> bool {
        !self.yielded.is_empty() || !self.own_messages.is_empty()
    }

    pub fn next_message(&mut self) -> Option<Message> {
        self.own_messages.pop_front().or_else(|| self.shard_state.next_message(self.worker))
    }
}
