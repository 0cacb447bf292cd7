//! The report as files in a folder.
//!
//! No CSV cell holds text from a user or a drive, so none can be taken for a formula.

use std::io;
use std::path::{Path, PathBuf};

use super::{Ratio, Report, Summary, html};
use crate::bench::Workload;
use crate::cells;
use crate::compare::readings::Metric;
use crate::report::sheet::{number, sheet};
use crate::report::table::Table;
use crate::report::word;

const WORKLOAD: [&str; 4] = ["op", "size_bytes", "depth", "rate"];

fn workload_cells(workload: &Workload) -> Vec<String> {
    cells![word(workload.op), workload.size_bytes, workload.depth, number(workload.rate)]
}

impl Report {
    /// Returns the paths of the files.
    pub fn save(&self, folder: &Path) -> io::Result<Vec<PathBuf>> {
        let files = [
            ("compare.json", serde_json::to_vec_pretty(self)?),
            ("compare.csv", sheet(&arms(self))?),
            ("ratios.csv", sheet(&ratios(self))?),
            ("compare.html", html::page(self).into_string().into_bytes()),
        ];
        let write = |(name, bytes)| std::fs::write(folder.join(name), bytes).map(|()| folder.join(name));
        files.into_iter().map(write).collect()
    }
}

/// A row for each arm and workload.
fn arms(report: &Report) -> Table {
    let head = ["name"].into_iter().chain(WORKLOAD).chain(Metric::ALL.iter().map(|metric| metric.name()));
    let runs = report.arms.iter().flat_map(|arm| arm.runs.iter().map(|run| (&arm.name, &run.summary)));
    let rows = runs.map(|(name, Summary { workload, readings, limit, .. })| {
        let figures = Metric::ALL.iter().map(|&metric| number(readings.get(metric))).collect();
        [cells![name], workload_cells(workload), figures, cells![word(limit.kind), limit.reason]].concat()
    });
    Table::new(head.chain(["limit", "limit_reason"]), rows)
}

fn ratios(report: &Report) -> Table {
    let head = ["a", "b"].into_iter().chain(WORKLOAD).chain(["metric", "ratio", "low", "high", "verdict"]);
    let rows = report.comparisons.iter().map(|Ratio { a, b, workload, metric, estimate }| {
        let figures =
            cells![metric.name(), estimate.ratio, estimate.low, estimate.high, word(estimate.verdict)];
        [cells![a, b], workload_cells(workload), figures].concat()
    });
    Table::new(head, rows)
}
