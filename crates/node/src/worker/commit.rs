//! Group commit of one drive's journal, by the one worker that owns it. Its order decides races.
//!
//! ```text
//! flush (the data) -> write the batch to both copies -> flush -> change the index -> answer
//! ```
//! Under load the flush that ends one batch is also the first flush of the next.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Instant;

use hashbrown::HashTable;

use super::checkpoint::Checkpointer;
use super::context::Context;
use super::deallocate::Deallocator;
use super::evict::Evictor;
use super::mend::Mender;
use super::message::{Answer, Change, Commit, Message, Requester, Wish};
use super::mirror::Mirror;
use super::queues::{Done, Tag};
use super::scrub::Scrubber;
use super::space_queue::SpaceQueue;
use crate::config::{DeallocateConfig, ScrubPace};
use nvmerail_device::{Command, DriveId, IoError};
use nvmerail_proto::config::WhenFull;
use nvmerail_proto::limits::PAGE;
use nvmerail_proto::placement::KeyHash;
use nvmerail_proto::wire::{Condition, Failure, Status};
use nvmerail_store::{BATCH_PAGES, Drive, Journal, Superblock, Usage, Value};
use nvmerail_sys::memory::Arena;

/// What a committer keeps of the arena: two each for the journal and the checkpoint, and one to mend.
pub const BUFFERS: usize = 5;

/// The settings for what a journal's owner does besides committing.
#[derive(Clone, Copy)]
pub struct Upkeep {
    pub scrub: ScrubPace,
    pub deallocate: DeallocateConfig,
    pub when_full: WhenFull,
}

/// A commit with its verdict, which it gets only once the whole batch is durable: even a refusal
/// may rest on an earlier entry of the batch.
struct Judged {
    commit: Commit,
    answer: Answer,
}

impl Judged {
    fn is_accepted(&self) -> bool {
        self.answer.status == Status::Ok
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Idle,
    Writing,
    /// With how many of `waiting` the flush covers.
    Flushing(usize),
}

pub struct Committer {
    drive: DriveId,
    journal: Journal,
    mirror: Mirror,
    checkpointer: Checkpointer,
    scrubber: Scrubber,
    deallocator: Deallocator,
    /// Only a store uses it.
    space_queue: SpaceQueue,
    /// Only a cache has one.
    evictor: Option<Evictor>,
    phase: Phase,
    waiting: VecDeque<Commit>,
    /// How many of `waiting` have their data durable.
    covered: usize,
    batch: Vec<Judged>,
    /// For each key that the batch changes, the place in it of the last change.
    latest: HashTable<usize>,
    entries: Vec<u8>,
    /// Metadata that found its file system full is written again at each tick.
    is_retry_due: bool,
}

impl Committer {
    /// Hands the journal back if the arena has no room.
    pub fn new(
        id: DriveId,
        drive: &Drive,
        journal: Journal,
        Upkeep { scrub, deallocate, when_full }: Upkeep,
        arena: &Arena,
    ) -> Result<Self, Journal> {
        let bufs: [_; BUFFERS] = std::array::from_fn(|_| arena.take(BATCH_PAGES * PAGE));
        let [Some(a), Some(b), Some(c), Some(d), Some(for_mending)] = bufs else { return Err(journal) };
        Ok(Self {
            drive: id,
            journal,
            mirror: Mirror::new(id, Tag::Journal, [a, b]),
            checkpointer: Checkpointer::new(id, [c, d]),
            scrubber: Scrubber::new(id, scrub, Mender::new(id, drive, for_mending)),
            deallocator: Deallocator::new(id, deallocate.rate),
            space_queue: SpaceQueue::new(id),
            evictor: (when_full == WhenFull::Evict).then(|| Evictor::new(id, drive)),
            phase: Phase::Idle,
            waiting: VecDeque::new(),
            covered: 0,
            batch: Vec::new(),
            latest: HashTable::new(),
            entries: Vec::new(),
            is_retry_due: false,
        })
    }

