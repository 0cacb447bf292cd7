//! Group commit of one drive's journal. Its order decides races between writes.
//!
//! ```text
//! flush (the data) -> write the batch to both copies -> flush -> change the index -> answer
//! ```
//! Under load the flush that ends one batch is also the first flush of the next.
//!
//! Invariants:
//! - An entry joins a batch only after a flush that began after its value was written.
//! - The index changes, and a write is answered, only once its whole batch is durable.
//! - When a cache's index is full, the eviction that frees an entry is part of the same batch.
//! - So is the deletion of an expired key that a write finds.

use std::collections::VecDeque;
use std::sync::Arc;

use hashbrown::HashTable;

use super::context::Context;
use super::evict::Evictor;
use super::feed::Feed;
use super::message::{Answer, Change, ChangeKind, Commit};
use super::mirror::Mirror;
use super::queues::Tag;
use nvmerail_device::DriveId;
use nvmerail_proto::config::WhenFull;
use nvmerail_proto::wire::{Condition, Failure, Status};
use nvmerail_store::{CheckpointWriter, Drive, Entry, Journal, SortKey, Usage, Value};
use nvmerail_sys::memory::Buf;

/// A commit with its answer, which is sent only once the whole batch is durable: even a refusal
/// may depend on an earlier entry of the batch.
struct Validated {
    commit: Commit,
    answer: Answer,
}

impl Validated {
    fn is_accepted(&self) -> bool {
        self.answer.status == Status::Ok
    }
}

enum Verdict {
    /// With the entry that takes the place of the change's own.
    Decided(Answer, Option<Entry>),
    IndexFull(Failure),
    /// Its key has expired, and is deleted first.
    Expired,
    NextBatch,
}

/// What the changes of one batch are judged by.
struct Limits {
    /// The bytes of entries that the journal takes.
    journal: usize,
    /// The RAM that the keys may grow to.
    memory: u64,
    is_cache: bool,
    now: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum CommitState {
    Idle,
    Writing,
    /// With how many of `waiting` the flush covers.
    Flushing(usize),
}

pub struct Committer {
    drive: DriveId,
    pub mirror: Mirror,
    state: CommitState,
    pub waiting: VecDeque<Commit>,
    /// How many of `waiting` have their data durable.
    covered: usize,
    batch: Vec<Validated>,
    /// For each key that the batch changes, the place in it of the last change.
    latest: HashTable<usize>,
    entries: Vec<u8>,
    /// Whether the last try at a batch found the journal full.
    is_stalled: bool,
}

impl Committer {
    pub fn new(drive: DriveId, bufs: [Buf; 2]) -> Self {
        Self {
            drive,
            mirror: Mirror::new(drive, Tag::Journal, bufs),
            state: CommitState::Idle,
            waiting: VecDeque::new(),
            covered: 0,
            batch: Vec::new(),
            latest: HashTable::new(),
            entries: Vec::new(),
            is_stalled: false,
        }
    }

    /// Whether neither a batch nor a flush is in flight.
    pub fn is_idle(&self) -> bool {
        self.state == CommitState::Idle
    }

    /// Whether to flush now. A flush that `others_want` waits until the journal's own writes are done.
    pub fn needs_flush(&self, others_want: bool) -> bool {
        match self.state {
            CommitState::Idle => self.covered < self.waiting.len() || others_want,
            CommitState::Writing => self.mirror.is_idle(),
            CommitState::Flushing(_) => false,
        }
    }

    pub fn flush_sent(&mut self) {
        assert!(self.needs_flush(true), "a flush overlaps another, or the batch that it should cover");
        self.state = CommitState::Flushing(self.waiting.len());
    }

    pub fn flush_done(&mut self) {
        let CommitState::Flushing(covered) = self.state else { unreachable!("no flush was in flight") };
        (self.state, self.covered) = (CommitState::Idle, covered);
    }

    /// Answers all whom a full file system holds up, and returns whether there were any. Reads go on.
    pub fn refuse_for_lack_of_space(&mut self, cx: &mut Context) -> bool {
        let is_journal_full = self.is_idle() && self.covered > 0;
        let in_batch = self.batch.iter().map(|validated| &validated.commit);
        if !(self.mirror.lacks_space() || is_journal_full)
            || in_batch.chain(&self.waiting).all(|commit| commit.requester.is_none())
        {
            return false;
        }
        let Failure { status, text } = cx.drive(self.drive).no_space_below();
        for validated in &mut self.batch {
            // It stays in the batch, and so happens before any later write or not at all.
            let status = if validated.is_accepted() { Status::OutcomeUnknown } else { status };
            if let Some(requester) = validated.commit.requester.take() {
                // With a condition and no requester it would count as an eviction.
                validated.commit.change.condition = Condition::Always;
                cx.decide(Some(requester), status.because(&text));
            }
        }
        for commit in std::mem::take(&mut self.waiting) {
            if commit.requester.is_none() {
                self.waiting.push_back(commit);
                continue;
            }
            commit.change.abandon(&cx.shard_state.shard);
            cx.decide(commit.requester, status.because(&text));
        }
        self.covered = 0;
        true
    }

