//! The report as one page for a vendor: the verdict, and then the evidence.

use std::collections::BTreeSet;

use itertools::Itertools;
use maud::{Markup, html};

use super::{DriveRecord, Report, tables, word};
use crate::qualify::measurement::{Measurement, QUANTILES};
use crate::qualify::profile::Load;
use crate::report::page::{self, chart, legend, table};
use crate::report::plots::lines;
use nvmerail_proto::limits::BLOCK;
use nvmerail_proto::text::one_line;

pub fn page(report: &Report) -> Markup {
    let verdict = word(report.verdict);
    let body = html! {
        section class={ "verdict " (verdict) } {
            h1 { "Qualification: " (verdict.to_uppercase()) }
            p { (subjects(report)) ". " (report.summary()) "." }
            @if !report.reasons.is_empty() { ul { @for reason in &report.reasons { li { (one_line(reason)) } } } }
            @if !report.next_steps.is_empty() {
                p { "Nothing failed. To get a verdict:" }
                ol { @for step in &report.next_steps { li { (one_line(step)) } } }
            }
        }
        h2 { "Inventory" }
        (page::facts(tables::preamble(report)))
        (table(&tables::inventory(report), Some("words")))
        (table(&tables::ports(report), Some("words")))
        (convergence(report))
        (throughput(report))
        (tails(report))
        (section("Network and whole path", table(&tables::shards(report), Some("words"))))
        (section("Against the baseline", table(&tables::baseline(report), Some("words"))))
        (section("SMART changes", html! { div.pair { @for drive in &report.drives { (smart(drive)) } } }))
        h2 { "All checks" }
        @for (subject, checks) in tables::by_subject(report) { h3 { (subject) } (table(&tables::checks(checks), Some("words checks"))) }
        h2 { "Method" }
        p { code { (one_line(&report.command_line)) } }
        @if let Some(text) = &report.profile_text {
            p { "The procedure is modelled on SNIA's performance test specification, and claims no conformance to it. A percentile with fewer than ten samples beyond it is left out. A result that the host limited fails no drive." }
            details { summary { "The profile" } pre { (text) } }
        }
    };
    page::document(&format!("Qualification: {verdict}"), &body)
}

fn subjects(report: &Report) -> String {
    let kind = |drive: &DriveRecord| match &drive.identity {
        Some(known) => format!("{}, firmware {}", known.model, known.firmware),
        None => drive.name.clone(),
    };
    let counts = report.drives.iter().map(kind).counts();
    let kinds = report.drives.iter().map(kind).unique();
    let drives =
        kinds.map(|kind| if counts[&kind] > 1 { format!("{} × {kind}", counts[&kind]) } else { kind });
    drives.chain(report.server.clone()).join("; ")
}

/// One with no table or chart in it is left out.
fn section(title: &str, body: Markup) -> Markup {
    html! { @if body.0.contains("<table") || body.0.contains("<svg") { h2 { (title) } (body) } }
}

fn drive_legend(report: &Report) -> Markup {
    html! { @if report.drives.len() > 1 { (legend(report.drives.iter().map(|drive| drive.name.as_str()))) } }
}

/// IOPS for small blocks, and bandwidth for large ones.
fn rate_unit(load: Load) -> (&'static str, fn(&Measurement) -> f64) {
    if load.size < BLOCK {
        ("thousand IOPS", |run| run.ops_per_s / 1000.0)
    } else {
        ("MiB/s", |run| run.gib_per_s * 1024.0)
    }
}

fn convergence(report: &Report) -> Markup {
    let tracks = report.drives.iter().map(|drive| &drive.steady_state);
    let longest = tracks.max_by_key(|tracks| tracks.first().map(|track| track.ops_per_s.len()));
    let charts = longest.into_iter().flatten().enumerate().map(|(place, track)| {
        let rounds: Vec<_> = (1..=track.ops_per_s.len()).map(|round| round.to_string()).collect();
        let curve = |drive: &DriveRecord| match drive.steady_state.get(place) {
            Some(own) => own.ops_per_s.iter().copied().map(Some).collect(),
            None => Vec::new(),
        };
        let curves: Vec<_> = report.drives.iter().map(curve).collect();
        chart(&track.workload, lines(("round", &rounds), &curves, "IOPS", false))
    });
    section("Convergence", html! { (drive_legend(report)) div.pair { @for chart in charts { (chart) } } })
}

/// Those that some drive has been measured with, in order.
fn loads(report: &Report) -> Vec<Load> {
    let most = report.drives.iter().max_by_key(|drive| drive.measurements.len());
    most.iter().flat_map(|drive| &drive.measurements).map(|run| run.load).collect()
}

fn throughput(report: &Report) -> Markup {
    let chart_of = |load: Load| {
        let is_alike = |run: &&Measurement| Load { depth: load.depth, ..run.load } == load;
        let runs = report.drives.iter().flat_map(DriveRecord::runs).filter(is_alike);
        let depths = BTreeSet::from_iter(runs.map(|run| run.load.depth));
        let (unit, rate) = rate_unit(load);
        let curve = |drive: &DriveRecord| {
            let at = |&depth: &usize| drive.runs().find(|run| run.load == Load { depth, ..load }).map(rate);
            depths.iter().map(at).collect()
        };
        let ticks = depths.iter().map(usize::to_string).collect_vec();
        let curves = report.drives.iter().map(curve).collect_vec();
        (depths.len() > 1).then(|| chart(&load.kind(), lines(("depth", &ticks), &curves, unit, false)))
    };
    let charts = loads(report).into_iter().unique_by(Load::kind).filter_map(chart_of).collect_vec();
    section(
        "Throughput against depth",
        html! {
            @if !charts.is_empty() { (drive_legend(report)) div.pair { @for chart in charts { (chart) } } }
            @for drive in report.drives.iter().filter(|drive| !drive.measurements.is_empty()) {
                h3 { (drive.name) } (table(&tables::measurements(&drive.measurements), None))
            }
            @if !report.groups.is_empty() { h3 { "All drives at once" } (table(&tables::groups(report), None)) }
        },
    )
}

fn tails(report: &Report) -> Markup {
    let ticks = QUANTILES.map(|(name, _)| name.to_owned());
    let charts = loads(report).into_iter().filter_map(|load| {
        let curve =
            |drive: &DriveRecord| drive.measured(load).map_or_else(Vec::new, |run| run.latency_us.0.to_vec());
        let curves: Vec<_> = report.drives.iter().map(curve).collect();
        let has_points = curves.iter().flatten().any(Option::is_some);
        has_points.then(|| {
            chart(&load.to_string(), lines(("percentile", &ticks), &curves, "µs, logarithmic", true))
        })
    });
    section("Latency tails", html! { (drive_legend(report)) div.pair { @for chart in charts { (chart) } } })
}

fn smart(drive: &DriveRecord) -> Markup {
    html! { @if drive.before.smart.is_some() { div {
        h3 { (drive.name) }
        (table(&tables::smart(drive), None))
        (table(&tables::error_log(drive), None))
    } } }
}
