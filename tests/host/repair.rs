//! Damage on a drive: finding it with `check` and the scrub, and repairing the metadata.

use std::fs::{self, File, OpenOptions};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use common::fixture::{KIB, MIB, Site, assert_holds, random_bytes, scaffold};
use common::program::{nvmerail, run, wait_for};
use nvmerail::client::{Client, DriveState, DriveStatus, ErrorKind};
use nvmerail::node::Node;

const PAGE: usize = 4 * KIB;

fn image(site: &Site, drive: usize) -> PathBuf {
    site.folder.path().join(format!("drive-{drive}.img"))
}

fn overwrite(site: &Site, drive: usize, at: usize, bytes: &[u8]) {
    let file: File = OpenOptions::new().write(true).open(image(site, drive)).unwrap();
    file.write_all_at(bytes, at as u64).and_then(|()| file.sync_all()).unwrap();
}

/// Flips one bit where `needle` lies on a drive.
pub fn flip_bit(site: &Site, drive: usize, needle: &[u8]) {
    let at = fs::read(image(site, drive)).unwrap().windows(needle.len()).position(|found| found == needle);
    overwrite(site, drive, at.unwrap(), &[needle[0] ^ 4]);
}

/// The byte offsets of the two copies of the first drive's newest page with this magic, skipping `back`.
fn copies_of(site: &Site, magic: &[u8; 4], back: usize) -> [usize; 2] {
    let bytes = fs::read(image(site, 0)).unwrap();
    let number = |at: usize| u64::from_le_bytes(bytes[at..at + 8].try_into().unwrap());
    let mut pages: Vec<_> =
        (0..bytes.len()).step_by(PAGE).filter(|&at| bytes[at..].starts_with(magic)).collect();
    let (group, sequence) = (32, 24);
    pages.sort_by_key(|&at| std::cmp::Reverse((number(at + group), number(at + sequence))));
    [pages[2 * back], pages[2 * back + 1]]
}

/// One drive, with a checkpoint and some journal after it.
fn used_site() -> Site {
    let site = Site::new(&scaffold().drives(1).drive_size(16 << 20));
    let (_node, mut client) = site.start();
    (0..150u8).for_each(|key| _ = client.put([b'k', key], &[key; 100]).unwrap());
    assert_eq!(client.status().unwrap().shards[0].drives[0].checkpoints, 1);
    site
}

fn assert_whole(client: &mut Client) {
    (0..150u8).for_each(|key| assert_eq!(client.get([b'k', key]).unwrap().unwrap().bytes, [key; 100]));
}

fn scrubbing(site: &mut Site) -> (Node, Client) {
    (site.config.scrub.rate, site.config.scrub.interval) = (Some(1 << 30), Duration::from_millis(1));
    site.start()
}

fn drive(node: &Node) -> DriveStatus {
    node.status().shards[0].drives[0].clone()
}

fn after_a_whole_pass(node: &Node) -> DriveStatus {
    let passes = drive(node).scrub_passes;
    wait_for("the scrub", || Some(drive(node)).filter(|drive| drive.scrub_passes >= passes + 2))
}

const METADATA: [&[u8; 4]; 4] = [b"NVRS", b"NVRH", b"NVRC", b"NVRJ"];

#[test]
fn a_start_rewrites_either_copy_of_any_metadata_from_the_other() {
    let site = used_site();
    for (magic, copy) in METADATA.into_iter().flat_map(|magic| [(magic, 0), (magic, 1)]) {
        let places = copies_of(&site, magic, 0);
        overwrite(&site, 0, places[copy] + 100, b"rot");
        let checked =
            run(&mut nvmerail(site.folder.path(), &["check", "-c", "node.toml", "--json"])).succeeded();
        assert_eq!(checked.json()["verdict"], "repairable");
        let (node, mut client) = site.start();
        assert_eq!(drive(&node).repaired_pages, 1);
        assert_whole(&mut client);
        let bytes = fs::read(image(&site, 0)).unwrap();
        assert!(bytes[places[0]..][..PAGE] == bytes[places[1]..][..PAGE]);
    }
}

#[test]
fn the_scrub_rewrites_either_copy_of_any_metadata_while_the_node_serves() {
    let mut site = used_site();
    let (node, mut client) = scrubbing(&mut site);
    for copy in 0..2 {
        let before = fs::read(image(&site, 0)).unwrap();
        METADATA
            .map(|magic| copies_of(&site, magic, 0)[copy])
            .into_iter()
            .for_each(|at| overwrite(&site, 0, at + 100, b"rot"));
        wait_for("four repairs", || (drive(&node).repaired_pages == 4 + 4 * copy as u64).then_some(()));
        wait_for("their writes", || (fs::read(image(&site, 0)).unwrap() == before).then_some(()));
    }
    assert_whole(&mut client);
}

