//! What shards, workers and drives did between two of their reports, for each second.

use std::fmt;
use std::time::{Instant, SystemTime};

use serde::Serialize;

use crate::cells;
use crate::report::table::{Column, TEXT, Table, left, right};
use crate::slowness::{self, DriveLatency};
use nvmerail_client::{Client, NodeReport};
use nvmerail_proto::stats::{
    Activity, ClientRates, DriveState, DriveStatus, NodeStatus, ShardStatus, SlowRequest,
};
use nvmerail_proto::text::{Bandwidth, Size, one_line};

pub struct Snapshot {
    taken: Instant,
    nodes: Vec<NodeStatus>,
    errors: Vec<String>,
}

#[derive(Serialize)]
pub struct Rates {
    time: String,
    seconds: f64,
    shards: Vec<ShardRates>,
    /// Why nodes are missing, or do not serve.
    errors: Vec<String>,
}

#[derive(Serialize)]
struct ShardRates {
    node: Option<String>,
    number: usize,
    #[serde(flatten)]
    all: WorkRates,
    workers: Vec<WorkRates>,
    drives: Vec<DriveRates>,
    clients: Vec<ClientRates>,
    /// The latest of those that have ended in the interval.
    slow_requests: Vec<SlowRequest>,
}

/// Of one worker, or of several.
#[derive(Serialize)]
struct WorkRates {
    connections: u64,
    gets_per_s: f64,
    puts_per_s: f64,
    deletes_per_s: f64,
    sent_bytes_per_s: f64,
    received_bytes_per_s: f64,
    busy_share: f64,
    awaiting_drives_share: f64,
    awaiting_network_share: f64,
}

#[derive(Serialize)]
struct DriveRates {
    name: String,
    position: usize,
    state: DriveState,
    free_bytes: u64,
    reads_per_s: f64,
    read_bytes_per_s: f64,
    writes_per_s: f64,
    written_bytes_per_s: f64,
    scrub_progress: f64,
    #[serde(flatten)]
    latency: DriveLatency,
}

impl Snapshot {
    /// A node that does not answer is no error: it may be back for the next.
    pub fn take(client: &mut Client, whole_cluster: bool) -> Self {
        let reports = match whole_cluster {
            true => client.cluster_status().map(|cluster| {
                cluster.nodes.into_iter().map(|NodeReport { status, error, .. }| (status, error)).collect()
            }),
            false => client.status().map(|status| vec![(Some(status), None)]),
        };
        let (nodes, errors): (Vec<_>, Vec<_>) =
            reports.unwrap_or_else(|error| vec![(None, Some(error.to_string()))]).into_iter().unzip();
        Self {
            taken: Instant::now(),
            nodes: nodes.into_iter().flatten().collect(),
            errors: errors.into_iter().flatten().collect(),
        }
    }

    /// A node that has restarted in between is left out, since its counters have too.
    pub fn since(&self, before: &Self) -> Rates {
        let seconds = (self.taken - before.taken).as_secs_f64();
        let threads = |node: &NodeStatus| node.workers().map(|worker| worker.thread_id).collect::<Vec<_>>();
        let mut shards = Vec::new();
        for node in &self.nodes {
            let is_same = |old: &&NodeStatus| {
                old.name == node.name && old.uptime_s <= node.uptime_s && threads(old) == threads(node)
            };
            let Some(earlier) = before.nodes.iter().find(is_same) else { continue };
            let pairs = earlier.shards.iter().zip(&node.shards);
            shards.extend(pairs.map(|(old, new)| ShardRates::between(node.name.clone(), old, new, seconds)));
        }
        let outages = self.nodes.iter().flat_map(|node| &node.shards).filter_map(|shard| shard.error.clone());
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        Rates { time, seconds, shards, errors: self.errors.iter().cloned().chain(outages).collect() }
    }
}

impl ShardRates {
    fn between(node: Option<String>, old: &ShardStatus, new: &ShardStatus, seconds: f64) -> Self {
        let workers: Vec<_> =
            old.workers.iter().zip(&new.workers).map(|(old, new)| (&old.activity, &new.activity)).collect();
        let last_seen = old.slow_requests.first().map(|request| request.id);
        let drive = |(old, new): (&DriveStatus, &DriveStatus)| {
            let rate = |of: fn(&DriveStatus) -> u64| of(new).saturating_sub(of(old)) as f64 / seconds;
            DriveRates {
                name: new.name.clone(),
                position: new.position,
                state: new.state,
                free_bytes: new.free_bytes,
                reads_per_s: rate(|drive| drive.reads),
                read_bytes_per_s: rate(|drive| drive.read_bytes),
                writes_per_s: rate(|drive| drive.writes),
                written_bytes_per_s: rate(|drive| drive.written_bytes),
                scrub_progress: new.scrub_progress,
                latency: DriveLatency::between(old, new),
            }
        };
        Self {
            node,
            number: new.number,
            all: WorkRates::of(&workers, seconds),
            workers: workers.chunks(1).map(|one| WorkRates::of(one, seconds)).collect(),
            drives: old.drives.iter().zip(&new.drives).map(drive).collect(),
            clients: new.clients.clone(),
            slow_requests: new
                .slow_requests
                .iter()
                .filter(|request| Some(request.id) > last_seen)
                .cloned()
                .collect(),
        }
    }
}

