//! Maps that disagree, and maps that would strand keys.

use std::fs;

use common::cluster::Cluster;
use common::fixture::edit_config;
use common::program::{Ended, Running, nvmerail, run, wait_for};
use common::raw::TOKEN;
use common::stalled_node::freeze;
use nvmerail::client::{Client, ErrorKind, Options};
use nvmerail::config::Token;
use rustix::process::Signal;

use crate::cluster::{assert_stored, on_loopback, store};

fn serve(cluster: &Cluster, node: usize) -> Ended {
    run(&mut nvmerail(&cluster.folder_of(node), &["serve", "-c", "node.toml"]))
}

/// Has the node's drives record its new slots.
fn accept_new_slots(cluster: &Cluster, node: usize) {
    let arguments = ["serve", "-c", "node.toml", "--accept-new-slots"];
    Running::spawn(&mut nvmerail(&cluster.folder_of(node), &arguments)).wait_for_log("ready after");
}

#[track_caller]
fn assert_refused(cluster: &Cluster, node: usize, words: &[&str]) {
    serve(cluster, node).failed(1, words);
}

/// A stopped cluster with these keys on every node.
fn filled(nodes: usize, shards: usize) -> (Cluster, Vec<String>) {
    let (mut cluster, keys) =
        (on_loopback(nodes, shards).started(), Vec::from_iter((0..60).map(|n| format!("k{n}"))));
    store(&mut cluster.client(Options::new()), &keys);
    (0..nodes).for_each(|node| cluster.kill(node));
    (cluster, keys)
}

#[test]
fn a_node_with_another_map_is_refused_by_its_peers_and_by_clients() {
    let mut cluster = on_loopback(2, 1);
    cluster.start(0);
    cluster.give_map(1, &cluster.map_of([0, 1]).replace("8191", "99").replace("8192", "100"));
    assert_refused(
        &cluster,
        1,
        &["node ash is running with another cluster map", "slots 0-8191, not slots 0-99"],
    );

    // A peer that cannot answer does not stop the start, so the two have to notice later.
    freeze(&cluster.server(0).process);
    cluster.start(1);
    cluster.server(0).process.signal(Signal::CONT);
    let refused =
        Client::connect_with(&cluster.urls[0][0], Options::new().token(Token::new(TOKEN))).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::MapMismatch);
    let [near, far] = [0, 1].map(|node| cluster.keys_on(node, "k", 1).remove(0));
    cluster
        .command(&["put", &far])
        .failed(1, &["node birch", "another cluster map than node ash", "slots 0-99"]);
    await_halt(&cluster, 1, &far, "node ash is running with another cluster map");
    await_halt(&cluster, 0, &near, "node birch is running with another cluster map");

    cluster.kill(1);
    let mut client = cluster.client(Options::new());
    wait_for("the other to serve again", || client.put(&near, b"").ok());
}

