//! Reading all that a drive holds in the background, at a limited rate: the metadata, then each record.
//!
//! It holds a value only while it reads one of its records. A PUT that needs the space waits for that read.
//!
//! It gives way to requests: while this worker has any at the drive it keeps one read in flight, and it takes
//! only spare memory. After a tick in which there was too little of that, it is overdue and goes first.
//! A pass that has fallen behind gives way only by keeping to its rate, until it has caught up.

use std::time::{Duration, Instant};

use super::context::Context;
use super::metadata_scrub::MetadataScrubber;
use super::queues::Tag;
use super::rate_limiter::RateLimiter;
use super::times::TICK;
use crate::config::{ScrubPace, ScrubWork};
use nvmerail_device::{Command, DriveId, IoError};
use nvmerail_proto::limits::PAGE;
use nvmerail_proto::wire::Version;
use nvmerail_store::{Drive, Hold, Journal, Record, SortKey};
use nvmerail_sys::memory::Buf;

/// How often the superblocks are read, which is how an idle node notices a pulled drive.
const PROBE_INTERVAL: Duration = Duration::from_secs(5);
/// More than a partition of the index holds.
const EXPECTED_KEYS: usize = 1024;
/// A pass is judged by its own speed once it has done one part in this many, or should have.
const TELLING_SHARE: f64 = 16.0;
/// 2^32 divided by the golden ratio. Its first n multiples leave no gap wider than 1.9 / n of the whole.
const GOLDEN: u32 = 0x9e37_79b9;

pub struct Scrubber {
    drive: DriveId,
    pace: ScrubPace,
    last_tick: Option<Instant>,
    next_probe: Option<Instant>,
    next_pass: Option<Instant>,
    limiter: RateLimiter,
    pass: Option<Pass>,
    /// What is left of the current partition.
    values: Vec<(SortKey, Version)>,
    lanes: Vec<Lane>,
    /// The reads that it has in flight, and the most that it may have with spare memory.
    in_flight: usize,
    depth: usize,
    /// Whether a read has found no memory in this tick.
    has_lacked_memory: bool,
    is_overdue: bool,
    is_behind: bool,
    /// The bytes of the buffers that it has taken ahead of the requests.
    claimed: usize,
}

struct Pass {
    began: Instant,
    /// It goes from `start` to the end of the index, and then from the beginning back to there.
    start: SortKey,
    next: Option<SortKey>,
    has_wrapped: bool,
    records_read: u64,
}

impl Pass {
    fn begin(now: Instant, drive: &Drive) -> Self {
        // Each mount starts in a wide gap between the earlier starts, so short runs add up to a pass.
        let start =
            drive.index.spread(1, GOLDEN.wrapping_mul(drive.superblock.epoch)).next().unwrap_or_default();
        Self { began: now, start, next: Some(start), has_wrapped: false, records_read: 0 }
    }

