//! Mounting a drive in a running shard: one that has come back, a replacement, or one more.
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

use parking_lot::{Mutex, MutexGuard};

use super::budget;
use super::error::Cause;
use super::policy::check_may_evict;
use crate::worker::ShardState;
use nvmerail_device::{Access, Disk, DriveId, DriveQueue};
use nvmerail_proto::config::WhenFull;
use nvmerail_proto::limits::MAX_DRIVES;
use nvmerail_store::{
    Drive, DriveMap, Journal, Layout, Members, Recovered, Resources, StoreError, Superblock, plan_drive,
    recover,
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
    /// What all drives are to record. It is locked while that changes, and while a position changes hands.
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
        let mut newest = shard_state.shard.drives().next()?.1.superblock.clone();
        newest.members.clone_from(shard_state.routing().drives.members());
        Some(Self { shard_state: Arc::clone(shard_state), newest: Mutex::new(newest) })
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, Superblock>> {
        self.newest.try_lock()
    }

    pub fn lock(
        &self,
        mut pause: impl FnMut() -> Result<(), Cause>,
    ) -> Result<MutexGuard<'_, Superblock>, Cause> {
        loop {
            match self.try_lock() {
                Some(newest) => return Ok(newest),
                None => pause()?,
            }
        }
    }

    /// Has each drive record what `of` gives for its position. The lock must be held until all have answered.
    pub fn amend_all(
        &self,
        of: impl Fn(usize) -> Superblock,
        map: Option<Arc<[u8]>>,
    ) -> Vec<(usize, Receiver<bool>)> {
        let positions = self.shard_state.shard.drives().map(|(id, drive)| (id, drive.superblock.position));
        positions
            .map(|(id, position)| (position, self.shard_state.amend(id, of(position), map.clone())))
            .collect()
    }

    /// Returns how many drives have recorded it. One that fails meanwhile learns it at its next mount.
    fn record(
        &self,
        newest: &Superblock,
        mut pause: impl FnMut() -> Result<(), Cause>,
    ) -> Result<usize, Cause> {
        let answers = self.amend_all(|_| newest.clone(), None);
        answers.iter().map(|(_, answer)| Ok(usize::from(wait(answer, &mut pause)?.is_some()))).sum()
    }

    /// Has the workers go by members that have been recorded. See [`ShardState::reroute`] for the answer.
    pub fn apply(&self, members: &Members) -> Receiver<()> {
        let shard = &self.shard_state.shard;
        let memory =
            shard.positions().map(|position| shard.index_limit(position)).fold(0, u64::saturating_add);
        shard.set_members(members);
        budget::divide_among_drives(shard, memory);
        self.shard_state.reroute(|routing| routing.drives = DriveMap::new(members))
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
        let newest = self.lock(|| drive.pause())?;
        self.check_member(drive, &own, &newest)?;
        Ok(own)
    }

    /// Returns the drive's earlier mount.
    fn check_member(
        &self,
        drive: &dyn Incoming,
        own: &Superblock,
        newest: &Superblock,
    ) -> Result<Option<DriveId>, Cause> {
        if own.shard != newest.shard {
            return Err(on_drive(drive, StoreError::Foreign));
        }
        if !newest.members.has_drive(own.position, &own.members) {
            return Err(on_drive(drive, StoreError::Replaced));
        }
        let earlier = self.failed_at(own.position)?;
        let known = earlier.map(|id| &self.shard_state.shard.drive(id).superblock);
        if known.is_some_and(|known| own.drive != known.drive || own.epoch < known.epoch) {
            return Err(on_drive(drive, StoreError::RolledBack));
        }
        // Only a start settles what to do about these.
        let has_newer_members = own.members.epoch > newest.members.epoch
            || own
                .members
                .all
                .iter()
                .zip(&newest.members.all)
                .any(|(own, known)| own.generation > known.generation);
        let has_other_slots = match (own.cluster, newest.cluster) {
            (Some(own), known) => {
                known.is_none_or(|known| own.cluster != known.cluster || own.epoch > known.epoch)
            }
            (None, known) => {
                known.is_none() && own.epoch > 0 && own.recorded_slots.slots != newest.recorded_slots.slots
            }
        };
        if has_newer_members || has_other_slots {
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
        let newest = self.lock(|| drive.pause())?;
        let earlier = self.check_member(drive, &own, &newest)?;
        drop(newest);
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

        let mut newest = self.lock(|| drive.pause())?;
        if self.check_member(drive, &found.superblock, &newest)? != earlier {
            return Err(Cause::Occupied(position));
        }
        // It may have given up more keys than the others know.
        newest.members.learn_progress(position, &found.superblock.members);
        found.superblock.follow(&newest);
        let members = newest.members.clone();
        self.shard_state.with_feed(|feed| feed.level_all_anew());
        wait(&self.shard_state.reroute(|routing| routing.drives = DriveMap::new(&members)), || {
            drive.pause()
        })?;
        let (name, epoch, random) = (drive.name(), found.epoch.saturating_add(1), drive.random());
        newest.epoch = newest.epoch.max(epoch);
        let mounted =
            found.mount(drive.disk(), name, epoch, random).map_err(|error| on_drive(drive, error))?;
        self.install(drive, mounted)
    }

    /// Formats a drive for the position of a failed one. A crash leaves the position failed or new.
    pub fn replace(&self, drive: &mut dyn Incoming, position: usize, layout: Layout) -> Result<(), Cause> {
        let mut newest = self.lock(|| drive.pause())?;
        if !newest.members.is_occupied(position) {
            return Err(Cause::Replace(format!(
                "position {position} has been taken out meanwhile; use `nvmerail drive add`"
            )));
        }
        if let Some(id) = self.failed_at(position)? {
            wait(&self.shard_state.release(id).closed, || drive.pause())?;
        }
        // From here on the old drive is refused.
        newest.members.all[position].generation += 1;
        newest.members.losses += 1;
        self.record(&newest, || drive.pause())?;
        wait(&self.apply(&newest.members), || drive.pause())?;
        self.format_and_install(drive, position, layout, &mut newest)
    }

    /// Fails unless a resize may begin.
    pub fn check_settled(&self, members: &Members) -> Result<(), Cause> {
        let problem = match self.shard_state.shard.mounts() {
            _ if members.is_resizing() => {
                "another drive of the shard is being added or removed; wait for that to end".to_owned()
            }
            Err(failure) => format!("that needs every drive of the shard, but {}", failure.text),
            Ok(_) => return Ok(()),
        };
        Err(Cause::Replace(format!("nothing was changed: {problem}")))
    }

    /// Formats one more drive, and begins the resize that gives it its keys. Returns its position.
    pub fn add(&self, drive: &mut dyn Incoming, layout: Layout) -> Result<usize, Cause> {
        let mut newest = self.lock(|| drive.pause())?;
        self.check_settled(&newest.members)?;
        let full =
            || Cause::Replace(format!("the shard has {MAX_DRIVES} drives already; add the drive to another"));
        let (vacant, position) = newest.members.with_a_vacancy().ok_or_else(full)?;
        newest.members = vacant;
        if self.record(&newest, || drive.pause())? < self.shard_state.shard.drive_count() {
            return Err(Cause::Replace(
                "another drive has just failed, so nothing was changed; see `nvmerail status`".to_owned(),
            ));
        }
        let mut next =
            Superblock { members: newest.members.resized(position, layout.data_pages().0), ..newest.clone() };
        let installed = self.format_and_install(drive, position, layout, &mut next);
        newest.epoch = next.epoch;
        // Should the drive have been formatted all the same, the next change shuts it out.
        newest.members = if installed.is_ok() {
            next.members
        } else {
            Members { epoch: next.members.epoch + 1, ..newest.members.settled() }
        };
        self.record(&newest, || drive.pause())?;
        wait(&self.apply(&newest.members), || drive.pause())?;
        installed.map(|()| position)
    }

    /// Begins the resize that empties a drive.
    pub fn begin_removal(
        &self,
        position: usize,
        mut pause: impl FnMut() -> Result<(), Cause>,
    ) -> Result<(), Cause> {
        let mut newest = self.lock(&mut pause)?;
        self.check_settled(&newest.members)?;
        if !newest.members.is_occupied(position) || newest.members.occupied().count() == 1 {
            return Err(Cause::Replace(
                "the shard has no other drive for its keys, so nothing was changed; add one first".to_owned(),
            ));
        }
        newest.members = newest.members.resized(position, 0);
        self.record(&newest, &mut pause)?;
        wait(&self.apply(&newest.members), pause).map(drop)
    }

    fn format_and_install(
        &self,
        drive: &mut dyn Incoming,
        position: usize,
        layout: Layout,
        newest: &mut Superblock,
    ) -> Result<(), Cause> {
        let uuid = (u128::from(drive.random()) << 64 | u128::from(drive.random())).to_le_bytes();
        let (own, name, random) = (plan_drive(newest, position, layout, uuid), drive.name(), drive.random());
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
