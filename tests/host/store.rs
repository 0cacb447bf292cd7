//! What the store keeps, across restarts, checkpoints and full drives.

use std::collections::HashSet;
use std::fs;

use common::fixture::{EDGE_SIZES, KIB, MIB, Site, assert_holds, random_bytes, scaffold};
use common::program::wait_for;
use nvmerail::client::{Client, ErrorKind, MAX_VALUE, Operation};
use nvmerail::config::{Backend, Verify};
use nvmerail::node::Node;

use crate::repair::flip_bit;

fn free_bytes(node: &Node) -> u64 {
    node.status().drives().map(|drive| drive.free_bytes).sum()
}

/// Stores values until one does not fit, and returns their keys.
fn fill(client: &mut Client, prefix: &str, value: &[u8]) -> Vec<String> {
    let is_stored = |key: &String| match client.put(key, value) {
        Ok(_) => true,
        Err(error) => {
            let said = error.to_string();
            assert!(error.kind() == ErrorKind::Full && said.contains("drive-0.img is full"), "{said}");
            false
        }
    };
    (0..).map(|number| format!("{prefix}{number}")).take_while(is_stored).collect()
}

#[test]
fn values_written_through_one_backend_open_through_the_other_in_any_drive_order() {
    let mut site = Site::new(&scaffold());
    let (node, mut client) = site.start();
    EDGE_SIZES.iter().for_each(|&size| _ = client.put(size.to_string(), &random_bytes(1, size)).unwrap());
    node.stop().unwrap();
    site.config.backend = Backend::Sync;
    site.config.shards[0].drives.reverse();
    let (_node, mut client) = site.start();
    EDGE_SIZES.iter().for_each(|&size| assert_holds(&mut client, &size.to_string(), &random_bytes(1, size)));
}

#[test]
fn no_version_is_used_twice_even_after_a_delete_and_a_restart() {
    let (site, mut versions) = (Site::new(&scaffold()), HashSet::new());
    for _ in 0..3 {
        let (_node, mut client) = site.start();
        for _ in 0..3 {
            assert!(versions.insert(client.put("key", b"same").unwrap()));
            client.delete("key").unwrap();
        }
    }
}

#[test]
fn the_largest_value_streams_through_the_smallest_arena() {
    let mut site = Site::new(&scaffold().drives(1).drive_size(600 << 20));
    site.config.memory.per_worker = 4 << 20;
    let (_node, mut client) = site.start();
    let mut value = random_bytes(1, MAX_VALUE);
    client.put("largest", &value).unwrap();
    assert_holds(&mut client, "largest", &value);
    value.push(0);
    let refused = client.put("largest", &value).unwrap_err();
    assert!(refused.kind() == ErrorKind::Invalid && refused.to_string().contains("512 MiB"), "{refused}");
    assert_eq!(client.stat("largest").unwrap().unwrap().size, MAX_VALUE as u64);
}

#[test]
fn many_requests_of_every_size_all_finish_in_the_smallest_arena() {
    let mut site = Site::new(&scaffold().drive_size(96 << 20).workers(1));
    site.config.memory.per_worker = 5 << 20;
    let (node, mut client) = site.start();
    let sizes = EDGE_SIZES.repeat(4);
    for (key, (mut buffer, &size)) in
        (0u8..).zip(client.buffers(40, 9 * MIB).unwrap().into_iter().zip(&sizes))
    {
        buffer[..size].copy_from_slice(&random_bytes(key.into(), size));
        client.submit(Operation::put(&[key], buffer, size).tag(key.into()));
    }
    let stored: Vec<_> = std::iter::from_fn(|| client.wait()).collect();
    for (done, key) in stored.into_iter().zip(0u8..) {
        done.result.unwrap();
        client.submit(Operation::get(&[key], done.buffer.unwrap()).tag(key.into()));
    }
    while let Some(done) = client.wait() {
        let expected = random_bytes(done.tag, sizes[usize::try_from(done.tag).unwrap()]);
        assert!(done.buffer.unwrap()[..done.result.unwrap().len] == expected);
    }
    let waits = node.status().workers().next().unwrap().activity.clone();
    assert!(waits.memory_waits + waits.connection_waits + waits.drive_waits > 0);
}

#[test]
fn overwriting_reuses_space_and_the_journal_wraps_through_checkpoints() {
    let site = Site::new(&scaffold().drives(1).drive_size(8 << 20));
    let value = |turn: u64| random_bytes(turn, 40 * KIB + 100 * usize::try_from(turn % 50).unwrap());
    let (node, mut client) = site.start();
    let empty = free_bytes(&node);
    (0..1000).for_each(|turn| _ = client.put((turn % 20).to_string(), &value(turn)).unwrap());
    assert!(node.status().drives().all(|drive| drive.checkpoints >= 4));
    let used = empty - free_bytes(&node);
    node.stop().unwrap();

    let (node, mut client) = site.start();
    assert_eq!(empty - free_bytes(&node), used);
    for turn in 980..1000 {
        assert_holds(&mut client, &(turn % 20).to_string(), &value(turn));
        client.delete((turn % 20).to_string()).unwrap();
    }
    wait_for("all space to come back", || (free_bytes(&node) == empty).then_some(()));
}

