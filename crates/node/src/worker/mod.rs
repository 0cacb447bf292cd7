//! The loop: one thread's requests, from the transports to the drives and back.
//!
//! ```text
//! GET  request -> index -> drive reads into arena -> CRC -> RDMA WRITE from the same bytes -> reply
//! PUT  request -> RDMA READ into arena -> CRC -> drive writes the same bytes -> journal -> reply
//! ```
//! Invariants:
//! - [`Worker::step`] never blocks, and takes the time as an argument.
//! - A write with a deadline is ordered among the commits before that deadline, or never.
//! - A request that waits for the arena holds none of it, so every accepted request can finish.
//! - A request ends only when all of its I/O has come back, or its drive has failed.

mod admin;
mod arena_scheduler;
mod bulk_writes;
mod checkpoint;
mod client_rates;
mod clients;
mod commit;
mod confirmation;
mod context;
mod deallocate;
mod delete;
mod drive_owner;
mod drive_owners;
mod evict;
mod expiry;
mod feed;
mod get;
mod holding;
mod idle;
mod intake;
mod latency;
mod learner;
mod message;
mod metadata_scrub;
mod mirror;
mod moves;
mod progress;
mod put;
mod queues;
mod rate_limiter;
mod redis_sink;
mod request;
mod request_table;
mod routing;
mod scrub;
mod shard_state;
mod slow_log;
mod snapshot;
mod space_queue;
mod stopwatch;
mod times;
mod waiting;
mod write_order;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

pub use context::Parts;
pub use evict::least_free_pages;
pub use feed::{Offer, RESIZE};
pub use learner::{LearnerConfig, PeerConfig};
pub use message::{AdminReply, AdminRequest, Requester};
pub use routing::{Routing, Source};
pub use shard_state::{LeaseClock, ShardState, WallClock};
pub use stopwatch::{LoopPhase, PhaseTimes};
pub use times::LEASE;

use self::admin::Admin;
use self::context::Context;
use self::drive_owner::BackgroundConfig;
use self::drive_owners::DriveOwners;
use self::feed::FeedEvent;
use self::get::Lookups;
use self::holding::Barrier;
use self::intake::Intake;
use self::learner::Learner;
use self::message::Message;
use self::progress::{Progress, RequestIndex, Resource};
use self::put::Put;
use self::queues::{Done, Tag};
use self::request::State;
use self::request_table::RequestTable;
use self::stopwatch::Stopwatch;
use self::times::{CONTENDED_STALL_LIMIT, RECLAIM_INTERVAL, STALL_LIMIT, TICK};
use self::waiting::Waiter;
use nvmerail_device::IoError;
use nvmerail_proto::limits::{CHUNK, MAX_RECORD, PAGE, narrow};
use nvmerail_server::Transport;
use nvmerail_store::BATCH_PAGES;
use nvmerail_sys::memory::{Arena, Charge, Slice, Use};

/// A step checks about this much of what was read, and of what was uploaded. Those bytes then move on while
/// they are in cache, and the drives get new work before they run dry.
const STEP_BYTES: usize = CHUNK;
/// What one step spills at most, so that the copying itself does not hold up the healthy clients.
const SPILL_BYTES: usize = 8 * CHUNK;
/// Requests that move as one batch keep the client, the worker and the drives waiting for each other
/// in turn. So a step splits them into this many batches, though none smaller than `MIN_BATCH`.
const BATCHES: usize = 4;
const MIN_BATCH: usize = 8;

/// The smallest arena for a worker that owns this many journals.
pub fn min_arena(journals: usize) -> usize {
    Arena::footprint(drive_owner::BUFFERS * journals, BATCH_PAGES * PAGE) + 2 * MAX_RECORD
}

