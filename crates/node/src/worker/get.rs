//! GET, from top to bottom: look the key up, read each record into the arena, verify it, send those
//! same bytes, and release the value.
//!
//! Invariants:
//! - The lookup is the moment at which the read happens. The request holds its [`Value`] from then on,
//!   so it returns one version whatever is written meanwhile.
//! - A few records are read at once, and they are sent in order.
//! - Nothing here allocates unless the request fails.

use std::mem::replace;
use std::ops::Range;

use super::context::Context;
use super::message::Answer;
use super::progress::{Abort, Caller, Progress, RequestIndex, Resource, WINDOW};
use super::queues::Tag;
use super::shard_state::KeyDrive;
use super::stopwatch::LoopPhase;
use nvmerail_device::{Command, DriveId, IoError, PageCount};
use nvmerail_proto::checksum::{block_crcs, crc32c, touch};
use nvmerail_proto::config::Verify;
use nvmerail_proto::limits::{BLOCK, MAX_KEY, PAGE, narrow};
use nvmerail_proto::offset::ValueOffset;
use nvmerail_proto::placement::KeyHash;
use nvmerail_proto::stats::Counters;
use nvmerail_proto::wire::{Piece, Reply, Request, Status};
use nvmerail_server::{ClientId, Dialect, Span};
use nvmerail_store::{Damage, PRELOADS, Record, Shard, Value};
use nvmerail_sys::memory::{Buf, Slice};

struct Lookup {
    client: ClientId,
    /// Its key lies in `keys`, since the transport reuses the memory that it came in.
    request: Request<'static>,
    key: Range<usize>,
    hash: KeyHash,
}

/// GETs that arrived together. In an index that no CPU cache holds, a lookup is two or three trips to
/// memory, and those of different keys can overlap.
#[derive(Default)]
pub struct Lookups {
    pending: Vec<Lookup>,
    keys: Vec<u8>,
}

impl Lookups {
    pub fn new() -> Self {
        // Not zeros, which the allocator may leave unmapped until the first long keys need them.
        let mut keys = vec![1; PRELOADS * MAX_KEY];
        keys.clear();
        Self { pending: Vec::with_capacity(PRELOADS), keys }
    }

    /// Returns whether another fits.
    pub fn push(&mut self, client: ClientId, request: &Request<'_>) -> bool {
        let (key, hash) = (self.keys.len()..self.keys.len() + request.key.len(), KeyHash::of(request.key));
        self.keys.extend_from_slice(request.key);
        self.pending.push(Lookup {
            client,
            request: Request { key: &[], digests: &[], ..*request },
            key,
            hash,
        });
        self.pending.len() < PRELOADS
    }

    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    /// Hands each to `begin`, in order, with what it will read of the index in cache.
    pub fn drain(&mut self, shard: &Shard, mut begin: impl FnMut(ClientId, &Request<'_>, KeyHash)) {
        if self.pending.len() > 1 {
            shard.preload(self.pending.iter().map(|lookup| lookup.hash));
        }
        for Lookup { client, request, key, hash } in &self.pending {
            begin(*client, &Request { key: &self.keys[key.clone()], ..*request }, *hash);
        }
        self.pending.clear();
        self.keys.clear();
    }
}

/// One record in the window. Its buffer holds the header page, then the blocks that are needed.
enum RecordState {
    Free,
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
    range: Range<ValueOffset>,
    /// The next record to read, and the next to leave the window.
    next: Option<Record>,
    oldest: Option<Record>,
    lanes: [RecordState; WINDOW],
    /// How many records have been started, and how many have left the window.
    started: usize,
    retired: usize,
    abort: Option<Abort>,
}

impl Get {
    /// Returns the answer instead where no drive is needed for it.
    #[inline(always)]
    pub fn look_up(
        route: KeyDrive<'_>,
        request: &Request<'_>,
        dialect: Dialect,
        counters: &Counters,
    ) -> Result<Self, Answer> {
        counters.gets.add(1);
        let found = route.look_up(request, |value| {
            route.drive.clock.stamp(value);
            let range = Self::range_of(value, request, dialect)
                .map_err(|status| Answer::about(status, Some(value)))?;
            Ok((value.hold(), range))
        })?;
        let Some(found) = found else {
            counters.misses.add(1);
            return Err(Answer::about(Status::NotFound, None));
        };
        found.map(|(value, range)| {
            Self::begin(route.id, value, ValueOffset(range.start)..ValueOffset(range.end))
        })
    }

