//! PUT, from top to bottom: check the condition, reserve space, fetch each chunk into the arena, verify
//! it against the client's digest, write those bytes, commit, and reply.
//!
//! Invariants:
//! - A store reserves space for the whole value first, so it refuses before any byte has moved. A cache
//!   reserves it for each chunk that has arrived, so it evicts nothing for bytes that never come.
//! - The commit is requested only once every write of the value has completed.
//! - A write that misses its deadline is committed only if its client renews the deadline.
//!
//! A chunk is one MiB of the value, or its end. It is normally one record. On a fragmented drive it is several, written in turn from the same
//! buffer: each takes its header page, if it has one, from the end of the payload that has just been written.

use std::time::{Duration, Instant};

use super::arena_scheduler::Purpose;
use super::context::Context;
use super::evict;
use super::message::{Answer, Change, ChangeKind, Message, SpaceRequest};
use super::progress::{Abort, Caller, Progress, RequestIndex, Resource, WINDOW};
use super::queues::Tag;
use super::shard_state::KeyDrive;
use super::stopwatch::LoopPhase;
use nvmerail_device::{Command, DriveId, IoError, PageCount};
use nvmerail_proto::checksum::BlockCrcs;
use nvmerail_proto::config::WhenFull;
use nvmerail_proto::limits::{CHUNK, PAGE, narrow};
use nvmerail_proto::offset::ValueOffset;
use nvmerail_proto::parts::PartList;
use nvmerail_proto::stats::Wait;
use nvmerail_proto::text::Escaped;
use nvmerail_proto::wire::{Condition, Expiry, Failure, FeedEntry, Op, Request, Retention, Status, Version};
use nvmerail_store::{Attributes, Draft, Entry, Extents, Need, NoSpace, Record};
use nvmerail_sys::memory::Buf;

pub enum Put {
    /// Boxed, or every GET would be moved about at its size.
    Uploading(Box<Upload>),
    Committing(Committing),
}

impl Put {
    /// Returns the answer instead if the PUT can be refused already. The commit checks the condition again.
    pub fn begin(
        route: KeyDrive<'_>,
        request: &Request<'_>,
        inline: &[u8],
        when_full: WhenFull,
    ) -> Result<Self, Answer> {
        if route.look_up(request, |_| ())?.is_none() && !request.condition.holds_for(None) {
            return Err(Answer::about(Status::ConditionFailed, None));
        }
        let mut whole_size = None;
        if request.op == Op::PutPartList {
            let unreadable =
                || Status::Invalid.because("this node cannot read that list of parts; upgrade it");
            whole_size = Some(PartList::decode(inline).ok_or_else(unreadable)?.size);
        }
        let mut upload =
            Upload::new(route, request.key, narrow(request.length), route.drive.new_version(), when_full)?;
        upload.restrict(request.condition, request.retention);
        upload.attributes.whole_size = whole_size;
        (upload.digests, upload.inline) = (request.digests.into(), inline.into());
        Ok(Self::Uploading(upload))
    }

    /// For a value that comes from another shard or drive, with `window` chunks at a time.
    pub fn copy(
        route: KeyDrive<'_>,
        FeedEntry { key, size, is_pinned, whole_size, .. }: &FeedEntry,
        (version, condition, expiry): (Version, Condition, Expiry),
        window: usize,
        when_full: WhenFull,
    ) -> Result<Self, Answer> {
        let mut upload = Upload::new(route, key, *size, version, when_full)?;
        upload.attributes = Attributes { expires_at: None, is_pinned: *is_pinned, whole_size: *whole_size };
        (upload.window, upload.condition, upload.expiry, upload.is_a_copy) =
            (window, condition, expiry, true);
        Ok(Self::Uploading(upload))
    }

    /// The heap that the PUT of this request takes, with a digest and an extent for each chunk.
    pub fn memory_for(request: &Request<'_>) -> usize {
        let chunks = narrow::<usize, _>(request.length).div_ceil(CHUNK);
        size_of::<Upload>() + request.key.len() + request.inline_len() + 20 * chunks
    }

