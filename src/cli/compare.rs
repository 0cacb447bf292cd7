use std::path::PathBuf;
use std::time::Duration;

use super::output::{Failure, Output};
use super::signals;
use super::workload::Workload;
use nvmerail_proto::config::Address;
use nvmerail_proto::os_error::writing;
use nvmerail_proto::text::count_in;
use nvmerail_tools::compare::{self, Comparison, NetworkOptions, Transport, Variation};

/// Find out which setting or backend is faster on this machine, and why. The node must be stopped
#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("arms").required(true),
    after_help = "\
Examples:
  nvmerail compare --ladder --out report
  nvmerail compare -c node.toml --vary backend=uring,spdk --size 4KiB,1MiB
  nvmerail compare -c node.toml --vary verify=crc,off --transport rdma --client 'ssh client-1'"
)]
pub struct Args {
    /// The node's config. Its stored values stay as they are [default: a temporary file]
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
    /// One arm for each value of backend, pages, fixed_buffers, fixed_files, iopoll, sqpoll, verify or
    /// workers. Repeat it for every combination. The same value twice is an A/A control
    #[arg(long, value_name = "SETTING=A,B,...", group = "arms")]
    vary: Vec<Variation>,
    /// Climb from plain READ on 4 KiB pages to SPDK, one step at a time
    #[arg(long, group = "arms")]
    ladder: bool,
    /// How often each arm runs [default: twice the number of arms and at least 6, which balances their order]
    #[arg(long, value_name = "N", value_parser = count_in::<usize>(2..=1000))]
    pairs: Option<usize>,
    /// How long to measure at each depth, after a short warm-up
    #[arg(long, default_value = "1s", value_parser = nvmerail_proto::text::parse_time)]
    time: Duration,
    #[command(flatten)]
    workload: Workload,
    /// Where to make the temporary file when there is no config; it must be on a disk
    #[arg(long, value_name = "SCRATCH")]
    dir: Option<PathBuf>,
    /// Also write the report there, as JSON, CSV and an HTML page
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// How the load reaches the node [default: local; with any of the flags below, the first listener's]
    #[arg(long, help_heading = "Over a network", ignore_case = true)]
    transport: Option<Transport>,
    /// Listen here instead of where the config says
    #[arg(long, value_name = "URL", help_heading = "Over a network")]
    listen: Option<Address>,
    /// Run the load through this shell command, such as 'ssh HOST'. That machine needs this release
    #[arg(long, value_name = "COMMAND", help_heading = "Over a network")]
    client: Option<String>,
    /// The client's threads, which share the depth and the NICs [default: 1]
    #[arg(long, value_name = "N", help_heading = "Over a network", value_parser = count_in::<usize>(1..=256))]
    threads: Option<usize>,
    /// The client's NICs, by address, interface or RDMA device
    #[arg(long = "nic", value_name = "NIC", help_heading = "Over a network", value_delimiter = ',')]
    nics: Vec<String>,
}

pub fn run(args: Args, output: &mut Output) -> Result<(), Failure> {
    let Args {
        config, vary, pairs, time, workload, dir, out, transport, listen, client, threads, nics, ..
    } = args;
    let unwritable = |cause| {
        Failure::io(format!("cannot write the report {}", writing(&cause, "name another folder with --out")))
    };
    if let Some(folder) = &out {
        // Now, and not after all the runs.
        std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder)).map_err(unwritable)?;
    }
    if config.is_some() && dir.is_some() {
        tracing::warn!("--dir is not used, since the config has its own drives");
    }
    let plan = workload.plan(time, signals::patient_interruption()?);
    let network = NetworkOptions { transport, listen, client, nics, threads };
    let (report, outcome) =
        Comparison { config, scratch: dir, variations: vary, pairs, plan, network }.run()?;
    if !report.is_empty() {
        let saved = out.map(|folder| report.save(&folder)).transpose();
        output.report(&report, &report)?;
        saved.map_err(unwritable)?.iter().flatten().for_each(|path| tracing::info!("wrote {path:?}"));
    }
    Ok(outcome?)
}

/// A node or a client that `compare` has started
#[derive(clap::Args)]
#[command(hide = true)]
pub struct AgentArgs {
    config: Option<PathBuf>,
}

pub fn run_agent(args: &AgentArgs) -> Result<(), Failure> {
    compare::agent::serve(args.config.as_deref()).map_err(Failure::io)
}
