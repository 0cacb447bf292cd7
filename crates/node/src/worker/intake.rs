//! Where requests come in: each is validated, routed to its drive, and dispatched to its operation.
//!
//! Invariant: requests are looked up in the order of their arrival, though GETs gather in batches.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;

use super::admin::Admin;
use super::clients::Clients;
use super::delete;
use super::feed::Permit;
use super::get::{Get, Lookups};
use super::holding::Held;
use super::latency::Timer;
use super::message::Answer;
use super::progress::{Caller, RequestIndex};
use super::put::Put;
use super::request::{InFlight, State};
use super::request_table::RequestTable;
use super::routing::{Closed, Routing};
use super::shard_state::{KeyHashes, ShardState};
use nvmerail_proto::config::ShardAssignment;
use nvmerail_proto::limits::{BLOCK, CHUNK, MAX_KEY, MAX_VALUE, PAGE};
use nvmerail_proto::parts::UploadId;
use nvmerail_proto::slots::Slot;
use nvmerail_proto::stats::{Counters, NodeStatus, TimedOp};
use nvmerail_proto::text::Size;
use nvmerail_proto::wire::{CREDITS, Condition, Failure, Malformed, Op, Renewal, Request, Status, Version};
use nvmerail_server::{ClientId, ConnectionId, Dialect, Sink};
use nvmerail_store::SortKey;
use nvmerail_sys::memory::{Charge, Slice, Use};

/// Credits alone are no limit, since a closed connection's requests may still wait for a drive.
const MAX_REQUESTS: usize = 65_536;
/// What a request takes in the worker's tables: its own entry, and one in each queue.
const BYTES_PER_REQUEST: usize = size_of::<InFlight>() + 48;

pub struct Intake<'a> {
    pub transport: usize,
    pub dialect: Dialect,
    pub shard_state: &'a ShardState,
    pub routing: &'a Routing,
    pub held: &'a mut Vec<RequestIndex>,
    pub permit: &'a Permit,
    pub counters: &'a Counters,
    pub timer: &'a mut Timer,
    pub is_draining: bool,
    pub clients: &'a mut Clients,
    pub requests: &'a mut RequestTable,
    /// For the tables of requests, which never shrink.
    pub tables: &'a mut Charge,
    pub lookups: &'a mut Lookups,
    pub arrived: &'a mut VecDeque<RequestIndex>,
    pub fetched: &'a mut VecDeque<(u64, Option<Slice>)>,
}