#[test]
fn a_full_drive_refuses_writes_loses_nothing_and_still_deletes() {
    let site = Site::new(&scaffold().drives(1).drive_size(16 << 20));
    let (_node, mut client) = site.start();
    let value = random_bytes(1, MIB);
    let keys = fill(&mut client, "large/", &value);
    fill(&mut client, "small/", b"x");
    assert_eq!(client.put(&keys[0], b"new").unwrap_err().kind(), ErrorKind::Full);
    keys.iter().for_each(|key| assert_holds(&mut client, key, &value));
    assert!(client.delete(&keys[0]).unwrap());
    client.put("after", &value).unwrap();
}

#[test]
fn a_full_index_refuses_only_new_keys() {
    let site = Site::new(&scaffold().drives(1).max_keys(10));
    let (_node, mut client) = site.start();
    let keys = fill(&mut client, "", b"x");
    assert_eq!(keys.len(), 10);
    client.put(&keys[0], b"overwritten").unwrap();
    client.delete(&keys[1]).unwrap();
    client.put("new", b"x").unwrap();
}

#[test]
fn a_fragmented_drive_takes_a_large_value_without_compacting() {
    let site = Site::new(&scaffold().drives(1).drive_size(16 << 20));
    let (node, mut client) = site.start();
    let keys = fill(&mut client, "", &random_bytes(1, 100 * KIB));
    keys.iter().step_by(2).for_each(|key| assert!(client.delete(key).unwrap()));
    let large = random_bytes(2, 4 * MIB + 7);
    client.put("large", &large).unwrap();
    node.stop().unwrap();
    let (_node, mut client) = site.start();
    assert_holds(&mut client, "large", &large);
    let range = client.get_range("large", 170_000, 2 << 20).unwrap().unwrap();
    assert!(range.bytes == large[170_000..][..2 * MIB]);
    keys.iter()
        .skip(1)
        .step_by(2)
        .for_each(|key| assert_holds(&mut client, key, &random_bytes(1, 100 * KIB)));
}

#[test]
fn a_flipped_payload_bit_names_the_key_and_the_drive_and_spares_the_rest() {
    let mut site = Site::new(&scaffold().drives(1).drive_size(16 << 20));
    let (large, tiny) = (random_bytes(1, 3 * MIB), random_bytes(2, 100));
    let (node, mut client) = site.start();
    client.put("large", &large).and_then(|_| client.put("tiny", &tiny)).unwrap();
    client.put("bystander", b"fine").unwrap();
    node.stop().unwrap();
    flip_bit(&site, 0, &large[MIB + 70_000..][..16]);
    flip_bit(&site, 0, &tiny[50..]);

    for (verify, drive) in [
        (Verify::Crc, "drive-0.img"),
        (Verify::Off, "drive at position 0"),
        (Verify::Touch, "drive at position 0"),
    ] {
        site.config.verify = verify;
        let (_node, mut client) = site.start();
        for key in ["large", "tiny"] {
            let error = client.get(key).unwrap_err();
            let said = error.to_string();
            assert!(error.kind() == ErrorKind::Corrupt && said.contains(&format!("\"{key}\"")), "{said}");
            // The node always checks the sum of a value with no header.
            let drive = if key == "tiny" { "drive-0.img" } else { drive };
            assert!(said.contains(drive) && !said.contains("another record"), "{said}");
        }
        let beside_the_bit = client.get_range("large", (MIB + 70_001) as u64, 10);
        assert_eq!(beside_the_bit.unwrap_err().kind(), ErrorKind::Corrupt);
        assert!(client.get_range("large", 2 << 20, u64::MAX).unwrap().unwrap().bytes == large[2 * MIB..]);
        assert_holds(&mut client, "bystander", b"fine");
    }
}

#[test]
fn each_worker_is_pinned_to_its_own_cpu_and_no_other_thread_is() {
    let allowed = |path: String| {
        let status = fs::read_to_string(path).unwrap();
        status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap().trim().to_owned()
    };
    let before = allowed("/proc/thread-self/status".to_owned());
    let site = Site::new(&scaffold());
    let (node, _client) = site.start();
    for worker in node.status().workers() {
        assert_eq!(allowed(format!("/proc/self/task/{}/status", worker.thread_id)), worker.cpu.to_string());
    }
    assert_eq!(allowed("/proc/thread-self/status".to_owned()), before);
}

#[test]
fn an_sqpoll_thread_gets_a_cpu_that_no_worker_has_or_the_node_does_not_start() {
    let mut site = Site::new(&scaffold().workers(1));
    site.config.uring.sqpoll = true;
    let node = Node::start(&site.config).unwrap();
    let worker = node.status().shards[0].workers[0].clone();
    let poller = wait_for("the thread to take its name", || {
        let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
        let mut statuses = tasks.filter_map(|task| fs::read_to_string(task.path().join("status")).ok());
        statuses.find(|status| status.contains(&format!("iou-sqp-{}\n", worker.thread_id)))
    });
    let cpus = poller.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap();
    assert_ne!(cpus.trim().parse::<usize>().unwrap(), worker.cpu);
    drop(node);

    site.config.shards[0].workers =
        Some(rustix::thread::sched_getaffinity(None).unwrap().count() as usize / 2 + 1);
    assert!(Node::start(&site.config).err().unwrap().to_string().contains("a second CPU for each worker"));
}
