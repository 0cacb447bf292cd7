//! Where a value lies: its extents, and the record that each of them holds.
//!
//! Records follow each other in the value. None crosses a multiple of 1 MiB, and all but the last
//! hold a whole number of pages, so their extents alone give each one's offset and length.

use nvmerail_device::{PageCount, PageNo};
use nvmerail_proto::limits::PAGE;
use nvmerail_proto::offset::ValueOffset;

/// The most records of one value, which bounds its journal entry.
pub const MAX_RECORDS: usize = 8192;

/// What a record starts with, unless its value is headerless.
pub const HEADER: PageCount = PageCount(1);

/// The bytes of a header page that come before the key.
pub const HEADER_FIELDS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Extent {
    pub start: PageNo,
    pub pages: PageCount,
}

impl Extent {
    pub fn between(start: PageNo, end: PageNo) -> Self {
        Self { start, pages: end - start }
    }

    pub fn end(self) -> PageNo {
        self.start + self.pages
    }

    /// As numbers, packed extents sort by where they start.
    pub fn pack(self) -> [u8; 8] {
        (self.start.0 << 16 | self.pages.0).to_le_bytes()
    }

    #[inline]
    pub fn unpack(bytes: [u8; 8]) -> Self {
        let packed = u64::from_le_bytes(bytes);
        Self { start: PageNo(packed >> 16), pages: PageCount(packed & 0xffff) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub index: u16,
    pub has_header: bool,
    pub extent: Extent,
    /// Where its payload starts in the value.
    pub offset: ValueOffset,
    pub len: usize,
}

impl Record {
    /// Whether its payload lies in its header page.
    pub fn is_inline(&self) -> bool {
        self.has_header && self.extent.pages == HEADER
    }

    pub fn end(&self) -> ValueOffset {
        self.offset + self.len
    }

    /// Where its payload starts, from the start of the record.
    #[inline]
    pub fn payload_start(&self, key_len: usize) -> usize {
        payload_start(self.has_header, self.is_inline(), key_len)
    }
}

#[inline]
pub(super) fn payload_start(has_header: bool, is_inline: bool, key_len: usize) -> usize {
    match (has_header, is_inline) {
        (false, _) => 0,
        (true, true) => HEADER_FIELDS + key_len,
        (true, false) => PAGE,
    }
}

/// The record that follows `before`, or the first, in a value of `size` bytes.
#[inline(always)]
pub(super) fn record_after(
    extents: &[[u8; 8]],
    size: usize,
    has_header: bool,
    before: Option<&Record>,
) -> Option<Record> {
    let (index, offset) = before.map_or((0, ValueOffset(0)), |before| (before.index + 1, before.end()));
    let extent = Extent::unpack(*extents.get(usize::from(index))?);
    let pages = if has_header && extent.pages > HEADER { extent.pages - HEADER } else { extent.pages };
    Some(Record { index, has_header, extent, offset, len: pages.buffer_len().min(size - offset.0) })
}

/// The most payload that fits in the header page beside a key.
pub fn inline_capacity(key_len: usize) -> usize {
    PAGE - HEADER_FIELDS - key_len
}
