//! The `uring` backend: READ_FIXED and WRITE_FIXED on registered files.
//!
//! A polled ring takes no fsync, so with IOPOLL there are two rings: one for data, one for flushes.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Instant;

use io_uring::types::{Fixed, FsyncFlags};
use io_uring::{opcode, squeue};
use slab::Slab;

use super::kernel::KernelDrive;
use super::ring::{NO_FILE, Ring, fixed_buffer_of};
use super::{
    Command, Completion, DRAIN_LIMIT, DRIVE_DEPTH, Device, DeviceError, DriveId, Io, IoError, OpenDrive,
    polling,
};
use crate::config::UringConfig;
use crate::host::wake::Watch;
use crate::limits::{MAX_MOUNTS, narrow};
use crate::memory::{Arena, Region};

const MAX_RETRIES: u8 = 64;

struct Operation {
    io: Io,
    progress: Progress,
}

#[derive(Default)]
struct Progress {
    done: usize,
    retries: u8,
    was_sent_alone: bool,
}

impl Progress {
    /// Takes the kernel's result for what was left of `size` bytes. `None` means to send the rest.
    fn note(&mut self, size: usize, outcome: i32) -> Option<Result<(), IoError>> {
        match usize::try_from(outcome) {
            Ok(moved) if moved == size - self.done => Some(Ok(())),
            Ok(0) => Some(Err(IoError::PastEnd)),
            Ok(moved) => {
                self.done += moved;
                None
            }
            // Never a flush: after one has failed, a later success proves nothing.
            Err(_)
                if matches!(-outcome, libc::EAGAIN | libc::EINTR)
                    && size > 0
                    && self.retries < MAX_RETRIES =>
            {
                self.retries += 1;
                None
            }
            Err(_) => Some(Err(IoError::Os(-outcome))),
        }
    }
}

pub struct UringDevice {
    data: Ring,
    flushes: Option<Ring>,
    operations: Slab<Operation>,
    depths: Vec<usize>,
    has_queued: bool,
    fixed_buffers: bool,
    region: Arc<Region>,
    drives: Vec<Option<Arc<KernelDrive>>>,
}

impl UringDevice {
    /// Must be called on the thread that will use it.
    pub fn open(
        drives: &[(DriveId, OpenDrive)],
        arena: &Arena,
        config: &UringConfig,
        notes: &mut Vec<String>,
    ) -> Result<Self, DeviceError> {
        let open = |polled| Self::with_rings(drives, arena, polled);
        let mut device = polling::choose(drives, arena, config.iopoll, notes, open)?;
        // SAFETY: the device holds the region, and drops it after the rings.
        device.fixed_buffers = unsafe { device.data.register(&device.region, config.fixed_buffers, notes) }?;
        Ok(device)
    }

    fn with_rings(drives: &[(DriveId, OpenDrive)], arena: &Arena, polled: bool) -> Result<Self, DeviceError> {
        // Room for every operation, unless replacements add some while the old drives are stuck.
        let completions = DRIVE_DEPTH * drives.len().max(1);
        let ring = |polled| Ring::new(completions, MAX_MOUNTS, polled).map_err(DeviceError::NoUring);
        let mut device = Self {
            data: ring(polled)?,
            flushes: polled.then(|| ring(false)).transpose()?,
            operations: Slab::with_capacity(DRIVE_DEPTH * drives.len()),
            depths: vec![0; MAX_MOUNTS],
            has_queued: false,
            fixed_buffers: false,
            region: Arc::clone(arena.region()),
            drives: vec![None; MAX_MOUNTS],
        };
        drives.iter().try_for_each(|(id, drive)| device.attach(*id, drive))?;
        Ok(device)
    }

    fn set_file(&self, id: DriveId, file: RawFd) -> io::Result<()> {
        std::iter::once(&self.data).chain(&self.flushes).try_for_each(|ring| ring.set_file(id.0, file))
    }

    pub fn is_polled(&self) -> bool {
        self.flushes.is_some()
    }

    /// The operations of drives that have been detached. No one is waiting for them.
    fn orphans(&self) -> usize {
        self.drives
            .iter()
            .zip(&self.depths)
            .filter(|(drive, _)| drive.is_none())
            .map(|(_, depth)| depth)
            .sum()
    }

    fn ring_for(&mut self, is_flush: bool) -> &mut Ring {
        match &mut self.flushes {
            Some(ring) if is_flush => ring,
            _ => &mut self.data,
        }
    }

    fn entry(&self, operation: &Operation) -> squeue::Entry {
        let file = Fixed(narrow(operation.io.drive.0));
        let (at, slice, is_read) = match &operation.io.command {
            Command::Read(at, slice) => (at, slice, true),
            Command::Write(at, slice) => (at, slice, false),
            Command::Flush => return opcode::Fsync::new(file).flags(FsyncFlags::DATASYNC).build(),
        };
        assert!(slice.buf().belongs_to(&self.region));
        let done = operation.progress.done;
        let (address, len) = (slice.address().wrapping_add(done), narrow(slice.size() - done));
        let offset = at.byte_offset() + done as u64;
        let segment = fixed_buffer_of(slice);
        match (is_read, self.fixed_buffers) {
            (true, true) => opcode::ReadFixed::new(file, address, len, segment).offset(offset).build(),
            (false, true) => opcode::WriteFixed::new(file, address, len, segment).offset(offset).build(),
            (true, false) => opcode::Read::new(file, address, len).offset(offset).build(),
            (false, false) => opcode::Write::new(file, address, len).offset(offset).build(),
        }
    }

