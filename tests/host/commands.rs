//! The commands, as a user runs them.

use std::fs::{self, File};

use common::fixture::{MIB, Site, assert_holds, random_bytes, scaffold};
use common::program::{Running, Server, nvmerail, program_path, run, wait_for};
use nvmerail::client::Options;
use rustix::process::Signal;

#[test]
fn a_value_goes_in_and_out_through_files_and_pipes() {
    let folder = tempfile::tempdir().unwrap();
    let here = folder.path();
    let init = ["init", ".", "--drives", "3", "--size", "16MiB", "--listen", "tcp://127.0.0.1:0"];
    run(&mut nvmerail(here, &init)).succeeded();
    let server = Server::start(here);
    let command = |arguments: &[&str]| {
        let mut command = nvmerail(here, arguments);
        command.env("NVMERAIL_SERVER", server.url());
        command
    };
    let ok = |arguments: &[&str]| run(&mut command(arguments)).succeeded();
    let value = random_bytes(1, MIB + 1);
    fs::write(here.join("in"), &value).unwrap();

    let version = ok(&["put", "a/file", "in", "--json"]).json()["version"].as_str().unwrap().to_owned();
    run(command(&["put", "a/pipe\n"]).stdin(File::open(here.join("in")).unwrap())).succeeded();
    assert!(ok(&["get", "a/pipe\n"]).stdout == value);
    ok(&["get", "a/file", "out", "--offset", "1MiB", "--length", "9"]);
    assert_eq!(fs::read(here.join("out")).unwrap(), value[MIB..]);
    assert_eq!(ok(&["stat", "a/file", "--json"]).json()["size_bytes"], MIB + 1);
    assert_eq!(ok(&["ls", "a/"]).stdout, b"a/file\na/pipe\\x0a\n");
    assert_eq!(ok(&["status", "--json"]).json()["shards"][0]["drives"].as_array().unwrap().len(), 3);

    run(&mut command(&["put", "a/file", "in", "--if-absent"])).failed(1, &[&version]);
    run(&mut command(&["rm", "a/file", "--if-version", "7"])).failed(1, &[&version]);
    ok(&["rm", "a/file", "--if-version", &version]);
    for arguments in [&["get", "a/file", "out"][..], &["stat", "a/file"], &["rm", "a/file"]] {
        let ended = run(command(arguments).arg("--json")).failed(3, &["no such key"]);
        assert_eq!(ended.json()["error"]["kind"], "not_found");
    }
    assert_eq!(fs::read(here.join("out")).unwrap(), value[MIB..], "a failed get changed the file");
    server.stop();
}

#[test]
fn get_writes_where_cp_would() {
    let site = Site::new(&scaffold());
    let (node, mut client) = site.start();
    client.put("key", b"new").unwrap();
    let script = r#"umask 022; echo keep >log; echo old >private; chmod 600 private; echo old >one; ln one two
        ln -s target link; for file in private one link; do "$0" get key $file; done
        "$0" get key /dev/stdout >>log; "$0" get key /dev/stderr 2>>log
        cat log private two target; stat -c ' %a' private"#;
    let mut shell = std::process::Command::new("sh");
    shell.args(["-ec", script, program_path()]).current_dir(site.folder.path());
    let ended =
        run(shell.env("NVMERAIL_SERVER", node.addresses()[0].to_string()).env("NVMERAIL_TOKEN_FILE", ""));
    assert_eq!(ended.succeeded().stdout, b"keep\nnewnewnewnewnew 600\n");
}

#[test]
fn an_interrupted_init_leaves_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let running =
        Running::spawn(&mut nvmerail(folder.path(), &["init", ".", "--drives", "8", "--size", "256MiB"]));
    wait_for("the first file", || folder.path().join("drive-0.img").metadata().ok());
    running.signal(Signal::TERM);
    running.finish().failed(1, &["interrupted"]);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn bench_s_default_working_set_leaves_space_for_the_overwrites_in_flight() {
    let site = Site::new(&scaffold().drive_size(64 << 20));
    let arguments =
        ["bench", "--local", "-c", "node.toml", "--op", "put", "--depth", "32", "--time", "300ms"];
    run(&mut nvmerail(site.folder.path(), &arguments)).succeeded();
}

