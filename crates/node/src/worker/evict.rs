//! Freeing space on one drive of a cache, by the worker that owns its journal.
//!
//! Invariants:
//! - An eviction is a journalled DELETE of one version, so its space is reused under the same rules.
//! - Some space is kept free ahead of need. PUTs that find none wait here, first come first served.
//! - A large PUT first claims the most that it can need, and claims never add up to more than the drive.
//!   It takes space only as its bytes arrive, so several could otherwise fill the drive with partial values.
//! - A claim evicts nothing.

use std::collections::{BTreeMap, VecDeque};

use super::context::Context;
use super::message::{Answer, Change, ChangeKind, Commit, Requester, SpaceRequest};
use super::times::{CONTENDED_STALL_LIMIT, STALL_LIMIT, TICK};
use nvmerail_device::{DriveId, PageCount};
use nvmerail_proto::text::Size;
use nvmerail_proto::wire::{Condition, Failure, Status};
use nvmerail_store::{Drive, Extents, Need, SortKey, Value, Victim, Victims};

/// One part in this many of a drive is kept free, up to the most.
const HEADROOM_PART: u64 = 16;
const MAX_HEADROOM: PageCount = PageCount::holding(2 << 30);
/// While transfers hold one part in this many, evicting more would only let them push the whole cache out.
const TRANSFER_PART: u64 = 4;
/// After this long, those transfers seem stuck, and no longer hold evictions up.
const STUCK_TRANSFER_TICKS: u128 = 4;
/// Smaller claims may pass one that does not fit yet, until it has waited this long.
const PASSING_TICKS: u128 = 2 * CONTENDED_STALL_LIMIT.as_millis() / TICK.as_millis();
/// Longer than a stalled client can last.
const GIVE_UP_TICKS: u128 = 2 * STALL_LIMIT.as_millis() / TICK.as_millis();
const EVICTIONS_IN_A_STEP: usize = 128;
const MAX_UNDER_WAY: usize = 4096;
/// The recency clock ticks with time, and also this often while writes fill the drive or its index once.
const TICKS_IN_A_FILL: u64 = 1024;

fn headroom(capacity: PageCount) -> PageCount {
    (capacity / HEADROOM_PART).min(MAX_HEADROOM)
}

/// With less free, a cache evicts until it has its headroom again. Evictions that go together share a flush.
pub fn least_free_pages(capacity: PageCount) -> PageCount {
    PageCount(headroom(capacity).0 * 3 / 4)
}

/// What one value may take with its headers. The rest lets small values be written beside it.
pub fn max_value_pages(drive: &Drive) -> PageCount {
    drive.capacity_pages() - headroom(drive.capacity_pages()) / 2
}

/// Fails if no eviction could free enough space for a value of this size.
pub fn check_size(drive: &Drive, size: usize) -> Result<(), Failure> {
    let usable = drive.capacity_pages() - headroom(drive.capacity_pages());
    let usable = usable - usable.min(drive.usage().pinned_pages);
    if Need::whole(size, 0).pages() <= usable {
        return Ok(());
    }
    Err(Status::Full.because(format!(
        "drive {} cannot make room for a value of {}: it caches {} with the headers, beside any pinned values; split the value, delete pinned ones, or use larger drives",
        drive.name,
        Size::of(size),
        Size(usable.bytes())
    )))
}

struct Waiter {
    requester: Requester,
    need: Need,
    is_claimed: bool,
}

pub struct Evictor {
    drive: DriveId,
    victims: Victims,
    /// The pages of each key and version whose eviction is not durable yet, and their sum.
    under_way: BTreeMap<(SortKey, u64), PageCount>,
    freeing: PageCount,
    /// Those with a claim come first, since the others may need what they hold.
    waiters: VecDeque<Waiter>,
    claims: VecDeque<(Requester, PageCount)>,
    /// For how long the first claim has waited.
    claim_ticks: u128,
    /// What was free when the first request last did not fit. Trying is costly on a fragmented drive.
    refused_at: Option<PageCount>,
    /// For how long the first request has waited with nothing being committed.
    stuck_ticks: u128,
    /// The values and pages that were stored since the clock last ticked.
    stored: (u64, PageCount),
    /// Spares an idle step the allocator's lock.
    is_due: bool,
}

