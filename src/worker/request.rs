//! A request in flight: a named state, and one function that advances it until it must wait.

use std::sync::LazyLock;

use super::commit::Commit;
use super::context::Context;
use super::evict::Wish;
use super::get::Get;
use super::put::{Put, Upload};
use super::team::{Message, Order, Requester};
use super::waiting::Resource;
use crate::checksum::crc32c;
use crate::device::{DriveId, IoError};
use crate::limits::{BLOCK, CHUNK, narrow};
use crate::memory::{Buf, Slice};
use crate::placement::KeyHash;
use crate::stats::TimedOp;
use crate::store::{Entry, ListRoom, Value};
use crate::transport::{Dialect, PeerId};
use crate::wire::{Condition, Failure, Piece, Remote, Reply, RequestId, Status, Version};

/// The records of one value that are in the arena at once.
pub const WINDOW: usize = 4;

/// A request's place in its worker's table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlotId(pub usize);

impl SlotId {
    /// Names one lane of this request to a transport.
    pub fn fetch_tag(self, lane: usize) -> u64 {
        (self.0 * WINDOW + lane) as u64
    }

    pub fn of_fetch(tag: u64) -> (Self, usize) {
        let tag: usize = narrow(tag);
        (Self(tag / WINDOW), tag % WINDOW)
    }
}

/// Whom to answer.
pub struct Caller {
    pub peer: PeerId,
    pub id: RequestId,
    pub remote: Remote,
    pub dialect: Dialect,
    /// Whether it is still in its connection's line for memory.
    pub is_in_line: bool,
}