pub struct Worker {
    cx: Context,
    requests: RequestTable,
    tables: Charge,
    lookups: Lookups,
    arrived: VecDeque<RequestIndex>,
    fetched: VecDeque<(u64, Option<Slice>)>,
    owners: DriveOwners,
    barriers: Vec<Barrier>,
    /// The first worker has one of these two.
    learner_config: Option<LearnerConfig>,
    learner: Option<Box<Learner>>,
    io_timeout: Duration,
    writes_beside_reads: usize,
    next_tick: Option<Instant>,
    next_reclaim: Option<Instant>,
    /// Whether a held request can go on.
    is_release_due: bool,
    /// Whether the last step had more than background work.
    has_served: bool,
}

impl Worker {
    pub fn new(mut parts: Parts) -> Self {
        let Parts { scrub, deallocate, io_timeout, writes_beside_reads, .. } = parts;
        let journals = std::mem::take(&mut parts.journals);
        let learner_config = (parts.worker.0 == 0).then(|| parts.learner.clone());
        let cx = Context::new(parts);
        let mut owners = DriveOwners::new(BackgroundConfig { scrub, deallocate });
        for (id, journal) in journals {
            assert!(owners.adopt(id, journal, &cx).is_ok(), "the arena is at least `min_arena`");
        }
        Self {
            io_timeout,
            writes_beside_reads,
            tables: Charge::empty(&cx.memory.quota, Use::Basic),
            cx,
            requests: RequestTable::default(),
            lookups: Lookups::new(),
            arrived: VecDeque::new(),
            fetched: VecDeque::new(),
            owners,
            barriers: Vec::new(),
            learner_config,
            learner: None,
            next_tick: None,
            next_reclaim: None,
            is_release_due: false,
            has_served: false,
        }
    }

    /// Does all that can be done at once, old work first. Returns whether there was any.
    ///
    /// `now` must have been read after the step before had ended.
    pub fn step(&mut self, now: Instant) -> bool {
        self.cx.now = now;
        let at_drives = self.cx.queues.outstanding() + self.cx.memory.waiting.behind_drives();
        self.cx.stopwatch.begin_step(at_drives, self.requests.len());
        self.cx.timer.begin_step(now, &self.cx.shard_state.worker(self.cx.worker).latencies);
        self.cx.queues.now_ns = self.cx.timer.now_ns();
        self.has_served = false;
        self.refill_drives();
        let mut busy = self.reap();
        if !self.cx.yielded.is_empty() {
            std::mem::take(&mut self.cx.yielded).into_iter().for_each(|index| self.advance(index));
        }
        self.has_served |= self.owners.order_changes(&mut self.cx);
        self.has_served |= self.read_messages();
        self.owners.adopt_arrivals(&self.cx);
        self.has_served |= self.advance_learner();
        self.has_served |= self.poll_transports(now);
        self.reclaim_memory(now);
        self.owners.serve_overdue_scrubs(&mut self.cx);
        self.has_served |= self.wake_waiters();
        self.start_arrivals();
        if self.next_tick.is_none_or(|tick| now >= tick) {
            self.tick(now);
        }
        busy |= self.owners.advance(&mut self.cx);
        let Context { queues, transports, stopwatch, .. } = &mut self.cx;
        stopwatch.time(LoopPhase::Submit, || queues.ring());
        for transport in transports {
            self.has_served |= stopwatch.time_if(LoopPhase::Send, || transport.flush(now), |&any| any);
        }
        busy |= self.has_served || self.cx.has_own_work();
        self.cx.stopwatch.end_step(busy, &self.cx.shard_state.worker(self.cx.worker).phases);
        busy
    }

    fn batch(&self) -> usize {
        MIN_BATCH.max(self.requests.len() / BATCHES)
    }

    fn start_arrivals(&mut self) {
        let (batch, mut started) = (self.batch(), 0);
        while let Some(index) = self.arrived.pop_front() {
            if started == batch {
                self.cx.stopwatch.time(LoopPhase::Submit, || self.cx.queues.ring());
                started = 0;
            }
            self.advance(index);
            started += 1;
        }
    }

