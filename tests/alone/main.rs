//! The classic experiments. The kernel counts pinned pages for the whole machine, so these have a
//! test program of their own, and run one after the other.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;

use common::program::{Ended, column, program_path, run};
use serde_json::Value;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
static TURN: Mutex<()> = Mutex::new(());

/// Runs the one command of docs/experiments.md that has these words, with `shorter` added to it.
fn run_documented(words: &str, shorter: &str, folder: &Path) -> Ended {
    let _turn = TURN.lock();
    let page = fs::read_to_string(format!("{ROOT}/docs/experiments.md")).unwrap();
    let is_command = |line: &&str| line.starts_with("nvmerail ") || line.starts_with("scripts/");
    let found: Vec<_> = page.lines().filter(is_command).filter(|line| line.contains(words)).collect();
    let [command] = found[..] else { panic!("the page has {found:?} for {words:?}") };
    let build = Path::new(program_path()).parent().unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("exec {command} {shorter}").replace("scripts/", "\"$0\"/scripts/"), ROOT]);
    shell
        .env("PATH", format!("{}:{}", build.display(), std::env::var("PATH").unwrap()))
        .env("NVMERAIL_BUILD", build);
    run(shell.current_dir(folder))
}

fn compare(words: &str) -> Value {
    let folder = tempfile::tempdir_in("/var/tmp").unwrap();
    let ended = run_documented(words, "--pairs 2 --time 50ms --keys 32 --dir . --json", folder.path());
    assert_eq!(
        fs::read_dir(folder.path()).unwrap().flatten().filter(|left| left.file_name() != "report").count(),
        0
    );
    ended.succeeded().json()
}

#[test]
#[ignore = "it needs locked memory and transparent hugepages, so scripts/test runs it"]
fn the_ladder_shows_257_pinned_pages_falling_to_none_and_lists_the_steps_that_files_cannot_take() {
    let report = compare("compare --ladder");
    assert_eq!(
        column(&report["arms"], "name"),
        ["plain READ", "READ_FIXED", "registered files", "hugepages"]
    );
    assert_eq!(column(&report["skipped"], "name"), ["IOPOLL", "passthrough", "SPDK"]);
    assert!(
        column(&report["skipped"], "reason").iter().all(|reason| reason.to_string().contains("NVMe drives"))
    );
    let pinned: Vec<_> =
        column(&report["arms"], "pages_pinned_per_op").iter().map(|pages| pages.as_f64().unwrap()).collect();
    assert!(
        (250.0..265.0).contains(&pinned[0]) && pinned[1..].iter().all(|&pages| pages < 2.0),
        "{pinned:?}"
    );
    assert!(report["findings"][0].as_str().unwrap().contains("pages pinned/op from 2"), "{report}");
}

#[test]
#[ignore = "it needs locked memory and transparent hugepages, so scripts/test runs it"]
fn read_against_read_fixed_runs_at_depths_4_to_64_on_one_worker() {
    let report = compare("fixed_buffers=");
    assert_eq!(column(&report["arms"][0]["runs"], "depth"), [4, 8, 16, 32, 64]);
    let setups = column(&report["arms"], "setup").iter().map(ToString::to_string).collect::<Vec<_>>();
    assert!(
        setups[0].contains("plain READ")
            && setups[1].contains("READ_FIXED")
            && setups[1].contains("1 worker")
    );
}

#[test]
#[ignore = "it needs locked memory and transparent hugepages, so scripts/test runs it"]
fn each_verify_mode_runs_on_each_page_size() {
    let report = compare("verify=crc,touch,off");
    let expected = ["4k", "thp"]
        .map(|pages| ["crc", "touch", "off"].map(|verify| format!("pages={pages} verify={verify}")));
    assert_eq!(column(&report["arms"], "name"), expected.as_flattened());
}

#[test]
#[ignore = "it needs locked memory and transparent hugepages, so scripts/test runs it"]
fn workers_run_against_depth() {
    let report = compare("workers=1,2");
    assert_eq!(report["arms"][1]["node"]["shards"][0]["workers"].as_array().unwrap().len(), 2);
    assert!(report["arms"][1]["runs"].as_array().unwrap().len() > 2);
}

#[test]
#[ignore = "it needs the right to use perf, so scripts/test runs it"]
fn the_flame_graph_shows_the_worker_s_loop() {
    let folder = tempfile::tempdir_in("/var/tmp").unwrap();
    common::fixture::scaffold().workers(1).create(folder.path()).unwrap();
    run_documented("flamegraph", "-c node.toml --keys 16 --time 4s", folder.path()).succeeded();
    assert!(fs::read_to_string(folder.path().join("worker.svg")).unwrap().contains("Worker::step"));
}
