//! Checking both copies of a drive's metadata while it serves, and rewriting one that is damaged or out of date.
//!
//! The superblocks double as the test of whether the drive is still there. It shares the journal's
//! flushes, and no checkpoint may end while it writes: that would free the page for new contents.

use std::sync::Arc;

use super::context::Context;
use super::message::Amendment;
use super::queues::Tag;
use nvmerail_device::{Command, DriveId, IoError, PageNo};
use nvmerail_proto::limits::{PAGE, narrow};
use nvmerail_store::{Area, BATCH_PAGES, Drive, Journal, Superblock, Verdict};
use nvmerail_sys::memory::Buf;

/// Its buffer holds a run of the first copy, and from here on the same run of the second.
const RUN: usize = BATCH_PAGES / 2;
/// One for each copy of the superblock.
const MAX_REWRITES: usize = 2;

#[derive(Clone, Copy)]
struct Run {
    area: Area,
    first: u64,
    pages: usize,
    is_readable: [bool; 2],
}

#[derive(Clone, Copy)]
enum RepairState {
    Idle,
    /// With which of the two copies.
    Reading(Run, usize),
    Read(Run),
    Writing,
    NeedsFlush,
    Flushing,
}

/// The scrub's progress through the checkpoint and then the journal.
struct Walk {
    area: Area,
    left: std::ops::Range<u64>,
    /// After a run with a fault in it, its pages are read one by one.
    singly_until: u64,
}

pub struct MetadataScrubber {
    drive: DriveId,
    buf: Option<Buf>,
    state: RepairState,
    walk: Option<Walk>,
    /// What both superblocks are to say.
    superblock: Superblock,
    /// While they are due for a check, how often they have been read again.
    rereads: Option<usize>,
    amendment: Option<Amendment>,
    /// While its map is being written: all of its pages, and how many have been sent.
    map_pages: Option<(Vec<PageNo>, usize)>,
}

impl MetadataScrubber {
    pub fn new(id: DriveId, drive: &Drive, buf: Buf) -> Self {
        Self {
            drive: id,
            buf: Some(buf),
            state: RepairState::Idle,
            walk: None,
            superblock: drive.superblock.clone(),
            rereads: None,
            amendment: None,
            map_pages: None,
        }
    }

    pub fn probe(&mut self) {
        self.rereads.get_or_insert(0);
    }

    /// The next one may come only once this one has been answered.
    pub fn amend(&mut self, amendment: Amendment, drive: &Drive) {
        let stored = &mut self.superblock.stored_map;
        let new_map = amendment.map.as_ref().filter(|map| !stored.is(map));
        self.map_pages = new_map.and_then(|map| stored.make_room(map.len(), drive)).map(|pages| (pages, 0));
        self.superblock.follow(&amendment.newest);
        self.superblock.epoch = amendment.newest.epoch;
        (self.rereads, self.amendment) = (Some(0), Some(amendment));
    }

    /// Writes the next pages of the amendment's map, which are flushed like a repair. The superblocks name them last.
    fn write_map(&mut self, cx: &mut Context) {
        let (Some((pages, sent)), Some(Amendment { map: Some(map), .. })) =
            (&mut self.map_pages, &self.amendment)
        else {
            unreachable!("a map is written for an amendment")
        };
        let Some(run) = pages[*sent..].chunk_by(|a, b| a.0 + 1 == b.0).next() else {
            self.superblock.stored_map.switch_to(map);
            (self.map_pages, self.rereads) = (None, Some(0));
            return;
        };
        let (rest, count) = (&map[*sent * PAGE..], run.len().min(BATCH_PAGES));
        let mut slice = self.buf.take().expect("it has one I/O at a time").slice(0..count * PAGE);
        let (used, padding) = slice.bytes_mut().split_at_mut(rest.len().min(count * PAGE));
        used.copy_from_slice(&rest[..used.len()]);
        padding.fill(0);
        cx.submit(self.drive, Tag::Metadata, Command::Write(run[0], slice));
        (*sent, self.state) = (*sent + count, RepairState::Writing);
    }

