//! GET: read each record into the arena, check it, and send those same bytes.
//!
//! A few records are read at once and leave in order. The request holds its [`Value`] throughout,
//! so it returns one version whatever is written meanwhile. Nothing here allocates unless it fails.

use std::ops::Range;

use super::context::Context;
use super::queues::Tag;
use super::request::{Answer, Caller, Progress, SlotId, WINDOW};
use super::stopwatch;
use super::waiting::Resource;
use crate::checksum::{crc32c, touch};
use crate::config::Verify;
use crate::device::{Command, DriveId, IoError};
use crate::limits::{BLOCK, PAGE, narrow};
use crate::memory::{Buf, Slice};
use crate::store::{Damage, Record, Value};
use crate::wire::{Failure, Piece, Reply, Request, Status};

/// One record in the window. Its buffer holds the header page, then the blocks that are needed.
struct Lane {
    record: Record,
    stage: Stage,
}

enum Stage {
    /// The range starts past the first block, so the header is a read of its own.
    ReadingHeader,
    HeaderRead(Buf),
    Reading,
    Read(Buf),
    Failed,
}

pub struct Get {
    drive: DriveId,
    value: Value,
    range: Range<usize>,
    /// The next record to read.
    next: Option<Record>,
    lanes: [Option<Lane>; WINDOW],
    /// How many records have been started, and how many have left the window.
    started: usize,
    retired: usize,
    failure: Option<Failure>,
}

impl Get {
    /// Answers at once where no drive is needed.
    pub fn begin(drive: DriveId, value: &Value, request: &Request<'_>) -> Result<Self, Answer> {
        let answer = |status| Answer::about(status, Some(value));
        let left =
            (value.size() as u64).checked_sub(request.offset).ok_or_else(|| answer(Status::OutOfRange))?;
        let (start, len): (usize, usize) = (narrow(request.offset), narrow(left.min(request.length)));
        if len > request.capacity {
            return Err(answer(Status::BufferTooSmall));
        }
        if len == 0 {
            return Err(answer(Status::Ok));
        }
        Ok(Self {
            drive,
            value: value.hold(),
            range: start..start + len,
            next: value.records().find(|record| record.end() > start),
            lanes: [const { None }; WINDOW],
            started: 0,
            retired: 0,
            failure: None,
        })
    }

    pub fn advance(&mut self, slot: SlotId, caller: &Caller, cx: &mut Context) -> Progress {
        if self.failure.is_none() {
            self.failure = cx.check_alive(caller, self.drive).err();
        }
        self.send_in_order(caller, cx);
        self.read_blocks_after_headers(slot, cx);
        let blocked_on = self.read_ahead(slot, caller, cx).err();
        if self.retired < self.started {
            return Progress::Pending;
        }
        if let Some(failure) = self.failure.take() {
            Answer::from(failure).send(caller, cx);
            return Progress::Done;
        }
        blocked_on.map_or(Progress::Done, Progress::Blocked)
    }

    /// The part of a record's payload that the client wants, and the whole blocks around it.
    fn parts_of(&self, record: &Record) -> (Range<usize>, Range<usize>) {
        let wanted =
            self.range.start.saturating_sub(record.offset)..record.len.min(self.range.end - record.offset);
        let blocks = wanted.start / BLOCK * BLOCK..record.len.min(wanted.end.next_multiple_of(BLOCK));
        (wanted, blocks)
    }

    fn read_ahead(&mut self, slot: SlotId, caller: &Caller, cx: &mut Context) -> Result<(), Resource> {
        while self.failure.is_none()
            && self.started - self.retired < WINDOW
            && let Some(record) = self.next
        {
            let (_, blocks) = self.parts_of(&record);
            let len = if record.is_inline() { PAGE } else { PAGE + blocks.len().next_multiple_of(PAGE) };
            let buf = cx.take(caller, Some(self.drive), len)?;
            let (stage, first_read) =
                if blocks.start == 0 { (Stage::Reading, len) } else { (Stage::ReadingHeader, PAGE) };
            let lane = self.started % WINDOW;
            let read = Command::Read(record.extent.start, buf.slice(0..first_read));
            cx.submit(self.drive, Tag::Request(slot, lane), read);
            self.lanes[lane] = Some(Lane { record, stage });
            self.started += 1;
            self.next = self.value.record_after(&record).filter(|next| next.offset < self.range.end);
        }
        Ok(())
    }

