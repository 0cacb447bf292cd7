use std::fmt;
use std::time::Duration;

use super::output::{Failure, Output};
use super::server::Server;
use super::watch::Watch;
use nvmerail_client::{ClusterStatus, NodeReport};
use nvmerail_proto::config::WhenFull;
use nvmerail_proto::stats::{
    DriveStatus, FLUSHED, MemoryStatus, NodeStatus, RdmaStatus, SecretsStatus, ShardStatus,
};
use nvmerail_proto::text::{Size, count, one_line, roughly};
use nvmerail_sys::host::port::describe;
use nvmerail_tools::bench::describe_nodes;
use nvmerail_tools::cells;
use nvmerail_tools::report::table::{TEXT, Table, left, or_dash, right};
use nvmerail_tools::slowness::{self, DriveLatency};

/// Show the backend, workers and drives of a node, and of the rest of its cluster
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  nvmerail status --server rdma://192.0.2.1:7400 --token-file token\n  nvmerail status --watch 2s"
)]
pub struct Args {
    /// Ask no other node of the cluster
    #[arg(long)]
    node_only: bool,
    /// Show the rates of each shard, worker and drive at this interval, until Ctrl-C
    #[arg(long, short, value_name = "TIME", num_args = 0..=1, default_missing_value = "1s", value_parser = nvmerail_proto::text::parse_time)]
    watch: Option<Duration>,
    /// End the watch after this many reports [default with --json: 1]
    #[arg(long, value_name = "N", requires = "watch", value_parser = nvmerail_proto::text::count_in::<u64>(1..=u64::MAX))]
    count: Option<u64>,
    #[command(flatten)]
    server: Server,
}

/// The node that was asked keeps the top level, so that a reader need not know of clusters.
#[derive(serde::Serialize)]
struct Report {
    #[serde(flatten)]
    node: NodeStatus,
    #[serde(skip_serializing_if = "Option::is_none")]
    cluster: Option<ClusterStatus>,
}

pub fn run(args: &Args, output: &mut Output) -> Result<(), Failure> {
    let mut client = args.server.connect()?;
    let covers_more = !args.node_only && client.map().nodes().len() > 1;
    if let Some(interval) = args.watch {
        return Watch { interval, count: args.count, whole_cluster: covers_more }.run(&mut client, output);
    }
    let report =
        Report { node: client.status()?, cluster: covers_more.then(|| client.cluster_status()).transpose()? };
    output.report(&report, &report)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(cluster) = &self.cluster else { return write_node(&self.node, f) };
        write_cluster(cluster, f)?;
        let mut nodes = cluster.nodes.iter().filter_map(|node| node.status.as_ref());
        nodes.try_for_each(|node| writeln!(f).and_then(|()| write_node(node, f)))
    }
}

fn write_cluster(cluster: &ClusterStatus, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    writeln!(f, "cluster    {}", count(cluster.nodes.len(), "node"))?;
    if cluster.degraded {
        writeln!(
            f,
            "DEGRADED   the keys of a node or a drive that is not ok may be unavailable, unless they have other copies"
        )?;
    }
    let rows = cluster.nodes.iter().map(|NodeReport { name, slots, status, error, .. }| {
        let state = match (status, error) {
            (None, _) => "no report",
            (Some(status), None) if !status.degraded => "ok",
            _ => "degraded",
        };
        let sum =
            |of: fn(&DriveStatus) -> u64| status.as_ref().map(|status| status.drives().map(of).sum::<u64>());
        let size = |of| or_dash(sum(of).map(Size));
        let (free, capacity) = (size(|drive| drive.free_bytes), size(|drive| drive.capacity_bytes));
        cells![name, state, or_dash(sum(|drive| drive.keys)), free, capacity, slots]
    });
    writeln!(f)?;
    Table::new(["node", "state", "keys", "free", "capacity", "slots"], rows)
        .write(f, &[left(0), left(9), right(11), right(10), right(10), TEXT])?;
    let mut errors = cluster.nodes.iter().filter_map(|node| node.error.as_ref());
    errors.try_for_each(|error| writeln!(f, "{}", one_line(error)))
}

