//! What a node counts, and the report that `status` returns.

mod counters;
mod histogram;
mod moves;
mod rdma;
mod status;

pub use counters::{Activity, Counter, Counters, DROPPED_LOG_LINES, Traffic};
pub use histogram::{Distribution, Latencies, TimedOp};
pub use moves::{MemberStatus, MoveStatus};
pub use rdma::{CLIENT_FAILED_COMPLETIONS, FLUSHED, FailedCompletions, RETRIES_EXCEEDED, RdmaStatus};
pub use status::{
    DriveState, DriveStatus, ListenerDown, MemoryStatus, NodeStatus, ShardStatus, WorkerStatus,
};
