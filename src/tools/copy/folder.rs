//! Writing whole files below a folder, and nowhere else: no link in it is followed.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

use crate::host::draft::Draft;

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

    /// Takes the names of folders and then that of the file, which is replaced in one step or not at all.
    pub fn save(&self, names: &[Vec<u8>], bytes: &[u8]) -> io::Result<()> {
        let (name, folders) = names.split_last().expect("a path has a file");
        let Self(folder) =
            folders.iter().try_fold(Self(self.0.try_clone()?), |outer, name| outer.enter(name))?;
        let old = rustix::fs::statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW).ok();
        let mut draft = Draft::in_folder(folder, name)?;
        match old.map(|old| (FileType::from_raw_mode(old.st_mode), old.st_mode)) {
            Some((FileType::Directory, _)) => return Err(explain(Errno::ISDIR)),
            Some((FileType::RegularFile, mode)) => rustix::fs::fchmod(&draft.file, Mode::from(mode & 0o777))?,
            _ => {}
        }
        draft.file.write_all(bytes).and_then(|()| draft.finish())
    }

    pub fn sync(&self) -> io::Result<()> {
        Ok(rustix::fs::syncfs(&self.0)?)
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