fn write_node(node: &NodeStatus, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let uptime = humantime::format_duration(Duration::from_secs(node.uptime_s));
    let name = node.name.as_ref().map_or_else(String::new, |name| format!(", node {name}"));
    writeln!(f, "nvmerail   {}, up {uptime}", one_line(&format!("{}{name}", node.version)))?;
    for error in node.shards.iter().filter_map(|shard| shard.error.as_ref()) {
        writeln!(f, "DEGRADED   {}", one_line(error))?;
    }
    if node.drives().any(|drive| drive.error.is_some()) {
        writeln!(
            f,
            "DEGRADED   the keys of a drive that is not ok are unavailable, unless another node has a copy"
        )?;
    }
    if node.listeners_down().next().is_some() {
        writeln!(f, "DEGRADED   a listener that is down takes no clients")?;
    }
    describe_nodes(&[node], f)?;
    match node.scrub_bytes_per_s {
        None => {}
        Some(0) => writeln!(f, "scrub      off")?,
        Some(rate) => {
            let longest = node.drives().filter_map(|drive| drive.scrub_pass_s).max().map(Duration::from_secs);
            let pass =
                longest.map_or_else(String::new, |time| format!("; a pass takes about {}", roughly(time)));
            writeln!(
                f,
                "scrub      up to {}/s from each drive, which `scrub.rate` can change{pass}",
                Size(rate)
            )?
        }
    }
    node.memory.iter().try_for_each(|memory| write_memory(memory, node.when_full, f))?;
    node.metrics.iter().try_for_each(|address| writeln!(f, "metrics    http://{address}/metrics"))?;
    if node.secrets.tokens + node.secrets.passwords > 0 {
        let error =
            node.secrets.error.as_ref().map(|error| format!("; the last reload FAILED: {}", one_line(error)));
        writeln!(f, "secrets    {}{}", describe_secrets(&node.secrets), error.unwrap_or_default())?;
    }
    if node.dropped_log_lines > 0 {
        let lines = count(node.dropped_log_lines, "line");
        writeln!(f, "log        {lines} dropped; check what reads the node's standard error")?;
    }
    if node.when_full == WhenFull::Evict {
        let values = count(node.drives().map(|drive| drive.evictions).sum::<u64>(), "value");
        let bytes = Size(node.drives().map(|drive| drive.evicted_bytes).sum());
        let pinned = Size(node.drives().map(|drive| drive.pinned_bytes).sum());
        writeln!(f, "cache      {values} evicted, of {bytes} in all; {pinned} pinned")?;
    }
    let (expiring, expired) =
        node.drives().fold((0, 0), |sum, drive| (sum.0 + drive.expiring_keys, sum.1 + drive.expirations));
    if expiring + expired > 0 {
        writeln!(f, "expiry     {} will expire, and {expired} expired", count(expiring, "key"))?;
    }
    for shard in &node.shards {
        if node.name.is_some() || node.shards.len() > 1 {
            writeln!(f, "\nshard {:<4} {}", shard.number, describe_shard(shard))?;
        }
        write_shard(shard, f)?;
    }
    Ok(())
}

pub fn describe_secrets(secrets: &SecretsStatus) -> String {
    format!("{} and {}", count(secrets.tokens, "token"), count(secrets.passwords, "password"))
}

pub fn describe_memory(memory: &MemoryStatus) -> String {
    let [budget, index, index_limit, clients, client_limit] = [
        memory.budget_bytes,
        memory.index_bytes,
        memory.index_limit_bytes,
        memory.client_bytes,
        memory.client_limit_bytes,
    ]
    .map(Size);
    let source = one_line(&memory.source);
    format!(
        "a budget of {budget}, from {source}; keys take {index} of {index_limit}, and clients {clients} of {client_limit}"
    )
}

fn write_memory(memory: &MemoryStatus, when_full: WhenFull, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    writeln!(f, "memory     {}", describe_memory(memory))?;
    if memory.index_is_full {
        let effect =
            if when_full == WhenFull::Evict { "new keys evict old ones" } else { "new keys are refused" };
        writeln!(f, "AT BUDGET  a drive's keys have used up their share of the memory, so {effect}")?;
    }
    if memory.client_refusals > 0 {
        writeln!(f, "AT BUDGET  clients were refused memory {}", count(memory.client_refusals, "time"))?;
    }
    Ok(())
}

pub fn describe_shard(shard: &ShardStatus) -> String {
    let place = shard.numa_node.map_or_else(String::new, |node| format!(", on NUMA node {node}"));
    format!(
        "slots {}{place}",
        if shard.slots.is_empty() { "none".to_owned() } else { one_line(&shard.slots) }
    )
}

fn write_rdma(rdma: &RdmaStatus, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let connections = count(rdma.connections_per_worker, "connection");
    let receives = if rdma.shared_receive_queue { "a shared receive queue" } else { "a receive queue each" };
    let ordering = if rdma.relaxed_ordering { "on" } else { "off" };
    let class = rdma.traffic_class.map_or_else(String::new, |class| format!("; traffic class {class}"));
    writeln!(
        f,
        "rdma       up to {connections} per worker, with {receives}; relaxed ordering {ordering}{class}"
    )?;
    if rdma.traffic_class_mismatches > 0 {
        let connections = count(rdma.traffic_class_mismatches, "connection");
        writeln!(f, "rdma       {connections} used another traffic class; the log names the clients")?;
    }
    let mut failed = rdma.failed_completions.clone();
    failed.remove(FLUSHED);
    if !failed.is_empty() {
        writeln!(f, "rdma       failed transfers: {}", one_line(&describe(&failed)))?;
    }
    Ok(())
}

