//! Naming what holds an arm back, from its figures and from those of a deeper run.
//!
//! A worker or a client that is always busy is the limit. Otherwise more depth either helps, or
//! only makes a queue longer, and that queue stands in front of the limit.

use serde::Serialize;

use super::readings::{Metric, Readings};
use super::statistics::Estimate;
use crate::bench::{Mix, SATURATED, Workload};
use nvmerail_proto::config::{Backend, Verify};
use nvmerail_proto::wire::MAX_INLINE;

/// What more depth must gain to count, and what it must be sure not to gain for the curve to be flat.
const GAIN: f64 = 1.1;
const FLAT: f64 = 1.3;
/// A CRC at less than this share of its speed in cache is waiting for memory.
const STARVED: f64 = 0.7;
const MOST: f64 = 0.6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Drive,
    Cpu,
    Memory,
    Network,
    QueueDepth,
    Unknown,
}

impl Kind {
    pub fn label(self) -> &'static str {
        match self {
            Self::Drive => "drive",
            Self::Cpu => "CPU",
            Self::Memory => "memory",
            Self::Network => "network",
            Self::QueueDepth => "queue depth",
            Self::Unknown => "cannot tell",
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Limit {
    #[serde(rename = "limit")]
    pub kind: Kind,
    #[serde(rename = "limit_reason")]
    pub reason: String,
}

pub struct Evidence<'a> {
    pub workload: Workload,
    pub backend: Backend,
    pub verify: Verify,
    pub readings: &'a Readings,
    pub deeper: Option<Deeper>,
    /// The limit at the next lower depth.
    pub shallower: Option<Kind>,
}

pub struct Deeper {
    pub depth: usize,
    pub readings: Readings,
    /// Of its rate over the evidence's own.
    pub gain: Estimate,
}

fn limit(kind: Kind, reason: String) -> Option<Limit> {
    Some(Limit { kind, reason })
}

impl Evidence<'_> {
    pub fn evaluate(&self) -> Limit {
        let found = self
            .rate_is_met()
            .or_else(|| self.saturation())
            .or_else(|| self.arena())
            .or_else(|| self.depth());
        let lack = match self.workload.rate {
            Some(_) => "an open loop has no deeper run; leave out --rate",
            None => "one round cannot show what more depth gains",
        };
        found.unwrap_or(Limit { kind: Kind::Unknown, reason: format!("no thread is saturated, and {lack}") })
    }

    fn rate_is_met(&self) -> Option<Limit> {
        self.workload
            .rate
            .filter(|_| self.readings.get(Metric::OpsPerS).is_some_and(|ops| self.workload.is_met_by(ops)))?;
        limit(Kind::Unknown, "it kept up with the rate, so no limit was reached".to_owned())
    }

    fn saturation(&self) -> Option<Limit> {
        let saturated =
            |metric| self.readings.get(metric).filter(|&share| share >= SATURATED).map(|share| 100.0 * share);
        let Some(busy) = saturated(Metric::WorkerBusy) else {
            let busy = saturated(Metric::ClientBusy)?;
            return limit(
                Kind::Cpu,
                format!("a thread of the client is busy {busy:.0}% of the time; raise --threads"),
            );
        };
        let stages =
            Metric::stages().into_iter().filter_map(|stage| Some((stage, self.readings.get(stage)?)));
        let (stage, time) = stages.max_by(|a, b| a.1.total_cmp(&b.1))?;
        let share = time / self.readings.get(Metric::Cpu)?;
        let said = format!(
            "a worker is busy {busy:.0}% of the time, {:.0}% of that in {}",
            100.0 * share,
            stage.label().trim()
        );
        let speed = self.workload.size_bytes as f64 / f64::from(1 << 30) / (time / 1e6);
        let cached = self.readings.get(Metric::CachedCrc)?;
        // Over a small value, checking the header takes longer than reading the payload.
        let is_streaming =
            stage == Metric::Crc && share >= 0.5 && self.workload.size_bytes >= nvmerail_proto::limits::BLOCK;
        match self.verify {
            Verify::Touch if is_streaming && self.workload.op == Mix::Get => {
                limit(Kind::Memory, format!("{said}, which only loads the bytes, at {speed:.1} GiB/s"))
            }
            _ if is_streaming && speed < STARVED * cached => limit(
                Kind::Memory,
                format!("{said}, which runs at {speed:.1} GiB/s and in cache at {cached:.1}"),
            ),
            _ => limit(Kind::Cpu, said),
        }
    }

    fn arena(&self) -> Option<Limit> {
        let waits = self.readings.get(Metric::MemoryWaits).filter(|&waits| waits >= 0.1)?;
        match self.shallower {
            Some(kind @ (Kind::Drive | Kind::Network)) => limit(
                kind,
                "it is the limit at a lower depth already, and the rest waits for the arena".to_owned(),
            ),
            _ => limit(
                Kind::Memory,
                format!("an operation waits {waits:.1} times for the arena; raise memory.per_worker"),
            ),
        }
    }

