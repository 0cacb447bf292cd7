use std::ffi::OsString;
use std::fs::{self, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use serde_json::json;
use tempfile::NamedTempFile;

use super::output::{Described, Failure, Output};
use super::server::{IfVersion, Server};
use crate::client::Error;
use crate::text::parse_size;

/// Read a value or a range of it. Nothing is written unless all of it passed its CRCs
#[derive(clap::Args)]
#[command(after_help = "Example:\n  nvmerail get models/tiny head.bin --length 4KiB")]
pub struct Args {
    /// The key
    key: OsString,
    /// Where to write it [default: standard output]
    file: Option<PathBuf>,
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
    let (key, file) = (args.key.as_bytes(), args.file.as_deref().filter(|path| !is_stdout(path)));
    if output.json && file.is_none() {
        return Err(Failure::usage("--json takes standard output, so give a FILE for the value"));
    }
    let length = args.length.unwrap_or(u64::MAX);
    let value = args.server.connect()?.get_range_if(key, args.offset, length, args.if_version.condition())?;
    let value = value.ok_or_else(|| Error::not_found(key))?;
    match file {
        Some(path) => save(path, &value.bytes)
            .map_err(|cause| Failure::io(format!("cannot write {path:?} ({cause})")))?,
        None => output.write(&value.bytes)?,
    }
    let mut report = json!(Described::new(key, value.version, value.size));
    report["read_bytes"] = json!(value.bytes.len());
    output.report(&report, "")
}

fn is_stdout(path: &Path) -> bool {
    ["-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"].iter().any(|name| path == Path::new(name))
}

/// Whether the path is a name for a descriptor that this process was given.
fn is_inherited(path: &Path) -> bool {
    ["/dev/stderr", "/dev/fd", "/proc/self/fd"].iter().any(|name| path.starts_with(name))
}

/// Writes where `cp` would, but in one step if it can, so that a failure leaves the old file or none.
fn save(path: &Path, bytes: &[u8]) -> io::Result<()> {
    if is_inherited(path) {
        return OpenOptions::new().append(true).open(path)?.write_all(bytes);
    }
    let Ok(found) = path.symlink_metadata() else { return replace(draft_beside(path)?, path, bytes) };
    if !found.is_file() || found.nlink() > 1 {
        return fs::write(path, bytes);
    }
    OpenOptions::new().write(true).open(path)?;
    let twin = draft_beside(path).and_then(|draft| {
        fchown(draft.as_file(), Some(found.uid()), Some(found.gid()))?;
        draft.as_file().set_permissions(found.permissions()).map(|()| draft)
    });
    twin.map_or_else(|_| fs::write(path, bytes), |draft| replace(draft, path, bytes))
}

fn draft_beside(path: &Path) -> io::Result<NamedTempFile> {
    let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let draft = tempfile::Builder::new()
        .prefix(".nvmerail-")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(directory);
    // Its own text names the draft, which means nothing to the user.
    draft.map_err(|error| error.kind().into())
}

fn replace(draft: NamedTempFile, path: &Path, bytes: &[u8]) -> io::Result<()> {
    draft.as_file().write_all(bytes)?;
    draft.persist(path).map(drop).map_err(|failed| failed.error)
}
