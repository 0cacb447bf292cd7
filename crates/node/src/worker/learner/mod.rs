//! The receiving side of copying, on a shard's first worker. It follows the [feeds](super::feed) of the primaries whose
//! slots the shard backs or learns, and that of a resize. It also repairs damaged values, and deletes needless ones.
//!
//! Invariants:
//! - A key has one task at a time, so its changes land in order.
//! - The shard serves a slot that it has followed only once no task of that slot runs, and no lease on it does.

mod backlog;
mod detector;
mod grants;
mod peer;
mod port;
mod purge;
mod repairs;
mod session;
mod stream;
mod tasks;

use std::collections::btree_map::{BTreeMap, Entry};
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::time::{Duration, Instant};

pub use self::peer::PeerConfig;

use self::backlog::Queue;
use self::detector::FailureDetector;
use self::grants::Grants;
use self::peer::{Arrival, Peer};
use self::purge::Purger;
use self::repairs::Repairs;
use self::stream::Stream;
use self::tasks::{Host, Origin, Outcome, Task, Tasks};
use super::Worker;
use super::admin::next_page;
use super::context::Context;
use super::feed::RESIZE;
use super::message::{Message, Requester};
use super::routing::Source;
use super::times::TICK;
use crate::cluster::Id;
use nvmerail_proto::limits::narrow;
use nvmerail_proto::slots::{Slot, SlotSet};
use nvmerail_proto::wire::{Failure, Status, Version};
use nvmerail_sys::host::wake::Watch;

/// While nothing is being copied, a busy worker looks at its peers once in this time for each. A look may be a system call.
const PEER_INTERVAL: Duration = Duration::from_micros(50);
/// A failure is shown for this long.
const FAILURE_LIFE: Duration = Duration::from_secs(5);

/// How a shard copies.
#[derive(Clone)]
pub struct LearnerConfig {
    /// In bytes a second.
    pub rate: u64,
    pub peers: PeerConfig,
}

pub struct Learner {
    config: PeerConfig,
    tasks: Tasks,
    streams: BTreeMap<Id, Stream>,
    peers: BTreeMap<Id, Peer>,
    grants: Grants,
    purger: Purger,
    repairs: Repairs,
    detector: FailureDetector,
    /// Whether the coordinator waits to hear that the awaited slots may be served.
    is_clearing: bool,
    /// It has nothing to do before this, unless a task runs.
    next_look: Option<Instant>,
    /// For each [`Queue`], the source that has last had its turn.
    turns: [Id; 3],
}

impl Worker {
    /// Has it go by a new routing. Only the first worker has one, and only once that is needed.
    pub(super) fn wake_learner(&mut self) {
        if let Some(config) = self.learner_config.take_if(|_| self.cx.routing.needs_a_learner()) {
            self.learner = Some(Box::new(Learner::new(config, &mut self.cx)));
        }
        self.learner.iter_mut().for_each(|learner| learner.reroute(&self.cx));
    }

    pub(super) fn repair(&mut self, key: Box<[u8]>, version: Version, waiter: Option<Requester>) {
        match (&mut self.learner, waiter) {
            (Some(learner), _) => {
                learner.repairs.add(key, version, waiter, &self.cx);
                learner.next_look = None;
            }
            (None, Some(Requester { worker, index })) => {
                self.cx.post(worker, Message::Repaired(index, false))
            }
            (None, None) => {}
        }
    }

    /// Returns whether it did anything.
    #[inline]
    pub(super) fn advance_learner(&mut self) -> bool {
        let Self { learner: Some(learner), cx, requests, arrived, fetched, .. } = self else {
            return false;
        };
        (!learner.tasks.is_idle() || learner.next_look.is_none_or(|time| cx.now >= time))
            && learner.advance(cx.is_draining, &mut Host { cx, requests, arrived, fetched })
    }
}

impl Learner {
    fn new(LearnerConfig { rate, peers }: LearnerConfig, cx: &mut Context) -> Self {
        Self {
            config: peers,
            tasks: Tasks::new(rate, cx),
            streams: BTreeMap::new(),
            peers: BTreeMap::new(),
            grants: Grants::new(cx.routing.granted_before.clone(), cx.shard_state.clock.now()),
            purger: Purger::default(),
            repairs: Repairs::default(),
            detector: FailureDetector::default(),
            is_clearing: false,
            next_look: None,
            turns: Default::default(),
        }
    }

