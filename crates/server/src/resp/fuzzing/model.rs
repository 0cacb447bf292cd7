//! A stand-in for the worker: a map, whose reads happen as they are asked for and whose writes
//! happen as they are answered. Every request for the key `error` fails.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use crate::resp::session::RespSession;
use crate::{ClientId, ClientInfo, ConnectionId, Fetch, RedisSink, Sink, Snapshot, Span};
use nvmerail_proto::config::{Pages, ShardAssignment};
use nvmerail_proto::limits::{MAX_RECORD, PAGE, narrow};
use nvmerail_proto::offset::ValueOffset;
use nvmerail_proto::stats::{NodeStatus, SlowRequest};
use nvmerail_proto::wire::{
    Condition, Failure, Listed, Malformed, Op, Renewal, Reply, Request, RequestId, Retention, Status, Version,
};
use nvmerail_sys::memory::{Arena, Region, Slice};

/// In place of a MiB, so that short values stream in several parts.
const RECORD: usize = 2 * PAGE;

thread_local! {
    static ARENA: Arena = Arena::new(Region::map(32 * MAX_RECORD, Pages::Small, None, &mut Vec::new()).unwrap());
}

#[derive(Clone)]
enum Work {
    /// With the value's size, and the bytes that have not been sent.
    Answer(Status, usize, Vec<u8>),
    /// With the bytes that are still to be fetched.
    Put(Vec<u8>, usize),
    Fetching(Vec<u8>, usize),
    Delete,
}

#[derive(Clone)]
struct Job {
    id: RequestId,
    key: Vec<u8>,
    condition: Condition,
    work: Work,
}

pub struct Model<'a> {
    assignment: &'a ShardAssignment,
    values: BTreeMap<Vec<u8>, Vec<u8>>,
    jobs: VecDeque<Job>,
    snapshot: VecDeque<Work>,
    /// Every second snapshot has to wait for its first key.
    was_blocked: bool,
    is_open: bool,
}

fn slice(len: usize) -> Slice {
    ARENA.with(|arena| arena.take(len.max(1))).expect("the arena holds a window of values").slice(0..len)
}

fn planted() -> Work {
    Work::Answer(Status::Io, 0, Vec::new())
}

impl<'a> Model<'a> {
    pub fn new(assignment: &'a ShardAssignment) -> Self {
        Self {
            assignment,
            values: BTreeMap::new(),
            jobs: VecDeque::new(),
            snapshot: VecDeque::new(),
            was_blocked: false,
            is_open: false,
        }
    }

    pub fn assert_all_is_back(&self) {
        assert!(!self.is_open && !self.jobs.iter().any(|job| matches!(job.work, Work::Fetching(..))));
    }

    fn job(&mut self, tag: u64) -> &mut Job {
        self.jobs.iter_mut().find(|job| u64::from(job.id.0) == tag).expect("a fetch ends once")
    }

    fn work_for(&mut self, request: &Request<'_>, inline: &[u8]) -> Work {
        match (request.op, self.values.get(request.key)) {
            _ if request.key == b"error" => planted(),
            (Op::Put, _) => Work::Put(inline.to_vec(), narrow::<usize, _>(request.length) - inline.len()),
            (Op::Delete, _) => Work::Delete,
            (Op::List, _) => {
                let mut page = Vec::new();
                let keys = self.values.keys().filter(|key| key.len() < 100).take(20);
                keys.for_each(|key| Listed { key, version: Version(1), size: 0 }.encode(&mut page));
                Work::Answer(Status::Ok, 0, page)
            }
            (Op::Count, _) => Work::Answer(Status::Ok, self.values.len(), Vec::new()),
            (Op::Flush, _) => {
                self.values.clear();
                Work::Answer(Status::Ok, 0, Vec::new())
            }
            (_, None) => Work::Answer(Status::NotFound, 0, Vec::new()),
            (Op::Get, Some(value)) => {
                Work::Answer(Status::Ok, value.len(), value[Span::of(request).within(value.len())].to_vec())
            }
            (_, Some(value)) => Work::Answer(Status::Ok, value.len(), Vec::new()),
        }
    }

    fn begin(&mut self, &Request { id, key, condition, .. }: &Request<'_>, work: Work) {
        self.jobs.push_back(Job { id, key: key.to_vec(), condition, work });
    }

    pub fn answer_some(&mut self, session: &mut RespSession, up_to: &mut impl FnMut(usize) -> usize) {
        for _ in 0..up_to(self.jobs.len()) {
            let Some(last) = self.jobs.len().checked_sub(1).filter(|_| self.is_open) else { return };
            let place = last - up_to(last);
            let job = self.jobs.remove(place).unwrap();
            if let Some(work) = self.advance(job.clone(), session) {
                self.jobs.insert(place, Job { work, ..job });
            }
        }
    }

