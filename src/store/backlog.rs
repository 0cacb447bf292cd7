//! Freed space that the drive has not been told of yet. Neighbours merge, so that one command covers them.

use std::collections::BTreeMap;

use super::value::Extent;
use crate::device::PageNo;
use crate::limits::narrow;

#[derive(Default)]
pub struct Backlog {
    /// Start to end. No two touch.
    ranges: BTreeMap<u64, u64>,
    pages: u64,
    /// Ranges leave in a sweep over the drive, so that busy places do not starve the rest.
    sweep: u64,
}

impl Backlog {
    pub fn pages(&self) -> u64 {
        self.pages
    }

    pub fn push(&mut self, extent: Extent) {
        let (mut start, end) = (extent.start.0, (extent.start + extent.pages).0);
        if let Some((&before, &its_end)) = self.ranges.range(..end).next_back() {
            assert!(its_end <= start, "space was freed twice");
            start = if its_end == start { before } else { start };
        }
        let end = self.ranges.remove(&end).unwrap_or(end);
        self.ranges.insert(start, end);
        self.pages += extent.pages as u64;
    }

    /// The next range, or its first `most` pages.
    pub fn pop(&mut self, most: u64) -> Option<Extent> {
        let (&start, &end) = self.ranges.range(self.sweep..).next().or(self.ranges.first_key_value())?;
        self.ranges.remove(&start);
        self.sweep = end.min(start + most);
        if self.sweep < end {
            self.ranges.insert(self.sweep, end);
        }
        self.pages -= self.sweep - start;
        Some(Extent { start: PageNo(start), pages: narrow(self.sweep - start) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_merge_and_a_long_range_leaves_in_parts() {
        let mut backlog = Backlog::default();
        for (start, pages) in [(20, 5), (10, 5), (15, 5), (40, 1)] {
            backlog.push(Extent { start: PageNo(start), pages });
        }
        assert_eq!(backlog.pages(), 16);
        let popped = std::iter::from_fn(|| backlog.pop(12)).map(|extent| (extent.start.0, extent.pages));
        assert_eq!(popped.collect::<Vec<_>>(), [(10, 12), (22, 3), (40, 1)]);
        assert_eq!(backlog.pages(), 0);
    }
}
