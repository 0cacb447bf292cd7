//! Clients that are killed must leave nothing behind in the node.

use std::fs;

use nvmerail::client::{Client, Options};
use rustix::process::Signal;

use crate::fixture::{MIB, Site, connect};
use crate::ledger::Ledger;
use crate::program::{Running, Server, nvmerail, wait_for};
use crate::raw::Raw;

/// What a node with two workers holds.
#[derive(Debug, PartialEq)]
struct Census {
    connections: u64,
    free_bytes: u64,
    descriptors: usize,
    in_the_kernel: String,
}

fn total(client: &mut Client, count: impl Fn(&nvmerail::client::Activity) -> u64) -> u64 {
    client.status().unwrap().workers().map(|worker| count(&worker.activity)).sum()
}

/// How many uploads of a MiB a worker's arena takes before one has to wait.
fn arena_capacity(site: &Site, tcp: &str, worker: u16) -> usize {
    // A status report needs arena memory too, so it must come from the other worker.
    let mut observer = connect(tcp, &site.config, Options::new().worker(1 - worker));
    let mut waits = || total(&mut observer, |did| did.memory_waits + did.connection_waits + did.drive_waits);
    let (before, mut holders) = (waits(), Vec::new());
    loop {
        let raw = Raw::stalled(tcp, worker);
        let verdict = || if raw.has_bytes() { Some(true) } else { (waits() > before).then_some(false) };
        if !wait_for("a pull or a wait", verdict) {
            return holders.len();
        }
        assert_eq!(raw.frame().unwrap().kind, crate::raw::kind::PULL);
        holders.push(raw);
    }
}

/// Starts the program as a client of `url`.
pub fn client_process(site: &Site, url: &str, arguments: &[&str]) -> Running {
    let mut command = nvmerail(site.folder.path(), arguments);
    Running::spawn(command.args(["--server", url, "--token-file", "token"]))
}

/// Kills clients of the server's first address. Its last is TCP, and its token is that of [`Raw`].
pub fn check(
    site: &Site,
    server: &Server,
    cycles: u64,
    die_in_handshake: impl Fn(),
    in_the_kernel: impl Fn() -> String,
) {
    let tcp = server.status.shards[0].listen.last().unwrap().to_string();
    let mut observer = connect(&tcp, &site.config, Options::new());
    let census = |observer: &mut Client| Census {
        connections: total(observer, |did| did.connections),
        free_bytes: observer.status().unwrap().drives().map(|drive| drive.free_bytes).sum(),
        descriptors: fs::read_dir(format!("/proc/{}/fd", server.process.id())).unwrap().count(),
        in_the_kernel: in_the_kernel(),
    };
    let before = census(&mut observer);
    let settle = |observer: &mut Client| {
        let mut last = None;
        wait_for("the node to hold what it did at the start", || {
            // A killed client's write may still be on its way to the journal.
            let keys: Vec<_> = observer.list("").map(|entry| entry.unwrap().key).collect();
            keys.iter().for_each(|key| _ = observer.delete(key).unwrap());
            let now = census(observer);
            if now != before && last.as_ref() != Some(&now) {
                eprintln!("{now:?}, and at the start {before:?}");
            }
            (*last.insert(now) == before).then_some(())
        });
    };
    let rooms =
        |observer: &mut Client| [0, 1].map(|worker| (arena_capacity(site, &tcp, worker), settle(observer)).0);
    let capacities_before = rooms(&mut observer);
    assert!(capacities_before.iter().all(|&capacity| capacity > 1), "{capacities_before:?}");

    let (mut bystander, mut ledger) = (server.client(Options::new()), Ledger::new(24, MIB / 16));
    for cycle in 0..cycles {
        let (op, size) = (["put", "mixed"][usize::from(cycle % 2 == 1)], ["1MiB", "100KiB", "2MiB"]);
        let size = size[usize::try_from(cycle % 3).unwrap()];
        let load = ["bench", "--op", op, "--size", size, "--depth", "8", "--keys", "2", "--time", "100s"];
        let enough = total(&mut observer, |did| did.gets + did.puts) + 12 + cycle;
        let victim = client_process(site, &server.url(), &load);
        wait_for("its load", || (total(&mut observer, |did| did.gets + did.puts) >= enough).then_some(()));
        let mut victim = Some(victim);
        ledger.write(&mut bystander, |error| {
            assert!(error.is_none(), "{error:?}");
            victim.take().is_some_and(|victim| {
                victim.signal(Signal::KILL);
                assert_eq!(victim.finish().status, None, "it ended before it was killed");
                true
            })
        });
    }
    die_in_handshake();
    assert_eq!(ledger.verify(&mut bystander), 0);
    drop((bystander, ledger));
    settle(&mut observer);
    assert_eq!(rooms(&mut observer), capacities_before);
}