    /// Returns what is left to do.
    fn advance(&mut self, job: Job, session: &mut RespSession) -> Option<Work> {
        let Job { id, key, condition, work } = job;
        let status = match work {
            Work::Answer(status, size, mut bytes) => {
                let rest = bytes.split_off(bytes.len().min(RECORD));
                let mut payload = (!bytes.is_empty()).then(|| slice(bytes.len()));
                payload.iter_mut().for_each(|payload| payload.bytes_mut().copy_from_slice(&bytes));
                let reply = Reply {
                    id,
                    status,
                    more: !rest.is_empty(),
                    size: size as u64,
                    text: b"planted\r\n",
                    ..Reply::default()
                };
                session.on_reply(&reply, payload);
                return reply.more.then_some(Work::Answer(status, size, rest));
            }
            Work::Fetching(..) => return Some(work),
            Work::Put(bytes, left @ 1..) => {
                session.on_fetch(Fetch {
                    tag: id.0.into(),
                    id,
                    offset: ValueOffset(bytes.len()),
                    into: slice(left.min(RECORD)),
                });
                return Some(Work::Fetching(bytes, left));
            }
            Work::Put(..) if !condition.holds_for(self.values.get(&key).map(|_| Version(1))) => {
                Status::ConditionFailed
            }
            Work::Put(bytes, _) => {
                self.values.insert(key, bytes);
                Status::Ok
            }
            Work::Delete => self.values.remove(&key).map_or(Status::NotFound, |_| Status::Ok),
        };
        session.on_reply(&Reply { id, status, ..Reply::default() }, None);
        None
    }
}

impl Sink for Model<'_> {
    fn assignment(&self) -> &ShardAssignment {
        self.assignment
    }

    fn opened(&mut self, _: ConnectionId, _: Option<Arc<ClientInfo>>) -> ClientId {
        assert!(!std::mem::replace(&mut self.is_open, true));
        ClientId(0)
    }

    fn request(&mut self, _: ClientId, request: &Request<'_>, inline: &[u8]) {
        assert!(self.is_open && (!request.op.is_on_key() || self.check_key(request.key).is_ok()));
        let work = self.work_for(request, inline);
        self.begin(request, work);
    }

    fn refuse(&mut self, _: ClientId, _: RequestId, _: Failure) {
        unreachable!("a Redis session words its own refusals")
    }

    fn renewed(&mut self, _: ClientId, _: Renewal) -> Result<(), Malformed> {
        unreachable!("a Redis client sends no deadlines")
    }

    fn fetched(&mut self, tag: u64, slice: Option<Slice>) {
        let job = self.job(tag);
        let Work::Fetching(bytes, left) = &job.work else { panic!("a fetch ends once") };
        job.work = slice
            .map_or_else(planted, |slice| Work::Put([bytes, slice.bytes()].concat(), left - slice.size()));
    }

    fn closed(&mut self, _: ClientId) {
        assert!(std::mem::take(&mut self.is_open));
    }
}

impl RedisSink for Model<'_> {
    fn restrict(&mut self, tag: u64, condition: Condition, _: Retention) {
        self.job(tag).condition = condition;
    }

    fn fence(&mut self, _: ClientId) {}

    fn take_snapshot(
        &mut self,
        _: ClientId,
        count: usize,
        reads: &mut dyn Iterator<Item = Request<'_>>,
    ) -> Result<Snapshot, Failure> {
        let reads = Vec::from_iter(reads);
        assert!(self.snapshot.is_empty() && reads.len() == count);
        self.was_blocked = !self.was_blocked && count > 0;
        if self.was_blocked {
            return Ok(Snapshot::Blocked(vec![reads[0].key.into()]));
        }
        self.snapshot = reads.iter().map(|read| self.work_for(read, &[])).collect();
        let first = matches!(self.snapshot.front(), Some(Work::Answer(Status::Ok, ..))).then_some(Version(1));
        Ok(Snapshot::Taken(crate::Findings { first, failure: None }))
    }

    fn next_of_snapshot(&mut self, _: ClientId, request: &Request<'_>) {
        let work = self.snapshot.pop_front().unwrap();
        self.begin(request, work);
    }

    fn drop_snapshot(&mut self, _: ClientId) {
        self.snapshot.clear();
    }

    fn note_command(&mut self) {}

    fn time(&self) -> Duration {
        Duration::from_secs(1)
    }

    fn clients(&self) -> Vec<Arc<ClientInfo>> {
        Vec::new()
    }

    fn slow_requests(&self) -> Vec<SlowRequest> {
        vec![SlowRequest::default()]
    }

    fn forget_slow_requests(&self) {}

    fn check_key(&self, key: &[u8]) -> Result<(), Failure> {
        (self.assignment.map.shard_of(key) == self.assignment.number)
            .then_some(())
            .ok_or(Status::Moved.because(""))
    }

    fn key_count(&self) -> Result<u64, Failure> {
        Ok(self.values.len() as u64)
    }

    fn status(&self) -> NodeStatus {
        let text = r#"{"version": "0", "uptime_s": 0, "backend": "sync", "verify": "crc", "notes": [], "shards": []}"#;
        serde_json::from_str(text).unwrap()
    }
}
