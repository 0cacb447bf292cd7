//! PUT: fetch each MiB into the arena, check it against the client's digest, and write those bytes.
//!
//! A store takes the space for the whole value first, so that it refuses before any byte has moved. A cache
//! takes it for each MiB once that has arrived, so that it evicts nothing for bytes that never come.
//!
//! A MiB is normally one record. On a fragmented drive it is several, written in turn from the same
//! buffer: each takes its header page from the end of the payload that has just been written.

use super::context::Context;
use super::message::{Change, Message, Requester, Wish};
use super::queues::Tag;
use super::slot::{Caller, Progress, Resource, SlotId, WINDOW};
use super::{evict, stopwatch};
use nvmerail_device::{Command, DriveId, IoError};
use nvmerail_proto::checksum::BlockCrcs;
use nvmerail_proto::config::WhenFull;
use nvmerail_proto::limits::{CHUNK, PAGE};
use nvmerail_proto::placement::KeyHash;
use nvmerail_proto::text::Escaped;
use nvmerail_proto::wire::{Condition, Failure, Request, Status};
use nvmerail_store::{Draft, Entry, Extents, Need, NoRoom, Record, payload_start};
use nvmerail_sys::memory::Buf;

/// One MiB of the value, in the window.
#[derive(Default)]
enum Lane {
    #[default]
    Free,
    /// With its offset in the value, as are the next two.
    Fetching(usize),
    Fetched(usize, Buf),
    /// It has no space on the drive yet.
    Checked(usize, Buf, BlockCrcs),
    /// With the record that is to be written next, and its CRCs if they are known.
    Placed(Record, Buf, Option<BlockCrcs>),
    Writing(Record),
}

pub struct Put {
    drive: DriveId,
    hash: KeyHash,
    condition: Condition,
    /// One for each MiB. A Redis client sends none.
    digests: smallvec::SmallVec<[[u8; 4]; 4]>,
    /// A value that came with its request.
    inline: Box<[u8]>,
    draft: Draft,
    /// The offset of the next MiB to fetch, and the first record of the MiB that was last placed.
    next_fetch: usize,
    last_placed: Option<Record>,
    lanes: [Lane; WINDOW],
    /// What it has asked the drive's owner for, and how many ticks ago.
    wish: Option<(Wish, u32)>,
    /// The pages of a cache that it has claimed.
    claim: u64,
    failure: Option<Failure>,
}

impl Put {
    pub fn begin(drive: DriveId, hash: KeyHash, draft: Draft, request: &Request<'_>, inline: &[u8]) -> Self {
        Self {
            drive,
            hash,
            condition: request.condition,
            digests: request.digests.into(),
            inline: inline.into(),
            draft,
            next_fetch: 0,
            last_placed: None,
            lanes: Default::default(),
            wish: None,
            claim: 0,
            failure: None,
        }
    }

    /// The heap that the PUT of this request takes, with a digest and an extent for each MiB.
    pub fn memory_for(request: &Request<'_>, size: usize) -> usize {
        size_of::<Self>() + request.key.len() + request.inline_len() + 20 * size.div_ceil(CHUNK)
    }

    pub fn restrict(&mut self, condition: Condition) {
        self.condition = condition;
    }

    pub fn needs_memory(&self) -> bool {
        self.next_fetch < self.draft.size() && self.failure.is_none()
    }

    pub fn is_midway(&self) -> bool {
        self.next_fetch > 0
    }

    /// `Done` means that nothing is in flight any more, and [`conclude`](Self::conclude) is next.
    pub fn advance(&mut self, slot: SlotId, caller: &Caller, cx: &mut Context) -> Progress {
        if self.failure.is_none() {
            self.failure = cx.check_alive(caller, self.drive).err();
        }
        let is_store = cx.shared.when_full == WhenFull::Refuse;
        let may_fetch = !is_store || self.draft.placed() == self.draft.size() || self.take_space(slot, cx);
        let mut blocked_on = None;
        loop {
            while (0..WINDOW).fold(false, |any, lane| self.advance_lane(slot, lane, cx) | any) {}
            let free_lane = self.lanes.iter().position(|lane| matches!(lane, Lane::Free));
            let Some(lane) = free_lane.filter(|_| may_fetch && self.needs_memory()) else { break };
            if let Err(resource) = self.fetch(slot, lane, caller, cx) {
                blocked_on = Some(resource);
                break;
            }
        }
        let is_in_flight = |lane: &Lane| matches!(lane, Lane::Fetching(_) | Lane::Writing(_));
        if self.wish.is_some() || self.lanes.iter().any(is_in_flight) {
            Progress::Pending
        } else if self.lanes.iter().any(|lane| matches!(lane, Lane::Placed(..))) {
            // Its bytes were spilled, and must come back to be written.
            Progress::Blocked(Resource::Arena)
        } else {
            blocked_on.map_or(Progress::Done, Progress::Blocked)
        }
    }