    /// `false` if nothing is ready, or if the journal is full until the checkpoint ends. A batch of
    /// nothing but refusals needs no write, and leaves the committer idle.
    pub fn start_batch(
        &mut self,
        journal: &mut Journal,
        mut evictor: Option<&mut Evictor>,
        cx: &mut Context,
    ) -> bool {
        assert!(self.is_idle() && self.batch.is_empty(), "one batch is in flight at a time");
        let has_no_data = |commit: &Commit| commit.change.entry.value().is_none_or(|value| value.size() == 0);
        while self.waiting.get(self.covered).is_some_and(has_no_data) {
            self.covered += 1;
        }
        if self.covered == 0 {
            return false;
        }
        let shard_state = Arc::clone(&cx.shard_state);
        let drive = shard_state.shard.drive(self.drive);
        let limits = Limits {
            journal: journal.free_bytes(drive),
            memory: shard_state
                .shard
                .index_limit(drive.superblock.position)
                .saturating_sub(drive.space().memory()),
            is_cache: shard_state.when_full == WhenFull::Evict,
            now: shard_state.wall_clock.now_ms(),
        };
        let mut usage = drive.usage();
        while self.covered > 0 {
            let change = &self.waiting[0].change;
            let (answer, entry) = match (self.validate(drive, change, &mut usage, &limits), &mut evictor) {
                (Verdict::Decided(answer, entry), _) => (answer, entry),
                (Verdict::NextBatch, _) => break,
                (Verdict::Expired, _) => {
                    let change = Change::expiry(self.drive, change.sort_key, change.entry.key());
                    self.waiting.push_front(Commit { requester: None, change });
                    self.covered += 1;
                    continue;
                }
                (Verdict::IndexFull(failure), Some(evictor)) => {
                    match self.put_an_eviction_first(drive, evictor) {
                        true => continue,
                        // Its keys can be evicted once it is durable.
                        false if !self.batch.is_empty() => break,
                        false => (failure.into(), None),
                    }
                }
                (Verdict::IndexFull(failure), None) => (failure.into(), None),
            };
            let mut commit = self.waiting.pop_front().expect("`covered` counts waiting commits");
            entry.into_iter().for_each(|entry| commit.change.entry = entry);
            self.covered -= 1;
            let validated = Validated { answer, commit };
            if validated.is_accepted() {
                self.accept(&validated.commit.change);
            }
            self.batch.push(validated);
        }
        let was_stalled = std::mem::replace(&mut self.is_stalled, self.batch.is_empty());
        if self.is_stalled {
            if !was_stalled {
                drive.note_journal_stall();
            }
            return false;
        }
        if !self.entries.is_empty() {
            let (first, pages) = journal.append(drive, &self.entries, self.mirror.pages());
            self.mirror.write(drive.layout().journal(), first, pages, cx);
            self.state = CommitState::Writing;
        }
        true
    }

    /// Frees an entry of a cache's index for the first waiting commit, within the same batch.
    fn put_an_eviction_first(&mut self, drive: &Drive, evictor: &mut Evictor) -> bool {
        let Self { latest, batch, waiting, .. } = self;
        let is_changing = |sort_key: SortKey, value: &Value| {
            value.key() == waiting[0].change.entry.key()
                || latest
                    .find(sort_key.table_hash(), |&at| batch[at].commit.change.entry.key() == value.key())
                    .is_some()
        };
        let Some(eviction) = evictor.evict_any_but(drive, is_changing) else { return false };
        waiting.push_front(eviction);
        self.covered += 1;
        true
    }

