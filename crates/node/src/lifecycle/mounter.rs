//! Mounting a drive in a running shard: one that has come back, or a replacement.
//!
//! Invariants:
//! - A drive is recovered only once every I/O of its earlier mount has ended. A late write could
//!   otherwise land in space that the recovery has found free.
//! - A drive comes back with every write that was acknowledged, or not at all.
//! - A failed drive's index is freed only once no worker looks at it, so no key is falsely "not found".
//!
//! It does no I/O of its own and reads no clock, so the simulator runs it.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};

use parking_lot::Mutex;

use super::error::Cause;
use super::policy::check_may_evict;
use crate::worker::ShardState;
use nvmerail_device::{Access, Disk, DriveId, DriveQueue};
use nvmerail_proto::config::WhenFull;
use nvmerail_store::{
    Drive, Journal, Layout, Recovered, Resources, StoreError, Superblock, plan_replacement, recover,
};
use nvmerail_sys::host::random;

/// An open drive that is to be mounted.
pub(crate) trait Incoming {
    fn name(&self) -> String;

    fn disk(&mut self) -> &mut dyn Disk;

    /// Comes before the first write to a drive that has come back.
    fn reserve_space(&self, _recovered: &Recovered) {}

    /// Ends the use of [`disk`](Self::disk), and gives the drive an id.
    fn register(&mut self) -> Result<DriveId, Cause>;

    fn open_queue(&self) -> Result<DriveQueue, Cause>;

    fn random(&mut self) -> u64 {
        u64::from_le_bytes(random())
    }

    /// Gives the workers a moment. It fails once the node stops.
    fn pause(&mut self) -> Result<(), Cause>;
}

pub(crate) struct Mounter {
    pub shard_state: Arc<ShardState>,
    /// With the newest members and epoch. It is locked while a position changes hands.
    newest: Mutex<Superblock>,
}

/// `None` once no one is left to answer.
pub(super) fn wait<T>(
    answers: &Receiver<T>,
    mut pause: impl FnMut() -> Result<(), Cause>,
) -> Result<Option<T>, Cause> {
    loop {
        match answers.try_recv() {
            Err(TryRecvError::Empty) => pause()?,
            answer => return Ok(answer.ok()),
        }
    }
}

fn on_drive(drive: &dyn Incoming, error: StoreError) -> Cause {
    Cause::Store { drive: drive.name(), error }
}

impl Mounter {
    /// `None` for a shard that has no drive, and so does not know its members.
    pub fn new(shard_state: &Arc<ShardState>) -> Option<Self> {
        let newest = Mutex::new(shard_state.shard.drives().next()?.1.superblock.clone());
        Some(Self { shard_state: Arc::clone(shard_state), newest })
    }

    pub fn newest(&self) -> Superblock {
        self.newest.lock().clone()
    }

    /// The failed drive in a position, if it ever had one.
    fn failed_at(&self, position: usize) -> Result<Option<DriveId>, Cause> {
        match self.shard_state.shard.drive_at(position).ok() {
            Some(id) if !self.shard_state.shard.drive(id).has_failed() => Err(Cause::Occupied(position)),
            failed => Ok(failed),
        }
    }

    /// Reads a drive's superblock, and fails unless it is one that the shard lacks.
    pub fn identify(&self, drive: &mut dyn Incoming) -> Result<Superblock, Cause> {
        let own = Superblock::claim(drive.disk(), Access::Write).map_err(|error| on_drive(drive, error))?;
        self.check_member(drive, &own, &self.newest.lock())?;
        Ok(own)
    }

    /// Returns the drive's earlier mount.
    fn check_member(
        &self,
        drive: &dyn Incoming,
        own: &Superblock,
        newest: &Superblock,
    ) -> Result<Option<DriveId>, Cause> {
        if own.shard != newest.shard || own.members.len() != newest.members.len() {
            return Err(on_drive(drive, StoreError::Foreign));
        }
        if own.members[own.position].generation < newest.members[own.position].generation {
            return Err(on_drive(drive, StoreError::Replaced));
        }
        let earlier = self.failed_at(own.position)?;
        let known = earlier.map(|id| &self.shard_state.shard.drive(id).superblock);
        if known.is_some_and(|known| own.drive != known.drive || own.epoch < known.epoch) {
            return Err(on_drive(drive, StoreError::RolledBack));
        }
        // Only a start settles what to do about these.
        let has_newer_members =
            own.members.iter().zip(&newest.members).any(|(own, known)| own.generation > known.generation);
        if has_newer_members || (own.epoch > 0 && own.recorded_slots.slots != newest.recorded_slots.slots) {
            let name = drive.name();
            return Err(Cause::Membership(format!(
                "drive {name} has recorded other slots or drives than those that serve; restart the node"
            )));
        }
        Ok(earlier)
    }

