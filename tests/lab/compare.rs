//! `nvmerail compare` on NVMe drives, which it moves between the drivers, and over RDMA.

use std::fs::{self, File};
use std::process::Command;

use common::fixture::{Site, assert_holds};
use common::program::{Running, column, nvmerail, run};
use nvmerail::config::Backend;
use rustix::process::Signal;

use crate::guest::{DRIVES, block_device, formatted_site, shell};

fn compare(site: &Site, words: &str) -> Command {
    let usual = "compare --json -c node.toml --size 64KiB --depth 4 --keys 16 --time 200ms";
    nvmerail(site.folder.path(), &usual.split(' ').chain(words.split(' ')).collect::<Vec<_>>())
}

fn bindings() -> String {
    shell("cd /sys/bus/pci/devices; readlink */driver; cat */driver_override")
}

#[test]
fn spdk_meets_uring_over_rdma_with_a_wrapped_client_and_the_drives_come_back_as_they_were() {
    let site = formatted_site(Backend::Uring, 1, "");
    site.start().1.put("mine", b"untouched").unwrap();
    let (before, here) = (bindings(), site.folder.path());
    fs::write(here.join("remote"), r#"echo >>calls; exec sh -c "$*""#).unwrap();
    let mut command = compare(&site, "--vary backend=uring,spdk --pairs 2");
    let report = run(command.args(["--client", "sh remote"])).succeeded().json();
    assert_eq!((bindings(), fs::read(here.join("calls")).unwrap().len()), (before, 4));

    let setups = column(&report["arms"], "setup");
    assert!(
        setups[0].to_string().contains("READ_FIXED") && setups[1].to_string().contains("SPDK v"),
        "{setups:?}"
    );
    assert!(report["transport"] == "rdma" && report["comparisons"][0]["b"] == "backend=spdk", "{report}");
    assert!(report["arms"][0]["block_requests_per_op"].as_f64() > Some(0.5), "{report}");
    assert!(report["arms"][1]["block_requests_per_op"].is_null(), "{report}");
    println!("emulated: {}", report["findings"][0]);
    let (_node, mut client) = site.start();
    assert_eq!(client.list("").count(), 1);
    assert_holds(&mut client, "mine", b"untouched");
}

#[test]
fn the_ladder_climbs_to_spdk_and_ctrl_c_there_puts_the_drives_back() {
    let site = formatted_site(Backend::Uring, 1, "");
    let before = bindings();
    let mut running = Running::spawn(&mut compare(&site, "--ladder --pairs 6"));
    running.wait_for_log("round 2 of 6: SPDK");
    assert!(bindings().contains("/vfio-pci"));
    running.signal(Signal::INT);
    let report = running.finish().failed(1, &["interrupted"]).json();
    assert_eq!(bindings(), before);

    let steps =
        ["plain READ", "READ_FIXED", "registered files", "hugepages", "IOPOLL", "passthrough", "SPDK"];
    assert_eq!(column(&report["arms"], "name"), steps, "{}", report["skipped"]);
    let counts = |field| {
        column(&report["arms"], field).iter().map(|count| count.as_f64().unwrap()).collect::<Vec<_>>()
    };
    let (pinned, calls) = (counts("pages_pinned_per_op"), counts("syscalls_per_op"));
    println!("for each emulated GET, step by step: pages pinned {pinned:.1?}, system calls {calls:.1?}");
    assert!(pinned[0] == 16.0 && pinned[1..] == [0.0; 6] && calls[6] < calls[5]);
    assert_eq!(site.start().1.list("").count(), 0);
}

#[test]
fn a_drive_in_use_is_refused_and_an_spdk_arm_that_fails_puts_the_drives_back() {
    let site = formatted_site(Backend::Uring, 1, "");
    let before = bindings();
    let holder = File::open(format!("/dev/{}", block_device(DRIVES[1]))).unwrap();
    run(&mut compare(&site, "--vary backend=uring,spdk")).failed(1, &["serial:LAB4K is in use"]);
    drop(holder);
    run(&mut compare(&site, "--vary backend=spdk --vary pages=4k,2m")).failed(1, &["reserved hugepages"]);
    assert_eq!(bindings(), before);
}
