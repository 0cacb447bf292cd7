//! A worker's requests. Each is built and ended in its place, since moving one costs a tenth of a small GET.

use std::ops::{Index, IndexMut};

use super::progress::RequestIndex;
use super::request::InFlight;

#[derive(Default)]
pub struct RequestTable {
    entries: Vec<InFlight>,
    /// A stack, so that the entry most likely to be in cache is used next.
    vacant: Vec<RequestIndex>,
}

impl RequestTable {
    pub fn len(&self) -> usize {
        self.entries.len() - self.vacant.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Makes room for so many in all, and returns how many it has room for.
    pub fn reserve(&mut self, capacity: usize) -> usize {
        self.entries.reserve_exact(capacity.saturating_sub(self.entries.len()));
        self.vacant.reserve_exact(capacity.saturating_sub(self.vacant.len()));
        self.entries.capacity()
    }

    /// An entry for the caller to fill.
    #[inline(always)]
    pub fn occupy(&mut self) -> RequestIndex {
        self.vacant.pop().unwrap_or_else(|| self.grow())
    }

    #[cold]
    fn grow(&mut self) -> RequestIndex {
        self.entries.push(InFlight::vacant());
        RequestIndex(self.entries.len() - 1)
    }

    /// Its request must have [finished](InFlight::finish).
    pub fn vacate(&mut self, index: RequestIndex) {
        self.vacant.push(index);
    }

    /// Vacant ones too.
    pub fn entries(&mut self) -> &mut [InFlight] {
        &mut self.entries
    }
}

impl Index<RequestIndex> for RequestTable {
    type Output = InFlight;

    fn index(&self, index: RequestIndex) -> &InFlight {
        &self.entries[index.0]
    }
}

impl IndexMut<RequestIndex> for RequestTable {
    fn index_mut(&mut self, index: RequestIndex) -> &mut InFlight {
        &mut self.entries[index.0]
    }
}
