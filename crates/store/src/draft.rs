//! A value that is being written: it has a version, and gains space on its drive, but is in no index yet.
//!
//! Invariants:
//! - Space is added in order, and never for more than the value's size.
//! - A draft ends in [`Draft::finish`] or [`Drive::discard`](super::Drive::discard), or its space leaks.

use smallvec::SmallVec;

use crate::extent::{Extent, MAX_RECORDS, inline_capacity, payload_start, record_after};
use crate::record::Checksum;
use crate::{Attributes, Record, SortKey, Summary, ValueBuf};
use nvmerail_device::PageCount;
use nvmerail_proto::checksum::BlockCrcs;
use nvmerail_proto::limits::{BLOCK, CHUNK, narrow};
use nvmerail_proto::offset::ValueOffset;
use nvmerail_proto::wire::Version;

/// Space that is asked for at once: whole MiBs of a value, and perhaps its end.
#[derive(Clone, Copy, Debug)]
pub struct Need {
    pub bytes: usize,
    pub key_len: usize,
    pub most_records: usize,
    pub has_headers: bool,
}

impl Need {
    /// A value of one block gets no header page, which would double the space and the reads of a small one.
    pub fn whole(bytes: usize, key_len: usize) -> Self {
        Self { bytes, key_len, most_records: MAX_RECORDS, has_headers: bytes > BLOCK }
    }

    /// With a header for each MiB, if it has any.
    pub fn pages(&self) -> PageCount {
        PageCount::holding(self.bytes)
            + PageCount(u64::from(self.has_headers) * self.bytes.div_ceil(CHUNK) as u64)
    }
}

pub struct Draft {
    pub(super) summary: Summary,
    has_headers: bool,
    /// The key, then the packed extents so far.
    tail: SmallVec<[u8; 128]>,
    /// The value has space up to here.
    placed: ValueOffset,
}

impl Draft {
    pub(super) fn new(
        sort_key: SortKey,
        key: &[u8],
        version: Version,
        size: usize,
        has_headers: bool,
    ) -> Self {
        let summary =
            Summary { sort_key, version, size: narrow(size), key_len: narrow(key.len()), checksum: None };
        Self { summary, has_headers, tail: SmallVec::from_slice(key), placed: ValueOffset(0) }
    }

    pub fn key(&self) -> &[u8] {
        &self.tail[..self.summary.key_len.into()]
    }

    pub fn sort_key(&self) -> SortKey {
        self.summary.sort_key
    }

    pub fn size(&self) -> usize {
        self.summary.size()
    }

    pub fn placed(&self) -> ValueOffset {
        self.placed
    }

    /// The bytes of the MiB that starts at `offset`.
    pub fn chunk_len(&self, offset: ValueOffset) -> usize {
        CHUNK.min(self.size() - offset.0)
    }

    /// Where that MiB lies in its buffer, which also has to hold its header.
    pub fn payload_at(&self, offset: ValueOffset) -> std::ops::Range<usize> {
        let (len, key_len) = (self.chunk_len(offset), self.key().len());
        let start = payload_start(self.has_headers, len <= inline_capacity(key_len), key_len);
        start..start + len
    }

    /// Call it for each MiB that has arrived.
    pub fn note_chunk(&mut self, crcs: &BlockCrcs, payload: &[u8]) {
        self.summary.checksum = (!self.has_headers).then(|| Checksum::new(crcs.as_slice()[0], payload));
    }

    pub fn need_for_all(&self) -> Need {
        Need { has_headers: self.has_headers, ..Need::whole(self.size(), self.key().len()) }
    }

    /// For the next MiB. It gets an even share of the records that the value may still have.
    pub fn need_for_a_chunk(&self, page_limit: PageCount) -> Need {
        let records_left = self.most_records(page_limit) - self.packed_extents().len();
        let most_records = records_left / (self.size() - self.placed.0).div_ceil(CHUNK);
        Need { bytes: self.chunk_len(self.placed), most_records, ..self.need_for_all() }
    }

    /// The worst case if it is placed a MiB at a time on a fragmented drive. At most `page_limit`.
    pub fn most_pages(&self, page_limit: PageCount) -> PageCount {
        PageCount::holding(self.size()) + PageCount(self.most_records(page_limit) as u64)
    }

    fn most_records(&self, page_limit: PageCount) -> usize {
        let payload = PageCount::holding(self.size());
        // Each record has one header page, and at least one page of payload.
        MAX_RECORDS.min(narrow(payload.min(page_limit - payload).0))
    }

    /// Adds the space that `need` was given.
    pub fn extend(&mut self, need: Need, extents: &[Extent]) {
        extents.iter().for_each(|extent| self.tail.extend_from_slice(&extent.pack()));
        self.placed = self.placed + need.bytes;
        assert!(self.placed.0 <= self.size(), "a draft got more space than its size");
    }

    fn packed_extents(&self) -> &[[u8; 8]] {
        self.tail[self.key().len()..].as_chunks().0
    }

    pub(super) fn extents(&self) -> impl Iterator<Item = Extent> {
        self.packed_extents().iter().copied().map(Extent::unpack)
    }

    /// The record that follows `before`, or the first. `None` if it has no space yet.
    pub fn record_after(&self, before: Option<&Record>) -> Option<Record> {
        record_after(self.packed_extents(), self.size(), self.has_headers, before)
    }

    /// All of it must have been placed.
    pub fn finish(self, attributes: Attributes) -> ValueBuf {
        let Summary { version, checksum, .. } = self.summary;
        let value =
            ValueBuf::new(self.key(), version, self.size(), self.packed_extents(), checksum, attributes);
        assert!(value.is_sound(), "the allocator fits extents to the size");
        value
    }
}
