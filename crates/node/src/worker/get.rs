//! GET, from top to bottom: look the key up, read each record into the arena, verify it, send those
//! same bytes, and release the value.
//!
//! Invariants:
//! - The lookup is the moment at which the read happens. The request holds its value from then on,
//!   so it returns one version whatever is written meanwhile.
//! - A few records are read at once, and they are sent in order.
//! - At a damaged record it waits for the value to be repaired from another copy, and goes on from there.
//! - Nothing here allocates unless the request fails.

use std::mem::replace;
use std::ops::Range;

use super::arena_scheduler::Purpose;
use super::context::Context;
use super::message::Answer;
use super::progress::{Abort, Caller, Progress, RequestIndex, Resource, WINDOW};
use super::queues::Tag;
use super::request::State;
use super::shard_state::{KeyDrive, KeyHashes};
use super::stopwatch::LoopPhase;
use nvmerail_device::{Command, DriveId, IoError, PageCount};
use nvmerail_proto::checksum::{block_crcs, crc32c, touch};
use nvmerail_proto::config::Verify;
use nvmerail_proto::limits::{BLOCK, MAX_KEY, PAGE, narrow};
use nvmerail_proto::offset::ValueOffset;
use nvmerail_proto::stats::Counters;
use nvmerail_proto::text::{Escaped, Size};
use nvmerail_proto::wire::{Failure, Op, Piece, Reply, Request, Status, Version};
use nvmerail_server::{ClientId, Dialect, Span};
use nvmerail_store::{Cell, Damage, Drive, Hold, PRELOADS, Record, Shard, Value};
use nvmerail_sys::memory::Buf;

struct Lookup {
    client: ClientId,
    /// Its key lies in `keys`, since the transport reuses the memory that it came in.
    request: Request<'static>,
    key: Range<usize>,
    hashes: KeyHashes,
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
    #[inline]
    pub fn push(
        &mut self,
        shard: &Shard,
        hashes: KeyHashes,
        client: ClientId,
        request: &Request<'_>,
    ) -> bool {
        let key = self.keys.len()..self.keys.len() + request.key.len();
        shard.prefetch(hashes.position, hashes.sort_key);
        self.keys.extend_from_slice(request.key);
        self.pending.push(Lookup {
            client,
            request: Request { key: &[], digests: &[], ..*request },
            key,
            hashes,
        });
        self.pending.len() < PRELOADS
    }

    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    /// Hands each to `begin`, in order, with what it will read of the index in cache.
    #[inline(always)]
    pub fn drain(&mut self, shard: &Shard, mut begin: impl FnMut(ClientId, &Request<'_>, KeyHashes)) {
        if self.pending.len() > 1 {
            shard
                .preload(self.pending.iter().map(|Lookup { hashes, .. }| (hashes.position, hashes.sort_key)));
        }
        for Lookup { client, request, key, hashes } in &self.pending {
            // With a constant operation, the compiler drops all that `begin` does for other ones.
            begin(*client, &Request { op: Op::Get, key: &self.keys[key.clone()], ..*request }, *hashes);
        }
        self.pending.clear();
        self.keys.clear();
    }
}

/// One record in the window. Its buffer holds the header page, then the blocks that are needed.
/// A headerless value counts as one record, however many extents it has.
#[derive(Default)]
pub enum RecordState {
    #[default]
    Free,
    /// It takes more reads after this one, which fills so many bytes of the buffer. The range starts past the
    /// first block, so that the header is a read of its own, or a headerless value is scattered.
    ReadingPart(usize),
    PartRead(Buf, usize),
    Reading,
    Read(Buf),
    Failed,
}

pub type Lanes = [RecordState; WINDOW];

impl RecordState {
    fn reading_until(filled: usize, len: usize) -> Self {
        if filled < len { Self::ReadingPart(filled) } else { Self::Reading }
    }
}

/// What a GET does about a damaged record.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Repair {
    Possible,
    /// Another shard's read fails, since two shards that waited for each other's repairs would wait for ever.
    InBackground,
    Done,
}

pub struct Get {
    drive: DriveId,
    value: Hold,
    /// The first byte that the client wants, and those that it has yet to get.
    start: ValueOffset,
    range: Range<ValueOffset>,
    repair: Repair,
    /// The next record to read, and the oldest in the window, while that has any.
    next: Option<Record>,
    oldest: Option<Record>,
    /// How many records have been started, and how many have left the window.
    started: usize,
    retired: usize,
    abort: Option<Abort>,
}

