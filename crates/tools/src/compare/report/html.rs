//! The report as one page.

use maud::{Markup, PreEscaped, html};

use super::summary::{interval, is_same_but_for_depth, throughput_of};
use super::{Report, plots};
use crate::bench::Workload;
use crate::compare::readings::Metric;
use crate::report::page::{chart, document, facts, legend, table};
use crate::report::plots::lines;
use crate::report::word;
use nvmerail_proto::limits::BLOCK;
use nvmerail_proto::text::Size;

pub fn page(report: &Report) -> Markup {
    let body = html! {
        h1 { "nvmerail compare" }
        @if !report.complete { p.warning { "This comparison was cut short. It shows the runs that finished." } }
        @for effect in &report.carry_over { p.warning { (effect) } }
        section.verdict.pass {
            p { b { (report.recommendation.headline()) } }
            @if let lines @ [_, ..] = &report.recommendation.lines()[..] { pre { (lines.join("\n")) } }
            p { (report.recommendation.reason) }
        }
        ul.findings { @for finding in &report.findings { li { (finding) } } }
        (facts(report.preamble()))
        @for sweep in report.workloads().chunk_by(is_same_but_for_depth) { (section(report, sweep)) }
    };
    document("nvmerail compare", &body)
}

/// One operation on one size, at each depth.
fn section(report: &Report, sweep: &[Workload]) -> Markup {
    let (first, throughput) = (&sweep[0], throughput_of(&sweep[0]));
    let plotted = if first.size_bytes < BLOCK { Metric::OpsPerS } else { throughput };
    let depths: Vec<_> = sweep.iter().map(|workload| workload.depth.to_string()).collect();
    let curves = |metric: Metric, logarithmic| {
        let curve = |arm: &super::ArmResult| {
            sweep.iter().map(|workload| arm.at(workload)?.summary.readings.get(metric)).collect()
        };
        let series: Vec<_> = report.arms.iter().map(curve).collect();
        lines(("depth", &depths), &series, metric.label(), logarithmic)
    };
    html! {
        h2 { (word(first.op).to_uppercase()) " of " (Size::of(first.size_bytes)) small { (report.working_set(first)) } }
        (legend(report.arms.iter().map(|arm| arm.name.as_str())))
        div.pair {
            (chart("Throughput against depth", curves(plotted, false)))
            (chart("p99 latency against depth, on a logarithmic scale", curves(Metric::P99, true)))
        }
        (ratios(report, sweep, throughput, "Throughput"))
        (ratios(report, sweep, Metric::P99, "p99 latency"))
        (ratios(report, sweep, Metric::Cpu, "Busy CPU per operation"))
        (breakdown(report, sweep))
        @for (place, workload) in sweep.iter().rev().enumerate() {
            details open[place == 0] { summary { "All figures: " (workload) } (figures(report, workload)) }
        }
    }
}

fn ratios(report: &Report, sweep: &[Workload], metric: Metric, title: &str) -> Markup {
    let ratios =
        report.comparisons.iter().filter(|ratio| ratio.metric == metric && sweep.contains(&ratio.workload));
    let label = |ratio: &super::Ratio| {
        format!("{} over {}, depth {}: {}", ratio.b, ratio.a, ratio.workload.depth, interval(&ratio.estimate))
    };
    let estimates: Vec<_> = ratios.map(|ratio| (label(ratio), ratio.estimate)).collect();
    let caption = format!("{title}: ratios with their 95% intervals; grey is inconclusive");
    html! { @if !estimates.is_empty() { (chart(&caption, plots::intervals(&estimates, "ratio"))) } }
}

fn breakdown(report: &Report, sweep: &[Workload]) -> Markup {
    let summaries = sweep.iter().flat_map(|workload| report.at(workload));
    let bars = summaries.filter_map(|(name, summary)| {
        let parts =
            Metric::stages().into_iter().map(|stage| summary.readings.get(stage)).collect::<Option<_>>()?;
        Some((format!("{name}, depth {}", summary.workload.depth), parts))
    });
    html! {
        figure {
            figcaption { "Where the workers' busy CPU goes" }
            (legend(Metric::stages().map(|stage| stage.label().trim())))
            (PreEscaped(plots::stacks(&bars.collect::<Vec<_>>(), "µs per operation")))
        }
    }
}

fn figures(report: &Report, workload: &Workload) -> Markup {
    html! {
        (table(&report.figures(workload), None))
        ul { @for (name, summary) in report.at(workload) {
            li { b { (name) } ": " (summary.limit.kind.label()) ": " (summary.limit.reason) }
        } }
    }
}
