//! For work that makes up its own requests, in a node with no listeners.

use std::sync::Arc;

use crate::config::Seat;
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
