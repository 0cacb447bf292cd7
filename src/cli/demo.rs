use std::path::PathBuf;
use std::time::Duration;

use super::output::{Failure, Output};
use super::signals;
use nvmerail_device::DriveName;
use nvmerail_proto::config::{Address, Backend};
use nvmerail_tools::demo::Demo;

/// Run the main job on temporary drives: start a node, verify a load, and show the result
#[derive(clap::Args)]
#[command(after_help = "Example:\n  nvmerail demo --time 2s")]
pub struct Args {
    /// Where to make the temporary drives [default: the temporary folder]
    #[arg(long, value_name = "FOLDER")]
    dir: Option<PathBuf>,
    /// Format and use this blank drive instead of files; may be repeated
    #[arg(long = "drive", value_name = "DRIVE")]
    drives: Vec<DriveName>,
    /// Where the node listens
    #[arg(long, value_name = "URL", default_value = "tcp://127.0.0.1:0")]
    listen: Address,
    /// auto, spdk, uring or sync
    #[arg(long, default_value = "auto")]
    backend: Backend,
    /// The number of workers
    #[arg(long, value_name = "N", default_value_t = 1)]
    workers: usize,
    /// The number of 1 MiB values in the load [default: half of the drives, up to 1 GiB]
    #[arg(long, value_name = "N", value_parser = nvmerail_proto::text::count_in::<u64>(1..=1 << 32))]
    keys: Option<u64>,
    /// How long each run lasts
    #[arg(long, default_value = "1s", value_parser = nvmerail_proto::text::parse_time)]
    time: Duration,
}

pub fn run(args: Args, output: &mut Output) -> Result<(), Failure> {
    let Args { dir, drives, listen, backend, workers, keys, time } = args;
    let (directory, interrupted) = (dir.unwrap_or_else(std::env::temp_dir), signals::interruption()?);
    let report = Demo { directory, drives, listen, backend, workers, keys, time, interrupted }.run()?;
    output.report(&report, &report)
}
