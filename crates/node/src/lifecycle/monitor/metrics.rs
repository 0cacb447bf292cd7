//! Every metric: its name, its meaning, and where its value comes from. `docs/monitoring.md` lists them.

use super::sheet::{Labels, Sheet};
use super::smart::SmartLogs;
use crate::lifecycle::status::StatusReporter;
use nvmerail_device::admin::Smart;
use nvmerail_proto::stats::{
    Activity, ClientRates, DriveState, DriveStatus, MemoryStatus, NodeStatus, RETRIES_EXCEEDED, RdmaStatus,
    ShardStatus, TimedOp, Wait,
};

/// The NVMe specification counts data in thousands of 512 B sectors.
const DATA_UNIT: f64 = 512_000.0;

/// `serving` is `None` during recovery and shutdown.
pub fn render(is_healthy: bool, is_ready: bool, serving: Option<(&StatusReporter, &SmartLogs)>) -> String {
    let (mut sheet, none) = (Sheet::default(), Labels::default());
    sheet.count("healthy", "Whether every worker makes progress.", &none, is_healthy);
    sheet.count("ready", "Whether the node serves keys.", &none, is_ready);
    let Some((reporter, smart)) = serving else { return sheet.into_text() };
    let status = reporter.status();
    node(&mut sheet, &status);
    for (shard, shard_state) in status.shards.iter().zip(reporter.shards()) {
        let labels = none.and("shard", shard.number);
        for address in &shard.listen {
            let (labels, is_up) = (labels.and("address", address), shard.listener_error(address).is_none());
            sheet.count("listener_up", "Whether a listener takes clients.", &labels, is_up);
        }
        moves(&mut sheet, &labels, shard);
        rdma(&mut sheet, &labels, shard.rdma.clone().unwrap_or_default());
        for (op, seconds) in TimedOp::NAMES.iter().zip(&shard_state.latency_distributions()) {
            let help = "From a request's arrival until its last reply was handed to the network.";
            sheet.histogram("operation_duration_seconds", help, &labels.and("op", op), seconds);
        }
        let waited_ns = shard_state.slow_log.lock().waited_ns;
        for (awaited, time) in Wait::NAMES.iter().zip(waited_ns) {
            let help = "The time of the slow requests, by what they waited for.";
            sheet.number(
                "slow_request_seconds_total",
                help,
                &labels.and("awaiting", awaited),
                time as f64 / 1e9,
            );
        }
        shard.clients.iter().for_each(|rates| client(&mut sheet, &labels, rates));
        for (index, status) in shard.workers.iter().enumerate() {
            worker(&mut sheet, &labels.and("worker", index), &status.activity);
        }
        for status in &shard.drives {
            let labels = labels.and("position", status.position).and("drive", &status.name);
            drive(&mut sheet, &labels, status);
            if let Some(log) = smart.of(&status.name) {
                smart_log(&mut sheet, &labels, log.filter(|_| status.error.is_none()));
            }
        }
    }
    sheet.into_text()
}

fn node(sheet: &mut Sheet, status: &NodeStatus) {
    let none = &Labels::default();
    let about = none
        .and("version", &status.version)
        .and("backend", status.backend)
        .and("when_full", status.when_full);
    sheet.count("info", "The node's release and settings.", &about, true);
    sheet.count("uptime_seconds", "The time since the node started.", none, status.uptime_s);
    let help =
        "Whether some drive does not serve, some listener is down, or some shard does not serve its slots.";
    sheet.count("degraded", help, none, status.degraded);
    let help = "Lines of the log that standard error did not take.";
    sheet.count("log_dropped_lines_total", help, none, status.dropped_log_lines);
    sheet.count("notes", "The fallbacks and warnings that status lists.", none, status.notes.len() as u64);
    let help = "Whether the last reload failed, so that the node has kept its earlier secrets.";
    sheet.count("reload_failed", help, none, status.secrets.error.is_some());
    status.memory.iter().for_each(|budget| memory(sheet, budget));
}

