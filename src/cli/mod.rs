//! The command line. Each subcommand has a file that parses, calls and prints.

mod bench;
mod check;
mod compare;
mod demo;
mod doctor;
mod drive;
mod format;
mod get;
mod host;
mod init;
mod ls;
mod map;
mod output;
mod put;
mod qualify;
mod rm;
mod serve;
mod server;
mod stat;
mod status;
mod workload;

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use clap::{Arg, CommandFactory, FromArgMatches, Parser, Subcommand};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use self::output::{Failure, Output};

/// A kernel-bypass NVMe storage node.
#[derive(Parser)]
#[command(
    name = "nvmerail",
    version,
    after_help = "\
Example:
  nvmerail init node && nvmerail serve -c node/node.toml &
  echo hello | nvmerail put greeting
  nvmerail get greeting

Exit status: 0 done, 1 failed, 2 bad usage or config, 3 no such key."
)]
struct Cli {
    /// Print one JSON document on standard output, even on failure
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Demo(demo::Args),
    Init(init::Args),
    Format(format::Args),
    Map(map::Args),
    Serve(serve::Args),
    Check(check::Args),
    #[command(subcommand)]
    Drive(drive::Command),
    #[command(subcommand)]
    Host(host::Command),
    Put(put::Args),
    Get(get::Args),
    Rm(rm::Args),
    Stat(stat::Args),
    Ls(ls::Args),
    Status(status::Args),
    Bench(bench::Args),
    Compare(compare::Args),
    Doctor(doctor::Args),
    Qualify(qualify::Args),
    CompareAgent(compare::AgentArgs),
}

/// Runs the program.
pub fn main() -> ExitCode {
    // A variable that is set but empty counts as unset.
    let unset_if_empty = |argument: Arg| match argument.get_env().and_then(std::env::var_os) {
        Some(value) if value.is_empty() => argument.env(None),
        _ => argument,
    };
    let tidy = |command: clap::Command| command.mut_args(unset_if_empty);
    let parser = Cli::command().mut_subcommands(|command| tidy(command).mut_subcommands(tidy));
    let cli = match parser.try_get_matches().and_then(|matches| Cli::from_arg_matches(&matches)) {
        Ok(cli) => cli,
        Err(error) => return output::usage(&error),
    };
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    crate::host::raise_limits();
    let mut output = Output::new(cli.json);
    let outcome = match cli.command {
        Command::Demo(args) => demo::run(args, &mut output),
        Command::Init(args) => init::run(args, &mut output),
        Command::Format(args) => format::run(&args, &mut output),
        Command::Map(args) => map::run(&args, &mut output),
        Command::Serve(args) => serve::run(&args, &mut output),
        Command::Check(args) => check::run(&args, &mut output),
        Command::Drive(command) => drive::run(&command, &mut output),
        Command::Host(command) => host::run(&command, &mut output),
        Command::Put(args) => put::run(&args, &mut output),
        Command::Get(args) => get::run(&args, &mut output),
        Command::Rm(args) => rm::run(&args, &mut output),
        Command::Stat(args) => stat::run(&args, &mut output),
        Command::Ls(args) => ls::run(&args, &mut output),
        Command::Status(args) => status::run(&args, &mut output),
        Command::Bench(args) => bench::run(args, &mut output),
        Command::Compare(args) => compare::run(args, &mut output),
        Command::Doctor(args) => doctor::run(&args, &mut output),
        Command::Qualify(args) => qualify::run(args, &mut output),
        Command::CompareAgent(args) => compare::run_agent(&args),
    };
    output.finish(outcome)
}

/// A flag that the first SIGINT, SIGTERM or SIGHUP sets. The second ends the process.
fn interruption() -> Result<Arc<AtomicBool>, Failure> {
    flag_on_signals(true)
}

/// The same for a command that must put things back, so that a second signal does not end it either.
fn patient_interruption() -> Result<Arc<AtomicBool>, Failure> {
    flag_on_signals(false)
}

fn flag_on_signals(second_ends: bool) -> Result<Arc<AtomicBool>, Failure> {
    let flag = Arc::new(AtomicBool::new(false));
    // `nohup` must keep its meaning.
    let hangup = (!crate::host::ignores_signal(SIGHUP)).then_some(SIGHUP);
    for signal in [SIGINT, SIGTERM].into_iter().chain(hangup) {
        second_ends
            .then(|| signal_hook::flag::register_conditional_shutdown(signal, 1, Arc::clone(&flag)))
            .transpose()
            .and_then(|_| signal_hook::flag::register(signal, Arc::clone(&flag)))
            .map_err(|cause| Failure::io(format!("cannot handle signals ({cause})")))?;
    }
    Ok(flag)
}