    /// Starts the reads that wait for a drive before those that have ended are verified, so that the drive works meanwhile.
    /// While memory is short, background work must get its turn first.
    fn refill_drives(&mut self) {
        let Context { memory, queues, shard_state, worker, .. } = &mut self.cx;
        if memory.waiting.behind_drives() > 0
            && !memory.is_contended()
            && queues.collect(&shard_state.worker(*worker).traffic[..])
        {
            self.wake_waiters();
            self.cx.stopwatch.time(LoopPhase::Submit, || self.cx.queues.ring());
        }
    }

    fn reap(&mut self) -> bool {
        let (batch, mut reaped, mut bytes) = (self.batch(), 0, 0);
        while reaped < batch
            && bytes < STEP_BYTES
            && let Some(done) = self.cx.stopwatch.time_if(
                LoopPhase::Reap,
                #[inline(always)]
                || self.cx.queues.reap(&self.cx.shard_state.worker(self.cx.worker).traffic[..]),
                Option::is_some,
            )
        {
            (reaped, bytes) = (reaped + 1, bytes + done.size);
            self.has_served |= !done.tag.is_background();
            let Done { drive, tag, size, buf, result } = done;
            if let Tag::Request(index, lane) = tag {
                match (buf, result) {
                    (Some(buf), Ok(())) => self.requests[index].on_io(lane, Ok(buf), &self.cx),
                    _ => {
                        self.requests[index].on_io(lane, Err(result.err().unwrap_or(IoError::Gone)), &self.cx)
                    }
                }
                self.advance(index);
            } else {
                self.owners.on_io(Done { drive, tag, size, buf, result }, &mut self.cx);
            }
        }
        reaped > 0
    }

    fn read_messages(&mut self) -> bool {
        let mut any = false;
        while let Some(message) = self.cx.next_message() {
            any = true;
            match message {
                Message::Commit(requester, change, deadline) => {
                    self.owners.receive(requester, change, deadline)
                }
                Message::SpaceRequest(drive, requester, request) => {
                    self.owners.request_space(drive, requester, request, &mut self.cx)
                }
                Message::Granted(index, outcome) => {
                    self.requests[index].upload().on_granted(outcome);
                    self.advance(index);
                }
                Message::Amend(drive, amendment) => self.owners.amend(drive, *amendment, &self.cx),
                Message::Reroute(routing, waiter) => self.reroute(routing, waiter),
                Message::Release { drive, closed, drained } => {
                    self.close_failed_drives();
                    self.owners.advance(&mut self.cx);
                    self.cx.queues.await_drain(drive, drained);
                    drop(closed);
                }
                Message::Attach(id, queue, report) => {
                    let position = self.cx.drive(id).superblock.position;
                    let _ = report.send(self.cx.queues.attach(id, position, *queue));
                }
                Message::Adopt(id, journal, on_adopted) => self.owners.adopt_soon(id, *journal, on_adopted),
                Message::AdminReply(index, reply) => {
                    self.requests[index].state = State::Admin(Admin::of_reply(reply));
                    self.advance(index);
                }
                Message::Returned(index, state) => self.on_returned(index, state),
                Message::Resume(index) => self.advance(index),
                Message::Feed(event) => self.on_feed_event(event),
                Message::Repair(key, version, waiter) => self.repair(key, version, waiter),
                Message::Repaired(index, has_worked) => {
                    let State::Get(get) = &mut self.requests[index].state else {
                        unreachable!("only a GET awaits a repair")
                    };
                    get.on_repaired(has_worked, &self.cx);
                    self.advance(index);
                }
            }
        }
        if self.is_release_due {
            self.release_held();
        }
        any
    }

