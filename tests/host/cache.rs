//! `when_full = "evict"`.

use common::fixture::{KIB, MIB, Site, assert_holds, random_bytes};
use common::program::{nvmerail, run, wait_for};
use common::raw::{Raw, TOKEN, kind, op, request};
use common::resp::{Redis, Reply, encode, with_redis};
use nvmerail::client::{Client, DriveStatus, ErrorKind, Operation};
use nvmerail::config::WhenFull;
use nvmerail::node::{Node, Scaffold, make_cache};

fn cache() -> Scaffold {
    with_redis().when_full(WhenFull::Evict)
}

fn total(node: &Node, figure: fn(&DriveStatus) -> u64) -> u64 {
    node.status().drives().map(figure).sum()
}

/// Writes five times the capacity in rounds of `store`, which returns its count and its bytes, and
/// reads some keys between the rounds.
fn overfill(node: &Node, client: &mut Client, mut store: impl FnMut(&mut Client, u64) -> (u64, usize)) {
    let hot = Vec::from_iter((0..20).map(|key| (format!("hot{key}"), random_bytes(key, 50 * KIB))));
    hot.iter().for_each(|(key, value)| _ = client.put(key, value).unwrap());
    client.put("cold", b"never read").unwrap();
    let (capacity, mut stored, mut written) = (total(node, |drive| drive.capacity_bytes), 21, 0);
    while written < 5 * capacity {
        let (count, bytes) = store(client, stored);
        (stored, written) = (stored + count, written + bytes as u64);
        hot.iter().for_each(|(key, value)| assert_holds(client, key, value));
    }
    assert!(client.get("cold").unwrap().is_none());
    wait_for("room ahead of need, and every key to be counted", || {
        let has_space = node.status().drives().all(|drive| drive.free_bytes >= drive.capacity_bytes / 24);
        (has_space && total(node, |drive| drive.keys + drive.evictions) == stored).then_some(())
    });
    assert!(total(node, |drive| drive.free_bytes) < capacity / 3, "far more was evicted than needed");
}

#[test]
fn five_times_the_capacity_in_mixed_sizes_is_never_refused_and_keys_that_are_read_stay() {
    let site = Site::new(&cache());
    let (node, mut client) = site.start();
    let (mut buffers, mut random) = (client.buffers(24, 2 * MIB).unwrap(), fastrand::Rng::with_seed(1));
    overfill(&node, &mut client, |client, first| {
        let mut bytes = 0;
        for (key, buffer) in (first..).zip(buffers.drain(..)) {
            let size = random.usize(..=2 * MIB) >> random.u8(..8);
            client.submit(Operation::put(&key.to_le_bytes(), buffer, size));
            bytes += size;
        }
        while let Some(done) = client.wait() {
            done.result.unwrap();
            buffers.extend(done.buffer);
        }
        (24, bytes)
    });
    let status = run(&mut nvmerail(site.folder.path(), &["status", "-s", &node.addresses()[0].to_string()]));
    let counted = format!("cache      {} values evicted", total(&node, |drive| drive.evictions));
    assert!(String::from_utf8_lossy(&status.stdout).contains(&counted));

    let listed = |client: &mut Client| Vec::from_iter(client.list("").map(|entry| entry.unwrap().key));
    let before = listed(&mut client);
    drop(node);
    assert_eq!(listed(&mut site.start().1), before, "an evicted key has come back, or a kept one has gone");
}

