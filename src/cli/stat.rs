use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use super::output::{Described, Failure, Output};
use super::server::Server;
use nvmerail_client::{Operation, Outcome};
use nvmerail_proto::text::{Escaped, Size, roughly};

/// Show a value's size, version and time of expiry
#[derive(clap::Args)]
#[command(after_help = "Example:\n  nvmerail stat models/tiny --json")]
pub struct Args {
    /// The key
    key: OsString,
    #[command(flatten)]
    server: Server,
}

#[derive(serde::Serialize)]
struct Report {
    #[serde(flatten)]
    value: Described,
    ttl_s: Option<f64>,
    is_pinned: bool,
}

pub fn run(args: &Args, output: &mut Output) -> Result<(), Failure> {
    let key = args.key.as_bytes();
    let Outcome { version, size, lifetime, .. } = args.server.connect()?.call(Operation::stat(key)).result?;
    let (ttl, is_pinned) = lifetime.map(|own| (own.ttl(), own.is_pinned())).unwrap_or_default();
    let mut text =
        format!("key      {}\nsize     {size} ({})\nversion  {version}\n", Escaped(key), Size(size));
    text.extend(ttl.map(|left| format!("expires  in {}\n", roughly(left))));
    text.extend(is_pinned.then_some("pinned   yes\n"));
    let ttl_s = ttl.map(|left| left.as_secs_f64());
    output.report(&Report { value: Described::new(key, version, size), ttl_s, is_pinned }, text)
}
