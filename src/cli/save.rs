//! Writing a value to the file that the user named, so that a failure leaves the old file or none.

use std::fs::{File, OpenOptions};
use std::io::ErrorKind::{NotFound, PermissionDenied, ReadOnlyFilesystem};
use std::io::{self, Seek, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::FallocateFlags;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use tempfile::spooled_tempfile_in;

use nvmerail_client::MAX_PLAIN_FILE;
use nvmerail_sys::host::pending_file::PendingFile;

/// As many as the kernel follows.
const MOST_LINKS: usize = 40;

/// Whether the path is a name for a descriptor that this process was given.
fn is_inherited(path: &Path) -> bool {
    ["/dev/stderr", "/dev/fd", "/proc/self/fd"].iter().any(|name| path.starts_with(name))
}

/// Writes where `cp` would, but in one step wherever that keeps the owner, the mode and the links.
pub fn save(path: &Path, len: u64, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    if is_inherited(path) {
        return fill(&mut OpenOptions::new().append(true).open(path)?);
    }
    let found = match path.metadata() {
        Err(error) if error.kind() != NotFound => return Err(error),
        Ok(found) if !found.is_file() => return fill(&mut File::create(path)?),
        found => found.ok(),
    };
    let path = &behind_links(path);
    let Some(found) = found else { return replace(PendingFile::of_path(path)?, fill) };
    let mut file = OpenOptions::new().write(true).open(path)?;
    let pending_file = match (found.nlink() == 1).then(|| PendingFile::of_path(path)).transpose() {
        Err(error) if matches!(error.kind(), PermissionDenied | ReadOnlyFilesystem) => None,
        pending_file => pending_file?,
    };
    let twin = pending_file.filter(|pending_file| {
        fchown(&pending_file.file, Some(found.uid()), Some(found.gid())).is_ok()
            && pending_file.file.set_permissions(found.permissions()).is_ok()
    });
    if let Some(pending_file) = twin {
        return replace(pending_file, fill);
    }
    // It must change in place, so allocate all of its space first.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len) {
        return Err(Errno::FBIG.into());
    }
    match rustix::fs::fallocate(&file, FallocateFlags::KEEP_SIZE, 0, len.max(1)) {
        Err(Errno::OPNOTSUPP) => Err(io::Error::other(
            "its links, owner or folder keep it from being replaced in one step; remove it, or name another",
        )),
        Err(errno) => Err(errno.into()),
        Ok(()) => {
            // All of it must have passed its CRCs before the first byte changes.
            let beside = path.parent().filter(|folder| tempfile::tempfile_in(folder).is_ok());
            let mut spool =
                spooled_tempfile_in(MAX_PLAIN_FILE, beside.map_or_else(std::env::temp_dir, Path::to_owned));
            fill(&mut spool).and_then(|()| spool.rewind())?;
            io::copy(&mut spool, &mut file).and_then(|_| file.set_len(len))
        }
    }
}

fn behind_links(path: &Path) -> PathBuf {
    let target = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    std::iter::successors(Some(path.to_owned()), target).take(MOST_LINKS).last().expect("it starts with one")
}

fn replace(
    mut pending_file: PendingFile,
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    fill(&mut pending_file.file).and_then(|()| pending_file.finish())
}