fn memory(sheet: &mut Sheet, memory: &MemoryStatus) {
    let none = &Labels::default();
    sheet.count("memory_budget_bytes", "All the memory that the node may take.", none, memory.budget_bytes);
    for (part, used, limit) in [
        ("fixed", memory.fixed_bytes, memory.fixed_bytes),
        ("index", memory.index_bytes, memory.index_limit_bytes),
        ("clients", memory.client_bytes, memory.client_limit_bytes),
    ] {
        let labels = &none.and("part", part);
        sheet.count("memory_used_bytes", "What a part of the memory budget holds.", labels, used);
        sheet.count("memory_limit_bytes", "What a part of the memory budget may hold.", labels, limit);
    }
    let help = "Whether some drive's keys have used up their share of the memory budget.";
    sheet.count("memory_index_full", help, none, memory.index_is_full);
    let help = "Times that a client could not be given memory.";
    sheet.count("memory_refusals_total", help, none, memory.client_refusals);
}

fn moves(sheet: &mut Sheet, labels: &Labels, ShardStatus { moves, member, .. }: &ShardStatus) {
    for (direction, slots) in
        [("out", moves.slots_to_give), ("in", moves.slots_to_take), ("drives", moves.slots_to_resize)]
    {
        sheet.count(
            "move_slots_left",
            "The slots whose keys have yet to move.",
            &labels.and("direction", direction),
            slots,
        );
    }
    sheet.count(
        "move_copied_bytes_total",
        "Value bytes copied in from other shards and drives.",
        labels,
        moves.copied_bytes,
    );
    sheet.count(
        "move_pauses_total",
        "Times that some slots were paused to hand them over.",
        labels,
        moves.pauses,
    );
    sheet.number(
        "move_paused_seconds_total",
        "How long those pauses took.",
        labels,
        moves.paused_ns as f64 / 1e9,
    );
    sheet.count("move_stalled", "Whether a move makes no progress.", labels, moves.stalled.is_some());
    let member = member.clone().unwrap_or_default();
    let (epoch, has_error) = (member.epoch, member.etcd_error.is_some());
    for (name, help, value) in [
        ("backup_slots", "The slots that the shard holds as a backup.", member.backup_slots),
        ("short_slots", "The shard's own slots that have too few copies.", member.short_slots),
        (
            "repair_seconds_left",
            "A projection of when those will have them all, or 0 if there is none.",
            member.repair_s_left.unwrap_or(0),
        ),
        (
            "failovers_total",
            "Times that the shard has gone on without another copy that did not answer.",
            member.failovers,
        ),
        (
            "repaired_values_total",
            "Damaged values that were written anew from another copy.",
            member.repaired_values,
        ),
    ] {
        sheet.count(&format!("cluster_{name}"), help, labels, value);
    }
    sheet.count(
        "cluster_epoch",
        "The epoch of the map that the shard serves by, or 0 outside a cluster.",
        labels,
        epoch,
    );
    sheet.count(
        "cluster_etcd_error",
        "Whether etcd does not answer, or has a map that the shard refuses.",
        labels,
        has_error,
    );
}

fn rdma(sheet: &mut Sheet, labels: &Labels, mut rdma: RdmaStatus) {
    let help = "RDMA connections that were made with another traffic class than the node's.";
    sheet.count("rdma_traffic_class_mismatches_total", help, labels, rdma.traffic_class_mismatches);
    // An alert sees no increase in a series that starts above zero.
    rdma.failed_completions.entry(RETRIES_EXCEEDED.to_owned()).or_default();
    for (status, count) in rdma.failed_completions {
        let help = "RDMA work completions that failed, by their status.";
        sheet.count("rdma_failed_completions_total", help, &labels.and("status", status), count);
    }
}

fn client(sheet: &mut Sheet, labels: &Labels, rates: &ClientRates) {
    let host = rates.host.map_or_else(String::new, |host| host.to_string());
    let labels = labels.and("client", host).and("transport", &rates.transport).and("name", &rates.name);
    for (name, help, value) in [
        ("reads", "The reads of one of the busiest clients, in the last second.", rates.reads_per_s),
        ("writes", "The writes of one of the busiest clients, in the last second.", rates.writes_per_s),
        (
            "sent_bytes",
            "Value bytes sent to one of the busiest clients, in the last second.",
            rates.sent_bytes_per_s,
        ),
        (
            "received_bytes",
            "Value bytes taken from one of the busiest clients, in the last second.",
            rates.received_bytes_per_s,
        ),
    ] {
        sheet.number(&format!("client_{name}_per_second"), help, &labels, value);
    }
}

