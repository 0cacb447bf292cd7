//! The drives under test and the workers that reach them, as the procedure sees them.

use std::path::PathBuf;
use std::sync::Arc;

use super::tally::Tally;
use super::worker::Job;
use crate::{NotMeasured, ToolError};
use nvmerail_device::DriveName;
use nvmerail_device::admin::Admin;
use nvmerail_proto::config::Backend;
use nvmerail_sys::host::PciAddress;
use nvmerail_sys::host::topology::Topology;

#[derive(Clone)]
pub struct Subject {
    pub name: DriveName,
    pub pages: u64,
    pub admin: Result<Arc<dyn Admin>, NotMeasured>,
    pub address: Option<PciAddress>,
    /// Its file or block device.
    pub path: Option<PathBuf>,
    /// That of the file system or disk that it is part of.
    pub device_number: Option<u64>,
    pub is_file: bool,
    pub is_partition: bool,
    /// The block devices of its controller's other namespaces.
    pub neighbours: Vec<(u32, PathBuf)>,
    /// How the host limits its I/O, if it does.
    pub throttle: Option<String>,
    /// For its workers, the best first.
    pub cpus: Vec<usize>,
}

/// What the workers have turned out to run on.
#[derive(Clone, Default, serde::Serialize)]
pub struct IoSetup {
    pub backend: Option<Backend>,
    /// In words, once a worker has started.
    pub io: Option<String>,
    pub notes: Vec<String>,
}

pub trait Testbed {
    fn subjects(&self) -> &[Subject];

    fn topology(&self) -> &Topology;

    fn io_setup(&self) -> IoSetup;

    fn most_workers(&self) -> usize;

    /// Starts a worker on the CPU, unless it has one.
    fn spawn(&mut self, cpu: usize) -> Result<(), ToolError>;

    /// Runs the jobs at once, each on the worker of its CPU.
    fn run(&mut self, jobs: Vec<(usize, Job)>) -> Result<Vec<Tally>, ToolError>;
}
