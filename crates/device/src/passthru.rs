//! The `passthru` backend: NVMe commands through io_uring, on a namespace's character device.
//!
//! No block layer splits a command, retries it or checks its range. So an operation is cut here into
//! pieces that the drive and the driver take, which all go out at once.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use io_uring::types::{Fd, Fixed};
use io_uring::{cqueue, opcode, squeue};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use crate::in_flight::InFlight;
use crate::nvme_command::{NvmeCommand, may_retry, result_of};
use crate::ring::{Mode, NO_FILE, Ring};
use crate::{
    Command, Completion, DRIVE_DEPTH, Device, DeviceError, DriveId, DriveQueue, Io, OpenDrive, UringConfig,
    blocking, polling,
};
use nvmerail_proto::config::Switch;
use nvmerail_proto::limits::{MAX_OPEN_DRIVES, PAGE, narrow};
use nvmerail_sys::host::kernel_is_at_least;
use nvmerail_sys::host::nvme::GenericDevice;
use nvmerail_sys::host::wake::Watch;
use nvmerail_sys::memory::Arena;

const NVME_URING_CMD_IO: u32 = 0xc048_4e80;
const FLUSH: u8 = 0;
const WRITE: u8 = 1;
const READ: u8 = 2;
const FORCE_UNIT_ACCESS: u32 = 1 << 30;
const MAX_RETRIES: u16 = 512;
/// The driver's answer, without sending the command, while the controller is being reset.
const HOST_PATH_ERROR: i32 = 0x370;
const RESET_PAUSE: Duration = Duration::from_millis(100);
/// The completions to allow for with each operation. The kernel holds any more back.
const USUAL_PIECES: usize = 4;
const _: () = assert!(MAX_OPEN_DRIVES * DRIVE_DEPTH <= 1 << 16, "a piece has 16 bits for its operation");

/// What is to be done about a piece's result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Remedy {
    None,
    Repeat,
    AwaitReset,
}

/// One NVMe command. All of it travels in the ring's `user_data`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Piece {
    operation: u16,
    index: u16,
    retries: u16,
    status_retries: u8,
    /// 1 once a reset has cancelled it or held it back.
    has_met_a_reset: u8,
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
            _ if may_retry(outcome, self.status_retries) => {
                self.status_retries += 1;
                Remedy::Repeat
            }
            _ => Remedy::None,
        };
        if remedy != Remedy::None {
            self.retries += 1;
            self.has_met_a_reset |= u8::from(outcome == HOST_PATH_ERROR || -outcome == libc::EINTR);
        }
        remedy
    }

    /// Without those for a full queue in the host.
    fn retries_of_the_drive(self) -> u8 {
        self.status_retries + self.has_met_a_reset
    }
}

pub struct PassthruDevice {
    ring: Ring<squeue::Entry128, cqueue::Entry32>,
    in_flight: InFlight,
    /// The most bytes in one command, for each slot.
    piece_lens: Vec<usize>,
    unsent: VecDeque<Piece>,
    /// Each with the time at which it is sent again.
    paused: VecDeque<(Instant, Piece)>,
    has_queued: bool,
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
        // Before that, a command that another thread completes overwrites the pointer that this one polls.
        if config.iopoll == Switch::On && !kernel_is_at_least(6, 8) {
            return Err(DeviceError::PolledCommands);
        }
        // The kernel frees a command that a reset has ended, and may then poll it once more and crash.
        let iopoll = if config.iopoll == Switch::On { Switch::On } else { Switch::Off };
        if config.iopoll == Switch::Auto
            && kernel_is_at_least(6, 8)
            && drives.iter().all(|(_, drive)| drive.kernel().has_poll_queues)
        {
            let risk = "a controller reset can then crash the kernel";
            notes.push(format!("passthru takes interrupts; `uring.iopoll = true` polls, but {risk}"));
        }
        let mut device = polling::choose(drives, arena, iopoll, notes, open)?;
        device.ring.register(config, notes)?;
        // Older kernels register the buffers, and then refuse each command.
        if let Some(first) = drives.first().filter(|_| device.ring.fixed_buffers)
            && polling::try_a_record(&mut device, first, arena).is_err()
        {
            if config.fixed_buffers == Switch::On {
                return Err(DeviceError::FixedCommands);
            }
            notes.push("fell back to plain buffers, which pin pages for every I/O: this kernel refuses NVMe commands on fixed ones; use Linux 6.12 or later".to_owned());
            device.ring.fixed_buffers = false;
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
            ring: Ring::new(USUAL_PIECES * depth, 2 * MAX_OPEN_DRIVES, mode, arena).map_err(refused)?,
            in_flight: InFlight::new(depth),
            piece_lens: vec![PAGE; MAX_OPEN_DRIVES],
            unsent: VecDeque::with_capacity(USUAL_PIECES * depth),
            paused: VecDeque::new(),
            has_queued: false,
        };
        drives.iter().try_for_each(|(id, drive)| device.attach(*id, drive.open_queue()?))?;
        Ok(device)
    }

    pub fn is_polled(&self) -> bool {
        self.ring.mode.iopoll
    }

    fn entry(&self, piece: Piece) -> squeue::Entry128 {
        let io = &self.in_flight.operations[usize::from(piece.operation)].io;
        let drive = self.in_flight.drive(io.drive);
        let (file, GenericDevice { namespace, sector, .. }) = drive.command_path();
        let mut command = NvmeCommand { opcode: FLUSH, namespace: *namespace, ..NvmeCommand::default() };
        let (slot, mut buffer) = (self.in_flight.slot(io.drive), None);
        if let Command::Read(at, slice) | Command::Write(at, slice) = &io.command {
            let piece_len = self.piece_lens[slot];
            let skipped = usize::from(piece.index) * piece_len;
            let len = (slice.size() - skipped).min(piece_len);
            let first = (at.byte_offset() + skipped as u64) / *sector as u64;
            command.opcode = if matches!(io.command, Command::Read(..)) { READ } else { WRITE };
            (command.address, command.len) = ((slice.address().addr() + skipped) as u64, narrow(len));
            let (low, high) = (narrow(first & u64::from(u32::MAX)), narrow(first >> 32));
            let flags = if command.opcode == WRITE && drive.needs_fua { FORCE_UNIT_ACCESS } else { 0 };
            command.words_10_to_15 = [low, high, flags | narrow::<u32, _>(len / sector - 1), 0, 0, 0];
            buffer = self.ring.fixed_buffer_of(slice);
        }
        let entry = match self.ring.mode.fixed_files {
            true => opcode::UringCmd80::new(Fixed(narrow(slot)), NVME_URING_CMD_IO),
            false => opcode::UringCmd80::new(Fd(file.as_raw_fd()), NVME_URING_CMD_IO),
        };
        let mut padded = [0; 80];
        padded[..size_of::<NvmeCommand>()].copy_from_slice(command.as_bytes());
        entry.cmd(padded).buf_index(buffer).build().user_data(transmute!(piece))
    }

    fn queue_unsent(&mut self) {
        while let Some(&piece) = self.unsent.front() {
            let entry = self.entry(piece);
            // SAFETY: the buffer stays in `in_flight`, untouched, until all its pieces have completed.
            if !unsafe { self.ring.push(&entry) } {
                return;
            }
            self.unsent.pop_front();
        }
        // Rewinds the ring, so that a shallow queue keeps to the same few cache lines.
        self.unsent.clear();
    }

    /// Unlocks a detached drive once no command can land on it any more.
    fn unlock_if_closed(&self, id: DriveId) {
        if self.in_flight.is_closed(id) {
            let _ = self.ring.set_file(MAX_OPEN_DRIVES + self.in_flight.slot(id), NO_FILE);
        }
    }
}

