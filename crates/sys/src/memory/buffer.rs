//! Memory that a client's caller owns and lends to operations.

use std::fmt;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use super::mapping::HUGE_2M;
use super::{MemoryError, Region};
use nvmerail_proto::config::Pages;
use nvmerail_proto::limits::MAX_VALUE;

/// Registered memory that values are read into and written from without a copy.
///
/// An operation takes the buffer and its completion hands it back, so the network never touches a
/// buffer that you hold. It dereferences to its bytes, which start out as zeros.
pub struct Buffer {
    region: Arc<Region>,
    offset: usize,
    len: usize,
}

impl Buffer {
    /// Cuts `count` buffers from one new mapping, on hugepages where it is large enough.
    #[doc(hidden)]
    pub fn allocate(count: usize, len: usize) -> Result<Vec<Self>, MemoryError> {
        assert!(len <= MAX_VALUE);
        let stride = len.next_multiple_of(64);
        let total = stride.saturating_mul(count).min(1 << 46);
        let pages = if total >= HUGE_2M { Pages::Auto } else { Pages::Small };
        let region = Arc::new(Region::map(total, pages, None, &mut Vec::new())?);
        assert!(stride * count <= region.size());
        let cut = |index| Self { region: Arc::clone(&region), offset: index * stride, len };
        Ok((0..count).map(cut).collect())
    }

    /// The kind of pages that the buffer lies on.
    pub fn pages(&self) -> Pages {
        self.region.pages()
    }

    #[doc(hidden)]
    pub fn region(&self) -> &Arc<Region> {
        &self.region
    }

    #[doc(hidden)]
    pub fn size(&self) -> usize {
        self.len
    }

    /// The address for DMA. No reference is made, so a NIC may be writing there.
    #[doc(hidden)]
    pub fn address(&self) -> *mut u8 {
        self.region.base().as_ptr().wrapping_add(self.offset)
    }

    /// Borrows one part alone, while a NIC may still be writing to the others.
    #[doc(hidden)]
    pub fn part(&mut self, range: Range<usize>) -> Option<&mut [u8]> {
        (range.start <= range.end && range.end <= self.len).then(|| {
            // SAFETY: the range lies in this buffer, which alone covers it and keeps it mapped.
            unsafe { std::slice::from_raw_parts_mut(self.address().add(range.start), range.len()) }
        })
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `allocate` gave this range to this buffer alone, which keeps the region mapped.
        unsafe { std::slice::from_raw_parts(self.address(), self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` excludes every other borrow.
        unsafe { std::slice::from_raw_parts_mut(self.address(), self.len) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len).finish_non_exhaustive()
    }
}
