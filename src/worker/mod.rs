//! The loop: one thread's requests, from the transports to the drives and back.
//!
//! ```text
//! GET  request -> index -> drive reads into arena -> CRC -> RDMA WRITE from the same bytes -> reply
//! PUT  request -> RDMA READ into arena -> CRC -> drive writes the same bytes -> journal -> reply
//! ```
//! Invariants:
//! - [`Worker::step`] never blocks, and takes the time as an argument.
//! - A request that waits for memory holds none, so every accepted request can finish.
//! - A request ends only when all of its I/O has come back.

mod checkpoint;
mod commit;
mod context;
mod get;
mod intake;
mod mirror;
mod peers;
mod put;
mod queues;
mod request;
mod team;
mod waiting;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use slab::Slab;

pub use team::Team;

use self::commit::Committer;
use self::context::Context;
use self::intake::Intake;
use self::queues::Tag;
use self::request::{Active, Progress, SlotId};
use self::team::Message;
use self::waiting::Resource;
use crate::config::Verify;
use crate::device::{Completion, Device, DriveId};
use crate::host::wake::Watch;
use crate::limits::{CHUNK, MAX_RECORD, PAGE};
use crate::memory::{Arena, Slice};
use crate::store::{BATCH_PAGES, Journal};
use crate::transport::Transport;

/// A step stops reaping after this much, so that the bytes it has checked leave while they are
/// in cache and the drives get new work before they run dry.
const REAP_BYTES: usize = CHUNK;
const TICK: Duration = Duration::from_millis(250);
/// How long a client may hold arena memory without moving data, and how long while others wait.
const STALL_LIMIT: Duration = Duration::from_secs(120);
const CONTENDED_STALL_LIMIT: Duration = Duration::from_secs(5);

/// What a worker is made of.
pub struct Parts {
    pub index: usize,
    pub team: std::sync::Arc<Team>,
    pub verify: Verify,
    /// At least [`min_arena`] large.
    pub arena: Arena,
    pub device: Box<dyn Device>,
    pub transports: Vec<Box<dyn Transport>>,
    /// Of the drives that [`Team::owner_of`] gives to this worker.
    pub journals: Vec<(DriveId, Journal)>,
}

/// The smallest arena for a worker that owns this many journals.
pub fn min_arena(journals: usize) -> usize {
    // Two copies each of the journal and the checkpoint.
    Arena::footprint(4 * journals, BATCH_PAGES * PAGE) + 2 * MAX_RECORD
}

pub struct Worker {
    cx: Context,
    requests: Slab<Active>,
    arrived: VecDeque<SlotId>,
    fetched: Vec<(u64, Option<Slice>)>,
    committers: Vec<Committer>,
    next_tick: Option<Instant>,
    is_draining: bool,
}

impl Worker {
    pub fn new(mut parts: Parts) -> Self {
        let journals = std::mem::take(&mut parts.journals).into_iter();
        let committers =
            journals.map(|(drive, journal)| Committer::new(drive, journal, &parts.arena)).collect();
        Self {
            cx: Context::new(parts),
            requests: Slab::new(),
            arrived: VecDeque::new(),
            fetched: Vec::new(),
            committers,
            next_tick: None,
            is_draining: false,
        }
    }

    /// Does all that can be done at once, old work first. Returns whether there was any.
    pub fn step(&mut self, now: Instant) -> bool {
        let mut busy = self.reap();
        busy |= self.read_mail();
        busy |= self.poll_transports(now);
        busy |= self.wake_waiters();
        while let Some(slot) = self.arrived.pop_front() {
            self.advance(slot);
        }
        for committer in &mut self.committers {
            busy |= committer.advance(&mut self.cx);
        }
        self.cx.queues.ring();
        for transport in &mut self.cx.transports {
            busy |= transport.flush(now);
        }
        if self.next_tick.is_none_or(|tick| now >= tick) {
            self.tick(now);
        }
        busy
    }

    fn reap(&mut self) -> bool {
        let mut reaped = 0;
        while reaped < REAP_BYTES
            && let Some(Completion { io, result }) = self.cx.queues.reap()
        {
            reaped += io.size().max(PAGE);
            let (drive, tag, buf) = (io.drive, Tag::unpack(io.tag), io.into_buf());
            match (tag, buf) {
                (Tag::Request(slot, lane), Some(buf)) => {
                    self.requests[slot.0].on_io(lane, buf, result, &mut self.cx);
                    self.advance(slot);
                }
                (_, buf) => committer_of(&mut self.committers, drive).on_io(tag, buf, result, &mut self.cx),
            }
        }
        reaped > 0
    }

