//! The time during which a reserved drive is known to be ours alone, and its target to have stayed up.
//!
//! Invariant: a lease that is over stays over. Meanwhile another node may have written to the drive, or
//! the target may have lost its cache while Linux reconnected unseen, so only a recovery can tell its state.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};

use nvmerail_proto::limits::narrow;

pub(super) const RENEWAL_INTERVAL: Duration = Duration::from_millis(500);
/// A holder that misses this many renewals counts as dead.
pub(super) const MISSED_RENEWALS: u32 = 10;
/// One interval less, which allows for clocks that run at different speeds.
pub(super) const LEASE_TIME: Duration = RENEWAL_INTERVAL.saturating_mul(MISSED_RENEWALS - 1);
/// How long closing a drive waits for it to be released.
const RELEASE_WAIT: Duration = Duration::from_secs(1);

/// Unlike `Instant`, it runs on while the machine is suspended.
pub fn since_boot() -> Duration {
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

    pub(super) fn end(&self) {
        self.move_end(Duration::ZERO);
    }

    /// It reads the clock itself, because the caller may have been paused since it last did.
    pub fn is_over(&self) -> bool {
        since_boot() >= Duration::from_millis(self.0.load(Ordering::Relaxed))
    }
}

/// What keeps other nodes off a drive: a reservation, or an owner page.
pub(super) trait Renewable: Send + 'static {
    /// Extends the lease if it can. `false` once the drive is known to be lost.
    fn renew(&mut self) -> bool;

    /// If it fails, the next holder has to wait for the renewals to be missed.
    fn release(&mut self);
}

/// A thread that renews a lease until this is dropped.
pub struct Renewer {
    pub lease: Lease,
    stop: Sender<()>,
    /// Disconnects when that thread ends.
    ended: Mutex<Receiver<()>>,
}

impl Renewer {
    pub(super) fn start(lease: Lease, held: impl Renewable) -> io::Result<Self> {
        let ((stop, stopped), (running, ended)) = (mpsc::channel(), mpsc::channel());
        let renew = move || {
            let (_running, mut held): (Sender<()>, _) = (running, held);
            while stopped.recv_timeout(RENEWAL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                if !held.renew() {
                    return;
                }
            }
            held.release();
        };
        std::thread::Builder::new().name("reservation".to_owned()).spawn(renew)?;
        Ok(Self { lease, stop, ended: Mutex::new(ended) })
    }

    /// Returns whether it is over. If not, the target does not answer.
    pub fn release(&self) -> bool {
        let _ = self.stop.send(());
        self.ended.lock().recv_timeout(RELEASE_WAIT) != Err(RecvTimeoutError::Timeout)
    }
}

impl Drop for Renewer {
    fn drop(&mut self) {
        self.release();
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
