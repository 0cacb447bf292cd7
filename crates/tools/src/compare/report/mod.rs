//! The result of a comparison: summaries, ratios and limits, and the forms in which it is shown.

mod carry_over;
mod files;
mod findings;
mod html;
mod plots;
mod recommendation;
mod summary;
mod table;

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::Serialize;

use self::carry_over::CarryOver;
use self::recommendation::{Candidate, Recommendation};
use self::summary::{Ratio, Summary, is_same_but_for_depth, throughput_of};
use super::limit::{Deeper, Evidence};
use super::order;
use super::readings::{Metric, Readings};
use super::samples::{self, Samples, Series, Skipped};
use super::settings::Settings;
use super::statistics::Estimate;
use crate::bench::Workload;
use crate::system::machine::Machine;
use nvmerail_proto::stats::NodeStatus;

#[derive(Serialize)]
pub struct Method {
    pub machine: Machine,
    pub drives: Vec<String>,
    pub transport: String,
    pub client: Option<String>,
    pub pairs: usize,
    pub seconds_per_run: f64,
}

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    method: Method,
    /// Whether every round was run.
    complete: bool,
    /// The arms' names, round by round.
    order: Vec<Vec<String>>,
    arms: Vec<ArmResult>,
    skipped: Vec<Skipped>,
    comparisons: Vec<Ratio>,
    findings: Vec<String>,
    carry_over: Vec<CarryOver>,
    recommendation: Recommendation,
    notes: Vec<String>,
}

#[derive(Serialize)]
struct ArmResult {
    name: String,
    settings: Settings,
    /// What the node really ran on.
    setup: String,
    node: NodeStatus,
    /// The first operation and size, at the greatest depth.
    #[serde(flatten)]
    headline: Summary,
    runs: Vec<Measured>,
}

#[derive(Serialize)]
struct Measured {
    #[serde(flatten)]
    summary: Summary,
    /// Round by round.
    #[serde(serialize_with = "summary::each_readings")]
    samples: Vec<Readings>,
}

fn paired(a: &[Readings], b: &[Readings], metric: Metric) -> Option<Estimate> {
    let pairs = a.iter().zip(b).map(|(a, b)| a.get(metric).zip(b.get(metric)));
    Estimate::of(pairs.collect::<Option<Vec<_>>>()?)
}

fn compared(workload: &Workload) -> [Metric; 5] {
    [throughput_of(workload), Metric::P50, Metric::P99, Metric::Cpu, Metric::TotalCpu]
}

impl ArmResult {
    /// `None` if it has not finished a run.
    fn new(Series { arm, node, points }: &Series) -> Option<Self> {
        let mut runs: Vec<Measured> = Vec::new();
        for (point, samples) in points.iter().filter(|(point, _)| !point.is_probe) {
            let (workload, readings) = (point.workload, Readings::summary(samples));
            let is_deeper = |other: &Workload| {
                is_same_but_for_depth(other, &workload) && 2 * other.depth >= 3 * workload.depth
            };
            let deeper =
                points.iter().find(|(other, _)| is_deeper(&other.workload)).and_then(|(other, runs)| {
                    let gain = paired(samples, runs, Metric::OpsPerS)?;
                    Some(Deeper { depth: other.workload.depth, readings: Readings::summary(runs), gain })
                });
            let previous = runs.last().map(|run| &run.summary);
            let shallower = previous
                .filter(|run| is_same_but_for_depth(&run.workload, &workload))
                .map(|run| run.limit.kind);
            let (backend, verify) = (node.backend, node.verify);
            let evidence = Evidence { workload, backend, verify, readings: &readings, deeper, shallower };
            let summary = Summary { workload, keys: point.keys, limit: evidence.evaluate(), readings };
            runs.push(Measured { summary, samples: samples.clone() });
        }
        let first = runs.first()?.summary.workload;
        let headline =
            runs.iter().rfind(|run| is_same_but_for_depth(&run.summary.workload, &first))?.summary.clone();
        let (name, settings) = (arm.name.clone(), arm.settings.clone());
        Some(Self { name, settings, setup: samples::describe(node), node: node.clone(), headline, runs })
    }

