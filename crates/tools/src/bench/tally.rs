//! The count and latency of the operations that have ended, in all and by shard and NIC.

use std::time::Duration;

use hdrhistogram::Histogram;

const HOUR_NS: u64 = 3_600_000_000_000;

/// The shard and NIC that served an operation.
#[derive(Clone, Copy)]
pub struct DataPath {
    pub shard: usize,
    pub nic: Option<usize>,
}

#[derive(Clone)]
pub struct Count {
    pub errors: u64,
    /// Of those that succeeded.
    pub latency_ns: Histogram<u64>,
}

impl Count {
    fn with_digits(digits: u8) -> Self {
        Self {
            errors: 0,
            latency_ns: Histogram::new_with_max(HOUR_NS, digits).expect("the bounds are valid"),
        }
    }

    /// Coarser than the total's, so that many of them stay in cache.
    pub fn for_part() -> Self {
        Self::with_digits(2)
    }

    pub fn ops(&self) -> u64 {
        self.latency_ns.len()
    }

    fn merge(&mut self, other: &Self) {
        self.errors += other.errors;
        self.latency_ns += &other.latency_ns;
    }
}

/// It counts the operations that ended after the warm-up. Those in flight at the end run out, so
/// that the slowest are not lost from the percentiles.
#[derive(Default)]
pub struct Tally {
    pub total: Count,
    /// Indexed by number, up to the highest that has served an operation.
    pub shards: Vec<Count>,
    pub nics: Vec<Count>,
    pub first_error: Option<String>,
    /// The time that operations spent in flight after the warm-up, added up.
    pub in_flight: Duration,
    pub elapsed: Duration,
    /// Those that a fixed rate called for, but that never got their turn.
    pub unsent: u64,
    /// The share of its time that the busiest client thread had work.
    pub client_busy: Option<f64>,
}

impl Default for Count {
    fn default() -> Self {
        Self::with_digits(3)
    }
}

fn part(parts: &mut Vec<Count>, number: usize) -> &mut Count {
    if parts.len() <= number {
        parts.resize_with(number + 1, Count::for_part);
    }
    &mut parts[number]
}

impl Tally {
    fn counts(&mut self, DataPath { shard, nic }: DataPath) -> impl Iterator<Item = &mut Count> {
        [&mut self.total, part(&mut self.shards, shard)]
            .into_iter()
            .chain(nic.map(|nic| part(&mut self.nics, nic)))
    }

    pub fn note_success(&mut self, path: DataPath, latency: Duration) {
        let nanoseconds = u64::try_from(latency.as_nanos()).unwrap_or(u64::MAX);
        self.counts(path).for_each(|count| count.latency_ns.saturating_record(nanoseconds));
    }

    pub fn note_error(&mut self, path: DataPath, error: String) {
        self.counts(path).for_each(|count| count.errors += 1);
        self.first_error.get_or_insert(error);
    }

    pub fn merge(&mut self, other: Self) {
        self.total.merge(&other.total);
        for (own, others) in [(&mut self.shards, &other.shards), (&mut self.nics, &other.nics)] {
            others.iter().enumerate().for_each(|(number, count)| part(own, number).merge(count));
        }
        self.first_error = self.first_error.take().or(other.first_error);
        self.in_flight += other.in_flight;
        self.unsent += other.unsent;
        self.client_busy = self.client_busy.into_iter().chain(other.client_busy).reduce(f64::max);
        self.elapsed = self.elapsed.max(other.elapsed);
    }
}