    /// The bytes of a value that a request wants, or the status of an answer that has none.
    #[inline]
    fn range_of(value: &Value, request: &Request<'_>, dialect: Dialect) -> Result<Range<usize>, Status> {
        if dialect == Dialect::Redis {
            return Some(Span::of(request).within(value.size()))
                .filter(|range| !range.is_empty())
                .ok_or(Status::Ok);
        }
        let left = (value.size() as u64).checked_sub(request.offset).ok_or(Status::OutOfRange)?;
        match (narrow(request.offset), narrow::<usize, _>(left.min(request.length))) {
            (_, 0) => Err(Status::Ok),
            (_, len) if len > request.capacity => Err(Status::BufferTooSmall),
            (start, len) => Ok(start..start + len),
        }
    }

    #[inline(always)]
    fn begin(drive: DriveId, value: Value, range: Range<ValueOffset>) -> Self {
        let next = value.records().find(|record| record.end() > range.start);
        let lanes = [const { RecordState::Free }; WINDOW];
        Self { drive, value, range, next, oldest: next, lanes, started: 0, retired: 0, abort: None }
    }

    pub fn advance(&mut self, index: RequestIndex, caller: &Caller, cx: &mut Context) -> Progress {
        if self.abort.is_none() {
            self.abort = cx.check_alive(caller, self.drive).err();
        }
        self.send_in_order(caller, cx);
        self.read_blocks_after_header(index, cx);
        let blocked_on = self.read_ahead(index, caller, cx).err();
        if self.retired < self.started {
            return Progress::Pending;
        }
        match self.abort.take() {
            Some(abort) => cx.abort(caller, abort),
            None => blocked_on.map_or(Progress::Done, Progress::Blocked),
        }
    }

    pub fn needs_memory(&self) -> bool {
        self.next.is_some() && self.abort.is_none()
    }

    pub fn is_midway(&self) -> bool {
        self.started > 0
    }

    /// The part of a record's payload that the client wants, and the whole blocks around it.
    fn parts_of(&self, record: &Record) -> (Range<usize>, Range<usize>) {
        let wanted = self.range.start.max(record.offset) - record.offset
            ..record.len.min(self.range.end - record.offset);
        let blocks = wanted.start / BLOCK * BLOCK..record.len.min(wanted.end.next_multiple_of(BLOCK));
        (wanted, blocks)
    }

    fn record_after(&self, record: &Record) -> Option<Record> {
        (record.end() < self.range.end).then(|| self.value.record_after(record)).flatten()
    }

    fn read_ahead(&mut self, index: RequestIndex, caller: &Caller, cx: &mut Context) -> Result<(), Resource> {
        while self.abort.is_none()
            && self.started - self.retired < WINDOW
            && let Some(record) = self.next
        {
            let (_, blocks) = self.parts_of(&record);
            let len = if record.is_inline() { PAGE } else { PAGE + blocks.len().next_multiple_of(PAGE) };
            let buf = cx.take(caller, Some(self.drive), len)?;
            let (state, first_read) = if blocks.start == 0 {
                (RecordState::Reading, len)
            } else {
                (RecordState::ReadingHeader, PAGE)
            };
            let lane = self.started % WINDOW;
            let read = Command::Read(record.extent.start, buf.slice(0..first_read));
            cx.submit(self.drive, Tag::Request(index, lane), read);
            self.lanes[lane] = state;
            self.started += 1;
            self.next = self.record_after(&record);
        }
        Ok(())
    }

