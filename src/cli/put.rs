use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use rustix::io::Errno;

use super::expire::parse_expiry;
use super::output::{Described, Failure, Output};
use super::server::{IfVersion, Server};
use super::signals;
use nvmerail_client::{Condition, Expiry, MAX_PLAIN_FILE};
use nvmerail_tools::copy::{Metered, TreeCopy, WriteOptions};
use nvmerail_tools::progress;

/// Store a value, or a tree of files. It is on the drive for good when this returns
#[derive(clap::Args)]
#[command(
    override_usage = "nvmerail put [OPTIONS] <KEY> [FILE]\n       nvmerail put [OPTIONS] -r <DIR> <PREFIX>",
    after_help = "Examples:\n  nvmerail put models/tiny weights.bin\n  nvmerail put -r checkpoints/ models/"
)]
pub struct Args {
    /// 1 to 1,024 bytes
    key: OsString,
    /// Of any size [default: standard input]
    file: Option<OsString>,
    /// Store every file under DIR, by PREFIX and its path. It restores what `get -r` has saved
    #[arg(long, short, conflicts_with = "if_version")]
    recursive: bool,
    /// With -r, take PREFIX as it is. Otherwise it gets a slash, unless it is empty or ends in one of / : - _ .
    #[arg(long, requires = "recursive", verbatim_doc_comment)]
    literal: bool,
    /// Store a file of over 64 MiB as one plain value, which Redis clients can read. It takes up to 512 MiB, and as much RAM
    #[arg(long)]
    no_parts: bool,
    /// Have the value expire after this time, such as 90s or 7d
    #[arg(long, value_name = "TIME", value_parser = parse_expiry)]
    ttl: Option<Expiry>,
    /// Keep a cache from evicting the value
    #[arg(long)]
    pin: bool,
    /// With -r, ignore the TTLs and pins that get -r has recorded
    #[arg(long, requires = "recursive")]
    values_only: bool,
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
    let options =
        WriteOptions { condition, may_have_parts: !args.no_parts, expiry: args.ttl, is_pinned: args.pin };
    if args.recursive {
        let prefix = args
            .file
            .as_ref()
            .ok_or_else(|| Failure::usage("put -r takes DIR and PREFIX; give '' for no prefix"))?;
        let (mut client, interrupted) = (args.server.connect_fully()?, signals::interruption()?);
        let report =
            TreeCopy::new(&mut client, (prefix.as_bytes(), args.literal), Path::new(&args.key), &interrupted)
                .values_only(args.values_only)
                .upload(options)?;
        output.report(&report, &report)?;
        return Ok(report.outcome()?);
    }
    let (key, source) =
        (args.key.as_bytes(), Source::open(args.file.as_ref().filter(|path| *path != "-").map(Path::new))?);
    let size = source.size;
    let mut writer = options.start_writer(key, size.unwrap_or(0))?;
    // A read from a pipe may never return, so there a signal ends the process, and the node frees the parts.
    let interrupted = if size.is_some_and(|size| size > MAX_PLAIN_FILE as u64) {
        signals::interruption()?
    } else {
        Arc::default()
    };
    let (mut client, is_typed) = (args.server.connect()?, source.file.is_terminal());
    let store = |note: &dyn Fn(usize)| {
        let moved = |bytes| {
            note(bytes);
            signals::check(&interrupted)
        };
        writer.copy_from(&mut client, Metered(source, &moved))?;
        writer.finish(&mut client)
    };
    let stored = if is_typed { store(&drop) } else { progress::show_bytes("storing", size, store) }?;
    output.report(&Described::new(key, stored.version, stored.size), "")
}

/// Its errors name it.
struct Source {
    file: File,
    name: String,
    /// That of a regular file.
    size: Option<u64>,
}

impl Source {
    fn open(path: Option<&Path>) -> Result<Self, Failure> {
        let name = path.map_or("standard input".to_owned(), |path| format!("{path:?}"));
        let opened = path.map_or_else(|| Ok(io::stdin().as_fd().try_clone_to_owned()?.into()), File::open);
        let (found, file) = opened
            .and_then(|file| Ok((file.metadata()?, file)))
            .map_err(|cause| Failure::io(unreadable(&name, &cause)))?;
        if found.is_dir() {
            let error = unreadable(&name, &Errno::ISDIR.into());
            return Err(Failure::io(format!("{error}; `put -r DIR PREFIX` stores a tree")));
        }
        Ok(Self { file, name, size: found.is_file().then_some(found.len()) })
    }
}

fn unreadable(name: &str, cause: &io::Error) -> io::Error {
    io::Error::new(cause.kind(), format!("cannot read {name} ({cause})"))
}

impl Read for Source {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read(buffer).map_err(|cause| unreadable(&self.name, &cause))
    }
}