impl WorkRates {
    /// Takes each worker's counters before and after.
    fn of(workers: &[(&Activity, &Activity)], seconds: f64) -> Self {
        let rate = |of: fn(&Activity) -> u64| {
            workers.iter().map(|(old, new)| of(new).saturating_sub(of(old))).sum::<u64>() as f64 / seconds
        };
        let share = |of| (rate(of) / 1e9 / workers.len() as f64).min(1.0);
        Self {
            connections: workers.iter().map(|(_, new)| new.connections).sum(),
            gets_per_s: rate(|done| done.gets),
            puts_per_s: rate(|done| done.puts),
            deletes_per_s: rate(|done| done.deletes),
            sent_bytes_per_s: rate(|done| done.bytes_out),
            received_bytes_per_s: rate(|done| done.bytes_in),
            busy_share: share(|done| done.busy_ns),
            awaiting_drives_share: share(|done| done.awaiting_drives_ns),
            awaiting_network_share: share(|done| done.awaiting_network_ns),
        }
    }
}

impl fmt::Display for Rates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}, over {:.1} s", self.time, self.seconds)?;
        self.errors.iter().try_for_each(|error| writeln!(f, "{}", one_line(error)))?;
        self.shards.iter().try_for_each(|shard| write!(f, "\n{shard}"))
    }
}

impl fmt::Display for ShardRates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.node.iter().try_for_each(|name| writeln!(f, "node {}", one_line(name)))?;
        let shard = self.all.row(format!("shard {}", self.number));
        let workers = self.workers.iter().enumerate().map(|(index, own)| own.row(format!(" worker {index}")));
        let head = [
            "",
            "clients",
            "gets/s",
            "puts/s",
            "deletes/s",
            "sent",
            "received",
            "busy",
            "on drives",
            "on network",
        ];
        Table::new(head, [shard].into_iter().chain(workers)).write(f, &layout([right(10), right(11)]))?;
        let head = ["", "state", "reads/s", "writes/s", "free", "read", "written", "scrub", ""];
        Table::new(head, self.drives.iter().map(DriveRates::row)).write(f, &layout([TEXT; 2]))?;
        let latencies = self.drives.iter().map(|drive| (drive.position, drive.latency));
        slowness::write(latencies, &self.clients, &self.slow_requests, f)
    }
}

/// Workers and drives line up in all but their last columns.
fn layout([a, b]: [Column; 2]) -> [Column; 10] {
    [left(11), right(7), right(9), right(9), right(9), right(11), right(11), right(5), a, b]
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

impl WorkRates {
    fn row(&self, label: String) -> Vec<String> {
        let mut row = cells![label, self.connections];
        row.extend([self.gets_per_s, self.puts_per_s, self.deletes_per_s].map(|rate| format!("{rate:.0}")));
        row.extend(cells![Bandwidth(self.sent_bytes_per_s), Bandwidth(self.received_bytes_per_s)]);
        row.extend([self.busy_share, self.awaiting_drives_share, self.awaiting_network_share].map(percent));
        row
    }
}

impl DriveRates {
    fn row(&self) -> Vec<String> {
        let mut row = cells![format!(" drive {}", self.position), self.state.name()];
        row.extend([self.reads_per_s, self.writes_per_s].map(|rate| format!("{rate:.0}")));
        let (read, written) = (Bandwidth(self.read_bytes_per_s), Bandwidth(self.written_bytes_per_s));
        row.extend(cells![Size(self.free_bytes), read, written, percent(self.scrub_progress), self.name]);
        row
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shard_adds_up_its_workers_rates_and_averages_their_shares() {
        let done = |gets, busy_ns| {
            let mut done = Activity::default();
            (done.gets, done.busy_ns) = (gets, busy_ns);
            done
        };
        let rates =
            WorkRates::of(&[(&done(10, 0), &done(30, 2_000_000_000)), (&done(0, 5), &done(6, 5))], 2.0);
        assert_eq!((rates.gets_per_s, rates.busy_share), (13.0, 0.5));
    }
}
