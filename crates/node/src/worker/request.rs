//! A request in flight. Each operation owns its states, and advances until it must wait.

use std::task::Poll;

use super::admin::Admin;
use super::confirmation::Unconfirmed;
use super::context::Context;
use super::get::{Get, Lanes};
use super::holding::Held;
use super::message::Answer;
use super::progress::{Caller, Progress, RequestIndex, Resource};
use super::put::{Committing, Put, Upload};
use super::slow_log::Trace;
use nvmerail_device::IoError;
use nvmerail_proto::limits::narrow;
use nvmerail_proto::stats::Wait;
use nvmerail_proto::wire::{Remote, RequestId, Status};
use nvmerail_server::{ClientId, Dialect};
use nvmerail_store::{Shard, SortKey};
use nvmerail_sys::memory::{Buf, Charge};

// A tag of its own is quicker to test than one that hides in a field.
#[repr(u8)]
pub enum State {
    /// There is no request here.
    Vacant,
    Get(Get),
    Put(Put),
    /// Or an EXPIRE.
    Delete(Committing),
    Admin(Admin),
    /// Its slot is paused, or its key has expired and is being deleted.
    Held(Box<Held>),
    Unconfirmed(Box<Unconfirmed>),
    /// The answer was known on arrival: a STAT, a miss or a refusal.
    Answered(Answer),
}

impl State {
    /// Lets go of any value that it holds, and leaves it vacant.
    #[inline(always)]
    pub fn release(&mut self, shard: &Shard) {
        let state = if let Self::Unconfirmed(waiting) = self { &mut waiting.then } else { &mut *self };
        if let Self::Get(get) = state {
            get.release(shard);
        }
        *self = Self::Vacant;
    }
}

pub struct InFlight {
    pub caller: Caller,
    pub state: State,
    /// The key of a write that a pause has to wait for.
    pub written: Option<SortKey>,
    /// A GET leaves them all free, so the next one need not set them up.
    lanes: Lanes,
    pub trace: Trace,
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
            trace: Trace::default(),
            charge: None,
        }
    }

    /// For a request that the node makes itself.
    pub fn begin_own(&mut self, client: ClientId, id: usize) {
        self.caller = Caller { client, id: RequestId(narrow(id)), ..Self::vacant().caller };
        self.trace = Trace::default();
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

    /// Whether a later request that got memory or space first could keep it from ending.
    pub fn lacks_room(&self) -> bool {
        let state = if let State::Unconfirmed(waiting) = &self.state { &waiting.then } else { &self.state };
        match state {
            State::Get(get) => get.needs_memory(),
            State::Put(Put::Uploading(upload)) => upload.lacks_room(),
            State::Admin(admin) => !matches!(admin, Admin::Waiting | Admin::Answered(_)),
            State::Held(_) => true,
            _ => false,
        }
    }

    /// What it waits for after such progress.
    #[inline(always)]
    pub fn awaited(&self, progress: &Progress) -> Wait {
        match (progress, &self.state) {
            (Progress::Blocked(Resource::Arena), _) => Wait::Memory,
            (Progress::Blocked(Resource::ClientShare(_)), _) => Wait::Client,
            (Progress::Blocked(Resource::DriveShare(_)), _) => Wait::DriveQueue,
            (_, State::Get(_)) => Wait::Drive,
            (_, State::Put(Put::Uploading(upload))) => upload.awaited(),
            (_, State::Put(Put::Committing(write)) | State::Delete(write)) => match write {
                Committing::Ready(_) => Wait::EarlierCommands,
                Committing::AwaitingRenewal(..) => Wait::Client,
                _ => Wait::Commit,
            },
            (_, State::Unconfirmed(_)) => Wait::Backups,
            (_, State::Held(held)) if !held.is_expiring => Wait::Move,
            _ => Wait::Commit,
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
    pub fn finish(&mut self, index: RequestIndex, cx: &mut Context) {
        if cx.timer.now_ns() - self.trace.arrived_ns > cx.slow_request_ns {
            self.log_if_slow(cx);
        }
        self.state.release(&cx.shard_state.shard);
        (self.charge, self.written) = (None, None);
        cx.timer.end(self.trace.timed_op().map(|op| (op, self.trace.arrived_ns)));
        let client = cx.clients.get_mut(self.caller.client);
        if client.write_order.is_kept() {
            client.write_order.leave(index, client.connection.is_none());
            cx.resume_writes(self.caller.client);
        }
        cx.clients.request_ended(self.caller.client);
    }

    #[cold]
    fn log_if_slow(
        &mut self,
        Context { shard_state, clients, timer, slow_request_ns, worker, .. }: &Context,
    ) {
        if let State::Get(get) = &self.state {
            self.trace.bytes = get.wanted_bytes();
            get.with_key(&shard_state.shard, |key| self.trace.set_key(key));
        }
        if self.trace.is_slow(*slow_request_ns, timer.now_ns()) {
            self.trace.wait_for(Wait::default(), timer.now_ns());
            shard_state.counters(*worker).slow_requests.add(1);
            let (client, now) = (clients.get(self.caller.client).info.clone(), shard_state.wall_clock.now());
            shard_state.slow_log.lock().add(&self.trace, client, now);
        }
    }
}
