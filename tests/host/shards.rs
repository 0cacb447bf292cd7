//! One node with two shards, in no cluster.

use std::fs::{self, File};

use common::fixture::{Site, assert_stored, scaffold, store};
use common::program::{Ended, Server, nvmerail, run};
use nvmerail::client::{Client, ErrorKind, Options};
use nvmerail::node::Node;

/// Drives 0 and 1 are the first shard's, 2 and 3 the second's.
fn site() -> Site {
    Site::new(&scaffold().shards(2).drive_size(16 << 20))
}

/// Stores some keys, and returns those of each shard.
fn fill(client: &mut Client) -> [Vec<String>; 2] {
    let keys: Vec<_> = (0..60).map(|number| format!("k{number}")).collect();
    store(client, &keys);
    [0, 1].map(|shard| keys.iter().filter(|key| client.map().shard_of(key) == shard).cloned().collect())
}

fn fill_and_stop(site: &Site) -> [Vec<String>; 2] {
    let (_node, mut client) = site.start();
    fill(&mut client)
}

fn assert_stored_after_a_start(site: &Site, keys: &[String]) {
    let (_node, mut client) = site.start();
    assert_stored(&mut client, keys);
}

fn on_config(site: &Site, arguments: &[&str]) -> Ended {
    run(nvmerail(site.folder.path(), arguments).args(["-c", "node.toml"]))
}

#[test]
fn a_node_with_no_map_splits_the_slots_evenly_and_each_command_covers_both_shards() {
    let site = site();
    let (node, mut client) = site.start();
    let keys = fill(&mut client);
    for (shard, slots) in client.status().unwrap().shards.iter().zip(["0-8191", "8192-16383"]) {
        let held: u64 = shard.drives.iter().map(|drive| drive.keys).sum();
        assert_eq!((&*shard.slots, held), (slots, keys[shard.number].len() as u64));
    }
    assert_stored(&mut Client::connect(&node.addresses()[1].to_string()).unwrap(), &keys.concat());
    node.stop().unwrap();

    let arguments =
        ["bench", "--local", "--json", "--op", "mixed", "--size", "8KiB", "--keys", "33", "--depth", "1,8"];
    let report = on_config(&site, &[&arguments[..], &["--time", "200ms"]].concat()).succeeded().json();
    let mut parts =
        report["runs"].as_array().unwrap().iter().flat_map(|run| [&run["shards"][0], &run["shards"][1]]);
    assert!(parts.all(|part| part["ops"].as_u64() > Some(0)), "{report}");
    let checked = nvmerail_node::check(&site.config).unwrap();
    assert_eq!((checked.len(), checked.iter().map(|drive| drive.keys).sum::<u64>()), (4, 60));
}

#[test]
fn dropping_a_shard_from_the_config_is_refused_even_if_the_other_is_empty() {
    let mut site = site();
    let (node, mut client) = site.start();
    assert_eq!(client.map().shard_of("k1"), 1);
    client.put("k1", b"").unwrap();
    node.stop().unwrap();
    site.config.shards.pop();
    let said = Node::start(&site.config).unwrap_err().to_string();
    assert!(said.contains("slots 0-16383 in place of 0-8191") && said.contains("strand"), "{said}");
}

#[test]
fn adding_a_shard_is_refused_while_the_first_has_no_drive_in_sight() {
    let site = site();
    let mut alone = site.config.clone();
    alone.shards.pop();
    Node::start(&alone).unwrap().stop().unwrap();
    ["drive-0.img", "drive-1.img"]
        .iter()
        .for_each(|name| fs::remove_file(site.folder.path().join(name)).unwrap());
    on_config(&site, &["serve"]).failed(1, &["keys of shard 0 that cannot be seen", "bring its drives back"]);
}

#[test]
fn format_writes_to_no_shard_while_one_holds_data() {
    let site = site();
    let keys = fill_and_stop(&site);
    on_config(&site, &["format", "--destroy", "drive-0.img", "--destroy", "drive-1.img"])
        .failed(1, &["drive-2.img"]);
    on_config(&site, &["format", "--shard", "2"]).failed(2, &["no shard 2"]);
    assert_stored_after_a_start(&site, &keys.concat());
}

#[test]
fn one_file_under_two_names_in_two_shards_is_refused() {
    let site = site();
    let [first, third] = ["drive-0.img", "drive-2.img"].map(|name| site.folder.path().join(name));
    fs::remove_file(&third).and_then(|()| fs::hard_link(first, third)).unwrap();
    on_config(&site, &["serve"]).failed(1, &["drive-0.img", "drive-2.img"]);
}

#[test]
fn a_drive_is_replaced_through_the_other_shard() {
    let site = site();
    let keys = fill_and_stop(&site);
    File::create(site.folder.path().join("drive-3.img")).unwrap().set_len(16 << 20).unwrap();
    let server = Server::start(site.folder.path());
    assert!(server.status.degraded);
    let order = ["drive", "replace", "drive-3.img", "--accept-data-loss", "-s", &server.url()];
    run(&mut nvmerail(site.folder.path(), &order)).succeeded();
    store(&mut server.client(Options::new()), &keys[1]);
    server.stop();
    assert_stored_after_a_start(&site, &keys.concat());
}

#[test]
fn a_shard_that_has_lost_every_drive_leaves_the_other_serving_and_can_be_made_anew() {
    let site = site();
    let keys = fill_and_stop(&site);
    let drives = ["drive-2.img", "drive-3.img"].map(|name| site.folder.path().join(name));
    drives.iter().for_each(|drive| fs::remove_file(drive).unwrap());
    let (node, mut client) = site.start();
    assert_stored(&mut client, &keys[0]);
    for error in [client.get(&keys[1][0]).err(), client.list("").find_map(Result::err)].map(Option::unwrap) {
        assert!(error.kind() == ErrorKind::Unavailable && error.to_string().contains(".img"), "{error}");
    }
    node.stop().unwrap();

    drives.iter().for_each(|drive| File::create(drive).unwrap().set_len(16 << 20).unwrap());
    on_config(&site, &["drive", "replace", "drive-2.img", "--accept-data-loss"])
        .failed(1, &["format --shard 1"]);
    on_config(&site, &["format", "--shard", "1"]).succeeded();
    let (_node, mut client) = site.start();
    assert_stored(&mut client, &keys[0]);
    assert!(client.get(&keys[1][0]).unwrap().is_none() && !client.status().unwrap().degraded);
}
