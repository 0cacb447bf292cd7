//! A shard as a member of a cluster: following the map in etcd, and giving slots to other shards.
//!
//! Invariants:
//! - The drives record a map before the shard acts on it, so a start without etcd serves no slot that has moved.
//! - Only the shard itself takes slots out of its entry, and only after every drive has recorded that it gives them up.
//! - It serves such slots again only under a later map, since a swap that was sent may yet arrive until then.
//! - It refuses a map that does not follow from its own, so an etcd that was restored can hide or delete no key.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Coordinator, POLL, Surroundings};
use crate::cluster::{ClusterError, ClusterState, Id, Revision};
use crate::worker::{Batch, Routing, Source, Stage};
use nvmerail_proto::config::Address;
use nvmerail_proto::slots::{Slot, SlotSet};
use nvmerail_proto::text::Size;
use nvmerail_store::Mounts;

/// How long requests wait for a swap. After that their slots are unavailable until etcd answers.
const SWAP_LIMIT: Duration = Duration::from_secs(2);
/// How long they then wait for the learner to hear of it, so that they are not sent back and forth.
const RELEASE_LIMIT: Duration = Duration::from_millis(250);
/// How often it asks a peer whether it is still a member, while etcd cannot say.
const PEER_POLL: Duration = Duration::from_secs(2);

pub struct Member {
    number: usize,
    id: Id,
    addresses: Vec<Address>,
    /// The map that the shard goes by.
    map: ClusterState,
    /// Its revision, once etcd has confirmed it.
    revision: Option<Revision>,
    /// Whether no swap that this shard has sent can still arrive.
    is_fenced: bool,
    next_poll: Option<Instant>,
    next_peer_poll: Option<Instant>,
    /// The drives that have recorded the map.
    recorded_on: Option<Mounts>,
    /// Since when the map has had slots for it to take, and how many bytes it had copied before.
    taking_since: Option<(Instant, u64)>,
}

impl Member {
    pub fn new(map: ClusterState, number: usize, id: Id, addresses: Vec<Address>) -> Self {
        Self {
            number,
            id,
            addresses,
            map,
            revision: None,
            is_fenced: false,
            next_poll: None,
            next_peer_poll: None,
            recorded_on: None,
            taking_since: None,
        }
    }

    /// Has `routing` go by the map, for those of its slots that are in `served`.
    pub fn route(&self, served: &SlotSet, routing: &mut Routing) {
        let (map, number) = (&self.map, self.number);
        (routing.assignment, routing.document) = (map.assignment(number), Some(map.encode().into()));
        routing.served.clone_from(served);
        let lacking = map.shards[number].slots.without(served);
        routing.shortfall = (!lacking.is_empty())
            .then(|| format!("slots {lacking} were being handed over, or this node has been removed; only etcd can tell who has them, so see `nvmerail cluster status`"));
        routing.has_moves = !map.moves.is_empty();
    }

    pub(super) fn rest_of(&self, move_id: u64, served: &SlotSet) -> Option<(RangeInclusive<u16>, bool)> {
        let each = self.map.moves.iter().find(|each| each.id == move_id && each.from == Some(self.number))?;
        let may_offer = self.revision.is_some() && self.is_fenced && each.slots.without(served).is_empty();
        Some((each.slots.run_from(Slot(0)).filter(|_| may_offer)?, each.drops))
    }

    /// A learner may have heard of a move sooner.
    pub(super) fn note_wanted(&mut self, moves: &[u64]) {
        self.next_poll.take_if(|_| moves.iter().any(|&id| id > self.map.last_move));
    }

    fn own_slots<'a>(&self, map: &'a ClusterState) -> Option<&'a SlotSet> {
        map.shards.get(self.number).filter(|entry| entry.id == Some(self.id)).map(|entry| &entry.slots)
    }

    /// `served` and `epoch` are what the drives have recorded.
    fn check(&self, next: &ClusterState, served: &SlotSet, epoch: u64) -> Result<(), ClusterError> {
        let known = self.map.shards[self.number].slots.with(&self.map.moving(|each| each.to == self.number));
        let is_complete = self.map.epoch == epoch;
        let follows = |own: &SlotSet| {
            served.without(own).is_empty() && (!is_complete || own.without(&known).is_empty())
        };
        let problem = if next.identity != self.map.identity {
            format!(
                "etcd holds another cluster {:?} than the one that this node has joined; correct `cluster.etcd`, or run `nvmerail cluster restore`",
                next.name
            )
        } else if next.epoch < epoch {
            format!(
                "etcd has epoch {} of the map, but this node has seen {epoch}, so etcd was restored from a backup; run `nvmerail cluster restore`",
                next.epoch
            )
        } else if !self.own_slots(next).is_none_or(follows) {
            "etcd has a map that does not follow from this node's, as if it had been restored or edited; run `nvmerail cluster restore`".to_owned()
        } else {
            return Ok(());
        };
        Err(ClusterError::Refused(problem))
    }
}

