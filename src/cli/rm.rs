use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use super::output::{Described, Failure, Output};
use super::server::{IfVersion, Server};
use nvmerail_client::Operation;

/// Delete a key
#[derive(clap::Args)]
#[command(after_help = "Example:\n  nvmerail rm models/tiny")]
pub struct Args {
    /// The key
    key: OsString,
    #[command(flatten)]
    if_version: IfVersion,
    #[command(flatten)]
    server: Server,
}

pub fn run(args: &Args, output: &mut Output) -> Result<(), Failure> {
    let key = args.key.as_bytes();
    let deleted =
        args.server.connect()?.call(Operation::delete(key).only(args.if_version.condition())).result?;
    output.report(&Described::new(key, deleted.version, deleted.size), "")
}
