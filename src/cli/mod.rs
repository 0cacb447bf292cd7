//! The command line. Each subcommand has a file that parses, calls and prints.

mod bench;
mod check;
mod cluster;
mod cluster_status;
mod compare;
mod demo;
mod doctor;
mod drive;
mod expire;
mod format;
mod get;
mod host;
mod init;
mod log;
mod log_queue;
mod ls;
mod make_cache;
mod manuals;
mod moving;
mod output;
mod put;
mod qualify;
mod reload;
mod rm;
mod save;
mod serve;
mod server;
mod signals;
mod stat;
mod status;
mod systemd;
mod watch;
mod workload;

use std::process::ExitCode;

use clap::{Arg, CommandFactory, FromArgMatches, Parser, Subcommand};

use self::output::Output;

/// A kernel-bypass NVMe storage node.
#[derive(Parser)]
#[command(
    name = "nvmerail",
    version,
    after_help = "\
Example:
  nvmerail init node
  nvmerail serve -c node/node.toml &
  echo hello | nvmerail put greeting
  nvmerail get greeting

Exit status: 0 done, 1 failed, 2 bad usage or config, 3 no such key."
)]
struct Cli {
    /// Print one JSON document on standard output, even on failure
    #[arg(long, global = true, help_heading = "Output")]
    json: bool,
    #[command(flatten)]
    log: log::Args,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Demo(demo::Args),
    Init(init::Args),
    Format(format::Args),
    Serve(serve::Args),
    Reload(reload::Args),
    Check(check::Args),
    MakeCache(make_cache::Args),
    #[command(subcommand)]
    Drive(drive::Command),
    Cluster(cluster::Args),
    #[command(subcommand)]
    Host(host::Command),
    Put(put::Args),
    Get(get::Args),
    Rm(rm::Args),
    Expire(expire::Args),
    Stat(stat::Args),
    Ls(ls::Args),
    Status(status::Args),
    Bench(bench::Args),
    Compare(compare::Args),
    Doctor(doctor::Args),
    Qualify(qualify::Args),
    Completions(manuals::Completions),
    Man(manuals::Man),
    CompareAgent(compare::AgentArgs),
}

/// Runs the program.
pub fn main() -> ExitCode {
    let parser = without_empty_variables(Cli::command());
    let cli = match parser.try_get_matches().and_then(|matches| Cli::from_arg_matches(&matches)) {
        Ok(cli) => cli,
        Err(error) => return output::usage(&error, is_meant("qualify").then(qualify::without_a_run)),
    };
    nvmerail_sys::host::headroom::share_one_heap_under_an_rlimit();
    nvmerail_sys::host::raise_limits();
    log::start(&cli.log);
    let mut output = Output::new(cli.json);
    let outcome = match cli.command {
        Command::Demo(args) => demo::run(args, &mut output),
        Command::Init(args) => init::run(args, &mut output),
        Command::Format(args) => format::run(&args, &mut output),
        Command::Serve(args) => serve::run(&args, &mut output),
        Command::Reload(args) => reload::run(&args, &mut output),
        Command::Check(args) => check::run(&args, &mut output),
        Command::MakeCache(args) => make_cache::run(&args, &mut output),
        Command::Drive(command) => drive::run(&command, &mut output),
        Command::Cluster(args) => cluster::run(&args, &mut output),
        Command::Host(command) => host::run(&command, &mut output),
        Command::Put(args) => put::run(&args, &mut output),
        Command::Get(args) => get::run(&args, &mut output),
        Command::Rm(args) => rm::run(&args, &mut output),
        Command::Expire(args) => expire::run(&args, &mut output),
        Command::Stat(args) => stat::run(&args, &mut output),
        Command::Ls(args) => ls::run(&args, &mut output),
        Command::Status(args) => status::run(&args, &mut output),
        Command::Bench(args) => bench::run(args, &mut output),
        Command::Compare(args) => compare::run(args, &mut output),
        Command::Doctor(args) => doctor::run(&args, &mut output),
        Command::Qualify(args) => qualify::run(args, &mut output),
        Command::Completions(args) => manuals::completions(&args, Cli::command(), &mut output),
        Command::Man(args) => manuals::man(&args, Cli::command(), &mut output),
        Command::CompareAgent(args) => compare::run_agent(&args),
    };
    log::sum_up_floods(true);
    let status = output.finish(outcome);
    log::flush(log::LAST_WAIT);
    status
}

/// Whether a command line that does not parse names this subcommand.
fn is_meant(subcommand: &str) -> bool {
    let matches = Cli::command().ignore_errors(true).try_get_matches();
    matches.is_ok_and(|matches| matches.subcommand_name() == Some(subcommand))
}

/// A variable that is set but empty counts as unset.
fn without_empty_variables(command: clap::Command) -> clap::Command {
    let unset_if_empty = |argument: Arg| match argument.get_env().and_then(std::env::var_os) {
        Some(value) if value.is_empty() => argument.env(None),
        _ => argument,
    };
    command.mut_args(unset_if_empty).mut_subcommands(without_empty_variables)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_help_has_examples_and_each_of_them_parses() {
        let mut commands = vec![Cli::command()];
        while let Some(command) = commands.pop() {
            commands.extend(command.get_subcommands().filter(|inner| !inner.is_hide_set()).cloned());
            let text = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            assert!(text.starts_with("Example"), "{} has no example", command.get_name());
            let text = text.replace("\\\n", " ").replace('(', " ");
            for call in text.lines().flat_map(|line| line.split(" nvmerail ").skip(1)) {
                let parts = call.split(['&', '|', ')', '#', '>']).next().unwrap().split('\'').enumerate();
                let words = parts.flat_map(|(index, part)| match index % 2 {
                    0 => part.split_whitespace().collect(),
                    _quoted => vec![part],
                });
                let parsed = Cli::command().try_get_matches_from(["nvmerail"].into_iter().chain(words));
                assert!(parsed.is_ok(), "{call}: {}", parsed.unwrap_err());
            }
        }
    }
}
