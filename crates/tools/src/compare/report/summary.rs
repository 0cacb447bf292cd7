//! What an arm did under one workload, and how two arms compare.

use serde::Serialize;

use super::json;
use crate::bench::Workload;
use crate::compare::limit::Limit;
use crate::compare::readings::{Metric, Readings};
use crate::compare::statistics::Estimate;

#[derive(Clone, Serialize)]
pub struct Summary {
    #[serde(flatten)]
    pub workload: Workload,
    pub keys: u64,
    #[serde(flatten, serialize_with = "json::readings")]
    pub readings: Readings,
    #[serde(flatten)]
    pub limit: Limit,
}

#[derive(Serialize)]
pub struct Ratio {
    pub a: String,
    pub b: String,
    #[serde(flatten)]
    pub workload: Workload,
    pub metric: Metric,
    #[serde(flatten)]
    pub estimate: Estimate,
}

pub fn is_same_but_for_depth(a: &Workload, b: &Workload) -> bool {
    (a.op, a.size_bytes) == (b.op, b.size_bytes)
}

/// Values of no bytes have no bytes per second.
pub fn throughput_of(workload: &Workload) -> Metric {
    if workload.size_bytes == 0 { Metric::OpsPerS } else { Metric::GibPerS }
}
