//! A host that is not fit for the node: each fault gives its cause and its fix.

use std::process::Command;

use common::fixture::{KIB, Site};
use common::ledger::Ledger;
use common::program::{Ended, Server, nvmerail, program_path, run};
use nvmerail::client::Options;
use nvmerail::config::Backend;
use serde_json::Value;

use crate::guest::{DRIVES, RDMA, Undo, bind, formatted_site, run_on, shell, site_on};
use crate::load::under_load;

fn with_hugepages(count: usize) -> Undo {
    let undo =
        Undo(format!("echo {} >/proc/sys/vm/nr_hugepages", shell("cat /proc/sys/vm/nr_hugepages").trim()));
    shell(&format!("echo {count} >/proc/sys/vm/nr_hugepages"));
    undo
}

#[test]
fn spdk_with_no_hugepages_or_too_few_says_to_reserve_them() {
    let site = formatted_site(Backend::Spdk, 2, "");
    for count in [0, 24] {
        let _undo = with_hugepages(count);
        assert_last_words(&run_on(&site, "serve"), &["hugepages", "reserve"]);
    }
}

fn qualify(options: &str) -> Ended {
    let words = format!("qualify {} --out /tmp/unfit {options}", DRIVES[0]);
    run(&mut nvmerail("/tmp".as_ref(), &words.split(' ').collect::<Vec<_>>()))
}

#[test]
fn a_dry_run_for_spdk_notices_that_it_would_have_no_hugepages() {
    bind(Backend::Uring);
    qualify("--backend spdk --dry-run").succeeded();
    qualify("--backend spdk --dry-run --pages 4k").failed(1, &["reserved hugepages", "auto, 2m or 1g"]);
    qualify("--backend spdk --dry-run --pages 1g").failed(1, &["reserve some of 1 GiB"]);
    let _undo = with_hugepages(0);
    qualify("--backend spdk --dry-run").failed(1, &["reserved hugepages", "vm.nr_hugepages"]);
}

#[test]
fn qualify_puts_its_drive_back_when_spdk_leaves_too_few_hugepages_for_a_worker() {
    bind(Backend::Uring);
    let profile = "[[workload]]\nsize = '1MiB'\ndepth = 256\ntime = '100ms'";
    std::fs::write("/tmp/deep.toml", profile).unwrap();
    let _undo = with_hugepages(96);
    // The failed worker's end races with the return of the drive.
    for _ in 0..6 {
        let said =
            qualify("--backend spdk --pages 2m --profile /tmp/deep.toml").failed(1, &["hugepages"]).stderr;
        assert!(said.contains("2 MiB hugepages") && !said.contains("not every drive is back"), "{said}");
    }
}

#[test]
fn what_spdk_and_dpdk_say_is_json_in_a_json_log() {
    let site = formatted_site(Backend::Spdk, 1, "");
    let _undo = with_hugepages(0);
    let serve = ["serve", "-c", "node.toml", "--log-format", "json"];
    let log = run(&mut nvmerail(site.folder.path(), &serve)).failed(1, &["hugepages"]).stderr;
    let events: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).expect(line)).collect();
    for start in ["EAL: ", "spdk_env_init: "] {
        let is_theirs = |event: &Value| {
            let message = event["message"].as_str().unwrap();
            event["source"] == "spdk" && event["level"] == "error" && message.starts_with(start)
        };
        assert!(events.iter().any(is_theirs), "no {start:?} in: {log}");
    }
}

#[test]
fn uring_with_no_hugepages_says_to_reserve_them() {
    let site = formatted_site(Backend::Uring, 1, "memory.pages = \"2m\"");
    let _undo = with_hugepages(0);
    assert_last_words(&run_on(&site, "serve"), &["hugepages", "reserve"]);
}

/// Only the program's own error counts, and not what SPDK has logged before it.
#[track_caller]
pub fn assert_last_words(ended: &Ended, words: &[&str]) {
    let error = ended.stderr.lines().last().unwrap_or_default();
    assert!(ended.status == Some(1) && words.iter().all(|word| error.contains(word)), "{}", ended.stderr);
    println!("{error}");
}

/// A NIC would meet the memlock limit first.
fn site_on_tcp(backend: Backend, settings: &str) -> Site {
    let mut site = formatted_site(backend, 1, settings);
    site.edit(|text| text.replace(RDMA, "tcp://127.0.0.1:0"));
    site
}

/// Root is exempt until it drops the capability.
fn serve_with_memlock(site: &Site, mib: usize) -> Ended {
    let mut command = Command::new("prlimit");
    command.arg(format!("--memlock={}", mib << 20)).args([
        "setpriv",
        "--bounding-set=-ipc_lock",
        program_path(),
    ]);
    run(command.args(["serve", "-c"]).arg(site.folder.path().join("node.toml")))
}

/// The limits run out at different steps, from the first attach to the arena.
#[test]
fn spdk_with_a_low_memlock_limit_says_to_raise_it() {
    let site = site_on_tcp(Backend::Spdk, "");
    for mib in [1, 8, 24] {
        assert_last_words(&serve_with_memlock(&site, mib), &["memlock", &format!("{mib} MiB"), "raise"]);
    }
}

#[test]
fn uring_with_a_low_memlock_limit_says_to_raise_it() {
    let site = site_on_tcp(Backend::Uring, "uring.fixed_buffers = true");
    assert_last_words(&serve_with_memlock(&site, 8), &["memlock", "8 MiB", "raise"]);
}

#[test]
fn drives_under_vfio_with_no_shim_say_how_to_build_it() {
    bind(Backend::Spdk);
    let site = site_on(&DRIVES, 1, "");
    let mut serve = nvmerail(site.folder.path(), &["serve", "-c", "node.toml"]);
    let ended = run(serve.env("NVMERAIL_SPDK_SHIM", "/tmp/absent.so"));
    assert_last_words(&ended, &["/tmp/absent.so", "make -C spdk"]);
}

fn keeps_its_drives(backend: Backend) {
    let (site, mut ledger) = (formatted_site(backend, 1, ""), Ledger::new(24, 64 * KIB));
    let server = Server::start(site.folder.path());
    let by_address = site_on(&["pci:00:11.0"], 1, "");
    under_load(&server, &mut ledger, &[], |await_writes| {
        let words = ["in use", &format!("process {}", server.process.id())];
        let words = if backend == Backend::Spdk { &words[..] } else { &words[..1] };
        assert_last_words(&run_on(&site, "serve"), words);
        let format = ["format", "-c", "node.toml", "--destroy", "pci:00:11.0"];
        assert_last_words(&run(&mut nvmerail(by_address.folder.path(), &format)), words);
        await_writes(20);
    });
    ledger.verify(&mut server.client(Options::new()));
    server.stop();
}

#[test]
fn a_second_process_cannot_take_a_uring_node_s_drives() {
    keeps_its_drives(Backend::Uring);
}

#[test]
fn a_second_process_cannot_take_an_spdk_node_s_drives() {
    keeps_its_drives(Backend::Spdk);
}