    /// Brings a drive back through recovery. `own` is from [`identify`](Self::identify).
    pub fn remount(&self, drive: &mut dyn Incoming, own: Superblock) -> Result<(), Cause> {
        let (shard, position) = (&self.shard_state.shard, own.position);
        let earlier = self.check_member(drive, &own, &self.newest.lock())?;
        if let Some(id) = earlier {
            wait(&self.shard_state.release(id).drained, || drive.pause())?;
            // The memory budget has no room for two indexes of one drive.
            shard.drive(id).unload();
        }
        // Most CPUs are busy serving.
        let mut found = recover(drive.disk(), own, Resources::FEW).map_err(|error| on_drive(drive, error))?;
        if earlier.is_some_and(|id| !found.continues(shard.drive(id))) {
            return Err(on_drive(drive, StoreError::RolledBack));
        }
        if self.shard_state.when_full == WhenFull::Evict {
            check_may_evict(&drive.name(), &found)?;
        }
        drive.reserve_space(&found);

        let mut newest = self.newest.lock();
        if self.check_member(drive, &found.superblock, &newest)? != earlier {
            return Err(Cause::Occupied(position));
        }
        found.superblock.members.clone_from(&newest.members);
        found.superblock.recorded_slots.clone_from(&newest.recorded_slots);
        found.superblock.when_full = newest.when_full;
        let (name, epoch, random) = (drive.name(), found.epoch.saturating_add(1), drive.random());
        newest.epoch = newest.epoch.max(epoch);
        let mounted =
            found.mount(drive.disk(), name, epoch, random).map_err(|error| on_drive(drive, error))?;
        self.install(drive, mounted)
    }

    /// Formats a drive for the position of a failed one. A crash leaves the position failed or new.
    pub fn replace(&self, drive: &mut dyn Incoming, position: usize, layout: Layout) -> Result<(), Cause> {
        let mut newest = self.newest.lock();
        if let Some(id) = self.failed_at(position)? {
            wait(&self.shard_state.release(id).closed, || drive.pause())?;
        }
        *newest = plan_replacement(&newest, position, layout, random());
        // From here on the old drive is refused. One that fails meanwhile learns that at its next mount.
        let others = self.shard_state.shard.drives();
        for answer in Vec::from_iter(others.map(|(id, _)| self.shard_state.amend(id, &newest))) {
            wait(&answer, || drive.pause())?;
        }
        let (own, name, random) = (newest.clone(), drive.name(), drive.random());
        newest.epoch = newest.epoch.saturating_add(1);
        let mounted = nvmerail_store::format(drive.disk(), &own)
            .and_then(|()| recover(drive.disk(), own, Resources::FEW))
            .and_then(|found| found.mount(drive.disk(), name, newest.epoch, random));
        let mounted = mounted.map_err(|error| on_drive(drive, error))?;
        self.install(drive, mounted)
    }

    /// A drive that the workers cannot take still gets its position, as a failed one.
    fn install(&self, drive: &mut dyn Incoming, (mounted, journal): (Drive, Journal)) -> Result<(), Cause> {
        let (shard, id) = (&self.shard_state.shard, drive.register()?);
        shard.add(id, mounted);
        let outcome = self.start_workers_on(id, drive, journal);
        if let Err(error) = &outcome {
            shard.drive(id).fail(error.to_string());
        }
        shard.open(id);
        outcome
    }

    fn start_workers_on(&self, id: DriveId, drive: &mut dyn Incoming, journal: Journal) -> Result<(), Cause> {
        let queues = self.shard_state.workers().map(|_| drive.open_queue()).collect::<Result<_, _>>()?;
        let attached = self.shard_state.attach(id, queues);
        let mut outcomes = Vec::new();
        while let Some(outcome) = wait(&attached, || drive.pause())? {
            outcomes.push(outcome);
        }
        outcomes.into_iter().collect::<Result<(), _>>()?;
        wait(&self.shard_state.adopt(id, journal), || drive.pause())?.ok_or(Cause::Panicked)
    }
}
