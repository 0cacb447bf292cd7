//! One drive through plain blocking calls, for the work before a node serves: format and recovery.

use std::time::{Duration, Instant};

use crate::admin::Geometry;
use crate::{
    Access, Command, Completion, DRAIN_LIMIT, Device, DriveId, Io, IoError, Lease, OpenDrive, PageCount,
    PageNo,
};
use nvmerail_proto::limits::CHUNK;
use nvmerail_sys::host::wake::Watch;
use nvmerail_sys::memory::{Arena, Buf, Slice};

/// Lengths are whole pages.
pub trait Disk {
    fn pages(&self) -> PageCount;
    fn read(&mut self, at: PageNo, into: &mut [u8]) -> Result<(), IoError>;
    fn write(&mut self, at: PageNo, from: &[u8]) -> Result<(), IoError>;
    fn flush(&mut self) -> Result<(), IoError>;

    /// See [`Geometry::write_unit`]. It is a page for a drive that does not say.
    fn write_unit(&self) -> PageCount {
        PageCount(1)
    }

    /// Only a drive that is reserved against other nodes has one.
    fn lease(&self) -> Option<Lease> {
        None
    }

    /// Whether other nodes can reach it, and it cannot be reserved against them.
    fn needs_an_owner_page(&self) -> bool {
        false
    }

    /// If it needs an owner page, waits until no other node rewrites the one at `_at`. With [`Access::Write`] it then keeps
    /// rewriting that itself, until the drive is closed. `false` if another node has the drive.
    fn claim(&mut self, _at: PageNo, _access: Access) -> Result<bool, IoError> {
        Ok(true)
    }
}

/// Waits for the next completion.
pub fn next(device: &mut dyn Device, deadline: Instant) -> Option<Completion> {
    loop {
        device.ring();
        if let Some(completion) = device.reap() {
            return Some(completion);
        }
        let left = deadline.checked_duration_since(Instant::now())?;
        let mut watch = Watch::default();
        if device.watch(&mut watch) { watch.sleep(left) } else { std::thread::yield_now() }
    }
}

/// Waits a while for what a device that is being dropped still has, since closing its queue
/// cancels nothing that a drive has started.
pub fn drain<D: Device>(device: &mut D, is_idle: impl Fn(&D) -> bool) {
    let deadline = Instant::now() + DRAIN_LIMIT;
    while !is_idle(device) && next(device, deadline).is_some() {}
}

/// Runs one operation on a device that has no other.
pub fn complete(device: &mut dyn Device, io: Io, limit: Duration) -> Option<Completion> {
    match device.submit(io) {
        Ok(()) => next(device, Instant::now() + limit),
        Err(io) => Some(Completion::first_try(io, Err(IoError::Os(libc::EBUSY)))),
    }
}

/// The only drive of a device, as a [`Disk`].
pub struct Blocking {
    device: Box<dyn Device>,
    arena: Arena,
    drive: OpenDrive,
    limit: Duration,
    timed_out: bool,
    is_cancelled: Option<Box<dyn Fn() -> bool>>,
}

impl Blocking {
    pub fn new(device: Box<dyn Device>, arena: Arena, drive: OpenDrive, limit: Duration) -> Self {
        Self { device, arena, drive, limit, timed_out: false, is_cancelled: None }
    }

    /// From when `is_cancelled` says so, every call times out at once.
    pub fn until(self, is_cancelled: impl Fn() -> bool + 'static) -> Self {
        Self { is_cancelled: Some(Box::new(is_cancelled)), ..self }
    }

    fn slice(&self, len: usize) -> Result<Slice, IoError> {
        // Only an operation that never completed can be holding the arena.
        Ok(self.arena.take(len).ok_or(IoError::TimedOut)?.slice(0..len))
    }

    fn run(&mut self, command: Command) -> Result<Option<Buf>, IoError> {
        let io = Io { drive: DriveId(0), tag: 0, command };
        self.timed_out |= self.is_cancelled.as_ref().is_some_and(|is_cancelled| is_cancelled());
        let done = if self.timed_out { None } else { complete(&mut *self.device, io, self.limit) };
        self.timed_out = done.is_none();
        let done = done.ok_or(IoError::TimedOut)?;
        done.result.map(|()| done.io.into_buf())
    }
}

impl Disk for Blocking {
    fn pages(&self) -> PageCount {
        self.drive.pages()
    }

    fn write_unit(&self) -> PageCount {
        let geometry = self.drive.admin().ok().and_then(|admin| Geometry::read(&*admin).ok());
        geometry.unwrap_or_default().write_unit()
    }

    fn lease(&self) -> Option<Lease> {
        self.drive.lease()
    }

    fn needs_an_owner_page(&self) -> bool {
        self.drive.needs_an_owner_page()
    }

    fn claim(&mut self, at: PageNo, access: Access) -> Result<bool, IoError> {
        self.drive.claim(at, access)
    }

    fn read(&mut self, at: PageNo, into: &mut [u8]) -> Result<(), IoError> {
        for (index, part) in into.chunks_mut(CHUNK).enumerate() {
            let mut slice = self.slice(part.len())?;
            // A read that reports success and moves nothing must not return the previous read's bytes.
            slice.bytes_mut().fill(0);
            let command = Command::Read(at + PageCount::holding(index * CHUNK), slice);
            part.copy_from_slice(&self.run(command)?.expect("a read returns its buffer"));
        }
        Ok(())
    }

    fn write(&mut self, at: PageNo, from: &[u8]) -> Result<(), IoError> {
        for (index, part) in from.chunks(CHUNK).enumerate() {
            let mut slice = self.slice(part.len())?;
            slice.bytes_mut().copy_from_slice(part);
            self.run(Command::Write(at + PageCount::holding(index * CHUNK), slice))?;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<(), IoError> {
        self.run(Command::Flush).map(drop)
    }
}
