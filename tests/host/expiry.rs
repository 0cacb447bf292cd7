//! Values that expire, and those that are pinned in a cache. The simulator sets the clock back.

use std::time::{Duration, SystemTime};

use common::fixture::{KIB, MIB, Site, assert_holds, numbered, random_bytes};
use common::program::{nvmerail, run, wait_for};
use common::resp::{Redis, Reply, with_redis};
use nvmerail::client::{Condition, ErrorKind, Expiry, FileWriter, MAX_PLAIN_FILE, Operation};
use nvmerail::config::WhenFull;
use nvmerail::node::{Node, make_cache};

const HOUR: Duration = Duration::from_secs(3600);
const PAST: Expiry = Expiry::At(SystemTime::UNIX_EPOCH);

fn wait_for_all_room(node: &Node) {
    let is_empty =
        || node.status().drives().all(|drive| drive.free_bytes == drive.capacity_bytes && drive.keys == 0);
    wait_for("the room", || is_empty().then_some(()));
}

#[test]
fn an_expired_key_is_gone_for_every_command() {
    let site = Site::new(&with_redis());
    let (node, mut client) = site.start();
    let mut redis = Redis::to(&node);
    let array = |items| Reply::Many('*', items);
    for (line, expected) in [
        ("GET key", Reply::Null),
        ("GETDEL key", Reply::Null),
        ("MGET key key", array(vec![Reply::Null; 2])),
        ("EXISTS key key", Reply::Integer(0)),
        ("TOUCH key", Reply::Integer(0)),
        ("STRLEN key", Reply::Integer(0)),
        ("MEMORY USAGE key", Reply::Null),
        ("TTL key", Reply::Integer(-2)),
        ("PERSIST key", Reply::Integer(0)),
        ("EXPIRE key 100", Reply::Integer(0)),
        ("DEL key", Reply::Integer(0)),
        ("SET key new XX", Reply::Null),
        ("DBSIZE", Reply::Integer(0)),
        ("KEYS *", array(Vec::new())),
        ("SETNX key new", Reply::Integer(1)),
    ] {
        client.put_with("key", b"old", |put| put.expiring(PAST)).unwrap();
        assert_eq!(redis.ask(line), expected, "{line}");
        let stored: u64 = node.status().drives().map(|drive| drive.keys).sum();
        assert_eq!(
            stored,
            u64::from(line.starts_with("SETNX")),
            "{line} was answered before the key was deleted"
        );
    }
    client.put_with("key", b"old", |put| put.expiring(PAST)).unwrap();
    assert_eq!(client.list("").count(), 0);
}

#[test]
fn a_time_of_expiry_outlives_a_restart_and_the_room_returns_without_a_read() {
    let mut site = Site::new(&with_redis().drive_size(96 << 20));
    site.config.upload_timeout = Duration::from_secs(3);
    let (node, mut client) = site.start();
    let (keys, mut writer) =
        (numbered("key", 300), FileWriter::new("file", Condition::Always).expiring(Expiry::After(HOUR)));
    keys.iter().for_each(|key| {
        _ = client.put_with(key, &[1; 9 * KIB], |put| put.expiring(Expiry::After(HOUR))).unwrap()
    });
    writer.copy_from(&mut client, &vec![1; MAX_PLAIN_FILE + 1][..]).unwrap();
    writer.finish(&mut client).unwrap();
    let file = client.open("file").unwrap().unwrap();
    let expires_at = client.lifetime("file").unwrap().unwrap().expires_at();
    client.rename(&file, "renamed").unwrap();
    drop(node);

    let (node, mut client) = site.start();
    assert!(expires_at.is_some() && client.lifetime("renamed").unwrap().unwrap().expires_at() == expires_at);
    assert_eq!(node.status().drives().map(|drive| drive.expiring_keys).sum::<u64>(), 301);
    for key in keys.iter().map(String::as_str).chain(["renamed"]) {
        assert!(client.expire(key, Expiry::After(Duration::from_millis(200))).unwrap());
    }
    wait_for_all_room(&node);
}

