//! The worker's record of each client connection. It outlives the connection until its requests end.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use slab::Slab;

use super::client_rates::{Ranking, SharedClients, Tally};
use super::progress::{Caller, RequestIndex};
use super::snapshot::Reads;
use super::write_order::WriteOrder;
use nvmerail_proto::wire::RequestId;
use nvmerail_server::{ClientId, ClientInfo, ConnectionId};
use nvmerail_sys::memory::Account;

pub struct ClientState {
    pub transport: usize,
    /// `None` once it has closed.
    pub connection: Option<ConnectionId>,
    pub account: Account,
    requests: usize,
    has_been_answered: bool,
    /// Where replies leave in order: the requests that still need memory, of which only the first runs.
    /// A later one could otherwise hold, until its turn, what an earlier one needs to finish.
    line: VecDeque<RequestIndex>,
    /// There, whether a request is [held](super::holding). Later ones are not looked up before it.
    pub has_held: bool,
    pub write_order: WriteOrder,
    pub snapshot: Reads,
    /// `None` for the node's own.
    pub info: Option<Arc<ClientInfo>>,
    pub tally: Tally,
}

impl ClientState {
    /// With whom it [waits](super::waiting). A worker that falls behind takes in the backlog of each transport,
    /// and of new connections, at its own pace, so only within a group does it know who came last.
    pub fn group(&self) -> usize {
        2 * self.transport + usize::from(self.has_been_answered)
    }
}

pub struct Clients {
    all: Slab<ClientState>,
    /// How many have requests.
    active: usize,
    /// The sibling of every client's account.
    group: Account,
    /// The writes that wait for a new deadline: each one's client, id and index.
    late: BTreeSet<(usize, u32, usize)>,
    shared: Arc<SharedClients>,
    ranking: Ranking,
    /// Whether any has had a request in the ranking's period. An idle worker does not visit them all.
    has_had_requests: bool,
}

impl Clients {
    pub fn new(shared: Arc<SharedClients>, now: Instant) -> Self {
        let (all, group, late) = Default::default();
        Self { all, active: 0, group, late, shared, ranking: Ranking::new(now), has_had_requests: false }
    }

    pub fn open(
        &mut self,
        transport: usize,
        connection: ConnectionId,
        info: Option<Arc<ClientInfo>>,
    ) -> ClientId {
        self.shared.open.lock().extend(info.clone().map(|info| (info.id, info)));
        ClientId(self.all.insert(ClientState {
            transport,
            connection: Some(connection),
            account: self.group.sibling(),
            requests: 0,
            has_been_answered: false,
            line: VecDeque::new(),
            has_held: false,
            write_order: WriteOrder::default(),
            snapshot: Reads::default(),
            info,
            tally: Tally::default(),
        }))
    }

    /// For one request of the worker's own, whose answer is dropped.
    pub fn open_unanswered(&mut self) -> ClientId {
        let client = self.open(0, ConnectionId(0), None);
        self.all[client.0].connection = None;
        self.request_began(client);
        client
    }

    pub fn get_mut(&mut self, client: ClientId) -> &mut ClientState {
        &mut self.all[client.0]
    }

    #[inline]
    pub fn tally(&mut self, client: ClientId) -> &mut Tally {
        self.has_had_requests = true;
        &mut self.all[client.0].tally
    }

    /// Call it at each tick.
    pub fn rank(&mut self, now: Instant) {
        if self.ranking.is_due(now) {
            if std::mem::take(&mut self.has_had_requests) {
                for (_, ClientState { info, tally, .. }) in &mut self.all {
                    info.iter().for_each(|info| self.ranking.add(info, std::mem::take(tally)));
                }
            }
            self.ranking.publish(&self.shared, now);
        }
    }

    pub fn get(&self, client: ClientId) -> &ClientState {
        &self.all[client.0]
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    pub fn active(&self) -> usize {
        self.active
    }

    #[inline(always)]
    pub fn request_began(&mut self, client: ClientId) -> &mut ClientState {
        let state = &mut self.all[client.0];
        self.active += usize::from(state.requests == 0);
        self.has_had_requests = true;
        state.requests += 1;
        state
    }

    /// Returns whether it is the first.
    pub fn join_line(&mut self, client: ClientId, index: RequestIndex) -> bool {
        self.all[client.0].line.push_back(index);
        self.get(client).line.len() == 1
    }

    pub fn is_first_in_line(&self, client: ClientId, index: RequestIndex) -> bool {
        self.get(client).line.front() == Some(&index)
    }

    /// Returns the request that is the first now.
    pub fn leave_line(&mut self, client: ClientId) -> Option<RequestIndex> {
        self.all[client.0].line.pop_front();
        self.get(client).line.front().copied()
    }

    #[inline(always)]
    pub fn request_ended(&mut self, client: ClientId) {
        let state = &mut self.all[client.0];
        (state.requests, state.has_been_answered) = (state.requests - 1, true);
        if state.requests == 0 {
            self.active -= 1;
            self.forget_if_done(client);
        }
    }

    pub fn await_renewal(&mut self, caller: &Caller, index: RequestIndex) {
        self.late.insert((caller.client.0, caller.id.0, index.0));
    }

    /// `None` if no write with that id was waiting for one.
    pub fn take_renewed(&mut self, client: ClientId, id: RequestId) -> Option<RequestIndex> {
        let write = *self.late.range((client.0, id.0, 0)..=(client.0, id.0, usize::MAX)).next()?;
        self.late.remove(&write);
        Some(RequestIndex(write.2))
    }

    pub fn late_writes(&self) -> impl Iterator<Item = RequestIndex> {
        self.late.iter().map(|&(_, _, index)| RequestIndex(index))
    }

    /// Returns the writes whose new deadline will now never come.
    pub fn close(&mut self, client: ClientId) -> impl Iterator<Item = RequestIndex> + use<> {
        let late = Vec::from_iter(self.late.range((client.0, 0, 0)..(client.0 + 1, 0, 0)).copied());
        late.iter().for_each(|write| _ = self.late.remove(write));
        self.all[client.0].connection = None;
        self.get(client).info.iter().for_each(|info| _ = self.shared.open.lock().remove(&info.id));
        self.forget_if_done(client);
        late.into_iter().map(|(_, _, index)| RequestIndex(index))
    }

    fn forget_if_done(&mut self, client: ClientId) {
        if self.get(client).connection.is_none() && self.get(client).requests == 0 {
            let ClientState { info, tally, .. } = self.all.remove(client.0);
            info.iter().for_each(|info| self.ranking.add(info, tally));
        }
    }

    /// A failed drive may never return its buffers, so they must stop counting against clients.
    pub fn reset_accounts(&mut self) {
        self.group = Account::default();
        self.all.iter_mut().for_each(|(_, client)| client.account = self.group.sibling());
    }

    pub fn hold_nothing(&self) -> bool {
        self.group.held_by_group() == 0
    }
}
