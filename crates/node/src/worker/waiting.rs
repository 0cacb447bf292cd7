//! A queue for each resource that a request can wait for.
//!
//! A client that will stall looks healthy until it has been sent something, and thousands may arrive at
//! once. So the waiters for a shared resource are sorted into groups, which take turns. Within a group
//! the oldest goes first, and while there are slow clients it alternates with the newest.

use std::collections::VecDeque;

use super::progress::{RequestIndex, Resource};

#[derive(Clone, Copy)]
pub struct Waiter {
    pub index: RequestIndex,
    group: usize,
    /// Orders it within its group.
    ticket: u64,
}

#[derive(Default)]
struct Group {
    waiters: VecDeque<Waiter>,
    is_the_newest_next: bool,
}

#[derive(Default)]
struct Queue {
    /// A stack of those that go before all groups.
    urgent: Vec<Waiter>,
    groups: Vec<Group>,
    next_group: usize,
    len: usize,
}

impl Queue {
    fn push(&mut self, waiter: Waiter, is_urgent: bool) {
        self.len += 1;
        if is_urgent {
            return self.urgent.push(waiter);
        }
        let waiters = &mut grown_to(&mut self.groups, waiter.group).waiters;
        waiters.insert(waiters.partition_point(|other| other.ticket < waiter.ticket), waiter);
    }

    fn group_in_turn(&self) -> Option<usize> {
        let mut places = (self.next_group..self.groups.len()).chain(0..self.next_group);
        places.find(|&place| !self.groups[place].waiters.is_empty())
    }

    fn first(&self) -> Option<Waiter> {
        let of_a_group = || {
            let Group { waiters, is_the_newest_next } = &self.groups[self.group_in_turn()?];
            if *is_the_newest_next { waiters.back() } else { waiters.front() }
        };
        self.urgent.last().or_else(of_a_group).copied()
    }

    fn remove_first(&mut self, alternates: bool) {
        self.len -= 1;
        if self.urgent.pop().is_none() {
            let place = self.group_in_turn().expect("only a queue with a waiter is served");
            let Group { waiters, is_the_newest_next } = &mut self.groups[place];
            let _ = if *is_the_newest_next { waiters.pop_back() } else { waiters.pop_front() };
            *is_the_newest_next = alternates && !*is_the_newest_next;
            self.next_group = place + 1;
        }
    }
}

fn grown_to<T: Default>(items: &mut Vec<T>, place: usize) -> &mut T {
    if items.len() <= place {
        items.resize_with(place + 1, T::default);
    }
    &mut items[place]
}

#[derive(Default)]
pub struct Waiting {
    arena: Queue,
    clients: Vec<Queue>,
    drives: Vec<Queue>,
    /// Those whose queue is not empty, in the order in which a request passes them.
    wanted: Vec<Resource>,
    tickets: u64,
    /// The resource whose first waiter is being served now.
    pub turn: Option<Resource>,
}

impl Waiting {
    fn queue(&mut self, resource: Resource) -> &mut Queue {
        match resource {
            Resource::Arena => &mut self.arena,
            Resource::ClientShare(client) => grown_to(&mut self.clients, client.0),
            Resource::DriveShare(drive) => grown_to(&mut self.drives, drive.0),
        }
    }

    /// A waiter that is newer than all others.
    pub fn newest(&mut self, index: RequestIndex, group: usize) -> Waiter {
        self.tickets += 1;
        Waiter { index, group, ticket: self.tickets }
    }

    pub fn push(&mut self, resource: Resource, mut waiter: Waiter, is_urgent: bool) {
        if !self.has(resource) {
            self.wanted.insert(self.wanted.partition_point(|&other| rank(other) <= rank(resource)), resource);
        }
        if !resource.is_shared() {
            waiter.group = 0;
        }
        self.queue(resource).push(waiter, is_urgent);
    }

    pub fn resource(&self, nth: usize) -> Option<Resource> {
        self.wanted.get(nth).copied()
    }

    pub fn first(&mut self, resource: Resource) -> Option<Waiter> {
        self.queue(resource).first()
    }

    pub fn remove_first(&mut self, resource: Resource, has_slow_clients: bool) {
        self.queue(resource).remove_first(has_slow_clients && resource.is_shared());
        if self.queue(resource).len == 0 {
            self.wanted.retain(|&other| other != resource);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.wanted.is_empty()
    }

    /// How many wait for their drives.
    pub fn behind_drives(&self) -> usize {
        if self.is_empty() { 0 } else { self.drives.iter().map(|queue| queue.len).sum() }
    }

    pub fn is_arena_wanted(&self) -> bool {
        self.arena.len > 0
    }

    pub fn has(&mut self, resource: Resource) -> bool {
        !self.wanted.is_empty() && self.queue(resource).len > 0
    }

    /// Whether a request waits for memory that is not just its own connection's share.
    ///
    /// The one that is being served does not count. It would shrink its own share by waiting, move to
    /// its connection's queue, find the share grown again, and so go round for ever.
    pub fn is_contended(&self, counts_drives: bool) -> bool {
        self.wanted.iter().any(|&resource| {
            let waiters = match resource {
                Resource::DriveShare(drive) if counts_drives => self.drives[drive.0].len,
                Resource::ClientShare(_) | Resource::DriveShare(_) => return false,
                Resource::Arena => self.arena.len,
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Each waiter is its group. Returns their numbers in the order in which they are served.
    fn order(groups: &[usize], arrive_in_reverse: bool, has_slow_clients: bool) -> Vec<usize> {
        let mut waiting = Waiting::default();
        let numbered = groups.iter().enumerate();
        let mut waiters =
            Vec::from_iter(numbered.map(|(nth, &group)| waiting.newest(RequestIndex(nth), group)));
        if arrive_in_reverse {
            waiters.reverse();
        }
        waiters.into_iter().for_each(|waiter| waiting.push(Resource::Arena, waiter, false));
        let serve = || {
            let first = waiting.first(Resource::Arena)?;
            waiting.remove_first(Resource::Arena, has_slow_clients);
            Some(first.index.0)
        };
        std::iter::from_fn(serve).collect()
    }

    #[test]
    fn groups_take_turns_and_a_waiter_from_another_queue_keeps_its_age() {
        for arrive_in_reverse in [false, true] {
            assert_eq!(order(&[0, 0, 0, 0, 3, 3], arrive_in_reverse, false), [0, 4, 1, 5, 2, 3]);
            assert_eq!(order(&[0, 0, 0, 0, 3, 3, 3], arrive_in_reverse, true), [0, 4, 3, 6, 1, 5, 2]);
        }
    }
}
