//! What a shard's workers and its coordinator share while keys move.

use std::sync::OnceLock;
use std::thread::Thread;

use parking_lot::{Mutex, MutexGuard};

use crate::cluster::Id;
use nvmerail_proto::stats::{MemberStatus, MoveStatus};

/// The shards that have been silent for too long.
#[derive(Default)]
pub struct Suspects {
    pub primaries: Vec<Id>,
    pub backups: Vec<Id>,
}

#[derive(Default)]
pub struct Shared {
    /// The [number](super::routing::Routing::number) of the last routing by which every needless key has been deleted.
    pub purged: u64,
    /// That of the last routing whose [awaited](super::routing::Routing::awaited) slots may be served.
    pub cleared: u64,
    /// The highest epoch that another shard has mentioned.
    pub heard_epoch: u64,
    pub suspects: Suspects,
    /// Whether any is about to become one.
    pub has_doubts: bool,
    /// The primaries that answer.
    pub live_sources: Vec<Id>,
    /// Whether the node is about to stop, and whether the shard has handed over all that it can for that.
    pub is_stopping: bool,
    pub has_left: bool,
    /// Whether the resize of a cache drops values instead of copying them.
    pub resize_drops: bool,
    /// The positions whose failed drives the operator has given up.
    pub given_up: Vec<usize>,
    /// Why the learner makes no progress, and why the coordinator does not.
    pub stalls: [Option<String>; 2],
    pub member: MemberStatus,
    pub status: MoveStatus,
}

#[derive(Default)]
pub struct Moves {
    shared: Mutex<Shared>,
    pub coordinator: OnceLock<Thread>,
}

impl Moves {
    pub fn lock(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock()
    }

    pub fn hear_of(&self, epoch: u64) {
        let heard = &mut self.lock().heard_epoch;
        if epoch > *heard {
            *heard = epoch;
            self.wake_coordinator();
        }
    }

    pub fn wake_coordinator(&self) {
        self.coordinator.get().into_iter().for_each(Thread::unpark);
    }
}
