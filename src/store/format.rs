//! Making an empty store, and finding out first whether a drive holds anything.

use super::checkpoint::CheckpointHead;
use super::superblock::{Member, Uuid};
use super::{Layout, StoreError, Superblock};
use crate::device::{Disk, PageNo};
use crate::limits::{CHUNK, PAGE, narrow};

/// A drive up to this many MiB is read whole. Of a larger one this much is read: a quarter at
/// each end, where partition tables and file systems keep their signatures, and half spread evenly.
const SEARCHED_MIB: u64 = 8192;

/// The byte offset of some data, or `None` if what was read is blank.
pub fn first_data(disk: &mut dyn Disk) -> Result<Option<u64>, StoreError> {
    let (pages, stride) = (disk.pages(), (CHUNK / PAGE) as u64);
    let chunks = pages.div_ceil(stride);
    let edge = SEARCHED_MIB / 4;
    let step = chunks.saturating_sub(2 * edge).div_ceil(2 * edge).max(1);
    let searched = |&chunk: &u64| chunk < edge || chunk + edge >= chunks || chunk.is_multiple_of(step);
    let mut bytes = vec![0; CHUNK];
    // A drive returns zeros or ones for blocks that hold nothing.
    let blank = [[0; PAGE], [0xff; PAGE]];
    for start in (0..chunks).filter(searched).map(|chunk| chunk * stride) {
        let bytes = &mut bytes[..narrow::<usize, _>(stride.min(pages - start)) * PAGE];
        disk.read(PageNo(start), bytes)?;
        if let Some(page) = bytes.as_chunks().0.iter().position(|page| !blank.contains(page)) {
            return Ok(Some((PageNo(start) + page).byte_offset()));
        }
    }
    Ok(None)
}

/// The superblocks of a new shard. A drive's weight is the size of its data area.
pub fn plan_shard(layouts: &[Layout], mut new_uuid: impl FnMut() -> [u8; 16]) -> Vec<Superblock> {
    let shard = Uuid(new_uuid());
    let member = |layout: &Layout| Member { weight: layout.data_bytes() / PAGE as u64, generation: 0 };
    let members: Vec<_> = layouts.iter().map(member).collect();
    let superblock = |(position, &layout)| Superblock {
        drive: Uuid(new_uuid()),
        shard,
        position,
        members: members.clone(),
        epoch: 0,
        layout,
    };
    layouts.iter().enumerate().map(superblock).collect()
}

/// Whatever else the drive holds is void, because it lacks the new UUID.
pub fn format(disk: &mut dyn Disk, superblock: &Superblock) -> Result<(), StoreError> {
    // The old store goes first, so that an interrupted format cannot pass for a damaged one.
    for at in Layout::superblocks(superblock.layout.total_pages) {
        disk.write(at, &[0; PAGE])?;
    }
    disk.flush()?;
    let mut head = [0; PAGE];
    CheckpointHead::default().seal(superblock.drive, &mut head);
    for at in superblock.layout.checkpoint(0).copies {
        disk.write(at, &head)?;
    }
    disk.flush()?;
    superblock.write(disk)
}
