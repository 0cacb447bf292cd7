//! The two steps of the power-cut check, with the cut between them.

use std::fs;
use std::sync::atomic::Ordering;

use super::drive::{Fault, PAGES, POWER_CYCLES, UNSAFE_SHUTDOWNS};
use super::*;

struct Check {
    simulator: Simulator,
    run: Run,
}

impl Check {
    /// Each drive loses its power after its own number of flushes.
    fn write(flushes: &[u64], prepare: impl FnOnce(&mut Simulator)) -> Self {
        let mut simulator = Simulator::new(flushes.len());
        flushes
            .iter()
            .enumerate()
            .for_each(|(drive, &count)| simulator.drive(drive).flushes_until_the_cut = Some(count));
        prepare(&mut simulator);
        let mut run = Run::new(&simulator, "");
        run.qualification.mode = Mode::WriteUntilCut(run.folder.path().join("log"));
        assert_incomplete(&run.try_on(&mut simulator).unwrap(), "--power-cut verify");
        run.qualification.mode = Mode::VerifyAfterCut(run.folder.path().join("log"));
        Self { simulator, run }
    }

    fn verify(&mut self) -> Result<Report, ToolError> {
        self.simulator.drives.iter().for_each(|drive| drive.lock().restore_power());
        self.simulator.interrupted.store(false, Ordering::Relaxed);
        self.run.try_on(&mut self.simulator)
    }
}

#[test]
fn honest_drives_pass_in_their_first_lap_and_in_a_later_one() {
    let report = Check::write(&[3, 30], |_| ()).verify().unwrap();
    assert_eq!(report.verdict, Verdict::Pass, "{report}");
    assert_eq!(
        report.drives.iter().map(|drive| drive.audits[0].pages).collect::<Vec<_>>(),
        [3 * 32 * 4, PAGES]
    );
}

#[test]
fn a_flush_that_lies() {
    for (flushes, evidence) in [(3, "is blank"), (30, "holds an earlier write")] {
        let mut check =
            Check::write(&[flushes, flushes], |simulator| simulator.drive(1).fault = Fault::LiesAboutFlushes);
        assert_fails(&check.verify().unwrap(), "serial:S1", Cause::LyingFlush, evidence);
    }
}

#[test]
fn without_a_cut_there_is_no_pass() {
    let mut stopped = Check::write(&[1000], |simulator| {
        let flag = simulator.interrupted.clone();
        simulator.meddle = Box::new(move |_, round| flag.store(round == 9, Ordering::Relaxed));
    });
    assert_incomplete(&stopped.verify().unwrap(), "stopped while the drive still had power");
    let mut uncounted = Check::write(&[3], |_| ());
    uncounted.simulator.drive(0).smart[POWER_CYCLES] -= 1;
    uncounted.simulator.drive(0).smart[UNSAFE_SHUTDOWNS] -= 1;
    assert_incomplete(&uncounted.verify().unwrap(), "counts no new power cycle");
    uncounted.simulator.drive(0).smart[UNSAFE_SHUTDOWNS] -= 1;
    assert_incomplete(&uncounted.verify().unwrap(), "shut down in good order");
}

#[test]
fn a_log_that_lags_or_is_torn_still_serves_and_a_foreign_or_damaged_one_is_refused() {
    let mut check = Check::write(&[30], |_| ());
    let (path, whole) = (check.run.folder.path().join("log"), check.run.file("log"));
    let lines: Vec<_> = whole.lines().collect();
    fs::write(&path, format!("{}\n{{\"acknowledged\":[9", lines[..12].join("\n"))).unwrap();
    assert_eq!(check.verify().unwrap().verdict, Verdict::Pass);
    for (text, said) in [
        (whole.replacen("\n{", "\n?", 1), "damaged before its last line"),
        (whole.replace("[\"S0\",1]", "[\"S9\",1]"), "name exactly serial:S9"),
        (String::new(), "does not start as one"),
    ] {
        fs::write(&path, text).unwrap();
        assert!(check.verify().err().unwrap().to_string().contains(said), "{said}");
    }
}
