//! Writing a file whole, or not at all.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use super::pending_file::{PendingFile, folder_of};
use super::random;
use nvmerail_proto::text::hex;

/// The file is durable when this returns, and gone again if `fill` fails.
pub fn create_with(path: &Path, mode: u32, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    let mut file = OpenOptions::new().write(true).create_new(true).mode(mode).open(path)?;
    let filled =
        fill(&mut file).and_then(|()| file.sync_all()).and_then(|()| File::open(folder_of(path))?.sync_all());
    filled.inspect_err(|_| drop(fs::remove_file(path)))
}

pub fn create_text(path: &Path, text: &str) -> io::Result<()> {
    create_with(path, 0o644, |file| file.write_all(text.as_bytes()))
}

/// Readers find the old bytes or the new, also after a crash.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut pending_file = PendingFile::of_path(path)?;
    pending_file.file.write_all(bytes).and_then(|()| pending_file.file.sync_data())?;
    pending_file.finish().and_then(|()| File::open(folder_of(path))?.sync_all())
}

/// A fresh secret that only its owner can read.
pub fn create_secret(path: &Path) -> io::Result<()> {
    create_with(path, 0o600, |file| writeln!(file, "{}", hex(random::<32>())))
}
