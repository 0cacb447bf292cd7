//! A drive and a transport that cost as little as they can.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use nvmerail::internals::{
    Command, Completion, ConnectionId, Device, DeviceError, DriveId, Fetch, Io, Op, OpenDrive, PeerId,
    Remote, Reply, Request, RequestId, Seat, Sink, Slice, Status, Transport, Waker, Watch,
};
use nvmerail::node::StandIns;

use crate::{DEPTH, KEYS, VALUE, key};

const PAGE: usize = 4096;
/// Holds a record's header, its key and its value. The loop reads nothing of the page beyond.
const RECORD: usize = 256;

#[derive(Clone)]
pub struct Free {
    /// The start of each page of the drive file, close together.
    records: Arc<Vec<[u8; RECORD]>>,
    /// The GETs that have been answered in full.
    pub answered: Arc<AtomicU64>,
}

impl Free {
    pub fn new(image: &[u8]) -> Self {
        let records = image.chunks(PAGE).map(|page| *page.first_chunk().unwrap()).collect();
        Self { records: Arc::new(records), answered: Arc::default() }
    }
}

impl StandIns for Free {
    fn transports(&self, _: &Seat, _: Arc<Waker>) -> Vec<Box<dyn Transport>> {
        let (answered, random) = (Arc::clone(&self.answered), fastrand::Rng::new());
        vec![Box::new(FreeTransport { peer: None, in_flight: 0, unreported: 0, answered, random })]
    }

    fn device(&self, real: Box<dyn Device>) -> Box<dyn Device> {
        Box::new(FreeDrive { records: Arc::clone(&self.records), real, done: VecDeque::with_capacity(2 * DEPTH) })
    }
}

struct FreeDrive {
    records: Arc<Vec<[u8; RECORD]>>,
    /// For the superblocks, which a node reads every few seconds.
    real: Box<dyn Device>,
    done: VecDeque<Io>,
}

impl Device for FreeDrive {
    fn attach(&mut self, _: DriveId, _: &OpenDrive) -> Result<(), DeviceError> {
        unreachable!("no drive is replaced")
    }

    fn detach(&mut self, _: DriveId) {}

    fn submit(&mut self, mut io: Io) -> Result<(), Io> {
        let Command::Read(at, slice) = &mut io.command else { unreachable!("nothing is written") };
        match &self.records[usize::try_from(at.0).unwrap()] {
            record if record.starts_with(b"NVRR") => slice.bytes_mut()[..RECORD].copy_from_slice(record),
            _ => return self.real.submit(io),
        }
        self.done.push_back(io);
        Ok(())
    }

    fn ring(&mut self) {
        self.real.ring();
    }

    fn reap(&mut self) -> Option<Completion> {
        self.done.pop_front().map(|io| Completion { io, result: Ok(()) }).or_else(|| self.real.reap())
    }

    fn watch<'a>(&'a self, _: &mut Watch<'a>) -> bool {
        false
    }

    fn describe(&self) -> String {
        "memory".to_owned()
    }
}

struct FreeTransport {
    peer: Option<PeerId>,
    in_flight: usize,
    unreported: u64,
    answered: Arc<AtomicU64>,
    random: fastrand::Rng,
}

impl Transport for FreeTransport {
    fn poll(&mut self, _: Instant, sink: &mut dyn Sink) -> bool {
        let peer = *self.peer.get_or_insert_with(|| sink.opened(ConnectionId(0)));
        for _ in std::mem::replace(&mut self.in_flight, DEPTH)..DEPTH {
            let (id, key) = (RequestId(0), &key(self.random.u64(..KEYS)));
            let request =
                Request { id, op: Op::Get, key, length: u64::MAX, capacity: VALUE, ..Request::default() };
            sink.request(peer, &request, &[]);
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
