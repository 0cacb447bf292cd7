//! Where everything lies on a drive.
//!
//! ```text
//! superblock | journal | checkpoint 0 | checkpoint 1 | data | journal | checkpoint 0 | checkpoint 1 | superblock
//! ```
//! The two copies of the metadata lie at opposite ends, so that one bad region cannot take both.

use std::ops::Range;

use crate::entry::MAX_ENTRY;
use crate::page::PAGE_BODY;
use crate::{INDEX_BYTES_PER_KEY, StoreError};
use nvmerail_device::{PageCount, PageNo};
use nvmerail_proto::limits::{BLOCK, CHUNK, MAX_RECORD, narrow};

/// The checkpoint space for each key: an entry with one record and a key of 70 bytes.
const CHECKPOINT_BYTES_PER_KEY: u64 = 102;
const SHORT_KEY: u64 = 16;
const MIN_JOURNAL_PAGES: PageCount = PageCount(256);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub total_pages: PageCount,
    pub journal_pages: PageCount,
    /// Of one checkpoint area: its head and its body.
    pub checkpoint_pages: PageCount,
    pub max_keys: u64,
}

/// An area that is stored twice, and addressed as a ring.
#[derive(Clone, Copy, Debug)]
pub struct Mirrored {
    pub copies: [PageNo; 2],
    pub pages: PageCount,
}

impl Mirrored {
    /// Where page `index` lies in each copy, and how many of `wanted` pages follow without a wrap.
    pub fn run(&self, index: u64, wanted: usize) -> ([PageNo; 2], usize) {
        let offset = PageCount(index % self.pages.0);
        (self.copies.map(|start| start + offset), wanted.min(narrow((self.pages - offset).0)))
    }
}

impl Layout {
    /// Enough for a drive full of 64 KiB values, and for as many of 4 KiB as `memory` holds short keys of.
    pub fn default_max_keys(total_pages: PageCount, memory: u64) -> u64 {
        let in_memory = (memory / (INDEX_BYTES_PER_KEY + SHORT_KEY)).max(1_000_000);
        (total_pages.0 / PageCount::holding(BLOCK).0).max(total_pages.0.min(in_memory))
    }

    /// Without `max_keys`, it takes the default for little memory.
    pub fn plan(total_pages: PageCount, max_keys: Option<u64>) -> Result<Self, StoreError> {
        let max_keys = max_keys.unwrap_or(Self::default_max_keys(total_pages, 0));
        let further_records = total_pages.0 / PageCount::holding(CHUNK).0 * 8;
        let bytes = max_keys * CHECKPOINT_BYTES_PER_KEY + further_records + MAX_ENTRY as u64;
        let checkpoint_pages = PageCount(1 + bytes.div_ceil(PAGE_BODY as u64));
        // A journal that grows with the checkpoint bounds the cost of checkpoints per write.
        let journal_pages = (checkpoint_pages / 2).max(MIN_JOURNAL_PAGES);
        let layout = Self { total_pages, journal_pages, checkpoint_pages, max_keys };
        if !layout.is_sound() {
            return Err(StoreError::TooSmall {
                size: total_pages.bytes(),
                needed: layout.min_pages().bytes(),
            });
        }
        Ok(layout)
    }

    /// Whether the areas fit, checked so that numbers from a damaged drive cannot overflow.
    pub fn is_sound(&self) -> bool {
        let numbers = [self.total_pages.0, self.journal_pages.0, self.checkpoint_pages.0, self.max_keys];
        numbers.iter().all(|&n| n < 1 << 48)
            && self.journal_pages.0 >= 2 * BATCH_PAGES as u64
            && self.checkpoint_pages.0 >= 2
            && self.total_pages >= self.min_pages()
    }

    /// One copy of the metadata.
    fn side_pages(&self) -> PageCount {
        PageCount(1) + self.journal_pages + self.checkpoint_pages + self.checkpoint_pages
    }

    fn min_pages(&self) -> PageCount {
        self.side_pages() + PageCount::holding(MAX_RECORD) + self.side_pages()
    }

