//! The figures of a run. Each is a number, or the reason why there is none.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::statistics::{mean, median};
use crate::NotMeasured;
use crate::bench::{Latency, Outcome};
use nvmerail_node::LoopPhase;

macro_rules! metrics {
    ($($variant:ident $name:literal $label:literal,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum Metric {
            $(#[serde(rename = $name)] $variant,)+
        }

        impl Metric {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            /// In JSON and CSV. A dot stands for a nested object.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ }
            }

            pub fn label(self) -> &'static str {
                match self { $(Self::$variant => $label,)+ }
            }
        }
    };
}

metrics! {
    GibPerS "gib_per_s" "GiB/s",
    OpsPerS "ops_per_s" "ops/s",
    Mean "latency_us.mean" "mean latency, µs",
    P50 "latency_us.p50" "p50, µs",
    P90 "latency_us.p90" "p90, µs",
    P99 "latency_us.p99" "p99, µs",
    P999 "latency_us.p99_9" "p99.9, µs",
    Max "latency_us.max" "max, µs",
    Cpu "cpu_us_per_op" "busy CPU, µs/op",
    Submit "cpu_split_us.submit" "  submit",
    Reap "cpu_split_us.reap" "  reap",
    Crc "cpu_split_us.crc" "  CRC",
    Send "cpu_split_us.send" "  send",
    Receive "cpu_split_us.receive" "  receive",
    Other "cpu_split_us.other" "  other",
    TotalCpu "total_cpu_us_per_op" "total CPU, µs/op",
    Syscalls "syscalls_per_op" "system calls/op",
    PagesPinned "pages_pinned_per_op" "pages pinned/op",
    PageFaults "page_faults_per_op" "page faults/op",
    BlockRequests "block_requests_per_op" "block requests/op",
    IowqThreads "iowq_threads" "io-wq threads",
    DtlbMisses "dtlb_misses_per_op" "dTLB misses/op",
    Ipc "ipc" "IPC",
    WorkerBusy "worker_busy_share" "busiest worker's share",
    ClientBusy "client_busy_share" "busiest client's share",
    AchievedDepth "achieved_depth" "in flight",
    InWorkers "requests_in_workers" "  in the workers",
    AtDrives "ios_at_drives" "  at the drives",
    MemoryWaits "memory_waits_per_op" "waits for the arena/op",
    CachedCrc "cached_crc_gib_per_s" "CRC in cache, GiB/s",
    Unsent "unsent" "never sent",
}

impl Metric {
    pub fn of_stage(stage: LoopPhase) -> Self {
        match stage {
            LoopPhase::Submit => Self::Submit,
            LoopPhase::Reap => Self::Reap,
            LoopPhase::Crc => Self::Crc,
            LoopPhase::Send => Self::Send,
            LoopPhase::Receive => Self::Receive,
            LoopPhase::Other => Self::Other,
        }
    }

    pub fn stages() -> [Self; LoopPhase::ALL.len()] {
        LoopPhase::ALL.map(Self::of_stage)
    }
}

pub type Reading = Result<f64, NotMeasured>;

/// A metric that does not apply to the run is left out.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Readings(pub BTreeMap<Metric, Reading>);

impl Readings {
    pub fn of(outcome: &Outcome, is_open_loop: bool) -> Self {
        use Metric::{AchievedDepth, ClientBusy, GibPerS, Max, Mean, OpsPerS, P50, P90, P99, P999, Unsent};
        let figures = &outcome.figures;
        let latencies =
            figures.latency_us.into_iter().flat_map(|Latency { mean, p50, p90, p99, p99_9, max }| {
                [(Mean, mean), (P50, p50), (P90, p90), (P99, p99), (P999, p99_9), (Max, max)]
            });
        [(GibPerS, figures.gib_per_s), (OpsPerS, figures.ops_per_s), (AchievedDepth, outcome.achieved_depth)]
            .into_iter()
            .chain(latencies)
            .chain(outcome.client_busy_share.map(|share| (ClientBusy, share)))
            .chain(is_open_loop.then_some((Unsent, outcome.unsent as f64)))
            .collect()
    }

    pub fn get(&self, metric: Metric) -> Option<f64> {
        self.0.get(&metric)?.as_ref().ok().copied()
    }

    /// Means, so that parts add up to their whole; but the median of a latency percentile. What one
    /// run could not measure stays unmeasured.
    pub fn summary(runs: &[Self]) -> Self {
        let summarise = |&metric: &Metric| {
            let values = runs.iter().filter_map(|run| run.0.get(&metric).cloned());
            let combine = |values: Vec<f64>| match metric {
                Metric::P50 | Metric::P90 | Metric::P99 | Metric::P999 => median(&values),
                Metric::Max => values.into_iter().fold(0.0, f64::max),
                _ => mean(&values),
            };
            (metric, values.collect::<Result<_, _>>().map(combine))
        };
        Self(runs.first().into_iter().flat_map(|first| first.0.keys()).map(summarise).collect())
    }
}

impl FromIterator<(Metric, f64)> for Readings {
    fn from_iter<I: IntoIterator<Item = (Metric, f64)>>(figures: I) -> Self {
        Self(figures.into_iter().map(|(metric, figure)| (metric, Ok(figure))).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_one_run_could_not_measure_is_not_averaged_as_zero() {
        let run = |ipc: Reading, p99| Readings([(Metric::Ipc, ipc), (Metric::P99, Ok(p99))].into());
        let summary = Readings::summary(&[
            run(Ok(2.0), 1.0),
            run(Err(NotMeasured::because("why")), 2.0),
            run(Ok(2.0), 90.0),
        ]);
        assert_eq!(
            (&summary.0[&Metric::Ipc], summary.get(Metric::P99)),
            (&Err(NotMeasured::because("why")), Some(2.0))
        );
    }
}
