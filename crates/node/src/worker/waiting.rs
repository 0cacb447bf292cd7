//! A first-come queue for each resource that a request can wait for.

use std::collections::VecDeque;

use super::progress::{RequestIndex, Resource};

/// How far from the back of a queue its newest request is looked for.
const NEWEST_AMONG: usize = 1024;

#[derive(Default)]
pub struct Waiting {
    arena: VecDeque<RequestIndex>,
    /// For the drives' queues, and for the arena's.
    is_the_newest_next: [bool; 2],
    clients: Vec<VecDeque<RequestIndex>>,
    drives: Vec<VecDeque<RequestIndex>>,
    /// Those whose queue is not empty, in the order in which a request passes them.
    wanted: Vec<Resource>,
    /// The resource whose first waiter is being served now.
    pub turn: Option<Resource>,
}

impl Waiting {
    fn queue(&mut self, resource: Resource) -> &mut VecDeque<RequestIndex> {
        let (queues, id) = match resource {
            Resource::Arena => return &mut self.arena,
            Resource::ClientShare(client) => (&mut self.clients, client.0),
            Resource::DriveShare(drive) => (&mut self.drives, drive.0),
        };
        if queues.len() <= id {
            queues.resize_with(id + 1, VecDeque::new);
        }
        &mut queues[id]
    }

    pub fn push(&mut self, resource: Resource, index: RequestIndex, goes_first: bool) {
        if !self.has(resource) {
            self.wanted.insert(self.wanted.partition_point(|&other| rank(other) <= rank(resource)), resource);
        }
        if goes_first {
            self.queue(resource).push_front(index)
        } else {
            self.queue(resource).push_back(index)
        }
    }

    pub fn resource(&self, nth: usize) -> Option<Resource> {
        self.wanted.get(nth).copied()
    }

    pub fn first(&mut self, resource: Resource) -> Option<RequestIndex> {
        self.queue(resource).front().copied()
    }

    /// At every other call, puts the request that reached the worker last at the front of a queue.
    pub fn alternate_with_the_newest(
        &mut self,
        resource: Resource,
        arrival: impl Fn(RequestIndex) -> Option<u64>,
    ) {
        let is_its_turn = &mut self.is_the_newest_next[usize::from(resource == Resource::Arena)];
        *is_its_turn ^= true;
        let among = if *is_its_turn { NEWEST_AMONG } else { 0 };
        let queue = self.queue(resource);
        let newest = (0..queue.len()).rev().take(among).max_by_key(|&place| arrival(queue[place]));
        if let Some(index) = newest.and_then(|place| queue.remove(place)) {
            queue.push_front(index);
        }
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
                Resource::ClientShare(_) => return false,
                Resource::DriveShare(drive) => self.drives[drive.0].len(),
                Resource::Arena => self.arena.len(),
            };
            waiters > usize::from(self.turn == Some(resource))
        })
    }

    /// Whether others came first. A request passes the queues in one order (its connection's, its
    /// drive's, the arena's), so one that is being served does not go back to an earlier one.
    pub fn must_queue_for(&mut self, resource: Resource) -> bool {
        self.has(resource) && self.turn.is_none_or(|turn| rank(turn) < rank(resource))
    }
}

fn rank(resource: Resource) -> u8 {
    match resource {
        Resource::ClientShare(_) => 0,
        Resource::DriveShare(_) => 1,
        Resource::Arena => 2,
    }
}