#[test]
fn a_read_that_is_under_way_outlasts_a_change_of_the_time_and_the_expiry_itself() {
    let site = Site::new(&with_redis().drives(1).drive_size(96 << 20));
    let (node, mut client) = site.start();
    let (mut redis, value) = (Redis::to(&node), random_bytes(1, 40 * MIB));
    client.put("key", &value).unwrap();
    redis.send(b"GET key\r\n");
    redis.socket().peek(&mut [0]).unwrap();
    for expiry in [Expiry::After(HOUR), Expiry::After(2 * HOUR), Expiry::Never, PAST] {
        assert!(client.expire("key", expiry).unwrap());
    }
    client.put("other", &vec![0; 30 * MIB]).unwrap();
    assert_eq!(redis.reply(), Reply::Bulk(value));
    client.delete("other").unwrap();
    wait_for_all_room(&node);
}

#[test]
fn a_cache_evicts_no_pinned_value_and_pins_no_more_than_a_quarter() {
    let site = Site::new(&with_redis().when_full(WhenFull::Evict).drives(1).drive_size(320 << 20));
    let (node, mut client) = site.start();
    let (file, mut writer) =
        (random_bytes(1, MAX_PLAIN_FILE + 1), FileWriter::new("file", Condition::Always).pinned());
    writer.copy_from(&mut client, &file[..]).unwrap();
    writer.finish(&mut client).unwrap();
    assert_eq!(Redis::to(&node).ask("SET marker done PIN"), Reply::ok());
    let refusal = client.put_with("more", &vec![1; 20 * MIB], |put| put.pinned()).unwrap_err();
    assert!(refusal.kind() == ErrorKind::Full && refusal.to_string().contains("a quarter"), "{refusal}");
    client.put_with("released", b"pinned", |put| put.pinned()).unwrap();
    client.put("released", b"no more").unwrap();
    drop(node);

    let (_node, mut client) = site.start();
    let too_large = client.put("large", &vec![1; 250 * MIB]).unwrap_err();
    assert!(too_large.to_string().contains("pinned"), "{too_large}");
    numbered("chunk", 80).iter().for_each(|key| _ = client.put(key, &file[..8 * MIB]).unwrap());
    assert_holds(&mut client, "marker", b"done");
    assert_holds(&mut client, "file", &file);
    assert_eq!(client.stat("released").unwrap(), None);
    // Its record is still there, or this would fail.
    let file = client.open("file").unwrap().unwrap();
    client.rename(&file, "renamed").unwrap();
    assert!(client.lifetime("renamed").unwrap().unwrap().is_pinned());
}

#[test]
fn a_store_with_more_pins_than_a_cache_takes_stays_a_store() {
    let site = Site::new(&with_redis().drives(1).drive_size(64 << 20));
    site.start().1.put_with("key", &vec![1; 20 * MIB], |put| put.pinned()).unwrap();
    let mut as_a_cache = site.config.clone();
    as_a_cache.when_full = WhenFull::Evict;
    let refusal = make_cache(&as_a_cache).unwrap_err().to_string();
    assert!(refusal.contains("a quarter"), "{refusal}");
    site.start().1.delete("key").unwrap();
    make_cache(&as_a_cache).unwrap();
}

#[test]
fn the_commands_set_and_show_a_time_of_expiry_and_a_pin() {
    let site = Site::new(&with_redis());
    let (node, mut client) = site.start();
    let url = node.addresses()[0].to_string();
    let command = |words: &str| {
        run(nvmerail(site.folder.path(), &Vec::from_iter(words.split(' '))).env("NVMERAIL_SERVER", &url))
    };
    let ttl = |key: &str| command(&format!("stat --json {key}")).succeeded().json()["ttl_s"].as_f64();
    std::fs::create_dir(site.folder.path().join("tree")).unwrap();
    std::fs::write(site.folder.path().join("tree/leaf"), "green").unwrap();
    for (put, key) in [("put key tree/leaf", "key"), ("put -r tree top", "top/leaf")] {
        command(&format!("{put} --ttl 1h --pin")).succeeded();
        assert!(ttl(key).is_some_and(|left| (3000.0..=3600.0).contains(&left)));
        assert!(String::from_utf8(command(&format!("stat {key}")).stdout).unwrap().contains("pinned   yes"));
    }
    command("expire key never").succeeded();
    assert_eq!(ttl("key"), None);
    command("expire none 5s").failed(3, &["no such key"]);
    command("expire key soon").failed(2, &["5s"]);
    assert_eq!(
        client.call(Operation::delete(b"key").pinned()).result.unwrap_err().kind(),
        ErrorKind::Invalid
    );
}

