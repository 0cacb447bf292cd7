//! `nvmerail qualify` on files, and on a node over TCP. Its unit tests plant the drives' faults.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::Path;

use common::fixture::{MIB, Site, assert_holds, random_bytes, scaffold};
use common::program::{Running, nvmerail, run, wait_for};
use common::qualification::{causes, check, qualify, shortened_full};
use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

const FOR_FILES: &str = "['purge', 'pcie_errors', 'link', 'smart']";
const READS: &str = "time = '100ms'\n[[workload]]\nsize = '4KiB'\ndepth = 4\n";

/// With the files `a` and `b`, which hold the same data.
fn folder() -> (TempDir, Vec<u8>) {
    let (folder, data) = (tempfile::tempdir().unwrap(), random_bytes(1, 4 * MIB));
    ["a", "b"].iter().for_each(|name| fs::write(folder.path().join(name), &data).unwrap());
    (folder, data)
}

fn plain(folder: &Path, words: &str) -> common::program::Ended {
    run(&mut nvmerail(folder, &words.split(' ').collect::<Vec<_>>()))
}

#[test]
fn a_shortened_full_profile_passes_and_leaves_bytes_that_never_repeat() {
    for backend in ["uring", "sync"] {
        let (folder, _) = folder();
        let words = format!("a b --destroy a --destroy ./b --backend {backend}");
        let report = run(&mut qualify(folder.path(), &shortened_full(FOR_FILES), &words)).succeeded().json();
        assert!(
            report["verdict"] == "pass"
                && report["backend"] == backend
                && check(&report, "b", "data")["status"] == "pass"
        );
        assert_eq!(report["drives"][1]["measurements"].as_array().unwrap().len(), 8);
        assert!(check(&report, "a", "smart")["detail"].as_str().unwrap().contains("it is a file"));
        let saved: Value =
            serde_json::from_slice(&fs::read(folder.path().join("out/report.json")).unwrap()).unwrap();
        assert_eq!(saved["checks"].as_array().unwrap().len(), report["checks"].as_array().unwrap().len());

        let bytes = ["a", "b"].map(|name| fs::read(folder.path().join(name)).unwrap()).concat();
        assert_eq!(bytes.chunks(32).collect::<HashSet<_>>().len(), 8 * MIB / 32);
    }
}

#[test]
fn a_profile_that_only_reads_changes_nothing_and_says_when_the_drive_looks_unwritten() {
    let (folder, data) = folder();
    File::create(folder.path().join("blank")).unwrap().set_len(4 * MIB as u64).unwrap();
    let report = run(&mut qualify(folder.path(), READS, "a blank")).failed(1, &[]).json();
    assert_eq!(report["verdict"], "incomplete");
    assert_eq!(["a", "blank"].map(|drive| &check(&report, drive, "written")["status"]), ["pass", "skip"]);
    let reasons = report["reasons"].to_string();
    assert!(reasons.contains("looks unwritten") && reasons.contains("no performance limit"), "{reasons}");
    assert!(fs::read(folder.path().join("a")).unwrap() == data);
}

#[test]
fn a_first_look_ends_with_what_was_found_and_steps_that_lead_to_a_pass() {
    let folder = tempfile::tempdir().unwrap();
    let here = folder.path();
    File::create(here.join("scratch.img")).unwrap().set_len(4 * MIB as u64).unwrap();
    fs::write(here.join("look.toml"), READS).unwrap();
    let ended = plain(here, "qualify scratch.img --profile look.toml").failed(1, &[]);
    let said = String::from_utf8(ended.stdout).unwrap();
    assert!(!ended.stderr.contains("error"), "{}", ended.stderr);
    assert!(said.contains("Nothing failed.\n  scratch.img did up to "), "{said}");

    let steps = said.split_once("To get a verdict:").unwrap().1;
    let quoted: Vec<_> = steps.split('`').skip(1).step_by(2).collect();
    let [limit, precondition, optional, flag] = quoted[..] else { panic!("{steps}") };
    let limit = limit.replace("950k", "1");
    fs::write(here.join("look.toml"), format!("{precondition}\n{optional}\n{READS}{limit}")).unwrap();
    plain(here, &format!("qualify scratch.img {flag}")).failed(2, &["add --destroy scratch.img"]);
    let passed = plain(here, &format!("qualify scratch.img {flag} --destroy scratch.img --json")).succeeded();
    assert_eq!(passed.json()["next_steps"], serde_json::json!([]));
}

