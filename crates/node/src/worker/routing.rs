//! Which keys a shard serves, and from which drives.
//!
//! Each worker has its own copy, which changes only between two steps. So the data path reads it with no lock.

use std::sync::Arc;

use crate::cluster::{ClusterState, Id};
use nvmerail_proto::config::ShardAssignment;
use nvmerail_proto::slots::{Slot, SlotSet};
use nvmerail_proto::wire::{Failure, Status};
use nvmerail_store::{DriveMap, Members, Shard};

/// A primary that this shard follows.
#[derive(Clone, Debug)]
pub struct Source {
    pub id: Id,
    pub slots: SlotSet,
    /// Those of which this shard is a backup.
    pub backed: SlotSet,
}

#[derive(Clone, Debug)]
pub struct Routing {
    /// It rises with every change.
    pub number: u64,
    pub assignment: ShardAssignment,
    /// The whole map as etcd has it, for a member of a cluster.
    pub map: Option<Arc<ClusterState>>,
    /// The slots that it may answer for. The map may give it more.
    pub served: SlotSet,
    /// Those that it has only just got. Requests for them wait until their last primary can no longer answer any.
    pub awaited: SlotSet,
    /// Those that have backups, if any do.
    pub backed: Option<SlotSet>,
    /// Requests for these wait while they are handed over.
    pub paused: Option<SlotSet>,
    /// Why it does not serve all of the map's.
    pub shortfall: Option<String>,
    /// Whether it is a cache that may have been carried on by the drives that it lacks.
    pub is_minority: bool,
    /// How many drives it may have lost, where its slots have other copies or are to have some.
    pub accepted_losses: Option<u32>,
    pub drives: DriveMap,
    pub has_followers: bool,
    pub sources: Vec<Source>,
    /// The slots on which it may have granted a lease before it started.
    pub granted_before: SlotSet,
    /// Whether the primary of any slot of the cluster is to change.
    pub has_moves: bool,
    /// The keys of all other slots are to be deleted. `None` until etcd has confirmed the map.
    pub kept: Option<SlotSet>,
    /// Has every key deleted that does not lie on its own drive.
    pub deletes_strays: bool,
    /// The number of the last change to either of those two.
    pub kept_since: u64,
    /// The slots whose requests go ahead. It follows from the rest.
    open: SlotSet,
}

/// Why a request cannot go ahead now.
pub enum Closed {
    Paused,
    /// To this shard.
    Moved(usize),
    Unavailable(Failure),
}

impl Routing {
    pub fn new(assignment: ShardAssignment, served: SlotSet, members: &Members) -> Self {
        Self {
            number: 0,
            assignment,
            map: None,
            open: served.clone(),
            served,
            shortfall: None,
            is_minority: false,
            drives: DriveMap::new(members),
            awaited: SlotSet::default(),
            backed: None,
            paused: None,
            accepted_losses: None,
            has_followers: false,
            granted_before: SlotSet::default(),
            sources: Vec::new(),
            has_moves: false,
            kept: None,
            deletes_strays: false,
            kept_since: 0,
        }
    }

    pub fn changed(&self, change: impl FnOnce(&mut Self)) -> Self {
        let mut next = Self { number: self.number + 1, ..self.clone() };
        change(&mut next);
        if (&next.kept, next.deletes_strays) != (&self.kept, self.deletes_strays) {
            next.kept_since = next.number;
        }
        next.open = match &next.paused {
            _ if next.check_complete().is_err() => SlotSet::default(),
            Some(paused) => next.served.without(&next.awaited).without(paused),
            None => next.served.without(&next.awaited),
        };
        next
    }

    pub fn is_paused(&self, slot: Slot) -> bool {
        self.paused.as_ref().is_some_and(|paused| paused.contains(slot))
    }

    /// Whether some requests wait for the next routing.
    pub fn is_changing(&self) -> bool {
        self.paused.is_some() || !self.awaited.is_empty()
    }

    #[inline(always)]
    pub fn is_backed(&self, slot: Slot) -> bool {
        self.backed.as_ref().is_some_and(|backed| backed.contains(slot))
    }

    pub fn epoch(&self) -> Option<u64> {
        self.assignment.version.map(|version| version.epoch)
    }

    #[inline(always)]
    pub fn check(&self, slot: Slot) -> Result<(), Closed> {
        if self.open.contains(slot) { Ok(()) } else { Err(self.why_closed(slot)) }
    }

    #[cold]
    fn why_closed(&self, slot: Slot) -> Closed {
        let text = match self.assignment.map.owner_of(slot) {
            _ if self.served.contains(slot) && self.check_complete().is_ok() => return Closed::Paused,
            Some(owner) if owner != self.assignment.number => return Closed::Moved(owner),
            Some(_) => self.error().unwrap_or_default(),
            None => format!("no shard has slot {slot} yet; run `nvmerail cluster rebalance`"),
        };
        Closed::Unavailable(Status::Unavailable.because(text))
    }

    /// Fails if its drives may lack keys that it should have.
    pub fn check_complete(&self) -> Result<(), Failure> {
        let text = if self.is_minority {
            "this cache has started with half of its drives or fewer, and the others may have gone on \
             without them; bring those back, or give them up with `nvmerail drive remove --accept-data-loss`"
                .to_owned()
        } else if self.accepted_losses.is_some_and(|accepted| accepted != self.drives.members().losses) {
            format!(
                "a shard of node {node} has lost the keys of a drive, so it serves nothing until other copies have taken over. If it \
                 has the last copy of some slots, give their lost keys up with `nvmerail cluster accept-loss {node}`",
                node = self.assignment.shard().node
            )
        } else {
            return Ok(());
        };
        Err(Status::Unavailable.because(text))
    }

    /// Whether it can be a copy of anything.
    pub fn is_fit(&self, shard: &Shard) -> bool {
        self.check_complete().is_ok() && shard.mounts().is_ok()
    }

    /// Why it does not serve all that the map gives it.
    pub fn error(&self) -> Option<String> {
        self.shortfall.clone().or_else(|| self.check_complete().err().map(|failure| failure.text))
    }

    /// Fails unless a listing or a count of the shard would be complete.
    pub fn check_whole(&self) -> Result<(), Failure> {
        self.error().map_or(Ok(()), |text| Err(Status::Unavailable.because(text)))
    }

    /// Whether the feed has to hear of changes.
    #[inline]
    pub fn is_feeding(&self) -> bool {
        self.has_followers || self.drives.is_resizing()
    }

    /// The other shards that have a complete copy of a slot.
    pub fn other_copies(&self, slot: Slot) -> Vec<Id> {
        let Some(map) = &self.map else { return Vec::new() };
        let others = map.group_of(slot).copies.iter().filter(|&&shard| shard != self.assignment.number);
        others.filter_map(|&shard| map.shards[shard].id).collect()
    }

    pub fn needs_a_learner(&self) -> bool {
        self.kept.is_some() || !self.sources.is_empty() || self.is_feeding() || !self.awaited.is_empty()
    }
}
