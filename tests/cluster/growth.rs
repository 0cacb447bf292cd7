//! Slots move while clients read, write and list.

use std::time::Duration;

use common::cluster::{Cluster, NAMES};
use common::fixture::{KIB, MIB, assert_holds, assert_stored, numbered, random_bytes, store};
use common::program::{Running, column, nvmerail, run, wait_for};
use common::resp::{Redis, Reply};
use nvmerail::client::{Condition, ErrorKind, Operation, Options};
use serde_json::{Value, json};

use crate::load::{fixed_keys, under_load};

/// A node that has served `keys` alone is the first member.
fn begun_alone(keys: &[String], settings: &str) -> Cluster {
    let mut cluster = Cluster::on_loopback(4, 1, false).with(settings);
    cluster.edit_config(0, |text| text.replace("cluster =", "# cluster ="));
    cluster.start(0);
    store(&mut cluster.client(Options::new()), keys);
    cluster.kill(0);
    cluster.edit_config(0, |text| text.replace("# cluster =", "cluster ="));
    cluster.start(0);
    cluster
}

fn grow_and_shrink(settings: &str, allowed: &[ErrorKind], operate: impl FnOnce(&mut Cluster)) {
    let mut cluster = begun_alone(&fixed_keys(), settings);
    let mut reader = under_load(&mut cluster, allowed, operate);
    let listed = reader.list("").count() as u64;
    let shards = wait_for("the old copies to be deleted", || {
        let shards = cluster.operate(&["status", "--json"]).succeeded().json()["shards"].take();
        (column(&shards, "keys").iter().filter_map(Value::as_u64).sum::<u64>() == listed).then_some(shards)
    });
    assert_eq!(column(&shards, "node"), ["birch", "douglas"]);
    assert_eq!(column(&shards, "slot_count"), [8192, 8192]);
}

fn remove(cluster: &mut Cluster, node: usize) {
    cluster.operate(&["remove", NAMES[node]]).succeeded();
    cluster.servers[node].take().unwrap().stop();
}

#[test]
fn one_node_grows_to_four_and_shrinks_to_two_and_no_operation_fails() {
    grow_and_shrink("", &[], |cluster| {
        (1..4).for_each(|node| cluster.start(node));
        cluster.operate(&["rebalance"]).succeeded();
        assert!(cluster.map().shards().iter().all(|shard| shard.slots.len() == 4096));
        for node in [0, 2] {
            cluster.operate(&["drain", NAMES[node]]).succeeded();
            remove(cluster, node);
        }
    });
}

#[test]
fn moves_go_on_after_the_command_the_source_and_the_learner_are_killed() {
    let outages = [ErrorKind::Unavailable, ErrorKind::Connection, ErrorKind::OutcomeUnknown];
    grow_and_shrink("moves.rate = '4MiB/s'", &outages, |cluster| {
        let carry_out = |cluster: &mut Cluster, order: &[&str], victims: [usize; 3]| {
            let (before, command) = (cluster.map(), Running::spawn(&mut cluster.operation(order)));
            let has_moves = |cluster: &Cluster| {
                cluster.operate(&["status", "--json"]).succeeded().json()["moves"] != json!([])
            };
            wait_for("the plan", || (has_moves(cluster) || cluster.map() != before).then_some(()));
            drop(command);
            for node in victims {
                std::thread::sleep(Duration::from_millis(fastrand::u64(..500)));
                cluster.kill(node);
                cluster.start(node);
            }
            wait_for("the moves to end", || (!has_moves(cluster)).then_some(()));
        };
        (1..4).for_each(|node| cluster.start(node));
        carry_out(cluster, &["rebalance"], [0, 1, 3]);
        for node in [0, 2] {
            carry_out(cluster, &["drain", NAMES[node]], [1, node, 3]);
            remove(cluster, node);
        }
    });
}

#[test]
fn a_value_that_has_moved_keeps_its_version_and_a_dry_run_moves_none() {
    let mut cluster = Cluster::on_loopback(2, 1, false);
    cluster.start(0);
    cluster.operate(&["rebalance"]).succeeded();
    let (mut client, value) = (cluster.client(Options::new()), random_bytes(1, 3 * MIB + 1));
    let version = client.put("large", &value).unwrap();
    cluster.start(1);
    let before = cluster.map();
    let planned = cluster.operate(&["drain", "ash", "--dry-run", "--json"]).succeeded().json();
    assert_eq!((column(&planned["moves"], "slot_count"), cluster.map()), (vec![json!(16384)], before));
    cluster.operate(&["drain", "ash"]).succeeded();
    assert_holds(&mut client, "large", &value);
    client.submit(Operation::delete(b"large").only(Condition::IfVersion(version)));
    client.wait().unwrap().result.unwrap();
}

