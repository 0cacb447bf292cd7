//! The report as OCP Test & Validation 2.0 lines: a step for each drive or shard, with a measurement
//! and a diagnosis for each check.

use itertools::Itertools;
use serde_json::{Value, json};

use super::{Bound, Check, DriveRecord, Report, Status, Verdict, word};
use crate::qualify::measurement::QUANTILES;

/// The schema allows no null.
fn without_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(without_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(without_nulls),
        _ => {}
    }
}

pub fn lines(report: &Report) -> String {
    let mut artifacts = vec![
        json!({ "schemaVersion": { "major": 2, "minor": 0 } }),
        json!({ "testRunArtifact": start(report) }),
    ];
    let drives = report.drives.iter().map(|drive| Some(&drive.name));
    let subjects = drives.chain(report.checks.iter().map(|check| check.subject.as_ref())).unique();
    for (id, subject) in subjects.enumerate() {
        artifacts.extend(step(report, id, subject).into_iter().map(|mut artifact| {
            artifact["testStepId"] = json!(id.to_string());
            json!({ "testStepArtifact": artifact })
        }));
    }
    let run = |artifact| json!({ "testRunArtifact": artifact });
    if let Some(why) = &report.stopped_by {
        artifacts.push(run(json!({ "error": { "symptom": "run-stopped", "message": why } })));
    }
    let (status, result) = match report.verdict {
        Verdict::Pass => ("COMPLETE", "PASS"),
        Verdict::Fail => ("COMPLETE", "FAIL"),
        Verdict::Incomplete => ("SKIP", "NOT_APPLICABLE"),
        Verdict::Error => ("ERROR", "NOT_APPLICABLE"),
    };
    artifacts.push(run(json!({ "testRunEnd": { "status": status, "result": result } })));
    let line = |(number, mut artifact): (usize, Value)| {
        artifact["sequenceNumber"] = json!(number);
        artifact["timestamp"] = json!(if number < 2 { &report.started } else { &report.updated });
        without_nulls(&mut artifact);
        format!("{artifact}\n")
    };
    artifacts.into_iter().enumerate().map(line).collect()
}

fn start(report: &Report) -> Value {
    let hardware = report.drives.iter().enumerate().map(|(id, drive)| {
        let known = drive.identity.as_ref();
        json!({
            "hardwareInfoId": id.to_string(),
            "name": drive.name,
            "location": drive.before.pcie.as_ref().map(|route| route.address),
            "serialNumber": known.map(|known| &known.serial),
            "manufacturerPartNumber": known.map(|known| &known.model),
            "version": known.map(|known| &known.firmware),
        })
    });
    json!({ "testRunStart": {
        "name": "nvmerail-qualify",
        "version": env!("CARGO_PKG_VERSION"),
        "commandLine": report.command_line,
        "parameters": { "profile": report.profile, "backend": report.io_setup.backend, "server": report.server },
        "dutInfo": {
            "dutInfoId": rustix::system::uname().nodename().to_string_lossy(),
            "platformInfos": [{ "info": report.machine.to_string() }],
            "hardwareInfos": hardware.collect::<Vec<_>>(),
        },
    } })
}

fn step(report: &Report, id: usize, subject: Option<&String>) -> Vec<Value> {
    let (drive, checks) =
        (report.drives.get(id), report.checks.iter().filter(|check| check.subject.as_ref() == subject));
    let hardware = drive.map(|_| id.to_string());
    let mut artifacts = vec![json!({ "testStepStart": { "name": subject.map_or("run", String::as_str) } })];
    artifacts.extend(drive.iter().flat_map(|drive| figures(report, drive, &id.to_string())));
    artifacts.extend(checks.clone().flat_map(|check| check_artifacts(check, hardware.as_ref())));
    let is_skipped = checks.clone().all(|check| check.status == Status::Skip);
    artifacts.push(json!({ "testStepEnd": { "status": if is_skipped { "SKIP" } else { "COMPLETE" } } }));
    artifacts
}

fn figures(report: &Report, drive: &DriveRecord, id: &str) -> Vec<Value> {
    let mut artifacts = Vec::new();
    for (number, track) in drive.steady_state.iter().enumerate() {
        let (series, name) = (format!("{id}-{number}"), format!("rounds: {}", track.workload));
        artifacts.push(json!({ "measurementSeriesStart": { "measurementSeriesId": series, "name": name, "unit": "ops_per_s", "hardwareInfoId": id } }));
        artifacts.extend(track.ops_per_s.iter().enumerate().map(|(index, value)| {
            json!({ "measurementSeriesElement": { "measurementSeriesId": series, "index": index, "value": value, "timestamp": report.updated } })
        }));
        artifacts.push(json!({ "measurementSeriesEnd": { "measurementSeriesId": series, "totalCount": track.ops_per_s.len() } }));
    }
    for run in drive.runs() {
        let latencies =
            QUANTILES.iter().zip(run.latency_us.0).filter_map(|((name, _), us)| Some((*name, "us", us?)));
        let figures = [("rate", "ops_per_s", run.ops_per_s), ("bandwidth", "gib_per_s", run.gib_per_s)]
            .into_iter()
            .chain(latencies);
        artifacts.extend(figures.map(|(name, unit, value)| {
            json!({ "measurement": { "name": format!("{name}: {}", run.workload), "value": value, "unit": unit, "hardwareInfoId": id } })
        }));
    }
    artifacts
}

fn check_artifacts(check: &Check, hardware: Option<&String>) -> impl Iterator<Item = Value> {
    let name = check.title(": ");
    let comparison =
        if check.bound == Bound::AtLeast { "GREATER_THAN_OR_EQUAL" } else { "LESS_THAN_OR_EQUAL" };
    // A reader applies a validator by itself, and would fail what was skipped.
    let limit = check.limit.filter(|_| check.status != Status::Skip);
    let validators = limit.map(|limit| json!([{ "type": comparison, "value": limit }]));
    let measurement = check.measured.map(|value| {
        json!({ "measurement": { "name": name, "value": value, "unit": check.unit, "validators": validators, "hardwareInfoId": hardware } })
    });
    let kind =
        if check.status == Status::Skip { "UNKNOWN".to_owned() } else { word(check.status).to_uppercase() };
    let verdict =
        check.cause.map_or_else(|| format!("{}-{}", check.name, word(check.status)), word).replace('_', "-");
    let diagnosis = json!({ "diagnosis": { "verdict": verdict, "type": kind, "message": check.to_string(), "hardwareInfoId": hardware } });
    measurement.into_iter().chain([diagnosis])
}
