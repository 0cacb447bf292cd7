//! One worker's DMA memory, and the move-only buffers cut from it.
//!
//! Invariants:
//! - No two buffers overlap, and a range is free again only when its buffer is dropped or spilled, and
//!   has no [`Loan`] left.
//! - A spilled buffer has no address for DMA until it is restored.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut, Range};
use std::rc::Rc;
use std::sync::Arc;

use super::slabs::{MIN_SHARED, Slabs, Taken, cell_size};
use super::{Buffer, Charge, Quota, Region, Use};
use nvmerail_proto::limits::{MAX_RECORD, PAGE, narrow};

/// An arena allocates only when it has more buffers in use than this, and than ever before.
const FIRST_DESCRIPTORS: usize = 1024;

#[derive(Clone)]
pub struct Arena(Rc<Shared>);

struct Shared {
    region: Arc<Region>,
    slabs: RefCell<Slabs>,
    #[allow(clippy::vec_box, reason = "the boxes are what is reused")]
    spare_descriptors: RefCell<Vec<Box<Descriptor>>>,
    /// How many of its buffers are on the heap.
    spilled: Cell<usize>,
}

impl Arena {
    /// The most whole slabs that fit in 1 GiB, io_uring's limit for one fixed buffer.
    /// No [`Buf`] crosses a multiple of this offset.
    pub const SEGMENT: usize = (1 << 30) / MAX_RECORD * MAX_RECORD;

    pub fn new(region: Region) -> Self {
        let slabs = RefCell::new(Slabs::new(region.size() / MAX_RECORD));
        let descriptors = FIRST_DESCRIPTORS.min(region.size() / PAGE);
        let spare_descriptors = RefCell::new((0..descriptors).map(|_| Box::default()).collect());
        Self(Rc::new(Shared { region: Arc::new(region), slabs, spare_descriptors, spilled: Cell::new(0) }))
    }

    /// The bytes of arena that `count` buffers of `len` bytes occupy.
    pub fn footprint(count: usize, len: usize) -> usize {
        count.div_ceil(MAX_RECORD / cell_size(len)) * MAX_RECORD
    }

    pub fn region(&self) -> &Arc<Region> {
        &self.0.region
    }

    /// Its memory as io_uring's fixed buffers. Offset `n` lies in number `n / SEGMENT`.
    pub fn segments(&self) -> Vec<libc::iovec> {
        let (base, len) = (self.region().base().as_ptr(), self.region().size());
        let segment = |offset| libc::iovec {
            iov_base: base.wrapping_add(offset).cast(),
            iov_len: Self::SEGMENT.min(len - offset),
        };
        (0..len).step_by(Self::SEGMENT).map(segment).collect()
    }

    /// `None` unless `bytes` are at least 64 KiB of one of its buffers.
    pub fn lend(&self, bytes: &[u8]) -> Option<Loan> {
        let offset = bytes.as_ptr().addr().wrapping_sub(self.region().base().addr().get());
        (bytes.len() >= MIN_SHARED && offset < self.region().size())
            .then(|| Loan { arena: self.clone(), cell: self.0.slabs.borrow_mut().share(offset) })
    }

    /// The bytes in slabs that are wholly free.
    pub fn free_bytes(&self) -> usize {
        self.0.slabs.borrow().empty_slabs() * MAX_RECORD
    }

    pub fn has_spilled(&self) -> bool {
        self.0.spilled.get() > 0
    }

    /// Takes a page-aligned buffer of at most one record. It holds whatever its last user left.
    #[inline(always)]
    pub fn take(&self, len: usize) -> Option<Buf> {
        let cell = self.0.slabs.borrow_mut().take(len)?;
        let mut descriptor = self.0.spare_descriptors.borrow_mut().pop().unwrap_or_default();
        (descriptor.arena, descriptor.cell, descriptor.len) = (Some(self.clone()), cell, len);
        Some(Buf(ManuallyDrop::new(descriptor)))
    }

    /// As [`take`](Self::take), counted against `account` until the buffer is dropped.
    #[inline(always)]
    pub fn take_for(&self, len: usize, account: &Account) -> Option<Buf> {
        let mut buf = self.take(len)?;
        account.0.held.set(account.held() + len);
        account.0.held_by_group.update(|held| held + len);
        buf.0.account = Some(account.clone());
        Some(buf)
    }
}

/// Keeps a buffer's range from being reused while the kernel still reads it, even if the buffer is dropped or spilled.
pub struct Loan {
    arena: Arena,
    cell: Taken,
}

impl Loan {
    /// Where the bytes that were lent start in the arena.
    pub fn offset(&self) -> usize {
        self.cell.offset
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.arena.0.slabs.borrow_mut().give_back(self.cell);
    }
}

/// How much of an arena one user holds, wherever its buffers are.
#[derive(Clone, Default)]
pub struct Account(Rc<Balance>);

#[derive(Default)]
struct Balance {
    held: Cell<usize>,
    held_by_group: Rc<Cell<usize>>,
    spilled: Cell<usize>,
}

