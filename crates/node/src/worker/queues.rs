//! The worker's side of the drive queues: who waits for each I/O, its age, and what did not fit a queue.
//!
//! Invariant: closing a drive fails all of its I/O at once, but returns no buffer. That stays with the
//! device until the hardware is done with it.

use std::collections::VecDeque;
use std::sync::mpsc::Sender;

use slab::Slab;

use super::bulk_writes::{BulkWrites, SMALL_IO};
use super::progress::RequestIndex;
use nvmerail_device::{
    Command, Completion, DRIVE_DEPTH, Device, DeviceError, DriveId, DriveQueue, Io, IoError,
};
use nvmerail_proto::limits::narrow;
use nvmerail_proto::stats::Traffic;
use nvmerail_sys::host::wake::Watch;
use nvmerail_sys::memory::Buf;

/// The most completions that are taken from the device ahead of their turn.
const MOST_COLLECTED: usize = 8;

/// Who is waiting for an I/O.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    /// With the lane of the request's window.
    Request(RequestIndex, usize),
    /// With which of the two copies it writes.
    Journal(usize),
    Checkpoint(usize),
    Flush,
    Metadata,
    /// With its lane.
    Scrub(usize),
    Deallocate,
}

impl Tag {
    /// Whether it is rare for a request to wait for it, so that polling for it may pause.
    pub fn is_background(self) -> bool {
        matches!(self, Self::Metadata | Self::Scrub(_) | Self::Deallocate)
    }
}

pub struct Done {
    pub drive: DriveId,
    pub tag: Tag,
    pub size: usize,
    /// `None` for a flush, and for an I/O that its drive still holds.
    pub buf: Option<Buf>,
    pub result: Result<(), IoError>,
}

impl Done {
    fn load(&self) -> usize {
        if matches!(self.tag, Tag::Request(..)) { self.size } else { 0 }
    }
}

struct TrackedIo {
    drive: DriveId,
    /// `None` once its waiter has been answered.
    tag: Option<Tag>,
    size: usize,
    /// The tick at which the device took it.
    sent_at: Option<u64>,
    sent_ns: u64,
}

#[derive(Default)]
struct Queue {
    is_open: bool,
    has_volatile_cache: bool,
    /// Its drive's, in the shard.
    position: usize,
    /// Bounded by the arena, since every entry but a drive's one flush and one deallocation holds a buffer.
    backlog: VecDeque<Io>,
    bulk_writes: BulkWrites,
    load: Load,
}

/// What requests ask of one drive, in bytes.
#[derive(Clone, Copy, Default)]
pub struct Load {
    pub queued: usize,
    /// The part of that which is small I/O.
    pub small: usize,
    /// The part of it which has ended, but has not been reaped.
    pub collected: usize,
    /// Since nothing was last queued.
    pub completed: usize,
}

pub struct Queues {
    device: Box<dyn Device>,
    queues: Vec<Queue>,
    ios: Slab<TrackedIo>,
    /// How many of them are background work, or have been given up on.
    unawaited: usize,
    /// Those in the backlogs, and the bulk writes that are held back.
    backlogged: usize,
    /// Completions that have been collected, and answers that do not come from the device.
    answered: VecDeque<Done>,
    /// Each is dropped once its closed drive has given back every I/O.
    draining: Vec<(DriveId, Sender<()>)>,
    /// Counted rather than timed, so that a pause of the whole process makes no drive late.
    ticks: u64,
    /// The time of the worker's step.
    pub now_ns: u64,
}

impl Queues {
    /// The device has `drives` attached already. Each comes with its position.
    pub fn new(device: Box<dyn Device>, drives: impl Iterator<Item = (DriveId, usize)>) -> Self {
        let (queues, ios, answered, draining) = (Vec::new(), Slab::new(), VecDeque::new(), Vec::new());
        let mut all = Self {
            device,
            queues,
            ios,
            unawaited: 0,
            backlogged: 0,
            answered,
            draining,
            ticks: 0,
            now_ns: 0,
        };
        drives.for_each(|(drive, position)| all.open(drive, position));
        all
    }