    fn read_mail(&mut self) -> bool {
        let mut any = false;
        while let Some(message) = self.cx.next_message() {
            any = true;
            match message {
                Message::Commit(drive, commit) => committer_of(&mut self.committers, drive).enqueue(commit),
                Message::Verdict(slot, answer) => {
                    self.requests[slot.0].on_verdict(answer);
                    self.advance(slot);
                }
            }
        }
        any
    }

    fn poll_transports(&mut self, now: Instant) -> bool {
        let mut busy = false;
        let Context { transports, peers, team, index, .. } = &mut self.cx;
        for (transport, polled) in transports.iter_mut().enumerate() {
            let mut intake = Intake {
                transport,
                shard: &team.shard,
                counters: team.counters(*index),
                is_draining: self.is_draining,
                peers,
                requests: &mut self.requests,
                arrived: &mut self.arrived,
                fetched: &mut self.fetched,
            };
            busy |= polled.poll(now, &mut intake);
        }
        let mut fetched = std::mem::take(&mut self.fetched);
        for (tag, slice) in fetched.drain(..) {
            let Tag::Request(slot, lane) = Tag::unpack(tag) else { unreachable!("only requests fetch") };
            self.requests[slot.0].on_fetched(lane, slice);
            self.advance(slot);
        }
        self.fetched = fetched;
        busy
    }

    /// Serves each queue in order, until its first request has to wait for the same thing again.
    fn wake_waiters(&mut self) -> bool {
        let mut any = false;
        let mut next = 0;
        while let Some(resource) = self.cx.waiting.resource(next) {
            while let Some(slot) = self.cx.waiting.first(resource) {
                self.cx.waiting.turn = Some(resource);
                let blocked_on = self.try_advance(slot);
                self.cx.waiting.turn = None;
                if blocked_on == Some(resource) {
                    next += 1;
                    break;
                }
                self.cx.waiting.remove_first(resource);
                blocked_on.into_iter().for_each(|other| self.cx.wait_for(other, slot));
                any = true;
            }
        }
        any
    }

    fn advance(&mut self, slot: SlotId) {
        if let Some(resource) = self.try_advance(slot) {
            self.cx.wait_for(resource, slot);
        }
    }

    fn try_advance(&mut self, slot: SlotId) -> Option<Resource> {
        match self.requests[slot.0].advance(slot, &mut self.cx) {
            Progress::Pending => None,
            Progress::Blocked(resource) => Some(resource),
            Progress::Done => {
                self.requests.remove(slot.0).finish(&mut self.cx);
                None
            }
        }
    }

    fn tick(&mut self, now: Instant) {
        self.next_tick = Some(now + TICK);
        let limit = if self.cx.waiting.has(Resource::Arena) { CONTENDED_STALL_LIMIT } else { STALL_LIMIT };
        self.cx.transports.iter_mut().for_each(|transport| transport.expire(now, limit));
    }

    /// Sleeps until a client, a drive, another worker or the next tick needs this worker.
    pub fn sleep(&mut self, now: Instant, is_called_off: impl Fn() -> bool) {
        let team = std::sync::Arc::clone(&self.cx.team);
        let waker = team.waker(self.cx.index);
        if !self.can_sleep(&mut Watch::default()) {
            return;
        }
        waker.prepare();
        self.cx.transports.iter_mut().for_each(|transport| transport.arm());
        let mut watch = Watch::default();
        if !self.step(now) && !is_called_off() && self.can_sleep(&mut watch) {
            waker.sleep(watch, TICK);
        } else {
            waker.cancel();
        }
    }

    fn can_sleep<'a>(&'a self, watch: &mut Watch<'a>) -> bool {
        self.cx.queues.watch(watch) && self.cx.transports.iter().all(|transport| transport.watch(watch))
    }

    /// Refuses new requests from now on.
    pub fn drain(&mut self) {
        self.is_draining = true;
    }

    /// Whether every worker has answered its last request, and that answer's payload has left.
    pub fn is_team_drained(&self) -> bool {
        if self.is_draining && self.requests.is_empty() && self.cx.peers.hold_nothing() {
            self.cx.team.note_drained(self.cx.index);
        }
        self.cx.team.is_drained()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // After a panic, the others must not wait for this one.
        self.cx.team.note_drained(self.cx.index);
    }
}

fn committer_of(committers: &mut [Committer], drive: DriveId) -> &mut Committer {
    let owned = committers.iter_mut().find(|committer| committer.drive() == drive);
    owned.expect("only a drive's owner is given its commits and writes its metadata")
}
