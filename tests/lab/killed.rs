//! A machine that dies under load. `scripts/lab-tests` runs each test in two boots on the same drives.

use std::fs;
use std::path::Path;

use nvmerail::client::Options;
use nvmerail::config::Backend;

use crate::common::fixture::MIB;
use crate::common::ledger::Ledger;
use crate::common::program::Server;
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
            assert_in_guest();
            fs::write(KILLED, "").and_then(|()| fs::write("/proc/sysrq-trigger", "b")).unwrap();
        }
        acknowledged < WRITES
    });
    panic!("the guest outlived its reset");
}

#[test]
fn uring_keeps_acknowledged_writes_when_the_machine_dies() {
    keeps_acknowledged_writes(Backend::Uring);
}

#[test]
fn spdk_keeps_acknowledged_writes_when_the_machine_dies() {
    keeps_acknowledged_writes(Backend::Spdk);
}
