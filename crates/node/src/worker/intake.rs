//! Where requests come in: each is checked, looked up in the index, and given its first state.

use std::collections::VecDeque;
use std::ops::Range;

use slab::Slab;

use super::clients::Clients;
use super::evict;
use super::get::Get;
use super::latency::Timer;
use super::lookups::Lookups;
use super::message::{Answer, Change, Order};
use super::put::Put;
use super::report::Report;
use super::request::{Active, State};
use super::shared::ShardState;
use super::slot::{Caller, SlotId};
use nvmerail_proto::config::WhenFull;
use nvmerail_proto::limits::{BLOCK, CHUNK, MAX_KEY, MAX_VALUE, PAGE, narrow};
use nvmerail_proto::placement::KeyHash;
use nvmerail_proto::slots::Slot;
use nvmerail_proto::stats::{Counters, NodeStatus, TimedOp};
use nvmerail_proto::text::Size;
use nvmerail_proto::wire::{
    CREDITS, Condition, Failure, Malformed, Op, Renewal, Replacement, Request, Status,
};
use nvmerail_server::{ClientId, ConnectionId, Dialect, Sink};
use nvmerail_store::{Entry, ListRoom, Value};
use nvmerail_sys::memory::{Charge, Slice, Use};

/// Connections do not bound them: the requests of one that has closed may still wait for a drive.
const MAX_REQUESTS: usize = 65_536;
/// What a request takes in the worker's tables: its own place, and one in each queue.
const BYTES_PER_REQUEST: usize = size_of::<Active>() + 40;

pub struct Intake<'a> {
    pub transport: usize,
    pub dialect: Dialect,
    pub shared: &'a ShardState,
    pub counters: &'a Counters,
    pub timer: &'a mut Timer,
    pub is_draining: bool,
    pub clients: &'a mut Clients,
    pub requests: &'a mut Slab<Active>,
    /// For the tables of requests, which never shrink.
    pub tables: &'a mut Charge,
    pub lookups: &'a mut Lookups,
    pub arrived: &'a mut VecDeque<SlotId>,
    pub fetched: &'a mut Vec<(u64, Option<Slice>)>,
}

impl Sink for Intake<'_> {
    fn opened(&mut self, connection: ConnectionId) -> ClientId {
        let client = self.clients.open(self.transport, connection);
        // Room for all that the connections may send, so that no request has to allocate its own.
        let room = MAX_REQUESTS.min(self.clients.count() * CREDITS);
        self.requests.reserve_exact(room.saturating_sub(self.requests.len()));
        self.arrived.reserve(room);
        self.timer.reserve(room);
        self.tables.resize(self.requests.capacity() * BYTES_PER_REQUEST);
        self.counters.connections.add(1);
        client
    }

    fn request(&mut self, client: ClientId, request: &Request<'_>, inline: &[u8]) {
        self.clients.request_began(client);
        if request.op != Op::Get || request.key.len() > MAX_KEY {
            self.look_up();
            self.admit(client, request, KeyHash::of(request.key), inline);
        } else if !self.lookups.push(client, request) {
            self.look_up();
        }
    }

    fn renewed(&mut self, client: ClientId, Renewal { id, deadline }: Renewal) -> Result<(), Malformed> {
        let slot = self
            .clients
            .take_renewed(client, id)
            .ok_or(Malformed("a renewal of a write that is not late"))?;
        self.requests[slot.0].on_renewed(deadline);
        self.arrived.push_back(slot);
        Ok(())
    }

    fn fetched(&mut self, tag: u64, slice: Option<Slice>) {
        self.fetched.push((tag, slice));
    }

    fn closed(&mut self, client: ClientId) {
        self.arrived.extend(self.clients.close(client));
        self.counters.connections.set(self.counters.connections.get() - 1);
    }

    fn restrict(&mut self, tag: u64, condition: Condition) {
        self.requests[SlotId::of_fetch(tag).0.0].restrict(condition);
    }

    fn check_key(&self, key: &[u8]) -> Result<(), Failure> {
        check(&Request { op: Op::Stat, key, ..Request::default() }, self.dialect)?;
        let ShardState { halt, assignment, shard, .. } = self.shared;
        halt.check()?;
        match assignment.map.shard_of(key) {
            owner if owner == assignment.number => {
                shard.serving(shard.position_of(KeyHash::of(key))).map(drop)
            }
            owner => Err(Status::Moved.because(self.redirect(key, owner).text)),
        }
    }

    fn key_count(&self) -> Result<u64, Failure> {
        self.shared.halt.check().and_then(|()| self.shared.shard.key_count())
    }

    fn status(&self) -> NodeStatus {
        self.shared.status()
    }
}

