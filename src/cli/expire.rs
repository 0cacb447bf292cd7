use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use super::output::{Described, Failure, Output};
use super::server::{IfVersion, Server};
use nvmerail_client::{Expiry, Operation, Outcome};
use nvmerail_proto::text::{ParseError, parse_time};

/// Change when a value expires, without rewriting it
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  nvmerail expire sessions/7 30m\n  nvmerail expire sessions/7 never")]
pub struct Args {
    /// The key
    key: OsString,
    /// The time from now, such as 90s or 7d, or `never`
    #[arg(value_name = "TIME", value_parser = parse_expiry)]
    expiry: Expiry,
    #[command(flatten)]
    if_version: IfVersion,
    #[command(flatten)]
    server: Server,
}

pub fn parse_expiry(text: &str) -> Result<Expiry, ParseError> {
    if text.eq_ignore_ascii_case("never") { Ok(Expiry::Never) } else { parse_time(text).map(Expiry::After) }
}

pub fn run(args: &Args, output: &mut Output) -> Result<(), Failure> {
    let key = args.key.as_bytes();
    let operation = Operation::expire(key, args.expiry).only(args.if_version.condition());
    let Outcome { version, size, .. } = args.server.connect()?.call(operation).result?;
    output.report(&Described::new(key, version, size), "")
}