    pub fn begin_walk(&mut self, journal: &Journal) {
        self.walk_area(journal.current_checkpoint(), journal);
    }

    fn walk_area(&mut self, area: Area, journal: &Journal) {
        self.walk = Some(Walk { area, left: journal.live_pages(area), singly_until: 0 });
    }

    pub fn is_walking(&self) -> bool {
        self.walk.is_some()
    }

    pub fn is_writing(&self) -> bool {
        matches!(self.state, RepairState::Writing)
    }

    /// Returns the bytes that it began to read for the walk, or `None` if it did nothing.
    pub fn advance(&mut self, journal: &mut Journal, may_walk: bool, cx: &mut Context) -> Option<usize> {
        match self.state {
            RepairState::Read(run) => self.validate(run, journal, cx),
            RepairState::Idle if self.map_pages.is_some() => self.write_map(cx),
            RepairState::Idle if self.rereads.is_some() => self.read(Area::Superblock, 0, 1, cx),
            RepairState::Idle if may_walk && self.is_walking() => return Some(self.walk_on(journal, cx)),
            _ => return None,
        }
        Some(0)
    }

    fn walk_on(&mut self, journal: &Journal, cx: &mut Context) -> usize {
        let Some(Walk { area, left, singly_until }) = &mut self.walk else { return 0 };
        let (area, live) = (*area, journal.live_pages(*area));
        *left = left.start.max(live.start)..left.end.min(live.end);
        if left.is_empty() {
            if area == Area::Journal {
                self.walk = None
            } else {
                self.walk_area(Area::Journal, journal)
            }
            return 0;
        }
        let most =
            if left.start < *singly_until { 1 } else { narrow((left.end - left.start).min(RUN as u64)) };
        let (first, (_, pages)) =
            (left.start, area.place(cx.drive(self.drive).layout()).run(left.start, most));
        self.read(area, first, pages, cx);
        2 * pages * PAGE
    }

    fn read(&mut self, area: Area, first: u64, pages: usize, cx: &mut Context) {
        self.read_copy(Run { area, first, pages, is_readable: [false; 2] }, 0, cx);
    }

    fn read_copy(&mut self, run: Run, copy: usize, cx: &mut Context) {
        let (places, _) = run.area.place(cx.drive(self.drive).layout()).run(run.first, run.pages);
        let buf = self.buf.take().expect("it has one I/O at a time");
        let mut slice = buf.slice(copy * RUN * PAGE..(copy * RUN + run.pages) * PAGE);
        // Or a read that moved nothing would pass, on what the last one left.
        slice.bytes_mut().fill(0);
        cx.submit(self.drive, Tag::Metadata, Command::Read(places[copy], slice));
        self.state = RepairState::Reading(run, copy);
    }

    /// A failed write has failed the drive instead, unless it only found no space. The next pass repeats that one.
    pub fn on_io(&mut self, buf: Option<Buf>, result: Result<(), IoError>, cx: &mut Context) {
        self.buf = buf;
        match self.state {
            RepairState::Reading(mut run, copy) => {
                run.is_readable[copy] = result.is_ok();
                if copy == 0 { self.read_copy(run, 1, cx) } else { self.state = RepairState::Read(run) }
            }
            _ => {
                self.map_pages.take_if(|_| result.is_err());
                self.state = RepairState::NeedsFlush;
            }
        }
    }

