//! What goes wrong in a simulated cluster.

use std::time::Duration;

use super::Run;
use crate::simulation::medium::Presence;
use crate::simulation::network::Party;
use crate::simulation::scenario::MAX_DRIVES;

/// Each is off in many seeds, so that none hides the others.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Faults {
    pub crashes: bool,
    pub pauses: bool,
    pub network: bool,
    pub etcd: bool,
    pub drives: bool,
    /// Whether each lasts long enough for a failover, and most wait for the repair after the last.
    pub are_long: bool,
    /// Whether backups take a primary for dead while its leases still run.
    pub false_suspicions: bool,
}

impl Faults {
    pub fn are_off(self) -> bool {
        !(self.crashes || self.pauses || self.network || self.etcd || self.drives)
    }
}

impl Run<'_> {
    fn fault_time(&mut self) -> Duration {
        let millis = if self.faults.are_long { 3000 } else { 1 << self.random.u8(3..13) };
        Duration::from_millis(self.random.u64(millis..millis + millis / 2))
    }

    pub(super) fn crash(&mut self, number: usize) {
        let (time, node) = (self.fault_time(), &mut self.nodes[number]);
        let Some(state) = node.machine.shard_state.clone() else { return };
        let (routing, map) = (state.routing(), &self.etcd.borrow().map);
        let has_given_up = node
            .machine
            .mounter
            .as_ref()
            .and_then(|mounter| mounter.try_lock())
            .is_none_or(|newest| !newest.recorded_slots.slots.includes(&routing.served));
        self.record.count(match (&routing.paused, routing.drives.is_resizing()) {
            _ if !routing.awaited.is_empty() => "crashes while slots were taken over",
            (None, true) => "crashes while drives copied",
            (Some(_), true) if has_given_up => "crashes while drives switched",
            (Some(_), true) => "crashes while a resize paused",
            (Some(paused), false) if !map.slots_of(number).includes(paused) => {
                "crashes of a source after the swap"
            }
            (Some(_), false) if has_given_up => "crashes of a source while it gave slots up",
            (Some(_), false) => "crashes of a source while it paused",
            _ if map.moves().iter().any(|each| each.to == number) => "crashes of a learner",
            _ if map.moves().iter().any(|each| each.from == Some(number)) => {
                "crashes of a source while it was copied"
            }
            _ => "crashes outside a move",
        });
        (node.coordinator, node.boots, node.paused_at) = (None, node.boots + 1, None);
        node.machine.crash(self.random.u8(..4) > 0);
        node.away_until = self.network.state().now + time;
    }

    /// Faults come more often while slots change hands, since that is when the steps follow fastest.
    pub(super) fn inject_fault(&mut self) {
        let is_due = match self.faults.are_long {
            true => {
                self.one_in(200)
                    || self.etcd.borrow().map.groups.iter().all(|group| group.learners().next().is_none())
            }
            false => {
                self.one_in(60)
                    && (self.one_in(3) || self.states().any(|state| state.routing().is_changing()))
            }
        };
        if !is_due || (self.faults.are_long && self.time() < self.next_fault) {
            return;
        }
        let (number, time, now) =
            (self.random.usize(..self.nodes.len()), self.fault_time(), self.network.state().now);
        let number = if self.faults.are_long { self.any_primary().unwrap_or(number) } else { number };
        self.calm_at =
            self.calm_at.max(now + time.max(Duration::from_secs(8 * u64::from(self.faults.network))));
        if self.faults.false_suspicions && self.one_in(8) {
            self.suspect(number);
            return self.partition(number, time);
        }
        match self.random.u8(..16) {
            0..3 if self.faults.crashes => self.crash(number),
            3..5 if self.faults.pauses && self.nodes[number].coordinator.is_some() => {
                self.nodes[number].away_until = now + time;
                self.nodes[number].paused_at.get_or_insert(now);
                self.record.count("paused nodes");
            }
            5 if self.faults.network => return self.network.state().cut_one(&mut self.random),
            6 if self.faults.network => return self.network.state().hold_one(&mut self.random),
            7..10 if self.faults.network => self.partition(number, time),
            10 if self.faults.network => _ = self.network.state().garble(&mut self.random),
            11 | 12 if self.faults.etcd => {
                self.etcd.borrow_mut().stalled_until = now + time;
                self.record.count("stalls of etcd");
            }
            13 if self.faults.drives => {
                let mut medium =
                    self.nodes[number].machine.media[self.random.usize(..MAX_DRIVES)].borrow_mut();
                medium.presence = Presence::Gone;
                medium.trouble("pulled drives");
            }
            _ => return,
        }
        self.next_fault = now + if self.one_in(8) { time / 8 } else { time };
    }

    /// Another node acts as if this one had been silent for long enough.
    fn suspect(&mut self, number: usize) {
        let other = (number + self.random.usize(1..self.nodes.len())) % self.nodes.len();
        if let Some(state) = &self.nodes[other].machine.shard_state {
            state.moves.lock().suspects.primaries.extend(self.etcd.borrow().map.shards[number].id);
            state.moves.wake_coordinator();
        }
    }

    /// Most often one that has many slots.
    fn any_primary(&mut self) -> Option<usize> {
        self.random.choice(&self.etcd.borrow().map.groups)?.primary()
    }

    /// Most often it parts the node from all but its clients, who would then see anything stale.
    fn partition(&mut self, number: usize, time: Duration) {
        let (own, is_whole, directions) = (Party::Node(number), self.random.bool(), self.random.u8(..4));
        let others = (0..self.nodes.len())
            .map(Party::Node)
            .chain([Party::Etcd, Party::Clients])
            .filter(|&other| other != own);
        for other in
            others.filter(|&other| if is_whole { other != Party::Clients } else { self.random.bool() })
        {
            (directions != 0).then(|| self.network.state().part(own, other, time));
            (directions != 1).then(|| self.network.state().part(other, own, time));
        }
        self.record.count(if directions < 2 { "one-way partitions" } else { "partitions" });
    }
}
