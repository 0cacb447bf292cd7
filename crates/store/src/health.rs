//! What is known to be wrong with a mounted drive.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;

use nvmerail_proto::stats::Counter;
use nvmerail_proto::wire::Version;

/// The most damaged keys that one drive remembers. `check` finds them all.
const MAX_DAMAGED: usize = 4096;

#[derive(Default)]
pub struct Health {
    /// Why the drive has failed. The first reason stays.
    pub(super) failure: OnceLock<String>,
    is_suspect: AtomicBool,
    pub(super) io_errors: AtomicU64,
    /// How often it has come back since the node started.
    pub remounts: u64,
    damaged: Mutex<BTreeMap<Box<[u8]>, Version>>,
    // Only the journal's owner writes these.
    pub scrub_passes: Counter,
    /// The bits of the share that the current or last pass has read.
    pub scrub_progress: Counter,
    pub scrubbed_bytes: Counter,
    pub repaired_pages: Counter,
}

impl Health {
    /// One bad sector and a dead drive give the same error, so the owner is asked to find out which.
    pub fn note_io_error(&self) {
        self.io_errors.fetch_add(1, Ordering::Relaxed);
        self.is_suspect.store(true, Ordering::Relaxed);
    }

    pub fn take_suspicion(&self) -> bool {
        self.is_suspect.load(Ordering::Relaxed) && self.is_suspect.swap(false, Ordering::Relaxed)
    }

    /// Returns whether it was not known yet.
    pub(super) fn note_damaged(&self, key: &[u8], version: Version) -> bool {
        let mut damaged = self.damaged.lock();
        (damaged.len() < MAX_DAMAGED || damaged.contains_key(key))
            && damaged.insert(key.into(), version) != Some(version)
    }

    pub(super) fn has_damaged(&self) -> bool {
        !self.damaged.lock().is_empty()
    }

    pub(super) fn note_sound(&self, key: &[u8]) {
        self.damaged.lock().remove(key);
    }

    /// Forgets the values that are no longer stored, and returns the keys of the rest.
    pub(super) fn damaged(&self, is_stored: impl Fn(&[u8], Version) -> bool) -> Vec<Box<[u8]>> {
        let mut damaged = self.damaged.lock();
        damaged.retain(|key, version| is_stored(key, *version));
        damaged.keys().cloned().collect()
    }
}
