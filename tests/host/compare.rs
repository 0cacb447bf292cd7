//! `nvmerail compare`, on files and loopback. tests/alone has the part that counts pinned pages.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use common::fixture::{Site, assert_holds, scaffold};
use common::program::{Running, nvmerail, run};
use rustix::process::Signal;
use serde_json::Value;

fn compare(folder: &Path, words: &str) -> Command {
    let mut command = nvmerail(folder, &["compare", "--json", "--size", "64KiB"]);
    command.args(words.split(' '));
    for (option, value) in [("--pairs", "2"), ("--time", "50ms"), ("--keys", "16"), ("--depth", "4")] {
        command.args([option, value].iter().filter(|_| !words.contains(option)));
    }
    command
}

fn site_with_a_value() -> Site {
    Site::holding(&scaffold().workers(1), "mine", b"untouched")
}

fn assert_only_the_value_is_left(site: &Site) {
    let (_node, mut client) = site.start();
    assert_eq!(client.list("").count(), 1);
    assert_holds(&mut client, "mine", b"untouched");
}

fn of_arms<'a>(report: &'a Value, pointer: &str) -> Vec<&'a Value> {
    report["arms"].as_array().unwrap().iter().map(|arm| arm.pointer(pointer).unwrap()).collect()
}

#[test]
fn each_setting_reaches_the_node_and_the_stored_values_stay() {
    let site = site_with_a_value();
    for (variation, words) in [
        ("backend=sync,uring", ["sync: pread", "uring: "]),
        ("fixed_files=off,on", ["on unregistered files", "WRITE, "]),
        ("sqpoll=on,off", ["with SQPOLL", "uring: "]),
        ("verify=touch,off", ["verify = touch", "verify = off"]),
        ("workers=2,1", ["2 workers", "1 worker"]),
    ] {
        let words_given = format!("-c node.toml --op mixed --vary {variation}");
        let report = run(&mut compare(site.folder.path(), &words_given)).succeeded().json();
        let setups: Vec<_> = of_arms(&report, "/setup")
            .iter()
            .map(|setup| setup.as_str().unwrap().replace("_FIXED", ""))
            .collect();
        assert!(
            setups[0].contains(words[0]) && !setups[1].contains(words[0]) && setups[1].contains(words[1]),
            "{setups:?}"
        );
    }
    assert_only_the_value_is_left(&site);
}

#[test]
fn the_report_adds_up_in_every_form_and_shows_what_was_not_measured() {
    let site = site_with_a_value();
    let (here, name) = (site.folder.path(), "<script>&.img");
    fs::rename(here.join("drive-0.img"), here.join(name)).unwrap();
    let config = fs::read_to_string(here.join("node.toml")).unwrap();
    fs::write(here.join("node.toml"), config.replace("drive-0.img", name)).unwrap();
    let words = "-c node.toml --vary pages=4k,4k --pairs 3 --depth 4,1 --out report";
    let ended = run(&mut compare(here, words)).succeeded();
    let (report, file) = (ended.json(), |name| fs::read_to_string(here.join("report").join(name)).unwrap());

    let turns = ended.stderr.lines().filter_map(|line| Some(line.split_once(" of 3: pages=")?.1));
    assert_eq!(turns.collect::<Vec<_>>(), ["4k", "4k#2", "4k#2", "4k", "4k", "4k#2"]);
    for arm in report["arms"].as_array().unwrap() {
        let number = |name: &str| arm[name].as_f64().unwrap();
        let split: f64 =
            arm["cpu_split_us"].as_object().unwrap().values().map(|part| part.as_f64().unwrap()).sum();
        assert!(
            (split / number("cpu_us_per_op") - 1.0).abs() < 1e-6 && split <= number("total_cpu_us_per_op"),
            "{arm}"
        );
        assert!(
            ["submit", "reap", "crc", "send"]
                .iter()
                .all(|stage| arm["cpu_split_us"][stage].as_f64() > Some(0.0))
        );
        assert!(arm["depth"] == 4 && number("gib_per_s") > 0.0 && arm["limit_reason"].is_string(), "{arm}");
        for name in
            ["syscalls_per_op", "pages_pinned_per_op", "block_requests_per_op", "dtlb_misses_per_op", "ipc"]
        {
            assert!(arm[name].is_number() != arm["unmeasured"][name].is_string(), "{name} in {arm}");
        }
    }
    let ratios = report["comparisons"].as_array().unwrap();
    let ratio = ratios.iter().find(|ratio| ratio["metric"] == "gib_per_s" && ratio["depth"] == 4).unwrap();
    let sample = |arm: usize, round: usize| {
        report["arms"][arm]["runs"][1]["samples"][round]["gib_per_s"].as_f64().unwrap()
    };
    let expected = (0..3).map(|round| sample(1, round) / sample(0, round)).product::<f64>().cbrt();
    assert!(
        (ratio["ratio"].as_f64().unwrap() / expected - 1.0).abs() < 1e-9 && ratio["b"] == "pages=4k#2",
        "{ratio}"
    );

    assert_eq!(
        serde_json::from_str::<Value>(&file("compare.json")).unwrap()["comparisons"],
        report["comparisons"]
    );
    assert_eq!(
        [file("compare.csv"), file("ratios.csv")].map(|sheet| sheet.lines().count()),
        [5, 1 + ratios.len()]
    );
    let limit = format!(",{},", report["arms"][0]["limit"].as_str().unwrap());
    assert!(file("compare.csv").lines().nth(2).unwrap().contains(&limit));
    let page = file("compare.html");
    assert!(page.contains("&lt;script&gt;&amp;.img") && page.matches("<svg").count() == 6, "{page}");
    assert!(["<script", "src=", "href=", "url("].iter().all(|outside| !page.contains(outside)));
}

