//! When each value was last used, and finding those that have gone unused the longest.
//!
//! There is no list to keep in order, so a read takes no lock and changes only its own value. The
//! oldest are found by sampling. A checkpoint records each value's idle time, so the order outlives a restart.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::index::{Cell, Index};
use crate::{Drive, SortKey, Value};
use nvmerail_device::PageCount;
use nvmerail_proto::wire::Version;

/// A sample has about this many values, or all that there are.
const SAMPLE: usize = 512;
/// It comes from this many places. Neighbours in the index may share a hash tag, and so be of one age.
const PLACES: u32 = 64;
/// One in this many values of a sample, the oldest, become victims.
const ODDS: usize = 16;
/// 2^32 divided by the golden ratio, whose multiples fall evenly.
const GOLDEN: u32 = 0x9e37_79b9;

/// A drive's coarse clock, in ticks of no fixed length.
pub struct Clock(AtomicU32);

impl Clock {
    /// The time that recovery gives to its checkpoint. Idle times count back from it.
    pub(super) const CHECKPOINT: u32 = 1 << 30;

    /// The time that it gives to the page of the journal that has this many before it in the replay.
    pub(super) fn time_of_page(replayed: u64) -> u32 {
        Self::CHECKPOINT + 1 + u32::try_from(replayed).unwrap_or(u32::MAX).min(Self::CHECKPOINT)
    }

    pub(super) fn starting_at(time: u32) -> Self {
        Self(time.into())
    }

    #[inline]
    pub(super) fn now(&self) -> u32 {
        self.0.load(Ordering::Relaxed)
    }

    /// Only the journal's owner calls this.
    pub fn tick(&self) {
        self.0.store(self.now().saturating_add(1), Ordering::Relaxed);
    }

    #[inline]
    pub fn stamp(&self, value: &mut Cell<'_>) {
        value.set_last_used(self.now());
    }
}

pub struct Victim {
    pub sort_key: SortKey,
    pub key: Box<[u8]>,
    pub version: Version,
    pub pages: PageCount,
}

/// The time of a value's last use. Its version only breaks ties, as among the writes of one tick.
type Age = (u32, u64);

fn age_of(value: &Cell<'_>) -> Age {
    (value.last_used(), value.version().0)
}

#[derive(Default)]
pub struct Victims {
    phase: u32,
    /// The oldest is last.
    pool: Vec<(Age, SortKey)>,
}

impl Victims {
    /// `None` if every value is pinned or spared.
    pub fn next(&mut self, drive: &Drive, is_spared: impl Fn(SortKey, &Value) -> bool) -> Option<Victim> {
        self.next_of(&drive.index, drive.usage().keys, |sort_key, value| {
            value.is_pinned() || is_spared(sort_key, value)
        })
    }

    fn next_of(
        &mut self,
        index: &Index,
        keys: u64,
        is_spared: impl Fn(SortKey, &Value) -> bool,
    ) -> Option<Victim> {
        loop {
            if self.pool.is_empty() {
                self.sample(index, keys, &is_spared);
            }
            let (age, sort_key) = self.pool.pop()?;
            let unless_used_since = |value: Cell<'_>| {
                (age_of(&value) == age && !is_spared(sort_key, &value)).then(|| Victim {
                    sort_key,
                    key: value.key().into(),
                    version: value.version(),
                    pages: value.pages(),
                })
            };
            if let Some(victim) = index.with_version(sort_key, Version(age.1), unless_used_since).flatten() {
                return Some(victim);
            }
        }
    }

    fn sample(&mut self, index: &Index, keys: u64, is_spared: &impl Fn(SortKey, &Value) -> bool) {
        let candidate = |value: Cell<'_>| {
            let sort_key = SortKey::of(value.key());
            (!is_spared(sort_key, &value)).then(|| (age_of(&value), sort_key))
        };
        // A sparse index has few keys at each place, and so takes several rounds.
        for _ in 0..if keys > 2 * SAMPLE as u64 { SAMPLE / PLACES as usize } else { 0 } {
            self.phase = self.phase.wrapping_add(GOLDEN);
            index.sample(PLACES, SAMPLE / PLACES as usize, self.phase, |value| {
                self.pool.extend(candidate(value))
            });
            if self.pool.len() >= SAMPLE * 3 / 4 {
                break;
            }
        }
        if self.pool.is_empty() {
            index.for_each(|value| self.pool.extend(candidate(value)));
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
    use crate::ValueBuf;
    use crate::index::{CellHead, SLACK};

    /// Key `n` was last used at time `n`. They all have the same version.
    fn index_of(keys: u32, tag: impl Fn(u32) -> &'static str) -> Index {
        let index = Index::new(keys.into());
        for number in 1..=keys {
            let value = ValueBuf::plain(format!("{}{number:09}", tag(number)).as_bytes(), 1, 0, &[]);
            index.insert(SortKey::of(value.key()), &CellHead::new(number, false), &value, SLACK, |_, _| ());
        }
        index
    }

    /// The numbers of its keys, in the order in which they are evicted.
    fn evictions(index: &Index, keys: u64) -> impl Iterator<Item = u32> {
        let mut victims = Victims::default();
        (0..).map_while(move |evicted| {
            let Victim { sort_key, key, .. } = victims.next_of(index, keys - evicted, |_, _| false)?;
            index.remove(sort_key, &key, |_, _| ());
            Some(str::from_utf8(&key[key.len() - 9..]).unwrap().parse().unwrap())
        })
    }

    #[test]
    fn a_small_index_goes_in_exact_order_and_a_use_saves_a_value_that_was_already_chosen() {
        let index = index_of(100, |_| "");
        let (mut evictions, key) = (evictions(&index, 100), b"000000002");
        assert_eq!(evictions.next(), Some(1));
        index.with(SortKey::of(key), key, |mut value| Clock::starting_at(101).stamp(&mut value));
        assert!(evictions.eq((3..=100).chain([2])));
    }

    #[test]
    fn evicting_half_of_a_large_index_touches_none_of_its_newest_third_whatever_its_hash_tags() {
        let tags: [fn(u32) -> &'static str; 3] = [
            |_| "",
            |number| if number < 35_000 { "{old}" } else { "" },
            |number| if number < 35_000 { "" } else { "{new}" },
        ];
        for tag in tags {
            let newest = evictions(&index_of(60_000, tag), 60_000).take(30_000).max();
            assert!(newest < Some(40_000), "{newest:?}");
        }
    }

    #[test]
    fn there_is_a_victim_unless_all_are_spared() {
        let index = index_of(5000, |_| "");
        assert!(Victims::default().next_of(&index, 5000, |_, _| true).is_none());
        assert!(Victims::default().next_of(&index, 5000, |_, value| value.key() != b"000004321").is_some());
    }
}
