//! When the operations of an open loop are due: at even intervals, whatever happens to the earlier ones.

use std::time::{Duration, Instant};

/// The most time after the end that late operations get, so that a stall at the end is not lost.
const MAX_GRACE: Duration = Duration::from_secs(1);

pub struct Schedule {
    rate: f64,
    /// In intervals. Threads that share a rate must not all start at once.
    phase: f64,
    origin: Instant,
    length: Duration,
    started: u64,
}

impl Schedule {
    pub fn new(rate: f64, phase: f64, origin: Instant, length: Duration) -> Self {
        Self { rate, phase, origin, length, started: 0 }
    }

    /// `None` once all have been started.
    pub fn due(&self) -> Option<Instant> {
        let after = Duration::from_secs_f64((self.started as f64 + self.phase) / self.rate);
        (after < self.length).then(|| self.origin + after)
    }

    pub fn advance(&mut self) {
        self.started += 1;
    }

    pub fn has_lapsed(&self, now: Instant) -> bool {
        now >= self.origin + self.length + self.length.min(MAX_GRACE)
    }

    /// Those that were due after the warm-up, and have not been started.
    #[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "a count, rounded already")]
    pub fn left_after(&self, warm_up: Duration) -> u64 {
        let due_within = |time: Duration| (time.as_secs_f64() * self.rate - self.phase).ceil() as u64;
        self.due()
            .map_or(0, |_| due_within(self.length).saturating_sub(self.started.max(due_within(warm_up))))
    }
}
