//! The two ways to a simulated drive: a worker's queues, and the blocking calls of recovery.

use std::cell::{RefCell, RefMut};
use std::rc::Rc;

use super::medium::{Medium, Presence, RunLog};
use nvmerail_device::{
    Access, Command, Completion, Device, DeviceError, Disk, DriveId, DriveQueue, Io, IoError, PageCount,
    PageNo,
};
use nvmerail_proto::limits::{PAGE, narrow};
use nvmerail_store::{Disks, Outcomes, Refused, Resources, StoreError};
use nvmerail_sys::host::wake::Watch;

pub type Media = Rc<Vec<RefCell<Medium>>>;

/// The ids of one drive's mounts lie as far apart as there are drives.
pub fn medium_of(media: &Media, id: DriveId) -> &RefCell<Medium> {
    &media[id.0 % media.len()]
}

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
        let most = if self.random.u8(..24) == 0 { self.tail } else { self.tail.min(6) };
        self.record.step.get() + self.random.u64(..=most)
    }
}

impl Device for SimulatedDevice {
    fn attach(&mut self, _: DriveId, _: DriveQueue) -> Result<(), DeviceError> {
        Ok(())
    }

    fn detach(&mut self, _: DriveId) {}

    fn can_deallocate(&self, _: DriveId) -> bool {
        true
    }

    fn has_volatile_cache(&self, id: DriveId) -> bool {
        medium_of(&self.media, id).borrow().has_volatile_cache
    }

    fn submit(&mut self, io: Io) -> Result<(), Io> {
        assert!(
            self.has_volatile_cache(io.drive) || !matches!(io.command, Command::Flush),
            "a needless flush"
        );
        if self.pending.iter().filter(|other| other.io.drive == io.drive).count() == self.depth {
            self.record.count("full queues");
            return Err(io);
        }
        let (due, covered) = (self.later(), medium_of(&self.media, io.drive).borrow().completed_writes());
        self.pending.push(Pending { io, covered, due, result: None });
        Ok(())
    }

    fn ring(&mut self) {}

    fn reap(&mut self) -> Option<Completion> {
        loop {
            let is_due = |pending: &Pending| {
                pending.due <= self.record.step.get()
                    && medium_of(&self.media, pending.io.drive).borrow().presence != Presence::Frozen
            };
            let mut pending = self.pending.swap_remove(self.pending.iter().position(is_due)?);
            if let Some(result) = pending.result {
                return Some(Completion::first_try(pending.io, result));
            }
            let due = self.later();
            let mut medium = medium_of(&self.media, pending.io.drive).borrow_mut();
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
                (&io.command, result, medium_of(&self.media, io.drive).try_borrow_mut())
            {
                medium.tear(narrow(at.byte_offset()), slice.bytes());
            }
        }
    }
}

/// Recovery, which a crash ends after `ios_until_crash` more calls.
pub struct SimulatedDisks {
    pub media: Media,
    pub random: fastrand::Rng,
    pub ios_until_crash: usize,
}

pub struct SimulatedDisk {
    pub media: Media,
    pub id: DriveId,
    pub ios_until_crash: usize,
}

impl SimulatedDisk {
    fn medium(&self) -> RefMut<'_, Medium> {
        medium_of(&self.media, self.id).borrow_mut()
    }

    fn count_io(&mut self) -> Result<(), IoError> {
        self.ios_until_crash = self.ios_until_crash.saturating_sub(1);
        if self.ios_until_crash == 0 { Err(IoError::TimedOut) } else { Ok(()) }
    }
}

impl Disk for SimulatedDisk {
    fn pages(&self) -> PageCount {
        self.medium().layout.total_pages
    }

    fn read(&mut self, at: PageNo, into: &mut [u8]) -> Result<(), IoError> {
        self.count_io()?;
        // As the real one does.
        into.fill(0);
        self.medium().read(at, into)
    }

    fn write(&mut self, at: PageNo, from: &[u8]) -> Result<(), IoError> {
        self.count_io().and_then(|()| self.medium().write(at, from))
    }

    fn flush(&mut self) -> Result<(), IoError> {
        self.count_io().and_then(|()| {
            let mut medium = self.medium();
            let covered = medium.completed_writes();
            medium.flush(covered)
        })
    }

    fn needs_an_owner_page(&self) -> bool {
        self.medium().needs_an_owner_page
    }

    /// The write would damage any value that shared the page.
    fn claim(&mut self, at: PageNo, _: Access) -> Result<bool, IoError> {
        self.count_io()?;
        // A drive that fails it is only left out of the mount.
        let _ = self.medium().write(at, &[0xff; PAGE]);
        Ok(true)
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
            let mut disk =
                SimulatedDisk { media: Rc::clone(&self.media), id, ios_until_crash: self.ios_until_crash };
            let outcome = work(&mut disk, input);
            self.ios_until_crash = disk.ios_until_crash;
            (id, outcome)
        };
        Ok(inputs.into_iter().map(run).collect())
    }

    fn resources(&mut self) -> Resources {
        // From a pass for each entry to one for all.
        Resources { threads: 4, spare_bytes: 1 << self.random.u32(..20) }
    }

    fn random(&mut self) -> u64 {
        self.random.u64(..)
    }
}
