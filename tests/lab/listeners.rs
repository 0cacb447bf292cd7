//! Listeners on real interfaces: both families, zones, and links that go down.

use common::fixture::{Site, assert_holds, connect};
use common::program::{Server, nvmerail, run, wait_for};
use common::scrape::{get, values};
use nvmerail::client::{Client, Options};
use nvmerail::config::Backend;

use crate::guest::{RDMA, Undo, formatted_site, shell};

fn serve(listen: &[&str]) -> (Site, Server) {
    let mut site = formatted_site(Backend::Uring, 1, "metrics = 'localhost:0'\ninsecure = true");
    site.edit(|text| text.replace(RDMA, &listen.join("\", \"")));
    let server = Server::start(site.folder.path());
    (site, server)
}

fn assert_reached(site: &Site, urls: &[&str]) {
    for url in urls {
        let mut client = connect(url, &site.config, Options::new());
        client.put("key", url.as_bytes()).unwrap();
        assert_holds(&mut client, "key", url.as_bytes());
    }
}

fn with_ipv6() -> Undo {
    shell("ip address add fd00::1/64 dev lab0 nodad; ip address add fe80::1/64 dev lab0 nodad");
    Undo("ip address del fd00::1/64 dev lab0; ip address del fe80::1/64 dev lab0".to_owned())
}

#[test]
fn rdma_serves_both_families_from_two_wildcards_or_from_one() {
    let _addresses = with_ipv6();
    for listen in
        [&["rdma://0.0.0.0:7400", "rdma://[::]:7400"][..], &["rdma://[::]:7400"], &["rdma://*:7400"]]
    {
        let (site, server) = serve(listen);
        assert_reached(&site, &["rdma://192.0.2.1:7400", "rdma://[fd00::1]:7400"]);
        server.stop();
    }
}

#[test]
fn a_zone_names_the_interface_of_a_listener_and_of_a_client() {
    let _addresses = with_ipv6();
    let (site, server) =
        serve(&["tcp://[fe80::1%lab0]:7400", "rdma://[fe80::1]%lab0:7400", "tcp://0.0.0.0%lab0:7401"]);
    assert_reached(
        &site,
        &["tcp://[fe80::1%25lab0]:7400", "rdma://[fe80::1%lab0]:7400", "tcp://192.0.2.1:7401"],
    );
    assert_eq!(server.status.shards[0].listen[1].to_string(), "rdma://[fe80::1%lab0]:7400");
    let refusal = Client::connect("tcp://127.0.0.1:7401").unwrap_err().to_string();
    assert!(refusal.contains("refused"), "{refusal}");
    server.stop();
}

#[test]
fn a_listener_whose_link_or_address_is_gone_shows_until_it_is_back() {
    shell(
        "ip link add spare up type dummy; for host in 1 2; do ip address add 198.51.100.$host/32 dev spare; done",
    );
    let _link = Undo("ip link del spare".to_owned());
    let (site, server) =
        serve(&["tcp://127.0.0.1:7400", "tcp://198.51.100.1:7400", "tcp://198.51.100.2:7400"]);
    let metrics = server.status.metrics.unwrap();
    for (change, code, words, up) in [
        ("ip address del 198.51.100.1/32 dev spare", 200, "no longer has that address", [1.0, 0.0, 1.0]),
        ("ip address add 198.51.100.1/32 dev spare", 200, "ready", [1.0; 3]),
        ("ip link set spare down", 503, "interface spare is down", [1.0, 0.0, 0.0]),
        ("ip link set spare up", 200, "ready", [1.0; 3]),
    ] {
        shell(change);
        wait_for(change, || {
            (values(&get(metrics, "/metrics").1, "nvmerail_listener_up") == up).then_some(())
        });
        let ready = get(metrics, "/ready");
        assert!(ready.0 == code && ready.1.contains(words), "{change}: {ready:?}");
        let shown =
            run(&mut nvmerail(site.folder.path(), &["status", "--token-file", "token"])).succeeded().stdout;
        let shown = String::from_utf8(shown).unwrap();
        assert_eq!(shown.contains("tcp://198.51.100.1:7400 is DOWN"), up[1] == 0.0, "{shown}");
    }
    server.stop();
}
