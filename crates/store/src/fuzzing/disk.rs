//! A drive in memory that stores only the pages written to it.

use std::collections::{BTreeMap, BTreeSet};

use nvmerail_device::{Disk, IoError, PageCount, PageNo};
use nvmerail_proto::limits::PAGE;

pub struct SparseDisk {
    pages: PageCount,
    written: BTreeMap<PageNo, Vec<u8>>,
    unreadable: BTreeSet<PageNo>,
}

impl SparseDisk {
    pub fn new(pages: PageCount) -> Self {
        Self { pages, written: BTreeMap::new(), unreadable: BTreeSet::new() }
    }

    pub fn set(&mut self, at: PageNo, page: &[u8]) {
        assert!(at.0 < self.pages.0, "a write past the end of the drive");
        self.unreadable.remove(&at);
        self.written.insert(at, page.to_vec());
    }

    /// Reads of the page fail until it is written again.
    pub fn spoil(&mut self, at: PageNo) {
        self.unreadable.insert(at);
    }
}

impl Disk for SparseDisk {
    fn pages(&self) -> PageCount {
        self.pages
    }

    fn read(&mut self, at: PageNo, into: &mut [u8]) -> Result<(), IoError> {
        let span = at..at + PageCount::holding(into.len());
        assert!(span.end.0 <= self.pages.0, "a read past the end of the drive");
        if self.unreadable.range(span).next().is_some() {
            return Err(IoError::Os(libc::EIO));
        }
        for (index, page) in into.chunks_mut(PAGE).enumerate() {
            page.copy_from_slice(
                self.written.get(&(at + PageCount(index as u64))).map_or(&[0; PAGE], Vec::as_slice),
            );
        }
        Ok(())
    }

    fn write(&mut self, at: PageNo, from: &[u8]) -> Result<(), IoError> {
        from.chunks(PAGE).enumerate().for_each(|(index, page)| self.set(at + PageCount(index as u64), page));
        Ok(())
    }

    fn flush(&mut self) -> Result<(), IoError> {
        Ok(())
    }
}
