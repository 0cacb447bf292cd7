//! Reading all that a drive holds in the background, at a limited rate: the metadata, then each record.
//!
//! It has one read in flight, and holds a value only for that read. A PUT that needs the space waits for it.

use std::time::{Duration, Instant};

use super::context::Context;
use super::metadata_scrub::MetadataScrubber;
use super::queues::Tag;
use super::rate_limiter::RateLimiter;
use crate::config::ScrubPace;
use nvmerail_device::{Command, DriveId, IoError};
use nvmerail_proto::limits::{CHUNK, PAGE};
use nvmerail_proto::placement::KeyHash;
use nvmerail_proto::wire::Version;
use nvmerail_store::{Drive, Journal, Record, Value};
use nvmerail_sys::memory::Buf;

/// How often the superblocks are read, which is how an idle node notices a pulled drive.
const PROBE_INTERVAL: Duration = Duration::from_secs(5);
/// A small read counts as this much, so that the rate also bounds the wake-ups of an idle node.
const MIN_CHARGE: usize = CHUNK / 2;
/// Twice what a partition of a full index holds.
const EXPECTED_KEYS: usize = 4096;

pub struct Scrubber {
    drive: DriveId,
    interval: Duration,
    next_probe: Option<Instant>,
    next_pass: Option<Instant>,
    limiter: RateLimiter,
    /// During a pass, the partitions of the index that it has not begun.
    partitions_left: Option<usize>,
    /// What is left of the current partition, and of the last value of that.
    values: Vec<(KeyHash, Version)>,
    next_record: usize,
    is_sound_so_far: bool,
    reading: Option<(Value, Record)>,
}

impl Scrubber {
    pub fn new(drive: DriveId, pace: ScrubPace) -> Self {
        Self {
            drive,
            interval: pace.interval,
            next_probe: None,
            next_pass: None,
            limiter: RateLimiter::new(pace.rate),
            partitions_left: None,
            values: Vec::with_capacity(EXPECTED_KEYS),
            next_record: 0,
            is_sound_so_far: true,
            reading: None,
        }
    }

    pub fn tick(&mut self, now: Instant, drive: &Drive, journal: &Journal, metadata: &mut MetadataScrubber) {
        if drive.health.take_suspicion() || now >= *self.next_probe.get_or_insert(now) {
            self.next_probe = Some(now + PROBE_INTERVAL);
            metadata.probe();
        }
        self.limiter.tick();
        if self.limiter.left() > 0
            && self.partitions_left.is_none()
            && now >= *self.next_pass.get_or_insert(now)
        {
            self.next_pass = Some(now + self.interval);
            self.partitions_left = Some(drive.index.partition_count());
            metadata.begin_walk(journal);
        }
    }

    /// Returns whether it did anything.
    #[inline]
    pub fn advance(
        &mut self,
        journal: &mut Journal,
        metadata: &mut MetadataScrubber,
        cx: &mut Context,
    ) -> bool {
        let is_due = self.limiter.left() > 0 && self.partitions_left.is_some() && self.reading.is_none();
        let spent = match metadata.advance(journal, is_due, cx) {
            None if is_due && !metadata.is_walking() => self.read_next(cx),
            spent => spent,
        };
        self.limiter.spend(spent.unwrap_or(0));
        spent.is_some()
    }

    /// Returns what that cost, or `None` if requests need the memory.
    fn read_next(&mut self, cx: &mut Context) -> Option<usize> {
        let Some(&(hash, version)) = self.values.last() else {
            self.next_partition(cx.drive(self.drive));
            return Some(PAGE);
        };
        let held = cx.drive(self.drive).index.hold_version(hash, version);
        let record = held.as_ref().and_then(|value| value.records().nth(self.next_record));
        let len = record.map_or(0, |record| record.extent.pages.buffer_len());
        match (held, record, record.and_then(|_| cx.memory.take_if_spare(len))) {
            (Some(value), Some(record), Some(mut buf)) => {
                // The buffer may hold this very record, and a read that moved nothing would pass.
                buf[..8].fill(0);
                cx.submit(self.drive, Tag::Scrub, Command::Read(record.extent.start, buf.slice(0..len)));
                self.reading = Some((value, record));
                self.next_record += 1;
                Some(len.max(MIN_CHARGE))
            }
            (held, record, _) => {
                held.into_iter().for_each(|value| cx.drive(self.drive).release(value));
                record.is_none().then(|| {
                    self.values.pop();
                    (self.next_record, self.is_sound_so_far) = (0, true);
                    0
                })
            }
        }
    }

    fn next_partition(&mut self, drive: &Drive) {
        let finished = drive.index.partition_count() - self.partitions_left.unwrap_or(0);
        drive.health.scrubbed_partitions.set(finished as u64);
        self.partitions_left = self.partitions_left.and_then(|left| left.checked_sub(1));
        let Some(left) = self.partitions_left else { return drive.health.scrub_passes.add(1) };
        // Each mount starts elsewhere, so that a node which restarts often still covers everything.
        let start = KeyHash::of(&drive.superblock.epoch.to_le_bytes());
        let partition = (drive.index.partition_of(start) + left) % drive.index.partition_count();
        drive.index.scan(partition, |values| {
            self.values.extend(values.map(|value| (KeyHash::of(value.key()), value.version())));
        });
    }

    pub fn on_read(&mut self, buf: Option<Buf>, result: Result<(), IoError>, drive: &Drive) {
        let (value, record) = self.reading.take().expect("a value is held for its read");
        let checked = result.and_then(|()| buf.ok_or(IoError::Gone)).map(|buf| {
            drive.health.scrubbed_bytes.add(buf.len() as u64);
            drive.header(&value, &record).check_whole(&buf)
        });
        self.is_sound_so_far &= checked == Ok(Ok(()));
        match checked {
            Ok(Ok(())) if self.is_sound_so_far && record.end().0 == value.size() => {
                drive.health.note_sound(value.key())
            }
            Ok(Ok(())) => {}
            Ok(Err(damage)) => drop(drive.report_damage(&value, damage)),
            Err(error) => drop(drive.report_unreadable(&value, error)),
        }
        drive.release(value);
    }
}
