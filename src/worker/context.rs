//! Everything that a request works with: memory, the drives, its client and the other workers.

use std::collections::VecDeque;
use std::sync::Arc;

use super::peers::Peers;
use super::queues::Queues;
use super::request::{Caller, SlotId};
use super::team::Message;
use super::waiting::{Resource, Waiting};
use super::{Parts, Team};
use crate::config::Verify;
use crate::device::DriveId;
use crate::memory::{Arena, Buf, Slice};
use crate::stats::Counters;
use crate::store::Drive;
use crate::transport::{Fetch, Transport};
use crate::wire::Reply;

pub struct Context {
    pub index: usize,
    pub team: Arc<Team>,
    pub verify: Verify,
    pub queues: Queues,
    pub transports: Vec<Box<dyn Transport>>,
    pub peers: Peers,
    pub waiting: Waiting,
    arena: Arena,
    /// What one connection may hold, and what may wait for one drive, so that neither a stalled
    /// client nor a frozen drive takes the whole arena.
    peer_share: usize,
    drive_share: usize,
    own_mail: VecDeque<Message>,
}

impl Context {
    /// The arena must have given the journals their buffers already.
    pub fn new(parts: Parts) -> Self {
        let (drives, room) = (parts.team.shard.drives().len(), parts.arena.free_bytes());
        Self {
            index: parts.index,
            team: parts.team,
            verify: parts.verify,
            queues: Queues::new(parts.device, drives),
            transports: parts.transports,
            peers: Peers::default(),
            waiting: Waiting::default(),
            arena: parts.arena,
            peer_share: room / 4 * 3,
            drive_share: if drives == 1 { room } else { room / 2 },
            own_mail: VecDeque::new(),
        }
    }

    pub fn drive(&self, drive: DriveId) -> &Drive {
        self.team.shard.drive(drive)
    }

    pub fn counters(&self) -> &Counters {
        self.team.counters(self.index)
    }

    /// Takes memory for a request, or names what it has to wait for.
    pub fn take(&mut self, caller: &Caller, drive: Option<DriveId>, len: usize) -> Result<Buf, Resource> {
        let account = &self.peers.get(caller.peer).account;
        // The first buffer is always within a share, however small the arena.
        let exceeds = |held: usize, share: usize| held > 0 && held + len > share;
        let mut check = |resource, is_short: bool| {
            if is_short || self.waiting.must_queue_for(resource) { Err(resource) } else { Ok(()) }
        };
        check(Resource::PeerShare(caller.peer), exceeds(account.held(), self.peer_share))?;
        if let Some(drive) = drive {
            check(Resource::DriveShare(drive), exceeds(self.queues.load(drive), self.drive_share))?;
        }
        check(Resource::Arena, false)?;
        self.arena.take_for(len, account).ok_or(Resource::Arena)
    }

    pub fn wait_for(&mut self, resource: Resource, slot: SlotId) {
        let counters = self.counters();
        match resource {
            Resource::Arena => counters.memory_waits.add(1),
            Resource::PeerShare(_) => counters.connection_waits.add(1),
            Resource::DriveShare(_) => counters.drive_waits.add(1),
        }
        self.waiting.push(resource, slot);
    }

    pub fn is_connected(&self, caller: &Caller) -> bool {
        self.peers.get(caller.peer).connection.is_some()
    }

    /// A reply to a client that has gone is dropped.
    pub fn send(&mut self, caller: &Caller, reply: &Reply<'_>, payload: Option<Slice>) {
        let peer = self.peers.get(caller.peer);
        if let Some(connection) = peer.connection {
            self.transports[peer.transport].send(connection, reply, payload, caller.remote);
        }
    }

    /// The caller must be connected.
    pub fn fetch(&mut self, caller: &Caller, tag: u64, offset: usize, into: Slice) {
        let peer = self.peers.get(caller.peer);
        let connection = peer.connection.expect("a request checks its connection before it fetches");
        self.transports[peer.transport].fetch(
            connection,
            Fetch { tag, id: caller.id, offset, into },
            caller.remote,
        );
    }

    pub fn post(&mut self, worker: usize, message: Message) {
        if worker == self.index { self.own_mail.push_back(message) } else { self.team.post(worker, message) }
    }

    pub fn next_message(&mut self) -> Option<Message> {
        self.own_mail.pop_front().or_else(|| self.team.next_message(self.index))
    }
}
