//! The tables that the terminal and the page share. Each has its headings in its first row.

use super::path::Stage;
use super::{Check, DriveRecord, Report, Status, Unit, word};
use crate::qualify::measurement::{Measurement, NOTABLE_ABSENCE, QUANTILES};
use nvmerail_proto::text::{Size, three_digits};
use nvmerail_sys::host::port::describe;

pub type Table = Vec<Vec<String>>;

fn table<const N: usize>(head: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Table {
    [head.map(str::to_owned)].into_iter().chain(rows).map(Vec::from).collect()
}

fn or_dash(text: Option<String>) -> String {
    text.unwrap_or_else(|| "-".to_owned())
}

/// What was run on what, as pairs of a heading and a line.
pub fn preamble(report: &Report) -> Vec<(&'static str, String)> {
    let mut lines = vec![("machine", report.machine.to_string()), ("profile", report.profile.clone())];
    let io = report.equipment.io.as_ref().map_or_else(String::new, |io| format!(" ({io})"));
    lines.extend(report.equipment.backend.map(|backend| ("backend", format!("{backend}{io}"))));
    lines.extend(report.server.clone().map(|server| ("server", server)));
    lines.push(("time", format!("{} to {}", report.started, report.updated)));
    lines.extend(
        report
            .baseline
            .iter()
            .map(|baseline| ("baseline", format!("{}, of {}", baseline.file, baseline.started))),
    );
    lines.extend(report.equipment.notes.iter().map(|note| ("note", note.clone())));
    lines
}

pub fn inventory(report: &Report) -> Table {
    let row = |drive: &DriveRecord| {
        let (known, route) = (drive.identity.as_ref(), drive.before.pcie.as_ref());
        let link = route.and_then(|route| route.own_link()).map(|link| format!(", {}", link.speed));
        [
            drive.name.clone(),
            or_dash(known.map(|known| known.model.clone()).or(drive.unidentified.clone().map(|why| why.0))),
            or_dash(known.map(|known| known.serial.clone())),
            or_dash(known.map(|known| known.firmware.clone())),
            Size(drive.capacity_bytes).to_string(),
            or_dash(known.map(|known| Size(known.sector_bytes).to_string())),
            or_dash(route.map(|route| format!("{}{}", route.address, link.unwrap_or_default()))),
        ]
    };
    table(
        ["drive", "model", "serial", "firmware", "capacity", "sector", "PCIe"],
        report.drives.iter().map(row),
    )
}

pub fn measurements(runs: &[Measurement]) -> Table {
    let shown = QUANTILES.iter().enumerate().filter(|(_, (name, _))| !["p90", "p99.999"].contains(name));
    let head = ["workload", "IOPS", "throughput"]
        .map(str::to_owned)
        .into_iter()
        .chain(shown.clone().map(|(_, (name, _))| format!("{name} µs")));
    let row = |run: &Measurement| {
        let figures =
            [run.workload.clone(), format!("{:.0}", run.ops_per_s), Unit::GibPerS.show(run.gib_per_s)];
        let latencies = shown.clone().map(|(place, _)| or_dash(run.latency_us.0[place].map(three_digits)));
        figures.into_iter().chain(latencies).chain([run.workers.to_string(), limit("drive", [run])]).collect()
    };
    [head.chain(["workers", "limit"].map(str::to_owned)).collect()]
        .into_iter()
        .chain(runs.iter().map(row))
        .collect()
}

/// What has set the figures of these runs.
fn limit<'a>(hardware: &str, runs: impl IntoIterator<Item = &'a Measurement> + Clone) -> String {
    let away = runs.clone().into_iter().map(|run| run.away_share).fold(0.0, f64::max);
    if runs.into_iter().any(|run| run.host_bound.is_some()) {
        "host".to_owned()
    } else if away >= NOTABLE_ABSENCE {
        format!("host, away {:.0}%", 100.0 * away)
    } else {
        hardware.to_owned()
    }
}

pub fn groups(report: &Report) -> Table {
    let rows = report.groups.iter().map(|group| {
        let [together, sum] = [group.gib_per_s, group.sum_gib_per_s].map(|rate| Unit::GibPerS.show(rate));
        [
            group.workload.clone(),
            group.members.len().to_string(),
            together,
            sum,
            limit("drives", group.members.iter().map(|member| &member.measurement)),
        ]
    });
    table(["workload", "drives", "together", "sum of each alone", "limit"], rows)
}

