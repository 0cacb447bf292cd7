//! What `redis://` does beyond what Redis itself can be asked about. `tests/redis` has the rest.

use std::fs;
use std::net::Shutdown;

use common::fixture::{EDGE_SIZES, KIB, MIB, Site, assert_holds, random_bytes};
use common::program::{nvmerail, run, wait_for};
use common::resp::{Redis, Reply, encode, with_redis};
use nvmerail::client::{Client, Condition, ErrorKind};
use nvmerail::config::Config;
use nvmerail::node::Node;

#[test]
fn a_value_stored_over_one_transport_reads_back_over_the_other() {
    let site = Site::new(&with_redis());
    let (node, mut client) = site.start();
    let mut redis = Redis::to(&node);
    for size in EDGE_SIZES {
        let [first, second] = [1, 2].map(|seed| random_bytes(seed, size));
        assert_eq!(redis.call(&[b"SET", b"key", &first]), Reply::ok());
        assert_holds(&mut client, "key", &first);
        client.put_if("key", &second, Condition::IfPresent).unwrap();
        assert_eq!(redis.ask("GET key"), Reply::Bulk(second));
    }
    assert_eq!(
        client.put_if("none", b"", Condition::IfPresent).unwrap_err().kind(),
        ErrorKind::ConditionFailed
    );
}

#[test]
fn what_is_not_supported_is_an_error_and_changes_nothing() {
    let site = Site::new(&with_redis());
    let (node, mut client) = site.start();
    let mut redis = Redis::to(&node);
    client.put("key", b"old").unwrap();
    for value in [vec![1; 3], vec![1; 3 * MIB]] {
        for (options, said) in [
            ("EX 0", "invalid expire time"),
            ("KEEPTTL PX 1", "syntax"),
            ("GET", "SET with GET"),
            ("NX XX", "syntax"),
        ] {
            let words =
                [&b"SET"[..], b"key", &value].into_iter().chain(options.split(' ').map(str::as_bytes));
            redis.call(&Vec::from_iter(words)).assert_error(said);
        }
        redis.call(&[b"SET", &[b'k'; 1025], &value]).assert_error("1 to 1024 bytes");
    }
    for (line, said) in [
        ("WATCH key", "not supported"),
        ("FLUSHALL", "redis.allow_flush"),
        ("FLUSHDB ASYNC", "redis.allow_flush"),
        ("a\r\n+OK", "unknown command"),
        ("SELECT 1", "out of range"),
        ("CONFIG SET maxmemory 1", "unknown subcommand"),
        ("CLIENT REPLY off", "unknown subcommand"),
        ("DEL key ", "1 to 1024 bytes"),
    ] {
        redis.ask(line).assert_error(said);
    }
    redis.call(&[b"DEL", b"key", &vec![1; 5 * MIB]]).assert_error("at most 4 MiB");

    let large = encode(&[&b"SET"[..], b"key", &vec![1; MIB]]);
    let pairs: [[&[u8]; 2]; 7] = [
        [&large, b"GET key\r\n"],
        [&large, &large],
        [b"GET key\r\n", &large],
        [b"SET key new\r\n", b"DEL other\r\n"],
        [b"GET key\r\n", b"GETDEL key\r\n"],
        [b"GET key\r\n", b"DEL key other\r\n"],
        [b"GET key\r\n", b"DBSIZE\r\n"],
    ];
    for [first, second] in pairs {
        redis.send(&[b"MULTI\r\n", first, second, b"EXEC\r\n"].concat());
        assert_eq!([redis.reply(), redis.reply()], [Reply::ok(), Reply::Simple("QUEUED".to_owned())]);
        redis.reply().assert_error("one write of one key");
        redis.reply().assert_error("EXECABORT");
    }
    assert_eq!(redis.ask("SET other 1"), Reply::ok());
    assert_holds(&mut client, "key", b"old");
    let used = node.status().drives().map(|drive| drive.capacity_bytes - drive.free_bytes).sum::<u64>();
    assert_eq!(used, 2 * 4096, "a refused SET has kept its space");
}

#[test]
fn a_pipeline_s_writes_share_flushes_and_each_key_sees_its_commands_in_order() {
    let site = Site::new(&with_redis().drives(1));
    let (node, _) = site.start();
    let mut redis = Redis::to(&node);
    redis.send(&Vec::from_iter((0..2000).flat_map(|key| encode(&["SET", &key.to_string(), "first"]))));
    (0..2000).for_each(|_| assert_eq!(redis.reply(), Reply::ok()));
    // A batch takes a page of the journal, and 128 of those bring a checkpoint on.
    assert!(node.status().shards[0].drives[0].checkpoints < 8, "each SET has waited for the one before");

    let large = random_bytes(1, 5 * MIB);
    let steps: [(&[&[u8]], _); 7] = [
        (&[b"GET", b"7"], Reply::Bulk(b"first".into())),
        (&[b"SET", b"7", &large, b"XX"], Reply::ok()),
        (&[b"SET", b"7", b"never", b"NX"], Reply::Null),
        (&[b"GETRANGE", b"7", b"-2", b"-1"], Reply::Bulk(large[large.len() - 2..].into())),
        (&[b"DEL", b"7", b"8", b"7"], Reply::Integer(2)),
        (&[b"DBSIZE"], Reply::Integer(1998)),
        (&[b"SET", b"7", &large, b"XX"], Reply::Null),
    ];
    redis.send(&Vec::from_iter(steps.iter().flat_map(|(words, _)| encode(words))));
    redis.socket().shutdown(Shutdown::Write).unwrap();
    steps.iter().for_each(|(_, expected)| assert_eq!(&redis.reply(), expected));
    assert_eq!(redis.rest(), b"");
}

