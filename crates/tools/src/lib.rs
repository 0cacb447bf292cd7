//! The tools that are built on a node and a client.

pub mod bench;
pub mod cluster;
pub mod compare;
pub mod copy;
pub mod demo;
pub mod discover;
pub mod doctor;
mod drivers;
pub mod host;
pub mod progress;
pub mod qualify;
pub mod rates;
pub mod report;
pub mod slowness;
mod system;

use nvmerail_client as client;
use nvmerail_node::NodeError;
use nvmerail_node::cluster::ClusterError;
use nvmerail_proto::config::ConfigError;
use nvmerail_proto::os_error::writing;

#[derive(Debug, thiserror::Error)]
pub enum ToolError {
    #[error(transparent)]
    Node(#[from] NodeError),
    #[error(transparent)]
    Client(#[from] client::Error),
    #[error("cannot store the working set: {0}; lower --keys or --size")]
    Fill(String),
    #[error("{count} of the benchmark's keys could not be removed ({cause}); they start with {prefix}")]
    Leftovers { count: u64, prefix: String, cause: String },
    #[error("{0}")]
    Wrong(String),
    #[error("{0}")]
    Usage(String),
    #[error("cannot make temporary drives in {0:?} {why}", why = writing(.1, "name another folder with --dir"))]
    Scratch(std::path::PathBuf, std::io::Error),
    #[error("interrupted")]
    Interrupted,
}

impl From<ConfigError> for ToolError {
    fn from(error: ConfigError) -> Self {
        Self::Node(error.into())
    }
}

impl From<ClusterError> for ToolError {
    fn from(error: ClusterError) -> Self {
        Self::failed(error)
    }
}

impl ToolError {
    pub fn failed(problem: impl ToString) -> Self {
        Self::Wrong(problem.to_string())
    }

    pub fn usage(problem: impl ToString) -> Self {
        Self::Usage(problem.to_string())
    }

    /// The outcome of some work and of cleaning up after it. Neither failure hides the other.
    fn both(work: Result<(), Self>, clean_up: Result<(), Self>) -> Result<(), Self> {
        match (work, clean_up) {
            (Err(first), Err(second)) if first.to_string() != second.to_string() => {
                Err(Self::Wrong(format!("{first}. Also, {second}")))
            }
            (work, clean_up) => work.and(clean_up),
        }
    }
}

/// Why a figure is missing. Reports show this in its place, and the run goes on.
#[derive(Clone, Debug, Default, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize)]
#[error("{0}")]
#[serde(transparent)]
pub struct NotMeasured(String);

impl NotMeasured {
    fn because(reason: impl ToString) -> Self {
        Self(reason.to_string())
    }
}
