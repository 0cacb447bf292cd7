//! Making room on one drive of a cache, by the worker that owns its journal.
//!
//! An eviction is a DELETE of one version, journalled like any other, so space is reused under the
//! same rules. Some room is kept free ahead of need. PUTs that find none wait here, first come first served.

use std::collections::{BTreeMap, VecDeque};

use super::context::Context;
use super::message::{Answer, Change, Commit, Requester, Wish};
use super::times::{STALL_LIMIT, TICK};
use crate::device::DriveId;
use crate::limits::PAGE;
use crate::placement::KeyHash;
use crate::store::{Drive, Entry, Value, Victim, Victims};
use crate::text::Size;
use crate::wire::{Condition, Failure, Status};

/// One part in this many of a drive is kept free, up to the most.
const HEADROOM_PART: u64 = 16;
const MOST_HEADROOM: u64 = (2 << 30) / PAGE as u64;
/// While transfers hold one part in this many, evicting more would only let them push the whole cache out.
const TRANSFER_PART: u64 = 4;
/// After this long, those transfers seem stuck, and no longer hold evictions up.
const PATIENT_TICKS: u128 = 4;
/// Longer than a stalled client can last.
const HOPELESS_TICKS: u128 = 2 * STALL_LIMIT.as_millis() / TICK.as_millis();
const EVICTIONS_IN_A_STEP: usize = 128;
const MOST_UNDER_WAY: usize = 4096;
/// Besides going with the time, the clock ticks this often while writes fill the drive or its index once.
const TICKS_IN_A_FILL: u64 = 1024;

pub struct Evictor {
    drive: DriveId,
    /// In pages, as are all amounts here.
    capacity: u64,
    headroom: u64,
    victims: Victims,
    /// The pages of each version whose eviction is not durable yet, and their sum.
    under_way: BTreeMap<u64, u64>,
    freeing: u64,
    wishes: VecDeque<(Requester, Wish)>,
    /// What was free when the first wish last did not fit. Trying is costly on a fragmented drive.
    refused_at: Option<u64>,
    /// For how long the first wish has waited with nothing being committed.
    stuck_ticks: u128,
    /// The values and pages that were stored since the clock last ticked.
    stored: (u64, u64),
    /// Spares an idle step the allocator's lock.
    is_due: bool,
}

impl Evictor {
    pub fn new(id: DriveId, drive: &Drive) -> Self {
        let capacity = drive.layout().data_bytes() / PAGE as u64;
        drive.clock.tick();
        Self {
            drive: id,
            capacity,
            headroom: (capacity / HEADROOM_PART).min(MOST_HEADROOM),
            victims: Victims::default(),
            under_way: BTreeMap::new(),
            freeing: 0,
            wishes: VecDeque::new(),
            refused_at: None,
            stuck_ticks: 0,
            stored: (0, 0),
            is_due: true,
        }
    }

    pub fn enqueue(&mut self, requester: Requester, wish: Wish) {
        self.wishes.push_back((requester, wish));
    }

    pub fn tick(&mut self, drive: &Drive) {
        drive.clock.tick();
        self.stuck_ticks += u128::from(!self.wishes.is_empty() && self.under_way.is_empty());
        (self.refused_at, self.is_due) = (None, true);
    }

    /// Space that counted as free all along has become usable.
    pub fn note_deallocated(&mut self) {
        self.refused_at = None;
    }

    /// Adds evictions to `commits`. Returns whether it did anything.
    pub fn advance(&mut self, commits: &mut VecDeque<Commit>, cx: &mut Context) -> bool {
        if !self.is_due && self.wishes.is_empty() {
            return false;
        }
        let (has_answered, before) = (self.answer_wishes(cx), commits.len());
        let drive = cx.drive(self.drive);
        drive.set_crowded(!self.wishes.is_empty());
        let goal = self.freeing + self.shortfall(drive);
        while self.freeing < goal
            && commits.len() < before + EVICTIONS_IN_A_STEP
            && self.under_way.len() < MOST_UNDER_WAY
            && (self.under_way.len() as u64) < drive.usage().keys
            && let Some(victim) =
                self.victims.next(&drive.index, |_, value| self.under_way.contains_key(&value.version().0))
        {
            commits.push_back(self.begin(victim));
        }
        self.is_due = commits.len() > before;
        has_answered || self.is_due
    }

