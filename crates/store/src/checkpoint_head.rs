//! The first page of a checkpoint, which ties it to a place in the journal.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, IntoBytes};

use crate::page::{Page, PageHeader, PageKind, Uuid};

/// A place between two pages, with what the page after it must agree with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    pub sequence: u64,
    pub previous_crc: u32,
    pub epoch: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CheckpointHead {
    /// Counts from 0 at format. Its parity picks its area.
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
        let head = Self { number, epoch, body_pages, replay_from, replay_until };
        // Bounded, so that counting on from a damaged number cannot overflow.
        (sequence < 1 << 62 && number < 1 << 62).then_some(head)
    }

    /// The epoch tells this checkpoint's pages from those of an attempt that a crash cut short.
    pub fn page_header(&self, sequence: u64) -> PageHeader {
        PageHeader { sequence, group: self.number, epoch: self.epoch, ..PageHeader::default() }
    }
}
