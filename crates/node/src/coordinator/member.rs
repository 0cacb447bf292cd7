//! A shard as a member of a cluster: following the map in etcd, and changing it.
//!
//! Invariants:
//! - The drives record a map before the shard serves or learns a slot by it. So a start without etcd knows the backups of every slot that it serves.
//! - It hands slots over, or gives them a backup, only after every drive has recorded that it no longer serves them.
//! - It serves such slots again only under a later map, since a swap that was sent may yet arrive until then.
//! - It refuses a map that does not follow from its own, so an etcd that was restored can hide or delete no key.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::handover::Step;
use super::redundancy::RepairProgress;
use super::{Coordinator, POLL, Surroundings};
use crate::cluster::{ClusterError, ClusterState, Group, Id, PEERS_TO_ASK, Revision};
use crate::worker::{Offer, Routing, Source};
use nvmerail_proto::config::Address;
use nvmerail_proto::slots::SlotSet;
use nvmerail_proto::text::Size;
use nvmerail_store::Mounts;

/// How long it tries to change a map that others keep changing. Slots that are being handed over are then unavailable until etcd answers.
const SWAP_LIMIT: Duration = Duration::from_secs(2);
/// How long their requests wait for the new primary to hear of it, so that they are not sent back and forth.
const RELEASE_LIMIT: Duration = Duration::from_millis(250);
/// How often it asks its peers for their maps while it has a reason to.
const PEER_POLL: Duration = Duration::from_secs(2);

type Swapped = Result<Option<(ClusterState, Revision)>, ClusterError>;

pub struct Member {
    pub(super) number: usize,
    id: Id,
    addresses: Vec<Address>,
    /// The map that the shard goes by.
    pub(super) map: Arc<ClusterState>,
    /// Whether its drives have recorded a later epoch, and had no room for that map.
    is_outdated: bool,
    /// Its revision, once etcd has confirmed it.
    revision: Option<Revision>,
    /// Whether no swap that this shard has sent can still arrive.
    is_fenced: bool,
    next_poll: Option<Instant>,
    /// The highest epoch that it has looked for.
    sought_epoch: u64,
    next_peer_poll: Option<Instant>,
    /// The drives that have recorded the map.
    recorded_on: Option<Mounts>,
    /// Since when the map has had slots for it to take, and how many bytes it had copied before.
    taking_since: Option<(Instant, u64)>,
    pub(super) repair: Option<RepairProgress>,
}

impl Member {
    /// `recorded_epoch` is the one on its drives.
    pub fn new(
        map: ClusterState,
        recorded_epoch: u64,
        (number, id): (usize, Id),
        addresses: Vec<Address>,
    ) -> Self {
        Self {
            number,
            id,
            addresses,
            is_outdated: map.epoch < recorded_epoch,
            map: Arc::new(map),
            revision: None,
            is_fenced: false,
            next_poll: None,
            sought_epoch: 0,
            next_peer_poll: None,
            recorded_on: None,
            taking_since: None,
            repair: None,
        }
    }

    /// For the start, with the slots that its drives have recorded. One that has only just joined has granted no lease.
    pub fn route_at_start(&self, recorded: &SlotSet, has_run: bool, routing: &mut Routing) {
        let served = if self.is_outdated {
            SlotSet::default()
        } else {
            recorded.within(&self.map.slots_of(self.number))
        };
        self.route(&served, routing);
        routing.granted_before = self
            .map
            .slots_where(|group| has_run && (self.is_outdated || group.involves(self.number)))
            .without(&served);
    }

    /// Has `routing` go by the map, for those of its slots that are in `served`.
    fn route(&self, served: &SlotSet, routing: &mut Routing) {
        let (map, number) = (&self.map, self.number);
        (routing.assignment, routing.map) = (map.assignment(number), Some(Arc::clone(map)));
        routing.served.clone_from(served);
        routing.backed =
            Some(routing.assignment.shard().backed.within(served)).filter(|backed| !backed.is_empty());
        let lacking = routing.assignment.slots().without(served);
        routing.shortfall = (!lacking.is_empty())
            .then(|| format!("slots {lacking} were being handed over, or this node has been removed; only etcd can tell who has them, so see `nvmerail cluster status`"));
        routing.has_moves = map.groups.iter().any(|group| group.primary() != group.planned.first().copied());
        routing.has_followers = map
            .groups
            .iter()
            .any(|group| group.primary() == Some(number) && group.followers().next().is_some());
        routing.accepted_losses = self.is_replicated(map).then_some(map.shards[number].losses);
    }