    pub fn advance(&mut self, index: RequestIndex, caller: &Caller, cx: &mut Context) -> Progress {
        let progress = match self {
            Self::Uploading(upload) => upload.advance(index, caller, cx),
            Self::Committing(write) => return write.advance(index, caller, cx),
        };
        let Progress::Done = progress else { return progress };
        let Self::Uploading(upload) = std::mem::replace(self, Self::Committing(Committing::Sent)) else {
            unreachable!("it was uploading above")
        };
        match upload.finish(cx) {
            Ok(change) => {
                *self = Self::Committing(Committing::Ready(change));
                self.advance(index, caller, cx)
            }
            Err(abort) => cx.abort(caller, abort),
        }
    }
}

/// One chunk, in the window.
#[derive(Default)]
enum ChunkState {
    #[default]
    Free,
    Fetching(ValueOffset),
    Fetched(ValueOffset, Buf),
    /// It has no space on the drive yet.
    Checked(ValueOffset, Buf, BlockCrcs),
    /// With the record that is to be written next, and its CRCs if they are known.
    Placed(Record, Buf, Option<BlockCrcs>),
    Writing(Record),
}

/// A value on its way from the client to the drive.
pub struct Upload {
    drive: DriveId,
    condition: Condition,
    /// The commit turns it into a time.
    expiry: Expiry,
    attributes: Attributes,
    is_a_copy: bool,
    /// How many of the lanes it uses.
    window: usize,
    /// One for each chunk. A Redis client sends none.
    digests: smallvec::SmallVec<[[u8; 4]; 4]>,
    /// A value that came with its request.
    inline: Box<[u8]>,
    draft: Draft,
    /// The offset of the next chunk to fetch, and the first record of the chunk that was last placed.
    next_fetch: ValueOffset,
    last_placed: Option<Record>,
    lanes: [ChunkState; WINDOW],
    /// What it has asked the drive's owner for, and how many ticks ago.
    space_request: Option<(SpaceRequest, u32)>,
    /// The pages of a cache that it has claimed.
    claim: Option<PageCount>,
    abort: Option<Abort>,
}

impl Upload {
    fn new(
        route: KeyDrive<'_>,
        key: &[u8],
        size: usize,
        version: Version,
        when_full: WhenFull,
    ) -> Result<Box<Self>, Failure> {
        if when_full == WhenFull::Evict {
            evict::check_size(route.drive, size)?;
        }
        Ok(Box::new(Self {
            drive: route.id,
            condition: Condition::Always,
            expiry: Expiry::Never,
            attributes: Attributes::default(),
            is_a_copy: false,
            window: WINDOW,
            digests: Default::default(),
            inline: Box::default(),
            draft: route.drive.draft(route.sort_key, key, size, version),
            next_fetch: ValueOffset(0),
            last_placed: None,
            lanes: Default::default(),
            space_request: None,
            claim: None,
            abort: None,
        }))
    }

    pub fn restrict(&mut self, condition: Condition, retention: Retention) {
        (self.condition, self.expiry, self.attributes.is_pinned) =
            (condition, retention.expiry, retention.is_pinned);
    }

    /// Whether it has yet to get some of its memory, or of its space on the drive.
    pub fn lacks_room(&self) -> bool {
        self.needs_memory() || (self.draft.placed().0 < self.draft.size() && self.abort.is_none())
    }

    pub fn awaited(&self) -> Wait {
        match self.lanes.iter().any(|lane| matches!(lane, ChunkState::Writing(_))) {
            _ if self.space_request.is_some() => Wait::Space,
            true => Wait::Drive,
            false => Wait::Client,
        }
    }

    fn needs_memory(&self) -> bool {
        self.next_fetch.0 < self.draft.size() && self.abort.is_none()
    }

    pub fn is_midway(&self) -> bool {
        self.next_fetch > ValueOffset(0)
    }

