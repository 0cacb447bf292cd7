//! One worker's DMA memory, and the move-only buffers cut from it.

use std::cell::{Cell, RefCell};
use std::ops::{Deref, DerefMut, Range};
use std::rc::Rc;
use std::sync::Arc;

use super::Region;
use super::slabs::{Slabs, cell_size};
use crate::limits::MAX_RECORD;

#[derive(Clone)]
pub struct Arena(Rc<Shared>);

struct Shared {
    region: Arc<Region>,
    slabs: RefCell<Slabs>,
}

impl Arena {
    /// The most whole slots that fit in 1 GiB, io_uring's limit for one fixed buffer.
    /// No [`Buf`] crosses a multiple of this offset.
    pub const SEGMENT: usize = (1 << 30) / MAX_RECORD * MAX_RECORD;

    pub fn new(region: Region) -> Self {
        let slabs = RefCell::new(Slabs::new(region.size() / MAX_RECORD));
        Self(Rc::new(Shared { region: Arc::new(region), slabs }))
    }

    /// The bytes of arena that `count` buffers of `len` bytes occupy.
    pub fn footprint(count: usize, len: usize) -> usize {
        count.div_ceil(MAX_RECORD / cell_size(len)) * MAX_RECORD
    }

    pub fn region(&self) -> &Arc<Region> {
        &self.0.region
    }

    /// The bytes in slots that are wholly free.
    pub fn free_bytes(&self) -> usize {
        self.0.slabs.borrow().empty_slots() * MAX_RECORD
    }

    /// Takes a page-aligned buffer of at most one record. It holds whatever its last user left.
    #[inline(always)]
    pub fn take(&self, len: usize) -> Option<Buf> {
        let offset = self.0.slabs.borrow_mut().take(len)?;
        Some(Buf { arena: self.clone(), offset, len, account: None })
    }

    /// As [`take`](Self::take), counted against `account` until the buffer is dropped.
    #[inline(always)]
    pub fn take_for(&self, len: usize, account: &Account) -> Option<Buf> {
        let mut buf = self.take(len)?;
        account.0.set(account.held() + len);
        buf.account = Some(account.clone());
        Some(buf)
    }
}

/// How much of an arena one user holds, wherever its buffers are.
#[derive(Clone, Default)]
pub struct Account(Rc<Cell<usize>>);

impl Account {
    pub fn held(&self) -> usize {
        self.0.get()
    }
}

/// A range of an arena. Dropping it makes the range free, so hardware must be done with it.
pub struct Buf {
    arena: Arena,
    offset: usize,
    len: usize,
    account: Option<Account>,
}

impl Buf {
    /// Where it starts in its arena.
    pub fn offset(&self) -> usize {
        self.offset
    }

    pub fn belongs_to(&self, region: &Arc<Region>) -> bool {
        Arc::ptr_eq(self.arena.region(), region)
    }

    #[inline(always)]
    pub fn slice(self, range: Range<usize>) -> Slice {
        assert!(range.start <= range.end && range.end <= self.len);
        Slice { buf: self, range }
    }

    fn start(&self) -> *mut u8 {
        self.arena.region().base().as_ptr().wrapping_add(self.offset)
    }
}

impl Deref for Buf {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the slabs gave this range to this `Buf` alone, which keeps the region mapped.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }
}

impl DerefMut for Buf {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` excludes every other borrow.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl Drop for Buf {
    fn drop(&mut self) {
        self.arena.0.slabs.borrow_mut().give_back(self.offset);
        if let Some(account) = &self.account {
            account.0.set(account.held() - self.len);
        }
    }
}

/// A whole [`Buf`] on loan to an operation that concerns only a part of it.
pub struct Slice {
    buf: Buf,
    range: Range<usize>,
}

impl Slice {
    pub fn buf(&self) -> &Buf {
        &self.buf
    }

    pub fn into_buf(self) -> Buf {
        self.buf
    }

    pub fn size(&self) -> usize {
        self.range.len()
    }

    /// The address for DMA. No reference is made, so hardware may be writing there.
    pub fn address(&self) -> *mut u8 {
        self.buf.start().wrapping_add(self.range.start)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.buf[self.range.clone()]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.buf[self.range.clone()]
    }
}
