//! A drive against the others of its model, and all drives at once against their sum.

use itertools::Itertools;

use crate::NotMeasured;
use crate::qualify::measurement::GIB;
use crate::qualify::profile::{Load, Profile};
use crate::qualify::report::{Bound, Cause, Check, DriveRecord, Group, Member, Report, Status, Unit};
use crate::qualify::scheduler::FULL_LINK;
use nvmerail_sys::host::ceiling::{Bottleneck, Source, bottlenecks};

fn are_siblings(a: &DriveRecord, b: &DriveRecord) -> bool {
    let model = |drive: &DriveRecord| {
        (drive.identity.as_ref().map(|known| known.model.clone()), drive.capacity_bytes)
    };
    a.hardware != b.hardware && model(a) == model(b)
}

pub fn siblings(profile: &Profile, drive: &DriveRecord, all: &[DriveRecord]) -> Vec<Check> {
    if !all.iter().any(|other| are_siblings(drive, other)) {
        let reason = "no other drive has its model and size, on hardware of its own";
        return Vec::from_iter((all.len() > 1).then(|| Check::not_applicable("siblings", reason)));
    }
    // An unwritten drive would set a pace that no written one can keep.
    let is_comparable = |other: &&DriveRecord| {
        are_siblings(drive, other) && (drive.looks_unwritten() || !other.looks_unwritten())
    };
    let check = |load: Load| {
        let Some(own) = drive.measured(load) else { return Check::skipped("siblings", drive.gap()) };
        let peers = all.iter().filter(is_comparable).filter_map(|other| Some((other, other.measured(load)?)));
        let Some((best, run)) = peers.max_by(|a, b| a.1.ops_per_s.total_cmp(&b.1.ops_per_s)) else {
            return Check::skipped("siblings", "no written sibling has been measured");
        };
        let limit = (Bound::AtLeast, profile.peers.min_percent_of_best_sibling, Unit::Percent);
        let share = if run.ops_per_s > own.ops_per_s { 100.0 * own.ops_per_s / run.ops_per_s } else { 100.0 };
        let detail = format!("{:.0} IOPS, and {} has {:.0}", own.ops_per_s, best.name, run.ops_per_s);
        Check::compare("siblings", Ok(share), limit, Cause::SlowSibling)
            .with_detail(detail)
            .unless_host_bound(own.host_bound.as_ref())
            .unless_away(own.away_share)
    };
    profile.workloads.iter().map(|workload| check(workload.load()).of_workload(workload.load())).collect()
}

pub fn groups(profile: &Profile, report: &Report) -> Vec<Check> {
    let drives = &report.drives;
    let shares_hardware = !drives.iter().map(|drive| &drive.hardware).all_unique();
    let check = |load: Load| match report.groups.iter().find(|group| group.load == load) {
        _ if shares_hardware => {
            Check::not_applicable("group", "some of them are parts of one disk, so they cannot add up")
        }
        Some(group) => group_check(group, drives, profile.peers.min_percent_of_sum),
        None => Check::skipped("group", "the run did not get this far, or a drive stopped working"),
    };
    let together = profile.workloads.iter().filter(|workload| workload.together && drives.len() > 1);
    together.map(|workload| check(workload.load()).of_workload(workload.load())).collect()
}

fn group_check(group: &Group, drives: &[DriveRecord], least: f64) -> Check {
    let share = (group.sum_gib_per_s > 0.0)
        .then(|| 100.0 * group.gib_per_s / group.sum_gib_per_s)
        .ok_or(NotMeasured::because("no drive moved anything alone"));
    let [together, sum] = [group.gib_per_s, group.sum_gib_per_s].map(|rate| Unit::GibPerS.show(rate));
    let check =
        Check::compare("group", share, (Bound::AtLeast, least, Unit::Percent), Cause::GroupFallsShort);
    let detail = format!("{together} together, and {sum} one by one");
    let source = |member: &Member| {
        let drive = &drives[member.drive];
        // The link must also carry the headers of what the drive moved alone.
        let bytes_per_s = drive.measured(group.load).map(|alone| alone.bytes_per_s() / FULL_LINK);
        Source { bytes_per_s, ..Source::drive(&drive.name, drive.after.pcie.as_ref()) }
    };
    let sources = group.members.iter().map(source).collect_vec();
    let is_full = |found: &Bottleneck| {
        let is_below = |member: &&Member| found.names.contains(&Source::drive(&member.name, None).name);
        let below = group.members.iter().filter(is_below);
        below.map(|member| member.measurement.gib_per_s).sum::<f64>() * GIB
            >= FULL_LINK * found.link.speed.bytes_per_s()
    };
    match bottlenecks(&sources).into_iter().find(is_full).filter(|_| check.status == Status::Fail) {
        Some(found) => {
            let (names, link) = (found.names.join(", "), found.link);
            let detail = format!(
                "{detail}; {names} fill the uplink of {} ({}), which they share",
                link.device, link.speed
            );
            Check { cause: Some(Cause::SharedUplink), ..check.with_detail(detail) }
        }
        None => check
            .with_detail(detail)
            .unless_host_bound(group.members.iter().find_map(|member| member.measurement.host_bound.as_ref()))
            .unless_away(
                group.members.iter().map(|member| member.measurement.away_share).fold(0.0, f64::max),
            ),
    }
}
