//! When each value was last used, and finding those that have gone unused the longest.
//!
//! There is no list to keep in order, so a read takes no lock and changes only its own value. The
//! oldest are found by sampling. Nothing of this is stored: after a start, age goes by version.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::Value;
use crate::index::Index;
use nvmerail_device::PageCount;
use nvmerail_proto::placement::KeyHash;
use nvmerail_proto::wire::Version;

/// A sample has at least this many values, or all that there are.
const SAMPLE: usize = 512;
/// One in this many values of a sample, the oldest, become victims.
const ODDS: usize = 16;

/// A drive's coarse clock. It stands still unless the node is a cache.
#[derive(Default)]
pub struct Clock(AtomicU32);

impl Clock {
    /// Only the journal's owner calls this.
    pub fn tick(&self) {
        self.0.store(self.0.load(Ordering::Relaxed).saturating_add(1), Ordering::Relaxed);
    }

    #[inline]
    pub fn stamp(&self, value: &Value) {
        let now = self.0.load(Ordering::Relaxed);
        if value.last_used().load(Ordering::Relaxed) != now {
            value.last_used().store(now, Ordering::Relaxed);
        }
    }
}

pub struct Victim {
    pub hash: KeyHash,
    pub key: Box<[u8]>,
    pub version: Version,
    pub pages: PageCount,
}

/// The time of a value's last use, then its version.
type Age = (u32, u64);

fn age_of(value: &Value) -> Age {
    (value.last_used().load(Ordering::Relaxed), value.version().0)
}

#[derive(Default)]
pub struct Victims {
    next_partition: usize,
    /// The oldest is last.
    pool: Vec<(Age, KeyHash)>,
}

impl Victims {
    /// `None` if every value is spared.
    pub fn next(&mut self, index: &Index, is_spared: impl Fn(KeyHash, &Value) -> bool) -> Option<Victim> {
        loop {
            if self.pool.is_empty() {
                self.sample(index, &is_spared);
            }
            let (age, hash) = self.pool.pop()?;
            let unless_used_since = |value: &Value| {
                (age_of(value) == age && !is_spared(hash, value)).then(|| Victim {
                    hash,
                    key: value.key().into(),
                    version: value.version(),
                    pages: value.pages(),
                })
            };
            if let Some(victim) = index.with_version(hash, Version(age.1), unless_used_since).flatten() {
                return Some(victim);
            }
        }
    }

    fn sample(&mut self, index: &Index, is_spared: &impl Fn(KeyHash, &Value) -> bool) {
        for _ in 0..index.partition_count() {
            index.scan(self.next_partition, |values| {
                let hashed = values.map(|value| (KeyHash::of(value.key()), value));
                let candidates = hashed.filter(|&(hash, value)| !is_spared(hash, value));
                self.pool.extend(candidates.map(|(hash, value)| (age_of(value), hash)));
            });
            self.next_partition = (self.next_partition + 1) % index.partition_count();
            if self.pool.len() >= SAMPLE {
                break;
            }
        }
        let victims = self.pool.len().div_ceil(ODDS);
        if victims < self.pool.len() {
            self.pool.select_nth_unstable_by_key(victims, |&(age, _)| age);
            self.pool.truncate(victims);
        }
        self.pool.sort_unstable_by_key(|&(age, _)| Reverse(age));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Key `n` has version `n` and was last used at time `n`.
    fn index_of(keys: u64) -> (Index, Clock) {
        let (index, clock) = (Index::new(keys), Clock::default());
        for number in 1..=keys {
            let value = Value::new(&number.to_le_bytes(), Version(number), 0, &[]);
            clock.tick();
            clock.stamp(&value);
            index.insert(KeyHash::of(value.key()), value);
        }
        (index, clock)
    }

    fn evict(index: &Index, victims: &mut Victims) -> Option<u64> {
        let victim = victims.next(index, |_, _| false)?;
        index.remove(victim.hash, &victim.key);
        Some(victim.version.0)
    }

    #[test]
    fn a_small_index_goes_in_exact_order_and_a_use_saves_a_value_that_was_already_chosen() {
        let ((index, clock), mut victims) = (index_of(100), Victims::default());
        assert_eq!(evict(&index, &mut victims), Some(1));
        clock.tick();
        let key = 2u64.to_le_bytes();
        index.with(KeyHash::of(&key), &key, |value| clock.stamp(value));
        assert!(std::iter::from_fn(|| evict(&index, &mut victims)).eq((3..=100).chain([2])));
    }

    #[test]
    fn evicting_half_of_a_large_index_touches_none_of_its_newest_third() {
        let ((index, _), mut victims) = (index_of(60_000), Victims::default());
        let newest = (0..30_000).map(|_| evict(&index, &mut victims).unwrap()).max();
        assert!(newest < Some(40_000), "{newest:?}");
    }

    #[test]
    fn there_is_no_victim_where_all_are_spared() {
        assert!(Victims::default().next(&index_of(10).0, |_, _| true).is_none());
    }
}
