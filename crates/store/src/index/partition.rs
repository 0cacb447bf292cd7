//! The values of one range of sort keys: packed one after another, with a hash table of their offsets.
//!
//! A general hash table would double its size now and then, and need an allocation for each value. This is
//! small enough to be rebuilt whenever it is full, at just the size that it needs.
//!
//! Invariants:
//! - Every cell that is current or held has a slot, and a key has at most one current cell.
//! - The table always has an empty slot, which ends each probe.

use std::hint::select_unpredictable;
use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering};

use smallvec::SmallVec;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{Hold, is_version};
use crate::{SortKey, Value};
use nvmerail_proto::limits::narrow;
use nvmerail_sys::memory::prefetch;

/// The value has been replaced or deleted. Its cell stays for as long as it is held.
const RETIRED: u32 = 1 << 31;
/// It was committed after the running checkpoint began, which has yet to reach it.
const SKIPS_CHECKPOINT: u32 = 1 << 30;
const HOLDS: u32 = SKIPS_CHECKPOINT - 1;

/// What comes before each value.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct CellHead {
    /// The flags above, and the number of holds.
    state: U32,
    /// By its drive's clock.
    last_used: U32,
}

impl CellHead {
    pub fn new(last_used: u32, skips_checkpoint: bool) -> Self {
        Self { state: U32::new(u32::from(skips_checkpoint) * SKIPS_CHECKPOINT), last_used: last_used.into() }
    }

    pub fn of(cell: &[u8]) -> &Self {
        Self::ref_from_prefix(cell).expect("a cell is whole").0
    }

    fn is_garbage(&self) -> bool {
        self.state.get() & (RETIRED | HOLDS) == RETIRED
    }
}

/// A value in a locked part of the index.
pub struct Cell<'a> {
    head: &'a mut CellHead,
    value: &'a Value,
    place: Place,
}

impl Deref for Cell<'_> {
    type Target = Value;

    #[inline]
    fn deref(&self) -> &Value {
        self.value
    }
}

impl Cell<'_> {
    pub fn last_used(&self) -> u32 {
        self.head.last_used.get()
    }

    #[inline]
    pub(crate) fn set_last_used(&mut self, time: u32) {
        self.head.last_used.set(time);
    }

    /// `sort_key` is that of its key.
    #[inline(always)]
    pub fn hold(&mut self, sort_key: SortKey) -> Hold {
        self.head.state += 1;
        let first_extent = self.first_extent();
        Hold { summary: self.summary(sort_key), place: self.place, first_extent, is_released: false }
    }

    #[inline(always)]
    fn first_extent(&self) -> [u8; 8] {
        self.packed_extents().first().copied().unwrap_or_default()
    }

    /// Whether the checkpoint that has now reached it must leave it out. The next one need not.
    pub(crate) fn take_checkpoint_skip(&mut self) -> bool {
        let state = self.head.state.get();
        self.head.state.set(state & !SKIPS_CHECKPOINT);
        state & SKIPS_CHECKPOINT != 0
    }

    #[inline]
    pub(super) fn is_current(&self) -> bool {
        self.head.state.get() & RETIRED == 0
    }

    #[inline]
    pub(super) fn is_held(&self) -> bool {
        self.head.state.get() & HOLDS != 0
    }

    fn len(&self) -> usize {
        len_of_cell(self.value)
    }
}

#[inline]
pub fn len_of_cell(value: &Value) -> usize {
    size_of::<CellHead>() + size_of_val(value)
}

/// The place of a cell's slot, until its partition changes.
#[derive(Clone, Copy)]
pub struct Slot(usize);

/// Where a cell lies, until its partition is rebuilt.
#[derive(Clone, Copy)]
pub struct Place {
    build: u64,
    offset: usize,
}

/// Numbers the builds of all partitions, so that a [`Place`] fits only the one that it came from.
static BUILDS: AtomicU64 = AtomicU64::new(1);

#[derive(Default)]
pub struct Partition {
    /// The lowest sort key that belongs here.
    pub start: SortKey,
    /// 0 is empty. Any other has 1 plus a cell's offset in its low bits, and bits of the key's hash above.
    slots: Vec<u32>,
    /// It never grows beyond the capacity that it was last rebuilt with.
    cells: Vec<u8>,
    /// The bits of a slot that hold an offset.
    offset_mask: u32,
    build: u64,
    used_slots: usize,
    garbage: usize,
    /// No current value expires before this.
    earliest_expiry: u64,
}

