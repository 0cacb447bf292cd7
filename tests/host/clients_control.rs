//! Giving up on operations, and carrying a client through `fork`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use common::fixture::{MIB, Site, assert_holds, scaffold};
use common::program::{Server, wait_for};
use common::stalled_node::freeze;
use nvmerail::client::{ErrorKind, Operation, Options};
use rustix::process::{Pid, Signal, WaitOptions, waitpid};

#[test]
fn a_wait_can_time_out_and_a_cancelled_read_leaves_the_others_on_its_connection_running() {
    let site = Site::holding(&scaffold(), "key", b"value");
    let server = Server::start(site.folder.path());
    let mut client = server.client(Options::new().single_connection().timeout(Duration::from_secs(1000)));
    freeze(&server.process);
    (0..2).for_each(|tag| client.submit(Operation::get(b"key", vec![0; 5].into()).tag(tag)));
    assert!(client.wait_timeout(Duration::from_millis(20)).is_none() && client.outstanding() == 2);
    client.cancel(|tag| tag == 1);
    let cancelled = client.wait().unwrap();
    assert_eq!((cancelled.tag, cancelled.result.unwrap_err().kind()), (1, ErrorKind::Cancelled));
    server.process.signal(Signal::CONT);
    assert_eq!(
        (&client.wait().unwrap().buffer.unwrap()[..], &cancelled.buffer.unwrap()[..]),
        (&b"value"[..], &[0; 5][..])
    );
}

#[test]
fn an_interruption_ends_a_blocking_call_on_a_node_that_hangs() {
    let site = Site::holding(&scaffold(), "key", b"value");
    let server = Server::start(site.folder.path());
    let mut client = server.client(Options::new().timeout(Duration::from_secs(1000)));
    let flag = Arc::new(AtomicBool::new(true));
    let is_set = Arc::clone(&flag);
    freeze(&server.process);
    client.interrupt_when(move || is_set.load(Ordering::Relaxed));
    assert_eq!(client.get("key").unwrap_err().kind(), ErrorKind::Cancelled);
    assert_eq!(client.put("key", b"never sent").unwrap_err().kind(), ErrorKind::Cancelled);
    flag.store(false, Ordering::Relaxed);
    server.process.signal(Signal::CONT);
    assert_holds(&mut client, "key", b"value");
}

#[test]
#[allow(unsafe_code)]
fn a_child_of_fork_gets_connections_of_its_own_and_leaves_its_parent_s_operations_alone() {
    let site = Site::holding(&scaffold(), "key", b"value");
    let server = Server::start(site.folder.path());
    let mut client = server.client(Options::new());
    let mut buffers = client.buffers(2, 2 * MIB).unwrap();
    assert_holds(&mut client, "key", b"value");
    client.submit(Operation::get(b"key", buffers.remove(0)));
    client.flush();
    // SAFETY: glibc keeps its allocator usable in a child, which needs no other lock and ends with `_exit`.
    let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
        // The files of other tests must not stay locked through this process.
        let is_a_file =
            |number| std::fs::metadata(format!("/proc/self/fd/{number}")).is_ok_and(|found| found.is_file());
        // SAFETY: the child uses none of those files.
        (3..1024).filter(|&number| is_a_file(number)).for_each(|number| _ = unsafe { libc::close(number) });
        let has_nothing = client.outstanding() == 0 && client.wait().is_none() && buffers[0].is_empty();
        client.submit(Operation::get(b"key", buffers.remove(0)));
        let is_refused = client
            .wait()
            .is_some_and(|done| done.result.is_err_and(|error| error.to_string().contains("forked")));
        let has_stored = client.put("child", b"too").is_ok();
        drop(client);
        // SAFETY: it ends the process, with none of the parent's exit handlers.
        unsafe { libc::_exit((!(has_nothing && is_refused && has_stored)).into()) }
    };
    let (_, status) = wait_for("the child", || waitpid(Some(child), WaitOptions::NOHANG).unwrap());
    assert_eq!(status.exit_status(), Some(0));
    assert_eq!(&client.wait().unwrap().buffer.unwrap()[..5], b"value");
    assert_holds(&mut client, "child", b"too");
}
