//! What the workers of a shard share: the store, and a mailbox each.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crossbeam_queue::SegQueue;
use crossbeam_utils::CachePadded;

use super::commit::Commit;
use super::request::{Answer, SlotId};
use crate::device::DriveId;
use crate::host::wake::Waker;
use crate::stats::{Counters, NodeStatus};
use crate::store::Shard;

/// Describes the whole node, for a STATUS request.
pub type Reporter = Box<dyn Fn(&Team) -> NodeStatus + Send + Sync>;

pub(super) enum Message {
    Commit(DriveId, Commit),
    Verdict(SlotId, Answer),
}

struct Member {
    /// Bounded by the requests in flight, each of which has at most one message on its way.
    mail: SegQueue<Message>,
    waker: Arc<Waker>,
    counters: CachePadded<Counters>,
    is_drained: AtomicBool,
}

pub struct Team {
    pub shard: Shard,
    members: Vec<Member>,
    reporter: Reporter,
}

impl Team {
    /// `wakers` has one entry for each worker.
    pub fn new(shard: Shard, wakers: &[Arc<Waker>], reporter: Reporter) -> Self {
        let member = |waker| Member {
            mail: SegQueue::new(),
            waker: Arc::clone(waker),
            counters: CachePadded::default(),
            is_drained: AtomicBool::new(false),
        };
        Self { shard, members: wakers.iter().map(member).collect(), reporter }
    }

    /// The one worker that writes a drive's journal and index.
    pub fn owner_of(&self, drive: DriveId) -> usize {
        drive.0 % self.members.len()
    }

    pub fn counters(&self, worker: usize) -> &Counters {
        &self.members[worker].counters
    }

    pub fn waker(&self, worker: usize) -> &Waker {
        &self.members[worker].waker
    }

    pub fn status(&self) -> NodeStatus {
        (self.reporter)(self)
    }

    pub fn note_drained(&self, worker: usize) {
        self.members[worker].is_drained.store(true, Ordering::Release);
    }

    pub(super) fn is_drained(&self) -> bool {
        self.members.iter().all(|member| member.is_drained.load(Ordering::Acquire))
    }

    pub(super) fn post(&self, worker: usize, message: Message) {
        self.members[worker].mail.push(message);
        self.members[worker].waker.wake();
    }

    pub(super) fn next_message(&self, worker: usize) -> Option<Message> {
        let mail = &self.members[worker].mail;
        if mail.is_empty() { None } else { mail.pop() }
    }
}