#[test]
fn only_a_command_that_says_so_turns_a_store_with_keys_into_a_cache() {
    let mut site = Site::new(&with_redis().drives(2));
    let command = |site: &Site, name| run(&mut nvmerail(site.folder.path(), &[name, "-c", "node.toml"]));
    let become_a = |site: &mut Site, from: &str, to: &str| site.edit(|text| text.replace(from, to));
    // With no key there is nothing to lose.
    drop(site.start());
    become_a(&mut site, "\"refuse", "\"evict");
    drop(site.start());

    become_a(&mut site, "\"evict", "\"refuse");
    let (node, mut client) = site.start();
    let stored =
        (0..).take_while(|key: &u64| client.put(key.to_string(), &[1; 200 * KIB]).is_ok()).count() as u64;
    drop(node);
    command(&site, "make-cache").failed(2, &["when_full", "evict"]);
    become_a(&mut site, "\"refuse", "\"evict");
    let images = |site: &Site| {
        [0, 1].map(|drive| std::fs::read(site.folder.path().join(format!("drive-{drive}.img"))).unwrap())
    };
    let before = images(&site);
    command(&site, "serve").failed(1, &["keys of a store", "nvmerail make-cache"]);
    assert!(images(&site) == before);

    command(&site, "make-cache").succeeded();
    let (node, _) = site.start();
    wait_for("evictions", || (total(&node, |drive| drive.keys) < stored).then_some(()));
}

#[test]
fn a_store_s_drive_that_was_missing_when_the_others_became_a_cache_joins_only_by_that_command() {
    let mut site = Site::new(&with_redis().drives(2));
    let (node, mut client) = site.start();
    (0..40).for_each(|key| _ = client.put(key.to_string(), b"x").unwrap());
    drop(node);
    let [drive, away] = ["drive-1.img", "away"].map(|name| site.folder.path().join(name));
    std::fs::rename(&drive, &away).unwrap();
    site.config.when_full = WhenFull::Evict;
    make_cache(&site.config).unwrap();

    let (node, _) = site.start();
    std::fs::rename(&away, &drive).unwrap();
    let is_refused =
        |drive: &DriveStatus| drive.remount_error.as_ref().is_some_and(|why| why.contains("make-cache"));
    wait_for("the refusal", || node.status().drives().any(is_refused).then_some(()));
    drop(node);
    assert!(Node::start(&site.config).err().unwrap().to_string().contains("drive-1.img holds"));
    make_cache(&site.config).unwrap();
    assert_eq!(total(&site.start().0, |drive| drive.keys), 40);
}

#[test]
fn what_was_read_before_a_checkpoint_is_still_the_last_to_go_after_a_restart() {
    let site = Site::new(&cache().drives(1).max_keys(400));
    let (node, mut client) = site.start();
    (0..300).for_each(|key| _ = client.put(format!("old/{key}"), b"x").unwrap());
    let write_two_checkpoints = |client: &mut Client| {
        let before = total(&node, |drive| drive.checkpoints);
        while total(&node, |drive| drive.checkpoints) < before + 2 {
            client.put("filler", b"x").unwrap();
        }
    };
    write_two_checkpoints(&mut client);
    (0..20).for_each(|key| assert_holds(&mut client, &format!("old/{key}"), b"x"));
    write_two_checkpoints(&mut client);
    drop(node);
    let (_node, mut client) = site.start();
    (0..300).for_each(|key| _ = client.put(format!("new/{key}"), b"x").unwrap());
    let kept = |client: &mut Client, keys: std::ops::Range<u32>| {
        keys.filter(|key| client.stat(format!("old/{key}")).unwrap().is_some()).count()
    };
    assert_eq!((kept(&mut client, 0..20), kept(&mut client, 20..200)), (20, 0));
}

#[test]
fn the_same_holds_over_redis() {
    let site = Site::new(&cache());
    let (node, mut client) = site.start();
    let (mut redis, value) = (Redis::to(&node), random_bytes(1, MIB));
    overfill(&node, &mut client, |_, first| {
        (first..first + 8).for_each(|key| redis.send(&encode(&[&b"SET"[..], &key.to_le_bytes(), &value])));
        (0..8).for_each(|_| assert_eq!(redis.reply(), Reply::ok()));
        (8, 8 * MIB)
    });
    let info = redis.ask("INFO").text();
    assert!(info.contains(&format!("evicted_keys:{}\r\n", total(&node, |drive| drive.evictions))), "{info}");
    assert!(
        info.contains("keyspace_misses:1\r\n") && info.contains("maxmemory_policy:allkeys-lru"),
        "{info}"
    );
}

