//! The report as CSV. A figure that was not measured is an empty cell.
//!
//! No cell holds text from a user or a drive, so none can be taken for a formula.

use std::io;

use super::Report;
use crate::bench::Workload;
use crate::compare::readings::Metric;
use crate::report::sheet::{number, sheet};

const WORKLOAD: [&str; 4] = ["op", "size_bytes", "depth", "rate"];

fn workload_cells(Workload { op, size_bytes, depth, rate }: Workload) -> [String; 4] {
    [op.name().to_owned(), size_bytes.to_string(), depth.to_string(), number(rate)]
}

/// A row for each arm and workload.
pub fn arms(report: &Report) -> io::Result<Vec<u8>> {
    let head = ["name"].into_iter().chain(WORKLOAD).chain(Metric::ALL.iter().map(|metric| metric.name()));
    let runs = report.arms.iter().flat_map(|arm| arm.runs.iter().map(|run| (&arm.name, &run.summary)));
    let rows = runs.map(|(name, summary)| {
        let figures = Metric::ALL.iter().map(|&metric| number(summary.readings.get(metric)));
        let limit = [summary.limit.kind.name(), summary.limit.reason.clone()];
        [name.clone()]
            .into_iter()
            .chain(workload_cells(summary.workload))
            .chain(figures)
            .chain(limit)
            .collect()
    });
    sheet(head.chain(["limit", "limit_reason"]), rows)
}

pub fn ratios(report: &Report) -> io::Result<Vec<u8>> {
    let head = ["a", "b"].into_iter().chain(WORKLOAD).chain(["metric", "ratio", "low", "high", "verdict"]);
    let rows = report.comparisons.iter().map(|found| {
        let mut row = vec![found.a.clone(), found.b.clone()];
        row.extend(workload_cells(found.workload));
        row.push(found.metric.name().to_owned());
        row.extend(
            [found.estimate.ratio, found.estimate.low, found.estimate.high].map(|ratio| ratio.to_string()),
        );
        row.push(found.estimate.verdict.name().to_owned());
        row
    });
    sheet(head, rows)
}
