//! The requests that concern no single key: listings, the status, the map, probes, and what the admin
//! thread does.

use std::sync::LazyLock;

use super::arena_scheduler::Purpose;
use super::context::Context;
use super::message::{AdminReply, AdminRequest, Answer};
use super::progress::{Caller, Progress, RequestIndex};
use nvmerail_proto::checksum::crc32c;
use nvmerail_proto::limits::{BLOCK, CHUNK};
use nvmerail_proto::wire::{Failure, Op, Piece, Replacement, Reply, Request, Status};
use nvmerail_store::ListLimits;
use nvmerail_sys::memory::Buf;

pub enum Admin {
    /// With the bytes that the reply may have.
    Replying(Payload, usize),
    Forwarding(AdminRequest),
    /// For the admin thread's reply.
    Waiting,
    Answered(Answer),
}

pub enum Payload {
    List {
        prefix: Box<[u8]>,
        cursor: u64,
        keys: usize,
    },
    Status,
    Map,
    /// Made by the admin thread.
    Document(Vec<u8>),
    /// Filler bytes, in whole blocks.
    Probe,
}

impl Admin {
    pub fn begin(request: &Request<'_>) -> Self {
        let capacity = request.capacity.min(CHUNK);
        match request.op {
            Op::List => {
                let keys = usize::try_from(request.length).unwrap_or(usize::MAX).max(1);
                Self::Replying(
                    Payload::List { prefix: request.key.into(), cursor: request.offset, keys },
                    capacity,
                )
            }
            Op::Status => Self::Replying(Payload::Status, capacity),
            Op::Map => Self::Replying(Payload::Map, capacity),
            Op::Probe => Self::Replying(Payload::Probe, capacity / BLOCK * BLOCK),
            Op::Replace => Self::Forwarding(AdminRequest::Replace(Replacement::of(request))),
            Op::Hardware => {
                let hosts = String::from_utf8_lossy(request.key).into_owned();
                Self::Forwarding(AdminRequest::Hardware { hosts, capacity })
            }
            _ => unreachable!("the other operations are on a key, or were refused"),
        }
    }

    pub fn advance(&mut self, index: RequestIndex, caller: &Caller, cx: &mut Context) -> Progress {
        match self {
            Self::Replying(payload, capacity) => match cx.take(caller, Purpose::Reply, *capacity) {
                Ok(buf) => {
                    payload.send(buf, caller, cx).unwrap_or_else(|failure| cx.answer(caller, &failure.into()))
                }
                Err(resource) => Progress::Blocked(resource),
            },
            Self::Forwarding(request) => {
                cx.shard_state.forward(request.clone(), cx.requester(index));
                *self = Self::Waiting;
                Progress::Pending
            }
            Self::Waiting => Progress::Pending,
            Self::Answered(answer) => cx.answer(caller, answer),
        }
    }

    pub fn of_reply(reply: AdminReply) -> Self {
        match reply {
            AdminReply::Document { bytes, capacity } => Self::Replying(Payload::Document(bytes), capacity),
            AdminReply::Position(Ok(size)) => Self::Answered(Answer { size, ..Answer::default() }),
            AdminReply::Position(Err(failure)) => Self::Answered(failure.into()),
        }
    }
}

impl Payload {
    fn send(&mut self, mut buf: Buf, caller: &Caller, cx: &mut Context) -> Result<Progress, Failure> {
        let mut next_cursor = None;
        let bytes = match self {
            Self::List { prefix, cursor, keys } => {
                let (limits, mut page) = (ListLimits { keys: *keys, bytes: buf.len() }, Vec::new());
                next_cursor = Some(cx.shard_state.shard.list(prefix, *cursor, limits, &mut page)?);
                page
            }
            Self::Status => serde_json::to_vec(&cx.shard_state.status())
                .map_err(|error| Status::Io.because(error.to_string()))?,
            Self::Map => cx.shard_state.assignment.map.encode(),
            Self::Document(bytes) => std::mem::take(bytes),
            Self::Probe => return Ok(send_probe(buf, caller, cx)),
        };
        let (size, len) = (next_cursor.unwrap_or(bytes.len() as u64), bytes.len());
        if len > buf.len() {
            return Ok(
                cx.answer(caller, &Answer { status: Status::BufferTooSmall, size: len, ..Answer::default() })
            );
        }
        buf[..len].copy_from_slice(&bytes);
        let reply = Reply { id: caller.id, size, piece: Piece::of(0, &bytes), ..Reply::default() };
        cx.send(caller, &reply, Some(buf.slice(0..len)));
        Ok(Progress::Done)
    }
}

fn send_probe(mut buf: Buf, caller: &Caller, cx: &mut Context) -> Progress {
    const FILLER: u8 = 0x5a;
    static CRC: LazyLock<u32> = LazyLock::new(|| crc32c(&vec![FILLER; BLOCK]));
    // The buffer still holds someone's value.
    buf.fill(FILLER);
    let len = buf.len();
    let piece =
        Piece { offset: 0, len, first_block: BLOCK, crcs: std::iter::repeat_n(*CRC, len / BLOCK).collect() };
    let reply = Reply { id: caller.id, size: len as u64, piece, ..Reply::default() };
    cx.send(caller, &reply, Some(buf.slice(0..len)));
    Progress::Done
}
