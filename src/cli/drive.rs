use std::path::PathBuf;
use std::time::Duration;

use serde_json::json;

use super::moving::{self, Flags, Look};
use super::output::{Failure, Output};
use super::server::Server;
use nvmerail_client::{Client, NodeStatus, Options};
use nvmerail_device::DriveName;
use nvmerail_node as node;
use nvmerail_node::NodeError;
use nvmerail_node::config::Config;
use nvmerail_proto::text::Size;
use nvmerail_proto::wire::{Replacement, Resize, ResizePlan};

/// The node reads the whole new drive to see that it is blank.
const TIME_TO_READ_A_DRIVE: Duration = Duration::from_secs(86_400);

/// Look after a node's drives
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  nvmerail drive replace serial:S0NEW --accept-data-loss -c node.toml")]
pub enum Command {
    /// Give a shard one more drive, and move its share of the keys to it while the shard serves
    #[command(
        after_help = "Example, after adding the drive to `drives`:\n  nvmerail drive add serial:S0NEW -c node.toml"
    )]
    Add {
        /// The new drive, as the node's config lists it
        drive: DriveName,
        /// Erase the new drive, whatever it holds, and skip reading it to see that it is blank
        #[arg(long)]
        destroy: bool,
        #[command(flatten)]
        flags: Flags,
        #[command(flatten)]
        target: Target,
    },
    /// Move a drive's keys to the others while they all serve, and take it out of its shard
    #[command(after_help = "Example:\n  nvmerail drive remove serial:S0WORN -c node.toml")]
    Remove {
        /// The drive, as the node's config lists it, or one that is missing as "position N"
        drive: DriveName,
        /// If the drive has failed, agree that its keys are lost
        #[arg(long)]
        accept_data_loss: bool,
        #[command(flatten)]
        flags: Flags,
        #[command(flatten)]
        target: Target,
    },
    Replace(Replace),
}

/// Put an empty drive in the position of a failed one, while the others serve
#[derive(clap::Args)]
#[command(after_help = "\
Example, after changing the failed drive's name in `drives` to the new one's:
  nvmerail drive replace serial:S0NEW --accept-data-loss -c node.toml")]
pub struct Replace {
    /// The new drive, as the node's config lists it
    drive: DriveName,
    /// Agree that the failed drive's keys are lost unless another node has copies, and that it can never come back
    #[arg(long)]
    accept_data_loss: bool,
    /// The position to fill, as `status` shows it; needed only if several have failed
    #[arg(long, value_name = "N")]
    position: Option<u16>,
    /// Erase the new drive, whatever it holds, and skip reading it to see that it is blank
    #[arg(long)]
    destroy: bool,
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Args)]
pub struct Target {
    /// The node's config, in place of --server. The node may be running or stopped
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    server: Server,
}

/// A node that runs, or the config of one that does not.
enum Reached {
    Running(Box<Client>),
    Stopped(Box<Config>),
}

impl Target {
    fn reach(&self) -> Result<Reached, Failure> {
        let Some(config) = self.config.as_ref().map(Config::load).transpose()? else {
            return Ok(Reached::Running(self.server.connect()?.into()));
        };
        Ok(connect_to(&config)
            .map_or_else(|| Reached::Stopped(config.into()), |client| Reached::Running(client.into())))
    }
}

fn offline_failure(error: NodeError) -> Failure {
    match error.may_be_running() {
        true => Failure::io(format!("{error}. If its node is running, give --server in place of -c")),
        false => error.into(),
    }
}

pub fn run(command: &Command, output: &mut Output) -> Result<(), Failure> {
    match *command {
        Command::Add { ref drive, destroy, ref flags, ref target } => {
            resize(Resize { drive: drive.to_string(), destroy, ..Resize::default() }, flags, target, output)
        }
        Command::Remove { ref drive, accept_data_loss, ref flags, ref target } => {
            let order =
                Resize { drive: drive.to_string(), is_removal: true, accept_data_loss, ..Resize::default() };
            resize(order, flags, target, output)
        }
        Command::Replace(ref args) => replace(args, output),
    }
}

