//! What a source knows of one follower, and the pages that it makes for it.
//!
//! Invariants:
//! - From the page in which a slot enters a session, every change to it is noted. That page has its digest, so a
//!   follower that has made up for the differences lacks only what is still noted.
//! - A slot enters again only after a page that has left it out, so both ends know when to begin anew.
//! - A drive that fails may hold a write that was never noted, so a session ends with any of its mounts.

use std::sync::Arc;
use std::time::Duration;

use super::changes::{Change, ChangeFilter, Changes};
use super::{Offer, RESIZE};
use crate::worker::times::{HEARTBEAT, HELD_LEASE};
use nvmerail_proto::slots::{Slot, SlotSet};
use nvmerail_proto::wire::{Failure, FeedConfirm, FeedEntry, FeedPage, FeedPoll, Status};
use nvmerail_store::{DriveMap, Mounts, Shard, SortKey};

/// A learner whose changes take more RAM than this begins its slots anew.
const MOST_MEMORY: usize = 16 << 20;
/// The changes of a page end once they have this many bytes, and so does its listing.
const PART_BYTES: usize = 48 << 10;
/// A listing looks at about this many keys.
const LISTING_EFFORT: usize = 2048;

pub struct Follower {
    pub offer: Offer,
    pub changes: Changes,
    session: Option<Session>,
    /// The backed slots in which it has been level since this shard began to serve them, in whatever session.
    complete: SlotSet,
    leased: SlotSet,
    pub lease_end: Duration,
    /// When it last renewed its lease on all backed slots.
    pub renewed_at: Duration,
    /// When it last polled, or was first offered anything.
    pub heard_at: Duration,
    pub room: u64,
}

struct Session {
    number: u64,
    mounts: Mounts,
    /// The slots whose changes are noted, and those of them in which the follower is level.
    slots: SlotSet,
    level: SlotSet,
    /// The last poll. It has yet to be answered if there is a time, which is when it came.
    poll: FeedPoll,
    polled_at: Option<Duration>,
    /// Of the last page: its slots, those of them on which it asked for a lease, and its time.
    told: SlotSet,
    asked: SlotSet,
    told_at: Duration,
    /// The number of the last change that has been sent.
    sent: u64,
    /// Whether the next page has news besides its changes.
    is_due: bool,
}

/// How far a follower is.
pub struct Standing {
    pub level: SlotSet,
    /// Of its map.
    pub epoch: u64,
    pub wants_any: bool,
}

fn ended() -> Failure {
    Status::NotFound.because("the source has ended this session")
}

impl Follower {
    pub fn new(filter: &Arc<ChangeFilter>, now: Duration) -> Self {
        Self {
            offer: Offer::default(),
            changes: Changes::new(filter),
            session: None,
            complete: SlotSet::default(),
            leased: SlotSet::default(),
            lease_end: Duration::ZERO,
            renewed_at: now,
            heard_at: now,
            room: u64::MAX,
        }
    }

    pub fn set_offer(&mut self, offer: Offer, now: Duration) {
        if self.offer.backed.is_empty() {
            self.renewed_at = now;
        }
        self.session.take_if(|_| offer.drops != self.offer.drops);
        self.offer = offer;
        self.narrow(&self.offer.slots.clone());
        self.keep_lease_on(&self.offer.slots.clone());
    }

    /// Takes all other slots out of the session.
    fn narrow(&mut self, slots: &SlotSet) {
        let mut noted = self.offer.backed.clone();
        if let Some(session) = &mut self.session {
            (session.slots, session.level, session.is_due) =
                (session.slots.within(slots), session.level.within(slots), true);
            (self.complete, noted) = (self.complete.with(&session.level), noted.with(&session.slots));
        }
        self.complete = self.complete.within(&self.offer.backed);
        self.changes.retain(&noted);
    }

    pub fn keep_lease_on(&mut self, slots: &SlotSet) {
        self.leased = self.leased.within(slots);
        self.session.iter_mut().for_each(|session| session.asked = session.asked.within(slots));
        self.hurry();
    }

