//! The `uring` backend: READ_FIXED and WRITE_FIXED on registered files.
//!
//! A polled ring takes no fsync, so with IOPOLL there are two rings: one for data, one for flushes.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::Instant;

use io_uring::types::{Fixed, FsyncFlags};
use io_uring::{IoUring, opcode, squeue};
use slab::Slab;

use super::kernel::KernelDrive;
use super::{
    Command, Completion, DRAIN_LIMIT, DRIVE_DEPTH, Device, DeviceError, DriveId, Io, IoError, OpenDrive,
    PageNo,
};
use crate::config::{Switch, UringConfig};
use crate::host::wake::Watch;
use crate::limits::{MAX_MOUNTS, PAGE, narrow};
use crate::memory::{Arena, Region};

const SUBMISSION_ENTRIES: u32 = 256;
const MAX_RETRIES: u8 = 64;
const NO_FILE: RawFd = -1;

struct Ring {
    ring: IoUring,
    in_flight: usize,
}

impl Ring {
    fn new(drives: usize, polled: bool) -> io::Result<Self> {
        let mut plain = IoUring::builder();
        // Room for every operation, unless replacements add some while the old drives are stuck.
        plain.setup_cqsize(narrow(DRIVE_DEPTH * drives.max(1)));
        if polled {
            plain.setup_iopoll();
        }
        // Completions then wait for our next system call instead of interrupting the CRC.
        let mut tuned = plain.clone();
        tuned.setup_single_issuer().setup_coop_taskrun().setup_taskrun_flag();
        let ring = match tuned.build(SUBMISSION_ENTRIES) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => plain.build(SUBMISSION_ENTRIES),
            built => built,
        }?;
        ring.submitter().register_files(&[NO_FILE; MAX_MOUNTS])?;
        Ok(Self { ring, in_flight: 0 })
    }

    /// A failed call leaves its entries queued, and the next one sends them.
    fn enter(&mut self) {
        let _ = self.ring.submit();
    }

    fn has_queued(&mut self) -> bool {
        !self.ring.submission().is_empty()
    }

    fn make_room(&mut self) -> bool {
        if self.ring.submission().is_full() {
            self.enter();
        }
        !self.ring.submission().is_full()
    }

    fn next(&mut self) -> Option<(usize, i32)> {
        if self.in_flight == 0 {
            return None;
        }
        if self.ring.completion().is_empty()
            && (self.ring.params().is_setup_iopoll()
                || self.ring.submission().taskrun()
                || self.ring.submission().cq_overflow())
        {
            self.enter();
        }
        let entry = self.ring.completion().next()?;
        self.in_flight -= 1;
        Some((narrow(entry.user_data()), entry.result()))
    }
}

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

/// Whether this process may use io_uring at all.
pub fn probe() -> Result<(), DeviceError> {
    IoUring::new(1).map(drop).map_err(DeviceError::NoUring)
}

impl UringDevice {
    /// Must be called on the thread that will use it.
    pub fn open(
        drives: &[(DriveId, OpenDrive)],
        arena: &Arena,
        config: &UringConfig,
        notes: &mut Vec<String>,
    ) -> Result<Self, DeviceError> {
        let unpolled = match config.iopoll {
            Switch::Off => None,
            _ => match drives.iter().find(|(_, drive)| !drive.kernel().has_poll_queues) {
                Some(drive) => Some(drive),
                None => {
                    let mut device = Self::with_rings(drives, arena, true)?;
                    match drives.iter().find(|(id, _)| !device.can_read(*id, arena)) {
                        Some(drive) => Some(drive),
                        None => return device.register(config.fixed_buffers, notes),
                    }
                }
            },
        };
        if let Some(drive) = unpolled.map(|(_, drive)| drive.kernel()) {
            let error = DeviceError::NoPolling(drive.name.clone());
            if config.iopoll == Switch::On {
                return Err(error);
            }
            if drive.file.metadata().is_ok_and(|found| !found.is_file()) {
                notes.push(format!(
                    "fell back to interrupts: drive {} has no poll queues; load nvme with poll_queues=N",
                    drive.name
                ));
            }
        }
        Self::with_rings(drives, arena, false)?.register(config.fixed_buffers, notes)
    }

    fn with_rings(drives: &[(DriveId, OpenDrive)], arena: &Arena, polled: bool) -> Result<Self, DeviceError> {
        let ring = |polled| Ring::new(drives.len(), polled).map_err(DeviceError::NoUring);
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
        let mut rings = std::iter::once(&self.data).chain(&self.flushes);
        rings
            .try_for_each(|ring| ring.ring.submitter().register_files_update(narrow(id.0), &[file]).map(drop))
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

    /// Only real I/O shows whether a polled ring works on a drive.
    fn can_read(&mut self, drive: DriveId, arena: &Arena) -> bool {
        let Some(buf) = arena.take(PAGE) else { return false };
        let io = Io { drive, tag: 0, command: Command::Read(PageNo(0), buf.slice(0..PAGE)) };
        let done = super::blocking::complete(self, io, DRAIN_LIMIT);
        // A media error is the drive's, not the ring's.
        done.is_some_and(|done| !matches!(done.result, Err(IoError::Os(libc::EOPNOTSUPP | libc::EINVAL))))
    }

    fn register(mut self, wanted: Switch, notes: &mut Vec<String>) -> Result<Self, DeviceError> {
        if wanted == Switch::Off {
            return Ok(self);
        }
        let len = self.region.size();
        let segment = |offset| libc::iovec {
            iov_base: self.region.base().as_ptr().wrapping_add(offset).cast(),
            iov_len: Arena::SEGMENT.min(len - offset),
        };
        let segments: Vec<_> = (0..len).step_by(Arena::SEGMENT).map(segment).collect();
        // SAFETY: the segments lie in `self.region`, which stays mapped for as long as the ring.
        match unsafe { self.data.ring.submitter().register_buffers(&segments) } {
            Ok(()) => self.fixed_buffers = true,
            Err(cause) if wanted == Switch::On => return Err(DeviceError::FixedBuffers { len, cause }),
            Err(cause) => notes.push(format!(
                "fell back to plain READ and WRITE, which pin pages for every I/O: {}",
                DeviceError::FixedBuffers { len, cause }
            )),
        }
        Ok(self)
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
        let segment = narrow(slice.buf().offset() / Arena::SEGMENT);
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
        let pushed = ring.make_room() && unsafe { ring.ring.submission().push(&entry) }.is_ok();
        ring.in_flight += usize::from(pushed);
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
            if ring.has_queued() {
                ring.enter();
                self.has_queued |= ring.has_queued();
            }
        }
    }

    fn reap(&mut self) -> Option<Completion> {
        loop {
            let (key, outcome) = self.flushes.as_mut().and_then(Ring::next).or_else(|| self.data.next())?;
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
        let ring = &self.flushes.as_ref().unwrap_or(&self.data).ring;
        // SAFETY: the ring keeps its descriptor open for as long as `self` is borrowed.
        watch.readable(unsafe { BorrowedFd::borrow_raw(ring.as_raw_fd()) });
        !self.has_queued && (self.flushes.is_none() || self.data.in_flight <= self.orphans())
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
        // The kernel would do both later, and a node that starts at once would find the memlock
        // limit used up and the drives locked.
        let _ = self.data.ring.submitter().unregister_buffers();
        for ring in std::iter::once(&self.data).chain(&self.flushes) {
            let _ = ring.ring.submitter().unregister_files();
        }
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
