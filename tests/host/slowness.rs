//! What a node shows of its slow requests, its drives' latency and its clients.

use std::time::Duration;

use common::fixture::{KIB, Site};
use common::program::{nvmerail, run, wait_for};
use common::resp::{Redis, Reply, encode, with_redis};
use common::scrape::{get, values};

#[test]
fn a_slow_request_is_logged_with_its_client_and_where_its_time_went() {
    let mut site = Site::new(&with_redis());
    (site.config.slow_request, site.config.metrics) =
        (Duration::from_millis(50), Some("127.0.0.1:0".parse().unwrap()));
    let (node, _client) = site.start();
    let mut redis = Redis::to(&node);
    assert_eq!(redis.ask("CLIENT SETNAME dawdler"), Reply::ok());
    let set = encode(&[&b"SET"[..], b"late\n", &[1; 8 * KIB]]);
    redis.send(&set[..KIB]);
    wait_for("the request", || node.status().workers().any(|worker| worker.activity.puts == 1).then_some(()));
    // Longer than a worker sleeps, so that it sees the time pass.
    std::thread::sleep(Duration::from_millis(1200));
    redis.send(&set[KIB..]);
    assert_eq!(redis.reply(), Reply::ok());

    let slow = node.status().shards[0].slow_requests[0].clone();
    assert_eq!(
        (&*slow.op, &*slow.key, slow.bytes, &*slow.client_name),
        ("put", "late\\x0a", 8192, "dawdler")
    );
    assert_eq!(slow.client, redis.socket().local_addr().ok());
    assert!(
        slow.waited_us["client"] >= 1_000_000 && slow.waited_us.values().sum::<u64>() <= slow.duration_us,
        "{slow:?}"
    );
    let log = redis.ask("SLOWLOG GET");
    let [_, _, took, words, _, name] = log.items()[0].items() else { panic!("{log:?}") };
    assert_eq!((took, name.text()), (&Reply::Integer(slow.duration_us.cast_signed()), "dawdler".to_owned()));
    assert!(
        words.items()[0].text() == "SET"
            && words.items().iter().any(|word| word.text().starts_with("client="))
    );

    let metrics = get(node.status().metrics.unwrap(), "/metrics").1;
    let total = |selector: &str| values(&metrics, &format!("nvmerail_{selector}")).iter().sum::<f64>();
    assert!(total("slow_requests_total") == 1.0 && total(r#"slow_request_seconds_total "client""#) >= 1.0);
    assert_eq!(total(r#"drive_io_duration_seconds_count "write""#), total("drive_writes_total"));
    let status = run(&mut nvmerail(site.folder.path(), &["status", "-s", &node.addresses()[0].to_string()]))
        .succeeded();
    let text = String::from_utf8(status.stdout).unwrap();
    assert!(["write p99", "slow request", "late\\x0a"].iter().all(|words| text.contains(words)), "{text}");
    assert_eq!([redis.ask("SLOWLOG RESET"), redis.ask("SLOWLOG LEN")], [Reply::ok(), Reply::Integer(0)]);
}

#[test]
fn the_busiest_clients_come_first_and_client_list_has_every_connection() {
    let site = Site::new(&with_redis());
    let (node, mut client) = site.start();
    let mut redis = Redis::to(&node);
    assert_eq!(redis.ask("CLIENT SETNAME reader"), Reply::ok());
    let clients = wait_for("a period with both", || {
        (0..8).for_each(|_| _ = client.put("bulk", &vec![1; 500 * KIB]).unwrap());
        assert_eq!(redis.ask("GETRANGE bulk 0 9").text().len(), 10);
        Some(node.status().shards[0].clients.clone()).filter(|clients| clients.len() == 2)
    });
    let [writer, reader] = &clients[..] else { unreachable!() };
    assert_eq!([&*writer.transport, &*reader.transport, &*reader.name], ["tcp", "redis", "reader"]);
    assert!(
        writer.received_bytes_per_s > 0.0 && writer.sent_bytes_per_s + writer.reads_per_s == 0.0,
        "{writer:?}"
    );
    assert!(
        reader.sent_bytes_per_s > 0.0 && reader.received_bytes_per_s + reader.writes_per_s == 0.0,
        "{reader:?}"
    );
    wait_for("the rates to end", || node.status().shards[0].clients.is_empty().then_some(()));

    let list = redis.ask("CLIENT LIST").text();
    let own = format!("addr={} name=reader", redis.socket().local_addr().unwrap());
    assert!(list.matches("transport=tcp").count() == 2 && list.contains(&own), "{list}");
    drop(client);
    wait_for("the others to leave", || (redis.ask("CLIENT LIST").text().lines().count() == 1).then_some(()));
}

#[test]
fn a_request_that_moves_no_value_can_be_slow_too() {
    let mut site = Site::new(&with_redis());
    (site.config.slow_request, site.config.redis.allow_flush) = (Duration::from_nanos(1), true);
    let (node, mut client) = site.start();
    let mut redis = Redis::to(&node);
    client.put("key", b"value").unwrap();
    for (line, name, has_a_drive) in [("EXPIRE key 100", "expire", true), ("FLUSHDB", "flush", false)] {
        redis.ask(line);
        let slow = wait_for(line, || {
            node.status().shards[0].slow_requests.iter().find(|slow| slow.op == name).cloned()
        });
        assert_eq!(slow.drive.is_some(), has_a_drive);
        let log = redis.ask("SLOWLOG GET 1");
        assert!(line.starts_with(&log.items()[0].items()[3].items()[0].text()), "{log:?}");
    }
}
