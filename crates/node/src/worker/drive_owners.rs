//! The drives whose metadata this worker writes, and the changes to that set while it runs.

use std::collections::VecDeque;
use std::sync::mpsc::Sender;
use std::time::Instant;

use super::context::Context;
use super::drive_owner::{BackgroundConfig, DriveOwner};
use super::message::{Amendment, Change, Commit, Message, Requester, SpaceRequest};
use super::put::Committing;
use super::queues::Done;
use super::scrub::Scrubber;
use nvmerail_device::DriveId;
use nvmerail_proto::limits::MAX_RECORD;
use nvmerail_proto::wire::Timestamp;
use nvmerail_store::Journal;

/// Scrubs that are behind take at most one part in this many of the arena ahead of the requests.
const SCRUB_PART: usize = 8;

pub struct DriveOwners {
    owners: Vec<DriveOwner>,
    /// Replacements that wait for the memory of their owners, each with whom to tell.
    arriving: Vec<(DriveId, Journal, Sender<()>)>,
    /// The changes that came in the last step, each with its deadline.
    unordered: VecDeque<(Requester, Change, Option<Timestamp>)>,
    background: BackgroundConfig,
    /// While a scrub may be overdue, the owner whose turn it is to take memory ahead of the requests.
    scrub_turn: Option<usize>,
}

impl DriveOwners {
    pub fn new(background: BackgroundConfig) -> Self {
        Self {
            owners: Vec::new(),
            arriving: Vec::new(),
            unordered: VecDeque::new(),
            background,
            scrub_turn: None,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.owners.is_empty() && self.arriving.is_empty()
    }

    /// Hands the journal back if the arena is too full for its buffers.
    pub fn adopt(&mut self, id: DriveId, journal: Journal, cx: &Context) -> Result<(), Journal> {
        assert!(self.find(id).is_none(), "a drive has one owner");
        self.owners.push(DriveOwner::new(id, journal, self.background, cx)?);
        Ok(())
    }

    pub fn adopt_soon(&mut self, id: DriveId, journal: Journal, on_adopted: Sender<()>) {
        self.arriving.push((id, journal, on_adopted));
    }

    /// Call it before requests get their turn at the arena.
    pub fn adopt_arrivals(&mut self, cx: &Context) {
        let Some((id, journal, on_adopted)) = self.arriving.pop() else { return };
        match self.adopt(id, journal, cx) {
            Ok(()) => _ = on_adopted.send(()),
            Err(journal) => self.arriving.push((id, journal, on_adopted)),
        }
    }

    /// `None` once the drive has failed.
    fn find(&mut self, drive: DriveId) -> Option<&mut DriveOwner> {
        self.owners.iter_mut().find(|owner| owner.drive == drive)
    }

    pub fn receive(&mut self, requester: Requester, change: Change, deadline: Option<Timestamp>) {
        self.unordered.push_back((requester, change, deadline));
    }

    /// Fixes the order of the changes that have come, and sends back those that are late. Call it
    /// before a step reads its messages. Returns whether there were any.
    ///
    /// The step's time was read after they had all come, however long the thread has stood still
    /// since. So whatever is ordered before a change had begun before that change's deadline.
    pub fn order_changes(&mut self, cx: &mut Context) -> bool {
        let any = !self.unordered.is_empty();
        while let Some((requester, change, deadline)) = self.unordered.pop_front() {
            if deadline.is_some_and(|deadline| cx.clock() >= deadline) {
                cx.post(requester.worker, Message::Returned(requester.index, Committing::Late(change)));
            } else {
                self.commit(Commit { requester: Some(requester), change }, cx);
            }
        }
        any
    }

    fn commit(&mut self, commit: Commit, cx: &mut Context) {
        let drive = commit.change.drive;
        match (self.find(drive), cx.drive(drive).check_available()) {
            (Some(owner), _) => owner.committer.waiting.push_back(commit),
            (None, Err(failure)) => cx.decide(commit.requester, failure),
            (None, Ok(())) => unreachable!("only a drive's owner is given its commits"),
        }
    }

    pub fn request_space(
        &mut self,
        id: DriveId,
        requester: Requester,
        request: SpaceRequest,
        cx: &mut Context,
    ) {
        match (self.find(id), cx.drive(id).check_available()) {
            (Some(owner), _) => owner.request_space(requester, request),
            (None, Err(failure)) => cx.grant(requester, Err(failure)),
            (None, Ok(())) => unreachable!("only a drive's owner is asked for space"),
        }
    }

    pub fn amend(&mut self, drive: DriveId, amendment: Amendment, cx: &Context) {
        if let Some(owner) = self.find(drive) {
            owner.metadata.amend(amendment, cx.drive(drive));
        }
    }

    pub fn on_io(&mut self, done: Done, cx: &mut Context) {
        if let Some(owner) = self.find(done.drive) {
            owner.on_io(done, cx);
        }
    }

    /// Returns whether it did anything.
    pub fn advance(&mut self, cx: &mut Context) -> bool {
        let mut busy = false;
        self.owners.retain_mut(|owner| match cx.drive(owner.drive).check_available() {
            Ok(()) => {
                busy |= owner.advance(cx);
                true
            }
            Err(failure) => {
                owner.abandon(&failure.text, cx);
                busy = true;
                false
            }
        });
        busy
    }

    pub fn tick(&mut self, now: Instant, cx: &Context) {
        self.owners.iter_mut().for_each(|owner| owner.tick(now, cx));
        self.scrub_turn.get_or_insert(0);
    }

    /// Call it before requests get their turn at the arena. The scrubs take one buffer at a time between
    /// them, so even the smallest arena has one left. While one is behind, they may take a share of it.
    #[inline]
    pub fn serve_overdue_scrubs(&mut self, cx: &mut Context) {
        let Some(turn) = self.scrub_turn else { return };
        let scrubbers = || self.owners.iter().map(|owner| &owner.scrubber);
        let share = match scrubbers().any(Scrubber::is_behind) {
            true => cx.memory.arena.region().size() / SCRUB_PART,
            false => 0,
        };
        if scrubbers().map(Scrubber::claimed).sum::<usize>() > share.saturating_sub(MAX_RECORD) {
            return;
        }
        let count = self.owners.len();
        let mut places = (turn..turn + count).map(|place| place % count);
        self.scrub_turn = places.find(|&place| self.owners[place].scrubber.is_overdue()).map(|place| {
            let scrubber = &mut self.owners[place].scrubber;
            scrubber.claim_memory(cx);
            place + usize::from(scrubber.is_reading())
        });
    }
}
