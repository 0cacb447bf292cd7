//! PUT: fetch each MiB into the arena, check it against the client's digest, and write those bytes.
//!
//! A MiB is normally one record. On a fragmented drive it is several, written in turn from the same
//! buffer: each takes its header page from the end of the payload that has just been written.

use super::context::Context;
use super::message::Change;
use super::queues::Tag;
use super::slot::{Caller, Progress, Resource, SlotId, WINDOW};
use super::stopwatch;
use crate::checksum::BlockCrcs;
use crate::device::{Command, DriveId, IoError};
use crate::limits::{CHUNK, PAGE};
use crate::memory::Buf;
use crate::placement::KeyHash;
use crate::store::{Entry, Record, Value};
use crate::text::Escaped;
use crate::wire::{Condition, Failure, Request, Status};

/// One MiB of the value in the window, and the record of it that is next or on its way.
struct Lane {
    record: Record,
    stage: Stage,
}

enum Stage {
    Fetching,
    Fetched(Buf),
    Writing,
    Written(Buf),
}

/// What a PUT keeps of its request.
pub struct Upload {
    drive: DriveId,
    hash: KeyHash,
    condition: Condition,
    /// One for each MiB. A Redis client sends none.
    digests: smallvec::SmallVec<[[u8; 4]; 4]>,
    /// A value that came with its request.
    inline: Box<[u8]>,
}

impl Upload {
    pub fn new(drive: DriveId, hash: KeyHash, request: &Request<'_>, inline: &[u8]) -> Self {
        Self {
            drive,
            hash,
            condition: request.condition,
            digests: request.digests.into(),
            inline: inline.into(),
        }
    }
}

pub struct Put {
    upload: Upload,
    /// Its space and version are reserved, but it is in no index yet.
    value: Value,
    /// The first record of the next MiB to fetch.
    next: Option<Record>,
    lanes: [Option<Lane>; WINDOW],
    failure: Option<Failure>,
}

impl Put {
    pub fn begin(upload: Upload, value: Value) -> Self {
        let next = value.records().next();
        Self { upload, value, next, lanes: [const { None }; WINDOW], failure: None }
    }

    pub fn restrict(&mut self, condition: Condition) {
        self.upload.condition = condition;
    }

    pub fn needs_memory(&self) -> bool {
        self.next.is_some() && self.failure.is_none()
    }

    /// `Done` means that nothing is in flight any more, and [`conclude`](Self::conclude) is next.
    pub fn advance(&mut self, slot: SlotId, caller: &Caller, cx: &mut Context) -> Progress {
        if self.failure.is_none() {
            self.failure = cx.check_alive(caller, self.upload.drive).err();
        }
        loop {
            (0..WINDOW).for_each(|lane| self.write_next(slot, lane, cx));
            let free_lane = self.lanes.iter().position(Option::is_none);
            let blocked_on = match (self.next, free_lane, &self.failure) {
                (Some(record), Some(lane), None) => match self.fetch(record, slot, lane, caller, cx) {
                    Ok(()) => continue,
                    Err(resource) => Some(resource),
                },
                _ => None,
            };
            if self.lanes.iter().any(Option::is_some) {
                return Progress::Pending;
            }
            return blocked_on.map_or(Progress::Done, Progress::Blocked);
        }
    }

    fn chunk_len(&self, first: &Record) -> usize {
        CHUNK.min(self.value.size() - first.offset)
    }

    fn fetch(
        &mut self,
        first: Record,
        slot: SlotId,
        lane: usize,
        caller: &Caller,
        cx: &mut Context,
    ) -> Result<(), Resource> {
        let start = cx.drive(self.upload.drive).header(&self.value, &first).payload_start();
        let payload = start..start + self.chunk_len(&first);
        let mut slice =
            cx.take(caller, Some(self.upload.drive), payload.end.next_multiple_of(PAGE))?.slice(payload);
        let stage = if self.upload.inline.is_empty() {
            cx.fetch(caller, slot.fetch_tag(lane), first.offset, slice);
            Stage::Fetching
        } else {
            slice.bytes_mut().copy_from_slice(&self.upload.inline);
            Stage::Fetched(slice.into_buf())
        };
        self.lanes[lane] = Some(Lane { record: first, stage });
        let mut later = std::iter::successors(Some(first), |record| self.value.record_after(record));
        self.next = later.find(|record| record.offset == first.offset + CHUNK);
        Ok(())
    }

