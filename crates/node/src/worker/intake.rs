//! Where requests come in: each is validated, routed to its drive, and dispatched to its operation.
//!
//! Invariant: requests are looked up in the order of their arrival, though GETs gather in batches.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::admin::Admin;
use super::clients::Clients;
use super::delete;
use super::feed::Permit;
use super::get::{Get, Lookups};
use super::holding::Held;
use super::latency::Timer;
use super::message::{Answer, Change, Message, Requester};
use super::progress::{Caller, RequestIndex};
use super::put::Put;
use super::request::{InFlight, State};
use super::request_table::RequestTable;
use super::routing::{Closed, Routing};
use super::shard_state::{KeyDrive, KeyHashes, ShardState};
use nvmerail_proto::config::ShardAssignment;
use nvmerail_proto::limits::{BLOCK, CHUNK, MAX_KEY, MAX_VALUE, PAGE, narrow};
use nvmerail_proto::parts::UploadId;
use nvmerail_proto::slots::Slot;
use nvmerail_proto::stats::Counters;
use nvmerail_proto::text::Size;
use nvmerail_proto::wire::{
    CREDITS, Condition, ExpiryCondition, Failure, Lifetime, Malformed, Op, Renewal, Request, RequestId,
    Status, Version, WorkerId,
};
use nvmerail_server::{ClientId, ClientInfo, ConnectionId, Dialect, RedisSink, Sink};
use nvmerail_store::{SortKey, Value};
use nvmerail_sys::memory::{Charge, Slice, Use};

/// Credits alone are no limit, since a closed connection's requests may still wait for a drive.
const MAX_REQUESTS: usize = 65_536;
/// What a request takes in the worker's tables: its own entry, and one in each queue.
const BYTES_PER_REQUEST: usize = size_of::<InFlight>() + 48;

pub struct Intake<'a> {
    pub worker: WorkerId,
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
    fn opened(&mut self, connection: ConnectionId, info: Option<Arc<ClientInfo>>) -> ClientId {
        let client = self.clients.open(self.transport, connection, info);
        // Capacity for all that the connections may send, so that no request has to allocate its own.
        let capacity = MAX_REQUESTS.min(self.clients.count() * CREDITS);
        self.arrived.reserve(capacity);
        self.timer.reserve(capacity);
        self.tables.resize(self.requests.reserve(capacity) * BYTES_PER_REQUEST);
        self.counters.connections.add(1);
        self.counters.opened_connections.add(1);
        client
    }

    fn request(&mut self, client: ClientId, request: &Request<'_>, inline: &[u8]) {
        let hashes = KeyHashes::of(request.key, &self.routing.drives);
        if request.op != Op::Get || request.key.len() > MAX_KEY {
            self.admit_after_gets(client, request, hashes, inline);
        } else if !self.lookups.push(&self.shard_state.shard, hashes, client, request) {
            self.admit_gets();
        }
    }

    fn refuse(&mut self, client: ClientId, id: RequestId, failure: Failure) {
        let request = Request { id, ..Request::default() };
        let index = self.occupy(client, &request, KeyHashes::of(&[], &self.routing.drives));
        self.requests[index].state = State::Answered(failure.into());
        self.enqueue(index, &request);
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
        self.admit_gets();
        self.drop_snapshot(client);
        self.arrived.extend(self.clients.close(client));
        self.counters.connections.set(self.counters.connections.get() - 1);
    }

    fn sent_without_copy(&mut self, bytes: u64) {
        self.counters.zero_copy_bytes.add(bytes);
    }

    fn assignment(&self) -> &ShardAssignment {
        &self.routing.assignment
    }
}

