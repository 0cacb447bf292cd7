//! The periods and limits that a worker keeps to.

use std::time::Duration;

/// How often a worker looks at timeouts and refills the rate limiters of its background tasks.
pub const TICK: Duration = Duration::from_millis(250);
/// How long a client may hold arena memory without moving data, and how long while others wait.
pub const STALL_LIMIT: Duration = Duration::from_secs(120);
pub const CONTENDED_STALL_LIMIT: Duration = Duration::from_secs(5);
/// How often a worker takes memory back from slow clients, while requests wait for the arena.
pub const RECLAIM_INTERVAL: Duration = Duration::from_millis(2);