    pub fn tick(&mut self, now: Instant, cx: &Context) {
        self.scrubber.tick(now, cx.drive(self.drive), &self.journal);
        self.evictor.iter_mut().for_each(|evictor| evictor.tick(cx.drive(self.drive)));
        self.space_queue.tick();
        self.deallocator.tick(cx);
        self.is_retry_due = true;
    }

    pub fn wish(&mut self, requester: Requester, wish: Wish) {
        match (&mut self.evictor, wish) {
            (Some(evictor), _) => evictor.enqueue(requester, wish),
            (None, Wish::Space { need, .. }) => self.space_queue.enqueue(requester, need),
            (None, Wish::Claim { .. }) => unreachable!("only a cache has claims"),
        }
    }

    pub fn amend(&mut self, newest: &Superblock, on_amended: Sender<()>) {
        self.scrubber.mender.amend(newest, on_amended);
    }

    pub fn drive(&self) -> DriveId {
        self.drive
    }

    pub fn enqueue(&mut self, commit: Commit) {
        self.waiting.push_back(commit);
    }

    /// Returns whether it did anything. The drive must not have failed.
    pub fn advance(&mut self, cx: &mut Context) -> bool {
        if self.phase == Phase::Idle {
            self.checkpointer.begin_if_due(&mut self.journal, cx);
        }
        let mut busy = self.scrubber.advance(&mut self.journal, cx);
        busy |= !self.scrubber.mender.is_writing() && self.checkpointer.advance(&mut self.journal, cx);
        busy |= self.evictor.as_mut().is_some_and(|evictor| evictor.advance(&mut self.waiting, cx));
        busy |= self.space_queue.advance(cx);
        busy |= self.deallocator.advance(cx);
        let is_flush_wanted = self.checkpointer.needs_flush() || self.scrubber.mender.needs_flush();
        if self.phase == Phase::Idle && self.start_batch(cx) {
            return true;
        }
        busy |= self.lacks_room() && self.wait_for_room(cx);
        match self.phase {
            Phase::Idle if self.covered < self.waiting.len() || is_flush_wanted => self.flush(cx),
            Phase::Writing if self.mirror.is_idle() => self.flush(cx),
            _ => return busy,
        }
        true
    }

    fn lacks_room(&self) -> bool {
        self.mirror.lacks_room() || self.checkpointer.mirror.lacks_room()
    }

    /// Answers all whom a full file system holds up, and returns whether there were any. Reads go on.
    fn wait_for_room(&mut self, cx: &mut Context) -> bool {
        if std::mem::take(&mut self.is_retry_due) {
            self.mirror.retry(cx);
            self.checkpointer.mirror.retry(cx);
        }
        let is_journal_full = self.phase == Phase::Idle && self.covered > 0;
        let in_hand = self.batch.iter().map(|judged| &judged.commit);
        if !(self.mirror.lacks_room() || is_journal_full)
            || in_hand.chain(&self.waiting).all(|commit| commit.requester.is_none())
        {
            return false;
        }
        let Failure { status, text } = cx.drive(self.drive).no_room_below();
        for judged in &mut self.batch {
            // It stays in the batch, and so happens before any later write or not at all.
            let status = if judged.is_accepted() { Status::OutcomeUnknown } else { status };
            if let Some(requester) = judged.commit.requester.take() {
                // With a condition and no requester it would count as an eviction.
                judged.commit.change.condition = Condition::Always;
                answer(Some(requester), status.because(&text).into(), cx);
            }
        }
        for commit in std::mem::take(&mut self.waiting) {
            if commit.requester.is_none() {
                self.waiting.push_back(commit);
                continue;
            }
            commit.change.abandon(cx.drive(self.drive));
            answer(commit.requester, status.because(&text).into(), cx);
        }
        self.covered = 0;
        true
    }

    fn flush(&mut self, cx: &mut Context) {
        cx.submit(self.drive, Tag::Flush, Command::Flush);
        self.checkpointer.flush_sent();
        self.scrubber.mender.flush_sent();
        self.phase = Phase::Flushing(self.waiting.len());
    }

