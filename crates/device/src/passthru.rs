//! The `passthru` backend: NVMe commands through io_uring, on a namespace's character device.
//!
//! No block layer splits a command, retries it or checks its range. So an operation is cut here into
//! pieces that the drive and the driver take, which all go out at once.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use io_uring::types::{Fd, Fixed};
use io_uring::{cqueue, opcode, squeue};
use slab::Slab;
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use crate::kernel::CommandPath;
use crate::nvme_command::{NvmeCommand, result_of};
use crate::ring::{Mode, NO_FILE, Ring, fixed_buffer_of};
use crate::roster::Roster;
use crate::{
    Command, Completion, DRIVE_DEPTH, Device, DeviceError, DriveId, Io, IoError, OpenDrive, UringConfig,
    blocking, polling,
};
use nvmerail_proto::config::Switch;
use nvmerail_proto::limits::{MAX_MOUNTS, narrow};
use nvmerail_sys::host::wake::Watch;
use nvmerail_sys::memory::{Arena, Region};

const NVME_URING_CMD_IO: u32 = 0xc048_4e80;
const FLUSH: u8 = 0;
const WRITE: u8 = 1;
const READ: u8 = 2;
const MAX_RETRIES: u16 = 512;
/// As many as the kernel grants its own commands.
const MAX_STATUS_RETRIES: u16 = 5;
const DO_NOT_RETRY: i32 = 0x4000;
/// The driver's answer, without sending the command, while the controller is being reset.
const HOST_PATH_ERROR: i32 = 0x370;
const RESET_PAUSE: Duration = Duration::from_millis(100);
/// The completions to make room for with each operation. The kernel holds any more back.
const USUAL_PIECES: usize = 4;
const _: () = assert!(MAX_MOUNTS * DRIVE_DEPTH <= 1 << 16, "a piece has 16 bits for its operation");

/// What is to be done about a piece's result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Remedy {
    None,
    Repeat,
    AwaitReset,
}

struct Operation {
    io: Io,
    piece_len: usize,
    pieces_left: usize,
    error: Option<IoError>,
}

/// One NVMe command. All of it travels in the ring's `user_data`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Piece {
    operation: u16,
    index: u16,
    retries: u16,
    status_retries: u16,
}

impl Piece {
    /// Also counts the retry, if there is to be one.
    fn remedy(&mut self, outcome: i32, is_flush: bool) -> Remedy {
        let remedy = match outcome {
            _ if self.retries == MAX_RETRIES => Remedy::None,
            HOST_PATH_ERROR => Remedy::AwaitReset,
            // After a flush has failed, a later success proves nothing.
            _ if is_flush => Remedy::None,
            // A reset cancels commands.
            _ if matches!(-outcome, libc::EAGAIN | libc::EINTR) => Remedy::Repeat,
            1.. if outcome & DO_NOT_RETRY == 0 && self.status_retries < MAX_STATUS_RETRIES => {
                self.status_retries += 1;
                Remedy::Repeat
            }
            _ => Remedy::None,
        };
        self.retries += u16::from(remedy != Remedy::None);
        remedy
    }
}

pub struct PassthruDevice {
    ring: Ring<squeue::Entry128, cqueue::Entry32>,
    operations: Slab<Operation>,
    unsent: VecDeque<Piece>,
    /// Each with the time at which it is sent again.
    paused: VecDeque<(Instant, Piece)>,
    has_queued: bool,
    fixed_buffers: bool,
    region: Arc<Region>,
    roster: Roster,
}

impl PassthruDevice {
    /// Must be called on the thread that will use it.
    pub fn open(
        drives: &[(DriveId, OpenDrive)],
        arena: &Arena,
        config: &UringConfig,
        notes: &mut Vec<String>,
    ) -> Result<Self, DeviceError> {
        let open = |polled, _: &mut _| Self::new(drives, arena, Mode::new(config, polled));
        // The kernel frees a command that a reset has ended, and may then poll it once more and crash.
        let iopoll = if config.iopoll == Switch::On { Switch::On } else { Switch::Off };
        if config.iopoll == Switch::Auto && drives.iter().all(|(_, drive)| drive.kernel().has_poll_queues) {
            let risk = "a controller reset can then crash the kernel";
            notes.push(format!("passthru takes interrupts; `uring.iopoll = true` polls, but {risk}"));
        }
        let mut device = polling::choose(drives, arena, iopoll, notes, open)?;
        // SAFETY: the device holds the region, and drops it after the ring.
        device.fixed_buffers = unsafe { device.ring.register(&device.region, config, notes) }?;
        // Older kernels register the buffers, and then refuse each command.
        if let Some(first) = drives.first().filter(|_| device.fixed_buffers)
            && polling::try_a_record(&mut device, first, arena).is_err()
        {
            if config.fixed_buffers == Switch::On {
                return Err(DeviceError::FixedCommands);
            }
            notes.push("fell back to plain buffers, which pin pages for every I/O: this kernel refuses NVMe commands on fixed ones; use Linux 6.12 or later".to_owned());
            device.fixed_buffers = false;
        }
        Ok(device)
    }

