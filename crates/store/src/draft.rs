//! A value that is being written: it has a version, and gains space on its drive, but is in no index yet.

use smallvec::SmallVec;

use crate::value::{Extent, MAX_RECORDS, inline_capacity, record_among};
use crate::{Record, Value};
use nvmerail_proto::limits::{CHUNK, PAGE};
use nvmerail_proto::wire::Version;

/// Space that is asked for at once: whole MiBs of a value, and perhaps its end.
#[derive(Clone, Copy, Debug)]
pub struct Need {
    pub bytes: usize,
    pub key_len: usize,
    pub most_records: usize,
}

impl Need {
    pub fn whole(bytes: usize, key_len: usize) -> Self {
        Self { bytes, key_len, most_records: MAX_RECORDS }
    }

    /// With a header for each MiB.
    pub fn pages(&self) -> u64 {
        (self.bytes.div_ceil(PAGE) + self.bytes.div_ceil(CHUNK)) as u64
    }
}

/// Hand it to [`finish`](Self::finish) or to [`Drive::discard`](super::Drive::discard), or its space is leaked.
pub struct Draft {
    pub(super) version: Version,
    size: usize,
    key_len: usize,
    /// The key, then the packed extents so far.
    tail: SmallVec<[u8; 128]>,
    /// The bytes of the value that have space.
    placed: usize,
}

impl Draft {
    pub(super) fn new(key: &[u8], version: Version, size: usize) -> Self {
        Self { version, size, key_len: key.len(), tail: SmallVec::from_slice(key), placed: 0 }
    }

    pub fn key(&self) -> &[u8] {
        &self.tail[..self.key_len]
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn placed(&self) -> usize {
        self.placed
    }

    /// The bytes of the MiB that starts at `offset`.
    pub fn chunk_len(&self, offset: usize) -> usize {
        CHUNK.min(self.size - offset)
    }

    /// Whether that MiB is so short that it lies in its header page.
    pub fn is_inline(&self, offset: usize) -> bool {
        self.chunk_len(offset) <= inline_capacity(self.key_len)
    }

    pub fn need_for_all(&self) -> Need {
        Need::whole(self.size, self.key_len)
    }

    /// For the next MiB. It gets an even share of the records that the value may still have.
    pub fn need_for_a_chunk(&self, page_limit: u64) -> Need {
        let records_left = self.most_records(page_limit) - self.packed_extents().len();
        let most_records = records_left / (self.size - self.placed).div_ceil(CHUNK);
        Need { bytes: self.chunk_len(self.placed), key_len: self.key_len, most_records }
    }

    /// What it takes if it is placed a MiB at a time, however fragmented the drive is. That is within `page_limit`.
    pub fn most_pages(&self, page_limit: u64) -> u64 {
        (self.size.div_ceil(PAGE) + self.most_records(page_limit)) as u64
    }

    fn most_records(&self, page_limit: u64) -> usize {
        let payload_pages = self.size.div_ceil(PAGE);
        let header_pages = usize::try_from(page_limit).unwrap_or(usize::MAX) - payload_pages;
        MAX_RECORDS.min(payload_pages).min(header_pages)
    }

    /// Adds the space that `need` was given.
    pub fn extend(&mut self, need: Need, extents: &[Extent]) {
        extents.iter().for_each(|extent| self.tail.extend_from_slice(&extent.pack()));
        self.placed += need.bytes;
    }

    fn packed_extents(&self) -> &[[u8; 8]] {
        self.tail[self.key_len..].as_chunks().0
    }

    pub(super) fn extents(&self) -> impl Iterator<Item = Extent> {
        self.packed_extents().iter().copied().map(Extent::unpack)
    }

    /// The record that follows `before`, or the first. `None` if it has no space yet.
    pub fn record_after(&self, before: Option<&Record>) -> Option<Record> {
        let (index, offset) = before.map_or((0, 0), |before| (before.index + 1, before.end()));
        record_among(self.packed_extents(), self.size, index, offset)
    }

    /// All of it must have been placed.
    pub fn finish(self) -> Value {
        Value::from_parts(self.version, self.size, self.key_len, &self.tail)
            .expect("the allocator fits extents to the size")
    }
}
