use std::path::PathBuf;

use super::output::{Failure, Output};
use nvmerail_node::config::Config;
use nvmerail_tools::doctor;

/// Draw this machine's drives and NICs, and find what costs it bandwidth. It changes nothing
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  nvmerail doctor\n  sudo nvmerail doctor -c node.toml")]
pub struct Args {
    /// Judge the machine for this node [default: a shard on each NUMA node, with all that is there]
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub fn run(args: &Args, output: &mut Output) -> Result<(), Failure> {
    let report = doctor::examine(args.config.as_ref().map(Config::load).transpose()?.as_ref())?;
    output.report(&report, &report)?;
    Ok(report.outcome()?)
}