    pub fn on_read(&mut self, lane: usize, outcome: Result<Buf, IoError>, cx: &Context) {
        let Lane { stage, .. } = self.lanes[lane].as_mut().expect("a lane outlives its read");
        *stage = match (&*stage, outcome) {
            (Stage::ReadingHeader, Ok(buf)) => Stage::HeaderRead(buf),
            (_, Ok(buf)) => Stage::Read(buf),
            (_, Err(error)) => {
                self.failure.get_or_insert(cx.drive(self.drive).report_unreadable(&self.value, error));
                Stage::Failed
            }
        };
    }

    /// Only a range's first record can start past its first block.
    fn read_blocks_after_headers(&mut self, slot: SlotId, cx: &mut Context) {
        let is_due = |lane: &mut Lane| matches!(lane.stage, Stage::HeaderRead(_));
        if let Some(Lane { record, stage: Stage::HeaderRead(buf) }) = self.lanes[0].take_if(is_due) {
            let at = record.extent.start + (1 + self.parts_of(&record).1.start / PAGE);
            let rest = PAGE..buf.len();
            cx.submit(self.drive, Tag::Request(slot, 0), Command::Read(at, buf.slice(rest)));
            self.lanes[0] = Some(Lane { record, stage: Stage::Reading });
        }
    }

    fn send_in_order(&mut self, caller: &Caller, cx: &mut Context) {
        let is_back = |lane: &mut Lane| matches!(lane.stage, Stage::Read(_) | Stage::Failed);
        while let Some(Lane { record, stage }) = self.lanes[self.retired % WINDOW].take_if(is_back) {
            self.retired += 1;
            let (Stage::Read(buf), None) = (stage, &self.failure) else { continue };
            match cx.stopwatch.time(stopwatch::Stage::Crc, || self.check(&record, buf, cx)) {
                Ok((piece, payload)) => {
                    cx.counters().bytes_out.add(piece.len as u64);
                    let reply = Reply {
                        id: caller.id,
                        more: record.end() < self.range.end,
                        version: Some(self.value.version()),
                        size: self.value.size() as u64,
                        piece,
                        drive: cx.drive(self.drive).superblock.position,
                        ..Reply::default()
                    };
                    cx.send(caller, &reply, Some(payload));
                }
                Err(damage) => {
                    cx.counters().checksum_errors.add(1);
                    self.failure = Some(cx.drive(self.drive).report_damage(&self.value, damage));
                }
            }
        }
    }

    /// Holds a record against the index and its CRCs, and returns the wanted bytes with theirs.
    fn check(&self, record: &Record, buf: Buf, cx: &Context) -> Result<(Piece, Slice), Damage> {
        let header = cx.drive(self.drive).header(&self.value, record);
        let stored = header.check(&buf[..PAGE])?;
        let (wanted, blocks) = self.parts_of(record);
        let in_buf = |range: &Range<usize>| {
            let shift = |offset| header.payload_start() + offset - blocks.start;
            shift(range.start)..shift(range.end)
        };
        let mut piece = Piece {
            offset: record.offset + wanted.start - self.range.start,
            len: wanted.len(),
            first_block: wanted.end.min(blocks.start + BLOCK) - wanted.start,
            ..Piece::default()
        };
        if cx.verify == Verify::Touch {
            touch(&buf[in_buf(&wanted)]);
        }
        for start in blocks.clone().step_by(BLOCK) {
            let (block, crc) = (start..blocks.end.min(start + BLOCK), stored.as_slice()[start / BLOCK]);
            let sent = block.start.max(wanted.start)..block.end.min(wanted.end);
            // The client cannot check a part of a block against the stored CRC, so we always do.
            if (cx.verify == Verify::Crc || sent != block) && crc32c(&buf[in_buf(&block)]) != crc {
                return Err(Damage::Block(record.offset + start));
            }
            piece.crcs.push(if sent == block { crc } else { crc32c(&buf[in_buf(&sent)]) });
        }
        Ok((piece, buf.slice(in_buf(&wanted))))
    }

    pub fn release(self, cx: &Context) {
        cx.drive(self.drive).release(self.value);
    }
}
