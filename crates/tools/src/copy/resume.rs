//! What a tree copy has done, so that the same command goes on from there after it was cut short.
//!
//! An entry is a hash of a key, its version and its file's identity and times. So whatever has changed
//! since, on either side, is copied again, and so is whatever a crash has kept from the log.

use std::collections::HashSet;
use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

use super::{Report, TreeCopy};
use nvmerail_client::Version;

/// Changes whenever the file does.
#[derive(Clone, Copy)]
pub struct FileState(u128);

impl FileState {
    pub fn of(found: &Metadata) -> Self {
        let times =
            [found.mtime(), found.mtime_nsec(), found.ctime(), found.ctime_nsec()].map(i64::cast_unsigned);
        let numbers = [found.ino(), found.size()].into_iter().chain(times);
        Self(xxh3_128(&Vec::from_iter(numbers.flat_map(u64::to_le_bytes))))
    }
}

pub struct ResumeLog {
    done: HashSet<[u8; 16]>,
    file: io::Result<(File, PathBuf)>,
}

fn entry(key: &[u8], version: Version, state: FileState) -> [u8; 16] {
    xxh3_128_with_seed(&[key, &state.0.to_le_bytes()].concat(), version.to_u64()).to_le_bytes()
}

impl ResumeLog {
    /// `command` tells this copy from others between the same places.
    pub fn open(copy: &TreeCopy<'_>, command: &str) -> Self {
        let mut bytes = Vec::new();
        let mut open = || {
            let home = || Some(std::env::home_dir()?.join(".local/state"));
            let state =
                std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
            let folder = state.or_else(home).ok_or(io::ErrorKind::NotFound)?.join("nvmerail");
            fs::create_dir_all(&folder)?;
            let (directory, node) = (
                copy.directory.canonicalize()?,
                format!("{command} {:?}", (copy.keeps_lifetimes, copy.client.addresses_of(0))),
            );
            let name = xxh3_128(&[node.as_bytes(), directory.as_os_str().as_bytes(), &copy.prefix].join(&0));
            let path = folder.join(format!("copy-{name:032x}"));
            let mut file = OpenOptions::new().read(true).append(true).create(true).open(&path)?;
            file.read_to_end(&mut bytes)?;
            file.set_len((bytes.len() / 16 * 16) as u64)?;
            Ok((file, path))
        };
        let file = open();
        Self { done: bytes.as_chunks().0.iter().copied().collect(), file }
    }

    pub fn is_empty(&self) -> bool {
        self.done.is_empty()
    }

    pub fn has(&self, key: &[u8], version: Version, state: FileState) -> bool {
        self.done.contains(&entry(key, version, state))
    }

    pub fn add(&mut self, key: &[u8], version: Version, state: FileState) {
        if let Ok((file, _)) = &mut self.file
            && let Err(cause) = file.write_all(&entry(key, version, state))
        {
            self.file = Err(cause);
        }
    }

    pub fn close(self, report: &Report) {
        let is_needed = report.outcome().is_err() && (report.copied > 0 || !self.is_empty());
        match self.file {
            // One that stays behind is harmless.
            Ok((_, path)) if !is_needed => _ = fs::remove_file(path),
            Err(cause) if is_needed => tracing::warn!(
                "another run will copy it all again, since the progress cannot be saved ({cause}); set \
                 XDG_STATE_HOME to a folder that can be written"
            ),
            _ => {}
        }
    }
}
