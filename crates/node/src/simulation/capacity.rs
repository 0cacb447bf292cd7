//! What recovery reads, on drives far larger than any that a test could fill.

use std::collections::HashMap;

use nvmerail_device::{Disk, IoError, PageCount, PageNo};
use nvmerail_proto::limits::PAGE;
use nvmerail_store::{Layout, Superblock, plan_shard, recover};

#[derive(Default)]
struct Sparse {
    size: PageCount,
    written: HashMap<u64, Vec<u8>>,
    pages_read: usize,
}

impl Disk for Sparse {
    fn pages(&self) -> PageCount {
        self.size
    }

    fn read(&mut self, at: PageNo, into: &mut [u8]) -> Result<(), IoError> {
        for (number, page) in (at.0..).zip(into.chunks_mut(PAGE)) {
            page.copy_from_slice(self.written.get(&number).map_or(&[0; PAGE][..], Vec::as_slice));
            self.pages_read += 1;
        }
        Ok(())
    }

    fn write(&mut self, at: PageNo, from: &[u8]) -> Result<(), IoError> {
        self.written.extend((at.0..).zip(from.chunks(PAGE).map(<[u8]>::to_vec)));
        Ok(())
    }

    fn flush(&mut self) -> Result<(), IoError> {
        Ok(())
    }
}

#[test]
fn recovery_reads_no_more_of_a_64_tib_drive_than_of_a_64_gib_one() {
    let pages_read = |bytes: u64| {
        let mut disk = Sparse { size: PageCount::within(bytes), ..Sparse::default() };
        let layout = Layout::plan(disk.size, None).unwrap();
        nvmerail_store::format(&mut disk, &plan_shard(&[layout], || [1; 16])[0]).unwrap();
        let superblock = Superblock::read(&mut disk).unwrap();
        recover(&mut disk, superblock).unwrap().mount(&mut disk, String::new(), 1).unwrap();
        disk.pages_read
    };
    assert_eq!(pages_read(64 << 40), pages_read(64 << 30));
}
