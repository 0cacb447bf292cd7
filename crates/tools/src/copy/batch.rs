//! Files that are written, and wait for one sync before they take their names.
//!
//! A file that took its name first could be empty after a power cut, with the old one gone. A sync for
//! each file prevents that too, but costs many times what writing a small one does.
//!
//! Freeing an old file can wait for the disk too, as on ext4 with `discard` and no journal. So the old files
//! are held open across the rename, and many threads close them while the next batch fills.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::thread::{self, JoinHandle};

use rustix::process::{Resource, getrlimit};

use super::folder::Folder;
use nvmerail_proto::limits::narrow;
use nvmerail_sys::host::pending_file::PendingFile;

const MOST_FILES: u64 = 4096;
/// The old files keep their space until the batch is committed.
const MOST_BYTES: usize = 256 << 20;
const CLOSERS: usize = 32;
const FUSE: rustix::fs::FsWord = 0x6573_5546;

/// Writes all of a file, and returns its length.
pub type Fill<'a> = dyn FnMut(&mut File) -> io::Result<usize> + 'a;

struct FileSystem {
    /// Opened before the first write, since `syncfs` reports only the errors that came later.
    folder: OwnedFd,
    /// FUSE takes `syncfs` and does nothing.
    ignores_syncfs: bool,
}

/// Each file has a tag of the caller's.
pub struct Batch<T> {
    pending_files: Vec<(PendingFile, T)>,
    /// Those that the pending files will replace.
    old_files: Vec<OwnedFd>,
    closers: Vec<JoinHandle<()>>,
    bytes: usize,
    most_files: usize,
    /// By device, as a tree may span mounts.
    file_systems: BTreeMap<u64, FileSystem>,
}

impl<T> Batch<T> {
    pub fn new() -> Self {
        // A file takes up to four descriptors, and the other half is for the connections.
        let most_files =
            narrow((getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 8).clamp(1, MOST_FILES));
        Self {
            pending_files: Vec::new(),
            old_files: Vec::new(),
            closers: Vec::new(),
            bytes: 0,
            most_files,
            file_systems: BTreeMap::new(),
        }
    }

    /// Whether old files may still take up space.
    pub fn holds_space(&self) -> bool {
        !(self.pending_files.is_empty() && self.closers.is_empty())
    }

    /// Whether it can take one more file, after this many that are on their way.
    pub fn has_capacity(&self, coming: usize) -> bool {
        self.pending_files.len() + coming < self.most_files && self.bytes < MOST_BYTES
    }

    /// The tag comes back if the file could not wait, and has its name already.
    pub fn add(
        &mut self,
        folder: &Folder,
        name: &[u8],
        fill: &mut Fill<'_>,
        tag: T,
    ) -> io::Result<Option<T>> {
        let mut pending_file = folder.pending_file(name)?;
        let file_system = match self.file_systems.entry(pending_file.file.metadata()?.dev()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let folder = folder.descriptor()?;
                new.insert(FileSystem {
                    ignores_syncfs: rustix::fs::fstatfs(&folder)?.f_type == FUSE,
                    folder,
                })
            }
        };
        let len = fill(&mut pending_file.file)?;
        // A kill would leave thousands of named pending files behind.
        if file_system.ignores_syncfs || !pending_file.is_nameless() {
            return pending_file
                .file
                .sync_data()
                .and_then(|()| pending_file.finish_synced())
                .map(|()| Some(tag));
        }
        self.bytes += len;
        self.old_files.extend(folder.hold(name));
        self.pending_files.push((pending_file, tag));
        Ok(None)
    }

    /// Gives each file its name. If the sync fails, none gets it.
    pub fn commit(&mut self) -> Vec<(T, io::Result<()>)> {
        let synced = if self.pending_files.is_empty() { Ok(()) } else { self.sync() };
        self.bytes = 0;
        let finish = |(pending_file, tag): (PendingFile, T)| {
            (tag, synced.map_err(io::Error::from).and_then(|()| pending_file.finish_synced()))
        };
        let outcomes = self.pending_files.drain(..).map(finish).collect();
        self.await_closers();
        let each = self.old_files.len().div_ceil(CLOSERS);
        while !self.old_files.is_empty() {
            let files = self.old_files.split_off(self.old_files.len().saturating_sub(each));
            // If no thread can be had, they are closed here.
            self.closers.extend(thread::Builder::new().spawn(|| drop(files)));
        }
        outcomes
    }

    /// Waits until the files that have been replaced are gone.
    pub fn await_closers(&mut self) {
        self.closers.drain(..).for_each(|closer| closer.join().expect("closing cannot panic"));
    }

    /// Makes all bytes and names so far durable.
    pub fn sync(&self) -> rustix::io::Result<()> {
        self.file_systems.values().try_for_each(|file_system| rustix::fs::syncfs(&file_system.folder))
    }
}
