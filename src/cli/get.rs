use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use serde_json::json;

use super::output::{Described, Failure, Output};
use super::save::save;
use super::server::{IfVersion, Server};
use super::signals;
use nvmerail_client::{Error, MAX_PLAIN_FILE, Stat};
use nvmerail_proto::text::parse_size;
use nvmerail_tools::copy::TreeCopy;
use nvmerail_tools::progress;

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
    /// With -r, do not record TTLs and pins in the files' extended attributes
    #[arg(long, requires = "recursive")]
    values_only: bool,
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
        let flag = std::sync::Arc::clone(&interrupted);
        client.interrupt_when(move || flag.load(std::sync::atomic::Ordering::Relaxed));
        let report = TreeCopy::new(&mut client, (args.key.as_bytes(), args.literal), directory, &interrupted)
            .values_only(args.values_only)
            .download()?;
        output.report(&report, &report)?;
        return Ok(report.outcome()?);
    }
    let (key, file) = (args.key.as_bytes(), args.file.as_deref().filter(|path| !is_stdout(path)));
    if output.json && file.is_none() {
        return Err(Failure::usage("--json takes standard output, so give a FILE for the value"));
    }
    let (length, condition, mut client) =
        (args.length.unwrap_or(u64::MAX), args.if_version.condition(), args.server.connect()?);
    let stored = client.open(key)?.ok_or_else(|| Error::not_found(key))?;
    stored.check(condition)?;
    let range = stored.range(args.offset, length)?;
    let (len, Stat { version, size, .. }) = (range.end - range.start, stored.stat());
    let (described, len) = if stored.is_in_parts() || len > MAX_PLAIN_FILE as u64 {
        progress::show_bytes("reading", Some(len), |note| {
            deliver(file, len, |sink| {
                client.read(&stored, args.offset, len, |bytes| {
                    sink.write_all(bytes).map(|()| note(bytes.len()))
                })
            })
        })?;
        (Described::new(key, version, size), len)
    } else {
        // One operation, which a write of the key cannot disturb.
        let value =
            client.get_range_if(key, args.offset, length, condition)?.ok_or_else(|| Error::not_found(key))?;
        let len = value.bytes.len() as u64;
        deliver(file, len, |sink| sink.write_all(&value.bytes))?;
        (Described::new(key, value.version, value.size), len)
    };
    let mut report = json!(described);
    report["read_bytes"] = json!(len);
    output.report(&report, "")
}

/// Has `fill` write `len` bytes to the file, or else to standard output.
fn deliver(
    file: Option<&Path>,
    len: u64,
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), Failure> {
    let written = match file {
        // The handler is there so that Ctrl-C leaves no pending file behind.
        Some(path) => {
            let interrupted = signals::interruption()?;
            save(path, len, |sink| fill(&mut Interruptible(sink, &interrupted)))
        }
        None => {
            let mut stdout = io::stdout().lock();
            fill(&mut stdout).and_then(|()| stdout.flush())
        }
    };
    match (written.map_err(io::Error::downcast::<Error>), file) {
        (Ok(()), _) => Ok(()),
        (Err(Ok(error)), _) => Err(error.into()),
        (Err(Err(cause)), Some(path)) => Err(Failure::io(format!("cannot write {path:?} ({cause})"))),
        (Err(Err(cause)), None) => Output::failure_of_stdout(&cause).map_or(Ok(()), Err),
    }
}

struct Interruptible<'a>(&'a mut dyn Write, &'a AtomicBool);

impl Write for Interruptible<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        signals::check(self.1).and_then(|()| self.0.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

fn is_stdout(path: &Path) -> bool {
    ["-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"].iter().any(|name| path == Path::new(name))
}
