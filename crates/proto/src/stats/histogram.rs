//! Latencies, in buckets that double in width. One worker writes each histogram.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Counter;

const FIRST_BOUND_NS: u64 = 8000;
/// The last of them is 33.6 s. One more bucket takes the rest.
const BOUNDS: usize = 23;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimedOp {
    Get,
    Put,
    Delete,
}

impl TimedOp {
    pub const NAMES: [&str; 3] = ["get", "put", "delete"];
}

/// By [`TimedOp`].
pub type Latencies = [Histogram; TimedOp::NAMES.len()];

#[derive(Debug, Default)]
pub struct Histogram {
    buckets: [Counter; BOUNDS + 1],
    sum_ns: Counter,
}

impl Histogram {
    #[inline]
    pub fn observe(&self, nanoseconds: u64) {
        let bucket = (nanoseconds.saturating_sub(1) / FIRST_BOUND_NS * 2 + 1).ilog2() as usize;
        self.buckets[bucket.min(BOUNDS)].add(1);
        self.sum_ns.add(nanoseconds);
    }
}

/// How long some operations took.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Distribution {
    /// How many took up to 8 µs, how many others up to 16 µs, and so on. The last has the rest.
    buckets: [u64; BOUNDS + 1],
    /// All of their times, added up.
    pub sum_seconds: f64,
}

impl Distribution {
    #[doc(hidden)]
    pub fn with(mut self, histogram: &Histogram) -> Self {
        self.buckets.iter_mut().zip(&histogram.buckets).for_each(|(sum, bucket)| *sum += bucket.get());
        Self { sum_seconds: self.sum_seconds + histogram.sum_ns.get() as f64 / 1e9, ..self }
    }

    /// Without those that `earlier` has.
    pub fn since(mut self, earlier: &Self) -> Self {
        self.buckets
            .iter_mut()
            .zip(earlier.buckets)
            .for_each(|(own, before)| *own = own.saturating_sub(before));
        Self { sum_seconds: (self.sum_seconds - earlier.sum_seconds).max(0.0), ..self }
    }

    /// How many there are.
    pub fn count(&self) -> u64 {
        self.buckets.iter().sum()
    }

    /// `None` if there are none.
    pub fn mean(&self) -> Option<Duration> {
        Duration::try_from_secs_f64(self.sum_seconds / self.count() as f64).ok()
    }

    /// The lowest bound that 99 in 100 have kept to, which is less than twice their true one.
    pub fn p99(&self) -> Option<Duration> {
        let count = Some(self.count()).filter(|&count| count > 0)?;
        let bucket = self.cumulative().take_while(|&(_, within)| within < count - count / 100).count();
        Some(Duration::from_nanos(FIRST_BOUND_NS << bucket))
    }

    /// Each bound in seconds, with how many took no longer.
    pub fn cumulative(&self) -> impl Iterator<Item = (f64, u64)> {
        let within = |bucket: usize| self.buckets[..=bucket].iter().sum();
        (0..BOUNDS).map(move |bucket| ((FIRST_BOUND_NS << bucket) as f64 / 1e9, within(bucket)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_latency_counts_towards_every_bound_that_it_does_not_exceed() {
        let histogram = Histogram::default();
        [0, 8000, 8001, 16_000, 16_001, 40_000_000_000].into_iter().for_each(|time| histogram.observe(time));
        let all = Distribution::default().with(&histogram).with(&histogram);
        let counts: Vec<_> = all.cumulative().collect();
        assert_eq!(counts[..3], [(8e-6, 4), (16e-6, 8), (32e-6, 10)]);
        assert_eq!((counts[BOUNDS - 1], all.count()), ((33.554_432, 10), 12));
    }

    #[test]
    fn the_p99_of_an_interval_ignores_one_in_a_hundred_and_all_that_came_before() {
        let histogram = Histogram::default();
        (0..50).for_each(|_| histogram.observe(1_000_000_000));
        let before = Distribution::default().with(&histogram);
        assert_eq!((before.since(&before).mean(), before.since(&before).p99()), (None, None));
        [100_000; 99].into_iter().chain([10_100_000]).for_each(|time| histogram.observe(time));
        let interval = Distribution::default().with(&histogram).since(&before);
        assert_eq!(interval.p99(), Some(Duration::from_micros(128)));
        assert_eq!(interval.mean().map(|mean| (mean.as_secs_f64() * 1e6).round()), Some(200.0));
    }
}
