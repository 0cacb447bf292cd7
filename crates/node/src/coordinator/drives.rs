//! The coordinator's part in a resize: switching each batch, ending it, and going on without drives that have failed.
//!
//! Invariants:
//! - A key is served from its new drive only after its previous drive has recorded that.
//! - A cache takes a drive out only once at least half of its drives have recorded that, and serves after a start
//!   only once over half are there. So the drives that were taken out never serve on their own.

use std::sync::Arc;

use super::{Coordinator, Surroundings};
use crate::worker::RESIZE;
use nvmerail_proto::config::WhenFull;
use nvmerail_proto::slots::{SLOTS, SlotSet};
use nvmerail_store::{Members, Superblock};

impl<S: Surroundings> Coordinator<S> {
    /// The slots are paused, and follow those that have switched.
    pub(super) async fn switch_drives(&self, slots: &SlotSet) {
        let mut newest = self.lock(&self.mounter).await;
        let end = slots.iter().next_back().map_or(0, |last| usize::from(last.0) + 1);
        if self.caught_up(RESIZE, slots).is_some() {
            let with_own = |position: usize| {
                let mut own = newest.clone();
                own.members.all[position].moved_slots = own.members.all[position].moved_slots.max(end);
                own
            };
            for (position, _) in self.record(with_own, None).await {
                newest.members.all[position].moved_slots = newest.members.all[position].moved_slots.max(end);
            }
            // Each now also records how far the others are, for the day that one of them is missing.
            self.record(|_| newest.clone(), None).await;
            self.answer(&self.mounter.apply(&newest.members)).await;
        }
    }

    pub(super) async fn look_after_drives(&mut self) {
        let (routing, shard, now) = (self.state.routing(), &self.state.shard, self.world.now());
        let out = shard.outages();
        self.outages =
            out.iter().map(|&position| (position, *self.outages.get(&position).unwrap_or(&now))).collect();
        if routing.is_minority && 2 * out.len() < shard.drive_count() {
            self.reroute(|routing| routing.is_minority = false).await;
        }
        let is_overdue = |position: &usize| {
            now.saturating_duration_since(self.outages[position]) >= self.settings.drive_timeout
        };
        let overdue = Vec::from_iter(out.iter().copied().filter(is_overdue));
        let may_go_on = self.state.when_full == WhenFull::Evict
            && !routing.is_minority
            && 2 * out.len() <= shard.drive_count();
        let given_up = self.state.moves.lock().given_up.clone();
        if !given_up.is_empty() {
            self.take_out(&given_up, 1).await;
            self.state.moves.lock().given_up.retain(|position| !given_up.contains(position));
        } else if may_go_on && !overdue.is_empty() {
            self.take_out(&overdue, shard.drive_count().div_ceil(2)).await;
        } else if routing.drives.is_resizing()
            && routing.drives.members().moved_slots() == SLOTS
            && out.is_empty()
            && self.state.moves.lock().purged == routing.number
        {
            let mounter = Arc::clone(&self.mounter);
            let mut newest = self.lock(&mounter).await;
            newest.members = newest.members.settled();
            self.record(|_| newest.clone(), None).await;
            self.put_into_effect(routing.drives.members(), &newest.members).await;
            tracing::info!("the drives hold their new shares of the keys");
        }
    }

    /// Gives up the keys of failed drives, if at least `quorum` of the others record that. Nothing changes otherwise.
    async fn take_out(&self, lost: &[usize], quorum: usize) {
        let (mut newest, shard) = (self.lock(&self.mounter).await, &self.state.shard);
        let (before, out) = (newest.members.clone(), shard.outages());
        let needs_all = before.is_resizing() && out.len() > lost.len();
        if !lost.iter().all(|position| out.contains(position))
            || out.len() == shard.drive_count()
            || needs_all
        {
            return;
        }
        // Copies that a resize has left lie where the keys of those drives are about to be looked for.
        if before.is_resizing() {
            self.state.with_feed(|feed| feed.offer_resize(SlotSet::default(), false, self.state.clock.now()));
            self.reroute(|routing| routing.deletes_strays = true).await;
            let has_purged = || self.state.moves.lock().purged == self.state.routing().number;
            self.wait_until(None, || has_purged() || shard.outages() != out).await;
            self.reroute(|routing| routing.deletes_strays = false).await;
            if shard.outages() != out {
                return;
            }
        }
        let next = Superblock { members: before.without(lost), ..newest.clone() };
        if self.record(|_| next.clone(), None).await.len() < quorum {
            newest.members.epoch = next.members.epoch + 1;
            self.record(|_| newest.clone(), None).await;
            return;
        }
        let names = Vec::from_iter(
            shard.status().into_iter().filter(|drive| lost.contains(&drive.position)).map(|drive| drive.name),
        );
        tracing::warn!(
            "going on without drive {}, whose keys are gone; `nvmerail drive add` puts in another",
            names.join(" and ")
        );
        *newest = next;
        self.put_into_effect(&before, &newest.members).await;
        if 2 * shard.outages().len() < shard.drive_count() {
            self.reroute(|routing| routing.is_minority = false).await;
        }
    }

    /// Also lets go of the drives that are no longer members.
    async fn put_into_effect(&self, before: &Members, after: &Members) {
        let shard = &self.state.shard;
        let gone = before.occupied().filter(|&position| !after.is_occupied(position));
        let gone = Vec::from_iter(gone.filter_map(|position| shard.drive_at(position).ok()));
        self.state.moves.lock().resize_drops &= after.is_resizing();
        self.answer(&self.mounter.apply(after)).await;
        for id in gone {
            // A read that began before its key moved may still be at work there.
            self.wait_until(Some(self.world.now() + self.settings.drive_timeout), || {
                shard.drive(id).has_failed() || shard.drive(id).pages_in_transfer().0 == 0
            })
            .await;
            shard.drive(id).retire();
            self.answer(&self.state.release(id).closed).await;
            shard.drive(id).unload();
        }
    }
}
