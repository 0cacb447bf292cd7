//! Reaching files below a folder, and nowhere else: no link in it is followed.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

use nvmerail_sys::host::pending_file::{PENDING_MARK, PendingFile};

pub struct Folder(OwnedFd);

impl Folder {
    pub fn create(path: &Path) -> io::Result<Self> {
        std::fs::create_dir_all(path)?;
        Ok(Self(File::open(path)?.into()))
    }

    fn enter(&self, name: &[u8]) -> io::Result<Self> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let open = || rustix::fs::openat(&self.0, name, flags, Mode::empty());
        let opened = match open() {
            Err(Errno::NOENT) => rustix::fs::mkdirat(&self.0, name, Mode::from(0o777)).and_then(|()| open()),
            found => found,
        };
        opened.map(Self).map_err(explain)
    }

    /// The folder that these names lead to. Those that are missing are made.
    pub fn descend(&self, names: &[Vec<u8>]) -> io::Result<Self> {
        names.iter().try_fold(Self(self.descriptor()?), |outer, name| outer.enter(name))
    }

    pub fn descriptor(&self) -> io::Result<OwnedFd> {
        self.0.try_clone()
    }

    /// It has the mode of the file that it is to replace.
    pub fn pending_file(&self, name: &[u8]) -> io::Result<PendingFile> {
        let old = rustix::fs::statat(&self.0, name, AtFlags::SYMLINK_NOFOLLOW).ok();
        let pending_file = PendingFile::in_folder(self.descriptor()?, name)?;
        match old.map(|old| (FileType::from_raw_mode(old.st_mode), old.st_mode)) {
            Some((FileType::Directory, _)) => return Err(explain(Errno::ISDIR)),
            Some((FileType::RegularFile, mode)) => {
                rustix::fs::fchmod(&pending_file.file, Mode::from(mode & 0o777))?
            }
            _ => {}
        }
        Ok(pending_file)
    }

    /// Whatever has this name, held so that its blocks stay until the descriptor is closed.
    pub fn hold(&self, name: &[u8]) -> Option<OwnedFd> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        rustix::fs::openat(&self.0, name, flags, Mode::empty()).ok()
    }

    /// Whether names that differ only in letter case are one name here, as on exFAT and SMB.
    pub fn ignores_case(&self) -> io::Result<bool> {
        let name = format!("{PENDING_MARK}{:x}", fastrand::u64(..));
        PendingFile::in_folder(self.descriptor()?, name.as_bytes())?.finish()?;
        let is_found = rustix::fs::statat(&self.0, name.to_uppercase(), AtFlags::SYMLINK_NOFOLLOW).is_ok();
        rustix::fs::unlinkat(&self.0, &name, AtFlags::empty())?;
        Ok(is_found)
    }
}

fn explain(errno: Errno) -> io::Error {
    match errno {
        Errno::LOOP | Errno::NOTDIR => io::Error::other(
            "a file or a link is where its folder would be; remove that, or use an empty DIR",
        ),
        Errno::ISDIR => io::Error::other("a folder has that name; remove it, or use an empty DIR"),
        other => other.into(),
    }
}
