//! Memory that a client's caller owns and lends to operations.

use std::fmt;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::Arc;

use super::mapping::HUGE_2M;
use super::{MemoryError, Region};
use nvmerail_proto::config::Pages;
use nvmerail_proto::limits::MAX_VALUE;

/// Registered memory that values are read into and written from without a copy.
///
/// An operation takes the buffer and its completion hands it back, so the network never touches a
/// buffer that you hold. It dereferences to its bytes.
///
/// Get one from `Client::buffers`, filled with zeros, or make one of memory that you have already. A child
/// of `fork` inherits only the second kind, and finds the first kind empty.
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

    /// Makes a buffer of any memory. `owner` is dropped once no NIC can touch that memory any more.
    ///
    /// # Safety
    /// The bytes must stay valid for as long as `owner` lives, and must be reached through this buffer
    /// alone while it is borrowed or lent to an operation. Without `is_writable` it may only be read.
    pub unsafe fn from_raw_parts(
        start: NonNull<u8>,
        len: usize,
        is_writable: bool,
        owner: impl Send + 'static,
    ) -> Self {
        Self { region: Arc::new(Region::of_caller(start, len, is_writable, Box::new(owner))), offset: 0, len }
    }

    /// # Safety
    /// The range must lie in the region, and be reached through this buffer alone.
    pub(super) unsafe fn within(region: Arc<Region>, offset: usize, len: usize) -> Self {
        Self { region, offset, len }
    }

    /// Keeps the first `at` bytes, and returns the rest. Both share one registration.
    ///
    /// # Panics
    /// If `at` is past the end.
    pub fn split_off(&mut self, at: usize) -> Self {
        // SAFETY: this buffer gives up those bytes below.
        let rest = unsafe { self.alias(at..self.len) };
        self.len = at;
        rest
    }

    /// A second buffer over some of the same bytes, with the same registration.
    ///
    /// # Safety
    /// While one of two buffers that overlap is written to, the other must not be used.
    ///
    /// # Panics
    /// If the range is not within this buffer.
    pub unsafe fn alias(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len, "the range is outside the buffer");
        Self { region: Arc::clone(&self.region), offset: self.offset + range.start, len: range.len() }
    }

    /// The kind of pages that the buffer lies on. Memory of your own counts as small pages.
    pub fn pages(&self) -> Pages {
        self.region.pages()
    }

    #[doc(hidden)]
    pub fn region(&self) -> &Arc<Region> {
        &self.region
    }

    #[doc(hidden)]
    #[inline]
    pub fn size(&self) -> usize {
        if self.region.is_mapped() { self.len } else { 0 }
    }

    /// The address for DMA. No reference is made, so a NIC may be writing there.
    #[doc(hidden)]
    pub fn address(&self) -> *mut u8 {
        self.region.base().as_ptr().wrapping_add(self.offset)
    }

    /// Borrows one part alone, while a NIC may still be writing to the others.
    #[doc(hidden)]
    pub fn part(&mut self, range: Range<usize>) -> Option<&mut [u8]> {
        (range.start <= range.end && range.end <= self.size()).then(|| {
            // SAFETY: the range lies in this buffer, which alone covers it and keeps it mapped.
            unsafe { std::slice::from_raw_parts_mut(self.address().add(range.start), range.len()) }
        })
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(mut bytes: Vec<u8>) -> Self {
        let start = NonNull::new(bytes.as_mut_ptr()).expect("a vector's address is never null");
        // SAFETY: the vector owns the bytes, which stay in place when it moves, and nothing else can reach it.
        unsafe { Self::from_raw_parts(start, bytes.len(), true, bytes) }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: this range belongs to this buffer alone, which keeps the region mapped.
        unsafe { std::slice::from_raw_parts(self.address(), self.size()) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` excludes every other borrow.
        unsafe { std::slice::from_raw_parts_mut(self.address(), self.size()) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.size()).finish_non_exhaustive()
    }
}
