use std::fmt;
use std::time::Duration;

use super::output::{Failure, Output};
use super::server::Server;
use crate::stats::{DriveState, NodeStatus, ShardStatus};
use crate::text::{Size, one_line};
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
    writeln!(f, "\nposition state         keys    max keys       free   capacity  drive")?;
    for drive in &shard.drives {
        let state = if drive.state == DriveState::Ok { "ok" } else { "failed" };
        let why = drive.error.as_ref().map_or(String::new(), |error| format!(" ({error})"));
        let (free, capacity, name) =
            (Size(drive.free_bytes), Size(drive.capacity_bytes), one_line(&(drive.name.clone() + &why)));
        write!(f, "{:8} ", drive.position)?;
        writeln!(f, "{state:6} {:11} {:11} {free:>10} {capacity:>10}  {name}", drive.keys, drive.max_keys)?;
    }
    Ok(())
}
