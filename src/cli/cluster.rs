use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde_json::json;

use super::cluster_status::{self, MoveTable};
use super::moving::{self, Flags, Look};
use super::output::{Failure, Output};
use super::server::Connection;
use nvmerail_client::Client;
use nvmerail_node::cluster::{ClusterError, ClusterState, Etcd, Goal, MAX_REPLICAS};
use nvmerail_node::config::{ClusterConfig, Config};
use nvmerail_proto::config::{Address, ClusterMap};
use nvmerail_proto::text::count;
use nvmerail_tools::cluster::{Operator, Survey};

/// A node that takes longer to report counts as down.
const NODE_TIMEOUT: Duration = Duration::from_secs(5);
/// How often the nodes are asked while slots move, and how long they get to hear of the last map.
const SURVEY_INTERVAL: Duration = Duration::from_secs(2);

/// Make a cluster, look at it, and move its slots
#[derive(clap::Args)]
#[command(after_help = "\
Example:
  nvmerail cluster init --etcd http://192.0.2.7:2379
  nvmerail init a --etcd http://192.0.2.7:2379 --node a --listen tcp://192.0.2.1:7400
  nvmerail serve -c a/node.toml &
  nvmerail cluster rebalance -c a/node.toml")]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Put a new cluster's map into etcd. Nodes then join it as they start
    #[command(after_help = "Example:\n  nvmerail cluster init --etcd http://192.0.2.7:2379 --name training")]
    Init {
        /// Take the nodes and their slots from the `cluster.map` file of an earlier release
        #[arg(long, value_name = "FILE")]
        from: Option<PathBuf>,
        /// How many copies of each key to keep, each on another node
        #[arg(long, value_name = "N", default_value_t = 1, value_parser = replica_count())]
        replicas: usize,
        #[command(flatten)]
        target: Target,
    },
    /// Show the shards, their slots, missing copies and the moves
    #[command(after_help = "Example:\n  nvmerail cluster status -c node.toml")]
    Status(Target),
    /// Give every shard its share of the slots, by capacity, and move their keys
    #[command(after_help = "Example:\n  nvmerail cluster rebalance -c node.toml --dry-run")]
    Rebalance {
        /// Give slots to this node again, although it has been drained
        #[arg(long, value_name = "NODE")]
        undrain: Vec<String>,
        #[command(flatten)]
        flags: Flags,
        #[command(flatten)]
        target: Target,
    },
    /// Move all of a node's slots to the others, and give it none from now on
    #[command(after_help = "Example:\n  nvmerail cluster drain store-4 -c node.toml")]
    Drain {
        /// Its name
        node: String,
        #[command(flatten)]
        flags: Flags,
        #[command(flatten)]
        target: Target,
    },
    /// Take a node that has been drained, or is gone for good, out of the map
    #[command(after_help = "Example:\n  nvmerail cluster remove store-4 -c node.toml")]
    Remove {
        /// Its name
        node: String,
        /// Agree that the keys which it still has are lost. Their slots go to the others, empty
        #[arg(long)]
        accept_data_loss: bool,
        #[command(flatten)]
        flags: Flags,
        #[command(flatten)]
        target: Target,
    },
    /// Change how many copies of each key the cluster keeps
    #[command(after_help = "Example:\n  nvmerail cluster replicas 2 -c node.toml")]
    Replicas {
        /// All copies, from 1 to 3
        #[arg(value_name = "N", value_parser = replica_count())]
        count: usize,
        #[command(flatten)]
        flags: Flags,
        #[command(flatten)]
        target: Target,
    },
    /// Give up the keys of a node's lost drives, so that it serves its other keys again
    ///
    /// Outdated copies of those keys on other nodes are erased too, since they may have missed a write or a delete.
    #[command(after_help = "Example:\n  nvmerail cluster accept-loss store-4 -c node.toml")]
    AcceptLoss {
        /// Its name
        node: String,
        #[command(flatten)]
        target: Target,
    },
    /// Put the nodes' newest map back into an etcd that has lost it
    #[command(
        after_help = "Example:\n  nvmerail cluster restore --etcd http://192.0.2.7:2379 --server tcp://192.0.2.1:7400"
    )]
    Restore {
        /// Any node that runs [default: that of the config]
        #[arg(long, short, value_name = "URL")]
        server: Option<Address>,
        /// Go on without nodes that do not answer. Any keys that had just moved to them are lost
        #[arg(long)]
        accept_data_loss: bool,
        #[command(flatten)]
        target: Target,
    },
}

