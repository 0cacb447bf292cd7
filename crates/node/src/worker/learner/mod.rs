//! The receiving side of a move, on a shard's first worker. It copies what a [feed](super::feed) names, from another
//! shard or from one of the shard's own drives, and it deletes what the shard no longer needs.
//!
//! Invariants:
//! - It does one job at a time, and a job ends only when none of its writes is in flight. So nothing that it began
//!   can land in a slot after the shard has come to serve it.
//! - It asks for a page only once all earlier ones are durable, so the changes of a key reach it one at a time. The
//!   pages of the scan may overlap, since they name each key once, and an empty page follows them.
//! - A session begins by deleting whatever an earlier one has left, so no key comes back that was deleted meanwhile.
//! - A job ends with any of the shard's mounts, since a drive that comes back may lack what was copied to it.

mod peer;
mod port;
mod purge;
mod tasks;

use std::time::{Duration, Instant};

pub use self::peer::PeerConfig;

use self::peer::{Arrival, Peer};
use self::purge::{Purge, is_needless};
use self::tasks::{Host, Task, Tasks};
use super::Worker;
use super::context::Context;
use super::routing::{RESIZE, Source};
use super::times::TICK;
use nvmerail_proto::placement::KeyHash;
use nvmerail_proto::slots::{Slot, SlotSet};
use nvmerail_proto::wire::{Failure, FeedEntry, FeedPage, FeedRequest, Phase, Status};
use nvmerail_store::{Mounts, Scan};
use nvmerail_sys::host::wake::Watch;

/// Between two requests for a page while the source has nothing to say.
const POLL: Duration = Duration::from_millis(1);
/// The wait after a failure doubles from `POLL` up to this.
const LONGEST_WAIT: Duration = Duration::from_millis(500);
/// A scan stops for a step after so many of its own, and while so many tasks wait.
const SCAN_STEPS: usize = 32;
const ENOUGH_TASKS: usize = 1024;

/// How a shard takes part in moves.
#[derive(Clone)]
pub struct LearnerConfig {
    /// In bytes a second.
    pub rate: u64,
    pub peers: PeerConfig,
}

struct Session {
    move_id: u64,
    mounts: Mounts,
    ticket: u64,
    /// Of the last page.
    phase: Option<Phase>,
    /// Over what earlier sessions have left.
    leftovers: Option<Scan>,
}

enum Job {
    /// With the number of the routing that called for it.
    Purge(Purge, u64, Scan),
    Learn(Session),
    /// It has been given up, and its last tasks are running out.
    Ending,
}

pub struct Learner {
    config: LearnerConfig,
    tasks: Tasks,
    job: Option<Job>,
    is_asking: bool,
    /// Of the current session, or of the last if there is none.
    peer: Option<Peer>,
    purged: Option<Purge>,
    /// Counts the sessions, so that the moves take turns.
    turn: usize,
    /// It starts nothing before this.
    resume_at: Option<Instant>,
    wait: Duration,
}

impl Worker {
    /// Has it look at the routing anew. Only the first worker has one, and only once that is needed.
    pub(super) fn wake_learner(&mut self) {
        if let Some(config) = self.learner_config.take_if(|_| self.cx.routing.needs_a_learner()) {
            let tasks = Tasks::new(config.rate, &mut self.cx);
            self.learner = Some(Box::new(Learner {
                config,
                tasks,
                job: None,
                is_asking: false,
                peer: None,
                purged: None,
                turn: 0,
                resume_at: None,
                wait: POLL,
            }));
        }
        self.learner.iter_mut().for_each(|learner| learner.resume_at = None);
    }

    /// Returns whether it did anything.
    #[inline]
    pub(super) fn advance_learner(&mut self) -> bool {
        let Self { learner: Some(learner), cx, requests, arrived, fetched, is_draining, .. } = self else {
            return false;
        };
        (learner.job.is_some() || learner.resume_at.is_none_or(|time| cx.now >= time))
            && learner.advance(*is_draining, &mut Host { cx, requests, arrived, fetched })
    }
}

impl Learner {
    pub fn tick(&mut self) {
        self.tasks.limiter.tick();
    }

    /// Comes last before a sleep. `false` means that the worker must not sleep.
    pub fn arm(&mut self) -> bool {
        self.peer.as_mut().filter(|_| self.job.is_some()).is_none_or(Peer::arm)
    }

