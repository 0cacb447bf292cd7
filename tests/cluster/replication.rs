//! Slots with several copies, through the loss of nodes, drives and single values.

use std::os::unix::fs::FileExt;

use common::cluster::{Cluster, NAMES};
use common::fixture::{KIB, MIB, assert_holds, assert_stored, numbered, random_bytes, store};
use common::program::{column, nvmerail, run, wait_for};
use common::resp::{Redis, Reply, encode};
use nvmerail::client::{Condition, Error, ErrorKind, FileWriter, MAX_PLAIN_FILE, Options, ShardStatus};
use rustix::process::Signal;
use serde_json::json;

use crate::load::{fixed_keys, under_load};

/// They are stored first, since one write after another takes longer with backups.
fn with_fixed_keys(cluster: Cluster, copies: usize) -> Cluster {
    let cluster = cluster.started();
    store(&mut cluster.client(Options::new()), &fixed_keys());
    cluster.operate(&["replicas", &copies.to_string()]).succeeded();
    cluster
}

fn report_of(cluster: &Cluster, node: usize) -> ShardStatus {
    cluster.server(node).client(Options::new().single_connection()).status().unwrap().shards.remove(0)
}

/// Until the others have taken over all that the node held.
fn await_failover(cluster: &Cluster, node: usize) {
    let mut etcd = nvmerail_node::cluster::Etcd::new(&cluster.config(0).cluster).unwrap();
    let holds_nothing = |map: &nvmerail_node::cluster::ClusterState| {
        map.shards_of(NAMES[node]).into_iter().all(|shard| map.held_by(shard).is_empty())
    };
    wait_for("the failover", || etcd.read().ok().filter(|(map, _)| holds_nothing(map)));
}

#[test]
fn only_writes_in_flight_notice_a_node_that_dies_or_hangs() {
    let mut cluster = with_fixed_keys(Cluster::on_loopback(3, 2, false), 2);
    under_load(&mut cluster, &[ErrorKind::OutcomeUnknown], |cluster| {
        cluster.kill(0);
        await_failover(cluster, 0);
        cluster.start(0);
        cluster.settle();
        cluster.server(1).process.signal(Signal::STOP);
        await_failover(cluster, 1);
        cluster.server(1).process.signal(Signal::CONT);
        cluster.settle();
    });
}

#[test]
fn a_file_is_stored_although_a_node_dies_with_parts_of_it_in_flight() {
    let cluster = Cluster::on_loopback(2, 1, false);
    for node in 0..2 {
        let config = cluster.config(node);
        let files = ["drive-00.img", "drive-01.img"].map(|name| cluster.folder_of(node).join(name));
        files.iter().for_each(|file| std::fs::File::create(file).unwrap().set_len(96 << 20).unwrap());
        nvmerail::node::format(&config, &[]).unwrap();
    }
    let mut cluster = cluster.replicated(2);
    let (mut client, bytes) = (cluster.client(Options::new()), random_bytes(4, MAX_PLAIN_FILE + 21 * MIB));
    let (mut writer, (head, tail)) =
        (FileWriter::new("file", Condition::Always), bytes.split_at(MAX_PLAIN_FILE + 1));
    writer.copy_from(&mut client, head).unwrap();
    cluster.server(1).process.signal(Signal::STOP);
    writer.copy_from(&mut client, tail).unwrap();
    cluster.kill(1);
    writer.finish(&mut client).unwrap();
    let (file, mut copy) = (client.open("file").unwrap().unwrap(), Vec::new());
    client.read(&file, 0, u64::MAX, |piece| Ok::<_, Error>(copy.extend_from_slice(piece))).unwrap();
    assert!(copy == bytes);
}

