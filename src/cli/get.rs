use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::output::{Described, Failure, Output};
use super::save::save;
use super::server::{IfVersion, Server};
use super::signals;
use nvmerail_client::Error;
use nvmerail_proto::text::parse_size;
use nvmerail_tools::copy::TreeCopy;

/// Read a value, a range of it, or a tree. No file is written unless all of it passed its CRCs
#[derive(clap::Args)]
#[command(
    override_usage = "nvmerail get [OPTIONS] <KEY> [FILE]\n       nvmerail get [OPTIONS] -r <PREFIX> <DIR>",
    after_help = "Examples:\n  nvmerail get models/tiny head.bin --length 4KiB\n  nvmerail get -r '' backup/"
)]
pub struct Args {
    /// The key
    key: OsString,
    /// Where to write it [default: standard output]
    file: Option<PathBuf>,
    /// Save every key under PREFIX as a file in DIR. '' is all keys
    #[arg(long, short, conflicts_with_all = ["offset", "length", "if_version"])]
    recursive: bool,
    /// With -r, take PREFIX as it is. Otherwise it gets a slash, unless it is empty or ends in one of / : - _ .
    #[arg(long, requires = "recursive", verbatim_doc_comment)]
    literal: bool,
    /// The first byte to read
    #[arg(long, value_name = "N", default_value = "0", value_parser = parse_size)]
    offset: u64,
    /// The most bytes to read [default: to the end]
    #[arg(long, value_name = "N", value_parser = parse_size)]
    length: Option<u64>,
    #[command(flatten)]
    if_version: IfVersion,
    #[command(flatten)]
    server: Server,
}

pub fn run(args: &Args, output: &mut Output) -> Result<(), Failure> {
    if args.recursive {
        let directory = args
            .file
            .as_ref()
            .filter(|path| !is_stdout(path))
            .ok_or_else(|| Failure::usage("get -r takes PREFIX and a folder; give '' for all keys"))?;
        let (mut client, interrupted) = (args.server.connect_fully()?, signals::interruption()?);
        let report = TreeCopy::new(&mut client, (args.key.as_bytes(), args.literal), directory, &interrupted)
            .download()?;
        output.report(&report, &report)?;
        return Ok(report.outcome()?);
    }
    let (key, file) = (args.key.as_bytes(), args.file.as_deref().filter(|path| !is_stdout(path)));
    if output.json && file.is_none() {
        return Err(Failure::usage("--json takes standard output, so give a FILE for the value"));
    }
    let length = args.length.unwrap_or(u64::MAX);
    let value = args.server.connect()?.get_range_if(key, args.offset, length, args.if_version.condition())?;
    let value = value.ok_or_else(|| Error::not_found(key))?;
    match file {
        Some(path) => {
            // So that Ctrl-C leaves no pending file behind.
            signals::interruption()?;
            save(path, &value.bytes)
                .map_err(|cause| Failure::io(format!("cannot write {path:?} ({cause})")))?;
        }
        None => output.write(&value.bytes)?,
    }
    let mut report = json!(Described::new(key, value.version, value.size));
    report["read_bytes"] = json!(value.bytes.len());
    output.report(&report, "")
}

fn is_stdout(path: &Path) -> bool {
    ["-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"].iter().any(|name| path == Path::new(name))
}
