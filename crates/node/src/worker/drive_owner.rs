//! All that writes one drive's metadata or frees its space, on the one worker that owns its journal.
//!
//! Invariants:
//! - One flush is in flight at a time, and the journal, the checkpoint and repairs share it. So no
//!   flush that succeeds can hide another's failure.
//! - No checkpoint ends during a repair write, since that would free the page for new contents.
//! - A failed flush or metadata write fails the drive, unless only its file system is full.

use std::time::Instant;

use super::checkpoint::Checkpointer;
use super::commit::Committer;
use super::context::Context;
use super::deallocate::Deallocator;
use super::evict::Evictor;
use super::message::{Requester, SpaceRequest};
use super::metadata_scrub::MetadataScrubber;
use super::queues::{Done, Tag};
use super::scrub::Scrubber;
use super::space_queue::SpaceQueue;
use crate::config::{DeallocateConfig, ScrubPace};
use nvmerail_device::{Command, DriveId, IoError};
use nvmerail_proto::config::WhenFull;
use nvmerail_proto::limits::PAGE;
use nvmerail_store::{BATCH_PAGES, Journal};

/// What an owner keeps of the arena: two each for the journal and the checkpoint, and one for repairs.
pub const BUFFERS: usize = 5;

/// The settings for what an owner does besides committing.
#[derive(Clone, Copy)]
pub struct BackgroundConfig {
    pub scrub: ScrubPace,
    pub deallocate: DeallocateConfig,
}

pub struct DriveOwner {
    pub drive: DriveId,
    journal: Journal,
    pub committer: Committer,
    checkpointer: Checkpointer,
    pub metadata: MetadataScrubber,
    pub scrubber: Scrubber,
    deallocator: Deallocator,
    /// Only a store uses it.
    space_queue: SpaceQueue,
    /// Only a cache has one.
    evictor: Option<Evictor>,
    /// Metadata that found its file system full is written again at each tick.
    is_retry_due: bool,
}

impl DriveOwner {
    /// Hands the journal back if the arena is too full.
    pub fn new(
        id: DriveId,
        journal: Journal,
        config: BackgroundConfig,
        cx: &Context,
    ) -> Result<Self, Journal> {
        let drive = cx.drive(id);
        let bufs: [_; BUFFERS] = std::array::from_fn(|_| cx.memory.arena.take(BATCH_PAGES * PAGE));
        let [Some(a), Some(b), Some(c), Some(d), Some(for_repairs)] = bufs else { return Err(journal) };
        Ok(Self {
            drive: id,
            journal,
            committer: Committer::new(id, [a, b]),
            checkpointer: Checkpointer::new(id, [c, d]),
            metadata: MetadataScrubber::new(id, drive, for_repairs),
            scrubber: Scrubber::new(id, config.scrub),
            deallocator: Deallocator::new(id, config.deallocate.rate),
            space_queue: SpaceQueue::new(id),
            evictor: (cx.shard_state.when_full == WhenFull::Evict).then(|| Evictor::new(id)),
            is_retry_due: false,
        })
    }

    pub fn tick(&mut self, now: Instant, cx: &Context) {
        self.scrubber.tick(now, cx.drive(self.drive), &self.journal, &mut self.metadata);
        cx.drive(self.drive).clock.tick();
        self.evictor.iter_mut().for_each(Evictor::tick);
        self.space_queue.tick();
        self.deallocator.tick(cx);
        self.is_retry_due = true;
    }

    pub fn request_space(&mut self, requester: Requester, request: SpaceRequest) {
        match (&mut self.evictor, request) {
            (Some(evictor), _) => evictor.enqueue(requester, request),
            (None, SpaceRequest::Space { need, .. }) => self.space_queue.enqueue(requester, need),
            (None, SpaceRequest::Claim { .. }) => unreachable!("only a cache has claims"),
        }
    }

