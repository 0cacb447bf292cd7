//! What a steady GET must not cost. Each count has a control that shows the counter at work.

use std::fs;

use common::program::{Running, nvmerail};
use common::steady::assert_gets_allocate_and_fault_nothing;
use nvmerail::config::Backend;

use crate::guest::{formatted_site, shell};

#[test]
fn uring_gets_over_rdma_make_no_allocation_and_no_page_fault() {
    assert_gets_allocate_and_fault_nothing(&mut formatted_site(Backend::Uring, 1, "").start().1, 8);
}

#[test]
fn passthru_gets_over_rdma_make_no_allocation_and_no_page_fault() {
    assert_gets_allocate_and_fault_nothing(&mut formatted_site(Backend::Passthru, 1, "").start().1, 8);
}

#[test]
fn spdk_gets_over_rdma_make_no_allocation_and_no_page_fault() {
    assert_gets_allocate_and_fault_nothing(&mut formatted_site(Backend::Spdk, 1, "").start().1, 8);
}

/// Runs `measure` with the worker's thread id in the midst of local GETs. Also returns their rate.
fn during_local_gets(backend: Backend, settings: &str, measure: fn(&str) -> u64) -> (u64, f64) {
    let site = formatted_site(backend, 1, settings);
    let arguments = "bench --json --local -c node.toml --size 64KiB --depth 8 --keys 32 --time 5s";
    let mut bench =
        Running::spawn(&mut nvmerail(site.folder.path(), &arguments.split(' ').collect::<Vec<_>>()));
    bench.wait_for_log("at depth");
    let threads = fs::read_dir(format!("/proc/{}/task", bench.id())).unwrap().map(Result::unwrap);
    let mut workers = threads.filter(|thread| fs::read(thread.path().join("comm")).unwrap() == b"worker-0\n");
    let measured = measure(workers.next().unwrap().file_name().to_str().unwrap());
    assert!(!bench.log().contains("removing"), "the GETs ended before the measurement did");
    let rate = bench.finish().succeeded().json()["runs"][0]["ops_per_s"].as_f64().unwrap();
    assert!(rate > 0.0);
    (measured, rate)
}

fn pages_pinned_in_a_second(_: &str) -> u64 {
    let pinned = || {
        // The kernel would otherwise fold each CPU's count in about a second late.
        fs::write("/proc/sys/vm/stat_refresh", "1").unwrap();
        let counters = fs::read_to_string("/proc/vmstat").unwrap();
        let count = counters.lines().find_map(|line| line.strip_prefix("nr_foll_pin_acquired "));
        count.unwrap().parse::<u64>().unwrap()
    };
    let before = pinned();
    std::thread::sleep(std::time::Duration::from_secs(1));
    pinned() - before
}

#[test]
fn uring_gets_pin_no_pages() {
    let (pinned, rate) = during_local_gets(Backend::Uring, "", pages_pinned_in_a_second);
    let (control, _) =
        during_local_gets(Backend::Uring, "uring.fixed_buffers = false", pages_pinned_in_a_second);
    println!("pages pinned in 1 s of {rate:.0} emulated GETs: {pinned}; without fixed buffers: {control}");
    assert!(pinned == 0 && control > 0);
}

fn system_calls_in_two_seconds(thread: &str) -> u64 {
    let trace = shell(&format!("timeout -s INT 2 strace -p {thread} 2>&1 || true"));
    assert!(trace.contains("attached") && trace.contains("detached"), "{trace}");
    trace.lines().filter(|line| !line.starts_with("strace:")).count() as u64
}

#[test]
fn a_spinning_spdk_worker_makes_no_system_call() {
    let (calls, rate) = during_local_gets(Backend::Spdk, "idle = \"spin\"", system_calls_in_two_seconds);
    let (control, _) = during_local_gets(Backend::Uring, "idle = \"spin\"", system_calls_in_two_seconds);
    println!("system calls in 2 s of {rate:.0} emulated GETs a second: {calls}; on uring: {control}");
    assert!(calls == 0 && control > 0);
}
