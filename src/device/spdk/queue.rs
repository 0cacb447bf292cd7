//! One thread's queue pairs: one to each drive, with doorbells batched until `ring`.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use slab::Slab;

use super::SpdkDrive;
use super::controller::{Environment, check_memlock};
use super::shim::{Api, DEALLOCATE, FLUSH, READ, RawCompletion, RawQueue, WRITE};
use crate::config::Pages;
use crate::device::{
    Command, Completion, DRAIN_LIMIT, DRIVE_DEPTH, Device, DeviceError, DriveId, Io, IoError, OpenDrive,
    PageNo,
};
use crate::host::cpu;
use crate::host::wake::Watch;
use crate::limits::narrow;
use crate::memory::{Arena, Region};

/// How long a failed drive's commands may still take before its controller is cut off.
const GRACE: Duration = Duration::from_secs(1);

/// An arena's registration with SPDK.
struct Mapped {
    api: &'static Api,
    region: Arc<Region>,
}

impl Mapped {
    fn new(api: &'static Api, region: &Arc<Region>, for_pci: bool) -> Result<Self, DeviceError> {
        if for_pci && !matches!(region.pages(), Pages::Huge1G | Pages::Huge2M) {
            return Err(DeviceError::SpdkPages);
        }
        // SAFETY: the range is the region's, which `Self` keeps mapped until it has unregistered.
        match unsafe { (api.map)(region.base().as_ptr().cast(), region.size(), for_pci) } {
            0 => Ok(Self { api, region: Arc::clone(region) }),
            code => Err(DeviceError::SpdkMap(code)),
        }
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: `new` registered this range, and the device drops this only with no I/O left.
        unsafe { (self.api.unmap)(self.region.base().as_ptr().cast(), self.region.size()) };
    }
}

/// Dropping it waits for the controller, and aborts its commands.
struct QueuePair {
    raw: NonNull<RawQueue>,
    drive: Arc<SpdkDrive>,
}

// SAFETY: SPDK lets any thread use a queue pair, if only one does at a time.
unsafe impl Send for QueuePair {}

impl QueuePair {
    fn open(drive: &Arc<SpdkDrive>) -> Result<Self, DeviceError> {
        check_memlock(&drive.name)?;
        let controller = &drive.controller;
        let silent = || DeviceError::SpdkAttach(drive.name.clone(), None);
        if controller.is_lost() {
            return Err(silent());
        }
        // SAFETY: `Self` keeps the controller attached, and the namespace is an active one.
        let raw = unsafe {
            (controller.api.open_queue)(controller.handle.0.as_ptr(), drive.namespace, narrow(DRIVE_DEPTH))
        };
        let raw = NonNull::new(raw).ok_or_else(|| DeviceError::SpdkQueue(drive.name.clone()))?;
        let (pair, deadline) = (Self { raw, drive: Arc::clone(drive) }, Instant::now() + controller.timeout);
        loop {
            let turn = controller.admin_turn.lock();
            // SAFETY: the queue is open and ours.
            let outcome = -unsafe { (controller.api.connect_queue)(raw.as_ptr()) };
            drop(turn);
            match outcome {
                0 => return Ok(pair),
                libc::EAGAIN if Instant::now() < deadline && !controller.is_lost() => {
                    std::thread::yield_now()
                }
                libc::EAGAIN => {
                    controller.fence();
                    return Err(silent());
                }
                _ => return Err(DeviceError::SpdkQueue(drive.name.clone())),
            }
        }
    }

    /// Rings the doorbell and collects what has completed. `None` if the queue pair has failed.
    fn poll<'a>(&mut self, scratch: &'a mut [RawCompletion; DRIVE_DEPTH]) -> Option<&'a [RawCompletion]> {
        // SAFETY: the queue is open and ours, and `scratch` has room for its whole depth.
        let count = unsafe { (self.drive.controller.api.poll)(self.raw.as_ptr(), scratch.as_mut_ptr()) };
        Some(&scratch[..usize::try_from(count).ok()?])
    }

    /// Waits briefly for its commands, and cuts the controller off if they do not come. An abort
    /// alone would not prove that DMA has stopped. Returns whether their buffers are free again.
    fn retire(mut self, mut in_flight: usize) -> bool {
        // This thread has inherited its worker's CPU, and SPDK spins while it waits.
        let _ = cpu::pin(&self.drive.controller.cpus);
        let (deadline, mut scratch) = (Instant::now() + GRACE, [RawCompletion::default(); DRIVE_DEPTH]);
        while in_flight > 0 && Instant::now() < deadline {
            let Some(done) = self.poll(&mut scratch) else { break };
            in_flight -= done.len();
            std::thread::sleep(Duration::from_millis(1));
        }
        let controller = &self.drive.controller;
        // Closing a queue pair would wait in vain for a silent controller, and hold up another worker's fence.
        let is_fenced = (in_flight > 0 || !controller.answers_within(GRACE)) && controller.fence();
        let is_safe = is_fenced || in_flight == 0;
        if !is_safe {
            std::mem::forget(self);
        }
        is_safe
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: the queue is open and ours, and is dropped only when it can move no more data.
        unsafe { (self.drive.controller.api.close_queue)(self.raw.as_ptr()) };
    }
}

