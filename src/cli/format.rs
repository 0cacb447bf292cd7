use std::path::{Path, PathBuf};

use serde_json::json;

use super::output::{Failure, Output};
use super::signals;
use nvmerail_device::DriveName;
use nvmerail_node::config::Config;
use nvmerail_node::{self as node, Formatted};
use nvmerail_proto::text::{Size, count};

/// Make an empty store on a config's drives. A drive that holds data is refused unless named
#[derive(clap::Args)]
#[command(after_help = "Example:\n  nvmerail format -c node.toml --destroy serial:S0EXAMPLE")]
pub struct Args {
    /// The node's config
    #[arg(long, short, value_name = "FILE")]
    config: PathBuf,
    /// Erase this drive, named as in the config, whatever it holds; may be repeated
    #[arg(long, value_name = "DRIVE")]
    destroy: Vec<DriveName>,
    /// Format only this shard, by its place in the config, from 0
    #[arg(long, value_name = "N")]
    shard: Option<usize>,
}

pub fn run(args: &Args, output: &mut Output) -> Result<(), Failure> {
    let mut config = Config::load(&args.config)?;
    if let Some(wanted) = args.shard {
        let shards = count(config.shards.len(), "shard");
        let missing = || {
            Failure::usage(format!("the node has no shard {wanted}; its config has {shards}, counted from 0"))
        };
        config.shards = vec![config.shards.get(wanted).ok_or_else(missing)?.clone()];
    }
    let directory = args.config.parent().unwrap_or(Path::new(""));
    // A path that leads nowhere from here is taken as the config would take it.
    let resolve = |drive: &DriveName| match drive {
        DriveName::Path(path) if !path.exists() => DriveName::Path(directory.join(path)),
        other => other.clone(),
    };
    let destroy: Vec<_> = args.destroy.iter().map(resolve).collect();
    let drives = node::format_unless(&config, &destroy, &*signals::interruption()?)?;
    output.report(&json!({ "drives": drives }), table(&drives))
}

pub fn table(drives: &[Formatted]) -> String {
    let line = |drive: &Formatted| {
        format!(
            "formatted {}: {} for up to {} keys\n",
            drive.name,
            Size(drive.capacity_bytes),
            drive.max_keys
        )
    };
    let ram = Size(drives.iter().map(|drive| drive.index_bytes).sum());
    format!(
        "{}A full index needs up to {ram} of RAM, plus the keys' own bytes.\n",
        drives.iter().map(line).collect::<String>()
    )
}
