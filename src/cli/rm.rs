use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use super::output::{Described, Failure, Output};
use super::server::{IfVersion, Server};
use nvmerail_client::{Condition, Error};
use nvmerail_tools::copy::Removal;

/// Delete keys, or all keys under a prefix
#[derive(clap::Args)]
#[command(
    override_usage = "nvmerail rm [OPTIONS] <KEY>...\n       nvmerail rm [OPTIONS] -r <PREFIX>\n       nvmerail rm [OPTIONS] --all",
    after_help = "Examples:\n  nvmerail rm models/tiny models/small\n  nvmerail rm -r run-7/step-100"
)]
pub struct Args {
    /// The keys
    #[arg(value_name = "KEY", required_unless_present = "all")]
    keys: Vec<OsString>,
    /// Delete every key under PREFIX
    #[arg(long, short, conflicts_with = "if_version")]
    recursive: bool,
    /// With -r, take PREFIX as it is. Otherwise it gets a slash, unless it ends in one of / : - _ .
    #[arg(long, requires = "recursive", verbatim_doc_comment)]
    literal: bool,
    /// Delete every key of the node, or of its whole cluster
    #[arg(long, conflicts_with = "if_version")]
    all: bool,
    #[command(flatten)]
    if_version: IfVersion,
    #[command(flatten)]
    server: Server,
}

pub fn run(args: &Args, output: &mut Output) -> Result<(), Failure> {
    let (keys, condition) =
        (Vec::from_iter(args.keys.iter().map(|key| key.as_bytes())), args.if_version.condition());
    let removal = match keys[..] {
        [] | [b""] if args.all => Removal::under(&mut args.server.connect_fully()?, (b"", true))?,
        _ if args.all => return Err(Failure::usage("--all takes no key; leave out one or the other")),
        [b""] if args.recursive => {
            return Err(Failure::usage("an empty PREFIX would delete every key; add --all if you mean that"));
        }
        [prefix] if args.recursive => {
            Removal::under(&mut args.server.connect_fully()?, (prefix, args.literal))?
        }
        _ if args.recursive => return Err(Failure::usage("rm -r takes one PREFIX; run it once for each")),
        [key] => {
            let deleted =
                args.server.connect()?.remove(key, condition)?.ok_or_else(|| Error::not_found(key))?;
            return output.report(&Described::new(key, deleted.version, deleted.size), "");
        }
        _ if condition != Condition::Always => return Err(Failure::usage("--if-version takes one key")),
        _ => Removal::of_keys(&mut args.server.connect()?, &keys),
    };
    output.report(&removal, &removal)?;
    Ok(removal.outcome()?)
}
