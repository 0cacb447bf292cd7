//! Committing one connection's writes in the order sent. Their data still moves side by side.
//!
//! Invariant: a write goes to its drive's owner only once each write before its fence has ended, or is ahead of it in
//! that same journal. So no reader, crash or failover finds it without them, unless they have failed.

use std::collections::VecDeque;

use super::progress::RequestIndex;
use nvmerail_device::DriveId;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Preparing,
    Waiting(DriveId),
    /// With its drive, unless backups have to confirm it. They do so in no order.
    Sent(Option<DriveId>),
}

struct Write {
    index: RequestIndex,
    /// How many came before it.
    fences: u64,
    stage: Stage,
}

/// It notes no write before the first fence.
#[derive(Default)]
pub struct WriteOrder {
    fences: u64,
    writes: VecDeque<Write>,
    /// The end of the connection has cancelled a write, so no later one may commit.
    pub has_a_gap: bool,
}

impl WriteOrder {
    pub fn fence(&mut self) {
        self.fences += 1;
    }

    #[inline]
    pub fn is_kept(&self) -> bool {
        self.fences > 0
    }

    pub fn join(&mut self, index: RequestIndex) {
        if self.is_kept() {
            self.writes.push_back(Write { index, fences: self.fences, stage: Stage::Preparing });
        }
    }

    /// If not, it comes out of a later [`take_next`](Self::take_next).
    pub fn may_commit(&mut self, index: RequestIndex, drive: DriveId, is_backed: bool) -> bool {
        let Some(place) = self.writes.iter().position(|write| write.index == index) else { return true };
        let may = self.is_next(place, drive);
        self.writes[place].stage =
            if may { Stage::Sent((!is_backed).then_some(drive)) } else { Stage::Waiting(drive) };
        may
    }

    fn is_next(&self, place: usize, drive: DriveId) -> bool {
        let mut earlier = self.writes.iter().take_while(|write| write.fences < self.writes[place].fences);
        earlier.all(|write| write.stage == Stage::Sent(Some(drive)))
    }

    pub fn leave(&mut self, index: RequestIndex, is_closed: bool) {
        let place = self.writes.iter().position(|write| write.index == index);
        if let Some(write) = place.and_then(|place| self.writes.remove(place)) {
            self.has_a_gap |= is_closed && !matches!(write.stage, Stage::Sent(_));
        }
    }

    /// A write that has waited, and need not any more.
    pub fn take_next(&mut self) -> Option<RequestIndex> {
        let first = self.writes.iter().position(|write| !matches!(write.stage, Stage::Sent(_)))?;
        let mut alike = (first..self.writes.len())
            .take_while(|&place| self.writes[place].fences == self.writes[first].fences);
        let place = alike.find(
            |&place| matches!(self.writes[place].stage, Stage::Waiting(drive) if self.is_next(place, drive)),
        )?;
        self.writes[place].stage = Stage::Preparing;
        Some(self.writes[place].index)
    }
}
