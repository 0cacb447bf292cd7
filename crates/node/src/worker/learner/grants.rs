//! The leases that a follower has granted. While one runs, the shard does not serve its slots.

use std::time::Duration;

use crate::cluster::Id;
use crate::worker::times::LEASE;
use nvmerail_proto::slots::SlotSet;

struct Grant {
    /// `None` for those from before the start, which it has forgotten.
    holder: Option<Id>,
    slots: SlotSet,
    until: Duration,
}

pub struct Grants(Vec<Grant>);

impl Grants {
    /// It assumes that it has just granted one on these slots.
    pub fn new(slots: SlotSet, now: Duration) -> Self {
        Self(vec![Grant { holder: None, slots, until: now + LEASE }])
    }

    pub fn grant(&mut self, holder: Id, slots: SlotSet, now: Duration) {
        self.0.retain(|earlier| {
            now < earlier.until && !(earlier.holder == Some(holder) && slots.includes(&earlier.slots))
        });
        self.0.push(Grant { holder: Some(holder), slots, until: now + LEASE });
    }

    /// The holder has given up its lease on all other slots.
    pub fn narrow(&mut self, holder: Id, claimed: &SlotSet) {
        for grant in self.0.iter_mut().filter(|grant| grant.holder == Some(holder)) {
            grant.slots = grant.slots.within(claimed);
        }
    }

    pub fn cover_any(&self, slots: &SlotSet, now: Duration) -> bool {
        self.0.iter().any(|grant| now < grant.until && grant.slots.overlaps(slots))
    }

    /// Those that no one can give up.
    pub fn forgotten(&self, now: Duration) -> Option<&SlotSet> {
        self.0.first().filter(|grant| grant.holder.is_none() && now < grant.until).map(|grant| &grant.slots)
    }
}