    fn new(drives: &[(DriveId, OpenDrive)], arena: &Arena, mode: Mode) -> Result<Self, DeviceError> {
        let depth = DRIVE_DEPTH * drives.len().max(1);
        let refused = |cause: std::io::Error| match cause.raw_os_error() {
            Some(libc::EINVAL) => DeviceError::NoPassthru(cause),
            _ => DeviceError::of_ring(cause),
        };
        let mut device = Self {
            ring: Ring::new(USUAL_PIECES * depth, 2 * MAX_MOUNTS, mode).map_err(refused)?,
            operations: Slab::with_capacity(depth),
            unsent: VecDeque::with_capacity(USUAL_PIECES * depth),
            paused: VecDeque::new(),
            has_queued: false,
            fixed_buffers: false,
            region: Arc::clone(arena.region()),
            roster: Roster::new(),
        };
        drives.iter().try_for_each(|(id, drive)| device.attach(*id, drive))?;
        Ok(device)
    }

    pub fn is_polled(&self) -> bool {
        self.ring.mode.iopoll
    }

    fn entry(&self, piece: Piece) -> squeue::Entry128 {
        let Operation { ref io, piece_len, .. } = self.operations[usize::from(piece.operation)];
        let &CommandPath { ref file, namespace, sector, .. } = self.roster.drive(io.drive).command_path();
        let mut command = NvmeCommand { opcode: FLUSH, namespace, ..NvmeCommand::default() };
        let mut buffer = None;
        if let Command::Read(at, slice) | Command::Write(at, slice) = &io.command {
            assert!(slice.buf().belongs_to(&self.region));
            let skipped = usize::from(piece.index) * piece_len;
            let len = (slice.size() - skipped).min(piece_len);
            let first = (at.byte_offset() + skipped as u64) / sector as u64;
            command.opcode = if matches!(io.command, Command::Read(..)) { READ } else { WRITE };
            (command.address, command.len) = ((slice.address().addr() + skipped) as u64, narrow(len));
            let (low, high) = (narrow(first & u64::from(u32::MAX)), narrow(first >> 32));
            command.words_10_to_15 = [low, high, narrow(len / sector - 1), 0, 0, 0];
            buffer = self.fixed_buffers.then(|| fixed_buffer_of(slice));
        }
        let entry = match self.ring.mode.fixed_files {
            true => opcode::UringCmd80::new(Fixed(narrow(io.drive.0)), NVME_URING_CMD_IO),
            false => opcode::UringCmd80::new(Fd(file.as_raw_fd()), NVME_URING_CMD_IO),
        };
        let mut padded = [0; 80];
        padded[..size_of::<NvmeCommand>()].copy_from_slice(command.as_bytes());
        entry.cmd(padded).buf_index(buffer).build().user_data(transmute!(piece))
    }

    fn queue_unsent(&mut self) {
        while let Some(&piece) = self.unsent.front() {
            let entry = self.entry(piece);
            // SAFETY: the buffer stays in `operations`, untouched, until all its pieces have completed.
            if !unsafe { self.ring.push(&entry) } {
                return;
            }
            self.unsent.pop_front();
        }
        // Rewinds the ring, so that a shallow queue keeps to the same few cache lines.
        self.unsent.clear();
    }

    /// Unlocks a detached drive once no command can land on it any more.
    fn unlock(&self, id: DriveId) {
        let _ = self.ring.set_file(MAX_MOUNTS + id.0, NO_FILE);
    }
}

