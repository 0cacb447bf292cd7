//! The `passthru` backend: NVMe commands through io_uring, on a namespace's character device.
//!
//! No block layer splits a command, retries it or checks its range. So an operation is cut here into
//! pieces that the drive and the driver take, which all go out at once.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use io_uring::types::{Fd, Fixed};
use io_uring::{cqueue, opcode, squeue};
use slab::Slab;
use zerocopy::{Immutable, IntoBytes};

use super::ioctl::result_of;
use super::kernel::CommandPath;
use super::ring::{Mode, NO_FILE, Ring, fixed_buffer_of};
use super::roster::Roster;
use super::{
    Command, Completion, DRIVE_DEPTH, Device, DeviceError, DriveId, Io, IoError, OpenDrive, blocking, polling,
};
use crate::config::{Pages, Switch, UringConfig};
use crate::host::wake::Watch;
use crate::limits::{MAX_MOUNTS, MAX_RECORD, PAGE, narrow};
use crate::memory::{Arena, Region};

const NVME_URING_CMD_IO: u32 = 0xc048_4e80;
const FLUSH: u8 = 0;
const WRITE: u8 = 1;
const READ: u8 = 2;
const MAX_RETRIES: u16 = 512;
/// The completions to make room for with each operation. The kernel holds any more back.
const USUAL_PIECES: usize = 4;

/// The kernel's `struct nvme_uring_cmd`, padded to the room that an entry has for it.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct NvmeCommand {
    opcode: u8,
    flags: [u8; 3],
    namespace: u32,
    words_2_and_3: u64,
    metadata: u64,
    address: u64,
    metadata_len: u32,
    len: u32,
    /// Command words 10 and 11.
    first_sector: [u32; 2],
    sectors_less_one: u32,
    rest: [u32; 7],
}

struct Operation {
    io: Io,
    piece_len: usize,
    pieces_left: usize,
    retries: u16,
    error: Option<IoError>,
}

#[derive(Clone, Copy)]
struct Piece {
    operation: usize,
    index: usize,
}

impl Piece {
    fn encode(self) -> u64 {
        (self.operation as u64) << 16 | self.index as u64
    }

    fn decode(user_data: u64) -> Self {
        Self { operation: narrow(user_data >> 16), index: narrow(user_data & 0xffff) }
    }
}

pub struct PassthruDevice {
    ring: Ring<squeue::Entry128, cqueue::Entry32>,
    operations: Slab<Operation>,
    unsent: VecDeque<Piece>,
    has_queued: bool,
    fixed_buffers: bool,
    region: Arc<Region>,
    roster: Roster,
}

/// The longest command. Memory that may be scattered needs a segment for each page.
fn piece_len(path: &CommandPath, pages: Pages) -> usize {
    let is_contiguous = matches!(pages, Pages::Huge1G | Pages::Huge2M) && path.max_segments > 1;
    let by_segments = if is_contiguous { MAX_RECORD } else { path.max_segments * PAGE };
    (path.max_transfer.min(by_segments) / PAGE).max(1) * PAGE
}

impl PassthruDevice {
    /// Must be called on the thread that will use it.
    pub fn open(
        drives: &[(DriveId, OpenDrive)],
        arena: &Arena,
        config: &UringConfig,
        notes: &mut Vec<String>,
    ) -> Result<Self, DeviceError> {
        let open = |polled| Self::new(drives, arena, Mode::new(config, polled));
        // The kernel frees a command that a reset has ended, and may then poll it once more and crash.
        let iopoll = if config.iopoll == Switch::On { Switch::On } else { Switch::Off };
        if config.iopoll == Switch::Auto && drives.iter().all(|(_, drive)| drive.kernel().has_poll_queues) {
            let risk = "a controller reset can then crash the kernel";
            notes.push(format!("passthru takes interrupts; `uring.iopoll = true` polls, but {risk}"));
        }
        let mut device = polling::choose(drives, arena, iopoll, notes, open)?;
        // SAFETY: the device holds the region, and drops it after the ring.
        device.fixed_buffers = unsafe { device.ring.register(&device.region, config, notes) }?;
        Ok(device)
    }

