//! The drives of one shard as one key space: finding a key's drive, and listing across them.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::index::Index;
use crate::superblock::Member;
use crate::{Drive, SortKey};
use nvmerail_device::DriveId;
use nvmerail_proto::limits::MAX_MOUNTS;
use nvmerail_proto::parts::{UPLOADS, UploadId};
use nvmerail_proto::placement::{KeyHash, Placement};
use nvmerail_proto::stats::{Counter, DriveState, DriveStatus};
use nvmerail_proto::wire::{Failure, LIST_WHAT_IS_LEFT, Listed, Status};

/// One LIST looks at about this many keys, so that a rare prefix cannot hold up the loop.
const LIST_EFFORT: usize = 4096;

const NO_DRIVE: usize = usize::MAX;

pub struct Shard {
    /// Every mount gets an id of its own, so that no request on an earlier one can reach it.
    drives: Box<[OnceLock<Box<Drive>>]>,
    /// The id of the drive in each position.
    drive_ids: Vec<AtomicUsize>,
    /// The positions that had no drive at the start.
    missing_drives: Vec<(usize, MissingDrive)>,
    placement: Placement,
    /// For each position: its weight, and the RAM that its drive's index may grow to.
    index_limits: Vec<(u64, Counter)>,
}

/// Why a position has no drive.
pub struct MissingDrive {
    pub name: String,
    pub state: DriveState,
    /// A sentence that names the drive.
    pub reason: String,
    /// Several drives could not be read, and they were paired with their positions in order.
    pub is_guess: bool,
}

impl Shard {
    pub(super) fn new(
        members: &[Member],
        drives: Vec<(DriveId, Drive)>,
        missing_drives: Vec<(usize, MissingDrive)>,
    ) -> Self {
        let shard = Self {
            drives: (0..MAX_MOUNTS).map(|_| OnceLock::new()).collect(),
            drive_ids: members.iter().map(|_| AtomicUsize::new(NO_DRIVE)).collect(),
            missing_drives,
            placement: Placement::new(members.iter().map(|member| member.weight).collect()),
            index_limits: members.iter().map(|member| (member.weight, Counter::default())).collect(),
        };
        (0..members.len()).for_each(|position| shard.limit_index(position, u64::MAX));
        for (id, drive) in drives {
            shard.add(id, drive);
            shard.open(id);
        }
        shard
    }

    /// Makes a drive known under an unused id. It gets no request yet.
    ///
    /// Every worker must have seen the failure of the drive that has its position.
    pub fn add(&self, id: DriveId, mut drive: Drive) {
        match self.drive_ids[drive.superblock.position].load(Ordering::Acquire) {
            NO_DRIVE => {}
            failed => drive.succeed(self.drive(DriveId(failed))),
        }
        assert!(self.drives[id.0].set(Box::new(drive)).is_ok(), "an id is used once");
    }

    /// Gives a drive its position. Unless it has failed, every worker must have a queue to it.
    pub fn open(&self, id: DriveId) {
        self.drive_ids[self.drive(id).superblock.position].store(id.0, Ordering::Release);
    }

    /// `None` while a drive is being mounted under that id.
    #[inline(always)]
    pub fn try_drive(&self, id: DriveId) -> Option<&Drive> {
        self.drives[id.0].get().map(Box::as_ref)
    }

    pub fn has_no_drive(&self) -> bool {
        self.drives().next().is_none()
    }

    pub fn positions(&self) -> usize {
        self.drive_ids.len()
    }

    #[inline(always)]
    pub fn drive(&self, id: DriveId) -> &Drive {
        self.try_drive(id).expect("an id comes from the shard")
    }

    #[inline]
    pub fn drive_at(&self, position: usize) -> Result<DriveId, &MissingDrive> {
        match self.drive_ids[position].load(Ordering::Acquire) {
            NO_DRIVE => {
                let found = self.missing_drives.iter().find(|(at, _)| *at == position);
                Err(&found.expect("a position without a drive has a reason").1)
            }
            id => Ok(DriveId(id)),
        }
    }

    /// The drives that hold a position, failed ones included.
    pub fn drives(&self) -> impl Iterator<Item = (DriveId, &Drive)> {
        (0..self.positions())
            .filter_map(|position| self.drive_at(position).ok())
            .map(|id| (id, self.drive(id)))
    }

    #[inline(always)]
    pub fn serving(&self, position: usize) -> Result<(DriveId, &Drive), Failure> {
        let id = self.drive_at(position).map_err(|missing| Status::Unavailable.because(&missing.reason))?;
        let drive = self.drive(id);
        drive.check_available().map(|()| (id, drive))
    }

    #[inline]
    pub fn position_of(&self, hash: KeyHash) -> usize {
        self.placement.position_of(hash)
    }

    /// In proportion to the keys that the position gets.
    pub fn weight(&self, position: usize) -> u64 {
        self.index_limits[position].0
    }

    pub fn index_limit(&self, position: usize) -> u64 {
        self.index_limits[position].1.get()
    }