#[test]
fn more_writes_at_once_than_the_drive_holds_do_not_push_the_newest_values_out() {
    let site = Site::new(&cache().drives(1));
    let (_node, mut client) = site.start();
    (0..25u8).for_each(|key| _ = client.put([key], &vec![key; MIB]).unwrap());
    for (key, buffer) in (100u8..).zip(client.buffers(100, MIB).unwrap()) {
        client.submit(Operation::put(&[key], buffer, MIB));
    }
    let mut finished = 0;
    while let Some(done) = client.wait() {
        finished += usize::from(done.result.is_ok());
    }
    assert!(finished == 100 && client.list("").count() >= 18);
}

#[test]
fn a_full_index_evicts_too_whether_by_count_or_by_the_length_of_its_keys() {
    for key_len in [8, 1000] {
        let site = Site::new(&cache().drives(1).max_keys(200));
        let (node, mut client) = site.start();
        let mut redis = Redis::to(&node);
        client.put("hot", b"stays").unwrap();
        for round in 0..50 {
            (0..20)
                .for_each(|key| redis.send(&encode(&["SET", &format!("{:key_len$}", 20 * round + key), ""])));
            (0..20).for_each(|_| assert_eq!(redis.reply(), Reply::ok()));
            assert_holds(&mut client, "hot", b"stays");
        }
        assert_eq!(total(&node, |drive| drive.keys + drive.evictions), 1001);
        assert!(total(&node, |drive| drive.keys) == 200 || key_len == 1000);
    }
}

#[test]
fn a_large_value_finds_space_among_scattered_pages_and_one_that_could_never_fit_evicts_nothing() {
    let site = Site::new(&cache().drives(1).drive_size(16 << 20));
    let (node, mut client) = site.start();
    let mut redis = Redis::to(&node);
    let keys = total(&node, |drive| drive.capacity_bytes) / 4096 * 7 / 8;
    for (command, step) in [("SET KEY 1", 1), ("DEL KEY", 2)] {
        let lines = (0..keys).step_by(step).map(|key| command.replace("KEY", &key.to_string()) + "\r\n");
        redis.send(String::from_iter(lines).as_bytes());
        (0..keys).step_by(step).for_each(|_| assert!(!matches!(redis.reply(), Reply::Error(_))));
    }
    let error = client.put("huge", &vec![0; 16 * MIB]).unwrap_err();
    assert!(error.kind() == ErrorKind::Full && error.to_string().contains("split the value"), "{error}");
    assert_eq!(total(&node, |drive| drive.evictions), 0);
    for size in [4 * MIB, 11 * MIB, 11 * MIB] {
        let value = random_bytes(1, size);
        client.put("large", &value).unwrap();
        assert_holds(&mut client, "large", &value);
    }
}

#[test]
fn nothing_is_evicted_for_a_write_that_must_wait_for_an_upload_in_any_case() {
    let site = Site::new(&cache().drives(1));
    let (node, mut client) = site.start();
    client.put("small", b"stays").unwrap();
    let [mut slow, mut waiting] = [(); 2].map(|()| Redis::to(&node));
    let set = encode(&[&b"SET"[..], b"large", &vec![1; 15 * MIB]]);
    slow.send(&set[..MIB]);
    let free = total(&node, |drive| drive.free_bytes);
    slow.send(&set[MIB..2 * MIB]);
    wait_for("its space", || (total(&node, |drive| drive.free_bytes) < free).then_some(()));
    waiting.send(&set[..2 * MIB]);
    // Longer than evictions pause for transfers.
    std::thread::sleep(std::time::Duration::from_secs(2));
    assert_holds(&mut client, "small", b"stays");
    slow.send(&set[2 * MIB..]);
    waiting.send(&set[2 * MIB..]);
    assert_eq!([slow.reply(), waiting.reply()], [Reply::ok(), Reply::ok()]);
}

