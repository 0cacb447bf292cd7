//! The periods and limits that a worker keeps to.

use std::time::Duration;

/// How often a worker looks at timeouts and refills the rate limiters of its background tasks.
pub const TICK: Duration = Duration::from_millis(250);
/// How long a client may hold arena memory without moving data, and how long while others wait.
pub const STALL_LIMIT: Duration = Duration::from_secs(120);
pub const CONTENDED_STALL_LIMIT: Duration = Duration::from_secs(5);
/// How often a worker takes memory back from slow clients, while requests wait for the arena.
pub const RECLAIM_INTERVAL: Duration = Duration::from_millis(2);

/// A follower that grants a lease does not serve its slots for this long.
pub const LEASE: Duration = Duration::from_secs(2);
/// Its source counts on a tenth less, since their clocks may run at different speeds.
pub const HELD_LEASE: Duration = Duration::from_millis(1800);
/// A source with nothing to say answers a poll at its first tick after this, so that the next renews its lease.
pub const HEARTBEAT: Duration = Duration::from_millis(100);
/// A backup takes over after this much silence. A primary drops a backup after a `LEASE`, so it is the quicker of two that cannot reach each other.
pub const TAKEOVER: Duration = Duration::from_millis(2500);
/// Requests stop waiting for a backup that has been silent for this long, and is still in the map.
pub const BACKUP_LIMIT: Duration = Duration::from_secs(6);
