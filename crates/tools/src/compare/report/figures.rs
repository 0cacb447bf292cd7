//! Numbers as the tables and the findings write them.

use crate::compare::readings::{Metric, Readings};
use crate::compare::statistics::Estimate;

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
