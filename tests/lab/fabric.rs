//! Keeping the connection to an NVMe-oF target alive.

use std::time::{Duration, Instant};

use common::fixture::{MIB, states};
use common::ledger::Ledger;
use common::program::{Server, wait_for};
use nvmerail::client::{DriveState, Options};
use rustix::process::Signal;

use crate::guest::{format, shell, site_on};
use crate::target::Target;

const KEEP_ALIVE: Duration = Duration::from_secs(3);

fn expiries() -> usize {
    shell("dmesg").matches(&format!("keep-alive timer ({} seconds) expired", KEEP_ALIVE.as_secs())).count()
}

#[test]
fn an_spdk_fabric_drive_stays_up_when_idle_and_when_saturated() {
    let _target = Target::on_files();
    let site = site_on(&Target::DRIVES, 1, &format!("io_timeout = \"{}s\"", KEEP_ALIVE.as_secs()));
    format(&site);
    let (server, before) = (Server::start(site.folder.path()), expiries());
    std::thread::sleep(3 * KEEP_ALIVE);
    let (mut client, mut ledger) = (server.client(Options::new()), Ledger::new(24, MIB));
    assert_eq!(states(&mut client), [DriveState::Ok; 2]);

    let began = Instant::now();
    ledger.write(&mut client, |error| {
        assert!(error.is_none(), "{error:?}");
        began.elapsed() < 3 * KEEP_ALIVE
    });
    ledger.verify(&mut client);
    assert_eq!((states(&mut client), expiries()), (vec![DriveState::Ok; 2], before));

    // The control: this target does drop a host that falls silent, and the node notices.
    server.process.signal(Signal::STOP);
    wait_for("the target to drop the node", || (expiries() > before).then_some(()));
    server.process.signal(Signal::CONT);
    wait_for("the drives to fail", || (states(&mut client) == [DriveState::Failed; 2]).then_some(()));
    server.stop();
}