#[test]
fn values_far_larger_than_the_smallest_arena_stream_through_it_for_several_pipelines() {
    let mut site = Site::new(&with_redis().workers(1).drive_size(96 << 20));
    site.config.memory.per_worker = 5 << 20;
    let (node, _) = site.start();
    std::thread::scope(|scope| {
        for user in 0..3u8 {
            let mut redis = Redis::to(&node);
            scope.spawn(move || {
                let values = [20 * MIB, 70 * KIB, MIB, 10].map(|size| random_bytes(user.into(), size));
                let keys = [0, 1, 2, 3].map(|key| [user, key]);
                keys.iter()
                    .zip(&values)
                    .for_each(|(key, value)| redis.send(&encode(&[b"SET", &key[..], value])));
                (0..4).for_each(|_| assert_eq!(redis.reply(), Reply::ok()));
                redis.send(&encode(&[b"MGET", &keys[0][..], &keys[1], &keys[2], &keys[3]]).repeat(3));
                (0..3).for_each(|_| assert_eq!(redis.reply().items(), values.clone().map(Reply::Bulk)));
            });
        }
    });
}

#[test]
fn a_shard_redirects_to_the_owner_and_describes_the_whole_map() {
    let site = Site::new(&with_redis().shards(2).workers(1));
    let (node, _) = site.start();
    let (mut redis, ports) = (Redis::to(&node), [1, 3].map(|place| node.addresses()[place].port()));
    let moved = Reply::Error(format!("MOVED 12182 127.0.0.1:{}", ports[1]));
    assert_eq!(redis.ask("CLUSTER KEYSLOT foo"), Reply::Integer(12182));
    assert_eq!(redis.call(&[b"SET", b"foo", &vec![0; 2 * MIB]]), moved);
    assert_eq!([redis.ask("GET foo"), redis.ask("MGET foo {foo}2")], [moved.clone(), moved]);
    redis.ask("DEL bar b").assert_error("CROSSSLOT");
    assert_eq!([redis.ask("SET bar 1"), redis.ask("EXISTS bar {bar}2")], [Reply::ok(), Reply::Integer(1)]);
    assert_eq!(node.status().workers().map(|worker| worker.activity.redirects).sum::<u64>(), 3);

    let (slots, shards, nodes) =
        (redis.ask("CLUSTER SLOTS"), redis.ask("CLUSTER SHARDS"), redis.ask("CLUSTER NODES").text());
    for (shard, [first, last]) in [[0, 8191], [8192, 16383]].into_iter().enumerate() {
        let (range, port) = (slots.items()[shard].items(), ports[shard]);
        let (id, own) = (range[2].items()[2].text(), ["myself,", ""][shard]);
        assert_eq!(
            format!("{range:?}"),
            format!("[:{first}, :{last}, *['127.0.0.1', :{port}, '{id}', *[]]]")
        );
        let start = format!(
            "*['slots', *[:{first}, :{last}], 'nodes', *[*['id', '{id}', 'port', :{port}, 'ip', '127.0.0.1'"
        );
        assert!(format!("{:?}", shards.items()[shard]).starts_with(&start), "{shards:?}");
        assert!(nodes.contains(&format!(
            "{id} 127.0.0.1:{port}@0 {own}master - 0 0 {} connected {first}-{last}\n",
            shard + 1
        )));
    }
    assert!(
        redis.ask("CLUSTER INFO").text().starts_with("cluster_state:ok\r\ncluster_slots_assigned:16384\r\n")
    );
}

#[test]
fn a_listener_beyond_loopback_gets_a_password_of_its_own_and_each_protocol_names_the_other() {
    let folder = tempfile::tempdir().unwrap();
    let init =
        "init . --json --size 16MiB --shards 2 --listen tcp://192.0.2.1:7400 --listen redis://192.0.2.1:7401";
    let made = run(&mut nvmerail(folder.path(), &Vec::from_iter(init.split(' ')))).succeeded().json();
    let config = Config::load(folder.path().join("node.toml")).unwrap();
    assert_eq!(
        config.shards[1].listen.iter().map(|address| address.port()).collect::<Vec<_>>(),
        [7402, 7403]
    );
    let password = folder.path().join(made["redis_password_file"].as_str().unwrap());
    fs::copy(folder.path().join("token"), &password).unwrap();
    assert!(Node::start(&config).unwrap_err().to_string().contains("give it a secret of its own"));
    fs::remove_file(password).unwrap();
    assert!(Node::start(&config).unwrap_err().to_string().contains("`redis.password_file` names"));

    let site = Site::new(&with_redis());
    let (node, _) = site.start();
    let url = node.addresses()[1].to_string();
    assert!(Client::connect(&url).unwrap_err().to_string().contains("is for Redis clients"));
    assert_ne!(Client::connect(&url.replace("redis", "tcp")).unwrap_err().kind(), ErrorKind::TimedOut);
}

