//! Handing slots over, to other drives or to other copies, once those are level.
//!
//! ```text
//! the learner is level -> pause the slots -> their writes end, and are confirmed -> record that they are given up -> switch
//! ```
//! For a resize the record is the switch. Otherwise a compare-and-swap of the map follows.

use std::sync::mpsc::TryRecvError;
use std::time::{Duration, Instant};

use super::{Coordinator, Surroundings};
use crate::cluster::Id;
use crate::worker::RESIZE;
use nvmerail_proto::limits::narrow;
use nvmerail_proto::slots::{Slot, SlotSet};

/// How long a pause waits for the writes before it. That doubles for each pause in a row that they outlast.
const FIRST_PATIENCE: Duration = Duration::from_millis(50);
const LONGEST_PATIENCE: Duration = Duration::from_secs(4);
/// How long it then waits for the learner, plus the time for its backlog at the slowest rate.
const LEARNER_LIMIT: Duration = Duration::from_millis(500);
const SLOWEST_LEARNER: f64 = 64.0 * 1024.0 * 1024.0;
/// A learner copies this much in a few milliseconds, so the slots may pause for it.
const SMALL_BACKLOG: usize = 4 << 20;
/// Slots that are level wait this long for more to join them, and for their backlog to become small.
const GATHERING: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    /// This learner becomes a copy. For a resize, the keys switch drives.
    Promote(Id),
    /// A backup becomes the primary, or a copy that is not planned is dropped.
    Settle,
    /// The shard gives up its own copy, since it is about to stop.
    Leave,
}

/// Some slots that are ready for a step.
pub(super) struct Ready {
    pub step: Step,
    pub slots: SlotSet,
    /// Whether no more are on their way.
    pub is_complete: bool,
}

pub(super) struct Pacing {
    patience: Duration,
    next_pause: Instant,
    gathering_since: Option<Instant>,
}

impl Pacing {
    pub fn new(now: Instant) -> Self {
        Self { patience: FIRST_PATIENCE, next_pause: now, gathering_since: None }
    }
}

impl<S: Surroundings> Coordinator<S> {
    fn note_stall(&self, why: Option<String>) {
        self.state.moves.lock().stalls[1] = why;
    }

    /// The epoch of the learner's map, if it is level in these slots and has confirmed all of their changes.
    pub(super) fn caught_up(&self, learner: Id, slots: &SlotSet) -> Option<u64> {
        self.state.with_feed(|feed| {
            let standing = feed.standing(learner, &self.state.shard)?;
            (standing.level.includes(slots) && feed.backlog(learner, slots) == 0).then_some(standing.epoch)
        })
    }

    /// Also keeps the offer up to date. Slots switch drives in order.
    async fn ready_to_resize(&self) -> Option<Ready> {
        let routing = self.state.routing();
        let first = Slot(narrow(routing.drives.members().moved_slots()));
        let is_resizing = routing.drives.is_resizing() && !routing.is_minority;
        let rest = if is_resizing { SlotSet::of(first.0..=Slot::LAST.0) } else { SlotSet::default() };
        let standing = self.state.with_feed(|feed| feed.standing(RESIZE, &self.state.shard));
        if is_resizing && standing.is_none() {
            // Every worker must be noting changes first.
            self.reroute(|_| {}).await;
        }
        let drops = self.state.moves.lock().resize_drops;
        self.state.with_feed(|feed| feed.offer_resize(rest.clone(), drops, self.state.clock.now()));
        let run = standing?.level.within(&rest).run_from(first).filter(|run| *run.start() == first.0)?;
        Some(Ready {
            step: Step::Promote(RESIZE),
            is_complete: *run.end() == Slot::LAST.0,
            slots: SlotSet::of(run),
        })
    }

    pub(super) async fn hand_over_if_ready(&mut self) {
        let mut ready = Vec::from_iter(self.ready_to_resize().await);
        ready.extend(self.ready_copies());
        let (now, most) = (self.world.now(), self.settings.most_slots_in_a_batch);
        if ready.is_empty() {
            self.pacing.gathering_since = None;
            return self.note_stall(None);
        }
        let is_overdue = now >= *self.pacing.gathering_since.get_or_insert(now) + GATHERING;
        let is_due = |Ready { step, slots, is_complete }: &Ready| {
            is_overdue
                || ((*is_complete || slots.len() >= most) && self.backlog(*step, slots) <= SMALL_BACKLOG)
        };
        let Some(Ready { step, slots, .. }) =
            ready.into_iter().find(is_due).filter(|_| now >= self.pacing.next_pause)
        else {
            return;
        };
        let has_worked = self
            .hand_over(step, if step == Step::Leave { slots } else { slots.iter().take(most).collect() })
            .await;

        let took = self.world.now().saturating_duration_since(now);
        // So that a move which cannot end takes a fifth of its slots' time at most.
        self.pacing.next_pause = now + if has_worked { Duration::ZERO } else { 5 * took };
        self.pacing.gathering_since.take_if(|_| has_worked);
        let status = &mut self.state.moves.lock().status;
        (status.pauses, status.paused_ns) =
            (status.pauses + 1, status.paused_ns + narrow::<u64, _>(took.as_nanos()));
        self.state.moves.wake_coordinator();
    }

    fn backlog(&self, step: Step, slots: &SlotSet) -> usize {
        let Step::Promote(learner) = step else { return 0 };
        self.state.with_feed(|feed| feed.backlog(learner, slots))
    }

    /// Returns whether it has come as far as the switch.
    async fn hand_over(&mut self, step: Step, slots: SlotSet) -> bool {
        let is_ready = self.pause_slots(&slots).await && self.await_learner(step, &slots).await;
        match (is_ready, step) {
            (false, _) => {}
            (true, Step::Promote(RESIZE)) => self.switch_drives(&slots).await,
            (true, _) => self.give_up_slots(step, &slots).await,
        }
        if self.state.routing().paused.is_some() {
            self.reroute(|routing| routing.paused = None).await;
        }
        is_ready
    }

    /// Returns whether the writes before the pause have ended in time.
    async fn pause_slots(&mut self, slots: &SlotSet) -> bool {
        let deadline = self.world.now() + self.pacing.patience;
        let drained = self.state.reroute(|routing| routing.paused = Some(slots.clone()));
        let is_drained =
            self.wait_until(Some(deadline), || drained.try_recv() == Err(TryRecvError::Disconnected)).await;
        self.pacing.patience =
            if is_drained { FIRST_PATIENCE } else { LONGEST_PATIENCE.min(2 * self.pacing.patience) };
        let is_slow = self.pacing.patience == LONGEST_PATIENCE;
        self.note_stall(
            is_slow.then(|| "a client is slow to finish a write to the slots that move next".to_owned()),
        );
        is_drained
    }

    async fn await_learner(&self, step: Step, slots: &SlotSet) -> bool {
        let Step::Promote(learner) = step else { return true };
        let limit =
            LEARNER_LIMIT + Duration::from_secs_f64(self.backlog(step, slots) as f64 / SLOWEST_LEARNER);
        self.wait_until(Some(self.world.now() + limit), || self.caught_up(learner, slots).is_some()).await
    }
}
