//! What an experiment has measured so far.

use std::time::Duration;

use itertools::Itertools;
use serde::Serialize;

use super::arms::Arm;
use super::readings::Readings;
use crate::ToolError;
use crate::bench::{Plan, Workload};
use nvmerail_proto::stats::NodeStatus;

#[derive(Clone, Copy, PartialEq)]
pub struct Point {
    pub workload: Workload,
    pub keys: u64,
    /// An extra, deeper run that only shows whether queue depth is the limit.
    pub is_probe: bool,
}

impl Point {
    pub fn time(&self, plan: &Plan) -> Duration {
        if self.is_probe { plan.time / 2 } else { plan.time }
    }
}

/// A closed loop is also run briefly at twice its greatest depth, to see whether depth is its limit.
pub fn points(plan: &Plan, size: usize, keys: u64) -> Vec<Point> {
    let deepest = plan.depths.iter().max().filter(|_| plan.rate.is_none());
    let with_probe = |workload: Workload| {
        let probe =
            (deepest == Some(&workload.depth)).then_some(Workload { depth: 2 * workload.depth, ..workload });
        let point = move |is_probe| move |workload| Point { workload, keys, is_probe };
        [point(false)(workload)].into_iter().chain(probe.map(point(true)))
    };
    plan.workloads(size).flat_map(with_probe).collect()
}

/// The runs of one arm.
pub struct Series {
    pub arm: Arm,
    /// As its first run started.
    pub node: NodeStatus,
    /// Each with its readings, round by round.
    pub points: Vec<(Point, Vec<Readings>)>,
}

/// A step of the ladder that the machine cannot take.
#[derive(Clone, Serialize)]
pub struct Skipped {
    pub name: String,
    pub reason: String,
}

#[derive(Default)]
pub struct Samples {
    pub series: Vec<Series>,
    pub skipped: Vec<Skipped>,
    pub notes: Vec<String>,
}

impl Samples {
    pub fn add_notes(&mut self, notes: impl IntoIterator<Item = String>) {
        self.notes = self.notes.drain(..).chain(notes).unique().collect();
    }
}

impl Series {
    pub fn add(&mut self, point: Point, readings: Readings) {
        match self.points.iter_mut().find(|(known, _)| *known == point) {
            Some((_, runs)) => runs.push(readings),
            None => self.points.push((point, vec![readings])),
        }
    }

    /// An `auto` setting could get something else from one run to the next.
    pub fn check_same(&self, node: &NodeStatus) -> Result<(), ToolError> {
        match (describe(&self.node), describe(node)) {
            (first, now) if first == now => Ok(()),
            (first, now) => Err(ToolError::Wrong(format!(
                "its first run had {first}, and a later one {now}; set in the config what `auto` chose"
            ))),
        }
    }
}

/// What a node really runs on.
pub fn describe(node: &NodeStatus) -> String {
    let kinds = node.workers().map(|worker| format!("{}, {}", worker.io, worker.pages.describe()));
    let kinds = kinds.sorted().dedup().join(" or ");
    let workers = nvmerail_proto::text::count(node.workers().count(), "worker");
    format!("{}: {kinds}, verify = {}, {workers}", node.backend, node.verify)
}
