//! For benchmarks that generate their own requests, in a node with no listeners.

use std::sync::Arc;

use nvmerail_device::Device;
use nvmerail_proto::config::ShardAssignment;
use nvmerail_server::Transport;
use nvmerail_sys::host::wake::Waker;

/// What a benchmark puts in the place of the network, and perhaps of the drives. Each worker asks once.
pub trait IoOverrides: Send + Sync {
    fn transports(&self, assignment: &ShardAssignment, waker: Arc<Waker>) -> Vec<Box<dyn Transport>>;

    fn device(&self, real: Box<dyn Device>) -> Box<dyn Device> {
        real
    }
}

impl<F: Fn(&ShardAssignment, Arc<Waker>) -> Vec<Box<dyn Transport>> + Send + Sync> IoOverrides for F {
    fn transports(&self, assignment: &ShardAssignment, waker: Arc<Waker>) -> Vec<Box<dyn Transport>> {
        self(assignment, waker)
    }
}
