//! Whether a worker sends over TCP without a copy: `tcp.zero_copy`, with `auto` worked out.

use crate::config::{Config, ShardConfig};
use crate::worker::min_arena;
use nvmerail_proto::config::{Address, ConfigError, Scheme, Switch};
use nvmerail_proto::limits::{CHUNK, MAX_RECORD};
use nvmerail_proto::text::Size;
use nvmerail_server::ZeroCopy;
use nvmerail_sys::host::vfio::lockable_bytes;
use nvmerail_sys::memory::Arena;

/// What the rings themselves count against the memlock limit, for each worker.
const RING_BYTES: u64 = 4 << 20;

fn is_wanted(config: &Config, addresses: &[Address]) -> bool {
    let leaves_the_host = |address: &Address| address.scheme() != Scheme::Rdma && !address.is_loopback();
    config.tcp.zero_copy != Switch::Off && addresses.iter().any(leaves_the_host)
}

/// Why a memlock `limit` is too low for the zero-copy sends of this config, if it has any.
pub fn zero_copy_shortfall(config: &Config, arena_bytes: u64, limit: u64) -> Option<String> {
    // The drives register each arena too, and gain more from it.
    let workers: usize = config.shards.iter().map(ShardConfig::worker_count).sum();
    let needed = workers as u64 * (2 * arena_bytes + RING_BYTES);
    let addresses = Vec::from_iter(config.shards.iter().flat_map(|shard| shard.listen.clone()));
    let fix = match addresses.iter().any(|address| address.scheme() == Scheme::Rdma) {
        _ if !is_wanted(config, &addresses) => return None,
        true => "and RDMA sizes its queues to that, so lift it".to_owned(),
        false if limit < needed => format!("so raise it to {}", Size(needed)),
        false => return None,
    };
    Some(format!("the memlock limit is {}, {fix} (`ulimit -l`, LimitMEMLOCK)", Size(limit)))
}

/// For a worker of a shard that listens on `addresses`. It may come to own so many `journals`.
pub(super) fn open(
    config: &Config,
    addresses: &[Address],
    arena: &Arena,
    journals: usize,
    notes: &mut Vec<String>,
) -> Result<Option<ZeroCopy>, ConfigError> {
    if !is_wanted(config, addresses) {
        return Ok(None);
    }
    let size = arena.region().size();
    let lendable = size.saturating_sub(min_arena(journals)) / 2;
    let problem = match lockable_bytes().and_then(|limit| zero_copy_shortfall(config, size as u64, limit)) {
        Some(shortfall) => shortfall,
        None if lendable < MAX_RECORD => {
            let least = (min_arena(journals) + 2 * MAX_RECORD).next_multiple_of(CHUNK);
            format!("the arena has no memory to spare, so raise `memory.per_worker` to {}", Size::of(least))
        }
        None => match ZeroCopy::new(arena, lendable) {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zero_copy_takes_no_locked_memory_that_the_drives_or_rdma_need() {
        let shortfall = |listen: &str, mib: u64| {
            let text =
                format!("insecure = true\n[[shard]]\nlisten = [{listen}]\nworkers = 2\ndrives = ['a']");
            zero_copy_shortfall(&Config::parse(&text, "node.toml").unwrap(), 100 << 20, mib << 20)
        };
        assert_eq!(shortfall("'tcp://127.0.0.1:1', 'rdma://192.0.2.1:1'", 1), None);
        assert_eq!(shortfall("'tcp://192.0.2.1:1'", 408), None);
        assert!(shortfall("'tcp://192.0.2.1:1'", 407).unwrap().contains("raise it to 408 MiB"));
        assert!(shortfall("'tcp://192.0.2.1:1', 'rdma://192.0.2.1:1'", 408).unwrap().contains("lift it"));
    }
}
