//! A client that gives up on a stalled node must get buffers that nothing touches any more, and the
//! writes that it has given up on must not happen when the node wakes.

use std::fs;
use std::time::Duration;

use nvmerail::client::{Client, ErrorKind, Operation, Options};
use rustix::process::Signal;

use crate::fixture::{MIB, assert_holds, random_bytes};
use crate::program::{Running, Server, wait_for};

const PATTERN: u8 = 0x5a;

/// Returns once every thread has stopped.
pub fn freeze(process: &Running) {
    process.signal(Signal::STOP);
    wait_for("the process to stop", || {
        let threads = fs::read_dir(format!("/proc/{}/task", process.id())).unwrap();
        let mut states =
            threads.filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("stat")).ok());
        states.all(|state| state.contains(") T ")).then_some(())
    });
}

pub fn check(server: &Server, timeout: Duration) {
    let (old, new) = (random_bytes(1, MIB), random_bytes(2, MIB));
    let mut observer = server.client(Options::new().single_connection());
    ["read", "written", "deleted"].iter().for_each(|key| _ = observer.put(key, &old).unwrap());
    let mut client = server.client(Options::new().single_connection().timeout(timeout));
    let [target, mut source] = client.buffers(2, MIB).unwrap().try_into().unwrap();
    source.copy_from_slice(&new);

    freeze(&server.process);
    client.submit(Operation::get(b"read", target).tag(0));
    client.submit(Operation::put(b"written", source, MIB).tag(1));
    client.submit(Operation::delete(b"deleted").tag(2));
    let mut returned = Vec::new();
    while let Some(done) = client.wait() {
        let expected = if done.tag == 0 { ErrorKind::TimedOut } else { ErrorKind::OutcomeUnknown };
        assert_eq!(done.result.unwrap_err().kind(), expected);
        returned.extend(done.buffer);
    }
    assert_eq!(returned.len(), 2);
    returned.iter_mut().for_each(|buffer| buffer.fill(PATTERN));
    server.process.signal(Signal::CONT);

    let has_served_and_closed = |observer: &mut Client| {
        let status = observer.status().unwrap();
        let gets: u64 = status.workers().map(|worker| worker.activity.gets).sum();
        gets == 1 && status.workers().map(|worker| worker.activity.connections).sum::<u64>() == 1
    };
    wait_for("the abandoned requests", || has_served_and_closed(&mut observer).then_some(()));
    assert_holds(&mut observer, "read", &old);
    assert!(client.stat("read").unwrap().is_some());
    assert!(returned.iter().all(|buffer| buffer.iter().all(|&byte| byte == PATTERN)));
    ["written", "deleted"].iter().for_each(|key| assert_holds(&mut observer, key, &old));
}