    #[inline(always)]
    pub fn on_read(&mut self, lane: usize, outcome: Result<Buf, IoError>, cx: &Context) {
        self.lanes[lane] = match (&self.lanes[lane], outcome) {
            (RecordState::ReadingHeader, Ok(buf)) => RecordState::HeaderRead(buf),
            (_, Ok(buf)) => RecordState::Read(buf),
            (_, Err(error)) => {
                self.abort.get_or_insert(cx.drive(self.drive).report_unreadable(&self.value, error).into());
                RecordState::Failed
            }
        };
    }

    /// Only a range's first record can start past its first block.
    fn read_blocks_after_header(&mut self, index: RequestIndex, cx: &mut Context) {
        if let (RecordState::HeaderRead(_), Some(record)) = (&self.lanes[0], &self.oldest)
            && let RecordState::HeaderRead(buf) = replace(&mut self.lanes[0], RecordState::Reading)
        {
            let at = record.extent.start + PageCount::holding(PAGE + self.parts_of(record).1.start);
            let rest = PAGE..buf.len();
            cx.submit(self.drive, Tag::Request(index, 0), Command::Read(at, buf.slice(rest)));
        }
    }

    fn send_in_order(&mut self, caller: &Caller, cx: &mut Context) {
        while let back @ (RecordState::Read(_) | RecordState::Failed) = &mut self.lanes[self.retired % WINDOW]
        {
            let (back, record) =
                (replace(back, RecordState::Free), self.oldest.expect("a lane has a record"));
            (self.retired, self.oldest) = (self.retired + 1, self.record_after(&record));
            let (RecordState::Read(buf), None) = (back, &self.abort) else { continue };
            // A Redis client gets no CRCs, so it cannot check anything itself.
            let mode = if caller.dialect == Dialect::Redis { Verify::Crc } else { cx.verify };
            match cx.stopwatch.time(LoopPhase::Crc, || self.verify(&record, buf, mode, cx)) {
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
                    self.abort = Some(cx.drive(self.drive).report_damage(&self.value, damage).into());
                }
            }
        }
    }

    /// Checks a record against the index and its CRCs, and returns the wanted bytes with theirs.
    #[inline(always)]
    fn verify(
        &self,
        record: &Record,
        buf: Buf,
        mode: Verify,
        cx: &Context,
    ) -> Result<(Piece, Slice), Damage> {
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
        let stored = |start: usize| stored[start / BLOCK].get();
        let check = |blocks: &Range<usize>| {
            let mut found = blocks.clone().step_by(BLOCK).zip(block_crcs(&buf[in_buf(blocks)]));
            let wrong = found.find(|&(start, crc)| crc != stored(start));
            wrong.map_or(Ok(()), |(start, _)| Err(Damage::Block(record.offset + start)))
        };
        match mode {
            Verify::Touch => touch(&buf[in_buf(&wanted)]),
            Verify::Off => {}
            _ => check(&blocks)?,
        }
        for start in blocks.clone().step_by(BLOCK) {
            let block = start..blocks.end.min(start + BLOCK);
            let sent = block.start.max(wanted.start)..block.end.min(wanted.end);
            // The client cannot check a part of a block against the stored CRC, so we always do.
            if sent != block && mode != Verify::Crc {
                check(&block)?;
            }
            piece.crcs.push(if sent == block { stored(start) } else { crc32c(&buf[in_buf(&sent)]) });
        }
        Ok((piece, buf.slice(in_buf(&wanted))))
    }

    #[inline(always)]
    pub fn release(self, cx: &Context) {
        assert!(self.retired == self.started, "a value is held until its last read has completed");
        cx.drive(self.drive).release(self.value);
    }
}
