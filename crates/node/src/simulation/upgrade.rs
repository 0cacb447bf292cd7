//! Drives that format 1 wrote, with the power cut at every step of their upgrade.

use std::collections::BTreeMap;
use std::io::Read;
use std::time::Duration;

use super::machine::{Hardware, Machine};
use super::medium::Odds;
use super::scenario::Scenario;
use nvmerail_client::{Client, Completion, Operation, Version};
use nvmerail_device::PageNo;
use nvmerail_proto::limits::{CHUNK, PAGE};
use nvmerail_proto::wire::{Listed, Op};
use nvmerail_store::{Layout, Superblock};

type Contents = BTreeMap<Vec<u8>, (Version, Vec<u8>)>;

fn image(name: &str) -> Vec<u8> {
    let path = format!("{}/../../tests/data/{name}.img.gz", env!("CARGO_MANIFEST_DIR"));
    let mut bytes = Vec::new();
    flate2::read::GzDecoder::new(std::fs::File::open(path).unwrap()).read_to_end(&mut bytes).unwrap();
    bytes
}

fn holding<'a>(image: &[u8], hardware: &'a Hardware, seed: u64) -> Machine<'a> {
    let (layout, mut random) =
        (Superblock::decode(image.first_chunk().unwrap()).unwrap().layout, fastrand::Rng::with_seed(seed));
    let (layouts, odds) = (vec![layout], Odds::default());
    let scenario = Scenario {
        layouts,
        odds,
        tail: 6,
        quota: u64::MAX,
        index_limit: u64::MAX,
        ..Scenario::from(&mut random)
    };
    let machine = Machine::new(scenario, random, hardware);
    let mut medium = machine.media[0].borrow_mut();
    medium.write(PageNo(0), image).unwrap();
    let written = medium.completed_writes();
    medium.flush(written).unwrap();
    drop(medium);
    machine
}

fn formats(machine: &Machine<'_>) -> [Option<u32>; 2] {
    let mut medium = machine.media[0].borrow_mut();
    Layout::superblocks(medium.layout.total_pages).map(|at| {
        let mut page = [0; PAGE];
        medium.read(at, &mut page).unwrap();
        Superblock::decode(&page).ok().map(|found| found.version)
    })
}

fn run(machine: &mut Machine<'_>, client: &mut Client, operation: Operation<'_>) -> Completion {
    client.submit(operation);
    let done = (0..100_000).find_map(|_| {
        machine.step();
        client.poll()
    });
    done.expect("no answer came")
}

fn contents(machine: &mut Machine<'_>) -> Contents {
    let mut client = machine.connect(Duration::from_secs(3600));
    let buffer = client.buffers(1, 3 * CHUNK).unwrap().pop();
    let mut done = run(machine, &mut client, Operation::new(Op::List, b"", buffer));
    let page = &done.buffer.as_ref().unwrap()[..done.result.as_ref().unwrap().len];
    let keys = Vec::from_iter(Listed::decode_all(page).unwrap().iter().map(|entry| entry.key.to_vec()));
    let read = |key: Vec<u8>| {
        done = run(machine, &mut client, Operation::get(&key, done.buffer.take().unwrap()));
        let outcome = done.result.as_ref().unwrap();
        (key, (outcome.version, done.buffer.as_ref().unwrap()[..outcome.len].to_vec()))
    };
    keys.into_iter().map(read).collect()
}

/// `tests/host/released_formats.rs` checks what an upgrade that is left alone gives.
#[test]
fn a_drive_of_format_1_opens_whole_wherever_its_upgrade_is_cut_short_even_if_it_is_full() {
    let hardware = Hardware::new();
    for (name, keys) in [("format-1", 140), ("format-1-full", 171)] {
        let (image, mut halfway) = (image(name), 0);
        let expected = {
            let mut machine = holding(&image, &hardware, 0);
            assert!(formats(&machine) == [Some(1); 2] && machine.boot(usize::MAX));
            contents(&mut machine)
        };
        assert_eq!(expected.len(), keys);
        for seed in 0..3 {
            for ios in 1.. {
                let mut machine = holding(&image, &hardware, 1000 * seed + ios as u64);
                let is_up = machine.boot(ios);
                machine.crash(true);
                halfway += u32::from(formats(&machine)[0] != formats(&machine)[1]);
                if !machine.boot(ios) {
                    machine.crash(true);
                    assert!(machine.boot(usize::MAX));
                }
                assert!(
                    contents(&mut machine) == expected && formats(&machine) == [Some(2); 2],
                    "{name}, {ios} I/Os"
                );
                if is_up {
                    break;
                }
            }
        }
        assert!(halfway > 0, "no crash came between the two superblocks");
    }
}
