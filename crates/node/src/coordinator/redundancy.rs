//! Keeping a shard's slots at their number of copies: failing over, planning others, and leaving before a stop.
//!
//! Each shard acts for the slots that it holds, on what it has seen itself. The compare-and-swap decides between two that disagree.
//!
//! Invariant: a copy is dropped only in favour of one that has just answered and has all of its drives.

use std::time::{Duration, Instant};

use super::handover::{Ready, Step};
use super::{Coordinator, Member, Settings, Surroundings};
use crate::cluster::{ClusterState, Id};
use crate::worker::{LEASE, Routing};
use nvmerail_proto::slots::SlotSet;
use nvmerail_proto::text::count;

/// A repair that has completed no slot for this long has no projection.
const STUCK: Duration = Duration::from_secs(60);

/// When a repair began and when it last got on, each with how many slots were short then.
pub(super) struct RepairProgress {
    first: (Instant, usize),
    last: (Instant, usize),
}

impl<S: Surroundings> Coordinator<S> {
    /// Makes the changes that this shard's view calls for, to a map that may be later than its own.
    pub(super) fn keep_up_redundancy(&self, map: &mut ClusterState, routing: &Routing) {
        let (member, shard) = (self.member(), &self.state.shard);
        let (own, losses) = (member.number, routing.drives.members().losses);
        // With one copy of everything, replacing a drive is the operator's word that its keys are lost.
        if map.shards[own].losses != losses && (!member.is_replicated(map) || map.held_by(own).is_empty()) {
            (map.shards[own].losses, map.planned_at) = (losses, map.epoch);
        }
        if !member.is_replicated(map) && !map.shards[own].is_away || !routing.is_fit(shard) {
            return;
        }
        let silent_learners = self.learners(|silence| silence >= self.settings.rebuild_after);
        let numbers =
            |map: &ClusterState, ids: &[Id]| Vec::from_iter(ids.iter().filter_map(|&id| map.number_of(id)));
        let shared = self.state.moves.lock();
        for backup in numbers(map, &shared.suspects.backups) {
            map.drop_backup(own, backup);
        }
        for primary in numbers(map, &shared.suspects.primaries) {
            map.take_over(own, primary);
        }
        map.shards[own].is_away = shared.is_stopping;
        if shared.is_stopping {
            for primary in numbers(map, &shared.live_sources) {
                map.leave(own, &map.slots_of(primary));
            }
        } else if map.replicas > 1 {
            let staying = shard
                .drives()
                .filter(|(_, drive)| !routing.drives.members().all[drive.superblock.position].is_leaving());
            let capacity: u64 = staying.map(|(_, drive)| drive.layout().data_pages().bytes()).sum();
            // A plan has measured it a little differently.
            if capacity.abs_diff(map.shards[own].capacity) > capacity / 20 {
                map.shards[own].capacity = capacity;
            }
            map.rebuild(own, &numbers(map, &silent_learners));
        }
    }

    /// Those that have been silent for a time that `is_chosen` picks.
    fn learners(&self, is_chosen: impl Fn(Duration) -> bool) -> Vec<Id> {
        let (all, now) = (self.state.with_feed(|feed| feed.learners()), self.state.clock.now());
        all.into_iter()
            .filter(|(_, heard_at)| is_chosen(now.saturating_sub(*heard_at)))
            .map(|(id, _)| id)
            .collect()
    }

    pub(super) fn log_failovers(&self, before: &ClusterState, after: &ClusterState) {
        let (own, shared) = (self.member().number, &mut *self.state.moves.lock());
        let suspects = shared.suspects.primaries.iter().chain(&shared.suspects.backups);
        for other in std::collections::BTreeSet::from_iter(suspects.filter_map(|&id| after.number_of(id))) {
            let slots = before.held_by(other).without(&after.held_by(other)).within(&after.slots_of(own));
            if !slots.is_empty() {
                let (node, slots) = (&after.shards[other].node, count(slots.len(), "slot"));
                tracing::warn!(
                    "shard {other} of node {node} has failed or does not answer, so this one serves {slots} without it"
                );
                shared.member.failovers += 1;
            }
        }
    }

