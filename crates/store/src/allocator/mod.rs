//! A drive's free space. It lives only in memory: recovery derives it from the index.
//!
//! Large records fill the drive from the bottom and small ones from the top, so that a few small
//! survivors cannot pin the holes that large ones need. Where no hole takes a whole record, the
//! value gets shorter records, so nothing ever needs compacting.
//!
//! A large record that reuses a hole takes the end at which it touches fewer of the drive's write units.
//! It is never padded to a unit: the gaps would cost space, and a full record touches as many wherever it lies.
//!
//! Where the drive deallocates, freed space waits in a backlog, and becomes a hole once the drive has
//! been told. A record that fits no hole takes from the backlog, since overwriting frees the flash too.
//! So does a small record once the backlog is long, or the small zone would creep over the whole drive.
//!
//! Invariants:
//! - A free page is in exactly one place: a zone, the backlog, or the deallocation in flight.
//! - The large zone's holes lie below the frontier and the small zone's above it. No two holes touch.
//! - A request gets all of its space or none.

mod ranges;

use std::cmp::Ordering;
use std::ops::Range;

use smallvec::SmallVec;

use crate::draft::Need;
use crate::extent::{Extent, HEADER, inline_capacity};
use nvmerail_device::{PageCount, PageNo};
use nvmerail_proto::limits::{BLOCK, CHUNK};
use ranges::Ranges;

/// A record of up to this many pages is small.
const SMALL_PAGES: PageCount = PageCount::holding(BLOCK);
/// The backlog is long once it has this share of the data area.
const LONG_BACKLOG_SHARE: u64 = 64;
/// The ranges that one record tries, so that a scattered backlog does not hold the loop up.
const USUAL_RECLAIMS: usize = 8;
const RANGES_DRAINED_AT_ONCE: usize = 1024;
/// The RAM of one free range in its two trees, which is no more than the key that left it counted for.
const BYTES_PER_RANGE: u64 = 60;

pub type Extents = SmallVec<[Extent; 4]>;

#[derive(Default)]
pub struct Allocator {
    large_zone: Ranges,
    small_zone: Ranges,
    frontier: PageNo,
    write_unit: PageCount,
    is_deallocating: bool,
    /// Freed space that the drive has not been told of. Neighbours merge, so one command covers them.
    backlog: Ranges,
    /// The backlog is worked off in a sweep over the drive, so that busy places do not starve the rest.
    sweep: PageNo,
    long_backlog_pages: PageCount,
    /// What the drive is deallocating now. A write there could be undone.
    withheld: Option<Extent>,
    deallocated_pages: PageCount,
}

/// Why a value got no space.
#[derive(Debug, PartialEq, Eq)]
pub enum NoSpace {
    Full,
    /// It may fit once the deallocation in flight has completed.
    Withheld,
}

impl Allocator {
    /// `used` is in order. `None` if the extents overlap or leave the data area.
    pub fn new(data: Range<PageNo>, used: impl IntoIterator<Item = Extent>) -> Option<Self> {
        let mut holes = Vec::new();
        let mut next = data.start;
        for extent in used.into_iter().chain([Extent::between(data.end, data.end)]) {
            match extent.start.cmp(&next) {
                Ordering::Less => return None,
                Ordering::Equal => {}
                Ordering::Greater => holes.push(Extent::between(next, extent.start)),
            }
            next = extent.end();
        }
        // The largest hole is most likely the one between the two zones.
        let frontier = holes.iter().max_by_key(|hole| hole.pages).map_or(data.end, |hole| hole.end());
        let long_backlog_pages = (data.end - data.start) / LONG_BACKLOG_SHARE;
        let (large, small) = holes.split_at(holes.partition_point(|hole| hole.start < frontier));
        let (large_zone, small_zone) = (Ranges::of(large), Ranges::of(small));
        Some(Self {
            large_zone,
            small_zone,
            frontier,
            write_unit: PageCount(1),
            long_backlog_pages,
            ..Self::default()
        })
    }

