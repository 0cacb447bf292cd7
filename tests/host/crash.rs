//! Killing the real program under a write load.

use common::fixture::{MIB, Site, scaffold};
use common::ledger::Ledger;
use common::program::Server;
use nvmerail::client::Options;
use rustix::process::Signal;

#[test]
fn after_kill_9_every_acknowledged_put_and_delete_holds() {
    let site = Site::new(&scaffold().drive_size(64 << 20));
    let (mut ledger, mut doubts) = (Ledger::new(64, 3 * MIB), 0);
    for round in 0..12 {
        let server = Server::start(site.folder.path());
        let mut client = server.client(Options::new());
        doubts += ledger.verify(&mut client);
        let mut left = 20 + 97 * round;
        ledger.write(&mut client, |error| {
            assert!(error.is_none(), "{error:?}");
            left -= 1;
            if left == 0 {
                server.process.signal(Signal::KILL);
            }
            left > 0
        });
    }
    let server = Server::start(site.folder.path());
    ledger.verify(&mut server.client(Options::new()));
    assert!(doubts > 0, "no kill caught a write in flight");
    assert!(server.status.drives().all(|drive| drive.checkpoints > 0));
}