    fn samples(&self) -> impl Iterator<Item = (Workload, &[Readings])> {
        self.runs.iter().map(|run| (run.summary.workload, &run.samples[..]))
    }

    fn as_candidate(&self) -> Candidate<'_> {
        let runs = self.samples().filter(|(workload, _)| workload.depth == self.headline.workload.depth);
        Candidate { name: &self.name, settings: &self.settings, runs: runs.collect() }
    }

    fn at(&self, workload: &Workload) -> Option<&Measured> {
        self.runs.iter().find(|run| run.summary.workload == *workload)
    }
}

impl Report {
    pub(super) fn new(method: Method, samples: &Samples, complete: bool) -> Self {
        let arms: Vec<_> = samples.series.iter().map_while(ArmResult::new).collect();
        let (mut comparisons, mut findings) = (Vec::new(), Vec::new());
        for (b, series) in arms.iter().zip(&samples.series) {
            for (&a, own) in series.arm.baselines.iter().cartesian_product(&b.runs) {
                let (a, workload) = (&arms[a], own.summary.workload);
                let Some(other) = a.at(&workload) else { continue };
                let ratio = |metric| {
                    let estimate = paired(&other.samples, &own.samples, metric)?;
                    Some(Ratio { a: a.name.clone(), b: b.name.clone(), workload, metric, estimate })
                };
                let ratios: Vec<_> = compared(&workload).into_iter().filter_map(ratio).collect();
                if workload.depth == b.headline.workload.depth {
                    findings.extend(findings::explain(&other.summary, &own.summary, &ratios));
                }
                comparisons.extend(ratios);
            }
        }
        let (skipped, notes) = (samples.skipped.clone(), samples.notes.clone());
        let carry_over = carry_over::find(
            &arms.iter().map(|arm| (&arm.name[..], arm.samples().collect())).collect::<Vec<_>>(),
        );
        let mut recommendation = match complete {
            true => Recommendation::of(&arms.iter().map(ArmResult::as_candidate).collect::<Vec<_>>()),
            false => Recommendation::none("The comparison was cut short, so it supports no change."),
        };
        if !carry_over.is_empty() {
            recommendation.reason += " The carry-over blurs these figures, and may hide a gain.";
        }
        let names =
            |round| order::of_round(arms.len(), round).into_iter().map(|place| arms[place].name.clone());
        let order = (0..method.pairs).map(|round| names(round).collect()).collect();
        Self {
            method,
            complete,
            order,
            arms,
            skipped,
            comparisons,
            findings,
            carry_over,
            recommendation,
            notes,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.arms.is_empty()
    }

    /// In the order in which they ran.
    fn workloads(&self) -> Vec<Workload> {
        self.arms.iter().take(1).flat_map(|arm| &arm.runs).map(|run| run.summary.workload).collect()
    }

    /// The arms that ran a workload.
    fn at(&self, workload: &Workload) -> Vec<(&str, &Summary)> {
        self.arms.iter().filter_map(|arm| Some((arm.name.as_str(), &arm.at(workload)?.summary))).collect()
    }

    /// Each reason, with the figures that it kept from being measured.
    fn unmeasured(&self) -> Vec<(String, &str)> {
        let mut labels: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        let runs = self.arms.iter().flat_map(|arm| &arm.runs);
        for (metric, reading) in runs.flat_map(|run| &run.summary.readings.0) {
            if let Err(reason) = reading {
                labels.entry(&reason.0).or_default().push(metric.label().trim());
            }
        }
        labels.into_iter().map(|(reason, labels)| (labels.iter().unique().join(", "), reason)).collect()
    }
}