impl<S: Surroundings> Coordinator<S> {
    fn member(&self) -> &Member {
        self.member.as_ref().expect("only a member has a map")
    }

    fn member_mut(&mut self) -> &mut Member {
        self.member.as_mut().expect("only a member has a map")
    }

    fn note_etcd(&self, error: Option<ClusterError>) {
        let error = error.map(|error| error.to_string());
        match (std::mem::replace(&mut self.state.moves.lock().etcd_error, error.clone()), error) {
            (Some(_), None) => tracing::info!("following etcd again"),
            (None, Some(error)) => tracing::warn!("no slot moves for now: {error}"),
            _ => {}
        }
    }

    pub(super) async fn follow_map(&mut self) {
        let (now, has_news) = (self.world.now(), std::mem::take(&mut self.state.moves.lock().has_news));
        let Some(member) = &mut self.member else { return };
        if has_news || member.next_poll.is_none_or(|due| now >= due) {
            member.next_poll = Some(now + POLL);
            let outcome = self.poll_etcd().await;
            self.note_etcd(outcome.err());
        }
        let has_etcd = self.state.moves.lock().etcd_error.is_none();
        match self.member {
            Some(_) if has_etcd => self.take_unassigned_slots().await,
            Some(_) => self.leave_if_removed().await,
            None => {}
        }
    }

    /// A node that has been given up as lost may only have been cut off from etcd.
    async fn leave_if_removed(&mut self) {
        let now = self.world.now();
        if self.member().next_peer_poll.is_none_or(|due| now >= due) {
            self.member_mut().next_peer_poll = Some(now + PEER_POLL);
            let member = self.member();
            let theirs = self.world.ask_a_peer(&member.map).await;
            if theirs.is_some_and(|map| {
                map.is_later_than(member.map.version()) && member.own_slots(&map).is_none()
            }) {
                self.leave().await;
            }
        }
    }

    async fn poll_etcd(&mut self) -> Result<(), ClusterError> {
        let is_recorded = self.member().recorded_on == self.state.shard.mounts().ok();
        let known = self.member().revision.filter(|_| is_recorded && self.member().is_fenced);
        let Some((mut next, mut revision)) = self.world.read_map(known).await? else { return Ok(()) };
        let (served, epoch) = {
            let newest = self.lock(&self.mounter).await;
            (newest.recorded_slots.slots.clone(), newest.cluster.map_or(0, |version| version.epoch))
        };
        let member = self.member();
        member.check(&next, &served, epoch)?;
        let Some(own) = member.own_slots(&next) else {
            self.leave().await;
            return Ok(());
        };
        let needs_fence = !member.is_fenced && *own != served;
        if needs_fence || next.shards[member.number].addresses != member.addresses {
            next = next.changed(|next| {
                next.shards[member.number].addresses.clone_from(&member.addresses);
                Ok(())
            })?;
            let Some(written) = self.world.swap_map(revision, &next).await? else {
                self.member_mut().next_poll = None;
                self.state.moves.wake_coordinator();
                return Ok(());
            };
            revision = written;
        }
        self.record_map(next, revision).await;
        self.publish_map(false).await;
        Ok(())
    }

    /// For a shard that has been removed from the map. Its keys stay on its drives.
    async fn leave(&mut self) {
        let problem = "this node has been removed from its cluster; stop it";
        self.withdraw(|routing| {
            (routing.served, routing.shortfall) = (SlotSet::default(), Some(problem.to_owned()));
            (routing.sources, routing.kept) = (Vec::new(), None);
        })
        .await;
        let mut newest = self.lock(&self.mounter).await;
        newest.recorded_slots.slots = SlotSet::default();
        self.record(|_| newest.clone(), None).await;
        drop(newest);
        self.member = None;
        tracing::error!("{problem}");
    }

    async fn record_map(&mut self, map: ClusterState, revision: Revision) {
        let mounter = Arc::clone(&self.mounter);
        let mut newest = self.lock(&mounter).await;
        newest.cluster = Some(map.version());
        newest.recorded_slots.slots.clone_from(&map.shards[self.member().number].slots);
        let recorded = self.record(|_| newest.clone(), Some(map.encode().into())).await;
        if !recorded.is_empty() && !recorded.iter().any(|&(_, has_map)| has_map) {
            tracing::warn!(
                "no drive has room for the cluster's map, so the node may need etcd to start; delete some values"
            );
        }
        let mounts = self.state.shard.mounts().ok();
        let member = self.member_mut();
        (member.map, member.revision, member.is_fenced, member.recorded_on) =
            (map, Some(revision), true, mounts);
    }

