//! The source's side of a move: telling one learner which keys of a batch of slots it has to copy.
//!
//! A session first gives every key that the slots hold, and then each that has changed since the session opened.
//!
//! Invariants:
//! - A drive's owner notes a change after it is in the index, and before it is answered. A page takes a key out of the
//!   changes before it looks the key up. So a learner that has applied every page lacks only what is still noted.
//! - A request with the last page's ticket says that all pages are durable at the learner, unless that page was of the
//!   scan. So an empty page stands between the scan and the changes.
//! - The learner is level once it asks while the slots are paused, no write to them is in flight, and nothing is noted.
//! - A drive that fails may hold a write that was never noted, so a session ends with any of its mounts.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::routing::{Batch, Routing};
use nvmerail_proto::slots::{Slot, SlotSet};
use nvmerail_proto::wire::{Failure, FeedEntry, FeedPage, FeedRequest, Phase, Status};
use nvmerail_store::{Attributes, Mounts, Scan, Shard, SortKey, Value};

/// What a key costs a learner at least, as if it had so many bytes.
pub const LEAST_COST: usize = 16 << 10;
/// A learner copies this much in a few milliseconds, so the slots may pause for it.
const SMALL_BACKLOG: usize = 4 << 20;
/// The slots pause in any case once the learner has had this many times its first backlog, and the least. Writers are
/// then faster than it is.
const CATCH_UP_FACTOR: usize = 4;
const LEAST_CATCH_UP: usize = 256 << 20;
/// With more keys noted, the session ends.
const MOST_NOTED_BYTES: usize = 16 << 20;
/// A page ends once it has this many bytes, stands for this many, or has taken this many steps of the scan.
const PAGE_BYTES: usize = 64 << 10;
const PAGE_COST: usize = 256 << 20;
const PAGE_STEPS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Open,
    /// No write to the slots is in flight any more.
    Paused,
    Level,
    /// By the map of this epoch.
    Swapped(u64),
    /// The learner serves them.
    Done,
}

pub struct Offer {
    pub batch: Batch,
    pub stage: Stage,
    /// When the learner last asked for a page.
    pub heard_at: Instant,
    /// When it was last found to be reading values, and whether it has read any since.
    copied_at: Instant,
    has_copied: bool,
    /// Whether a cache drops the values instead.
    pub drops: bool,
    mounts: Mounts,
    session: Option<Session>,
}

struct Session {
    ticket: u64,
    /// `None` once it is over.
    scan: Option<Scan>,
    /// Each with its cost.
    noted: BTreeMap<Box<[u8]>, usize>,
    noted_bytes: usize,
    noted_cost: usize,
    /// The cost of the page that the learner is working on.
    page_cost: usize,
    /// What it may still be given before the slots pause in any case.
    allowance: usize,
}

#[derive(Default)]
pub struct Feed {
    pub offer: Option<Offer>,
    /// The moves whose learners have asked in vain, oldest first.
    pub wanted: Vec<u64>,
    last_ticket: u64,
}

impl Offer {
    /// Every worker must be watching the batch.
    pub fn new(batch: Batch, drops: bool, mounts: Mounts, now: Instant) -> Self {
        Self {
            batch,
            stage: Stage::Open,
            heard_at: now,
            copied_at: now,
            has_copied: false,
            drops,
            mounts,
            session: None,
        }
    }

    /// How long the learner has asked for nothing.
    pub fn silence(&mut self, now: Instant) -> Duration {
        if std::mem::take(&mut self.has_copied) {
            self.copied_at = now;
        }
        now.saturating_duration_since(self.heard_at.max(self.copied_at))
    }

    pub fn is_valid_on(&self, shard: &Shard) -> bool {
        shard.mounts().is_ok_and(|mounts| mounts == self.mounts)
    }

    /// What the learner has yet to copy, if the slots should pause now.
    pub fn last_backlog(&self) -> Option<usize> {
        let session = self.session.as_ref().filter(|session| session.scan.is_none())?;
        Some(session.noted_cost + session.page_cost)
            .filter(|&cost| cost <= SMALL_BACKLOG || session.allowance == 0)
    }
}

fn entry_of(key: &[u8], value: Option<&Value>) -> FeedEntry {
    let Attributes { expires_at, is_pinned, whole_size } = value.map(Value::attributes).unwrap_or_default();
    let (version, size) = (value.map(Value::version), value.map_or(0, Value::size));
    FeedEntry { key: key.into(), version, size, expires_at, is_pinned, whole_size }
}

/// A page that is being filled.
#[derive(Default)]
struct Entries {
    all: Vec<FeedEntry>,
    bytes: usize,
    cost: usize,
}

impl Entries {
    fn push(&mut self, entry: FeedEntry) {
        (self.bytes, self.cost) = (self.bytes + entry.encoded_len(), self.cost + entry.size.max(LEAST_COST));
        self.all.push(entry);
    }

    fn has_room(&self) -> bool {
        self.bytes < PAGE_BYTES && self.cost < PAGE_COST
    }
}