    /// `Done` means that nothing is in flight any more, and [`finish`](Self::finish) is next.
    fn advance(&mut self, index: RequestIndex, caller: &Caller, cx: &mut Context) -> Progress {
        if self.abort.is_none() {
            self.abort = cx.check_alive(caller, self.drive).err();
        }
        let is_store = cx.shard_state.when_full == WhenFull::Refuse;
        let may_fetch = !is_store || self.draft.placed().0 == self.draft.size() || self.reserve(index, cx);
        let mut blocked_on = None;
        loop {
            while (0..WINDOW).fold(false, |any, lane| self.advance_lane(index, lane, cx) | any) {}
            let free_lane =
                self.lanes[..self.window].iter().position(|lane| matches!(lane, ChunkState::Free));
            let Some(lane) = free_lane.filter(|_| may_fetch && self.needs_memory()) else { break };
            if let Err(resource) = self.fetch(index, lane, caller, cx) {
                blocked_on = Some(resource);
                break;
            }
        }
        let is_in_flight =
            |lane: &ChunkState| matches!(lane, ChunkState::Fetching(_) | ChunkState::Writing(_));
        if self.space_request.is_some() || self.lanes.iter().any(is_in_flight) {
            Progress::Pending
        } else if self.lanes.iter().any(|lane| matches!(lane, ChunkState::Placed(..))) {
            // Its bytes were spilled, and must come back to be written.
            Progress::Blocked(Resource::Arena)
        } else {
            blocked_on.map_or(Progress::Done, Progress::Blocked)
        }
    }

    /// Reserves the space that is needed next, or asks the drive's owner for it. Returns whether it has it.
    fn reserve(&mut self, index: RequestIndex, cx: &mut Context) -> bool {
        if self.space_request.is_some() || self.abort.is_some() {
            return false;
        }
        let request = match cx.shard_state.when_full {
            WhenFull::Evict => self.reserve_in_a_cache(cx),
            _ => self.reserve_in_a_store(cx),
        };
        if let Some(request) = request {
            self.space_request = Some((request, 0));
            let owner = cx.shard_state.owner_of(self.drive);
            cx.post(owner, Message::SpaceRequest(self.drive, cx.requester(index), request));
        }
        request.is_none()
    }

    /// Only the drive's owner refuses it, once no space is about to come free.
    fn reserve_in_a_store(&mut self, cx: &Context) -> Option<SpaceRequest> {
        let need = self.draft.need_for_all();
        let no_space = self.allocate(need, cx).err()?;
        cx.counters().deallocation_waits.add((no_space == NoSpace::Withheld).into());
        Some(SpaceRequest::Space { need, is_claimed: false })
    }

    /// If others already wait for space, it queues behind them.
    fn reserve_in_a_cache(&mut self, cx: &Context) -> Option<SpaceRequest> {
        let drive = cx.drive(self.drive);
        if self.draft.size() > CHUNK && self.claim.is_none() {
            let pages = self.draft.most_pages(evict::max_value_pages(drive));
            if drive.has_space_waiters() || !drive.try_claim(pages) {
                return Some(SpaceRequest::Claim { pages });
            }
            self.claim = Some(pages);
        }
        let need = self.draft.need_for_a_chunk(evict::max_value_pages(drive));
        (drive.has_space_waiters() || self.allocate(need, cx).is_err()).then(|| {
            cx.counters().eviction_waits.add(1);
            SpaceRequest::Space { need, is_claimed: self.claim.is_some() }
        })
    }

    fn allocate(&mut self, need: Need, cx: &Context) -> Result<(), NoSpace> {
        let extents = cx.drive(self.drive).space().allocate(need)?;
        self.draft.extend(need, &extents);
        Ok(())
    }

