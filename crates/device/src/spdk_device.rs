//! The `spdk` backend: one thread's queue pairs, one to each drive, with doorbells batched until `ring`.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use slab::Slab;

use crate::nvme_command::{may_retry, result_of};
use crate::spdk::{Environment, Mapped, QueuePair, RawCompletion};
use crate::{
    Command, Completion, DRAIN_LIMIT, DRIVE_DEPTH, Device, DeviceError, DriveId, DriveQueue, Io, IoError,
};
use nvmerail_proto::limits::narrow;
use nvmerail_sys::host::wake::Watch;
use nvmerail_sys::memory::{Arena, Region};

struct Queue {
    id: DriveId,
    pair: QueuePair,
    in_flight: Slab<Io>,
    /// By command id.
    retries: [u8; DRIVE_DEPTH],
    needs_doorbell: bool,
    is_broken: bool,
}

impl Queue {
    fn poll(&mut self, scratch: &mut [RawCompletion; DRIVE_DEPTH], done: &mut VecDeque<Completion>) {
        self.needs_doorbell = false;
        let Some(completions) = self.pair.poll(scratch) else { return self.is_broken = true };
        for completion in completions {
            let (id, status) = (completion.command_id as usize, narrow(completion.status));
            if may_retry(status, self.retries[id]) && self.retry(id) {
                continue;
            }
            let retries = std::mem::take(&mut self.retries[id]).into();
            done.push_back(Completion { io: self.in_flight.remove(id), result: result_of(status), retries });
        }
    }

    /// Returns whether the command is in flight again.
    #[cold]
    fn retry(&mut self, id: usize) -> bool {
        let command = &self.in_flight[id].command;
        // After a flush has failed, a later success proves nothing.
        if matches!(command, Command::Flush) || self.pair.is_lost() {
            return false;
        }
        // SAFETY: the command with this id has completed, and its buffer is still in `in_flight`.
        let is_sent = unsafe { self.pair.submit(id, command) }.is_ok();
        self.retries[id] += u8::from(is_sent);
        self.needs_doorbell |= is_sent;
        is_sent
    }
}

/// The operations of a detached drive, until the thread that closes its queue pair says that they are over.
struct Quarantine {
    operations: Slab<Io>,
    is_over: Arc<AtomicBool>,
}

pub struct SpdkDevice {
    queues: Vec<Queue>,
    quarantined: Vec<Quarantine>,
    mapped: Option<Mapped>,
    region: Arc<Region>,
    environment: Environment,
    done: VecDeque<Completion>,
    scratch: Box<[RawCompletion; DRIVE_DEPTH]>,
}

impl SpdkDevice {
    pub fn new(environment: Environment, arena: &Arena) -> Result<Self, DeviceError> {
        Ok(Self {
            queues: Vec::new(),
            quarantined: Vec::new(),
            mapped: Some(Mapped::new(environment, arena.region())?),
            region: Arc::clone(arena.region()),
            environment,
            done: VecDeque::new(),
            scratch: Box::new([RawCompletion::default(); DRIVE_DEPTH]),
        })
    }

    fn lift_quarantines(&mut self) {
        for mut over in self.quarantined.extract_if(.., |held| held.is_over.load(Ordering::Acquire)) {
            self.done.extend(over.operations.drain().map(|io| Completion::first_try(io, Err(IoError::Gone))));
        }
    }
}

impl Device for SpdkDevice {
    fn attach(&mut self, id: DriveId, queue: DriveQueue) -> Result<(), DeviceError> {
        let (pair, in_flight, retries) =
            (queue.into_spdk(), Slab::with_capacity(DRIVE_DEPTH), [0; DRIVE_DEPTH]);
        self.queues.push(Queue { id, pair, in_flight, retries, needs_doorbell: false, is_broken: false });
        self.done.reserve(DRIVE_DEPTH * self.queues.len());
        Ok(())
    }

