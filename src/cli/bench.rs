use std::path::PathBuf;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;

use super::output::{Failure, Output};
use super::server::Server;
use crate::client::check_value_size;
use crate::config::Config;
use crate::limits::narrow;
use crate::text::parse_size;
use crate::tools::bench::{self, Local, Mix, Plan, Remote, Target};

/// Measure throughput and latency, on keys of its own that it checks and then removes
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  nvmerail bench --server tcp://127.0.0.1:7400 --op get --size 1MiB --depth 1,8,32
  nvmerail bench --server rdma://192.0.2.1:7400 --nic mlx5_0,mlx5_1 --threads 2 --depth 128
  nvmerail bench --local -c node/node.toml --op mixed --size 4KiB")]
pub struct Args {
    /// Run the node's own loop on its drives, with no network. The node must be stopped
    #[arg(long, requires = "config")]
    local: bool,
    /// The node's config, for --local
    #[arg(long, short, value_name = "FILE", requires = "local")]
    config: Option<PathBuf>,
    /// The operations to run
    #[arg(long, value_delimiter = ',', default_value = "get")]
    op: Vec<Mix>,
    /// The sizes of the values
    #[arg(long, value_delimiter = ',', default_value = "1MiB", value_parser = parse_value_size)]
    size: Vec<usize>,
    /// The numbers of operations to keep in flight
    #[arg(long, value_delimiter = ',', default_value = "1,4,16,32", value_parser = RangedU64ValueParser::<usize>::new().range(1..=65_536))]
    depth: Vec<usize>,
    /// The client threads, which share the depth and the NICs
    #[arg(long, value_name = "N", default_value_t = 1, conflicts_with = "local", value_parser = RangedU64ValueParser::<usize>::new().range(1..=256))]
    threads: usize,
    /// The number of keys [default: 1 GiB of values, within half of the free space and 65,536 keys]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=1 << 32))]
    keys: Option<u64>,
    /// How long to measure at each depth, after a short warm-up
    #[arg(long, default_value = "5s", value_parser = crate::text::parse_time)]
    time: Duration,
    #[command(flatten)]
    server: Server,
}

fn parse_value_size(text: &str) -> Result<usize, Box<dyn std::error::Error + Send + Sync>> {
    let size = parse_size(text)?;
    check_value_size(size)?;
    Ok(narrow(size))
}

pub fn run(args: Args, output: &mut Output) -> Result<(), Failure> {
    let mut target: Box<dyn Target> = match &args.config {
        Some(path) => Box::new(Local::start(&Config::load(path)?)?),
        None => {
            let (url, nics) = (args.server.server.to_string(), &args.server.nics);
            Box::new(Remote::connect(&url, &args.server.options()?, nics, args.threads)?)
        }
    };
    let Args { op: mixes, size: sizes, depth: depths, keys, time, .. } = args;
    let (report, outcome) = bench::run(
        &mut *target,
        &Plan { mixes, sizes, depths, keys, time, interrupted: super::interruption()? },
    )?;
    output.report(&report, &report)?;
    Ok(outcome?)
}
