use std::io;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::output::{Failure, Output};
use nvmerail_node::config::Config;
use nvmerail_proto::config::{Address, ClusterMap};
use nvmerail_proto::os_error::writing;
use nvmerail_proto::text::count;
use nvmerail_sys::host::files;

/// Write a cluster map that splits the slots evenly among the shards of several nodes
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  nvmerail map a/node.toml b/node.toml --out cluster.toml
  nvmerail map a=rdma://192.0.2.1,tcp://192.0.2.1 a=rdma://192.0.2.17 b=rdma://192.0.2.2

Then copy the file to every node, and name it in each config:
  [cluster]
  map = \"cluster.toml\"")]
pub struct Args {
    /// A node's config file, or one shard as NODE=URL[,URL]...
    #[arg(required = true, value_name = "CONFIG|NODE=URL")]
    members: Vec<String>,
    /// The file to write, which must not exist [default: standard output]
    #[arg(long, short, value_name = "FILE")]
    out: Option<PathBuf>,
}

type Shards = Vec<(String, Vec<Address>)>;

pub fn run(args: &Args, output: &mut Output) -> Result<(), Failure> {
    let mut shards = Shards::new();
    for (place, member) in args.members.iter().enumerate() {
        let more = match member
            .split_once('=')
            .filter(|(_, urls)| urls.contains(':') && !Path::new(member).exists())
        {
            Some((node, urls)) => {
                let addresses = urls.split(',').map(str::parse).collect::<Result<_, _>>();
                vec![(node.to_owned(), addresses.map_err(Failure::usage)?)]
            }
            None if member.contains("://") => {
                return Err(Failure::usage(format!("{member:?} has no node's name; write NAME={member}")));
            }
            None => shards_in(Path::new(member), place, &shards)?,
        };
        shards.extend(more);
    }
    let map = ClusterMap::balanced(shards)?;
    let out = args.out.as_deref().filter(|path| *path != Path::new("-"));
    let report = json!({ "file": out.map(|path| path.to_string_lossy()), "shards": map.shards() });
    let Some(path) = out else { return output.report(&report, &map) };
    files::create_text(path, &map.to_string()).map_err(|cause| match cause.kind() {
        io::ErrorKind::AlreadyExists => Failure::io(format!(
            "{path:?} exists already, so nothing was written; stored keys may depend on it, so choose another name"
        )),
        _ => Failure::io(format!("cannot write {path:?} {}", writing(&cause, "check the folder and its permissions"))),
    })?;
    let (shards, nodes) = (count(map.shards().len(), "shard"), map.nodes().join(", "));
    let text = format!(
        "wrote {path:?}: {shards} on {nodes}\nGive every node a copy, and name it in `cluster.map`.\n"
    );
    output.report(&report, text)
}

/// A node with no `cluster.node` is named by its place, and finds itself by its addresses.
fn shards_in(path: &Path, place: usize, earlier: &Shards) -> Result<Shards, Failure> {
    let config = Config::load(path)?;
    let name = config.cluster.node.unwrap_or_else(|| format!("node-{}", place + 1));
    if earlier.iter().any(|(other, _)| *other == name) {
        return Err(Failure::usage(format!("{path:?} is a second node {name:?}; change its `cluster.node`")));
    }
    let shard = |listen: Vec<Address>| {
        let (loopback, public): (Vec<_>, Vec<_>) = listen.into_iter().partition(Address::is_loopback);
        let addresses = if public.is_empty() { loopback } else { public };
        match addresses.iter().find(|address| address.is_wildcard() || address.port() == 0) {
            None => Ok((name.clone(), addresses)),
            Some(vague) => Err(Failure::usage(format!(
                "{path:?} listens on {vague}, which tells clients nothing; give its shards as {name}=URL instead"
            ))),
        }
    };
    config.shards.into_iter().map(|own| shard(own.listen)).collect()
}
