//! What a node counts, and the report that `status` returns.

mod counters;
mod histogram;
mod moves;
mod rdma;
mod slowness;
mod status;

pub use counters::{Activity, Counter, Counters, DROPPED_LOG_LINES, Traffic};
pub use histogram::{Distribution, Histogram, Latencies, TimedOp};
pub use moves::{MemberStatus, MoveStatus};
pub use rdma::{CLIENT_FAILED_COMPLETIONS, FLUSHED, FailedCompletions, RETRIES_EXCEEDED, RdmaStatus};
pub use slowness::{ClientRates, SlowRequest, Wait};
pub use status::{
    DriveState, DriveStatus, ListenerDown, MemoryStatus, NodeStatus, SecretsStatus, ShardStatus, WorkerStatus,
};
