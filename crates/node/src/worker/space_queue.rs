//! The PUTs that found no space on a drive of a store, at the worker that owns its journal.
//!
//! Space may be about to come free: it is being deallocated, an old value is still being read, or
//! another PUT has reserved it and may never send its bytes. A PUT is refused only once that cannot help.

use super::context::Context;
use super::message::Requester;
use super::times::{CONTENDED_STALL_LIMIT, TICK};
use nvmerail_device::{DriveId, PageCount};
use nvmerail_proto::wire::Status;
use nvmerail_store::{Need, NoSpace};

/// Long enough for a client that has stalled to be cut off.
const MAX_WAIT_TICKS: u128 = (CONTENDED_STALL_LIMIT.as_millis() + 1000) / TICK.as_millis();

struct Waiter {
    requester: Requester,
    need: Need,
    ticks: u128,
}

pub struct SpaceQueue {
    drive: DriveId,
    waiters: Vec<Waiter>,
    /// The pages that were free, and in transfer, when they last tried. Trying is costly on a fragmented drive.
    tried_at: Option<(PageCount, PageCount)>,
}

impl SpaceQueue {
    pub fn new(drive: DriveId) -> Self {
        Self { drive, waiters: Vec::new(), tried_at: None }
    }

    pub fn enqueue(&mut self, requester: Requester, need: Need) {
        self.waiters.push(Waiter { requester, need, ticks: 0 });
        self.tried_at = None;
    }

    pub fn tick(&mut self) {
        self.waiters.iter_mut().for_each(|waiter| waiter.ticks += 1);
        self.tried_at = None;
    }

    /// Space that counted as free all along has become usable.
    pub fn note_deallocated(&mut self) {
        self.tried_at = None;
    }

    /// Returns whether it answered any.
    #[inline]
    pub fn advance(&mut self, cx: &mut Context) -> bool {
        if self.waiters.is_empty() {
            return false;
        }
        let (free, in_transfer) =
            (cx.drive(self.drive).free_pages(), cx.drive(self.drive).pages_in_transfer());
        if self.tried_at.replace((free, in_transfer)) == Some((free, in_transfer)) {
            return false;
        }
        let waiters = std::mem::take(&mut self.waiters);
        let count = waiters.len();
        for waiter in waiters {
            let (drive, need) = (cx.drive(self.drive), waiter.need);
            let may_fit_soon = in_transfer > PageCount(0)
                && need.pages() <= free + in_transfer
                && waiter.ticks < MAX_WAIT_TICKS;
            let outcome = drive.space().allocate(need);
            match outcome {
                Err(no_space) if no_space == NoSpace::Withheld || may_fit_soon => self.waiters.push(waiter),
                outcome => cx.grant(waiter.requester, outcome.map_err(|_| drive.no_space_for(need.bytes))),
            }
        }
        cx.drive(self.drive).set_space_waiters(!self.waiters.is_empty());
        self.waiters.len() < count
    }

    /// Answers everyone once the drive has failed.
    pub fn abandon(&mut self, why: &str, cx: &mut Context) {
        cx.drive(self.drive).set_space_waiters(false);
        for Waiter { requester, .. } in self.waiters.drain(..) {
            cx.grant(requester, Err(Status::Unavailable.because(why)));
        }
    }
}
