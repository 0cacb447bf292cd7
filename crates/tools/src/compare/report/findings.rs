//! How two arms differ, in a few sentences.

use super::summary::{Ratio, Summary, figure, interval, throughput_of};
use crate::compare::limit::Kind;
use crate::compare::readings::Metric;
use crate::compare::statistics::Verdict;
use crate::report::word;

/// The counts that can explain a difference in CPU time, each with the least change worth a word.
const CAUSES: [(Metric, f64); 6] = [
    (Metric::PagesPinned, 0.5),
    (Metric::Syscalls, 0.5),
    (Metric::BlockRequests, 0.2),
    (Metric::PageFaults, 0.5),
    (Metric::DtlbMisses, 1.0),
    (Metric::IowqThreads, 0.9),
];

/// `ratios` are those of `b` over `a`.
pub fn explain(a: &Summary, b: &Summary, ratios: &[Ratio]) -> Option<String> {
    let of = |metric| ratios.iter().find(|ratio| ratio.metric == metric);
    let verdict = |what: &str, Ratio { estimate, .. }: &Ratio| {
        format!("{what} {}, {}", interval(estimate), word(estimate.verdict))
    };
    let is_paced = [a, b].iter().all(|arm| {
        arm.workload.rate.is_some()
            && arm.readings.get(Metric::OpsPerS).is_some_and(|ops| arm.workload.is_met_by(ops))
    });
    let (lead, cpu) =
        (of(if is_paced { Metric::P99 } else { throughput_of(&a.workload) })?, of(Metric::Cpu)?);
    let what = if is_paced { "p99" } else { "throughput" };
    let mut said = vec![format!("{} against {}, {}: {}", lead.b, lead.a, lead.workload, verdict(what, lead))];
    for (name, arm) in [(&lead.a, a), (&lead.b, b)] {
        if let (Some(rate), Some(ops)) = (arm.workload.rate, arm.readings.get(Metric::OpsPerS))
            && !arm.workload.is_met_by(ops)
        {
            let share = 100.0 * ops / rate;
            said.push(format!(
                "Arm {name} made {share:.0}% of the rate, so its latency is backlog; lower --rate"
            ));
        }
    }
    let is_tie = lead.estimate.verdict == Verdict::Inconclusive;
    match (a.limit.kind, b.limit.kind) {
        (shared @ (Kind::Drive | Kind::Network), other) if shared == other && is_tie => {
            said.push(format!(
                "The {} limits both, so they tie, and CPU cost is what can differ",
                shared.label()
            ));
        }
        (Kind::Unknown, _) | (_, Kind::Unknown) => {}
        (from, to) if from == to => said.push(format!("The limit of both: {}", from.label())),
        (from, to) => said.push(format!("The limit moves from {} to {}", from.label(), to.label())),
    }
    said.push(verdict("Busy CPU per operation", cpu));

    let change = |metric| Some((metric, a.readings.get(metric)?, b.readings.get(metric)?));
    let words = |(metric, from, to): (Metric, f64, f64)| {
        format!("{} from {} to {}", metric.label().trim(), figure(from), figure(to))
    };
    let direction = cpu.estimate.ratio - 1.0;
    let stages = Metric::stages()
        .into_iter()
        .filter_map(change)
        .filter(|_| cpu.estimate.verdict != Verdict::Inconclusive);
    let stage = stages.max_by(|x, y| ((x.2 - x.1) * direction).total_cmp(&((y.2 - y.1) * direction)));
    let causes = CAUSES.into_iter().filter_map(|(metric, least)| {
        change(metric).filter(|(_, from, to)| (to - from).abs() >= least.max(0.25 * from.max(*to)))
    });
    let changes: Vec<_> =
        stage.map(|stage| words(stage) + " µs").into_iter().chain(causes.map(words)).collect();
    said.extend((!changes.is_empty()).then(|| format!("What changed most: {}", changes.join("; "))));
    Some(said.join(". ") + ".")
}