impl Intake<'_> {
    /// Admits the GETs that have gathered. Call it after each poll.
    pub fn admit_gets(&mut self) {
        if !self.lookups.is_empty() {
            let mut lookups = std::mem::take(self.lookups);
            lookups.drain(
                &self.shard_state.shard,
                #[inline(always)]
                |client, request, hashes| self.admit(client, request, hashes, &[]),
            );
            *self.lookups = lookups;
        }
    }

    /// For a request that was held.
    pub fn admit_again(&mut self, index: RequestIndex, held: &Held) {
        let (request, hashes) = (held.request(), KeyHashes::of(held.request().key, &self.routing.drives));
        self.requests[index].charge = None;
        self.begin(index, &request, hashes, &held.inline);
    }

    #[inline(always)]
    fn begin(&mut self, index: RequestIndex, request: &Request<'_>, hashes: KeyHashes, inline: &[u8]) {
        match self.dispatch(index, request, hashes, inline) {
            Ok(()) => {}
            Err(answer) if answer.awaits_expiry => self.expire(index, request, hashes, inline),
            Err(answer) => self.requests[index].state = State::Answered(answer),
        }
        if request.op.is_on_key() && request.op != Op::Copy && self.awaits_backups(hashes.sort_key) {
            self.requests[index].state.await_backups_if_needed(hashes.sort_key, self.shard_state.clock.now());
        }
    }

    /// Ask after the look-up, since it reads the clock anew.
    #[inline(always)]
    pub fn awaits_backups(&self, key: SortKey) -> bool {
        let Slot(slot) = key.slot();
        self.routing.is_backed(key.slot())
            && (!self.permit.covers(&(slot..=slot), self.shard_state.clock.now())
                || self.shard_state.unconfirmed.may_have(key))
    }

    pub fn hold(&mut self, index: RequestIndex, client: ClientId, held: Box<Held>) {
        self.requests[index].state = State::Held(held);
        self.held.push(index);
        self.clients.get_mut(client).has_held = self.dialect == Dialect::Redis;
    }

    /// Holds a request until its key has been deleted.
    #[cold]
    fn expire(&mut self, index: RequestIndex, request: &Request<'_>, hashes: KeyHashes, inline: &[u8]) {
        match self
            .charge(Held::memory_for(request))
            .and_then(|charge| Ok((charge, self.shard_state.route(hashes)?.id)))
        {
            Ok((charge, drive)) => {
                (self.requests[index].charge, self.requests[index].written) =
                    (Some(charge), Some(hashes.sort_key));
                self.hold(index, self.requests[index].caller.client, Held::new(request, inline, true));
                let (requester, change) = (
                    Requester { worker: self.worker, index },
                    Change::expiry(drive, hashes.sort_key, request.key),
                );
                self.shard_state
                    .post(self.shard_state.owner_of(drive), Message::Commit(requester, change, None));
            }
            Err(failure) => self.requests[index].state = State::Answered(failure.into()),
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

    #[inline(never)]
    fn admit_after_gets(
        &mut self,
        client: ClientId,
        request: &Request<'_>,
        hashes: KeyHashes,
        inline: &[u8],
    ) {
        self.admit_gets();
        self.admit(client, request, hashes, inline);
    }

    #[inline(always)]
    fn admit(&mut self, client: ClientId, request: &Request<'_>, hashes: KeyHashes, inline: &[u8]) {
        let index = self.occupy(client, request, hashes);
        self.begin(index, request, hashes, inline);
        self.enqueue(index, request);
    }

    /// An entry that lacks only its state.
    #[inline(always)]
    pub fn occupy(&mut self, client: ClientId, request: &Request<'_>, hashes: KeyHashes) -> RequestIndex {
        let (index, dialect, is_write) = (self.requests.occupy(), self.dialect, request.op.is_write());
        let (Request { id, remote, .. }, entry) = (*request, &mut self.requests[index]);
        entry.caller = Caller {
            client,
            id,
            remote,
            dialect,
            deadline: request.deadline(),
            is_in_line: dialect == Dialect::Redis,
        };
        entry.trace.begin(request.op, hashes.position, self.timer.now_ns());
        let client = self.clients.request_began(client);
        if is_write {
            entry.trace.bytes =
                if request.op.is_put() { narrow(request.length.min(MAX_VALUE as u64)) } else { 0 };
            client.tally.writes += 1;
            client.write_order.join(index);
        } else {
            client.tally.reads += u64::from(request.op.is_on_key());
        }
        index
    }

    #[inline(always)]
    pub fn enqueue(&mut self, index: RequestIndex, request: &Request<'_>) {
        let InFlight { caller, state, trace, .. } = &mut self.requests[index];
        // A GET can find its key through the value that it holds.
        if !matches!(state, State::Get(_)) {
            trace.set_key(request.key);
        }
        if !caller.is_in_line || self.clients.join_line(caller.client, index) {
            self.arrived.push_back(index);
        }
    }

    #[inline(always)]
    pub fn check_room(&self) -> Result<(), Failure> {
        if self.is_draining {
            return Err(Status::Unavailable.because("the node is shutting down; try again when it is back"));
        }
        if self.requests.len() > MAX_REQUESTS {
            let problem = "the worker has all the requests that it takes; try again";
            return Err(Status::Unavailable.because(problem));
        }
        Ok(())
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
        self.check_room()?;
        validate(request, self.dialect)?;
        let slot = hashes.sort_key.slot();
        if request.op.is_on_key() {
            let client = self.requests[index].caller.client;
            match self.routing.check(slot) {
                Ok(()) if self.dialect == Dialect::Native || !self.clients.get(client).has_held => {}
                // It names one version, which is the same on every shard that has it.
                Err(_) if request.op == Op::Copy => {}
                Ok(()) | Err(Closed::Paused) => {
                    self.requests[index].charge = Some(self.charge(Held::memory_for(request))?);
                    self.hold(index, client, Held::new(request, inline, false));
                    return Ok(());
                }
                Err(closed) => return Err(refuse(closed, slot, self.dialect, self.routing, self.counters)),
            }
        }
        if !matches!(
            request.op,
            Op::Get | Op::GetPartList | Op::Copy | Op::Stat | Op::Touch | Op::Footprint | Op::Status
        ) {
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
        let (counter, begun) = match request.op {
            op if op.is_put() => {
                if op == Op::PutUpload {
                    self.shard_state.has_seen_uploads.store(true, Ordering::Relaxed);
                }
                (
                    &self.counters.puts,
                    Put::begin(route, request, inline, self.shard_state.when_full).map(State::Put),
                )
            }
            Op::Delete => (&self.counters.deletes, delete::begin(route, request).map(State::Delete)),
            Op::Expire => return delete::begin(route, request).map(|change| *state = State::Delete(change)),
            _ => return begin_read(route, request, self.dialect, self.counters, state),
        };
        counter.add((!begun.as_ref().is_err_and(|answer| answer.awaits_expiry)).into());
        begun.map(|begun| *state = begun)
    }
}

/// Sets the state of a request that changes nothing, or returns its answer.
#[inline(always)]
pub fn begin_read(
    route: KeyDrive<'_>,
    request: &Request<'_>,
    dialect: Dialect,
    counters: &Counters,
    state: &mut State,
) -> Result<(), Answer> {
    if matches!(request.op, Op::Get | Op::GetPartList | Op::Copy) {
        return Get::look_up(route, request, dialect, counters, state);
    }
    let stat = route.look_up(request, |mut value| {
        if request.op == Op::Touch {
            route.drive.clock.stamp(&mut value);
        }
        let now = value.expires_at().map_or(0, |_| route.now_ms());
        let lifetime = Lifetime::new(value.expires_at(), value.is_pinned(), now);
        let answer = Answer { lifetime, ..Answer::about(Status::Ok, Some(&value)) };
        if request.op == Op::Footprint { Answer { size: footprint(&value), ..answer } } else { answer }
    })?;
    Err(stat.unwrap_or_else(|| Answer::about(Status::NotFound, None)))
}

/// Its pages and its entry, and for a file the bytes of its parts.
fn footprint(value: &Value) -> usize {
    narrow::<usize, _>(value.pages().bytes() + value.attributes().whole_size.unwrap_or(0))
        + size_of_val(value)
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
    Answer { status: Status::Moved, version: routing.epoch().map(Version), size, text, ..Answer::default() }
}

#[inline(always)]
pub fn validate(request: &Request<'_>, dialect: Dialect) -> Result<(), Failure> {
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
        Op::Expire if request.retention.is_pinned => "only a PUT pins a value".to_owned(),
        _ if op.is_put() && request.retention.only != ExpiryCondition::default() => {
            "only an EXPIRE takes a condition on the time of expiry".to_owned()
        }
        _ => return Ok(()),
    };
    Err(Status::Invalid.because(problem))
}
