//! A cluster whose etcd is down, or has lost the map.

use std::time::{Duration, Instant};

use common::cluster::Cluster;
use common::fixture::{assert_stored, numbered, store};
use common::program::{nvmerail, run, wait_for};
use nvmerail::client::Options;
use serde_json::json;

#[test]
fn every_key_is_served_through_a_minute_without_etcd_also_by_a_node_that_restarts() {
    let (mut cluster, keys) = (Cluster::on_loopback(2, 2, false).started(), numbered("k", 100));
    let mut client = cluster.client(Options::new());
    store(&mut client, &keys);
    cluster.etcd.kill();
    let back_at = Instant::now() + Duration::from_secs(60);
    cluster.operate(&["drain", "ash"]).failed(1, &["cannot use etcd at", &cluster.etcd.url]);
    for node in [0, 1].into_iter().cycle().take_while(|_| Instant::now() < back_at) {
        cluster.kill(node);
        cluster.start(node);
        let mut client = cluster.server(node).client(Options::new());
        for _ in 0..5 {
            assert_stored(&mut client, &keys);
            store(&mut client, &keys[..10]);
            assert_eq!(client.list("").count(), keys.len());
            std::thread::sleep(Duration::from_secs(1));
        }
    }
    assert!(
        client.status().unwrap().shards.iter().all(|shard| shard
            .member
            .as_ref()
            .unwrap()
            .etcd_error
            .is_some())
    );
    cluster.etcd.resume();
    cluster.operate(&["drain", "ash"]).succeeded();
    assert_stored(&mut client, &keys);
}

#[test]
fn an_etcd_that_has_lost_the_map_gets_it_back_from_the_nodes() {
    let (mut cluster, keys) = (Cluster::on_loopback(2, 1, false).started(), numbered("k", 100));
    let (mut client, map, url) = (cluster.client(Options::new()), cluster.map(), cluster.url().to_owned());
    store(&mut client, &keys);
    cluster.operate(&["restore", "--server", &url]).failed(1, &["has the newest map"]);
    cluster.etcd.lose_everything();
    cluster.operate(&["status"]).failed(1, &["no cluster", "cluster restore"]);
    // An operator may try this first.
    cluster.operate(&["init"]).succeeded();
    cluster.kill(1);
    cluster.operate(&["restore", "--server", &url]).failed(1, &["node birch may have a newer map"]);
    cluster.start(1);
    cluster.operate(&["restore", "--server", &url]).succeeded();
    assert_eq!(cluster.map(), map);
    wait_for("the nodes to follow etcd again", || {
        (cluster.operate(&["status", "--json"]).json()["problems"] == json!([])).then_some(())
    });
    cluster.operate(&["drain", "ash"]).succeeded();
    assert_stored(&mut client, &keys);
}

#[test]
fn a_node_that_was_given_up_serves_nothing_although_etcd_cannot_tell_it() {
    let mut cluster = Cluster::on_loopback(3, 1, false).started();
    let keys = [1, 2].map(|node| (node, cluster.keys_on(node, "k", 1).remove(0)));
    cluster.kill(1);
    cluster.operate(&["remove", "birch", "--accept-data-loss"]).succeeded();
    cluster.kill(2);
    cluster.operate(&["remove", "cedar", "--accept-data-loss"]).succeeded();
    cluster.etcd.kill();
    run(&mut nvmerail(&cluster.folder_of(1), &["serve", "-c", "node.toml"])).failed(1, &["has been removed"]);

    // With no one to ask, a node starts, and hears of it later.
    cluster.kill(0);
    cluster.start(2);
    cluster.start(0);
    cluster.servers[2].as_mut().unwrap().process.wait_for_log("has been removed from its cluster");
    cluster.kill(0);
    cluster.kill(2);

    for (node, key) in keys {
        cluster.start(node);
        let error = cluster.server(node).client(Options::new()).put(key, b"").unwrap_err();
        assert!(error.to_string().contains("has been removed"), "{error}");
        cluster.kill(node);
    }
}