    /// Whether its slots have other copies, or are to have some.
    pub(super) fn is_replicated(&self, map: &ClusterState) -> bool {
        map.replicas > 1
            || map.groups.iter().any(|group| group.copies.len() > 1 && group.copies.contains(&self.number))
    }

    /// For each shard that `others` names for some groups, with whether it backs them or is backed: all of those slots, and the backed ones.
    fn by_shard(
        &self,
        others: impl Fn(&Group) -> Vec<(usize, bool)>,
    ) -> impl Iterator<Item = (Id, SlotSet, SlotSet)> {
        let mut runs = BTreeMap::<_, [Vec<_>; 2]>::new();
        for group in self.map.groups.iter().filter(|_| !self.is_outdated) {
            for (shard, is_backed) in others(group) {
                runs.entry(shard).or_default()[usize::from(is_backed)].push(group.slots.clone());
            }
        }
        runs.into_iter().filter_map(|(shard, runs)| {
            let [learnt, backed] = runs.map(SlotSet::from_iter);
            Some((self.map.shards[shard].id?, learnt.with(&backed), backed))
        })
    }

    fn offers(&self, served: &SlotSet) -> Vec<Offer> {
        let followers = |group: &Group| {
            let all = group.followers().filter(|_| group.primary() == Some(self.number));
            all.map(|shard| (shard, group.copies.contains(&shard))).collect()
        };
        let offer = |(follower, slots, backed): (Id, SlotSet, SlotSet)| Offer {
            follower,
            slots: slots.within(served),
            backed: backed.within(served),
            drops: self.map.drops,
        };
        self.by_shard(followers).map(offer).collect()
    }

    /// A shard that is away learns nothing.
    fn sources(&self) -> Vec<Source> {
        let primary = |group: &Group| {
            let is_backup = group.backups().contains(&self.number);
            let is_learner =
                group.learners().any(|shard| shard == self.number) && !self.map.shards[self.number].is_away;
            Vec::from_iter(
                group.primary().filter(|_| is_backup || is_learner).map(|primary| (primary, is_backup)),
            )
        };
        self.by_shard(primary).map(|(id, slots, backed)| Source { id, slots, backed }).collect()
    }

    fn is_in(&self, map: &ClusterState) -> bool {
        map.number_of(self.id) == Some(self.number)
    }

    /// Whether it may change the map's copies.
    pub(super) fn is_current(&self) -> bool {
        self.revision.is_some() && self.is_fenced
    }

    /// `served` and `epoch` are what the drives have recorded.
    fn check(&self, next: &ClusterState, served: &SlotSet, epoch: u64) -> Result<(), ClusterError> {
        // It takes part in getting any copy, and in giving up one that is the last.
        let follows = || {
            let known = self.map.slots_where(|group| {
                group.copies.contains(&self.number) || group.planned.contains(&self.number)
            });
            let last_copies = self.map.slots_where(|group| group.copies == [self.number]).within(served);
            self.map.epoch != epoch
                || (next.slots_of(self.number).includes(&last_copies)
                    && known.includes(&next.held_by(self.number)))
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
        } else if self.is_in(next) && !follows() {
            "etcd has a map that does not follow from this node's, as if it had been restored or edited; run `nvmerail cluster restore`".to_owned()
        } else {
            return Ok(());
        };
        Err(ClusterError::Refused(problem))
    }
}

impl<S: Surroundings> Coordinator<S> {
    pub(super) fn member(&self) -> &Member {
        self.member.as_ref().expect("only a member has a map")
    }

    pub(super) fn member_mut(&mut self) -> &mut Member {
        self.member.as_mut().expect("only a member has a map")
    }

    pub(super) fn has_etcd(&self) -> bool {
        self.state.moves.lock().member.etcd_error.is_none()
    }

    fn note_etcd(&self, error: Option<ClusterError>) {
        let error = error.map(|error| error.to_string());
        match (std::mem::replace(&mut self.state.moves.lock().member.etcd_error, error.clone()), error) {
            (Some(_), None) => tracing::info!("following etcd again"),
            (None, Some(error)) => tracing::warn!("no slot moves or fails over for now: {error}"),
            _ => {}
        }
    }

