//! The drives whose metadata this worker writes, and the changes to that set while it runs.

use std::collections::VecDeque;
use std::sync::mpsc::Sender;
use std::time::Instant;

use super::commit::{Committer, Upkeep, answer};
use super::context::Context;
use super::message::{Change, Commit, Message, Requester, Wish};
use super::queues::Done;
use nvmerail_device::DriveId;
use nvmerail_proto::wire::Timestamp;
use nvmerail_store::{Drive, Journal, Superblock};
use nvmerail_sys::memory::Arena;

pub struct Owned {
    committers: Vec<Committer>,
    /// Replacements that wait for the memory of their committers, each with whom to tell.
    arriving: Vec<(DriveId, Journal, Sender<()>)>,
    /// The changes that came in the last step, each with its deadline.
    unordered: VecDeque<(Requester, Change, Option<Timestamp>)>,
    upkeep: Upkeep,
}

impl Owned {
    pub fn new(upkeep: Upkeep) -> Self {
        Self { committers: Vec::new(), arriving: Vec::new(), unordered: VecDeque::new(), upkeep }
    }

    pub fn is_empty(&self) -> bool {
        self.committers.is_empty() && self.arriving.is_empty()
    }

    /// Hands the journal back if the arena has no room for its buffers.
    pub fn adopt(
        &mut self,
        id: DriveId,
        drive: &Drive,
        journal: Journal,
        arena: &Arena,
    ) -> Result<(), Journal> {
        self.committers.push(Committer::new(id, drive, journal, self.upkeep, arena)?);
        Ok(())
    }

    pub fn adopt_soon(&mut self, id: DriveId, journal: Journal, on_adopted: Sender<()>) {
        self.arriving.push((id, journal, on_adopted));
    }

    /// Call it before requests get their turn at the arena.
    pub fn adopt_arrivals(&mut self, cx: &Context) {
        let Some((id, journal, on_adopted)) = self.arriving.pop() else { return };
        match self.adopt(id, cx.drive(id), journal, &cx.arena) {
            Ok(()) => _ = on_adopted.send(()),
            Err(journal) => self.arriving.push((id, journal, on_adopted)),
        }
    }

    /// `None` once the drive has failed.
    fn find(&mut self, drive: DriveId) -> Option<&mut Committer> {
        self.committers.iter_mut().find(|committer| committer.drive() == drive)
    }

    pub fn receive(&mut self, requester: Requester, change: Change, deadline: Option<Timestamp>) {
        self.unordered.push_back((requester, change, deadline));
    }

    /// Fixes the order of the changes that have come, and sends back those that are late. Call it
    /// before a step reads its mail. Returns whether there were any.
    ///
    /// The step's time was read after they had all come, however long the thread has stood still
    /// since. So whatever is ordered before a change had begun before that change's deadline.
    pub fn order_changes(&mut self, cx: &mut Context) -> bool {
        let any = !self.unordered.is_empty();
        while let Some((requester, change, deadline)) = self.unordered.pop_front() {
            if deadline.is_some_and(|deadline| cx.clock() >= deadline) {
                cx.post(requester.worker, Message::Late(requester.slot, change));
            } else {
                self.commit(Commit { requester: Some(requester), change }, cx);
            }
        }
        any
    }

    fn commit(&mut self, commit: Commit, cx: &mut Context) {
        let drive = commit.change.drive;
        match (self.find(drive), cx.drive(drive).check_available()) {
            (Some(committer), _) => committer.enqueue(commit),
            (None, Err(failure)) => answer(commit.requester, failure.into(), cx),
            (None, Ok(())) => unreachable!("only a drive's owner is given its commits"),
        }
    }

    pub fn wish(&mut self, drive: DriveId, requester: Requester, wish: Wish, cx: &mut Context) {
        match (self.find(drive), cx.drive(drive).check_available()) {
            (Some(committer), _) => committer.wish(requester, wish),
            (None, Err(failure)) => cx.grant(requester, Err(failure)),
            (None, Ok(())) => unreachable!("only a drive's owner is asked for room"),
        }
    }

    pub fn amend(&mut self, drive: DriveId, newest: &Superblock, on_amended: Sender<()>) {
        if let Some(committer) = self.find(drive) {
            committer.amend(newest, on_amended);
        }
    }

    pub fn on_io(&mut self, done: Done, cx: &mut Context) {
        if let Some(committer) = self.find(done.drive) {
            committer.on_io(done, cx);
        }
    }

    /// Returns whether it did anything.
    pub fn advance(&mut self, cx: &mut Context) -> bool {
        let mut busy = false;
        self.committers.retain_mut(|committer| match cx.drive(committer.drive()).check_available() {
            Ok(()) => {
                busy |= committer.advance(cx);
                true
            }
            Err(failure) => {
                committer.abandon(&failure.text, cx);
                busy = true;
                false
            }
        });
        busy
    }

    pub fn tick(&mut self, now: Instant, cx: &Context) {
        self.committers.iter_mut().for_each(|committer| committer.tick(now, cx));
    }
}
