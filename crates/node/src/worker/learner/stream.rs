//! Following one source, from session to session: when to poll it, what to confirm, and what to do about failures.

use std::time::{Duration, Instant};

use super::backlog::{Queue, Reason};
use super::grants::Grants;
use super::session::Session;
use super::tasks::{Host, Origin, Outcome, Task, Tasks, spare_bytes};
use crate::cluster::Id;
use crate::worker::context::Context;
use crate::worker::feed::RESIZE;
use nvmerail_proto::config::WhenFull;
use nvmerail_proto::slots::SlotSet;
use nvmerail_proto::wire::{Failure, FeedConfirm, FeedEntry, FeedPage, FeedPoll, Status};
use nvmerail_store::SortKey;

/// The wait after a failure doubles from the first to the longest.
const FIRST_WAIT: Duration = Duration::from_millis(1);
const LONGEST_WAIT: Duration = Duration::from_millis(250);
/// How long it leaves slots alone that it has failed to learn.
const LEARNING_WAIT: Duration = Duration::from_secs(1);

pub struct Stream {
    source: Id,
    follower: Id,
    wanted: SlotSet,
    backed: SlotSet,
    /// Whether there are any of those.
    pub is_backup: bool,
    /// When the source last claimed all of those.
    pub heard_at: Duration,
    session: Option<Session>,
    /// The session of the poll that is in flight, if one is, and the epoch that it has named.
    pub polling: Option<(u64, u64)>,
    /// Whether it has asked for that poll to be answered.
    has_ended_poll: bool,
    is_confirming: bool,
    confirmed: Vec<u64>,
    /// Whether it may have something to tell the source besides those.
    may_have_news: bool,
    /// A key that it must copy as a backup, and has failed to.
    stuck_on: Option<SortKey>,
    /// The slots that it has failed to learn, and when it tries again.
    withheld: Option<(SlotSet, Instant)>,
    /// It opens no session, and starts no task, before this.
    pub resume_at: Option<Instant>,
    wait: Duration,
    /// Why it has last failed.
    pub failure: Option<(Instant, String)>,
}

impl Stream {
    pub fn new(source: Id, follower: Id, now: Duration) -> Self {
        Self {
            source,
            follower,
            wanted: SlotSet::default(),
            backed: SlotSet::default(),
            is_backup: false,
            heard_at: now,
            session: None,
            polling: None,
            has_ended_poll: false,
            is_confirming: false,
            confirmed: Vec::new(),
            may_have_news: true,
            stuck_on: None,
            withheld: None,
            resume_at: None,
            wait: FIRST_WAIT,
            failure: None,
        }
    }

    pub fn follow(&mut self, wanted: SlotSet, backed: SlotSet, now: Duration) {
        if !std::mem::replace(&mut self.is_backup, !backed.is_empty()) {
            self.heard_at = now;
        }
        self.session.iter_mut().for_each(|session| session.narrow(&wanted));
        self.withheld.iter_mut().for_each(|(slots, _)| *slots = slots.without(&backed));
        self.stuck_on.take_if(|key| !backed.contains(key.slot()));
        self.resume_at.take_if(|_| wanted != self.wanted);
        (self.wanted, self.backed, self.may_have_news) = (wanted, backed, true);
    }

    pub fn tick(&mut self, cx: &Context) {
        self.withheld.take_if(|(_, until)| cx.now >= *until);
        self.may_have_news = true;
    }

    /// Whether it wants nothing, and the source has heard of that.
    pub fn is_over(&self) -> bool {
        self.polling.is_none()
            && !self.is_confirming
            && self.wanted.is_empty()
            && self.session.as_ref().is_none_or(|session| session.told.is_empty())
    }

    pub fn follows(&self, key: SortKey) -> bool {
        self.session.as_ref().is_some_and(|session| session.slots.contains(key.slot()))
    }

    fn pause(&mut self, failure: Failure, cx: &Context) {
        self.resume_at = Some(cx.now + self.wait);
        self.wait = LONGEST_WAIT.min(2 * self.wait);
        // That one only says that the source is not ready.
        if failure.status != Status::NotFound {
            self.failure = Some((cx.now, failure.text));
        }
    }

    pub fn end_session(&mut self, failure: Failure, cx: &Context) {
        (self.session, self.stuck_on) = (None, None);
        self.confirmed.clear();
        self.pause(failure, cx);
    }

