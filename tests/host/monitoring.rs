//! Metrics, health and readiness, and the files that use them.

use std::fs;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::Command;

use common::fixture::{MIB, Site, scaffold};
use common::program::{nvmerail, run, wait_for};
use common::scrape::{get, send, values};
use nvmerail::client::Client;
use nvmerail::config::DriveName;
use nvmerail::node::Node;
use serde_json::Value;

use crate::repair::flip_bit;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn monitored() -> Site {
    let mut site = Site::new(&scaffold());
    site.config.metrics = Some("127.0.0.1:0".parse().unwrap());
    site
}

fn start(site: &Site) -> (Node, Client, SocketAddr) {
    let (node, client) = site.start();
    let address = node.status().metrics.unwrap();
    (node, client, address)
}

fn shipped(path: &str) -> String {
    fs::read_to_string(format!("{ROOT}/{path}")).unwrap()
}

fn metric_names(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| word.starts_with("nvmerail_"))
}

#[test]
fn the_metrics_count_what_was_done() {
    let site = monitored();
    let (_node, mut client, address) = start(&site);
    client.put("large", &vec![7; 2 * MIB]).unwrap();
    client.put("gone", b"12345").unwrap();
    (0..3).for_each(|_| _ = client.get_range("large", 0, 1000).unwrap());
    assert!(client.delete("gone").unwrap() && client.get("gone").unwrap().is_none());
    let total =
        |metrics: &str, selector: &str| values(metrics, &format!("nvmerail_{selector}")).iter().sum::<f64>();
    let metrics = wait_for("the last latency and the scrub", || {
        let metrics = get(address, "/metrics").1;
        let is_settled = total(&metrics, "operation_duration_seconds_count") == 7.0
            && total(&metrics, "drive_scrub_progress_ratio") == 2.0;
        is_settled.then_some(metrics)
    });
    for (selector, expected) in [
        ("operations_total get", 4),
        ("operations_total put", 2),
        ("operations_total delete", 1),
        ("operation_duration_seconds_bucket put +Inf", 2),
        ("misses_total", 1),
        ("sent_bytes_total", 3000),
        ("received_bytes_total", 2 * MIB + 5),
        ("connections", 2),
        ("drive_keys", 1),
        (r#"drive_state "ok""#, 2),
        ("ready", 1),
    ] {
        assert_eq!(total(&metrics, selector), expected as f64, "{selector}");
    }
    assert_eq!(total(&metrics, "drive_max_keys") - total(&metrics, "drive_free_keys"), 1.0);
    assert_eq!(
        total(&metrics, "drive_capacity_bytes") - total(&metrics, "drive_free_bytes"),
        (2 * MIB + 8192) as f64
    );
    assert!(
        total(&metrics, "drive_written_bytes_total") > (2 * MIB) as f64
            && total(&metrics, "drive_reads_total") >= 3.0
    );
    for time in [
        "operation_duration_seconds_sum put",
        "worker_busy_seconds_total",
        "worker_idle_seconds_total requests",
    ] {
        assert!(total(&metrics, time) > 0.0, "{time}");
    }
}

#[test]
fn damage_and_failed_drives_show_in_the_metrics_and_in_readiness() {
    let mut site = monitored();
    site.config.scrub.rate = Some(0);
    let (_node, mut client, address) = start(&site);
    assert_eq!(client.status().unwrap().scrub_bytes_per_s, Some(0));
    client.put("key", b"a needle to find").unwrap();
    let holder = client.status().unwrap().drives().position(|drive| drive.keys == 1).unwrap();
    flip_bit(&site, holder, b"a needle to find");
    client.get("key").unwrap_err();
    let metrics = get(address, "/metrics").1;
    for name in ["nvmerail_crc_failures_total", "nvmerail_drive_damaged_keys"] {
        assert_eq!(values(&metrics, name).iter().sum::<f64>(), 1.0, "{name}");
    }
    assert_eq!(get(address, "/ready"), (200, "ready\n".to_owned()));
    for (drive, expected) in [(0, (200, "degraded\n")), (1, (503, "every drive has failed\n"))] {
        fs::remove_file(site.folder.path().join(format!("drive-{drive}.img"))).unwrap();
        wait_for(expected.1, || {
            (get(address, "/ready") == (expected.0, expected.1.to_owned())).then_some(())
        });
    }
    assert_eq!(values(&get(address, "/metrics").1, r#"nvmerail_drive_state "failed""#), [1.0; 2]);
    assert_eq!(get(address, "/health").0, 200, "a restart would not help");
}

#[test]
fn a_node_that_is_still_starting_is_healthy_but_not_ready() {
    let mut site = monitored();
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    site.config.metrics = Some(address.into());
    // The node waits a while for a drive that is locked.
    let drive = fs::File::open(site.folder.path().join("drive-0.img")).unwrap();
    drive.lock().unwrap();
    std::thread::scope(|scope| {
        let starting = scope.spawn(|| Node::start(&site.config).unwrap());
        wait_for("the port", || TcpStream::connect(address).ok());
        assert_eq!(
            (get(address, "/health").0, get(address, "/ready")),
            (200, (503, "recovering\n".to_owned()))
        );
        assert_eq!(values(&get(address, "/metrics").1, "nvmerail_ready"), [0.0]);
        drive.unlock().unwrap();
        let node = starting.join().unwrap();
        assert_eq!(get(address, "/ready").0, 200);
        let refusal = Node::start(&site.config).unwrap_err().to_string();
        assert!(refusal.contains("cannot serve metrics") && refusal.contains("free port"), "{refusal}");
        node.stop().unwrap();
    });
    assert!(TcpStream::connect(address).is_err());
}

#[test]
fn silent_and_wrong_clients_hold_up_no_scrape() {
    let site = monitored();
    let (_node, _, address) = start(&site);
    let _silent: Vec<_> = (0..100).map(|_| TcpStream::connect(address).unwrap()).collect();
    assert_eq!([get(address, "/health?x=1").0, get(address, "/other").0], [200, 404]);
    assert_eq!(send(address, "HEAD /metrics HTTP/1.0\r\n\r\n"), (200, String::new()));
    assert_eq!(
        [send(address, "POST /metrics HTTP/1.1\r\n\r\n").0, send(address, "\0\x01junk").0],
        [405, 400]
    );
}

#[test]
fn the_dashboard_and_the_alerts_name_only_metrics_that_exist_and_the_manual_names_them_all() {
    let site = monitored();
    let (_node, mut client, address) = start(&site);
    let metrics = wait_for("the metrics to show a busy client", || {
        client.get("key").unwrap();
        Some(get(address, "/metrics").1).filter(|metrics| metrics.contains("nvmerail_client_"))
    });
    let manual = shipped("docs/monitoring.md");
    for file in ["config/monitoring/dashboard.json", "config/monitoring/alerts.yml", "docs/monitoring.md"] {
        let text = shipped(file);
        // Files have no SMART log, so a unit test holds those names against the code.
        let named: Vec<_> = metric_names(&text).filter(|name| !name.starts_with("nvmerail_smart_")).collect();
        assert!(named.len() > 10);
        named.iter().for_each(|name| {
            assert!(metric_names(&metrics).any(|real| real == *name), "{file} names {name}")
        });
    }
    for name in metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(metric_names(&manual).any(|listed| listed == name), "the manual lacks {name}");
    }
}

#[test]
#[ignore = "it needs promtool, so scripts/test runs it"]
fn promtool_accepts_the_metrics_the_alerts_and_the_dashboard_s_queries() {
    let mut site = monitored();
    let odd = site.folder.path().join("a \"drive\"\\\n} 1");
    fs::rename(site.folder.path().join("drive-0.img"), &odd).unwrap();
    site.config.shards[0].drives[0] = DriveName::Path(odd);
    let (_node, mut client, address) = start(&site);
    client.put("key", b"value").unwrap();
    let (scraped, queries) = (site.folder.path().join("metrics"), site.folder.path().join("queries.yml"));
    fs::write(&scraped, get(address, "/metrics").1).unwrap();
    run(Command::new("promtool").args(["check", "metrics"]).stdin(fs::File::open(scraped).unwrap()))
        .succeeded();

    let dashboard: Value =
        serde_json::from_str(&shipped("config/monitoring/dashboard.json").replace("$__rate_interval", "1m"))
            .unwrap();
    let targets =
        dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rules = targets
        .enumerate()
        .map(|(number, target)| format!("  - {{ record: query{number}, expr: {} }}\n", target["expr"]));
    fs::write(&queries, format!("groups:\n- name: dashboard\n  rules:\n{}", rules.collect::<String>()))
        .unwrap();
    run(Command::new("promtool")
        .args(["check", "rules", &format!("{ROOT}/config/monitoring/alerts.yml")])
        .arg(queries))
    .succeeded();
}

#[test]
fn a_watch_gives_the_rates_of_each_shard_worker_and_drive() {
    let site = Site::new(&scaffold().shards(2));
    let (node, mut client) = site.start();
    let url = node.addresses()[0].to_string();
    let watch = |options: &[&str]| {
        run(nvmerail(site.folder.path(), &["status", "-s", &url, "--watch", "500ms"]).args(options))
            .succeeded()
    };
    let (report, text) = std::thread::scope(|scope| {
        let watching = scope.spawn(|| (watch(&["--json"]).json(), watch(&["--count", "2"]).stdout));
        (0..)
            .take_while(|_| !watching.is_finished())
            .for_each(|key| _ = client.put((key % 64).to_string(), &[1; 1000]).unwrap());
        watching.join().unwrap()
    });
    let shards = report["samples"][0]["shards"].as_array().unwrap();
    let total = |part: &str, field: &str| {
        shards
            .iter()
            .flat_map(|shard| shard[part].as_array().unwrap())
            .map(|one| one[field].as_f64().unwrap())
            .sum::<f64>()
    };
    let of_shards = shards.iter().map(|shard| shard["puts_per_s"].as_f64().unwrap()).sum::<f64>();
    assert!(
        shards.len() == 2 && of_shards > 0.0 && (total("workers", "puts_per_s") - of_shards).abs() < 1e-6,
        "{report}"
    );
    assert!(total("drives", "writes_per_s") > 0.0 && total("workers", "gets_per_s") == 0.0);
    let text = String::from_utf8(text).unwrap();
    assert_eq!(
        ["\nshard ", "\n worker ", "\n drive ", "\x1b"].map(|row| text.matches(row).count()),
        [4, 8, 16, 0],
        "{text}"
    );
}
