//! Unmodified clients, against one shard and against a cluster.

use std::fs::{self, File};
use std::process::Command;

use common::cluster::Cluster;
use common::fixture::{MIB, Site, assert_holds, random_bytes};
use common::program::{Running, run};
use common::resp::with_redis;
use nvmerail::client::{Client, Options};
use nvmerail::config::Address;
use rustix::process::Signal;
use tempfile::NamedTempFile;

const PASSWORD: &str = "swordfish";

struct Target {
    redis: Address,
    native: Client,
    shards: usize,
}

impl Target {
    fn of(cluster: &Cluster, shards: usize) -> Self {
        Self {
            redis: cluster.config(0).shards[0].listen[1].clone(),
            native: cluster.client(Options::new()),
            shards,
        }
    }

    fn tool(&self, name: &str, words: &str) -> Command {
        let mut command = Command::new(name);
        command.args(["-h", self.redis.host(), "-p", &self.redis.port().to_string(), "-a", PASSWORD]);
        command.args(words.split_whitespace());
        command
    }

    fn cli(&self, words: &str) -> Command {
        self.tool("redis-cli", &format!("--no-auth-warning {words}"))
    }

    fn script(&self, script: &str) -> Command {
        let python = std::env::var_os("NVMERAIL_TEST_PYTHON").expect("run this through `scripts/test host`");
        let mut command = Command::new(python);
        command.arg("-B").arg(format!("{}/tests/redis/{script}", env!("CARGO_MANIFEST_DIR")));
        command.args([self.redis.host(), &self.redis.port().to_string(), PASSWORD, &self.shards.to_string()]);
        command
    }

    fn python(&self, script: &str) {
        assert_eq!(run(&mut self.script(script)).succeeded().stdout, b"done\n");
    }
}

/// A warning counts as a failure.
#[track_caller]
fn said(command: &mut Command) -> String {
    let ended = run(command).succeeded();
    assert_eq!(ended.stderr, "");
    String::from_utf8_lossy(&ended.stdout).into_owned()
}

fn against_one_shard_and_a_cluster(check: impl Fn(&mut Target)) {
    let mut site = Site::new(&with_redis());
    fs::write(site.config.redis.password_file.insert(site.folder.path().join("password")), PASSWORD).unwrap();
    let (node, native) = site.start();
    check(&mut Target { redis: node.addresses()[1].clone(), native, shards: 1 });

    let cluster = with_password(Cluster::on_loopback(2, 2, true)).started();
    check(&mut Target::of(&cluster, 4));
}

fn with_password(cluster: Cluster) -> Cluster {
    fs::write(cluster.folder.path().join("password"), PASSWORD).unwrap();
    cluster.with("redis.password_file = '../password'")
}

fn fed(mut command: Command, bytes: &[u8]) -> String {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    said(command.stdin(File::open(&file).unwrap()))
}

#[test]
fn redis_cli() {
    against_one_shard_and_a_cluster(|target| {
        // Slot 12182 is not the first shard's, and slot 3300 is.
        let value = random_bytes(1, 2 * MIB);
        assert_eq!(fed(target.cli("-c -x set foo"), &value), "OK\n");
        assert_holds(&mut target.native, "foo", &value);
        for protocol in ["-2", "-3"] {
            assert!(
                run(&mut target.cli(&format!("-c {protocol} get foo"))).stdout
                    == [&value[..], b"\n"].concat()
            );
        }
        assert_eq!(said(&mut target.cli("strlen foo")).starts_with("MOVED 12182 "), target.shards > 1);
        assert_eq!(fed(target.cli("-c"), b"set b 1\nmget b {b}2\ndel b\n"), "OK\n1\n\n1\n");
        assert!(
            fed(target.cli("--pipe"), &b"SET {b}piped 1\r\n".repeat(50)).contains("errors: 0, replies: 50")
        );
        assert_eq!(said(&mut target.cli("--scan --pattern *piped")), "{b}piped\n");
        let checked = said(&mut target.cli(&format!(
            "--cluster check {}:{}",
            target.redis.host(),
            target.redis.port()
        )));
        assert!(
            checked.contains(&format!("2 keys in {} masters", target.shards))
                && checked.contains("All 16384 slots covered"),
            "{checked}"
        );
    });
}

