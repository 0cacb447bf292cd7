//! Whether a client keeps its transfers moving. A trickle is not progress, or it would keep memory for ever.

use std::time::{Duration, Instant};

use crate::limits::CHUNK;

pub struct Pace {
    /// When it last moved a MiB, or had none to move.
    pub progressed: Instant,
    /// Bytes since then.
    moved: usize,
}

impl Pace {
    pub fn new(now: Instant) -> Self {
        Self { progressed: now, moved: 0 }
    }

    pub fn note_moved(&mut self, bytes: usize) {
        self.moved = self.moved.saturating_add(bytes);
    }

    pub fn has_moved_enough(&self) -> bool {
        self.moved >= CHUNK
    }

    pub fn is_behind(&self, now: Instant, limit: Duration) -> bool {
        now.saturating_duration_since(self.progressed) > limit
    }
}