    /// `None` means that the connection has ended.
    pub fn on_fetched(&mut self, lane: usize, buf: Option<Buf>) {
        let record = self.lanes[lane].take().expect("a lane outlives its fetch").record;
        match buf {
            Some(buf) => self.lanes[lane] = Some(Lane { record, stage: Stage::Fetched(buf) }),
            None => drop(self.failure.get_or_insert(Status::Io.because(""))),
        }
    }

    pub fn on_written(&mut self, lane: usize, outcome: Result<Buf, IoError>, cx: &Context) {
        let record = self.lanes[lane].take().expect("a lane outlives its write").record;
        let error = match outcome {
            Ok(buf) => return self.lanes[lane] = Some(Lane { record, stage: Stage::Written(buf) }),
            Err(error) => error,
        };
        let (drive, key) = (cx.drive(self.upload.drive), Escaped(self.value.key()));
        if error.is_no_room() {
            self.failure.get_or_insert_with(|| drive.no_room_below());
            return;
        }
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

    /// Starts the next write of a lane whose buffer is back, or frees the lane.
    fn write_next(&mut self, slot: SlotId, lane: usize, cx: &mut Context) {
        let is_back = |lane: &mut Lane| matches!(lane.stage, Stage::Fetched(_) | Stage::Written(_));
        let Some(Lane { record, stage }) = self.lanes[lane].take_if(is_back) else { return };
        let (record, mut buf, crcs) = match stage {
            _ if self.failure.is_some() => return,
            Stage::Fetched(buf) => match self.check(&record, &buf, cx) {
                Ok(crcs) => (record, buf, Some(crcs).filter(|_| record.len == self.chunk_len(&record))),
                Err(failure) => return self.failure = Some(failure),
            },
            Stage::Written(buf) => match self.value.record_after(&record) {
                Some(next) if !next.offset.is_multiple_of(CHUNK) => (next, buf, None),
                _ => return,
            },
            Stage::Fetching | Stage::Writing => return,
        };
        let header = cx.drive(self.upload.drive).header(&self.value, &record);
        let place = record.offset % CHUNK..record.offset % CHUNK + record.extent.pages * PAGE;
        let bytes = &mut buf[place.clone()];
        header.seal(&crcs.unwrap_or_else(|| BlockCrcs::of(&bytes[PAGE..][..record.len])), bytes);
        cx.submit(
            self.upload.drive,
            Tag::Request(slot, lane),
            Command::Write(record.extent.start, buf.slice(place)),
        );
        self.lanes[lane] = Some(Lane { record, stage: Stage::Writing });
    }

    fn check(&self, first: &Record, buf: &[u8], cx: &Context) -> Result<BlockCrcs, Failure> {
        let start = cx.drive(self.upload.drive).header(&self.value, first).payload_start();
        let payload = &buf[start..][..self.chunk_len(first)];
        let crcs = cx.stopwatch.time(stopwatch::Stage::Crc, || BlockCrcs::of(payload));
        cx.counters().bytes_in.add(payload.len() as u64);
        if self.upload.digests.is_empty()
            || crcs.digest().to_le_bytes() == self.upload.digests[first.offset / CHUNK]
        {
            return Ok(crcs);
        }
        cx.counters().checksum_errors.add(1);
        let key = Escaped(self.value.key());
        Err(Status::Corrupt.because(format!(
            "a value was damaged on its way here and was not stored; send key \"{key}\" again"
        )))
    }

    /// The change to commit; or the failure, with the space given back.
    pub fn conclude(self, cx: &Context) -> Result<Change, Failure> {
        let Self { upload: Upload { drive, hash, condition, .. }, value, failure, .. } = self;
        match failure {
            None => Ok(Change { drive, hash, condition, entry: Entry::Put(value) }),
            Some(failure) => {
                cx.drive(drive).release(value);
                Err(failure)
            }
        }
    }
}
