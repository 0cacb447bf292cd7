//! A value that is being written: it has a version, and gains space on its drive, but is in no index yet.
//!
//! Invariants:
//! - Space is added in order, and never for more than the value's size.
//! - A draft ends in [`Draft::finish`] or [`Drive::discard`](super::Drive::discard), or its space leaks.

use smallvec::SmallVec;

use crate::value::{Extent, MAX_RECORDS, inline_capacity, record_after};
use crate::{Record, Value};
use nvmerail_device::PageCount;
use nvmerail_proto::limits::{CHUNK, narrow};
use nvmerail_proto::offset::ValueOffset;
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
    pub fn pages(&self) -> PageCount {
        PageCount::holding(self.bytes) + PageCount(self.bytes.div_ceil(CHUNK) as u64)
    }
}

pub struct Draft {
    pub(super) version: Version,
    size: usize,
    key_len: usize,
    /// The key, then the packed extents so far.
    tail: SmallVec<[u8; 128]>,
    /// The value has space up to here.
    placed: ValueOffset,
}

impl Draft {
    pub(super) fn new(key: &[u8], version: Version, size: usize) -> Self {
        Self { version, size, key_len: key.len(), tail: SmallVec::from_slice(key), placed: ValueOffset(0) }
    }

    pub fn key(&self) -> &[u8] {
        &self.tail[..self.key_len]
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn placed(&self) -> ValueOffset {
        self.placed
    }

    /// The bytes of the MiB that starts at `offset`.
    pub fn chunk_len(&self, offset: ValueOffset) -> usize {
        CHUNK.min(self.size - offset.0)
    }

    /// Whether that MiB is so short that it lies in its header page.
    pub fn is_inline(&self, offset: ValueOffset) -> bool {
        self.chunk_len(offset) <= inline_capacity(self.key_len)
    }

    pub fn need_for_all(&self) -> Need {
        Need::whole(self.size, self.key_len)
    }

    /// For the next MiB. It gets an even share of the records that the value may still have.
    pub fn need_for_a_chunk(&self, page_limit: PageCount) -> Need {
        let records_left = self.most_records(page_limit) - self.packed_extents().len();
        let most_records = records_left / (self.size - self.placed.0).div_ceil(CHUNK);
        Need { bytes: self.chunk_len(self.placed), key_len: self.key_len, most_records }
    }

    /// The worst case if it is placed a MiB at a time on a fragmented drive. At most `page_limit`.
    pub fn most_pages(&self, page_limit: PageCount) -> PageCount {
        PageCount::holding(self.size) + PageCount(self.most_records(page_limit) as u64)
    }

    fn most_records(&self, page_limit: PageCount) -> usize {
        let payload = PageCount::holding(self.size);
        // Each record has one header page, and at least one page of payload.
        MAX_RECORDS.min(narrow(payload.min(page_limit - payload).0))
    }

    /// Adds the space that `need` was given.
    pub fn extend(&mut self, need: Need, extents: &[Extent]) {
        extents.iter().for_each(|extent| self.tail.extend_from_slice(&extent.pack()));
        self.placed = self.placed + need.bytes;
        assert!(self.placed.0 <= self.size, "a draft got more space than its size");
    }

    fn packed_extents(&self) -> &[[u8; 8]] {
        self.tail[self.key_len..].as_chunks().0
    }

    pub(super) fn extents(&self) -> impl Iterator<Item = Extent> {
        self.packed_extents().iter().copied().map(Extent::unpack)
    }

    /// The record that follows `before`, or the first. `None` if it has no space yet.
    pub fn record_after(&self, before: Option<&Record>) -> Option<Record> {
        record_after(self.packed_extents(), self.size, before)
    }

    /// All of it must have been placed.
    pub fn finish(self) -> Value {
        Value::from_parts(self.version, self.size, self.key_len, &self.tail)
            .expect("the allocator fits extents to the size")
    }
}