    fn reroute(&mut self, cx: &Context) {
        let (routing, now) = (&*cx.routing, cx.shard_state.clock.now());
        let own =
            routing.map.as_ref().and_then(|map| map.shards[routing.assignment.number].id).unwrap_or_default();
        let is_resizing = routing.drives.is_resizing() && !routing.deletes_strays;
        let slots = SlotSet::of(narrow(routing.drives.members().moved_slots())..=Slot::LAST.0);
        let resize = is_resizing.then(|| Source { id: RESIZE, slots, backed: SlotSet::default() });
        let sources =
            BTreeMap::from_iter(routing.sources.iter().chain(&resize).map(|source| (source.id, source)));
        for &id in sources.keys() {
            self.streams
                .entry(id)
                .or_insert_with(|| Stream::new(id, if id == RESIZE { RESIZE } else { own }, now));
        }
        for (id, stream) in &mut self.streams {
            let (wanted, backed) = sources
                .get(id)
                .map(|source| (source.slots.clone(), source.backed.clone()))
                .unwrap_or_default();
            stream.follow(wanted, backed, now);
        }
        self.purger.review(routing);
        (self.is_clearing, self.next_look) = (!routing.awaited.is_empty(), None);
        if self.is_clearing {
            self.cancel_needless_reads();
        }
    }

    pub fn tick(&mut self, cx: &Context) {
        self.tasks.limiter.tick();
        self.purger.review(&cx.routing);
        self.streams.values_mut().for_each(|stream| stream.tick(cx));
        self.cancel_needless_reads();
        self.review_peers(cx);
        let backed = self.streams.iter().filter(|(_, stream)| stream.is_backup);
        self.detector.tick(&Vec::from_iter(backed.map(|(&id, stream)| (id, stream.heard_at))), cx);
        let failures = self.streams.values().filter_map(|stream| stream.failure.as_ref());
        let last = failures.filter(|(time, _)| cx.now < *time + FAILURE_LIFE).max();
        cx.shard_state.moves.lock().stalls[0] = last.map(|(_, text)| text.clone());
        self.next_look = None;
    }

    /// Their source may hang, and the next one waits for their tasks to end.
    fn cancel_needless_reads(&mut self) {
        let is_needless = |number| match self.tasks.task(number) {
            Task { origin: Origin::Source(id, _), sort_key, .. } => {
                self.streams.get(id).is_none_or(|stream| !stream.follows(*sort_key))
            }
            _ => false,
        };
        self.peers.values_mut().for_each(|peer| peer.cancel_reads(is_needless));
    }

    /// Drops those that are no longer needed, or that have another address now.
    fn review_peers(&mut self, cx: &Context) {
        self.peers.retain(|&id, peer| {
            let number = cx.routing.map.as_ref().and_then(|map| map.number_of(id));
            let is_current = number.is_some_and(|number| peer.leads_to(number, &cx.routing.assignment));
            if !is_current {
                peer.cancel_all();
            }
            let is_needed =
                self.streams.contains_key(&id) || self.tasks.running().any(|task| task.peer() == Some(id));
            peer.is_busy() || (is_current && is_needed)
        });
    }

    /// Comes last before a sleep. `false` means that the worker must not sleep.
    pub fn arm(&mut self) -> bool {
        self.next_look = None;
        self.peers.values_mut().all(Peer::arm)
    }

