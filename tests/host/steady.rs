//! The cost of a steady GET.

use std::process::Command;

use common::fixture::{Site, scaffold};
use common::program::run;
use common::resp::{Redis, Reply, with_redis};
use common::steady::{assert_allocates_and_faults_nothing, assert_gets_allocate_and_fault_nothing};
use nvmerail::config::{Backend, WhenFull};

const ALONE: &str = "NVMERAIL_TEST_ALONE";

#[test]
fn steady_gets_make_no_allocation_and_no_page_fault_on_the_worker() {
    // Another test's fork would make every page of this process fault again.
    if std::env::var_os(ALONE).is_none() {
        let name = std::thread::current().name().unwrap().to_owned();
        let mut again = Command::new(std::env::current_exe().unwrap());
        let ended = run(again.args(["--exact", &name]).env(ALONE, "1"));
        let said = String::from_utf8_lossy(&ended.stdout);
        return assert!(said.contains("1 passed"), "{said}");
    }
    for backend in [Backend::Uring, Backend::Sync] {
        let mut site = Site::new(&scaffold().workers(1));
        site.config.backend = backend;
        let (_node, mut client) = site.start();
        assert_gets_allocate_and_fault_nothing(&mut client, 100);
    }
    let site = Site::new(&with_redis().workers(1).when_full(WhenFull::Evict));
    let (node, mut client) = site.start();
    let mut redis = Redis::to(&node);
    assert_allocates_and_faults_nothing(&mut client, |_| {
        for key in (0..6u8).cycle().take(300) {
            assert_eq!(redis.call(&[b"GET", &[key]]) == Reply::Null, key == 5);
        }
    });
}