    fn payload_at(&self, offset: usize) -> std::ops::Range<usize> {
        let start = payload_start(self.draft.key(), self.draft.is_inline(offset));
        start..start + self.draft.chunk_len(offset)
    }

    fn fetch(
        &mut self,
        slot: SlotId,
        lane: usize,
        caller: &Caller,
        cx: &mut Context,
    ) -> Result<(), Resource> {
        let (offset, payload) = (self.next_fetch, self.payload_at(self.next_fetch));
        let mut slice = cx.take(caller, Some(self.drive), payload.end.next_multiple_of(PAGE))?.slice(payload);
        self.lanes[lane] = if self.inline.is_empty() {
            cx.fetch(caller, slot.fetch_tag(lane), offset, slice);
            Lane::Fetching(offset)
        } else {
            slice.bytes_mut().copy_from_slice(&self.inline);
            Lane::Fetched(offset, slice.into_buf())
        };
        self.next_fetch += CHUNK;
        Ok(())
    }

    /// `None` means that the connection has ended.
    pub fn on_fetched(&mut self, lane: usize, buf: Option<Buf>) {
        let Lane::Fetching(offset) = std::mem::take(&mut self.lanes[lane]) else {
            unreachable!("a lane outlives its fetch")
        };
        match buf {
            Some(buf) => self.lanes[lane] = Lane::Fetched(offset, buf),
            None => drop(self.failure.get_or_insert(Status::Io.because(""))),
        }
    }

    /// Takes a lane one stage further, if it can go on. Returns whether it did.
    fn advance_lane(&mut self, slot: SlotId, lane: usize, cx: &mut Context) -> bool {
        if matches!(self.lanes[lane], Lane::Free | Lane::Fetching(_) | Lane::Writing(_)) {
            return false;
        }
        let has_moved;
        (self.lanes[lane], has_moved) = match std::mem::take(&mut self.lanes[lane]) {
            _ if self.failure.is_some() => (Lane::Free, true),
            Lane::Fetched(offset, buf) => match self.check(offset, &buf, cx) {
                Ok(crcs) => (Lane::Checked(offset, buf, crcs), true),
                Err(failure) => {
                    self.failure = Some(failure);
                    (Lane::Free, true)
                }
            },
            Lane::Checked(offset, buf, crcs) => match self.place(offset, slot, cx) {
                Some(first) => {
                    let is_whole = first.len == self.draft.chunk_len(offset);
                    (Lane::Placed(first, buf, is_whole.then_some(crcs)), true)
                }
                None => (Lane::Checked(offset, buf, crcs), false),
            },
            Lane::Placed(record, mut buf, crcs) => match buf.restore() {
                true => (self.write(record, buf, crcs, Tag::Request(slot, lane), cx), true),
                false => (Lane::Placed(record, buf, crcs), false),
            },
            Lane::Free | Lane::Fetching(_) | Lane::Writing(_) => unreachable!("they were left alone above"),
        };
        has_moved
    }

    fn check(&self, offset: usize, buf: &[u8], cx: &Context) -> Result<BlockCrcs, Failure> {
        let payload = &buf[self.payload_at(offset)];
        let crcs = cx.stopwatch.time(stopwatch::Stage::Crc, || BlockCrcs::of(payload));
        cx.counters().bytes_in.add(payload.len() as u64);
        if self.digests.is_empty() || crcs.digest().to_le_bytes() == self.digests[offset / CHUNK] {
            return Ok(crcs);
        }
        cx.counters().checksum_errors.add(1);
        let key = Escaped(self.draft.key());
        Err(Status::Corrupt.because(format!(
            "a value was damaged on its way here and was not stored; send key \"{key}\" again"
        )))
    }

    /// The first record of the MiB at `offset`. `None` while it, or the MiB before it, waits for space.
    fn place(&mut self, offset: usize, slot: SlotId, cx: &mut Context) -> Option<Record> {
        if offset != self.last_placed.map_or(0, |record| record.offset + CHUNK)
            || (offset == self.draft.placed() && !self.take_space(slot, cx))
        {
            return None;
        }
        let next = self.draft.record_after(self.last_placed.as_ref());
        let mut records = std::iter::successors(next, |record| self.draft.record_after(Some(record)));
        self.last_placed = records.find(|record| record.offset == offset);
        self.last_placed
    }

    /// Takes the space that is needed next, or asks the drive's owner for it. Returns whether it has it.
    fn take_space(&mut self, slot: SlotId, cx: &mut Context) -> bool {
        if self.wish.is_some() || self.failure.is_some() {
            return false;
        }
        let wish = match cx.shared.when_full {
            WhenFull::Refuse => self.take_space_in_a_store(cx),
            WhenFull::Evict => self.take_space_in_a_cache(cx),
        };
        if let Some(wish) = wish {
            self.wish = Some((wish, 0));
            let requester = Requester { worker: cx.index, slot };
            cx.post(cx.shared.owner_of(self.drive), Message::Wish(self.drive, requester, wish));
        }
        wish.is_none()
    }