    /// With the parts of the worker that it leaves out.
    #[inline(always)]
    fn split(&mut self, transport: usize) -> (Intake<'_>, &mut dyn Transport, &Stopwatch) {
        let Context {
            transports,
            clients,
            shard_state,
            routing,
            held,
            permit,
            worker,
            stopwatch,
            timer,
            is_draining,
            ..
        } = &mut self.cx;
        let intake = Intake {
            transport,
            dialect: transports[transport].dialect(),
            shard_state,
            routing,
            held,
            permit,
            counters: shard_state.counters(*worker),
            timer,
            worker: *worker,
            is_draining: *is_draining,
            clients,
            requests: &mut self.requests,
            tables: &mut self.tables,
            lookups: &mut self.lookups,
            arrived: &mut self.arrived,
            fetched: &mut self.fetched,
        };
        (intake, &mut *transports[transport], stopwatch)
    }

    fn poll_transports(&mut self, now: Instant) -> bool {
        let mut busy = false;
        for transport in 0..self.cx.transports.len() {
            let (mut intake, polled, stopwatch) = self.split(transport);
            let receive = || {
                let any = polled.poll(now, &mut intake);
                intake.admit_gets();
                any
            };
            busy |= stopwatch.time_if(LoopPhase::Receive, receive, |&any| any);
        }
        busy | self.store_fetched()
    }

    fn store_fetched(&mut self) -> bool {
        let (any, mut bytes) = (!self.fetched.is_empty(), 0);
        while bytes < STEP_BYTES
            && let Some((tag, slice)) = self.fetched.pop_front()
        {
            bytes += slice.as_ref().map_or(0, Slice::size);
            let (index, lane) = RequestIndex::of_fetch(tag);
            self.requests[index].upload().on_fetched(lane, slice.map(Slice::into_buf));
            self.advance(index);
        }
        any
    }

    fn reclaim_memory(&mut self, now: Instant) {
        let is_wanted = self.cx.memory.waiting.is_arena_wanted() || self.cx.memory.quota.is_nearly_used_up();
        // The pause starts at the step after a pass, however long that took.
        if is_wanted && now >= *self.next_reclaim.get_or_insert(now + RECLAIM_INTERVAL) {
            let mut spill_budget = SPILL_BYTES;
            self.cx.transports.iter_mut().for_each(|transport| transport.reclaim(now, &mut spill_budget));
            self.next_reclaim = None;
        }
    }

    /// Serves each queue in order, until its first request has to wait for the same thing again.
    fn wake_waiters(&mut self) -> bool {
        let (mut next, mut moves, waiters) = (0, 0, self.requests.len());
        while let Some(resource) = self.cx.memory.waiting.resource(next) {
            while let Some(waiter) = self.cx.memory.waiting.first(resource) {
                self.cx.memory.waiting.turn = Some(resource);
                let blocked_on = self.try_advance(waiter.index);
                self.cx.memory.waiting.turn = None;
                if blocked_on == Some(resource) {
                    next += 1;
                    break;
                }
                let has_slow_clients = self.cx.memory.has_slow_clients();
                self.cx.memory.waiting.remove_first(resource, has_slow_clients);
                if let Some(other) = blocked_on {
                    // The time behind its own connection's requests gives it no claim on the others.
                    let waiter = if resource.is_shared() { waiter } else { self.newest_waiter(waiter.index) };
                    self.wait_for(other, waiter);
                }
                moves += 1;
                debug_assert!(moves <= 8 * waiters * waiters, "requests go round the queues in a circle");
            }
        }
        moves > 0
    }

    fn advance(&mut self, index: RequestIndex) {
        if let Some(resource) = self.try_advance(index) {
            let waiter = self.newest_waiter(index);
            self.wait_for(resource, waiter);
        }
    }

    fn newest_waiter(&mut self, index: RequestIndex) -> Waiter {
        let group = self.cx.clients.get(self.requests[index].caller.client).group();
        self.cx.memory.waiting.newest(index, group)
    }