impl Sink for Intake<'_> {
    fn opened(&mut self, connection: ConnectionId) -> ClientId {
        let client = self.clients.open(self.transport, connection);
        // Capacity for all that the connections may send, so that no request has to allocate its own.
        let capacity = MAX_REQUESTS.min(self.clients.count() * CREDITS);
        self.arrived.reserve(capacity);
        self.timer.reserve(capacity);
        self.tables.resize(self.requests.reserve(capacity) * BYTES_PER_REQUEST);
        self.counters.connections.add(1);
        client
    }

    fn request(&mut self, client: ClientId, request: &Request<'_>, inline: &[u8]) {
        self.clients.request_began(client);
        let hashes = KeyHashes::of(request.key, &self.routing.drives);
        if request.op != Op::Get || request.key.len() > MAX_KEY {
            self.admit_gets();
            self.admit(client, request, hashes, inline);
        } else if !self.lookups.push(&self.shard_state.shard, hashes, client, request) {
            self.admit_gets();
        }
    }

    fn renewed(&mut self, client: ClientId, Renewal { id, deadline }: Renewal) -> Result<(), Malformed> {
        let index = self
            .clients
            .take_renewed(client, id)
            .ok_or(Malformed("a renewal of a write that is not late"))?;
        self.requests[index].caller.deadline = Some(deadline);
        self.requests[index].committing().on_renewed();
        self.arrived.push_back(index);
        Ok(())
    }

    fn fetched(&mut self, tag: u64, slice: Option<Slice>) {
        self.fetched.push_back((tag, slice));
    }

    fn closed(&mut self, client: ClientId) {
        self.arrived.extend(self.clients.close(client));
        self.counters.connections.set(self.counters.connections.get() - 1);
    }

    fn sent_without_copy(&mut self, bytes: u64) {
        self.counters.zero_copy_bytes.add(bytes);
    }

    fn restrict(&mut self, tag: u64, condition: Condition) {
        self.requests[RequestIndex::of_fetch(tag).0].upload().condition = condition;
    }

    fn check_key(&self, key: &[u8]) -> Result<(), Failure> {
        validate(&Request { op: Op::Stat, key, ..Request::default() }, self.dialect)?;
        let hashes = KeyHashes::of(key, &self.routing.drives);
        match self.routing.check(hashes.sort_key.slot()) {
            Ok(()) => self.shard_state.route(hashes).map(drop),
            Err(Closed::Paused) => Ok(()),
            Err(closed) => {
                let answer =
                    refuse(closed, hashes.sort_key.slot(), self.dialect, self.routing, self.counters);
                Err(answer.status.because(answer.text))
            }
        }
    }

    fn assignment(&self) -> &ShardAssignment {
        &self.routing.assignment
    }

    fn key_count(&self) -> Result<u64, Failure> {
        self.routing.check_whole()?;
        if self.routing.drives.is_resizing() {
            return Err(Status::Unavailable.because(
                "keys are moving between drives, and some would count twice; try again once they have",
            ));
        }
        let (ShardState { shard, clock, .. }, served) = (self.shard_state, &self.routing.served);
        let unsettled = || {
            Status::Unavailable
                .because("some slots are changing hands, or a backup does not answer; try again")
        };
        if !self.routing.awaited.is_empty() {
            return Err(unsettled());
        } else if self.routing.backed.is_none() {
            return shard.key_count(served);
        }
        // No index changes under this lock.
        self.shard_state.with_feed(|feed| {
            let count = shard.key_count(served)?.saturating_add_signed(-feed.unconfirmed_keys());
            feed.permit(clock.now()).slots.includes(served).then_some(count).ok_or_else(unsettled)
        })
    }

    fn status(&self) -> NodeStatus {
        self.shard_state.status()
    }
}

