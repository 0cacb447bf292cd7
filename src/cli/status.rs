use std::fmt;
use std::time::Duration;

use super::output::{Failure, Output};
use super::server::Server;
use crate::stats::{DriveState, DriveStatus, NodeStatus, ShardStatus};
use crate::text::{Size, count, one_line};
use crate::tools::bench::describe_node;

/// Show a node's backend, workers and drives
#[derive(clap::Args)]
#[command(after_help = "Example:\n  nvmerail status --server rdma://192.0.2.1:7400 --token-file token")]
pub struct Args {
    #[command(flatten)]
    server: Server,
}

pub fn run(args: &Args, output: &mut Output) -> Result<(), Failure> {
    let status = args.server.connect()?.status()?;
    output.report(&status, Table(&status))
}

struct Table<'a>(&'a NodeStatus);

impl fmt::Display for Table<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let uptime = humantime::format_duration(Duration::from_secs(self.0.uptime_s));
        writeln!(f, "nvmerail   {}, up {uptime}", one_line(&self.0.version))?;
        if self.0.degraded {
            writeln!(f, "DEGRADED   the keys of a drive that is not ok are unavailable")?;
        }
        describe_node(self.0, f)?;
        self.0.shards.iter().try_for_each(|shard| write_shard(shard, f))
    }
}

fn write_shard(shard: &ShardStatus, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    shard.listen.iter().try_for_each(|address| writeln!(f, "listen     {address}"))?;
    writeln!(
        f,
        "\nworker  cpu     arena clients        gets        puts     deletes       sent   received crc errors"
    )?;
    for (index, worker) in shard.workers.iter().enumerate() {
        let done = &worker.activity;
        write!(f, "{index:6} {:4} {:>9} {:7} ", worker.cpu, Size(worker.arena_bytes), done.connections)?;
        write!(f, "{:11} {:11} {:11} ", done.gets, done.puts, done.deletes)?;
        writeln!(f, "{:>10} {:>10} {:10}", Size(done.bytes_out), Size(done.bytes_in), done.checksum_errors)?;
    }
    writeln!(f, "\nposition state          keys    max keys       free   capacity scrubs damaged  drive")?;
    for drive in &shard.drives {
        let state = match drive.state {
            DriveState::Ok => "ok",
            DriveState::Missing => "missing",
            DriveState::Failed => "failed",
        };
        let (free, capacity, name) =
            (Size(drive.free_bytes), Size(drive.capacity_bytes), one_line(&drive.name));
        write!(f, "{:8} {state:7} {:11} {:11} ", drive.position, drive.keys, drive.max_keys)?;
        writeln!(
            f,
            "{free:>10} {capacity:>10} {:6} {:7}  {name}",
            drive.scrub_passes, drive.damaged_key_count
        )?;
    }
    shard.drives.iter().try_for_each(|drive| write_troubles(drive, f))
}

fn write_troubles(drive: &DriveStatus, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let unnamed = drive.damaged_key_count.saturating_sub(drive.damaged_keys.len() as u64);
    let troubles = [
        drive.error.clone(),
        (drive.io_errors > 0).then(|| count(drive.io_errors, "I/O error")),
        (drive.repaired_pages > 0)
            .then(|| format!("{} of metadata repaired", count(drive.repaired_pages, "page"))),
    ];
    let damaged = drive.damaged_keys.iter().map(|key| format!("key \"{key}\" is damaged"));
    let more = (unnamed > 0).then(|| format!("{unnamed} more, which the log and `nvmerail check` name"));
    let mut lines = troubles.into_iter().flatten().chain(damaged).chain(more);
    lines.try_for_each(|line| writeln!(f, "position {}: {}", drive.position, one_line(&line)))
}
