//! Which keys a shard serves, and from which drives.
//!
//! Each worker has its own copy, which changes only between two steps. So the data path reads it with no lock.

use std::ops::RangeInclusive;
use std::sync::Arc;

use nvmerail_proto::config::ShardAssignment;
use nvmerail_proto::slots::{Slot, SlotSet};
use nvmerail_proto::wire::{Failure, Status};
use nvmerail_store::{DriveMap, Members};

/// The move between a shard's own drives. Those of a cluster's map count from 1.
pub const RESIZE: u64 = 0;

/// The slots whose keys a learner is copying from this shard.
#[derive(Clone, Debug)]
pub struct Batch {
    pub move_id: u64,
    pub slots: RangeInclusive<u16>,
    /// Requests for them then wait.
    pub is_paused: bool,
}

/// A move to this shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source {
    pub move_id: u64,
    pub shard: usize,
}

#[derive(Clone, Debug)]
pub struct Routing {
    /// It rises with every change.
    pub number: u64,
    pub assignment: ShardAssignment,
    /// The whole map as etcd has it, for a member of a cluster.
    pub document: Option<Arc<[u8]>>,
    /// The slots that it may answer for. The map may give it more.
    pub served: SlotSet,
    /// Why it does not serve all of the map's.
    pub shortfall: Option<String>,
    /// Whether it is a cache that may have been carried on by the drives that it lacks.
    pub is_minority: bool,
    pub drives: DriveMap,
    pub batch: Option<Batch>,
    pub sources: Vec<Source>,
    /// Whether any slots of the cluster are moving.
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
            document: None,
            open: served.clone(),
            served,
            shortfall: None,
            is_minority: false,
            drives: DriveMap::new(members),
            batch: None,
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
        next.open = match next.paused() {
            _ if next.is_minority => SlotSet::default(),
            Some(paused) => next.served.without(&SlotSet::of(paused.clone())),
            None => next.served.clone(),
        };
        next
    }

    pub fn paused(&self) -> Option<&RangeInclusive<u16>> {
        self.batch.as_ref().filter(|batch| batch.is_paused).map(|batch| &batch.slots)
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
            _ if self.served.contains(slot) && !self.is_minority => return Closed::Paused,
            Some(owner) if owner != self.assignment.number => return Closed::Moved(owner),
            Some(_) => self.error().unwrap_or_default(),
            None => format!("no shard has slot {slot} yet; run `nvmerail cluster rebalance`"),
        };
        Closed::Unavailable(Status::Unavailable.because(text))
    }

    /// Why it does not serve all that the map gives it.
    pub fn error(&self) -> Option<String> {
        let minority = "this cache has started with half of its drives or fewer, and the others may have gone on \
                        without them; bring those back, or give them up with `nvmerail drive remove --accept-data-loss`";
        self.shortfall.clone().or_else(|| self.is_minority.then(|| minority.to_owned()))
    }

    /// Fails unless a listing or a count of the shard would be complete.
    pub fn check_whole(&self) -> Result<(), Failure> {
        self.error().map_or(Ok(()), |text| Err(Status::Unavailable.because(text)))
    }

    /// Whether the learner has to hear of a change to this key on the drive at `position`.
    #[inline]
    pub fn is_watched(&self, slot: Slot, key: &[u8], position: usize) -> bool {
        self.batch.as_ref().is_some_and(|batch| {
            batch.slots.contains(&slot.0)
                && (batch.move_id != RESIZE || self.drives.is_leaving(key, position))
        })
    }

    pub fn needs_a_learner(&self) -> bool {
        self.kept.is_some() || self.drives.is_resizing()
    }
}