    /// What the next poll would want, and report as level.
    fn news(&self, session: &Session, tasks: &Tasks, grants: &Grants, now: Duration) -> (SlotSet, SlotSet) {
        // A resize and another source never write to the same drive.
        let may_collide =
            |task: &&Task| task.origin == Origin::Purge || task.is_resize() == (self.source == RESIZE);
        let busy = tasks.running().filter(may_collide).map(|task| task.sort_key.slot()).collect();
        let mut wanted = session.may_ask_for(&self.wanted, &busy);
        self.withheld.iter().for_each(|(slots, _)| wanted = wanted.without(slots));
        let is_listed = |task: &&Task| matches!(task.origin, Origin::Source(id, Reason::Levelling | Reason::Learning) if id == self.source);
        let mut level = session
            .level()
            .without(&tasks.running().filter(is_listed).map(|task| task.sort_key.slot()).collect());
        // If it were handed such a slot now, its clients would wait.
        if let Some(forgotten) = grants.forgotten(now).filter(|_| self.source != RESIZE) {
            level = level.without(&forgotten.without(&self.backed));
        }
        (wanted, level)
    }

    /// `None` unless it is time for one. With it the shard grants a lease.
    pub fn next_poll(&mut self, tasks: &Tasks, grants: &mut Grants, cx: &Context) -> Option<FeedPoll> {
        self.resume_at.take_if(|time| cx.now >= *time);
        if self.polling.is_some()
            || self.is_over()
            || (self.session.is_none() && (self.resume_at.is_some() || self.wanted.is_empty()))
        {
            return None;
        }
        let (shard, now) = (&cx.shard_state.shard, cx.shard_state.clock.now());
        let is_complete = if self.source == RESIZE { Ok(()) } else { cx.routing.check_complete() };
        let mounts = is_complete
            .and_then(|()| shard.mounts())
            .map_err(|failure| self.end_session(failure, cx))
            .ok()?;
        self.session
            .take_if(|session| session.mounts != mounts)
            .into_iter()
            .for_each(|_| self.confirmed.clear());
        let mut session = self.session.take().unwrap_or_else(|| Session::new(mounts));
        let (wanted, level) = self.news(&session, tasks, grants, now);
        let mut runs = level.ranges();
        runs.truncate(FeedPoll::MOST_RUNS);
        session.unreported = session.unreported.without(&runs.iter().cloned().collect());
        session.asked = wanted.clone();
        if self.source != RESIZE {
            grants.grant(self.source, session.claimed.within(&wanted), now);
        }
        let poll = FeedPoll {
            source: self.source.0,
            follower: self.follower.0,
            session: session.number,
            epoch: cx.routing.epoch().unwrap_or(0),
            room: shard
                .positions()
                .map(|position| spare_bytes(shard, position).unwrap_or(0))
                .min()
                .unwrap_or(0),
            is_stuck: self.stuck_on.is_some(),
            wanted,
            level: runs,
            list_from: session.ask_for_listing(&self.backed),
        };
        (self.polling, self.session) = (Some((poll.session, poll.epoch)), Some(session));
        (self.has_ended_poll, self.may_have_news) = (poll.list_from.is_some(), false);
        Some(poll)
    }

    /// `None` unless it is time for one.
    pub fn next_confirm(&mut self, tasks: &Tasks, grants: &Grants, cx: &Context) -> Option<FeedConfirm> {
        let session = self.session.as_ref().filter(|session| session.number != 0 && !self.is_confirming)?;
        let has_news = |(_, epoch)| {
            let (wanted, level) = self.news(session, tasks, grants, cx.shard_state.clock.now());
            // Slots that are being learnt are reported with the heartbeats, until the last of them.
            let is_level = !level.is_empty() && (level == session.unreported || level.overlaps(&self.backed));
            wanted != session.asked
                || !session.slots.includes(&session.told)
                || is_level
                || cx.routing.epoch().unwrap_or(0) != epoch
                || session.next_listing(&self.backed).is_some()
        };
        let ends_poll = self.may_have_news && !self.has_ended_poll && self.polling.is_some_and(has_news);
        let changes =
            Vec::from_iter(self.confirmed.drain(..self.confirmed.len().min(FeedConfirm::MOST_CHANGES)));
        (self.is_confirming, self.may_have_news) = (ends_poll || !changes.is_empty(), false);
        self.has_ended_poll |= ends_poll;
        self.is_confirming.then_some(FeedConfirm {
            follower: self.follower.0,
            session: session.number,
            ends_poll,
            changes,
        })
    }