fn write_moves(ShardStatus { member, moves, .. }: &ShardStatus, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    if let Some(member) = member {
        let error =
            member.etcd_error.as_ref().map_or_else(String::new, |error| format!("; {}", one_line(error)));
        writeln!(f, "map        epoch {}{error}", member.epoch)?;
        if member.backup_slots > 0 {
            writeln!(f, "backup     of {}", count(member.backup_slots, "slot"))?;
        }
        if member.short_slots > 0 {
            writeln!(
                f,
                "DEGRADED   too few copies of {}; see `nvmerail cluster status`",
                count(member.short_slots, "slot")
            )?;
        }
    }
    for (slots, how) in [
        (moves.slots_to_give, "to other shards"),
        (moves.slots_to_take, "from other shards"),
        (moves.slots_to_resize, "between its drives"),
    ] {
        if slots > 0 {
            writeln!(f, "moving     the keys of {} {how}", count(slots, "slot"))?;
        }
    }
    moves.stalled.iter().try_for_each(|why| writeln!(f, "STALLED    {}", one_line(why)))
}

fn write_shard(shard: &ShardStatus, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    for address in &shard.listen {
        let down = shard.listener_error(address).map(|why| format!(" is DOWN: {}", one_line(why)));
        writeln!(f, "listen     {address}{}", down.unwrap_or_default())?;
    }
    shard.advertise.iter().try_for_each(|address| writeln!(f, "advertise  {address}"))?;
    shard.rdma.iter().try_for_each(|rdma| write_rdma(rdma, f))?;
    write_moves(shard, f)?;
    let workers = shard.workers.iter().enumerate().map(|(index, worker)| {
        let done = &worker.activity;
        let mut row = cells![index, worker.cpu, Size(worker.arena_bytes), done.connections];
        row.extend(cells![done.gets, done.puts, done.deletes]);
        row.extend(cells![Size(done.bytes_out), Size(done.bytes_in), done.checksum_errors]);
        row
    });
    let head =
        ["worker", "cpu", "arena", "clients", "gets", "puts", "deletes", "sent", "received", "crc errors"];
    writeln!(f)?;
    Table::new(head, workers).write(f, &[6, 4, 9, 7, 11, 11, 11, 10].map(right))?;

    let drives = shard.drives.iter().map(|drive| {
        let mut row = cells![
            drive.position,
            if drive.is_leaving { "leaving" } else { drive.state.name() },
            drive.keys,
            drive.max_keys
        ];
        row.extend(cells![
            Size(drive.free_bytes),
            Size(drive.free_bytes_for_large_values),
            Size(drive.capacity_bytes)
        ]);
        row.extend(cells![drive.scrub_passes, drive.damaged_key_count, drive.name]);
        row
    });
    let head = [
        "position",
        "state",
        "keys",
        "max keys",
        "free",
        "for large",
        "capacity",
        "scrubs",
        "damaged",
        "drive",
    ];
    let layout =
        [right(8), left(7), right(11), right(11), right(10), right(10), right(10), right(6), right(7), TEXT];
    writeln!(f)?;
    Table::new(head, drives).write(f, &layout)?;
    shard.drives.iter().try_for_each(|drive| write_troubles(drive, f))?;
    let latencies = shard
        .drives
        .iter()
        .map(|drive| (drive.position, DriveLatency::between(&DriveStatus::default(), drive)));
    slowness::write(latencies, &shard.clients, &shard.slow_requests, f)
}

fn write_troubles(drive: &DriveStatus, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let unnamed = drive.damaged_key_count.saturating_sub(drive.damaged_keys.len() as u64);
    let troubles = [
        drive.error.clone(),
        drive.remount_error.as_ref().map(|why| format!("not back in service: {why}")),
        (drive.remounts > 0).then(|| format!("back in service after {}", count(drive.remounts, "failure"))),
        (drive.io_errors > 0).then(|| count(drive.io_errors, "I/O error")),
        (drive.retries > 0).then(|| count(drive.retries, "retried I/O")),
        (drive.journal_stalls > 0)
            .then(|| format!("writes waited for a checkpoint {}", count(drive.journal_stalls, "time"))),
        (drive.repaired_pages > 0)
            .then(|| format!("{} of metadata repaired", count(drive.repaired_pages, "page"))),
    ];
    let damaged = drive.damaged_keys.iter().map(|key| format!("key \"{key}\" is damaged"));
    let more = (unnamed > 0).then(|| format!("{unnamed} more, which `nvmerail check` names"));
    let mut lines = troubles.into_iter().flatten().chain(damaged).chain(more);
    lines.try_for_each(|line| writeln!(f, "position {}: {}", drive.position, one_line(&line)))
}
