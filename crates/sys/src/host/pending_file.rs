//! A file that gets its name only once it is whole.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat, openat, renameat, statat, unlinkat};

use super::random;
use nvmerail_proto::text::hex;

/// How a pending file's own name starts. A copy of a tree gives no key such a name.
pub const PENDING_MARK: &str = "%=%nvmerail-draft-";

/// Where the file system allows, it has no name at all while it is written, so that even a killed process
/// leaves no part of it.
pub struct PendingFile {
    pub file: File,
    folder: OwnedFd,
    final_name: Vec<u8>,
    /// The name that it has for now, if any.
    own_name: Option<String>,
}

fn draft_name() -> String {
    format!("{PENDING_MARK}{}", hex(random::<8>()))
}

pub(super) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

impl PendingFile {
    pub fn of_path(path: &Path) -> io::Result<Self> {
        // `Path` would take `new/` for the file `new`.
        let name = path.file_name().filter(|name| path.as_os_str().as_bytes().ends_with(name.as_bytes()));
        let folder = rustix::fs::open(folder_of(path), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        Self::in_folder(folder, name.ok_or(io::ErrorKind::IsADirectory)?.as_bytes())
    }

    pub fn in_folder(folder: OwnedFd, name: &[u8]) -> io::Result<Self> {
        let (flags, mode) = (OFlags::WRONLY | OFlags::CLOEXEC, Mode::from(0o666));
        let nameless = openat(&folder, ".", flags | OFlags::TMPFILE, mode)
            .ok()
            .filter(|_| Path::new("/proc/self/fd").exists());
        let (file, own_name) = match nameless {
            Some(file) => (file, None),
            None => {
                let name = draft_name();
                (openat(&folder, &name, flags | OFlags::CREATE | OFlags::EXCL, mode)?, Some(name))
            }
        };
        Ok(Self { file: file.into(), folder, final_name: name.to_vec(), own_name })
    }

    /// Takes the place of whatever has its name, a link included.
    pub fn finish(self) -> io::Result<()> {
        // A power cut could otherwise leave neither the old bytes nor the new.
        let replaces = statat(&self.folder, &self.final_name, AtFlags::SYMLINK_NOFOLLOW).is_ok();
        // Network file systems have no nameless files, and say only now that the bytes do not fit.
        if replaces || !self.is_nameless() {
            self.file.sync_data()?;
        }
        self.finish_synced()
    }

    pub fn is_nameless(&self) -> bool {
        self.own_name.is_none()
    }

    /// The same, once the caller has made its bytes durable.
    pub fn finish_synced(mut self) -> io::Result<()> {
        let own_name = match &self.own_name {
            Some(name) => name,
            None => {
                let (link, name) = (format!("/proc/self/fd/{}", self.file.as_raw_fd()), draft_name());
                linkat(CWD, link, &self.folder, &name, AtFlags::SYMLINK_FOLLOW)?;
                self.own_name.insert(name)
            }
        };
        renameat(&self.folder, own_name, &self.folder, &self.final_name)?;
        self.own_name = None;
        Ok(())
    }
}

impl Drop for PendingFile {
    fn drop(&mut self) {
        self.own_name.iter().for_each(|name| _ = unlinkat(&self.folder, name, AtFlags::empty()));
    }
}