#[test]
fn it_says_how_long_it_will_take_balances_the_order_and_ends_with_a_recommendation() {
    let site = site_with_a_value();
    let words =
        "compare -c node.toml --vary pages=4k,4k,4k --size 4KiB --depth 1 --keys 16 --time 50ms --out out";
    let ended = run(&mut nvmerail(site.folder.path(), &words.split(' ').collect::<Vec<_>>())).succeeded();
    assert!(
        ended.stderr.lines().next().unwrap().contains("6 rounds of 3 arms will take about 6s"),
        "{}",
        ended.stderr
    );
    let runs: Vec<_> = ended.stderr.lines().filter_map(|line| line.split_once(": pages=")).collect();
    let mut follows = BTreeMap::from([(("4k", "4k"), 1)]);
    for pair in runs.windows(2).filter(|pair| !pair[1].0.contains("before round")) {
        *follows.entry((pair[0].1, pair[1].1)).or_default() += 1;
    }
    assert_eq!(follows.into_values().collect::<Vec<_>>(), [2; 9]);

    let (file, advice) = (
        |name| fs::read_to_string(site.folder.path().join("out").join(name)).unwrap(),
        "Recommended: keep the config as it is.",
    );
    let report: Value = serde_json::from_str(&file("compare.json")).unwrap();
    assert_eq!(report["order"][2], serde_json::json!(["pages=4k#2", "pages=4k#3", "pages=4k"]));
    assert!(report["recommendation"]["settings"] == serde_json::json!({}) && report["carry_over"].is_array());
    assert_eq!(String::from_utf8(ended.stdout).unwrap().lines().last(), Some(advice));
    assert!(file("compare.html").contains(advice));
}

