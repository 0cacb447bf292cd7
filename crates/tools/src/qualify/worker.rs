//! One thread's polling loop: it keeps each of its drives at a depth, and tallies what comes back.
//!
//! Time comes from a [`Clock`], so simulated drives run the same code.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use slab::Slab;

use super::stamp::HEAD;
use super::tally::Tally;
use super::task::{Action, Operation, Task, Work};
use nvmerail_device::{Command, Completion, Device, DriveId, Io, PageNo};
use nvmerail_proto::limits::{PAGE, narrow};
use nvmerail_sys::memory::{Arena, Slice};

/// More would leave the drive idle while they are looked at.
const REAPS_IN_A_TURN: usize = 8;
/// Writes leave once this many new bytes are made, or the drive's queue would drain meanwhile.
const WRITE_BATCH: usize = 128 << 10;
/// A longer turn means that the host was away, and may have held the drive's answers up.
const STALL: Duration = Duration::from_millis(1);
const WATCHDOG: Duration = Duration::from_millis(100);
const MOST_ERRORS_IN_A_ROW: u32 = 256;

pub trait Clock {
    fn now(&self) -> Instant;

    /// After a turn that found nothing to do.
    fn idle(&self, device: &dyn Device);
}

/// A worker's part of a drive's task.
pub struct Share {
    pub drive: usize,
    pub is_file: bool,
    pub depth: usize,
    pub task: Arc<Task>,
}

#[derive(Clone)]
pub struct Controls {
    pub io_timeout: Duration,
    pub interrupted: Arc<AtomicBool>,
    /// The bytes that tasks of fixed length have moved.
    pub moved: Arc<AtomicU64>,
}

pub struct Job {
    pub shares: Vec<Share>,
    pub controls: Controls,
    /// Whether the device does its work while it is asked for a completion.
    pub blocks: bool,
}

struct Lane<'a> {
    share: &'a Share,
    tally: Tally,
    in_flight: usize,
    errors_in_a_row: u32,
    /// One that found no room.
    held: Option<Operation>,
    /// The buffers of a timed load's finished writes. They hold random bytes already.
    written: Vec<Slice>,
    is_over: bool,
}

struct Flight {
    lane: usize,
    operation: Operation,
    started: Instant,
    /// By the clock that stands still during stalls: when the drive surely had it.
    handed_over: Instant,
}

struct Loop<'a> {
    device: &'a mut dyn Device,
    arena: &'a Arena,
    clock: &'a dyn Clock,
    job: &'a Job,
    lanes: Vec<Lane<'a>>,
    flights: Slab<Flight>,
    fresh: Vec<usize>,
    random: fastrand::Rng,
    began: Instant,
    measured_from: Instant,
    stalled: Duration,
    /// By the clock that stands still during stalls: when the device last had nothing to hand back.
    last_empty: Instant,
}

/// After a drive has been abandoned, `device` may still hold its operations and must not be used again.
pub fn run(device: &mut dyn Device, arena: &Arena, clock: &dyn Clock, job: &Job) -> Vec<Tally> {
    let lane = |share| Lane {
        share,
        tally: Tally::new(share.drive),
        in_flight: 0,
        errors_in_a_row: 0,
        held: None,
        written: Vec::new(),
        is_over: false,
    };
    let (lanes, began) = (job.shares.iter().map(lane).collect(), clock.now());
    let measured_from = began + job.shares.iter().map(|share| share.task.warm_up()).max().unwrap_or_default();
    let (flights, fresh, random) = (Slab::new(), Vec::new(), fastrand::Rng::new());
    Loop {
        device,
        arena,
        clock,
        job,
        lanes,
        flights,
        fresh,
        random,
        began,
        measured_from,
        stalled: Duration::ZERO,
        last_empty: began,
    }
    .run()
}

