//! The report as CSV. A figure that was not measured is an empty cell.

use std::io;

use super::{Report, word};
use crate::cells;
use crate::qualify::measurement::QUANTILES;
use crate::report::sheet::{number, sheet, text};
use crate::report::table::Table;

const CHECKS: &str =
    "subject,serial,name,workload,status,measured,bound,limit,unit,cause,detail,limit_as_written";
const RUNS: &str =
    "drive,model,serial,firmware,run,size_bytes,pattern,read_percent,depth,ops_per_s,gib_per_s";

pub fn checks(report: &Report) -> io::Result<Vec<u8>> {
    let rows = report.checks.iter().map(|check| {
        let drive = report.drives.iter().find(|drive| Some(&drive.name) == check.subject.as_ref());
        vec![
            text(check.subject.as_deref().unwrap_or_default()),
            text(drive.and_then(|drive| drive.identity.as_ref()).map_or("", |known| &known.serial)),
            check.name.to_owned(),
            check.workload.clone().unwrap_or_default(),
            word(check.status),
            number(check.measured),
            word(check.limit.map(|_| check.bound)),
            number(check.limit),
            word(check.limit.map(|_| check.unit)),
            word(check.cause),
            text(&check.detail),
            check.limit_as_written.as_ref().map(ToString::to_string).unwrap_or_default(),
        ]
    });
    sheet(&Table::new(CHECKS.split(','), rows))
}

pub fn measurements(report: &Report) -> io::Result<Vec<u8>> {
    let percentiles = QUANTILES.map(|(name, _)| format!("{name}_us"));
    let mut rows = Vec::new();
    for (place, drive) in report.drives.iter().enumerate() {
        let known = drive.identity.clone().unwrap_or_default();
        let members =
            report.groups.iter().flat_map(|group| &group.members).filter(|member| member.drive == place);
        let alone = drive.measurements.iter().map(|run| ("alone", run));
        let sweeps = drive.sweeps.iter().map(|run| ("sweep", run));
        let together = members.map(|member| ("together", &member.measurement));
        for (kind, run) in alone.chain(sweeps).chain(together) {
            let mut row =
                vec![text(&drive.name), text(&known.model), text(&known.serial), text(&known.firmware)];
            row.extend(cells![kind, run.load.size, run.load.pattern, run.load.read_percent, run.load.depth]);
            row.extend(cells![run.ops_per_s, run.gib_per_s]);
            row.extend(run.latency_us.0.map(number));
            row.extend(cells![run.workers, text(run.host_bound.as_deref().unwrap_or_default())]);
            rows.push(row);
        }
    }
    let head = RUNS.split(',').chain(percentiles.iter().map(String::as_str)).chain(["workers", "host_bound"]);
    sheet(&Table::new(head, rows))
}
