//! Telling one drive which of its space is free, at a limited rate, by the worker that owns its journal.
//!
//! Invariants:
//! - Only space that could be reused is deallocated: the entry that freed it is durable.
//! - No write goes to a range between the command and its completion.
//! - No PUT is refused for the sake of a deallocation. At worst it waits for the one in flight.

use super::context::Context;
use super::queues::Tag;
use super::rate_limiter::RateLimiter;
use nvmerail_device::{Command, DriveId, IoError, PageCount};
use nvmerail_proto::limits::CHUNK;

/// A longer command would hold reads up on many drives.
const MAX_BYTES: usize = 64 * CHUNK;
/// A short range counts as this much, so that the rate also bounds the commands per second.
const MIN_CHARGE: usize = CHUNK;
const MAX_ERRORS_IN_A_ROW: u8 = 8;

pub struct Deallocator {
    drive: DriveId,
    limiter: RateLimiter,
    is_in_flight: bool,
    /// Spares an idle step the allocator's lock.
    is_due: bool,
    errors_in_a_row: u8,
}

impl Deallocator {
    pub fn new(drive: DriveId, rate: u64) -> Self {
        Self {
            drive,
            limiter: RateLimiter::new(rate),
            is_in_flight: false,
            is_due: false,
            errors_in_a_row: 0,
        }
    }

    pub fn tick(&mut self, cx: &Context) {
        self.limiter.tick();
        self.is_due = !self.limiter.is_off()
            && self.errors_in_a_row < MAX_ERRORS_IN_A_ROW
            && cx.queues.can_deallocate(self.drive);
        cx.drive(self.drive).space().set_deallocating(self.is_due);
    }

    /// Returns whether it did anything.
    #[inline]
    pub fn advance(&mut self, cx: &mut Context) -> bool {
        self.is_due && !self.is_in_flight && self.send_next(cx)
    }

    fn send_next(&mut self, cx: &mut Context) -> bool {
        let drive = cx.drive(self.drive);
        let most = PageCount::holding(self.limiter.left().clamp(MIN_CHARGE, MAX_BYTES));
        // Where PUTs wait for space, what is freed is written again at once.
        let range = (self.limiter.left() > 0 && !drive.has_space_waiters())
            .then(|| drive.space().begin_deallocation(most));
        if let Some(Some(range)) = range {
            self.limiter.spend(MIN_CHARGE.max(range.pages.buffer_len()));
            cx.submit(self.drive, Tag::Deallocate, Command::Deallocate(range.start, range.pages));
            self.is_in_flight = true;
        }
        self.is_due = self.is_in_flight;
        self.is_in_flight
    }

    /// After an error too the drive is done with the range, and what that holds does not matter.
    pub fn on_io(&mut self, result: Result<(), IoError>, cx: &Context) {
        let drive = cx.drive(self.drive);
        drive.space().end_deallocation(result.is_ok());
        assert!(std::mem::take(&mut self.is_in_flight), "one deallocation is in flight at a time");
        let Err(error) = result else { return self.errors_in_a_row = 0 };
        // The next try waits for a tick, so that a passing fault does not use them all up.
        (self.errors_in_a_row, self.is_due) = (self.errors_in_a_row + 1, false);
        if self.errors_in_a_row == MAX_ERRORS_IN_A_ROW {
            tracing::warn!(
                drive = drive.name,
                "drive {} keeps refusing to deallocate ({error}), so it is not asked again until the next \
                 start; check its firmware, or set deallocate.rate = \"off\"",
                drive.name
            );
        }
    }
}
