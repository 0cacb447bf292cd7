//! GETs and PUTs with no network. A PUT's bytes are copied into their buffer, as `bench --local` does in place of a NIC.

use super::commits::Commits;
use super::drive::{Done, Drive};
use super::{Meter, Options, check};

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
            drive.write_at_random(buf);
            // One at a time, so that the drive has work while the next is copied.
            break;
        }
        drive.submit();
        let mut ended = 0;
        while ended == 0
            && let Some(done) = drive.reap()
        {
            is_idle = false;
            ended = commits.note(&done, &mut drive);
            if let Done::Read(buf) = done {
                check(&buf[..value.len()]);
                ended = 1;
            }
        }
        commits.flush_if_due(&mut drive);
        unstarted += ended;
        meter.count(ended);
        if is_idle {
            // Polling was slower.
            drive.wait();
        }
    }
}
