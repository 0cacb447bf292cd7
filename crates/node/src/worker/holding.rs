//! A worker's part in a change of routing: requests wait while their slots are paused, and a pause takes effect only
//! once the writes that were admitted before it have ended. The loss of a slot does once its commits have.
//!
//! A request is held in the same way while its key [expires](super::expiry).

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use super::Worker;
use super::admin::Admin;
use super::feed::{FeedEvent, Permit};
use super::message::Answer;
use super::progress::RequestIndex;
use super::put::{Committing, Put};
use super::request::{InFlight, State};
use super::routing::Routing;
use nvmerail_proto::wire::Request;

/// A request that has not been looked at, with copies of what it borrowed.
pub struct Held {
    request: Request<'static>,
    key: Box<[u8]>,
    digests: Box<[[u8; 4]]>,
    pub inline: Box<[u8]>,
    /// Whether the deletion of its key is being committed, and why that has failed.
    pub is_expiring: bool,
    failure: Option<Answer>,
}

impl Held {
    pub fn new(request: &Request<'_>, inline: &[u8], is_expiring: bool) -> Box<Self> {
        let (key, digests) = (request.key.into(), request.digests.into());
        Box::new(Self {
            request: Request { key: &[], digests: &[], ..*request },
            key,
            digests,
            inline: inline.into(),
            is_expiring,
            failure: None,
        })
    }

    pub fn request(&self) -> Request<'_> {
        Request { key: &self.key, digests: &self.digests, ..self.request }
    }

    pub fn memory_for(request: &Request<'_>) -> usize {
        size_of::<Self>() + request.key.len() + size_of_val(request.digests) + request.inline_len()
    }
}

/// The writes that a change of routing waits for.
pub struct Barrier {
    writes: HashSet<usize>,
    ends_with_the_pause: bool,
    /// Dropped with the last of them.
    _waiter: Sender<()>,
}

impl Worker {
    pub(super) fn reroute(&mut self, routing: Arc<Routing>, waiter: Sender<()>) {
        let lost = self.cx.routing.served.without(&routing.served);
        // A change of something else must not end the wait of the pause.
        self.barriers.retain(|barrier| routing.paused.is_some() || !barrier.ends_with_the_pause);
        for ends_with_the_pause in [true, false] {
            let is_awaited =
                |request: &InFlight| match (&request.state, request.written.map(|key| key.slot())) {
                    (State::Admin(Admin::Deleting(deleting)), _) => deleting.0.in_flight > 0,
                    (State::Vacant, _) | (_, None) => false,
                    (_, Some(slot)) if ends_with_the_pause => routing.is_paused(slot),
                    (
                        State::Put(Put::Committing(Committing::Sent))
                        | State::Delete(Committing::Sent)
                        | State::Held(_),
                        Some(slot),
                    ) => lost.contains(slot),
                    _ => false,
                };
            let all = self.requests.entries().iter().enumerate();
            let writes =
                HashSet::from_iter(all.filter_map(|(index, request)| is_awaited(request).then_some(index)));
            self.barriers.extend((!writes.is_empty()).then(|| Barrier {
                writes,
                ends_with_the_pause,
                _waiter: waiter.clone(),
            }));
        }
        self.cx.memory.has_several_drives = routing.drives.members().occupied().count() > 1;
        self.cx.transports.iter_mut().for_each(|transport| transport.reassign(&routing.assignment));
        (self.cx.routing, self.cx.permit) = (routing, Permit::default());
        self.on_feed_event(FeedEvent::Progress);
        self.release_held();
        drop(waiter);
        self.cx.shard_state.moves.wake_coordinator();
        self.wake_learner();
    }

    /// Takes the answer of a drive's owner to a commit.
    pub(super) fn on_returned(&mut self, index: RequestIndex, state: Committing) {
        let request = &mut self.requests[index];
        match (&mut request.state, state) {
            (State::Held(held), Committing::Decided(answer)) => {
                (held.is_expiring, held.failure) = (false, (!answer.tells_of_its_key()).then_some(answer));
                (request.written, self.is_release_due) = (None, true);
                return self.pass_barriers(index);
            }
            (State::Admin(Admin::Deleting(deleting)), Committing::Decided(answer)) => {
                deleting.0.on_decided(answer);
                if deleting.0.in_flight == 0 {
                    self.pass_barriers(index);
                }
            }
            (_, state) => request.on_returned(state, &self.cx),
        }
        self.advance(index);
    }

    /// Looks at them anew, in the order in which they came.
    pub(super) fn release_held(&mut self) {
        self.is_release_due = false;
        self.cx
            .held
            .iter()
            .for_each(|&index| self.cx.clients.get_mut(self.requests[index].caller.client).has_held = false);
        let arrived = HashSet::<_>::from_iter(self.arrived.iter().map(|index| index.0));
        for index in std::mem::take(&mut self.cx.held) {
            let client = self.requests[index].caller.client;
            let (transport, is_next) =
                (self.cx.clients.get(client).transport, self.cx.clients.is_first_in_line(client, index));
            match std::mem::replace(&mut self.requests[index].state, State::Vacant) {
                State::Held(held) if held.is_expiring => {
                    self.split(transport).0.hold(index, client, held);
                    continue;
                }
                State::Held(mut held) if held.failure.is_some() => {
                    self.requests[index].state = State::Answered(held.failure.take().unwrap_or_default());
                }
                State::Held(held) => self.split(transport).0.admit_again(index, &held),
                listing => self.requests[index].state = listing,
            }
            // A Redis request that is not the first of its connection gets its turn from the one before.
            if (!self.requests[index].caller.is_in_line || is_next) && !arrived.contains(&index.0) {
                self.arrived.push_back(index);
            }
        }
    }

    #[inline(always)]
    pub(super) fn pass_barriers(&mut self, RequestIndex(index): RequestIndex) {
        if self.barriers.is_empty() {
            return;
        }
        self.barriers.retain_mut(|barrier| !(barrier.writes.remove(&index) && barrier.writes.is_empty()));
        if self.barriers.is_empty() {
            self.cx.shard_state.moves.wake_coordinator();
        }
    }
}
