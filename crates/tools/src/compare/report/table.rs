//! The report for a terminal.

use std::fmt;

use super::summary::{cell, interval};
use super::{Method, Ratio, Report, Summary};
use crate::bench::Workload;
use crate::cells;
use crate::compare::readings::Metric;
use crate::report::table::{FIGURE, TEXT, Table, write_facts};
use crate::report::word;
use nvmerail_proto::text::{Size, count};

impl Report {
    /// What was compared and how, as pairs of a heading and a line.
    pub(super) fn preamble(&self) -> Vec<(&str, String)> {
        let Method { machine, drives, transport, client, pairs, seconds_per_run } = &self.method;
        let through = client.as_ref().map(|command| format!(", with the client through `{command}`"));
        let rounds = count(*pairs, "round");
        let cut_short = if self.complete { "" } else { "; CUT SHORT, so there are fewer" };
        let mut lines = vec![
            ("machine", machine.to_string()),
            ("drives", drives.join(", ")),
            ("load", format!("{transport}{}", through.unwrap_or_default())),
            ("method", format!("{rounds} of {seconds_per_run} s, each in a fresh process{cut_short}")),
        ];
        lines.extend(self.arms.iter().map(|arm| ("arm", format!("{} ({})", arm.name, arm.setup))));
        lines.extend(self.skipped.iter().map(|step| ("skipped", format!("{}: {}", step.name, step.reason))));
        lines.extend(self.notes.iter().map(|note| ("note", note.clone())));
        for (what, why) in self.unmeasured() {
            lines.push(("n/a", format!("{what}: not measured, since {why}")));
        }
        lines
    }

    /// A row for each figure and a column for each arm.
    pub(super) fn figures(&self, workload: &Workload) -> Table {
        let (names, summaries): (Vec<_>, Vec<_>) = self.at(workload).into_iter().unzip();
        let row = |label: &str, cell: &dyn Fn(&Summary) -> String| {
            [label.to_owned()].into_iter().chain(summaries.iter().copied().map(cell)).collect()
        };
        let metrics = Metric::ALL.iter().filter(|metric| summaries[0].readings.0.contains_key(metric));
        let figures = metrics.map(|&metric| row(metric.label(), &|summary| cell(&summary.readings, metric)));
        let limits = row("limit", &|summary| summary.limit.kind.label().to_owned());
        Table::new([""].into_iter().chain(names), figures.chain([limits]))
    }

    pub(super) fn working_set(&self, workload: &Workload) -> String {
        let keys = self.at(workload)[0].1.keys;
        format!("{}, {} in all", count(keys, "value"), Size(keys * workload.size_bytes as u64))
    }

    /// A row for each arm at each depth of a sweep.
    fn sweep(&self, sweep: &[Workload]) -> Table {
        let shown = [Metric::GibPerS, Metric::OpsPerS, Metric::P50, Metric::P99, Metric::Cpu];
        let mut table =
            Table::new([&["arm", "depth"][..], &shown.map(Metric::label), &["limit"]].concat(), []);
        for arm in &self.arms {
            for run in sweep.iter().filter_map(|workload| arm.at(workload)) {
                let Summary { workload, readings, limit, .. } = &run.summary;
                let mut row = cells![arm.name, workload.depth];
                row.extend(shown.map(|metric| cell(readings, metric)));
                row.push(format!("{}: {}", limit.kind.label(), limit.reason));
                table.rows.push(row);
            }
        }
        table
    }

    /// A row for each pair of arms at each workload.
    fn ratios(&self) -> Table {
        let pairs = self.comparisons.chunk_by(|x, y| (&x.a, &x.b, x.workload) == (&y.a, &y.b, y.workload));
        let rows = pairs.map(|ratios| {
            let of = |metric| match ratios.iter().find(|ratio| ratio.metric == metric) {
                Some(ratio) => format!("{} {:12}", interval(&ratio.estimate), word(ratio.estimate.verdict)),
                None => "n/a".to_owned(),
            };
            let Ratio { a, b, workload, .. } = &ratios[0];
            let throughput = of(super::throughput_of(workload));
            cells![format!("{b} over {a}"), workload, throughput, of(Metric::P99), of(Metric::Cpu)]
        });
        Table::new(["b over a (95% interval)", "workload", "throughput", "p99", "busy CPU/op"], rows)
    }
}

/// The whole table at the greatest depth, and a line for each arm at the others.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_facts(f, self.preamble())?;
        for sweep in self.workloads().chunk_by(super::is_same_but_for_depth) {
            let [.., deepest] = sweep else { continue };
            writeln!(f, "\n{deepest} ({})", self.working_set(deepest))?;
            self.figures(deepest).write(f, &[TEXT, FIGURE])?;
            writeln!(f)?;
            self.sweep(sweep).write(f, &[TEXT, FIGURE, FIGURE, FIGURE, FIGURE, FIGURE, FIGURE, TEXT])?;
        }
        if !self.comparisons.is_empty() {
            writeln!(f)?;
            self.ratios().write(f, &[TEXT])?;
        }
        self.findings.iter().try_for_each(|finding| writeln!(f, "\n{finding}"))?;
        self.carry_over.iter().try_for_each(|effect| writeln!(f, "\n{effect}"))?;
        write!(f, "\n{}", self.recommendation)
    }
}