    /// It goes by the map on its drives until etcd answers.
    pub(super) async fn begin_following(&self) {
        self.reroute(|routing| routing.sources = self.member.iter().flat_map(Member::sources).collect())
            .await;
        self.member.iter().for_each(|_| self.offer(&self.state.routing().served, &SlotSet::default()));
    }

    fn offer(&self, served: &SlotSet, awaited: &SlotSet) {
        let (member, now) = (self.member(), self.state.clock.now());
        let offers = member.offers(&served.without(awaited));
        self.state.with_feed(|feed| feed.offer(member.id, served, offers, now));
    }

    pub(super) async fn follow_map(&mut self) {
        self.consult_peers().await;
        let (now, heard) = (self.world.now(), self.state.moves.lock().heard_epoch);
        let Some(member) = &mut self.member else { return };
        let has_news = std::mem::replace(&mut member.sought_epoch, heard) < heard && heard > member.map.epoch;
        let is_due = has_news || member.next_poll.is_none_or(|due| now >= due);
        if is_due || (self.has_etcd() && self.has_own_changes()) {
            self.member_mut().next_poll = Some(now + POLL);
            let outcome = self.poll_etcd().await;
            self.note_etcd(outcome.err());
        }
    }

    /// A node that has been given up as lost may only have been cut off from etcd. And where etcd has been restored from a
    /// backup, a peer that seems to have failed may have taken over long ago.
    async fn consult_peers(&mut self) {
        let (now, has_doubts) = (self.world.now(), self.state.moves.lock().has_doubts);
        let Some(member) =
            self.member.as_ref().filter(|member| member.next_peer_poll.is_none_or(|due| now >= due))
        else {
            return;
        };
        let most = match self.has_etcd() {
            false => 1,
            true if has_doubts || (member.revision.is_none() && member.is_replicated(&member.map)) => {
                PEERS_TO_ASK
            }
            true => return,
        };
        let mut later = self.world.ask_peers(&member.map, most).await;
        later.retain(|map| map.is_later_than(member.map.version()));
        later.iter().for_each(|map| self.state.moves.hear_of(map.epoch));
        let is_removed = later.iter().any(|map| !member.is_in(map));
        self.member_mut().next_peer_poll = Some(now + PEER_POLL);
        if is_removed {
            self.leave().await;
        }
    }

    /// The slots and the epoch that its drives have recorded.
    async fn recorded(&self) -> (SlotSet, u64) {
        let newest = self.lock(&self.mounter).await;
        (newest.recorded_slots.slots.clone(), newest.cluster.map_or(0, |version| version.epoch))
    }

    fn has_own_changes(&self) -> bool {
        let mut next = ClusterState::clone(&self.member().map);
        self.make_own_changes(&mut next);
        next != *self.member().map
    }

    /// Those that need no pause.
    fn make_own_changes(&self, map: &mut ClusterState) {
        let (member, routing) = (self.member(), self.state.routing());
        map.shards[member.number].addresses.clone_from(&member.addresses);
        // It may hold parts of them from a move that was cut short, so those are deleted first.
        let has_purged = routing.kept.is_some() && self.state.moves.lock().purged == routing.number;
        if has_purged && map.planned_at == member.map.planned_at && routing.is_fit(&self.state.shard) {
            map.take_unassigned(member.number);
        }
        self.keep_up_redundancy(map, &routing);
    }

    async fn poll_etcd(&mut self) -> Result<(), ClusterError> {
        let is_recorded = self.member().recorded_on == self.state.shard.mounts().ok();
        let known = self
            .member()
            .revision
            .filter(|_| is_recorded && self.member().is_fenced && !self.has_own_changes());
        let heard = self.state.moves.lock().heard_epoch;
        let newest = self.world.read_map(known).await?;
        let epoch = newest.as_ref().map_or(self.member().map.epoch, |(map, _)| map.epoch);
        if heard > epoch.max(self.member().map.epoch) {
            return Err(ClusterError::Refused(format!(
                "etcd has epoch {epoch} of the map, but another node has seen {heard}, so etcd was restored from a backup; run `nvmerail cluster restore`"
            )));
        }
        let Some(newest) = newest else { return Ok(()) };
        let ((served, _), member) = (self.recorded().await, self.member());
        let change = |map: &ClusterState| {
            let next = map.changed(|next| {
                self.make_own_changes(next);
                Ok(())
            })?;
            let needs_fence = !member.is_fenced && !served.includes(&map.slots_of(member.number));
            Ok((needs_fence || next.differs_from(map)).then_some(next))
        };
        match self.change_map(newest, change).await? {
            Some((map, revision)) => self.adopt(map, revision).await,
            None => self.member_mut().next_poll = None,
        }
        Ok(())
    }