/// `key` is one that the node takes for its own.
fn await_halt(cluster: &Cluster, node: usize, key: &str, cause: &str) {
    let mut client = cluster.server(node).client(Options::new().single_connection());
    let reason = wait_for("the node to halt", || client.status().unwrap().halted);
    assert!(reason.contains(cause) && client.status().unwrap().degraded, "{reason}");
    for error in [client.stat(key).err(), client.put(key, b"").err()].map(Option::unwrap) {
        assert!(error.kind() == ErrorKind::Unavailable && error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn a_new_node_that_the_others_could_not_take_in_halts_once_they_run_under_the_earlier_map() {
    let mut cluster = on_loopback(3, 1);
    let (three, two) = (cluster.map_of(0..3), cluster.map_of(0..2));
    let keys = [0, 1, 2].map(|node| cluster.keys_on(node, "k", 20));
    for node in [0, 1] {
        cluster.give_map(node, &two);
        cluster.start(node);
    }
    store(&mut cluster.client(Options::new()), &[&keys[0][..], &keys[2]].concat());
    for node in [0, 1] {
        cluster.kill(node);
        cluster.give_map(node, &three);
    }
    assert_refused(&cluster, 0, &["gives shard 0 slots 0-5460 in place of 0-8191", "--accept-new-slots"]);
    assert_refused(&cluster, 1, &["would strand"]);
    cluster.start(2);

    for node in [0, 1] {
        cluster.give_map(node, &two);
        cluster.start(node);
    }
    await_halt(&cluster, 2, &keys[2][0], "it has 2 shards, not 3");
    assert_stored(&mut cluster.client(Options::new()), &keys[2]);
}

#[test]
fn one_empty_node_with_a_wrong_map_or_none_halts_no_others_that_agree() {
    for has_map in [true, false] {
        let mut cluster = on_loopback(3, 1);
        let keys = cluster.keys_on(0, "k", 5);
        [0, 1].into_iter().take(1 + usize::from(has_map)).for_each(|node| cluster.start(node));
        // Its map names no other node, so it has no one to ask.
        cluster.give_map(2, &cluster.map_of([2]));
        if !has_map {
            edit_config(&cluster.folder_of(2), |text| text.replace("cluster = ", "# "));
        }
        cluster.start(2);
        let mut client = cluster.client(Options::new().single_connection());
        let is_noted = |note: &String| note.contains("node cedar is running with another cluster map");
        wait_for("the note", || client.status().unwrap().notes.iter().any(is_noted).then_some(()));
        store(&mut client, &keys);
    }
}

#[test]
fn a_second_process_cannot_take_the_name_of_a_running_node() {
    let mut cluster = on_loopback(2, 1);
    cluster.start(0);
    edit_config(&cluster.folder_of(1), |text| text.replace("birch", "ash"));
    serve(&cluster, 1).failed(2, &["gives node birch an address", "`cluster.node`"]);
    // A wildcard says nothing about who it is.
    edit_config(&cluster.folder_of(1), |text| text.replace(&cluster.urls[1][0], "tcp://0.0.0.0:17400"));
    assert_refused(&cluster, 1, &["node ash is running already"]);
}

#[test]
fn a_client_takes_the_new_map_once_the_whole_cluster_has_it() {
    let mut cluster = on_loopback(2, 1).started();
    let mut client = cluster.client(Options::new());
    let reversed = cluster.map_of([1, 0]);
    for node in [0, 1] {
        cluster.kill(node);
        cluster.give_map(node, &reversed);
    }
    [0, 1].into_iter().for_each(|node| accept_new_slots(&cluster, node));
    let cluster = cluster.started();
    let keys = [0, 1].map(|node| cluster.keys_on(node, "k", 5)).concat();
    store(&mut client, &keys);
    assert_eq!(client.map(), &cluster.map());
    assert_stored(&mut cluster.client(Options::new()), &keys);
}

#[test]
fn a_map_that_moves_stored_keys_is_refused_and_the_earlier_one_still_serves_them() {
    let (cluster, keys) = filled(2, 2);
    let (earlier, config) =
        (cluster.map_of([0, 1]), fs::read_to_string(cluster.folder_of(0).join("node.toml")).unwrap());
    cluster.give_map(0, &cluster.map_of([1, 0]));
    assert_refused(
        &cluster,
        0,
        &["would strand", "of shard 2, such as \"k", "served slots 0-4095", "earlier map"],
    );
    cluster.give_map(0, &earlier);

    let swap = |text: &str| {
        text.replace("drive-0", "drive-x").replace("drive-1", "drive-0").replace("drive-x", "drive-1")
    };
    edit_config(&cluster.folder_of(0), swap);
    assert_refused(&cluster, 0, &["would strand", "served slots 4096-8191"]);
    edit_config(&cluster.folder_of(0), |_| config.replace("cluster = ", "# "));
    assert_refused(&cluster, 0, &["with no `cluster.map`", "would strand"]);
    edit_config(&cluster.folder_of(0), |_| config.clone());
    assert_stored(&mut cluster.started().client(Options::new()), &keys);
}

#[test]
fn a_map_that_leaves_a_node_out_is_refused_until_its_keys_are_given_up() {
    let (mut cluster, _) = filled(2, 1);
    let (kept, lost) = (cluster.keys_on(0, "k", 3), cluster.keys_on(1, "k", 1));
    cluster.give_map(0, &cluster.map_of([0]));
    assert_refused(&cluster, 0, &["slots 0-16383 in place of 0-8191", "would strand", "--accept-new-slots"]);

    accept_new_slots(&cluster, 0);
    cluster.start(0);
    assert_stored(&mut cluster.client(Options::new()), &kept);
    cluster.command(&["get", &lost[0]]).failed(3, &[]);
}

#[test]
fn a_shard_may_give_up_empty_slots_but_not_while_a_drive_is_missing() {
    let mut cluster = on_loopback(2, 1);
    let (both, keys) = (cluster.map_of([0, 1]), cluster.keys_on(0, "k", 10));
    cluster.give_map(0, &cluster.map_of([0]));
    cluster.start(0);
    store(&mut cluster.client(Options::new()), &keys);
    cluster.kill(0);

    cluster.give_map(0, &both);
    let [drive, aside] = ["drive-01.img", "aside"].map(|name| cluster.folder_of(0).join(name));
    fs::rename(&drive, &aside).unwrap();
    assert_refused(&cluster, 0, &["takes slots 8192-16383 from shard 0", "drive-01.img"]);
    fs::rename(&aside, &drive).unwrap();
    accept_new_slots(&cluster, 0);
    assert_stored(&mut cluster.started().client(Options::new()), &keys);
}

#[test]
fn new_nodes_do_not_outvote_the_one_that_holds_the_keys_even_once_it_is_down() {
    let mut cluster = on_loopback(3, 1);
    let keys = cluster.keys_on(1, "k", 3);
    [1, 2].into_iter().for_each(|node| cluster.start(node));
    cluster.give_map(0, &cluster.map_of([0]));
    cluster.start(0);
    store(&mut cluster.client(Options::new()), &keys);
    await_halt(&cluster, 1, &keys[0], "node ash is running with another cluster map");

    cluster.kill(0);
    // Two rounds of asking, after which the halt must still stand.
    std::thread::sleep(std::time::Duration::from_secs(5));
    await_halt(&cluster, 1, &keys[0], "node ash");
}

#[test]
fn even_an_empty_node_needs_consent_to_change_its_slots() {
    let mut cluster = on_loopback(2, 2);
    let both = cluster.map_of([0, 1]);
    cluster.give_map(0, &cluster.map_of([0]));
    cluster.start(0);
    cluster.kill(0);
    cluster.give_map(0, &both);
    assert_refused(&cluster, 0, &["slots 0-4095 in place of 0-8191", "--accept-new-slots"]);
    accept_new_slots(&cluster, 0);
    let keys = [0, 1].map(|node| cluster.keys_on(node, "k", 5)).concat();
    store(&mut cluster.started().client(Options::new()), &keys);
}

#[test]
fn a_shard_with_no_drive_in_sight_keeps_its_slots() {
    let (cluster, _) = filled(2, 2);
    ["drive-10.img", "drive-11.img"]
        .iter()
        .for_each(|name| fs::remove_file(cluster.folder_of(0).join(name)).unwrap());
    cluster.give_map(0, &cluster.map_of([0, 1]).replace("8191", "5000").replace("8192", "5001"));
    assert_refused(&cluster, 0, &["keys of shard 1 that cannot be seen", "drive-10.img"]);
}

#[test]
fn the_map_command_writes_a_balanced_map_and_overwrites_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let map = |arguments: &[&str]| run(nvmerail(folder.path(), &["map"]).args(arguments));
    let shards = ["a=rdma://192.0.2.1,tcp://192.0.2.1", "a=rdma://192.0.2.17", "b=rdma://192.0.2.2"];
    let report = map(&[&shards[..], &["--out", "m.toml", "--json"]].concat()).succeeded().json();
    assert_eq!(report["shards"][1]["slots"], "5461-10921");
    assert_eq!(map(&shards).succeeded().stdout, fs::read(folder.path().join("m.toml")).unwrap());

    map(&["c=tcp://192.0.2.3", "--out", "m.toml"]).failed(1, &["exists already"]);
    map(&["tcp://192.0.2.3"]).failed(2, &["NAME=tcp://192.0.2.3"]);
    map(&["a=tcp://h", "b=tcp://h"]).failed(2, &["twice"]);
    map(&["a\"b=tcp://h"]).failed(2, &["names a node"]);
    map(&["a=http://h"]).failed(2, &["not an address"]);
    map(&["nonesuch.toml"]).failed(2, &["cannot read the config"]);
    fs::write(
        folder.path().join("n.toml"),
        "insecure = true\n[[shard]]\nlisten = ['tcp://0.0.0.0']\ndrives = ['d']",
    )
    .unwrap();
    map(&["n.toml"]).failed(2, &["0.0.0.0", "node-1=URL"]);
}
