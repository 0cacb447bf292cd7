//! Freed space that the drive has not been told of yet. Neighbours merge, so that one command covers them.

use std::collections::{BTreeMap, BTreeSet};

use crate::value::Extent;
use nvmerail_device::PageNo;
use nvmerail_proto::limits::narrow;

#[derive(Default)]
pub struct Backlog {
    /// Start to end. No two touch.
    ranges: BTreeMap<u64, u64>,
    /// `(length, start)` of the same.
    by_length: BTreeSet<(u64, u64)>,
    pages: u64,
    /// Ranges leave in a sweep over the drive, so that busy places do not starve the rest.
    sweep: u64,
}

impl Backlog {
    pub fn pages(&self) -> u64 {
        self.pages
    }

    pub fn range_count(&self) -> usize {
        self.ranges.len()
    }

    pub fn push(&mut self, extent: Extent) {
        let (mut start, mut end) = (extent.start.0, (extent.start + extent.pages).0);
        if let Some((&before, &its_end)) = self.ranges.range(..end).next_back() {
            assert!(its_end <= start, "space was freed twice");
            if its_end == start {
                self.remove(before);
                start = before;
            }
        }
        if self.ranges.contains_key(&end) {
            end = self.remove(end);
        }
        self.insert(start, end);
    }

    /// The next range of the sweep, or its first `most` pages.
    pub fn pop(&mut self, most: u64) -> Option<Extent> {
        let (&start, _) = self.ranges.range(self.sweep..).next().or(self.ranges.first_key_value())?;
        let extent = self.cut_front(start, most);
        self.sweep = (extent.start + extent.pages).0;
        Some(extent)
    }

    /// That many pages of the shortest range that has them, or else the longest range.
    pub fn pop_best_fit(&mut self, pages: u64) -> Option<Extent> {
        let &(_, start) = self.by_length.range((pages, 0)..).next().or(self.by_length.last())?;
        Some(self.cut_front(start, pages))
    }

    /// The highest range, or its last `most` pages, if it reaches past `floor`.
    pub fn pop_highest(&mut self, floor: u64, most: u64) -> Option<Extent> {
        let (&start, &end) = self.ranges.last_key_value().filter(|(_, end)| **end > floor)?;
        let cut = start.max(end.saturating_sub(most));
        self.remove(start);
        self.insert(start, cut);
        Some(Extent { start: PageNo(cut), pages: narrow(end - cut) })
    }

    fn cut_front(&mut self, start: u64, most: u64) -> Extent {
        let end = self.remove(start);
        let cut = end.min(start + most);
        self.insert(cut, end);
        Extent { start: PageNo(start), pages: narrow(cut - start) }
    }

    fn insert(&mut self, start: u64, end: u64) {
        if start < end {
            self.ranges.insert(start, end);
            self.by_length.insert((end - start, start));
            self.pages += end - start;
        }
    }

    /// Returns the range's end.
    fn remove(&mut self, start: u64) -> u64 {
        let end = self.ranges.remove(&start).expect("only known ranges are removed");
        self.by_length.remove(&(end - start, start));
        self.pages -= end - start;
        end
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
