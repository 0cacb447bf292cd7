//! Drives that earlier releases wrote. The images in `tests/data` never change.

use std::fs::{self, File};
use std::io;

use common::fixture::{KIB, MIB, Site};
use common::program::{nvmerail, run};
use flate2::read::GzDecoder;
use nvmerail::client::ErrorKind;
use nvmerail::config::{Config, WhenFull};
use nvmerail::node::Node;

/// No two pages of it are alike, and yet it compresses well.
fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| (seed + at / 1000).to_le_bytes()[at % 2]).collect()
}

/// What `format-1` holds: first the values of its checkpoint, and then those of its journal.
///
/// Every tenth of the small keys was deleted after the checkpoint, and `replaced` was stored before it too.
fn version_1_values() -> Vec<(Vec<u8>, Vec<u8>)> {
    let small = (0..150)
        .filter(|key| key % 10 != 0)
        .map(|key| (format!("small/{key}").into_bytes(), pattern(key, key)));
    let others = [
        (b"large".to_vec(), 2 * MIB + 1),
        (vec![b'k'; 1024], 3000),
        (b"empty".to_vec(), 0),
        (b"\0\xff\n".to_vec(), 64 * KIB + 1),
        (b"replaced".to_vec(), 4 * KIB),
    ];
    small.chain(others.map(|(key, len)| (key, pattern(len, len)))).collect()
}

/// What `format-2` holds. It was filled with `page/N`, which caused checkpoints, and every other one was deleted.
/// So `scattered` lies in 16 extents. Only the first two values have headers.
fn version_2_values() -> Vec<(Vec<u8>, Vec<u8>)> {
    let pages = (1..296).step_by(2).map(|key| (format!("page/{key}").into_bytes(), pattern(key, 4 * KIB)));
    let others = [
        (b"large".to_vec(), MIB + 1),
        (b"\0\xff\n".to_vec(), 64 * KIB + 1),
        (vec![b'k'; 1024], 3000),
        (b"empty".to_vec(), 0),
        (b"whole".to_vec(), 64 * KIB),
        (b"scattered".to_vec(), 64 * KIB - 1),
        (b"replaced".to_vec(), 1),
    ];
    others.map(|(key, len)| (key, pattern(len, len))).into_iter().chain(pages).collect()
}

fn site_with(image: &str) -> Site {
    let folder = tempfile::tempdir().unwrap();
    let (drive, config) = (folder.path().join("drive.img"), folder.path().join("node.toml"));
    let image = File::open(format!("{}/tests/data/{image}.img.gz", env!("CARGO_MANIFEST_DIR"))).unwrap();
    io::copy(&mut GzDecoder::new(image), &mut File::create(&drive).unwrap()).unwrap();
    let text =
        "memory.per_worker = '16MiB'\n[[shard]]\nlisten = ['tcp://127.0.0.1:0']\ndrives = ['drive.img']";
    fs::write(&config, text).unwrap();
    Site { config: Config::load(config).unwrap(), folder }
}

fn bytes_of(site: &Site) -> Vec<u8> {
    fs::read(site.folder.path().join("drive.img")).unwrap()
}

fn opens_whole_and_takes_writes(site: &Site, mut expected: Vec<(Vec<u8>, Vec<u8>)>) {
    for round in 0..2 {
        let before = bytes_of(site);
        let checked =
            run(&mut nvmerail(site.folder.path(), &["check", "--json", "-c", "node.toml"])).succeeded();
        assert_eq!(checked.json()["verdict"], "ok");
        assert!(bytes_of(site) == before, "check has written to the drive");
        let (node, mut client) = site.start();
        assert!(
            client.list("").count() == expected.len()
                && node.status().drives().all(|drive| drive.checkpoints > 0)
        );
        for (key, value) in &expected {
            assert!(client.get(key).unwrap().unwrap().bytes == *value, "{}", key.escape_ascii());
        }
        for size in [MIB, 4 * KIB] {
            let (key, value) = (format!("new/{round}/{size}"), pattern(1, size));
            client.put(&key, &value).unwrap();
            expected.push((key.into(), value));
        }
    }
    assert_eq!(bytes_of(site)[8], 2);
}

#[test]
fn a_drive_of_format_1_opens_whole_and_takes_writes() {
    let site = site_with("format-1");
    assert_eq!(bytes_of(&site)[8], 1);
    opens_whole_and_takes_writes(&site, version_1_values());
}

#[test]
fn a_drive_of_format_2_opens_whole_and_takes_writes() {
    opens_whole_and_takes_writes(&site_with("format-2"), version_2_values());
}

#[test]
fn a_full_drive_of_format_1_opens_whole_with_its_versions_and_then_holds_twice_as_many_small_values() {
    let site = site_with("format-1-full");
    let (node, mut client) = site.start();
    assert!(node.status().drives().all(|drive| drive.free_bytes == 0 && drive.keys == 171));
    for number in 0..171 {
        let key = format!("page/{number}");
        let found = client.get(&key).unwrap().unwrap();
        assert!(
            found.bytes == pattern(number, 4 * KIB) && found.version.to_u64() == (1 << 40) + number as u64
        );
        client.delete(&key).unwrap();
        (0..2).for_each(|nth| _ = client.put(format!("{key}/{nth}"), &found.bytes).unwrap());
    }
}

#[test]
fn every_value_of_a_drive_of_format_1_whose_index_is_full_can_still_be_overwritten() {
    let site = site_with("format-1-long-keys");
    let (_node, mut client) = site.start();
    let keys = Vec::from_iter(client.list("").map(|entry| entry.unwrap().key));
    assert_eq!(client.put([b'n'; 1000], b"x").unwrap_err().kind(), ErrorKind::Full);
    keys.iter().for_each(|key| _ = client.put(key, b"new").unwrap());
    assert!(keys.len() > 50 && keys.iter().all(|key| client.get(key).unwrap().unwrap().bytes == b"new"));
}

#[test]
fn a_cache_of_format_1_needs_no_command_unless_it_is_as_full_as_only_a_store_gets() {
    for (image, starts) in [("format-1", true), ("format-1-full", false)] {
        let mut site = site_with(image);
        site.config.when_full = WhenFull::Evict;
        let refusal = Node::start(&site.config).err().map(|error| error.to_string());
        assert_eq!(refusal.is_none(), starts, "{refusal:?}");
        assert!(refusal.is_none_or(|text| text.contains("make-cache") && bytes_of(&site)[8] == 1));
    }
}