    fn answer_wishes(&mut self, cx: &mut Context) -> bool {
        let waiting = self.wishes.len();
        while let Some(room) = self.room_for_the_first(cx.drive(self.drive)) {
            let (requester, _) = self.wishes.pop_front().expect("there was a first");
            cx.grant(requester, room);
            (self.refused_at, self.stuck_ticks) = (None, 0);
        }
        self.wishes.len() < waiting
    }

    /// `None` if it must wait on.
    fn room_for_the_first(&mut self, drive: &Drive) -> Option<Result<Value, Failure>> {
        let ((_, wish), usable) = (self.wishes.front()?, self.capacity - self.headroom);
        let full = |why: String| {
            let (name, size) = (&drive.name, Size::of(wish.size));
            Some(Err(
                Status::Full.because(format!("drive {name} cannot make room for a value of {size}: {why}"))
            ))
        };
        if wish.pages() > usable {
            return full(format!(
                "it caches {} with the headers; split the value, or use larger drives",
                Size(usable * PAGE as u64)
            ));
        }
        let free = Some(drive.free_pages());
        if self.refused_at != free
            && let Ok(value) = drive.try_reserve(&wish.key, wish.size)
        {
            return Some(Ok(value));
        }
        self.refused_at = free;
        match self.stuck_ticks < HOPELESS_TICKS {
            true => None,
            false => {
                full("transfers that do not end hold its space; try again, or use larger drives".to_owned())
            }
        }
    }

    /// The pages to evict, beyond those that are under way.
    fn shortfall(&self, drive: &Drive) -> u64 {
        let free = drive.free_pages();
        let in_transfer = self.capacity.saturating_sub(free + drive.usage().pages);
        let goal = match self.wishes.front().map(|(_, wish)| wish.pages()) {
            _ if in_transfer >= self.capacity / TRANSFER_PART && self.stuck_ticks < PATIENT_TICKS => 0,
            // It must wait for those transfers, however much is evicted.
            Some(pages) if pages + in_transfer > self.capacity => 0,
            // There is enough, but in holes too small for a record.
            Some(pages) if pages <= free && self.under_way.is_empty() => free + pages,
            Some(pages) => pages + self.headroom,
            // Evictions that go together share a flush.
            None if free + self.freeing >= self.headroom * 3 / 4 => 0,
            None => self.headroom,
        };
        goal.saturating_sub(free + self.freeing)
    }

    pub fn evict_any_but(
        &mut self,
        drive: &Drive,
        is_spared: impl Fn(KeyHash, &Value) -> bool,
    ) -> Option<Commit> {
        self.victims.next(&drive.index, is_spared).map(|victim| self.begin(victim))
    }

    fn begin(&mut self, Victim { hash, key, version, pages }: Victim) -> Commit {
        if self.under_way.insert(version.0, pages).is_none() {
            self.freeing += pages;
        }
        let condition = Condition::IfVersion(version);
        Commit {
            requester: None,
            change: Change { drive: self.drive, hash, condition, entry: Entry::Delete(key) },
        }
    }

    /// For each commit of a durable batch, before the index changes.
    pub fn note_concluded(&mut self, drive: &Drive, commit: &Commit, answer: &Answer) {
        (self.refused_at, self.stuck_ticks, self.is_due) = (None, 0, true);
        if let (None, Condition::IfVersion(version)) = (&commit.requester, commit.change.condition) {
            self.freeing -= self.under_way.remove(&version.0).unwrap_or(0);
            if answer.status == Status::Ok {
                drive.note_evicted(answer.size);
            }
        } else if let Some(value) = commit.change.entry.value() {
            let (values, pages) = (self.stored.0 + 1, self.stored.1 + value.pages());
            self.stored = (values, pages);
            if values * TICKS_IN_A_FILL >= drive.layout().max_keys || pages * TICKS_IN_A_FILL >= self.capacity
            {
                drive.clock.tick();
                self.stored = (0, 0);
            }
        }
    }

    /// Answers everyone once the drive has failed.
    pub fn abandon(&mut self, why: &str, cx: &mut Context) {
        cx.drive(self.drive).set_crowded(false);
        for (requester, _) in self.wishes.drain(..) {
            cx.grant(requester, Err(Status::Unavailable.because(why)));
        }
    }
}
