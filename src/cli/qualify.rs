use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use serde_json::{Value, json};

use super::output::{Failure, Output};
use super::server::Connection;
use super::signals;
use nvmerail_device::DriveName;
use nvmerail_node::config::{Config, ShardConfig};
use nvmerail_proto::config::{Address, Backend, Pages};
use nvmerail_proto::limits::{MAX_DRIVES, MAX_WORKERS};
use nvmerail_proto::text::count_in;
use nvmerail_tools::qualify::{Baseline, Destination, Mode, Outcome, Profile, Qualification, Server};

#[derive(Clone, Copy, clap::ValueEnum)]
enum PowerCut {
    /// Write and flush until the power is pulled
    Write,
    /// Afterwards, read back all that was acknowledged
    Verify,
}

/// Decide whether to accept drives, NICs or a server, with a report for the vendor
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  nvmerail qualify /dev/nvme1n1
  nvmerail qualify --profile full --print-profile >model.toml
  nvmerail qualify serial:S1 serial:S2 --profile model.toml --destroy S1 --destroy S2 --out report
  nvmerail qualify --server rdma://192.0.2.1:7400
  nvmerail qualify serial:S1 --destroy S1 --power-cut write --log /mnt/elsewhere/acks

Exit status: 0 only if the verdict is pass.")]
pub struct Args {
    /// A block device, a file, pci:ADDRESS, serial:NUMBER or nvme+tcp://IP:PORT/NQN
    #[arg(value_name = "DRIVE", required_unless_present_any = ["server", "print_profile"])]
    drives: Vec<DriveName>,
    /// quick, which only reads; full, which erases; or a file with a data sheet's limits
    #[arg(long, value_name = "quick|full|FILE", default_value = "quick")]
    profile: PathBuf,
    /// Allow erasing this drive or namespace; may be repeated
    #[arg(long, value_name = "SERIAL-OR-PATH")]
    destroy: Vec<String>,
    /// Where to keep the report, as JSON, HTML, OCP lines and CSV [default: ./qualify-DATE-TIME]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Compare with this report.json of an earlier run
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// Only print the plan and its likely duration
    #[arg(long)]
    dry_run: bool,
    /// Only print the profile, to make your own from
    #[arg(long)]
    print_profile: bool,
    /// spdk, uring, passthru or sync. NVMe drives are moved to its driver, and back afterwards
    #[arg(long, default_value = "auto")]
    backend: Backend,
    /// The pages of the workers' memory: 1g, 2m, thp or 4k
    #[arg(long, default_value = "auto")]
    pages: Pages,
    /// The most workers to add [default: one for each CPU]
    #[arg(long, value_name = "N", value_parser = count_in::<usize>(1..=MAX_WORKERS as u64))]
    workers: Option<usize>,
    /// Run one step of the power-cut check instead of a profile
    #[arg(long, value_name = "STEP", ignore_case = true, requires = "log", conflicts_with_all = ["server", "baseline", "profile"])]
    power_cut: Option<PowerCut>,
    /// The acknowledgements of the power-cut check: a file on other storage, or a pipe
    #[arg(long, value_name = "FILE", requires = "power_cut")]
    log: Option<PathBuf>,
    /// Also qualify the network and the whole path of this running node, or of its cluster
    #[arg(long, short, value_name = "URL", help_heading = "Connection")]
    server: Option<Address>,
    #[command(flatten)]
    connection: Connection,
}

/// Whatever goes wrong, the document has a verdict.
pub fn without_a_run() -> Value {
    json!({ "verdict": "error", "checks": [] })
}

pub fn run(args: Args, output: &mut Output) -> Result<(), Failure> {
    output.report(&without_a_run(), "")?;
    let profile = Profile::load(&args.profile)?;
    if args.print_profile {
        return output.report(&json!({ "profile_text": profile.text }), &profile.text);
    }
    if args.drives.len() > MAX_DRIVES {
        return Err(Failure::usage(format!("one run takes at most {MAX_DRIVES} drives; split them up")));
    }
    // A named backend may move drives to its driver, and they must be moved back.
    let interrupted = if args.backend == Backend::Auto {
        signals::interruption()
    } else {
        signals::patient_interruption()
    }?;
    let mode = match args.power_cut.zip(args.log) {
        Some((PowerCut::Write, log)) => Mode::WriteUntilCut(log),
        Some((PowerCut::Verify, log)) => Mode::VerifyAfterCut(log),
        None => {
            let baseline = args.baseline.as_deref().map(Baseline::load).transpose()?;
            let reach = |url| -> Result<_, Failure> {
                let (options, nics) = (args.connection.options()?, args.connection.nics.clone());
                Ok(Server::reach(url, options, nics, Arc::clone(&interrupted))?)
            };
            Mode::Profile { baseline, server: args.server.as_ref().map(reach).transpose()?.map(Box::new) }
        }
    };
    let (mut config, mut shard) = (Config::default(), ShardConfig::default());
    (shard.drives, shard.workers) = (args.drives, args.workers);
    (config.backend, config.memory.pages, config.shards) = (args.backend, args.pages, vec![shard]);
    let out = args.out.map_or_else(|| Destination::Usual(usual_folder()), Destination::Named);
    match (Qualification { profile, mode, destroy: args.destroy, out, dry_run: args.dry_run, interrupted })
        .run(&config)?
    {
        Outcome::DryRun(plan) => output.report(&plan, &plan),
        Outcome::Ran(report, clean_up) => {
            output.report(&report, &report)?;
            clean_up?;
            let outcome = report.outcome().map_err(Failure::from);
            if report.is_only_unproven() { outcome.map_err(Failure::in_the_report) } else { outcome }
        }
    }
}

fn usual_folder() -> PathBuf {
    let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    format!("qualify-{}", now.replace(['-', ':', 'Z'], "").replace('T', "-")).into()
}
