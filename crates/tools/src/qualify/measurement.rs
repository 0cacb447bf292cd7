//! The figures of one load on one drive.

use hdrhistogram::Histogram;
use serde::Serialize;

use super::profile::Load;
use super::tally::Tally;

pub const GIB: f64 = (1_u64 << 30) as f64;
/// A percentile needs this many samples beyond it.
const TAIL_SAMPLES: f64 = 10.0;
/// A share of the time. Below it, a worker's absence is lost in the spread between two runs.
pub const NOTABLE_ABSENCE: f64 = 0.05;
/// A host that keeps a worker from its CPU for this share of the time does so to the kernel's threads too.
const CROWDED: f64 = 0.01;

pub const QUANTILES: [(&str, f64); 7] = [
    ("p50", 0.5),
    ("p90", 0.9),
    ("p99", 0.99),
    ("p99.9", 0.999),
    ("p99.99", 0.9999),
    ("p99.999", 0.99999),
    ("max", 1.0),
];

pub fn describe_absence(share: f64) -> String {
    format!("a worker was away for {:.1}% of the time", 100.0 * share)
}

pub fn samples_for(quantile: f64) -> f64 {
    if quantile < 1.0 { (TAIL_SAMPLES / (1.0 - quantile)).round() } else { 1.0 }
}

/// In microseconds, in the order of [`QUANTILES`]. One with too few samples is `None`.
#[derive(Clone, Debug)]
pub struct Percentiles(pub [Option<f64>; QUANTILES.len()]);

impl Percentiles {
    fn of(nanoseconds: &Histogram<u64>) -> Self {
        Self(QUANTILES.map(|(_, quantile)| {
            (nanoseconds.len() as f64 >= samples_for(quantile))
                .then(|| nanoseconds.value_at_quantile(quantile) as f64 / 1000.0)
        }))
    }

    pub fn at(&self, quantile: f64) -> Option<f64> {
        self.0[QUANTILES.iter().position(|&(_, known)| known == quantile)?]
    }
}

impl Serialize for Percentiles {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_map(QUANTILES.iter().map(|(name, _)| name.replace('.', "_")).zip(self.0))
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Measurement {
    pub workload: String,
    #[serde(flatten)]
    pub load: Load,
    pub seconds: f64,
    pub ops: u64,
    pub ops_per_s: f64,
    pub gib_per_s: f64,
    pub latency_us: Percentiles,
    /// Without any time for which the host may be to blame.
    pub witnessed_latency_us: Percentiles,
    pub workers: usize,
    /// Of the busiest worker.
    pub busy_share: f64,
    /// The share of the time for which a worker was off its CPU, or held up in the kernel.
    pub away_share: f64,
    /// Why the drive might do more on another host.
    pub host_bound: Option<String>,
}

impl Measurement {
    pub fn new(load: Load, tally: &Tally, workers: usize) -> Self {
        let (ops, seconds) = (tally.latency_ns.len(), tally.elapsed.as_secs_f64());
        let ops_per_s = if seconds > 0.0 { ops as f64 / seconds } else { 0.0 };
        Self {
            workload: load.to_string(),
            load,
            seconds,
            ops,
            ops_per_s,
            gib_per_s: ops_per_s * load.size as f64 / GIB,
            latency_us: Percentiles::of(&tally.latency_ns),
            witnessed_latency_us: Percentiles::of(&tally.witnessed_ns),
            workers,
            busy_share: tally.busy_share,
            away_share: if seconds > 0.0 { (tally.away.as_secs_f64() / seconds).min(1.0) } else { 0.0 },
            host_bound: None,
        }
    }

    /// Whether a crowded host can have added `excess_us` to this quantile, where the worker could not see it.
    pub fn crowding_explains(&self, quantile: f64, excess_us: f64) -> bool {
        self.away_share >= CROWDED.max(1.0 - quantile) && excess_us <= self.away_share * self.seconds * 1e6
    }

    pub fn bytes_per_s(&self) -> f64 {
        self.gib_per_s * GIB
    }
}