    /// The free pages that can hold the payload of a large value, which needs a header in each range.
    pub fn free_pages_for_large_values(&self) -> PageCount {
        self.free_pages() - PageCount(self.range_count())
    }

    fn range_count(&self) -> u64 {
        (self.large_zone.count() + self.small_zone.count() + self.backlog.count()) as u64
    }

    pub fn free_pages(&self) -> PageCount {
        self.large_zone.pages() + self.small_zone.pages() + self.backlog_pages()
    }

    /// The free ranges that are not waiting to be deallocated.
    pub fn holes(&self) -> impl Iterator<Item = Range<PageNo>> {
        let zones = [&self.large_zone, &self.small_zone].into_iter();
        zones.flat_map(|zone| zone.starting_from(PageNo(0))).map(|hole| hole.start..hole.end())
    }

    pub fn backlog_pages(&self) -> PageCount {
        self.backlog.pages() + self.withheld.map_or(PageCount(0), |range| range.pages)
    }

    /// The RAM that it takes, which grows with fragmentation.
    pub fn memory(&self) -> u64 {
        self.range_count() * BYTES_PER_RANGE
    }

    pub fn deallocated_pages(&self) -> PageCount {
        self.deallocated_pages
    }

    pub fn write_unit(&self) -> PageCount {
        self.write_unit
    }

    pub fn set_write_unit(&mut self, write_unit: PageCount) {
        self.write_unit = write_unit;
    }

    pub fn is_deallocating(&self) -> bool {
        self.is_deallocating
    }

    /// While it is off, each call turns some of the backlog into holes.
    pub fn set_deallocating(&mut self, is_on: bool) {
        self.is_deallocating = is_on;
        for _ in 0..if is_on { 0 } else { RANGES_DRAINED_AT_ONCE } {
            let Some(range) = self.sweep_backlog(PageCount(u32::MAX.into())) else { return };
            self.make_hole(range);
        }
    }

    /// Withholds a range of the backlog until [`end_deallocation`](Self::end_deallocation).
    pub fn begin_deallocation(&mut self, most_pages: PageCount) -> Option<Extent> {
        assert!(self.withheld.is_none(), "a drive deallocates one range at a time");
        self.withheld = self.sweep_backlog(most_pages);
        self.withheld
    }

    pub fn end_deallocation(&mut self, has_succeeded: bool) {
        let range = self.withheld.take().expect("a deallocation was begun");
        self.deallocated_pages += if has_succeeded { range.pages } else { PageCount(0) };
        self.make_hole(range);
    }

    /// The next range of the sweep, or its first `most` pages.
    fn sweep_backlog(&mut self, most: PageCount) -> Option<Extent> {
        let next_from = |first| self.backlog.starting_from(first).next();
        let start = next_from(self.sweep).or_else(|| next_from(PageNo(0)))?.start;
        let range = self.backlog.cut_front(start, most);
        self.sweep = range.end();
        Some(range)
    }

    pub fn allocate(&mut self, need: Need) -> Result<Extents, NoSpace> {
        let mut found = self.allocate_trying(USUAL_RECLAIMS, need);
        // The whole backlog is searched only as a last resort, since that is slow.
        if found.is_none() && self.backlog.count() > 0 {
            found = self.allocate_trying(usize::MAX, need);
        }
        found.ok_or(if self.withheld.is_some() { NoSpace::Withheld } else { NoSpace::Full })
    }

    fn allocate_trying(&mut self, reclaims: usize, need: Need) -> Option<Extents> {
        let mut extents = Extents::new();
        let mut chunk_lens = (0..need.bytes).step_by(CHUNK).map(|offset| CHUNK.min(need.bytes - offset));
        let fits = PageCount::within(need.bytes as u64) <= self.free_pages()
            && chunk_lens.all(|len| self.allocate_chunk(len, need, reclaims, &mut extents).is_some());
        if !fits {
            extents.into_iter().for_each(|extent| self.make_hole(extent));
            return None;
        }
        Some(extents)
    }

