//! The `uring` backend: READ_FIXED and WRITE_FIXED on registered files.
//!
//! A polled ring takes no fsync, so with IOPOLL there are two rings: one for data, one for flushes.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use io_uring::types::{Fd, Fixed, FsyncFlags};
use io_uring::{opcode, squeue};
use slab::Slab;

use super::ring::{Mode, NO_FILE, Ring, fixed_buffer_of};
use super::roster::Roster;
use super::{
    Command, Completion, DRIVE_DEPTH, Device, DeviceError, DriveId, Io, IoError, OpenDrive, blocking, polling,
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
    /// Those to be sent again.
    repeats: VecDeque<usize>,
    has_queued: bool,
    /// The writes and flushes among `operations`.
    writes: usize,
    fixed_buffers: bool,
    region: Arc<Region>,
    roster: Roster,
}

impl UringDevice {
    /// Must be called on the thread that will use it.
    pub fn open(
        drives: &[(DriveId, OpenDrive)],
        arena: &Arena,
        config: &UringConfig,
        notes: &mut Vec<String>,
    ) -> Result<Self, DeviceError> {
        let open = |polled| Self::with_rings(drives, arena, Mode::new(config, polled));
        let mut device = polling::choose(drives, arena, config.iopoll, notes, open)?;
        // SAFETY: the device holds the region, and drops it after the rings.
        device.fixed_buffers = unsafe { device.data.register(&device.region, config, notes) }?;
        Ok(device)
    }

    fn with_rings(drives: &[(DriveId, OpenDrive)], arena: &Arena, mode: Mode) -> Result<Self, DeviceError> {
        // Room for every operation, unless replacements add some while the old drives are stuck.
        let completions = DRIVE_DEPTH * drives.len().max(1);
        let ring = |mode| Ring::new(completions, MAX_MOUNTS, mode).map_err(DeviceError::NoUring);
        let mut device = Self {
            data: ring(mode)?,
            flushes: mode.iopoll.then(|| ring(Mode { iopoll: false, sqpoll: false, ..mode })).transpose()?,
            operations: Slab::with_capacity(DRIVE_DEPTH * drives.len()),
            repeats: VecDeque::new(),
            has_queued: false,
            writes: 0,
            fixed_buffers: false,
            region: Arc::clone(arena.region()),
            roster: Roster::new(),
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

    fn ring_for(&mut self, is_flush: bool) -> &mut Ring {
        match &mut self.flushes {
            Some(ring) if is_flush => ring,
            _ => &mut self.data,
        }
    }

    fn entry(&self, operation: &Operation) -> squeue::Entry {
        let drive = operation.io.drive;
        // The builders take either kind of file, but only as a type of their own.
        macro_rules! on_file {
            ($opcode:ident $(, $argument:expr)*) => {
                match self.data.mode.fixed_files {
                    true => opcode::$opcode::new(Fixed(narrow(drive.0)) $(, $argument)*),
                    false => opcode::$opcode::new(Fd(self.roster.drive(drive).file.as_raw_fd()) $(, $argument)*),
                }
            };
        }
        let (at, slice, is_read) = match &operation.io.command {
            Command::Read(at, slice) => (at, slice, true),
            Command::Write(at, slice) => (at, slice, false),
            Command::Flush => return on_file!(Fsync).flags(FsyncFlags::DATASYNC).build(),
            Command::Deallocate(..) => unreachable!("`Discarding` takes those"),
        };
        assert!(slice.buf().belongs_to(&self.region));
        let done = operation.progress.done;
        let (address, len) = (slice.address().wrapping_add(done), narrow(slice.size() - done));
        let offset = at.byte_offset() + done as u64;
        let segment = fixed_buffer_of(slice);
        match (is_read, self.fixed_buffers) {
            (true, true) => on_file!(ReadFixed, address, len, segment).offset(offset).build(),
            (false, true) => on_file!(WriteFixed, address, len, segment).offset(offset).build(),
            (true, false) => on_file!(Read, address, len).offset(offset).build(),
            (false, false) => on_file!(Write, address, len).offset(offset).build(),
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

    /// Each waits for an empty queue: the kernel merges neighbouring reads that are sent together,
    /// and one bad sector fails them all.
    fn send_repeats(&mut self) {
        while let Some(&key) = self.repeats.front() {
            if self.data.send() || !self.push(key) {
                return;
            }
            self.repeats.pop_front();
        }
    }

    fn finish(&mut self, key: usize) -> Io {
        let io = self.operations.remove(key).io;
        self.roster.dismiss(io.drive);
        self.writes -= usize::from(!matches!(io.command, Command::Read(..)));
        io
    }
}

impl Device for UringDevice {
    fn attach(&mut self, id: DriveId, drive: &OpenDrive) -> Result<(), DeviceError> {
        self.set_file(id, drive.kernel().file.as_raw_fd()).map_err(DeviceError::NoUring)?;
        self.roster.attach(id, drive.kernel());
        Ok(())
    }

    fn detach(&mut self, id: DriveId) {
        // Operations that the kernel has keep the file open, and so keep it locked, until they end.
        let _ = self.set_file(id, NO_FILE);
        self.roster.detach(id);
    }

    fn submit(&mut self, io: Io) -> Result<(), Io> {
        if !self.roster.admit(io.drive) {
            return Err(io);
        }
        self.writes += usize::from(!matches!(io.command, Command::Read(..)));
        let key = self.operations.insert(Operation { io, progress: Progress::default() });
        if self.push(key) { Ok(()) } else { Err(self.finish(key)) }
    }

    fn ring(&mut self) {
        if !self.has_queued {
            return;
        }
        self.send_repeats();
        self.has_queued = !self.repeats.is_empty();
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
            match progress.note(io.size(), outcome) {
                Some(Err(IoError::Os(_))) if may_be_innocent => progress.was_sent_alone = true,
                Some(result) => return Some(Completion { io: self.finish(key), result }),
                None => {}
            }
            self.repeats.push_back(key);
            self.has_queued = true;
        }
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) -> bool {
        watch.readable(self.flushes.as_ref().unwrap_or(&self.data).fd());
        !self.has_queued && (self.flushes.is_none() || self.data.in_flight() <= self.roster.orphans())
    }

    /// io_uring gives every flush to a thread, and a file system ends its writes in one.
    fn awaits_a_kernel_thread(&self) -> bool {
        self.writes > 0
    }

    fn describe(&self) -> String {
        let commands = if self.fixed_buffers { "READ_FIXED and WRITE_FIXED" } else { "plain READ and WRITE" };
        format!("{commands}{}", self.data.mode.describe())
    }
}

impl Drop for UringDevice {
    fn drop(&mut self) {
        if !blocking::drain(self, |device| device.operations.is_empty()) {
            std::mem::forget(std::mem::take(&mut self.operations));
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
