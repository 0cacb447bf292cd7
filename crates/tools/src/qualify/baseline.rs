//! Holding a run against an earlier report, as after a firmware update.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::Deserialize;

use super::measurement::{NOTABLE_ABSENCE, describe_absence};
use super::profile::Profile;
use super::report::{BLANK_PERCENT, Change, Comparison, DriveRecord, Report, ShardRecord, Stage, Unit};
use crate::ToolError;
use crate::bench::SATURATED;
use crate::report::table::or_dash;
use nvmerail_device::admin::Identity;
use nvmerail_proto::config::file::decode;
use nvmerail_proto::os_error::reading;

const LARGEST_REPORT: u64 = 256 << 20;

/// The parts of a report that are compared. The rest may be of any release.
#[derive(Deserialize)]
pub struct Baseline {
    #[serde(skip)]
    file: String,
    started: String,
    drives: Vec<OldDrive>,
    shards: Vec<OldShard>,
}

#[derive(Deserialize)]
struct OldDrive {
    name: String,
    identity: Option<Identity>,
    blank_percent: Option<f64>,
    measurements: Vec<OldRun>,
}

#[derive(Deserialize)]
struct OldRun {
    workload: String,
    ops_per_s: f64,
    latency_us: OldLatency,
}

#[derive(Deserialize)]
struct OldLatency {
    p99: Option<f64>,
}

#[derive(Deserialize)]
struct OldShard {
    name: String,
    from_memory: Option<OldStage>,
    from_drives: Option<OldStage>,
}

#[derive(Deserialize)]
struct OldStage {
    gib_per_s: f64,
}

impl Baseline {
    pub fn load(path: &Path) -> Result<Self, ToolError> {
        let read = || -> std::io::Result<Self> {
            let mut bytes = Vec::new();
            File::open(path)?.take(LARGEST_REPORT).read_to_end(&mut bytes)?;
            let text = decode(bytes).ok_or_else(|| std::io::Error::other("it is not text"))?;
            Ok(serde_json::from_str(&text)?)
        };
        let baseline = read().map_err(|cause| {
            let why = reading(&cause, "give the report.json of an earlier run");
            ToolError::Usage(format!("cannot use {path:?} as a baseline {why}"))
        })?;
        Ok(Self { file: path.to_string_lossy().into_owned(), ..baseline })
    }

    /// The same drive, or else another of its model. Without an identity, only the name can tell.
    fn counterpart(&self, drive: &DriveRecord) -> Option<&OldDrive> {
        let likeness = |old: &OldDrive| match (&old.identity, &drive.identity) {
            (Some(a), Some(b)) => (a.model == b.model || a.serial == b.serial)
                .then_some((a.serial == b.serial, a.namespace == b.namespace)),
            (None, None) => (old.name == drive.name || self.drives.len() == 1).then_some((true, true)),
            _ => None,
        };
        self.drives.iter().rev().filter(|old| likeness(old).is_some()).max_by_key(|old| likeness(old))
    }

    /// Says so now, and not hours later, if a drive or a server will have nothing to be held against.
    pub fn warn_of_gaps(&self, drives: &[DriveRecord], profile: &Profile, has_server: bool) {
        if has_server && self.shards.iter().all(|old| old.from_memory.is_none()) {
            tracing::warn!(
                "the server cannot be compared: the baseline has none; give a report of a run with --server"
            );
        }
        let planned: Vec<_> = profile.workloads.iter().map(|workload| workload.load().to_string()).collect();
        for drive in drives {
            let gap = match self.counterpart(drive) {
                None => {
                    "neither it, by name or serial number, nor another of its model; give a report that has one"
                }
                Some(old) if old.measurements.iter().any(|then| planned.contains(&then.workload)) => continue,
                Some(_) => {
                    "none of this profile's workloads; give the report of a finished run of this profile"
                }
            };
            tracing::warn!("drive {} cannot be compared: the baseline has {gap}", drive.name);
        }
    }

    pub fn compare(&self, report: &Report) -> Comparison {
        let drives = report.drives.iter().filter_map(|drive| Some(self.counterpart(drive)?.changes(drive)));
        let shards = report
            .shards
            .iter()
            .filter_map(|shard| Some(self.shards.iter().find(|old| old.name == shard.name)?.changes(shard)));
        let changes = drives.chain(shards).flatten().filter(|change| change.before > 0.0).collect();
        Comparison { file: self.file.clone(), started: self.started.clone(), changes }
    }
}

impl OldDrive {
    fn changes(&self, drive: &DriveRecord) -> Vec<Change> {
        let firmware = [&self.identity, &drive.identity]
            .map(|known| or_dash(known.as_ref().map(|known| &known.firmware)));
        let was_unwritten = (self.blank_percent > Some(BLANK_PERCENT) && !drive.looks_unwritten())
            .then(|| "the drive was unwritten then".to_owned());
        let mut changes = Vec::new();
        for run in &drive.measurements {
            let Some(then) = self.measurements.iter().find(|then| then.workload == run.workload) else {
                continue;
            };
            let host_bound = run.host_bound.as_ref().map(|why| format!("the host was the limit: {why}"));
            let excuse = host_bound.or(was_unwritten.clone());
            let change = |unit, figures, own_excuse| Change {
                firmware: firmware.clone(),
                ..Change::new(&drive.name, &run.workload, unit, figures, excuse.clone().or(own_excuse))
            };
            let absence = (run.away_share >= NOTABLE_ABSENCE
                && run.ops_per_s >= then.ops_per_s * (1.0 - run.away_share - NOTABLE_ABSENCE))
                .then(|| describe_absence(run.away_share));
            changes.push(change(Unit::OpsPerS, (then.ops_per_s, run.ops_per_s), absence));
            if let Some((before, now)) = then.latency_us.p99.zip(run.latency_us.at(0.99)) {
                let was_away = (run.witnessed_latency_us.at(0.99) <= Some(before))
                    .then(|| "the worker was away for part of the time".to_owned());
                changes.push(change(Unit::Us, (before, now), was_away));
            }
        }
        changes
    }
}

impl OldShard {
    fn changes(&self, shard: &ShardRecord) -> Vec<Change> {
        let change = |name, then: &Option<OldStage>, now: &Option<Stage>| {
            let (then, now) = then.as_ref().zip(now.as_ref())?;
            let excuse = (now.client_busy_share >= SATURATED).then(|| "the client was the limit".to_owned());
            Some(Change::new(&shard.name, name, Unit::GibPerS, (then.gib_per_s, now.gib_per_s), excuse))
        };
        let from_memory = change("from memory", &self.from_memory, &shard.from_memory);
        from_memory.into_iter().chain(change("from drives", &self.from_drives, &shard.from_drives)).collect()
    }
}
