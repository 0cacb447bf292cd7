//! Writing a value to the file that the user named, so that a failure leaves the old file or none.

use std::fs::{self, OpenOptions};
use std::io::ErrorKind::{NotFound, PermissionDenied, ReadOnlyFilesystem};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::FallocateFlags;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use nvmerail_sys::host::pending_file::PendingFile;

/// As many as the kernel follows.
const MOST_LINKS: usize = 40;

/// Whether the path is a name for a descriptor that this process was given.
fn is_inherited(path: &Path) -> bool {
    ["/dev/stderr", "/dev/fd", "/proc/self/fd"].iter().any(|name| path.starts_with(name))
}

/// Writes where `cp` would, but in one step wherever that keeps the owner, the mode and the links.
pub fn save(path: &Path, bytes: &[u8]) -> io::Result<()> {
    if is_inherited(path) {
        return OpenOptions::new().append(true).open(path)?.write_all(bytes);
    }
    let found = match path.metadata() {
        Err(error) if error.kind() != NotFound => return Err(error),
        Ok(found) if !found.is_file() => return fs::write(path, bytes),
        found => found.ok(),
    };
    let path = &behind_links(path);
    let Some(found) = found else { return fill(PendingFile::of_path(path)?, bytes) };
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
        return fill(pending_file, bytes);
    }
    // It must change in place, so allocate all of its space first.
    let len = bytes.len() as u64;
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len) {
        return Err(Errno::FBIG.into());
    }
    match rustix::fs::fallocate(&file, FallocateFlags::KEEP_SIZE, 0, len.max(1)) {
        Err(Errno::OPNOTSUPP) => Err(io::Error::other(
            "its links, owner or folder keep it from being replaced in one step; remove it, or name another",
        )),
        Err(errno) => Err(errno.into()),
        Ok(()) => file.write_all(bytes).and_then(|()| file.set_len(len)),
    }
}

fn behind_links(path: &Path) -> PathBuf {
    let target = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    std::iter::successors(Some(path.to_owned()), target).take(MOST_LINKS).last().expect("it starts with one")
}

fn fill(mut pending_file: PendingFile, bytes: &[u8]) -> io::Result<()> {
    pending_file.file.write_all(bytes).and_then(|()| pending_file.finish())
}
