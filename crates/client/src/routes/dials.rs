//! The dials that a client has under way, and the answers that they send back.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use crate::dial::Reached;
use crate::options::Spread;
use nvmerail_net::ConnectionError;
use nvmerail_proto::config::Address;
use nvmerail_sys::host::wake::Waker;

pub struct Answer {
    pub generation: u64,
    pub shard: usize,
    pub nic: usize,
    pub worker: usize,
    pub began: Instant,
    pub ended: Instant,
    /// The last that was tried.
    pub address: Address,
    pub outcome: Result<Reached, ConnectionError>,
}

pub struct Dialing {
    pub waker: Arc<Waker>,
    /// No lane has a dial due before this.
    pub due: Option<Instant>,
    pub spread: Spread,
    pub limit: Duration,
    pub under_way: usize,
    /// Counts the maps that have been learnt.
    pub generation: u64,
    pub reply_to: Sender<Answer>,
    pub answers: Receiver<Answer>,
}

impl Dialing {
    /// Has the lanes looked at again.
    pub fn review(&mut self, now: Instant) {
        self.due = Some(now);
    }
}