fn worker(sheet: &mut Sheet, labels: &Labels, done: &Activity) {
    for (name, help, value) in [
        ("connections", "Client connections that are open.", done.connections),
        ("misses_total", "GETs whose key had no value.", done.misses),
        ("slow_requests_total", "Requests that took longer than slow_request allows.", done.slow_requests),
        ("redirects_total", "Requests for keys of another shard.", done.redirects),
        ("sent_bytes_total", "Value bytes sent to clients.", done.bytes_out),
        ("zero_copy_bytes_total", "Value bytes sent over TCP with a zero-copy send.", done.zero_copy_bytes),
        ("received_bytes_total", "Value bytes taken from clients.", done.bytes_in),
        ("crc_failures_total", "Records and uploads that failed their checks.", done.checksum_errors),
        (
            "late_writes_total",
            "Times that a write came to be committed after its deadline.",
            done.late_writes,
        ),
    ] {
        sheet.count(name, help, labels, value);
    }
    for (op, requests) in TimedOp::NAMES.iter().zip([done.gets, done.puts, done.deletes]) {
        sheet.count("operations_total", "Requests for the shard's keys.", &labels.and("op", op), requests);
    }
    let seconds = |nanoseconds: u64| nanoseconds as f64 / 1e9;
    let help = "Time with work. Its rate is the busy share.";
    sheet.number("worker_busy_seconds_total", help, labels, seconds(done.busy_ns));
    for (awaited, time) in [
        ("drives", done.awaiting_drives_ns),
        ("network", done.awaiting_network_ns),
        ("requests", done.awaiting_requests_ns),
    ] {
        let help = "Time with no work, by what the worker waited for.";
        sheet.number("worker_idle_seconds_total", help, &labels.and("awaiting", awaited), seconds(time));
    }
    for (resource, waits) in [
        ("memory", done.memory_waits),
        ("connection_share", done.connection_waits),
        ("drive_share", done.drive_waits),
        ("eviction", done.eviction_waits),
        ("deallocation", done.deallocation_waits),
    ] {
        let help = "Times that a request had to queue, by what was short.";
        sheet.count("request_waits_total", help, &labels.and("resource", resource), waits);
    }
}

fn drive(sheet: &mut Sheet, labels: &Labels, drive: &DriveStatus) {
    for state in DriveState::ALL {
        let help = "1 for the state that a drive is in.";
        sheet.count("drive_state", help, &labels.and("state", state.name()), drive.state == state);
    }
    for (name, help, value) in [
        ("capacity_bytes", "The size of a drive's data area.", drive.capacity_bytes),
        ("free_bytes", "The part of a drive's data area that is free.", drive.free_bytes),
        (
            "free_for_large_values_bytes",
            "The part of that which values over 64 KiB can use.",
            drive.free_bytes_for_large_values,
        ),
        ("keys", "The keys that a drive holds.", drive.keys),
        ("max_keys", "The keys that a drive has room for.", drive.max_keys),
        ("free_keys", "How many more keys of the same lengths a drive has room for.", drive.free_keys),
        ("reads_total", "Reads, the scrub's included.", drive.reads),
        ("read_bytes_total", "Bytes read, the scrub's included.", drive.read_bytes),
        ("writes_total", "Writes, those of metadata included.", drive.writes),
        ("written_bytes_total", "Bytes written, metadata included.", drive.written_bytes),
        ("io_errors_total", "Reads and writes of values that a drive failed.", drive.io_errors),
        ("retries_total", "Times that an I/O succeeded only because it was sent again.", drive.retries),
        ("remounts_total", "Times that a drive came back after a failure.", drive.remounts),
        ("damaged_keys", "Stored values that could not be read back, up to 4096.", drive.damaged_key_count),
        ("repaired_pages_total", "Pages of metadata rewritten from their other copy.", drive.repaired_pages),
        ("checkpoints_total", "Checkpoints since a drive was formatted.", drive.checkpoints),
        ("journal_stalls_total", "Times that writes had to wait for a checkpoint.", drive.journal_stalls),
        ("expiring_keys", "The keys that have a time of expiry.", drive.expiring_keys),
        ("expirations_total", "Values that were deleted on expiry.", drive.expirations),
        ("pinned_bytes", "The space of the values that are pinned against eviction.", drive.pinned_bytes),
        ("evictions_total", "Values that a cache deleted to make room.", drive.evictions),
        ("evicted_bytes_total", "The bytes of the values that a cache deleted.", drive.evicted_bytes),
        ("deallocated_bytes_total", "Freed space that a drive has deallocated.", drive.deallocated_bytes),
        (
            "deallocation_backlog_bytes",
            "Freed space that awaits deallocation.",
            drive.deallocation_backlog_bytes,
        ),
        ("scrub_passes_total", "Times that the scrub has read all of a drive.", drive.scrub_passes),
        ("scrubbed_bytes_total", "Bytes of records that the scrub has checked.", drive.scrubbed_bytes),
        ("scrub_pass_seconds", "The expected time of a pass, or 0 if off.", drive.scrub_pass_s.unwrap_or(0)),
    ] {
        sheet.count(&format!("drive_{name}"), help, labels, value);
    }
    for (op, seconds) in
        [("read", &drive.read_latency), ("write", &drive.write_latency), ("flush", &drive.flush_latency)]
    {
        let help = "From an I/O's submission until its worker has seen it complete.";
        sheet.histogram("drive_io_duration_seconds", help, &labels.and("op", op), seconds);
    }
    let help = "How far the scrub's pass has come.";
    sheet.number("drive_scrub_progress_ratio", help, labels, drive.scrub_progress);
}

