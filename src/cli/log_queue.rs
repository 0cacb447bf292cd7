//! A bounded queue in front of standard error, so that a reader that stops holds up only the thread that writes.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustix::io::Errno;

use nvmerail_proto::stats::DROPPED_LOG_LINES;
use nvmerail_sys::host::wake::Watch;

const MAX_BYTES: usize = 256 << 10;
const POLL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Queue {
    /// Never held during a write.
    state: Mutex<State>,
    filled: Condvar,
    emptied: Condvar,
}

#[derive(Default)]
struct State {
    lines: VecDeque<String>,
    /// Of those lines, and of the one that is being written.
    bytes: usize,
    /// The dropped lines that the log has not mentioned yet.
    unreported: u64,
}

impl Queue {
    /// Drops the line if the queue is full.
    pub fn push(&self, line: String) {
        let mut state = self.state.lock();
        if state.bytes >= MAX_BYTES {
            state.unreported += 1;
            DROPPED_LOG_LINES.fetch_add(1, Ordering::Relaxed);
            return;
        }
        state.bytes += line.len();
        state.lines.push_back(line);
        self.filled.notify_one();
    }

    /// Waits until all is written, but for at most `limit` once `is_hurried` is set.
    pub fn flush(&self, is_hurried: &AtomicBool, limit: Duration) {
        let (mut state, started) = (self.state.lock(), Instant::now());
        while state.bytes > 0 && !(is_hurried.load(Ordering::Relaxed) && started.elapsed() >= limit) {
            self.emptied.wait_for(&mut state, POLL);
        }
    }

    /// Writes the lines as they come. `report` words the number of those that were dropped.
    pub fn drain(&self, report: impl Fn(u64) -> String) -> ! {
        loop {
            let mut state = self.state.lock();
            self.filled.wait_while(&mut state, |state| state.lines.is_empty());
            let line = state.lines.pop_front().expect("the wait ends only with a line");
            drop(state);
            let is_written = write(&line);
            let mut state = self.state.lock();
            state.bytes -= line.len();
            if is_written && state.lines.is_empty() && state.unreported > 0 {
                let line = report(std::mem::take(&mut state.unreported));
                state.bytes += line.len();
                state.lines.push_back(line);
            }
            state.unreported += u64::from(!is_written);
            if state.bytes == 0 {
                self.emptied.notify_all();
            }
        }
    }
}

/// Blocks until standard error has taken the line. `false` if it refuses, which counts as a drop.
pub fn write(line: &str) -> bool {
    let is_written = write_all(std::io::stderr().as_fd(), line.as_bytes());
    DROPPED_LOG_LINES.fetch_add(u64::from(!is_written), Ordering::Relaxed);
    is_written
}

fn write_all(file: BorrowedFd<'_>, mut bytes: &[u8]) -> bool {
    while !bytes.is_empty() {
        match rustix::io::write(file, bytes) {
            Ok(moved @ 1..) => bytes = &bytes[moved..],
            // Another process that shares the pipe may have made it non-blocking.
            Err(Errno::AGAIN | Errno::INTR) => {
                let mut watch = Watch::default();
                watch.writable(file);
                watch.sleep(Duration::MAX);
            }
            Ok(0) | Err(_) => return false,
        }
    }
    true
}
