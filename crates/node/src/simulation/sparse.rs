//! A node of one worker and one faultless drive of any size, which keeps only the pages that were written.
//!
//! Its clock moves as an idle worker's does: a millisecond to each poll of the drive, and a tick to each sleep.

use std::cell::{RefCell, RefMut};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::network::{ONLY_NODE, SimulatedNetwork, address_of};
use crate::config::{DeallocateConfig, ScrubPace};
use crate::worker::{LearnerConfig, Parts, PeerConfig, Routing, ShardState, Worker, min_arena};
use nvmerail_client::{Client, Completion as Answer, Operation, Options};
use nvmerail_device::{
    Command, Completion, Device, DeviceError, Disk, DriveId, DriveQueue, Io, IoError, PageCount, PageNo,
};
use nvmerail_proto::config::{Pages, ShardAssignment, Verify, WhenFull};
use nvmerail_proto::limits::{MAX_RECORD, PAGE};
use nvmerail_proto::slots::SlotSet;
use nvmerail_proto::stats::DriveStatus;
use nvmerail_proto::wire::WorkerId;
use nvmerail_store::{Disks, Layout, Outcomes, Refused, Resources, ShardScan, StoreError, plan_shard};
use nvmerail_sys::host::wake::{Waker, Watch};
use nvmerail_sys::memory::{Arena, Region};

const POLL: Duration = Duration::from_millis(1);
const SLEEP: Duration = Duration::from_millis(250);
const FOREVER: Duration = Duration::from_secs(100_000);

pub const NO_SCRUB: ScrubPace = ScrubPace { rate: 0, interval: FOREVER, pass_time: None };

#[derive(Default)]
pub struct Sparse {
    size: PageCount,
    pub written: BTreeMap<u64, Vec<u8>>,
    pub pages_read: u64,
    pub pages_written: u64,
    /// The first page of each read.
    pub read_at: BTreeSet<u64>,
    /// The most operations that it carries out between two polls.
    pub speed: Option<usize>,
    /// What the drive has yet to do, and what the last poll found.
    submitted: VecDeque<Io>,
    completed: VecDeque<Io>,
}

impl Sparse {
    pub fn formatted(layout: Layout) -> Self {
        let mut disk = Self { size: layout.total_pages, ..Self::default() };
        nvmerail_store::format(&mut disk, &plan_shard(&[layout], || [1; 16])[0]).unwrap();
        disk
    }

    fn poll(&mut self) {
        for _ in 0..self.speed.unwrap_or(usize::MAX) {
            let Some(mut io) = self.submitted.pop_front() else { break };
            match &mut io.command {
                Command::Read(at, slice) => self.read(*at, slice.bytes_mut()).unwrap(),
                Command::Write(at, slice) => self.write(*at, slice.bytes()).unwrap(),
                Command::Flush => {}
                Command::Deallocate(at, pages) => {
                    self.written.retain(|&page, _| !(*at..*at + *pages).contains(&PageNo(page)))
                }
            }
            self.completed.push_back(io);
        }
    }
}

impl Disk for Sparse {
    fn pages(&self) -> PageCount {
        self.size
    }

    fn read(&mut self, at: PageNo, into: &mut [u8]) -> Result<(), IoError> {
        self.read_at.insert(at.0);
        for (number, page) in (at.0..).zip(into.chunks_mut(PAGE)) {
            page.copy_from_slice(self.written.get(&number).map_or(&[0; PAGE][..], Vec::as_slice));
            self.pages_read += 1;
        }
        Ok(())
    }

    fn write(&mut self, at: PageNo, from: &[u8]) -> Result<(), IoError> {
        assert!(at + PageCount::holding(from.len()) <= PageNo(0) + self.size, "a write left the drive");
        self.written.extend((at.0..).zip(from.chunks(PAGE).map(<[u8]>::to_vec)));
        self.pages_written += (from.len() / PAGE) as u64;
        Ok(())
    }

    fn flush(&mut self) -> Result<(), IoError> {
        Ok(())
    }

    fn write_unit(&self) -> PageCount {
        PageCount(16)
    }
}

#[derive(Clone)]
struct Shared(Rc<RefCell<Sparse>>);

impl Disks for Shared {
    type Error = Refused;

    fn on_each<I: Send, O: Send>(
        &mut self,
        inputs: Vec<(DriveId, I)>,
        work: impl Fn(&mut dyn Disk, I) -> Result<O, StoreError> + Sync,
    ) -> Result<Outcomes<O>, Refused> {
        Ok(inputs.into_iter().map(|(id, input)| (id, work(&mut *self.0.borrow_mut(), input))).collect())
    }

    fn resources(&mut self) -> Resources {
        Resources { threads: 3, ..Resources::FEW }
    }

    fn random(&mut self) -> u64 {
        fastrand::u64(..)
    }
}

impl Device for Shared {
    fn attach(&mut self, _: DriveId, _: DriveQueue) -> Result<(), DeviceError> {
        unreachable!("a simulated node keeps its drives")
    }

    fn detach(&mut self, _: DriveId) {}

    fn can_deallocate(&self, _: DriveId) -> bool {
        true
    }

