//! A follower's end of one session with a [feed](crate::worker::feed): finding what differs, and saying how far it is.
//!
//! Invariants:
//! - It asks for a slot only while no earlier task of that slot is running, so nothing lands in it behind its back.
//! - A slot that it has let go of, however briefly, leaves the session before it enters again.
//! - It deletes a key only because a listing or a change of this session says so.

use std::collections::BTreeMap;

use super::backlog::{Backlog, Reason};
use crate::worker::context::Context;
use nvmerail_proto::limits::narrow;
use nvmerail_proto::placement::KeyHash;
use nvmerail_proto::slots::{SLOTS, Slot, SlotSet};
use nvmerail_proto::wire::{Failure, FeedEntry, FeedPage, Status};
use nvmerail_store::{Mounts, SortKey};

/// It asks for no listing while this many keys wait.
const ENOUGH_KEYS: usize = 1024;
/// It looks at about this many keys of its own for one page. That is more than the source does, so that a page is seldom asked for twice.
const COMPARING_EFFORT: usize = 8192;

#[derive(Default)]
pub struct Session {
    /// 0 until the first page.
    pub number: u64,
    pub mounts: Mounts,
    pub backlog: Backlog,
    /// The slots that it has wanted without a break since its last poll.
    pub asked: SlotSet,
    /// Those of the last page, and those of them on which the source has asked for a lease.
    pub told: SlotSet,
    pub claimed: SlotSet,
    /// Those that it follows.
    pub slots: SlotSet,
    /// Those that differ and have yet to be compared key by key, and those that it has yet to report as level.
    unlisted: SlotSet,
    pub unreported: SlotSet,
    /// Where the last listing has ended within a slot.
    cursor: Option<SortKey>,
    /// The listing that the last poll has asked for: from where, and for which slots.
    listing: Option<(SortKey, SlotSet)>,
}

impl Session {
    pub fn new(mounts: Mounts) -> Self {
        Self { mounts, ..Self::default() }
    }

    /// Lets go of all other slots.
    pub fn narrow(&mut self, slots: &SlotSet) {
        self.asked = self.asked.within(slots);
        if !slots.includes(&self.slots) {
            for own in [&mut self.slots, &mut self.unlisted, &mut self.unreported] {
                *own = own.within(slots);
            }
            self.listing.iter_mut().for_each(|(_, listed)| *listed = listed.within(slots));
            self.cursor.take_if(|cursor| !slots.contains(cursor.slot()));
            self.backlog.retain(|slot| slots.contains(slot));
        }
    }

    /// Those of `wanted` that it may ask for. `busy` has the slots in which tasks are running.
    pub fn may_ask_for(&self, wanted: &SlotSet, busy: &SlotSet) -> SlotSet {
        wanted.without(&self.told.with(busy).without(&self.slots))
    }

    /// The slots that are level, as far as no listed key of theirs is being copied.
    pub fn level(&self) -> SlotSet {
        self.unreported.without(&self.unlisted).without(&self.backlog.listed_slots())
    }

    /// Backed slots go first, since their clients wait.
    pub fn next_listing(&self, backed: &SlotSet) -> Option<(SortKey, SlotSet)> {
        let queues = [
            (Reason::Levelling, self.unlisted.within(backed)),
            (Reason::Learning, self.unlisted.without(backed)),
        ];
        queues.into_iter().filter(|(reason, _)| self.backlog.listed_len(*reason) < ENOUGH_KEYS).find_map(
            |(_, slots)| {
                let first = Slot(*slots.run_from(Slot(0))?.start());
                Some((
                    self.cursor.filter(|cursor| cursor.slot() == first).unwrap_or(SortKey::first_of(first)),
                    slots,
                ))
            },
        )
    }

    /// Returns where the listing is to begin.
    pub fn ask_for_listing(&mut self, backed: &SlotSet) -> Option<u64> {
        self.listing = self.next_listing(backed);
        self.listing.as_ref().map(|(from, _)| from.0)
    }

