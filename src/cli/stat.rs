use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use super::output::{Described, Failure, Output};
use super::server::Server;
use nvmerail_client::{Error, Stat};
use nvmerail_proto::text::{Escaped, Size};

/// Show a value's size and version
#[derive(clap::Args)]
#[command(after_help = "Example:\n  nvmerail stat models/tiny --json")]
pub struct Args {
    /// The key
    key: OsString,
    #[command(flatten)]
    server: Server,
}

pub fn run(args: &Args, output: &mut Output) -> Result<(), Failure> {
    let key = args.key.as_bytes();
    let Stat { version, size, .. } =
        args.server.connect()?.stat(key)?.ok_or_else(|| Error::not_found(key))?;
    let text = format!("key      {}\nsize     {size} ({})\nversion  {version}\n", Escaped(key), Size(size));
    output.report(&Described::new(key, version, size), text)
}
