//! The writing end of a drive's journal: a ring of pages, each written once per lap.
//!
//! Invariants:
//! - Entries are written in batches, one at a time, and a batch counts only when it is whole.
//! - Each page carries the CRC of the one before, so a page of an earlier lap cannot continue the chain.
//! - No page from the newest durable checkpoint's position on is overwritten.

use crate::Drive;
use crate::checkpoint_head::{CheckpointHead, Position};
use crate::entry::MAX_ENTRY;
use crate::layout::BATCH_PAGES;
use crate::page::{PAGE_BODY, PageHeader, PageKind};
use nvmerail_proto::limits::{PAGE, narrow};

const _: () = assert!(MAX_ENTRY <= BATCH_PAGES * PAGE_BODY);

/// A journal shorter than this replays in milliseconds, so it is not worth a checkpoint.
const SHORT_JOURNAL_PAGES: u64 = 4096;

pub struct Journal {
    /// The newest durable checkpoint.
    pub(super) checkpoint: CheckpointHead,
    pub(super) end: Position,
    pub(super) durable_until: u64,
    pub(super) is_checkpoint_demanded: bool,
}

impl Journal {
    pub(super) fn new(checkpoint: CheckpointHead, end: Position) -> Self {
        Self { checkpoint, end, durable_until: end.sequence, is_checkpoint_demanded: false }
    }

    /// Everything appended so far has been flushed.
    pub fn note_durable(&mut self) {
        self.durable_until = self.end.sequence;
    }

    /// A new checkpoint repairs any loss in the metadata, since it comes from the index.
    pub fn demand_checkpoint(&mut self) {
        self.is_checkpoint_demanded = true;
    }

    fn used_pages(&self) -> u64 {
        self.end.sequence - self.checkpoint.replay_from.sequence
    }

    /// The bytes of entries that the next batch may hold.
    pub fn free_bytes(&self, drive: &Drive) -> usize {
        let free = drive.layout().journal_pages.0 - self.used_pages();
        narrow::<usize, _>(free.min(BATCH_PAGES as u64)) * PAGE_BODY
    }

    /// Due at half the ring, or once replay would read twice as much as the index holds.
    pub fn wants_checkpoint(&self, drive: &Drive) -> bool {
        let index_pages = drive.usage().bytes / PAGE_BODY as u64;
        let worthwhile = SHORT_JOURNAL_PAGES.max(2 * index_pages);
        self.is_checkpoint_demanded || self.used_pages() >= worthwhile.min(drive.layout().journal_pages.0 / 2)
    }

    /// Turns encoded entries into pages in `out`. Returns the first page's sequence, and the count.
    pub fn append(&mut self, drive: &Drive, entries: &[u8], out: &mut [u8]) -> (u64, usize) {
        assert!(entries.len().max(1) <= self.free_bytes(drive), "a batch would overwrite live pages");
        let (group, count) = (self.end.sequence, entries.len().div_ceil(PAGE_BODY).max(1));
        assert!(count * PAGE <= out.len(), "a batch outgrew its buffer");
        let bodies = entries.chunks(PAGE_BODY).chain([&[][..]]).take(count);
        let epoch = drive.superblock.epoch;
        for (index, (body, page)) in bodies.zip(out.chunks_mut(PAGE)).enumerate() {
            let Position { sequence, previous_crc, .. } = self.end;
            let header = PageHeader { sequence, group, epoch, previous_crc, ends_group: index + 1 == count };
            let crc = header.seal(PageKind::Journal, drive.superblock.drive, body, page);
            self.end = Position { sequence: sequence + 1, previous_crc: crc, epoch };
        }
        (group, count)
    }
}