impl Device for PassthruDevice {
    fn attach(&mut self, id: DriveId, queue: DriveQueue) -> Result<(), DeviceError> {
        let (drive, slot) = (queue.into_kernel(), self.in_flight.free_slot()?);
        let (file, generic) = drive.command_path();
        self.ring.set_file(slot, file.as_raw_fd()).map_err(DeviceError::Ring)?;
        // The lock is on the block device. In the ring's table it outlives even a killed process,
        // until the last command has completed.
        self.ring.set_file(MAX_OPEN_DRIVES + slot, drive.file.as_raw_fd()).map_err(DeviceError::Ring)?;
        self.piece_lens[slot] = generic.limits.longest(self.ring.arena.region().is_hugetlb());
        self.in_flight.attach(id, drive, slot);
        Ok(())
    }

    fn detach(&mut self, id: DriveId) {
        let _ = self.ring.set_file(self.in_flight.slot(id), NO_FILE);
        self.in_flight.detach(id);
        self.unlock_if_closed(id);
    }

    fn has_volatile_cache(&self, id: DriveId) -> bool {
        self.in_flight.drive(id).has_volatile_cache
    }

    fn submit(&mut self, io: Io) -> Result<(), Io> {
        let pieces = io.size().div_ceil(self.piece_lens[self.in_flight.slot(io.drive)]).max(1);
        let key = self.in_flight.admit(io)?;
        self.in_flight.operations[key].pieces_left = pieces;
        let piece = |index| Piece { operation: narrow(key), index, ..Piece::default() };
        self.unsent.extend((0..narrow(pieces)).map(piece));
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
            let key = usize::from(piece.operation);
            match piece.remedy(outcome, self.in_flight.operations[key].io.size() == 0) {
                Remedy::AwaitReset => self.paused.push_back((Instant::now() + RESET_PAUSE, piece)),
                Remedy::Repeat => self.unsent.push_back(piece),
                Remedy::None => {
                    self.in_flight.operations[key].retries += u32::from(piece.retries_of_the_drive());
                    let Some(completion) = self.in_flight.end_piece(key, result_of(outcome)) else {
                        continue;
                    };
                    self.unlock_if_closed(completion.io.drive);
                    return Some(completion);
                }
            }
            self.has_queued = true;
        }
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) -> bool {
        if !self.is_polled() {
            watch.readable(self.ring.fd());
        }
        let must_poll = self.is_polled() && self.in_flight.awaited().next().is_some();
        !self.has_queued && !must_poll
    }

    fn describe(&self) -> String {
        let buffers = if self.ring.fixed_buffers { "fixed" } else { "plain" };
        format!("NVMe commands on {buffers} buffers{}", self.ring.mode.describe())
    }
}

impl Drop for PassthruDevice {
    fn drop(&mut self) {
        blocking::drain(self, |device| device.in_flight.operations.is_empty());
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
        assert_eq!(piece.retries_of_the_drive(), 6);
    }
}