/// A cell as its bytes, and its value.
pub type Packed<'a> = (&'a [u8], &'a Value);

impl Partition {
    pub fn new(start: SortKey) -> Self {
        Self { start, ..Self::default() }
    }

    /// Drops the garbage and the cells that `keep` refuses, and takes in `added`. It then has room for one
    /// more cell of `room` bytes, and for one part in `slack` more than all of those.
    ///
    /// It resizes its allocations instead of making new ones. Those would come from this thread's heap, and
    /// leave the memory that recovery's threads allocated unused.
    pub fn rebuild<'a>(
        &mut self,
        mut keep: impl FnMut() -> bool,
        added: impl Iterator<Item = Packed<'a>> + Clone,
        room: usize,
        slack: usize,
    ) {
        self.build = BUILDS.fetch_add(1, Ordering::Relaxed);
        let (mut offset, mut kept, mut count) = (0, 0, usize::from(room > 0));
        while offset < self.cells.len() {
            let cell = self.cell_at(offset);
            let (len, is_kept) = (cell.len(), !cell.head.is_garbage() && keep());
            if is_kept && kept < offset {
                self.cells.copy_within(offset..offset + len, kept);
            }
            (offset, kept, count) =
                (offset + len, kept + len * usize::from(is_kept), count + usize::from(is_kept));
        }
        self.cells.truncate(kept);
        let (count, bytes) =
            added.clone().fold((count, kept + room), |(count, sum), (cell, _)| (count + 1, sum + cell.len()));
        set_capacity(&mut self.cells, bytes + bytes / slack);
        self.offset_mask = u32::MAX >> narrow::<u32, _>(self.cells.capacity() | 1).leading_zeros();
        added.for_each(|(cell, _)| self.cells.extend_from_slice(cell));

        let slots = ((count + count / slack) * 5).div_ceil(4);
        self.slots.clear();
        set_capacity(&mut self.slots, slots);
        self.slots.resize(slots, 0);
        (self.used_slots, self.garbage, offset) = (0, 0, 0);
        // In a pass of their own the hashes overlap.
        let mut hashes = SmallVec::<[_; 512]>::new();
        let mut earliest = u64::MAX;
        while offset < self.cells.len() {
            let cell = self.cell_at(offset);
            hashes.push((SortKey::hash_part_of(cell.key()), offset));
            (offset, earliest) = (offset + cell.len(), earlier(earliest, &cell));
        }
        self.earliest_expiry = earliest;
        hashes.iter().for_each(|&(hash_part, offset)| self.link(hash_part, offset, None));
    }

    /// Those that are current or held.
    pub fn packed(&self) -> impl Iterator<Item = Packed<'_>> + Clone {
        let mut rest = &self.cells[..];
        let all = std::iter::from_fn(move || {
            let (head, after_head) = CellHead::ref_from_prefix(rest).ok()?;
            let (value, _) = Value::split_off(after_head)?;
            let cell = rest.split_off(..len_of_cell(value))?;
            Some((head, (cell, value)))
        });
        all.filter(|(head, _)| !head.is_garbage()).map(|(_, packed)| packed)
    }

    /// The bytes of those.
    pub fn bytes(&self) -> usize {
        self.cells.len() - self.garbage
    }

    pub fn garbage(&self) -> usize {
        self.garbage
    }

    #[cfg(test)]
    pub fn heap(&self) -> usize {
        self.cells.capacity() + size_of_val(&*self.slots)
    }

    /// Whether it has neither garbage nor spare room.
    pub fn is_tight(&self) -> bool {
        self.bytes() == self.cells.capacity()
    }

    pub fn has_room(&self, len: usize) -> bool {
        self.cells.len() + len <= self.cells.capacity() && (self.used_slots + 1) * 5 <= self.slots.len() * 4
    }

    /// Where the probe for a hash starts, and the bits that its slot has above the offset.
    #[inline(always)]
    #[allow(clippy::cast_possible_truncation, reason = "the table uses 32 bits of the hash")]
    fn probe(&self, hash_part: u64) -> (usize, u32) {
        // The keys of a partition share the top bits, and more of them the fuller their slot is.
        let low = (hash_part.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32;
        (((u64::from(low) * self.slots.len() as u64) >> 32) as usize, low.rotate_left(16) & !self.offset_mask)
    }

    /// Where a probe goes on.
    #[inline(always)]
    fn after(&self, at: usize) -> usize {
        if at + 1 == self.slots.len() { 0 } else { at + 1 }
    }

    /// Points a slot at a cell: `reused`, or else an empty one.
    #[inline(always)]
    fn link(&mut self, hash_part: u64, offset: usize, reused: Option<Slot>) {
        let (mut at, tag) = self.probe(hash_part);
        match reused {
            Some(slot) => at = slot.0,
            None => {
                self.used_slots += 1;
                assert!(self.used_slots < self.slots.len(), "a table is never full");
                while self.slots[at] != 0 {
                    at = self.after(at);
                }
            }
        }
        self.slots[at] = tag | narrow::<u32, _>(offset + 1);
    }

    #[inline(always)]
    fn cell_at(&mut self, offset: usize) -> Cell<'_> {
        let place = Place { build: self.build, offset };
        let (head, rest) = CellHead::mut_from_prefix(&mut self.cells[offset..]).expect("a cell is whole");
        Cell { head, value: Value::split_off(rest).expect("a cell is whole").0, place }
    }

    #[inline]
    fn offset_in(&self, Slot(at): Slot) -> usize {
        (self.slots[at] & self.offset_mask) as usize - 1
    }

    #[inline(always)]
    pub fn cell(&mut self, slot: Slot) -> Cell<'_> {
        self.cell_at(self.offset_in(slot))
    }

    /// Hands the first cell that `is_it` to `then`, with its slot.
    #[inline(always)]
    pub fn find<T>(
        &mut self,
        sort_key: SortKey,
        is_it: impl Fn(&Cell<'_>) -> bool,
        then: impl FnOnce(Cell<'_>, Slot) -> T,
    ) -> Option<T> {
        let ((mut at, tag), mask) = (self.probe(sort_key.hash_part()), self.offset_mask);
        loop {
            let slot = *self.slots.get(at).filter(|&&slot| slot != 0)?;
            if slot & !mask == tag {
                let cell = self.cell_at((slot & mask) as usize - 1);
                if is_it(&cell) {
                    return Some(then(cell, Slot(at)));
                }
            }
            at = self.after(at);
        }
    }

    #[inline(always)]
    fn offset_of(&mut self, hold: &Hold) -> usize {
        if hold.place.build == self.build { hold.place.offset } else { self.find_moved(hold) }
    }

    #[cold]
    fn find_moved(&mut self, hold: &Hold) -> usize {
        let is_it = |cell: &Cell<'_>| {
            cell.is_held()
                && is_version(cell, hold.sort_key, hold.version)
                && cell.first_extent() == hold.first_extent
        };
        self.find(hold.sort_key, is_it, |cell, _| cell.place.offset).expect("a held value stays in the index")
    }

    pub fn held(&mut self, hold: &Hold) -> Cell<'_> {
        let offset = self.offset_of(hold);
        self.cell_at(offset)
    }

    /// Prefetches the first slot that a look-up reads.
    #[inline]
    pub fn prefetch_slot(&self, sort_key: SortKey) {
        prefetch(self.slots.as_ptr().wrapping_add(self.probe(sort_key.hash_part()).0));
    }

    /// Prefetches both ends of the cell that a look-up most likely wants, if its key is short.
    #[inline]
    pub fn prefetch_cell(&self, sort_key: SortKey) {
        let ((first, tag), mask) = (self.probe(sort_key.hash_part()), self.offset_mask);
        // A few slots and no branch, since a loop that ends at the match is mispredicted.
        let likely = self.slots[first..].first_chunk::<8>().unwrap_or(&[0; 8]);
        let offset = likely
            .iter()
            .fold(0, |found, slot| found | select_unpredictable(slot ^ tag <= mask, slot & mask, 0));
        let cell = self.cells.as_ptr().wrapping_add(offset as usize);
        prefetch(cell);
        prefetch(cell.wrapping_add(52));
    }

    /// It must [have room](Self::has_room). `reused` is the slot of a cell of the same key that is garbage.
    pub fn push(&mut self, sort_key: SortKey, head: &CellHead, value: &Value, reused: Option<Slot>) {
        assert!(self.has_room(len_of_cell(value)), "the offsets would outgrow their bits");
        self.link(sort_key.hash_part(), self.cells.len(), reused);
        self.cells.extend_from_slice(head.as_bytes());
        self.cells.extend_from_slice(value.as_bytes());
        self.earliest_expiry = earlier(self.earliest_expiry, value);
    }

    /// Takes the holds off a cell, and returns `head` with them. They find the cell that gets that head by its version.
    pub fn pass_holds_on(&mut self, slot: Slot, head: &CellHead) -> CellHead {
        self.build = BUILDS.fetch_add(1, Ordering::Relaxed);
        let old = self.cell(slot).head;
        let holds = old.state.get() & HOLDS;
        old.state -= holds;
        CellHead { state: head.state + holds, last_used: head.last_used }
    }

    /// Replaces a cell of the same key and length that is not held.
    pub fn overwrite(&mut self, slot: Slot, head: &CellHead, value: &Value) {
        let offset = self.offset_in(slot);
        let (own_head, own_value) =
            self.cells[offset..][..len_of_cell(value)].split_at_mut(size_of::<CellHead>());
        own_head.copy_from_slice(head.as_bytes());
        own_value.copy_from_slice(value.as_bytes());
        self.earliest_expiry = earlier(self.earliest_expiry, value);
    }

    /// Returns whether that has made it garbage.
    pub fn retire(&mut self, slot: Slot) -> bool {
        self.change_state(self.offset_in(slot), |state| state | RETIRED).is_some()
    }

    /// Returns the cell if that has made it garbage.
    #[inline(always)]
    pub fn release(&mut self, hold: &Hold) -> Option<Cell<'_>> {
        let offset = self.offset_of(hold);
        self.change_state(offset, |state| state - 1)
    }

    #[inline(always)]
    fn change_state(&mut self, offset: usize, change: impl FnOnce(u32) -> u32) -> Option<Cell<'_>> {
        let (head, _) = CellHead::mut_from_prefix(&mut self.cells[offset..]).expect("a cell is whole");
        head.state.set(change(head.state.get()));
        head.is_garbage().then(|| {
            self.garbage += self.cell_at(offset).len();
            self.cell_at(offset)
        })
    }

    /// Visits the current cells.
    pub fn for_each(&mut self, mut visit: impl FnMut(Cell<'_>)) {
        let mut offset = 0;
        while offset < self.cells.len() {
            let cell = self.cell_at(offset);
            offset += cell.len();
            if cell.is_current() {
                visit(cell);
            }
        }
    }

    /// Visits those of them that have expired by `now`. It reads no cell unless one may have.
    pub fn for_each_expired(&mut self, now: u64, mut visit: impl FnMut(Cell<'_>)) {
        if self.earliest_expiry < now {
            let mut earliest = u64::MAX;
            self.for_each(|cell| {
                earliest = earlier(earliest, &cell);
                if cell.has_expired(|| now) {
                    visit(cell);
                }
            });
            self.earliest_expiry = earliest;
        }
    }

    /// Visits up to `count` current cells, from a place in the table that `random` picks.
    pub fn sample(&mut self, random: u32, mut count: usize, mut visit: impl FnMut(Cell<'_>)) {
        let (first, _) = self.probe(random.into());
        for at in (first..self.slots.len()).chain(0..first) {
            if count == 0 {
                return;
            }
            if self.slots[at] != 0 && self.cell(Slot(at)).is_current() {
                visit(self.cell(Slot(at)));
                count -= 1;
            }
        }
    }
}

#[inline]
fn earlier(time: u64, value: &Value) -> u64 {
    value.expires_at().map_or(time, |own| own.min(time))
}

fn set_capacity<T>(items: &mut Vec<T>, capacity: usize) {
    items.shrink_to(capacity);
    items.reserve_exact(capacity - items.len());
}
