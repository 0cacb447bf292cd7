//! A first-come queue for each thing that a request can run short of.

use std::collections::VecDeque;

use super::slot::{Resource, SlotId};

#[derive(Default)]
pub struct Waiting {
    arena: VecDeque<SlotId>,
    is_the_newest_first: bool,
    peers: Vec<VecDeque<SlotId>>,
    drives: Vec<VecDeque<SlotId>>,
    /// Those whose queue is not empty, oldest first.
    wanted: Vec<Resource>,
    /// The resource whose first waiter is being served now.
    pub turn: Option<Resource>,
}

impl Waiting {
    fn queue(&mut self, resource: Resource) -> &mut VecDeque<SlotId> {
        let (queues, index) = match resource {
            Resource::Arena => return &mut self.arena,
            Resource::PeerShare(peer) => (&mut self.peers, peer.0),
            Resource::DriveShare(drive) => (&mut self.drives, drive.0),
        };
        if queues.len() <= index {
            queues.resize_with(index + 1, VecDeque::new);
        }
        &mut queues[index]
    }

    pub fn push(&mut self, resource: Resource, slot: SlotId) {
        if !self.has(resource) {
            self.wanted.push(resource);
        }
        self.queue(resource).push_back(slot);
    }

    pub fn resource(&self, index: usize) -> Option<Resource> {
        self.wanted.get(index).copied()
    }

    pub fn first(&mut self, resource: Resource) -> Option<SlotId> {
        self.queue(resource).front().copied()
    }

    /// At every other call, puts the newest request for the arena first.
    pub fn alternate_ends(&mut self) {
        self.is_the_newest_first ^= true;
        self.arena.rotate_right(self.arena.len().min(self.is_the_newest_first.into()));
    }

    pub fn remove_first(&mut self, resource: Resource) {
        self.queue(resource).pop_front();
        if self.queue(resource).is_empty() {
            self.wanted.retain(|&other| other != resource);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.wanted.is_empty()
    }

    pub fn is_arena_wanted(&self) -> bool {
        !self.arena.is_empty()
    }

    pub fn has(&mut self, resource: Resource) -> bool {
        !self.wanted.is_empty() && !self.queue(resource).is_empty()
    }

    /// Whether a request waits for memory that is not just its own connection's share.
    ///
    /// The one that is being served does not count. It would shrink its own share by waiting, move to
    /// its connection's queue, find the share grown again, and so go round for ever.
    pub fn is_contended(&self) -> bool {
        self.wanted.iter().any(|&resource| {
            let waiters = match resource {
                Resource::PeerShare(_) => return false,
                Resource::DriveShare(drive) => self.drives[drive.0].len(),
                Resource::Arena => self.arena.len(),
            };
            waiters > usize::from(self.turn == Some(resource))
        })
    }

    /// Whether others came first. A request passes the queues in one order (its connection's, its
    /// drive's, the arena's), so one that is being served does not go back to an earlier one.
    pub fn must_queue_for(&mut self, resource: Resource) -> bool {
        let rank = |resource| match resource {
            Resource::PeerShare(_) => 0,
            Resource::DriveShare(_) => 1,
            Resource::Arena => 2,
        };
        self.has(resource) && self.turn.is_none_or(|turn| rank(turn) < rank(resource))
    }
}