#[test]
fn a_client_that_keeps_the_cursor_in_a_double_scans_every_key_of_64_drives() {
    let site = Site::new(&with_redis().drives(64).drive_size(8 << 20).workers(1).max_keys(1000));
    let mut config = site.config.clone();
    config.memory.per_worker = 64 << 20;
    let node = nvmerail::node::Node::start(&config).unwrap();
    let mut redis = Redis::to(&node);
    redis.send(String::from_iter((0..3000).map(|key| format!("SET {key} v\r\n"))).as_bytes());
    (0..3000).for_each(|_| assert_eq!(redis.reply(), Reply::ok()));
    let (mut cursor, mut keys) = (0f64, Vec::new());
    while cursor > 0.0 || keys.is_empty() {
        let page = redis.ask(&format!("SCAN {cursor:.0}"));
        keys.extend(page.items()[1].items().iter().map(|key| key.text().parse::<u32>().unwrap()));
        cursor = page.items()[0].text().parse().unwrap();
    }
    keys.sort_unstable();
    assert!(keys.into_iter().eq(0..3000));
    redis.ask(&format!("SCAN {}", 1u64 << 53)).assert_error("invalid cursor");
}

#[test]
fn an_mget_and_a_transaction_never_see_a_later_write_of_a_pipeline_without_an_earlier_one() {
    let site = Site::new(&with_redis());
    let (node, _) = site.start();
    let (mut writer, mut reader) = (Redis::to(&node), Redis::to(&node));
    let keys = Vec::from_iter((0..300).map(|key| key.to_string()));
    let rounds =
        (1000..1010).flat_map(|round| keys.iter().map(move |key| encode(&["SET", key, &round.to_string()])));
    writer.send(&Vec::from_iter(rounds).concat());
    let mget = format!("MGET {}", keys.join(" "));
    let transaction =
        format!("MULTI\r\n{}EXEC\r\n", String::from_iter(keys.iter().map(|key| format!("GET {key}\r\n"))));
    let check = |reply: Reply| {
        let rounds = Vec::from_iter(
            reply
                .items()
                .iter()
                .map(|item| if *item == Reply::Null { 999 } else { item.text().parse().unwrap() }),
        );
        assert!(
            rounds.is_sorted_by(|earlier, later| earlier >= later) && rounds[0] - rounds[299] <= 1,
            "{rounds:?}"
        );
        rounds[299]
    };
    while check(reader.ask(&mget)) < 1009 {
        reader.send(transaction.as_bytes());
        (0..=keys.len()).for_each(|_| drop(reader.reply()));
        check(reader.reply());
    }
    (0..3000).for_each(|_| assert_eq!(writer.reply(), Reply::ok()));
}

#[test]
fn of_several_getdels_only_one_gets_each_value() {
    let site = Site::new(&with_redis());
    let (node, _) = site.start();
    let mut all = [(); 4].map(|()| Redis::to(&node));
    for round in 0..50 {
        let value = random_bytes(round, 10 << (round % 18));
        assert_eq!(all[0].call(&[b"SET", b"job", &value]), Reply::ok());
        all.iter().for_each(|redis| redis.send(b"GETDEL job\r\n"));
        let taken = Vec::from_iter(all.iter_mut().map(Redis::reply).filter(|reply| *reply != Reply::Null));
        assert_eq!(taken, [Reply::Bulk(value)]);
    }
    wait_for("the space", || {
        node.status().drives().all(|drive| drive.free_bytes == drive.capacity_bytes).then_some(())
    });
}

#[test]
fn flushdb_deletes_every_key_once_the_config_allows_it() {
    let mut site = Site::new(&with_redis());
    site.config.redis.allow_flush = true;
    let (node, _) = site.start();
    let mut redis = Redis::to(&node);
    redis.send(&Vec::from_iter((0..5000).flat_map(|key| encode(&["SET", &key.to_string(), ""]))));
    (0..5000).for_each(|_| assert_eq!(redis.reply(), Reply::ok()));
    assert_eq!(redis.ask("KEYS *").items().len(), 5000);
    redis.send(b"FLUSHDB\r\nSET after 1\r\n");
    assert_eq!([redis.reply(), redis.reply()], [Reply::ok(), Reply::ok()]);
    drop(node);
    assert_eq!(Redis::to(&site.start().0).ask("KEYS *").items(), [Reply::Bulk(b"after".into())]);
}
