//! The power-cut check: write and flush until the power goes, and see afterwards that it all is there.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use itertools::Itertools;

use super::acknowledgements::{Header, Line, Log, LoggedDrive, LoggedRun};
use super::evaluate;
use super::profile::Order;
use super::report::{Cause, Check, DriveRecord, Report};
use super::scheduler::LoadScheduler;
use super::task::{Action, Task, Walk};
use super::testbed::Subject;
use crate::{ToolError, progress};
use nvmerail_proto::limits::PAGE;
use nvmerail_proto::text::{Size, count};
use nvmerail_sys::host::boot_id;
use nvmerail_sys::host::nvme::BlockDevice;

/// These two and the order are part of the log's meaning. A batch fits on the smallest drive.
const BLOCK: usize = 16 << 10;
const BATCH: u64 = 32;

fn walk(pages: u64) -> Walk {
    Walk::new(pages, BLOCK, Order::Scattered)
}

fn power_counters(drive: &DriveRecord) -> Option<[u64; 2]> {
    // One that claims never to have been switched on does not count.
    let smart = drive.before.smart.as_ref()?;
    (smart.power_cycles > 0).then_some([smart.power_cycles, smart.unsafe_shutdowns])
}

fn serial(drive: &DriveRecord) -> Option<(String, u32)> {
    drive.identity.as_ref().map(|known| (known.serial.clone(), known.namespace))
}

/// What stands in the report until the second step has run.
pub fn pending() -> Vec<Check> {
    vec![Check::skipped(
        "acknowledged_writes",
        "once the power is back, run the same command with `--power-cut verify`",
    )]
}

/// Returns once every drive has stopped answering, or after an interruption.
pub fn write(
    scheduler: &mut LoadScheduler<'_>,
    drives: &[DriveRecord],
    mut log: Log,
) -> Result<(), ToolError> {
    let run = fastrand::u64(..);
    let log_disk = log.device_number().map(|number| BlockDevice::new(number).number().unwrap_or(number));
    let logged_drive = |(drive, subject): (&DriveRecord, &Subject)| LoggedDrive {
        name: drive.name.clone(),
        serial: serial(drive),
        pages: subject.pages,
        power_counters: power_counters(drive),
        shares_a_disk_with_the_log: log_disk.is_some() && log_disk == subject.device_number,
    };
    let logged_drives: Vec<_> = drives.iter().zip(scheduler.testbed.subjects()).map(logged_drive).collect();
    log.append(&Line::PowerCutCheck(Header {
        run: run.to_string(),
        boot_id: boot_id(),
        drives: logged_drives.clone(),
    }))?;

    let (mut acknowledged, moved) = (vec![0; drives.len()], Arc::clone(&scheduler.controls.moved));
    // After an error nothing more is known about what a drive holds.
    let sound = |scheduler: &LoadScheduler<'_>| {
        scheduler
            .working_drives()
            .into_iter()
            .filter(|&drive| scheduler.faults[drive].errors == 0)
            .collect_vec()
    };
    let mut batch = |scheduler: &mut LoadScheduler<'_>, log: &mut Log| {
        let steps = |drive: usize| acknowledged[drive]..acknowledged[drive] + BATCH;
        let write = |drive: usize| {
            let task = Task::steps(Action::Write, walk(logged_drives[drive].pages), steps(drive), run);
            (drive, task.for_drive(drive))
        };
        scheduler.complete(sound(scheduler).into_iter().map(write))?;
        scheduler.complete(sound(scheduler).into_iter().map(|drive| (drive, Task::flush())))?;
        sound(scheduler).into_iter().for_each(|drive| acknowledged[drive] += BATCH);
        log.append(&Line::Acknowledged(acknowledged.clone()))
    };
    let remark = || (0, format!("{} written", Size(moved.load(Ordering::Relaxed))));
    let outcome = batch(scheduler, &mut log).and_then(|()| {
        progress::show_with_remark("writing: pull the power now", remark, || {
            while !sound(scheduler).is_empty() {
                batch(scheduler, &mut log)?;
            }
            Ok(())
        })
    });
    let closing = outcome.as_ref().err().map_or(Ok(()), |_| log.append(&Line::Stopped(sound(scheduler))));
    outcome.and(closing)
}

