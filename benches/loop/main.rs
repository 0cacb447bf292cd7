//! What the worker's loop costs by itself, and what one pass over memory costs.
//!
//! `cargo bench --bench loop -- [loop | memory] [ROUNDS]` prints a line of JSON for each round.

mod free;

use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use nvmerail::client::{Client, Operation};
use nvmerail::config::{Config, Pages};
use nvmerail::node::{Node, Scaffold};
use nvmerail_node::start_local;
use nvmerail_proto::checksum::{block_crcs, touch};
use nvmerail_sys::memory::{Arena, Region};
use serde_json::json;

use self::free::Free;

/// As many as `nvmerail bench` takes for small values.
const KEYS: u64 = 65_536;
const VALUE: usize = 64;
/// Each value starts with it, which tells it from metadata.
const MARK: &[u8] = b"loop";
const DEPTH: usize = 32;
const MIB: usize = 1 << 20;

fn key(number: u64) -> [u8; 16] {
    (u128::from(number) << 64 | 0x706f_6f6c).to_le_bytes()
}

fn main() {
    let words: Vec<_> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let rounds = words.iter().find_map(|word| word.parse().ok()).unwrap_or(5);
    let wants = |part: &str| {
        words.iter().any(|word| word == part) || words.iter().all(|word| word.parse::<u32>().is_ok())
    };
    assert!(wants("loop") || wants("memory"), "usage: cargo bench --bench loop -- [loop | memory] [ROUNDS]");
    if wants("loop") {
        let folder = tempfile::tempdir().unwrap();
        let scaffold = Scaffold::new().drives(1).drive_size(400 << 20).max_keys(2 * KEYS);
        let config = scaffold.listen(["tcp://127.0.0.1:0".parse().unwrap()]).create(folder.path()).unwrap();
        fill(&config);
        let free = Free::new(&std::fs::read(folder.path().join("drive-0.img")).unwrap());
        for _ in 0..rounds {
            let [one, two] = [1, 2].map(|workers| gets_per_second(&config, &free, workers));
            println!(
                "{}",
                json!({ "ns_per_get": 1e9 / one, "gets_per_s": one, "gets_per_s_on_two_workers": two })
            );
        }
    }
    if wants("memory") {
        passes_over_memory(rounds);
    }
}

fn fill(config: &Config) {
    let node = Node::start(config).unwrap();
    let mut client = Client::connect(&node.addresses()[0].to_string()).unwrap();
    let mut buffers = client.buffers(128, VALUE).unwrap();
    buffers.iter_mut().for_each(|buffer| buffer[..MARK.len()].copy_from_slice(MARK));
    for number in 0..KEYS {
        let buffer = buffers
            .pop()
            .or_else(|| client.wait().and_then(|done| done.result.map(|_| done.buffer).unwrap()));
        client.submit(Operation::put(&key(number), buffer.unwrap(), VALUE));
    }
    while let Some(done) = client.wait() {
        done.result.unwrap();
    }
}

fn gets_per_second(config: &Config, free: &Free, workers: usize) -> f64 {
    let mut config = config.clone();
    (config.shards[0].workers, config.scrub.rate) = (Some(workers), Some(0));
    let node = start_local(&config, Arc::new(free.clone())).unwrap();
    let count_after = |pause| {
        std::thread::sleep(Duration::from_millis(pause));
        (free.answered.load(Ordering::Relaxed), Instant::now())
    };
    let ((before, began), (after, ended)) = (count_after(200), count_after(1000));
    assert!(after > before && !node.status().degraded, "the node did not serve");
    node.stop().unwrap();
    (after - before) as f64 / (ended - began).as_secs_f64()
}

/// The microseconds for 1 MiB of a gibibyte, which no cache holds.
fn passes_over_memory(rounds: u32) {
    let arena = Arena::new(Region::map(1 << 30, Pages::Auto, None, &mut Vec::new()).unwrap());
    let mut records: Vec<_> = std::iter::from_fn(|| arena.take(MIB)).collect();
    records.iter_mut().for_each(|record| fastrand::fill(record));
    fastrand::shuffle(&mut records);
    let time = |pass: &dyn Fn(&[u8])| {
        let began = Instant::now();
        records.iter().for_each(|record| pass(record));
        began.elapsed().as_secs_f64() * 1e6 / records.len() as f64
    };
    let crc = |record: &[u8]| block_crcs(black_box(record)).for_each(|crc| _ = black_box(crc));
    for _ in 0..rounds {
        let (uncached, loaded, cached) =
            (time(&crc), time(&touch), time(&|_| (0..4).for_each(|_| crc(&records[0][..MIB / 4]))));
        println!(
            "{}",
            json!({ "pages": arena.region().pages(), "crc_us": uncached, "touch_us": loaded, "cached_crc_us": cached })
        );
    }
}
