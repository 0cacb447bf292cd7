//! The arena's bookkeeping: record-sized slabs, each split on demand into equal cells.
//!
//! Nothing here allocates after `new`. A slab returns to the pool with its last cell, so small
//! values never keep large ones out for longer than they are in flight.

use nvmerail_proto::limits::{MAX_RECORD, PAGE};

const SLAB_PAGES: usize = MAX_RECORD / PAGE;
/// Cell sizes in pages: a header and a power of two, widened where that wastes less of a slab.
const CLASSES: [usize; 11] = [1, 2, 3, 5, 9, 17, 36, 64, 85, 128, SLAB_PAGES];

/// Only cells of at least this size can be [shared](Slabs::share), so that a slab has few of those.
pub const MIN_SHARED: usize = 64 << 10;

#[derive(Clone, Default)]
struct Slab {
    class: usize,
    used: usize,
    taken: [u64; SLAB_PAGES.div_ceil(64)],
    /// For each cell, how many hold it beyond the first.
    shares: [u16; MAX_RECORD / MIN_SHARED],
    /// Its index in `open[class]`, while it has a free cell.
    open_at: usize,
}

impl Slab {
    #[inline(always)]
    fn is_taken(&self, cell: usize) -> bool {
        self.taken[cell / 64] & (1 << (cell % 64)) != 0
    }
}

/// A cell that is taken. Its numbers are kept, since finding them from the offset takes two divisions.
#[derive(Clone, Copy, Default)]
pub struct Taken {
    /// In bytes.
    pub offset: usize,
    slab: usize,
    cell: usize,
}

pub struct Slabs {
    slabs: Vec<Slab>,
    /// A stack, so that the slab most likely to be in cache is used next.
    empty: Vec<usize>,
    open: [Vec<usize>; CLASSES.len()],
}

fn class_of(len: usize) -> usize {
    CLASSES.iter().position(|pages| pages * PAGE >= len).expect("no buffer is larger than a record")
}

/// The bytes that a request for `len` bytes really takes.
pub fn cell_size(len: usize) -> usize {
    CLASSES[class_of(len)] * PAGE
}

impl Slabs {
    pub fn new(slabs: usize) -> Self {
        Self {
            slabs: vec![Slab::default(); slabs],
            empty: (0..slabs).rev().collect(),
            open: std::array::from_fn(|_| Vec::with_capacity(slabs)),
        }
    }

    /// Takes a free cell of at least `len` bytes.
    #[inline(always)]
    pub fn take(&mut self, len: usize) -> Option<Taken> {
        let class = class_of(len);
        let open = &mut self.open[class];
        if open.is_empty() {
            let index = self.empty.pop()?;
            self.slabs[index] = Slab { class, ..Slab::default() };
            open.push(index);
        }
        let index = *open.last()?;
        let slab = &mut self.slabs[index];
        let word = slab.taken.iter().position(|&word| word != u64::MAX)?;
        let bit = slab.taken[word].trailing_ones() as usize;
        slab.taken[word] |= 1 << bit;
        slab.used += 1;
        if (slab.used + 1) * CLASSES[class] > SLAB_PAGES {
            open.pop();
        }
        let cell = word * 64 + bit;
        Some(Taken { offset: index * MAX_RECORD + cell * CLASSES[class] * PAGE, slab: index, cell })
    }

    /// The cell in which `offset` lies must then be given back once more before it is free.
    pub fn share(&mut self, offset: usize) -> Taken {
        let slab = &mut self.slabs[offset / MAX_RECORD];
        let cell = offset % MAX_RECORD / PAGE / CLASSES[slab.class];
        assert!(slab.is_taken(cell));
        slab.shares[cell] += 1;
        Taken { offset, slab: offset / MAX_RECORD, cell }
    }

    #[inline(always)]
    pub fn give_back(&mut self, Taken { slab: index, cell, .. }: Taken) {
        let slab = &mut self.slabs[index];
        assert!(slab.is_taken(cell));
        if let Some(shares @ 1..) = slab.shares.get_mut(cell) {
            *shares -= 1;
            return;
        }
        let pages = CLASSES[slab.class];
        slab.taken[cell / 64] &= !(1 << (cell % 64));

        let open = &mut self.open[slab.class];
        if (slab.used + 1) * pages > SLAB_PAGES {
            slab.open_at = open.len();
            open.push(index);
        }
        slab.used -= 1;
        if slab.used == 0 {
            let at = slab.open_at;
            open.swap_remove(at);
            if let Some(&moved) = open.get(at) {
                self.slabs[moved].open_at = at;
            }
            self.empty.push(index);
        }
    }

    pub fn empty_slabs(&self) -> usize {
        self.empty.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_values_share_a_slab() {
        let mut slabs = Slabs::new(1);
        assert_eq!(std::iter::from_fn(|| slabs.take(2 * PAGE)).count(), 128);
    }

    #[test]
    fn cells_never_overlap_and_every_slab_comes_back() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut slabs = Slabs::new(5);
        let (mut held, mut taken) = (Vec::<(Taken, usize)>::new(), 0);
        for _ in 0..50_000 {
            let len = 1 + (random.usize(..MAX_RECORD) >> random.u32(..10));
            if random.bool() && !held.is_empty() {
                slabs.give_back(held.swap_remove(random.usize(..held.len())).0);
            } else if let Some(cell @ Taken { offset: start, .. }) = slabs.take(len) {
                assert_eq!(start / MAX_RECORD, (start + len - 1) / MAX_RECORD);
                assert!(held.iter().all(|&(at, size)| at.offset + size <= start || start + len <= at.offset));
                held.push((cell, len));
                taken += 1;
            }
        }
        assert!(taken > 5_000, "only {taken} requests got a cell");
        held.into_iter().for_each(|(cell, _)| slabs.give_back(cell));
        assert_eq!(slabs.empty_slabs(), 5);
    }
}