fn smart_log(sheet: &mut Sheet, labels: &Labels, log: Option<Smart>) {
    let help = "Whether an NVMe drive gave its SMART log when last asked.";
    sheet.count("smart_readable", help, labels, log.is_some());
    let Some(log) = log else { return };
    let temperature =
        log.celsius().map(|celsius| ("temperature_celsius", "The composite temperature.", celsius));
    let scaled = [
        ("critical_warning", "The bits of the critical warning field.", log.critical_warning, 1.0),
        ("available_spare_ratio", "The spare blocks that are left.", log.available_spare_percent, 0.01),
        (
            "spare_threshold_ratio",
            "The spare below which the drive warns.",
            log.spare_threshold_percent,
            0.01,
        ),
        ("endurance_used_ratio", "The share of its rated life that is used.", log.used_percent, 0.01),
        ("read_bytes_total", "Bytes read over the drive's life.", log.data_units_read, DATA_UNIT),
        ("written_bytes_total", "Bytes written over the drive's life.", log.data_units_written, DATA_UNIT),
        ("media_errors_total", "Unrecovered errors of data integrity.", log.media_errors, 1.0),
        ("error_log_entries_total", "Entries of the error log.", log.error_log_entries, 1.0),
        ("unsafe_shutdowns_total", "Losses of power without notice.", log.unsafe_shutdowns, 1.0),
        ("power_on_seconds_total", "Time under power, in whole hours.", log.power_on_hours, 3600.0),
        ("heat_events_total", "Throttlings, plus minutes over a temperature limit.", log.heat_events(), 1.0),
    ];
    let values = scaled.map(|(name, help, count, unit)| (name, help, count as f64 * unit));
    for (name, help, value) in values.into_iter().chain(temperature) {
        sheet.number(&format!("smart_{name}"), help, labels, value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_alerts_the_dashboard_and_the_manual_name_only_smart_metrics_that_exist() {
        let mut sheet = Sheet::default();
        let log = Smart { temperature_kelvin: 310, used_percent: 50, ..Smart::default() };
        smart_log(&mut sheet, &Labels::default(), Some(log));
        let text = sheet.into_text();
        assert!(
            text.contains("temperature_celsius 37\n") && text.contains("endurance_used_ratio 0.5\n"),
            "{text}"
        );
        for file in ["config/monitoring/alerts.yml", "config/monitoring/dashboard.json", "docs/monitoring.md"]
        {
            let file =
                std::fs::read_to_string(format!("{}/../../{file}", env!("CARGO_MANIFEST_DIR"))).unwrap();
            let words = file.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
            let named: Vec<_> = words.filter(|word| word.starts_with("nvmerail_smart_")).collect();
            assert!(
                !named.is_empty() && named.iter().all(|name| text.contains(&format!("\n{name} "))),
                "{named:?}"
            );
        }
    }
}
