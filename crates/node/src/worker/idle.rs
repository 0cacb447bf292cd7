//! Running the loop on a real clock: when a worker spins, when it sleeps, and what its time goes to.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Worker;
use super::context::Context;
use super::feed::FeedEvent;
use super::times::{RECLAIM_INTERVAL, TICK};
use nvmerail_proto::config::Idle;
use nvmerail_proto::limits::narrow;
use nvmerail_proto::stats::{Counter, Counters};
use nvmerail_sys::host::wake::Watch;

/// How long a worker polls after it last served a client. It spans a Python client's pause between two batches.
const SPIN: Duration = Duration::from_millis(1);
/// With this many bytes at every drive, polling gains nothing: none runs dry while the worker wakes, and a new request
/// would wait for longer at its drive. In a virtual machine it also takes the CPU from the host that serves them.
const LONG_QUEUE: usize = 4 << 20;
/// How often a drive that must be polled is, while it has only background work.
const BACKGROUND_POLL: Duration = Duration::from_millis(1);
/// For a worker with no background work, so that hundreds of them cost an idle node little.
const QUIET_SLEEP: Duration = Duration::from_secs(1);
const DRAIN_LIMIT: Duration = Duration::from_secs(5);

/// Picks the counter that some time goes to.
type TimeCounter = fn(&Counters) -> &Counter;

impl Worker {
    /// Serves until `is_stopping`, and then for as long as the shard needs to finish its requests.
    pub fn run(&mut self, idle: Idle, is_stopping: impl Fn() -> bool) {
        let mut now = Instant::now();
        let (mut last_served, mut awaited) = (now, None);
        while !is_stopping() {
            let (began, mut is_busy) = (now, self.step(now));
            if !is_busy && idle == Idle::Sleep && began - last_served >= self.spin() {
                is_busy = self.sleep(&is_stopping);
            } else if !is_busy && self.cx.queues.awaits_a_kernel_thread() {
                std::thread::yield_now();
            }
            now = Instant::now();
            if self.has_served {
                last_served = now;
            }
            // It changes only when there is work.
            awaited = (!is_busy).then(|| awaited.unwrap_or_else(|| self.awaited()));
            let counter = awaited.unwrap_or(|counters| &counters.busy_ns);
            counter(self.cx.counters()).add(narrow((now - began).as_nanos()));
        }
        // Another worker's requests may still need this one's journals, so all leave together.
        let deadline = Instant::now() + DRAIN_LIMIT;
        self.cx.is_draining = true;
        self.release_held();
        while !self.is_shard_drained() && Instant::now() < deadline {
            if !self.step(Instant::now()) {
                std::thread::sleep(SPIN);
            }
        }
    }

    fn spin(&self) -> Duration {
        if self.has_requests() && self.cx.queues.least_load() >= LONG_QUEUE { Duration::ZERO } else { SPIN }
    }

    /// A follower's poll is always there, and does not count.
    fn has_requests(&self) -> bool {
        self.requests.len() > self.cx.awaiting_feed[FeedEvent::News as usize].len()
    }

    fn awaited(&self) -> TimeCounter {
        let has_io = self.cx.queues.has_awaited();
        if !has_io && !self.cx.clients.hold_nothing() {
            |counters| &counters.awaiting_network_ns
        } else if has_io || self.has_requests() {
            |counters| &counters.awaiting_drives_ns
        } else {
            |counters| &counters.awaiting_requests_ns
        }
    }

    /// Sleeps until a client, a drive, another worker or the next tick needs this worker.
    /// Returns whether it found work instead.
    fn sleep(&mut self, is_stopping: impl Fn() -> bool) -> bool {
        let shard_state = Arc::clone(&self.cx.shard_state);
        let waker = &shard_state.worker(self.cx.worker).waker;
        if self.longest_sleep(&mut Watch::default()).is_none() {
            return false;
        }
        waker.prepare();
        self.cx.transports.iter_mut().for_each(|transport| transport.arm());
        let (is_busy, mut watch) = (self.step(Instant::now()), Watch::default());
        let is_armed = self.learner.as_mut().is_none_or(|learner| learner.arm());
        let most =
            self.learner.as_ref().map_or(Duration::MAX, |learner| learner.watch(&mut watch, self.cx.now));
        match self.longest_sleep(&mut watch) {
            Some(limit) if is_armed && !is_busy && !is_stopping() => waker.sleep(watch, limit.min(most)),
            _ => waker.cancel(),
        }
        is_busy
    }

    fn longest_sleep<'a>(&'a self, watch: &mut Watch<'a>) -> Option<Duration> {
        let limit = match self.cx.queues.watch(watch) {
            true if self.can_miss_ticks() => QUIET_SLEEP,
            true if self.cx.memory.waiting.is_arena_wanted() => RECLAIM_INTERVAL,
            true => TICK,
            false if self.cx.queues.has_awaited() => return None,
            false => BACKGROUND_POLL,
        };
        self.cx.transports.iter().all(|transport| transport.watch(watch)).then_some(limit)
    }

    /// Whether it has no scrub to pace, no I/O or transfer to time, and no failed drive to let go of.
    fn can_miss_ticks(&self) -> bool {
        let Context { queues, clients, shard_state, .. } = &self.cx;
        self.owners.is_empty()
            && self.learner.is_none()
            && self.requests.is_empty()
            && queues.outstanding() == 0
            && clients.hold_nothing()
            && !queues.open_drives().any(|drive| shard_state.shard.drive(drive).has_failed())
    }

    /// Whether every worker has answered its last request, and that answer's payload has left.
    fn is_shard_drained(&self) -> bool {
        if !self.has_requests() && self.cx.clients.hold_nothing() {
            self.cx.shard_state.note_drained(self.cx.worker);
        }
        self.cx.shard_state.is_drained()
    }
}
