//! The node's memory budget, and how it is divided.
//!
//! ```text
//! budget = fixed (arenas, RDMA queues, the program) + clients (a quota for each worker) + index (a share for each drive)
//! ```
//! Each part is charged by one thread alone, so the data path meets no shared counter.

use std::sync::Arc;

use super::error::Cause;
use crate::config::Config;
use crate::worker::ShardState;
use nvmerail_proto::config::ConfigError;
use nvmerail_proto::limits::{MAX_KEY, narrow};
use nvmerail_proto::stats::{MemoryStatus, NodeStatus};
use nvmerail_proto::text::Size;
use nvmerail_store::{Drive, INDEX_BYTES_PER_KEY, Shard};
use nvmerail_sys::host::headroom::Headroom;

const MIB: u64 = 1 << 20;
/// Besides the arenas: code, stacks, rings, and what a step takes for a moment.
const PROGRAM: u64 = 16 * MIB;
const EACH_WORKER: u64 = 4 * MIB;
/// A worker's quota for its clients: the least, what is ample unless memory is scarce, and the most, unless
/// its connections need more.
const MIN_QUOTA: u64 = 4 * MIB;
const AMPLE_QUOTA: u64 = 256 * MIB;
const MAX_QUOTA: u64 = 1024 * MIB;

pub(super) struct Budget {
    total: u64,
    fixed: u64,
    origin: String,
}

/// A drive's position, or one that is missing.
#[derive(Clone, Copy)]
struct Position {
    weight: u64,
    used: u64,
}

impl Budget {
    /// Call it once the drives are recovered and the arenas mapped, and before any client is let in.
    /// `full_charge` is what all the connections that one worker can hold would take.
    pub fn divide(
        config: &Config,
        shards: &[Arc<ShardState>],
        dma_bytes: u64,
        full_charge: u64,
    ) -> Result<Self, Cause> {
        let places = shards
            .iter()
            .flat_map(|shard_state| shard_state.shard.positions().map(|at| (&shard_state.shard, at)));
        let positions = Vec::from_iter(places.clone().map(|(shard, at)| Position {
            weight: shard.weight(at),
            used: expected(shard, at, Drive::memory),
        }));
        let quotas = || shards.iter().flat_map(|shard_state| shard_state.quotas());
        let drives = shards.iter().flat_map(|shard_state| shard_state.shard.drives());
        let (workers, used) = (quotas().count() as u64, drives.map(|(_, drive)| drive.memory()).sum::<u64>());
        let tables = places.clone().map(|(shard, at)| expected(shard, at, |drive| drive.index.base_memory()));
        let fixed = dma_bytes + PROGRAM + workers * EACH_WORKER + tables.sum::<u64>();

        let (headroom, least) =
            (Headroom::now().map_err(Cause::MemoryLimits)?, fixed + 2 * workers * MIN_QUOTA);
        let (total, origin) = match config.memory.budget {
            // A fifth is left to the kernel's socket buffers, and to gaps in the heap.
            None => (least.max(fixed + (headroom.bytes + used) / 5 * 4), headroom.to_string()),
            Some(total) if total < least => {
                let (total, least) = (Size(total), Size(least.next_multiple_of(MIB)));
                let problem = format!(
                    "is {total}, but the arenas and the program need {least}; raise it, or lower `memory.per_worker`"
                );
                return Err(ConfigError::setting("memory.budget", problem).into());
            }
            Some(total) if total - fixed > headroom.bytes + used => {
                let problem = format!(
                    "is {}, which does not fit in {headroom}; lower it, or write \"auto\"",
                    Size(total)
                );
                return Err(ConfigError::setting("memory.budget", problem).into());
            }
            Some(total) => (total, "`memory.budget`".to_owned()),
        };
        let quota = quota_of_a_worker(total - fixed, used_by(&positions), workers, full_charge);
        quotas().for_each(|own| own.set_limit(quota));
        let shares = index_shares(total - fixed - workers * quota, &positions);
        places.zip(shares).for_each(|((shard, at), share)| shard.limit_index(at, share));
        Ok(Self { total, fixed, origin })
    }

    pub fn status(&self, node: &NodeStatus, shards: &[Arc<ShardState>]) -> MemoryStatus {
        let quotas = || shards.iter().flat_map(|shard_state| shard_state.quotas());
        let longest_key = INDEX_BYTES_PER_KEY + MAX_KEY as u64 * 9 / 8;
        let mut status = MemoryStatus::default();
        status.budget_bytes = self.total;
        status.source = self.origin.clone();
        status.fixed_bytes = self.fixed;
        status.index_bytes = node.drives().map(|drive| drive.index_bytes).sum();
        status.index_limit_bytes = node.drives().map(|drive| drive.index_limit_bytes).sum();
        status.index_is_full = node
            .drives()
            .any(|drive| drive.error.is_none() && drive.index_bytes + longest_key > drive.index_limit_bytes);
        status.client_bytes = quotas().map(|quota| quota.used()).sum();
        status.client_limit_bytes = quotas().map(|quota| quota.limit()).sum();
        status.client_refusals = quotas().map(|quota| quota.refusals()).sum();
        status
    }
}

