//! Which threads make SPDK's slow calls, and in what order.

use std::path::Path;

use common::fixture::Site;
use common::program::Server;
use nvmerail::client::Options;
use nvmerail::config::Backend;

use crate::guest::{formatted_site, shell};
use crate::load::Witnesses;
use crate::pci::{Frozen, Loss};

const TOGETHER: &str = "/tmp/detach-together";

/// A node that reaches the shim through `shim_spy.c`.
fn serve_spied_on() -> (Site, Server) {
    shell(&format!(
        r#"cc -shared -fPIC -Wall -Werror -o /tmp/shim_spy.so -DTOGETHER='"{TOGETHER}"' \
            -DSHIM='"{root}/spdk/libnvmerail_spdk.so"' {root}/tests/lab/shim_spy.c"#,
        root = env!("CARGO_MANIFEST_DIR")
    ));
    let site = formatted_site(Backend::Spdk, 2, "io_timeout = '5s'\nspdk.shim = '/tmp/shim_spy.so'");
    let server = Server::start(site.folder.path());
    (site, server)
}

#[test]
fn no_loop_opens_or_closes_an_spdk_queue_pair_while_a_drive_fails_and_comes_back() {
    let (_site, server) = serve_spied_on();
    let (mut client, at_start) = (server.client(Options::new()), server.process.log());
    assert!(at_start.contains("spy: worker"), "a worker opens its first queues before its loop:\n{at_start}");
    let witnesses = Witnesses::store(&mut client);
    let frozen = Frozen::new(Loss::Registers);
    client.get(&witnesses.keys[1]).unwrap_err();
    drop(frozen);
    witnesses.await_return(&mut client, 1);
    let since = &server.process.log()[at_start.len()..];
    assert!(since.contains("spy: remount") && !since.contains("spy: worker"), "{since}");
    server.stop();
}

#[test]
fn spdk_detaches_its_controllers_side_by_side() {
    let (_site, server) = serve_spied_on();
    std::fs::write(TOGETHER, "").unwrap();
    server.stop();
    assert!(!Path::new(TOGETHER).exists(), "the node did not wait for its controllers");
}