#[test]
fn three_copies_outlast_two_nodes_and_a_node_that_returns_copies_only_what_has_changed() {
    let mut cluster = with_fixed_keys(Cluster::on_loopback(3, 1, false), 3);
    let (mut client, keys) = (cluster.client(Options::new()), fixed_keys());
    [0, 1].into_iter().for_each(|node| cluster.kill(node));
    assert_stored(&mut client, &keys);
    store(&mut client, &keys[..7]);
    client.delete(&keys[7]).unwrap();
    cluster.start(0);
    cluster.start(1);
    cluster.settle();
    assert_eq!([0, 1].map(|node| report_of(&cluster, node).moves.copied_values), [7, 7]);
    [1, 2].into_iter().for_each(|node| cluster.kill(node));
    assert!(client.get(&keys[7]).unwrap().is_none());
    assert_stored(&mut client, &keys[8..]);
}

#[test]
fn a_paused_primary_that_wakes_without_etcd_serves_nothing_stale() {
    let mut cluster = Cluster::on_loopback(2, 1, true).replicated(2);
    let (mut client, key) = (cluster.client(Options::new()), cluster.keys_on(1, "k", 1).remove(0));
    client.put(&key, b"old").unwrap();
    let mut redis = Redis::among(&cluster.config(1).shards[0].listen);
    assert_eq!(redis.ask(&format!("STRLEN {key}")), Reply::Integer(3));
    cluster.server(1).process.signal(Signal::STOP);
    await_failover(&cluster, 1);
    assert_holds(&mut client, &key, b"old");
    client.put(&key, b"newer").unwrap();
    cluster.etcd.kill();
    std::thread::scope(|scope| {
        let asked = scope.spawn(|| redis.ask(&format!("GET {key}")));
        std::thread::sleep(std::time::Duration::from_millis(200));
        cluster.server(1).process.signal(Signal::CONT);
        let reply = asked.join().unwrap();
        assert!(matches!(reply, Reply::Error(_)), "{reply:?}");
    });
    assert_holds(&mut client, &key, b"newer");
}

#[test]
fn dbsize_counts_no_write_that_a_backup_lacks() {
    let mut cluster = Cluster::on_loopback(2, 1, true).replicated(2);
    let (keys, redis) = (cluster.keys_on(0, "k", 3), || Redis::among(&cluster.config(0).shards[0].listen));
    let (mut counter, mut writers) = (redis(), [redis(), redis(), redis()]);
    assert_eq!(counter.ask(&format!("SET {} old", keys[0])), Reply::ok());
    // Without etcd, the backup stays in the map.
    cluster.etcd.kill();
    cluster.server(1).process.signal(Signal::STOP);
    writers.iter().zip(&keys).for_each(|(writer, key)| writer.send(&encode(&["SET", key, "new"])));
    let stored = || report_of(&cluster, 0).drives.iter().map(|drive| drive.keys).sum::<u64>();
    wait_for("the primary's commits", || (stored() == 3).then_some(()));
    match counter.ask("DBSIZE") {
        Reply::Integer(count) => assert_eq!(count, 1),
        // On a slow machine the lease is over by now.
        refusal => refusal.assert_error("a backup does not answer"),
    }
    cluster.server(1).process.signal(Signal::CONT);
    writers.iter_mut().for_each(|writer| drop(writer.reply()));
    wait_for("the new count", || (counter.ask("DBSIZE") == Reply::Integer(3)).then_some(()));
}

#[test]
fn info_does_not_count_the_expiring_keys_of_a_backup_as_its_own() {
    let cluster = Cluster::on_loopback(2, 1, true).replicated(2);
    let mut redis = [0, 1].map(|node| Redis::among(&cluster.config(node).shards[0].listen));
    for (node, redis) in redis.iter_mut().enumerate() {
        assert_eq!(redis.ask(&format!("SETEX {} 100 value", cluster.keys_on(node, "k", 1)[0])), Reply::ok());
    }
    assert_eq!(redis[0].ask("INFO keyspace").text(), "# Keyspace\r\ndb0:keys=1\r\n");
}

