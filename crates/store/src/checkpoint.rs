//! A checkpoint: the index as entries, written beside the traffic, and a head that makes it count.
//!
//! Invariants:
//! - It leaves out what is committed after it began, since replay brings that back. So it is never
//!   larger than the index was at that moment, which always fits a checkpoint area.
//! - Checkpoints alternate between two areas, so the newest durable one is never overwritten.
//! - The head is written only once the whole body is durable.

use std::collections::HashSet;

use crate::checkpoint_head::CheckpointHead;
use crate::entry::encode_put;
use crate::page::{PAGE_BODY, PageKind};
use crate::{Drive, Journal, Mirrored};
use nvmerail_proto::limits::PAGE;
use nvmerail_proto::wire::Version;

pub struct CheckpointWriter {
    head: CheckpointHead,
    next_partition: usize,
    unwritten: Vec<u8>,
    newer: HashSet<Version>,
}

impl CheckpointWriter {
    /// Everything in the journal must be durable and applied.
    pub fn begin(drive: &Drive, journal: &mut Journal) -> Self {
        journal.is_checkpoint_demanded = false;
        let head = CheckpointHead {
            number: journal.checkpoint.number + 1,
            epoch: drive.page_epoch(),
            body_pages: 0,
            replay_from: journal.end,
            replay_until: journal.end.sequence,
        };
        Self { head, next_partition: 0, unwritten: Vec::new(), newer: HashSet::new() }
    }

    pub fn area(&self, drive: &Drive) -> Mirrored {
        drive.layout().checkpoint(self.head.number)
    }

    /// Notes a batch that has become durable, with the versions that it puts in the index.
    pub fn note_batch(&mut self, journal: &Journal, versions: impl Iterator<Item = Version>) {
        self.head.replay_until = journal.end.sequence;
        self.newer.extend(versions);
    }

    /// Fills `out` with the next pages of the body. Returns the first one's place in the area, and
    /// the count; `None` when the body is complete.
    pub fn next_pages(&mut self, drive: &Drive, out: &mut [u8]) -> Option<(u64, usize)> {
        let wanted = out.len() / PAGE * PAGE_BODY;
        while self.unwritten.len() < wanted && self.next_partition < drive.index.partition_count() {
            drive.index.scan(self.next_partition, |values| {
                let older = values.filter(|value| !self.newer.contains(&value.version()));
                older.for_each(|value| encode_put(value, &mut self.unwritten));
            });
            self.next_partition += 1;
        }
        let (first, taken) = (1 + self.head.body_pages, wanted.min(self.unwritten.len()));
        for (body, page) in self.unwritten[..taken].chunks(PAGE_BODY).zip(out.chunks_mut(PAGE)) {
            self.head.body_pages += 1;
            let header = self.head.page_header(self.head.body_pages);
            header.seal(PageKind::CheckpointBody, drive.superblock.drive, body, page);
        }
        assert!(self.head.body_pages < drive.layout().checkpoint_pages.0, "a checkpoint outgrew its area");
        self.unwritten.drain(..taken);
        (taken > 0).then_some((first, taken.div_ceil(PAGE_BODY)))
    }

    /// To be written once the body is durable.
    pub fn seal_head(&self, drive: &Drive, page: &mut [u8]) {
        assert!(self.unwritten.is_empty(), "a checkpoint's head came before the end of its body");
        self.head.seal(drive.superblock.drive, &mut page[..PAGE]);
    }

    /// The head is durable, so the journal before it may be overwritten.
    pub fn finish(self, drive: &Drive, journal: &mut Journal) {
        assert_eq!(self.head.number, journal.checkpoint.number + 1, "two checkpoints overlapped");
        journal.checkpoint = self.head;
        drive.note_checkpoint(self.head.number);
    }
}
