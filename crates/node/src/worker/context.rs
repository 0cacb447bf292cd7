//! Everything that a request works with: memory, the drives, its client and the other workers.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::clients::Clients;
use super::latency::Timer;
use super::message::{Answer, Message, Requester};
use super::queues::{Queues, Tag};
use super::slot::{Caller, Resource, SlotId};
use super::stopwatch::{Stage, Stopwatch};
use super::waiting::Waiting;
use super::{Parts, ShardState};
use nvmerail_device::{Command, DriveId};
use nvmerail_proto::config::Verify;
use nvmerail_proto::limits::MAX_RECORD;
use nvmerail_proto::stats::Counters;
use nvmerail_proto::wire::{Failure, Reply, Status, Timestamp};
use nvmerail_server::{Fetch, Transport};
use nvmerail_store::{Drive, Extents};
use nvmerail_sys::memory::{Arena, Buf, Quota, Slice};

/// A connection may hold this many times what is free: alone, three quarters of the arena.
const CLIENT_SHARE: usize = 3;
/// While there are slow clients, a drive is given only this much at a time, which still keeps it busy.
/// It serves in order, so a healthy client would otherwise wait behind a full arena for every record.
const SHORT_DRIVE_QUEUE: usize = 8 * MAX_RECORD;

pub struct Context {
    pub index: usize,
    pub shared: Arc<ShardState>,
    pub verify: Verify,
    pub queues: Queues,
    pub transports: Vec<Box<dyn Transport>>,
    pub clients: Clients,
    pub waiting: Waiting,
    pub arena: Arena,
    pub quota: Arc<Quota>,
    /// The time of this step.
    pub now: Instant,
    pub stopwatch: Stopwatch,
    pub timer: Timer,
    own_mail: VecDeque<Message>,
}

impl Context {
    pub fn new(parts: Parts) -> Self {
        let queues = Queues::new(parts.device, parts.shared.shard.holders().map(|(id, _)| id));
        Self {
            index: parts.index,
            quota: Arc::clone(parts.shared.quota(parts.index)),
            now: parts.shared.epoch,
            shared: parts.shared,
            verify: parts.verify,
            queues,
            transports: parts.transports,
            clients: Clients::default(),
            waiting: Waiting::default(),
            arena: parts.arena,
            stopwatch: Stopwatch::new(parts.times_stages),
            timer: Timer::default(),
            own_mail: VecDeque::new(),
        }
    }

    pub fn drive(&self, drive: DriveId) -> &Drive {
        self.shared.shard.drive(drive)
    }

    pub fn counters(&self) -> &Counters {
        self.shared.counters(self.index)
    }

    pub fn clock(&self) -> Timestamp {
        Timestamp::at(self.shared.epoch, self.now)
    }

    /// Whether requests wait for memory, or would if some had not been spilled.
    pub fn is_contended(&self) -> bool {
        self.waiting.is_contended() || self.arena.has_spilled()
    }

    /// Whether slow clients have had their buffers spilled, or there is little room left for that.
    pub fn has_slow_clients(&self) -> bool {
        self.arena.has_spilled() || self.quota.is_short()
    }

    /// Takes memory for a request, or names what it has to wait for.
    ///
    /// Shares are measured against what is free, so each stalled client or frozen drive gets less
    /// than the one before, and leaves room for the others.
    #[inline(always)]
    pub fn take(&mut self, caller: &Caller, drive: Option<DriveId>, len: usize) -> Result<Buf, Resource> {
        let (account, free) = (&self.clients.get(caller.client).account, self.arena.free_bytes());
        let mut client_share = CLIENT_SHARE * free;
        let mut drive_share = if self.shared.shard.positions() > 1 { free } else { usize::MAX };
        if self.is_contended() {
            // Stalled clients then hold little each, so that many are found out at once.
            client_share = client_share.min(self.arena.region().size() / self.clients.active());
            if self.has_slow_clients() {
                drive_share = drive_share.min(SHORT_DRIVE_QUEUE);
            }
        }
        // Waiting for its drive, a client that has just caught up would lose its buffer to a stalled one.
        let has_caught_up = matches!(self.waiting.turn, Some(Resource::ClientShare(_)))
            && account.held() == 0
            && self.has_slow_clients();
        // The first buffer is always within a share, however small the arena.
        let exceeds = |held: usize, share: usize| held > 0 && held + len > share;
        let mut check = |resource, is_short: bool| {
            if is_short || self.waiting.must_queue_for(resource) { Err(resource) } else { Ok(()) }
        };
        check(
            Resource::ClientShare(caller.client),
            exceeds(account.held(), client_share) || account.has_spilled(),
        )?;
        if let Some(drive) = drive.filter(|_| !has_caught_up) {
            check(Resource::DriveShare(drive), exceeds(self.queues.load(drive), drive_share))?;
        }
        check(Resource::Arena, false)?;
        self.arena.take_for(len, account).ok_or(Resource::Arena)
    }

