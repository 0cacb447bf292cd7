//! The real worker, store and client, against simulated drives, network and clock.
//!
//! One seed gives one trace. Every reply is checked against the model in `history`, and every error
//! against the faults that were injected. Each test runs its fixed seeds, and a tenth as many that follow
//! from the commit. `docs/faults.md` gives the commands.

mod capacity;
mod cluster;
mod deallocation;
mod device;
mod history;
mod isolation;
mod machine;
mod medium;
mod network;
mod pipelines;
mod redis_transport;
mod remount;
mod run;
mod scenario;
mod scrub;
mod sparse;
mod threads;
mod transport;
mod upgrade;
mod workload;

use std::io::Write;
use std::ops::Range;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use self::run::{Simulator, Tally};
use self::scenario::Scenario;
use crate::config::{DeallocateConfig, ScrubPace};
use nvmerail_proto::config::WhenFull;
use nvmerail_proto::limits::BLOCK;

const SEEDS: &str = "NVMERAIL_SEEDS";
const USUAL_SEEDS: Range<u64> = 0..2000;

/// Each of these must happen, or the simulation proves less than it claims.
const EXPECTED: [&str; 33] = [
    "crashes during a checkpoint",
    "crashes during recovery",
    "power cuts with unflushed writes",
    "laps of a journal",
    "full drives",
    "full indexes",
    "full queues",
    "scattered values with no header",
    "torn writes",
    "lost writes",
    "misdirected writes",
    "flipped bits",
    "read errors",
    "short reads",
    "reads that only claim success",
    "write errors",
    "metadata write errors",
    "flush errors",
    "frozen drives",
    "pulled drives",
    "cut connections",
    "stalled clients",
    "garbled payloads",
    "damage that was caught",
    "I/O errors that were reported",
    "unavailable keys",
    "writes in doubt",
    "writes that waited through a recovery",
    "timeouts",
    "late deliveries",
    "crashes after late writes",
    "crashes while buffers were spilled",
    "indexes at the memory budget",
];

/// `N` is that one seed, and `A..B` those from `A` up to but not including `B`.
fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var(SEEDS).ok()?;
    let number =
        |text: &str| text.trim().parse::<u64>().unwrap_or_else(|_| panic!("{SEEDS} takes N or A..B"));
    Some(
        text.split_once("..").map_or_else(|| number(&text)..number(&text) + 1, |(a, b)| number(a)..number(b)),
    )
}

/// So that every commit tries seeds that none has tried before. `None` outside a git checkout.
fn seeds_of_the_commit(count: u64) -> Option<Range<u64>> {
    let said = Command::new("git").args(["rev-parse", "HEAD"]).output().ok()?.stdout;
    let first = u64::from_str_radix(str::from_utf8(said.get(..12)?).ok()?, 16).ok()?;
    Some(first..first + count)
}

/// Names the seed if its run panics, and ends the other threads' runs.
struct ReportSeedOnPanic<'a>(u64, &'a AtomicU64);

impl Drop for ReportSeedOnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("seed {0} failed; run it alone with {SEEDS}={0}", self.0);
            self.1.store(u64::MAX / 2, Ordering::Relaxed);
        }
    }
}

#[test]
fn no_seed_shows_an_expired_key_or_expires_one_early() {
    let expected = [
        "crashes after keys expired",
        "wall clocks that were set",
        "full indexes",
        "crashes during a checkpoint",
    ];
    run_seeds(0..500, &expected, |drawn| Scenario { has_expiry: true, asks_if_present: true, ..drawn });
}

#[test]
fn a_key_may_expire_in_the_last_step_before_the_clock_is_set_back() {
    let with_expiry = |drawn| Scenario { has_expiry: true, asks_if_present: true, ..drawn };
    let (_, tally) = Simulator::new().run_altered(62_851_318_281_280, with_expiry);
    assert!(tally.contains_key("wall clocks that were set"), "pin another seed: {tally:?}");
}

#[test]
fn no_seed_loses_or_misreports_anything() {
    run_seeds(USUAL_SEEDS, &EXPECTED, |drawn| drawn);
}

#[test]
fn no_seed_makes_a_cache_refuse_a_write_or_return_a_wrong_byte() {
    let expected = [
        "crashes after evictions",
        "crashes while writes waited for evictions",
        "power cuts with unflushed writes",
    ];
    run_seeds(0..500, &expected, as_a_cache);
}

/// Enough keys and bytes to fill the drives, and drives too quick to try a waiting write's patience.
fn as_a_cache(drawn: Scenario) -> Scenario {
    let key_lengths = drawn.key_lengths.iter().copied().cycle().take(24).collect();
    let sizes = drawn.sizes.iter().copied().chain([3 * BLOCK]).collect();
    Scenario {
        when_full: WhenFull::Evict,
        asks_if_present: true,
        key_lengths,
        sizes,
        tail: drawn.tail.min(60),
        ..drawn
    }
}

#[test]
fn no_seed_lets_a_deallocation_touch_a_value() {
    let expected = [
        "deallocations",
        "failed deallocations",
        "crashes after writes waited for a deallocation",
        "crashes after evictions",
    ];
    run_seeds(0..500, &expected, |drawn| {
        let deallocate = DeallocateConfig { rate: if drawn.users == 1 { 1 << 20 } else { 1 << 30 } };
        let drawn = Scenario { deallocate, ..drawn };
        if drawn.crashes.is_multiple_of(3) { as_a_cache(drawn) } else { drawn }
    });
}

