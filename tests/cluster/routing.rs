//! A cluster over TCP: one address reaches all of it, and a node that is down costs only its keys.

use std::time::Duration;

use common::cluster::Cluster;
use common::fixture::{KIB, MIB, assert_stored, random_bytes, store};
use common::ledger::Ledger;
use common::program::{column, wait_for};
use common::raw::{Raw, kind, op, request};
use common::stalled_node::freeze;
use nvmerail::client::{ErrorKind, Operation, Options};
use rustix::process::Signal;
use serde_json::{Value, json};

const NICS: [&str; 2] = ["127.0.0.2", "127.0.0.3"];

#[test]
fn one_address_reaches_every_key_worker_and_report() {
    let cluster = Cluster::on_loopback(3, 2, false).started();
    let mut client = cluster.client(Options::new().nics(NICS));
    assert_eq!((client.map(), client.max_in_flight()), (&cluster.map(), 6 * 2 * 2 * 128));
    let mut keys: Vec<_> = (0..300).map(|number| format!("k/{number}")).collect();
    store(&mut client, &keys);
    assert_stored(&mut cluster.server(2).client(Options::new().single_connection()), &keys);

    let status = client.cluster_status().unwrap();
    for shard in status.nodes.iter().flat_map(|node| &node.status.as_ref().unwrap().shards) {
        let expected = keys.iter().filter(|key| client.map().shard_of(key) == shard.number).count();
        assert_eq!(shard.drives.iter().map(|drive| drive.keys).sum::<u64>(), expected as u64);
        assert!(
            shard.workers.iter().all(|worker| worker.activity.puts > 0 && worker.activity.redirects == 0)
        );
    }

    let (mut paged, mut cursor) = (Vec::new(), Some(0));
    while let Some(at) = cursor {
        let page = client.list_page("k/", at, 7).unwrap();
        paged.extend(page.entries.into_iter().map(|entry| String::from_utf8(entry.key).unwrap()));
        cursor = page.next;
    }
    [&mut keys, &mut paged].into_iter().for_each(|list| list.sort());
    assert_eq!(paged, keys);
    assert_eq!(client.list_page("", u64::MAX, 1).unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(cluster.command(&["ls"]).succeeded().stdout, (keys.join("\n") + "\n").into_bytes());

    let report = cluster.command(&["status", "--json"]).succeeded().json();
    assert_eq!((&report["name"], &report["cluster"]["degraded"]), (&json!("ash"), &json!(false)));
    assert_eq!(column(&report["cluster"]["nodes"], "slots"), ["0-5460", "5461-10921", "10922-16383"]);
    assert!(cluster.command(&["status", "--json", "--node-only"]).succeeded().json()["cluster"].is_null());
}

#[test]
fn bench_covers_the_cluster_and_its_parts_add_up() {
    let cluster = Cluster::on_loopback(2, 2, false).started();
    let nics = NICS.join(",");
    for threads in ["1", "2", "3"] {
        let shape =
            ["--threads", threads, "--nic", &nics, "--size", "8KiB", "--depth", "6", "--time", "200ms"];
        let report =
            cluster.command(&[&["bench", "--json", "--keys", "64"], &shape[..]].concat()).succeeded().json();
        let run = &report["runs"][0];
        assert_eq!(column(&run["shards"], "node"), ["ash", "ash", "birch", "birch"]);
        assert_eq!(column(&run["nics"], "nic"), NICS);
        for parts in ["shards", "nics"] {
            let ops: Vec<_> = column(&run[parts], "ops").iter().map(|ops| ops.as_u64().unwrap()).collect();
            assert!(!ops.contains(&0) && run["ops"] == ops.iter().sum::<u64>(), "{run}");
        }
    }
    assert_eq!(cluster.command(&["ls"]).succeeded().stdout, b"");
    cluster.command(&["bench", "--nic", "nonesuch0"]).failed(2, &["no NIC \"nonesuch0\"", "lo (127.0.0.1)"]);
    cluster.command(&["bench", "--nic", "lo,127.0.0.1"]).failed(2, &["named twice"]);
}

#[test]
fn a_request_at_the_wrong_shard_is_redirected_and_changes_nothing() {
    let cluster = Cluster::on_loopback(2, 1, false).started();
    let keys = cluster.keys_on(1, "k", 1);
    let mut client = cluster.client(Options::new());
    store(&mut client, &keys);
    let mut raw = Raw::open(&cluster.urls[0][0], 0);
    for (op, length) in [(op::GET, 9), (op::STAT, 0), (op::DELETE, 0), (op::PUT, 0), (op::PUT, MIB)] {
        raw.send(&request(0, op, keys[0].as_bytes(), length));
        let reply = raw.expect(kind::REPLY);
        assert_eq!((reply.status(), &reply.message[16..24]), (11, &1_u64.to_le_bytes()[..]));
        assert!(reply.text().ends_with(&format!("shard 1, at {}", cluster.urls[1][0])), "{}", reply.text());
    }
    assert_stored(&mut client, &keys);
    let status = client.status().unwrap();
    assert_eq!(
        (status.shards[0].workers[0].activity.redirects, status.drives().map(|drive| drive.keys).sum()),
        (5, 0_u64)
    );

    raw.send(&request(0, op::MAP, b"", 0));
    let map: Value = serde_json::from_slice(&raw.expect(kind::REPLY).payload).unwrap();
    assert_eq!(map[1], json!({ "node": "birch", "addresses": cluster.urls[1], "slots": "8192-16383" }));
}

#[test]
fn a_node_that_is_down_costs_only_its_keys_and_is_named() {
    let mut cluster = Cluster::on_loopback(3, 2, false).started();
    let keys = [0, 1, 2].map(|node| cluster.keys_on(node, "k", 12));
    let mut client = cluster.client(Options::new());
    store(&mut client, &keys.concat());

    let (mut ledger, mut ended) = (Ledger::new(64, 64 * KIB), 0);
    ledger.write(&mut client, |error| {
        ended += 1;
        if ended == 100 {
            cluster.kill(1);
        }
        assert!(
            error.is_none_or(|error| ended > 100 && error.to_string().contains("node birch")),
            "{error:?}"
        );
        ended < 600
    });
    for client in [&mut client, &mut cluster.client(Options::new())] {
        for key in &keys[1] {
            for error in [client.get(key).err(), client.put(key, b"").err()].map(Option::unwrap) {
                assert!(
                    error.kind() == ErrorKind::Unavailable && error.to_string().contains("node birch"),
                    "{error}"
                );
            }
        }
        [0, 2].into_iter().for_each(|node| assert_stored(client, &keys[node]));
    }
    cluster.command(&["get", &keys[1][0]]).failed(1, &["node birch", "nvmerail serve"]);
    assert_eq!(cluster.command(&["ls"]).failed(1, &["node birch"]).stdout, b"");
    cluster.command(&["bench"]).failed(1, &["node birch"]);
    let report = cluster.command(&["status", "--json"]).succeeded().json();
    let is_down: Vec<_> = column(&report["cluster"]["nodes"], "status").iter().map(Value::is_null).collect();
    assert_eq!((is_down, &report["cluster"]["degraded"]), (vec![false, true, false], &json!(true)));

    cluster.start(1);
    assert_stored(&mut client, &keys[1]);
    ledger.verify(&mut client);
}

#[test]
fn a_node_that_does_not_answer_holds_up_no_other_node_s_keys() {
    let cluster = Cluster::on_loopback(2, 1, false).started();
    let [near, far] = [0, 1].map(|node| cluster.keys_on(node, "k", 8));
    store(&mut cluster.client(Options::new()), &[&near[..], &far].concat());
    freeze(&cluster.server(1).process);

    // The dial outlasts the test, so all that ends here ends while it hangs.
    let mut client = cluster.client(Options::new().single_connection().timeout(Duration::from_secs(3600)));
    client.submit(Operation::stat(far[0].as_bytes()));
    assert_stored(&mut client, &near);
    assert!(client.poll().is_none() && client.outstanding() == 1);

    let mut hasty = cluster.client(Options::new().timeout(Duration::from_secs(2)));
    let error = hasty.get(&far[0]).unwrap_err();
    assert!(error.kind() == ErrorKind::Unavailable && error.to_string().contains("node birch"), "{error}");
    hasty.submit(Operation::stat(far[1].as_bytes()));
    assert_eq!(
        hasty.poll().expect("a known outage is waited for").result.unwrap_err().kind(),
        ErrorKind::Unavailable
    );

    cluster.server(1).process.signal(Signal::CONT);
    client.wait().unwrap().result.unwrap();
    wait_for("the node to be back", || hasty.stat(&far[0]).ok());
}

#[test]
fn small_reads_go_around_the_worker_and_the_nic_that_have_a_large_one() {
    let cluster = Cluster::on_loopback(1, 1, false).started();
    let mut client = cluster.client(Options::new().nics(NICS));
    client.put("large", &random_bytes(1, 4 * MIB)).unwrap();
    client.put("small", b"").unwrap();
    let (large, small) = (client.buffers(1, 4 * MIB).unwrap().remove(0), client.buffers(20, KIB).unwrap());
    // Nothing ends while the node is frozen, so what is outstanding only grows.
    freeze(&cluster.server(0).process);
    client.submit(Operation::get(b"large", large).tag(1));
    small.into_iter().for_each(|buffer| client.submit(Operation::get(b"small", buffer)));
    cluster.server(0).process.signal(Signal::CONT);

    let ended: Vec<_> =
        std::iter::from_fn(|| client.wait()).map(|done| (done.tag, done.nic.unwrap())).collect();
    let (_, busy_nic) = *ended.iter().find(|(tag, _)| *tag == 1).unwrap();
    assert_eq!(ended.iter().filter(|(_, nic)| *nic == busy_nic).count(), 1);
    let mut gets: Vec<_> = client.status().unwrap().workers().map(|worker| worker.activity.gets).collect();
    gets.sort_unstable();
    assert_eq!(gets, [1, 20]);
}