    async fn publish_map(&mut self, ends_offer: bool) {
        let member @ Member { map, number, .. } = self.member();
        let served = &map.shards[*number].slots;
        let kept = served.with(&map.moving(|each| each.to == *number && each.from.is_some()));
        // The learner must stop deleting from a slot before any worker stores a key in it.
        if self.state.routing().kept.as_ref().is_some_and(|earlier| !served.without(earlier).is_empty()) {
            self.reroute(|routing| routing.kept = routing.kept.as_ref().map(|earlier| earlier.with(&kept)))
                .await;
        }
        let to_here = map.moves.iter().filter(|each| each.to == *number);
        let change = |routing: &mut Routing| {
            member.route(served, routing);
            routing.sources =
                to_here.filter_map(|each| Some(Source { move_id: each.id, shard: each.from? })).collect();
            routing.kept = Some(kept);
        };
        if ends_offer {
            self.withdraw(change).await
        } else {
            self.reroute(change).await
        }
        self.report_progress();
    }

    fn report_progress(&mut self) {
        let (now, Member { map, number, .. }) = (self.world.now(), self.member());
        let (has_slots_to_take, copied) = {
            let status = &mut self.state.moves.lock().status;
            status.slots_to_give = map.moving(|each| each.from == Some(*number)).len() as u64;
            status.slots_to_take = map.moving(|each| each.to == *number).len() as u64;
            (status.slots_to_take > 0, status.copied_bytes)
        };
        let taking_since = &mut self.member_mut().taking_since;
        if has_slots_to_take {
            taking_since.get_or_insert((now, copied));
        } else if let Some((began, before)) = taking_since.take() {
            let (bytes, seconds) = (copied - before, (now - began).as_secs_f64());
            tracing::info!(bytes, seconds, "no slot is left to take, after copying {}", Size(bytes));
        }
    }

    /// It may hold parts of them from a move that was cut short, so those are deleted first.
    async fn take_unassigned_slots(&mut self) {
        let member = self.member();
        let each = member.map.moves.iter().find(|each| each.to == member.number && each.from.is_none());
        let (Some(each), Some(revision), true) = (each, member.revision, member.is_fenced) else { return };
        let routing = self.state.routing();
        if self.state.moves.lock().purged != routing.number
            || routing.is_minority
            || self.state.shard.mounts().is_err()
        {
            return;
        }
        if let Ok(next) = member.map.changed(|next| next.swap(each.id, &each.slots)) {
            let outcome = self.world.swap_map(revision, &next).await;
            self.note_etcd(outcome.err());
            self.member_mut().next_poll = None;
            self.state.moves.wake_coordinator();
        }
    }

    /// The batch is paused, and its learner is level.
    pub(super) async fn give_up_slots(&mut self, batch: &Batch) {
        let (slots, mounter) = (SlotSet::of(batch.slots.clone()), Arc::clone(&self.mounter));
        let mut newest = self.lock(&mounter).await;
        newest.recorded_slots.slots = newest.recorded_slots.slots.without(&slots);
        let is_recorded = self.record(|_| newest.clone(), None).await.len() == self.state.shard.drive_count();
        let (served, epoch) = (newest.recorded_slots.slots.clone(), self.member().map.epoch);
        drop(newest);
        self.member_mut().is_fenced = false;

        let swapped = if is_recorded {
            self.swap_slots(batch.move_id, &slots, (&served, epoch)).await
        } else {
            Ok(None)
        };
        match swapped {
            Ok(Some((next, revision))) => {
                self.with_offer(|offer| offer.stage = Stage::Swapped(next.epoch));
                let deadline = self.world.now() + RELEASE_LIMIT;
                self.record_map(next, revision).await;
                self.wait_until(Some(deadline), || self.with_offer(|offer| offer.stage == Stage::Done)).await;
                self.publish_map(true).await;
            }
            failed => {
                // Whatever has become of the swap, the next map says who serves the slots.
                let (mut outcome, deadline) = (failed.map(drop), self.world.now() + SWAP_LIMIT);
                while outcome.is_ok()
                    && self.member.as_ref().is_some_and(|member| !member.is_fenced)
                    && self.world.now() < deadline
                {
                    outcome = self.poll_etcd().await;
                }
                self.note_etcd(outcome.err());
                match &self.member {
                    Some(member) if !member.is_fenced => {
                        self.withdraw(|routing| member.route(&served, routing)).await
                    }
                    _ => self.withdraw(|_| {}).await,
                }
            }
        }
    }

    /// Returns the map that it has written, or `None` if the move has been cancelled.
    async fn swap_slots(
        &self,
        move_id: u64,
        slots: &SlotSet,
        (served, epoch): (&SlotSet, u64),
    ) -> Result<Option<(ClusterState, Revision)>, ClusterError> {
        let (member, deadline) = (self.member(), self.world.now() + SWAP_LIMIT);
        let mut newest = member.revision.map(|revision| (member.map.clone(), revision));
        while let Some((map, revision)) = newest.take().filter(|_| self.world.now() < deadline) {
            member.check(&map, served, epoch)?;
            let next = map
                .changed(|next| next.swap(move_id, slots))
                .ok()
                .filter(|next| member.own_slots(next).is_some());
            let Some(next) = next else { break };
            if let Some(revision) = self.world.swap_map(revision, &next).await? {
                return Ok(Some((next, revision)));
            }
            newest = self.world.read_map(None).await?;
        }
        Ok(None)
    }
}
