//! A write that came to its drive's owner after its deadline. Its client may have reported "outcome
//! unknown" by now, so it goes on only if that client gives it a new deadline.

use std::time::{Duration, Instant};

use super::context::Context;
use super::message::Change;
use super::slot::{Caller, Progress, SlotId};
use nvmerail_proto::wire::{Failure, Status};

pub struct Late {
    /// `None` once its space has been given back.
    change: Option<Change>,
    /// When its client was told.
    reported_at: Option<Instant>,
}

impl Late {
    pub fn new(change: Change) -> Self {
        Self { change: Some(change), reported_at: None }
    }

    /// It is advanced once as it begins, and again only if its connection closes.
    pub fn advance(&mut self, slot: SlotId, caller: &Caller, cx: &mut Context) -> Progress {
        if cx.clients.get(caller.client).connection.is_none() {
            self.abandon(cx);
            return Progress::Done;
        }
        assert!(self.reported_at.replace(cx.now).is_none(), "a late write is reported once");
        cx.counters().late_writes.add(1);
        cx.clients.await_renewal(caller, slot);
        cx.report_late(caller);
        Progress::Pending
    }

    /// So that a client that has stalled does not keep space on the drive.
    pub fn expire(&mut self, limit: Duration, cx: &Context) {
        if self.reported_at.is_some_and(|then| cx.now.saturating_duration_since(then) > limit) {
            self.abandon(cx);
        }
    }

    fn abandon(&mut self, cx: &Context) {
        if let Some(change) = self.change.take() {
            let drive = cx.drive(change.drive);
            change.abandon(drive);
        }
    }

    pub fn renew(&mut self) -> Result<Change, Failure> {
        self.change.take().ok_or_else(|| {
            Status::Unavailable.because(
                "the write was dropped, since its client did not renew its deadline in time; poll the client \
                 more often, and write it again",
            )
        })
    }
}