    /// `false` if nothing is ready, or if the journal is full until the checkpoint ends.
    fn start_batch(&mut self, cx: &mut Context) -> bool {
        let has_no_data = |commit: &Commit| commit.change.entry.value().is_none_or(|value| value.size() == 0);
        while self.waiting.get(self.covered).is_some_and(has_no_data) {
            self.covered += 1;
        }
        if self.covered == 0 {
            return false;
        }
        let shared = Arc::clone(&cx.shared);
        let drive = shared.shard.drive(self.drive);
        let (room, mut usage) = (self.journal.room(drive), drive.usage());
        let memory =
            shared.shard.index_limit(drive.superblock.position).saturating_sub(drive.space().memory());
        while self.covered > 0 && self.entries.len() + self.waiting[0].change.entry.encoded_len() <= room {
            let answer = self.judge(drive, &self.waiting[0].change, &mut usage, memory);
            if answer.status == Status::Full && self.evictor.is_some() {
                if self.put_an_eviction_first(drive) {
                    continue;
                } else if !self.batch.is_empty() {
                    // Its keys can be evicted once it is durable.
                    break;
                }
            }
            let commit = self.waiting.pop_front().expect("`covered` counts waiting commits");
            self.covered -= 1;
            let judged = Judged { answer, commit };
            if judged.is_accepted() {
                self.accept(&judged.commit.change);
            }
            self.batch.push(judged);
        }
        if self.batch.is_empty() {
            return false;
        }
        if self.entries.is_empty() {
            self.conclude(cx);
        } else {
            let (first, pages) = self.journal.append(drive, &self.entries, self.mirror.pages());
            self.mirror.write(drive.layout().journal(), first, pages, cx);
            self.phase = Phase::Writing;
        }
        true
    }

    /// Makes room in a cache's index for the first waiting commit, within the same batch.
    fn put_an_eviction_first(&mut self, drive: &Drive) -> bool {
        let Self { evictor: Some(evictor), latest, batch, waiting, .. } = self else { return false };
        let is_changing = |hash: KeyHash, value: &Value| {
            value.key() == waiting[0].change.entry.key()
                || latest
                    .find(hash.0, |&index| batch[index].commit.change.entry.key() == value.key())
                    .is_some()
        };
        let Some(eviction) = evictor.evict_any_but(drive, is_changing) else { return false };
        waiting.push_front(eviction);
        self.covered += 1;
        true
    }

    /// Decides a change against the index as the batch so far will leave it. The keys may grow to `memory` of RAM.
    fn judge(&self, drive: &Drive, change: &Change, usage: &mut Usage, memory: u64) -> Answer {
        let (key, new) = (change.entry.key(), change.entry.value());
        let mut decide = |old: Option<&Value>| {
            let after = usage.replacing(Usage::of(old), Usage::of(new));
            if old.is_none() && new.is_none() {
                Answer::about(Status::NotFound, None)
            } else if !change.condition.holds_for(old.map(Value::version)) {
                Answer::about(Status::ConditionFailed, old)
            } else if !after.fits(drive.layout()) {
                index_full(drive, after).into()
            } else if after.memory > memory.max(usage.memory) {
                out_of_memory(drive).into()
            } else {
                *usage = after;
                Answer::about(Status::Ok, new.or(old))
            }
        };
        let entry_at = |index: usize| &self.batch[index].commit.change.entry;
        match self.latest.find(change.hash.0, |&index| entry_at(index).key() == key) {
            Some(&index) => decide(entry_at(index).value()),
            None => {
                drive.index.with(change.hash, key, |old| decide(Some(old))).unwrap_or_else(|| decide(None))
            }
        }
    }

    /// Notes a change that is about to join the batch.
    fn accept(&mut self, change: &Change) {
        change.entry.encode(&mut self.entries);
        let change_at = |&index: &usize| &self.batch[index].commit.change;
        let same_key = |index: &usize| change_at(index).entry.key() == change.entry.key();
        self.latest.entry(change.hash.0, same_key, |index| change_at(index).hash.0).insert(self.batch.len());
    }

