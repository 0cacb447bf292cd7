//! Deleting the keys that have expired: in the background, and ahead of each request that would tell of them.
//!
//! Invariants:
//! - Only a slot's primary expires a key, with a DELETE like any other.
//! - No client hears that a key is gone until that DELETE is durable on every copy. So no clock can bring it back.
//! - The drive's owner decides whether it has expired, so a write that was ordered earlier may still save it.

use std::ops::RangeInclusive;
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use super::Worker;
use super::admin::Admin;
use super::confirmation::Confirmation;
use super::context::Context;
use super::message::{Answer, Change, Message};
use super::progress::{Caller, RequestIndex};
use super::request::State;
use super::times::TICK;
use nvmerail_proto::limits::PAGE;
use nvmerail_proto::parts::UploadId;
use nvmerail_proto::slots::{Slot, SlotSet};
use nvmerail_proto::wire::{Condition, Status};
use nvmerail_store::{Scan, SortKey};

/// In one step it looks at this many partitions of the index, or fewer once its deletes take this much memory.
const PARTITIONS_AT_ONCE: u32 = 128;
const ROUND_BYTES: usize = 32 * PAGE;
/// The background pass rests for this long for each partition, so that it takes a small part of its worker.
const REST: Duration = Duration::from_micros(10);

/// Deletes keys in rounds, each of which is durable on every copy before the next.
pub struct BulkDelete {
    /// Only the keys that had expired by then. `None` deletes all.
    expired_by: Option<u64>,
    /// The slots that it has yet to begin, and the run that it is at.
    slots: RangeInclusive<u16>,
    scan: Option<(Scan, RangeInclusive<u16>)>,
    pub in_flight: usize,
    failure: Option<Answer>,
    confirmation: Option<Confirmation>,
    partitions: u32,
}

impl BulkDelete {
    pub const ALL_SLOTS: RangeInclusive<u16> = 0..=Slot::LAST.0;

    pub fn new(slots: RangeInclusive<u16>, expired_by: Option<u64>) -> Self {
        Self { expired_by, slots, scan: None, in_flight: 0, failure: None, confirmation: None, partitions: 0 }
    }

    /// When the background pass that follows this one may begin.
    pub fn end_of_rest(&self, now: Instant) -> Instant {
        now + TICK / 2 + REST * self.partitions
    }

    pub fn on_decided(&mut self, answer: Answer) {
        self.in_flight -= 1;
        self.failure = self.failure.take().or((!answer.tells_of_its_key()).then_some(answer));
    }

    /// While it is pending, the request is advanced again whenever it can go on.
    pub fn poll(
        &mut self,
        index: RequestIndex,
        caller: &Caller,
        cx: &mut Context,
    ) -> Poll<Result<(), Answer>> {
        if self.in_flight > 0 {
            return Poll::Pending;
        }
        self.failure.take().map_or(Ok(()), Err)?;
        if let Some(confirmation) = &mut self.confirmation {
            ready!(confirmation.poll(index, caller, cx))?;
            self.confirmation = None;
        }
        if cx.is_draining {
            return Poll::Ready(Err(Status::Unavailable
                .because("the node is shutting down; try again when it is back")
                .into()));
        } else if cx.routing.is_changing() {
            cx.held.push(index);
            return Poll::Pending;
        } else if self.expired_by.is_none() {
            check_all_are_here(cx)?;
        }
        let Some(changes) = self.next_round(cx) else { return Poll::Ready(Ok(())) };
        self.in_flight = changes.len();
        match &self.scan {
            _ if changes.is_empty() => cx.yielded.push(index),
            Some((_, run)) if cx.routing.backed.is_some() => {
                self.confirmation = Some(Confirmation::of_listing(run.clone(), cx.shard_state.clock.now()));
            }
            _ => {}
        }
        for change in changes {
            cx.post(
                cx.shard_state.owner_of(change.drive),
                Message::Commit(cx.requester(index), change, None),
            );
        }
        Poll::Pending
    }

    /// `None` at the end. All of them are in one run of slots.
    fn next_round(&mut self, cx: &Context) -> Option<Vec<Change>> {
        let (shard, routing, mut changes, mut bytes) = (&cx.shard_state.shard, &cx.routing, Vec::new(), 0);
        for _ in 0..PARTITIONS_AT_ONCE {
            let Some((scan, _)) =
                self.scan.as_mut().filter(|(scan, _)| !scan.is_over() && bytes < ROUND_BYTES)
            else {
                if !changes.is_empty() {
                    break;
                }
                let run = routing
                    .served
                    .run_from(Slot(*self.slots.start()))
                    .filter(|run| self.slots.contains(run.start()))?;
                let run = *run.start()..=*run.end().min(self.slots.end());
                let slots = SlotSet::of(run.clone());
                // Empty once it has reached its end.
                self.slots = if run.end() == self.slots.end() {
                    RangeInclusive::new(1, 0)
                } else {
                    run.end() + 1..=*self.slots.end()
                };
                self.scan = Some((
                    self.expired_by.map_or_else(
                        || Scan::new(shard, slots.clone()),
                        |now| Scan::of_expired(shard, slots.clone(), now),
                    ),
                    run,
                ));
                continue;
            };
            self.partitions = self.partitions.saturating_add(1);
            scan.step(shard, |position, value| {
                let (key, sort_key) = (value.key(), SortKey::of(value.key()));
                // The parts of a file go once no key names them, and that key may be another shard's.
                let is_a_part = self.expired_by.is_none() && UploadId::of_key(key).is_some();
                if let (Ok(drive), Ok(())) = (shard.drive_at(position), routing.check(sort_key.slot()))
                    && routing.drives.position_of_key(key) == position
                    && !is_a_part
                {
                    bytes += size_of::<Change>() + key.len();
                    changes.push(match self.expired_by {
                        Some(_) => Change::expiry(drive, sort_key, key),
                        None => Change::delete(drive, sort_key, key, Condition::Always),
                    });
                }
            });
        }
        Some(changes)
    }
}

/// Fails if deleting the keys that the shard can reach would leave others.
fn check_all_are_here(cx: &Context) -> Result<(), Answer> {
    cx.routing.check_whole()?;
    cx.shard_state.shard.mounts()?;
    if cx.routing.has_moves || cx.routing.drives.is_resizing() {
        let text =
            "keys are moving or have failed over, so some would be missed; try again once they are in place";
        return Err(Status::Unavailable.because(text).into());
    }
    Ok(())
}

impl Worker {
    /// Begins the background pass if it is due. A shard's first worker does this, so that room returns without a read.
    pub(super) fn begin_expiry_pass(&mut self) {
        let Context { shard_state, next_expiry_pass, now, is_draining, .. } = &mut self.cx;
        let has_work = || shard_state.shard.drives().any(|(_, drive)| drive.usage().expiring_keys > 0);
        if next_expiry_pass.take_if(|due| now >= due && !*is_draining && has_work()).is_some() {
            let pass = BulkDelete::new(BulkDelete::ALL_SLOTS, Some(shard_state.wall_clock.now_ms()));
            let (client, index) = (self.cx.clients.open_unanswered(), self.requests.occupy());
            self.requests[index].begin_own(client, 0);
            self.requests[index].state = State::Admin(Admin::Deleting(Box::new((pass, None))));
            self.cx.yielded.push(index);
        }
    }
}
