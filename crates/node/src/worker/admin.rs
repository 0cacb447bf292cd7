//! The requests that concern no single key: listings, the status, the map, a follower's polls, probes, and what the admin
//! thread does.

use std::ops::RangeInclusive;
use std::sync::LazyLock;
use std::task::Poll;

use super::arena_scheduler::Purpose;
use super::confirmation::Confirmation;
use super::context::Context;
use super::expiry::BulkDelete;
use super::feed::{FeedEvent, RESIZE};
use super::intake::refuse;
use super::message::{AdminReply, AdminRequest, Answer};
use super::progress::{Caller, Progress, RequestIndex};
use super::routing::Routing;
use super::shard_state::ShardState;
use crate::cluster::Id;
use nvmerail_proto::checksum::crc32c;
use nvmerail_proto::limits::{BLOCK, CHUNK, narrow};
use nvmerail_proto::slots::Slot;
use nvmerail_proto::wire::{
    Failure, FeedConfirm, FeedPage, FeedPoll, LIST_BY_SLOT, LIST_WHAT_IS_LEFT, Op, Piece, Replacement, Reply,
    Request, Status, Version,
};
use nvmerail_server::Dialect;
use nvmerail_store::{ListLimits, ListOutcome};
use nvmerail_sys::memory::{Buf, Charge, Use};

pub enum Admin {
    /// With the bytes that the reply may have.
    Replying(Payload, usize),
    /// A follower's poll, with its session, until there is a page for it.
    Polling(Id, u64),
    /// A page of a listing, until the backups have all that it tells.
    Listed(Box<(Confirmation, Page)>),
    /// With what follows. The background pass has nothing.
    Deleting(Box<(BulkDelete, Option<Self>)>),
    Counting,
    Forwarding(AdminRequest),
    /// For the admin thread's reply.
    Waiting,
    Answered(Answer),
}

pub enum Payload {
    List(Listing),
    Status,
    Map,
    Cluster,
    Page(Box<Page>),
    /// Made by the admin thread, or by the feed.
    Document(Vec<u8>),
    /// Filler bytes, in whole blocks.
    Probe,
}

pub struct Listing {
    prefix: Box<[u8]>,
    cursor: u64,
    keys: usize,
    /// By the wall clock. It need not wait for the keys that expire later.
    began: u64,
}

/// Why a reply has not been sent.
enum Obstacle {
    Refused(Answer),
    /// A listing has met keys that have to be deleted first.
    Expired {
        slots: RangeInclusive<u16>,
        by: u64,
    },
}

impl<T: Into<Answer>> From<T> for Obstacle {
    fn from(answer: T) -> Self {
        Self::Refused(answer.into())
    }
}

/// One of a listing.
#[derive(Default)]
pub struct Page {
    bytes: Vec<u8>,
    /// 0 at the end.
    next_cursor: u64,
    _charge: Option<Charge>,
}

