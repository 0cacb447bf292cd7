//! Where a worker's time goes, stage by stage. Unless it is switched on, it reads no clock.
//!
//! A poll that finds nothing is idle time, and so is all of a step that finds no work.

use std::cell::Cell;
use std::time::Instant;

use nvmerail_proto::limits::narrow;
use nvmerail_proto::stats::Counter;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Building drive commands, and the doorbell or system call that sends them.
    Submit,
    /// Taking completions from the drives.
    Reap,
    /// Checking or touching a record.
    Crc,
    /// Handing replies to the network.
    Send,
    /// Taking requests and uploads from it, and looking their keys up.
    Receive,
    /// The rest of a step that had work: the arena, the journal and the state machines.
    Other,
}

impl Stage {
    pub const ALL: [Self; 6] = [Self::Submit, Self::Reap, Self::Crc, Self::Send, Self::Receive, Self::Other];
}

/// One worker's times since it started, in nanoseconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct StageTimes {
    /// By [`Stage`].
    pub busy: [u64; Stage::ALL.len()],
    /// All of its steps, idle ones too.
    pub stepping: u64,
    /// The time that each I/O spent at its drive, and each request in the worker, added up.
    pub at_drives: u64,
    pub in_worker: u64,
}

#[derive(Default)]
pub struct StageCounters {
    busy: [Counter; Stage::ALL.len()],
    stepping: Counter,
    at_drives: Counter,
    in_worker: Counter,
}

impl StageCounters {
    pub fn read(&self) -> StageTimes {
        StageTimes {
            busy: self.busy.each_ref().map(Counter::get),
            stepping: self.stepping.get(),
            at_drives: self.at_drives.get(),
            in_worker: self.in_worker.get(),
        }
    }
}

struct Running {
    /// When this step began, and the one before.
    began: Instant,
    before: Instant,
    /// The I/Os and the requests that were left over from that one.
    outstanding: (u64, u64),
    stages: [Cell<u64>; Stage::ALL.len()],
    empty_polls: Cell<u64>,
}

pub struct Stopwatch(Option<Box<Running>>);

fn nanoseconds(from: Instant, to: Instant) -> u64 {
    narrow((to - from).as_nanos())
}

impl Stopwatch {
    pub fn new(is_on: bool) -> Self {
        Self(is_on.then(|| {
            let (began, stages, empty_polls) = (Instant::now(), Default::default(), Cell::new(0));
            Box::new(Running { began, before: began, outstanding: (0, 0), stages, empty_polls })
        }))
    }

    #[inline]
    pub fn begin_step(&mut self, ios: usize, requests: usize) {
        if let Some(running) = &mut self.0 {
            running.before = std::mem::replace(&mut running.began, Instant::now());
            running.outstanding = (ios as u64, requests as u64);
        }
    }

    #[inline(always)]
    pub fn time<T>(&self, stage: Stage, work: impl FnOnce() -> T) -> T {
        self.time_if(stage, work, |_| true)
    }

    /// Counts a poll towards `stage` only if it found something.
    #[inline(always)]
    pub fn time_if<T>(&self, stage: Stage, poll: impl FnOnce() -> T, found: impl FnOnce(&T) -> bool) -> T {
        let started = self.0.as_ref().map(|running| (running, Instant::now()));
        let outcome = poll();
        if let Some((running, began)) = started {
            let sum = if found(&outcome) { &running.stages[stage as usize] } else { &running.empty_polls };
            sum.set(sum.get() + nanoseconds(began, Instant::now()));
        }
        outcome
    }

    #[inline]
    pub fn end_step(&self, had_work: bool, counters: &StageCounters) {
        let Some(running) = &self.0 else { return };
        let whole = nanoseconds(running.began, Instant::now());
        let mut stages = running.stages.each_ref().map(Cell::take);
        stages[Stage::Other as usize] =
            whole.saturating_sub(stages.iter().sum::<u64>() + running.empty_polls.take());
        if had_work {
            counters.busy.iter().zip(stages).for_each(|(counter, time)| counter.add(time));
        }
        counters.stepping.add(whole);
        let (period, (ios, requests)) = (nanoseconds(running.before, running.began), running.outstanding);
        counters.at_drives.add(ios * period);
        counters.in_worker.add(requests * period);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn only_work_counts_as_busy_and_each_stage_gets_its_own() {
        const PAUSE: u64 = 2_000_000;
        let (mut stopwatch, counters) = (Stopwatch::new(true), StageCounters::default());
        let pause = || std::thread::sleep(Duration::from_nanos(PAUSE));
        for had_work in [false, true] {
            stopwatch.begin_step(0, 0);
            stopwatch.time(if had_work { Stage::Crc } else { Stage::Submit }, pause);
            stopwatch.time_if(Stage::Reap, pause, |()| false);
            stopwatch.end_step(had_work, &counters);
        }
        let StageTimes { busy, stepping, .. } = counters.read();
        assert_eq!([Stage::Submit, Stage::Reap].map(|stage| busy[stage as usize]), [0, 0]);
        assert!(busy[Stage::Crc as usize] >= PAUSE && stepping >= busy.iter().sum::<u64>() + 3 * PAUSE);
    }
}
