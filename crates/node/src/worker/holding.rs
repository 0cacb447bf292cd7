//! A worker's part in a change of routing: requests wait while their slots are paused, and a pause takes effect only
//! once the writes that were admitted before it have ended.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use super::Worker;
use super::progress::RequestIndex;
use super::request::State;
use super::routing::Routing;
use nvmerail_proto::wire::Request;

/// A request that has not been looked at, with copies of what it borrowed.
pub struct Held {
    request: Request<'static>,
    key: Box<[u8]>,
    digests: Box<[[u8; 4]]>,
    pub inline: Box<[u8]>,
}

impl Held {
    pub fn new(request: &Request<'_>, inline: &[u8]) -> Box<Self> {
        let (key, digests) = (request.key.into(), request.digests.into());
        Box::new(Self {
            request: Request { key: &[], digests: &[], ..*request },
            key,
            digests,
            inline: inline.into(),
        })
    }

    pub fn request(&self) -> Request<'_> {
        Request { key: &self.key, digests: &self.digests, ..self.request }
    }

    pub fn memory_for(request: &Request<'_>) -> usize {
        size_of::<Self>() + request.key.len() + size_of_val(request.digests) + request.inline_len()
    }
}

/// The writes that a pause waits for.
pub struct Barrier {
    writes: HashSet<usize>,
    /// Dropped with the last of them.
    _waiter: Sender<()>,
}

impl Worker {
    pub(super) fn reroute(&mut self, routing: Arc<Routing>, waiter: Sender<()>) {
        let is_paused = |slot: u16| routing.paused().is_some_and(|slots| slots.contains(&slot));
        let writes = self.requests.entries().iter().enumerate().filter(|(_, request)| {
            matches!(request.state, State::Put(_) | State::Delete(_))
                && request.slot.is_some_and(|slot| is_paused(slot.0))
        });
        let writes = HashSet::from_iter(writes.map(|(index, _)| index));
        // A change of something else must not end the wait of the pause.
        self.barriers.retain(|_| routing.paused().is_some());
        self.barriers.extend((!writes.is_empty()).then_some(Barrier { writes, _waiter: waiter }));
        self.cx.memory.has_several_drives = routing.drives.members().occupied().count() > 1;
        self.cx.routing = routing;
        self.release_held();
        self.cx.shard_state.moves.wake_coordinator();
        self.wake_learner();
    }

    /// Looks at them anew, in the order in which they came.
    pub(super) fn release_held(&mut self) {
        let arrived = HashSet::<_>::from_iter(self.arrived.iter().map(|index| index.0));
        for index in std::mem::take(&mut self.cx.held) {
            let client = self.requests[index].caller.client;
            let (transport, is_next) =
                (self.cx.clients.get(client).transport, self.cx.clients.is_first_in_line(client, index));
            match std::mem::replace(&mut self.requests[index].state, State::Vacant) {
                State::Held(held) => self.split(transport).0.admit_again(index, &held),
                listing => self.requests[index].state = listing,
            }
            // A Redis request that is not the first of its connection gets its turn from the one before.
            if (!self.requests[index].caller.is_in_line || is_next) && !arrived.contains(&index.0) {
                self.arrived.push_back(index);
            }
        }
    }

    #[cold]
    pub(super) fn pass_barriers(&mut self, RequestIndex(index): RequestIndex) {
        self.barriers.retain_mut(|barrier| !(barrier.writes.remove(&index) && barrier.writes.is_empty()));
        if self.barriers.is_empty() {
            self.cx.shard_state.moves.wake_coordinator();
        }
    }
}
