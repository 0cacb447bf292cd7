//! Making an empty store.

use crate::checkpoint_head::CheckpointHead;
use crate::page::Uuid;
use crate::stored_map::StoredMap;
use crate::superblock::FORMAT_VERSION;
use crate::{Layout, Members, StoreError, Superblock};
use nvmerail_device::Disk;
use nvmerail_proto::limits::PAGE;
use nvmerail_proto::slots::RecordedSlots;

/// The superblocks of a new shard. A drive's weight is the size of its data area.
pub fn plan_shard(layouts: &[Layout], mut new_uuid: impl FnMut() -> [u8; 16]) -> Vec<Superblock> {
    let shard = Uuid(new_uuid());
    let members = Members::with_weights(layouts.iter().map(|layout| layout.data_pages().0));
    let superblock = |(position, &layout)| Superblock {
        version: FORMAT_VERSION,
        drive: Uuid(new_uuid()),
        shard,
        position,
        members: members.clone(),
        epoch: 0,
        layout,
        recorded_slots: RecordedSlots::default(),
        cluster: None,
        stored_map: StoredMap::default(),
        when_full: None,
        owner_page: None,
    };
    layouts.iter().enumerate().map(superblock).collect()
}

/// The superblock of an empty drive for `position`, given the newest of any drive of the shard.
pub fn plan_drive(newest: &Superblock, position: usize, layout: Layout, uuid: [u8; 16]) -> Superblock {
    let stored_map = StoredMap::default();
    Superblock { drive: Uuid(uuid), position, layout, owner_page: None, stored_map, ..newest.clone() }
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
