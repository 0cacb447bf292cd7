//! What the index knows of a stored value: its key, version and size, and where its records lie.
//!
//! Records follow each other in the value. None crosses a multiple of 1 MiB, and all but the last
//! hold a whole number of pages, so their extents alone give each one's offset and length.

use std::sync::atomic::{AtomicU32, Ordering};

use triomphe::ThinArc;

use nvmerail_device::{PageCount, PageNo};
use nvmerail_proto::limits::{CHUNK, MAX_KEY, MAX_VALUE, PAGE, narrow};
use nvmerail_proto::offset::ValueOffset;
use nvmerail_proto::wire::Version;

/// The most records of one value, which bounds its journal entry.
pub const MAX_RECORDS: usize = 8192;

/// Every record starts with a header.
pub const HEADER: PageCount = PageCount(1);

/// The bytes of a header page that come before the key.
pub const HEADER_FIELDS: usize = 128;

/// The pages of one record: its header, then its payload.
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

    pub fn pack(self) -> [u8; 8] {
        (self.start.0 << 16 | self.pages.0).to_le_bytes()
    }

    pub fn unpack(bytes: [u8; 8]) -> Self {
        let packed = u64::from_le_bytes(bytes);
        Self { start: PageNo(packed >> 16), pages: PageCount(packed & 0xffff) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub index: usize,
    pub extent: Extent,
    /// Where its payload starts in the value.
    pub offset: ValueOffset,
    pub len: usize,
}

impl Record {
    /// Whether its payload lies in its header page.
    pub fn is_inline(&self) -> bool {
        self.extent.pages == HEADER
    }

    pub fn end(&self) -> ValueOffset {
        self.offset + self.len
    }
}

struct Fixed {
    version: Version,
    size: u32,
    key_len: u16,
    /// The `Arc`'s own count cannot tell exactly one thread that its reference was the last.
    references: AtomicU32,
    /// By its drive's clock. It lies in what would be padding, beside the count that a read changes anyway.
    last_used: AtomicU32,
}

/// One allocation, shared by the index and the reads in flight. Holding it keeps its space from
/// being reused; hand it to [`Drive::release`](super::Drive::release) when done.
pub struct Value(ThinArc<Fixed, u8>);

impl Value {
    /// `tail` is the key, then the packed extents. `None` unless they fit `size` exactly.
    pub fn from_parts(version: Version, size: usize, key_len: usize, tail: &[u8]) -> Option<Self> {
        let records = tail.len().checked_sub(key_len)? / 8;
        if !(1..=MAX_KEY).contains(&key_len) || size > MAX_VALUE || records > MAX_RECORDS || version.0 == 0 {
            return None;
        }
        let fixed = Fixed {
            version,
            size: narrow(size),
            key_len: narrow(key_len),
            references: AtomicU32::new(1),
            last_used: AtomicU32::new(0),
        };
        let value = Self(ThinArc::from_header_and_slice(fixed, tail));
        let mut covered = ValueOffset(0);
        for record in value.records() {
            let fits = match record.extent.pages {
                HEADER => record.offset.within_chunk() == 0 && record.len <= inline_capacity(key_len),
                pages => pages == HEADER + PageCount::holding(record.len),
            };
            if !fits || record.len == 0 || record.offset.within_chunk() + record.len > CHUNK {
                return None;
            }
            covered = record.end();
        }
        (covered.0 == size).then_some(value)
    }

    #[cfg(any(test, fuzzing))]
    pub fn new(key: &[u8], version: Version, size: usize, extents: &[Extent]) -> Self {
        let mut tail = smallvec::SmallVec::<[u8; 128]>::from_slice(key);
        extents.iter().for_each(|extent| tail.extend_from_slice(&extent.pack()));
        Self::from_parts(version, size, key.len(), &tail).expect("the allocator fits extents to the size")
    }

    pub fn key(&self) -> &[u8] {
        &self.0.slice[..usize::from(self.0.header.header.key_len)]
    }

    pub fn version(&self) -> Version {
        self.0.header.header.version
    }

    pub fn size(&self) -> usize {
        self.0.header.header.size as usize
    }

    /// The space that it takes on its drive, headers included.
    pub fn pages(&self) -> PageCount {
        self.extents().map(|extent| extent.pages).sum()
    }

    pub(super) fn last_used(&self) -> &AtomicU32 {
        &self.0.header.header.last_used
    }

    /// The key, then the packed extents.
    pub fn tail(&self) -> &[u8] {
        &self.0.slice
    }

    pub fn extents(&self) -> impl ExactSizeIterator<Item = Extent> {
        self.packed_extents().iter().copied().map(Extent::unpack)
    }

    fn packed_extents(&self) -> &[[u8; 8]] {
        self.0.slice[self.key().len()..].as_chunks().0
    }

    pub fn record_after(&self, record: &Record) -> Option<Record> {
        record_after(self.packed_extents(), self.size(), Some(record))
    }

    pub fn records(&self) -> impl Iterator<Item = Record> {
        std::iter::successors(record_after(self.packed_extents(), self.size(), None), |it| {
            self.record_after(it)
        })
    }

    /// Drops a reference. Returns the value if that was the last one, so that its space can be freed.
    #[inline]
    pub(super) fn release(self) -> Option<Self> {
        (self.0.header.header.references.fetch_sub(1, Ordering::AcqRel) == 1).then_some(self)
    }

    /// Another reference, which must be released too.
    pub fn hold(&self) -> Self {
        self.0.header.header.references.fetch_add(1, Ordering::Relaxed);
        Self(self.0.clone())
    }
}

/// The record that follows `before`, or the first, in a value of `size` bytes.
#[inline]
pub(super) fn record_after(extents: &[[u8; 8]], size: usize, before: Option<&Record>) -> Option<Record> {
    let (index, offset) = before.map_or((0, ValueOffset(0)), |before| (before.index + 1, before.end()));
    let extent = Extent::unpack(*extents.get(index)?);
    let capacity = if extent.pages > HEADER { (extent.pages - HEADER).buffer_len() } else { PAGE };
    Some(Record { index, extent, offset, len: capacity.min(size - offset.0) })
}

/// The most payload that fits in the header page beside a key.
pub fn inline_capacity(key_len: usize) -> usize {
    PAGE - HEADER_FIELDS - key_len
}