#[test]
fn the_sync_backend_fails_no_drive_for_its_speed() {
    let (folder, _) = folder();
    let profile = format!("{}max_p50 = '1ns'", READS.replace("depth = 4", "depth = 1"));
    let report = run(&mut qualify(folder.path(), &profile, "a --backend sync")).failed(1, &[]).json();
    let latency = check(&report, "a", "latency_p50");
    assert!(latency["status"] == "skip" && report["verdict"] == "incomplete", "{latency}");
}

#[test]
fn nothing_is_written_without_destroy_or_in_a_dry_run_or_to_a_drive_in_use() {
    let (folder, data) = folder();
    let here = folder.path();
    let refusal =
        plain(here, "qualify a b --profile full --destroy a --json").failed(2, &["add --destroy b"]).json();
    assert!(refusal["verdict"] == "error" && refusal["error"]["kind"] == "usage", "{refusal}");
    plain(here, "qualify a --profile full --destroy b").failed(2, &["names none of the drives"]);
    plain(here, "qualify a --power-cut write --log log").failed(2, &["add --destroy a"]);
    plain(here, "qualify a --power-cut write --log b --destroy a").failed(2, &["is there already"]);
    plain(here, "qualify a ./a").failed(2, &["the same drive"]);
    plain(here, "qualify a --baseline b").failed(2, &["give the report.json"]);
    plain(here, "qualify a --profile full --destroy a --out b").failed(1, &["name another folder"]);
    plain(here, "qualify a --dry-run --out b/report").failed(1, &["name another folder"]);
    plain(here, "qualify a --dry-run --out new/report").succeeded();
    assert_eq!(
        plain(here, "qualify a --workers 0 --json").failed(2, &["--workers"]).json()["verdict"],
        "error"
    );

    let plan = plain(here, "qualify a b --profile full --dry-run --destroy a --json").succeeded().json();
    assert!(
        plan["needs"] == serde_json::json!(["--destroy b"]) && plan["likely_seconds"].as_f64() > Some(3600.0),
        "{plan}"
    );
    let quick = plain(here, "qualify a --dry-run --json").succeeded().json();
    assert!(
        quick["writes"] == false && (50.0..70.0).contains(&quick["likely_seconds"].as_f64().unwrap()),
        "{quick}"
    );

    let holder = File::open(here.join("a")).unwrap();
    plain(here, "qualify a --profile full --destroy a").failed(1, &["is in use: open in process"]);
    drop(holder);
    assert!(["a", "b"].iter().all(|name| fs::read(here.join(name)).unwrap() == data));
    assert_eq!(fs::read_dir(here).unwrap().count(), 2);
}

#[test]
fn a_baseline_that_cannot_be_compared_is_named_before_the_run() {
    let (folder, _) = folder();
    let profile = format!("optional = {FOR_FILES}\n{READS}");
    run(&mut qualify(folder.path(), &profile, "a b"));
    fs::copy(folder.path().join("a"), folder.path().join("c")).unwrap();
    let warnings = |profile: &str, drive: &str| {
        let words = format!("{drive} --baseline out/report.json --dry-run");
        run(&mut qualify(folder.path(), profile, &words)).succeeded().stderr
    };
    assert!(!warnings(&profile, "a").contains("cannot be compared"));
    assert!(warnings(&profile, "c").contains("drive c cannot be compared: the baseline has neither it"));
    assert!(warnings(&profile.replace("4KiB", "8KiB"), "a").contains("none of this profile's workloads"));
    let site = Site::new(&scaffold());
    let (node, _) = site.start();
    let with_server = format!("a --server {}", node.addresses()[0]);
    assert!(warnings(&profile, &with_server).contains("the server cannot be compared"));
}