impl Account {
    /// A new account in the same group.
    pub fn sibling(&self) -> Self {
        Self(Rc::new(Balance { held_by_group: Rc::clone(&self.0.held_by_group), ..Balance::default() }))
    }

    pub fn held_by_group(&self) -> usize {
        self.0.held_by_group.get()
    }

    pub fn held(&self) -> usize {
        self.0.held.get()
    }

    pub fn has_spilled(&self) -> bool {
        self.0.spilled.get() > 0
    }
}

/// A range of an arena. Dropping it makes the range free, so hardware must be done with it.
///
/// One that must wait for long can be [spilled](Self::spill) to the heap, where no hardware reaches it.
// It changes hands a dozen times in a GET, and one word does that in a register.
pub struct Buf(ManuallyDrop<Box<Descriptor>>);

#[derive(Default)]
struct Descriptor {
    /// `None` while the descriptor is spare, or it would keep its own arena alive.
    arena: Option<Arena>,
    cell: Taken,
    len: usize,
    account: Option<Account>,
    spilled: Option<Box<Spilled>>,
}

struct Spilled {
    bytes: Box<[u8]>,
    _charge: Charge,
}

/// Faulting all pages in with one call is much faster than one fault for each.
fn copy_to_heap(bytes: &[u8]) -> Box<[u8]> {
    let mut copy = Vec::<u8>::with_capacity(bytes.len());
    let skip = copy.as_ptr().align_offset(PAGE);
    let (start, len) = (copy.as_mut_ptr().wrapping_add(skip), bytes.len().saturating_sub(skip) / PAGE * PAGE);
    // SAFETY: the range lies within the allocation, and this advice changes no byte. If it fails, the copy faults.
    unsafe { libc::madvise(start.cast(), len, libc::MADV_POPULATE_WRITE) };
    copy.extend_from_slice(bytes);
    copy.into()
}

impl Buf {
    #[inline(always)]
    fn arena(&self) -> &Arena {
        self.0.arena.as_ref().expect("a descriptor in use has its arena")
    }

    /// Where it starts in its arena.
    pub fn offset(&self) -> usize {
        self.0.cell.offset
    }

    pub fn belongs_to(&self, region: &Arc<Region>) -> bool {
        Arc::ptr_eq(self.arena().region(), region) && !self.is_spilled()
    }

    #[inline(always)]
    pub fn is_spilled(&self) -> bool {
        self.0.spilled.is_some()
    }

    /// Moves the bytes to the heap and frees their range. Returns `false` if the quota has no space.
    pub fn spill(&mut self, quota: &Arc<Quota>) -> bool {
        if !self.is_spilled() {
            // It is tried again and again, which should not count as a refusal each time.
            let charge =
                (quota.available(Use::Bulk) >= self.0.len).then(|| quota.charge(Use::Bulk, self.0.len));
            let Some(charge) = charge.flatten() else { return false };
            self.0.spilled = Some(Box::new(Spilled { bytes: copy_to_heap(self), _charge: charge }));
            self.arena().0.slabs.borrow_mut().give_back(self.0.cell);
            self.count_spill(|count| count + 1);
        }
        true
    }

    /// Moves the bytes back, if they were spilled. Returns `false` if the arena has no space.
    #[inline]
    pub fn restore(&mut self) -> bool {
        if self.is_spilled() {
            let Some(cell) = self.arena().0.slabs.borrow_mut().take(self.0.len) else { return false };
            self.0.cell = cell;
            self.0.spilled.take().into_iter().for_each(|spilled| self.copy_from_slice(&spilled.bytes));
            self.count_spill(|count| count - 1);
        }
        true
    }

    fn count_spill(&self, change: fn(usize) -> usize) {
        self.arena().0.spilled.update(change);
        self.0.account.iter().for_each(|account| account.0.spilled.update(change));
    }

    /// Stops counting against its user.
    #[inline(always)]
    pub fn leave_account(&mut self) {
        if let Some(Account(balance)) = self.0.account.take() {
            balance.held.update(|held| held - self.0.len);
            balance.held_by_group.update(|held| held - self.0.len);
            if self.is_spilled() {
                balance.spilled.update(|count| count - 1);
            }
        }
    }

    #[inline(always)]
    pub fn slice(self, range: Range<usize>) -> Slice {
        assert!(range.start <= range.end && range.end <= self.0.len);
        Slice { buf: self, bounds: u64::from(narrow::<u32, _>(range.end)) << 32 | range.start as u64 }
    }

    #[inline(always)]
    fn start(&self) -> *mut u8 {
        assert!(!self.is_spilled(), "a spilled buffer has no place in the arena");
        self.arena().region().base().as_ptr().wrapping_add(self.0.cell.offset)
    }
}

impl Deref for Buf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        if let Some(spilled) = &self.0.spilled {
            return &spilled.bytes;
        }
        // SAFETY: the slabs gave this range to this `Buf` alone, which keeps the region mapped.
        unsafe { std::slice::from_raw_parts(self.start(), self.0.len) }
    }
}