    pub fn on_granted(&mut self, outcome: Result<Extents, Failure>) {
        match (self.space_request.take().expect("space was requested").0, outcome) {
            (SpaceRequest::Claim { pages }, Ok(_)) => self.claim = Some(pages),
            (SpaceRequest::Space { need, .. }, Ok(extents)) => self.draft.extend(need, &extents),
            (_, Err(failure)) => drop(self.abort.get_or_insert(failure.into())),
        }
    }

    /// Call it once a tick while others wait for memory. Those may hold the very space that this
    /// waits for, so after a whole tick it gets out of their way.
    pub fn yield_memory(&mut self, cx: &Context) {
        let Some((_, ticks)) = &mut self.space_request else { return };
        *ticks += 1;
        for lane in self.lanes.iter_mut().filter(|_| *ticks > 1) {
            if let ChunkState::Checked(_, buf, _) = lane
                && buf.spill(&cx.memory.quota)
            {
                buf.leave_account();
            }
        }
    }

    fn fetch(
        &mut self,
        index: RequestIndex,
        lane: usize,
        caller: &Caller,
        cx: &mut Context,
    ) -> Result<(), Resource> {
        let (offset, payload) = (self.next_fetch, self.draft.payload_at(self.next_fetch));
        let mut slice =
            cx.take(caller, Purpose::Write(self.drive), payload.end.next_multiple_of(PAGE))?.slice(payload);
        cx.clients.tally(caller.client).received_bytes += slice.size() as u64;
        self.lanes[lane] = if self.inline.is_empty() {
            cx.fetch(caller, index.fetch_tag(lane), offset, slice);
            ChunkState::Fetching(offset)
        } else {
            slice.bytes_mut().copy_from_slice(&self.inline);
            ChunkState::Fetched(offset, slice.into_buf())
        };
        self.next_fetch = offset + CHUNK;
        Ok(())
    }

    /// `None` means that the transport has cancelled the fetch.
    pub fn on_fetched(&mut self, lane: usize, buf: Option<Buf>) {
        let ChunkState::Fetching(offset) = std::mem::take(&mut self.lanes[lane]) else {
            unreachable!("a lane outlives its fetch")
        };
        match buf {
            Some(buf) => self.lanes[lane] = ChunkState::Fetched(offset, buf),
            None => drop(self.abort.get_or_insert(Abort::Cancelled)),
        }
    }

    /// Takes a lane one state further, if it can go on. Returns whether it did.
    fn advance_lane(&mut self, index: RequestIndex, lane: usize, cx: &mut Context) -> bool {
        if matches!(self.lanes[lane], ChunkState::Free | ChunkState::Fetching(_) | ChunkState::Writing(_)) {
            return false;
        }
        let has_moved;
        (self.lanes[lane], has_moved) = match std::mem::take(&mut self.lanes[lane]) {
            _ if self.abort.is_some() => (ChunkState::Free, true),
            ChunkState::Fetched(offset, buf) => match self.verify(offset, &buf, cx) {
                Ok(crcs) => (ChunkState::Checked(offset, buf, crcs), true),
                Err(failure) => {
                    self.abort = Some(failure.into());
                    (ChunkState::Free, true)
                }
            },
            ChunkState::Checked(offset, buf, crcs) => match self.place(offset, index, cx) {
                Some(first) => {
                    let is_whole = first.len == self.draft.chunk_len(offset);
                    (ChunkState::Placed(first, buf, is_whole.then_some(crcs)), true)
                }
                None => (ChunkState::Checked(offset, buf, crcs), false),
            },
            ChunkState::Placed(record, mut buf, crcs) => match buf.restore() {
                true => (self.write(record, buf, crcs, Tag::Request(index, lane), cx), true),
                false => (ChunkState::Placed(record, buf, crcs), false),
            },
            ChunkState::Free | ChunkState::Fetching(_) | ChunkState::Writing(_) => {
                unreachable!("they were left alone above")
            }
        };
        has_moved
    }

