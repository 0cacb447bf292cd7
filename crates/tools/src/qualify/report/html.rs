//! The report as one page for a vendor: the verdict, and then the evidence.

use maud::{Markup, html};

use super::tables::Table;
use super::{DriveRecord, Report, word};
use crate::qualify::measurement::{Measurement, QUANTILES};
use crate::qualify::profile::Load;
use crate::qualify::report::tables;
use crate::report::page::{self, chart, legend};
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
        (table(&tables::inventory(report), "words"))
        (table(&tables::ports(report), "words"))
        (convergence(report))
        (throughput(report))
        (tails(report))
        (section("Network and whole path", table(&tables::shards(report), "words")))
        (section("Against the baseline", table(&tables::baseline(report), "words")))
        (section("SMART changes", html! { div.pair { @for drive in &report.drives { (smart(drive)) } } }))
        h2 { "All checks" }
        @for (subject, checks) in tables::by_subject(report) { h3 { (subject) } (table(&tables::checks(checks.iter()), "words checks")) }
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
    let mut kinds: Vec<(String, usize)> = Vec::new();
    for drive in &report.drives {
        let kind = drive
            .identity
            .as_ref()
            .map_or(drive.name.clone(), |known| format!("{}, firmware {}", known.model, known.firmware));
        match kinds.iter_mut().find(|(known, _)| *known == kind) {
            Some((_, count)) => *count += 1,
            None => kinds.push((kind, 1)),
        }
    }
    let drives =
        kinds.into_iter().map(|(kind, count)| if count > 1 { format!("{count} × {kind}") } else { kind });
    drives.chain(report.server.clone()).collect::<Vec<_>>().join("; ")
}

/// One with no table or chart in it is left out.
fn section(title: &str, body: Markup) -> Markup {
    html! { @if body.0.contains("<table") || body.0.contains("<svg") { h2 { (title) } (body) } }
}

fn table(rows: &Table, class: &str) -> Markup {
    html! { @if rows.len() > 1 { div.scroll { table class=(class) {
        tr { @for name in &rows[0] { th { (name) } } }
        @for row in &rows[1..] {
            tr data-status=[class.contains("checks").then_some(&row[0])] { @for cell in row { td { (one_line(cell)) } } }
        }
    } } } }
}

fn drive_legend(report: &Report) -> Markup {
    html! { @if report.drives.len() > 1 { (legend(report.drives.iter().map(|drive| drive.name.as_str()))) } }
}

/// Small blocks are counted, and large ones weighed.
fn rate_unit(load: Load) -> (&'static str, fn(&Measurement) -> f64) {
    if load.size < BLOCK {
        ("thousand IOPS", |run| run.ops_per_s / 1000.0)
    } else {
        ("MiB/s", |run| run.gib_per_s * 1024.0)
    }
}

fn convergence(report: &Report) -> Markup {
    let longest = report
        .drives
        .iter()
        .map(|drive| &drive.steady_state)
        .max_by_key(|tracks| tracks.first().map(|track| track.ops_per_s.len()));
    let charts = longest.into_iter().flatten().enumerate().map(|(place, track)| {
        let rounds: Vec<_> = (1..=track.ops_per_s.len()).map(|round| round.to_string()).collect();
        let curve = |drive: &DriveRecord| {
            drive
                .steady_state
                .iter()
                .skip(place)
                .take(1)
                .flat_map(|own| own.ops_per_s.iter().copied().map(Some))
                .collect()
        };
        chart(
            &track.workload,
            lines(("round", &rounds), &report.drives.iter().map(curve).collect::<Vec<_>>(), "IOPS", false),
        )
    });
    section("Convergence", html! { (drive_legend(report)) div.pair { @for chart in charts { (chart) } } })
}

/// Those that some drive has been measured with, in order.
fn loads(report: &Report) -> Vec<Load> {
    let most = report.drives.iter().max_by_key(|drive| drive.measurements.len());
    most.iter().flat_map(|drive| &drive.measurements).map(|run| run.load).collect()
}

fn throughput(report: &Report) -> Markup {
    fn alike(drive: &DriveRecord, load: Load) -> impl Iterator<Item = &Measurement> {
        drive
            .measurements
            .iter()
            .chain(&drive.sweeps)
            .filter(move |run| Load { depth: load.depth, ..run.load } == load)
    }
    let (mut charts, mut drawn) = (Vec::new(), Vec::new());
    for load in loads(report) {
        let depths = std::collections::BTreeSet::from_iter(
            report.drives.iter().flat_map(|drive| alike(drive, load)).map(|run| run.load.depth),
        );
        if depths.len() > 1 && !drawn.contains(&load.kind()) {
            let ((unit, rate), ticks) =
                (rate_unit(load), depths.iter().map(usize::to_string).collect::<Vec<_>>());
            let curve = |drive| {
                depths
                    .iter()
                    .map(|&depth| alike(drive, load).find(|run| run.load.depth == depth).map(rate))
                    .collect()
            };
            charts.push(chart(
                &load.kind(),
                lines(("depth", &ticks), &report.drives.iter().map(curve).collect::<Vec<_>>(), unit, false),
            ));
            drawn.push(load.kind());
        }
    }
    section(
        "Throughput against depth",
        html! {
            @if !charts.is_empty() { (drive_legend(report)) div.pair { @for chart in charts { (chart) } } }
            @for drive in report.drives.iter().filter(|drive| !drive.measurements.is_empty()) {
                h3 { (drive.name) } (table(&tables::measurements(&drive.measurements), ""))
            }
            @if !report.groups.is_empty() { h3 { "All drives at once" } (table(&tables::groups(report), "")) }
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
        (table(&tables::smart(drive), ""))
        (table(&tables::error_log(drive), ""))
    } } }
}
