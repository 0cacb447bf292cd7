use std::path::PathBuf;

use serde_json::json;

use super::output::{Failure, Output};
use crate::config::{Address, WhenFull};
use crate::node::Scaffold;
use crate::text::{one_line, parse_size, shell_word};

/// Write DIR/node.toml, and make and format drive files beside it
#[derive(clap::Args)]
#[command(after_help = "Example:\n  nvmerail init node --drives 4 --size 512MiB --workers 2")]
pub struct Args {
    /// The folder for the node. Nothing in it is overwritten
    dir: PathBuf,
    /// The number of shards. Each listens on the ports after those of the one before
    #[arg(long, value_name = "N", default_value_t = 1)]
    shards: usize,
    /// The number of drive files in each shard
    #[arg(long, value_name = "N", default_value_t = 2)]
    drives: usize,
    /// The size of each
    #[arg(long, default_value = "1GiB", value_parser = parse_size)]
    size: u64,
    /// The number of workers in each shard
    #[arg(long, value_name = "N", default_value_t = 1)]
    workers: usize,
    /// Where to listen; may be repeated. An address beyond loopback gets the node a token, or a Redis password
    #[arg(long, value_name = "URL", default_value = "tcp://127.0.0.1:7400")]
    listen: Vec<Address>,
    /// The keys to make room for on each drive
    #[arg(long, value_name = "N")]
    max_keys: Option<u64>,
    /// refuse, or evict to make the node a cache
    #[arg(long, value_name = "POLICY", default_value = "refuse")]
    when_full: WhenFull,
}

pub fn run(args: Args, output: &mut Output) -> Result<(), Failure> {
    let scaffold = Scaffold::new()
        .shards(args.shards)
        .drives(args.drives)
        .drive_size(args.size)
        .workers(args.workers)
        .when_full(args.when_full)
        .listen(args.listen);
    let (config, drives) = args
        .max_keys
        .into_iter()
        .fold(scaffold, Scaffold::max_keys)
        .create_and_report(&args.dir, &*super::interruption()?)?;
    let path = Scaffold::config_path(&args.dir).to_string_lossy().into_owned();
    let [token_file, password_file] = [config.token_file, config.redis.password_file]
        .map(|file| file.map(|path| path.to_string_lossy().into_owned()));
    let word = |path: &str| shell_word(&one_line(path));
    let mut text = super::format::table(&drives);
    if let Some(token_file) = &token_file {
        text += &format!("\nClients need the new token: --token-file {}", word(token_file));
    }
    if let Some(password_file) = &password_file {
        text += &format!("\nRedis clients need the new password, which is in {}", word(password_file));
    }
    text += &format!("\nStart the node with: nvmerail serve -c {}\n", word(&path));
    output.report(&json!({ "config": path, "token_file": token_file, "redis_password_file": password_file, "drives": drives }), text)
}
