//! Where everything lies on a drive.
//!
//! ```text
//! superblock | journal | checkpoint 0 | checkpoint 1 | data | journal | checkpoint 0 | checkpoint 1 | superblock
//! ```
//! The two copies of the metadata lie at opposite ends, so that one bad region cannot take both.

use std::ops::Range;

use crate::StoreError;
use crate::entry::MAX_ENTRY;
use crate::page::PAGE_BODY;
use nvmerail_device::PageNo;
use nvmerail_proto::limits::{BLOCK, CHUNK, MAX_RECORD, PAGE, narrow};

/// The checkpoint room for each key: an entry with one record and a key of 70 bytes.
const CHECKPOINT_BYTES_PER_KEY: u64 = 96;
const JOURNAL_PAGES: Range<u64> = 256..1 << 20;
const MIN_DATA_PAGES: u64 = (MAX_RECORD / PAGE) as u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub total_pages: u64,
    pub journal_pages: u64,
    /// Of one slot: its head and its body.
    pub checkpoint_pages: u64,
    pub max_keys: u64,
}

/// An area that is stored twice, and addressed as a ring.
#[derive(Clone, Copy, Debug)]
pub struct Mirrored {
    pub copies: [PageNo; 2],
    pub pages: u64,
}

impl Mirrored {
    /// Where page `index` lies in each copy, and how many of `wanted` pages follow without a wrap.
    pub fn run(&self, index: u64, wanted: usize) -> ([PageNo; 2], usize) {
        let offset = index % self.pages;
        (self.copies.map(|start| PageNo(start.0 + offset)), narrow((self.pages - offset).min(wanted as u64)))
    }
}

impl Layout {
    /// By default there is room for a drive full of 64 KiB values, and of smaller ones up to a million.
    pub fn plan(total_pages: u64, max_keys: Option<u64>) -> Result<Self, StoreError> {
        let default = (total_pages / (BLOCK / PAGE) as u64).max(total_pages.min(1_000_000));
        let max_keys = max_keys.unwrap_or(default);
        let further_records = total_pages / (CHUNK / PAGE) as u64 * 8;
        let bytes = max_keys * CHECKPOINT_BYTES_PER_KEY + further_records + MAX_ENTRY as u64;
        let checkpoint_pages = 1 + bytes.div_ceil(PAGE_BODY as u64);
        // A journal that grows with the checkpoint bounds the cost of checkpoints per write.
        let journal_pages = (checkpoint_pages / 2).clamp(JOURNAL_PAGES.start, JOURNAL_PAGES.end);
        let layout = Self { total_pages, journal_pages, checkpoint_pages, max_keys };
        if !layout.is_sound() {
            let bytes = |pages| PageNo(pages).byte_offset();
            let needed = bytes(2 * layout.side_pages() + MIN_DATA_PAGES);
            return Err(StoreError::TooSmall { size: bytes(total_pages), needed });
        }
        Ok(layout)
    }

    /// Whether the areas fit, checked so that numbers from a damaged drive cannot overflow.
    pub fn is_sound(&self) -> bool {
        [self.total_pages, self.journal_pages, self.checkpoint_pages, self.max_keys]
            .iter()
            .all(|&n| n < 1 << 48)
            && self.journal_pages >= 2 * BATCH_PAGES as u64
            && self.checkpoint_pages >= 2
            && self.total_pages >= 2 * self.side_pages() + MIN_DATA_PAGES
    }

    fn side_pages(&self) -> u64 {
        1 + self.journal_pages + 2 * self.checkpoint_pages
    }

    fn mirrored(&self, offset: u64, pages: u64) -> Mirrored {
        Mirrored { copies: [1, self.data().end].map(|side| PageNo(side + offset)), pages }
    }

    pub fn superblocks(total_pages: u64) -> [PageNo; 2] {
        [PageNo(0), PageNo(total_pages.saturating_sub(1))]
    }

    pub fn journal(&self) -> Mirrored {
        self.mirrored(0, self.journal_pages)
    }

    /// The slot of the checkpoint with this number: its head is page 0, and its body follows.
    pub fn checkpoint(&self, number: u64) -> Mirrored {
        self.mirrored(self.journal_pages + number % 2 * self.checkpoint_pages, self.checkpoint_pages)
    }

    /// The most bytes of entries that a checkpoint holds.
    pub fn checkpoint_capacity(&self) -> u64 {
        (self.checkpoint_pages - 1) * PAGE_BODY as u64
    }

    pub fn data(&self) -> Range<u64> {
        self.side_pages()..self.total_pages - self.side_pages()
    }

    pub fn data_bytes(&self) -> u64 {
        PageNo(self.data().end - self.data().start).byte_offset()
    }
}

/// The most pages in one write of the journal or of a checkpoint.
pub const BATCH_PAGES: usize = 32;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_areas_tile_the_drive() {
        for total_pages in [2048, 1 << 18, 1_875_000_000] {
            let layout = Layout::plan(total_pages, None).unwrap();
            let areas = [layout.journal(), layout.checkpoint(0), layout.checkpoint(1)];
            let copies = areas.iter().flat_map(|area| area.copies.map(|at| at.0..at.0 + area.pages));
            let superblocks = Layout::superblocks(total_pages).map(|at| at.0..at.0 + 1);
            let mut all: Vec<_> = copies.chain(superblocks).chain([layout.data()]).collect();
            all.sort_by_key(|range| range.start);
            assert!(all.windows(2).all(|pair| pair[0].end == pair[1].start));
            assert_eq!((all[0].start, all[8].end), (0, total_pages));
        }
    }

    #[test]
    fn the_default_fits_64_kib_values_and_a_million_small_ones() {
        let keys = |bytes: u64| Layout::plan(bytes / 4096, None).unwrap().max_keys;
        assert_eq!([keys(1 << 30), keys(16 << 30), keys(1 << 40)], [1 << 18, 1_000_000, 1 << 24]);
    }

    #[test]
    fn a_drive_too_small_for_its_metadata_is_refused() {
        assert!(matches!(Layout::plan(0, None), Err(StoreError::TooSmall { .. })));
        assert!(matches!(Layout::plan(1 << 18, Some(1 << 36)), Err(StoreError::TooSmall { .. })));
    }
}