    /// Decides a change against the index as the batch so far will leave it.
    fn validate(&self, drive: &Drive, change: &Change, usage: &mut Usage, limits: &Limits) -> Verdict {
        let (key, &Limits { memory, now, .. }) = (change.entry.key(), limits);
        let mut decide = |old: Option<&Value>| {
            let resolved = change.resolve(old, now);
            let entry = resolved.as_ref().unwrap_or(&change.entry);
            let after = usage.replacing(Usage::of(old), Usage::of(entry.value()));
            let refuse = |answer| Verdict::Decided(answer, None);
            let is_own = !change.is_a_copy;
            if self.entries.len() + entry.encoded_len() > limits.journal {
                Verdict::NextBatch
            } else if is_own
                && change.kind != ChangeKind::Expiry
                && old.is_some_and(|old| old.has_expired(|| now))
            {
                Verdict::Expired
            } else if old.is_none() && entry.value().is_none() {
                refuse(Answer::about(Status::NotFound, None))
            } else if !change.holds_for(old, now) {
                refuse(Answer::about(Status::ConditionFailed, old))
            } else if let Some(what) = after.pinned_excess(usage, drive.layout(), memory)
                && is_own
                && limits.is_cache
                && !old.zip(entry.value()).is_some_and(|(old, new)| old.version() == new.version())
            {
                refuse(too_many_pins(drive, what).into())
            } else if !after.fits(drive.layout()) {
                Verdict::IndexFull(index_full(drive, after))
            } else if after.memory > memory.max(usage.memory) {
                Verdict::IndexFull(out_of_memory(drive))
            } else {
                *usage = after;
                Verdict::Decided(Answer::about(Status::Ok, entry.value().or(old)), resolved)
            }
        };
        let entry_at = |at: usize| &self.batch[at].commit.change.entry;
        match self.latest.find(change.sort_key.table_hash(), |&at| entry_at(at).key() == key) {
            Some(&at) => decide(entry_at(at).value()),
            None => drive
                .index
                .with(change.sort_key, key, |old| decide(Some(&old)))
                .unwrap_or_else(|| decide(None)),
        }
    }

    /// Notes a change that is about to join the batch.
    fn accept(&mut self, change: &Change) {
        change.entry.encode(&mut self.entries);
        let change_at = |&at: &usize| &self.batch[at].commit.change;
        let same_key = |at: &usize| change_at(at).entry.key() == change.entry.key();
        self.latest
            .entry(change.sort_key.table_hash(), same_key, |at| change_at(at).sort_key.table_hash())
            .insert(self.batch.len());
    }

    /// The batch is durable: the index changes, and only then is anyone answered.
    pub fn finish_batch(
        &mut self,
        mut evictor: Option<&mut Evictor>,
        checkpoint: Option<&CheckpointWriter>,
        cx: &mut Context,
    ) {
        assert!(self.is_idle() && self.mirror.is_idle(), "a batch is answered only once it is durable");
        let (drive, drives) = (cx.drive(self.drive), &cx.routing.drives);
        let changing = (!self.batch.is_empty()).then(|| drive.index_changes().write());
        let mut apply_all = |mut feed: Option<&mut Feed>| {
            for validated @ Validated { commit, answer } in &self.batch {
                evictor.iter_mut().for_each(|evictor| evictor.note_committed(drive, commit, answer));
                let Change { sort_key, entry, kind, .. } = &commit.change;
                if validated.is_accepted() {
                    feed.iter_mut().for_each(|feed| feed.note(*sort_key, entry, drive, drives));
                    drive.apply(*sort_key, entry, checkpoint);
                    if *kind == ChangeKind::Expiry {
                        drive.note_expired();
                    }
                } else {
                    entry.value().into_iter().for_each(|value| drive.discard_value(value));
                }
            }
        };
        if cx.routing.is_feeding() {
            cx.shard_state.with_feed(|feed| apply_all(Some(feed)))
        } else {
            apply_all(None)
        }
        drop(changing);
        self.batch.drain(..).for_each(|Validated { commit, answer }| cx.decide(commit.requester, answer));
        self.latest.clear();
        self.entries.clear();
    }

    /// Answers everyone once the drive has failed. No space is freed: the batch may be on the drive.
    pub fn abandon(&mut self, why: &str, cx: &mut Context) {
        let written = self.batch.drain(..).map(|validated| (validated.is_accepted(), validated.commit));
        for (may_be_durable, commit) in written.chain(self.waiting.drain(..).map(|commit| (false, commit))) {
            let status = if may_be_durable { Status::OutcomeUnknown } else { Status::Unavailable };
            cx.decide(commit.requester, status.because(why));
        }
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

fn too_many_pins(drive: &Drive, what: &str) -> Failure {
    Status::Full.because(format!(
        "pinned values may take a quarter of the {what} of drive {}, and this one would exceed that; delete some, or store it unpinned",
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
