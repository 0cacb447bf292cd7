//! The time during which a reserved drive is known to be ours alone, and its target to have stayed up.
//!
//! Invariant: a lease that is over stays over. Meanwhile another node may have written to the drive, or
//! the target may have lost its cache while Linux reconnected unseen, so only a recovery can tell its state.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use nvmerail_proto::limits::narrow;

/// Unlike `Instant`, it runs on while the machine is suspended.
pub(super) fn since_boot() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().expect("the time since boot is not negative")
}

/// Its end, in milliseconds since boot.
#[derive(Clone, Default)]
pub struct Lease(Arc<AtomicU64>);

impl Lease {
    /// Why a drive whose lease is over has failed.
    pub const LOSS: &str =
        "its reservation could not be renewed: another node has taken it, or the target was out of reach";

    pub(super) fn until(end: Duration) -> Self {
        Self(Arc::new(AtomicU64::new(narrow(end.as_millis()))))
    }

    /// Only one thread calls it.
    pub(super) fn move_end(&self, end: Duration) {
        if !self.is_over() {
            self.0.store(narrow(end.as_millis()), Ordering::Relaxed);
        }
    }

    /// It reads the clock itself, because the caller may have been paused since it last did.
    pub fn is_over(&self) -> bool {
        since_boot() >= Duration::from_millis(self.0.load(Ordering::Relaxed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_that_is_over_cannot_be_extended() {
        let (hour, lease) = (since_boot() + Duration::from_secs(3600), Lease::until(since_boot()));
        lease.move_end(hour);
        assert!(lease.is_over() && !Lease::until(hour).is_over());
    }
}
