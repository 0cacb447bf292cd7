//! Copying and deleting single keys for the learner, many at once, as requests of its own worker.
//!
//! A copy is a PUT that keeps its version. Each part that it fetches is a ranged read of that very version, from
//! another shard or from another drive. Both ends check the CRCs that the value was stored with.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::Ordering;

use slab::Slab;

use super::super::context::Context;
use super::super::feed::{LEAST_COST, RESIZE};
use super::super::get::Get;
use super::super::message::{Answer, Change, ChangeKind};
use super::super::progress::{RequestIndex, WINDOW};
use super::super::put::{Committing, Put};
use super::super::rate_limiter::RateLimiter;
use super::super::request::State;
use super::super::request_table::RequestTable;
use super::super::shard_state::KeyHashes;
use super::backlog::Reason;
use super::peer::Peer;
use super::port::{Event, Port, READS, WRITES};
use crate::cluster::Id;
use nvmerail_proto::config::WhenFull;
use nvmerail_proto::limits::{CHUNK, MAX_RECORD};
use nvmerail_proto::parts::UPLOADS;
use nvmerail_proto::placement::KeyHash;
use nvmerail_proto::text::Escaped;
use nvmerail_proto::wire::{Condition, Expiry, ExpiryCondition, Failure, FeedEntry, Op, Request, Status};
use nvmerail_server::{ClientId, Dialect, Fetch};
use nvmerail_store::{DriveMap, Need, Shard, SortKey};
use nvmerail_sys::memory::Slice;

/// With the reads of each, they must fit in the credits of one connection.
const MOST_TASKS: usize = 64;
const MOST_BYTES: usize = 48 * CHUNK;
/// The learner takes about one part in this many of its worker's arena.
const ARENA_PART: usize = 3;
/// With fewer slabs than this, each value may take a whole one, whatever its size.
const AMPLE_SLABS: usize = 32;
/// One part in this many of a drive, of its keys and of their memory is left to the clients.
const RESERVE_PART: u64 = 20;

/// The parts of a worker that the learner works with.
pub struct Host<'a> {
    pub cx: &'a mut Context,
    pub requests: &'a mut RequestTable,
    pub arrived: &'a mut VecDeque<RequestIndex>,
    pub fetched: &'a mut VecDeque<(u64, Option<Slice>)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Source(Id, Reason),
    /// It writes a damaged value anew, from this shard's copy.
    Repair(Id),
    Purge,
}

/// To make the drive at `position` hold what `entry` says.
pub struct Task {
    pub origin: Origin,
    pub sort_key: SortKey,
    pub position: usize,
    pub entry: FeedEntry,
}

pub enum Outcome {
    Done,
    /// The other end no longer has that version.
    Outdated,
    Failed(Failure),
}

impl Task {
    /// For the drive that the key belongs on.
    pub fn new(origin: Origin, sort_key: SortKey, entry: FeedEntry, drives: &DriveMap) -> Self {
        let position = match (origin, KeyHash::of(&entry.key)) {
            (Origin::Source(RESIZE, _), hash) => drives.target_of(hash),
            (_, hash) => drives.position_of(hash, sort_key.slot()),
        };
        Self { origin, sort_key, position, entry }
    }

    fn is_a_change(&self) -> bool {
        matches!(self.origin, Origin::Source(_, Reason::Change(_)))
    }

    pub fn is_resize(&self) -> bool {
        matches!(self.origin, Origin::Source(RESIZE, _))
    }

    /// The shard that it reads from.
    pub fn peer(&self) -> Option<Id> {
        match self.origin {
            Origin::Source(RESIZE, _) | Origin::Purge => None,
            Origin::Source(id, _) | Origin::Repair(id) => Some(id),
        }
    }
}

struct Running {
    task: Task,
    /// Why its value could not be read.
    unread: Option<Failure>,
}

/// A read from one of the shard's own drives.
struct LocalRead {
    task: usize,
    fetch: Fetch,
    is_intact: bool,
}

pub struct Tasks {
    pub limiter: RateLimiter,
    pub ended: Vec<(Task, Outcome)>,
    running: Slab<Running>,
    /// Their keys, each with whether it is for a resize. No key has two tasks on one drive.
    keys: BTreeSet<(SortKey, bool)>,
    reads: Slab<LocalRead>,
    port: Port,
    writer: ClientId,
    reader: ClientId,
    /// Whether the last that started was for a change.
    was_a_change: bool,
    bytes: usize,
    most_tasks: usize,
    most_bytes: usize,
    window: usize,
}

impl Host<'_> {
    fn start(
        &mut self,
        client: ClientId,
        (id, written): (usize, Option<SortKey>),
        begin: impl FnOnce(&Context, &mut State) -> Result<(), Answer>,
    ) {
        self.cx.clients.request_began(client);
        let index = self.requests.occupy();
        let request = &mut self.requests[index];
        if let Err(answer) = begin(self.cx, &mut request.state) {
            request.state = State::Answered(answer);
        }
        request.begin_own(client, id);
        request.written = written;
        self.arrived.push_back(index);
    }
}

