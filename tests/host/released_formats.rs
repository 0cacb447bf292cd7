//! Drives that earlier releases wrote. The images in `tests/data` never change.

use std::fs::{self, File};
use std::io;

use common::fixture::{KIB, MIB, Site};
use common::program::{nvmerail, run};
use flate2::read::GzDecoder;
use nvmerail::config::Config;

/// No two pages of it are alike, and yet it compresses well.
fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| (seed + at / 1000).to_le_bytes()[at % 2]).collect()
}

/// What the image holds: first the values of its checkpoint, and then those of its journal.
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

#[test]
fn a_drive_of_format_version_1_opens_whole_and_takes_writes() {
    let folder = tempfile::tempdir().unwrap();
    let (drive, config) = (folder.path().join("drive.img"), folder.path().join("node.toml"));
    let image = File::open(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/format-1.img.gz")).unwrap();
    io::copy(&mut GzDecoder::new(image), &mut File::create(&drive).unwrap()).unwrap();
    assert_eq!(fs::read(&drive).unwrap()[8..12], 1u32.to_le_bytes());
    fs::write(
        &config,
        "memory.per_worker = '16MiB'\n[[shard]]\nlisten = ['tcp://127.0.0.1:0']\ndrives = ['drive.img']",
    )
    .unwrap();
    let site = Site { config: Config::load(config).unwrap(), folder };

    let mut expected = version_1_values();
    for round in 0..2 {
        let checked =
            run(&mut nvmerail(site.folder.path(), &["check", "--json", "-c", "node.toml"])).succeeded();
        assert_eq!(checked.json()["verdict"], "ok");
        let (node, mut client) = site.start();
        assert!(
            client.list("").count() == expected.len()
                && node.status().drives().all(|drive| drive.checkpoints > 0)
        );
        for (key, value) in &expected {
            assert!(client.get(key).unwrap().unwrap().bytes == *value, "{}", key.escape_ascii());
        }
        expected.push((vec![b'n', round], pattern(1, MIB)));
        client.put([b'n', round], &pattern(1, MIB)).unwrap();
    }
}