    /// Writes what `change` makes of the newest map, if anything, and returns the outcome. `None` if others keep getting in first.
    async fn change_map(
        &self,
        (mut map, mut revision): (ClusterState, Revision),
        change: impl Fn(&ClusterState) -> Result<Option<ClusterState>, ClusterError>,
    ) -> Swapped {
        let (member, deadline) = (self.member(), self.world.now() + SWAP_LIMIT);
        let (served, epoch) = self.recorded().await;
        while self.world.now() < deadline {
            member.check(&map, &served, epoch)?;
            let Some(next) = member.is_in(&map).then(|| change(&map)).transpose()?.flatten() else {
                return Ok(Some((map, revision)));
            };
            if let Some(written) = self.world.swap_map(revision, &next).await? {
                self.log_failovers(&map, &next);
                return Ok(Some((next, written)));
            }
            (map, revision) = self.world.read_map(None).await?.expect("no revision was known");
        }
        Ok(None)
    }

    /// For a shard that has been removed from the map. Its keys stay on its drives.
    async fn leave(&mut self) {
        let problem = "this node has been removed from its cluster; stop it";
        let rerouted = self.state.reroute(|routing| {
            (routing.served, routing.shortfall) = (SlotSet::default(), Some(problem.to_owned()));
            (routing.sources, routing.kept, routing.backed) = (Vec::new(), None, None);
        });
        self.answer(&rerouted).await;
        self.offer(&SlotSet::default(), &SlotSet::default());
        let mut newest = self.lock(&self.mounter).await;
        newest.recorded_slots.slots = SlotSet::default();
        self.record(|_| newest.clone(), None).await;
        drop(newest);
        self.member = None;
        self.state.moves.lock().has_left = true;
        tracing::error!("{problem}");
    }

    /// Goes by a new map: at once for all that it takes away, and for the rest once that is safe and recorded.
    async fn adopt(&mut self, map: ClusterState, revision: Revision) {
        if !self.member().is_in(&map) {
            return self.leave().await;
        }
        let (member, before) = (self.member.as_mut().expect("only a member has a map"), self.state.routing());
        let (number, served) = (member.number, map.slots_of(member.number));
        let (gained, kept) =
            (served.without(&before.served), map.slots_where(|group| group.involves(number)));
        self.state.with_feed(|feed| feed.announce(map.epoch));
        (member.map, member.revision, member.is_fenced, member.is_outdated) =
            (Arc::new(map), Some(revision), true, false);

        let (member, mut narrowed) = (self.member(), 0);
        let sources = member.sources();
        self.reroute(|routing| {
            member.route(&served, routing);
            for Source { id, slots, backed } in &mut routing.sources {
                let next = sources.iter().find(|source| source.id == *id);
                (*slots, *backed) = next
                    .map(|next| (next.slots.within(slots), next.backed.within(slots)))
                    .unwrap_or_default();
            }
            routing.kept = routing.kept.as_ref().map(|earlier| earlier.with(&kept));
            (routing.awaited, narrowed) = (gained.clone(), routing.number);
        })
        .await;
        self.offer(&served, &gained);
        if !gained.is_empty() {
            self.wait_until(None, || self.state.moves.lock().cleared >= narrowed).await;
            // The sweeper has not looked at these slots.
            self.state.has_seen_uploads.fetch_or(member.is_replicated(&member.map), Ordering::Relaxed);
        }
        self.record_map().await;
        if !gained.is_empty() {
            self.offer(&served, &SlotSet::default());
        }
        self.reroute(|routing| {
            (routing.awaited, routing.paused) = (SlotSet::default(), None);
            (routing.sources, routing.kept) = (sources, Some(kept));
        })
        .await;
        self.report_progress();
    }

