//! Holding a request back until the backups have what it has seen or done, and have granted their leases.
//!
//! It comes after the look-up, so a primary that was paused in between finds its lease over, and answers nothing stale.

use std::ops::RangeInclusive;
use std::task::Poll;
use std::time::Duration;

use super::Worker;
use super::context::Context;
use super::feed::FeedEvent;
use super::intake::refuse;
use super::message::Answer;
use super::progress::{Caller, RequestIndex};
use super::request::State;
use super::routing::Closed;
use nvmerail_proto::slots::Slot;
use nvmerail_proto::wire::Status;
use nvmerail_store::SortKey;

const PATIENCE: Duration = Duration::from_secs(1);

pub struct Confirmation {
    keys: RangeInclusive<SortKey>,
    /// The number of the last change that it may have seen.
    until: Option<u64>,
    /// Whether it is a write that this shard has committed.
    has_committed: bool,
    /// Until then it waits even for a backup that seems lost, since this shard may itself have just woken from a pause.
    patient_until: Duration,
}

/// A request that goes on in the state `then`.
pub struct Unconfirmed {
    pub confirmation: Confirmation,
    pub then: State,
}

impl State {
    /// Only if it acts on what a key holds, or tells that.
    pub fn await_backups_if_needed(&mut self, key: SortKey, now: Duration) {
        if matches!(self, Self::Get(_) | Self::Put(_) | Self::Delete(_))
            || matches!(self, Self::Answered(answer) if answer.tells_of_its_key())
        {
            self.await_backups(key, false, now);
        }
    }

    pub fn await_backups(&mut self, key: SortKey, has_committed: bool, now: Duration) {
        let (confirmation, then) = (
            Confirmation { keys: key..=key, until: None, has_committed, patient_until: now + PATIENCE },
            std::mem::replace(self, Self::Vacant),
        );
        *self = Self::Unconfirmed(Box::new(Unconfirmed { confirmation, then }));
    }
}

impl Confirmation {
    pub fn of_listing(slots: RangeInclusive<u16>, now: Duration) -> Self {
        let keys = SortKey::first_of(Slot(*slots.start()))..=SortKey::last_of(Slot(*slots.end()));
        Self { keys, until: None, has_committed: false, patient_until: now + PATIENCE }
    }

    /// While it is pending, the request is advanced again whenever that may have changed.
    pub fn poll(
        &mut self,
        index: RequestIndex,
        caller: &Caller,
        cx: &mut Context,
    ) -> Poll<Result<(), Answer>> {
        let Context { shard_state, routing, permit, worker, .. } = cx;
        let (slots, now) = (self.keys.start().slot().0..=self.keys.end().slot().0, shard_state.clock.now());
        let is_served =
            routing.served.includes_range(&slots) && !routing.awaited.contains(self.keys.start().slot());
        let is_confirmed = is_served.then(|| {
            shard_state.with_feed(|feed| {
                let until = *self.until.get_or_insert(feed.last_change());
                if !permit.covers(&slots, now) {
                    *permit = feed.permit(now);
                }
                let is_confirmed = permit.covers(&slots, now) && feed.is_confirmed(&self.keys, until);
                if !is_confirmed {
                    feed.wait_for(FeedEvent::Progress, *worker);
                }
                (is_confirmed || now < self.patient_until || !feed.has_lost_a_backup(&slots, now))
                    .then_some(is_confirmed)
            })
        });
        let cause = match is_confirmed {
            Some(Some(true)) => return Poll::Ready(Ok(())),
            Some(Some(false)) => {
                cx.awaiting_feed[FeedEvent::Progress as usize].push(index);
                return Poll::Pending;
            }
            Some(None) => {
                "a backup of this slot does not answer, and no failover has followed; see `nvmerail cluster status`"
            }
            None => "another shard has taken this slot over; try again",
        };
        let slot = self.keys.start().slot();
        Poll::Ready(Err(match cx.routing.check(slot) {
            _ if self.has_committed => Status::OutcomeUnknown.because(cause).into(),
            Err(moved @ Closed::Moved(_)) => refuse(moved, slot, caller.dialect, &cx.routing, cx.counters()),
            _ => Status::Unavailable.because(cause).into(),
        }))
    }
}

impl Worker {
    /// Advances the requests that wait for it.
    pub(super) fn on_feed_event(&mut self, event: FeedEvent) {
        std::mem::take(&mut self.cx.awaiting_feed[event as usize])
            .into_iter()
            .for_each(|index| self.advance(index));
    }
}
