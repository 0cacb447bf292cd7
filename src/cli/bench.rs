use std::path::PathBuf;
use std::time::Duration;

use super::output::{Failure, Output};
use super::server::Server;
use super::signals;
use super::workload::Workload;
use nvmerail_node::config::Config;
use nvmerail_proto::text::count_in;
use nvmerail_tools::bench::{self, Local, Remote, Target};

/// Measure throughput and latency, on keys of its own that it checks and then removes
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  nvmerail bench --server tcp://127.0.0.1:7400 --op get --size 1MiB --depth 1,8,32
  nvmerail bench --server rdma://192.0.2.1:7400 --nic mlx5_0,mlx5_1 --threads 2 --depth 128
  nvmerail bench --server tcp://127.0.0.1:7400 --size 4KiB --rate 20k
  nvmerail bench --local -c node/node.toml --op mixed --size 4KiB")]
pub struct Args {
    /// Run the node's own loop on its drives, with no network. The node must be stopped
    #[arg(long, requires = "config")]
    local: bool,
    /// The node's config, for --local
    #[arg(long, short, value_name = "FILE", requires = "local")]
    config: Option<PathBuf>,
    #[command(flatten)]
    workload: Workload,
    /// The client threads, which share the depth and the NICs
    #[arg(long, value_name = "N", default_value_t = 1, conflicts_with = "local", value_parser = count_in::<usize>(1..=256))]
    threads: usize,
    /// How long to measure at each depth, after a short warm-up
    #[arg(long, default_value = "5s", value_parser = nvmerail_proto::text::parse_time)]
    time: Duration,
    #[command(flatten)]
    server: Server,
}

pub fn run(args: Args, output: &mut Output) -> Result<(), Failure> {
    let mut target: Box<dyn Target> = match &args.config {
        Some(path) => Box::new(Local::start(&Config::load(path)?)?),
        None => {
            let (url, nics) = (args.server.server.to_string(), &args.server.connection.nics);
            Box::new(Remote::connect(&url, &args.server.connection.options()?, nics, args.threads)?)
        }
    };
    let plan = args.workload.plan(args.time, signals::interruption()?);
    let (report, outcome) = bench::run(&mut *target, &plan)?;
    output.report(&report, &report)?;
    Ok(outcome?)
}