/// Shares out anew what a shard's keys may take, after its drives or their keys have changed.
pub(super) fn divide_among_drives(shard: &Shard, memory: u64) {
    let position = |at| Position { weight: shard.weight(at), used: expected(shard, at, Drive::memory) };
    let positions = Vec::from_iter(shard.positions().map(position));
    shard
        .positions()
        .zip(index_shares(memory, &positions))
        .for_each(|(at, share)| shard.limit_index(at, share));
}

/// What keys could take at most if the node were started now.
pub(super) fn most_for_keys(config: &Config) -> Result<u64, Cause> {
    let arenas =
        config.memory.per_worker * config.shards.iter().map(|shard| shard.worker_count() as u64).sum::<u64>();
    Ok(match config.memory.budget {
        Some(total) => total.saturating_sub(arenas),
        None => Headroom::now().map_err(Cause::MemoryLimits)?.bytes.saturating_sub(arenas) / 5 * 4,
    })
}

/// What a position's drive takes. One that is missing may come back, with as much as the others for its weight.
fn expected(shard: &Shard, position: usize, bytes_of: fn(&Drive) -> u64) -> u64 {
    if let Ok(id) = shard.drive_at(position) {
        return bytes_of(shard.drive(id));
    }
    let bytes = shard.drives().map(|(_, drive)| bytes_of(drive)).sum();
    let weights: u64 = shard.drives().map(|(_, drive)| shard.weight(drive.superblock.position)).sum();
    part(bytes, shard.weight(position), weights.max(1))
}

pub(super) fn part(whole: u64, own: u64, all: u64) -> u64 {
    narrow(u128::from(whole) * u128::from(own) / u128::from(all))
}

fn used_by(positions: &[Position]) -> u64 {
    positions.iter().map(|position| position.used).sum()
}

/// `rest` is what the clients and the index share, and the index has `used` of it already.
fn quota_of_a_worker(rest: u64, used: u64, workers: u64, full_charge: u64) -> u64 {
    // With three quarters as much again, a worker that is full of idle clients is not short of memory.
    // That never takes more than half of what the keys could still grow into.
    let free = rest.saturating_sub(used) / workers;
    let for_connections = (full_charge / 4 * 7).min(free / 2);
    let usual = (rest / 8 / workers).clamp(AMPLE_QUOTA, MAX_QUOTA).min(rest / 2 / workers);
    usual.max(for_connections).min(free).max(MIN_QUOTA)
}

/// Each drive keeps what it uses, and what is left goes by weight. Where nothing is, all must shrink alike.
fn index_shares(limit: u64, positions: &[Position]) -> impl Iterator<Item = u64> {
    let (used, weights) = (used_by(positions), positions.iter().map(|position| position.weight).sum());
    positions.iter().map(move |position| match limit.checked_sub(used) {
        Some(left) => position.used + part(left, position.weight, weights),
        None => part(limit, position.used, used),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clients_get_an_eighth_of_a_large_budget_and_half_of_a_small_one_but_nothing_that_keys_hold() {
        let quota = |rest, used, workers| quota_of_a_worker(rest * MIB, used * MIB, workers, 0) / MIB;
        assert_eq!(
            [quota(200, 0, 1), quota(4096, 0, 1), quota(4096, 0, 4), quota(400_000, 0, 32)],
            [100, 512, 256, 1024]
        );
        assert_eq!([quota(200, 150, 1), quota(200, 300, 1)], [50, 4]);
    }

    #[test]
    fn a_worker_gets_enough_for_all_of_its_connections_unless_that_is_over_half() {
        let quota = |rest| quota_of_a_worker(rest * MIB, 0, 4, 800 * MIB) / MIB;
        assert_eq!([quota(16_000), quota(400_000), quota(4000)], [1400, 1400, 500]);
        assert_eq!(quota_of_a_worker(2000 * MIB, 1200 * MIB, 1, 800 * MIB), 400 * MIB, "keys could not grow");
    }

    #[test]
    fn the_shares_of_the_index_never_add_up_to_more_than_its_limit() {
        let positions = [Position { weight: 1, used: 600 }, Position { weight: 3, used: 200 }];
        assert!(index_shares(1200, &positions).eq([700, 500]));
        assert!(index_shares(400, &positions).eq([300, 100]));
    }
}
