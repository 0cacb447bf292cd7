//! A drive against the limits of its profile.

use crate::NotMeasured;
use crate::qualify::measurement::{Measurement, describe_absence, samples_for};
use crate::qualify::profile::{Profile, SteadyState, Workload};
use crate::qualify::report::{BLANK_PERCENT, Bound, Cause, Check, DriveRecord, Unit};
use crate::qualify::steady::Track;
use nvmerail_proto::text::Quantity;

pub fn checks(profile: &Profile, drive: &DriveRecord) -> Vec<Check> {
    let steady = profile.steady_state.iter().flat_map(|rule| steady_state(rule, drive));
    let limits = profile.workloads.iter().flat_map(|workload| limits(workload, drive));
    [written(drive)].into_iter().chain(steady).chain(limits).collect()
}

/// An unwritten drive is a skip, since that is no defect.
fn written(drive: &DriveRecord) -> Check {
    let limit = (Bound::AtMost, BLANK_PERCENT, Unit::Percent);
    let check =
        Check::compare("written", drive.blank_percent.ok_or_else(|| drive.gap()), limit, Cause::LostWrite);
    match drive.looks_unwritten() {
        true => check.skip("the drive looks unwritten, and blank pages read faster than data does; unless this run wrote it, write it over, as the full profile does"),
        false => check.with_detail("the share of blank pages in a sample"),
    }
}

fn steady_state(rule: &SteadyState, drive: &DriveRecord) -> Vec<Check> {
    let check = |(place, load)| {
        let is_over = |track: &&Track| track.is_steady(rule) || track.ops_per_s.len() == rule.max_rounds;
        let track = drive.steady_state.get(place).filter(is_over);
        let Some((track, spread)) = track.and_then(|track| Some((track, track.spread(rule.window)?))) else {
            return Check::skipped("steady_state", drive.gap()).of_workload(load);
        };
        let (figure, limit) = match spread.range <= rule.max_range_percent && !track.is_steady(rule) {
            true => (spread.slope, rule.max_slope_percent),
            false => (spread.range, rule.max_range_percent),
        };
        let limit = (Bound::AtMost, limit, Unit::Percent);
        let check = Check::compare("steady_state", Ok(figure), limit, Cause::NeverSettles);
        let (window, rounds) = (rule.window, track.ops_per_s.len());
        let detail = format!(
            "over the last {window} of {rounds} rounds, the range is {:.1}% of the mean and the fitted line moves {:.1}%",
            spread.range, spread.slope
        );
        check.with_detail(detail).unless_host_bound(track.host_bound.as_ref()).of_workload(load)
    };
    rule.track.iter().enumerate().map(check).collect()
}

fn limits(workload: &Workload, drive: &DriveRecord) -> Vec<Check> {
    let run = drive.measured(workload.load()).ok_or_else(|| drive.gap());
    let at_least = |name, figure: fn(&Measurement) -> f64, limit: &Option<Quantity>, unit| {
        let limit = (Bound::AtLeast, limit.as_ref()?, unit);
        let check = Check::compare_to_written(name, run.clone().map(figure), limit, Cause::TooSlow);
        Some(check.unless_away(run.as_ref().map_or(0.0, |run| run.away_share)))
    };
    let iops = at_least("iops", |run| run.ops_per_s, &workload.min_iops, Unit::OpsPerS);
    let throughput = at_least("throughput", |run| run.gib_per_s, &workload.min_throughput, Unit::GibPerS);
    let latencies =
        workload.latency_limits().map(|(name, quantile, limit)| latency(name, run.clone(), quantile, limit));
    let host_bound = run.as_ref().ok().and_then(|run| run.host_bound.as_ref());
    let checks = iops.into_iter().chain(throughput).chain(latencies);
    checks.map(|check| check.unless_host_bound(host_bound).of_workload(workload.load())).collect()
}

fn latency(
    name: &'static str,
    run: Result<&Measurement, NotMeasured>,
    quantile: f64,
    written: &Quantity,
) -> Check {
    let limit = written.amount;
    let measured = run.clone().and_then(|run| {
        let (needs, has) = (samples_for(quantile), run.ops);
        let too_few = format!("it needs {needs} samples and has {has}; raise the workload's `time`");
        run.latency_us.at(quantile).ok_or(NotMeasured(too_few))
    });
    let run = run.ok();
    let is_spiky = run.and_then(|run| run.latency_us.at(0.5)).is_some_and(|median| median <= limit);
    let cause = if is_spiky { Cause::LatencySpikes } else { Cause::HighLatency };
    let check = Check::compare_to_written(name, measured, (Bound::AtMost, written, Unit::Us), cause);
    let excuse = run.and_then(|run| {
        let us = run.witnessed_latency_us.at(quantile)?;
        if us <= limit {
            let seen = check.show(us);
            Some(format!("the worker was away for part of the time, and saw the drive take only {seen}"))
        } else {
            run.crowding_explains(quantile, us - limit).then(|| describe_absence(run.away_share))
        }
    });
    check.unless_host_bound(excuse.as_ref())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::qualify::report::Status;
    use crate::qualify::tally::Tally;

    /// In 10 s, `slow` of 2,000 operations take `slow_ms` while the worker looks on. The limit is 1 ms.
    fn evaluate(quantile: f64, (slow, slow_ms): (u32, u64), away_ms: u64) -> Status {
        let (elapsed, away) = (Duration::from_secs(10), Duration::from_millis(away_ms));
        let mut tally = Tally { elapsed, away, ..Tally::new(0) };
        for number in 0..2000 {
            let time = if number < slow { Duration::from_millis(slow_ms) } else { Duration::from_micros(80) };
            tally.record(time, time);
        }
        let load = toml::from_str("size = '4KiB'\ndepth = 1").unwrap();
        let (_, limit) = nvmerail_proto::text::parse_time_with_unit("1ms", "us").unwrap();
        latency("latency", Ok(&Measurement::new(load, &tally, 1)), quantile, &limit).status
    }

    #[test]
    fn a_crowded_host_excuses_only_the_latency_that_it_can_have_caused() {
        assert_eq!(evaluate(1.0, (1, 16), 7000), Status::Skip);
        assert_eq!(evaluate(0.99, (100, 16), 200), Status::Skip);
        assert_eq!(evaluate(1.0, (1, 16), 50), Status::Fail, "the host was all but quiet");
        assert_eq!(evaluate(1.0, (1, 900), 200), Status::Fail, "it is longer than all absences together");
        assert_eq!(evaluate(0.5, (1500, 2), 2000), Status::Fail, "most operations met no absence");
    }
}