impl DerefMut for Buf {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        if !self.is_spilled() {
            // SAFETY: as in `deref`, and `&mut self` excludes every other borrow.
            return unsafe { std::slice::from_raw_parts_mut(self.start(), self.0.len) };
        }
        &mut self.0.spilled.as_mut().expect("it is spilled").bytes
    }
}

impl Drop for Buf {
    fn drop(&mut self) {
        self.leave_account();
        match self.0.spilled.take() {
            Some(_) => self.count_spill(|count| count - 1),
            None => self.arena().0.slabs.borrow_mut().give_back(self.0.cell),
        }
        // SAFETY: `self` is being dropped, so nothing reads the field again.
        let mut descriptor = unsafe { ManuallyDrop::take(&mut self.0) };
        if let Some(arena) = descriptor.arena.take() {
            arena.0.spare_descriptors.borrow_mut().push(descriptor);
        }
    }
}

/// A whole [`Buf`] on loan to an operation that concerns only a part of it.
pub struct Slice {
    buf: Buf,
    /// The end above the start. A struct of two words is passed in registers.
    bounds: u64,
}

impl Slice {
    #[inline(always)]
    fn range(&self) -> Range<usize> {
        narrow(self.bounds & u64::from(u32::MAX))..narrow(self.bounds >> 32)
    }

    pub fn buf(&self) -> &Buf {
        &self.buf
    }

    pub fn buf_mut(&mut self) -> &mut Buf {
        &mut self.buf
    }

    #[inline]
    pub fn into_buf(self) -> Buf {
        self.buf
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.range().len()
    }

    /// The address for DMA. No reference is made, so hardware may be writing there.
    #[inline]
    pub fn address(&self) -> *mut u8 {
        self.buf.start().wrapping_add(self.range().start)
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.buf[self.range()]
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let range = self.range();
        &mut self.buf[range]
    }
}

impl Slice {
    /// Makes its bytes usable by a client. It must not have been spilled.
    pub fn lend(self) -> (Buffer, LentSlice) {
        assert!(self.buf.0.spilled.is_none(), "only the arena is lent");
        let (region, range) = (Arc::clone(self.buf.arena().region()), self.range());
        // SAFETY: the slice alone covers these bytes, and is out of reach until the buffer has been given back.
        let buffer = unsafe { Buffer::within(region, self.buf.0.cell.offset + range.start, range.len()) };
        (buffer, LentSlice(ManuallyDrop::new(self)))
    }
}

/// A slice whose bytes a client's [`Buffer`] stands for. Dropping it leaks them.
pub struct LentSlice(ManuallyDrop<Slice>);

impl LentSlice {
    pub fn take_back(self, buffer: Buffer) -> Slice {
        let is_whole = (buffer.address(), buffer.size()) == (self.0.address(), self.0.size());
        assert!(is_whole, "a slice comes back with its own buffer");
        ManuallyDrop::into_inner(self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use nvmerail_proto::config::Pages;

    #[test]
    fn a_range_that_is_lent_stays_taken_until_its_buffer_and_every_loan_are_gone() {
        let arena = Arena::new(Region::map(MAX_RECORD, Pages::Small, None, &mut Vec::new()).unwrap());
        for (len, spills) in [(MIN_SHARED, false), (MAX_RECORD, false), (MAX_RECORD, true)] {
            let mut bufs = Vec::from_iter(std::iter::from_fn(|| arena.take(len)));
            let mut last = bufs.pop().unwrap();
            let [first, second] = [0, len - MIN_SHARED].map(|start| arena.lend(&last[start..]).unwrap());
            assert!(arena.lend(&last[..MIN_SHARED - 1]).is_none() && arena.lend(&vec![0; len]).is_none());
            if spills {
                assert!(last.spill(&Quota::unlimited()) && arena.lend(&last).is_none());
            }
            drop((last, first));
            assert!(arena.take(len).is_none());
            drop(second);
            assert!(arena.take(len).is_some());
        }
    }

    #[test]
    fn a_spilled_buffer_frees_its_range_and_keeps_its_bytes() {
        let arena = Arena::new(Region::map(MAX_RECORD, Pages::Small, None, &mut Vec::new()).unwrap());
        let (quota, account) = (Quota::unlimited(), Account::default());
        let mut buf = arena.take_for(MAX_RECORD, &account).unwrap();
        buf.fill(1);
        assert!(buf.spill(&quota) && account.has_spilled() && quota.used() == MAX_RECORD as u64);
        let mut other = arena.take(MAX_RECORD).unwrap();
        other.fill(2);
        assert!(!buf.restore());
        drop(other);
        assert!(buf.restore() && buf.iter().all(|&byte| byte == 1));
        assert!(!account.has_spilled() && !arena.has_spilled() && quota.used() == 0);
        quota.set_limit(MAX_RECORD as u64);
        assert!(!buf.spill(&quota) && arena.free_bytes() == 0);
    }
}