    pub fn on_confirmed(&mut self, result: Result<(), Failure>, cx: &Context) {
        self.is_confirming = false;
        result.unwrap_or_else(|failure| self.end_session(failure, cx));
    }

    pub fn on_page(&mut self, page: Result<FeedPage, Failure>, grants: &mut Grants, cx: &Context) {
        self.polling = None;
        let Some(session) = &mut self.session else { return };
        let outcome = page.and_then(|page| {
            cx.shard_state.moves.hear_of(page.epoch);
            grants.narrow(self.source, &page.claimed);
            if page.claimed.includes(&self.backed) {
                self.heard_at = cx.shard_state.clock.now();
            }
            session.on_page(page, (&self.backed, self.source == RESIZE), cx)
        });
        match outcome {
            Ok(()) if self.stuck_on.is_none() => self.wait = FIRST_WAIT,
            Ok(()) => {}
            Err(failure) => self.end_session(failure, cx),
        }
    }

    /// Starts the next task, and returns whether there was one.
    pub fn start_task(&mut self, queue: Queue, tasks: &mut Tasks, host: &mut Host<'_>) -> bool {
        let (routing, is_resize) = (&host.cx.routing, self.source == RESIZE);
        let Some(session) = self.session.as_mut().filter(|_| self.resume_at.is_none()) else { return false };
        // The drive of a key may be about to change while its slot is paused.
        let may_start = |key: SortKey| {
            !tasks.is_at_work_on(key, is_resize) && (is_resize || !routing.is_paused(key.slot()))
        };
        let Some((reason, sort_key, entry)) = session.backlog.take(queue, may_start) else {
            return false;
        };
        let task = Task::new(Origin::Source(self.source, reason), sort_key, entry, &routing.drives);
        let has_room =
            if self.backed.contains(sort_key.slot()) { Ok(true) } else { tasks.has_room_for(&task, host.cx) };
        match has_room {
            Ok(true) => tasks.start(task, host),
            Ok(false) => session.backlog.add(reason, sort_key, task.entry),
            Err(ref failure) => self.on_ended(task, Outcome::Failed(failure.clone()), host.cx),
        }
        self.may_have_news |= !matches!(reason, Reason::Change(_));
        has_room == Ok(true)
    }

    pub fn on_ended(&mut self, Task { origin, sort_key, entry, .. }: Task, outcome: Outcome, cx: &Context) {
        let (Origin::Source(_, reason), slot) = (origin, sort_key.slot()) else {
            unreachable!("it started the task")
        };
        let is_followed = self.follows(sort_key);
        let Some(session) = &mut self.session else { return };
        self.may_have_news |= !session.unreported.is_empty() || session.asked != self.wanted;
        self.stuck_on.take_if(|key| *key == sort_key);
        match (outcome, reason) {
            _ if !is_followed => {}
            (Outcome::Done, Reason::Change(number)) => self.confirmed.push(number),
            // If the key has changed at the source, that will say so.
            (Outcome::Done | Outcome::Outdated, _) => {}
            // A cache would rather lose a value that it cannot read.
            (Outcome::Failed(Failure { status: Status::Corrupt | Status::Io, .. }), _)
                if cx.shard_state.when_full == WhenFull::Evict && entry.version.is_some() =>
            {
                session.backlog.add(reason, sort_key, FeedEntry::absent(entry.key));
            }
            (Outcome::Failed(failure), _) if self.backed.contains(slot) => {
                session.backlog.add(reason, sort_key, entry);
                self.stuck_on = Some(sort_key);
                self.pause(failure, cx);
            }
            // The backed slots must not wait for these.
            (Outcome::Failed(Failure { status, text }), _) => {
                let (slots, _) = self.withheld.get_or_insert((SlotSet::default(), cx.now + LEARNING_WAIT));
                slots.insert(slot);
                if !matches!(status, Status::Corrupt | Status::Io) {
                    *slots = slots.with(&session.unreported.without(&self.backed));
                }
                session.narrow(&SlotSet::all().without(slots));
                (self.failure, self.may_have_news) = (Some((cx.now, text)), true);
            }
        }
    }
}