    fn validate(&mut self, run: Run, journal: &mut Journal, cx: &mut Context) {
        self.state = RepairState::Idle;
        let buf = self.buf.as_deref().expect("both reads are back");
        let verdict_on = |page: usize| {
            let copies =
                [0, 1].map(|copy| run.is_readable[copy].then(|| &buf[(copy * RUN + page) * PAGE..][..PAGE]));
            let page_number = run.first + page as u64;
            match run.area {
                Area::Superblock => self.superblock.audit(copies, cx.drive(self.drive).superblock.epoch),
                area if journal.live_pages(area).contains(&page_number) => {
                    journal.audit(&self.superblock, area, page_number, copies)
                }
                _ => Verdict::Intact,
            }
        };
        let verdict = (0..run.pages).map(verdict_on).find(|&verdict| verdict != Verdict::Intact);
        if run.area == Area::Superblock {
            return self.validate_superblocks(run, verdict, cx);
        }
        let Some(walk) = &mut self.walk else { return };
        let end = run.first + run.pages as u64;
        match verdict {
            Some(_) if run.pages > 1 => return walk.singly_until = end,
            _ => walk.left.start = end,
        }
        match verdict {
            Some(Verdict::Rewrite(copy)) => self.rewrite(run, copy, 1 - copy, cx),
            Some(_) => {
                let name = &cx.drive(self.drive).name;
                tracing::error!(
                    drive = name,
                    "drive {name}: a page of metadata is lost in both copies; writing a new checkpoint"
                );
                journal.demand_checkpoint();
            }
            None => {}
        }
    }

    fn validate_superblocks(&mut self, run: Run, verdict: Option<Verdict>, cx: &mut Context) {
        let (rereads, expected) = (self.rereads.take().unwrap_or(0), self.superblock.encode());
        let buf = self.buf.as_mut().expect("both reads are back");
        let is_right = |copy: usize| run.is_readable[copy] && buf[copy * RUN * PAGE..][..PAGE] == expected;
        match verdict {
            // A drive that was wiped between the two reads must fail, not get its superblock back.
            Some(Verdict::Rewrite(_)) if rereads == 0 => self.rereads = Some(1),
            Some(Verdict::Rewrite(copy)) if rereads <= MAX_REWRITES => {
                buf[..PAGE].copy_from_slice(&expected);
                self.rereads = Some(rereads + 1);
                self.rewrite(run, copy, 0, cx);
            }
            _ if is_right(0) || is_right(1) => {
                if let Some(Amendment { map, waiter, .. }) =
                    self.amendment.take_if(|_| self.map_pages.is_none())
                {
                    let _ = waiter.send(map.is_some_and(|map| self.superblock.stored_map.is(&map)));
                    cx.shard_state.moves.wake_coordinator();
                }
            }
            _ if run.is_readable == [false; 2] => {
                cx.drive(self.drive).fail("it can no longer be read".to_owned())
            }
            _ => cx.drive(self.drive).fail("something has overwritten its superblocks".to_owned()),
        }
    }

    /// Writes the first page of one half of the buffer over one copy.
    fn rewrite(&mut self, run: Run, copy: usize, half: usize, cx: &mut Context) {
        let shard_state = Arc::clone(&cx.shard_state);
        let drive = shard_state.shard.drive(self.drive);
        if self.amendment.is_none() {
            drive.health.repaired_pages.add(1);
            // A sector that stays bad is rewritten at every probe, and must not fill the log.
            if drive.health.repaired_pages.get().is_power_of_two() {
                let name = &drive.name;
                tracing::warn!(
                    drive = name,
                    "drive {name}: rewriting a page of metadata from its other copy"
                );
            }
        }
        let (places, _) = run.area.place(drive.layout()).run(run.first, 1);
        let page =
            self.buf.take().expect("both reads are back").slice(half * RUN * PAGE..(half * RUN + 1) * PAGE);
        cx.submit(self.drive, Tag::Metadata, Command::Write(places[copy], page));
        self.state = RepairState::Writing;
    }

    pub fn needs_flush(&self) -> bool {
        matches!(self.state, RepairState::NeedsFlush)
    }

    pub fn flush_sent(&mut self) {
        if self.needs_flush() {
            self.state = RepairState::Flushing;
        }
    }

    pub fn flush_done(&mut self) {
        if matches!(self.state, RepairState::Flushing) {
            self.state = RepairState::Idle;
        }
    }
}
