use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::output::{Described, Failure, Output};
use super::server::{IfVersion, Server};
use super::signals;
use nvmerail_client::{Condition, MAX_VALUE, check_value_size};
use nvmerail_tools::copy::TreeCopy;

/// Store a value, or a tree of files. It is on the drive for good when this returns
#[derive(clap::Args)]
#[command(
    override_usage = "nvmerail put [OPTIONS] <KEY> [FILE]\n       nvmerail put [OPTIONS] -r <DIR> <PREFIX>",
    after_help = "Examples:\n  nvmerail put models/tiny weights.bin\n  nvmerail put -r checkpoints/ models/"
)]
pub struct Args {
    /// 1 to 1,024 bytes
    key: OsString,
    /// Up to 512 MiB [default: standard input]
    file: Option<OsString>,
    /// Store every file under DIR, by PREFIX and its path. It restores what `get -r` has saved
    #[arg(long, short, conflicts_with = "if_version")]
    recursive: bool,
    /// With -r, take PREFIX as it is. Otherwise it gets a slash, unless it is empty or ends in one of / : - _ .
    #[arg(long, requires = "recursive", verbatim_doc_comment)]
    literal: bool,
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
    let condition = match (args.if_absent, args.if_present) {
        (true, _) => Condition::IfAbsent,
        (_, true) => Condition::IfPresent,
        _ => args.if_version.condition(),
    };
    if args.recursive {
        let prefix = args
            .file
            .as_ref()
            .ok_or_else(|| Failure::usage("put -r takes DIR and PREFIX; give '' for no prefix"))?;
        let (mut client, interrupted) = (args.server.connect_fully()?, signals::interruption()?);
        let report =
            TreeCopy::new(&mut client, (prefix.as_bytes(), args.literal), Path::new(&args.key), &interrupted)
                .upload(condition)?;
        output.report(&report, &report)?;
        return Ok(report.outcome()?);
    }
    let value = read(args.file.as_ref().filter(|path| *path != "-").map(Path::new))?;
    let version = args.server.connect()?.put_if(args.key.as_bytes(), &value, condition)?;
    output.report(&Described::new(args.key.as_bytes(), version, value.len() as u64), "")
}

fn read(path: Option<&Path>) -> Result<Vec<u8>, Failure> {
    let name = path.map_or("standard input".to_owned(), |path| format!("{path:?}"));
    let failed = |cause: io::Error| {
        let hint = if cause.kind() == io::ErrorKind::IsADirectory {
            "; `put -r DIR PREFIX` stores a tree"
        } else {
            ""
        };
        Failure::io(format!("cannot read {name} ({cause}){hint}"))
    };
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
