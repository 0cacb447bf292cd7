//! The tables of `status` and of its `--watch` that show why a shard is slow.

use std::cmp::Reverse;
use std::fmt;
use std::time::{Duration, SystemTime};

use serde::Serialize;

use crate::cells;
use crate::report::table::{TEXT, Table, left, or_dash, right};
use nvmerail_proto::stats::{ClientRates, Distribution, DriveStatus, SlowRequest};
use nvmerail_proto::text::{Bandwidth, Size, three_digits};

/// Both are `None` if there was no such operation.
#[derive(Clone, Copy, Serialize)]
struct Latency {
    mean_s: Option<f64>,
    p99_s: Option<f64>,
}

#[derive(Clone, Copy, Serialize)]
pub struct DriveLatency {
    read_latency: Latency,
    write_latency: Latency,
    flush_latency: Latency,
}

impl DriveLatency {
    pub fn between(old: &DriveStatus, new: &DriveStatus) -> Self {
        let of = |field: fn(&DriveStatus) -> &Distribution| {
            let times = field(new).since(field(old));
            let [mean_s, p99_s] =
                [times.mean(), times.p99()].map(|time| time.as_ref().map(Duration::as_secs_f64));
            Latency { mean_s, p99_s }
        };
        Self {
            read_latency: of(|drive| &drive.read_latency),
            write_latency: of(|drive| &drive.write_latency),
            flush_latency: of(|drive| &drive.flush_latency),
        }
    }
}

fn milliseconds(seconds: f64) -> String {
    format!("{} ms", three_digits(seconds * 1e3))
}

/// `drives` come with their positions. A table with nothing to say is left out.
pub fn write(
    drives: impl Iterator<Item = (usize, DriveLatency)>,
    clients: &[ClientRates],
    slow: &[SlowRequest],
    f: &mut fmt::Formatter<'_>,
) -> fmt::Result {
    let rows = drives.map(|(position, DriveLatency { read_latency, write_latency, flush_latency })| {
        let times = [read_latency, write_latency, flush_latency].map(|own| [own.mean_s, own.p99_s]);
        let times = times.into_iter().flatten().map(|time| or_dash(time.map(milliseconds)));
        Vec::from_iter([format!(" drive {position}")].into_iter().chain(times))
    });
    writeln!(f)?;
    Table::new(["latency", "read", "read p99", "write", "write p99", "flush", "flush p99"], rows)
        .write(f, &[left(11), right(10), right(10), right(10), right(10), right(10), right(10)])?;
    write_clients(clients, f)?;
    write_slowest(slow, f)
}

fn write_clients(clients: &[ClientRates], f: &mut fmt::Formatter<'_>) -> fmt::Result {
    if clients.is_empty() {
        return Ok(());
    }
    let rows = clients.iter().map(|client| {
        let mut row = cells![or_dash(client.host), client.transport, client.connections];
        row.extend([client.reads_per_s, client.writes_per_s].map(|rate| format!("{rate:.0}")));
        row.extend(cells![
            Bandwidth(client.sent_bytes_per_s),
            Bandwidth(client.received_bytes_per_s),
            client.name
        ]);
        row
    });
    writeln!(f)?;
    Table::new(
        ["busiest client", "transport", "connections", "reads/s", "writes/s", "sent", "received", "name"],
        rows,
    )
    .write(f, &[left(15), left(9), right(11), right(9), right(9), right(11), right(11), TEXT])
}

fn write_slowest(requests: &[SlowRequest], f: &mut fmt::Formatter<'_>) -> fmt::Result {
    if requests.is_empty() {
        return Ok(());
    }
    let mut slowest = Vec::from_iter(requests);
    slowest.sort_by_key(|request| Reverse(request.duration_us));
    let rows = slowest.into_iter().take(SlowRequest::SHOWN).map(|request| {
        let time = |microseconds| milliseconds(microseconds as f64 / 1e6);
        // Up to the year 9999, which the format ends at.
        let ended =
            SystemTime::UNIX_EPOCH + Duration::from_millis(request.ended_at_ms.min(253_402_300_799_000));
        let waits = Vec::from_iter(
            request.waits().into_iter().take(2).map(|(name, us)| format!("{name} {}", time(us))),
        );
        let mut row = cells![humantime::format_rfc3339_seconds(ended), time(request.duration_us), request.op];
        row.extend(cells![
            Size(request.bytes),
            request.drive.map_or_else(|| "all".to_owned(), |position| position.to_string()),
            or_dash(request.client),
            waits.join(", "),
            request.key
        ]);
        row
    });
    writeln!(f)?;
    Table::new(["slow request", "took", "op", "size", "drive", "client", "waited for", "key"], rows)
        .write(f, &[left(20), right(9), left(6), right(9), right(5), left(21), left(20), TEXT])
}