#[test]
fn ctrl_c_leaves_a_report_with_what_was_measured() {
    let (folder, _) = folder();
    let profile = format!(
        "optional = {FOR_FILES}\n{READS}min_iops = 1\n[[workload]]\nsize = '8KiB'\ndepth = 1\ntime = '1h'"
    );
    let mut running = Running::spawn(&mut qualify(folder.path(), &profile, "a"));
    running.wait_for_log("step 3 of 3: a: 8 KiB random read at depth 1; about 1h left");
    running.signal(Signal::INT);
    let printed = running.finish().failed(1, &["interrupted"]).json();
    let saved = serde_json::from_slice(&fs::read(folder.path().join("out/report.json")).unwrap()).unwrap();
    for report in [printed, saved] {
        assert!(
            report["verdict"] == "incomplete" && check(&report, "a", "iops")["status"] == "pass",
            "{report}"
        );
    }
}

#[test]
fn a_killed_writer_s_log_convicts_a_drive_that_has_lost_its_writes_and_clears_none_that_kept_its_power() {
    let (folder, data) = folder();
    let (here, words) = (folder.path(), "qualify a --log log --out out --json --power-cut");
    let writer = Running::spawn(&mut nvmerail(
        here,
        &format!("{words} write --destroy a").split(' ').collect::<Vec<_>>(),
    ));
    wait_for("two laps", || (fs::read_to_string(here.join("log")).ok()?.lines().count() > 16).then_some(()));
    drop(writer);
    let report = plain(here, &format!("{words} verify")).failed(1, &[]).json();
    assert!(report["reasons"].to_string().contains("has not rebooted"), "{report}");
    let statuses = ["acknowledged_writes", "power_was_cut", "log_elsewhere"]
        .map(|name| &check(&report, "a", name)["status"]);
    assert_eq!(statuses, ["pass", "skip", "skip"]);
    fs::write(here.join("a"), data).unwrap();
    assert_eq!(
        causes(&plain(here, &format!("{words} verify")).failed(1, &[]).json()),
        [("a", "lying_flush")]
    );
}

#[test]
fn each_shard_of_a_server_is_measured_from_memory_and_from_its_drives_and_keeps_only_its_own_keys() {
    let site = Site::new(&scaffold().shards(2).workers(1));
    let (node, mut client) = site.start();
    client.put("mine", b"untouched").unwrap();
    let (here, server) = (site.folder.path(), format!("--server {}", node.addresses()[0]));
    let profile = "time = '100ms'\nwarm_up = '10ms'\n[network]\ndepth = 4\nworking_set = '4MiB'\n";
    let unrated = run(&mut qualify(here, profile, &server)).failed(1, &[]).json();
    assert!(unrated["reasons"].to_string().contains("no port reports a real rate"), "{unrated}");
    let report = run(&mut qualify(here, &format!("{profile}gbit_per_s = 0.001"), &server)).succeeded().json();
    for shard in ["shard 0", "shard 1"] {
        assert_eq!(
            ["network", "path", "port_errors"].map(|name| &check(&report, shard, name)["status"]),
            ["pass"; 3]
        );
        assert_eq!(check(&report, shard, "network")["limit_as_written"], "0.00085 Gb/s");
    }
    let status = client.status().unwrap();
    assert!(
        status.workers().all(|worker| worker.activity.gets > 0 && worker.activity.deletes == 8),
        "{status:?}"
    );
    assert_eq!(client.list("").count(), 1);
    assert_holds(&mut client, "mine", b"untouched");
    plain(here, "qualify drive-0.img").failed(1, &["is in use"]);
}
