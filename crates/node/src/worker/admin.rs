//! The requests that concern no single key: listings, the status, the map, a learner's feed, probes, and what the admin
//! thread does.

use std::sync::LazyLock;

use zerocopy::FromBytes;

use super::arena_scheduler::Purpose;
use super::context::Context;
use super::intake::refuse;
use super::message::{AdminReply, AdminRequest, Answer};
use super::progress::{Caller, Progress, RequestIndex};
use super::routing::RESIZE;
use nvmerail_proto::checksum::crc32c;
use nvmerail_proto::limits::{BLOCK, CHUNK};
use nvmerail_proto::slots::Slot;
use nvmerail_proto::wire::{
    Failure, FeedPage, FeedRequest, LIST_BY_SLOT, LIST_WHAT_IS_LEFT, Op, Piece, Replacement, Reply, Request,
    Status, Version,
};
use nvmerail_server::Dialect;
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
    Cluster,
    Feed(FeedRequest),
    /// Made by the admin thread.
    Document(Vec<u8>),
    /// Filler bytes, in whole blocks.
    Probe,
}

impl Admin {
    pub fn begin(request: &Request<'_>) -> Result<Self, Failure> {
        let capacity = request.capacity.min(CHUNK);
        let unreadable = || Status::Invalid.because("this node cannot read that request; upgrade it");
        Ok(match request.op {
            Op::Cluster => Self::Replying(Payload::Cluster, capacity),
            Op::Feed => {
                let asked = FeedRequest::read_from_prefix(request.key).ok().map(|(asked, _)| asked);
                let asked = asked.filter(|asked| asked.move_id != RESIZE && capacity >= FeedPage::CAPACITY);
                Self::Replying(Payload::Feed(asked.ok_or_else(unreadable)?), FeedPage::CAPACITY)
            }
            Op::Resize => Self::Forwarding(AdminRequest::Resize(
                serde_json::from_slice(request.key).map_err(|_| unreadable())?,
            )),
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
        })
    }

    pub fn advance(&mut self, index: RequestIndex, caller: &Caller, cx: &mut Context) -> Progress {
        match self {
            // The new owner of a paused slot may have changed its keys already.
            Self::Replying(Payload::List { .. }, _) if cx.routing.paused().is_some() => {
                cx.held.push(index);
                Progress::Pending
            }
            Self::Replying(payload, capacity) => match cx.take(caller, Purpose::Reply, *capacity) {
                Ok(buf) => payload.send(buf, caller, cx).unwrap_or_else(|answer| cx.answer(caller, &answer)),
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
            AdminReply::Position(size) => Self::Answered(Answer { size, ..Answer::default() }),
            AdminReply::Failed(failure) => Self::Answered(failure.into()),
        }
    }
}

impl Payload {
    fn send(&mut self, mut buf: Buf, caller: &Caller, cx: &mut Context) -> Result<Progress, Answer> {
        let (mut next_cursor, mut version) = (None, None);
        let bytes = match self {
            Self::List { prefix, cursor, keys } => {
                let (limits, mut page) = (ListLimits { keys: *keys, bytes: buf.len() }, Vec::new());
                next_cursor = Some(list(prefix, *cursor, limits, &mut page, caller.dialect, cx)?);
                page
            }
            Self::Status => serde_json::to_vec(&cx.shard_state.status())
                .map_err(|error| Status::Io.because(error.to_string()))?,
            Self::Map => {
                version = cx.routing.epoch().map(Version);
                cx.routing.assignment.map.encode()
            }
            Self::Cluster => {
                let alone = || Status::Invalid.because("this node is in no cluster; name one that is");
                cx.routing.document.as_deref().ok_or_else(alone)?.to_vec()
            }
            Self::Feed(request) => cx.shard_state.next_page(*request, &cx.routing, cx.now)?.encode(),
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
        let reply = Reply { id: caller.id, version, size, piece: Piece::of(0, &bytes), ..Reply::default() };
        cx.send(caller, &reply, Some(buf.slice(0..len)));
        Ok(Progress::Done)
    }
}

/// Encodes one page, which stays within one range of the shard's slots. Returns the next cursor, or 0 at the end.
fn list(
    prefix: &[u8],
    cursor: u64,
    limits: ListLimits,
    page: &mut Vec<u8>,
    dialect: Dialect,
    cx: &Context,
) -> Result<u64, Answer> {
    let (routing, is_by_slot) = (&*cx.routing, cursor & LIST_BY_SLOT != 0);
    let Some(slot) = Slot::at_cursor(cursor & !(LIST_BY_SLOT | LIST_WHAT_IS_LEFT)) else { return Ok(0) };
    if is_by_slot {
        routing.check(slot).map_err(|closed| refuse(closed, slot, dialect, routing, cx.counters()))?;
    } else {
        routing.check_whole()?;
        if routing.has_moves {
            let text = "slots are moving, so listing shard by shard could miss keys; use `nvmerail ls`, or try again once they have moved";
            return Err(Status::Unavailable.because(text).into());
        }
    }
    let Some(slots) = routing.served.run_from(slot) else { return Ok(0) };
    let after = Slot(*slots.end()).next();
    let after = if is_by_slot {
        after
    } else {
        after.and_then(|slot| Some(Slot(*routing.served.run_from(slot)?.start())))
    };
    let next =
        cx.shard_state.shard.list(prefix, cursor & !LIST_BY_SLOT, (slots, &routing.drives), limits, page)?;
    Ok(next.or(after.map(Slot::cursor)).unwrap_or(0))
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
