//! A benchmark's figures, as JSON and as a table.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::tally::{Count, Tally};
use super::{Setup, Workload};
use crate::report::table::{Table, left, or_dash, right};
use crate::report::word;
use nvmerail_proto::text::{Size, count};

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub setup: Setup,
    pub runs: Vec<Run>,
}

#[derive(Serialize)]
pub struct Run {
    #[serde(flatten)]
    workload: Workload,
    keys: u64,
    working_set_bytes: u64,
    #[serde(flatten)]
    pub outcome: Outcome,
    /// The workers' time in turns of their loop that had work. `None` if a node does not count it.
    busy_cpu_us_per_op: Option<f64>,
    shards: Vec<ShardPart>,
    nics: Vec<NicPart>,
}

/// What the load saw of one run.
#[derive(Clone, Serialize, Deserialize)]
pub struct Outcome {
    /// The mean number of operations in flight. One that is due and waits for its turn is not.
    pub achieved_depth: f64,
    pub seconds: f64,
    pub unsent: u64,
    pub client_busy_share: Option<f64>,
    pub first_error: Option<String>,
    #[serde(flatten)]
    pub figures: Figures,
}

impl Outcome {
    pub fn new(tally: &Tally, size_bytes: usize) -> Self {
        let seconds = tally.elapsed.as_secs_f64();
        Self {
            achieved_depth: per_second(tally.in_flight.as_secs_f64(), seconds),
            seconds,
            unsent: tally.unsent,
            client_busy_share: tally.client_busy,
            first_error: tally.first_error.clone(),
            figures: Figures::new(&tally.total, size_bytes, seconds),
        }
    }
}

#[derive(Serialize)]
struct ShardPart {
    shard: usize,
    node: Option<String>,
    #[serde(flatten)]
    figures: Figures,
}

#[derive(Serialize)]
struct NicPart {
    nic: String,
    #[serde(flatten)]
    figures: Figures,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Figures {
    pub ops: u64,
    pub errors: u64,
    pub ops_per_s: f64,
    pub gib_per_s: f64,
    /// `None` if no operation succeeded.
    pub latency_us: Option<Latency>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Latency {
    pub mean: f64,
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub p99_9: f64,
    pub max: f64,
}

fn per_second(amount: f64, seconds: f64) -> f64 {
    if seconds > 0.0 { amount / seconds } else { 0.0 }
}

impl Figures {
    fn new(count: &Count, size_bytes: usize, seconds: f64) -> Self {
        let at = |quantile| count.latency_ns.value_at_quantile(quantile) as f64 / 1000.0;
        let latency = || Latency {
            mean: count.latency_ns.mean() / 1000.0,
            p50: at(0.5),
            p90: at(0.9),
            p99: at(0.99),
            p99_9: at(0.999),
            max: at(1.0),
        };
        let ops = count.ops();
        Self {
            ops,
            errors: count.errors,
            ops_per_s: per_second(ops as f64, seconds),
            gib_per_s: per_second(ops as f64 * size_bytes as f64 / f64::from(1 << 30), seconds),
            latency_us: (ops > 0).then(latency),
        }
    }

    fn row(&self, label: String) -> Vec<String> {
        let mut row = vec![label, format!("{:.0}", self.ops_per_s), format!("{:.3}", self.gib_per_s)];
        let latencies =
            self.latency_us.map_or([None; 5], |us| [us.mean, us.p50, us.p90, us.p99, us.p99_9].map(Some));
        row.extend(latencies.map(microseconds));
        row.push(self.errors.to_string());
        row
    }
}

fn microseconds(us: Option<f64>) -> String {
    or_dash(us.map(|us| format!("{us:.1}")))
}

impl Run {
    pub fn new(workload: Workload, keys: u64, tally: &Tally, before: &Setup, after: &Setup) -> Self {
        let (seconds, idle, size_bytes) =
            (tally.elapsed.as_secs_f64(), Count::for_part(), workload.size_bytes);
        let of = |parts: &[Count], number: usize| {
            Figures::new(parts.get(number).unwrap_or(&idle), size_bytes, seconds)
        };
        let shards = before.shards().into_iter().map(|(shard, node)| ShardPart {
            shard: shard.number,
            node: node.map(str::to_owned),
            figures: of(&tally.shards, shard.number),
        });
        let nics = before.nics.iter().enumerate();
        Self {
            workload,
            keys,
            working_set_bytes: keys * size_bytes as u64,
            outcome: Outcome::new(tally, size_bytes),
            busy_cpu_us_per_op: after.busy_us_per_op_since(before),
            shards: shards.collect(),
            nics: nics
                .map(|(number, nic)| NicPart { nic: nic.clone(), figures: of(&tally.nics, number) })
                .collect(),
        }
    }

    /// Its row, and below that one for each shard and NIC where there are several.
    fn rows(&self) -> Vec<Vec<String>> {
        let Workload { op, depth, .. } = self.workload;
        let label = format!("{:5} {depth:5} {:8.1}", word(op), self.outcome.achieved_depth);
        let mut rows = vec![self.outcome.figures.row(label)];
        rows[0].push(microseconds(self.busy_cpu_us_per_op));
        for ShardPart { shard, node, figures } in self.shards.iter().filter(|_| self.shards.len() > 1) {
            rows.push(figures.row(format!("  shard {shard} {}", node.as_deref().unwrap_or_default())));
        }
        let nics = self.nics.iter().filter(|_| self.nics.len() > 1);
        rows.extend(nics.map(|NicPart { nic, figures }| figures.row(format!("  NIC {nic}"))));
        rows
    }
}

fn write_runs(f: &mut fmt::Formatter<'_>, runs: &[Run]) -> fmt::Result {
    let head =
        ["op    depth achieved", "ops/s", "GiB/s", "mean", "p50", "p90", "p99", "p99.9", "errors", "busy µs"];
    let layout = [&[left(20), right(9), right(7)][..], &[right(9); 5], &[right(6), right(8)]].concat();
    let mut lines = Table::new(head, runs.iter().flat_map(Run::rows)).lines(&layout).into_iter();
    writeln!(f, "{}", lines.next().unwrap_or_default())?;
    for run in runs {
        let (mut own, Outcome { figures, unsent, .. }) =
            (lines.by_ref().take(run.rows().len()), &run.outcome);
        writeln!(f, "{}", own.next().unwrap_or_default())?;
        if !run.workload.is_met_by(figures.ops_per_s) {
            writeln!(f, "  it fell behind the rate, so latency grows with --time; {unsent} were never sent")?;
        }
        own.try_for_each(|line| writeln!(f, "{line}"))?;
    }
    Ok(())
}

impl Report {
    pub fn write_table(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for runs in self.runs.chunk_by(|a, b| a.workload.size_bytes == b.workload.size_bytes) {
            let Run { keys, workload: Workload { size_bytes, rate, .. }, working_set_bytes, .. } = runs[0];
            let (values, size) = (count(keys, "value"), Size::of(size_bytes));
            writeln!(
                f,
                "\nworking set {} ({values} of {size}, chosen uniformly at random); latency in µs",
                Size(working_set_bytes)
            )?;
            if let Some(rate) = rate {
                writeln!(
                    f,
                    "open loop at {rate} ops/s; latency counts from each operation's scheduled start"
                )?;
            }
            write_runs(f, runs)?;
        }
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.setup.fmt(f)?;
        self.write_table(f)
    }
}