    fn open(&mut self, drive: DriveId, position: usize) {
        self.queues.resize_with(self.queues.len().max(drive.0 + 1), Queue::default);
        let (has_volatile_cache, backlog) =
            (self.device.has_volatile_cache(drive), VecDeque::with_capacity(DRIVE_DEPTH));
        self.queues[drive.0] =
            Queue { is_open: true, has_volatile_cache, position, backlog, ..Queue::default() };
        let open = self.open_drives().count();
        self.ios.reserve(DRIVE_DEPTH * open);
        self.answered.reserve(open + MOST_COLLECTED);
    }

    pub fn attach(&mut self, id: DriveId, position: usize, queue: DriveQueue) -> Result<(), DeviceError> {
        self.device.attach(id, queue).map(|()| self.open(id, position))
    }

    #[inline(always)]
    pub fn submit(&mut self, drive: DriveId, tag: Tag, command: Command) {
        let io = Io { drive, tag: self.ios.vacant_key() as u64, command };
        let (size, queue) = (io.size(), &mut self.queues[drive.0]);
        if !queue.is_open {
            return self.answered.push_back(Done { drive, tag, size, buf: None, result: Err(IoError::Gone) });
        }
        if matches!(io.command, Command::Flush) && !queue.has_volatile_cache {
            return self.answered.push_back(Done { drive, tag, size, buf: None, result: Ok(()) });
        }
        let is_request = matches!(tag, Tag::Request(..));
        self.unawaited += usize::from(tag.is_background());
        queue.load.queued += if is_request { size } else { 0 };
        queue.load.small += if is_request && size <= SMALL_IO { size } else { 0 };
        let key = self.ios.insert(TrackedIo {
            drive,
            tag: Some(tag),
            size,
            sent_at: Some(self.ticks),
            sent_ns: self.now_ns,
        });
        if is_request && !queue.bulk_writes.admits(&io) {
            queue.bulk_writes.hold(io);
        } else {
            match if queue.backlog.is_empty() { self.device.submit(io) } else { Err(io) } {
                Ok(()) => return,
                Err(io) if is_request => queue.backlog.push_back(io),
                // Every writer waits for the journal, so it does not wait behind reads.
                Err(io) => queue.backlog.push_front(io),
            }
        }
        self.ios[key].sent_at = None;
        self.backlogged += 1;
    }

    pub fn ring(&mut self) {
        if self.backlogged > 0 {
            for Queue { backlog, bulk_writes, .. } in &mut self.queues {
                while let Some(io) = backlog.pop_front().or_else(|| bulk_writes.next()) {
                    let key = narrow(io.tag);
                    if let Err(io) = self.device.submit(io) {
                        backlog.push_front(io);
                        break;
                    }
                    (self.ios[key].sent_at, self.ios[key].sent_ns) = (Some(self.ticks), self.now_ns);
                    self.backlogged -= 1;
                }
            }
        }
        self.device.ring();
    }

    /// Takes note of the I/O that has ended, for `reap` to hand out. Returns whether there was any.
    pub fn collect(&mut self, traffic: &[Traffic]) -> bool {
        let before = self.answered.len();
        while self.answered.len() < MOST_COLLECTED
            && let Some(done) = self.next_completion(traffic)
        {
            self.queues[done.drive.0].load.collected += done.load();
            self.answered.push_back(done);
        }
        self.answered.len() > before
    }

    /// `traffic` has an entry for each position.
    #[inline(always)]
    pub fn reap(&mut self, traffic: &[Traffic]) -> Option<Done> {
        let (collected, done) = match self.answered.pop_front() {
            Some(done) => (done.load(), done),
            None => (0, self.next_completion(traffic)?),
        };
        let Queue { load, is_open, .. } = &mut self.queues[done.drive.0];
        // Closing a drive resets its load.
        if *is_open {
            (load.queued, load.collected) = (load.queued - done.load(), load.collected - collected);
            load.small -= if done.size <= SMALL_IO { done.load() } else { 0 };
            load.completed = if load.queued > 0 { load.completed + done.load() } else { 0 };
        }
        Some(done)
    }

    #[inline(always)]
    fn next_completion(&mut self, traffic: &[Traffic]) -> Option<Done> {
        loop {
            let Completion { io, result, retries } = self.device.reap()?;
            let TrackedIo { drive, tag, size, sent_ns, .. } = self.ios.remove(narrow(io.tag));
            self.unawaited -= usize::from(tag.is_none_or(Tag::is_background));
            let Some(tag) = tag else { continue };
            if matches!(tag, Tag::Request(..)) {
                self.queues[drive.0].bulk_writes.note_completed(&io);
            }
            if result.is_ok() {
                count(&io, retries, self.now_ns - sent_ns, &traffic[self.queues[drive.0].position]);
            }
            return Some(Done { drive, tag, size, buf: io.into_buf(), result });
        }
    }

