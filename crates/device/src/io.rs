//! An operation on a drive, and its completion.

use crate::{IoError, PageCount, PageNo};
use nvmerail_sys::memory::{Buf, Slice};

/// The most operations that one worker has at one drive.
pub const DRIVE_DEPTH: usize = 256;

/// A drive's place in its shard's `drives` list. One that is mounted later gets the next number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DriveId(pub usize);

/// A slice is a whole number of pages, from the arena that the device was opened with.
pub enum Command {
    Read(PageNo, Slice),
    Write(PageNo, Slice),
    /// Makes durable every write to the drive, by any worker, that completed before this was sent.
    Flush,
    /// Tells the drive that this many pages hold nothing. It may then return anything for them.
    Deallocate(PageNo, PageCount),
}

pub struct Io {
    pub drive: DriveId,
    /// The submitter's own note, returned untouched.
    pub tag: u64,
    pub command: Command,
}

impl Io {
    #[inline]
    pub fn size(&self) -> usize {
        match &self.command {
            Command::Read(_, slice) | Command::Write(_, slice) => slice.size(),
            Command::Flush | Command::Deallocate(..) => 0,
        }
    }

    #[inline(always)]
    pub fn into_buf(self) -> Option<Buf> {
        match self.command {
            Command::Read(_, slice) | Command::Write(_, slice) => Some(slice.into_buf()),
            Command::Flush | Command::Deallocate(..) => None,
        }
    }
}

pub struct Completion {
    pub io: Io,
    /// `Ok` means that every byte moved.
    pub result: Result<(), IoError>,
    /// How often the backend sent a part of it again, after an error of the drive's.
    pub retries: u32,
}

impl Completion {
    pub fn first_try(io: Io, result: Result<(), IoError>) -> Self {
        Self { io, result, retries: 0 }
    }
}
