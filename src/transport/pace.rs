//! Whether a client keeps its transfers moving. A trickle is not progress, or it would keep memory for ever.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::dismissal::Dismissal;
use crate::limits::CHUNK;
use crate::memory::{Quota, Slice};

/// While others wait for the arena, a client that takes longer over a MiB has its buffers spilled to the heap.
const SPILL_AFTER: Duration = Duration::from_millis(10);
/// Where the heap has no room for them, it is cut off once it has moved nothing at all for this long.
const CUT_OFF_AFTER: Duration = Duration::from_millis(200);

pub struct Pace {
    /// When it last moved a MiB, or had none to move.
    pub progressed: Instant,
    /// Bytes since then.
    moved: usize,
    /// Since when it has been in others' way without moving a MiB, and without moving a byte.
    slow_since: Option<Instant>,
    silent_since: Option<Instant>,
}

impl Pace {
    pub fn new(now: Instant) -> Self {
        Self { progressed: now, moved: 0, slow_since: None, silent_since: None }
    }

    pub fn note_moved(&mut self, bytes: usize) {
        self.moved = self.moved.saturating_add(bytes);
        self.silent_since.take_if(|_| bytes > 0);
    }

    pub fn has_moved_enough(&self) -> bool {
        self.moved >= CHUNK
    }

    pub fn is_behind(&self, now: Instant, limit: Duration) -> bool {
        now.saturating_duration_since(self.progressed) > limit
    }

    /// Takes the buffers that wait for the client, and spills them if it is slow. Returns why it must go instead.
    pub fn reclaim<'a>(
        &mut self,
        now: Instant,
        quota: &Arc<Quota>,
        slices: impl Iterator<Item = &'a mut Slice>,
    ) -> Option<Dismissal> {
        let mut in_arena = slices.map(Slice::buf_mut).filter(|buf| !buf.is_spilled()).peekable();
        in_arena.peek()?;
        let [slow, silent] = [&mut self.slow_since, &mut self.silent_since]
            .map(|since| now.saturating_duration_since(*since.get_or_insert(now)));
        let is_in_the_way = slow >= SPILL_AFTER && !in_arena.all(|buf| buf.spill(quota));
        (is_in_the_way && silent >= CUT_OFF_AFTER).then_some(Dismissal::StalledAtTheBudget)
    }
}