    /// Returns how long the worker may sleep.
    pub fn watch<'a>(&'a self, watch: &mut Watch<'a>, now: Instant) -> Duration {
        self.peers.values().for_each(|peer| peer.watch(watch));
        let waits = self.streams.values().filter_map(|stream| stream.resume_at);
        waits.map(|time| time.saturating_duration_since(now)).fold(TICK, Duration::min)
    }

    fn advance(&mut self, is_draining: bool, host: &mut Host<'_>) -> bool {
        let mut busy = self.tasks.advance(&mut self.peers, host);
        busy |= self.receive(host);
        for (task, outcome) in std::mem::take(&mut self.tasks.ended) {
            match (task.origin, outcome) {
                (Origin::Source(id, _), outcome) => {
                    if let Some(stream) = self.streams.get_mut(&id) {
                        stream.on_ended(task, outcome, host.cx);
                    }
                }
                (Origin::Repair(_), outcome) => self.repairs.on_ended(task, &outcome, host.cx),
                (Origin::Purge, Outcome::Failed(_)) => self.purger.give_up(),
                (Origin::Purge, _) => {}
            }
        }
        busy |= self.start_repairs(host);
        if !is_draining {
            busy |= self.purger.advance(&self.tasks, host.cx) | self.start_tasks(host) | self.send(host.cx);
        }
        self.streams.retain(|_, stream| !stream.is_over());
        if self.is_clearing {
            self.clear_awaited_slots(host.cx);
        }
        let is_idle = self.streams.is_empty()
            && self.peers.is_empty()
            && self.purger.is_idle()
            && self.repairs.is_empty()
            && !self.is_clearing;
        let pause = if is_idle { TICK } else { PEER_INTERVAL * narrow::<u32, _>(self.peers.len()) };
        self.next_look = (!busy).then(|| host.cx.now + pause);
        busy
    }

    fn clear_awaited_slots(&mut self, cx: &Context) {
        let awaited = &cx.routing.awaited;
        self.is_clearing = self.grants.cover_any(awaited, cx.shard_state.clock.now())
            || self.tasks.running().any(|task| !task.is_resize() && awaited.contains(task.sort_key.slot()));
        if !self.is_clearing {
            cx.shard_state.moves.lock().cleared = cx.routing.number;
            cx.shard_state.moves.wake_coordinator();
        }
    }

    /// Returns whether anything has come.
    fn receive(&mut self, host: &mut Host<'_>) -> bool {
        let mut any = false;
        for (id, peer) in &mut self.peers {
            while let Some(arrival) = peer.poll() {
                match (arrival, self.streams.get_mut(id)) {
                    (Arrival::Read(task, tag, slice), _) => self.tasks.on_read(task, tag, slice, host),
                    (Arrival::Page(page), Some(stream)) => stream.on_page(page, &mut self.grants, host.cx),
                    (Arrival::Confirmed(result), Some(stream)) => stream.on_confirmed(result, host.cx),
                    (_, None) => unreachable!("a stream outlives its requests"),
                }
                any = true;
            }
        }
        if let Some(stream) = self.streams.get_mut(&RESIZE)
            && let Some((session, _)) = stream.polling
            && let Some(page) = next_page((RESIZE, session), host.cx).transpose()
        {
            stream.on_page(page, &mut self.grants, host.cx);
            any = true;
        }
        any
    }

    /// Returns whether there was anything to say.
    fn send(&mut self, cx: &Context) -> bool {
        let (state, mut any) = (&cx.shard_state, false);
        for (&id, stream) in &mut self.streams {
            if let Some(confirm) = stream.next_confirm(&self.tasks, &self.grants, cx) {
                match self.peers.get_mut(&id) {
                    Some(peer) => peer.send_confirm(&confirm),
                    None if id == RESIZE => {
                        stream.on_confirmed(state.with_feed(|feed| feed.on_confirm(&confirm)), cx);
                        state.moves.wake_coordinator();
                    }
                    None => stream.on_confirmed(Err(gone()), cx),
                }
                any = true;
            }
            if let Some(poll) = stream.next_poll(&self.tasks, &mut self.grants, cx) {
                let sent = if id == RESIZE {
                    let session = state.with_feed(|feed| feed.on_poll(poll, &state.shard, state.clock.now()));
                    state.moves.wake_coordinator();
                    session.map(|session| stream.polling.iter_mut().for_each(|polling| polling.0 = session))
                } else {
                    connect(&mut self.peers, id, &self.config, cx).map(|peer| peer.send_poll(&poll))
                };
                sent.unwrap_or_else(|failure| stream.on_page(Err(failure), &mut self.grants, cx));
                any = true;
            }
        }
        any
    }

    fn start_repairs(&mut self, host: &mut Host<'_>) -> bool {
        let mut any = false;
        while self.tasks.may_start(4)
            && let Some(task) = self.repairs.next_task(&self.tasks, host)
        {
            // Without a peer its read fails, and the next copy is tried.
            task.peer().into_iter().for_each(|id| _ = connect(&mut self.peers, id, &self.config, host.cx));
            self.tasks.start(task, host);
            any = true;
        }
        any
    }

    /// Returns whether there were any.
    fn start_tasks(&mut self, host: &mut Host<'_>) -> bool {
        let mut any = false;
        while self.tasks.may_start(4) {
            let is_urgent = self.tasks.is_other_work_next();
            if !((is_urgent && self.start_other_work(4, host))
                || self.start_from(Queue::Changes, host)
                || self.start_other_work(3, host))
            {
                break;
            }
            any = true;
        }
        any
    }

    /// A shard that is a backup gives only so many quarters of its means to work that no client waits for.
    fn start_other_work(&mut self, quarters: usize, host: &mut Host<'_>) -> bool {
        let is_a_backup = self.streams.values().any(|stream| stream.is_backup);
        let may_start = self.tasks.may_start(if is_a_backup { quarters } else { 4 });
        self.start_from(Queue::Levelling, host)
            || (may_start && self.purger.start_task(&mut self.tasks, host))
            || (may_start && self.tasks.limiter.left() > 0 && self.start_from(Queue::Learning, host))
    }

    /// The streams take turns.
    fn start_from(&mut self, queue: Queue, host: &mut Host<'_>) -> bool {
        let Self { streams, tasks, turns, .. } = self;
        let turn = &mut turns[queue as usize];
        let started =
            [(Excluded(*turn), Unbounded), (Unbounded, Included(*turn))].into_iter().find_map(|ids| {
                streams
                    .range_mut(ids)
                    .find_map(|(&id, stream)| stream.start_task(queue, tasks, host).then_some(id))
            });
        started.map(|id| *turn = id).is_some()
    }
}

fn gone() -> Failure {
    Status::NotFound.because("that shard has left the map")
}

fn connect<'a>(
    peers: &'a mut BTreeMap<Id, Peer>,
    id: Id,
    config: &PeerConfig,
    cx: &Context,
) -> Result<&'a mut Peer, Failure> {
    let number = cx.routing.map.as_ref().and_then(|map| map.number_of(id)).ok_or_else(gone)?;
    Ok(match peers.entry(id) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(new) => new.insert(Peer::new(number, &cx.routing.assignment, config)?),
    })
}
