//! A checkpoint: the index as entries, written beside the traffic, and a head that makes it count.
//!
//! Invariants:
//! - It leaves out what is committed after it began, since replay brings that back. So it is never
//!   larger than the index was at that moment, which always fits a checkpoint area.
//! - Checkpoints alternate between two areas, so the newest durable one is never overwritten.
//! - The head is written only once the whole body is durable.

use crate::checkpoint_head::CheckpointHead;
use crate::entry::encode_put;
use crate::page::{PAGE_BODY, PageKind};
use crate::{Drive, Journal, Mirrored, SortKey};
use nvmerail_proto::limits::PAGE;

/// The most partitions that one call looks at. Those of a large drive may be many, and nearly all empty.
const PARTITIONS_AT_ONCE: usize = 1024;

pub struct CheckpointWriter {
    head: CheckpointHead,
    /// Where it goes on in the index. `None` once it has been through.
    next: Option<SortKey>,
    unwritten: Vec<u8>,
    /// The drive's clock when it began.
    time: u32,
}

impl CheckpointWriter {
    /// Everything in the journal must be durable and applied.
    pub fn begin(drive: &Drive, journal: &mut Journal) -> Self {
        journal.is_checkpoint_demanded = false;
        let head = CheckpointHead {
            number: journal.checkpoint.number + 1,
            epoch: drive.superblock.epoch,
            body_pages: 0,
            replay_from: journal.end,
            replay_until: journal.end.sequence,
        };
        Self { head, next: Some(SortKey::default()), unwritten: Vec::new(), time: drive.clock.now() }
    }

    pub fn area(&self, drive: &Drive) -> Mirrored {
        drive.layout().checkpoint(self.head.number)
    }

    /// Notes a batch that has become durable.
    pub fn note_batch(&mut self, journal: &Journal) {
        self.head.replay_until = journal.end.sequence;
    }

    pub(super) fn has_yet_to_reach(&self, sort_key: SortKey) -> bool {
        self.next.is_some_and(|next| next <= sort_key)
    }

    /// Encodes more of the index. Returns whether that fills `pages`, or is all that is left.
    pub fn gather(&mut self, drive: &Drive, pages: usize) -> bool {
        let wanted = pages * PAGE_BODY;
        for _ in 0..PARTITIONS_AT_ONCE {
            let Some(from) = self.next.filter(|_| self.unwritten.len() < wanted) else { break };
            self.next = drive.index.scan(from, |mut value| {
                if !value.take_checkpoint_skip() {
                    encode_put(&value, self.time.saturating_sub(value.last_used()), &mut self.unwritten);
                }
            });
        }
        self.unwritten.len() >= wanted || self.next.is_none()
    }

    /// Fills `out` with the next pages of the body, once [`gather`](Self::gather) has them. Returns the
    /// first one's place in the area, and the count; `None` when the body is complete.
    pub fn next_pages(&mut self, drive: &Drive, out: &mut [u8]) -> Option<(u64, usize)> {
        let wanted = out.len() / PAGE * PAGE_BODY;
        assert!(
            self.unwritten.len() >= wanted || self.next.is_none(),
            "a checkpoint would end before its index does"
        );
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
