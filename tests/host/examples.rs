//! The files in `config/`.

use std::path::{Path, PathBuf};

use nvmerail::config::Config;

fn example(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("config").join(name)
}

/// The drives and workers of each shard.
fn shape(config: &Config) -> Vec<(usize, usize)> {
    config.shards.iter().map(|shard| (shard.drives.len(), shard.worker_count())).collect()
}

#[test]
fn every_example_loads_and_has_the_shape_that_it_is_named_for() {
    let nodes = [
        ("laptop.toml", &[(2, 1)][..]),
        ("one-nic.toml", &[(8, 4)]),
        ("reference-node.toml", &[(8, 8), (8, 8)]),
    ];
    for (name, expected) in nodes {
        assert_eq!(shape(&Config::load(example(name)).unwrap()), expected, "{name}");
    }
    let files =
        std::fs::read_dir(example("")).unwrap().filter(|entry| entry.as_ref().unwrap().path().is_file());
    assert_eq!(files.count(), nodes.len(), "an example has no test");
}
