//! A drive in memory that stores only the pages written to it.

use std::collections::{BTreeMap, BTreeSet};

use nvmerail_device::{Disk, IoError, PageNo};
use nvmerail_proto::limits::PAGE;

pub struct SparseDisk {
    pages: u64,
    written: BTreeMap<PageNo, Vec<u8>>,
    unreadable: BTreeSet<PageNo>,
}

impl SparseDisk {
    pub fn new(pages: u64) -> Self {
        Self { pages, written: BTreeMap::new(), unreadable: BTreeSet::new() }
    }

    pub fn set(&mut self, at: PageNo, page: &[u8]) {
        assert!(at.0 < self.pages, "a write past the end of the drive");
        self.unreadable.remove(&at);
        self.written.insert(at, page.to_vec());
    }

    /// Reads of the page fail until it is written again.
    pub fn spoil(&mut self, at: PageNo) {
        self.unreadable.insert(at);
    }
}

impl Disk for SparseDisk {
    fn pages(&self) -> u64 {
        self.pages
    }

    fn read(&mut self, at: PageNo, into: &mut [u8]) -> Result<(), IoError> {
        let span = at..at + into.len() / PAGE;
        assert!(span.end.0 <= self.pages, "a read past the end of the drive");
        if self.unreadable.range(span).next().is_some() {
            return Err(IoError::Os(libc::EIO));
        }
        for (index, page) in into.chunks_mut(PAGE).enumerate() {
            page.copy_from_slice(self.written.get(&(at + index)).map_or(&[0; PAGE], Vec::as_slice));
        }
        Ok(())
    }

    fn write(&mut self, at: PageNo, from: &[u8]) -> Result<(), IoError> {
        from.chunks(PAGE).enumerate().for_each(|(index, page)| self.set(at + index, page));
        Ok(())
    }

    fn flush(&mut self) -> Result<(), IoError> {
        Ok(())
    }
}
