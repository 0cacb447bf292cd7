//! The source's side of copying: it tells each follower what to copy, and knows what that still lacks.
//!
//! A follower is a backup, a learner, or the shard's own drives in a resize. It compares digests to find the slots that
//! differ, has those listed, and copies what differs. From the start it also gets each change, and confirms it.
//!
//! Invariants:
//! - A drive's owner notes a change and puts it in the index under one hold of this lock.
//! - No client hears of a change until every backup of its slot has confirmed it, or a later one of its key.
//! - A slot is served only while each backup has been level in it, and has a lease on it.

mod changes;
mod follower;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

pub use self::changes::ChangeFilter;
pub use self::follower::Standing;

use self::changes::Change;
use self::follower::Follower;
use super::times::BACKUP_LIMIT;
use crate::cluster::Id;
use nvmerail_proto::slots::{Slot, SlotSet};
use nvmerail_proto::wire::{Failure, FeedConfirm, FeedPage, FeedPoll, Status, WorkerId};
use nvmerail_store::{Drive, DriveMap, Entry, Shard, SortKey};

/// It stands for both ends of a move between a shard's own drives.
pub const RESIZE: Id = Id([0; 16]);
/// What a key costs a learner at least, as if it had so many bytes.
pub const LEAST_COST: usize = 16 << 10;

/// What one follower may copy.
#[derive(Clone, Default, PartialEq)]
pub struct Offer {
    pub follower: Id,
    pub slots: SlotSet,
    /// Those of which it is a backup.
    pub backed: SlotSet,
    /// Whether a cache drops the values instead.
    pub drops: bool,
}

/// The slots that may be served, and until when. A worker keeps one until that time, or until its routing changes.
#[derive(Default)]
pub struct Permit {
    pub slots: SlotSet,
    pub until: Duration,
}

/// What a worker can wait for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum FeedEvent {
    /// A poll may have something to be answered with.
    News,
    /// A follower has confirmed a change or renewed a lease.
    Progress,
}

#[derive(Default)]
pub struct Feed {
    /// The shard's, once its coordinator runs.
    id: Option<Id>,
    epoch: u64,
    /// The slots on which it wants leases.
    claimed: SlotSet,
    followers: BTreeMap<Id, Follower>,
    filter: Arc<ChangeFilter>,
    last_change: u64,
    last_session: u64,
    waiting: Vec<(FeedEvent, WorkerId)>,
    /// Those that are to be told once the lock is free.
    pub(super) woken: Vec<(FeedEvent, WorkerId)>,
}

impl Permit {
    #[inline]
    pub fn covers(&self, slots: &RangeInclusive<u16>, now: Duration) -> bool {
        now < self.until && self.slots.includes_range(slots)
    }
}

impl Feed {
    pub fn new(filter: &Arc<ChangeFilter>) -> Self {
        Self { filter: Arc::clone(filter), ..Self::default() }
    }

    pub(super) fn wait_for(&mut self, event: FeedEvent, worker: WorkerId) {
        if !self.waiting.contains(&(event, worker)) {
            self.waiting.push((event, worker));
        }
    }

    fn wake(&mut self, event: FeedEvent) {
        self.woken.extend(self.waiting.extract_if(.., |(awaited, _)| *awaited == event));
    }

    /// Replaces the offers to other shards. Every worker must be [feeding](super::Routing::is_feeding), and none may still serve a slot that is not `claimed`.
    pub fn offer(&mut self, id: Id, claimed: &SlotSet, offers: Vec<Offer>, now: Duration) {
        self.followers
            .retain(|&other, _| other == RESIZE || offers.iter().any(|offer| offer.follower == other));
        offers.into_iter().for_each(|offer| self.set_offer(offer, now));
        self.id = Some(id);
        self.claim(claimed.clone());
    }

    /// An offer of no slots ends it.
    pub fn offer_resize(&mut self, slots: SlotSet, drops: bool, now: Duration) {
        let offer = Offer { follower: RESIZE, slots, drops, ..Offer::default() };
        if offer.slots.is_empty() {
            self.followers.remove(&RESIZE);
        } else if self.followers.get(&RESIZE).is_none_or(|follower| follower.offer != offer) {
            self.set_offer(offer, now);
        }
    }

    fn set_offer(&mut self, offer: Offer, now: Duration) {
        self.followers
            .entry(offer.follower)
            .or_insert_with(|| Follower::new(&self.filter, now))
            .set_offer(offer, now);
        self.wake(FeedEvent::News);
    }

    fn claim(&mut self, claimed: SlotSet) {
        self.followers.values_mut().for_each(|follower| follower.keep_lease_on(&claimed));
        self.claimed = claimed;
        self.wake(FeedEvent::News);
        self.wake(FeedEvent::Progress);
    }

    /// Gives up the leases on slots that are paused, so that their next primary need not wait those out.
    pub fn release(&mut self, slots: &SlotSet) {
        self.claim(self.claimed.without(slots));
    }

    /// Tells the followers of a new map, which they would otherwise find only at their next look at etcd.
    pub fn announce(&mut self, epoch: u64) {
        self.epoch = epoch;
        self.followers.values_mut().for_each(Follower::hurry);
        self.wake(FeedEvent::News);
    }

    /// Call it before a drive comes back, since that may hold a write that no backup has.
    pub fn level_all_anew(&mut self) {
        self.followers.values_mut().for_each(Follower::begin_anew);
    }

