//! The drives of one shard as one key space: finding a key's drive, and listing across them.

use std::ops::RangeInclusive;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use crate::index::Index;
use crate::{Drive, DriveMap, Members, SortKey};
use nvmerail_device::DriveId;
use nvmerail_proto::limits::{MAX_DRIVES, MAX_MOUNTS};
use nvmerail_proto::parts::{UPLOADS, UploadId};
use nvmerail_proto::slots::{Slot, SlotSet};
use nvmerail_proto::stats::{Counter, DriveState, DriveStatus};
use nvmerail_proto::wire::{Failure, FeedEntry, LIST_WHAT_IS_LEFT, Listed, Status};

/// One LIST looks at about this many keys, so that a rare prefix cannot hold up the loop.
const LIST_EFFORT: usize = 4096;

const NO_DRIVE: usize = usize::MAX;

pub struct Shard {
    /// Every mount gets an id of its own, so that no request on an earlier one can reach it.
    drives: Box<[OnceLock<Box<Drive>>]>,
    /// The id of the drive in each position.
    drive_ids: [AtomicUsize; MAX_DRIVES],
    /// The positions that had no drive at the start.
    missing_drives: Vec<(usize, MissingDrive)>,
    /// A bit for each position that is not vacant.
    occupied: AtomicU64,
    leaving: AtomicU64,
    /// For each position: its weight, and the RAM that its drive's index may grow to.
    index_limits: Vec<(Counter, Counter)>,
}

