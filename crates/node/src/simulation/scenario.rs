//! What one seed simulates. Each fault is off in most seeds, so that none hides the others.

use std::time::Duration;

use super::medium::Odds;
use super::workload::LARGEST;
use crate::config::{DeallocateConfig, ScrubPace};
use nvmerail_device::PageCount;
use nvmerail_proto::config::{Verify, WhenFull};
use nvmerail_proto::limits::{BLOCK, CHUNK, MAX_KEY, PAGE};
use nvmerail_store::{BATCH_PAGES, Layout};

pub const MAX_NODES: usize = 4;
pub const MAX_WORKERS: usize = 3;
pub const MAX_DRIVES: usize = 3;
pub const MAX_USERS: usize = 4;
pub const MAX_DEPTH: usize = 6;

#[derive(Clone, Debug)]
pub struct Scenario {
    pub workers: usize,
    pub layouts: Vec<Layout>,
    /// The slabs of each arena beyond the least that a node accepts.
    pub spare_slabs: usize,
    /// The memory budget's share for each worker's clients, and for each drive's keys.
    pub quota: u64,
    pub index_limit: u64,
    pub queue_depth: usize,
    /// The steps that a drive's slowest operations take.
    pub tail: u64,
    pub step_time: Duration,
    pub io_timeout: Duration,
    pub scrub: ScrubPace,
    pub deallocate: DeallocateConfig,
    pub move_rate: u64,
    pub verify: Verify,
    pub when_full: WhenFull,
    pub asks_if_present: bool,
    /// Whether values expire, while the wall clocks are set back and forth.
    pub has_expiry: bool,
    pub key_lengths: Vec<usize>,
    pub sizes: Vec<usize>,
    pub users: usize,
    pub user_depth: usize,
    pub crashes: usize,
    /// The most steps between two crashes.
    pub life: u64,
    pub odds: Odds,
    pub has_rot: bool,
    pub has_outages: bool,
    /// Whether failed drives are brought back while the node runs.
    pub remounts: bool,
    pub has_volatile_cache: bool,
    /// From which step on the drives need owner pages.
    pub is_shared_from: Option<u64>,
    pub has_network_faults: bool,
}

/// The smallest journal that there is, so that it wraps often.
pub fn layout(data_pages: u64, checkpoint_pages: u64, max_keys: u64) -> Layout {
    let journal_pages = 2 * BATCH_PAGES as u64;
    let total_pages = data_pages + 2 * (1 + journal_pages + 2 * checkpoint_pages);
    let [total_pages, journal_pages, checkpoint_pages] =
        [total_pages, journal_pages, checkpoint_pages].map(PageCount);
    Layout { total_pages, journal_pages, checkpoint_pages, max_keys }
}

impl Scenario {
    pub fn from(random: &mut fastrand::Rng) -> Self {
        fn one_of<T: Copy>(random: &mut fastrand::Rng, choices: &[T]) -> T {
            choices[random.usize(..choices.len())]
        }
        let (is_large, has_outages) = (random.u8(..16) == 0, random.u8(..4) == 0);
        let layouts = (0..random.usize(1..=MAX_DRIVES)).map(|_| {
            let data_pages = if is_large { random.u64(600..1600) } else { random.u64(257..300) };
            layout(data_pages, one_of(random, &[2, 3, 12]), one_of(random, &[3, 8, 64, 64]))
        });
        let layouts = layouts.collect();
        let largest = if is_large { LARGEST } else { one_of(random, &[PAGE, 5 * PAGE, BLOCK, 3 * BLOCK]) };
        let edges = [0, 1, 3000, PAGE, PAGE + 1, BLOCK, BLOCK + 1, CHUNK, CHUNK + 1];
        // Few sizes, so that a value often lands exactly where an older one of its key was.
        let sizes = (0..random.usize(1..6)).map(|_| match random.bool() {
            true => random.usize(..=largest),
            false => one_of(random, &edges).min(largest),
        });
        let (sizes, longest_key) = (sizes.collect(), one_of(random, &[1, 40, MAX_KEY, MAX_KEY]));
        let drawn = Self {
            quota: u64::MAX,
            index_limit: u64::MAX,
            workers: random.usize(1..=MAX_WORKERS),
            layouts,
            spare_slabs: one_of(random, &[0, 0, 1, 3]),
            queue_depth: one_of(random, &[1, 3, 256, 256]),
            tail: if has_outages { 20 } else { one_of(random, &[6, 60, 1500]) },
            step_time: Duration::from_millis(one_of(random, &[1, 4, 16])),
            io_timeout: Duration::from_secs(if has_outages { 3 } else { 3600 }),
            scrub: ScrubPace {
                rate: one_of(random, &[0, 0, 8 << 20, 512 << 20]),
                interval: Duration::from_secs(1),
                pass_time: None,
            },
            deallocate: DeallocateConfig { rate: 0 },
            move_rate: 1 << 30,
            verify: one_of(random, &[Verify::Crc, Verify::Off, Verify::Touch]),
            when_full: WhenFull::Refuse,
            asks_if_present: false,
            has_expiry: false,
            key_lengths: (0..one_of(random, &[1, 3, 12, 32]))
                .map(|_| random.usize(1..=longest_key))
                .collect(),
            sizes,
            users: random.usize(1..=MAX_USERS),
            user_depth: random.usize(1..=MAX_DEPTH),
            crashes: random.usize(..24),
            life: if is_large { 250 } else { one_of(random, &[200, 1000, 3000]) },
            odds: Odds {
                errors: one_of(random, &[0, 0, 0, 30, 200]),
                lies: one_of(random, &[0, 0, 0, 10, 100]),
            },
            has_rot: random.u8(..4) == 0,
            has_outages,
            remounts: false,
            has_volatile_cache: true,
            is_shared_from: None,
            has_network_faults: random.u8(..3) == 0,
        };
        Self {
            // A small quota cuts slow clients off, which only these seeds may see.
            quota: if drawn.has_network_faults && random.bool() { 3 << 20 } else { u64::MAX },
            index_limit: one_of(random, &[6 << 10, u64::MAX, u64::MAX]),
            is_shared_from: one_of(random, &[None, None, Some(0), Some(drawn.life)]),
            ..drawn
        }
    }
}