    /// One record if any hole fits it, and otherwise the longest holes until the rest fits.
    fn allocate_chunk(&mut self, len: usize, need: Need, reclaims: usize, out: &mut Extents) -> Option<()> {
        let header = if need.has_headers { HEADER } else { PageCount(0) };
        let is_inline = need.has_headers && len <= inline_capacity(need.key_len);
        let mut payload_pages = PageCount::holding(if is_inline { 0 } else { len });
        while out.len() < need.most_records {
            if let Some(extent) = self.take_or_reclaim(header + payload_pages, reclaims) {
                out.push(extent);
                return Some(());
            }
            let (pages, start) = self.large_zone.longest().max(self.small_zone.longest())?;
            if pages <= header {
                return None;
            }
            out.push(self.zone_of(start).remove(start));
            payload_pages -= pages - header;
        }
        None
    }

    fn take_or_reclaim(&mut self, pages: PageCount, reclaims: usize) -> Option<Extent> {
        if pages <= SMALL_PAGES && self.backlog.pages() > self.long_backlog_pages {
            self.reclaim_in_the_small_zone(pages);
        }
        for _ in 0..reclaims {
            if let Some(extent) = self.take(pages) {
                return Some(extent);
            }
            let start = self.backlog.best_fit(pages).or_else(|| Some(self.backlog.longest()?.1))?;
            let range = self.backlog.cut_front(start, pages);
            self.make_hole(range);
        }
        self.take(pages)
    }

    fn reclaim_in_the_small_zone(&mut self, pages: PageCount) {
        for _ in 0..USUAL_RECLAIMS {
            if self.small_zone.longest().is_some_and(|(longest, _)| longest >= pages) {
                return;
            }
            let Some(highest) = self.backlog.highest().filter(|it| it.end() > self.frontier) else { return };
            let range = self.backlog.cut_back(highest.start, pages);
            self.make_hole(range);
        }
    }

    fn take(&mut self, pages: PageCount) -> Option<Extent> {
        if pages > SMALL_PAGES {
            let start = self.large_zone.best_fit(pages).or_else(|| self.small_zone.best_fit(pages))?;
            return Some(self.cut_better_end(start, pages));
        }
        if let Some(start) = self.small_zone.best_fit(pages) {
            return Some(self.small_zone.cut_back(start, pages));
        }
        // Grow the small zone down to the highest hole that fits.
        self.large_zone.best_fit(pages)?;
        loop {
            let hole = self.large_zone.highest()?;
            if hole.pages >= pages {
                self.frontier = hole.end() - pages;
                return Some(self.large_zone.cut_back(hole.start, pages));
            }
            self.frontier = hole.start;
            self.small_zone.insert(self.large_zone.remove(hole.start));
        }
    }

    /// Either end leaves one hole of the same length. The hole between the zones is filled from the bottom.
    fn cut_better_end(&mut self, start: PageNo, pages: PageCount) -> Extent {
        let (unit, frontier) = (self.write_unit, self.frontier);
        let zone = self.zone_of(start);
        let end = zone.starting_from(start).next().expect("a hole starts there").end();
        let units_from = |start| units_touched(Extent { start, pages }, unit);
        if end != frontier && units_from(end - pages) < units_from(start) {
            zone.cut_back(start, pages)
        } else {
            zone.cut_front(start, pages)
        }
    }

    pub fn free(&mut self, extent: Extent) {
        if !self.is_deallocating {
            return self.make_hole(extent);
        }
        let merged = self.backlog.merge_neighbours(extent);
        self.backlog.insert(merged);
    }

    fn make_hole(&mut self, extent: Extent) {
        let hole = self.small_zone.merge_neighbours(self.large_zone.merge_neighbours(extent));
        if (hole.start..hole.end()).contains(&self.frontier) {
            self.frontier = hole.end();
        }
        self.zone_of(hole.start).insert(hole);
    }

    fn zone_of(&mut self, start: PageNo) -> &mut Ranges {
        if start < self.frontier { &mut self.large_zone } else { &mut self.small_zone }
    }
}

fn units_touched(extent: Extent, unit: PageCount) -> u64 {
    extent.end().0.div_ceil(unit.0) - extent.start.0 / unit.0
}

#[cfg(test)]
mod tests;
