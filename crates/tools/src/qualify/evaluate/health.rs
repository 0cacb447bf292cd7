//! A drive's SMART log and its PCIe link, before and after.

use crate::NotMeasured;
use crate::qualify::profile::Health;
use crate::qualify::report::{Bound, Cause, Check, DriveRecord, Unit};
use nvmerail_device::admin::Smart;
use nvmerail_sys::host::pci::{Errors, Link, PciePath};

pub fn checks(limits: &Health, drive: &DriveRecord) -> Vec<Check> {
    let (before, after) = (drive.before.pcie.as_ref(), drive.after.pcie.as_ref());
    let mut checks = vec![
        link(before, drive.downtrained.as_ref()),
        pcie_errors(before, after, limits.max_correctable_pcie_errors),
    ];
    let why = || drive.after.unread.clone().or(drive.before.unread.clone()).unwrap_or_default();
    match drive.before.smart.as_ref().zip(drive.after.smart.as_ref()) {
        Some((before, after)) => checks.extend(smart(limits, before, after, drive.hottest_celsius)),
        None => checks.push(Check::skipped("smart", why())),
    }
    checks
}

pub fn link(route: Option<&PciePath>, downtrained: Option<&Link>) -> Check {
    let Some(own) = downtrained.or(route.and_then(|route| route.links.first())) else {
        return Check::skipped(
            "link",
            if route.is_some() { "it does not report the speed of a PCIe link" } else { "it is not on PCIe" },
        );
    };
    let Link { device, speed, capability, device_can, .. } = own;
    let mut detail = format!("the link of {device} is at {speed}, and both ends can do {capability}");
    if own.is_held_back_by_its_slot() {
        detail += &format!("; in another slot it could do {device_can}");
    }
    let share = 100.0 * own.speed.bytes_per_s() / own.capability.bytes_per_s();
    Check::compare("link", Ok(share), (Bound::AtLeast, 100.0, Unit::Percent), Cause::DowntrainedLink)
        .with_detail(detail)
}

pub fn pcie_errors(before: Option<&PciePath>, after: Option<&PciePath>, most: u32) -> Check {
    let Some((before, after)) =
        before.and_then(|route| route.errors).zip(after.and_then(|route| route.errors))
    else {
        return Check::skipped("pcie_errors", "the kernel has no AER counters for it");
    };
    let risen = |kind: fn(Errors) -> u64| kind(after).saturating_sub(kind(before));
    let (correctable, uncorrectable) =
        (risen(|errors| errors.correctable), risen(|errors| errors.uncorrectable));
    let (count, limit) = if uncorrectable > 0 { (uncorrectable, 0) } else { (correctable, most) };
    let detail = format!("{correctable} correctable and {uncorrectable} uncorrectable during the run");
    Check::at_most("pcie_errors", Ok(count), limit, Cause::PcieErrors).with_detail(detail)
}

fn smart(limits: &Health, before: &Smart, after: &Smart, hottest: Option<f64>) -> [Check; 5] {
    let either =
        Smart { critical_warning: before.critical_warning | after.critical_warning, ..Smart::default() };
    let risen = |field: fn(&Smart) -> u64| Ok(field(after).saturating_sub(field(before)));
    let warmest = (Bound::AtMost, limits.max_celsius, Unit::Celsius);
    let spare = (Bound::AtLeast, limits.min_spare_percent.into(), Unit::Percent);
    let hottest = hottest.ok_or(NotMeasured::because("it reports no temperature"));
    [
        Check::at_most("smart_warning", Ok(either.critical_warning), 0, Cause::SmartWarning)
            .with_detail(either.warnings().join("; ")),
        Check::at_most("smart_media_errors", risen(|smart| smart.media_errors), 0, Cause::MediaError)
            .with_detail(format!("new ones; it had {} before", before.media_errors)),
        Check::compare("smart_temperature", hottest, warmest, Cause::Heat)
            .with_detail("the highest after any step"),
        Check::compare("smart_spare", Ok(after.available_spare_percent as f64), spare, Cause::LowSpare),
        Check::at_most("smart_throttling", risen(Smart::heat_events), limits.max_throttlings, Cause::Heat)
            .with_detail("new thermal throttlings, and minutes above its warning temperature"),
    ]
}
