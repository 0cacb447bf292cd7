//! A request in flight. Each operation owns its states, and advances until it must wait.

use std::task::Poll;

use super::admin::Admin;
use super::confirmation::Unconfirmed;
use super::context::Context;
use super::get::{Get, Lanes};
use super::holding::Held;
use super::message::Answer;
use super::progress::{Caller, Progress, RequestIndex};
use super::put::{Committing, Put, Upload};
use nvmerail_device::IoError;
use nvmerail_proto::stats::TimedOp;
use nvmerail_proto::wire::{Remote, RequestId, Status};
use nvmerail_server::{ClientId, Dialect};
use nvmerail_store::SortKey;
use nvmerail_sys::memory::{Buf, Charge};

pub enum State {
    /// There is no request here.
    Vacant,
    Get(Get),
    Put(Put),
    Delete(Committing),
    Admin(Admin),
    /// Its slot is paused.
    Held(Box<Held>),
    Unconfirmed(Box<Unconfirmed>),
    /// The answer was known on arrival: a STAT, a miss or a refusal.
    Answered(Answer),
}

pub struct InFlight {
    pub caller: Caller,
    pub state: State,
    /// The key of a write that a pause has to wait for.
    pub written: Option<SortKey>,
    /// A GET leaves them all free, so the next one need not set them up.
    lanes: Lanes,
    /// When it arrived, by the worker's timer. `None` if its latency is not measured.
    pub arrival: Option<(TimedOp, u64)>,
    /// What it keeps on the heap, charged to the worker's quota.
    pub charge: Option<Charge>,
}

impl InFlight {
    pub fn vacant() -> Self {
        let (client, id, remote) = (ClientId(0), RequestId(0), Remote::default());
        let caller =
            Caller { client, id, remote, dialect: Dialect::Native, deadline: None, is_in_line: false };
        Self {
            caller,
            state: State::Vacant,
            written: None,
            lanes: Lanes::default(),
            arrival: None,
            charge: None,
        }
    }

    #[inline(always)]
    pub fn advance(&mut self, index: RequestIndex, cx: &mut Context) -> Progress {
        let caller = &self.caller;
        match &mut self.state {
            State::Get(get) => get.advance(&mut self.lanes, index, caller, cx),
            State::Put(put) => put.advance(index, caller, cx),
            State::Delete(delete) => delete.advance(index, caller, cx),
            State::Admin(admin) => admin.advance(index, caller, cx),
            State::Held(_) => Progress::Pending,
            State::Unconfirmed(_) => self.advance_if_confirmed(index, cx),
            State::Answered(answer) => cx.answer(caller, answer),
            State::Vacant => unreachable!("nothing waits for a request that has ended"),
        }
    }

    fn advance_if_confirmed(&mut self, index: RequestIndex, cx: &mut Context) -> Progress {
        let State::Unconfirmed(waiting) = &mut self.state else { unreachable!("it was just matched") };
        let Poll::Ready(outcome) = waiting.confirmation.poll(index, &self.caller, cx) else {
            return Progress::Pending;
        };
        self.state = std::mem::replace(&mut waiting.then, State::Vacant);
        match outcome {
            Ok(()) => self.advance(index, cx),
            // It has begun nothing, so it ends like any other.
            Err(answer) => cx.answer(&self.caller, &answer),
        }
    }

    /// Takes the answer of a drive's owner to a commit.
    pub fn on_returned(&mut self, state: Committing, cx: &Context) {
        let needs_backups =
            |key: &SortKey| cx.routing.is_backed(key.slot()) || !cx.routing.served.contains(key.slot());
        match (state, self.written.filter(|_| Some(self.caller.client) != cx.learner).filter(needs_backups)) {
            (Committing::Decided(answer), Some(key)) if answer.tells_of_its_key() => {
                let has_committed = answer.status == Status::Ok;
                self.state = State::Answered(answer);
                self.state.await_backups(key, has_committed, cx.shard_state.clock.now());
            }
            (state, _) => self.committing().on_returned(state),
        }
    }

    pub fn needs_memory(&self) -> bool {
        let state = if let State::Unconfirmed(waiting) = &self.state { &waiting.then } else { &self.state };
        match state {
            State::Get(get) => get.needs_memory(),
            State::Put(Put::Uploading(upload)) => upload.needs_memory(),
            State::Admin(admin) => !matches!(admin, Admin::Waiting | Admin::Answered(_)),
            State::Held(_) => true,
            _ => false,
        }
    }

    pub fn is_midway(&self) -> bool {
        match &self.state {
            State::Get(get) => get.is_midway(),
            State::Put(Put::Uploading(upload)) => upload.is_midway(),
            _ => false,
        }
    }

    #[inline(always)]
    pub fn on_io(&mut self, lane: usize, outcome: Result<Buf, IoError>, cx: &Context) {
        match &mut self.state {
            State::Get(get) => get.on_read(&mut self.lanes[lane], outcome, cx),
            _ => self.upload().on_written(lane, outcome, cx),
        }
    }

    pub fn upload(&mut self) -> &mut Upload {
        let State::Put(Put::Uploading(upload)) = &mut self.state else {
            unreachable!("no upload awaits this")
        };
        upload
    }

    pub fn committing(&mut self) -> &mut Committing {
        match &mut self.state {
            State::Put(Put::Committing(write)) | State::Delete(write) => write,
            _ => unreachable!("only a write is committed"),
        }
    }

    #[inline(always)]
    pub fn finish(&mut self, cx: &mut Context) {
        if let State::Get(get) = &mut self.state {
            get.release(cx);
        }
        self.state = State::Vacant;
        (self.charge, self.written) = (None, None);
        cx.timer.end(self.arrival);
        cx.clients.request_ended(self.caller.client);
    }
}