    fn verify(&mut self, offset: ValueOffset, buf: &[u8], cx: &Context) -> Result<BlockCrcs, Failure> {
        let payload = &buf[self.draft.payload_at(offset)];
        let crcs = cx.stopwatch.time(LoopPhase::Crc, || BlockCrcs::of(payload));
        cx.counters().bytes_in.add(payload.len() as u64);
        if self.digests.is_empty() || crcs.digest().to_le_bytes() == self.digests[offset.chunk()] {
            self.draft.note_chunk(&crcs, payload);
            return Ok(crcs);
        }
        cx.counters().checksum_errors.add(1);
        let key = Escaped(self.draft.key());
        Err(Status::Corrupt.because(format!(
            "a value was damaged on its way here and was not stored; send key \"{key}\" again"
        )))
    }

    /// The first record of the chunk at `offset`. `None` while it, or the chunk before it, waits for space.
    fn place(&mut self, offset: ValueOffset, index: RequestIndex, cx: &mut Context) -> Option<Record> {
        if offset != self.last_placed.map_or(ValueOffset(0), |record| record.offset + CHUNK)
            || (offset == self.draft.placed() && !self.reserve(index, cx))
        {
            return None;
        }
        let next = self.draft.record_after(self.last_placed.as_ref());
        let mut records = std::iter::successors(next, |record| self.draft.record_after(Some(record)));
        self.last_placed = records.find(|record| record.offset == offset);
        self.last_placed
    }

    fn write(
        &self,
        record: Record,
        mut buf: Buf,
        crcs: Option<BlockCrcs>,
        tag: Tag,
        cx: &mut Context,
    ) -> ChunkState {
        let start = record.offset.within_chunk();
        let place = start..start + record.extent.pages.buffer_len();
        let crcs_of = |payload: &[u8]| crcs.unwrap_or_else(|| BlockCrcs::of(payload));
        cx.drive(self.drive).check_of_draft(&self.draft, &record).seal(
            self.draft.key(),
            crcs_of,
            &mut buf[place.clone()],
        );
        cx.submit(self.drive, tag, Command::Write(record.extent.start, buf.slice(place)));
        ChunkState::Writing(record)
    }

    pub fn on_written(&mut self, lane: usize, outcome: Result<Buf, IoError>, cx: &Context) {
        let ChunkState::Writing(record) = std::mem::take(&mut self.lanes[lane]) else {
            unreachable!("a lane outlives its write")
        };
        let rest_of_the_chunk =
            self.draft.record_after(Some(&record)).filter(|next| next.offset.within_chunk() > 0);
        match (outcome, rest_of_the_chunk) {
            (Ok(buf), Some(next)) => self.lanes[lane] = ChunkState::Placed(next, buf, None),
            (Ok(_), None) => {}
            (Err(error), _) if error.is_no_space() => {
                self.abort.get_or_insert_with(|| cx.drive(self.drive).no_space_below().into());
            }
            (Err(error), _) => self.fail_writing(error, cx),
        }
    }

    fn fail_writing(&mut self, error: IoError, cx: &Context) {
        let (drive, key) = (cx.drive(self.drive), Escaped(self.draft.key()));
        drive.health.note_io_error();
        let report = || {
            let (name, advice) = (&drive.name, error.advice());
            let text =
                format!("drive {name} failed ({error}) to write key \"{key}\", which is unchanged{advice}");
            tracing::error!(drive = name, %key, "{text}");
            Status::Io.because(text)
        };
        self.abort.get_or_insert_with(|| drive.check_available().err().unwrap_or_else(report).into());
    }

    /// The change to commit; or why there is none, with the space given back.
    fn finish(self, cx: &Context) -> Result<Change, Abort> {
        assert!(self.lanes.iter().all(|lane| matches!(lane, ChunkState::Free)), "a chunk is still in flight");
        let Self { drive, condition, expiry, attributes, is_a_copy, draft, claim, abort, .. } = self;
        if let Some(claim) = claim {
            cx.drive(drive).end_claim(claim);
        }
        match abort {
            None => {
                let (sort_key, kind) = (draft.sort_key(), ChangeKind::Write(expiry));
                Ok(Change {
                    drive,
                    sort_key,
                    condition,
                    entry: Entry::Put(draft.finish(attributes)),
                    kind,
                    is_a_copy,
                })
            }
            Some(abort) => {
                cx.drive(drive).discard(draft);
                Err(abort)
            }
        }
    }
}

