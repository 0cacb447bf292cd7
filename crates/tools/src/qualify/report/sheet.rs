//! The report as CSV. A figure that was not measured is an empty cell.

use std::io;

use super::{Report, word};
use crate::qualify::measurement::QUANTILES;
use crate::report::sheet::{number, sheet, text};

pub fn checks(report: &Report) -> io::Result<Vec<u8>> {
    let head = [
        "subject",
        "serial",
        "name",
        "workload",
        "status",
        "measured",
        "bound",
        "limit",
        "unit",
        "cause",
        "detail",
        "limit_as_written",
    ];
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
    sheet(head.into_iter(), rows)
}

pub fn measurements(report: &Report) -> io::Result<Vec<u8>> {
    let percentiles = QUANTILES.map(|(name, _)| format!("{name}_us"));
    let head = [
        "drive",
        "model",
        "serial",
        "firmware",
        "run",
        "size_bytes",
        "pattern",
        "read_percent",
        "depth",
        "ops_per_s",
        "gib_per_s",
    ];
    let mut rows = Vec::new();
    for (place, drive) in report.drives.iter().enumerate() {
        let known = drive.identity.clone().unwrap_or_default();
        let members =
            report.groups.iter().flat_map(|group| &group.members).filter(|member| member.drive == place);
        let runs = drive
            .measurements
            .iter()
            .map(|run| ("alone", run))
            .chain(drive.sweeps.iter().map(|run| ("sweep", run)));
        for (kind, run) in runs.chain(members.map(|member| ("together", &member.measurement))) {
            let mut row =
                [&drive.name, &known.model, &known.serial, &known.firmware].map(|cell| text(cell)).to_vec();
            row.extend([
                kind.to_owned(),
                run.load.size.to_string(),
                word(run.load.pattern),
                run.load.read_percent.to_string(),
                run.load.depth.to_string(),
            ]);
            row.extend(
                [Some(run.ops_per_s), Some(run.gib_per_s)].into_iter().chain(run.latency_us.0).map(number),
            );
            row.extend([run.workers.to_string(), text(run.host_bound.as_deref().unwrap_or_default())]);
            rows.push(row);
        }
    }
    sheet(
        head.into_iter().chain(percentiles.iter().map(String::as_str)).chain(["workers", "host_bound"]),
        rows.into_iter(),
    )
}
