//! Where a drive keeps the last cluster map that it served by, for a start without etcd.
//!
//! There are two halves, and a map is written to the one that is not in use. They only grow, so a drive that has
//! filled up since can still take a new map.

use crate::extent::Extent;
use crate::{Drive, Extents, Need};
use nvmerail_device::{Disk, PageCount, PageNo};
use nvmerail_proto::checksum::crc32c;
use nvmerail_proto::limits::{PAGE, narrow};

pub const MAX_EXTENTS: usize = 21;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StoredMap {
    /// 0 if there is none.
    pub(super) len: u32,
    pub(super) crc: u32,
    pub(super) half: usize,
    pub(super) halves: [Extents; 2],
}

impl StoredMap {
    pub(super) fn extents(&self) -> impl Iterator<Item = Extent> {
        self.halves.iter().flatten().copied()
    }

    pub(super) fn pages(&self) -> PageCount {
        self.extents().map(|extent| extent.pages).sum()
    }

    fn pages_of(&self, half: usize) -> impl Iterator<Item = PageNo> {
        self.halves[half].iter().flat_map(|extent| (extent.start.0..extent.end().0).map(PageNo))
    }

    pub fn is(&self, map: &[u8]) -> bool {
        (self.len as usize, self.crc) == (map.len(), crc32c(map))
    }

    /// Returns the pages to write a new map to, or `None` if the drive has no room for it.
    pub fn make_room(&mut self, len: usize, drive: &Drive) -> Option<Vec<PageNo>> {
        for half in [1 - self.half, self.half] {
            let room = self.pages_of(half).count() * PAGE;
            if room < len {
                let most_records = MAX_EXTENTS - self.halves[half].len();
                let need = Need { bytes: 2 * len - room, key_len: 0, most_records, has_headers: false };
                let found = drive.space().allocate(need);
                self.halves[half].extend(found.into_iter().flatten());
            }
        }
        drive.note_map_pages(self.pages());
        let pages = Vec::from_iter(self.pages_of(1 - self.half).take(len.div_ceil(PAGE)));
        (pages.len() * PAGE >= len).then_some(pages)
    }

    /// Call it once those pages are durable.
    pub fn switch_to(&mut self, map: &[u8]) {
        (self.len, self.crc, self.half) = (narrow(map.len()), crc32c(map), 1 - self.half);
    }

    /// `None` if there is none, or it is damaged.
    pub(super) fn read(&self, disk: &mut dyn Disk) -> Option<Vec<u8>> {
        let mut map = Vec::new();
        for at in self.pages_of(self.half).take((self.len as usize).div_ceil(PAGE)) {
            let mut page = [0; PAGE];
            disk.read(at, &mut page).ok()?;
            map.extend(page);
        }
        map.truncate(self.len as usize);
        Some(map).filter(|map| !map.is_empty() && self.is(map))
    }
}
