//! The settings that a comparison speaks for.
//!
//! An arm is out once another is surely faster, or as fast and surely cheaper. A setting is recommended
//! only if it was varied and all arms that remain agree on it, so noise never changes a config.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;
use serde_json::{Value, json};

use super::summary::interval;
use crate::bench::Workload;
use crate::compare::readings::{Metric, Readings};
use crate::compare::settings::{Setting, Settings};
use crate::compare::statistics::{Estimate, Verdict, mean};
use nvmerail_proto::config::{Backend, Switch, Verify};

/// A smaller gain is not worth a change.
const WORTHWHILE: f64 = 1.03;

pub struct Candidate<'a> {
    pub name: &'a str,
    pub settings: &'a Settings,
    /// Each operation and size at the greatest depth, with its readings round by round.
    pub runs: Vec<(Workload, &'a [Readings])>,
}

#[derive(Default, Serialize)]
pub struct Recommendation {
    /// By their keys in the config. With none, the config can stay as it is.
    settings: BTreeMap<&'static str, Value>,
    /// Those that no other arm beat.
    arms: Vec<String>,
    pub reason: String,
}

impl Candidate<'_> {
    /// For each round, the geometric mean over the workloads.
    fn figures(&self, metric: Metric) -> Vec<f64> {
        let of_round = |round: usize| {
            let logs = self.runs.iter().map(|(_, samples)| Some(samples.get(round)?.get(metric)?.ln()));
            logs.collect::<Option<Vec<_>>>().filter(|logs| !logs.is_empty()).map(|logs| mean(&logs).exp())
        };
        (0..).map_while(of_round).collect()
    }

    fn over(&self, other: &Self, metric: Metric) -> Option<Estimate> {
        Estimate::of(other.figures(metric).into_iter().zip(self.figures(metric)))
    }

    fn beats(&self, other: &Self, metric: Metric) -> bool {
        let gain =
            if metric == Metric::OpsPerS { self.over(other, metric) } else { other.over(self, metric) };
        gain.is_some_and(|gain| gain.verdict == Verdict::Higher && gain.ratio >= WORTHWHILE)
    }

    fn keeps_up_with_a_rate(&self) -> bool {
        self.runs.iter().all(|(workload, samples)| {
            let ops = Readings::summary(samples).get(Metric::OpsPerS);
            workload.rate.is_some() && ops.is_some_and(|ops| workload.is_met_by(ops))
        })
    }

    fn setting<T: std::str::FromStr>(&self, setting: Setting) -> Option<T> {
        self.settings.0.get(&setting)?.parse().ok()
    }
}

/// Those that no other beats.
fn unbeaten<'a, 'b>(
    arms: &[&'a Candidate<'b>],
    beats: impl Fn(&Candidate<'b>, &Candidate<'b>) -> bool,
) -> Vec<&'a Candidate<'b>> {
    arms.iter().copied().filter(|arm| !arms.iter().any(|other| beats(other, arm))).collect()
}

impl Recommendation {
    pub fn none(reason: &str) -> Self {
        Self { reason: reason.to_owned(), ..Self::default() }
    }

    pub fn of(all: &[Candidate<'_>]) -> Self {
        let checks_less = |arm: &Candidate<'_>| {
            arm.setting(Setting::Verify).is_some_and(|mode: Verify| mode != Verify::Crc)
        };
        let arms: Vec<_> = all.iter().filter(|arm| !checks_less(arm)).collect();
        let mut recommendation = match arms.len() {
            0 | 1 => Self::none("There is no choice between arms that check every byte."),
            _ => Self::among(&arms),
        };
        if arms.len() < all.len() {
            recommendation.reason +=
                " `verify` other than \"crc\" gives up a check, so it is never recommended.";
        }
        recommendation
    }