    /// Queues what is left of an operation. `false` if the kernel takes no more for now.
    fn push(&mut self, key: usize) -> bool {
        let operation = &self.operations[key];
        let entry = self.entry(operation).user_data(key as u64);
        let ring = self.ring_for(matches!(operation.io.command, Command::Flush));
        // SAFETY: the buffer stays in `operations`, untouched, until this entry has completed.
        let pushed = unsafe { ring.push(&entry) };
        self.has_queued |= pushed;
        pushed
    }

    /// The kernel merges neighbouring reads that are sent together, and one bad sector fails them all.
    fn send_alone(&mut self, key: usize) -> bool {
        self.operations[key].progress.was_sent_alone = true;
        self.ring();
        let pushed = self.push(key);
        self.ring();
        pushed
    }

    fn finish(&mut self, key: usize) -> Io {
        let io = self.operations.remove(key).io;
        self.depths[io.drive.0] -= 1;
        io
    }
}

impl Device for UringDevice {
    fn attach(&mut self, id: DriveId, drive: &OpenDrive) -> Result<(), DeviceError> {
        self.set_file(id, drive.kernel().file.as_raw_fd()).map_err(DeviceError::NoUring)?;
        self.drives[id.0] = Some(Arc::clone(drive.kernel()));
        Ok(())
    }

    fn detach(&mut self, id: DriveId) {
        // Operations that the kernel has keep the file open, and so keep it locked, until they end.
        let _ = self.set_file(id, NO_FILE);
        self.drives[id.0] = None;
    }

    fn submit(&mut self, io: Io) -> Result<(), Io> {
        if self.depths[io.drive.0] == DRIVE_DEPTH {
            return Err(io);
        }
        self.depths[io.drive.0] += 1;
        let key = self.operations.insert(Operation { io, progress: Progress::default() });
        if self.push(key) { Ok(()) } else { Err(self.finish(key)) }
    }

    fn ring(&mut self) {
        if !std::mem::take(&mut self.has_queued) {
            return;
        }
        for ring in std::iter::once(&mut self.data).chain(&mut self.flushes) {
            self.has_queued |= ring.send();
        }
    }

    fn reap(&mut self) -> Option<Completion> {
        loop {
            let (key, outcome) = self.flushes.as_mut().and_then(Ring::next).or_else(|| self.data.next())?;
            let key: usize = narrow(key);
            let Operation { io, progress } = &mut self.operations[key];
            let may_be_innocent = matches!(io.command, Command::Read(..)) && !progress.was_sent_alone;
            let result = match progress.note(io.size(), outcome) {
                Some(Err(IoError::Os(_))) if may_be_innocent && self.send_alone(key) => continue,
                Some(result) => result,
                None if self.push(key) => continue,
                None => Err(IoError::Os(libc::EAGAIN)),
            };
            return Some(Completion { io: self.finish(key), result });
        }
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) -> bool {
        watch.readable(self.flushes.as_ref().unwrap_or(&self.data).fd());
        !self.has_queued && (self.flushes.is_none() || self.data.in_flight() <= self.orphans())
    }

    fn describe(&self) -> String {
        let commands = if self.fixed_buffers { "READ_FIXED and WRITE_FIXED" } else { "plain READ and WRITE" };
        format!("{commands}{}", if self.is_polled() { " with IOPOLL" } else { "" })
    }
}

impl Drop for UringDevice {
    fn drop(&mut self) {
        // Closing the ring cancels nothing that a drive has started.
        let deadline = Instant::now() + DRAIN_LIMIT;
        while !self.operations.is_empty() && super::blocking::next(self, deadline).is_some() {}
        if !self.operations.is_empty() {
            std::mem::forget(std::mem::take(&mut self.operations));
            return;
        }
        std::iter::once(&self.data).chain(&self.flushes).for_each(Ring::unregister_all);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn last_result(size: usize, outcomes: &[i32]) -> Option<Result<(), IoError>> {
        let mut progress = Progress::default();
        let (last, earlier) = outcomes.split_last().unwrap();
        assert!(earlier.iter().all(|&outcome| progress.note(size, outcome).is_none()));
        progress.note(size, *last)
    }

    #[test]
    fn a_short_or_interrupted_transfer_succeeds_only_once_every_byte_has_moved() {
        assert_eq!(last_result(8192, &[4096, -libc::EAGAIN, 512]), None);
        assert_eq!(last_result(8192, &[4096, -libc::EINTR, 4096]), Some(Ok(())));
        assert_eq!(last_result(8192, &[4096, 0]), Some(Err(IoError::PastEnd)));
        assert_eq!(last_result(8192, &[-libc::EAGAIN; 65]), Some(Err(IoError::Os(libc::EAGAIN))));
    }

    #[test]
    fn a_flush_is_never_tried_twice() {
        assert_eq!(last_result(0, &[-libc::EINTR]), Some(Err(IoError::Os(libc::EINTR))));
    }
}