    pub fn limit_index(&self, position: usize, bytes: u64) {
        self.index_limits[position].1.set(bytes);
    }

    #[inline(always)]
    fn index_at(&self, position: usize) -> Option<&Index> {
        Some(&self.drive(self.drive_at(position).ok()?).index)
    }

    /// Call it for each key as it arrives, some time before [`preload`](Self::preload).
    #[inline]
    pub fn prefetch(&self, position: usize, sort_key: SortKey) {
        self.index_at(position).into_iter().for_each(|index| index.prefetch_group(sort_key));
    }

    /// Speeds up the look-ups of the keys with these positions and sort keys, if they follow at once.
    pub fn preload(&self, keys: impl Iterator<Item = (usize, SortKey)>) {
        Index::preload(keys.filter_map(|(position, sort_key)| Some((self.index_at(position)?, sort_key))));
    }

    pub fn status(&self) -> Vec<DriveStatus> {
        let status = |position| match self.drive_at(position) {
            Ok(id) => {
                let mut status = self.drive(id).status();
                status.index_limit_bytes = self.index_limit(position);
                status
            }
            Err(MissingDrive { name, state, reason, is_guess }) => {
                let mut status = DriveStatus::default();
                (status.position, status.state) = (position, *state);
                status.index_limit_bytes = self.index_limit(position);
                // A replacement has shown that the guess was wrong.
                if *is_guess && self.drives().any(|(_, drive)| drive.name == *name) {
                    status.name = format!("position {position}");
                    status.error = Some("its drive was absent at the start".to_owned());
                } else {
                    let doubt = if *is_guess { " (its position is a guess)" } else { "" };
                    (status.name, status.error) = (name.clone(), Some(format!("{reason}{doubt}")));
                }
                status
            }
        };
        (0..self.positions()).map(status).collect()
    }

    pub fn key_count(&self) -> Result<u64, Failure> {
        let incomplete =
            |Failure { status, text }| status.because(format!("a count needs every drive, but {text}"));
        (0..self.positions())
            .map(|position| Ok(self.serving(position).map_err(incomplete)?.1.usage().keys))
            .sum()
    }

    /// Encodes the next keys with `prefix` into `out`, and returns the next cursor, or 0 at the end.
    ///
    /// Keys come in the order of their sort keys, whatever their drives, so one that exists throughout is
    /// listed once.
    pub fn list(
        &self,
        prefix: &[u8],
        cursor: u64,
        mut limits: ListLimits,
        out: &mut Vec<u8>,
    ) -> Result<u64, Failure> {
        let incomplete =
            |Failure { status, text }| status.because(format!("a listing needs every drive, but {text}"));
        let drives = (0..self.positions()).map(|position| self.serving(position).map_err(incomplete));
        let may_have_gaps = cursor & LIST_WHAT_IS_LEFT != 0;
        let drives = drives.filter(|drive| drive.is_ok() || !may_have_gaps).collect::<Result<Vec<_>, _>>()?;
        let wants_uploads = prefix.starts_with(UPLOADS);
        let (mut next, mut effort) = (SortKey::at_cursor(cursor & !LIST_WHAT_IS_LEFT), 0);
        // The cursor of each matching key, and where in `encoded` it lies.
        let (mut found, mut encoded) = (Vec::new(), Vec::new());
        while let Some(from) = next {
            if effort >= LIST_EFFORT {
                return Ok(from.cursor());
            }
            let scan = |(_, drive): &(_, &Drive)| {
                effort += 1;
                drive.index.scan(from, |value| {
                    effort += 1;
                    if value.key().starts_with(prefix)
                        && (wants_uploads || UploadId::of_key(value.key()).is_none())
                    {
                        let (start, size) =
                            (encoded.len(), value.whole_size().try_into().unwrap_or(u32::MAX));
                        Listed { key: value.key(), version: value.version(), size }.encode(&mut encoded);
                        found.push((SortKey::of(value.key()).cursor(), start..encoded.len()));
                    }
                })
            };
            next = drives.iter().filter_map(scan).min();
            found.retain(|(cursor, _)| next.is_none_or(|end| *cursor < end.cursor()));
            found.sort_unstable_by_key(|(cursor, _)| *cursor);
            // Keys that share a cursor go together, or it could not tell them apart.
            for group in found.chunk_by(|a, b| a.0 == b.0) {
                let bytes = group.iter().map(|(_, place)| place.len()).sum();
                if limits.keys == 0 || limits.bytes < bytes {
                    return Ok(group[0].0);
                }
                limits.keys = limits.keys.saturating_sub(group.len());
                limits.bytes -= bytes;
                group.iter().for_each(|(_, place)| out.extend_from_slice(&encoded[place.clone()]));
            }
            found.clear();
            encoded.clear();
        }
        Ok(0)
    }
}

/// What one page of a listing may hold.
#[derive(Clone, Copy)]
pub struct ListLimits {
    pub keys: usize,
    pub bytes: usize,
}
