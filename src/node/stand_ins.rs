//! A node with no listeners, for work that makes up its own requests.

use std::sync::Arc;

use super::launch::launch;
use super::{Node, NodeError};
use crate::config::{Config, Seat};
use crate::device::Device;
use crate::host::wake::Waker;
use crate::transport::Transport;

/// What a benchmark puts in the place of the network, and perhaps of the drives. Each worker asks once.
pub trait StandIns: Send + Sync {
    fn transports(&self, seat: &Seat, waker: Arc<Waker>) -> Vec<Box<dyn Transport>>;

    fn device(&self, real: Box<dyn Device>) -> Box<dyn Device> {
        real
    }
}

impl<F: Fn(&Seat, Arc<Waker>) -> Vec<Box<dyn Transport>> + Send + Sync> StandIns for F {
    fn transports(&self, seat: &Seat, waker: Arc<Waker>) -> Vec<Box<dyn Transport>> {
        self(seat, waker)
    }
}

pub fn start_local(config: &Config, local: Arc<dyn StandIns>) -> Result<Node, NodeError> {
    Ok(launch(config, Some(local))?)
}