fn assert_measured(report: &serde_json::Value, runs: usize) {
    assert_eq!(report["runs"].as_array().unwrap().len(), runs);
    for run in report["runs"].as_array().unwrap() {
        let number = |pointer: &str| run.pointer(pointer).unwrap().as_f64().unwrap();
        assert!(number("/ops") > 0.0 && number("/errors") == 0.0, "{run}");
        let bytes_per_s = number("/ops_per_s") * number("/size_bytes");
        assert!((bytes_per_s / f64::from(1 << 30) - number("/gib_per_s")).abs() < 1e-6, "{run}");
        assert!(number("/achieved_depth") > 0.0 && number("/achieved_depth") <= number("/depth") + 0.01);
        assert_eq!(number("/working_set_bytes"), 12.0 * number("/size_bytes"));
        let latencies =
            ["p50", "p90", "p99", "p99_9", "max"].map(|name| number(&format!("/latency_us/{name}")));
        assert!(latencies.is_sorted() && number("/latency_us/mean") > 0.0, "{run}");
    }
}

#[test]
fn bench_measures_each_combination_and_leaves_only_what_was_there() {
    let site = Site::new(&scaffold());
    let sweep = "bench --json --op get,put,mixed --size 100,1MiB --depth 1,4 --keys 12 --time 100ms";
    let bench = |target: &[&str]| {
        let mut command = nvmerail(site.folder.path(), &sweep.split(' ').collect::<Vec<_>>());
        run(command.args(target)).succeeded().json()
    };
    let server = Server::start(site.folder.path());
    server.client(Options::new()).put("mine", b"untouched").unwrap();
    assert_measured(&bench(&["--server", &server.url()]), 12);
    server.stop();
    assert_measured(&bench(&["--local", "-c", "node.toml"]), 12);
    let (_node, mut client) = site.start();
    assert_eq!(client.list("").count(), 1);
    assert_holds(&mut client, "mine", b"untouched");
}

#[test]
fn bench_at_a_rate_starts_exactly_what_is_due_over_all_threads_and_workers() {
    let site = Site::new(&scaffold());
    let check = |target: &[&str]| {
        let words = ["bench", "--json", "--size", "100", "--keys", "12", "--time", "500ms", "--rate", "400"];
        let report = run(nvmerail(site.folder.path(), &words).args(target)).succeeded().json();
        let number = |name: &str| report["runs"][0][name].as_f64().unwrap();
        // The warm-up's 20 count too if they end late.
        assert!((198.0..=222.0).contains(&(number("ops") + number("unsent"))), "{report}");
        assert!(number("rate") == 400.0 && number("busy_cpu_us_per_op") > 0.0, "{report}");
    };
    check(&["--local", "-c", "node.toml"]);
    let (node, _) = site.start();
    check(&["--server", &node.addresses()[0].to_string(), "--threads", "3"]);
}

#[test]
fn bench_at_a_rate_that_it_cannot_meet_has_no_more_in_flight_than_its_depth() {
    let site = Site::new(&scaffold());
    let check = |target: &[&str]| {
        let words = "bench --json --op GET --size 100 --keys 12 --time 0,2s --rate 50M --depth 4";
        let mut command = nvmerail(site.folder.path(), &words.split(' ').collect::<Vec<_>>());
        let report = run(command.args(target)).succeeded().json();
        assert_measured(&report, 1);
        assert!((1..=10_000_002).contains(&report["runs"][0]["unsent"].as_u64().unwrap()), "{report}");
    };
    check(&["--local", "-c", "node.toml"]);
    let (node, _) = site.start();
    check(&["--server", &node.addresses()[0].to_string()]);
}

#[test]
fn bench_removes_its_keys_after_ctrl_c_and_after_a_full_drive() {
    let site = Site::new(&scaffold());
    let (node, mut client) = site.start();
    let url = node.addresses()[0].to_string();
    let bench = |keys| nvmerail(site.folder.path(), &["bench", "-s", &url, "--keys", keys, "--time", "60s"]);
    let mut running = Running::spawn(&mut bench("8"));
    running.wait_for_log("at depth");
    running.signal(Signal::INT);
    running.finish().failed(1, &["interrupted"]);
    run(&mut bench("1000")).failed(1, &["is full", "--keys"]);
    assert_eq!(client.list("").count(), 0);
}

#[test]
fn a_manual_page_s_synopsis_is_a_command_that_can_be_typed() {
    let folder = tempfile::tempdir().unwrap();
    run(&mut nvmerail(folder.path(), &["man", "."])).succeeded();
    let page = fs::read_to_string(folder.path().join("nvmerail-host-setup.1")).unwrap();
    assert!(page.contains("SYNOPSIS\n\\fBnvmerail host setup\\fR [OPTIONS] \\-\\-config <FILE>\n"), "{page}");
}
