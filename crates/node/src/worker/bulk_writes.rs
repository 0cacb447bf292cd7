//! Limiting the large writes that one worker has at one drive while small reads go there, since a read waits behind them.
//!
//! The limit costs write throughput, so it holds only while any worker has such reads.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use nvmerail_device::{Command, Io};
use nvmerail_proto::limits::{BLOCK, PAGE, narrow};

/// An I/O of up to this size is small: one block, and its header.
pub const SMALL_IO: usize = BLOCK + PAGE;
/// The limit lasts this long after a small read.
const LINGER: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct BulkWrites {
    /// `None` while there are no small reads.
    limit: Option<usize>,
    has_had_a_small_read: bool,
    at_the_drive: usize,
    /// Bounded by the arena.
    held: VecDeque<Io>,
}

fn is_bulk(io: &Io) -> bool {
    matches!(io.command, Command::Write(..)) && io.size() > SMALL_IO
}

impl BulkWrites {
    /// Takes note of a request's I/O, and returns whether it may go to the drive at once.
    #[inline(always)]
    pub fn admits(&mut self, io: &Io) -> bool {
        self.has_had_a_small_read |= matches!(io.command, Command::Read(..)) && io.size() <= SMALL_IO;
        !is_bulk(io)
    }

    pub fn hold(&mut self, io: Io) {
        self.held.push_back(io);
    }

    /// One may always be at the drive, however low the limit.
    pub fn next(&mut self) -> Option<Io> {
        let size = self.held.front()?.size();
        let fits = self.at_the_drive == 0 || self.limit.is_none_or(|limit| self.at_the_drive + size <= limit);
        self.at_the_drive += if fits { size } else { 0 };
        fits.then(|| self.held.pop_front())?
    }

    /// For each I/O of a request.
    #[inline(always)]
    pub fn note_completed(&mut self, io: &Io) {
        self.at_the_drive -= if is_bulk(io) { io.size() } else { 0 };
    }

    pub fn held(&self) -> usize {
        self.held.len()
    }

    pub fn is_idle(&self) -> bool {
        self.at_the_drive == 0 && self.held.is_empty()
    }

    /// `limited_until` is shared by the shard's workers, and counts from the same moment as `now`.
    pub fn tick(&mut self, limit: usize, limited_until: &AtomicU64, now: Duration) {
        if std::mem::take(&mut self.has_had_a_small_read) {
            limited_until.store(narrow((now + LINGER).as_millis()), Ordering::Relaxed);
        }
        self.limit = (now.as_millis() < limited_until.load(Ordering::Relaxed).into()).then_some(limit);
    }
}