    /// Returns how long the worker may sleep.
    pub fn watch<'a>(&'a self, watch: &mut Watch<'a>, now: Instant) -> Duration {
        self.peer.iter().filter(|_| self.job.is_some()).for_each(|peer| peer.watch(watch));
        self.resume_at.map_or(TICK, |time| time.saturating_duration_since(now).min(TICK))
    }

    fn advance(&mut self, is_draining: bool, host: &mut Host<'_>) -> bool {
        let mut busy = self.tasks.advance(self.peer.as_mut(), host);
        while let Some(arrival) = self.peer.as_mut().and_then(Peer::poll) {
            match arrival {
                Arrival::Page(page) => self.on_page(page, host.cx),
                Arrival::Read(task, tag, slice) => self.tasks.on_read(task, tag, slice, host),
            }
            busy = true;
        }
        if let Some(failure) = self.tasks.failure.take() {
            self.on_failure(failure, host.cx);
        }
        if self.resume_at.is_some_and(|time| host.cx.now < time) {
            return busy;
        }
        self.resume_at = None;
        if is_draining || !self.is_job_wanted(host.cx) {
            self.give_up();
        }
        busy | self.tasks.start(self.is_scanning(), host) | self.go_on(is_draining, host.cx)
    }

    fn is_scanning(&self) -> bool {
        matches!(&self.job, Some(Job::Learn(session)) if session.phase == Some(Phase::Scanning))
    }

    fn is_job_wanted(&self, cx: &Context) -> bool {
        let Some(Job::Learn(Session { move_id, phase, .. })) = self.job else {
            return !matches!(self.job, Some(Job::Ending));
        };
        // After the swap the map no longer has the move, but its source waits to hear of that.
        phase >= Some(Phase::Paused)
            || match cx.routing.drives.is_resizing() {
                true => move_id == RESIZE && !cx.routing.deletes_strays,
                false => cx.routing.sources.iter().any(|source| source.move_id == move_id),
            }
    }

    fn give_up(&mut self) {
        self.tasks.waiting.clear();
        self.job.iter_mut().for_each(|job| *job = Job::Ending);
    }

    fn pause(&mut self, cx: &Context) {
        self.resume_at = Some(cx.now + self.wait);
        self.wait = LONGEST_WAIT.min(2 * self.wait);
    }

    fn on_failure(&mut self, Failure { status, text }: Failure, cx: &Context) {
        // Trying the same keys again costs less than a new session.
        if !matches!(status, Status::Full | Status::Corrupt | Status::Io) {
            self.give_up();
        }
        // That one only says that the source is not ready.
        if status != Status::NotFound {
            cx.shard_state.moves.lock().stalls[0] = Some(text);
        }
        self.pause(cx);
    }

    /// Takes the next step of the job, or finds another. Returns whether it did anything.
    fn go_on(&mut self, is_draining: bool, cx: &Context) -> bool {
        let (shard, routing) = (&cx.shard_state.shard, &*cx.routing);
        let may_ask = self.is_scanning() || !self.tasks.is_running();
        let is_done = self.tasks.waiting.is_empty() && may_ask && !self.is_asking;
        match &mut self.job {
            Some(Job::Purge(_, _, scan)) if !scan.is_over() => {
                return delete_from(
                    scan,
                    |key, position| is_needless(key, position, routing),
                    &mut self.tasks,
                    cx,
                );
            }
            Some(Job::Learn(Session { move_id, leftovers: Some(scan), .. })) if !scan.is_over() => {
                let is_left_over = |key: &[u8], position| {
                    *move_id != RESIZE || routing.drives.position_of_key(key) != position
                };
                return delete_from(scan, is_left_over, &mut self.tasks, cx);
            }
            _ if !is_done => return false,
            Some(Job::Purge(purge, number, _)) => {
                if Purge::of(shard, routing).is_some_and(|now| now.mounts == purge.mounts) {
                    note_purged(*number, cx);
                    self.purged = Some(purge.clone());
                }
                self.job = None;
            }
            Some(Job::Learn(session)) if shard.mounts().is_ok_and(|mounts| mounts == session.mounts) => {
                self.ask_for_page(cx)
            }
            Some(Job::Learn(_)) => self.give_up(),
            Some(Job::Ending) => self.job = None,
            None => {
                self.job = if is_draining { None } else { self.next_job(cx) };
                self.resume_at = self.job.is_none().then_some(cx.now + TICK);
                return self.job.is_some();
            }
        }
        true
    }

    fn next_job(&mut self, cx: &Context) -> Option<Job> {
        let (shard, routing) = (&cx.shard_state.shard, &*cx.routing);
        let purge = Purge::of(shard, routing);
        if let Some(purge) = purge.clone().filter(|purge| self.purged.as_ref() != Some(purge)) {
            let scan = Scan::new(shard, purge.slots_since(self.purged.as_ref()));
            return Some(Job::Purge(purge, routing.number, scan));
        }
        purge.into_iter().for_each(|_| note_purged(routing.number, cx));
        let is_resizing = routing.drives.is_resizing();
        let source = routing.sources.get(self.turn % routing.sources.len().max(1)).filter(|_| !is_resizing);
        let is_offered = routing.batch.as_ref().is_some_and(|batch| batch.move_id == RESIZE);
        let is_needed = source.is_some() || is_offered;
        self.peer
            .take_if(|peer| !source.is_some_and(|source| peer.leads_to(source.shard, &routing.assignment)));
        let begun = is_needed.then(|| self.begin(source, cx)).transpose();
        if !matches!(begun, Ok(Some(_))) {
            cx.shard_state.moves.lock().stalls[0] = begun.as_ref().err().map(|failure| failure.text.clone());
        }
        begun.ok().flatten().map(Job::Learn)
    }

    fn begin(&mut self, source: Option<&Source>, cx: &Context) -> Result<Session, Failure> {
        let mounts = cx.shard_state.shard.mounts()?;
        if let (Some(source), None) = (source, &self.peer) {
            self.peer = Some(Peer::new(source.shard, &cx.routing.assignment, &self.config.peers)?);
        }
        let move_id = source.map_or(RESIZE, |source| source.move_id);
        Ok(Session { move_id, mounts, ticket: 0, phase: None, leftovers: None })
    }

    fn ask_for_page(&mut self, cx: &Context) {
        let Some(Job::Learn(session)) = &mut self.job else { return };
        let epoch = cx.routing.epoch().unwrap_or(0).into();
        let request = FeedRequest { move_id: session.move_id.into(), ticket: session.ticket.into(), epoch };
        self.is_asking = true;
        match &mut self.peer {
            Some(peer) => peer.ask_for_page(request),
            None => self.on_page(cx.shard_state.next_page(request, &cx.routing, cx.now), cx),
        }
    }

    fn on_page(&mut self, page: Result<FeedPage, Failure>, cx: &Context) {
        self.is_asking = false;
        let Some(Job::Learn(session)) = &mut self.job else { return };
        let is_local = session.move_id == RESIZE;
        let page = page.and_then(|page| {
            match page.phase < Phase::Paused
                && !is_local
                && cx
                    .routing
                    .served
                    .run_from(Slot(*page.slots.start()))
                    .is_some_and(|run| run.start() <= page.slots.end())
            {
                true => Err(Status::Unavailable.because(
                    "another shard offers slots that this one serves; see `nvmerail cluster status`",
                )),
                false => Ok(page),
            }
        });
        let FeedPage { ticket, phase, slots, entries } = match page {
            Ok(page) => page,
            Err(failure) => {
                // A source needs a moment to make its offer, so the next move gets its turn only after some tries.
                self.turn += usize::from(self.wait >= 32 * POLL);
                self.give_up();
                return self.on_failure(failure, cx);
            }
        };
        let drives = &cx.routing.drives;
        (session.ticket, session.phase, self.wait) = (ticket, Some(phase), POLL);
        cx.shard_state.moves.lock().stalls[0] = None;
        match phase {
            Phase::Opened => session.leftovers = Some(Scan::new(&cx.shard_state.shard, SlotSet::of(slots))),
            Phase::Swapped => {
                cx.shard_state.moves.lock().has_news = true;
                cx.shard_state.moves.wake_coordinator();
            }
            Phase::Done => return self.give_up(),
            _ => {}
        }
        self.resume_at = (phase >= Phase::CatchingUp && entries.is_empty()).then_some(cx.now + POLL);
        let task = |entry: FeedEntry| Task {
            position: if is_local {
                drives.target_of(KeyHash::of(&entry.key))
            } else {
                drives.position_of_key(&entry.key)
            },
            entry,
        };
        self.tasks.waiting.extend(entries.into_iter().map(task));
    }
}

fn note_purged(number: u64, cx: &Context) {
    if std::mem::replace(&mut cx.shard_state.moves.lock().purged, number) != number {
        cx.shard_state.moves.wake_coordinator();
    }
}

/// Returns whether it went on with the scan.
fn delete_from(
    scan: &mut Scan,
    is_chosen: impl Fn(&[u8], usize) -> bool,
    tasks: &mut Tasks,
    cx: &Context,
) -> bool {
    let has_room = tasks.waiting.len() < ENOUGH_TASKS;
    for _ in 0..SCAN_STEPS {
        if tasks.waiting.len() < ENOUGH_TASKS {
            scan.step(&cx.shard_state.shard, |position, value| {
                let task = || Task {
                    position,
                    entry: FeedEntry { key: value.key().into(), ..FeedEntry::default() },
                };
                tasks.waiting.extend(is_chosen(value.key(), position).then(task));
            });
        }
    }
    has_room
}