impl Intake<'_> {
    /// Admits the GETs that have gathered. Call it after each poll.
    pub fn admit_gets(&mut self) {
        if !self.lookups.is_empty() {
            let mut lookups = std::mem::take(self.lookups);
            lookups.drain(&self.shard_state.shard, |client, request, hashes| {
                self.admit(client, request, hashes, &[])
            });
            *self.lookups = lookups;
        }
    }

    /// For a request whose slot was paused when it came.
    pub fn admit_again(&mut self, index: RequestIndex, held: &Held) {
        let (request, hashes) = (held.request(), KeyHashes::of(held.request().key, &self.routing.drives));
        self.requests[index].charge = None;
        self.begin(index, &request, hashes, &held.inline);
    }

    #[inline(always)]
    fn begin(&mut self, index: RequestIndex, request: &Request<'_>, hashes: KeyHashes, inline: &[u8]) {
        if let Err(answer) = self.dispatch(index, request, hashes, inline) {
            self.requests[index].state = State::Answered(answer);
        }
        if self.routing.is_backed(hashes.sort_key.slot()) && request.op.is_on_key() && request.op != Op::Copy
        {
            self.check_backups(index, hashes.sort_key);
        }
    }

    /// The clock is read anew, after the look-up.
    fn check_backups(&mut self, index: RequestIndex, key: SortKey) {
        let (state, Slot(slot)) = (&mut self.requests[index].state, key.slot());
        let now = self.shard_state.clock.now();
        let is_leased = self.permit.covers(&(slot..=slot), now);
        if (!is_leased || self.shard_state.unconfirmed.may_have(key)) && state.depends_on_its_key() {
            state.await_backups(key, false, now);
        }
    }

    /// A backup cannot refuse what its primary has committed.
    fn check_room_of_backups(&self, slot: Slot, size: u64) -> Result<(), Failure> {
        let is_backed = self.routing.is_backed(slot);
        let full =
            is_backed.then(|| self.shard_state.with_feed(|feed| feed.full_backup(slot, size))).flatten();
        let Some((map, id)) = self.routing.map.as_ref().zip(full) else { return Ok(()) };
        let node = map.number_of(id).map_or("", |number| &map.shards[number].node);
        Err(Status::Full.because(format!(
            "node {node} keeps a copy of this key, and has too little room left for it; delete some values, or add a drive or a node"
        )))
    }

    fn admit(&mut self, client: ClientId, request: &Request<'_>, hashes: KeyHashes, inline: &[u8]) {
        let index = self.requests.occupy();
        self.begin(index, request, hashes, inline);
        let (dialect, is_in_line) = (self.dialect, self.dialect == Dialect::Redis);
        self.requests[index].caller = Caller {
            client,
            id: request.id,
            remote: request.remote,
            dialect,
            deadline: request.deadline(),
            is_in_line,
        };
        let timed = match request.op {
            Op::Get => Some(TimedOp::Get),
            op if op.is_put() => Some(TimedOp::Put),
            Op::Delete => Some(TimedOp::Delete),
            _ => None,
        };
        self.requests[index].arrival = timed.map(|op| (op, self.timer.now_ns()));
        if !is_in_line || self.clients.join_line(client, index) {
            self.arrived.push_back(index);
        }
    }

    #[inline(always)]
    fn check_admission(&self, request: &Request<'_>) -> Result<(), Failure> {
        if self.is_draining {
            return Err(Status::Unavailable.because("the node is shutting down; try again when it is back"));
        }
        if self.requests.len() > MAX_REQUESTS {
            let problem = "the worker has all the requests that it takes; try again";
            return Err(Status::Unavailable.because(problem));
        }
        validate(request, self.dialect)
    }

    fn charge(&self, bytes: usize) -> Result<Charge, Failure> {
        self.tables.quota().charge(Use::Basic, bytes).ok_or_else(|| {
            Status::Unavailable.because(
                "the clients have used up their share of the node's memory budget; try again, with fewer \
                 requests at once, or give the node more memory (see `memory.budget`)",
            )
        })
    }

    /// Sets the request's state, or returns its answer if that is known already.
    #[inline(always)]
    fn dispatch(
        &mut self,
        index: RequestIndex,
        request: &Request<'_>,
        hashes: KeyHashes,
        inline: &[u8],
    ) -> Result<(), Answer> {
        self.check_admission(request)?;
        let slot = hashes.sort_key.slot();
        if request.op.is_on_key() {
            match self.routing.check(slot) {
                Ok(()) => {}
                // It names one version, which is the same on every shard that has it.
                Err(_) if request.op == Op::Copy => {}
                Err(Closed::Paused) => {
                    self.requests[index].charge = Some(self.charge(Held::memory_for(request))?);
                    self.requests[index].state = State::Held(Held::new(request, inline));
                    self.held.push(index);
                    return Ok(());
                }
                Err(closed) => return Err(refuse(closed, slot, self.dialect, self.routing, self.counters)),
            }
        }
        if !matches!(request.op, Op::Get | Op::GetPartList | Op::Copy | Op::Stat | Op::Touch | Op::Status) {
            let bytes = if request.op.is_put() { Put::memory_for(request) } else { request.key.len() };
            self.requests[index].charge =
                (!matches!(request.op, Op::Feed | Op::Confirm)).then(|| self.charge(bytes)).transpose()?;
            self.requests[index].written = request.op.is_write().then_some(hashes.sort_key);
        }
        if !request.op.is_on_key() {
            self.requests[index].state = State::Admin(Admin::begin(request, self.shard_state, self.routing)?);
            return Ok(());
        }
        if request.op.is_put() {
            self.check_room_of_backups(slot, request.length)?;
        }
        let (route, state) = (self.shard_state.route(hashes)?, &mut self.requests[index].state);
        match request.op {
            Op::Get | Op::GetPartList | Op::Copy => {
                Get::look_up(route, request, self.dialect, self.counters, state)
            }
            op if op.is_put() => {
                self.counters.puts.add(1);
                if op == Op::PutUpload {
                    self.shard_state.has_seen_uploads.store(true, Ordering::Relaxed);
                }
                Put::begin(route, request, inline, self.shard_state.when_full)
                    .map(|put| *state = State::Put(put))
            }
            Op::Delete => {
                self.counters.deletes.add(1);
                delete::begin(route, request).map(|delete| *state = State::Delete(delete))
            }
            _ => {
                let stat = route.look_up(request, |mut value| {
                    if request.op == Op::Touch {
                        route.drive.clock.stamp(&mut value);
                    }
                    Answer::about(Status::Ok, Some(&value))
                })?;
                Err(stat.unwrap_or_else(|| Answer::about(Status::NotFound, None)))
            }
        }
    }
}