    /// Only the drive's owner refuses it, once no space is about to come free.
    fn take_space_in_a_store(&mut self, cx: &Context) -> Option<Wish> {
        let need = self.draft.need_for_all();
        let no_room = self.allocate(need, cx).err()?;
        cx.counters().deallocation_waits.add((no_room == NoRoom::Withheld).into());
        Some(Wish::Space { need, is_claimed: false })
    }

    /// Where the drive is crowded, it queues behind the others.
    fn take_space_in_a_cache(&mut self, cx: &Context) -> Option<Wish> {
        let drive = cx.drive(self.drive);
        if self.draft.size() > CHUNK && self.claim == 0 {
            let pages = self.draft.most_pages(evict::most_pages_of_a_value(drive));
            if drive.is_crowded() || !drive.try_claim(pages) {
                return Some(Wish::Claim { pages });
            }
            self.claim = pages;
        }
        let need = self.draft.need_for_a_chunk(evict::most_pages_of_a_value(drive));
        (drive.is_crowded() || self.allocate(need, cx).is_err()).then(|| {
            cx.counters().eviction_waits.add(1);
            Wish::Space { need, is_claimed: self.claim > 0 }
        })
    }

    fn allocate(&mut self, need: Need, cx: &Context) -> Result<(), NoRoom> {
        let extents = cx.drive(self.drive).space().allocate(need)?;
        self.draft.extend(need, &extents);
        Ok(())
    }

    pub fn on_granted(&mut self, outcome: Result<Extents, Failure>) {
        match (self.wish.take().expect("only a wish is granted").0, outcome) {
            (Wish::Claim { pages }, Ok(_)) => self.claim = pages,
            (Wish::Space { need, .. }, Ok(extents)) => self.draft.extend(need, &extents),
            (_, Err(failure)) => drop(self.failure.get_or_insert(failure)),
        }
    }

    /// Call it once a tick while others wait for memory. Those may hold the very space that this
    /// waits for, so after a whole tick it gets out of their way.
    pub fn yield_memory(&mut self, cx: &Context) {
        let Some((_, ticks)) = &mut self.wish else { return };
        *ticks += 1;
        for lane in self.lanes.iter_mut().filter(|_| *ticks > 1) {
            if let Lane::Checked(_, buf, _) = lane
                && buf.spill(&cx.quota)
            {
                buf.leave_account();
            }
        }
    }

    fn write(
        &self,
        record: Record,
        mut buf: Buf,
        crcs: Option<BlockCrcs>,
        tag: Tag,
        cx: &mut Context,
    ) -> Lane {
        let place = record.offset % CHUNK..record.offset % CHUNK + record.extent.pages * PAGE;
        let bytes = &mut buf[place.clone()];
        let crcs = crcs.unwrap_or_else(|| BlockCrcs::of(&bytes[PAGE..][..record.len]));
        cx.drive(self.drive).header_in_draft(&self.draft, &record).seal(&crcs, bytes);
        cx.submit(self.drive, tag, Command::Write(record.extent.start, buf.slice(place)));
        Lane::Writing(record)
    }

    pub fn on_written(&mut self, lane: usize, outcome: Result<Buf, IoError>, cx: &Context) {
        let Lane::Writing(record) = std::mem::take(&mut self.lanes[lane]) else {
            unreachable!("a lane outlives its write")
        };
        let rest_of_the_chunk =
            self.draft.record_after(Some(&record)).filter(|next| !next.offset.is_multiple_of(CHUNK));
        match (outcome, rest_of_the_chunk) {
            (Ok(buf), Some(next)) => self.lanes[lane] = Lane::Placed(next, buf, None),
            (Ok(_), None) => {}
            (Err(error), _) if error.is_no_room() => {
                self.failure.get_or_insert_with(|| cx.drive(self.drive).no_room_below());
            }
            (Err(error), _) => self.fail_writing(error, cx),
        }
    }

    fn fail_writing(&mut self, error: IoError, cx: &Context) {
        let (drive, key) = (cx.drive(self.drive), Escaped(self.draft.key()));
        drive.health.note_io_error();
        self.failure.get_or_insert_with(|| {
            drive.check_available().err().unwrap_or_else(|| {
                let text = format!(
                    "drive {} failed ({error}) to write key \"{key}\", which is unchanged{}",
                    drive.name,
                    error.advice()
                );
                tracing::error!(drive = drive.name, %key, "{text}");
                Status::Io.because(text)
            })
        });
    }

    /// The change to commit; or the failure, with the space given back.
    pub fn conclude(self, cx: &Context) -> Result<Change, Failure> {
        let Self { drive, hash, condition, draft, claim, failure, .. } = self;
        if claim > 0 {
            cx.drive(drive).end_claim(claim);
        }
        match failure {
            None => Ok(Change { drive, hash, condition, entry: Entry::Put(draft.finish()) }),
            Some(failure) => {
                cx.drive(drive).discard(draft);
                Err(failure)
            }
        }
    }
}
