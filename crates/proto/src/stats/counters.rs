//! The numbers that a node counts as it goes.

use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

use super::Histogram;

/// The lines of this process's log that standard error did not take.
pub static DROPPED_LOG_LINES: AtomicU64 = AtomicU64::new(0);

/// A number that one thread writes and any thread reads, so it needs no locked instruction.
#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn add(&self, amount: u64) {
        self.set(self.get() + amount);
    }

    #[inline]
    pub fn set(&self, value: u64) {
        self.0.store(value, Ordering::Relaxed);
    }

    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)+) => {
        /// One worker's live counters.
        #[derive(Debug, Default)]
        pub struct Counters {
            $(pub $name: Counter,)+
        }

        /// What one worker has done since the node started.
        #[derive(Clone, Debug, Default, Serialize, Deserialize)]
        #[serde(default)]
        #[non_exhaustive]
        pub struct Activity {
            $($(#[$doc])* pub $name: u64,)+
        }

        impl Counters {
            pub fn read(&self) -> Activity {
                Activity { $($name: self.$name.get(),)+ }
            }
        }
    };
}

counters! {
    /// Connections open now.
    connections,
    /// Connections that have been opened.
    opened_connections,
    /// Commands of Redis clients.
    redis_commands,
    /// GET requests.
    gets,
    /// Those of them whose key had no value.
    misses,
    /// PUT requests.
    puts,
    /// DELETE requests.
    deletes,
    /// Requests for keys of another shard.
    redirects,
    /// Value bytes sent to clients.
    bytes_out,
    /// Those of them that went over TCP with a zero-copy send.
    zero_copy_bytes,
    /// Value bytes taken from clients.
    bytes_in,
    /// Records and uploads that failed their checks.
    checksum_errors,
    /// Times that a write came to be committed after its deadline.
    late_writes,
    /// Requests that took longer than `slow_request` allows.
    slow_requests,
    /// Times that a request waited for the arena.
    memory_waits,
    /// Times that a request waited because its connection held its share of the arena.
    connection_waits,
    /// Times that a request waited because its drive held its share of the arena.
    drive_waits,
    /// Times that a MiB of a PUT waited for a cache to evict values.
    eviction_waits,
    /// Times that a PUT waited for its drive to finish deallocating.
    deallocation_waits,
    /// Nanoseconds in turns of the loop that found work.
    busy_ns,
    /// Nanoseconds with no work, while an I/O or a journal entry was awaited.
    awaiting_drives_ns,
    /// Nanoseconds with no work, while a value was on its way to or from a client.
    awaiting_network_ns,
    /// Nanoseconds with no work and no request.
    awaiting_requests_ns,
}

/// What one worker has moved to and from one drive.
#[derive(Debug, Default)]
pub struct Traffic {
    pub reads: Counter,
    pub read_bytes: Counter,
    pub writes: Counter,
    pub written_bytes: Counter,
    pub retries: Counter,
    pub read_latency: Histogram,
    pub write_latency: Histogram,
    pub flush_latency: Histogram,
}
