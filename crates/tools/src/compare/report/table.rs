//! The report for a terminal.

use std::fmt;

use super::figures::{cell, interval};
use super::{Method, Report};
use crate::bench::Workload;
use crate::compare::readings::Metric;
use nvmerail_proto::text::{Size, count, one_line};

impl Report {
    /// What was compared and how, as pairs of a heading and a line.
    pub(super) fn preamble(&self) -> Vec<(&str, String)> {
        let Method { machine, drives, transport, client, pairs, seconds_per_run } = &self.method;
        let client = client
            .as_ref()
            .map_or_else(String::new, |command| format!(", with the client through `{command}`"));
        let cut_short = if self.complete { "" } else { "; CUT SHORT, so there are fewer" };
        let mut lines = vec![
            ("machine", machine.to_string()),
            ("drives", drives.join(", ")),
            ("load", format!("{transport}{client}")),
            (
                "method",
                format!(
                    "{} of {seconds_per_run} s, each in a fresh process{cut_short}",
                    count(*pairs, "round")
                ),
            ),
        ];
        lines.extend(self.arms.iter().map(|arm| ("arm", format!("{} ({})", arm.name, arm.setup))));
        lines.extend(self.skipped.iter().map(|step| ("skipped", format!("{}: {}", step.name, step.reason))));
        lines.extend(self.notes.iter().map(|note| ("note", note.clone())));
        lines.extend(
            self.unmeasured()
                .into_iter()
                .map(|(what, why)| ("n/a", format!("{what}: not measured, since {why}"))),
        );
        lines
    }

    /// A row for each figure and a column for each arm, under a row of names.
    pub(super) fn figures(&self, workload: &Workload) -> Vec<Vec<String>> {
        let arms = self.at(workload);
        let row = |label: &str, cells: &mut dyn Iterator<Item = String>| {
            [label.to_owned()].into_iter().chain(cells).collect()
        };
        let mut rows = vec![row("", &mut arms.iter().map(|(name, _)| (*name).to_owned()))];
        for &metric in Metric::ALL.iter().filter(|metric| arms[0].1.readings.0.contains_key(metric)) {
            rows.push(row(
                metric.label(),
                &mut arms.iter().map(|(_, summary)| cell(&summary.readings, metric)),
            ));
        }
        rows.push(row("limit", &mut arms.iter().map(|(_, summary)| summary.limit.kind.label().to_owned())));
        rows
    }

    pub(super) fn working_set(&self, workload: &Workload) -> String {
        let keys = self.at(workload)[0].1.keys;
        format!("{}, {} in all", count(keys, "value"), Size(keys * workload.size_bytes as u64))
    }

    /// A row for each pair of arms at each workload.
    fn ratios(&self) -> Vec<Vec<String>> {
        let head = ["b over a (95% interval)", "workload", "throughput", "p99", "busy CPU/op"];
        let pairs = self.comparisons.chunk_by(|x, y| (&x.a, &x.b, x.workload) == (&y.a, &y.b, y.workload));
        let rows = pairs.map(|ratios| {
            let (first, shown) =
                (&ratios[0], [super::throughput_of(&ratios[0].workload), Metric::P99, Metric::Cpu]);
            let cells = shown.map(|metric| match ratios.iter().find(|ratio| ratio.metric == metric) {
                Some(ratio) => format!("{} {:12}", interval(&ratio.estimate), ratio.estimate.verdict.name()),
                None => "n/a".to_owned(),
            });
            [format!("{} over {}", first.b, first.a), first.workload.to_string()]
                .into_iter()
                .chain(cells)
                .collect()
        });
        [head.map(str::to_owned).to_vec()].into_iter().chain(rows).collect()
    }
}

/// The first `left` columns are aligned to the left.
fn write_grid(f: &mut fmt::Formatter<'_>, rows: &[Vec<String>], left: usize) -> fmt::Result {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    rows.iter().try_for_each(|row| {
        let cells = row.iter().zip(&widths).enumerate().map(|(column, (cell, &width))| match column < left {
            true => format!("{cell:width$}"),
            false => format!("{cell:>width$}"),
        });
        writeln!(f, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())
    })
}

/// The whole table at the greatest depth, and a line for each arm at the others.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.preamble()
            .iter()
            .try_for_each(|(heading, line)| writeln!(f, "{heading:8} {}", one_line(line)))?;
        for sweep in self.workloads().chunk_by(super::is_same_but_for_depth) {
            let [.., deepest] = sweep else { continue };
            writeln!(f, "\n{deepest} ({})", self.working_set(deepest))?;
            write_grid(f, &self.figures(deepest), 1)?;
            writeln!(f)?;
            let shown = [Metric::GibPerS, Metric::OpsPerS, Metric::P50, Metric::P99, Metric::Cpu];
            let head =
                ["arm", "depth"].into_iter().chain(shown.map(Metric::label)).map(str::to_owned).collect();
            let (mut rows, mut limits) = (vec![head], vec!["limit".to_owned()]);
            for (arm, workload) in
                self.arms.iter().flat_map(|arm| sweep.iter().map(move |workload| (arm, workload)))
            {
                let Some(summary) = arm.at(workload).map(|run| &run.summary) else { continue };
                let figures = shown.map(|metric| cell(&summary.readings, metric));
                rows.push(
                    [arm.name.clone(), workload.depth.to_string()]
                        .into_iter()
                        .chain(figures)
                        .collect::<Vec<_>>(),
                );
                limits.push(format!("{}: {}", summary.limit.kind.label(), summary.limit.reason));
            }
            let widest = limits.iter().map(|limit| limit.chars().count()).max().unwrap_or(0);
            rows.iter_mut().zip(limits).for_each(|(row, limit)| row.push(format!("{limit:widest$}")));
            write_grid(f, &rows, 1)?;
        }
        if !self.comparisons.is_empty() {
            writeln!(f)?;
            write_grid(f, &self.ratios(), usize::MAX)?;
        }
        self.findings.iter().try_for_each(|finding| writeln!(f, "\n{finding}"))?;
        self.carry_over.iter().try_for_each(|effect| writeln!(f, "\n{effect}"))?;
        write!(f, "\n{}", self.recommendation)
    }
}
