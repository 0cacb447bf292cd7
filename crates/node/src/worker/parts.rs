//! Everything that a worker is built from.

use std::sync::Arc;
use std::time::Duration;

use super::ShardState;
use crate::config::{DeallocateConfig, ScrubPace};
use nvmerail_device::{Device, DriveId};
use nvmerail_proto::config::Verify;
use nvmerail_proto::wire::WorkerId;
use nvmerail_server::Transport;
use nvmerail_store::Journal;
use nvmerail_sys::memory::Arena;

pub struct Parts {
    pub worker: WorkerId,
    pub shard_state: Arc<ShardState>,
    pub verify: Verify,
    pub io_timeout: Duration,
    pub scrub: ScrubPace,
    pub deallocate: DeallocateConfig,
    pub times_stages: bool,
    /// At least [`min_arena`](super::min_arena) large.
    pub arena: Arena,
    pub device: Box<dyn Device>,
    pub transports: Vec<Box<dyn Transport>>,
    /// Of the drives that [`ShardState::owner_of`] gives to this worker.
    pub journals: Vec<(DriveId, Journal)>,
}
