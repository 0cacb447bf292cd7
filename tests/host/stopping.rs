//! SIGTERM.

use std::time::{Duration, Instant};

use common::fixture::{MIB, Site, scaffold};
use common::ledger::Ledger;
use common::program::{Server, wait_for};
use nvmerail::client::{ErrorKind, Operation, Options};
use rustix::process::Signal;

#[test]
fn sigterm_finishes_what_it_accepted_and_a_stalled_client_cannot_hold_it_for_ten_seconds() {
    let site = Site::new(&scaffold().drive_size(96 << 20));
    let server = Server::start(site.folder.path());
    let (mut stalled, mut writer) = (server.client(Options::new().worker(0)), server.client(Options::new()));
    writer.put("large", &vec![1; 32 * MIB]).unwrap();
    let buffer = stalled.buffers(1, 32 * MIB).unwrap().remove(0);
    stalled.submit(Operation::get(b"large", buffer));
    stalled.flush();
    wait_for("the GET", || {
        writer.status().unwrap().workers().any(|worker| worker.activity.gets > 0).then_some(())
    });

    let (mut ledger, mut left, mut signalled) = (Ledger::new(32, MIB / 4), 100, None);
    ledger.write(&mut writer, |error| {
        left -= 1;
        if left == 0 {
            server.process.signal(Signal::TERM);
            signalled = Some(Instant::now());
        }
        assert!(error.is_none_or(|error| error.kind() == ErrorKind::Unavailable), "{error:?}");
        error.is_none()
    });
    server.process.finish().succeeded();
    assert!(signalled.unwrap().elapsed() < Duration::from_secs(10));
    assert_eq!(ledger.verify(&mut site.start().1), 0, "a write was left in doubt");
}