impl Evictor {
    pub fn new(id: DriveId) -> Self {
        Self {
            drive: id,
            victims: Victims::default(),
            under_way: BTreeMap::new(),
            freeing: PageCount(0),
            waiters: VecDeque::new(),
            claims: VecDeque::new(),
            claim_ticks: 0,
            refused_at: None,
            stuck_ticks: 0,
            stored: Default::default(),
            is_due: true,
        }
    }

    pub fn enqueue(&mut self, requester: Requester, request: SpaceRequest) {
        match request {
            SpaceRequest::Claim { pages } => self.claims.push_back((requester, pages)),
            SpaceRequest::Space { need, is_claimed } => {
                let place = self.waiters.partition_point(|other| other.is_claimed || !is_claimed);
                self.waiters.insert(place, Waiter { requester, need, is_claimed });
                self.refused_at.take_if(|_| place == 0);
            }
        }
    }

    pub fn tick(&mut self) {
        self.stuck_ticks += u128::from(!self.waiters.is_empty() && self.under_way.is_empty());
        self.claim_ticks += u128::from(!self.claims.is_empty());
        (self.refused_at, self.is_due) = (None, true);
    }

    /// Space that counted as free all along has become usable.
    pub fn note_deallocated(&mut self) {
        self.refused_at = None;
    }

    /// Adds evictions to `commits`. Returns whether it did anything.
    pub fn advance(&mut self, commits: &mut VecDeque<Commit>, cx: &mut Context) -> bool {
        if !self.is_due && !self.has_waiters() {
            return false;
        }
        let (has_answered, before) = (self.answer_claims(cx) | self.answer_waiters(cx), commits.len());
        let drive = cx.drive(self.drive);
        drive.set_space_waiters(self.has_waiters());
        let goal = self.freeing + self.shortfall(drive);
        while self.freeing < goal
            && commits.len() < before + EVICTIONS_IN_A_STEP
            && self.under_way.len() < MAX_UNDER_WAY
            && (self.under_way.len() as u64) < drive.usage().keys - drive.usage().pinned_keys
            && let Some(victim) = self
                .victims
                .next(drive, |sort_key, value| self.under_way.contains_key(&(sort_key, value.version().0)))
        {
            commits.push_back(self.begin(victim));
        }
        self.is_due = commits.len() > before;
        has_answered || self.is_due
    }

    fn has_waiters(&self) -> bool {
        !self.waiters.is_empty() || !self.claims.is_empty()
    }

    fn answer_claims(&mut self, cx: &mut Context) -> bool {
        let waiting = self.claims.len();
        let mut next = 0;
        while let Some(&(_, pages)) =
            self.claims.get(next).filter(|_| next == 0 || self.claim_ticks < PASSING_TICKS)
        {
            if cx.drive(self.drive).try_claim(pages) {
                let (requester, _) = self.claims.remove(next).expect("it was just seen");
                cx.grant(requester, Ok(Extents::new()));
                self.claim_ticks = if next == 0 { 0 } else { self.claim_ticks };
            } else {
                next += 1;
            }
        }
        self.claims.len() < waiting
    }

    fn answer_waiters(&mut self, cx: &mut Context) -> bool {
        let waiting = self.waiters.len();
        while let Some(outcome) = self.space_for_the_first(cx.drive(self.drive)) {
            let Waiter { requester, .. } = self.waiters.pop_front().expect("there was a first");
            cx.grant(requester, outcome);
            (self.refused_at, self.stuck_ticks) = (None, 0);
        }
        self.waiters.len() < waiting
    }