/// For each drive under test, its place in the log.
pub fn match_drives(logged: &LoggedRun, drives: &[DriveRecord]) -> Result<Vec<usize>, ToolError> {
    let logged_drives = &logged.header.drives;
    let place = |drive: &DriveRecord| {
        let alike = logged_drives.iter().enumerate().filter(|(_, old)| {
            old.serial == serial(drive) && old.pages == drive.capacity_bytes / PAGE as u64
        });
        // A serial number outlasts the reboot. A name may not, so it only breaks ties.
        let named = alike
            .clone()
            .find(|(_, old)| old.name.trim_start_matches("./") == drive.name.trim_start_matches("./"));
        named
            .or(alike.clone().next().filter(|_| alike.count() == 1 && drive.identity.is_some()))
            .map(|(place, _)| place)
    };
    let places: Option<Vec<_>> = drives.iter().map(place).collect();
    places.filter(|places| (0..logged_drives.len()).all(|place| places.contains(&place))).ok_or_else(|| {
        let name = |old: &LoggedDrive| {
            old.serial.as_ref().map_or(old.name.clone(), |(serial, _)| format!("serial:{serial}"))
        };
        let names = logged_drives.iter().map(name).join(" ");
        ToolError::Usage(format!("the log is about other drives; name exactly {names}"))
    })
}

pub fn verify(
    scheduler: &mut LoadScheduler<'_>,
    logged: &LoggedRun,
    places: &[usize],
    report: &mut Report,
) -> Result<(), ToolError> {
    let steps = |place: usize| {
        let (walk, last) = (walk(logged.header.drives[place].pages), logged.acknowledged[place]);
        (walk, last.saturating_sub(walk.blocks())..last)
    };
    let tasks = places.iter().map(|&place| {
        let (walk, steps) = steps(place);
        Task::steps(Action::CheckAfterCut, walk, steps, logged.run).for_drive(place)
    });
    let moved = Arc::clone(&scheduler.controls.moved);
    let blocks: u64 = places.iter().map(|&place| steps(place).1).map(|steps| steps.end - steps.start).sum();
    let measure = || {
        let read = moved.load(Ordering::Relaxed);
        (
            read / BLOCK as u64 * 1000 / blocks.max(1),
            format!("{} of {}", Size(read), Size(blocks * BLOCK as u64)),
        )
    };
    let tallies = progress::show_with_remark("verifying the acknowledged writes", measure, || {
        scheduler.complete(tasks.enumerate())
    });
    report.observe(scheduler);
    tallies?.into_iter().for_each(|tally| report.drives[tally.drive].audits.push(tally.audit));
    Ok(())
}

pub fn checks(logged: &LoggedRun, places: &[usize], report: &Report, boot_now: Option<&str>) -> Vec<Check> {
    let of_drive = |(drive, &place): (&DriveRecord, &usize)| {
        let old = &logged.header.drives[place];
        let has_rebooted =
            logged.header.boot_id.as_deref().zip(boot_now).is_some_and(|(then, now)| then != now);
        let cut = match old.power_counters.zip(power_counters(drive)) {
            _ if logged.stopped.contains(&place) => {
                Err("the writing was stopped while the drive still had power")
            }
            Some((then, now)) if then == now => Err("its SMART log counts no new power cycle"),
            Some(([_, then], [_, now])) if then == now => {
                Err("its SMART log counts no unsafe shutdown, so it was shut down in good order")
            }
            Some(_) => Ok("its SMART log counts a new unsafe shutdown"),
            None if has_rebooted => {
                Ok("the machine has rebooted; the drive does not count power cycles, so nothing shows how")
            }
            None => Err("the machine has not rebooted, and the drive does not count power cycles"),
        };
        let cut = cut.map_or_else(
            |why| Check::skipped("power_was_cut", why),
            |evidence| Check::passed("power_was_cut").with_detail(evidence),
        );
        let apart = match old.shares_a_disk_with_the_log {
            true => Check::skipped(
                "log_elsewhere",
                "the log was on the same disk, which may have lost the same moments of both",
            ),
            false => Check::passed("log_elsewhere"),
        };
        [acknowledged_writes(drive), evaluate::io_errors(drive), cut, apart]
            .map(|check| check.of_subject(&drive.name))
    };
    report.drives.iter().zip(places).flat_map(of_drive).collect()
}

fn acknowledged_writes(drive: &DriveRecord) -> Check {
    let Some(audit) = drive.audits.first() else { return Check::skipped("acknowledged_writes", drive.gap()) };
    if audit.pages == 0 {
        return Check::skipped("acknowledged_writes", "no acknowledged write could be read");
    }
    let well = || format!("all {} that it flushed are there", count(audit.pages, "page"));
    let detail =
        audit.example().map_or_else(well, |example| format!("it lost what it had flushed: {example}"));
    Check::at_most("acknowledged_writes", Ok(audit.wrong()), 0, Cause::LyingFlush).with_detail(detail)
}
