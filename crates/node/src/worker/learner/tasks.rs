//! Copying and deleting single keys for the learner, many at once, as requests of its own worker.
//!
//! A copy is a PUT that keeps its version. Each part that it fetches is a ranged read of that very version, from
//! another shard or from another drive. Both ends check the CRCs that the value was stored with.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;

use slab::Slab;

use super::super::context::Context;
use super::super::feed::LEAST_COST;
use super::super::get::Get;
use super::super::message::{Answer, Change};
use super::super::progress::{Caller, RequestIndex, WINDOW};
use super::super::put::{Committing, Put};
use super::super::rate_limiter::RateLimiter;
use super::super::request::State;
use super::super::request_table::RequestTable;
use super::super::shard_state::{KeyDrive, KeyHashes};
use super::peer::Peer;
use super::port::{Event, Port, READS, WRITES};
use nvmerail_proto::config::WhenFull;
use nvmerail_proto::limits::{CHUNK, MAX_RECORD, narrow};
use nvmerail_proto::parts::UPLOADS;
use nvmerail_proto::text::Escaped;
use nvmerail_proto::wire::{Condition, Failure, FeedEntry, Op, Remote, Request, RequestId, Status};
use nvmerail_server::{ClientId, Dialect, Fetch};
use nvmerail_store::{Entry, Need, SortKey};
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

/// To make the drive at `position` hold what `entry` says.
pub struct Task {
    pub position: usize,
    pub entry: FeedEntry,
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
    pub waiting: VecDeque<Task>,
    /// The last failure. Its task waits again.
    pub failure: Option<Failure>,
    pub limiter: RateLimiter,
    running: Slab<Running>,
    reads: Slab<LocalRead>,
    port: Port,
    writer: ClientId,
    reader: ClientId,
    bytes: usize,
    most_tasks: usize,
    most_bytes: usize,
    window: usize,
}

impl Host<'_> {
    fn start(
        &mut self,
        client: ClientId,
        id: usize,
        begin: impl FnOnce(&Context, &mut State) -> Result<(), Answer>,
    ) {
        self.cx.clients.request_began(client);
        let index = self.requests.occupy();
        let request = &mut self.requests[index];
        if let Err(answer) = begin(self.cx, &mut request.state) {
            request.state = State::Answered(answer);
        }
        let (id, remote, dialect) = (RequestId(narrow(id)), Remote::default(), Dialect::Native);
        request.caller = Caller { client, id, remote, dialect, deadline: None, is_in_line: false };
        (request.arrival, request.slot) = (None, None);
        self.arrived.push_back(index);
    }
}

fn route<'a>(cx: &'a Context, key: &[u8], position: usize) -> Result<KeyDrive<'a>, Failure> {
    cx.shard_state.route(KeyHashes { sort_key: SortKey::of(key), position })
}

impl Tasks {
    pub fn new(rate: u64, cx: &mut Context) -> Self {
        let (port, transport) = (Port::default(), cx.transports.len());
        cx.transports.push(Box::new(port.clone()));
        let slabs = cx.memory.arena.free_bytes() / MAX_RECORD;
        let (share, is_ample) = ((slabs / ARENA_PART).max(1), slabs >= AMPLE_SLABS);
        let writer = *cx.learner.insert(cx.clients.open(transport, WRITES));
        // The first copies need not wait for a tick.
        let mut limiter = RateLimiter::new(rate);
        limiter.tick();
        Self {
            waiting: VecDeque::new(),
            failure: None,
            limiter,
            running: Slab::new(),
            reads: Slab::new(),
            port,
            writer,
            reader: cx.clients.open(transport, READS),
            bytes: 0,
            most_tasks: if is_ample { MOST_TASKS } else { share },
            most_bytes: MOST_BYTES.min(share * CHUNK),
            // A write that took the last buffer would wait for ever for its own read.
            window: if is_ample { WINDOW } else { 1 },
        }
    }

    pub fn is_running(&self) -> bool {
        !self.running.is_empty()
    }

    fn bytes_of(&self, task: &Task) -> usize {
        task.entry.size.min(self.window * CHUNK)
    }

    /// Starts as many as may run. Returns whether there were any.
    pub fn start(&mut self, is_limited: bool, host: &mut Host<'_>) -> bool {
        let before = self.waiting.len();
        while let Some(task) = self.waiting.front()
            && self.running.len() < self.most_tasks
            && (!self.is_running() || self.bytes + self.bytes_of(task) <= self.most_bytes)
            && (!is_limited || self.limiter.left() > 0)
        {
            if let Err(failure) = self.check_room(task, host.cx) {
                // Those that run may free some, and have been counted twice.
                self.failure = self.failure.take().or((!self.is_running()).then_some(failure));
                break;
            }
            let task = self.waiting.pop_front().expect("it was just seen");
            self.limiter.spend(if is_limited { task.entry.size.max(LEAST_COST) } else { 0 });
            self.bytes += self.bytes_of(&task);
            let (Task { position, entry }, window) = (&task, self.window);
            host.start(self.writer, self.running.vacant_key(), |cx, state| {
                let route = route(cx, &entry.key, *position)?;
                *state = match entry.version {
                    Some(version) => {
                        State::Put(Put::copy(route, entry, version, window, cx.shard_state.when_full)?)
                    }
                    None => State::Delete(Committing::Ready(Change {
                        drive: route.id,
                        sort_key: route.sort_key,
                        condition: Condition::Always,
                        entry: Entry::Delete(entry.key.clone()),
                    })),
                };
                Ok(())
            });
            self.running.insert(Running { task, unread: None });
        }
        self.waiting.len() < before
    }