    /// `None` if it must wait on.
    fn space_for_the_first(&mut self, drive: &Drive) -> Option<Result<Extents, Failure>> {
        let (need, free) = (self.waiters.front()?.need, Some(drive.free_pages()));
        if self.refused_at != free
            && let Ok(extents) = drive.space().allocate(need)
        {
            return Some(Ok(extents));
        }
        self.refused_at = free;
        (self.stuck_ticks >= GIVE_UP_TICKS).then(|| {
            Err(Status::Full.because(format!(
                "drive {} cannot make room: transfers that do not end hold its space; try again, or use larger drives",
                drive.name
            )))
        })
    }

    /// The pages to evict, beyond those that are under way.
    fn shortfall(&self, drive: &Drive) -> PageCount {
        let (free, in_transfer) = (drive.free_pages(), drive.pages_in_transfer());
        let (capacity, headroom) = (drive.capacity_pages(), headroom(drive.capacity_pages()));
        let first = self.waiters.front();
        let may_wait =
            self.stuck_ticks < STUCK_TRANSFER_TICKS && !first.is_some_and(|first| first.is_claimed);
        let goal = match first.map(|first| first.need.pages()) {
            _ if in_transfer >= capacity / TRANSFER_PART && may_wait => PageCount(0),
            // It must wait for those transfers, however much is evicted.
            Some(pages) if pages + in_transfer > capacity => PageCount(0),
            // There is enough, but in holes too small for a record.
            Some(pages) if pages <= free && self.under_way.is_empty() => free + pages,
            Some(pages) => pages + headroom,
            None if free + self.freeing >= least_free_pages(capacity) => PageCount(0),
            None => headroom,
        };
        goal - goal.min(free + self.freeing)
    }

    pub fn evict_any_but(
        &mut self,
        drive: &Drive,
        is_spared: impl Fn(SortKey, &Value) -> bool,
    ) -> Option<Commit> {
        self.victims.next(drive, is_spared).map(|victim| self.begin(victim))
    }

    fn begin(&mut self, Victim { sort_key, key, version, pages }: Victim) -> Commit {
        if self.under_way.insert((sort_key, version.0), pages).is_none() {
            self.freeing += pages;
        }
        let change = Change::delete(self.drive, sort_key, &key, Condition::IfVersion(version));
        Commit { requester: None, change }
    }

    /// For each commit of a durable batch, before the index changes.
    pub fn note_committed(&mut self, drive: &Drive, commit: &Commit, answer: &Answer) {
        (self.refused_at, self.stuck_ticks, self.is_due) = (None, 0, true);
        if let (None, Condition::IfVersion(version)) = (&commit.requester, commit.change.condition) {
            self.freeing -= self.under_way.remove(&(commit.change.sort_key, version.0)).unwrap_or_default();
            assert!(!self.under_way.is_empty() || self.freeing == PageCount(0), "an eviction was lost");
            if answer.status == Status::Ok {
                drive.note_evicted(answer.size);
            }
        } else if let (Some(value), ChangeKind::Write(_)) = (commit.change.entry.value(), commit.change.kind)
        {
            let (values, pages) = (self.stored.0 + 1, self.stored.1 + value.pages());
            self.stored = (values, pages);
            if values * TICKS_IN_A_FILL >= drive.layout().max_keys
                || pages.0 * TICKS_IN_A_FILL >= drive.capacity_pages().0
            {
                drive.clock.tick();
                self.stored = Default::default();
            }
        }
    }

    /// Answers everyone once the drive has failed.
    pub fn abandon(&mut self, why: &str, cx: &mut Context) {
        cx.drive(self.drive).set_space_waiters(false);
        let claimants = self.claims.drain(..).map(|(requester, _)| requester);
        for requester in self.waiters.drain(..).map(|waiter| waiter.requester).chain(claimants) {
            cx.grant(requester, Err(Status::Unavailable.because(why)));
        }
    }
}