    fn detach(&mut self, id: DriveId) {
        for Queue { pair, in_flight, .. } in self.queues.extract_if(.., |queue| queue.id == id) {
            let (is_over, count) = (Arc::new(AtomicBool::new(false)), in_flight.len());
            self.quarantined.push(Quarantine { operations: in_flight, is_over: Arc::clone(&is_over) });
            // If there is no thread to be had, the queue pair and its buffers are leaked.
            let pair = ManuallyDrop::new(pair);
            let retire =
                move || is_over.store(ManuallyDrop::into_inner(pair).retire(count), Ordering::Release);
            let _ = std::thread::Builder::new().name("spdk-retire".to_owned()).spawn(retire);
        }
    }

    fn fault(&self, id: DriveId) -> Option<IoError> {
        let is_lost = |queue: &Queue| queue.is_broken || queue.pair.is_lost();
        self.queues.iter().any(|queue| queue.id == id && is_lost(queue)).then_some(IoError::Gone)
    }

    fn can_deallocate(&self, id: DriveId) -> bool {
        self.queues.iter().any(|queue| queue.id == id && queue.pair.can_deallocate())
    }

    fn has_volatile_cache(&self, id: DriveId) -> bool {
        self.queues.iter().all(|queue| queue.id != id || queue.pair.has_volatile_cache())
    }

    fn submit(&mut self, io: Io) -> Result<(), Io> {
        let queue = self.queues.iter_mut().find(|queue| queue.id == io.drive).expect("the drive is attached");
        if queue.in_flight.len() == DRIVE_DEPTH {
            return Err(io);
        }
        if let Command::Read(_, slice) | Command::Write(_, slice) = &io.command {
            assert!(slice.buf().belongs_to(&self.region));
        }
        // SAFETY: the command id is free and below the depth, and the buffer is registered and stays in
        // `in_flight`, untouched, until its completion.
        match unsafe { queue.pair.submit(queue.in_flight.vacant_key(), &io.command) } {
            Ok(()) => {
                queue.in_flight.insert(io);
                queue.needs_doorbell = true;
            }
            // The request pool refills as commands complete.
            Err(IoError::Os(libc::ENOMEM)) if !queue.in_flight.is_empty() => return Err(io),
            result => self.done.push_back(Completion::first_try(io, result)),
        }
        Ok(())
    }

    fn ring(&mut self) {
        for queue in self.queues.iter_mut().filter(|queue| queue.needs_doorbell) {
            queue.poll(&mut self.scratch, &mut self.done);
        }
    }

    fn reap(&mut self) -> Option<Completion> {
        if self.done.is_empty() {
            // Rewinds the ring, or GETs would fault in each of its pages in turn.
            self.done.clear();
            self.lift_quarantines();
            for queue in self.queues.iter_mut().filter(|queue| !queue.in_flight.is_empty()) {
                queue.poll(&mut self.scratch, &mut self.done);
            }
        }
        self.done.pop_front()
    }

    fn watch<'a>(&'a self, _: &mut Watch<'a>) -> bool {
        self.done.is_empty() && self.queues.iter().all(|queue| queue.in_flight.is_empty())
    }

    fn describe(&self) -> String {
        format!("the NVMe driver of {}", self.environment.api.version())
    }
}

impl Drop for SpdkDevice {
    fn drop(&mut self) {
        let deadline = Instant::now() + DRAIN_LIMIT;
        let is_stuck = |queue: &Queue| !queue.in_flight.is_empty() || queue.pair.is_lost();
        let stuck: Vec<_> =
            self.queues.iter().filter(|queue| is_stuck(queue)).map(|queue| queue.id).collect();
        stuck.into_iter().for_each(|id| self.detach(id));
        while !self.quarantined.is_empty() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
            self.lift_quarantines();
        }
        if self.quarantined.iter().any(|held| !held.operations.is_empty()) {
            std::mem::forget((std::mem::take(&mut self.quarantined), self.mapped.take()));
        }
    }
}
