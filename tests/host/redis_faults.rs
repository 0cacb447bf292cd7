//! `redis://` under damage, a missing drive, a full one and a crash.

use std::fs;
use std::net::Shutdown;

use common::fixture::{KIB, MIB, Site, random_bytes};
use common::program::Server;
use common::resp::{Redis, Reply, encode, with_redis};
use nvmerail::client::Options;
use nvmerail::config::Verify;

use crate::repair::flip_bit;

#[test]
fn damage_is_an_error_before_a_reply_has_begun_and_closes_the_connection_after() {
    let mut site = Site::new(&with_redis().drives(1));
    let (early, late) = (random_bytes(1, 100 * KIB), random_bytes(2, 3 * MIB));
    let (node, mut client) = site.start();
    for (key, value) in [("early", &early[..]), ("late", &late), ("sound", b"yes")] {
        client.put(key, value).unwrap();
    }
    drop(node);
    flip_bit(&site, 0, &early[70 * KIB..][..32]);
    flip_bit(&site, 0, &late[2 * MIB + 9..][..32]);
    site.config.verify = Verify::Off;
    let (node, _) = site.start();
    let mut redis = Redis::to(&node);
    for line in ["GET early", "MGET early sound late", "GETRANGE late 2097152 -1"] {
        redis.ask(line).assert_error("damaged record");
    }
    assert_eq!(redis.ask("GETRANGE late 0 1048575"), Reply::Bulk(late[..MIB].into()));

    redis.send(b"GET late\r\nPING\r\n");
    assert!(redis.rest() == [b"$3145728\r\n", &late[..2 * MIB]].concat());
    let mut redis = Redis::to(&node);
    redis.send(b"PING\r\nMGET sound early sound\r\nPING\r\n");
    assert_eq!(redis.rest(), b"+PONG\r\n*3\r\n$3\r\nyes\r\n");
}

#[test]
fn a_missing_drive_is_an_error_and_never_a_nil_or_a_lower_count() {
    let site = Site::new(&with_redis());
    let keys = Vec::from_iter((0..20).map(|key| key.to_string()));
    let (node, mut client) = site.start();
    keys.iter().for_each(|key| _ = client.put(key, b"1").unwrap());
    let left = node.status().shards[0].drives[0].keys;
    drop(node);
    fs::remove_file(site.folder.path().join("drive-1.img")).unwrap();
    let (node, _) = site.start();
    let (mut redis, all) = (Redis::to(&node), keys.join(" "));
    for line in [
        format!("MGET {all}"),
        format!("EXISTS {all}"),
        format!("DEL {all}"),
        "DBSIZE".into(),
        "SCAN 0".into(),
    ] {
        redis.ask(&line).assert_error("drive-1.img");
    }
    let replies = keys.iter().map(|key| redis.ask(&format!("GET {key}")));
    let (found, failed): (Vec<_>, Vec<_>) = replies.partition(|reply| *reply == Reply::Bulk(b"1".into()));
    assert_eq!(found.len() as u64, left);
    failed.iter().for_each(|reply| reply.assert_error("drive-1.img"));
}

#[test]
fn a_full_drive_refuses_by_default_and_the_connection_goes_on() {
    let site = Site::new(&with_redis().drives(1).drive_size(16 << 20));
    let (node, _) = site.start();
    let (mut redis, value) = (Redis::to(&node), random_bytes(1, 8 * MIB));
    assert_eq!(redis.call(&[b"SET", b"a", &value]), Reply::ok());
    redis.call(&[b"SET", b"b", &value]).assert_error("OOM drive");
    assert_eq!(redis.ask("MGET a b").items(), [Reply::Bulk(value), Reply::Null]);
}

#[test]
fn what_was_acknowledged_survives_a_kill_and_a_value_that_was_cut_short_never_appears() {
    let site = Site::new(&with_redis());
    let server = Server::start(site.folder.path());
    let [mut redis, mut cut] = [(); 2].map(|()| Redis::among(&server.status.shards[0].listen));
    let whole = encode(&[&b"SET"[..], b"cut", &vec![1; 2 * MIB]]);
    cut.send(&whole[..whole.len() - 1]);
    cut.socket().shutdown(Shutdown::Write).unwrap();
    assert_eq!(cut.rest(), b"");
    let value = |key: u8| random_bytes(key.into(), usize::from(key) * 100);
    redis.send(&Vec::from_iter((0..=255).flat_map(|key| encode(&[&b"SET"[..], &[key], &value(key)]))));
    (0..200).for_each(|_| assert_eq!(redis.reply(), Reply::ok()));
    drop(server);

    let server = Server::start(site.folder.path());
    let mut client = server.client(Options::new());
    (0..200).for_each(|key| assert!(client.get([key]).unwrap().unwrap().bytes == value(key)));
    assert!(client.get("cut").unwrap().is_none());
}
