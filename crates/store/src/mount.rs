//! From the drives that a config lists to a shard: who belongs, who is absent, and one epoch for all.
//!
//! A drive that is gone, blank or damaged leaves its position without a drive. One that belongs elsewhere
//! stops the start, since only a mistake of the operator's puts it there.

use std::collections::BTreeMap;

use crate::shard::MissingDrive;
use crate::{Journal, Members, Recovered, Resources, Shard, StoreError, Superblock, recover};
use nvmerail_device::{Access, Disk, DriveId};
use nvmerail_proto::config::{MapVersion, WhenFull};
use nvmerail_proto::slots::RecordedSlots;
use nvmerail_proto::stats::DriveState;
use nvmerail_proto::text::count;

pub type Journals = Vec<(DriveId, Journal)>;
pub type Outcomes<T> = Vec<(DriveId, Result<T, StoreError>)>;

/// A way to run blocking work on several drives.
pub trait Disks {
    type Error: From<Refused>;

    fn on_each<I: Send, O: Send>(
        &mut self,
        inputs: Vec<(DriveId, I)>,
        work: impl Fn(&mut dyn Disk, I) -> Result<O, StoreError> + Sync,
    ) -> Result<Outcomes<O>, Self::Error>;

    /// What the recoveries of all drives may use together.
    fn resources(&mut self) -> Resources;

    fn random(&mut self) -> u64;
}

/// Why there can be no shard. The text names the drive.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refused(pub String);

/// A listed drive that cannot serve.
#[derive(Clone, Debug)]
pub struct Absent {
    pub drive: DriveId,
    /// Known if its superblock could be read.
    pub position: Option<usize>,
    pub state: DriveState,
    /// A sentence that names the drive.
    pub reason: String,
}

/// All that the drives hold, read and found to fit together. Nothing has been written.
#[derive(Default)]
pub struct ShardScan {
    names: Vec<String>,
    pub members: Members,
    positions: BTreeMap<DriveId, usize>,
    pub recovered: Vec<(DriveId, Recovered)>,
    pub absent: Vec<Absent>,
    /// The listed drives that the shard does not need, each with a sentence that says so.
    pub surplus: Vec<(DriveId, String)>,
}

impl ShardScan {
    /// `names` has every listed drive, and `absent` those of them that could not be opened.
    pub fn take<D: Disks>(disks: &mut D, names: Vec<String>, absent: Vec<Absent>) -> Result<Self, D::Error> {
        let is_open = |id: &DriveId| absent.iter().all(|gone| gone.drive != *id);
        let open = (0..names.len()).map(DriveId).filter(is_open).map(|id| (id, ())).collect();
        let mut scan = Self { names, absent, ..Self::default() };
        let mut superblocks =
            scan.keep_successes(disks.on_each(open, |disk, ()| Superblock::claim(disk, Access::Write))?)?;
        scan.check_membership(&mut superblocks)?;
        scan.positions = superblocks.iter().map(|(id, own)| (*id, own.position)).collect();
        let (all, drives) = (disks.resources(), superblocks.len().max(1));
        let each =
            Resources { threads: all.threads.div_ceil(drives), spare_bytes: all.spare_bytes / drives as u64 };
        let outcomes = disks.on_each(superblocks, |disk, own| recover(disk, own, each))?;
        scan.recovered = scan.keep_successes(outcomes)?;
        Ok(scan)
    }

    fn refuse(&self, drive: DriveId, error: &StoreError) -> Refused {
        Refused(format!("drive {} {error}", self.names[drive.0]))
    }

    /// Returns the successes, and notes the other drives as absent.
    fn keep_successes<T>(&mut self, outcomes: Outcomes<T>) -> Result<Vec<(DriveId, T)>, Refused> {
        use StoreError::{EpochsExhausted, OutOfMemory, Owned};
        let mut good = Vec::new();
        for (drive, outcome) in outcomes {
            match outcome {
                Ok(found) => good.push((drive, found)),
                Err(error)
                    if matches!(
                        error,
                        StoreError::NewerFormat { .. } | EpochsExhausted | OutOfMemory(_) | Owned
                    ) =>
                {
                    return Err(self.refuse(drive, &error));
                }
                Err(error) => self.absent.push(Absent {
                    drive,
                    position: self.positions.get(&drive).copied(),
                    state: DriveState::Failed,
                    reason: self.refuse(drive, &error).0,
                }),
            }
        }
        self.absent.sort_by_key(|gone| gone.drive);
        Ok(good)
    }