    /// The steps towards the plan that its slots are ready for.
    pub(super) fn ready_copies(&self) -> Vec<Ready> {
        let (routing, shard) = (self.state.routing(), &self.state.shard);
        // Slots that have been given up are served again only once etcd answers.
        let may_change = routing.has_followers && self.has_etcd() && routing.is_fit(shard);
        let Some(member) = self.member.as_ref().filter(|member| may_change && member.is_current()) else {
            return Vec::new();
        };
        let (map, permitted) =
            (&member.map, self.state.with_feed(|feed| feed.permit(self.state.clock.now())).slots);
        let changing = |learner| {
            map.slots_where(|group| map.next_copies(group, learner) != group.copies).within(&permitted)
        };
        let promotion = |id: Id| {
            let standing = self
                .state
                .with_feed(|feed| feed.standing(id, shard))
                .filter(|standing| standing.epoch >= map.planned_at)?;
            let number = map.number_of(id).filter(|&number| !map.shards[number].is_away)?;
            let learnt =
                map.slots_where(|group| group.learners().any(|learner| learner == number)).within(&permitted);
            Some(Ready {
                step: Step::Promote(id),
                slots: learnt.within(&standing.level),
                is_complete: standing.level.includes(&learnt),
            })
        };
        let whole = |step, slots| Ready { step, slots, is_complete: true };
        let leaving = routing
            .backed
            .as_ref()
            .filter(|_| map.shards[member.number].is_away && self.state.moves.lock().is_stopping);
        let all = leaving.map(|backed| whole(Step::Leave, backed.within(&permitted))).into_iter();
        let all = all.chain(self.learners(|silence| silence < LEASE / 2).into_iter().filter_map(promotion));
        all.chain([whole(Step::Settle, changing(None))]).filter(|ready| !ready.slots.is_empty()).collect()
    }

    pub(super) fn report_redundancy(&mut self) {
        let Some(member) = &self.member else { return };
        let (map, own) = (&member.map, member.number);
        let short = map.short().within(&map.slots_of(own));
        let backup_slots = map.slots_where(|group| group.backups().contains(&own)).len() as u64;
        let has_left = self.has_left();
        let is_fit = self.state.routing().is_fit(&self.state.shard);
        let time_left = self.project_repair(&short).filter(|_| is_fit);
        let shared = &mut *self.state.moves.lock();
        (shared.member.short_slots, shared.member.backup_slots) = (short.len() as u64, backup_slots);
        (shared.member.repair_s_left, shared.has_left) =
            (time_left.map(|time| time.as_secs().max(1)), has_left);
    }

    /// Whether it has handed over all that it can. A learner that is at work is waited for.
    fn has_left(&self) -> bool {
        let (member, shard) = (self.member(), &self.state.shard);
        let is_at_work = |id| {
            self.state.with_feed(|feed| feed.standing(id, shard)).is_some_and(|standing| standing.wants_any)
        };
        let shares_slots = member
            .map
            .groups
            .iter()
            .any(|group| group.copies.len() > 1 && group.copies.contains(&member.number));
        let can_leave =
            member.is_replicated(&member.map) && self.has_etcd() && self.state.routing().is_fit(shard);
        !can_leave || !(shares_slots || self.learners(|silence| silence < LEASE).into_iter().any(is_at_work))
    }

    /// By the pace so far, or else by the rate limit. Where a learner is silent, the wait for its replacement comes first.
    fn project_repair(&mut self, short: &SlotSet) -> Option<Duration> {
        let (now, Settings { rebuild_after, rate, .. }) = (self.world.now(), self.settings);
        let (Member { map, number, .. }, clock) = (self.member(), self.state.clock.now());
        let heard =
            self.state.with_feed(|feed| feed.learners()).into_iter().map(|(_, heard_at)| heard_at).min();
        let silence = heard.filter(|_| !short.is_empty()).map(|heard_at| clock.saturating_sub(heard_at));
        let bytes: u64 = self.state.shard.drives().map(|(_, drive)| drive.usage().pages.bytes()).sum();
        let share = short.len() as f64 / map.held_by(*number).len().max(1) as f64;
        let at_the_limit = Duration::from_secs_f64(bytes as f64 * share / rate as f64);
        if silence.is_none_or(|silence| silence >= LEASE) {
            let wait = silence
                .filter(|_| self.can_replace_silent_learners())
                .map(|silence| rebuild_after.saturating_sub(silence));
            self.member_mut().repair = None;
            return Some(wait? + at_the_limit);
        }
        let repair = &mut self.member_mut().repair;
        repair.take_if(|repair| repair.last.1 < short.len());
        let RepairProgress { first, last } =
            repair.get_or_insert(RepairProgress { first: (now, short.len()), last: (now, short.len()) });
        if short.len() < last.1 {
            *last = (now, short.len());
        }
        let at_this_pace =
            (first.1 > last.1).then(|| (now - first.0).mul_f64(last.1 as f64 / (first.1 - last.1) as f64));
        (now < last.0 + STUCK).then(|| at_this_pace.unwrap_or(at_the_limit))
    }

    fn can_replace_silent_learners(&self) -> bool {
        let Member { map, number, .. } = self.member();
        let silent = Vec::from_iter(
            self.learners(|silence| silence >= LEASE).into_iter().filter_map(|id| map.number_of(id)),
        );
        let mut rebuilt = ClusterState::clone(map);
        rebuilt.rebuild(*number, &silent);
        rebuilt.groups != map.groups
    }
}
