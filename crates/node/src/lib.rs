//! A storage node: its config, the workers that serve requests, and its start and stop.

pub mod cluster;
#[warn(missing_docs)]
pub mod config;
mod coordinator;
mod lifecycle;
#[cfg(test)]
mod simulation;
mod worker;

pub use lifecycle::*;
pub use worker::{LoopPhase, PhaseTimes};
