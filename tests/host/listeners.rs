//! The addresses that a node listens on, and a listener that is down.

use std::fs;
use std::net::{TcpListener, TcpStream};

use common::fixture::{Site, connect, scaffold};
use common::program::{Server, wait_for};
use common::resp::{Redis, with_redis};
use common::scrape::{get, values};
use nvmerail::client::Options;
use nvmerail::node::Node;
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

/// Each `P` stands for one port, which is free in both families.
fn start(listen: &[&str], metrics: Option<&str>) -> (Site, u16, Result<Node, String>) {
    let mut site =
        Site::new(&scaffold().workers(1).listen(["*:0".parse().unwrap(), "redis://*:0".parse().unwrap()]));
    // Below the ports that the kernel hands out, so that no other test gets it meanwhile.
    let is_free = |port: &u16| TcpListener::bind(("::", *port)).is_ok();
    let port = (0..100).map(|_| fastrand::u16(10_000..30_000)).find(is_free).expect("these tests need IPv6");
    let with_port = |text: &str| text.replace('P', &port.to_string());
    site.config.shards[0].listen = listen.iter().map(|text| with_port(text).parse().unwrap()).collect();
    site.config.metrics = metrics.map(|text| with_port(text).parse().unwrap());
    let node = Node::start(&site.config).map_err(|error| format!("{} {error}", error.is_bad_config()));
    (site, port, node)
}

#[test]
fn two_wildcards_share_a_port_and_one_alone_still_serves_both_families() {
    for listen in
        [&["tcp://0.0.0.0:P", "tcp://[::]:P"][..], &["[::]:P", "0:P"], &["tcp://[::]:P"], &["*:P"], &[":P"]]
    {
        let (site, port, node) = start(listen, None);
        let _node = node.unwrap();
        for host in ["127.0.0.1", "[::1]", "localhost", "127.1", "[::ffff:127.0.0.1]", "127.0.0.1%lo"] {
            connect(&format!("{host}:{port}"), &site.config, Options::new()).put("key", b"value").unwrap();
        }
    }
}

#[test]
fn redis_and_the_metrics_take_the_same_forms() {
    for (listen, metrics) in
        [(&["redis://0.0.0.0:P", "redis://[::]:P"][..], None), (&["localhost:0"], Some("*:P"))]
    {
        let (_site, port, node) = start(listen, metrics);
        let _node = node.unwrap();
        for host in ["127.0.0.1", "::1"] {
            let address = TcpStream::connect((host, port)).unwrap().peer_addr().unwrap();
            assert!(metrics.is_none() || get(address, "/ready").0 == 200);
        }
    }
}

#[test]
fn a_node_that_collides_with_itself_says_so() {
    for (listen, metrics) in [(&["0.0.0.0:P", "redis://localhost:P"][..], None), (&["*:P"], Some("[::1]:P"))]
    {
        let said = start(listen, metrics).2.unwrap_err();
        assert!(said.starts_with("true the node's own listeners") && !said.contains("stop what"), "{said}");
    }
}

#[test]
fn a_listener_that_cannot_accept_shows_in_the_status_in_readiness_and_in_the_metrics() {
    let mut site = Site::new(&scaffold());
    site.edit(|text| format!("metrics = '127.0.0.1:0'\n{text}"));
    let server = Server::start(site.folder.path());
    let (mut client, metrics) = (server.client(Options::new()), server.status.metrics.unwrap());
    let limit = |current| {
        let limits = Rlimit { current, ..getrlimit(Resource::Nofile) };
        prlimit(Pid::from_raw(server.process.id().cast_signed()), Resource::Nofile, limits).unwrap();
    };
    limit(Some(fs::read_dir(format!("/proc/{}/fd", server.process.id())).unwrap().count() as u64));

    // Clients that take whatever descriptor is left.
    let mut crowd = Vec::new();
    let status = wait_for("the listener to go down", || {
        crowd.extend(TcpStream::connect(server.url().trim_start_matches("tcp://")));
        Some(client.status().unwrap()).filter(|status| status.degraded)
    });
    let down = &serde_json::json!(status)["shards"][0]["listeners_down"][0];
    assert!(
        down["address"] == server.url() && down["error"].as_str().unwrap().contains("ulimit -n"),
        "{down}"
    );
    wait_for("/ready", || {
        Some(get(metrics, "/ready")).filter(|(code, why)| *code == 503 && why.contains(&server.url()))
    });
    wait_for("the metrics", || {
        (values(&get(metrics, "/metrics").1, "nvmerail_listener_up") == [0.0]).then_some(())
    });

    limit(getrlimit(Resource::Nofile).maximum);
    wait_for("the listener to be back", || {
        (get(metrics, "/ready") == (200, "ready\n".to_owned())).then_some(())
    });
    assert!(!server.client(Options::new()).status().unwrap().degraded);
}

#[test]
fn a_lone_node_gives_out_the_addresses_that_it_advertises() {
    let mut site = Site::new(&with_redis());
    site.config.shards[0].advertise =
        ["tcp://outside:17400", "redis://outside:17401"].map(|url| url.parse().unwrap()).into();
    let (node, _) = site.start();
    let said = Redis::to(&node).ask("CLUSTER NODES").text();
    assert!(said.contains(" outside:17401@"), "{said}");
}
