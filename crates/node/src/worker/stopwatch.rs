//! Where a worker's time goes, phase by phase. Unless it is switched on, it reads no clock.
//!
//! A poll that finds nothing is idle time, and so is all of a step that finds no work.

use std::cell::Cell;
use std::time::Instant;

use nvmerail_proto::limits::narrow;
use nvmerail_proto::stats::Counter;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoopPhase {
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

impl LoopPhase {
    pub const ALL: [Self; 6] = [Self::Submit, Self::Reap, Self::Crc, Self::Send, Self::Receive, Self::Other];
}

/// One worker's times since it started, in nanoseconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct PhaseTimes {
    /// By [`LoopPhase`].
    pub busy: [u64; LoopPhase::ALL.len()],
    /// All of its steps, idle ones too.
    pub stepping: u64,
    /// The time that each I/O spent at its drive, and each request in the worker, added up.
    pub at_drives: u64,
    pub in_worker: u64,
}

#[derive(Default)]
pub struct PhaseCounters {
    busy: [Counter; LoopPhase::ALL.len()],
    stepping: Counter,
    at_drives: Counter,
    in_worker: Counter,
}

impl PhaseCounters {
    pub fn read(&self) -> PhaseTimes {
        PhaseTimes {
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
    phases: [Cell<u64>; LoopPhase::ALL.len()],
    empty_polls: Cell<u64>,
}

pub struct Stopwatch(Option<Box<Running>>);

fn nanoseconds(from: Instant, to: Instant) -> u64 {
    narrow((to - from).as_nanos())
}

impl Stopwatch {
    pub fn new(is_on: bool) -> Self {
        Self(is_on.then(|| {
            let (began, phases, empty_polls) = (Instant::now(), Default::default(), Cell::new(0));
            Box::new(Running { began, before: began, outstanding: (0, 0), phases, empty_polls })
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
    pub fn time<T>(&self, phase: LoopPhase, work: impl FnOnce() -> T) -> T {
        self.time_if(phase, work, |_| true)
    }

    /// Counts a poll towards `phase` only if it found something.
    #[inline(always)]
    pub fn time_if<T>(
        &self,
        phase: LoopPhase,
        poll: impl FnOnce() -> T,
        found: impl FnOnce(&T) -> bool,
    ) -> T {
        let started = self.0.as_ref().map(|running| (running, Instant::now()));
        let outcome = poll();
        if let Some((running, began)) = started {
            let sum = if found(&outcome) { &running.phases[phase as usize] } else { &running.empty_polls };
            sum.set(sum.get() + nanoseconds(began, Instant::now()));
        }
        outcome
    }

    #[inline]
    pub fn end_step(&self, had_work: bool, counters: &PhaseCounters) {
        let Some(running) = &self.0 else { return };
        let whole = nanoseconds(running.began, Instant::now());
        let mut phases = running.phases.each_ref().map(Cell::take);
        phases[LoopPhase::Other as usize] =
            whole.saturating_sub(phases.iter().sum::<u64>() + running.empty_polls.take());
        if had_work {
            counters.busy.iter().zip(phases).for_each(|(counter, time)| counter.add(time));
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
    fn only_work_counts_as_busy_and_each_phase_gets_its_own() {
        const PAUSE: u64 = 2_000_000;
        let (mut stopwatch, counters) = (Stopwatch::new(true), PhaseCounters::default());
        let pause = || std::thread::sleep(Duration::from_nanos(PAUSE));
        for had_work in [false, true] {
            stopwatch.begin_step(0, 0);
            stopwatch.time(if had_work { LoopPhase::Crc } else { LoopPhase::Submit }, pause);
            stopwatch.time_if(LoopPhase::Reap, pause, |()| false);
            stopwatch.end_step(had_work, &counters);
        }
        let PhaseTimes { busy, stepping, .. } = counters.read();
        assert_eq!([LoopPhase::Submit, LoopPhase::Reap].map(|phase| busy[phase as usize]), [0, 0]);
        assert!(busy[LoopPhase::Crc as usize] >= PAUSE && stepping >= busy.iter().sum::<u64>() + 3 * PAUSE);
    }
}