    /// Has the next page leave at once.
    pub fn hurry(&mut self) {
        self.session.iter_mut().for_each(|session| session.is_due = true);
    }

    /// For a source whose drives may hold writes that it has not noted.
    pub fn begin_anew(&mut self) {
        (self.session, self.complete) = (None, SlotSet::default());
    }

    /// The backed slots that may not be served for its sake.
    pub fn withheld(&self, now: Duration) -> SlotSet {
        let backed = &self.offer.backed;
        if now < self.lease_end {
            backed.without(&self.complete.within(&self.leased))
        } else {
            backed.clone()
        }
    }

    pub fn standing(&self, shard: &Shard) -> Option<Standing> {
        let session =
            self.session.as_ref().filter(|session| shard.mounts().as_ref() == Ok(&session.mounts))?;
        Some(Standing {
            level: session.level.clone(),
            epoch: session.poll.epoch,
            wants_any: !session.poll.wanted.is_empty(),
        })
    }

    /// Returns whether it has noted it.
    pub fn note(&mut self, number: u64, slot: Slot, change: impl FnOnce() -> Change) -> bool {
        let is_followed =
            !self.offer.drops && self.session.as_ref().is_some_and(|session| session.slots.contains(slot));
        let is_backed = self.offer.backed.contains(slot);
        if is_followed || is_backed {
            self.changes.add(number, change());
        }
        if is_followed && !is_backed && self.changes.memory > MOST_MEMORY {
            self.narrow(&self.offer.backed.clone());
        }
        is_followed
    }

    /// A poll that opens a session gets the number `next`. Returns the session's.
    pub fn on_poll(
        &mut self,
        poll: FeedPoll,
        (claimed, mounts): (&SlotSet, Mounts),
        next: u64,
        now: Duration,
    ) -> Result<u64, Failure> {
        self.heard_at = now;
        if poll.session == 0 {
            let [slots, level, told, asked] = Default::default();
            let (poll, mounts) = (FeedPoll::default(), mounts.clone());
            self.session = Some(Session {
                number: next,
                mounts,
                slots,
                level,
                poll,
                polled_at: None,
                told,
                asked,
                told_at: now,
                sent: 0,
                is_due: true,
            });
        }
        let is_it =
            |session: &&mut Session| [0, session.number].contains(&poll.session) && session.mounts == mounts;
        let session = self.session.as_mut().filter(is_it).ok_or_else(ended)?;
        if poll.session != 0 && !poll.is_stuck {
            (self.leased, self.lease_end) =
                (session.asked.within(&poll.wanted), session.told_at + HELD_LEASE);
            if self.leased.includes(&self.offer.backed.within(claimed)) {
                self.renewed_at = session.told_at;
            }
        }
        let (wanted, is_news) =
            (poll.wanted.clone(), poll.wanted != session.poll.wanted || !poll.level.is_empty());
        session.level =
            session.level.with(&SlotSet::from_iter(poll.level.iter().cloned()).within(&session.slots));
        (self.room, session.poll, session.polled_at) = (poll.room, poll, Some(now));
        let number = session.number;
        if is_news {
            self.narrow(&wanted);
        }
        Ok(number)
    }

    pub fn on_confirm(&mut self, confirm: &FeedConfirm) -> Result<(), Failure> {
        let session =
            self.session.as_mut().filter(|session| session.number == confirm.session).ok_or_else(ended)?;
        session.is_due |= confirm.ends_poll;
        confirm.changes.iter().for_each(|&number| self.changes.confirm(number));
        Ok(())
    }