    /// Leaves the members in `found`.
    fn check_membership(&mut self, found: &mut Vec<(DriveId, Superblock)>) -> Result<(), Refused> {
        // The majority decides which shard this is, so that the error names the foreign drive.
        let shard_size =
            |own: &Superblock| found.iter().filter(|(_, other)| other.shard == own.shard).count();
        let Some((first, reference)) = found.iter().rev().max_by_key(|(_, own)| shard_size(own)) else {
            // With nothing to go by, each listed drive stands for a position that cannot serve.
            self.members = Members::with_weights(vec![1; self.names.len()]);
            return Ok(());
        };
        for (id, own) in found.iter() {
            if own.shard != reference.shard {
                let is_tie = shard_size(own) == shard_size(reference);
                let error = if is_tie {
                    StoreError::Mismatched(self.names[first.0].clone())
                } else {
                    StoreError::Foreign
                };
                return Err(self.refuse(*id, &error));
            }
        }
        let generation = |position: usize| {
            found
                .iter()
                .filter_map(|(_, own)| Some(own.members.all.get(position)?.generation))
                .max()
                .unwrap_or(0)
        };
        let is_current =
            |own: &Superblock| own.members.all[own.position].generation == generation(own.position);
        let newest = found.iter().map(|(_, own)| own).max_by_key(|own| (is_current(own), own.members.epoch));
        let mut members = newest.unwrap_or(reference).members.clone();
        // A take-out that was called off stands if a member has missed that, since the shard may have served by it.
        let is_taken_out = |&position: &usize| {
            let records = found
                .iter()
                .map(|(_, own)| own)
                .filter(|own| is_current(own) && members.is_occupied(own.position));
            let mut entries = records.filter_map(|own| own.members.all.get(position));
            entries.any(|entry| entry.is_vacant() && entry.generation > members.all[position].generation)
        };
        let taken_out = Vec::from_iter(members.occupied().filter(is_taken_out));
        if !taken_out.is_empty() {
            members = members.without(&taken_out);
        }
        members.losses = found.iter().map(|(_, own)| own.members.losses).fold(members.losses, u32::max);
        members
            .all
            .iter_mut()
            .enumerate()
            .for_each(|(position, member)| member.generation = member.generation.max(generation(position)));
        let former =
            Vec::from_iter(found.extract_if(.., |(_, own)| !members.has_drive(own.position, &own.members)));
        for (id, own) in former {
            if members.is_occupied(own.position)
                && found.iter().all(|(_, other)| other.position != own.position)
            {
                return Err(self.refuse(id, &StoreError::Replaced));
            }
            self.surplus.push((id, self.refuse(id, &StoreError::Surplus).0));
        }
        found.iter().for_each(|(_, own)| members.learn_progress(own.position, &own.members));
        self.members = members;
        for (index, (id, own)) in found.iter().enumerate() {
            if let Some((first, _)) = found[..index].iter().find(|(_, other)| other.position == own.position)
            {
                return Err(self.refuse(*id, &StoreError::Copy(self.names[first.0].clone())));
            }
        }
        let unfilled = self.members.occupied().count() - found.len();
        for extra in self.absent.split_off(unfilled.min(self.absent.len())) {
            self.surplus.push((extra.drive, self.refuse(extra.drive, &StoreError::Surplus).0));
        }
        Ok(())
    }

    /// One for each position that no drive in `filled` holds.
    fn missing_besides(&self, filled: &[usize]) -> Vec<(usize, MissingDrive)> {
        let mut unplaced = self.absent.iter().filter(|gone| gone.position.is_none());
        let claimed = self.absent.len() - unplaced.clone().count();
        let is_guess = self.members.occupied().count() - filled.len() - claimed > 1;
        let describe = |position| {
            let placed = self.absent.iter().find(|gone| gone.position == Some(position));
            let is_guess = is_guess && placed.is_none();
            let (name, state, reason) = match placed.or_else(|| unplaced.next()) {
                Some(gone) => (self.names[gone.drive.0].clone(), gone.state, gone.reason.clone()),
                None => {
                    let reason = format!("the drive of position {position} is not in `drives`; list it");
                    (format!("position {position}"), DriveState::Missing, reason)
                }
            };
            (position, MissingDrive { name, state, reason, is_guess })
        };
        self.members.occupied().filter(|position| !filled.contains(position)).map(describe).collect()
    }

    /// The positions that have no recovered drive.
    pub fn missing(&self) -> Vec<(usize, MissingDrive)> {
        let filled: Vec<_> = self.recovered.iter().map(|(_, found)| found.superblock.position).collect();
        self.missing_besides(&filled)
    }

    /// The superblock that knows best which slots the shard may serve. `None` if it has no drive.
    pub fn newest(&self) -> Option<&Superblock> {
        let superblocks = self.recovered.iter().map(|(_, found)| &found.superblock);
        superblocks.max_by_key(|own| (own.recency_of_slots(), own.epoch))
    }

    /// What the shard served when it last ran, if it ever has and a drive can tell.
    pub fn recorded(&self) -> Option<&RecordedSlots> {
        Some(&self.newest()?.recorded_slots).filter(|recorded| !recorded.slots.is_empty())
    }

    /// Repairs the drives, records the hash slots and the policy on them, and opens them for writing. All of them may fail.
    pub fn mount<D: Disks>(
        mut self,
        disks: &mut D,
        (recorded_slots, cluster): (&RecordedSlots, Option<MapVersion>),
        when_full: WhenFull,
    ) -> Result<(Shard, Members, Journals), D::Error> {
        let recovered = std::mem::take(&mut self.recovered);
        // One epoch for the shard, so that the highest shows which drive has the newest records.
        let epoch = recovered.iter().map(|(_, found)| found.epoch).max().unwrap_or(0).saturating_add(1);
        let named = recovered
            .into_iter()
            .map(|(id, found)| (id, (self.names[id.0].clone(), found, disks.random())))
            .collect();
        let outcomes =
            disks.on_each(named, |disk, (name, mut found, random): (String, Recovered, u64)| {
                if found.pages_to_repair() > 0 {
                    let pages = count(found.pages_to_repair(), "page");
                    tracing::warn!(
                        drive = name,
                        "drive {name}: rewriting {pages} of metadata from the other copy"
                    );
                }
                found.superblock.members.clone_from(&self.members);
                found.superblock.recorded_slots.clone_from(recorded_slots);
                (found.superblock.cluster, found.superblock.when_full) = (cluster, Some(when_full));
                found.mount(disk, name, epoch, random)
            })?;
        let mounted = self.keep_successes(outcomes)?;
        let filled: Vec<_> = mounted.iter().map(|(_, (drive, _))| drive.superblock.position).collect();
        let (drives, journals) =
            mounted.into_iter().map(|(id, (drive, journal))| ((id, drive), (id, journal))).unzip();
        Ok((Shard::new(&self.members, drives, self.missing_besides(&filled)), self.members, journals))
    }
}