    fn among(arms: &[&Candidate<'_>]) -> Self {
        let is_paced = arms.iter().all(|arm| arm.keeps_up_with_a_rate());
        let (lead, what) =
            if is_paced { (Metric::P99, "p99 latency") } else { (Metric::OpsPerS, "throughput") };
        let fastest = unbeaten(arms, |a, b| a.beats(b, lead));
        // Busy CPU leaves out the kernel's threads, which SQPOLL moves work to.
        let best = unbeaten(&fastest, |a, b| a.beats(b, Metric::Cpu) && !b.beats(a, Metric::TotalCpu));
        let names: Vec<_> = best.iter().map(|arm| arm.name.to_owned()).collect();
        let loser = arms.iter().find(|arm| !names.iter().any(|name| name == arm.name));
        let (Some(winner), Some(loser)) = (best.first(), loser) else {
            let reason = format!(
                "No arm is surely better in {what} or in CPU time. Raise --pairs or --time to find a smaller difference."
            );
            return Self { arms: names, ..Self::none(&reason) };
        };
        let ratios = [(lead, what), (Metric::Cpu, "busy CPU per operation")].into_iter().filter_map(
            |(metric, what)| Some(format!("{} the {what}", interval(&winner.over(loser, metric)?))),
        );
        let mut reason =
            format!("{} has {} of {}.", winner.name, ratios.collect::<Vec<_>>().join(" and "), loser.name);
        if names.len() > 1 {
            reason +=
                &format!(" It ties with {}, so only what they share is recommended.", names[1..].join(", "));
        }
        let backend = winner.setting(Setting::Backend).filter(|_| best.len() == 1);
        let is_recommended = |&(&setting, value): &(&Setting, &String)| {
            let is_shared_by =
                |arms: &[&Candidate<'_>]| arms.iter().all(|arm| arm.settings.0.get(&setting) == Some(value));
            let has_no_effect =
                setting.needs_a_ring() && backend.is_some_and(|backend: Backend| !backend.has_a_ring());
            // A polled passthrough command to a drive that hangs can crash the kernel.
            let is_unsafe = setting == Setting::Iopoll
                && best.iter().any(|arm| arm.setting(Setting::Backend) == Some(Backend::Passthru));
            is_shared_by(&best) && !is_shared_by(arms) && !has_no_effect && !is_unsafe
        };
        let settings = winner.settings.0.iter().filter(is_recommended);
        Self {
            settings: settings.map(|(setting, value)| (setting.key(), as_in_a_config(value))).collect(),
            arms: names,
            reason,
        }
    }

    pub fn headline(&self) -> &'static str {
        if self.settings.is_empty() {
            "Recommended: keep the config as it is."
        } else {
            "Recommended settings:"
        }
    }

    /// As TOML.
    pub fn lines(&self) -> Vec<String> {
        let line = |(&key, value): (&&str, &Value)| {
            let place = if key == Setting::Workers.key() { "    # in each [[shard]]" } else { "" };
            format!("{key} = {value}{place}")
        };
        self.settings.iter().map(line).collect()
    }
}

fn as_in_a_config(value: &str) -> Value {
    match (value.parse(), value.parse::<u64>()) {
        (Ok(switch @ (Switch::On | Switch::Off)), _) => json!(switch == Switch::On),
        (_, Ok(number)) => json!(number),
        _ => json!(value),
    }
}

impl fmt::Display for Recommendation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n{}", self.reason, self.headline())?;
        self.lines().iter().try_for_each(|line| writeln!(f, "  {line}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::Mix;
    use crate::compare::settings::Variation;
    use nvmerail_node::config::Config;

    /// Each arm is its settings, its throughput or with a rate its p99, and its CPU time.
    fn recommend(rate: Option<f64>, arms: &[(&str, f64, f64)]) -> Vec<String> {
        let workload = Workload { op: Mix::Get, size_bytes: 4096, depth: 8, rate };
        let measure = |(place, &(name, lead, cpu)): (usize, &(&str, f64, f64))| {
            let variations = name.split(' ').map(|text| text.parse::<Variation>().unwrap());
            let settings = Settings(variations.map(|one| (one.setting, one.values[0].clone())).collect());
            let run = |round: usize| {
                let noise = 1.0 + 0.02 * ((round + place) % 3) as f64;
                let figures =
                    [(Metric::OpsPerS, rate.unwrap_or(lead)), (Metric::P99, lead), (Metric::Cpu, cpu)];
                figures.into_iter().map(|(metric, figure)| (metric, figure * noise)).collect()
            };
            (settings, (0..6).map(run).collect::<Vec<Readings>>())
        };
        let measured: Vec<_> = arms.iter().enumerate().map(measure).collect();
        let candidates = arms.iter().zip(&measured).map(|(&(name, ..), (settings, samples))| Candidate {
            name,
            settings,
            runs: vec![(workload, &samples[..])],
        });
        let lines = Recommendation::of(&candidates.collect::<Vec<_>>()).lines();
        let (shard, top): (Vec<_>, Vec<_>) =
            lines.iter().cloned().partition(|line| line.contains("[[shard]]"));
        Config::parse(&format!("{}\n[[shard]]\ndrives = ['d']\n{}", top.join("\n"), shard.join("\n")), "n")
            .unwrap();
        lines
    }

    #[test]
    fn the_fastest_arm_wins_and_among_equals_the_cheapest() {
        assert_eq!(
            recommend(None, &[("pages=4k", 1.0, 5.0), ("pages=2m", 3.0, 9.0)]),
            ["memory.pages = \"2m\""]
        );
        assert_eq!(
            recommend(None, &[("workers=1", 1.0, 5.0), ("workers=2", 2.0, 5.0), ("workers=4", 2.0, 8.0)]),
            ["workers = 2    # in each [[shard]]"]
        );
        let p99 = [("iopoll=off", 90.0, 5.0), ("iopoll=on", 40.0, 9.0)];
        assert_eq!(recommend(Some(100.0), &p99), ["uring.iopoll = true"]);
    }

    #[test]
    fn only_what_was_varied_and_surely_matters_is_recommended() {
        assert_eq!(recommend(None, &[("pages=4k", 1.0, 5.0), ("pages=2m", 1.01, 5.0)]), [""; 0]);
        assert_eq!(
            recommend(None, &[("pages=4k", 1.0, 5.0), ("pages=4KB", 2.0, 5.0)]),
            [""; 0],
            "an A/A control"
        );
        let ladder = [
            ("iopoll=off fixed_buffers=off pages=4k", 1.0, 9.0),
            ("iopoll=off fixed_buffers=on pages=4k", 2.0, 5.0),
            ("iopoll=off fixed_buffers=on pages=thp", 2.0, 5.0),
        ];
        assert_eq!(recommend(None, &ladder), ["uring.fixed_buffers = true"]);
        let top = [("backend=uring iopoll=off", 1.0, 5.0), ("backend=spdk iopoll=on", 2.0, 5.0)];
        assert_eq!(recommend(None, &top), ["backend = \"spdk\""]);
    }

    #[test]
    fn speed_that_costs_safety_is_not_recommended() {
        assert_eq!(recommend(None, &[("verify=crc", 1.0, 9.0), ("verify=off", 2.0, 5.0)]), [""; 0]);
        let polled = [("backend=uring iopoll=off", 1.0, 5.0), ("backend=passthru iopoll=on", 2.0, 5.0)];
        assert_eq!(recommend(None, &polled), ["backend = \"passthru\""]);
    }
}
