//! A small queue pair of its own for a fabric drive's reservation commands, or for its owner page.

use std::time::{Duration, Instant};

use super::controller::SpdkDrive;
use super::queue::Connected;
use super::shim::{Api, READ, RawCompletion, RawQueue, WRITE};
use crate::nvme_command::result_of;
use crate::owner_page::{OwnerPage, PageIo};
use crate::reservation::{ReservationCommand, Reservations};
use crate::{DeviceError, IoError, PageNo};
use nvmerail_proto::limits::{PAGE, narrow};

pub struct ReservationQueue {
    /// `None` once a command has got no answer.
    queue: Option<Connected>,
    sector_bytes: usize,
}

impl Reservations for ReservationQueue {
    fn send(&mut self, command: ReservationCommand, data: &mut [u8]) -> Result<(), IoError> {
        let ReservationCommand { opcode, word_10, word_11 } = command;
        let (address, len) = (data.as_mut_ptr().cast(), narrow(data.len()));
        // SAFETY: `run` lends an empty queue, and returns only once nothing can touch `data`.
        self.run(|api, queue| unsafe { (api.submit_raw)(queue, 0, opcode, word_10, word_11, address, len) })
    }
}

impl PageIo for ReservationQueue {
    fn read(&mut self, at: PageNo, into: &mut OwnerPage) -> Result<(), IoError> {
        self.transfer(READ, at, into)
    }

    fn write(&mut self, at: PageNo, from: &mut OwnerPage) -> Result<(), IoError> {
        self.transfer(WRITE, at, from)
    }
}

impl ReservationQueue {
    pub(super) fn open(drive: &SpdkDrive) -> Result<Self, DeviceError> {
        Ok(Self { queue: Some(Connected::open(drive, 1)?), sector_bytes: drive.sector_bytes })
    }

    fn transfer(&mut self, command: u32, at: PageNo, page: &mut OwnerPage) -> Result<(), IoError> {
        let (sector, sectors) =
            (at.byte_offset() / self.sector_bytes as u64, narrow(PAGE / self.sector_bytes));
        let address = std::ptr::from_mut(page).cast();
        // SAFETY: as in `send`. Those sectors are as long as the page, which a fabric does not need mapped.
        self.run(|api, queue| unsafe { (api.submit)(queue, 0, command, address, sector, sectors) })
    }

    /// Over TCP only a poll touches a command's data, and before this returns, either the command has completed
    /// or the queue has been closed.
    fn run(&mut self, submit: impl FnOnce(&Api, *mut RawQueue) -> i32) -> Result<(), IoError> {
        let Connected { raw, controller } = self.queue.as_ref().ok_or(IoError::Gone)?;
        let (api, queue, deadline) = (controller.api, raw.as_ptr(), Instant::now() + controller.timeout);
        let mut outcome = submit(api, queue);
        let mut completion = RawCompletion::default();
        while outcome == 0 && Instant::now() < deadline && !controller.is_lost() {
            // SAFETY: the queue is open and ours, and its depth is 1.
            outcome = unsafe { (api.poll)(queue, &raw mut completion) };
            if outcome == 1 {
                return result_of(narrow(completion.status));
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        // A reservation that can no longer be renewed would be taken for a dead node's.
        controller.fence();
        self.queue = None;
        Err(IoError::Gone)
    }
}