impl Get {
    /// Builds the GET in `state`, or returns the answer where no drive is needed for it.
    #[inline(always)]
    pub fn look_up(
        route: KeyDrive<'_>,
        request: &Request<'_>,
        dialect: Dialect,
        counters: &Counters,
        state: &mut State,
    ) -> Result<(), Answer> {
        let is_a_use = request.op == Op::Get;
        let found = route.look_up(
            request,
            #[inline(always)]
            |mut value| {
                // The sweeper reads every list of parts, and must not keep them all in a cache.
                if is_a_use {
                    route.drive.clock.stamp(&mut value);
                }
                if value.lists_parts() == is_a_use && request.op != Op::Copy {
                    return Err(Self::of_the_other_kind(&value));
                }
                let range = Self::range_of(&value, request, dialect)
                    .map_err(|status| Answer::about(status, Some(&value)))?;
                let range = ValueOffset(range.start)..ValueOffset(range.end);
                let next = Some(value.record_to_read(range.start));
                let (drive, value) = (route.id, value.hold(route.sort_key));
                *state = State::Get(Self {
                    drive,
                    value,
                    start: range.start,
                    range,
                    repair: if request.op == Op::Copy { Repair::InBackground } else { Repair::Possible },
                    next,
                    oldest: None,
                    started: 0,
                    retired: 0,
                    abort: None,
                });
                Ok(())
            },
        );
        counters.gets.add((is_a_use && !found.as_ref().is_err_and(|answer| answer.awaits_expiry)).into());
        match found {
            Ok(Some(Ok(()))) => Ok(()),
            Ok(Some(Err(answer))) | Err(answer) => Err(answer),
            Ok(None) => {
                counters.misses.add(is_a_use.into());
                Err(Answer::about(Status::NotFound, None))
            }
        }
    }

    /// The answer to a GET of a list of parts, or to a request for the list of a value that has none.
    #[cold]
    fn of_the_other_kind(value: &Value) -> Answer {
        if !value.lists_parts() {
            return Answer::about(Status::Ok, Some(value));
        }
        let text = format!(
            "key \"{}\" holds a file of {} in parts; read it with a current `nvmerail get` or nvmerail client",
            Escaped(value.key()),
            Size(value.whole_size())
        );
        Answer { text, ..Answer::about(Status::InParts, Some(value)) }
    }

    /// The bytes of a value that a request wants, or the status of an answer that has none.
    #[inline(always)]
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
    pub fn advance(
        &mut self,
        lanes: &mut Lanes,
        index: RequestIndex,
        caller: &Caller,
        cx: &mut Context,
    ) -> Progress {
        if self.abort.is_none()
            && let Err(abort) = cx.check_alive(caller, self.drive)
        {
            self.abort = Some(abort);
        }
        if let RecordState::PartRead(..) = lanes[0] {
            self.read_next_part(&mut lanes[0], index, cx);
        }
        self.send_in_order(lanes, caller, cx);
        let blocked_on = self.read_ahead(lanes, index, caller, cx).err();
        if self.retired < self.started {
            return Progress::Pending;
        }
        match self.abort {
            Some(_) => self.repair_or_fail(index, caller, cx),
            None => blocked_on.map_or(Progress::Done, Progress::Blocked),
        }
    }

    #[cold]
    fn repair_or_fail(&mut self, index: RequestIndex, caller: &Caller, cx: &mut Context) -> Progress {
        if let Some(Abort::Failed(Failure { status: Status::Corrupt | Status::Io, .. })) = self.abort {
            match self.repair {
                Repair::Possible if cx.ask_for_repair(self.drive, &self.value, Some(index)) => {
                    return Progress::Pending;
                }
                // Only at the primary, or two damaged copies would set each other off.
                Repair::InBackground if cx.routing.served.contains(self.value.sort_key.slot()) => {
                    cx.ask_for_repair(self.drive, &self.value, None);
                }
                _ => {}
            }
        }
        cx.abort(caller, self.abort.take().expect("it has failed"))
    }