#[test]
fn a_running_node_makes_good_the_loss_of_both_copies_with_a_checkpoint() {
    let mut site = used_site();
    let (node, _) = scrubbing(&mut site);
    copies_of(&site, b"NVRJ", 3).into_iter().for_each(|at| overwrite(&site, 0, at, &[0; PAGE]));
    wait_for("a checkpoint", || (drive(&node).checkpoints == 2).then_some(()));
    node.stop().unwrap();
    assert_whole(&mut site.start().1);
}

#[test]
fn losing_both_copies_of_the_checkpoint_falls_back_to_the_one_before() {
    let site = used_site();
    copies_of(&site, b"NVRC", 0).into_iter().for_each(|at| overwrite(&site, 0, at, &[0; PAGE]));
    assert_whole(&mut site.start().1);
}

#[test]
fn a_gap_in_both_copies_of_the_journal_fails_the_drive_instead_of_hiding_writes() {
    let site = used_site();
    copies_of(&site, b"NVRJ", 3).into_iter().for_each(|at| overwrite(&site, 0, at, &[0; PAGE]));
    for command in ["serve", "check"] {
        let ended = run(&mut nvmerail(site.folder.path(), &[command, "-c", "node.toml"])).failed(1, &[]);
        let said = ended.stderr + &String::from_utf8_lossy(&ended.stdout);
        assert!(said.contains("drive-0.img is damaged: a page of its journal"), "{said}");
    }
}

/// Stores four values, and damages a payload block of one and the header of another.
fn damage_two_values(site: &Site) {
    let (large, (node, mut client)) = (random_bytes(1, 3 * MIB), site.start());
    for (key, value) in
        [("large\n", &large[..]), ("the small one", &large[..MIB / 8]), ("fine", b"yes"), ("empty", b"")]
    {
        client.put(key, value).unwrap();
    }
    node.stop().unwrap();
    flip_bit(site, 0, &large[2 * MIB + 5..][..16]);
    flip_bit(site, 0, b"the small one\0\0");
}

#[test]
fn check_lists_exactly_the_damaged_keys_and_writes_nothing() {
    let site = used_site();
    let check = || run(&mut nvmerail(site.folder.path(), &["check", "-c", "node.toml", "--json"]));
    assert_eq!(check().succeeded().json()["verdict"], "ok");
    damage_two_values(&site);
    let before = fs::read(image(&site, 0)).unwrap();
    let report = check().failed(1, &["2 damaged keys"]).json();
    let damaged = report["drives"][0]["damaged"].as_array().unwrap();
    assert_eq!(damaged.iter().map(|entry| &entry["key"]).collect::<Vec<_>>(), ["large\n", "the small one"]);
    assert_eq!(report["drives"][0]["keys"], 154);
    assert!(fs::read(image(&site, 0)).unwrap() == before);

    let _running = site.start();
    check().failed(1, &["drive-0.img", "in use"]);
}

#[test]
fn the_scrub_lists_exactly_the_damaged_keys_until_they_read_back() {
    let mut site = used_site();
    damage_two_values(&site);
    let (node, mut client) = scrubbing(&mut site);
    let found = after_a_whole_pass(&node);
    assert_eq!(found.damaged_keys, [r"large\x0a", "the small one"]);
    assert_eq!((found.state, found.damaged_key_count), (DriveState::Ok, 2));
    let url = node.addresses()[0].to_string();
    let shown = run(&mut nvmerail(site.folder.path(), &["status", "-s", &url])).succeeded().stdout;
    let shown = String::from_utf8(shown).unwrap();
    assert!(shown.contains("key \"the small one\" is damaged"), "{shown}");
    assert!(shown.contains("scrub      up to 1 GiB/s from each drive"), "{shown}");
    assert!(shown.contains("; a pass takes about "), "{shown}");

    assert_eq!(client.get("large\n").unwrap_err().kind(), ErrorKind::Corrupt);
    client.put("large\n", b"anew").unwrap();
    // The damage passes.
    flip_bit(&site, 0, b"phe small one\0\0");
    assert_eq!(after_a_whole_pass(&node).damaged_key_count, 0);
    assert_holds(&mut client, "fine", b"yes");
}