    fn wait_for(&mut self, resource: Resource, waiter: Waiter) {
        match resource {
            Resource::Arena => self.cx.counters().memory_waits.add(1),
            Resource::ClientShare(_) => self.cx.counters().connection_waits.add(1),
            Resource::DriveShare(_) => {
                self.cx.counters().drive_waits.add(self.cx.memory.drives_lack_memory().into())
            }
        }
        self.cx.memory.wait_for(resource, waiter, self.requests[waiter.index].is_midway());
    }

    fn try_advance(&mut self, index: RequestIndex) -> Option<Resource> {
        let request = &mut self.requests[index];
        let progress = request.advance(index, &mut self.cx);
        if !matches!(progress, Progress::Done) {
            request.trace.wait_for(request.awaited(&progress), self.cx.timer.now_ns());
        }
        if request.caller.is_in_line && (matches!(progress, Progress::Done) || !request.lacks_room()) {
            request.caller.is_in_line = false;
            self.arrived.extend(self.cx.clients.leave_line(request.caller.client));
        }
        match progress {
            Progress::Pending => None,
            Progress::Blocked(resource) => Some(resource),
            Progress::Done => {
                request.finish(index, &mut self.cx);
                self.requests.vacate(index);
                self.pass_barriers(index);
                None
            }
        }
    }

    fn tick(&mut self, now: Instant) {
        self.next_tick = Some(now + TICK);
        self.cx.shard_state.note_tick(self.cx.worker, now);
        self.fail_silent_drives();
        self.close_failed_drives();
        self.owners.tick(now, &self.cx);
        for (position, writes) in self.cx.queues.bulk_writes() {
            let ShardState { writes_limited_until, epoch, .. } = &*self.cx.shard_state;
            writes.tick(
                self.writes_beside_reads,
                &writes_limited_until[position],
                now.saturating_duration_since(*epoch),
            );
        }
        self.begin_expiry_pass();
        self.cx.clients.rank(now);
        self.learner.iter_mut().for_each(|learner| learner.tick(&self.cx));
        [FeedEvent::News, FeedEvent::Progress].into_iter().for_each(|event| self.on_feed_event(event));
        let has_space_waiters =
            self.cx.shard_state.shard.drives().any(|(_, drive)| drive.has_space_waiters());
        let is_contended =
            has_space_waiters || self.cx.memory.is_contended() || self.cx.memory.quota.is_short();
        let limit = if is_contended { CONTENDED_STALL_LIMIT } else { STALL_LIMIT };
        self.cx.transports.iter_mut().for_each(|transport| transport.expire(now, limit));
        for index in self.cx.clients.late_writes() {
            let limit = if has_space_waiters { CONTENDED_STALL_LIMIT } else { STALL_LIMIT };
            self.requests[index].committing().expire(limit, &self.cx);
        }
        if has_space_waiters && !self.cx.memory.waiting.is_empty() {
            for request in self.requests.entries() {
                if let State::Put(Put::Uploading(upload)) = &mut request.state {
                    upload.yield_memory(&self.cx);
                }
            }
        }
    }

    fn fail_silent_drives(&mut self) {
        let Context { queues, shard_state, .. } = &mut self.cx;
        let limit = narrow(self.io_timeout.as_millis().div_ceil(TICK.as_millis()));
        queues.tick(limit, |drive, fault| {
            shard_state.shard.drive(drive).fail(match fault {
                IoError::TimedOut => format!("an I/O took more than {:?}, the `io_timeout`", self.io_timeout),
                _ => fault.to_string(),
            });
        });
    }

    fn close_failed_drives(&mut self) {
        let Context { queues, shard_state, clients, .. } = &mut self.cx;
        while let Some(failed) =
            { queues.open_drives().find(|&drive| shard_state.shard.drive(drive).has_failed()) }
        {
            queues.close(failed);
            clients.reset_accounts();
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // After a panic, the others must not wait for this one.
        self.cx.shard_state.note_drained(self.cx.worker);
    }
}
