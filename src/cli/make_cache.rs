use std::path::PathBuf;

use serde_json::json;

use super::output::{Failure, Output};
use nvmerail_node::config::Config;

/// Turn a stopped store into a cache, which may evict its values
#[derive(clap::Args)]
#[command(after_help = "Example:\n  nvmerail make-cache -c node/node.toml")]
pub struct Args {
    /// The node's config, with when_full = "evict"
    #[arg(long, short, value_name = "FILE")]
    config: PathBuf,
}

pub fn run(args: &Args, output: &mut Output) -> Result<(), Failure> {
    let config = Config::load(&args.config)?;
    nvmerail_node::make_cache(&config)?;
    let said = "The node is now a cache, and evicts values when it is nearly full.\n";
    output.report(&json!({ "when_full": config.when_full }), said)
}
