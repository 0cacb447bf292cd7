//! A set of page ranges that can be searched by place and by length. No two of them touch.

use std::collections::{BTreeMap, BTreeSet};

use crate::extent::Extent;
use nvmerail_device::{PageCount, PageNo};

#[derive(Default)]
pub struct Ranges {
    by_start: BTreeMap<PageNo, PageCount>,
    by_length: BTreeSet<(PageCount, PageNo)>,
    pages: PageCount,
}

impl Ranges {
    /// No two of them touch.
    pub fn of(ranges: &[Extent]) -> Self {
        Self {
            by_start: ranges.iter().map(|range| (range.start, range.pages)).collect(),
            by_length: ranges.iter().map(|range| (range.pages, range.start)).collect(),
            pages: ranges.iter().map(|range| range.pages).sum(),
        }
    }

    pub fn pages(&self) -> PageCount {
        self.pages
    }

    pub fn count(&self) -> usize {
        self.by_start.len()
    }

    /// Those that start at `first` or later, in order.
    pub fn starting_from(&self, first: PageNo) -> impl Iterator<Item = Extent> {
        self.by_start.range(first..).map(|(&start, &pages)| Extent { start, pages })
    }

    pub fn highest(&self) -> Option<Extent> {
        self.by_start.last_key_value().map(|(&start, &pages)| Extent { start, pages })
    }

    /// The length and the start of the longest.
    pub fn longest(&self) -> Option<(PageCount, PageNo)> {
        self.by_length.last().copied()
    }

    /// The start of the shortest that has `pages`.
    pub fn best_fit(&self, pages: PageCount) -> Option<PageNo> {
        self.by_length.range((pages, PageNo(0))..).next().map(|&(_, start)| start)
    }

    /// Takes up to `most` pages off the front of the range at `start`.
    pub fn cut_front(&mut self, start: PageNo, most: PageCount) -> Extent {
        let range = self.remove(start);
        let cut = Extent { start, pages: range.pages.min(most) };
        self.insert(Extent::between(cut.end(), range.end()));
        cut
    }

    /// The same, off its back.
    pub fn cut_back(&mut self, start: PageNo, most: PageCount) -> Extent {
        let range = self.remove(start);
        let cut = Extent::between(range.end() - range.pages.min(most), range.end());
        self.insert(Extent::between(start, cut.start));
        cut
    }

    /// Removes the ranges that touch `extent`, and returns it merged with them.
    pub fn merge_neighbours(&mut self, mut extent: Extent) -> Extent {
        if let Some((&start, &pages)) = self.by_start.range(..extent.end()).next_back() {
            assert!(start + pages <= extent.start, "space was freed twice");
            if start + pages == extent.start {
                extent = Extent { start, pages: self.remove(start).pages + extent.pages };
            }
        }
        if self.by_start.contains_key(&extent.end()) {
            extent.pages += self.remove(extent.end()).pages;
        }
        extent
    }

    /// It must touch no other.
    pub fn insert(&mut self, Extent { start, pages }: Extent) {
        if pages > PageCount(0) {
            self.by_start.insert(start, pages);
            self.by_length.insert((pages, start));
            self.pages += pages;
        }
    }

    pub fn remove(&mut self, start: PageNo) -> Extent {
        let pages = self.by_start.remove(&start).expect("only known ranges are removed");
        self.by_length.remove(&(pages, start));
        self.pages -= pages;
        Extent { start, pages }
    }
}