impl Session {
    fn scan_on(&mut self, shard: &Shard, routing: &Routing, entries: &mut Entries) {
        let Some(scan) = &mut self.scan else { return };
        for _ in 0..PAGE_STEPS {
            if entries.has_room() {
                scan.step(shard, |position, value| {
                    if routing.is_watched(SortKey::of(value.key()).slot(), value.key(), position) {
                        entries.push(entry_of(value.key(), Some(value)));
                    }
                });
            }
        }
    }

    fn take_noted(&mut self, shard: &Shard, routing: &Routing, entries: &mut Entries) -> Result<(), Failure> {
        while entries.has_room()
            && let Some((key, cost)) = self.noted.pop_first()
        {
            (self.noted_bytes, self.noted_cost) = (self.noted_bytes - key.len(), self.noted_cost - cost);
            let (_, drive) = shard.serving(routing.drives.position_of_key(&key))?;
            let found = drive.index.with(SortKey::of(&key), &key, |value| entry_of(&key, Some(&value)));
            entries.push(found.unwrap_or_else(|| entry_of(&key, None)));
        }
        self.allowance = self.allowance.saturating_sub(entries.cost);
        Ok(())
    }
}

impl Feed {
    /// For a change to a key that is [watched](Routing::is_watched).
    pub fn note(&mut self, key: &[u8], size: usize) {
        let Some(offer) = self.offer.as_mut().filter(|offer| !offer.drops) else { return };
        let Some(session) = &mut offer.session else { return };
        let cost = size.max(LEAST_COST);
        match session.noted.insert(key.into(), cost) {
            Some(earlier) => session.noted_cost -= earlier,
            None => session.noted_bytes += key.len(),
        }
        session.noted_cost += cost;
        offer.session.take_if(|session| session.noted_bytes > MOST_NOTED_BYTES);
    }

    pub fn note_copy(&mut self, slot: Slot) {
        self.offer.iter_mut().for_each(|offer| offer.has_copied |= offer.batch.slots.contains(&slot.0));
    }

    pub fn next_page(
        &mut self,
        request: FeedRequest,
        (shard, routing): (&Shard, &Routing),
        now: Instant,
    ) -> Result<FeedPage, Failure> {
        let (move_id, ticket) = (request.move_id.get(), request.ticket.get());
        let Some(offer) = self.offer.as_mut().filter(|offer| offer.batch.move_id == move_id) else {
            if !self.wanted.contains(&move_id) {
                self.wanted.push(move_id);
            }
            return Err(Status::NotFound.because("the source has not offered this move yet"));
        };
        let ended = || Status::NotFound.because("the source has ended this session");
        let (slots, mut entries) = (offer.batch.slots.clone(), Entries::default());
        offer.heard_at = now;
        let phase = match offer.stage {
            Stage::Level | Stage::Swapped(_) | Stage::Done if ticket != self.last_ticket => {
                return Err(ended());
            }
            Stage::Swapped(epoch) if request.epoch.get() < epoch => Phase::Swapped,
            Stage::Swapped(_) | Stage::Done => {
                offer.stage = Stage::Done;
                Phase::Done
            }
            Stage::Level => Phase::Paused,
            _ if !offer.is_valid_on(shard) => return Err(ended()),
            _ if ticket == 0 => {
                let scan = (!offer.drops).then(|| Scan::new(shard, SlotSet::of(slots.clone())));
                let (noted, allowance) = (BTreeMap::new(), LEAST_CATCH_UP);
                // The learner has yet to drop its leftovers, which must not happen during a pause.
                let page_cost = SMALL_BACKLOG + 1;
                offer.session = Some(Session {
                    ticket,
                    scan,
                    noted,
                    noted_bytes: 0,
                    noted_cost: 0,
                    page_cost,
                    allowance,
                });
                offer.stage = Stage::Open;
                Phase::Opened
            }
            stage => {
                // Taken, so that it stays ended after any failure.
                let mut session =
                    offer.session.take_if(|session| session.ticket == ticket).ok_or_else(ended)?;
                let was_scanning = session.scan.is_some();
                let phase = if session.scan.take_if(|scan| scan.is_over()).is_some() {
                    session.allowance = LEAST_CATCH_UP.max(CATCH_UP_FACTOR * session.noted_cost);
                    Phase::CatchingUp
                } else if was_scanning {
                    session.scan_on(shard, routing, &mut entries);
                    Phase::Scanning
                } else {
                    session.take_noted(shard, routing, &mut entries)?;
                    if stage == Stage::Paused { Phase::Paused } else { Phase::CatchingUp }
                };
                // A drive that failed during the scan has been passed over.
                offer.is_valid_on(shard).then_some(()).ok_or_else(ended)?;
                if phase == Phase::Paused && entries.all.is_empty() {
                    offer.stage = Stage::Level;
                }
                // The learner may still be at the scan's pages, which it takes at its limited rate.
                session.page_cost = if was_scanning { SMALL_BACKLOG + 1 } else { entries.cost };
                offer.session = Some(session);
                phase
            }
        };
        self.last_ticket += 1;
        offer.session.iter_mut().for_each(|session| session.ticket = self.last_ticket);
        Ok(FeedPage { ticket: self.last_ticket, phase, slots, entries: entries.all })
    }
}