    fn new(drives: &[(DriveId, OpenDrive)], arena: &Arena, mode: Mode) -> Result<Self, DeviceError> {
        let depth = DRIVE_DEPTH * drives.len().max(1);
        let mut device = Self {
            ring: Ring::new(USUAL_PIECES * depth, 2 * MAX_MOUNTS, mode).map_err(DeviceError::NoPassthru)?,
            operations: Slab::with_capacity(depth),
            unsent: VecDeque::with_capacity(USUAL_PIECES * depth),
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
        let Operation { ref io, piece_len, .. } = self.operations[piece.operation];
        let &CommandPath { ref file, namespace, sector, .. } = self.roster.drive(io.drive).command_path();
        let mut command = NvmeCommand { opcode: FLUSH, namespace, ..NvmeCommand::default() };
        let mut buffer = None;
        if let Command::Read(at, slice) | Command::Write(at, slice) = &io.command {
            assert!(slice.buf().belongs_to(&self.region));
            let skipped = piece.index * piece_len;
            let len = (slice.size() - skipped).min(piece_len);
            let first = (at.byte_offset() + skipped as u64) / sector as u64;
            command.opcode = if matches!(io.command, Command::Read(..)) { READ } else { WRITE };
            (command.address, command.len) = ((slice.address().addr() + skipped) as u64, narrow(len));
            command.first_sector = [narrow(first & u64::from(u32::MAX)), narrow(first >> 32)];
            command.sectors_less_one = narrow(len / sector - 1);
            buffer = self.fixed_buffers.then(|| fixed_buffer_of(slice));
        }
        let entry = match self.ring.mode.fixed_files {
            true => opcode::UringCmd80::new(Fixed(narrow(io.drive.0)), NVME_URING_CMD_IO),
            false => opcode::UringCmd80::new(Fd(file.as_raw_fd()), NVME_URING_CMD_IO),
        };
        entry.cmd(zerocopy::transmute!(command)).buf_index(buffer).build().user_data(piece.encode())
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
            .map_err(DeviceError::NoPassthru)?;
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
        let piece_len = piece_len(self.roster.drive(io.drive).command_path(), self.region.pages());
        let pieces_left = io.size().div_ceil(piece_len).max(1);
        let operation =
            self.operations.insert(Operation { io, piece_len, pieces_left, retries: 0, error: None });
        self.unsent.extend((0..pieces_left).map(|index| Piece { operation, index }));
        self.has_queued = true;
        Ok(())
    }

    fn ring(&mut self) {
        if self.has_queued {
            self.queue_unsent();
            self.has_queued = self.ring.send() || !self.unsent.is_empty();
        }
    }

    fn reap(&mut self) -> Option<Completion> {
        loop {
            let (user_data, outcome) = self.ring.next()?;
            let piece = Piece::decode(user_data);
            let operation = &mut self.operations[piece.operation];
            // A reset cancels commands. Never a flush: after one has failed, a later success proves nothing.
            if matches!(-outcome, libc::EAGAIN | libc::EINTR)
                && operation.io.size() > 0
                && operation.retries < MAX_RETRIES
            {
                (operation.retries, self.has_queued) = (operation.retries + 1, true);
                self.unsent.push_back(piece);
                continue;
            }
            operation.error = operation.error.or(result_of(outcome).err());
            operation.pieces_left -= 1;
            if operation.pieces_left == 0 {
                let Operation { io, error, .. } = self.operations.remove(piece.operation);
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
    fn a_piece_fits_the_transfer_limit_and_on_small_pages_the_segment_limit_too() {
        let len = |max_transfer, max_segments, pages| {
            let file = tempfile::tempfile().unwrap();
            piece_len(&CommandPath { file, namespace: 1, sector: 512, max_transfer, max_segments }, pages)
                / PAGE
        };
        assert_eq!(len(128 << 10, 33, Pages::Small), 32);
        assert_eq!(len(4 << 20, 127, Pages::Small), 127);
        assert_eq!(len(4 << 20, 127, Pages::Transparent), 127);
        assert_eq!(len(4 << 20, 127, Pages::Huge2M), 257);
        assert_eq!(len(127 << 10, 127, Pages::Huge1G), 31);
    }

    #[test]
    fn only_a_result_of_zero_is_a_success() {
        assert_eq!(result_of(0), Ok(()));
        assert_eq!(result_of(0x4281), Err(IoError::Nvme(0x281)));
        assert_eq!(result_of(-libc::EIO), Err(IoError::Os(libc::EIO)));
    }

    #[test]
    fn the_command_is_laid_out_as_the_kernel_s() {
        use std::mem::offset_of;
        assert_eq!((offset_of!(NvmeCommand, namespace), offset_of!(NvmeCommand, address)), (4, 24));
        assert_eq!((offset_of!(NvmeCommand, len), offset_of!(NvmeCommand, first_sector)), (36, 40));
        assert_eq!(offset_of!(NvmeCommand, sectors_less_one), 48);
    }
}
