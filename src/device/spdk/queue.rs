//! One thread's queue pairs: one to each drive, with doorbells batched until `ring`.

use std::collections::VecDeque;
use std::ffi::CStr;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Instant;

use slab::Slab;

use super::SpdkDrive;
use super::shim::{Api, FLUSH, READ, RawCompletion, RawQueue, WRITE};
use crate::config::Pages;
use crate::device::{
    Command, Completion, DRAIN_LIMIT, DRIVE_DEPTH, Device, DeviceError, Io, IoError, blocking,
};
use crate::host::wake::Watch;
use crate::limits::narrow;
use crate::memory::{Arena, Region};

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

struct Queue {
    raw: NonNull<RawQueue>,
    drive: Arc<SpdkDrive>,
    in_flight: Slab<Io>,
    unrung: bool,
}

impl Queue {
    fn open(drive: &Arc<SpdkDrive>) -> Result<Self, DeviceError> {
        let controller = &drive.controller;
        // SAFETY: `Self` keeps the controller attached, and the namespace is an active one.
        let raw = unsafe {
            (controller.api.open_queue)(controller.handle.0.as_ptr(), drive.namespace, narrow(DRIVE_DEPTH))
        };
        let raw = NonNull::new(raw).ok_or_else(|| DeviceError::SpdkQueue(drive.name.clone()))?;
        Ok(Self { raw, drive: Arc::clone(drive), in_flight: Slab::with_capacity(DRIVE_DEPTH), unrung: false })
    }

    /// Rings the doorbell and collects what has completed.
    fn poll(&mut self, scratch: &mut [RawCompletion; DRIVE_DEPTH], done: &mut VecDeque<Completion>) {
        self.unrung = false;
        // SAFETY: the queue is open and ours, and `scratch` has room for its whole depth.
        let count = unsafe { (self.drive.controller.api.poll)(self.raw.as_ptr(), scratch.as_mut_ptr()) };
        for completion in &scratch[..usize::try_from(count).unwrap_or(0)] {
            let result = match completion.status {
                0 => Ok(()),
                status => Err(IoError::Nvme(narrow(status))),
            };
            done.push_back(Completion { io: self.in_flight.remove(completion.slot as usize), result });
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: the queue is open and ours, and the device drops it only with no I/O left.
        unsafe { (self.drive.controller.api.close_queue)(self.raw.as_ptr()) };
    }
}

pub struct SpdkDevice {
    queues: Vec<Queue>,
    mapped: Option<Mapped>,
    region: Arc<Region>,
    api: &'static Api,
    done: VecDeque<Completion>,
    scratch: Box<[RawCompletion; DRIVE_DEPTH]>,
}

impl SpdkDevice {
    pub fn open(drives: &[Arc<SpdkDrive>], arena: &Arena) -> Result<Self, DeviceError> {
        let api = drives[0].controller.api;
        let mapped = Mapped::new(api, arena.region(), drives.iter().any(|drive| drive.is_on_pci()))?;
        Ok(Self {
            queues: drives.iter().map(Queue::open).collect::<Result<_, _>>()?,
            mapped: Some(mapped),
            region: Arc::clone(arena.region()),
            api,
            done: VecDeque::with_capacity(DRIVE_DEPTH * drives.len()),
            scratch: Box::new([RawCompletion::default(); DRIVE_DEPTH]),
        })
    }

    fn is_busy(&self) -> bool {
        self.queues.iter().any(|queue| !queue.in_flight.is_empty())
    }
}

impl Device for SpdkDevice {
    fn submit(&mut self, io: Io) -> Result<(), Io> {
        let queue = &mut self.queues[io.drive.0];
        if queue.in_flight.len() == DRIVE_DEPTH {
            return Err(io);
        }
        let (command, buffer, offset) = match &io.command {
            Command::Read(at, slice) | Command::Write(at, slice) => {
                assert!(slice.buf().belongs_to(&self.region));
                let command = if matches!(io.command, Command::Read(..)) { READ } else { WRITE };
                (command, slice.address(), at.byte_offset())
            }
            Command::Flush => (FLUSH, ptr::null_mut(), 0),
        };
        let sector_bytes = queue.drive.sector_bytes;
        let (sector, sectors) = (offset / sector_bytes as u64, narrow(io.size() / sector_bytes));
        let slot = narrow(queue.in_flight.vacant_key());
        // SAFETY: the slot is free and below the depth, and the buffer is registered and stays in
        // `in_flight`, untouched, until its completion.
        match unsafe { (self.api.submit)(queue.raw.as_ptr(), slot, command, buffer.cast(), sector, sectors) }
        {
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
        // SAFETY: the shim points this at a string constant.
        let version = unsafe { CStr::from_ptr(self.api.spdk_version) };
        format!("the NVMe driver of {}", version.to_string_lossy())
    }
}

impl Drop for SpdkDevice {
    fn drop(&mut self) {
        let deadline = Instant::now() + DRAIN_LIMIT;
        while self.is_busy() && blocking::next(self, deadline).is_some() {}
        if self.is_busy() {
            // Freeing a queue pair aborts its commands, which does not prove that DMA has stopped.
            std::mem::forget((std::mem::take(&mut self.queues), self.mapped.take()));
        }
    }
}