/// The drives that serve. While they stay the same, no key has changed behind the workers' backs.
pub type Mounts = Vec<DriveId>;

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
        members: &Members,
        drives: Vec<(DriveId, Drive)>,
        missing_drives: Vec<(usize, MissingDrive)>,
    ) -> Self {
        let shard = Self {
            drives: (0..MAX_MOUNTS).map(|_| OnceLock::new()).collect(),
            drive_ids: [const { AtomicUsize::new(NO_DRIVE) }; MAX_DRIVES],
            missing_drives,
            occupied: AtomicU64::new(0),
            leaving: AtomicU64::new(0),
            index_limits: (0..MAX_DRIVES).map(|_| Default::default()).collect(),
        };
        shard.set_members(members);
        (0..MAX_DRIVES).for_each(|position| shard.limit_index(position, u64::MAX));
        for (id, drive) in drives {
            shard.add(id, drive);
            shard.open(id);
        }
        shard
    }

    /// A position that was vacant must have been given its drive.
    pub fn set_members(&self, members: &Members) {
        self.index_limits
            .iter()
            .zip(&members.all)
            .for_each(|((weight, _), member)| weight.set(member.weight.max(member.previous_weight)));
        let leaving = members.occupied().filter(|&position| members.all[position].is_leaving());
        self.leaving.store(leaving.map(|position| 1 << position).sum(), Ordering::Relaxed);
        self.occupied.store(members.occupied().map(|position| 1 << position).sum(), Ordering::Release);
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

    /// Those that are not vacant.
    pub fn positions(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        let occupied = self.occupied.load(Ordering::Acquire);
        (0..MAX_DRIVES - occupied.leading_zeros() as usize)
            .filter(move |position| occupied >> position & 1 == 1)
    }

    pub fn drive_count(&self) -> usize {
        self.occupied.load(Ordering::Relaxed).count_ones() as usize
    }

    /// Fails unless every drive serves.
    pub fn mounts(&self) -> Result<Mounts, Failure> {
        self.positions().map(|position| Ok(self.serving(position)?.0)).collect()
    }

    /// The positions whose drives do not serve.
    pub fn outages(&self) -> Vec<usize> {
        self.positions().filter(|&position| self.serving(position).is_err()).collect()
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
        self.positions().filter_map(|position| self.drive_at(position).ok()).map(|id| (id, self.drive(id)))
    }

    #[inline(always)]
    pub fn serving(&self, position: usize) -> Result<(DriveId, &Drive), Failure> {
        let id = self.drive_at(position).map_err(|missing| Status::Unavailable.because(&missing.reason))?;
        let drive = self.drive(id);
        drive.check_available().map(|()| (id, drive))
    }

    /// In proportion to the keys that the position gets.
    pub fn weight(&self, position: usize) -> u64 {
        self.index_limits[position].0.get()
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
                status.is_leaving = self.leaving.load(Ordering::Relaxed) >> position & 1 == 1;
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
        self.positions().map(status).collect()
    }

    pub fn key_count(&self, slots: &SlotSet) -> Result<u64, Failure> {
        let incomplete =
            |Failure { status, text }| status.because(format!("a count needs every drive, but {text}"));
        self.positions()
            .map(|position| Ok(self.serving(position).map_err(incomplete)?.1.index.count_in(slots)))
            .sum()
    }

    /// For each of these slots. Two shards have the same one for a slot if they hold the same values of it.
    pub fn digests(&self, slots: &SlotSet) -> Result<Vec<u64>, Failure> {
        let (mut sums, runs) = (vec![0_u64; slots.len()], slots.ranges());
        for position in self.positions() {
            let index = &self.serving(position)?.1.index;
            let slots = runs.iter().cloned().flatten().map(Slot);
            slots.zip(&mut sums).for_each(|(slot, sum)| *sum = sum.wrapping_add(index.digest(slot)));
        }
        Ok(sums)
    }

    /// The values from the start of `range` on that `is_chosen` picks, given each one's position, in the order of their sort keys.
    /// It looks at about `effort` values, and also returns the last sort key that it has covered.
    pub fn feed_entries(
        &self,
        range: RangeInclusive<SortKey>,
        mut effort: usize,
        is_chosen: impl Fn(usize, SortKey, &[u8]) -> bool,
    ) -> Result<(Vec<(SortKey, FeedEntry)>, SortKey), Failure> {
        let drives =
            self.positions().map(|position| self.serving(position)).collect::<Result<Vec<_>, _>>()?;
        let (mut found, mut from) = (Vec::new(), *range.start());
        loop {
            let scan = |(_, drive): &(_, &Drive)| {
                effort = effort.saturating_sub(1);
                drive.index.scan(from, |value| {
                    effort = effort.saturating_sub(1);
                    let sort_key = SortKey::of(value.key());
                    if is_chosen(drive.superblock.position, sort_key, value.key()) {
                        found.push((sort_key, value.feed_entry()));
                    }
                })
            };
            let next = drives.iter().filter_map(scan).min().filter(|next| next <= range.end());
            let last = next.map_or(*range.end(), |next| SortKey(next.0 - 1));
            found.retain(|(sort_key, _)| *sort_key <= last);
            let Some(next) = next.filter(|_| effort > 0) else {
                found.sort_unstable_by_key(|(sort_key, _)| *sort_key);
                return Ok((found, last));
            };
            from = next;
        }
    }

    /// Encodes the next keys with `prefix` into `out`.
    ///
    /// Keys come in the order of their sort keys, whatever their drives, so one that exists throughout is
    /// listed once.
    pub fn list(
        &self,
        prefix: &[u8],
        cursor: u64,
        (slots, drive_map): (RangeInclusive<u16>, &DriveMap),
        mut limits: ListLimits,
        out: &mut Vec<u8>,
    ) -> Result<ListOutcome, Failure> {
        let incomplete =
            |Failure { status, text }| status.because(format!("a listing needs every drive, but {text}"));
        let drives =
            drive_map.members().occupied().map(|position| self.serving(position).map_err(incomplete));
        let may_have_gaps = cursor & LIST_WHAT_IS_LEFT != 0;
        let drives = drives.filter(|drive| drive.is_ok() || !may_have_gaps).collect::<Result<Vec<_>, _>>()?;
        let wants_uploads = prefix.starts_with(UPLOADS);
        let first = (cursor & !LIST_WHAT_IS_LEFT).max(Slot(*slots.start()).cursor());
        let (mut next, mut effort) = (SortKey::at_cursor(first), 0);
        // The cursor of each matching key, and where in `encoded` it lies.
        let (mut found, mut encoded) = (Vec::new(), Vec::new());
        let mut expired = None;
        let outcome = |next, expired: Option<u16>| {
            Ok(expired.map_or(ListOutcome::Next(next), |last| {
                ListOutcome::Expired(Slot::at_cursor(first).map_or(last, |Slot(slot)| slot)..=last)
            }))
        };
        while let Some(from) = next.filter(|from| from.slot().0 <= *slots.end()) {
            if effort >= LIST_EFFORT {
                return outcome(Some(from.cursor()), expired);
            }
            let scan = |(_, drive): &(_, &Drive)| {
                effort += 1;
                drive.index.scan(from, |value| {
                    effort += 1;
                    let key = value.key();
                    if key.starts_with(prefix)
                        && (wants_uploads || UploadId::of_key(key).is_none())
                        && let sort_key = SortKey::of(key)
                        && sort_key.slot().0 <= *slots.end()
                        && (!drive_map.is_resizing()
                            || drive_map.position_of_key(key) == drive.superblock.position)
                    {
                        if value.has_expired(|| limits.now) {
                            return expired = expired.max(Some(sort_key.slot().0));
                        }
                        let (start, size) =
                            (encoded.len(), value.whole_size().try_into().unwrap_or(u32::MAX));
                        Listed { key, version: value.version(), size }.encode(&mut encoded);
                        found.push((sort_key.cursor(), start..encoded.len()));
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
                    return outcome(Some(group[0].0), expired);
                }
                limits.keys = limits.keys.saturating_sub(group.len());
                limits.bytes -= bytes;
                group.iter().for_each(|(_, place)| out.extend_from_slice(&encoded[place.clone()]));
            }
            found.clear();
            encoded.clear();
        }
        outcome(None, expired)
    }
}

pub enum ListOutcome {
    /// The next cursor, or `None` at the end of the slots.
    Next(Option<u64>),
    /// The page is void until the expired keys of these slots have been deleted.
    Expired(RangeInclusive<u16>),
}

/// What one page of a listing may hold.
#[derive(Clone, Copy)]
pub struct ListLimits {
    pub keys: usize,
    pub bytes: usize,
    /// No value that has expired by then.
    pub now: u64,
}
