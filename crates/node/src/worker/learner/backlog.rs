//! The keys that a follower has heard of from one source, and has yet to copy or delete.
//!
//! Invariant: a key waits once at most, and a change beats what a listing has said.

use std::collections::{BTreeMap, HashMap};

use nvmerail_proto::slots::{Slot, SlotSet};
use nvmerail_proto::wire::FeedEntry;
use nvmerail_store::SortKey;

/// Why a key is to be copied.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    /// The source has changed it.
    Change(u64),
    /// It differs in a slot that the source may not serve until this backup is level.
    Levelling,
    /// It differs in a slot that is being learnt. That has a rate limit.
    Learning,
}

/// The keys of each [`Reason`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Queue {
    Changes,
    Levelling,
    Learning,
}

type Listed = BTreeMap<(SortKey, Box<[u8]>), FeedEntry>;

#[derive(Default)]
pub struct Backlog {
    changes: BTreeMap<u64, (SortKey, FeedEntry)>,
    numbers: HashMap<Box<[u8]>, u64>,
    /// Those for levelling, and those for learning.
    listed: [Listed; 2],
}

impl Backlog {
    pub fn add(&mut self, reason: Reason, sort_key: SortKey, entry: FeedEntry) {
        let (earlier, name) = (self.numbers.get(&entry.key).copied(), (sort_key, entry.key.clone()));
        match reason {
            Reason::Change(number) if earlier <= Some(number) => {
                self.listed.iter_mut().for_each(|listed| _ = listed.remove(&name));
                earlier.into_iter().for_each(|earlier| _ = self.changes.remove(&earlier));
                self.numbers.insert(name.1, number);
                self.changes.insert(number, (sort_key, entry));
            }
            Reason::Levelling | Reason::Learning if earlier.is_none() => {
                self.listed[usize::from(reason == Reason::Learning)].insert(name, entry);
            }
            _ => {}
        }
    }

    /// Takes the first of that queue that `may_start`.
    pub fn take(
        &mut self,
        queue: Queue,
        may_start: impl Fn(SortKey) -> bool,
    ) -> Option<(Reason, SortKey, FeedEntry)> {
        if queue == Queue::Changes {
            let (&number, _) = self.changes.iter().find(|(_, (sort_key, _))| may_start(*sort_key))?;
            let (sort_key, entry) = self.changes.remove(&number)?;
            self.numbers.remove(&entry.key);
            return Some((Reason::Change(number), sort_key, entry));
        }
        let reason = if queue == Queue::Learning { Reason::Learning } else { Reason::Levelling };
        let listed = &mut self.listed[usize::from(reason == Reason::Learning)];
        let name = listed.keys().find(|(sort_key, _)| may_start(*sort_key))?.clone();
        Some((reason, name.0, listed.remove(&name)?))
    }

    pub fn listed_len(&self, reason: Reason) -> usize {
        self.listed[usize::from(reason == Reason::Learning)].len()
    }

    /// These include every slot in which a listed key waits.
    pub fn listed_slots(&self) -> SlotSet {
        let ends = |listed: &Listed| {
            Some(listed.first_key_value()?.0.0.slot().0..=listed.last_key_value()?.0.0.slot().0)
        };
        self.listed.iter().filter_map(ends).collect()
    }

    pub fn retain(&mut self, is_kept: impl Fn(Slot) -> bool) {
        self.changes.retain(|_, (sort_key, _)| is_kept(sort_key.slot()));
        self.numbers.retain(|_, number| self.changes.contains_key(number));
        self.listed.iter_mut().for_each(|listed| listed.retain(|(sort_key, _), _| is_kept(sort_key.slot())));
    }
}