#[test]
fn a_paused_primary_that_wakes_redirects_to_the_new_one() {
    let cluster = Cluster::on_loopback(2, 1, true).replicated(2);
    let (key, mut redis) =
        (cluster.keys_on(1, "k", 1).remove(0), Redis::among(&cluster.config(1).shards[0].listen));
    assert_eq!(redis.ask(&format!("STRLEN {key}")), Reply::Integer(0));
    cluster.server(1).process.signal(Signal::STOP);
    await_failover(&cluster, 1);
    std::thread::scope(|scope| {
        let asked = scope.spawn(|| redis.ask(&format!("GET {key}")));
        // Longer than it would wait for a silent backup.
        std::thread::sleep(std::time::Duration::from_secs(5));
        cluster.server(1).process.signal(Signal::CONT);
        asked.join().unwrap().assert_error(cluster.urls[0][0].rsplit("//").next().unwrap());
    });
}

#[test]
fn the_copies_of_a_node_that_stays_away_are_rebuilt_and_it_can_then_be_removed() {
    let mut cluster =
        with_fixed_keys(Cluster::on_loopback(4, 1, false).with("moves.rebuild_after = '10s'"), 2);
    let mut client = cluster.client(Options::new());
    cluster.kill(3);
    await_failover(&cluster, 3);
    let status =
        wait_for("a projection", || Some(cluster.status()).filter(|status| status["repair_s_left"].is_u64()));
    assert_eq!((&status["short_slots"], &status["replicas"]), (&json!(8192), &json!(2)));
    cluster.settle();
    assert!((0..3).all(|node| report_of(&cluster, node).moves.copied_values > 0));
    cluster.operate(&["remove", "douglas"]).succeeded();
    cluster.kill(0);
    assert_stored(&mut client, &fixed_keys());
}

#[test]
fn the_number_of_copies_changes_and_every_node_restarts_and_no_operation_fails() {
    let mut cluster = with_fixed_keys(Cluster::on_loopback(3, 1, false), 1);
    let mut client = under_load(&mut cluster, &[], |cluster| {
        for copies in ["3", "2"] {
            cluster.operate(&["replicas", copies]).succeeded();
        }
        for node in [0, 1, 2] {
            // It gets the signal twice, as from `timeout`.
            cluster.server(node).process.signal(Signal::TERM);
            std::thread::sleep(std::time::Duration::from_millis(20));
            cluster.servers[node].take().unwrap().stop();
            cluster.start(node);
        }
        cluster.settle();
    });
    let keys = 2 * client.list("").count() as u64;
    let stored =
        || column(&cluster.status()["shards"], "keys").iter().filter_map(|keys| keys.as_u64()).sum::<u64>();
    wait_for("two copies of each key, and no more", || (stored() == keys).then_some(()));
}

#[test]
fn copies_need_as_many_nodes_and_a_cache_keeps_one() {
    let cluster = Cluster::on_loopback(2, 2, false).replicated(2);
    let before = cluster.status();
    cluster.operate(&["replicas", "3"]).failed(1, &["3 copies need as many nodes", "only 2 nodes"]);
    cluster.operate(&["replicas", "4"]).failed(2, &["1..=3"]);
    cluster.operate(&["drain", "ash"]).failed(1, &["2 copies need as many nodes", "cluster replicas"]);
    cluster.operate(&["accept-loss", "ash"]).failed(1, &["reports no drive whose keys are lost"]);
    assert_eq!(cluster.status()["shards"], before["shards"]);
    let cache = Cluster::on_loopback(2, 1, false).with("when_full = 'evict'").started();
    cache.operate(&["replicas", "2"]).failed(1, &["a cache keeps one copy"]);
}

/// Changes the first of these bytes wherever the node's drives hold them.
fn damage(cluster: &Cluster, node: usize, bytes: &[u8]) {
    let mut places = 0;
    for name in ["drive-00.img", "drive-01.img"] {
        let path = cluster.folder_of(node).join(name);
        let file = std::fs::File::options().write(true).open(&path).unwrap();
        for (at, _) in std::fs::read(&path)
            .unwrap()
            .windows(bytes.len())
            .enumerate()
            .filter(|(_, found)| *found == bytes)
        {
            file.write_all_at(&[!bytes[0]], at as u64).and_then(|()| file.sync_all()).unwrap();
            places += 1;
        }
    }
    assert!(places > 0);
}