    /// Takes memory for background work, unless a request might have to wait because of it.
    pub fn take_if_spare(&self, len: usize) -> Option<Buf> {
        let is_spare = !self.waiting.is_contended() && self.arena.free_bytes() >= 2 * MAX_RECORD;
        is_spare.then(|| self.arena.take(len)).flatten()
    }

    /// While stalled clients crowd the queues, a request that is midway through its value goes first.
    pub fn wait_for(&mut self, resource: Resource, slot: SlotId, is_midway: bool) {
        let counters = self.counters();
        match resource {
            Resource::Arena => counters.memory_waits.add(1),
            Resource::ClientShare(_) => counters.connection_waits.add(1),
            Resource::DriveShare(_) => counters.drive_waits.add(1),
        }
        self.waiting.push(resource, slot, is_midway && self.has_slow_clients());
    }

    /// Fails once the client has gone or the drive has failed.
    #[inline]
    pub fn check_alive(&self, caller: &Caller, drive: DriveId) -> Result<(), Failure> {
        self.clients.get(caller.client).connection.ok_or_else(|| Status::Io.because(""))?;
        self.drive(drive).check_available()
    }

    #[inline(always)]
    pub fn submit(&mut self, drive: DriveId, tag: Tag, command: Command) {
        self.stopwatch.time(Stage::Submit, || self.queues.submit(drive, tag, command));
    }

    /// A reply to a client that has gone is dropped.
    #[inline(always)]
    pub fn send(&mut self, caller: &Caller, reply: &Reply<'_>, payload: Option<Slice>) {
        let client = self.clients.get(caller.client);
        if let Some(connection) = client.connection {
            let transport = &mut self.transports[client.transport];
            self.stopwatch.time(Stage::Send, || transport.send(connection, reply, payload, caller.remote));
        }
    }

    pub fn answer(&mut self, caller: &Caller, answer: &Answer) {
        let Answer { status, version, size, ref text } = *answer;
        let clock = caller.deadline.filter(|_| status == Status::Ok).map(|_| self.clock().encode());
        let text = clock.as_ref().map_or(text.as_bytes(), |clock| clock);
        let reply = Reply { id: caller.id, status, version, size: size as u64, text, ..Reply::default() };
        self.send(caller, &reply, None);
    }

    /// Asks for a new deadline.
    pub fn report_late(&mut self, caller: &Caller) {
        let text = &self.clock().encode();
        self.send(caller, &Reply { id: caller.id, more: true, text, ..Reply::default() }, None);
    }

    /// The caller must be connected.
    pub fn fetch(&mut self, caller: &Caller, tag: u64, offset: usize, into: Slice) {
        let client = self.clients.get(caller.client);
        let connection = client.connection.expect("a request checks its connection before it fetches");
        self.transports[client.transport].fetch(
            connection,
            Fetch { tag, id: caller.id, offset, into },
            caller.remote,
        );
    }

    pub fn post(&mut self, worker: usize, message: Message) {
        if worker == self.index {
            self.own_mail.push_back(message)
        } else {
            self.shared.post(worker, message)
        }
    }

    /// Tells a PUT that waits for space what it got.
    pub fn grant(&mut self, Requester { worker, slot }: Requester, room: Result<Extents, Failure>) {
        self.post(worker, Message::Granted(slot, room));
    }

    pub fn next_message(&mut self) -> Option<Message> {
        self.own_mail.pop_front().or_else(|| self.shared.next_message(self.index))
    }
}