#[test]
fn a_backup_keeps_times_of_expiry_and_pins_and_brings_no_expired_value_back() {
    let site = Site::new(&with_redis().drive_size(512 << 20));
    let (node, mut client) = site.start();
    let (url, folder) = (node.addresses()[0].to_string(), site.folder.path());
    let command =
        |words: &str| run(nvmerail(folder, &Vec::from_iter(words.split(' '))).env("NVMERAIL_SERVER", &url));
    client.put("a/plain", b"plain").unwrap();
    client.put_with("a/timed", b"timed", |put| put.expiring(Expiry::After(HOUR))).unwrap();
    client.put_with("a/pinned", b"pinned", |put| put.pinned()).unwrap();
    let mut writer = FileWriter::new("a/large", Condition::Always).expiring(Expiry::After(HOUR)).pinned();
    writer.copy_from(&mut client, &vec![1; MAX_PLAIN_FILE + 1][..]).unwrap();
    writer.finish(&mut client).unwrap();
    let mut lifetimes = |prefix: &str| {
        ["plain", "timed", "pinned", "large"].map(|name| {
            let lifetime = client.lifetime(format!("{prefix}/{name}")).unwrap().unwrap();
            (lifetime.expires_at(), lifetime.is_pinned())
        })
    };
    command("get -r a backup").succeeded();
    command("put -r backup b").succeeded();
    assert_eq!(lifetimes("b"), lifetimes("a"));
    command("put -r backup b --ttl never").succeeded();
    assert_eq!(lifetimes("b"), [false, false, true, true].map(|is_pinned| (None, is_pinned)));
    command("put -r backup b --values-only").succeeded();
    assert_eq!(lifetimes("b"), [(None, false); 4]);

    let set_expiry = |text: &str| {
        let flags = rustix::fs::XattrFlags::REPLACE;
        rustix::fs::setxattr(folder.join("backup/timed"), "user.nvmerail.expires_ms", text.as_bytes(), flags)
    };
    set_expiry("soon").unwrap();
    command("put -r backup b").failed(1, &["timed", "user.nvmerail.expires_ms"]);
    set_expiry("1000").unwrap();
    let report = command("put -r backup b --json").succeeded().json();
    assert_eq!(report["expired"], 1);
    assert_eq!(lifetimes("b")[1], (None, false), "the key's present value stays");

    command("get -r a backup --values-only").succeeded();
    command("put -r backup b").succeeded();
    assert_eq!(lifetimes("b"), [(None, false); 4]);
}

#[test]
fn a_backup_gives_a_value_that_is_being_rewritten_its_own_pin() {
    let site = Site::new(&with_redis());
    let (node, mut client) = site.start();
    let (url, folder) = (node.addresses()[0].to_string(), site.folder.path());
    client.put("a/key", b"loose").unwrap();
    std::thread::scope(|scope| {
        let backups = scope.spawn(|| {
            for _ in 0..50 {
                run(nvmerail(folder, &["get", "-r", "a", "backup"]).env("NVMERAIL_SERVER", &url)).succeeded();
                let file = folder.join("backup/key");
                let is_pinned = rustix::fs::getxattr(&file, "user.nvmerail.pinned", &mut [0; 1]).is_ok();
                assert_eq!(
                    std::fs::read_to_string(file).unwrap(),
                    if is_pinned { "pinned" } else { "loose" }
                );
            }
        });
        while !backups.is_finished() {
            client.put_with("a/key", b"pinned", |put| put.pinned()).unwrap();
            client.put("a/key", b"loose").unwrap();
        }
    });
}

#[test]
fn a_restore_into_a_cache_goes_on_past_the_pins_that_do_not_fit() {
    let mut site = Site::new(&with_redis());
    site.config.when_full = WhenFull::Evict;
    make_cache(&site.config).unwrap();
    let (node, mut client) = site.start();
    let tree = site.folder.path().join("tree");
    std::fs::create_dir(&tree).unwrap();
    let drive_bytes = node.status().drives().next().unwrap().capacity_bytes;
    std::fs::File::create(tree.join("a")).unwrap().set_len(drive_bytes / 3).unwrap();
    rustix::fs::setxattr(tree.join("a"), "user.nvmerail.pinned", b"1", rustix::fs::XattrFlags::CREATE)
        .unwrap();
    (0..500).for_each(|number| std::fs::write(tree.join(format!("b{number}")), "").unwrap());
    crate::trees::shell(&site, &node, "$0 put -r tree ''").failed(1, &["lacks 1 value", "--values-only"]);
    assert_eq!(client.list("").count(), 500);
}