    /// Returns whether it did anything. The drive must not have failed.
    pub fn advance(&mut self, cx: &mut Context) -> bool {
        let Self { journal, committer, checkpointer, metadata, evictor, .. } = self;
        if committer.is_idle() {
            checkpointer.begin_if_due(journal, cx);
        }
        let mut busy = self.scrubber.advance(journal, metadata, cx);
        busy |= !metadata.is_writing() && checkpointer.advance(journal, cx);
        busy |= evictor.as_mut().is_some_and(|evictor| evictor.advance(&mut committer.waiting, cx));
        busy |= self.space_queue.advance(cx);
        busy |= self.deallocator.advance(cx);
        if committer.is_idle() && committer.start_batch(journal, evictor.as_mut(), cx) {
            if committer.is_idle() {
                self.finish_batch(cx);
            }
            return true;
        }
        if self.lacks_space() {
            if std::mem::take(&mut self.is_retry_due) {
                self.committer.mirror.retry(cx);
                self.checkpointer.mirror.retry(cx);
            }
            busy |= self.committer.refuse_for_lack_of_space(cx);
        }
        let needs_flush =
            self.committer.needs_flush(self.checkpointer.needs_flush() || self.metadata.needs_flush());
        if needs_flush {
            cx.submit(self.drive, Tag::Flush, Command::Flush);
            self.committer.flush_sent();
            self.checkpointer.flush_sent();
            self.metadata.flush_sent();
        }
        busy || needs_flush
    }

    fn lacks_space(&self) -> bool {
        self.committer.mirror.lacks_space() || self.checkpointer.mirror.lacks_space()
    }

    pub fn on_io(&mut self, Done { tag, buf, result, .. }: Done, cx: &mut Context) {
        let drive = cx.drive(self.drive);
        let lacks_space = tag != Tag::Flush && result.is_err_and(IoError::is_no_space);
        if lacks_space && !self.lacks_space() {
            tracing::warn!(drive = drive.name, "{}", drive.no_space_below().text);
        }
        let may_fail = lacks_space
            || matches!(tag, Tag::Scrub(_) | Tag::Deallocate)
            || (tag == Tag::Metadata && !self.metadata.is_writing());
        if let (Err(error), false) = (result, may_fail) {
            let what = if tag == Tag::Flush { "a flush" } else { "a write of its metadata" };
            drive.fail(format!("{what} failed: {error}"));
        }
        match tag {
            _ if drive.has_failed() => {}
            Tag::Scrub(lane) => self.scrubber.on_read(lane, buf, result, cx),
            Tag::Deallocate => {
                self.deallocator.on_io(result, cx);
                self.space_queue.note_deallocated();
                self.evictor.iter_mut().for_each(Evictor::note_deallocated);
            }
            Tag::Metadata => self.metadata.on_io(buf, result, cx),
            Tag::Journal(copy) => self.committer.mirror.on_written(copy, buf, lacks_space, cx),
            Tag::Checkpoint(copy) => self.checkpointer.mirror.on_written(copy, buf, lacks_space, cx),
            Tag::Flush => {
                self.committer.flush_done();
                self.journal.note_durable();
                drive.note_durable(&self.journal);
                self.checkpointer.flush_done();
                self.metadata.flush_done();
                self.finish_batch(cx);
            }
            Tag::Request(..) => unreachable!("a request gets its own completions"),
        }
    }

    fn finish_batch(&mut self, cx: &mut Context) {
        let mut checkpoint = self.checkpointer.writer();
        checkpoint.iter_mut().for_each(|writer| writer.note_batch(&self.journal));
        self.committer.finish_batch(self.evictor.as_mut(), checkpoint.as_deref(), cx);
    }

    /// Answers everyone once the drive has failed.
    pub fn abandon(&mut self, why: &str, cx: &mut Context) {
        self.committer.abandon(why, cx);
        self.evictor.iter_mut().for_each(|evictor| evictor.abandon(why, cx));
        self.space_queue.abandon(why, cx);
    }
}