impl Intake<'_> {
    /// Admits the GETs that have gathered. Call it after each poll.
    pub fn look_up(&mut self) {
        if !self.lookups.is_empty() {
            let mut lookups = std::mem::take(self.lookups);
            lookups.drain(&self.shared.shard, |client, request, hash| self.admit(client, request, hash, &[]));
            *self.lookups = lookups;
        }
    }

    fn admit(&mut self, client: ClientId, request: &Request<'_>, hash: KeyHash, inline: &[u8]) {
        let (state, _charge) = self
            .check_admission(request)
            .and_then(|charge| Ok((self.begin(request, hash, inline)?, charge)))
            .unwrap_or_else(|failure| (State::Answering(failure.into()), None));
        let (dialect, is_in_line) = (self.dialect, self.dialect == Dialect::Redis);
        let caller = Caller {
            client,
            id: request.id,
            remote: request.remote,
            dialect,
            deadline: request.deadline(),
            is_in_line,
        };
        let timed = match request.op {
            Op::Get => Some(TimedOp::Get),
            Op::Put => Some(TimedOp::Put),
            Op::Delete => Some(TimedOp::Delete),
            _ => None,
        };
        let arrival = timed.map(|op| (op, self.timer.now_ns()));
        let slot = SlotId(self.requests.insert(Active { caller, state, arrival, _charge }));
        if !is_in_line || self.clients.join_line(client, slot) {
            self.arrived.push_back(slot);
        }
    }

    #[inline(always)]
    fn check_admission(&self, request: &Request<'_>) -> Result<Option<Charge>, Failure> {
        if self.is_draining {
            return Err(Status::Unavailable.because("the node is shutting down; try again when it is back"));
        }
        if self.requests.len() >= MAX_REQUESTS {
            return Err(
                Status::Unavailable.because("the worker has all the requests that it takes; try again")
            );
        }
        check(request, self.dialect)?;
        if request.op.is_on_key() || request.op == Op::List {
            self.shared.halt.check()?;
        }
        let bytes = match request.op {
            Op::Get | Op::Stat | Op::Status => return Ok(None),
            Op::Put => Put::memory_for(request, narrow(request.length)),
            _ => request.key.len(),
        };
        self.tables.quota().charge(Use::Basic, bytes).map(Some).ok_or_else(|| {
            Status::Unavailable.because(
                "the clients have used up their share of the node's memory budget; try again, with fewer \
                 requests at once, or give the node more memory (see `memory.budget`)",
            )
        })
    }

    #[inline(always)]
    fn begin(&self, request: &Request<'_>, hash: KeyHash, inline: &[u8]) -> Result<State, Failure> {
        match request.op {
            Op::List => {
                let keys = usize::try_from(request.length).unwrap_or(usize::MAX).max(1);
                let room = ListRoom { keys, bytes: request.capacity.min(CHUNK) };
                Ok(State::Reporting(Report::List {
                    prefix: request.key.into(),
                    cursor: request.offset,
                    room,
                }))
            }
            Op::Replace => Ok(State::Ordering(Order::Replace(Replacement::of(request)))),
            Op::Hardware => {
                let hosts = String::from_utf8_lossy(request.key).into_owned();
                Ok(State::Ordering(Order::Survey { hosts, capacity: request.capacity }))
            }
            Op::Probe => {
                Ok(State::Reporting(Report::Probe { len: request.capacity.min(CHUNK) / BLOCK * BLOCK }))
            }
            Op::Status => Ok(State::Reporting(Report::Status { capacity: request.capacity })),
            Op::Map => Ok(State::Reporting(Report::Map { capacity: request.capacity })),
            _ => match self.shared.assignment.map.shard_of(request.key) {
                owner if owner == self.shared.assignment.number => self.begin_on_key(request, hash, inline),
                owner => Ok(State::Answering(self.redirect(request.key, owner))),
            },
        }
    }

    fn redirect(&self, key: &[u8], owner: usize) -> Answer {
        self.counters.redirects.add(1);
        let addresses: Vec<_> =
            self.shared.assignment.map.shards()[owner].addresses.iter().map(ToString::to_string).collect();
        let text = format!("slot {} is served by shard {owner}, at {}", Slot::of(key), addresses.join(" "));
        Answer { status: Status::Moved, version: None, size: owner, text }
    }

    #[inline(always)]
    fn begin_on_key(&self, request: &Request<'_>, hash: KeyHash, inline: &[u8]) -> Result<State, Failure> {
        let Request { op, key, condition, .. } = *request;
        let (id, drive) = self.shared.shard.serving(self.shared.shard.position_of(hash))?;
        match op {
            Op::Get => self.counters.gets.add(1),
            Op::Put => self.counters.puts.add(1),
            Op::Delete => self.counters.deletes.add(1),
            _ => {}
        }

        // This look-up is the moment at which a read happens. A write that passes it is judged
        // again by the journal's owner; one that fails it has changed nothing and is a read too.
        // A DELETE that finds nothing is still judged, since a PUT may be ahead of it there.
        let found = drive.index.with(hash, key, |value| {
            let answer = |status| Found::Answer(Answer::about(status, Some(value)));
            match op {
                _ if !condition.holds_for(Some(value.version())) => answer(Status::ConditionFailed),
                Op::Get => {
                    drive.clock.stamp(value);
                    Get::range_of(value, request, self.dialect)
                        .map_or_else(answer, |range| Found::Bytes(value.hold(), range))
                }
                Op::Stat => answer(Status::Ok),
                _ => Found::OldValue,
            }
        });
        let change = |entry| Change { drive: id, hash, condition, entry };
        let absent = |status| State::Answering(Answer::about(status, None::<&Value>));
        Ok(match (found, op) {
            (Some(Found::Bytes(value, range)), _) => State::Reading(Get::begin(id, value, range)),
            (Some(Found::Answer(answer)), _) => State::Answering(answer),
            (None, Op::Put) if !condition.holds_for(None) => absent(Status::ConditionFailed),
            (_, Op::Put) => {
                let size = narrow(request.length);
                if self.shared.when_full == WhenFull::Evict {
                    evict::check_size(drive, size)?;
                }
                State::Writing(Box::new(Put::begin(id, hash, drive.draft(key, size), request, inline)))
            }
            (Some(Found::OldValue), _) | (None, Op::Delete) => {
                State::Changing(change(Entry::Delete(key.into())))
            }
            (None, _) => {
                self.counters.misses.add((op == Op::Get).into());
                absent(Status::NotFound)
            }
        })
    }
}

