//! A benchmark's figures, as JSON and as a table.

use std::fmt;

use serde::Serialize;

use super::Mix;
use super::load::Tally;
use crate::stats::NodeStatus;
use crate::text::{Size, count, one_line};

#[derive(Serialize)]
pub struct Report {
    pub target: String,
    /// As it was before the first run.
    pub node: NodeStatus,
    pub runs: Vec<Run>,
}

#[derive(Serialize)]
pub struct Run {
    op: Mix,
    size_bytes: usize,
    depth: usize,
    /// The mean number of operations in flight.
    achieved_depth: f64,
    keys: u64,
    working_set_bytes: u64,
    seconds: f64,
    ops: u64,
    pub errors: u64,
    pub first_error: Option<String>,
    ops_per_s: f64,
    gib_per_s: f64,
    /// `None` if no operation succeeded.
    latency_us: Option<Latency>,
}

#[derive(Serialize)]
struct Latency {
    mean: f64,
    p50: f64,
    p90: f64,
    p99: f64,
    p99_9: f64,
    max: f64,
}

impl Run {
    pub fn new(op: Mix, size_bytes: usize, depth: usize, keys: u64, tally: &Tally) -> Self {
        let seconds = tally.elapsed.as_secs_f64();
        let per_second = |amount: f64| if seconds > 0.0 { amount / seconds } else { 0.0 };
        let at = |quantile| tally.latency_ns.value_at_quantile(quantile) as f64 / 1000.0;
        let latency = || Latency {
            mean: tally.latency_ns.mean() / 1000.0,
            p50: at(0.5),
            p90: at(0.9),
            p99: at(0.99),
            p99_9: at(0.999),
            max: at(1.0),
        };
        Self {
            op,
            size_bytes,
            depth,
            achieved_depth: per_second(tally.in_flight.as_secs_f64()),
            keys,
            working_set_bytes: keys * size_bytes as u64,
            seconds,
            ops: tally.ops,
            errors: tally.errors,
            first_error: tally.first_error.clone(),
            ops_per_s: per_second(tally.ops as f64),
            gib_per_s: per_second(tally.ops as f64 * size_bytes as f64 / f64::from(1 << 30)),
            latency_us: (tally.ops > 0).then(latency),
        }
    }
}

/// The lines that say what a node runs on, and what it fell back to.
pub fn describe_node(node: &NodeStatus, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let distinct = |mut words: Vec<String>| {
        words.sort();
        words.dedup();
        one_line(&words.join("; "))
    };
    let io = distinct(node.workers().map(|worker| worker.io.clone()).collect());
    let pages = distinct(
        node.workers().map(|worker| format!("{} ({})", worker.pages, worker.pages.describe())).collect(),
    );
    let (workers, drives) = (count(node.workers().count(), "worker"), count(node.drives().count(), "drive"));
    writeln!(f, "backend    {} ({io})", node.backend)?;
    writeln!(f, "pages      {pages}")?;
    writeln!(f, "node       {workers}, {drives}, verify = {}", node.verify)?;
    node.notes.iter().try_for_each(|note| writeln!(f, "note       {}", one_line(note)))
}

impl Report {
    pub fn write_table(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for runs in self.runs.chunk_by(|a, b| a.size_bytes == b.size_bytes) {
            let Run { keys, size_bytes, working_set_bytes, .. } = runs[0];
            let (values, size) = (count(keys, "value"), Size::of(size_bytes));
            writeln!(
                f,
                "\nworking set {} ({values} of {size}, chosen uniformly at random); latency in µs",
                Size(working_set_bytes)
            )?;
            write!(f, "{:5} {:>5} {:>8} {:>9} {:>7}", "op", "depth", "achieved", "ops/s", "GiB/s")?;
            ["mean", "p50", "p90", "p99", "p99.9"].iter().try_for_each(|name| write!(f, " {name:>9}"))?;
            writeln!(f, " errors")?;
            for run in runs {
                let Run { depth, achieved_depth, ops_per_s, gib_per_s, .. } = run;
                write!(
                    f,
                    "{:5} {depth:5} {achieved_depth:8.1} {ops_per_s:9.0} {gib_per_s:7.3}",
                    run.op.name()
                )?;
                match &run.latency_us {
                    Some(us) => [us.mean, us.p50, us.p90, us.p99, us.p99_9]
                        .iter()
                        .try_for_each(|us| write!(f, " {us:9.1}"))?,
                    None => (0..5).try_for_each(|_| write!(f, " {:>9}", "-"))?,
                }
                writeln!(f, " {:6}", run.errors)?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "target     {}", self.target)?;
        describe_node(&self.node, f)?;
        self.write_table(f)
    }
}
