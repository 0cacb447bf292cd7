//! A drive's free space. It lives only in memory: recovery derives it from the index.
//!
//! Large records fill the drive from the bottom and small ones from the top, so that a few small
//! survivors cannot pin the holes that large ones need. Where no hole takes a whole record, the
//! value gets shorter records, so nothing ever needs compacting.
//!
//! Where the drive deallocates, freed space waits in a backlog, and becomes a hole once the drive has
//! been told. A record that fits no hole takes from the backlog, since overwriting frees the flash too.
//! So does a small record once the backlog is long, or the small zone would creep over the whole drive.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use smallvec::SmallVec;

use crate::backlog::Backlog;
use crate::draft::Need;
use crate::value::{Extent, inline_capacity};
use nvmerail_device::PageNo;
use nvmerail_proto::limits::{BLOCK, CHUNK, PAGE, narrow};

/// A record of up to this many pages is small.
const SMALL_PAGES: u64 = (BLOCK / PAGE) as u64;
/// The backlog is long once it has this share of the data area.
const LONG_BACKLOG_SHARE: u64 = 64;
/// The ranges that one record tries, so that a scattered backlog does not hold the loop up.
const USUAL_RECLAIMS: usize = 8;
const RANGES_DISMISSED_AT_ONCE: usize = 1024;
/// The RAM of one free range in its two trees, and in the list that recovery builds them from.
const BYTES_PER_RANGE: u64 = 112;

pub type Extents = SmallVec<[Extent; 4]>;

#[derive(Default)]
pub struct Allocator {
    /// Start to length. No two holes touch.
    holes: BTreeMap<u64, u64>,
    /// `(length, start)` of the holes below `frontier`, and of the rest.
    large_zone: BTreeSet<(u64, u64)>,
    small_zone: BTreeSet<(u64, u64)>,
    /// No hole crosses it.
    frontier: u64,
    hole_pages: u64,
    is_deallocating: bool,
    backlog: Backlog,
    long_backlog_pages: u64,
    /// What the drive is deallocating now. A write there could be undone.
    withheld: Option<Extent>,
    deallocated_pages: u64,
}

/// Why a value got no space.
#[derive(Debug, PartialEq, Eq)]
pub enum NoRoom {
    Full,
    /// It may fit once the deallocation in flight has completed.
    Withheld,
}

impl Allocator {
    /// `None` if the extents overlap or leave the data area.
    pub fn new(data: Range<u64>, mut used: Vec<Extent>) -> Option<Self> {
        used.sort_unstable();
        let mut holes = Vec::new();
        let mut next = data.start;
        for extent in used.into_iter().chain([Extent { start: PageNo(data.end), pages: 0 }]) {
            let gap = extent.start.0.checked_sub(next)?;
            if gap > 0 {
                holes.push((next, gap));
            }
            next = (extent.start + extent.pages).0;
        }
        if next != data.end {
            return None;
        }
        // The largest hole is most likely the one between the two zones.
        let largest = holes.iter().max_by_key(|(_, pages)| pages);
        let frontier = largest.map_or(data.end, |(start, pages)| start + pages);
        let long_backlog_pages = (data.end - data.start) / LONG_BACKLOG_SHARE;
        let mut allocator = Self { frontier, long_backlog_pages, ..Self::default() };
        holes.into_iter().for_each(|(start, pages)| allocator.insert(start, pages));
        Some(allocator)
    }

    pub fn free_pages(&self) -> u64 {
        self.hole_pages + self.backlog_pages()
    }

    /// The free ranges that are not waiting to be deallocated.
    pub fn holes(&self) -> impl Iterator<Item = Range<PageNo>> {
        self.holes.iter().map(|(&start, &pages)| PageNo(start)..PageNo(start + pages))
    }

    pub fn backlog_pages(&self) -> u64 {
        self.backlog.pages() + self.withheld.map_or(0, |range| range.pages as u64)
    }

    /// The RAM that it takes, which grows with fragmentation.
    pub fn memory(&self) -> u64 {
        (self.holes.len() + self.backlog.range_count()) as u64 * BYTES_PER_RANGE
    }

    pub fn deallocated_pages(&self) -> u64 {
        self.deallocated_pages
    }

    pub fn is_deallocating(&self) -> bool {
        self.is_deallocating
    }

    /// While it is off, each call turns some of the backlog into holes.
    pub fn set_deallocating(&mut self, is_on: bool) {
        self.is_deallocating = is_on;
        for _ in 0..if is_on { 0 } else { RANGES_DISMISSED_AT_ONCE } {
            let Some(range) = self.backlog.pop(u64::from(u32::MAX)) else { return };
            self.make_hole(range);
        }
    }

    /// Withholds a range of the backlog until [`end_deallocation`](Self::end_deallocation).
    pub fn begin_deallocation(&mut self, most_pages: u64) -> Option<Extent> {
        assert!(self.withheld.is_none(), "a drive deallocates one range at a time");
        self.withheld = self.backlog.pop(most_pages);
        self.withheld
    }

    pub fn end_deallocation(&mut self, has_succeeded: bool) {
        let range = self.withheld.take().expect("a deallocation was begun");
        self.deallocated_pages += if has_succeeded { range.pages as u64 } else { 0 };
        self.make_hole(range);
    }

