//! Latencies, in buckets that double in width. One worker writes each histogram.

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

#[derive(Default)]
pub struct Histogram {
    buckets: [Counter; BOUNDS + 1],
    sum_ns: Counter,
}

impl Histogram {
    #[inline]
    pub fn observe(&self, nanoseconds: u64) {
        let bucket = nanoseconds.div_ceil(FIRST_BOUND_NS).next_power_of_two().ilog2() as usize;
        self.buckets[bucket.min(BOUNDS)].add(1);
        self.sum_ns.add(nanoseconds);
    }
}

/// Several histograms, added up.
#[derive(Clone, Copy, Debug, Default)]
pub struct Distribution {
    buckets: [u64; BOUNDS + 1],
    pub sum_seconds: f64,
}

impl Distribution {
    pub fn with(mut self, histogram: &Histogram) -> Self {
        self.buckets.iter_mut().zip(&histogram.buckets).for_each(|(sum, bucket)| *sum += bucket.get());
        Self { sum_seconds: self.sum_seconds + histogram.sum_ns.get() as f64 / 1e9, ..self }
    }

    pub fn count(&self) -> u64 {
        self.buckets.iter().sum()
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
}