/// What a request makes of the value that its key has.
enum Found {
    Bytes(Value, Range<usize>),
    Answer(Answer),
    OldValue,
}

fn check(request: &Request<'_>, dialect: Dialect) -> Result<(), Failure> {
    let Request { op, key, length, .. } = *request;
    let problem = match op {
        Op::Unknown => "this node does not know that operation; upgrade it".to_owned(),
        _ if !(op.least_key_len()..=MAX_KEY).contains(&key.len()) => {
            format!("a key has 1 to {MAX_KEY} bytes, and this one has {}", key.len())
        }
        Op::Put if length > MAX_VALUE as u64 => {
            format!("a value has at most {}, and this one has {length} bytes; split it", Size::of(MAX_VALUE))
        }
        Op::Put
            if dialect == Dialect::Native
                && request.digests.len() as u64 != length.div_ceil(CHUNK as u64) =>
        {
            "a PUT needs one digest for each MiB of its value".to_owned()
        }
        Op::List if request.capacity < PAGE => "a LIST needs a buffer of at least 4 KiB".to_owned(),
        Op::Probe | Op::Hardware if request.capacity < BLOCK => {
            "this operation needs a buffer of at least 64 KiB".to_owned()
        }
        _ if op != Op::Put && matches!(request.condition, Condition::IfAbsent | Condition::IfPresent) => {
            "only a PUT takes if-absent or if-present".to_owned()
        }
        _ => return Ok(()),
    };
    Err(Status::Invalid.because(problem))
}
