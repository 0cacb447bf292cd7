//! What an arm did under one workload, and how two arms compare.

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use crate::bench::Workload;
use crate::compare::limit::Limit;
use crate::compare::readings::{Metric, Readings};
use crate::compare::statistics::Estimate;

#[derive(Clone, Serialize)]
pub struct Summary {
    #[serde(flatten)]
    pub workload: Workload,
    pub keys: u64,
    #[serde(flatten, serialize_with = "readings")]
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

/// In JSON, a figure that was not measured is null, and `unmeasured` says why.
fn object(readings: &Readings) -> Value {
    let mut object = json!({ "unmeasured": {} });
    for (metric, reading) in &readings.0 {
        *metric.name().split('.').fold(&mut object, |outer, name| &mut outer[name]) =
            json!(reading.as_ref().ok());
        if let Err(reason) = reading {
            object["unmeasured"][metric.name()] = json!(reason);
        }
    }
    object
}

fn readings<S: Serializer>(readings: &Readings, to: S) -> Result<S::Ok, S::Error> {
    object(readings).serialize(to)
}

pub fn each_readings<S: Serializer>(all: &[Readings], to: S) -> Result<S::Ok, S::Error> {
    to.collect_seq(all.iter().map(object))
}

/// Three or four digits, in a form that never rounds a small count to 0.
pub fn figure(number: f64) -> String {
    match number.abs() {
        0.0 => "0".to_owned(),
        ..0.005 => "<0.01".to_owned(),
        ..10.0 => format!("{number:.2}"),
        ..1000.0 => format!("{number:.1}"),
        _ => format!("{number:.0}"),
    }
}

pub fn cell(readings: &Readings, metric: Metric) -> String {
    readings.get(metric).map_or_else(|| "n/a".to_owned(), figure)
}

pub fn interval(Estimate { ratio, low, high, .. }: &Estimate) -> String {
    format!("{ratio:.2}x ({low:.2} to {high:.2})")
}