    fn share_done(&self, drive: &Drive) -> f64 {
        (self.records_read as f64 / drive.usage().records.max(1) as f64).min(1.0)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Memory {
    Spare,
    /// Any that is free, though requests wait for it.
    Claimed,
}

/// Reads one value, a record at a time.
#[derive(Default)]
struct Lane {
    value: Option<(SortKey, Version)>,
    last_read: Option<Record>,
    has_found_fault: bool,
    /// With how much of the buffer is full after this read. A scattered value takes several.
    reading: Option<(Hold, Record, usize)>,
    /// Its part of the scrubber's.
    claimed: usize,
}

impl Scrubber {
    pub fn new(drive: DriveId, pace: ScrubPace) -> Self {
        Self {
            drive,
            pace,
            last_tick: None,
            next_probe: None,
            next_pass: None,
            limiter: RateLimiter::new(pace.rate),
            pass: None,
            values: Vec::with_capacity(EXPECTED_KEYS),
            lanes: Vec::new(),
            in_flight: 0,
            depth: 1,
            has_lacked_memory: false,
            is_overdue: false,
            is_behind: false,
            claimed: 0,
        }
    }

    pub fn tick(&mut self, now: Instant, drive: &Drive, journal: &Journal, metadata: &mut MetadataScrubber) {
        if drive.health.take_suspicion() || now >= *self.next_probe.get_or_insert(now) {
            self.next_probe = Some(now + PROBE_INTERVAL);
            metadata.probe();
        }
        if self.limiter.is_off() {
            return;
        }
        self.set_pace(now, drive);
        self.is_overdue = (std::mem::take(&mut self.has_lacked_memory) && self.is_due()) || self.is_behind;
        self.limiter.tick();
        if self.limiter.left() > 0 && self.pass.is_none() && now >= *self.next_pass.get_or_insert(now) {
            self.next_pass = Some(now + self.pace.interval);
            self.pass = Some(Pass::begin(now, drive));
            metadata.begin_walk(journal);
        }
    }

    fn set_pace(&mut self, now: Instant, drive: &Drive) {
        let usage = drive.usage();
        let work = ScrubWork {
            records: usage.records,
            record_bytes: usage.pages.bytes(),
            // Both copies of the checkpoint, and a page for each group of the index.
            other_bytes: 2 * usage.bytes + (drive.index.group_count() * PAGE) as u64,
        };
        let rate = self.pace.rate_for(work);
        if self.pace.pass_time.is_some() {
            // A worker sleeps for a tick after its last read, so its ticks are up to twice as far apart.
            let since = self.last_tick.replace(now).map_or(TICK, |last| now - last);
            self.limiter.set_rate(rate, since.clamp(TICK, 2 * TICK));
        }
        self.is_behind = (self.pass.as_ref())
            .is_some_and(|pass| self.pace.is_behind(work, now - pass.began, pass.records_read));
        self.depth = self.pace.depth_for(work);
        self.lanes.resize_with(self.lanes.len().max(self.depth).max(self.claim_depth()), Lane::default);

        let planned = Duration::from_secs(work.cost() / rate);
        let projected = self.pass.as_ref().map_or(Duration::ZERO, |pass| {
            let done = pass.share_done(drive);
            (now - pass.began).div_f64(done.max(1.0 / TELLING_SHARE))
        });
        drive.note_scrub_pace(rate, planned.max(projected));
    }

    fn is_due(&self) -> bool {
        self.limiter.left() > 0 && self.pass.is_some()
    }

    /// Returns whether it did anything.
    #[inline]
    pub fn advance(
        &mut self,
        journal: &mut Journal,
        metadata: &mut MetadataScrubber,
        cx: &mut Context,
    ) -> bool {
        let is_due = self.is_due() && self.in_flight < self.depth;
        let spent = match metadata.advance(journal, is_due, cx) {
            None if is_due && !metadata.is_walking() => self.read_next(Memory::Spare, cx),
            spent => spent,
        };
        self.limiter.spend(spent.unwrap_or(0));
        spent.is_some()
    }

    pub fn is_overdue(&self) -> bool {
        self.is_overdue && self.is_due()
    }

    pub fn is_behind(&self) -> bool {
        self.is_behind
    }

    pub fn claimed(&self) -> usize {
        self.claimed
    }

    pub fn is_reading(&self) -> bool {
        self.in_flight > 0
    }

    fn claim_depth(&self) -> usize {
        if self.is_behind { ScrubPace::MAX_DEPTH } else { 1 }
    }

    /// Reads with any buffer that is free, though requests wait for it.
    pub fn claim_memory(&mut self, cx: &mut Context) {
        if self.in_flight < self.claim_depth()
            && let Some(bytes) = self.read_next(Memory::Claimed, cx)
        {
            self.limiter.spend(bytes);
        }
    }

    /// Returns what that cost, or `None` if it has to wait.
    fn read_next(&mut self, memory: Memory, cx: &mut Context) -> Option<usize> {
        if self.is_reading() && cx.queues.load(self.drive).queued > 0 && memory == Memory::Spare {
            return None;
        }
        let is_begun = |lane: &Lane| lane.value.is_some() && lane.reading.is_none();
        let free = || self.lanes.iter().position(|lane| lane.value.is_none());
        let number = self.lanes.iter().position(is_begun).or_else(free)?;
        let lane = &mut self.lanes[number];
        lane.value = lane.value.or_else(|| self.values.pop());
        let drive = cx.drive(self.drive);
        let Some((sort_key, version)) = lane.value else { return self.next_partition(drive) };
        let next = drive.index.with_version(sort_key, version, |mut value| {
            let record = value.record_after(lane.last_read.as_ref())?;
            let pages = if record.has_header { record.extent.pages } else { value.pages() };
            Some((value.hold(sort_key), record, pages.buffer_len()))
        });
        let Some((value, record, len)) = next.flatten() else {
            *lane = Lane::default();
            return Some(0);
        };
        let buf = match memory {
            Memory::Spare => cx.memory.take_if_spare(len),
            Memory::Claimed => cx.memory.arena.take(len),
        };
        let Some(buf) = buf else {
            drive.release(&mut { value });
            self.has_lacked_memory = true;
            return None;
        };
        lane.claimed = if memory == Memory::Claimed { len } else { 0 };
        self.claimed += lane.claimed;
        self.in_flight += 1;
        self.read(number, value, record, buf, cx);
        Some(len.max(ScrubWork::MIN_CHARGE))
    }

    fn read(&mut self, number: usize, value: Hold, record: Record, buf: Buf, cx: &mut Context) {
        let start = if record.has_header { 0 } else { record.offset.0 };
        let filled = start + record.extent.pages.buffer_len();
        let mut slice = buf.slice(start..filled);
        // The buffer may hold this very record, and a read that moved nothing would pass.
        slice.bytes_mut()[..8].fill(0xa5);
        cx.submit(self.drive, Tag::Scrub(number), Command::Read(record.extent.start, slice));
        self.lanes[number].reading = Some((value, record, filled));
    }

    /// After the last one it ends the pass, once the reads are back.
    fn next_partition(&mut self, drive: &Drive) -> Option<usize> {
        let pass = self.pass.as_mut()?;
        if pass.next.is_none() && !std::mem::replace(&mut pass.has_wrapped, true) {
            pass.next = Some(SortKey::default());
        }
        if let Some(from) = pass.next.filter(|&next| !pass.has_wrapped || next < pass.start) {
            drive.health.scrub_progress.set(pass.share_done(drive).to_bits());
            pass.next =
                drive.index.scan(from, |value| self.values.push((SortKey::of(value.key()), value.version())));
        } else if self.in_flight == 0 {
            self.pass = None;
            drive.health.scrub_progress.set(1_f64.to_bits());
            drive.health.scrub_passes.add(1);
        } else {
            return None;
        }
        Some(PAGE)
    }

    pub fn on_read(
        &mut self,
        number: usize,
        buf: Option<Buf>,
        result: Result<(), IoError>,
        cx: &mut Context,
    ) {
        let (lane, drive) = (&mut self.lanes[number], cx.drive(self.drive));
        let (value, record, filled) = lane.reading.take().expect("a value is held for its read");
        self.pass.iter_mut().for_each(|pass| pass.records_read += 1);
        let buf = match result.and_then(|()| buf.ok_or(IoError::Gone)) {
            Ok(buf) if filled < buf.len() => {
                let next = drive.held(&value, |value| value.record_after(Some(&record)));
                return self.read(number, value, next.expect("its extents fill the buffer"), buf, cx);
            }
            done => done,
        };
        self.in_flight -= 1;
        self.claimed -= lane.claimed;
        let checked = buf.map(|buf| {
            drive.health.scrubbed_bytes.add(buf.len() as u64);
            drive.check_of(&value, &record).check_whole(&buf)
        });
        let is_faulty = checked != Ok(Ok(()));
        lane.has_found_fault |= is_faulty;
        let is_last = !record.has_header || record.end().0 == value.size();
        match checked {
            Ok(Ok(())) if !lane.has_found_fault && is_last => drive.note_sound(&value),
            Ok(Ok(())) => {}
            Ok(Err(damage)) => drop(drive.report_damage(&value, damage)),
            Err(error) => drop(drive.report_unreadable(&value, error)),
        }
        if is_faulty {
            cx.ask_for_repair(self.drive, &value, None);
        }
        cx.drive(self.drive).release(&mut { value });
        *lane =
            if is_last { Lane::default() } else { Lane { last_read: Some(record), ..std::mem::take(lane) } };
    }
}