/// The answer to a request for a slot that the shard does not serve.
#[cold]
pub fn refuse(
    closed: Closed,
    slot: Slot,
    dialect: Dialect,
    routing: &Routing,
    counters: &Counters,
) -> Answer {
    let owner = match closed {
        Closed::Moved(owner) => owner,
        Closed::Unavailable(failure) => return failure.into(),
        Closed::Paused => unreachable!("such a request waits"),
    };
    counters.redirects.add(1);
    let addresses: Vec<_> =
        routing.assignment.map.shards()[owner].addresses.iter().map(ToString::to_string).collect();
    let text = format!("slot {slot} is served by shard {owner}, at {}", addresses.join(" "));
    let size = if dialect == Dialect::Redis { slot.0.into() } else { owner };
    Answer { status: Status::Moved, version: routing.epoch().map(Version), size, text }
}

#[inline(always)]
fn validate(request: &Request<'_>, dialect: Dialect) -> Result<(), Failure> {
    let Request { op, key, length, .. } = *request;
    let problem = match op {
        Op::Unknown => "this node does not know that operation; upgrade it".to_owned(),
        _ if !op.key_lens().contains(&key.len()) => {
            format!("a key has 1 to {MAX_KEY} bytes, and this one has {}", key.len())
        }
        _ if op.is_put() && length > MAX_VALUE as u64 => {
            format!("a value has at most {}, and this one has {length} bytes; split it", Size::of(MAX_VALUE))
        }
        Op::Put | Op::PutPartList if UploadId::of_key(key).is_some() => {
            "keys of this form are reserved for the parts of large files; choose another".to_owned()
        }
        _ if op.is_put()
            && dialect == Dialect::Native
            && request.digests.len() as u64 != length.div_ceil(CHUNK as u64) =>
        {
            "a PUT needs one digest for each MiB of its value".to_owned()
        }
        Op::Copy if !matches!(request.condition, Condition::IfVersion(_)) => {
            "a COPY names a version".to_owned()
        }
        Op::List if request.capacity < PAGE => "a LIST needs a buffer of at least 4 KiB".to_owned(),
        Op::Probe | Op::Hardware if request.capacity < BLOCK => {
            "this operation needs a buffer of at least 64 KiB".to_owned()
        }
        _ if !op.is_put() && matches!(request.condition, Condition::IfAbsent | Condition::IfPresent) => {
            "only a PUT takes if-absent or if-present".to_owned()
        }
        _ => return Ok(()),
    };
    Err(Status::Invalid.because(problem))
}