fn replica_count() -> clap::builder::RangedU64ValueParser<usize> {
    clap::builder::RangedU64ValueParser::new().range(1..=MAX_REPLICAS as u64)
}

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
struct Target {
    /// A member's config, which says where etcd is, and has the token
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The etcd that holds the map; may be a list [default: that of the config, or else $NVMERAIL_ETCD]
    #[arg(long, value_name = "URL", value_delimiter = ',')]
    etcd: Vec<String>,
    /// The cluster's name in etcd [default: default]
    #[arg(long, value_name = "NAME")]
    name: Option<String>,
    /// The certificates that etcd's must chain to
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// The certificate to show to etcd
    #[arg(long, value_name = "FILE")]
    cert_file: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// The user to log in to etcd as
    #[arg(long, value_name = "USER")]
    user: Option<String>,
    /// The file with that user's password
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
    #[command(flatten)]
    connection: Connection,
}

impl Target {
    /// Flags go before the config.
    fn operator(&self) -> Result<Operator, Failure> {
        let config = self.config.as_ref().map(Config::load).transpose()?;
        let mut cluster =
            config.as_ref().map_or_else(ClusterConfig::default, |config| config.cluster.clone());
        cluster.etcd = if self.etcd.is_empty() { cluster.etcd } else { self.etcd.clone() };
        if let (None, true, Ok(urls)) = (&config, cluster.etcd.is_empty(), std::env::var("NVMERAIL_ETCD")) {
            cluster.etcd = urls.split(',').map(str::to_owned).collect();
        }
        if cluster.etcd.is_empty() {
            return Err(Failure::usage(
                "nothing says where etcd is; give --etcd URL, or -c and the config of a member",
            ));
        }
        cluster.name = self.name.clone().unwrap_or(cluster.name);
        (cluster.ca_file, cluster.user) =
            (self.ca_file.clone().or(cluster.ca_file), self.user.clone().or(cluster.user));
        (cluster.cert_file, cluster.key_file) =
            (self.cert_file.clone().or(cluster.cert_file), self.key_file.clone().or(cluster.key_file));
        cluster.password_file = self.password_file.clone().or(cluster.password_file);
        let mut options = self.connection.options()?.timeout(self.connection.timeout.min(NODE_TIMEOUT));
        if let (Some(config), None) = (&config, &self.connection.token_file) {
            options = options.token(config.token()?);
        }
        Ok(Operator { etcd: Etcd::new(&cluster)?, name: cluster.name, options })
    }

    fn own_address(&self) -> Result<Option<Address>, Failure> {
        let config = self.config.as_ref().map(Config::load).transpose()?;
        Ok(config
            .and_then(|config| config.shards[0].listen.iter().find(|address| address.is_native()).cloned()))
    }
}

pub fn run(args: &Args, output: &mut Output) -> Result<(), Failure> {
    match &args.command {
        Command::Init { from, replicas, target } => {
            let from = from.as_ref().map(ClusterMap::load).transpose()?;
            let map = target.operator()?.init(*replicas, from.as_ref())?;
            let next = match &from {
                Some(from) => format!(
                    "Give nodes {} their `cluster.etcd` and `cluster.node`, and start them.",
                    from.nodes().join(", ")
                ),
                None => "Start its nodes, and then run `nvmerail cluster rebalance`.".to_owned(),
            };
            output.report(
                &json!({ "name": map.name, "identity": map.identity }),
                format!("made the cluster {}\n{next}\n", map.name),
            )
        }
        Command::Status(target) => cluster_status::report(&target.operator()?.survey()?, output),
        Command::Rebalance { undrain, flags, target } => {
            let change = |map: &mut ClusterState, _: &Survey| {
                undrain.iter().try_for_each(|node| set_draining(map, node, false))
            };
            move_slots(target, Goal::Balance, flags, change, output).map(drop)
        }
        Command::Drain { node, flags, target } => {
            let done =
                move_slots(target, Goal::Drain, flags, |map, _| set_draining(map, node, true), output)?;
            match done.map_or(0, |map| {
                map.members()
                    .filter(|(_, shard)| shard.node == *node)
                    .map(|(number, _)| map.held_by(number).len())
                    .sum()
            }) {
                0 => Ok(()),
                left => Err(Failure::io(format!(
                    "node {node} still has {}, since one of its shards is degraded or a later plan has replaced this one; see `nvmerail cluster status`",
                    count(left, "slot")
                ))),
            }
        }
        Command::Remove { node, accept_data_loss, flags, target } => {
            let change = |map: &mut ClusterState, survey: &Survey| {
                let serves_keys = |number: &usize| {
                    let report = survey.shards.get(number).and_then(|shard| shard.as_ref().ok());
                    !map.held_by(*number).is_empty()
                        && report.is_some_and(|shard| {
                            shard.error.is_none() && shard.drives.iter().any(|drive| drive.error.is_none())
                        })
                };
                if *accept_data_loss && map.find(node)?.iter().any(serves_keys) {
                    let problem = format!(
                        "node {node} still serves keys, so nothing was changed; give up any failed drive with `nvmerail drive remove --accept-data-loss`, and run `nvmerail cluster drain {node}`"
                    );
                    return Err(ClusterError::Refused(problem));
                }
                map.remove(node, *accept_data_loss)
            };
            move_slots(target, Goal::Assign, flags, change, output)?;
            tracing::info!("node {node} {} out of the map", if flags.dry_run { "would be" } else { "is" });
            Ok(())
        }
        Command::Replicas { count, flags, target } => {
            let change = |map: &mut ClusterState, _: &Survey| {
                map.replicas = *count;
                Ok(())
            };
            move_slots(target, Goal::Replicate, flags, change, output).map(drop)
        }
        Command::AcceptLoss { node, target } => {
            let map = target.operator()?.accept_loss(node)?;
            let text = format!(
                "node {node} serves its slots again, without the keys of its lost drives; any outdated copies of those are erased\n"
            );
            output.report(&json!({ "name": map.name, "epoch": map.epoch }), text)
        }
        Command::Restore { server, accept_data_loss, target } => {
            let mut operator = target.operator()?;
            let server = server
                .clone()
                .or(target.own_address()?)
                .ok_or_else(|| Failure::usage("name a node that runs, with --server URL"))?;
            let mut seed =
                Client::connect_with(&server.to_string(), operator.options.clone().single_connection())?;
            let map = operator.restore(&mut seed, *accept_data_loss)?;
            output.report(
                &json!({ "name": map.name, "epoch": map.epoch }),
                format!("restored the map of {}, as epoch {}\n", map.name, map.epoch),
            )
        }
    }
}