    pub fn on_io(&mut self, Done { tag, buf, result, .. }: Done, cx: &mut Context) {
        let lacks_room = tag != Tag::Flush && result.is_err_and(IoError::is_no_room);
        if lacks_room && !self.lacks_room() {
            let drive = cx.drive(self.drive);
            tracing::warn!(drive = drive.name, "{}", drive.no_room_below().text);
        }
        let may_fail = lacks_room
            || matches!(tag, Tag::Scrub | Tag::Deallocate)
            || (tag == Tag::Mend && !self.scrubber.mender.is_writing());
        if let (Err(error), false) = (result, may_fail) {
            let what = if tag == Tag::Flush { "a flush" } else { "a write of its metadata" };
            cx.drive(self.drive).fail(format!("{what} failed: {error}"));
        }
        match (tag, self.phase) {
            _ if cx.drive(self.drive).has_failed() => {}
            (Tag::Scrub, _) => self.scrubber.on_read(buf, result, cx.drive(self.drive)),
            (Tag::Deallocate, _) => {
                self.deallocator.on_io(result, cx);
                self.space_queue.note_deallocated();
                self.evictor.iter_mut().for_each(Evictor::note_deallocated);
            }
            (Tag::Mend, _) => self.scrubber.mender.on_io(buf, result, cx),
            (Tag::Journal(copy), _) => self.mirror.on_written(copy, buf, lacks_room, cx),
            (Tag::Checkpoint(copy), _) => self.checkpointer.mirror.on_written(copy, buf, lacks_room, cx),
            (Tag::Flush, Phase::Flushing(covered)) => {
                (self.phase, self.covered) = (Phase::Idle, covered);
                self.journal.note_durable();
                self.checkpointer.flush_done();
                self.scrubber.mender.flush_done();
                self.conclude(cx);
            }
            _ => unreachable!("a completion that the committer did not ask for"),
        }
    }

    /// The batch is durable: the index changes, and only then is anyone answered.
    fn conclude(&mut self, cx: &mut Context) {
        if let Some(writer) = self.checkpointer.writer() {
            let stored = self.batch.iter().filter_map(|judged| judged.commit.change.entry.value());
            writer.note_batch(&self.journal, stored.map(Value::version));
        }
        for judged in self.batch.drain(..) {
            let (is_accepted, drive) = (judged.is_accepted(), cx.drive(self.drive));
            self.evictor
                .iter_mut()
                .for_each(|evictor| evictor.note_concluded(drive, &judged.commit, &judged.answer));
            let Commit { requester, change } = judged.commit;
            if is_accepted {
                drive.apply(change.hash, change.entry)
            } else {
                change.abandon(drive)
            }
            answer(requester, judged.answer, cx);
        }
        self.latest.clear();
        self.entries.clear();
    }

    /// Answers everyone once the drive has failed. No space is freed: the batch may be on the drive.
    pub fn abandon(&mut self, why: &str, cx: &mut Context) {
        let written = self.batch.drain(..).map(|judged| (judged.is_accepted(), judged.commit));
        for (may_be_durable, commit) in written.chain(self.waiting.drain(..).map(|commit| (false, commit))) {
            let status = if may_be_durable { Status::OutcomeUnknown } else { Status::Unavailable };
            answer(commit.requester, status.because(why).into(), cx);
        }
        self.evictor.iter_mut().for_each(|evictor| evictor.abandon(why, cx));
        self.space_queue.abandon(why, cx);
    }
}

pub fn answer(requester: Option<Requester>, verdict: Answer, cx: &mut Context) {
    if let Some(Requester { worker, slot }) = requester {
        cx.post(worker, Message::Verdict(slot, verdict));
    }
}

fn index_full(drive: &Drive, wanted: Usage) -> Failure {
    let max_keys = drive.layout().max_keys;
    let limit = if wanted.keys > max_keys {
        format!("all of its {max_keys} keys are taken")
    } else {
        format!("long keys have used up the room for its {max_keys} keys")
    };
    Status::Full.because(format!(
        "drive {} is full: {limit}; delete some, or format with a higher `max_keys`",
        drive.name
    ))
}

fn out_of_memory(drive: &Drive) -> Failure {
    Status::Full.because(format!(
        "the keys of drive {} have used up their share of the node's memory budget; delete some, or give \
         the node more memory (see `memory.budget`)",
        drive.name
    ))
}
