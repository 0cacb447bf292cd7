//! The time during which no other node can have taken a reserved drive over.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use nvmerail_proto::limits::narrow;

#[derive(Clone)]
pub struct Lease {
    epoch: Instant,
    /// In milliseconds since the epoch.
    end: Arc<AtomicU64>,
}

impl Lease {
    pub(super) fn new() -> Self {
        Self { epoch: Instant::now(), end: Arc::default() }
    }

    pub(super) fn set_end(&self, end: Instant) {
        self.end.store(narrow(end.saturating_duration_since(self.epoch).as_millis()), Ordering::Relaxed);
    }

    /// It reads the clock itself, because the caller may have been paused since it last did.
    pub fn is_over(&self) -> bool {
        self.epoch.elapsed() >= Duration::from_millis(self.end.load(Ordering::Relaxed))
    }
}