#[test]
fn a_cache_evicts_only_for_bytes_that_have_arrived() {
    let mut site = Site::new(&cache().drives(1).drive_size(256 << 20));
    let token = site.folder.path().join("secret");
    std::fs::write(&token, TOKEN).unwrap();
    site.config.token_file = Some(token);
    let (node, mut client) = site.start();
    (0..700u32).for_each(|key| _ = client.put(key.to_le_bytes(), &[1; 300 * KIB]).unwrap());
    let evicted = || total(&node, |drive| drive.evicted_bytes);
    assert_eq!(evicted(), 0);

    let set = encode(&[&b"SET"[..], b"huge", &random_bytes(1, 200 * MIB)]);
    let [silent, mut slow] = [(); 2].map(|()| Redis::to(&node));
    silent.send(&set[..33]);
    let mut native = Raw::open(&node.addresses()[0].to_string(), 0);
    native.send(&request(0, op::PUT, b"huge", 200 * MIB));
    native.expect(kind::PULL);
    // Longer than evictions pause for transfers.
    std::thread::sleep(std::time::Duration::from_secs(2));
    assert_eq!(evicted(), 0);
    drop((silent, native));

    slow.send(&set[..60 * MIB]);
    wait_for("evictions for those bytes", || (evicted() > 0).then_some(()));
    assert!(evicted() < 60 << 20);
    slow.send(&set[60 * MIB..]);
    assert_eq!(slow.reply(), Reply::ok());
    assert_holds(&mut client, "huge", &random_bytes(1, 200 * MIB));
}

#[test]
fn large_values_that_together_exceed_the_drive_all_get_in() {
    let site = Site::new(&cache().drives(1));
    let (_node, mut client) = site.start();
    for (key, buffer) in (0u8..).zip(client.buffers(12, 13 * MIB).unwrap()) {
        client.submit(Operation::put(&[key], buffer, 13 * MIB));
    }
    assert_eq!(std::iter::from_fn(|| client.wait()).filter(|done| done.result.is_ok()).count(), 12);
}

#[test]
fn smaller_values_pass_large_ones_that_are_slow_or_must_wait() {
    let site = Site::new(&cache().drives(1).drive_size(64 << 20));
    let (node, mut client) = site.start();
    let set = encode(&[&b"SET"[..], b"large", &vec![1; 16 * MIB]]);
    let mut large = [(); 2].map(|()| Redis::to(&node));
    large.iter().for_each(|redis| redis.send(&set[..2 * MIB]));
    wait_for("their bytes", || {
        (node.status().workers().map(|worker| worker.activity.bytes_in).sum::<u64>() == 2 << 20).then_some(())
    });
    // If each had to wait, the two that hold memory would be cut off meanwhile.
    (0..8u8).for_each(|key| _ = client.put([key], &vec![key; 2 * MIB]).unwrap());
    std::thread::scope(|scope| {
        large.iter().for_each(|redis| _ = scope.spawn(|| redis.send(&set[2 * MIB..])))
    });
    large.iter_mut().for_each(|redis| assert_eq!(redis.reply(), Reply::ok()));
}

#[test]
fn a_touch_counts_as_a_use_and_a_stat_does_not() {
    let site = Site::new(&cache());
    let (node, mut client) = site.start();
    ["touched", "only seen"].iter().for_each(|key| _ = client.put(key, &[1; 50 * KIB]).unwrap());
    for key in 0..3 * total(&node, |drive| drive.capacity_bytes) / MIB as u64 {
        client.put(key.to_le_bytes(), &vec![2; MIB]).unwrap();
        client.stat("only seen").and(client.touch("touched")).unwrap();
    }
    assert!(client.stat("touched").unwrap().is_some() && client.stat("only seen").unwrap().is_none());
}