/// The bytes that a drive can take beside the part that is left to the clients, or what it lacks.
pub fn spare_bytes(shard: &Shard, position: usize) -> Result<u64, &'static str> {
    let (_, drive) = shard.serving(position).or(Err("space"))?;
    let memory = shard.index_limit(position);
    if drive.usage().free_keys(drive.layout()) <= drive.layout().max_keys / RESERVE_PART {
        Err("room for keys")
    } else if drive.memory() > memory - memory / RESERVE_PART {
        Err("memory for keys")
    } else {
        Ok(drive.free_pages().bytes().saturating_sub((drive.capacity_pages() / RESERVE_PART).bytes()))
    }
}

impl Tasks {
    pub fn new(rate: u64, cx: &mut Context) -> Self {
        let (port, transport) = (Port::default(), cx.transports.len());
        cx.transports.push(Box::new(port.clone()));
        let slabs = cx.memory.arena.free_bytes() / MAX_RECORD;
        let (share, is_ample) = ((slabs / ARENA_PART).max(1), slabs >= AMPLE_SLABS);
        let writer = *cx.learner.insert(cx.clients.open(transport, WRITES, None));
        // The first copies need not wait for a tick.
        let mut limiter = RateLimiter::new(rate);
        limiter.tick();
        Self {
            limiter,
            ended: Vec::new(),
            keys: BTreeSet::new(),
            running: Slab::new(),
            reads: Slab::new(),
            port,
            writer,
            reader: cx.clients.open(transport, READS, None),
            was_a_change: false,
            bytes: 0,
            most_tasks: if is_ample { MOST_TASKS } else { share },
            most_bytes: MOST_BYTES.min(share * CHUNK),
            // A write that took the last buffer would wait for ever for its own read.
            window: if is_ample { WINDOW } else { 1 },
        }
    }

    pub fn running(&self) -> impl Iterator<Item = &Task> {
        self.running.iter().map(|(_, running)| &running.task)
    }