#[test]
fn a_drain_or_a_removal_with_no_room_elsewhere_changes_nothing() {
    let cluster = Cluster::on_loopback(2, 1, false).started();
    let mut client = cluster.client(Options::new());
    numbered("k", 100).iter().for_each(|key| _ = client.put(key, &random_bytes(1, 220 * KIB)).unwrap());
    let status = || cluster.operate(&["status", "--json"]).succeeded().json();
    let before = status();
    cluster.operate(&["drain", "birch"]).failed(1, &["no room", "node ash", "add a node or a drive"]);
    cluster.operate(&["drain", "beech"]).failed(1, &["no node \"beech\"", "ash, birch"]);
    cluster.operate(&["rebalance", "--drop"]).failed(1, &["only a cache"]);
    cluster.operate(&["remove", "birch"]).failed(1, &["8192 slots", "cluster drain birch"]);
    cluster.operate(&["remove", "birch", "--accept-data-loss"]).failed(1, &["still serves keys"]);
    assert_eq!(status(), before);
}

#[test]
fn a_cache_that_drops_what_moves_has_misses_and_no_old_value_comes_back() {
    let cluster = Cluster::on_loopback(2, 1, false).with("when_full = 'evict'").started();
    let (mut client, keys) =
        (cluster.client(Options::new()), [0, 1].map(|node| cluster.keys_on(node, "k", 20)));
    store(&mut client, &keys.concat());
    for order in [&["drain", "birch", "--drop"][..], &["rebalance", "--undrain", "birch"]] {
        cluster.operate(order).succeeded();
        assert_stored(&mut client, &keys[0]);
        assert!(keys[1].iter().all(|key| client.get(key).unwrap().is_none()));
    }
}

#[test]
fn a_node_that_has_lost_one_drive_cannot_be_removed_with_the_keys_of_the_other() {
    let mut cluster = Cluster::on_loopback(2, 1, true).started();
    let (mut client, keys) = (cluster.client(Options::new()), cluster.keys_on(1, "k", 40));
    store(&mut client, &keys);
    cluster.kill(1);
    std::fs::remove_file(cluster.folder_of(1).join("drive-00.img")).unwrap();
    cluster.start(1);
    let mut own = cluster.server(1).client(Options::new());
    let left = Vec::from_iter(keys.into_iter().filter(|key| own.get(key).is_ok()));
    assert!(!left.is_empty());
    for order in [&["drain", "birch"][..], &["remove", "birch", "--accept-data-loss"]] {
        cluster.operate(order).failed(1, &["nothing was changed", "drive remove --accept-data-loss"]);
    }
    let words = ["drive", "remove", "drive-00.img", "--accept-data-loss", "-c", "node.toml"];
    run(&mut nvmerail(&cluster.folder_of(1), &words)).succeeded();
    cluster.operate(&["drain", "birch"]).succeeded();
    remove(&mut cluster, 1);
    assert_stored(&mut client, &left);
    // The one shard that is left takes keys of any slots together.
    let mut redis = Redis::among(&cluster.config(0).shards[0].listen);
    wait_for("the removal to be heard of", || (redis.ask("EXISTS a b") == Reply::Integer(0)).then_some(()));
}

#[test]
fn learners_that_share_a_source_at_a_low_rate_copy_each_key_once() {
    // That is four keys a second.
    let mut cluster = Cluster::on_loopback(3, 1, false).with("moves.rate = '64KiB/s'");
    cluster.start(0);
    cluster.operate(&["rebalance"]).succeeded();
    // One hash tag in each third of the slots.
    let keys = ["{b}", "{c}", "{a}"].map(|tag| numbered(tag, 50)).concat();
    let mut client = cluster.client(Options::new());
    keys.iter().for_each(|key| _ = client.put(key, b"value").unwrap());
    (1..3).for_each(|node| cluster.start(node));
    cluster.operate(&["rebalance"]).succeeded();
    for node in 1..3 {
        let status = cluster.server(node).client(Options::new()).status().unwrap();
        assert_eq!(status.shards[0].moves.copied_values, 50);
    }
}
