//! GETs and PUTs with no network. A PUT's bytes are copied into their buffer, as `bench --local` does in place of a NIC.

use std::mem::take;

use super::drive::{Done, Drive};
use super::{Meter, Options, check};

/// How many PUTs are at each stage of: write, flush, write the journal, flush.
#[derive(Default)]
struct Commits {
    written: usize,
    /// Those whose data the flush in flight covers.
    flushing: Option<usize>,
    journaled: usize,
    journal_writes: usize,
}

pub fn run(options: &Options, mut drive: Drive, mut meter: Meter) {
    let mut value = vec![0; options.size];
    fastrand::fill(&mut value);
    let (mut unstarted, mut commits) = (options.depth, Commits::default());
    loop {
        let mut is_idle = true;
        while unstarted > 0 && drive.has_room() {
            (unstarted, is_idle) = (unstarted - 1, false);
            if fastrand::u8(..100) >= options.put_percent {
                drive.read_at_random();
                continue;
            }
            let mut buf = drive.buffer();
            buf[..value.len()].copy_from_slice(&value);
            check(&buf[..value.len()]);
            drive.append(buf);
            // One at a time, so that the drive has work while the next is copied.
            break;
        }
        drive.submit();
        let mut ended = 0;
        while ended == 0
            && let Some(done) = drive.reap()
        {
            is_idle = false;
            match done {
                Done::Read(buf) => {
                    check(&buf[..value.len()]);
                    ended = 1;
                }
                Done::Written => commits.written += 1,
                Done::Journaled => commits.journal_writes -= 1,
                Done::Flushed => {
                    ended = std::mem::replace(&mut commits.journaled, commits.flushing.take().unwrap());
                    if commits.journaled > 0 {
                        drive.write_journal();
                        commits.journal_writes = 2;
                    }
                }
            }
        }
        if commits.flushing.is_none()
            && commits.journal_writes == 0
            && commits.written + commits.journaled > 0
        {
            commits.flushing = Some(take(&mut commits.written));
            drive.flush();
        }
        unstarted += ended;
        meter.count(ended);
        if is_idle && options.put_percent > 0 {
            // The kernel flushes in a thread.
            std::thread::yield_now();
        }
    }
}
