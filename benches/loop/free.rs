//! A drive and a transport that cost as little as they can.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use nvmerail_device::{Command, Completion, Device, DeviceError, DriveId, DriveQueue, Io};
use nvmerail_node::IoOverrides;
use nvmerail_proto::config::ShardAssignment;
use nvmerail_proto::wire::{Op, Remote, Reply, Request, RequestId, Status};
use nvmerail_server::{ClientId, ConnectionId, Fetch, Sink, Transport};
use nvmerail_sys::host::wake::{Waker, Watch};
use nvmerail_sys::memory::Slice;

use crate::{DEPTH, KEYS, MARK, VALUE, key};

const PAGE: usize = 4096;
/// A value. The loop reads nothing of its page beyond.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Record([u8; VALUE]);

#[derive(Clone)]
pub struct Free {
    /// The start of each page of the drive file, close together.
    records: Arc<Vec<Record>>,
    /// The GETs that have been answered in full.
    pub answered: Arc<AtomicU64>,
}

impl Free {
    pub fn new(image: &[u8]) -> Self {
        let records = image.chunks(PAGE).map(|page| Record(*page.first_chunk().unwrap())).collect();
        Self { records: Arc::new(records), answered: Arc::default() }
    }
}

impl IoOverrides for Free {
    fn transports(&self, _: &ShardAssignment, _: Arc<Waker>) -> Vec<Box<dyn Transport>> {
        let (answered, random) = (Arc::clone(&self.answered), fastrand::Rng::new());
        vec![Box::new(FreeTransport { client: None, in_flight: 0, unreported: 0, answered, random })]
    }

    fn device(&self, real: Box<dyn Device>) -> Box<dyn Device> {
        let sent = VecDeque::with_capacity(2 * DEPTH);
        Box::new(FreeDrive { records: Arc::clone(&self.records), sent, real })
    }
}

struct FreeDrive {
    records: Arc<Vec<Record>>,
    sent: VecDeque<Io>,
    /// For the metadata: a node reads its superblocks every few seconds, and may write a checkpoint.
    real: Box<dyn Device>,
}

/// `None` for anything but a read.
fn record_for<'a>(records: &'a [Record], io: &Io) -> Option<&'a Record> {
    let Command::Read(at, _) = &io.command else { return None };
    Some(&records[usize::try_from(at.0).unwrap()])
}

/// As a drive would, it fetches the record while the loop goes on.
#[allow(unsafe_code)]
fn prefetch(Record(record): &Record) {
    for _line in record.chunks(64) {
        // SAFETY: a prefetch changes nothing, and every x86-64 CPU has it.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_NTA }>(_line.as_ptr().cast());
        }
    }
}

impl Device for FreeDrive {
    fn attach(&mut self, _: DriveId, _: DriveQueue) -> Result<(), DeviceError> {
        unreachable!("no drive is replaced")
    }

    fn detach(&mut self, _: DriveId) {}

    fn submit(&mut self, io: Io) -> Result<(), Io> {
        let Some(record) = record_for(&self.records, &io) else { return self.real.submit(io) };
        prefetch(record);
        self.sent.push_back(io);
        Ok(())
    }

    fn ring(&mut self) {
        self.real.ring();
    }

    fn reap(&mut self) -> Option<Completion> {
        while let Some(mut io) = self.sent.pop_front() {
            let Record(record) = record_for(&self.records, &io).expect("it is a read");
            if let (true, Command::Read(_, slice)) = (record.starts_with(MARK), &mut io.command) {
                slice.bytes_mut()[..record.len()].copy_from_slice(record);
                return Some(Completion::first_try(io, Ok(())));
            }
            assert!(self.real.submit(io).is_ok());
        }
        self.real.reap()
    }

    fn watch<'a>(&'a self, _: &mut Watch<'a>) -> bool {
        false
    }

    fn describe(&self) -> String {
        "memory".to_owned()
    }
}

struct FreeTransport {
    client: Option<ClientId>,
    in_flight: usize,
    unreported: u64,
    answered: Arc<AtomicU64>,
    random: fastrand::Rng,
}

impl Transport for FreeTransport {
    fn poll(&mut self, _: Instant, sink: &mut dyn Sink) -> bool {
        let client = *self.client.get_or_insert_with(|| sink.opened(ConnectionId(0), None));
        for _ in std::mem::replace(&mut self.in_flight, DEPTH)..DEPTH {
            let (id, key) = (RequestId(0), &key(self.random.u64(..KEYS)));
            let request =
                Request { id, op: Op::Get, key, length: u64::MAX, capacity: VALUE, ..Request::default() };
            sink.request(client, &request, &[]);
        }
        true
    }

    fn send(&mut self, _: ConnectionId, reply: &Reply<'_>, payload: Option<Slice>, _: Remote) {
        // A node that is stopping refuses, and then it gets no more.
        if reply.status != Status::Unavailable {
            assert!(reply.status == Status::Ok && payload.is_some_and(|payload| payload.size() == VALUE));
            (self.in_flight, self.unreported) = (self.in_flight - 1, self.unreported + 1);
        }
    }

    fn fetch(&mut self, _: ConnectionId, _: Fetch, _: Remote) {
        unreachable!("there is no PUT")
    }

    fn flush(&mut self, _: Instant) -> bool {
        if self.unreported >= 4096 {
            self.answered.fetch_add(std::mem::take(&mut self.unreported), Ordering::Relaxed);
        }
        false
    }

    fn expire(&mut self, _: Instant, _: Duration) {}

    fn watch<'a>(&'a self, _: &mut Watch<'a>) -> bool {
        false
    }
}
