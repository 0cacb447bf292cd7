//! The worker's side of the drive queues: what a full one handed back, and whose each I/O is.

use std::collections::VecDeque;

use super::request::SlotId;
use crate::device::{Command, Completion, DRIVE_DEPTH, Device, DriveId, Io};
use crate::host::wake::Watch;
use crate::limits::narrow;

/// Who is waiting for an I/O or a fetch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    /// With the lane of the request's window.
    Request(SlotId, usize),
    /// With the copy.
    Journal(usize),
    Checkpoint(usize),
    Flush,
}

impl Tag {
    pub fn pack(self) -> u64 {
        let (kind, lane, slot) = match self {
            Self::Request(slot, lane) => (0, lane, slot.0),
            Self::Journal(copy) => (1, copy, 0),
            Self::Checkpoint(copy) => (2, copy, 0),
            Self::Flush => (3, 0, 0),
        };
        (slot << 16 | lane << 8 | kind) as u64
    }

    pub fn unpack(packed: u64) -> Self {
        let packed: usize = narrow(packed);
        let lane = packed >> 8 & 0xff;
        match packed & 0xff {
            0 => Self::Request(SlotId(packed >> 16), lane),
            1 => Self::Journal(lane),
            2 => Self::Checkpoint(lane),
            _ => Self::Flush,
        }
    }
}

pub struct Queues {
    device: Box<dyn Device>,
    /// Bounded by the arena, since every entry but a drive's one flush holds a buffer.
    backlogs: Vec<VecDeque<Io>>,
    backlogged: usize,
    /// The bytes that requests have at each drive.
    loads: Vec<usize>,
}

impl Queues {
    pub fn new(device: Box<dyn Device>, drives: usize) -> Self {
        let backlogs = (0..drives).map(|_| VecDeque::with_capacity(DRIVE_DEPTH)).collect();
        Self { device, backlogs, backlogged: 0, loads: vec![0; drives] }
    }

    pub fn submit(&mut self, drive: DriveId, tag: Tag, command: Command) {
        let io = Io { drive, tag: tag.pack(), command };
        let is_request = matches!(tag, Tag::Request(..));
        self.loads[drive.0] += if is_request { io.size() } else { 0 };
        let backlog = &mut self.backlogs[drive.0];
        let refused = if backlog.is_empty() { self.device.submit(io).err() } else { Some(io) };
        if let Some(io) = refused {
            self.backlogged += 1;
            // Every writer waits for the journal, so it does not wait behind reads.
            if is_request { backlog.push_back(io) } else { backlog.push_front(io) }
        }
    }

    pub fn ring(&mut self) {
        if self.backlogged > 0 {
            for backlog in &mut self.backlogs {
                while let Some(io) = backlog.pop_front() {
                    if let Err(io) = self.device.submit(io) {
                        backlog.push_front(io);
                        break;
                    }
                    self.backlogged -= 1;
                }
            }
        }
        self.device.ring();
    }

    pub fn reap(&mut self) -> Option<Completion> {
        let completion = self.device.reap()?;
        if matches!(Tag::unpack(completion.io.tag), Tag::Request(..)) {
            self.loads[completion.io.drive.0] -= completion.io.size();
        }
        Some(completion)
    }

    pub fn load(&self, drive: DriveId) -> usize {
        self.loads[drive.0]
    }

    pub fn watch<'a>(&'a self, watch: &mut Watch<'a>) -> bool {
        self.device.watch(watch)
    }
}