pub fn shards(report: &Report) -> Table {
    let rows = report.shards.iter().map(|shard| {
        let rate =
            |stage: &Option<Stage>| or_dash(stage.as_ref().map(|stage| Unit::GibPerS.show(stage.gib_per_s)));
        let errors = shard.port_errors.iter().map(|(port, counters)| (port, describe(counters)));
        let errors: Vec<_> = errors
            .filter(|(_, text)| !text.is_empty())
            .map(|(port, text)| format!("{port}: {text}"))
            .collect();
        let ceiling = or_dash(shard.ceiling.as_ref().map(ToString::to_string));
        [
            shard.name.clone(),
            rate(&shard.from_memory),
            rate(&shard.from_drives),
            ceiling,
            or_dash((!errors.is_empty()).then(|| errors.join("; "))),
        ]
    });
    table(["shard", "from memory", "from drives", "ceiling", "port errors"], rows)
}

pub fn ports(report: &Report) -> Table {
    let rows = report.shards.iter().flat_map(|shard| {
        let sides = [("node", &shard.node_ports), ("client", &shard.client_ports)].into_iter();
        sides.flat_map(move |(side, ports)| {
            ports.iter().map(move |port| {
                let link =
                    port.route.as_ref().and_then(|route| route.own_link()).map(|link| link.speed.to_string());
                let (rate, mtu) =
                    (port.gbit_per_s.map(|rate| format!("{rate} Gb/s")), port.mtu.map(|mtu| mtu.to_string()));
                [
                    format!("{}, {side}", shard.name),
                    port.name.clone(),
                    or_dash(port.rdma_device.clone()),
                    or_dash(rate),
                    or_dash(mtu),
                    or_dash(link),
                ]
            })
        })
    });
    table(["end", "port", "RDMA device", "rate", "MTU", "PCIe"], rows)
}

pub fn baseline(report: &Report) -> Table {
    let rows = report.baseline.iter().flat_map(|baseline| &baseline.changes).map(|change| {
        let [before, now] = [change.before, change.now].map(|figure| change.unit.show(figure));
        let firmware = if change.firmware[0] == change.firmware[1] {
            change.firmware[1].clone()
        } else {
            change.firmware.join(" to ")
        };
        [
            change.subject.clone(),
            firmware,
            format!("{}, {}", change.workload, change.figure),
            before,
            now,
            format!("{:.2}x", change.ratio),
        ]
    });
    table(["subject", "firmware", "figure", "baseline", "now", "ratio"], rows)
}

pub fn checks<'a>(checks: impl Iterator<Item = &'a Check>) -> Table {
    let rows = checks.map(|check| {
        let name = check
            .workload
            .as_ref()
            .map_or(check.name.to_owned(), |workload| format!("{}, {workload}", check.name));
        let optional = if check.required || check.status != Status::Skip { "" } else { " (not required)" };
        [
            word(check.status),
            name,
            check.measured_text(),
            check.limit_text(),
            format!("{}{optional}", check.detail),
        ]
    });
    table(["status", "check", "measured", "limit", "detail"], rows)
}

pub fn smart(drive: &DriveRecord) -> Table {
    let (before, after) = (
        drive.before.smart.iter().flat_map(|smart| smart.fields()),
        drive.after.smart.as_ref().map(|smart| smart.fields()),
    );
    let rows = before.enumerate().map(|(place, (name, was))| {
        let now = after.as_ref().map(|fields| fields[place].1);
        let change =
            now.filter(|&now| now != was).map(|now| format!("{:+}", i128::from(now) - i128::from(was)));
        [
            name.replace('_', " "),
            was.to_string(),
            or_dash(now.map(|now| now.to_string())),
            change.unwrap_or_default(),
        ]
    });
    table(["field", "before", "after", "change"], rows)
}

pub fn error_log(drive: &DriveRecord) -> Table {
    let rows = drive.new_errors().map(|entry| {
        [
            entry.number.to_string(),
            entry.queue.to_string(),
            format!("{:#06x}", entry.status),
            entry.sector.to_string(),
        ]
    });
    table(["new error-log entry", "queue", "status", "sector"], rows)
}

/// The checks of each subject in turn, under its name.
pub fn by_subject(report: &Report) -> impl Iterator<Item = (&str, &[Check])> {
    let groups = report.checks.chunk_by(|a, b| a.subject == b.subject);
    groups.map(|checks| (checks[0].subject.as_deref().unwrap_or("the run"), checks))
}