#[test]
fn a_get_repairs_a_damaged_value_from_the_other_copy_and_fails_only_if_that_is_damaged_too() {
    let cluster = Cluster::on_loopback(2, 1, true).replicated(2);
    let (mut client, key) = (cluster.client(Options::new()), cluster.keys_on(0, "k", 1).remove(0));
    let value = random_bytes(1, 3 * MIB + 1);
    let (version, middle) = (client.put(&key, &value).unwrap(), &value[2 * MIB + 5..][..16]);
    damage(&cluster, 0, middle);
    assert_holds(&mut client, &key, &value);
    damage(&cluster, 0, middle);
    let mut redis = Redis::among(&cluster.config(0).shards[0].listen);
    assert!(redis.ask(&format!("GET {key}")) == Reply::Bulk(value.clone()));
    let report = report_of(&cluster, 0);
    assert_eq!(report.member.unwrap().repaired_values, 2);
    assert!(report.drives.iter().all(|drive| drive.damaged_key_count == 0));
    assert_eq!(client.stat(&key).unwrap().unwrap().version, version);

    (0..2).for_each(|node| damage(&cluster, node, middle));
    assert_eq!(client.get(&key).unwrap_err().kind(), ErrorKind::Corrupt);
}

#[test]
fn the_scrub_repairs_a_backup() {
    let cluster = Cluster::on_loopback(2, 1, false);
    cluster.edit_config(1, |text| {
        text.replace("scrub.rate = \"off\"", "scrub = { rate = '64MiB/s', interval = '1s' }")
    });
    let mut cluster = cluster.replicated(2);
    let (mut client, key) = (cluster.client(Options::new()), cluster.keys_on(0, "k", 1).remove(0));
    let value = random_bytes(2, 20 * KIB);
    client.put(&key, &value).unwrap();
    damage(&cluster, 1, &value[..16]);
    wait_for("the repair", || (report_of(&cluster, 1).member.unwrap().repaired_values == 1).then_some(()));
    cluster.kill(0);
    assert_holds(&mut client, &key, &value);
}

/// While the node is down, so that no one can notice before it serves again.
fn replace_a_drive(cluster: &mut Cluster, node: usize) {
    cluster.kill(node);
    let drive = std::fs::File::create(cluster.folder_of(node).join("drive-00.img")).unwrap();
    drive.set_len(12 << 20).unwrap();
    let words = ["drive", "replace", "drive-00.img", "--accept-data-loss", "-c", "node.toml"];
    run(&mut nvmerail(&cluster.folder_of(node), &words)).succeeded();
    cluster.start(node);
}

#[test]
fn a_node_with_a_new_drive_or_with_all_erased_learns_its_keys_again() {
    let mut cluster = with_fixed_keys(Cluster::on_loopback(2, 1, false), 2);
    let (mut client, keys) = (cluster.client(Options::new()), fixed_keys());
    replace_a_drive(&mut cluster, 0);
    assert_stored(&mut client, &keys);
    cluster.settle();
    assert!((1..keys.len() as u64).contains(&report_of(&cluster, 0).moves.copied_values));

    cluster.kill(1);
    await_failover(&cluster, 1);
    let config = cluster.config(1);
    nvmerail::node::format(&config, &Vec::from_iter(config.drives().cloned())).unwrap();
    cluster.start(1);
    cluster.settle();
    cluster.kill(0);
    assert_stored(&mut client, &keys);
}

