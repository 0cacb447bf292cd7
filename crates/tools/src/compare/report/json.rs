//! Readings in JSON: a figure that was not measured is null, and `unmeasured` says why.

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use crate::compare::readings::Readings;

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

pub fn readings<S: Serializer>(readings: &Readings, to: S) -> Result<S::Ok, S::Error> {
    object(readings).serialize(to)
}

pub fn each_readings<S: Serializer>(all: &[Readings], to: S) -> Result<S::Ok, S::Error> {
    to.collect_seq(all.iter().map(object))
}