/// The last step of a PUT, and all of a DELETE or an EXPIRE: the drive's owner commits the change, and then we reply.
pub enum Committing {
    /// It may have to wait for its [turn](super::write_order).
    Ready(Change),
    Sent,
    /// It reached the owner after its deadline, so its client may have reported "outcome unknown".
    Late(Change),
    /// Since when it has waited for a new deadline. `None` once its space has been given back.
    AwaitingRenewal(Instant, Option<Change>),
    Decided(Answer),
}

impl Committing {
    fn send(&mut self, change: Change, index: RequestIndex, caller: &Caller, cx: &mut Context) -> Progress {
        // A pause waits for the writes before it, so only a shard that was stripped of its slots gets here.
        let slot = change.sort_key.slot();
        if Some(caller.client) != cx.learner
            && (!cx.routing.served.contains(slot) || cx.routing.awaited.contains(slot))
        {
            change.abandon(&cx.shard_state.shard);
            return cx.answer(
                caller,
                &Status::Unavailable.because("this shard no longer serves the key; try again").into(),
            );
        }
        let (client, is_backed) = (cx.clients.get_mut(caller.client), cx.routing.is_backed(slot));
        if client.write_order.has_a_gap {
            change.abandon(&cx.shard_state.shard);
            return Progress::Done;
        } else if !client.write_order.may_commit(index, change.drive, is_backed) {
            *self = Self::Ready(change);
            return Progress::Pending;
        }
        let owner = cx.shard_state.owner_of(change.drive);
        cx.post(owner, Message::Commit(cx.requester(index), change, caller.deadline));
        cx.resume_writes(caller.client);
        Progress::Pending
    }

    pub fn advance(&mut self, index: RequestIndex, caller: &Caller, cx: &mut Context) -> Progress {
        match std::mem::replace(self, Self::Sent) {
            Self::Ready(change) => self.send(change, index, caller, cx),
            Self::Sent => Progress::Pending,
            Self::Late(change) if cx.clients.get(caller.client).connection.is_some() => {
                cx.counters().late_writes.add(1);
                cx.clients.await_renewal(caller, index);
                cx.report_late(caller);
                *self = Self::AwaitingRenewal(cx.now, Some(change));
                Progress::Pending
            }
            // One that awaits a renewal is advanced only when its connection closes.
            Self::Late(change) | Self::AwaitingRenewal(_, Some(change)) => {
                change.abandon(&cx.shard_state.shard);
                Progress::Done
            }
            Self::AwaitingRenewal(_, None) => Progress::Done,
            Self::Decided(answer) => cx.answer(caller, &answer),
        }
    }

    /// Takes the owner's answer, which is `Late` or `Decided`.
    pub fn on_returned(&mut self, state: Self) {
        assert!(matches!(std::mem::replace(self, state), Self::Sent), "the owner answers a change once");
    }

    pub fn on_renewed(&mut self) {
        let Self::AwaitingRenewal(_, change) = self else { unreachable!("only a late write is renewed") };
        let dropped = "the write was dropped, since its client did not renew its deadline in time; poll the client \
                       more often, and write it again";
        *self = change
            .take()
            .map_or_else(|| Self::Decided(Status::Unavailable.because(dropped).into()), Self::Ready);
    }

    /// Frees the space of a late write whose client has stalled for `limit`.
    pub fn expire(&mut self, limit: Duration, cx: &Context) {
        if let Self::AwaitingRenewal(since, change) = self
            && let Some(change) = change.take_if(|_| cx.now.saturating_duration_since(*since) > limit)
        {
            change.abandon(&cx.shard_state.shard);
        }
    }
}