pub enum Progress {
    /// An I/O, a fetch or a verdict is on its way.
    Pending,
    /// It holds nothing and expects nothing.
    Blocked(Resource),
    Done,
}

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

    pub fn send(&self, caller: &Caller, cx: &mut Context) {
        let Self { status, version, size, ref text } = *self;
        let reply = Reply {
            id: caller.id,
            status,
            version,
            size: size as u64,
            text: text.as_bytes(),
            ..Reply::default()
        };
        cx.send(caller, &reply, None);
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

/// A reply whose payload the node makes up itself.
pub enum Report {
    List {
        prefix: Box<[u8]>,
        cursor: u64,
        room: ListRoom,
    },
    Status {
        capacity: usize,
    },
    Map {
        capacity: usize,
    },
    /// Made by another thread.
    Document {
        bytes: Vec<u8>,
        capacity: usize,
    },
    /// Whole blocks of one byte.
    Probe {
        len: usize,
    },
}

#[allow(clippy::large_enum_variant, reason = "a GET must not allocate")]
pub enum State {
    Reading(Get),
    /// Boxed, or every GET would be moved about at its size.
    Writing(Box<Put>),
    /// A PUT that may get space later, with its wish until that has gone to the drive's owner.
    AwaitingRoom(Box<Upload>, Option<Wish>),
    Changing(Change),
    Ordering(Order),
    /// With the journal's owner, or with the thread that takes orders.
    Committing,
    Reporting(Report),
    Answering(Answer),
}

pub struct Active {
    pub caller: Caller,
    pub state: State,
    /// By the worker's timer, for a request whose latency counts.
    pub arrival: Option<(TimedOp, u64)>,
}

impl Active {
    pub fn advance(&mut self, slot: SlotId, cx: &mut Context) -> Progress {
        let caller = &self.caller;
        match &mut self.state {
            State::Reading(get) => get.advance(slot, caller, cx),
            State::Writing(put) => match put.advance(slot, caller, cx) {
                Progress::Done => self.hand_over(slot, cx),
                other => other,
            },
            State::AwaitingRoom(_, wish) => {
                if let Some(wish) = wish.take() {
                    cx.post(
                        cx.team.owner_of(wish.drive),
                        Message::Wish(Requester { worker: cx.index, slot }, wish),
                    );
                }
                Progress::Pending
            }
            State::Changing(_) => self.hand_over(slot, cx),
            State::Ordering(order) => {
                cx.team.order(order.clone(), Requester { worker: cx.index, slot });
                self.state = State::Committing;
                Progress::Pending
            }
            State::Committing => Progress::Pending,
            State::Reporting(report) => {
                report.send(caller, cx).map_or_else(Progress::Blocked, |()| Progress::Done)
            }
            State::Answering(answer) => {
                answer.send(caller, cx);
                Progress::Done
            }
        }
    }

    pub fn needs_memory(&self) -> bool {
        match &self.state {
            State::Reading(get) => get.needs_memory(),
            State::Writing(put) => put.needs_memory(),
            State::AwaitingRoom(..) | State::Reporting(_) | State::Ordering(_) => true,
            State::Changing(_) | State::Committing | State::Answering(_) => false,
        }
    }

    /// Passes a finished write to the journal's owner.
    fn hand_over(&mut self, slot: SlotId, cx: &mut Context) -> Progress {
        let change = match std::mem::replace(&mut self.state, State::Committing) {
            State::Writing(put) => put.conclude(cx),
            State::Changing(change) => Ok(change),
            _ => unreachable!("only writes are handed over"),
        };
        match change {
            Ok(change) => {
                let owner = cx.team.owner_of(change.drive);
                cx.post(
                    owner,
                    Message::Commit(Commit { requester: Some(Requester { worker: cx.index, slot }), change }),
                );
                Progress::Pending
            }
            Err(failure) => {
                Answer::from(failure).send(&self.caller, cx);
                Progress::Done
            }
        }
    }

    #[inline(always)]
    pub fn on_io(&mut self, lane: usize, outcome: Result<Buf, IoError>, cx: &Context) {
        match &mut self.state {
            State::Reading(get) => get.on_read(lane, outcome, cx),
            State::Writing(put) => put.on_written(lane, outcome, cx),
            _ => unreachable!("only GET and PUT have I/O"),
        }
    }

    pub fn on_fetched(&mut self, lane: usize, slice: Option<Slice>) {
        let State::Writing(put) = &mut self.state else { unreachable!("only a PUT fetches") };
        put.on_fetched(lane, slice.map(Slice::into_buf));
    }

    pub fn restrict(&mut self, condition: Condition) {
        let State::Writing(put) = &mut self.state else { unreachable!("only a PUT fetches") };
        put.restrict(condition);
    }

    pub fn on_room(&mut self, room: Result<Value, Failure>) {
        let State::AwaitingRoom(upload, _) = std::mem::replace(&mut self.state, State::Committing) else {
            unreachable!("only a PUT wishes for room")
        };
        self.state = match room {
            Ok(value) => State::Writing(Box::new(Put::begin(*upload, value))),
            Err(failure) => State::Answering(failure.into()),
        };
    }

    pub fn on_verdict(&mut self, answer: Answer) {
        assert!(matches!(self.state, State::Committing));
        self.state = State::Answering(answer);
    }

    pub fn on_document(&mut self, bytes: Vec<u8>, capacity: usize) {
        assert!(matches!(self.state, State::Committing));
        self.state = State::Reporting(Report::Document { bytes, capacity });
    }

    #[inline(always)]
    pub fn finish(self, cx: &mut Context) {
        if let State::Reading(get) = self.state {
            get.release(cx);
        }
        cx.timer.end(self.arrival);
        cx.peers.request_ended(self.caller.peer);
    }
}

impl Report {
    fn send(&self, caller: &Caller, cx: &mut Context) -> Result<(), Resource> {
        let capacity = match self {
            Self::List { room, .. } => room.bytes,
            Self::Status { capacity } | Self::Map { capacity } | Self::Document { capacity, .. } => {
                CHUNK.min(*capacity)
            }
            Self::Probe { len } => *len,
        };
        let mut buf = cx.take(caller, None, capacity)?;
        let mut bytes = Vec::new();
        let size = match self {
            Self::List { prefix, cursor, room } => cx.team.shard.list(prefix, *cursor, *room, &mut bytes),
            Self::Status { .. } => serde_json::to_writer(&mut bytes, &cx.team.status())
                .map(|()| bytes.len() as u64)
                .map_err(|error| Status::Io.because(error.to_string())),
            Self::Map { .. } => {
                bytes = cx.team.seat.map.encode();
                Ok(bytes.len() as u64)
            }
            Self::Document { bytes: made, .. } => {
                bytes.clone_from(made);
                Ok(bytes.len() as u64)
            }
            Self::Probe { .. } => {
                send_probe(buf, caller, cx);
                return Ok(());
            }
        };
        match size {
            Err(failure) => Answer::from(failure).send(caller, cx),
            Ok(_) if bytes.len() > capacity => {
                Answer { status: Status::BufferTooSmall, size: bytes.len(), ..Answer::default() }
                    .send(caller, cx);
            }
            Ok(size) => {
                buf[..bytes.len()].copy_from_slice(&bytes);
                let reply = Reply { id: caller.id, size, piece: Piece::of(0, &bytes), ..Reply::default() };
                cx.send(caller, &reply, Some(buf.slice(0..bytes.len())));
            }
        }
        Ok(())
    }
}

fn send_probe(mut buf: Buf, caller: &Caller, cx: &mut Context) {
    const FILLER: u8 = 0x5a;
    static CRC: LazyLock<u32> = LazyLock::new(|| crc32c(&vec![FILLER; BLOCK]));
    // The buffer still holds someone's value.
    buf.fill(FILLER);
    let len = buf.len();
    let piece =
        Piece { offset: 0, len, first_block: BLOCK, crcs: std::iter::repeat_n(*CRC, len / BLOCK).collect() };
    cx.send(
        caller,
        &Reply { id: caller.id, size: len as u64, piece, ..Reply::default() },
        Some(buf.slice(0..len)),
    );
}
