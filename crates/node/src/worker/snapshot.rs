//! Looking several keys up at one moment, for MGET, EXISTS and EXEC.
//!
//! No index of the shard changes meanwhile. Each read then holds its value, as any GET does, until its turn comes.

use std::collections::VecDeque;

use super::intake::{Intake, begin_read, validate};
use super::request::State;
use super::shard_state::{KeyDrive, KeyHashes};
use nvmerail_proto::stats::Counters;
use nvmerail_proto::wire::{CREDITS, Failure, Request, Status};
use nvmerail_server::{ClientId, Findings, Snapshot};
use nvmerail_store::Shard;
use nvmerail_sys::memory::{Charge, Use};

/// Those that have been looked up, and have yet to become requests.
#[derive(Default)]
pub struct Reads {
    states: VecDeque<State>,
    _charge: Option<Charge>,
    /// When it was first tried, while it is blocked. Keys that expire one after another would otherwise block each try.
    began_ms: Option<u64>,
}

impl Reads {
    pub fn take_next(&mut self) -> State {
        let next = self.states.pop_front().expect("a snapshot has a read for each request");
        if self.states.is_empty() {
            *self = Self::default();
        }
        next
    }

    pub fn release(&mut self, shard: &Shard) {
        std::mem::take(self).states.iter_mut().for_each(|state| state.release(shard));
    }
}

impl Intake<'_> {
    pub fn look_up_together(
        &mut self,
        client: ClientId,
        count: usize,
        requests: &mut dyn Iterator<Item = Request<'_>>,
    ) -> Result<Snapshot, Failure> {
        self.admit_gets();
        self.check_room()?;
        let purpose = if count <= CREDITS { Use::Basic } else { Use::Bulk };
        let charge = self.tables.quota().charge(purpose, count * size_of::<State>()).ok_or_else(|| {
            Status::Full.because("the node's memory budget has no room to read so many keys at one moment; ask for fewer, or try again")
        })?;
        let mut reads =
            Reads { states: VecDeque::with_capacity(count), _charge: Some(charge), began_ms: None };
        let began_ms = &mut self.clients.get_mut(client).snapshot.began_ms;
        let as_of_ms = Some(*began_ms.get_or_insert_with(|| self.shard_state.wall_clock.now_ms()));
        let (shard, counted, mut blocked, mut first, mut failure) =
            (&self.shard_state.shard, Counters::default(), Vec::new(), None, None);
        let unchanging = Vec::from_iter(shard.drives().map(|(_, drive)| drive.index_changes().read()));
        for request in requests {
            let (hashes, mut state) = (KeyHashes::of(request.key, &self.routing.drives), State::Vacant);
            let is_open =
                !self.clients.get(client).has_held && self.routing.check(hashes.sort_key.slot()).is_ok();
            let mut begin = || {
                validate(&request, self.dialect)?;
                let route = KeyDrive { as_of_ms, ..self.shard_state.route(hashes)? };
                begin_read(route, &request, self.dialect, &counted, &mut state)
            };
            match is_open.then(&mut begin) {
                Some(Ok(())) => {}
                Some(Err(answer)) if !answer.awaits_expiry => {
                    if answer.status == Status::InParts || !answer.tells_of_its_key() {
                        failure.get_or_insert_with(|| answer.status.because(&answer.text));
                    }
                    state = State::Answered(answer);
                }
                _ if blocked.len() == CREDITS => break,
                _ => blocked.push(request.key.into()),
            }
            first.get_or_insert(match &state {
                State::Get(get) => Some(get.version()),
                State::Answered(answer) => answer.version.filter(|_| answer.status == Status::Ok),
                _ => None,
            });
            if self.awaits_backups(hashes.sort_key) {
                state.await_backups_if_needed(hashes.sort_key, self.shard_state.clock.now());
            }
            reads.states.push_back(state);
        }
        drop(unchanging);
        if !blocked.is_empty() {
            reads.release(shard);
            return Ok(Snapshot::Blocked(blocked));
        }
        self.counters.gets.add(counted.gets.get());
        self.counters.misses.add(counted.misses.get());
        self.clients.get_mut(client).snapshot = reads;
        Ok(Snapshot::Taken(Findings { first: first.flatten(), failure }))
    }
}
