use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use rustix::process::{Pid, Signal, kill_process};

use super::drive::connect_to;
use super::output::{Failure, Output};
use super::status::describe_secrets;
use nvmerail_node::config::Config;

const PATIENCE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(200);

/// Have a running node read its tokens and passwords again, and wait until it has. `systemctl reload` runs this
#[derive(clap::Args)]
#[command(after_help = "Example:\n  nvmerail reload -c node/node.toml 4242")]
pub struct Args {
    /// The node's config
    #[arg(long, short, value_name = "FILE")]
    config: PathBuf,
    /// The id of the node's process
    #[arg(value_parser = clap::value_parser!(i32).range(1..))]
    pid: i32,
}

pub fn run(args: &Args, output: &mut Output) -> Result<(), Failure> {
    let (config, pid) = (Config::load(&args.config)?, args.pid);
    let process = Pid::from_raw(pid).filter(|_| takes_the_signal(pid)).ok_or_else(|| {
        Failure::usage(format!(
            "process {pid} is no node that can reload; check the id, or restart a node of an earlier release"
        ))
    })?;
    let (sent_at, deadline) =
        (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), Instant::now() + PATIENCE);
    kill_process(process, Signal::USR1).map_err(|cause| {
        Failure::io(format!("cannot signal process {pid} ({cause}); run this as the node's user"))
    })?;
    // Only now, so that the node's status and its alert show a bad file too.
    config.read_secrets()?;
    while Instant::now() < deadline {
        std::thread::sleep(POLL);
        let secrets =
            connect_to(&config).map(|mut client| client.status()).transpose()?.map(|status| status.secrets);
        if let Some(secrets) = secrets.filter(|secrets| u128::from(secrets.read_at_ms) >= sent_at.as_millis())
        {
            secrets.error.as_ref().map_or(Ok(()), |error| {
                Err(Failure::io(format!("the node has kept its secrets: {error}")))
            })?;
            return output.report(&secrets, format!("the node takes {}\n", describe_secrets(&secrets)));
        }
    }
    Err(Failure::io(format!(
        "no node of this config has confirmed the reload within {PATIENCE:?}; see its log. It needs a tcp:// or rdma:// address with a fixed port for that"
    )))
}

/// The signal would end any other process.
fn takes_the_signal(pid: i32) -> bool {
    let read = |file| std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let caught = read("status")
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigCgt:")?.trim(), 16).ok());
    caught.is_some_and(|mask| mask >> (libc::SIGUSR1 - 1) & 1 == 1)
        && read("cmdline").split('\0').any(|word| word == "serve")
}