impl Admin {
    pub fn begin(
        request: &Request<'_>,
        shard_state: &ShardState,
        routing: &Routing,
    ) -> Result<Self, Failure> {
        let capacity = request.capacity.min(CHUNK);
        let unreadable = || Status::Invalid.because("this node cannot read that request; upgrade it");
        Ok(match request.op {
            Op::Cluster => Self::Replying(Payload::Cluster, capacity),
            Op::Feed => {
                let is_sound =
                    |poll: &FeedPoll| Id(poll.follower) != RESIZE && capacity >= FeedPage::CAPACITY;
                let poll = FeedPoll::decode(request.key).ok().filter(is_sound).ok_or_else(unreadable)?;
                let (follower, epoch, has_news) = (Id(poll.follower), poll.epoch, !poll.level.is_empty());
                if routing
                    .map
                    .as_ref()
                    .is_some_and(|map| map.number_of(Id(poll.source)) == Some(routing.assignment.number))
                {
                    shard_state.moves.hear_of(epoch);
                }
                routing.check_complete()?;
                let session = shard_state
                    .with_feed(|feed| feed.on_poll(poll, &shard_state.shard, shard_state.clock.now()))?;
                if has_news || routing.paused.is_some() {
                    shard_state.moves.wake_coordinator();
                }
                Self::Polling(follower, session)
            }
            Op::Confirm => {
                let confirm =
                    FeedConfirm::decode(request.key).ok().filter(|confirm| Id(confirm.follower) != RESIZE);
                let confirm = confirm.ok_or_else(unreadable)?;
                shard_state.with_feed(|feed| feed.on_confirm(&confirm))?;
                if routing.paused.is_some() {
                    shard_state.moves.wake_coordinator();
                }
                Self::Answered(Answer::default())
            }
            Op::Resize => Self::Forwarding(AdminRequest::Resize(
                serde_json::from_slice(request.key).map_err(|_| unreadable())?,
            )),
            Op::List => {
                let keys = usize::try_from(request.length).unwrap_or(usize::MAX).max(1);
                let (prefix, began) = (request.key.into(), shard_state.wall_clock.now_ms());
                Self::Replying(
                    Payload::List(Listing { prefix, cursor: request.offset, keys, began }),
                    capacity,
                )
            }
            Op::Count => {
                let expired = BulkDelete::new(BulkDelete::ALL_SLOTS, Some(shard_state.wall_clock.now_ms()));
                Self::Deleting(Box::new((expired, Some(Self::Counting))))
            }
            Op::Flush => {
                let all = BulkDelete::new(BulkDelete::ALL_SLOTS, None);
                Self::Deleting(Box::new((all, Some(Self::Answered(Answer::default())))))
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
            Self::Replying(Payload::List(_), _) if cx.routing.is_changing() => {
                cx.held.push(index);
                Progress::Pending
            }
            Self::Replying(Payload::List(listing), capacity) if cx.routing.backed.is_some() => {
                match listing.list_unconfirmed(*capacity, caller.dialect, cx) {
                    Ok(next) => *self = next,
                    Err(obstacle) => self.meet(obstacle),
                }
                self.advance(index, caller, cx)
            }
            Self::Deleting(deleting) => {
                let Poll::Ready(outcome) = deleting.0.poll(index, caller, cx) else {
                    return Progress::Pending;
                };
                let Some(next) = deleting.1.take() else {
                    cx.next_expiry_pass = Some(deleting.0.end_of_rest(cx.now));
                    return Progress::Done;
                };
                *self = outcome.map_or_else(Self::Answered, |()| next);
                self.advance(index, caller, cx)
            }
            Self::Counting => {
                let counted = count_keys(&cx.shard_state, &cx.routing);
                cx.answer(
                    caller,
                    &counted.map_or_else(Answer::from, |count| Answer {
                        size: narrow(count),
                        ..Answer::default()
                    }),
                )
            }
            Self::Listed(listed) => {
                let Poll::Ready(outcome) = listed.0.poll(index, caller, cx) else { return Progress::Pending };
                *self = outcome.map_or_else(Self::Answered, |()| std::mem::take(&mut listed.1).into_reply());
                self.advance(index, caller, cx)
            }
            Self::Polling(follower, session) => {
                let Some(page) = next_page((*follower, *session), cx).transpose() else {
                    cx.awaiting_feed[FeedEvent::News as usize].push(index);
                    return Progress::Pending;
                };
                *self = match page.map(|page| page.encode()) {
                    Ok(bytes) => Self::of_reply(AdminReply::Document { capacity: bytes.len(), bytes }),
                    Err(failure) => Self::Answered(failure.into()),
                };
                self.advance(index, caller, cx)
            }
            Self::Replying(payload, capacity) => match cx.take(caller, Purpose::Reply, *capacity) {
                Ok(buf) => payload.send(buf, caller, cx).unwrap_or_else(|obstacle| {
                    self.meet(obstacle);
                    self.advance(index, caller, cx)
                }),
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

    fn meet(&mut self, obstacle: Obstacle) {
        *self = match obstacle {
            Obstacle::Refused(answer) => Self::Answered(answer),
            Obstacle::Expired { slots, by } => {
                let keys = BulkDelete::new(slots, Some(by));
                Self::Deleting(Box::new((keys, Some(std::mem::replace(self, Self::Waiting)))))
            }
        };
    }

    pub fn of_reply(reply: AdminReply) -> Self {
        match reply {
            AdminReply::Document { bytes, capacity } => Self::Replying(Payload::Document(bytes), capacity),
            AdminReply::Position(size) => Self::Answered(Answer { size, ..Answer::default() }),
            AdminReply::Failed(failure) => Self::Answered(failure.into()),
        }
    }
}

/// While there is none, the worker is woken by the next [news](FeedEvent::News).
pub fn next_page(
    session: (Id, u64),
    Context { shard_state, routing, worker, .. }: &Context,
) -> Result<Option<FeedPage>, Failure> {
    shard_state.with_feed(|feed| {
        let page = feed.next_page(session, (&shard_state.shard, &routing.drives), shard_state.clock.now());
        if page == Ok(None) {
            feed.wait_for(FeedEvent::News, *worker);
        }
        page
    })
}

impl Page {
    fn into_reply(self) -> Admin {
        let capacity = self.bytes.len().max(1);
        Admin::Replying(Payload::Page(Box::new(self)), capacity)
    }
}

impl Payload {
    fn send(&mut self, mut buf: Buf, caller: &Caller, cx: &mut Context) -> Result<Progress, Obstacle> {
        let (mut next_cursor, mut version) = (None, None);
        let bytes = match self {
            Self::List(listing) => {
                let mut page = Vec::new();
                next_cursor = Some(listing.list(buf.len(), &mut page, caller.dialect, cx)?.0);
                page
            }
            Self::Page(page) => {
                next_cursor = Some(page.next_cursor);
                std::mem::take(&mut page.bytes)
            }
            Self::Status => serde_json::to_vec(&cx.shard_state.status())
                .map_err(|error| Status::Io.because(error.to_string()))?,
            Self::Map => {
                version = cx.routing.epoch().map(Version);
                cx.routing.assignment.map.encode()
            }
            Self::Cluster => {
                let alone = || Status::Invalid.because("this node is in no cluster; name one that is");
                cx.routing.map.as_ref().ok_or_else(alone)?.encode()
            }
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

impl Listing {
    /// The page waits on the heap, since it must hold none of the arena meanwhile.
    fn list_unconfirmed(&self, capacity: usize, dialect: Dialect, cx: &Context) -> Result<Admin, Obstacle> {
        let mut bytes = Vec::new();
        let (next_cursor, slots) = self.list(capacity, &mut bytes, dialect, cx)?;
        let no_memory = || {
            Status::Unavailable
                .because("the clients have used up their share of the node's memory budget; try again")
        };
        let charge = cx.memory.quota.charge(Use::Basic, bytes.capacity()).ok_or_else(no_memory)?;
        let page = Page { bytes, next_cursor, _charge: Some(charge) };
        Ok(match slots {
            Some(slots) => {
                Admin::Listed(Box::new((Confirmation::of_listing(slots, cx.shard_state.clock.now()), page)))
            }
            None => page.into_reply(),
        })
    }

    /// Encodes one page, which stays within one range of the shard's slots. Returns the next cursor, or 0 at the end, and that range.
    fn list(
        &self,
        capacity: usize,
        page: &mut Vec<u8>,
        dialect: Dialect,
        cx: &Context,
    ) -> Result<(u64, Option<RangeInclusive<u16>>), Obstacle> {
        let Self { ref prefix, cursor, keys, began } = *self;
        // The clock may have been set back since.
        let limits = ListLimits { keys, bytes: capacity, now: began.min(cx.shard_state.wall_clock.now_ms()) };
        let (routing, is_by_slot) = (&*cx.routing, cursor & LIST_BY_SLOT != 0);
        let Some(slot) = Slot::at_cursor(cursor & !(LIST_BY_SLOT | LIST_WHAT_IS_LEFT)) else {
            return Ok((0, None));
        };
        if is_by_slot {
            routing.check(slot).map_err(|closed| refuse(closed, slot, dialect, routing, cx.counters()))?;
        } else {
            routing.check_whole()?;
            if routing.has_moves {
                let text = "slots are moving or have failed over, so listing shard by shard could miss keys; use `nvmerail ls`, or try again once they are in place";
                return Err(Status::Unavailable.because(text).into());
            }
        }
        let Some(slots) = routing.served.run_from(slot) else { return Ok((0, None)) };
        let after = Slot(*slots.end()).next();
        let after = if is_by_slot {
            after
        } else {
            after.and_then(|slot| Some(Slot(*routing.served.run_from(slot)?.start())))
        };
        let next = cx.shard_state.shard.list(
            prefix,
            cursor & !LIST_BY_SLOT,
            (slots.clone(), &routing.drives),
            limits,
            page,
        )?;
        match next {
            ListOutcome::Next(next) => Ok((next.or(after.map(Slot::cursor)).unwrap_or(0), Some(slots))),
            ListOutcome::Expired(slots) => Err(Obstacle::Expired { slots, by: limits.now }),
        }
    }
}

/// Of the shard's own slots, as far as the backups have confirmed them.
pub fn count_keys(shard_state: &ShardState, routing: &Routing) -> Result<u64, Failure> {
    routing.check_whole()?;
    if routing.drives.is_resizing() {
        return Err(Status::Unavailable.because(
            "keys are moving between drives, and some would count twice; try again once they have",
        ));
    }
    let (ShardState { shard, clock, .. }, served) = (shard_state, &routing.served);
    let unsettled = || {
        Status::Unavailable.because("some slots are changing hands, or a backup does not answer; try again")
    };
    if !routing.awaited.is_empty() {
        return Err(unsettled());
    } else if routing.backed.is_none() {
        return shard.key_count(served);
    }
    // No index changes under this lock.
    shard_state.with_feed(|feed| {
        let count = shard.key_count(served)?.saturating_add_signed(-feed.unconfirmed_keys());
        feed.permit(clock.now()).slots.includes(served).then_some(count).ok_or_else(unsettled)
    })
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
