use std::path::PathBuf;
use std::time::Duration;

use super::output::{Failure, Output};
use super::signals;
use nvmerail_node::config::Config;
use nvmerail_tools::ToolError;
use nvmerail_tools::host::{self, HostError, Report};

/// Prepare this machine for a node, or put it back
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  sudo nvmerail host setup -c node.toml --dry-run")]
pub enum Command {
    /// Reserve a config's hugepages, and bind its drives to the driver that its backend needs
    #[command(after_help = "Example:\n  sudo nvmerail host setup -c node.toml")]
    Setup {
        /// The node's config
        #[arg(long, short, value_name = "FILE")]
        config: PathBuf,
        /// Give drives that are not there yet this long to appear, as during a boot
        #[arg(long, value_name = "TIME", value_parser = nvmerail_proto::text::parse_time)]
        wait: Option<Duration>,
        /// Only say what would change
        #[arg(long)]
        dry_run: bool,
    },
    /// Undo all that `host setup` has done since the boot
    #[command(after_help = "Example:\n  sudo nvmerail host reset")]
    Reset {
        /// Only say what would change
        #[arg(long)]
        dry_run: bool,
    },
}

pub fn run(command: &Command, output: &mut Output) -> Result<(), Failure> {
    // So that Ctrl-C cannot leave a drive between two drivers.
    let interrupted = signals::interruption()?;
    let mut report = Report::default();
    let outcome = match command {
        Command::Setup { config, wait, dry_run } => {
            let config = Config::load(config)?;
            wait.iter().for_each(|limit| host::await_drives(&config, *limit, &interrupted));
            if interrupted.load(std::sync::atomic::Ordering::Relaxed) {
                return Err(ToolError::Interrupted.into());
            }
            host::setup(&config, *dry_run, &mut report)
        }
        Command::Reset { dry_run } => host::reset(*dry_run, &mut report),
    };
    if outcome.is_ok() || !report.is_empty() {
        output.report(&report, &report)?;
    }
    outcome.map_err(|error| match error {
        HostError::Node(error) => error.into(),
        other => ToolError::failed(other).into(),
    })
}