impl Loop<'_> {
    fn run(mut self) -> Vec<Tally> {
        let (mut now, mut busy, mut watched) = (self.began, Duration::ZERO, self.began);
        while self.lanes.iter().any(|lane| !lane.is_over || lane.in_flight > 0) {
            let (turn, has_issued) = (now, self.issue(now));
            let looked = self.clock.now();
            self.note_stall(turn, looked);
            self.fresh.drain(..).for_each(|key| self.flights[key].handed_over = looked - self.stalled);
            let has_reaped = self.reap(looked);
            if !has_issued && !has_reaped {
                self.clock.idle(self.device);
            }
            now = self.clock.now();
            self.note_stall(looked, now);
            if (has_issued || has_reaped) && turn >= self.measured_from {
                busy += if self.job.blocks { looked } else { now } - turn;
            }
            if now - watched > WATCHDOG {
                watched = now;
                self.watch_for_lost_drives(now);
            }
        }
        let busy_share = busy.as_secs_f64() / (now - self.measured_from).as_secs_f64().max(1e-9);
        self.lanes.into_iter().map(|lane| Tally { busy_share, ..lane.tally }).collect()
    }

    fn note_stall(&mut self, from: Instant, until: Instant) {
        if until - from > STALL && !self.job.blocks {
            self.stalled += until - from;
            let measured = until.saturating_duration_since(from.max(self.measured_from));
            self.lanes.iter_mut().for_each(|lane| lane.tally.away += measured);
        }
    }

    fn issue(&mut self, now: Instant) -> bool {
        let is_interrupted = self.job.controls.interrupted.load(Ordering::Relaxed);
        let (mut made, mut rung) = (0, 0);
        for number in 0..self.lanes.len() {
            self.lanes[number].is_over |= is_interrupted;
            while let lane @ Lane { is_over: false, .. } = &mut self.lanes[number]
                && lane.in_flight < lane.share.depth
            {
                let next =
                    lane.held.take().or_else(|| lane.share.task.next(now - self.began, &mut self.random));
                lane.is_over = next.is_none();
                let is_new = |next: &&Operation| next.action == Action::Write && lane.written.is_empty();
                made += next.as_ref().filter(is_new).map_or(0, |write| write.len);
                if let Some(Err(operation)) = next.map(|operation| self.submit(number, operation)) {
                    (self.lanes[number].held, self.lanes[number].tally.was_starved) = (Some(operation), true);
                    break;
                }
                if made >= WRITE_BATCH {
                    self.ring(rung);
                    (made, rung) = (0, self.fresh.len());
                }
            }
        }
        self.ring(rung);
        !self.fresh.is_empty()
    }

    /// Sends the fresh operations from `first` on. Making their bytes is no part of their latency.
    fn ring(&mut self, first: usize) {
        if first < self.fresh.len() {
            let started = self.clock.now();
            self.fresh[first..].iter().for_each(|&key| self.flights[key].started = started);
        }
        self.device.ring();
    }

    /// `None` if the arena has no room.
    fn prepare(&mut self, lane: usize, &Operation { action, stamp, len }: &Operation) -> Option<Slice> {
        if let (Action::Write, Some(slice)) = (action, self.lanes[lane].written.last_mut()) {
            stamp.refresh(slice.bytes_mut());
            return self.lanes[lane].written.pop();
        }
        let buf = self.arena.take(len).or_else(|| {
            self.lanes.iter_mut().for_each(|lane| lane.written.clear());
            self.arena.take(len)
        });
        let mut slice = buf?.slice(0..len);
        match action {
            Action::Write => stamp.fill(slice.bytes_mut()),
            // A read that reports success and moves nothing must not pass off what the buffer held.
            Action::Check | Action::CheckAfterCut => {
                slice.bytes_mut().chunks_mut(PAGE).for_each(|page| page[..HEAD].fill(0x55))
            }
            Action::Read | Action::Flush => {}
        }
        Some(slice)
    }

    fn submit(&mut self, lane: usize, operation: Operation) -> Result<(), Operation> {
        let Some(slice) = self.prepare(lane, &operation) else { return Err(operation) };
        let Operation { action, stamp, .. } = operation;
        let command = match action {
            Action::Write => Command::Write(PageNo(stamp.page), slice),
            Action::Flush => Command::Flush,
            _ => Command::Read(PageNo(stamp.page), slice),
        };
        let io = Io {
            drive: DriveId(self.lanes[lane].share.drive),
            tag: self.flights.vacant_key() as u64,
            command,
        };
        if self.device.submit(io).is_err() {
            return Err(operation);
        }
        self.fresh.push(self.flights.insert(Flight {
            lane,
            operation,
            started: self.began,
            handed_over: self.began,
        }));
        self.lanes[lane].in_flight += 1;
        Ok(())
    }

    fn reap(&mut self, looked: Instant) -> bool {
        for reaped in 0..REAPS_IN_A_TURN {
            let Some(completion) = self.device.reap() else {
                self.last_empty = looked - self.stalled;
                return reaped > 0;
            };
            self.finish(completion);
        }
        true
    }

    fn finish(&mut self, Completion { io, result }: Completion) {
        let now = self.clock.now();
        let Flight { lane: number, operation, started, handed_over } = self.flights.remove(narrow(io.tag));
        let lane = &mut self.lanes[number];
        if lane.tally.faults.abandoned.is_some() {
            return;
        }
        lane.in_flight -= 1;
        if matches!(lane.share.task.work, Work::Steps { .. }) {
            self.job.controls.moved.fetch_add(io.size() as u64, Ordering::Relaxed);
        }
        if let Err(error) = result {
            lane.tally.faults.note(&operation, error, lane.share.is_file);
            lane.is_over |= lane.tally.faults.of_the_host.is_some();
            lane.errors_in_a_row += 1;
            if lane.errors_in_a_row == MOST_ERRORS_IN_A_ROW {
                self.abandon(number, format!("{MOST_ERRORS_IN_A_ROW} operations failed in a row"));
            }
            return;
        }
        lane.errors_in_a_row = 0;
        if let (Action::Check | Action::CheckAfterCut, Command::Read(_, slice)) =
            (operation.action, &io.command)
        {
            lane.tally.audit.inspect(
                operation.stamp,
                slice.bytes(),
                operation.action == Action::CheckAfterCut,
            );
        }
        if now >= self.measured_from {
            let witnessed = if self.job.blocks { now - started } else { self.last_empty - handed_over };
            lane.tally.record(now - started, witnessed);
            lane.tally.elapsed = now - self.measured_from;
        }
        if let (Work::Timed { .. }, Command::Write(_, slice)) = (&lane.share.task.work, io.command) {
            lane.written.push(slice);
        }
    }

    /// It goes by the clock that stands still, so a worker that was away does not blame the drive.
    fn watch_for_lost_drives(&mut self, now: Instant) {
        let limit = self.job.controls.io_timeout;
        for number in 0..self.lanes.len() {
            let mut own =
                self.flights.iter().map(|(_, flight)| flight).filter(|flight| flight.lane == number);
            let is_late = own.any(|flight| (now - self.stalled) - flight.handed_over > limit);
            let silence =
                is_late.then(|| format!("it did not answer within {}", humantime::format_duration(limit)));
            let lane = &self.lanes[number];
            if lane.tally.faults.abandoned.is_none()
                && let Some(why) =
                    self.device.fault(DriveId(lane.share.drive)).map(|fault| fault.to_string()).or(silence)
            {
                self.abandon(number, why);
            }
        }
    }

    fn abandon(&mut self, number: usize, why: String) {
        let lane = &mut self.lanes[number];
        (lane.tally.faults.abandoned, lane.is_over, lane.in_flight) = (Some(why), true, 0);
        self.device.detach(DriveId(lane.share.drive));
    }
}
