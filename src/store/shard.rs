//! The drives of one shard as one key space: finding a key's drive, and listing across them.

use super::{Drive, StoreError, Superblock};
use crate::device::DriveId;
use crate::limits::narrow;
use crate::placement::{KeyHash, Placement};
use crate::wire::{Failure, Listed};

/// A cursor is a drive position above this many top bits of a key's hash.
const CURSOR_HASH_BITS: u32 = 48;
/// One LIST looks at about this many keys, so that a rare prefix cannot hold up the loop.
const LIST_EFFORT: usize = 4096;

pub struct Shard {
    drives: Vec<Drive>,
    by_position: Vec<DriveId>,
    placement: Placement,
}

/// Checks that these are exactly the drives that were formatted together.
pub fn check_membership(superblocks: &[Superblock], names: &[String]) -> Result<(), (DriveId, StoreError)> {
    // The odd one out is the one to name, wherever it stands in the list.
    let company = |own: &&Superblock| superblocks.iter().filter(|other| other.shard == own.shard).count();
    let Some(reference) = superblocks.iter().rev().max_by_key(company) else { return Ok(()) };
    for (index, own) in superblocks.iter().enumerate() {
        if own.shard != reference.shard || own.members.len() != reference.members.len() {
            return Err((DriveId(index), StoreError::Foreign));
        }
        let same_place = |other: &Superblock| other.shard == own.shard && other.position == own.position;
        if let Some(first) = superblocks[..index].iter().position(same_place) {
            return Err((DriveId(index), StoreError::Copy(names[first].clone())));
        }
    }
    let (formatted, listed) = (reference.members.len(), superblocks.len());
    if formatted == listed { Ok(()) } else { Err((DriveId(0), StoreError::Incomplete { formatted, listed })) }
}

impl Shard {
    /// Takes drives that have passed [`check_membership`].
    pub fn new(drives: Vec<Drive>) -> Self {
        let mut by_position: Vec<_> = (0..drives.len()).map(DriveId).collect();
        by_position.sort_by_key(|id| drives[id.0].superblock.position);
        let weights = drives[0].superblock.members.iter().map(|member| member.weight).collect();
        Self { drives, by_position, placement: Placement::new(weights) }
    }

    pub fn drives(&self) -> &[Drive] {
        &self.drives
    }

    #[inline]
    pub fn drive(&self, id: DriveId) -> &Drive {
        &self.drives[id.0]
    }

    #[inline]
    pub fn drive_of(&self, hash: KeyHash) -> DriveId {
        self.by_position[self.placement.position_of(hash)]
    }

    /// Encodes the next keys with `prefix` into `out`, and returns the next cursor, or 0 at the end.
    ///
    /// Keys come in the order of drive and hash, so one that exists throughout is listed once.
    pub fn list(
        &self,
        prefix: &[u8],
        mut cursor: u64,
        mut room: ListRoom,
        out: &mut Vec<u8>,
    ) -> Result<u64, Failure> {
        self.drives.iter().try_for_each(Drive::check_available)?;
        let hash_bits = |hash: KeyHash| hash.0 >> (64 - CURSOR_HASH_BITS);
        let mut effort = 0;
        while let Some(&drive) = self.by_position.get(narrow::<usize, _>(cursor >> CURSOR_HASH_BITS)) {
            if effort >= LIST_EFFORT {
                return Ok(cursor);
            }
            let index = &self.drive(drive).index;
            let base = cursor >> CURSOR_HASH_BITS << CURSOR_HASH_BITS;
            let partition = index.partition_of(KeyHash(cursor << (64 - CURSOR_HASH_BITS)));
            let stopped_at = index.scan(partition, |values| {
                effort += 1 + values.len();
                let matching = values.filter(|value| value.key().starts_with(prefix));
                let placed = matching.map(|value| (base + hash_bits(KeyHash::of(value.key())), value));
                let mut found: Vec<_> = placed.filter(|(place, _)| *place >= cursor).collect();
                found.sort_unstable_by_key(|(place, _)| *place);
                // Keys that share a place go together, or the cursor could not tell them apart.
                for group in found.chunk_by(|a, b| a.0 == b.0) {
                    let bytes = group.iter().map(|(_, value)| Listed::encoded_len(value.key().len())).sum();
                    if room.keys == 0 || room.bytes < bytes {
                        return Some(group[0].0);
                    }
                    room =
                        ListRoom { keys: room.keys.saturating_sub(group.len()), bytes: room.bytes - bytes };
                    for (_, value) in group {
                        Listed { key: value.key(), version: value.version(), size: narrow(value.size()) }
                            .encode(out);
                    }
                }
                None
            });
            if let Some(place) = stopped_at {
                return Ok(place);
            }
            cursor = base + index.end_of(partition).map_or(1 << CURSOR_HASH_BITS, hash_bits);
        }
        Ok(0)
    }
}

/// What one page of a listing may hold.
#[derive(Clone, Copy)]
pub struct ListRoom {
    pub keys: usize,
    pub bytes: usize,
}