    /// For an entry that `drive` is about to put in its index.
    pub(super) fn note(&mut self, sort_key: SortKey, entry: &Entry, drive: &Drive, drives: &DriveMap) {
        let (key, position) = (entry.key(), drive.superblock.position);
        if drives.is_resizing() && drives.position_of_key(key) != position {
            return;
        }
        self.last_change += 1;
        let mut is_news = false;
        for (&id, follower) in &mut self.followers {
            is_news |= (id != RESIZE || drives.is_leaving(key, position))
                && follower.note(self.last_change, sort_key.slot(), || Change::of(sort_key, entry, drive));
        }
        if is_news {
            self.wake(FeedEvent::News);
        }
    }

    fn follower(&mut self, id: [u8; 16]) -> Result<&mut Follower, Failure> {
        self.followers.get_mut(&Id(id)).ok_or_else(not_offered)
    }

    /// Returns the session whose [next page](Self::next_page) answers it.
    pub(super) fn on_poll(&mut self, poll: FeedPoll, shard: &Shard, now: Duration) -> Result<u64, Failure> {
        if Id(poll.follower) != RESIZE && self.id != Some(Id(poll.source)) {
            return Err(not_offered());
        }
        let (mounts, opens) = (shard.mounts()?, poll.session == 0);
        // By the clock, so that no session of an earlier start has the same number.
        self.last_session = (self.last_session + 1).max(now.as_micros().try_into().unwrap_or(0));
        let follower = self.followers.get_mut(&Id(poll.follower)).ok_or_else(not_offered)?;
        let session = follower.on_poll(poll, (&self.claimed, mounts), self.last_session, now)?;
        self.wake(FeedEvent::Progress);
        if opens {
            self.wake(FeedEvent::News);
        }
        Ok(session)
    }

    /// `None` while there is nothing to say.
    pub(super) fn next_page(
        &mut self,
        (follower, session): (Id, u64),
        store: (&Shard, &DriveMap),
        now: Duration,
    ) -> Result<Option<FeedPage>, Failure> {
        let follower = self.followers.get_mut(&follower).ok_or_else(not_offered)?;
        follower.next_page(session, (self.epoch, &self.claimed), store, now)
    }

    pub(super) fn on_confirm(&mut self, confirm: &FeedConfirm) -> Result<(), Failure> {
        self.follower(confirm.follower)?.on_confirm(confirm)?;
        self.wake(FeedEvent::Progress);
        if confirm.ends_poll {
            self.wake(FeedEvent::News);
        }
        Ok(())
    }

    fn backups(&self) -> impl Iterator<Item = &Follower> {
        self.followers.values().filter(|follower| !follower.offer.backed.is_empty())
    }

    pub fn permit(&self, now: Duration) -> Permit {
        let slots =
            self.backups().fold(self.claimed.clone(), |slots, backup| slots.without(&backup.withheld(now)));
        let until = self.backups().map(|backup| backup.lease_end).filter(|&end| now < end).min();
        Permit { slots, until: until.unwrap_or(Duration::MAX) }
    }

    pub(super) fn last_change(&self) -> u64 {
        self.last_change
    }

    /// Whether every backup has the changes of these keys, up to the number `until`.
    pub(super) fn is_confirmed(&self, keys: &RangeInclusive<SortKey>, until: u64) -> bool {
        self.followers.values().all(|follower| !follower.changes.has_any(keys, &follower.offer.backed, until))
    }

    /// How many keys the changes that some backup lacks have added to the index, less those that they have removed.
    pub(super) fn unconfirmed_keys(&self) -> i64 {
        let changes = self.backups().flat_map(|backup| backup.changes.within(&backup.offer.backed));
        BTreeMap::from_iter(changes).values().map(|change| i64::from(change.added_keys)).sum()
    }

    /// Whether a backup of these slots is gone, and no failover has followed.
    pub(super) fn has_lost_a_backup(&self, slots: &RangeInclusive<u16>, now: Duration) -> bool {
        let backs_any = |backup: &Follower| {
            backup.offer.backed.run_from(Slot(*slots.start())).is_some_and(|run| run.start() <= slots.end())
        };
        self.id.is_none()
            || self
                .followers
                .values()
                .any(|backup| now >= backup.renewed_at + BACKUP_LIMIT && backs_any(backup))
    }

    /// A backup of the slot that has no room for a value of this size.
    pub(super) fn full_backup(&self, slot: Slot, size: u64) -> Option<Id> {
        let is_full = |backup: &&Follower| size >= backup.room && backup.offer.backed.contains(slot);
        self.followers.values().find(is_full).map(|backup| backup.offer.follower)
    }

    /// Each with the time at which it last renewed its lease.
    pub(super) fn renewals(&self) -> Vec<(Id, Duration)> {
        self.backups().map(|backup| (backup.offer.follower, backup.renewed_at)).collect()
    }

    /// Each with the time at which it was last heard of.
    pub fn learners(&self) -> Vec<(Id, Duration)> {
        let learns = |follower: &&Follower| {
            follower.offer.follower != RESIZE && follower.offer.slots != follower.offer.backed
        };
        self.followers
            .values()
            .filter(learns)
            .map(|learner| (learner.offer.follower, learner.heard_at))
            .collect()
    }

    /// `None` unless it has a session.
    pub fn standing(&self, follower: Id, shard: &Shard) -> Option<Standing> {
        self.followers.get(&follower)?.standing(shard)
    }

    /// About how many bytes the changes to these slots have that it has yet to confirm.
    pub fn backlog(&self, follower: Id, slots: &SlotSet) -> usize {
        self.followers.get(&follower).map_or(0, |follower| follower.changes.cost_of(slots))
    }
}

fn not_offered() -> Failure {
    Status::NotFound.because("the source has not offered these slots yet")
}
