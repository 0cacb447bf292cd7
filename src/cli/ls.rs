use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use serde_json::json;

use super::output::{Described, Failure, Output};
use super::server::Server;
use nvmerail_client::Entry;
use nvmerail_proto::text::Escaped;

/// The node lists in no order. Sorting this many at a time keeps memory bounded.
const SORTED_AT_ONCE: usize = 1_000_000;

/// List keys, one a line and sorted a million at a time. Unprintable bytes show as \xNN
#[derive(clap::Args)]
#[command(after_help = "Example:\n  nvmerail ls models/ --long")]
pub struct Args {
    /// List only the keys that start with this
    prefix: Option<OsString>,
    /// Put each value's size and version before its key
    #[arg(long, short)]
    long: bool,
    #[command(flatten)]
    server: Server,
}

pub fn run(args: &Args, output: &mut Output) -> Result<(), Failure> {
    let mut client = args.server.connect()?;
    let mut listing = client.list(args.prefix.as_deref().unwrap_or_default().as_bytes());
    let limit = if output.json { usize::MAX } else { SORTED_AT_ONCE };
    loop {
        let mut entries = listing.by_ref().take(limit).collect::<Result<Vec<_>, _>>()?;
        entries.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        if output.json {
            let keys: Vec<_> =
                entries.iter().map(|entry| Described::new(&entry.key, entry.version, entry.size)).collect();
            return output.report(&json!({ "keys": keys }), "");
        }
        let line = |Entry { key, version, size, .. }: &Entry| match args.long {
            true => format!("{size:>9} {version:>19} {}\n", Escaped(key)),
            false => format!("{}\n", Escaped(key)),
        };
        output.write(entries.iter().map(line).collect::<String>().as_bytes())?;
        if entries.len() < limit || output.is_closed() {
            return Ok(());
        }
    }
}