    pub fn task(&self, number: usize) -> &Task {
        &self.running[number].task
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    pub fn is_at_work_on(&self, key: SortKey, is_resize: bool) -> bool {
        self.keys.contains(&(key, is_resize))
    }

    /// Whether another may start, if it may fill only so many quarters of the means.
    pub fn may_start(&self, quarters: usize) -> bool {
        4 * self.running.len() < quarters * self.most_tasks && 4 * self.bytes < quarters * self.most_bytes
    }

    /// Changes go first, but other work gets every second turn until it has a quarter of the tasks.
    pub fn is_other_work_next(&self) -> bool {
        self.was_a_change
            && 4 * self.running().filter(|task| !task.is_a_change()).count() <= self.running.len()
    }

    fn bytes_of(&self, task: &Task) -> usize {
        task.entry.size.min(self.window * CHUNK)
    }

    pub fn start(&mut self, task: Task, host: &mut Host<'_>) {
        let (Task { origin, sort_key, position, entry }, window) = (&task, self.window);
        if let (Origin::Source(_, Reason::Learning), Some(_)) = (origin, entry.version) {
            self.limiter.spend(entry.size.max(LEAST_COST));
        }
        self.bytes += self.bytes_of(&task);
        self.was_a_change = task.is_a_change();
        self.keys.insert((*sort_key, task.is_resize()));
        let written = task.peer().map(|_| *sort_key);
        host.start(self.writer, (self.running.vacant_key(), written), |cx, state| {
            let route = cx.shard_state.route(KeyHashes { sort_key: *sort_key, position: *position })?;
            let own =
                route.drive.index.with(*sort_key, &entry.key, |value| (value.version(), value.expires_at()));
            let copy = |terms| Put::copy(route, entry, terms, window, cx.shard_state.when_full);
            let change = |condition| Change {
                is_a_copy: true,
                ..Change::delete(route.id, *sort_key, &entry.key, condition)
            };
            let expiry = Expiry::of(entry.expires_at);
            *state = match (entry.version, origin) {
                (Some(version), Origin::Repair(_)) => {
                    State::Put(copy((version, Condition::IfVersion(version), Expiry::Keep))?)
                }
                (Some(version), _) if own == Some((version, entry.expires_at)) => {
                    return Err(Answer::default());
                }
                (Some(version), _) if own.is_some_and(|(own, _)| own == version) => {
                    let kind = ChangeKind::SetExpiry(expiry, ExpiryCondition::default());
                    State::Delete(Committing::Ready(Change { kind, ..change(Condition::IfVersion(version)) }))
                }
                (Some(version), _) => State::Put(copy((version, Condition::Always, expiry))?),
                (None, _) => State::Delete(Committing::Ready(change(Condition::Always))),
            };
            Ok(())
        });
        self.running.insert(Running { task, unread: None });
    }

    /// A learner never makes a cache evict, nor a store refuse a client's write. `false` means that it may have room once those that run have ended.
    pub fn has_room_for(&self, task: &Task, cx: &Context) -> Result<bool, Failure> {
        let (shard, Task { position, entry, .. }) = (&cx.shard_state.shard, task);
        let (Some(_), Ok((_, drive))) = (entry.version, shard.serving(*position)) else { return Ok(true) };
        let beside = || self.running().filter(|other| other.position == *position);
        let bytes = |size| Need::whole(size, 0).pages().bytes();
        let lacks = match spare_bytes(shard, *position) {
            Ok(spare) if spare >= bytes(entry.size) => {
                let keys = drive
                    .usage()
                    .free_keys(drive.layout())
                    .saturating_sub(drive.layout().max_keys / RESERVE_PART);
                let promised: u64 = beside().map(|other| bytes(other.entry.size)).sum();
                return Ok(spare >= bytes(entry.size) + promised && keys > beside().count() as u64);
            }
            spare => spare.err().unwrap_or("space"),
        };
        let fix = if cx.shard_state.when_full == WhenFull::Evict {
            "run the command again with --drop"
        } else {
            "delete some values"
        };
        Err(Status::Full
            .because(format!("drive {} has too little {lacks} left to take more; {fix}", drive.name)))
    }

    /// Takes what its requests have for it. Returns whether there was anything.
    pub fn advance(&mut self, peers: &mut BTreeMap<Id, Peer>, host: &mut Host<'_>) -> bool {
        let any = !self.port.is_empty();
        while let Some(event) = self.port.next_event() {
            match event {
                Event::Fetch(fetch) => self.read(fetch, peers, host),
                Event::Piece(id, piece, payload) => {
                    let LocalRead { fetch, is_intact, .. } = &mut self.reads[id.index()];
                    let target = &mut fetch.into.bytes_mut()[piece.offset..][..piece.len];
                    target.copy_from_slice(payload.bytes());
                    *is_intact &= piece.matches(target);
                }
                Event::Ended(READS, id, result) => {
                    let LocalRead { task, fetch, is_intact } = self.reads.remove(id.index());
                    let key = Escaped(&self.running[task].task.entry.key);
                    let damaged = || {
                        Status::Corrupt
                            .because(format!("key \"{key}\" is damaged; store it again, or delete it"))
                    };
                    let slice = result.and_then(|()| is_intact.then_some(fetch.into).ok_or_else(damaged));
                    self.on_read(task, fetch.tag, slice, host);
                }
                Event::Ended(_, id, result) => self.on_ended(id.index(), result, host.cx),
            }
        }
        any
    }

    fn read(&mut self, fetch: Fetch, peers: &mut BTreeMap<Id, Peer>, host: &mut Host<'_>) {
        let task = fetch.id.index();
        let FeedEntry { key, version, .. } = &self.running[task].task.entry;
        let version = version.expect("only a value is fetched");
        match self.running[task].task.peer().map(|id| peers.get_mut(&id)) {
            Some(Some(peer)) => return peer.read(task, key, version, fetch),
            Some(None) => {
                return self.on_read(
                    task,
                    fetch.tag,
                    Err(Status::Unavailable.because("that shard has left the map")),
                    host,
                );
            }
            None => {}
        }
        let (offset, capacity) = (fetch.offset.0 as u64, fetch.into.size());
        let (condition, length) = (Condition::IfVersion(version), capacity as u64);
        let request =
            Request { op: Op::Copy, key, condition, offset, length, capacity, ..Request::default() };
        host.start(self.reader, (self.reads.vacant_key(), None), |cx, state| {
            let route = cx.shard_state.route(KeyHashes::of(key, &cx.routing.drives))?;
            Get::look_up(route, &request, Dialect::Native, cx.counters(), state)
        });
        self.reads.insert(LocalRead { task, fetch, is_intact: true });
    }

    pub fn on_read(&mut self, task: usize, tag: u64, slice: Result<Slice, Failure>, host: &mut Host<'_>) {
        let slice = slice.map_err(|failure| _ = self.running[task].unread.get_or_insert(failure));
        host.fetched.push_back((tag, slice.ok()));
    }

    fn on_ended(&mut self, id: usize, result: Result<(), Failure>, cx: &Context) {
        let Running { task, unread } = self.running.remove(id);
        self.bytes -= self.bytes_of(&task);
        self.keys.remove(&(task.sort_key, task.is_resize()));
        let outcome = match unread.map_or(result, Err) {
            Ok(()) => Outcome::Done,
            Err(Failure { status: Status::NotFound, .. }) if task.entry.version.is_none() => Outcome::Done,
            Err(Failure { status: Status::NotFound | Status::ConditionFailed, .. }) => Outcome::Outdated,
            Err(failure) => Outcome::Failed(failure),
        };
        if let (Outcome::Done, Some(_)) = (&outcome, task.entry.version) {
            cx.shard_state.has_seen_uploads.fetch_or(task.entry.key.starts_with(UPLOADS), Ordering::Relaxed);
            if let Origin::Source(_, Reason::Levelling | Reason::Learning) = task.origin {
                let status = &mut cx.shard_state.moves.lock().status;
                (status.copied_values, status.copied_bytes) =
                    (status.copied_values + 1, status.copied_bytes + task.entry.size as u64);
            }
        }
        self.ended.push((task, outcome));
    }
}