    /// Finds room for all of the need, or takes nothing.
    pub fn allocate(&mut self, need: Need) -> Result<Extents, NoRoom> {
        let mut found = self.allocate_trying(USUAL_RECLAIMS, need);
        // Only to spare a value a refusal is all of the backlog tried.
        if found.is_none() && self.backlog.pages() > 0 {
            found = self.allocate_trying(usize::MAX, need);
        }
        found.ok_or(if self.withheld.is_some() { NoRoom::Withheld } else { NoRoom::Full })
    }

    fn allocate_trying(&mut self, reclaims: usize, need: Need) -> Option<Extents> {
        let Need { bytes: size, key_len, most_records } = need;
        let mut extents = Extents::new();
        let fits = (size / PAGE) as u64 <= self.free_pages()
            && (0..size).step_by(CHUNK).all(|offset| {
                let len = CHUNK.min(size - offset);
                let payload_pages = if len <= inline_capacity(key_len) { 0 } else { len.div_ceil(PAGE) };
                self.allocate_chunk(payload_pages as u64, reclaims, most_records, &mut extents).is_some()
            });
        if !fits {
            extents.into_iter().for_each(|extent| self.make_hole(extent));
            return None;
        }
        Some(extents)
    }

    fn allocate_chunk(
        &mut self,
        mut payload_pages: u64,
        reclaims: usize,
        most_records: usize,
        extents: &mut Extents,
    ) -> Option<()> {
        while extents.len() < most_records {
            if let Some(extent) = self.take_or_reclaim(1 + payload_pages, reclaims) {
                extents.push(extent);
                return Some(());
            }
            let &(pages, start) = self.large_zone.last().max(self.small_zone.last())?;
            if pages < 2 {
                return None;
            }
            extents.push(self.carve(start, start, pages));
            payload_pages -= pages - 1;
        }
        None
    }

    fn take_or_reclaim(&mut self, pages: u64, reclaims: usize) -> Option<Extent> {
        if pages <= SMALL_PAGES && self.backlog.pages() > self.long_backlog_pages {
            self.reclaim_in_the_small_zone(pages);
        }
        for _ in 0..reclaims {
            if let Some(extent) = self.take(pages) {
                return Some(extent);
            }
            let range = self.backlog.pop_best_fit(pages)?;
            self.make_hole(range);
        }
        self.take(pages)
    }

    fn reclaim_in_the_small_zone(&mut self, pages: u64) {
        for _ in 0..USUAL_RECLAIMS {
            if self.small_zone.last().is_some_and(|&(longest, _)| longest >= pages) {
                return;
            }
            let Some(range) = self.backlog.pop_highest(self.frontier, pages) else { return };
            self.make_hole(range);
        }
    }

    fn take(&mut self, pages: u64) -> Option<Extent> {
        let best_fit = |zone: &BTreeSet<(u64, u64)>| zone.range((pages, 0)..).next().copied();
        if pages > SMALL_PAGES {
            let (_, start) = best_fit(&self.large_zone).or_else(|| best_fit(&self.small_zone))?;
            return Some(self.carve(start, start, pages));
        }
        if let Some((len, start)) = best_fit(&self.small_zone) {
            return Some(self.carve(start, start + len - pages, pages));
        }
        // Grow the small zone down to the highest hole that fits.
        best_fit(&self.large_zone)?;
        loop {
            let (&start, &len) = self.holes.range(..self.frontier).next_back()?;
            if len >= pages {
                let extent = self.carve(start, start + len - pages, pages);
                self.frontier = extent.start.0;
                return Some(extent);
            }
            self.remove(start);
            self.frontier = start;
            self.insert(start, len);
        }
    }

    /// Takes `pages` at `from` out of the hole that starts at `hole`.
    fn carve(&mut self, hole: u64, from: u64, pages: u64) -> Extent {
        let end = hole + self.remove(hole);
        for (start, end) in [(hole, from), (from + pages, end)] {
            if start < end {
                self.insert(start, end - start);
            }
        }
        Extent { start: PageNo(from), pages: narrow(pages) }
    }

    pub fn free(&mut self, extent: Extent) {
        if self.is_deallocating { self.backlog.push(extent) } else { self.make_hole(extent) }
    }

    fn make_hole(&mut self, extent: Extent) {
        let (mut start, mut end) = (extent.start.0, (extent.start + extent.pages).0);
        if let Some((&before, &pages)) = self.holes.range(..end).next_back() {
            assert!(before + pages <= start, "space was freed twice");
            if before + pages == start {
                self.remove(before);
                start = before;
            }
        }
        if self.holes.contains_key(&end) {
            end += self.remove(end);
        }
        if (start..end).contains(&self.frontier) {
            self.frontier = end;
        }
        self.insert(start, end - start);
    }

    fn zone_of(&mut self, start: u64) -> &mut BTreeSet<(u64, u64)> {
        if start < self.frontier { &mut self.large_zone } else { &mut self.small_zone }
    }

    fn insert(&mut self, start: u64, pages: u64) {
        self.holes.insert(start, pages);
        self.zone_of(start).insert((pages, start));
        self.hole_pages += pages;
    }

    fn remove(&mut self, start: u64) -> u64 {
        let pages = self.holes.remove(&start).expect("only known holes are removed");
        assert!(self.zone_of(start).remove(&(pages, start)), "a hole is in the wrong zone");
        self.hole_pages -= pages;
        pages
    }
}

#[cfg(test)]
mod tests;
