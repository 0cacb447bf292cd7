//! Carrying a checkpoint to its drive: the body, a flush, the head, a flush.
//!
//! It shares the journal's flushes. With one flush at a time, no success can hide another's failure.

use std::sync::Arc;

use super::context::Context;
use super::mirror::Mirror;
use super::queues::Tag;
use nvmerail_device::DriveId;
use nvmerail_store::{CheckpointWriter, Journal};
use nvmerail_sys::memory::Buf;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Writing,
    NeedsFlush,
    Flushing,
    Durable,
}

struct Running {
    writer: CheckpointWriter,
    is_at_head: bool,
    stage: Stage,
}

pub struct Checkpointer {
    drive: DriveId,
    pub mirror: Mirror,
    running: Option<Running>,
}

impl Checkpointer {
    pub fn new(drive: DriveId, bufs: [Buf; 2]) -> Self {
        Self { drive, mirror: Mirror::new(drive, Tag::Checkpoint, bufs), running: None }
    }

    /// Call it only between batches.
    pub fn begin_if_due(&mut self, journal: &mut Journal, cx: &Context) {
        let drive = cx.drive(self.drive);
        if self.running.is_none() && journal.wants_checkpoint(drive) {
            let writer = CheckpointWriter::begin(drive, journal);
            self.running = Some(Running { writer, is_at_head: false, stage: Stage::Writing });
        }
    }

    pub fn writer(&mut self) -> Option<&mut CheckpointWriter> {
        self.running.as_mut().map(|running| &mut running.writer)
    }

    pub fn advance(&mut self, journal: &mut Journal, cx: &mut Context) -> bool {
        let Some(running) = self.running.as_mut().filter(|_| self.mirror.is_idle()) else { return false };
        let shared = Arc::clone(&cx.shared);
        let drive = shared.shard.drive(self.drive);
        let slot = running.writer.slot(drive);
        match (running.stage, running.is_at_head) {
            (Stage::Writing, false) => match running.writer.next_pages(drive, self.mirror.pages()) {
                Some((first, pages)) => self.mirror.write(slot, first, pages, cx),
                None => running.stage = Stage::NeedsFlush,
            },
            (Stage::Durable, false) => {
                running.writer.seal_head(drive, self.mirror.pages());
                self.mirror.write(slot, 0, 1, cx);
                (running.stage, running.is_at_head) = (Stage::Writing, true);
            }
            (Stage::Writing, true) => running.stage = Stage::NeedsFlush,
            (Stage::Durable, true) => {
                self.running.take().into_iter().for_each(|done| done.writer.finish(drive, journal))
            }
            (Stage::NeedsFlush | Stage::Flushing, _) => return false,
        }
        true
    }

    pub fn needs_flush(&self) -> bool {
        self.running.as_ref().is_some_and(|running| running.stage == Stage::NeedsFlush)
    }

    pub fn flush_sent(&mut self) {
        self.shift(Stage::NeedsFlush, Stage::Flushing);
    }

    pub fn flush_done(&mut self) {
        self.shift(Stage::Flushing, Stage::Durable);
    }

    fn shift(&mut self, from: Stage, to: Stage) {
        if let Some(running) = self.running.as_mut().filter(|running| running.stage == from) {
            running.stage = to;
        }
    }
}