struct Queue {
    id: DriveId,
    pair: QueuePair,
    in_flight: Slab<Io>,
    unrung: bool,
    is_broken: bool,
}

impl Queue {
    fn poll(&mut self, scratch: &mut [RawCompletion; DRIVE_DEPTH], done: &mut VecDeque<Completion>) {
        self.unrung = false;
        let Some(completions) = self.pair.poll(scratch) else { return self.is_broken = true };
        for completion in completions {
            let result = match completion.status {
                0 => Ok(()),
                status => Err(IoError::Nvme(narrow(status))),
            };
            done.push_back(Completion { io: self.in_flight.remove(completion.slot as usize), result });
        }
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
    api: &'static Api,
    done: VecDeque<Completion>,
    scratch: Box<[RawCompletion; DRIVE_DEPTH]>,
}

impl SpdkDevice {
    pub fn new(Environment { api, has_pci }: Environment, arena: &Arena) -> Result<Self, DeviceError> {
        Ok(Self {
            queues: Vec::new(),
            quarantined: Vec::new(),
            mapped: Some(Mapped::new(api, arena.region(), has_pci)?),
            region: Arc::clone(arena.region()),
            api,
            done: VecDeque::new(),
            scratch: Box::new([RawCompletion::default(); DRIVE_DEPTH]),
        })
    }

    fn is_busy(&self) -> bool {
        self.queues.iter().any(|queue| !queue.in_flight.is_empty())
    }

    fn lift_quarantines(&mut self) {
        for mut over in self.quarantined.extract_if(.., |held| held.is_over.load(Ordering::Acquire)) {
            self.done.extend(over.operations.drain().map(|io| Completion { io, result: Err(IoError::Gone) }));
        }
    }
}

impl Device for SpdkDevice {
    fn attach(&mut self, id: DriveId, drive: &OpenDrive) -> Result<(), DeviceError> {
        let (pair, in_flight) = (QueuePair::open(drive.spdk())?, Slab::with_capacity(DRIVE_DEPTH));
        self.queues.push(Queue { id, pair, in_flight, unrung: false, is_broken: false });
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
        let is_lost = |queue: &Queue| queue.is_broken || queue.pair.drive.controller.is_lost();
        self.queues.iter().any(|queue| queue.id == id && is_lost(queue)).then_some(IoError::Gone)
    }

    fn can_deallocate(&self, id: DriveId) -> bool {
        self.queues.iter().any(|queue| queue.id == id && queue.pair.drive.can_deallocate)
    }

    fn submit(&mut self, io: Io) -> Result<(), Io> {
        let queue = self.queues.iter_mut().find(|queue| queue.id == io.drive).expect("the drive is attached");
        if queue.in_flight.len() == DRIVE_DEPTH {
            return Err(io);
        }
        let (command, buffer, at, len) = match &io.command {
            Command::Read(at, slice) | Command::Write(at, slice) => {
                assert!(slice.buf().belongs_to(&self.region));
                let command = if matches!(io.command, Command::Read(..)) { READ } else { WRITE };
                (command, slice.address(), *at, slice.size() as u64)
            }
            Command::Flush => (FLUSH, ptr::null_mut(), PageNo(0), 0),
            Command::Deallocate(at, pages) => {
                (DEALLOCATE, ptr::null_mut(), *at, PageNo(*pages).byte_offset())
            }
        };
        let sector_bytes = queue.pair.drive.sector_bytes as u64;
        let (sector, sectors) = (at.byte_offset() / sector_bytes, narrow(len / sector_bytes));
        let slot = narrow(queue.in_flight.vacant_key());
        // SAFETY: the slot is free and below the depth, and the buffer is registered and stays in
        // `in_flight`, untouched, until its completion.
        match unsafe {
            (self.api.submit)(queue.pair.raw.as_ptr(), slot, command, buffer.cast(), sector, sectors)
        } {
            0 => {
                queue.in_flight.insert(io);
                queue.unrung = true;
            }
            // The request pool refills as commands complete.
            code if code == -libc::ENOMEM && !queue.in_flight.is_empty() => return Err(io),
            code => self.done.push_back(Completion { io, result: Err(IoError::Os(-code)) }),
        }
        Ok(())
    }

    fn ring(&mut self) {
        for queue in self.queues.iter_mut().filter(|queue| queue.unrung) {
            queue.poll(&mut self.scratch, &mut self.done);
        }
    }

    fn reap(&mut self) -> Option<Completion> {
        if self.done.is_empty() {
            self.lift_quarantines();
            for queue in self.queues.iter_mut().filter(|queue| !queue.in_flight.is_empty()) {
                queue.poll(&mut self.scratch, &mut self.done);
            }
        }
        self.done.pop_front()
    }

    fn watch<'a>(&'a self, _: &mut Watch<'a>) -> bool {
        self.done.is_empty() && !self.is_busy()
    }

    fn describe(&self) -> String {
        format!("the NVMe driver of {}", self.api.version())
    }
}

impl Drop for SpdkDevice {
    fn drop(&mut self) {
        let deadline = Instant::now() + DRAIN_LIMIT;
        let is_stuck = |queue: &Queue| !queue.in_flight.is_empty() || queue.pair.drive.controller.is_lost();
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
