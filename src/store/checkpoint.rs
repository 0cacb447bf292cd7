//! A checkpoint: the index as entries, written beside the traffic, and a head that makes it count.
//!
//! It leaves out whatever is committed after it began, since replay brings that back. So it is
//! never larger than the index was at that moment, which always fits its slot.

use std::collections::HashSet;

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, IntoBytes};

use super::entry::encode_put;
use super::journal::Position;
use super::page::{PAGE_BODY, Page, PageHeader, PageKind};
use super::superblock::Uuid;
use super::{Drive, Journal, Mirrored};
use crate::limits::PAGE;
use crate::wire::Version;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CheckpointHead {
    /// Counts from 0 at format. Its parity is its slot.
    pub number: u64,
    pub epoch: u32,
    pub body_pages: u64,
    pub replay_from: Position,
    /// The journal was durable up to here, and the body is only right together with that much.
    pub replay_until: u64,
}

impl CheckpointHead {
    pub fn seal(&self, drive: Uuid, page: &mut [u8]) {
        let Position { sequence, previous_crc, epoch } = self.replay_from;
        let body = [self.body_pages, sequence, previous_crc.into(), epoch.into(), self.replay_until];
        self.page_header(0).seal(PageKind::CheckpointHead, drive, body.map(U64::new).as_bytes(), page);
    }

    pub fn open(drive: Uuid, page: &[u8]) -> Option<Self> {
        let page = Page::open(PageKind::CheckpointHead, drive, page)?;
        let fields = <[U64; 5]>::read_from_bytes(page.body).ok()?.map(U64::get);
        let [body_pages, sequence, previous_crc, epoch, replay_until] = fields;
        let replay_from =
            Position { sequence, previous_crc: previous_crc.try_into().ok()?, epoch: epoch.try_into().ok()? };
        let (number, epoch) = (page.header.group, page.header.epoch);
        (sequence < 1 << 62 && number < 1 << 62).then_some(Self {
            number,
            epoch,
            body_pages,
            replay_from,
            replay_until,
        })
    }

    /// The epoch tells this checkpoint's pages from those of an attempt that a crash cut short.
    pub fn page_header(&self, sequence: u64) -> PageHeader {
        PageHeader { sequence, group: self.number, epoch: self.epoch, ..PageHeader::default() }
    }
}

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

    pub fn slot(&self, drive: &Drive) -> Mirrored {
        drive.layout().checkpoint(self.head.number)
    }

    /// Notes a batch that has become durable, with the versions that it puts in the index.
    pub fn note_batch(&mut self, journal: &Journal, versions: impl Iterator<Item = Version>) {
        self.head.replay_until = journal.end.sequence;
        self.newer.extend(versions);
    }

    /// Fills `out` with the next pages of the body. Returns the first one's place in the slot, and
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
        assert!(self.head.body_pages < drive.layout().checkpoint_pages, "a checkpoint outgrew its slot");
        self.unwritten.drain(..taken);
        (taken > 0).then_some((first, taken.div_ceil(PAGE_BODY)))
    }

    /// To be written once the body is durable.
    pub fn seal_head(&self, drive: &Drive, page: &mut [u8]) {
        self.head.seal(drive.superblock.drive, &mut page[..PAGE]);
    }

    /// The head is durable, so the journal before it may be overwritten.
    pub fn finish(self, drive: &Drive, journal: &mut Journal) {
        journal.checkpoint = self.head;
        drive.note_checkpoint(self.head.number);
    }
}