    fn depth(&self) -> Option<Limit> {
        if self.backend == Backend::Sync {
            return limit(Kind::QueueDepth, "a worker of the sync backend has one I/O at a time".to_owned());
        }
        let Deeper { depth, readings: deeper, gain: Estimate { ratio, low, high, .. } } =
            self.deeper.as_ref()?;
        let said = format!("depth {depth} gives {ratio:.2}x ({low:.2} to {high:.2})");
        if *low > 1.0 && *ratio >= GAIN {
            return limit(Kind::QueueDepth, said);
        } else if *high > FLAT || *ratio >= GAIN {
            return limit(Kind::Unknown, format!("{said}, which is too uncertain; raise --pairs or --time"));
        }
        let growth = |metric| Some(deeper.get(metric)? - self.readings.get(metric)?);
        let extra = growth(Metric::AchievedDepth)?;
        if extra < 0.25 * self.readings.get(Metric::AchievedDepth)? {
            return limit(Kind::Unknown, format!("{said}, but had no more in flight; raise --threads"));
        }
        let (at_drives, in_workers) = (growth(Metric::AtDrives)? / extra, growth(Metric::InWorkers)? / extra);
        let is_remote = self.readings.get(Metric::ClientBusy).is_some();
        // A large PUT also waits in the worker for its bytes to arrive.
        let only_commits =
            self.workload.op != Mix::Get && (!is_remote || self.workload.size_bytes <= MAX_INLINE);
        let is_arena_full = deeper.get(Metric::MemoryWaits)? >= 0.1;
        let (kind, place) = if at_drives >= MOST {
            (Kind::Drive, "at the drives")
        } else if is_remote && 1.0 - in_workers >= MOST {
            (Kind::Network, "between the node and the client")
        } else if only_commits && in_workers >= MOST && !is_arena_full {
            (Kind::Drive, "for the drives to flush")
        } else {
            (Kind::Unknown, if is_arena_full { "for the arena" } else { "in no one place" })
        };
        limit(kind, format!("{said}, no thread is saturated, and the extra requests wait {place}"))
    }
}

#[cfg(test)]
mod tests {
    use super::Metric::*;
    use super::*;

    const WORKLOAD: Workload = Workload { op: Mix::Get, size_bytes: 1 << 20, depth: 16, rate: None };
    const QUIET: [(Metric, f64); 10] = [
        (OpsPerS, 1000.0),
        (WorkerBusy, 0.3),
        (ClientBusy, 0.3),
        (Cpu, 100.0),
        (Crc, 30.0),
        (CachedCrc, 40.0),
        (AchievedDepth, 16.0),
        (InWorkers, 8.0),
        (AtDrives, 8.0),
        (MemoryWaits, 0.0),
    ];

    /// Each list has what differs from a quiet run. `gains` are those of two pairs at twice the depth.
    fn evaluate(
        workload: Workload,
        own: &[(Metric, f64)],
        gains: [f64; 2],
        deeper: &[(Metric, f64)],
    ) -> Kind {
        let readings = QUIET.iter().chain(own).copied().collect();
        let deeper = QUIET.iter().chain(&[(AchievedDepth, 32.0)]).chain(deeper).copied().collect();
        let gain = Estimate::of(gains.map(|gain| (1.0, gain))).unwrap();
        let deeper = Some(Deeper { depth: 32, readings: deeper, gain });
        let (backend, verify) = (Backend::Uring, Verify::Crc);
        Evidence { workload, backend, verify, readings: &readings, deeper, shallower: None }.evaluate().kind
    }

    #[test]
    fn each_planted_limit_is_named() {
        let (flat, at_drives) = ([1.0, 1.01], [(AtDrives, 24.0), (InWorkers, 24.0)]);
        assert_eq!(evaluate(WORKLOAD, &[], flat, &at_drives), Kind::Drive);
        assert_eq!(evaluate(WORKLOAD, &[], flat, &[]), Kind::Network);
        assert_eq!(evaluate(WORKLOAD, &[], [1.8, 1.82], &at_drives), Kind::QueueDepth);
        assert_eq!(evaluate(WORKLOAD, &[(WorkerBusy, 0.95), (Submit, 60.0)], flat, &at_drives), Kind::Cpu);
        assert_eq!(evaluate(WORKLOAD, &[(WorkerBusy, 0.95), (Cpu, 35.0)], flat, &at_drives), Kind::Cpu);
        assert_eq!(evaluate(WORKLOAD, &[(ClientBusy, 0.95)], flat, &[]), Kind::Cpu);
        assert_eq!(evaluate(WORKLOAD, &[(WorkerBusy, 0.95), (Crc, 80.0)], flat, &at_drives), Kind::Memory);
        assert_eq!(evaluate(WORKLOAD, &[(MemoryWaits, 0.9)], flat, &[]), Kind::Memory);
        let put = Workload { op: Mix::Put, size_bytes: 4096, ..WORKLOAD };
        assert_eq!(evaluate(put, &[], flat, &[(InWorkers, 24.0)]), Kind::Drive);
    }

    #[test]
    fn weak_evidence_names_no_limit() {
        let (flat, at_drives) = ([1.0, 1.01], [(AtDrives, 24.0), (InWorkers, 24.0)]);
        assert_eq!(evaluate(WORKLOAD, &[], [0.8, 1.3], &at_drives), Kind::Unknown);
        assert_eq!(evaluate(WORKLOAD, &[], flat, &[(AchievedDepth, 16.5)]), Kind::Unknown);
        assert_eq!(evaluate(WORKLOAD, &[], flat, &[(AtDrives, 16.0), (InWorkers, 16.0)]), Kind::Unknown);
        assert_eq!(
            evaluate(Workload { op: Mix::Put, ..WORKLOAD }, &[], flat, &[(InWorkers, 24.0)]),
            Kind::Unknown
        );
        assert_eq!(
            evaluate(Workload { rate: Some(1000.0), ..WORKLOAD }, &[], flat, &at_drives),
            Kind::Unknown
        );
    }
}
