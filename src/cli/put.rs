use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::output::{Described, Failure, Output};
use super::server::{IfVersion, Server};
use crate::client::{Condition, MAX_VALUE, check_value_size};

/// Store a value. It is on the drive for good when this returns
#[derive(clap::Args)]
#[command(after_help = "Example:\n  nvmerail put models/tiny weights.bin")]
pub struct Args {
    /// 1 to 1,024 bytes
    key: OsString,
    /// Up to 512 MiB [default: standard input]
    file: Option<PathBuf>,
    /// Go ahead only if the key has no value
    #[arg(long, conflicts_with = "if_version")]
    if_absent: bool,
    /// Go ahead only if the key has a value
    #[arg(long, conflicts_with_all = ["if_absent", "if_version"])]
    if_present: bool,
    #[command(flatten)]
    if_version: IfVersion,
    #[command(flatten)]
    server: Server,
}

pub fn run(args: &Args, output: &mut Output) -> Result<(), Failure> {
    let value = read(args.file.as_deref().filter(|path| *path != Path::new("-")))?;
    let condition = match (args.if_absent, args.if_present) {
        (true, _) => Condition::IfAbsent,
        (_, true) => Condition::IfPresent,
        _ => args.if_version.condition(),
    };
    let version = args.server.connect()?.put_if(args.key.as_bytes(), &value, condition)?;
    output.report(&Described::new(args.key.as_bytes(), version, value.len() as u64), "")
}

fn read(path: Option<&Path>) -> Result<Vec<u8>, Failure> {
    let name = path.map_or("standard input".to_owned(), |path| format!("{path:?}"));
    let failed = |cause: io::Error| Failure::io(format!("cannot read {name} ({cause})"));
    let mut value = Vec::new();
    let source: Box<dyn Read> = match path {
        Some(path) => {
            let file = File::open(path).map_err(failed)?;
            check_value_size(file.metadata().map_err(failed)?.len())?;
            Box::new(file)
        }
        None => Box::new(io::stdin().lock()),
    };
    source.take(MAX_VALUE as u64 + 1).read_to_end(&mut value).map_err(failed)?;
    check_value_size(value.len() as u64)?;
    Ok(value)
}
