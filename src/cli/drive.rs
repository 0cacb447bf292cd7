use std::path::PathBuf;
use std::time::Duration;

use serde_json::json;

use super::output::{Failure, Output};
use super::server::Server;
use nvmerail_client::{Client, Options};
use nvmerail_device::DriveName;
use nvmerail_node as node;
use nvmerail_node::config::Config;
use nvmerail_proto::wire::Replacement;

/// The node reads the whole new drive to see that it is blank.
const TIME_TO_READ_A_DRIVE: Duration = Duration::from_secs(86_400);

/// Look after a node's drives
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  nvmerail drive replace serial:S0NEW --accept-data-loss -c node.toml")]
pub enum Command {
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
    /// Agree that the failed drive's keys are lost, and that it can never come back
    #[arg(long)]
    accept_data_loss: bool,
    /// The position to fill, as `status` shows it; needed only if several have failed
    #[arg(long, value_name = "N")]
    position: Option<u16>,
    /// Erase the new drive, whatever it holds, and skip reading it to see that it is blank
    #[arg(long)]
    destroy: bool,
    /// The node's config, in place of --server. The node may be running or stopped
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    server: Server,
}

pub fn run(Command::Replace(args): &Command, output: &mut Output) -> Result<(), Failure> {
    if !args.accept_data_loss {
        return Err(Failure::usage(
            "this gives up every key of the failed drive for good; if it cannot be brought back, add --accept-data-loss",
        ));
    }
    let drive = args.drive.to_string();
    let order = Replacement { drive, position: args.position.map(usize::from), destroy: args.destroy };
    let ask = |mut client: Client| client.replace_drive(&order, TIME_TO_READ_A_DRIVE);
    let position = match args.config.as_ref().map(Config::load).transpose()? {
        None => ask(args.server.connect()?)?,
        Some(config) => match connect_to(&config) {
            Some(client) => ask(client)?,
            None => node::replace_offline(&config, &order).map_err(|error| match error.may_be_running() {
                true => Failure::io(format!("{error}. If its node is running, give --server in place of -c")),
                false => error.into(),
            })?,
        },
    };
    let text = format!("drive {} now holds position {position}, and is empty\n", order.drive);
    output.report(&json!({ "drive": order.drive, "position": position }), text)
}

/// Another node may listen there and have drives of the same names, so it must be running this file.
fn connect_to(config: &Config) -> Option<Client> {
    let options = Options::new().single_connection().token(config.token().ok()?);
    let mut addresses =
        config.shards.iter().flat_map(|shard| &shard.listen).filter(|address| address.port() != 0);
    addresses.find_map(|address| {
        let mut client = Client::connect_with(&address.to_string(), options.clone()).ok()?;
        (client.status().ok()?.config_file? == config.file()?).then_some(client)
    })
}