    /// A copy never makes a cache evict, nor a store refuse a client's write.
    fn check_room(&self, Task { position, entry }: &Task, cx: &Context) -> Result<(), Failure> {
        let (Some(version), Ok(KeyDrive { drive, sort_key, .. })) =
            (entry.version, route(cx, &entry.key, *position))
        else {
            return Ok(());
        };
        let current = drive.index.with(sort_key, &entry.key, |value| value.version());
        if current != Some(version) && drive.index.has_version(sort_key, version) {
            let text =
                format!("a slow client is still reading an earlier copy of key \"{}\"", Escaped(&entry.key));
            return Err(Status::Full.because(text));
        }
        let promised: usize = self.running.iter().map(|(_, running)| running.task.entry.size).sum();
        let pages = Need::whole(entry.size + promised, 0).pages() + drive.capacity_pages() / RESERVE_PART;
        let (usage, keys) =
            (drive.usage(), self.running.len() as u64 + drive.layout().max_keys / RESERVE_PART);
        let memory = cx.shard_state.shard.index_limit(*position);
        let lacks = match () {
            () if drive.free_pages() < pages => "space",
            () if usage.free_keys(drive.layout()) <= keys => "room for keys",
            () if drive.memory() > memory - memory / RESERVE_PART => "memory for keys",
            () => return Ok(()),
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
    pub fn advance(&mut self, mut peer: Option<&mut Peer>, host: &mut Host<'_>) -> bool {
        let any = !self.port.is_empty();
        while let Some(event) = self.port.next_event() {
            match event {
                Event::Fetch(fetch) => self.read(fetch, peer.as_deref_mut(), host),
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

    fn read(&mut self, fetch: Fetch, peer: Option<&mut Peer>, host: &mut Host<'_>) {
        let task = fetch.id.index();
        let FeedEntry { key, version, .. } = &self.running[task].task.entry;
        let version = version.expect("only a value is fetched");
        if let Some(peer) = peer {
            return peer.read(task, key, version, fetch);
        }
        let (offset, capacity) = (fetch.offset.0 as u64, fetch.into.size());
        let (condition, length) = (Condition::IfVersion(version), capacity as u64);
        let request =
            Request { op: Op::Copy, key, condition, offset, length, capacity, ..Request::default() };
        host.start(self.reader, self.reads.vacant_key(), |cx, state| {
            let route = route(cx, key, cx.routing.drives.position_of_key(key))?;
            Get::look_up(route, &request, Dialect::Native, cx.counters(), state)
        });
        self.reads.insert(LocalRead { task, fetch, is_intact: true });
    }

    pub fn on_read(&mut self, task: usize, tag: u64, slice: Result<Slice, Failure>, host: &mut Host<'_>) {
        let slice = slice.map_err(|failure| _ = self.running[task].unread.get_or_insert(failure));
        host.fetched.push_back((tag, slice.ok()));
    }

    fn on_ended(&mut self, id: usize, result: Result<(), Failure>, cx: &Context) {
        let Running { mut task, unread } = self.running.remove(id);
        self.bytes -= self.bytes_of(&task);
        let is_cache = cx.shard_state.when_full == WhenFull::Evict;
        match unread.map_or(result, Err) {
            Ok(()) if task.entry.version.is_some() => {
                let status = &mut cx.shard_state.moves.lock().status;
                (status.copied_values, status.copied_bytes) =
                    (status.copied_values + 1, status.copied_bytes + task.entry.size as u64);
                cx.shard_state
                    .has_seen_uploads
                    .fetch_or(task.entry.key.starts_with(UPLOADS), Ordering::Relaxed);
            }
            // There was nothing to do, or the key has changed at the source, which will say so.
            Ok(()) | Err(Failure { status: Status::NotFound | Status::ConditionFailed, .. }) => {}
            // A cache would rather lose a value that it cannot read.
            Err(Failure { status: Status::Corrupt | Status::Io, .. })
                if is_cache && task.entry.version.is_some() =>
            {
                task.entry = FeedEntry { key: task.entry.key, ..FeedEntry::default() };
                self.waiting.push_back(task);
            }
            Err(failure) => {
                self.failure = Some(failure);
                self.waiting.push_back(task);
            }
        }
    }
}