    fn submit(&mut self, io: Io) -> Result<(), Io> {
        self.0.borrow_mut().submitted.push_back(io);
        Ok(())
    }

    fn ring(&mut self) {}

    fn reap(&mut self) -> Option<Completion> {
        self.0.borrow_mut().completed.pop_front().map(|io| Completion::first_try(io, Ok(())))
    }

    fn watch<'a>(&'a self, _: &mut Watch<'a>) -> bool {
        false
    }

    fn describe(&self) -> String {
        "sparse".to_owned()
    }
}

pub struct SparseNode {
    worker: Worker,
    pub client: Client,
    shard_state: Arc<ShardState>,
    network: SimulatedNetwork,
    drive: Shared,
}

fn connect(network: &SimulatedNetwork) -> Client {
    Client::connect_over(Arc::new(network.clone()), address_of(ONLY_NODE), &Options::new().timeout(FOREVER))
        .unwrap()
}

impl SparseNode {
    /// The drive's counts start from 0.
    pub fn boot(drive: Sparse, scrub: ScrubPace) -> Self {
        let drive = Sparse { size: drive.size, written: drive.written, ..Sparse::default() };
        let (mut drive, assignment) = (Shared(Rc::new(drive.into())), ShardAssignment::alone());
        let scan = ShardScan::take(&mut drive, vec!["sparse".to_owned()], Vec::new()).unwrap();
        let (shard, members, journals) =
            scan.mount(&mut drive, (&assignment.recorded_slots(), None), WhenFull::Refuse).unwrap();
        let (network, wakers) = (SimulatedNetwork::new(), [Arc::new(Waker::new().unwrap())]);
        let (status, now) = (Box::new(|| unreachable!()), network.state().now);
        let routing = Routing::new(assignment, SlotSet::all(), &members);
        let peers = PeerConfig { network: Arc::new(network.clone()), options: Options::new() };
        let clocks = (now, network.lease_clock(1.0), network.wall_clock(ONLY_NODE));
        let shard_state =
            Arc::new(ShardState::new(shard, routing, WhenFull::Refuse, &wakers, status, clocks));
        shard_state.quotas().for_each(|quota| quota.set_limit(u64::MAX));
        let region = Region::map(min_arena(1) + 32 * MAX_RECORD, Pages::Auto, None, &mut Vec::new());
        let worker = Worker::new(Parts {
            worker: WorkerId(0),
            shard_state: Arc::clone(&shard_state),
            verify: Verify::Crc,
            io_timeout: FOREVER,
            scrub,
            deallocate: DeallocateConfig { rate: 1 << 30 },
            learner: LearnerConfig { rate: 1 << 30, peers },
            times_stages: false,
            slow_request: FOREVER,
            arena: Arena::new(region.unwrap()),
            per_drive: usize::MAX,
            writes_beside_reads: usize::MAX,
            device: Box::new(drive.clone()),
            transports: vec![Box::new(network.state().listen(ONLY_NODE, &shard_state, WorkerId(0)))],
            journals,
        });
        Self { worker, client: connect(&network), shard_state, network, drive }
    }

    pub fn connect(&self) -> Client {
        connect(&self.network)
    }

    /// What the drive has not done by now, it never does.
    pub fn crash(self) -> Sparse {
        self.drive.0.take()
    }

    pub fn drive(&self) -> RefMut<'_, Sparse> {
        self.drive.0.borrow_mut()
    }

    pub fn status(&self) -> DriveStatus {
        self.shard_state.shard.status().remove(0)
    }

    pub fn now(&self) -> Instant {
        self.network.state().now
    }

    /// Lets the worker do all that it can, and then the drive.
    fn poll(&mut self, if_idle: Duration) {
        let now = self.now();
        while self.worker.step(now) {}
        let pause = if self.drive().submitted.is_empty() { if_idle } else { POLL };
        self.network.state().now += pause;
        self.drive().poll();
    }

    /// Returns how long that took. It panics after `limit`.
    pub fn idle_until(&mut self, limit: Duration, mut is_done: impl FnMut(&Self) -> bool) -> Duration {
        let began = self.now();
        while !is_done(self) {
            assert!(self.now() - began <= limit, "not done after {limit:?}: {:?}", self.status());
            self.poll(SLEEP);
        }
        self.now() - began
    }

    pub fn run(&mut self, operation: Operation<'_>) -> Answer {
        self.client.submit(operation);
        let done = (0..100_000).find_map(|_| {
            self.poll(POLL);
            self.client.poll()
        });
        done.expect("no answer came")
    }

    /// Each value is its own batch of the journal, and is filled with its key's first byte.
    pub fn put_all(&mut self, keys: impl IntoIterator<Item = Vec<u8>>, size: usize) {
        let mut buffer = self.client.buffers(1, size.max(1)).unwrap().remove(0);
        for key in keys {
            buffer.fill(key[0]);
            let done = self.run(Operation::put(&key, buffer, size));
            done.result.unwrap();
            buffer = done.buffer.unwrap();
        }
    }
}

pub fn key(number: u32) -> Vec<u8> {
    number.to_le_bytes().into()
}