#[test]
fn a_last_copy_that_has_lost_a_drive_is_unavailable_and_erases_nothing_until_its_loss_is_accepted() {
    let mut cluster = with_fixed_keys(Cluster::on_loopback(2, 1, false), 2);
    let keys = fixed_keys();
    cluster.servers[1].take().unwrap().stop();
    replace_a_drive(&mut cluster, 0);
    cluster.start(1);
    let mut client = cluster.client(Options::new());
    let error = client.get(&keys[0]).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unavailable && error.to_string().contains("accept-loss ash"),
        "{error}"
    );
    std::thread::sleep(std::time::Duration::from_secs(3));
    assert_eq!(column(&cluster.status()["shards"], "keys")[1], keys.len());
    assert_eq!(report_of(&cluster, 0).member.unwrap().repair_s_left, None);

    cluster.operate(&["accept-loss", "ash"]).succeeded();
    cluster.settle();
    assert!((1..keys.len()).contains(&client.list("").count()));
}

#[test]
fn a_loss_is_not_accepted_while_a_copy_that_is_down_may_have_the_keys() {
    let mut cluster = with_fixed_keys(Cluster::on_loopback(2, 1, false), 2);
    cluster.kill(1);
    replace_a_drive(&mut cluster, 0);
    cluster
        .operate(&["accept-loss", "ash"])
        .failed(1, &["node birch has a copy", "remove birch --accept-data-loss"]);
    assert_eq!(cluster.status()["unavailable_slots"], 16_384);
    cluster.start(1);
    cluster.settle();
    assert_stored(&mut cluster.client(Options::new()), &fixed_keys());
}

#[test]
fn a_node_that_has_missed_its_failover_does_not_go_on_by_a_backup_of_etcd() {
    let mut cluster = Cluster::on_loopback(2, 1, false).replicated(2);
    let (mut client, key) = (cluster.client(Options::new()), cluster.keys_on(1, "k", 1).remove(0));
    let mut etcd = nvmerail_node::cluster::Etcd::new(&cluster.config(0).cluster).unwrap();
    client.put(&key, b"old").unwrap();
    let backup = etcd.read().unwrap().0;
    cluster.kill(1);
    await_failover(&cluster, 1);
    client.put(&key, b"new").unwrap();
    let revision = etcd.read().unwrap().1;
    etcd.swap(revision, &backup).unwrap().unwrap();

    cluster.start(1);
    std::thread::sleep(std::time::Duration::from_secs(5));
    assert_eq!(etcd.read().unwrap().0, backup);
    assert!(report_of(&cluster, 1).member.unwrap().etcd_error.unwrap().contains("another node has seen"));
    cluster.operate(&["restore", "--server", cluster.url()]).succeeded();
    cluster.settle();
    assert_holds(&mut cluster.server(1).client(Options::new()), &key, b"new");
}

#[test]
fn without_etcd_a_slot_is_served_while_all_of_its_copies_answer() {
    let mut cluster = with_fixed_keys(Cluster::on_loopback(2, 1, false), 2);
    let (mut client, own) = (cluster.client(Options::new()), cluster.keys_on(0, "k", 1).remove(0));
    cluster.etcd.kill();
    cluster.kill(1);
    assert_eq!(client.put(&own, b"").unwrap_err().kind(), ErrorKind::OutcomeUnknown);
    let error = client.get(&own).unwrap_err();
    assert!(error.to_string().contains("a backup of this slot does not answer"), "{error}");
    for node in [1, 0] {
        cluster.kill(node);
        cluster.start(node);
        let mut client = cluster.client(Options::new());
        assert_stored(&mut client, &fixed_keys());
        store(&mut client, &numbered("k", 20));
    }
}

#[test]
fn a_backup_that_is_nearly_full_has_writes_refused_and_keeps_its_copies() {
    let cluster = Cluster::on_loopback(2, 1, false).replicated(2);
    let (mut client, value) = (cluster.client(Options::new()), random_bytes(3, 200 * KIB));
    let keys = cluster.keys_on(0, "k", 200);
    let error = keys.iter().find_map(|key| client.put(key, &value).err()).unwrap();
    assert!(error.kind() == ErrorKind::Full && error.to_string().contains("node birch"), "{error}");
    assert_eq!(cluster.status()["short_slots"], 0);
    keys[..40].iter().for_each(|key| _ = client.delete(key).unwrap());
    wait_for("room", || client.put(&keys[0], &value).ok());
}
