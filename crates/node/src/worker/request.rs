//! A request in flight: a named state, and one function that advances it until it must wait.

use super::context::Context;
use super::get::Get;
use super::late::Late;
use super::message::{Answer, Change, Message, Order, Requester};
use super::put::Put;
use super::report::Report;
use super::slot::{Caller, Progress, SlotId};
use nvmerail_device::IoError;
use nvmerail_proto::stats::TimedOp;
use nvmerail_proto::wire::{Condition, Failure, Timestamp};
use nvmerail_store::Extents;
use nvmerail_sys::memory::{Buf, Charge, Slice};

#[allow(clippy::large_enum_variant, reason = "a GET must not allocate")]
pub enum State {
    Reading(Get),
    /// Boxed, or every GET would be moved about at its size.
    Writing(Box<Put>),
    Changing(Change),
    Late(Late),
    Ordering(Order),
    /// With the journal's owner, or with the thread that takes orders.
    Committing,
    Reporting(Report),
    Answering(Answer),
}

pub struct Active {
    pub caller: Caller,
    pub state: State,
    /// By the worker's timer, for a request whose latency counts.
    pub arrival: Option<(TimedOp, u64)>,
    /// For what it keeps on the heap.
    pub _charge: Option<Charge>,
}

impl Active {
    pub fn advance(&mut self, slot: SlotId, cx: &mut Context) -> Progress {
        let caller = &self.caller;
        match &mut self.state {
            State::Reading(get) => get.advance(slot, caller, cx),
            State::Writing(put) => match put.advance(slot, caller, cx) {
                Progress::Done => self.hand_over(slot, cx),
                other => other,
            },
            State::Late(late) => late.advance(slot, caller, cx),
            State::Changing(_) => self.hand_over(slot, cx),
            State::Ordering(order) => {
                cx.shared.order(order.clone(), Requester { worker: cx.index, slot });
                self.state = State::Committing;
                Progress::Pending
            }
            State::Committing => Progress::Pending,
            State::Reporting(report) => {
                report.send(caller, cx).map_or_else(Progress::Blocked, |()| Progress::Done)
            }
            State::Answering(answer) => {
                cx.answer(caller, answer);
                Progress::Done
            }
        }
    }

    pub fn needs_memory(&self) -> bool {
        match &self.state {
            State::Reading(get) => get.needs_memory(),
            State::Writing(put) => put.needs_memory(),
            State::Reporting(_) | State::Ordering(_) => true,
            State::Changing(_) | State::Late(_) | State::Committing | State::Answering(_) => false,
        }
    }

    pub fn is_midway(&self) -> bool {
        match &self.state {
            State::Reading(get) => get.is_midway(),
            State::Writing(put) => put.is_midway(),
            _ => false,
        }
    }

    /// Passes a finished write to the journal's owner.
    fn hand_over(&mut self, slot: SlotId, cx: &mut Context) -> Progress {
        let change = match std::mem::replace(&mut self.state, State::Committing) {
            State::Writing(put) => put.conclude(cx),
            State::Changing(change) => Ok(change),
            _ => unreachable!("only writes are handed over"),
        };
        match change {
            Ok(change) => {
                let (owner, requester) =
                    (cx.shared.owner_of(change.drive), Requester { worker: cx.index, slot });
                cx.post(owner, Message::Commit(requester, change, self.caller.deadline));
                Progress::Pending
            }
            Err(failure) => {
                cx.answer(&self.caller, &Answer::from(failure));
                Progress::Done
            }
        }
    }

    #[inline(always)]
    pub fn on_io(&mut self, lane: usize, outcome: Result<Buf, IoError>, cx: &Context) {
        match &mut self.state {
            State::Reading(get) => get.on_read(lane, outcome, cx),
            State::Writing(put) => put.on_written(lane, outcome, cx),
            _ => unreachable!("only GET and PUT have I/O"),
        }
    }

    pub fn on_fetched(&mut self, lane: usize, slice: Option<Slice>) {
        let State::Writing(put) = &mut self.state else { unreachable!("only a PUT fetches") };
        put.on_fetched(lane, slice.map(Slice::into_buf));
    }

    pub fn restrict(&mut self, condition: Condition) {
        let State::Writing(put) = &mut self.state else { unreachable!("only a PUT fetches") };
        put.restrict(condition);
    }

    pub fn on_granted(&mut self, outcome: Result<Extents, Failure>) {
        let State::Writing(put) = &mut self.state else { unreachable!("only a PUT wishes for room") };
        put.on_granted(outcome);
    }

    pub fn on_late(&mut self, change: Change) {
        assert!(matches!(self.state, State::Committing));
        self.state = State::Late(Late::new(change));
    }

    pub fn on_renewed(&mut self, deadline: Timestamp) {
        let State::Late(late) = &mut self.state else { unreachable!("only a late write awaits a renewal") };
        self.state = late.renew().map_or_else(|failure| State::Answering(failure.into()), State::Changing);
        self.caller.deadline = Some(deadline);
    }

    pub fn on_verdict(&mut self, answer: Answer) {
        assert!(matches!(self.state, State::Committing));
        self.state = State::Answering(answer);
    }

    pub fn on_document(&mut self, bytes: Vec<u8>, capacity: usize) {
        assert!(matches!(self.state, State::Committing));
        self.state = State::Reporting(Report::Document { bytes, capacity });
    }

    #[inline(always)]
    pub fn finish(self, cx: &mut Context) {
        if let State::Reading(get) = self.state {
            get.release(cx);
        }
        cx.timer.end(self.arrival);
        cx.clients.request_ended(self.caller.client);
    }
}
