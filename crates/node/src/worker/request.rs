//! A request in flight. Each operation owns its states, and advances until it must wait.

use super::admin::Admin;
use super::context::Context;
use super::get::{Get, Lanes};
use super::holding::Held;
use super::message::Answer;
use super::progress::{Caller, Progress, RequestIndex};
use super::put::{Committing, Put, Upload};
use nvmerail_device::IoError;
use nvmerail_proto::slots::Slot;
use nvmerail_proto::stats::TimedOp;
use nvmerail_proto::wire::{Remote, RequestId};
use nvmerail_server::{ClientId, Dialect};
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
    /// The answer was known on arrival: a STAT, a miss or a refusal.
    Answered(Answer),
}

pub struct InFlight {
    pub caller: Caller,
    pub state: State,
    /// That of a client's write.
    pub slot: Option<Slot>,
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
            slot: None,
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
            State::Answered(answer) => cx.answer(caller, answer),
            State::Vacant => unreachable!("nothing waits for a request that has ended"),
        }
    }

    pub fn needs_memory(&self) -> bool {
        match &self.state {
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
        self.charge = None;
        cx.timer.end(self.arrival);
        cx.clients.request_ended(self.caller.client);
    }
}
