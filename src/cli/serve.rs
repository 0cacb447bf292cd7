use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::output::{Failure, Output};
use crate::config::Config;
use crate::node::Node;
use crate::stats::NodeStatus;
use crate::text::{Size, count};

const POLL: Duration = Duration::from_millis(50);
const STOP_LIMIT: Duration = Duration::from_secs(9);

/// Run a node until SIGINT or SIGTERM. With --json it prints its status once it is ready
#[derive(clap::Args)]
#[command(after_help = "Example:\n  nvmerail serve -c node/node.toml")]
pub struct Args {
    /// The node's config
    #[arg(long, short, value_name = "FILE")]
    config: PathBuf,
    /// Start although this node's slots have changed. Keys that were stored in them elsewhere are then "not found"
    #[arg(long)]
    accept_new_slots: bool,
}

pub fn run(args: &Args, output: &mut Output) -> Result<(), Failure> {
    let (mut config, interrupted, started) =
        (Config::load(&args.config)?, super::interruption()?, Instant::now());
    config.cluster.accept_new_slots = args.accept_new_slots;
    end_in_time(Arc::clone(&interrupted));
    let node = Node::start(&config)?;
    let status = node.status();
    log(&status, started.elapsed());
    output.report(&status, "")?;
    output.seal()?;
    while node.is_running() && !interrupted.load(Ordering::Relaxed) {
        std::thread::sleep(POLL);
    }
    // After a panic, too.
    interrupted.store(true, Ordering::Relaxed);
    tracing::info!("stopping");
    Ok(node.stop()?)
}

/// Neither a long recovery nor a frozen drive may hold up the exit. To the store it is a crash.
fn end_in_time(interrupted: Arc<AtomicBool>) {
    std::thread::spawn(move || {
        while !interrupted.load(Ordering::Relaxed) {
            std::thread::sleep(POLL);
        }
        std::thread::sleep(STOP_LIMIT);
        tracing::error!(
            "the node did not stop within {STOP_LIMIT:?}, so it ends now; acknowledged writes are safe"
        );
        signal_hook::low_level::exit(1);
    });
}

fn log(status: &NodeStatus, took: Duration) {
    for drive in status.drives() {
        match &drive.error {
            Some(error) => tracing::error!("starting degraded: {error}"),
            None => tracing::info!(
                "drive {}: {}, {} free",
                drive.name,
                count(drive.keys, "key"),
                Size(drive.free_bytes)
            ),
        }
    }
    for shard in &status.shards {
        tracing::info!("shard {}: {}", shard.number, super::status::describe_shard(shard));
        for (index, worker) in shard.workers.iter().enumerate() {
            let (arena, pages) = (Size(worker.arena_bytes), worker.pages.describe());
            tracing::info!(
                "worker {index}: CPU {}, {arena} on {pages}, backend {} ({})",
                worker.cpu,
                status.backend,
                worker.io
            );
        }
    }
    status.notes.iter().for_each(|note| tracing::warn!("{note}"));
    let addresses: Vec<_> =
        status.shards.iter().flat_map(|shard| &shard.listen).map(ToString::to_string).collect();
    tracing::info!("ready after {:.2} s, listening on {}", took.as_secs_f64(), addresses.join(" and "));
}