    async fn record_map(&mut self) {
        let (mounter, Member { map, number, .. }) = (Arc::clone(&self.mounter), self.member());
        let mut newest = self.lock(&mounter).await;
        (newest.cluster, newest.recorded_slots.slots) = (Some(map.version()), map.slots_of(*number));
        let recorded = self.record(|_| newest.clone(), Some(map.encode().into())).await;
        if !recorded.is_empty() && !recorded.iter().any(|&(_, has_map)| has_map) {
            tracing::warn!(
                "no drive has room for the cluster's map, so the node needs etcd to serve after a restart; delete some values"
            );
        }
        self.member_mut().recorded_on = self.state.shard.mounts().ok();
    }

    fn report_progress(&mut self) {
        let (now, Member { map, number, .. }) = (self.world.now(), self.member());
        let count = |is_chosen: &dyn Fn(&Group) -> bool| map.slots_where(is_chosen).len() as u64;
        let (has_slots_to_take, copied) = {
            let shared = &mut *self.state.moves.lock();
            shared.status.slots_to_give =
                count(&|group| group.primary() == Some(*number) && group.learners().next().is_some());
            shared.status.slots_to_take = count(&|group| group.learners().any(|learner| learner == *number));
            (shared.status.slots_to_take > 0, shared.status.copied_bytes)
        };
        let taking_since = &mut self.member_mut().taking_since;
        if has_slots_to_take {
            taking_since.get_or_insert((now, copied));
        } else if let Some((began, before)) = taking_since.take() {
            let (bytes, seconds) = (copied - before, (now - began).as_secs_f64());
            tracing::info!(bytes, seconds, "no slot is left to take, after copying {}", Size(bytes));
        }
    }

    /// The slots are paused.
    pub(super) async fn give_up_slots(&mut self, step: Step, slots: &SlotSet) {
        let learner = if let Step::Promote(id) = step { Some((id, self.caught_up(id, slots))) } else { None };
        self.state.with_feed(|feed| feed.release(slots));
        let mounter = Arc::clone(&self.mounter);
        let mut newest = self.lock(&mounter).await;
        newest.recorded_slots.slots = newest.recorded_slots.slots.without(slots);
        let is_recorded = self.record(|_| newest.clone(), None).await.len() == self.state.shard.drive_count();
        drop(newest);
        self.member_mut().is_fenced = false;

        let member = self.member();
        // Even if the step has become void, a new map has to stand before the slots are served again.
        let change = |map: &ClusterState| {
            let next = map.changed(|next| {
                match (step, learner) {
                    _ if !is_recorded => {}
                    (Step::Leave, _) => next.leave(member.number, slots),
                    // A learner that has not heard of the last plan may yet drop what it has copied.
                    (_, Some((_, epoch))) if epoch < Some(map.planned_at) => {}
                    _ => next.advance(member.number, slots, learner.and_then(|(id, _)| map.number_of(id))),
                }
                Ok(())
            });
            next.map(Some)
        };
        let known = (ClusterState::clone(&member.map), member.revision.expect("etcd has confirmed the map"));
        match self.change_map(known, change).await {
            Ok(Some((map, revision))) => {
                self.await_new_primaries(&map, slots).await;
                self.adopt(map, revision).await;
            }
            failed => {
                // Whatever has become of the swap, the next map says who serves the slots.
                self.note_etcd(failed.err());
                let served = self.state.routing().served.without(slots);
                self.reroute(|routing| self.member().route(&served, routing)).await;
                self.offer(&served, &SlotSet::default());
                self.member_mut().next_poll = None;
            }
        }
    }

    async fn await_new_primaries(&self, map: &ClusterState, slots: &SlotSet) {
        self.state.with_feed(|feed| feed.announce(map.epoch));
        let is_new = |&(number, _): &(usize, _)| {
            number != self.member().number && map.slots_of(number).overlaps(slots)
        };
        let primaries = Vec::from_iter(map.members().filter(is_new).filter_map(|(_, shard)| shard.id));
        let has_heard = |&id: &Id| {
            self.state
                .with_feed(|feed| feed.standing(id, &self.state.shard))
                .is_none_or(|standing| standing.epoch >= map.epoch)
        };
        self.wait_until(Some(self.world.now() + RELEASE_LIMIT), || primaries.iter().all(has_heard)).await;
    }
}
