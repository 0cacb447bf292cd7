//! What the Redis transport asks of its worker, besides requests.

use std::sync::Arc;
use std::time::Duration;

use super::admin::count_keys;
use super::intake::{Intake, refuse, validate};
use super::progress::RequestIndex;
use super::routing::Closed;
use super::shard_state::KeyHashes;
use nvmerail_proto::stats::{NodeStatus, SlowRequest};
use nvmerail_proto::wire::{Condition, Failure, Op, Request, Retention};
use nvmerail_server::{ClientId, ClientInfo, RedisSink, Snapshot};

impl RedisSink for Intake<'_> {
    fn restrict(&mut self, tag: u64, condition: Condition, retention: Retention) {
        self.requests[RequestIndex::of_fetch(tag).0].upload().restrict(condition, retention);
    }

    fn fence(&mut self, client: ClientId) {
        self.clients.get_mut(client).write_order.fence();
    }

    fn take_snapshot(
        &mut self,
        client: ClientId,
        count: usize,
        reads: &mut dyn Iterator<Item = Request<'_>>,
    ) -> Result<Snapshot, Failure> {
        self.look_up_together(client, count, reads)
    }

    fn next_of_snapshot(&mut self, client: ClientId, request: &Request<'_>) {
        let index = self.occupy(client, request, KeyHashes::of(request.key, &self.routing.drives));
        self.requests[index].state = self.clients.get_mut(client).snapshot.take_next();
        self.enqueue(index, request);
    }

    fn drop_snapshot(&mut self, client: ClientId) {
        self.clients.get_mut(client).snapshot.release(&self.shard_state.shard);
    }

    fn note_command(&mut self) {
        self.counters.redis_commands.add(1);
    }

    fn check_key(&self, key: &[u8]) -> Result<(), Failure> {
        validate(&Request { op: Op::Stat, key, ..Request::default() }, self.dialect)?;
        let hashes = KeyHashes::of(key, &self.routing.drives);
        match self.routing.check(hashes.sort_key.slot()) {
            Ok(()) => self.shard_state.route(hashes).map(drop),
            Err(Closed::Paused) => Ok(()),
            Err(closed) => {
                let answer =
                    refuse(closed, hashes.sort_key.slot(), self.dialect, self.routing, self.counters);
                Err(answer.status.because(answer.text))
            }
        }
    }

    fn key_count(&self) -> Result<u64, Failure> {
        count_keys(self.shard_state, self.routing)
    }

    fn status(&self) -> NodeStatus {
        self.shard_state.status()
    }

    fn time(&self) -> Duration {
        self.shard_state.wall_clock.now()
    }

    fn clients(&self) -> Vec<Arc<ClientInfo>> {
        self.shard_state.open_connections()
    }

    fn slow_requests(&self) -> Vec<SlowRequest> {
        let log = self.shard_state.slow_log.lock().clone();
        log.requests().collect()
    }

    fn forget_slow_requests(&self) {
        self.shard_state.slow_log.lock().forget();
    }
}
