//! A cluster's map as etcd holds it, and the changes that nodes and commands make to it.
//!
//! Every change is a compare-and-swap of the whole map that raises its epoch. No safety rests on who makes one.

mod admission;
mod backups;
mod etcd;
mod groups;
mod peers;
mod planner;
mod state;

pub use admission::Candidate;
pub use etcd::{Etcd, Revision};
pub use groups::{Group, Move};
pub use peers::{PEERS_TO_ASK, Peers};
pub use planner::{Goal, Load};
pub use state::{ClusterState, Id, MAX_REPLICAS, ShardEntry};

/// Each text names the cause and the fix.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ClusterError {
    /// A change may have happened all the same.
    #[error("{0}")]
    Unreachable(String),
    #[error(
        "etcd has no cluster {0:?}; check its URL and the cluster's name. `nvmerail cluster restore` brings back a lost map, and `cluster init` makes a new cluster"
    )]
    NoMap(String),
    #[error(
        "node {0} has been removed from the cluster; to use its drives again, erase them with `nvmerail format`"
    )]
    Removed(String),
    #[error("{0}")]
    Refused(String),
}

fn refuse<T>(problem: impl Into<String>) -> Result<T, ClusterError> {
    Err(ClusterError::Refused(problem.into()))
}