#[test]
fn no_seed_lets_a_scrub_with_many_reads_in_flight_leak_or_hold_anything_up() {
    run_seeds(0..200, &["reads of damage", "frozen drives", "full drives"], |drawn| {
        let scrub = ScrubPace { rate: 1, pass_time: Some(Duration::from_millis(5)), ..drawn.scrub };
        Scenario { scrub, ..drawn }
    });
}

#[test]
fn no_seed_lets_a_write_that_needs_a_value_pass_without_one() {
    run_seeds(0..100, &["answered operations"], |drawn| Scenario { asks_if_present: true, ..drawn });
}

#[test]
fn no_seed_loses_a_write_to_a_drive_that_comes_back() {
    let expected = [
        "remounts",
        "remounts that waited for stuck I/O",
        "remounts of pulled drives",
        "remounts that failed",
    ];
    run_seeds(0..300, &expected, |drawn| {
        let drawn = Scenario {
            remounts: true,
            has_outages: true,
            // Shorter than most freezes, and longer than any other delay.
            io_timeout: drawn.step_time * 100,
            tail: 20,
            crashes: 1 + drawn.crashes / 4,
            life: 3 * drawn.life,
            ..drawn
        };
        if drawn.users == 1 { as_a_cache(drawn) } else { drawn }
    });
}

#[test]
fn no_seed_flushes_a_drive_that_has_no_volatile_cache_or_loses_a_write_by_that() {
    run_seeds(0..200, &["crashes during a checkpoint"], |drawn| Scenario {
        has_volatile_cache: false,
        ..drawn
    });
}

fn run_seeds(usual: Range<u64>, expected: &[&str], alter: fn(Scenario) -> Scenario) {
    run_seeds_with(usual, expected, Simulator::new, |simulator, seed| simulator.run_altered(seed, alter).1);
}

/// Each thread makes one simulator, and runs its seeds on that.
fn run_seeds_with<S>(
    usual: Range<u64>,
    expected: &[&str],
    make: fn() -> S,
    run: impl Fn(&mut S, u64) -> Tally + Sync,
) {
    let seeds = chosen_seeds().unwrap_or(usual.clone());
    let total = tally_of(seeds.clone(), make, &run);
    println!("seeds {seeds:?}: {total:#?}");
    let missing: Vec<_> = expected.iter().filter(|what| !total.contains_key(*what)).collect();
    assert!(missing.is_empty() || seeds.end - seeds.start < usual.end, "never happened: {missing:?}");
    if seeds == usual {
        let more = seeds_of_the_commit(usual.end / 10);
        let which =
            more.as_ref().map_or("none, since git finds no commit".to_owned(), |more| format!("{more:?}"));
        // Past the test harness, which hides what a passing test prints.
        writeln!(std::io::stderr(), "seeds of this commit: {which}").unwrap();
        more.into_iter().for_each(|more| drop(tally_of(more, make, &run)));
    }
}

fn tally_of<S>(seeds: Range<u64>, make: fn() -> S, run: impl Fn(&mut S, u64) -> Tally + Sync) -> Tally {
    let (next, total) = (AtomicU64::new(seeds.start), parking_lot::Mutex::new(Tally::new()));
    let work = || {
        let mut simulator = make();
        while let Some(seed) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|seed| seeds.contains(seed))
        {
            let _report = ReportSeedOnPanic(seed, &next);
            let tally = run(&mut simulator, seed);
            tally.into_iter().for_each(|(what, count)| *total.lock().entry(what).or_default() += count);
        }
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(work)));
    total.into_inner()
}

#[test]
fn a_write_that_waits_for_a_connection_through_a_recovery_may_still_happen() {
    let (_, tally) = Simulator::new().run(76);
    assert!(tally.contains_key("writes that waited through a recovery"), "pin another seed: {tally:?}");
}

/// The usual arenas are too small for a connection's share and a drive's to bind by turns.
#[test]
fn requests_finish_where_the_shares_of_connections_and_drives_meet() {
    let mut simulator = Simulator::new();
    for seed in 0..48 {
        let (_, tally) = simulator.run_altered(seed, |drawn| Scenario {
            workers: 1,
            layouts: vec![scenario::layout(4000, 12, 64); 2],
            spare_slabs: 3 + usize::try_from(seed % 12).unwrap(),
            sizes: vec![1 << 20, 2 << 20],
            users: drawn.users.max(2),
            user_depth: scenario::MAX_DEPTH,
            crashes: 0,
            life: 600,
            ..drawn
        });
        assert!(tally["answered operations"] > 0);
    }
}

#[test]
fn one_seed_gives_one_trace_whatever_ran_before_it() {
    let mut simulator = Simulator::new();
    let forwards: Vec<_> = (0..40).map(|seed| simulator.run(seed)).collect();
    assert!((0..40).rev().map(|seed| simulator.run(seed)).eq(forwards.iter().rev().cloned()));
    assert_ne!(forwards[0].0, forwards[1].0);
}
