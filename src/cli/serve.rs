use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::output::{Failure, Output};
use crate::config::Config;
use crate::node::Node;
use crate::stats::NodeStatus;
use crate::text::{Size, count};

/// Run a node until SIGINT or SIGTERM. With --json it prints its status once it is ready
#[derive(clap::Args)]
#[command(after_help = "Example:\n  nvmerail serve -c node/node.toml")]
pub struct Args {
    /// The node's config
    #[arg(long, short, value_name = "FILE")]
    config: PathBuf,
}

pub fn run(args: &Args, output: &mut Output) -> Result<(), Failure> {
    let (config, interrupted, started) =
        (Config::load(&args.config)?, super::interruption()?, Instant::now());
    let node = Node::start(&config)?;
    let status = node.status();
    log(&status, started.elapsed());
    output.report(&status, "")?;
    output.seal()?;
    while node.is_running() && !interrupted.load(Ordering::Relaxed) {
        std::thread::sleep(Duration::from_millis(50));
    }
    tracing::info!("stopping");
    Ok(node.stop()?)
}

fn log(status: &NodeStatus, took: Duration) {
    for drive in status.drives() {
        tracing::info!("drive {}: {}, {} free", drive.name, count(drive.keys, "key"), Size(drive.free_bytes));
    }
    for (index, worker) in status.workers().enumerate() {
        let (arena, pages) = (Size(worker.arena_bytes), worker.pages.describe());
        tracing::info!(
            "worker {index}: CPU {}, {arena} on {pages}, backend {} ({})",
            worker.cpu,
            status.backend,
            worker.io
        );
    }
    status.notes.iter().for_each(|note| tracing::warn!("{note}"));
    let addresses: Vec<_> =
        status.shards.iter().flat_map(|shard| &shard.listen).map(ToString::to_string).collect();
    tracing::info!("ready after {:.2} s, listening on {}", took.as_secs_f64(), addresses.join(" and "));
}