    fn mirrored(&self, offset: PageCount, pages: PageCount) -> Mirrored {
        Mirrored { copies: [PageNo(1), self.data().end].map(|side| side + offset), pages }
    }

    pub fn superblocks(total_pages: PageCount) -> [PageNo; 2] {
        [PageNo(0), PageNo(total_pages.0.saturating_sub(1))]
    }

    pub fn journal(&self) -> Mirrored {
        self.mirrored(PageCount(0), self.journal_pages)
    }

    /// The area of the checkpoint with this number: its head is page 0, and its body follows.
    pub fn checkpoint(&self, number: u64) -> Mirrored {
        self.mirrored(
            self.journal_pages + PageCount(number % 2 * self.checkpoint_pages.0),
            self.checkpoint_pages,
        )
    }

    /// The most bytes of entries that a checkpoint holds.
    pub fn checkpoint_capacity(&self) -> u64 {
        (self.checkpoint_pages.0 - 1) * PAGE_BODY as u64
    }

    pub fn data(&self) -> Range<PageNo> {
        PageNo(0) + self.side_pages()..PageNo(0) + self.total_pages - self.side_pages()
    }

    pub fn data_pages(&self) -> PageCount {
        self.data().end - self.data().start
    }

    pub fn data_bytes(&self) -> u64 {
        self.data_pages().bytes()
    }
}

/// The most pages in one write of the journal or of a checkpoint.
pub const BATCH_PAGES: usize = 32;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_areas_tile_the_drive() {
        for total_pages in [2048, 1 << 18, 1_875_000_000].map(PageCount) {
            let layout = Layout::plan(total_pages, None).unwrap();
            let areas = [layout.journal(), layout.checkpoint(0), layout.checkpoint(1)];
            let copies = areas.iter().flat_map(|area| area.copies.map(|at| at..at + area.pages));
            let superblocks = Layout::superblocks(total_pages).map(|at| at..at + PageCount(1));
            let mut all: Vec<_> = copies.chain(superblocks).chain([layout.data()]).collect();
            all.sort_by_key(|range| range.start);
            assert!(all.windows(2).all(|pair| pair[0].end == pair[1].start));
            assert_eq!((all[0].start, all[8].end), (PageNo(0), PageNo(0) + total_pages));
        }
    }

    #[test]
    fn the_default_fits_64_kib_values_and_a_million_small_ones() {
        let keys = |bytes: u64| Layout::plan(PageCount::within(bytes), None).unwrap().max_keys;
        assert_eq!([keys(1 << 30), keys(16 << 30), keys(1 << 40)], [1 << 18, 1_000_000, 1 << 24]);
    }

    #[test]
    fn with_enough_memory_the_default_lets_4_kib_values_fill_over_80_percent() {
        for pages in [1 << 18, 1 << 30].map(PageCount) {
            let layout = Layout::plan(pages, Some(Layout::default_max_keys(pages, 128 << 30))).unwrap();
            assert!(layout.max_keys.min(layout.data_pages().0) * 100 / pages.0 >= 85, "{layout:?}");
        }
        assert_eq!(Layout::default_max_keys(PageCount(1 << 30), 74 << 27), 1 << 27);
    }

    #[test]
    fn a_drive_too_small_for_its_metadata_is_refused() {
        assert!(matches!(Layout::plan(PageCount(0), None), Err(StoreError::TooSmall { .. })));
        assert!(matches!(Layout::plan(PageCount(1 << 18), Some(1 << 36)), Err(StoreError::TooSmall { .. })));
    }

    #[test]
    fn the_journal_keeps_up_with_the_checkpoint_on_the_largest_drives() {
        for gigabytes in [1_920, 7_680, 30_720, 122_880, 245_760] {
            let layout = Layout::plan(PageCount::within(gigabytes * 1_000_000_000), None).unwrap();
            assert_eq!(layout.journal_pages, layout.checkpoint_pages / 2);
            assert!(layout.data_pages().0 * 1000 / layout.total_pages.0 >= 992, "{layout:?}");
        }
    }
}
