//! Detecting slow clients. Only a whole MiB counts as progress, or a trickle could hold memory for ever.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::HANDSHAKE_LIMIT;
use crate::close_reason::CloseReason;
use nvmerail_proto::limits::CHUNK;
use nvmerail_sys::memory::{Buf, Quota, Slice};

/// While others wait for the arena, a client that takes longer over a MiB has its buffers spilled to the heap.
const SPILL_AFTER: Duration = Duration::from_millis(10);
/// If the heap has no free space left, it is disconnected once it has moved nothing at all for this long.
/// That outlasts two retransmissions by TCP, and keeps the wait of the others under a second.
const CUT_OFF_AFTER: Duration = Duration::from_millis(700);

pub struct Pace {
    /// When it last moved a MiB, or had none to move.
    pub progressed: Instant,
    /// Bytes since then.
    moved: usize,
    /// Since when it has held memory that others need without moving a MiB, and without moving a byte.
    slow_since: Option<Instant>,
    silent_since: Option<Instant>,
    /// Nothing has looked at it since it last had nothing to move, so `progressed` is out of date.
    is_resting: bool,
}

impl Pace {
    pub fn new(now: Instant) -> Self {
        Self { progressed: now, moved: 0, slow_since: None, silent_since: None, is_resting: false }
    }

    pub fn rest(&mut self) {
        self.is_resting = true;
    }

    pub fn note_moved(&mut self, bytes: usize) {
        self.moved = self.moved.saturating_add(bytes);
        self.silent_since.take_if(|_| bytes > 0);
    }

    pub fn has_moved_enough(&self) -> bool {
        self.moved >= CHUNK
    }

    /// Why the client has timed out, if it has.
    pub fn overdue(
        &mut self,
        now: Instant,
        is_authenticated: bool,
        stall_limit: Duration,
    ) -> Option<CloseReason> {
        if std::mem::take(&mut self.is_resting) {
            self.progressed = now;
        }
        let (limit, why) = match is_authenticated {
            true => (stall_limit, CloseReason::Stalled(stall_limit)),
            false => (HANDSHAKE_LIMIT, CloseReason::Late),
        };
        (now.saturating_duration_since(self.progressed) > limit).then_some(why)
    }

    /// Spills the buffers that wait for a slow client. Returns a reason to disconnect it if they cannot be.
    pub fn reclaim<'a>(
        &mut self,
        now: Instant,
        spill_budget: &mut usize,
        quota: &Arc<Quota>,
        slices: impl Iterator<Item = &'a mut Slice>,
    ) -> Option<CloseReason> {
        let needs_the_heap = quota.is_nearly_used_up() || quota.is_too_full_to_spill();
        let mut wanted =
            slices.map(Slice::buf_mut).filter(|buf| needs_the_heap || !buf.is_spilled()).peekable();
        wanted.peek()?;
        let [slow, silent] = [&mut self.slow_since, &mut self.silent_since]
            .map(|since| now.saturating_duration_since(*since.get_or_insert(now)));
        let may_spill = slow >= SPILL_AFTER && *spill_budget > 0;
        let spill = |buf: &mut Buf| {
            let is_spilled = buf.spill(quota);
            *spill_budget = spill_budget.saturating_sub(if is_spilled { buf.len() } else { 0 });
            is_spilled
        };
        let is_in_the_way = needs_the_heap || (may_spill && !wanted.all(spill));
        (is_in_the_way && silent >= CUT_OFF_AFTER).then_some(CloseReason::StalledAtBudget)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use nvmerail_proto::config::Pages;
    use nvmerail_sys::memory::{Arena, Region};

    #[test]
    fn a_silent_client_keeps_its_spilled_buffer_only_while_the_heap_has_space_for_more() {
        let arena = Arena::new(Region::map(2 * CHUNK, Pages::Small, None, &mut Vec::new()).unwrap());
        for (limit, is_cut_off) in [(8 << 20, false), (3 << 20, true)] {
            let (quota, began) = (Quota::unlimited(), Instant::now());
            quota.set_limit(limit);
            let (mut pace, mut slice) = (Pace::new(began), arena.take(CHUNK).unwrap().slice(0..CHUNK));
            let verdicts = [Duration::ZERO, SPILL_AFTER, CUT_OFF_AFTER].map(|age| {
                pace.reclaim(began + age, &mut { CHUNK }, &quota, [&mut slice].into_iter()).is_some()
            });
            assert!(verdicts == [false, false, is_cut_off] && slice.buf().is_spilled());
        }
    }
}