impl Device for PassthruDevice {
    fn attach(&mut self, id: DriveId, drive: &OpenDrive) -> Result<(), DeviceError> {
        let drive = drive.kernel();
        // The lock is on the block device. In the ring's table it outlives even a killed process,
        // until the last command has completed.
        [(id.0, &drive.command_path().file), (MAX_MOUNTS + id.0, &drive.file)]
            .into_iter()
            .try_for_each(|(place, file)| self.ring.set_file(place, file.as_raw_fd()))
            .map_err(DeviceError::Ring)?;
        self.roster.attach(id, drive);
        Ok(())
    }

    fn detach(&mut self, id: DriveId) {
        let _ = self.ring.set_file(id.0, NO_FILE);
        if self.roster.detach(id) {
            self.unlock(id);
        }
    }

    fn submit(&mut self, io: Io) -> Result<(), Io> {
        if !self.roster.admit(io.drive) {
            return Err(io);
        }
        let piece_len = self.roster.drive(io.drive).command_path().limits.longest(self.region.is_hugetlb());
        let pieces_left = io.size().div_ceil(piece_len).max(1);
        let operation = narrow(self.operations.insert(Operation { io, piece_len, pieces_left, error: None }));
        self.unsent.extend((0..narrow(pieces_left)).map(|index| Piece {
            operation,
            index,
            ..Piece::default()
        }));
        self.has_queued = true;
        Ok(())
    }

    fn ring(&mut self) {
        if self.has_queued {
            while self.paused.front().is_some_and(|(due, _)| *due <= Instant::now()) {
                self.unsent.extend(self.paused.pop_front().map(|(_, piece)| piece));
            }
            self.queue_unsent();
            self.has_queued = self.ring.send() || !self.unsent.is_empty() || !self.paused.is_empty();
        }
    }

    fn reap(&mut self) -> Option<Completion> {
        loop {
            let (user_data, outcome) = self.ring.next()?;
            let mut piece: Piece = transmute!(user_data);
            let operation = &mut self.operations[usize::from(piece.operation)];
            let remedy = piece.remedy(outcome, operation.io.size() == 0);
            if remedy != Remedy::None {
                self.has_queued = true;
                match remedy {
                    Remedy::AwaitReset => self.paused.push_back((Instant::now() + RESET_PAUSE, piece)),
                    _ => self.unsent.push_back(piece),
                }
                continue;
            }
            operation.error = operation.error.or(result_of(outcome).err());
            operation.pieces_left -= 1;
            if operation.pieces_left == 0 {
                let Operation { io, error, .. } = self.operations.remove(usize::from(piece.operation));
                if self.roster.dismiss(io.drive) {
                    self.unlock(io.drive);
                }
                return Some(Completion { io, result: error.map_or(Ok(()), Err) });
            }
        }
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) -> bool {
        if !self.is_polled() {
            watch.readable(self.ring.fd());
        }
        let must_poll = self.is_polled() && self.roster.has_awaited();
        !self.has_queued && !must_poll
    }

    fn describe(&self) -> String {
        let buffers = if self.fixed_buffers { "fixed" } else { "plain" };
        format!("NVMe commands on {buffers} buffers{}", self.ring.mode.describe())
    }
}

impl Drop for PassthruDevice {
    fn drop(&mut self) {
        if !blocking::drain(self, |device| device.operations.is_empty()) {
            self.operations.drain().for_each(|operation| std::mem::forget(operation.io));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_is_sent_again_where_the_block_layer_would_but_a_flush_only_if_it_never_left() {
        let remedies = |outcome| [false, true].map(|is_flush| Piece::default().remedy(outcome, is_flush));
        assert_eq!(remedies(HOST_PATH_ERROR), [Remedy::AwaitReset; 2]);
        for passing in [-libc::EINTR, -libc::EAGAIN, 0x82] {
            assert_eq!(remedies(passing), [Remedy::Repeat, Remedy::None]);
        }
        for settled in [0, -libc::EIO, 0x4281] {
            assert_eq!(remedies(settled), [Remedy::None; 2]);
        }
    }

    #[test]
    fn waiting_for_a_reset_uses_up_none_of_a_command_s_retries_for_a_status() {
        let mut piece = Piece::default();
        let mut retries =
            |outcome, most| (0..most).take_while(|_| piece.remedy(outcome, false) != Remedy::None).count();
        assert_eq!(
            [retries(HOST_PATH_ERROR, 100), retries(0x82, 100), retries(HOST_PATH_ERROR, 1000)],
            [100, 5, 407]
        );
    }
}
