use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::output::{Failure, Output};
use super::status::{describe_memory, describe_secrets, describe_shard};
use super::{log, signals, systemd};
use nvmerail_node::Node;
use nvmerail_node::config::Config;
use nvmerail_proto::stats::NodeStatus;
use nvmerail_proto::text::{Size, count};

const POLL: Duration = Duration::from_millis(100);
/// A reader that takes longer gets the status while the node goes on.
const OUTPUT_WAIT: Duration = Duration::from_secs(2);
const STOP_LIMIT: Duration = Duration::from_secs(9);

/// Run a node until SIGINT or SIGTERM. With --json it prints its status once it is ready
#[derive(clap::Args)]
#[command(after_help = "Example:\n  nvmerail serve -c node/node.toml")]
pub struct Args {
    /// The node's config
    #[arg(long, short, value_name = "FILE")]
    config: PathBuf,
}

pub fn run(args: &Args, output: &mut Output) -> Result<(), Failure> {
    log::IS_HURRIED.store(true, Ordering::Relaxed);
    let (config, interrupted, started) =
        (Config::load(&args.config)?, signals::interruption()?, Instant::now());
    let (is_serving, is_reload_due) = (Arc::new(AtomicBool::new(false)), signals::reload()?);
    end_in_time(Arc::clone(&interrupted), Arc::clone(&is_serving))?;
    systemd::notify("STATUS=Recovering the drives");
    let node = Node::start(&config)?;
    let status = node.status();
    announce(&status, started.elapsed());
    output.report(&status, "")?;
    output.seal_within(OUTPUT_WAIT)?;
    systemd::notify("READY=1\nSTATUS=Serving");
    is_serving.store(true, Ordering::Relaxed);
    let mut watchdog = systemd::watchdog_limit().map(|limit| Watchdog { limit, fed: started });
    while node.is_running() && !interrupted.load(Ordering::Relaxed) {
        watchdog.iter_mut().for_each(|watchdog| watchdog.feed_if_all_advance(&node));
        if is_reload_due.swap(false, Ordering::Relaxed) {
            match node.reload_secrets() {
                Ok(()) => {
                    tracing::info!("reloaded: the node takes {}", describe_secrets(&node.status().secrets))
                }
                Err(error) => tracing::error!("the reload has changed nothing: {error}"),
            }
        }
        log::sum_up_floods(false);
        std::thread::sleep(POLL);
    }
    // After a panic, too.
    interrupted.store(true, Ordering::Relaxed);
    tracing::info!("stopping");
    systemd::notify("STOPPING=1\nSTATUS=Stopping");
    node.hand_over();
    is_serving.store(false, Ordering::Relaxed);
    if !node.stop_before_exit()? {
        log::flush(5 * POLL);
        signal_hook::low_level::exit(0);
    }
    Ok(())
}

struct Watchdog {
    limit: Duration,
    fed: Instant,
}

impl Watchdog {
    fn feed_if_all_advance(&mut self, node: &Node) {
        if self.fed.elapsed() >= self.limit / 4 && node.oldest_tick().is_some_and(|tick| tick > self.fed) {
            systemd::notify("WATCHDOG=1");
            self.fed = Instant::now();
        }
    }
}

/// Neither a long recovery nor a frozen drive may hold up the exit. To the store it is a crash.
/// A node that still serves is handing its slots over, which has a limit of its own.
fn end_in_time(interrupted: Arc<AtomicBool>, is_serving: Arc<AtomicBool>) -> Result<(), Failure> {
    let watch = move || {
        while !interrupted.load(Ordering::Relaxed) || is_serving.load(Ordering::Relaxed) {
            std::thread::sleep(POLL);
        }
        std::thread::sleep(STOP_LIMIT);
        tracing::error!(
            "the node did not stop within {STOP_LIMIT:?}, so it ends now; acknowledged writes are safe"
        );
        log::flush(5 * POLL);
        signal_hook::low_level::exit(1);
    };
    std::thread::Builder::new().name("stop-limit".to_owned()).spawn(watch).map(drop).map_err(Failure::thread)
}

fn announce(status: &NodeStatus, took: Duration) {
    for drive in status.drives() {
        match &drive.error {
            Some(error) => tracing::error!(drive = drive.name, "starting degraded: {error}"),
            None => tracing::info!(
                drive = drive.name,
                "drive {}: {}, {} free",
                drive.name,
                count(drive.keys, "key"),
                Size(drive.free_bytes)
            ),
        }
    }
    for shard in &status.shards {
        tracing::info!(shard = shard.number, "shard {}: {}", shard.number, describe_shard(shard));
        for (index, worker) in shard.workers.iter().enumerate() {
            let (arena, pages) = (Size(worker.arena_bytes), worker.pages.describe());
            tracing::info!(
                shard = shard.number,
                worker = index,
                "worker {index}: CPU {}, {arena} on {pages}, backend {} ({})",
                worker.cpu,
                status.backend,
                worker.io
            );
        }
    }
    status.memory.iter().for_each(|memory| tracing::info!("memory: {}", describe_memory(memory)));
    status.notes.iter().for_each(|note| tracing::warn!("{note}"));
    status.metrics.iter().for_each(|address| tracing::info!("metrics are on http://{address}/metrics"));
    let addresses: Vec<_> =
        status.shards.iter().flat_map(|shard| &shard.listen).map(ToString::to_string).collect();
    tracing::info!("ready after {:.2} s, listening on {}", took.as_secs_f64(), addresses.join(" and "));
}
