//! What workers send each other, and the node's other threads.

use std::sync::mpsc::Sender;

use super::slot::SlotId;
use crate::device::{DeviceError, DriveId, OpenDrive};
use crate::limits::{CHUNK, PAGE};
use crate::placement::KeyHash;
use crate::store::{Entry, Journal, Superblock, Value};
use crate::wire::{Condition, Failure, Replacement, Status, Version};

/// A last reply that has no payload.
#[derive(Debug, Default)]
pub struct Answer {
    pub status: Status,
    pub version: Option<Version>,
    pub size: usize,
    pub text: String,
}

impl Answer {
    /// A status together with what the key holds.
    pub fn about(status: Status, value: Option<&Value>) -> Self {
        Self {
            status,
            version: value.map(Value::version),
            size: value.map_or(0, Value::size),
            text: String::new(),
        }
    }
}

impl From<Failure> for Answer {
    fn from(Failure { status, text }: Failure) -> Self {
        Self { status, text, ..Self::default() }
    }
}

/// A PUT whose data is on the drive, or a DELETE.
pub struct Change {
    pub drive: DriveId,
    pub hash: KeyHash,
    pub condition: Condition,
    pub entry: Entry,
}

pub struct Commit {
    /// `None` for an eviction.
    pub requester: Option<Requester>,
    pub change: Change,
}

/// A PUT's need of space.
pub struct Wish {
    pub drive: DriveId,
    pub key: Box<[u8]>,
    pub size: usize,
}

impl Wish {
    /// With a header for each MiB.
    pub fn pages(&self) -> u64 {
        (self.size.div_ceil(PAGE) + self.size.div_ceil(CHUNK)) as u64
    }
}

pub(super) enum Message {
    Commit(Commit),
    Verdict(SlotId, Answer),
    Wish(Requester, Wish),
    /// The space that was wished for.
    Room(SlotId, Result<Value, Failure>),
    /// With the size of the client's buffer.
    Document(SlotId, Vec<u8>, usize),
    Amend(DriveId, Box<Superblock>, Sender<()>),
    Attach(DriveId, OpenDrive, Sender<Result<(), DeviceError>>),
    Adopt(DriveId, Box<Journal>, Sender<()>),
}

/// Work that would block a worker.
#[derive(Clone)]
pub enum Order {
    Replace(Replacement),
    /// `hosts` are the addresses that the client calls.
    Survey {
        hosts: String,
        capacity: usize,
    },
}

/// Where a request waits for work that another thread does.
pub struct Requester {
    pub(super) worker: usize,
    pub(super) slot: SlotId,
}