    /// Counts a tick, and reports each open drive that is gone or has had an I/O for `limit` ticks.
    pub fn tick(&mut self, limit: u64, mut report: impl FnMut(DriveId, IoError)) {
        self.ticks += 1;
        self.note_drained();
        for (_, io) in &self.ios {
            if io.tag.is_some() && io.sent_at.is_some_and(|sent| self.ticks - sent > limit) {
                report(io.drive, IoError::TimedOut);
            }
        }
        for drive in self.open_drives() {
            self.device.fault(drive).into_iter().for_each(|fault| report(drive, fault));
        }
    }

    pub fn open_drives(&self) -> impl Iterator<Item = DriveId> {
        (0..self.queues.len()).filter(|&id| self.queues[id].is_open).map(DriveId)
    }

    /// Stops using a drive for good.
    pub fn close(&mut self, drive: DriveId) {
        let Queue { backlog, bulk_writes, .. } = std::mem::take(&mut self.queues[drive.0]);
        self.backlogged -= backlog.len() + bulk_writes.held();
        self.ios.retain(|_, io| {
            if let Some(tag) = io.tag.take_if(|_| io.drive == drive) {
                let size = io.size;
                self.answered.push_back(Done { drive, tag, size, buf: None, result: Err(IoError::Gone) });
            }
            io.drive != drive || io.sent_at.is_some()
        });
        self.unawaited = self.ios.iter().filter(|(_, io)| io.tag.is_none_or(Tag::is_background)).count();
        self.device.detach(drive);
    }

    /// Drops `waiter` once a closed drive has no more I/O of this worker's.
    pub fn await_drain(&mut self, drive: DriveId, waiter: Sender<()>) {
        self.draining.push((drive, waiter));
        self.note_drained();
    }

    fn note_drained(&mut self) {
        self.draining.retain(|(drive, _)| self.ios.iter().any(|(_, io)| io.drive == *drive));
    }

    /// The I/Os that have been asked for and have not been reaped.
    pub fn outstanding(&self) -> usize {
        self.ios.len()
    }

    /// Whether a request may be waiting for one of them.
    pub fn has_awaited(&self) -> bool {
        self.ios.len() > self.unawaited || !self.answered.is_empty()
    }

    pub fn can_deallocate(&self, drive: DriveId) -> bool {
        self.device.can_deallocate(drive)
    }

    pub fn load(&self, drive: DriveId) -> Load {
        self.queues[drive.0].load
    }

    pub fn has_bulk_writes(&self, drive: DriveId) -> bool {
        !self.queues[drive.0].bulk_writes.is_idle()
    }

    /// Those of each open drive, with its position.
    pub fn bulk_writes(&mut self) -> impl Iterator<Item = (usize, &mut BulkWrites)> {
        self.queues
            .iter_mut()
            .filter(|queue| queue.is_open)
            .map(|queue| (queue.position, &mut queue.bulk_writes))
    }

    pub fn least_load(&self) -> usize {
        self.open_drives().map(|drive| self.load(drive).queued).min().unwrap_or(0)
    }

    pub fn awaits_a_kernel_thread(&self) -> bool {
        self.device.awaits_a_kernel_thread()
    }

    pub fn watch<'a>(&'a self, watch: &mut Watch<'a>) -> bool {
        self.answered.is_empty() && self.device.watch(watch)
    }
}

#[inline(always)]
fn count(io: &Io, retries: u32, took_ns: u64, traffic: &Traffic) {
    if retries > 0 {
        traffic.retries.add(retries.into());
    }
    let (operations, bytes, latency) = match io.command {
        Command::Read(..) => (&traffic.reads, &traffic.read_bytes, &traffic.read_latency),
        Command::Write(..) => (&traffic.writes, &traffic.written_bytes, &traffic.write_latency),
        Command::Flush => return traffic.flush_latency.observe(took_ns),
        _ => return,
    };
    operations.add(1);
    bytes.add(io.size() as u64);
    latency.observe(took_ns);
}