    /// It goes on with the new copy of its value, or else fails.
    pub fn on_repaired(&mut self, has_worked: bool, cx: &Context) {
        self.repair = Repair::Done;
        let (sort_key, version) = (self.value.sort_key, self.value.version);
        let found = cx.drive(self.drive).check_available().and_then(|()| {
            let position = cx
                .drive(self.drive)
                .held(&self.value, |value| cx.routing.drives.position_of_key(value.key()));
            let KeyDrive { id, drive, .. } = cx.shard_state.route(KeyHashes { sort_key, position })?;
            let hold = |mut value: Cell<'_>| {
                has_worked.then(|| (id, value.hold(sort_key), value.record_to_read(self.range.start)))
            };
            let changed = || {
                Status::Unavailable
                    .because("a damaged value was overwritten while it was being repaired; try again")
            };
            drive.index.with_version(sort_key, version, hold).ok_or_else(changed)
        });
        match found {
            Ok(Some((drive, value, next))) => {
                self.release(&cx.shard_state.shard);
                (self.drive, self.value, self.next) = (drive, value, Some(next));
                (self.started, self.retired, self.abort) = (0, 0, None);
            }
            Ok(None) => {}
            Err(failure) => self.abort = Some(failure.into()),
        }
    }

    pub fn needs_memory(&self) -> bool {
        self.next.is_some() && self.abort.is_none()
    }

    pub fn version(&self) -> Version {
        self.value.version
    }

    pub fn wanted_bytes(&self) -> usize {
        self.range.end - self.start
    }

    /// Shows the key, unless its drive has failed.
    pub fn with_key(&self, shard: &Shard, see: impl FnOnce(&[u8])) {
        let drive = shard.drive(self.drive);
        if drive.check_available().is_ok() {
            drive.held(&self.value, |value| see(value.key()));
        }
    }

    pub fn is_midway(&self) -> bool {
        self.started > 0
    }

    /// The part of a record's payload that the client wants, and the whole blocks around it.
    #[inline(always)]
    fn parts_of(&self, record: &Record) -> (Range<usize>, Range<usize>) {
        let wanted = self.range.start.max(record.offset) - record.offset
            ..record.len.min(self.range.end - record.offset);
        let blocks = wanted.start / BLOCK * BLOCK..record.len.min(wanted.end.next_multiple_of(BLOCK));
        (wanted, blocks)
    }

    fn record_after(&self, record: &Record, cx: &Context) -> Option<Record> {
        cx.drive(self.drive).held(&self.value, |value| value.record_after(Some(record)))
    }

    #[inline(always)]
    fn read_ahead(
        &mut self,
        lanes: &mut Lanes,
        index: RequestIndex,
        caller: &Caller,
        cx: &mut Context,
    ) -> Result<(), Resource> {
        while let Some(record) = self.next
            && self.abort.is_none()
            && self.started - self.retired < WINDOW
        {
            let (_, blocks) = self.parts_of(&record);
            let len = (self.value.payload_start(&record) + blocks.len()).next_multiple_of(PAGE);
            let buf = cx.take(
                caller,
                if self.repair == Repair::Done { Purpose::Reread } else { Purpose::Read(self.drive) },
                len,
            )?;
            let first_read = if blocks.start == 0 { len.min(record.extent.pages.buffer_len()) } else { PAGE };
            let lane = self.started % WINDOW;
            let read = Command::Read(record.extent.start, buf.slice(0..first_read));
            cx.submit(self.drive, Tag::Request(index, lane), read);
            lanes[lane] = RecordState::reading_until(first_read, len);
            if self.started == self.retired {
                self.oldest = Some(record);
            }
            self.started += 1;
            self.next = None;
            if record.end() < self.range.end {
                self.next = self.record_after(&record, cx);
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub fn on_read(&mut self, lane: &mut RecordState, outcome: Result<Buf, IoError>, cx: &Context) {
        *lane = match (&*lane, outcome) {
            (&RecordState::ReadingPart(filled), Ok(buf)) => RecordState::PartRead(buf, filled),
            (_, Ok(buf)) => RecordState::Read(buf),
            (_, Err(error)) => {
                self.abort.get_or_insert(cx.drive(self.drive).report_unreadable(&self.value, error).into());
                RecordState::Failed
            }
        };
    }

    /// Only a range's first record can take several reads.
    fn read_next_part(&mut self, lane: &mut RecordState, index: RequestIndex, cx: &mut Context) {
        if let RecordState::PartRead(buf, filled) = replace(lane, RecordState::Failed)
            && let (Some(record), None) = (&self.oldest, &self.abort)
        {
            let (at, end) = if record.has_header {
                (record.extent.start + PageCount::holding(PAGE + self.parts_of(record).1.start), buf.len())
            } else {
                let extent = cx.drive(self.drive).held(&self.value, |value| value.extent_from(filled));
                (extent.start, filled + extent.pages.buffer_len())
            };
            *lane = RecordState::reading_until(end, buf.len());
            cx.submit(self.drive, Tag::Request(index, 0), Command::Read(at, buf.slice(filled..end)));
        }
    }

    #[inline(always)]
    fn send_in_order(&mut self, lanes: &mut Lanes, caller: &Caller, cx: &mut Context) {
        while let back @ (RecordState::Read(_) | RecordState::Failed) = &mut lanes[self.retired % WINDOW] {
            self.retired += 1;
            let RecordState::Read(buf) = replace(back, RecordState::Free) else { continue };
            if self.abort.is_some() {
                continue;
            }
            let record = self.oldest.expect("a lane has a record");
            let drive = cx.drive(self.drive);
            if self.retired < self.started {
                self.oldest = self.record_after(&record, cx);
            }
            // A Redis client gets no CRCs, so it cannot check anything itself.
            let mode = if caller.dialect == Dialect::Redis { Verify::Crc } else { cx.verify };
            let mut reply = Reply {
                id: caller.id,
                more: record.end() < self.range.end,
                version: Some(self.value.version),
                size: self.value.size() as u64,
                drive: drive.superblock.position,
                ..Reply::default()
            };
            match cx.stopwatch.time(
                LoopPhase::Crc,
                #[inline(always)]
                || self.verify(&record, &buf, mode, &mut reply.piece, drive),
            ) {
                Ok(payload) => {
                    cx.counters().bytes_out.add(reply.piece.len as u64);
                    cx.clients.tally(caller.client).sent_bytes += reply.piece.len as u64;
                    cx.send(caller, &reply, Some(buf.slice(payload)));
                    self.range.start = record.end();
                }
                Err(damage) => {
                    cx.counters().checksum_errors.add(1);
                    self.abort = Some(cx.drive(self.drive).report_damage(&self.value, damage).into());
                }
            }
        }
    }

    /// Checks a record against the index and its CRCs, and returns where the wanted bytes lie. It
    /// describes them in `piece`, which is empty.
    #[inline(always)]
    fn verify(
        &self,
        record: &Record,
        buf: &[u8],
        mode: Verify,
        piece: &mut Piece,
        drive: &Drive,
    ) -> Result<Range<usize>, Damage> {
        let expected = drive.check_of(&self.value, record);
        let stored = expected.stored_crcs(buf)?;
        let (wanted, blocks) = self.parts_of(record);
        let in_buf = |range: &Range<usize>| {
            let shift = |offset| expected.payload_start() + offset - blocks.start;
            shift(range.start)..shift(range.end)
        };
        piece.offset = record.offset + wanted.start - self.start;
        piece.len = wanted.len();
        piece.first_block = wanted.end.min(blocks.start + BLOCK) - wanted.start;
        let check = |blocks: &Range<usize>| {
            let stored = stored[blocks.start / BLOCK..].iter().map(|crc| crc.get());
            check_blocks(&buf[in_buf(blocks)], stored, record.offset + blocks.start)
        };
        let stored = |start: usize| stored[start / BLOCK].get();
        match mode {
            Verify::Touch => touch(&buf[in_buf(&wanted)]),
            Verify::Off => {}
            _ if blocks.len() <= BLOCK && crc32c(&buf[in_buf(&blocks)]) == stored(blocks.start) => {}
            _ => check(&blocks)?,
        }
        expected.check_sum(&buf[in_buf(&blocks)])?;
        // One whole block, as every small value is.
        if wanted == blocks && blocks.len() <= BLOCK {
            piece.crcs.push(stored(blocks.start));
            return Ok(in_buf(&wanted));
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
        Ok(in_buf(&wanted))
    }

    #[inline(always)]
    pub fn release(&mut self, shard: &Shard) {
        assert!(self.retired == self.started, "a value is held until its last read has completed");
        shard.drive(self.drive).release(&mut self.value);
    }
}

/// `offset` is where `bytes` start in their value.
#[inline(never)]
fn check_blocks(
    bytes: &[u8],
    mut stored: impl Iterator<Item = u32>,
    offset: ValueOffset,
) -> Result<(), Damage> {
    let wrong = block_crcs(bytes).position(|crc| Some(crc) != stored.next());
    wrong.map_or(Ok(()), |block| Err(Damage::Block(offset + block * BLOCK)))
}
