//! Whether a worker sends over TCP without a copy: `tcp.zero_copy`, with `auto` worked out.

use crate::config::{Config, ShardConfig};
use crate::worker::min_arena;
use nvmerail_proto::config::{Address, ConfigError, Scheme, Switch};
use nvmerail_proto::text::Size;
use nvmerail_server::ZeroCopy;
use nvmerail_sys::host::vfio::lockable_bytes;
use nvmerail_sys::memory::Arena;

/// What the rings themselves count against the memlock limit, for each worker.
const RING_BYTES: u64 = 4 << 20;

/// For a worker of a shard that listens on `addresses`. It may come to own so many `journals`.
pub(super) fn open(
    config: &Config,
    addresses: &[Address],
    arena: &Arena,
    journals: usize,
    notes: &mut Vec<String>,
) -> Result<Option<ZeroCopy>, ConfigError> {
    let leaves_the_host = |address: &Address| address.scheme() != Scheme::Rdma && !address.is_loopback();
    if config.tcp.zero_copy == Switch::Off || !addresses.iter().any(leaves_the_host) {
        return Ok(None);
    }
    // The drives register each arena too, and gain more from it.
    let workers: usize = config.shards.iter().map(ShardConfig::worker_count).sum();
    let needed = workers as u64 * (2 * arena.region().size() as u64 + RING_BYTES);
    let problem = match lockable_bytes() {
        Some(limit) if limit < needed => format!(
            "the memlock limit is {}, so raise it to {} (`ulimit -l`, LimitMEMLOCK)",
            Size(limit),
            Size(needed)
        ),
        _ => match ZeroCopy::new(arena, arena.region().size().saturating_sub(min_arena(journals)) / 2) {
            Ok(zero_copy) => return Ok(Some(zero_copy)),
            Err(cause) => format!("io_uring refuses it ({cause}); allow io_uring, on Linux 6.0 or later"),
        },
    };
    if config.tcp.zero_copy == Switch::On {
        return Err(ConfigError::setting("tcp.zero_copy", format!("cannot be on: {problem}")));
    }
    notes.push(format!("fell back from zero-copy sends over TCP: {problem}"));
    Ok(None)
}
