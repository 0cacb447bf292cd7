//! The two ways to a simulated drive: a worker's queues, and the blocking calls of recovery.

use std::cell::RefCell;
use std::rc::Rc;

use super::medium::{Medium, Presence, RunLog};
use nvmerail_device::{
    Command, Completion, Device, DeviceError, Disk, DriveId, Io, IoError, OpenDrive, PageCount, PageNo,
};
use nvmerail_proto::limits::narrow;
use nvmerail_store::{Disks, Outcomes, Refused, StoreError};
use nvmerail_sys::host::wake::Watch;

pub type Media = Rc<Vec<RefCell<Medium>>>;

pub struct Pending {
    io: Io,
    /// For a flush, the writes that it covers.
    covered: u64,
    /// The step at which it acts or, once it has, at which it completes.
    due: u64,
    result: Option<Result<(), IoError>>,
}

pub struct SimulatedDevice {
    pub media: Media,
    pub record: Rc<RunLog>,
    pub random: fastrand::Rng,
    /// Of each drive's queue.
    pub depth: usize,
    /// The steps that the slowest operations take.
    pub tail: u64,
    pub pending: Vec<Pending>,
}

impl SimulatedDevice {
    fn later(&mut self) -> u64 {
        let most = if self.random.u8(..24) == 0 { self.tail } else { 6 };
        self.record.step.get() + self.random.u64(..=most)
    }
}

impl Device for SimulatedDevice {
    fn attach(&mut self, _: DriveId, _: &OpenDrive) -> Result<(), DeviceError> {
        unreachable!("a simulated node keeps its drives")
    }

    fn detach(&mut self, _: DriveId) {}

    fn can_deallocate(&self, _: DriveId) -> bool {
        true
    }

    fn submit(&mut self, io: Io) -> Result<(), Io> {
        if self.pending.iter().filter(|other| other.io.drive == io.drive).count() == self.depth {
            self.record.count("full queues");
            return Err(io);
        }
        let (due, covered) = (self.later(), self.media[io.drive.0].borrow().completed_writes());
        self.pending.push(Pending { io, covered, due, result: None });
        Ok(())
    }

    fn ring(&mut self) {}

    fn reap(&mut self) -> Option<Completion> {
        loop {
            let is_due = |pending: &Pending| {
                pending.due <= self.record.step.get()
                    && self.media[pending.io.drive.0].borrow().presence != Presence::Frozen
            };
            let mut pending = self.pending.swap_remove(self.pending.iter().position(is_due)?);
            if let Some(result) = pending.result {
                return Some(Completion { io: pending.io, result });
            }
            let due = self.later();
            let mut medium = self.media[pending.io.drive.0].borrow_mut();
            let result = Some(match &mut pending.io.command {
                Command::Read(at, slice) => medium.read(*at, slice.bytes_mut()),
                Command::Write(at, slice) => medium.write(*at, slice.bytes()),
                Command::Flush => medium.flush(pending.covered),
                Command::Deallocate(at, pages) => medium.deallocate(*at, *pages),
            });
            self.pending.push(Pending { due, result, ..pending });
        }
    }

    fn watch<'a>(&'a self, _: &mut Watch<'a>) -> bool {
        false
    }

    fn describe(&self) -> String {
        "simulated".to_owned()
    }
}

/// A crash: the writes that had not acted yet do so in part.
impl Drop for SimulatedDevice {
    fn drop(&mut self) {
        for Pending { io, result, .. } in self.pending.drain(..) {
            // A panic of the run may have left the medium borrowed.
            if let (Command::Write(at, slice), None, Ok(mut medium)) =
                (&io.command, result, self.media[io.drive.0].try_borrow_mut())
            {
                medium.tear(narrow(at.byte_offset()), slice.bytes());
            }
        }
    }
}

/// Recovery, which a crash ends after `ios_until_crash` more calls.
pub struct SimulatedDisks {
    pub media: Media,
    pub ios_until_crash: usize,
}

pub struct SimulatedDisk<'a> {
    medium: &'a mut Medium,
    ios_until_crash: &'a mut usize,
}

impl SimulatedDisk<'_> {
    fn count_io(&mut self) -> Result<(), IoError> {
        *self.ios_until_crash = self.ios_until_crash.saturating_sub(1);
        if *self.ios_until_crash == 0 { Err(IoError::TimedOut) } else { Ok(()) }
    }
}

impl Disk for SimulatedDisk<'_> {
    fn pages(&self) -> PageCount {
        self.medium.layout.total_pages
    }

    fn read(&mut self, at: PageNo, into: &mut [u8]) -> Result<(), IoError> {
        self.count_io()?;
        // As the real one does.
        into.fill(0);
        self.medium.read(at, into)
    }

    fn write(&mut self, at: PageNo, from: &[u8]) -> Result<(), IoError> {
        self.count_io().and_then(|()| self.medium.write(at, from))
    }

    fn flush(&mut self) -> Result<(), IoError> {
        self.count_io().and_then(|()| self.medium.flush(self.medium.completed_writes()))
    }
}

impl Disks for SimulatedDisks {
    type Error = Refused;

    fn on_each<I: Send, O: Send>(
        &mut self,
        inputs: Vec<(DriveId, I)>,
        work: impl Fn(&mut dyn Disk, I) -> Result<O, StoreError> + Sync,
    ) -> Result<Outcomes<O>, Refused> {
        let run = |(id, input): (DriveId, I)| {
            let medium = &mut *self.media[id.0].borrow_mut();
            (id, work(&mut SimulatedDisk { medium, ios_until_crash: &mut self.ios_until_crash }, input))
        };
        Ok(inputs.into_iter().map(run).collect())
    }
}
