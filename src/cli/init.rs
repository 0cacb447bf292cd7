use std::path::PathBuf;

use serde_json::json;

use super::output::{Failure, Output};
use super::signals;
use nvmerail_node::Scaffold;
use nvmerail_proto::config::{Address, WhenFull};
use nvmerail_proto::text::{count, one_line, parse_count, parse_size, shell_word};
use nvmerail_tools::discover::{self, DiscoverOptions};

/// Write DIR/node.toml: for new drive files beside it, or for this machine's NVMe drives and NICs
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  nvmerail init node --drives 4 --size 512MiB --workers 2\n  sudo nvmerail init /etc/nvmerail --discover"
)]
pub struct Args {
    /// The folder for the node. Nothing in it is overwritten
    dir: PathBuf,
    /// Propose a shard for each NUMA node, from the free drives and the NICs. It formats nothing
    #[arg(long, conflicts_with_all = ["shards", "drives", "size", "listen"])]
    discover: bool,
    /// With --discover, also take drives that hold data but are not in use
    #[arg(long, requires = "discover")]
    with_data: bool,
    /// The number of shards. Each listens on the ports after those of the one before
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = parse_count::<usize>)]
    shards: usize,
    /// The number of drive files in each shard
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = parse_count::<usize>)]
    drives: usize,
    /// The size of each
    #[arg(long, default_value = "1GiB", value_parser = parse_size)]
    size: u64,
    /// The number of workers in each shard [default: 1; with --discover, by its drives and cores]
    #[arg(long, value_name = "N", value_parser = parse_count::<usize>)]
    workers: Option<usize>,
    /// Where to listen; may be repeated. An address beyond loopback gets the node a token, or a Redis password
    #[arg(long, value_name = "URL", default_value = "tcp://127.0.0.1:7400")]
    listen: Vec<Address>,
    /// The keys to make room for on each drive
    #[arg(long, value_name = "N", value_parser = parse_count::<u64>)]
    max_keys: Option<u64>,
    /// refuse, or evict to make the node a cache
    #[arg(long, value_name = "POLICY", default_value = "refuse")]
    when_full: WhenFull,
    /// Have the node join the cluster in this etcd when it starts; may be a list
    #[arg(long, value_name = "URL", value_delimiter = ',', requires = "node", conflicts_with = "discover")]
    etcd: Vec<String>,
    /// The node's name in that cluster
    #[arg(long, value_name = "NAME", requires = "etcd")]
    node: Option<String>,
    /// The cluster's name, if `cluster init` was given one
    #[arg(long, value_name = "NAME", requires = "etcd")]
    name: Option<String>,
}

pub fn run(args: Args, output: &mut Output) -> Result<(), Failure> {
    if args.discover {
        return propose(&args, output);
    }
    let scaffold = Scaffold::new()
        .shards(args.shards)
        .drives(args.drives)
        .drive_size(args.size)
        .workers(args.workers.unwrap_or(1))
        .when_full(args.when_full)
        .listen(args.listen);
    let scaffold = args
        .node
        .iter()
        .fold(scaffold, |scaffold, node| scaffold.cluster(&args.etcd, args.name.as_deref(), node));
    let (config, drives) = args
        .max_keys
        .into_iter()
        .fold(scaffold, Scaffold::max_keys)
        .create_and_report(&args.dir, &*signals::interruption()?)?;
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

fn propose(args: &Args, output: &mut Output) -> Result<(), Failure> {
    let Args { with_data, workers, max_keys, when_full, .. } = *args;
    let proposal = discover::propose(&DiscoverOptions {
        takes_drives_with_data: with_data,
        workers,
        max_keys,
        when_full,
    })?;
    let [config, token] =
        discover::save(&proposal, &args.dir)?.map(|path| path.to_string_lossy().into_owned());
    let mut lines = vec![format!("backend {}", proposal.backend)];
    for (number, shard) in proposal.shards.iter().enumerate() {
        let place = shard.numa_node.map_or_else(String::new, |node| format!(" on NUMA node {node}"));
        lines.push(format!("shard {number}{place}: {}", count(shard.workers, "worker")));
        lines.extend(shard.listen.iter().map(|address| format!("  listen {address}")));
        lines.extend(shard.drives.iter().map(|drive| format!("  drive  {drive}")));
    }
    lines.extend(proposal.notes.iter().map(|note| format!("note: {note}")));
    let word = shell_word(&config);
    lines.extend([
        format!("Clients need the new token: --token-file {}", shell_word(&token)),
        format!("Nothing was formatted. Look {word} over, and then run:"),
        format!("  nvmerail host setup -c {word}"),
        format!("  nvmerail format -c {word}"),
    ]);
    let mut report = json!(proposal);
    (report["config"], report["token_file"]) = (json!(config), json!(token));
    output.report(&report, lines.iter().map(|line| one_line(line) + "\n").collect::<String>())
}
