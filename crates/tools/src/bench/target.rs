//! What the benchmark runs against: a node in this process, or one over the network.

use super::Setup;
use super::load::Job;
use super::tally::Tally;
use crate::ToolError;

/// Something that can carry out a job.
pub trait Target {
    fn setup(&mut self) -> Result<Setup, ToolError>;

    /// A hash tag for each shard, if each must be given only its own keys.
    fn tags(&self) -> Vec<String> {
        Vec::new()
    }

    fn run(&mut self, job: &Job) -> Result<Tally, ToolError>;
}