fn set_draining(map: &mut ClusterState, node: &str, is_draining: bool) -> Result<(), ClusterError> {
    map.find(node)
        .map(|numbers| numbers.into_iter().for_each(|number| map.shards[number].is_draining = is_draining))
}

/// Returns the map at the end of the moves, if it has waited for that.
fn move_slots(
    target: &Target,
    goal: Goal,
    flags: &Flags,
    change: impl Fn(&mut ClusterState, &Survey) -> Result<(), ClusterError>,
    output: &mut Output,
) -> Result<Option<ClusterState>, Failure> {
    let mut operator = target.operator()?;
    let planned = operator.change((goal, flags.drop), flags.dry_run, change)?;
    let (moves, waits) = (planned.moves(), !flags.dry_run && !flags.no_wait);
    let text = match (planned.map.unsettled().len(), planned.map.short().len()) {
        _ if !moves.is_empty() => MoveTable(&moves).to_string(),
        (0, 0) => "no slot has to move\n".to_owned(),
        (0, short) => {
            format!("too few copies of {}; the nodes rebuild those by themselves\n", count(short, "slot"))
        }
        (changing, _) => format!(
            "no key has to be copied; dropping a copy or changing the primary of {}\n",
            count(changing, "slot")
        ),
    };
    output.report(&json!({ "moves": moves, "dry_run": flags.dry_run }), text)?;
    if !waits || planned.map.unsettled().is_empty() {
        return Ok(waits.then_some(planned.map));
    }
    let plan_of = |map: &ClusterState| {
        map.members()
            .map(|(number, _)| map.slots_where(|group| group.planned.contains(&number)))
            .collect::<Vec<_>>()
    };
    let plan = plan_of(&planned.map);
    let (mut last, mut surveyed_at, mut ended_at) = (planned, Instant::now(), None);
    moving::wait(
        "moving slots",
        "the slots go on moving, and `nvmerail cluster status` shows how far they are",
        || {
            let mut problems = Vec::new();
            match operator.etcd.read() {
                Ok((map, _)) => last.map = map,
                Err(error) => problems.push(error.to_string()),
            }
            let has_ended = last.map.unsettled().is_empty();
            if has_ended || surveyed_at.elapsed() >= SURVEY_INTERVAL {
                last.shards = Survey::of(last.map.clone(), &operator.options)
                    .map(|survey| survey.shards)
                    .unwrap_or_default();
                surveyed_at = Instant::now();
            }
            problems.extend(cluster_status::problems(&last));
            // A node that has not heard of the end would still send clients to one that may be stopped next.
            let is_behind = last
                .shards
                .values()
                .flatten()
                .filter_map(|shard| shard.member.as_ref())
                .any(|member| member.epoch < last.map.epoch);
            let is_over = has_ended
                && (!is_behind || ended_at.get_or_insert_with(Instant::now).elapsed() >= SURVEY_INTERVAL);
            Look { slots_left: (!is_over).then(|| last.map.unsettled().len() as u64), problems }
        },
    )?;
    if plan_of(&last.map)
        .iter()
        .filter(|slots| !slots.is_empty())
        .ne(plan.iter().filter(|slots| !slots.is_empty()))
    {
        tracing::warn!(
            "a later plan has replaced this one; `nvmerail cluster status` shows where the slots are"
        );
    }
    Ok(Some(last.map))
}
