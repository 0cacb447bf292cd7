//! What a worker is made of.

use std::sync::Arc;
use std::time::Duration;

use super::Team;
use crate::config::{DeallocateConfig, ScrubPace, Verify};
use crate::device::{Device, DriveId};
use crate::memory::Arena;
use crate::store::Journal;
use crate::transport::Transport;

pub struct Parts {
    pub index: usize,
    pub team: Arc<Team>,
    pub verify: Verify,
    pub io_timeout: Duration,
    pub scrub: ScrubPace,
    pub deallocate: DeallocateConfig,
    pub times_stages: bool,
    /// At least [`min_arena`](super::min_arena) large.
    pub arena: Arena,
    pub device: Box<dyn Device>,
    pub transports: Vec<Box<dyn Transport>>,
    /// Of the drives that [`Team::owner_of`] gives to this worker.
    pub journals: Vec<(DriveId, Journal)>,
}
