use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde_json::json;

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
    let (key, file) = (args.key.as_bytes(), args.file.as_deref().filter(|path| *path != Path::new("-")));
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

/// Replaces a file in one step, so that a failure leaves the old one or none.
fn save(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let existing = path.metadata().ok();
    // A device, a pipe or /dev/stdout must be written to, not replaced.
    if existing.as_ref().is_some_and(|found| !found.is_file())
        || path.starts_with("/dev/fd")
        || path == Path::new("/dev/stdout")
    {
        return fs::write(path, bytes);
    }
    let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut draft = tempfile::Builder::new()
        .prefix(".nvmerail-")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(directory)?;
    if let Some(existing) = existing {
        draft.as_file().set_permissions(existing.permissions())?;
    }
    draft.write_all(bytes)?;
    draft.persist(&path).map(drop).map_err(|failed| failed.error)
}