#[test]
fn the_client_runs_through_a_command_that_talks_and_parses_like_ssh_and_never_sees_the_token_in_its_words() {
    let site = site_with_a_value();
    let here = site.folder.path();
    fs::write(here.join("token"), "open sesame").unwrap();
    let config = fs::read_to_string(here.join("node.toml")).unwrap();
    fs::write(here.join("node.toml"), config.replace("# token_file", "token_file")).unwrap();
    fs::write(here.join("remote"), r#"echo "$*" >>calls; printf Welcome; shift; cd /; exec sh -c "$*""#)
        .unwrap();
    let mut command = compare(here, "-c node.toml --vary verify=crc,off --rate 200 --time 200ms");
    let report = run(command.args(["--client", "sh remote 'the host'"])).succeeded().json();
    assert_eq!(report["transport"], "tcp");
    assert!(of_arms(&report, "/client_busy_share").iter().all(|share| share.is_number()));
    assert!(of_arms(&report, "/ops_per_s").iter().all(|rate| rate.as_f64().unwrap() <= 200.001), "{report}");
    let calls = fs::read_to_string(here.join("calls")).unwrap();
    assert!(calls.lines().count() == 4 && !calls.contains("sesame"), "{calls}");
}

#[test]
fn a_rate_that_was_missed_and_a_setting_that_does_nothing_are_pointed_out() {
    let site = site_with_a_value();
    let words = "-c node.toml --vary backend=sync --vary sqpoll=off,on --rate 100M";
    let report = run(&mut compare(site.folder.path(), words)).succeeded().json();
    assert!(report["findings"][0].to_string().contains("lower --rate"), "{report}");
    assert!(report["notes"].to_string().contains("sqpoll does nothing"), "{report}");
}

#[test]
fn ctrl_c_leaves_a_report_of_the_runs_so_far_and_no_key() {
    let site = site_with_a_value();
    let mut running = Running::spawn(&mut compare(
        site.folder.path(),
        "-c node.toml --vary verify=crc,off --pairs 999 --out .",
    ));
    running.wait_for_log("round 3 of");
    running.signal(Signal::INT);
    running.wait_for_log("removing");
    running.signal(Signal::INT);
    let report = running.finish().failed(1, &["interrupted"]).json();
    assert!(report["complete"] == false && report["comparisons"][0]["pairs"].as_u64() >= Some(2), "{report}");
    assert!(fs::read_to_string(site.folder.path().join("compare.html")).unwrap().contains("cut short"));
    assert_only_the_value_is_left(&site);
}

#[test]
fn what_cannot_be_compared_is_refused_with_the_fix_and_leaves_nothing() {
    let site = site_with_a_value();
    let refused = |words: &str, status, said: &[&str]| {
        assert!(
            run(&mut compare(site.folder.path(), words)).failed(status, said).json()["error"].is_object()
        );
    };
    refused("--ladder --dir /dev/shm", 2, &["tmpfs", "--dir"]);
    refused("--vary pages=4k", 2, &["A/A"]);
    refused("--vary page=4k,2m", 2, &["did you mean pages"]);
    refused("--ladder --transport rdma", 2, &["--listen rdma://"]);
    refused("--ladder --transport local --client env", 2, &["has no client"]);
    refused("-c node.toml --ladder --transport rdma", 2, &["add it to `listen`"]);
    refused("-c node.toml --ladder --out node.toml/x", 1, &["--out"]);
    refused("-c node.toml --vary backend=uring,spdk", 1, &["backend=spdk", "pci: or serial:"]);
    refused("-c node.toml --vary iopoll=off,on", 1, &["iopoll=on", "cannot be polled"]);
    refused("-c node.toml --vary verify=crc,off --client false", 1, &["exit status: 1", "check --client"]);
    refused("-c node.toml --vary verify=crc,off --keys 950", 1, &["--keys"]);
    let running = site.start();
    refused("-c node.toml --vary verify=crc,off", 1, &["in use"]);
    drop(running);
    assert_only_the_value_is_left(&site);

    let config = fs::read_to_string(site.folder.path().join("node.toml")).unwrap();
    fs::write(site.folder.path().join("node.toml"), config.replacen("auto", "sync", 1)).unwrap();
    refused("-c node.toml --vary sqpoll=off,on", 2, &["does nothing on the sync backend"]);
}

#[test]
fn a_node_of_two_shards_is_compared_locally_and_over_tcp() {
    let site = Site::new(&scaffold().shards(2).workers(1));
    for transport in ["local", "tcp"] {
        let words = format!("-c node.toml --vary verify=crc,off --op get,put --transport {transport}");
        let report = run(&mut compare(site.folder.path(), &words)).succeeded().json();
        assert_eq!(of_arms(&report, "/runs/1/op"), ["put", "put"]);
    }
    assert_eq!(site.start().1.list("").count(), 0);
}
