//! What a shard's workers and its coordinator share while keys move.

use std::sync::OnceLock;
use std::thread::Thread;

use parking_lot::{Mutex, MutexGuard};

use super::feed::Feed;
use nvmerail_proto::stats::MoveStatus;

#[derive(Default)]
pub struct Shared {
    pub feed: Feed,
    /// The [number](super::routing::Routing::number) of the last routing by which every needless key has been deleted.
    pub purged: u64,
    /// Whether the learner has heard of a map that the shard lacks.
    pub has_news: bool,
    /// Whether the resize of a cache drops values instead of copying them.
    pub resize_drops: bool,
    /// The positions whose failed drives the operator has given up.
    pub given_up: Vec<usize>,
    /// Why the learner makes no progress, and why the coordinator does not.
    pub stalls: [Option<String>; 2],
    pub etcd_error: Option<String>,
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

    pub fn wake_coordinator(&self) {
        self.coordinator.get().into_iter().for_each(Thread::unpark);
    }
}
