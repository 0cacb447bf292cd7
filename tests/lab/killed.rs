//! A machine that dies under load. `scripts/lab-tests` runs each test in two boots on the same drives.

use std::fs;
use std::path::Path;

use common::fixture::MIB;
use common::ledger::Ledger;
use common::program::{Running, Server, nvmerail, run, wait_for};
use common::qualification::{causes, check};
use nvmerail::client::Options;
use nvmerail::config::Backend;

use crate::guest::{DRIVES, assert_in_guest, bind, format, run_on, site_on};

const LOG: &str = "/run/kept/ledger";
const KILLED: &str = "/run/kept/killed";
const WRITES: usize = 400;

fn keeps_acknowledged_writes(backend: Backend) {
    bind(backend);
    let (site, ledger) = (site_on(&DRIVES, 2, ""), Ledger::new(64, MIB));
    if !Path::new(KILLED).exists() {
        format(&site);
        die_under_load(&Server::start(site.folder.path()), ledger.logging_to(Path::new(LOG)));
    }
    let server = Server::start(site.folder.path());
    assert!(!server.status.degraded && server.status.drives().all(|drive| drive.keys > 0));
    let doubts = ledger.resumed_from(Path::new(LOG)).verify(&mut server.client(Options::new()));
    assert!(doubts > 0, "no write was in flight when the guest died");
    server.stop();
    assert_eq!(run_on(&site, "check").succeeded().json()["verdict"], "ok");
}

fn die_under_load(server: &Server, mut ledger: Ledger) -> ! {
    let mut acknowledged = 0;
    ledger.write(&mut server.client(Options::new()), |error| {
        assert!(error.is_none(), "{error:?}");
        acknowledged += 1;
        if acknowledged == WRITES {
            die();
        }
        acknowledged < WRITES
    });
    panic!("the load ended too early");
}

fn die() -> ! {
    assert_in_guest();
    fs::write(KILLED, "").and_then(|()| fs::write("/proc/sysrq-trigger", "b")).unwrap();
    panic!("the guest outlived its reset");
}

#[test]
fn the_power_cut_check_clears_an_honest_drive_and_convicts_one_whose_flush_lies() {
    let qualify = |step: &str| {
        let words = format!("qualify --json serial:HONEST serial:LIAR --log {LOG} --power-cut {step}");
        nvmerail(Path::new("/tmp"), &words.split(' ').collect::<Vec<_>>())
    };
    if !Path::new(KILLED).exists() {
        let mut writer = Running::spawn(&mut qualify("write --destroy HONEST --destroy LIAR"));
        writer.wait_for_log("pull the power now");
        wait_for("20 flushes", || (fs::read_to_string(LOG).unwrap().lines().count() > 20).then_some(()));
        die();
    }
    let report = run(&mut qualify("verify")).failed(1, &["the verdict is fail"]).json();
    assert_eq!(causes(&report), [("serial:LIAR", "lying_flush")]);
    for name in ["acknowledged_writes", "power_was_cut", "log_elsewhere"] {
        assert_eq!(check(&report, "serial:HONEST", name)["status"], "pass", "{report:#}");
    }
}

#[test]
fn uring_keeps_acknowledged_writes_when_the_machine_dies() {
    keeps_acknowledged_writes(Backend::Uring);
}

#[test]
fn spdk_keeps_acknowledged_writes_when_the_machine_dies() {
    keeps_acknowledged_writes(Backend::Spdk);
}