#[test]
fn the_modes_of_redis_cli_that_only_read_give_true_figures_or_an_error() {
    let mut site = Site::new(&with_redis());
    fs::write(site.config.redis.password_file.insert(site.folder.path().join("password")), PASSWORD).unwrap();
    let (node, mut native) = site.start();
    native.put("large", &vec![1; 2 * MIB]).and(native.put("small", b"1")).unwrap();
    let target = Target { redis: node.addresses()[1].clone(), native, shards: 1 };
    assert!(said(&mut target.cli("--bigkeys")).contains(&format!("2 strings with {} bytes", 2 * MIB + 1)));
    // The pages of both with two headers, and their entries.
    assert!(
        said(&mut target.cli("--memkeys"))
            .contains(&format!("2 strings with {} bytes", 2 * MIB + 3 * 4096 + 37 + 35))
    );
    assert_eq!(said(&mut target.cli("--latency -i 0.1")).split_whitespace().count(), 4);
    for mode in ["--hotkeys", "--rdb dump", "--functions-rdb dump", "--replica"] {
        let ended = run(target.cli(mode).current_dir(site.folder.path()));
        assert!(
            ended.status == Some(1) && ended.stderr.contains("ERR unknown command"),
            "{mode}: {}",
            ended.stderr
        );
    }
    let stat = target.cli("--stat -i 0.2");
    let ended = run(Command::new("timeout")
        .args(["2", "stdbuf", "-oL"])
        .arg(stat.get_program())
        .args(stat.get_args()));
    let text = String::from_utf8(ended.stdout).unwrap();
    let row = Vec::from_iter(text.lines().nth(3).unwrap().split_whitespace());
    assert!(matches!(row[..], ["2", "2.01M", "3", "0", _, "(+1)", _]), "{text}");
}

#[test]
fn django_s_cache() {
    let site = Site::new(&with_redis());
    let (node, native) = site.start();
    Target { redis: node.addresses()[1].clone(), native, shards: 1 }.python("django_cache.py");
}

#[test]
fn redis_benchmark() {
    against_one_shard_and_a_cluster(|target| {
        let mode = if target.shards > 1 { "--cluster" } else { "" };
        for load in ["-n 2000 -r 200 -P 16", "-n 200 -r 4 -d 100000 -c 8"] {
            let report =
                said(&mut target.tool("redis-benchmark", &format!("{mode} {load} -t ping,set,get --csv")));
            assert!(
                ["PING_INLINE", "PING_MBULK", "SET", "GET"]
                    .iter()
                    .all(|test| report.contains(&format!("\"{test}\""))),
                "{report}"
            );
        }
        let status = target.native.cluster_status().unwrap();
        for shard in status.nodes.iter().flat_map(|node| &node.status.as_ref().unwrap().shards) {
            assert!(
                shard.drives.iter().any(|drive| drive.keys > 0)
                    && shard.workers.iter().any(|worker| worker.activity.bytes_out > 0)
            );
        }
    });
}

#[test]
fn redis_py() {
    against_one_shard_and_a_cluster(|target| target.python("redis_py.py"));
}

#[test]
fn what_lmcache_s_connectors_send() {
    against_one_shard_and_a_cluster(|target| target.python("lmcache_commands.py"));
}

#[test]
fn redis_py_follows_a_cluster_that_grows_to_four_nodes_and_shrinks_to_two() {
    let mut cluster = with_password(Cluster::on_loopback(4, 1, true));
    cluster.start(0);
    cluster.operate(&["rebalance"]).succeeded();
    let mut load = Running::spawn(&mut Target::of(&cluster, 1).script("redis_py_load.py"));
    load.wait_for_log("running");
    (1..4).for_each(|node| cluster.start(node));
    for order in [&["rebalance"][..], &["drain", "ash"], &["drain", "cedar"], &["remove", "cedar"]] {
        cluster.operate(order).succeeded();
    }
    load.signal(Signal::TERM);
    assert_eq!(load.finish().succeeded().stdout, b"done\n");
}