fn resize(order: Resize, flags: &Flags, target: &Target, output: &mut Output) -> Result<(), Failure> {
    let order = Resize { is_dry_run: flags.dry_run, drop: flags.drop, ..order };
    let waits = !flags.dry_run && !flags.no_wait;
    let plan = match target.reach()? {
        Reached::Running(mut client) => {
            let plan = client.resize(&order, TIME_TO_READ_A_DRIVE)?;
            let status = || client.status().map_err(|error| error.to_string());
            waits
                .then(|| {
                    wait(plan, "the keys go on moving, and `nvmerail status` shows how far they are", status)
                })
                .transpose()?;
            plan
        }
        Reached::Stopped(config) => {
            let (node, plan) = node::resize_offline(&config, &order).map_err(offline_failure)?;
            waits
                .then(|| wait(plan, "the keys go on moving once the node is started", || Ok(node.status())))
                .transpose()?;
            node.stop().map(|()| plan)?
        }
    };
    let (drive, position, bytes) = (&order.drive, plan.position, Size(plan.bytes_to_move));
    let text = match (waits, order.is_removal) {
        (true, true) => format!("drive {drive} has left its shard; take it out of `drives`\n"),
        (true, false) => format!("drive {drive} now holds position {position}, and its share of the keys\n"),
        (false, is_removal) => {
            let (verb, way) = (
                if flags.dry_run { "would move" } else { "will move" },
                if is_removal { "off" } else { "to" },
            );
            format!("about {bytes} {verb} {way} drive {drive}, at position {position}\n")
        }
    };
    output.report(&json!({ "drive": drive, "position": position, "bytes_to_move": plan.bytes_to_move, "dry_run": flags.dry_run }), text)
}

fn wait(
    plan: ResizePlan,
    goes_on: &str,
    mut status: impl FnMut() -> Result<NodeStatus, String>,
) -> Result<(), Failure> {
    let mut left = 0;
    moving::wait("moving keys", goes_on, || {
        match status().map(|node| node.shards.into_iter().nth(plan.shard).unwrap_or_default().moves) {
            Ok(moves) => {
                left = moves.slots_to_resize;
                Look {
                    slots_left: moves.is_resizing.then_some(left),
                    problems: Vec::from_iter(moves.stalled),
                }
            }
            Err(error) => Look { slots_left: Some(left), problems: vec![error] },
        }
    })
}

fn replace(args: &Replace, output: &mut Output) -> Result<(), Failure> {
    if !args.accept_data_loss {
        return Err(Failure::usage(
            "this gives up the failed drive for good, with every key that has no copy on another node; if it cannot be brought back, add --accept-data-loss",
        ));
    }
    let drive = args.drive.to_string();
    let order = Replacement { drive, position: args.position.map(usize::from), destroy: args.destroy };
    let position = match args.target.reach()? {
        Reached::Running(mut client) => client.replace_drive(&order, TIME_TO_READ_A_DRIVE)?,
        Reached::Stopped(config) => node::replace_offline(&config, &order).map_err(offline_failure)?,
    };
    let text = format!("drive {} now holds position {position}, and is empty\n", order.drive);
    output.report(&json!({ "drive": order.drive, "position": position }), text)
}

/// Another node may listen there and have drives of the same names, so it must be running this file.
pub fn connect_to(config: &Config) -> Option<Client> {
    let options = Options::new().single_connection().token(config.token().ok()?);
    let mut addresses =
        config.shards.iter().flat_map(|shard| &shard.listen).filter(|address| address.port() != 0);
    addresses.find_map(|address| {
        let mut client = Client::connect_with(&address.to_string(), options.clone()).ok()?;
        (client.status().ok()?.config_file? == config.file()?).then_some(client)
    })
}