    /// `None` while there is nothing to say.
    pub fn next_page(
        &mut self,
        number: u64,
        (epoch, claimed): (u64, &SlotSet),
        (shard, drives): (&Shard, &DriveMap),
        now: Duration,
    ) -> Result<Option<FeedPage>, Failure> {
        let session = self.session.as_ref().filter(|session| session.number == number).ok_or_else(ended)?;
        let has_changes = || {
            self.changes.after(session.sent).any(|(_, change)| session.slots.contains(change.sort_key.slot()))
        };
        let is_old = now >= session.polled_at.ok_or_else(ended)? + HEARTBEAT;
        if !(session.is_due || is_old || session.poll.list_from.is_some() || has_changes()) {
            return Ok(None);
        }
        // Taken, so that it stays ended after any failure.
        let mut session = self.session.take().expect("it was just seen");
        let entering = session.poll.wanted.within(&self.offer.slots).without(&session.told);
        session.slots = session.slots.with(&entering);
        // A slot that has left without a word may enter with the next page.
        session.is_due = !session.slots.includes(&session.told);
        let mut page = FeedPage {
            session: number,
            epoch,
            claimed: claimed.clone(),
            slots: session.slots.clone(),
            ..FeedPage::default()
        };
        if !entering.is_empty() {
            session.sent = 0;
            page.digests = match () {
                // Some keys are on two drives then.
                () if drives.is_resizing() => Vec::new(),
                () if self.offer.drops => vec![0; entering.len()],
                () => shard.digests(&entering)?,
            };
        }
        self.add_changes(&mut session, &mut page, shard, drives)?;
        if let Some(from) = session.poll.list_from {
            self.add_listing(SortKey(from), &mut page, shard, drives)?;
        }
        (shard.mounts()? == session.mounts).then_some(()).ok_or_else(ended)?;
        (session.told, session.asked) = (page.slots.clone(), page.slots.within(claimed));
        (session.told_at, session.polled_at) = (now, None);
        self.session = Some(session);
        Ok(Some(page))
    }

    /// Each with what its key holds now.
    fn add_changes(
        &self,
        session: &mut Session,
        page: &mut FeedPage,
        shard: &Shard,
        drives: &DriveMap,
    ) -> Result<(), Failure> {
        let mut bytes = 0;
        for (number, Change { sort_key, key, .. }) in self.changes.after(session.sent) {
            if bytes >= PART_BYTES {
                break;
            }
            session.sent = number;
            if session.slots.contains(sort_key.slot()) {
                let (_, drive) = shard.serving(drives.position_of_key(key))?;
                let entry = drive.index.with(*sort_key, key, |value| value.feed_entry());
                let entry = entry.unwrap_or_else(|| FeedEntry::absent(key.clone()));
                bytes += entry.encoded_len();
                page.changes.push((number, entry));
            }
        }
        Ok(())
    }

    fn add_listing(
        &self,
        from: SortKey,
        page: &mut FeedPage,
        shard: &Shard,
        drives: &DriveMap,
    ) -> Result<(), Failure> {
        let last = SortKey::last_of(page.slots.ranges().last().map_or(Slot(0), |run| Slot(*run.end())));
        page.listed_until = u64::MAX;
        if self.offer.drops || from > last {
            return Ok(());
        }
        let is_listed = |position, sort_key: SortKey, key: &[u8]| {
            page.slots.contains(sort_key.slot())
                && match self.offer.follower {
                    RESIZE => drives.is_leaving(key, position),
                    _ => !drives.is_resizing() || drives.position_of_key(key) == position,
                }
        };
        let ((entries, covered), mut bytes) =
            (shard.feed_entries(from..=last, LISTING_EFFORT, is_listed)?, 0);
        page.listed_until = if covered == last { u64::MAX } else { covered.0 };
        // Keys that share a sort key go together.
        for alike in entries.chunk_by(|one, other| one.0 == other.0) {
            if bytes >= PART_BYTES {
                page.listed_until = alike[0].0.0 - 1;
                break;
            }
            bytes += alike.iter().map(|(_, entry)| entry.encoded_len()).sum::<usize>();
            page.listing.extend(alike.iter().map(|(_, entry)| entry.clone()));
        }
        Ok(())
    }
}
