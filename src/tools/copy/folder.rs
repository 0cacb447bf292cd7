//! Writing whole files below a folder, and nowhere else: no link in it is followed.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;

use crate::host::random;
use crate::text::hex;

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
        let mut inner = None::<Self>;
        for folder in folders {
            inner = Some(inner.as_ref().unwrap_or(self).enter(folder)?);
        }
        let (folder, draft) =
            (inner.as_ref().unwrap_or(self).0.as_fd(), format!(".nvmerail-{}", hex(&random::<8>())));
        // A file that only its owner could read stays so.
        let old = rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW);
        let mode = Mode::from(old.map_or(0o666, |old| old.st_mode & 0o666));
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut file = File::from(rustix::fs::openat(folder, &draft, flags, mode)?);
        let written = file
            .write_all(bytes)
            .and_then(|()| rustix::fs::renameat(folder, &draft, folder, name).map_err(explain));
        written.inspect_err(|_| _ = rustix::fs::unlinkat(folder, &draft, AtFlags::empty()))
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
