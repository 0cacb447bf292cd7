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

pub const READ_AHEAD: usize = CHUNK / 2;

/// Lengths are whole pages.
pub trait Disk {
    fn pages(&self) -> PageCount;
    fn read(&mut self, at: PageNo, into: &mut [u8]) -> Result<(), IoError>;
    fn write(&mut self, at: PageNo, from: &[u8]) -> Result<(), IoError>;
    fn flush(&mut self) -> Result<(), IoError>;

    /// May start a read that is about to be asked for. It has room for two of up to [`READ_AHEAD`] bytes.
    fn read_ahead(&mut self, _at: PageNo, _len: usize) {}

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
    /// The reads ahead that are at the drive, and those that are done. Any other operation discards them.
    reading_ahead: usize,
    read_ahead: Vec<Completion>,
}

impl Blocking {
    pub fn new(device: Box<dyn Device>, arena: Arena, drive: OpenDrive, limit: Duration) -> Self {
        Self {
            device,
            arena,
            drive,
            limit,
            timed_out: false,
            is_cancelled: None,
            reading_ahead: 0,
            read_ahead: Vec::new(),
        }
    }

    /// From when `is_cancelled` says so, every call times out at once.
    pub fn until(self, is_cancelled: impl Fn() -> bool + 'static) -> Self {
        Self { is_cancelled: Some(Box::new(is_cancelled)), ..self }
    }

    fn slice(&self, len: usize) -> Result<Slice, IoError> {
        // Only an operation that never completed can be holding the arena.
        Ok(self.arena.take(len).ok_or(IoError::TimedOut)?.slice(0..len))
    }

    fn read_command(&self, at: PageNo, len: usize) -> Result<Command, IoError> {
        let mut slice = self.slice(len)?;
        // A read that reports success and moves nothing must not return the previous read's bytes.
        slice.bytes_mut().fill(0);
        Ok(Command::Read(at, slice))
    }

    fn wait(
        &mut self,
        wait: impl FnOnce(&mut dyn Device, Duration) -> Option<Completion>,
    ) -> Result<Completion, IoError> {
        self.timed_out |= self.is_cancelled.as_ref().is_some_and(|is_cancelled| is_cancelled());
        let done = if self.timed_out { None } else { wait(&mut *self.device, self.limit) };
        self.timed_out = done.is_none();
        done.ok_or(IoError::TimedOut)
    }

    fn await_reads_ahead(&mut self) -> Result<(), IoError> {
        while self.reading_ahead > 0 {
            let done = self.wait(|device, limit| next(device, Instant::now() + limit))?;
            self.read_ahead.push(done);
            self.reading_ahead -= 1;
        }
        Ok(())
    }

    fn run(
        &mut self,
        command: impl FnOnce(&Self) -> Result<Command, IoError>,
    ) -> Result<Completion, IoError> {
        self.await_reads_ahead()?;
        self.read_ahead.clear();
        let io = Io { drive: DriveId(0), tag: 0, command: command(self)? };
        self.wait(|device, limit| complete(device, io, limit))
    }

    fn read_chunk(&mut self, at: PageNo, len: usize) -> Result<Buf, IoError> {
        self.await_reads_ahead()?;
        let is_it = |done: &Completion| matches!(&done.io.command, Command::Read(from, slice) if (*from, slice.size()) == (at, len));
        let done = match self.read_ahead.iter().position(is_it) {
            Some(place) => self.read_ahead.swap_remove(place),
            None => self.run(|disk| disk.read_command(at, len))?,
        };
        done.result.map(|()| done.io.into_buf().expect("a read returns its buffer"))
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
            part.copy_from_slice(&self.read_chunk(at + PageCount::holding(index * CHUNK), part.len())?);
        }
        Ok(())
    }

    fn read_ahead(&mut self, at: PageNo, len: usize) {
        if !self.timed_out
            && let Ok(command) = self.read_command(at, len)
            && self.device.submit(Io { drive: DriveId(0), tag: 0, command }).is_ok()
        {
            self.device.ring();
            self.reading_ahead += 1;
        }
    }

    fn write(&mut self, at: PageNo, from: &[u8]) -> Result<(), IoError> {
        for (index, part) in from.chunks(CHUNK).enumerate() {
            let command = |disk: &Self| {
                let mut slice = disk.slice(part.len())?;
                slice.bytes_mut().copy_from_slice(part);
                Ok(Command::Write(at + PageCount::holding(index * CHUNK), slice))
            };
            self.run(command)?.result?;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<(), IoError> {
        self.run(|_| Ok(Command::Flush))?.result
    }
}