    pub fn on_page(
        &mut self,
        page: FeedPage,
        (backed, is_resize): (&SlotSet, bool),
        cx: &Context,
    ) -> Result<(), Failure> {
        let entered = page.slots.without(&self.told);
        self.narrow(&page.slots);
        (self.number, self.slots) = (page.session, self.asked.clone());
        (self.claimed, self.told) = (page.slots.within(&page.claimed), page.slots);
        if !entered.is_empty() {
            self.compare_digests(&entered, &page.digests, cx)?;
        }
        for (number, entry) in page.changes {
            let sort_key = SortKey::of(&entry.key);
            if self.slots.contains(sort_key.slot()) {
                self.backlog.add(Reason::Change(number), sort_key, entry);
            }
        }
        let Some((from, slots)) = self.listing.take() else { return Ok(()) };
        let (drives, is_listed) = (&cx.routing.drives, |sort_key: SortKey| slots.contains(sort_key.slot()));
        let is_own = |position, sort_key, key: &[u8]| {
            is_listed(sort_key)
                && match is_resize {
                    true => {
                        drives.target_of(KeyHash::of(key)) == position
                            && drives.position_of_key(key) != position
                    }
                    false => !drives.is_resizing() || drives.position_of_key(key) == position,
                }
        };
        let Some(last_run) = slots.ranges().pop() else { return Ok(()) };
        let range = from..=SortKey(page.listed_until).min(SortKey::last_of(Slot(*last_run.end()))).max(from);
        let (own, last) = cx.shard_state.shard.feed_entries(range, COMPARING_EFFORT, is_own)?;
        let theirs = page.listing.into_iter().map(|entry| (SortKey::of(&entry.key), entry));
        self.compare_keys(
            own,
            theirs.filter(|(sort_key, _)| *sort_key <= last && is_listed(*sort_key)),
            backed,
        );

        self.cursor = last.0.checked_add(1).map(SortKey);
        let end = self.cursor.map_or(narrow(SLOTS), |next| next.slot().0);
        let listed = end.checked_sub(1).map(|last| slots.within(&SlotSet::of(from.slot().0..=last)));
        self.unlisted = self.unlisted.without(&listed.unwrap_or_default());
        self.cursor.take_if(|cursor| !slots.contains(cursor.slot()));
        Ok(())
    }

    fn compare_digests(&mut self, entered: &SlotSet, theirs: &[u64], cx: &Context) -> Result<(), Failure> {
        let differing = if theirs.is_empty() || cx.routing.drives.is_resizing() {
            entered.clone()
        } else if theirs.len() == entered.len() {
            let pairs = cx.shard_state.shard.digests(entered)?.into_iter().zip(theirs);
            entered
                .iter()
                .zip(pairs)
                .filter(|(_, (own, theirs))| own != *theirs)
                .map(|(slot, _)| slot)
                .collect()
        } else {
            return Err(Status::Unavailable.because("a page of the feed has the wrong number of digests"));
        };
        self.unlisted = self.unlisted.with(&differing.within(&self.slots));
        self.unreported = self.unreported.with(&entered.within(&self.slots));
        Ok(())
    }

    fn compare_keys(
        &mut self,
        own: Vec<(SortKey, FeedEntry)>,
        theirs: impl Iterator<Item = (SortKey, FeedEntry)>,
        backed: &SlotSet,
    ) {
        let mut own = BTreeMap::from_iter(
            own.into_iter().map(|(sort_key, entry)| ((sort_key, entry.key.clone()), entry)),
        );
        let differing = theirs
            .filter(|(sort_key, entry)| own.remove(&(*sort_key, entry.key.clone())).as_ref() != Some(entry));
        let differing = Vec::from_iter(differing);
        for (sort_key, entry) in differing
            .into_iter()
            .chain(own.into_keys().map(|(sort_key, key)| (sort_key, FeedEntry::absent(key))))
        {
            let reason = if backed.contains(sort_key.slot()) { Reason::Levelling } else { Reason::Learning };
            self.backlog.add(reason, sort_key, entry);
        }
    }
}
