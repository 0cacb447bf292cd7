//! Load with no network: a transport on each worker that makes up requests and consumes the replies.
//!
//! A GET ends where a NIC would take the bytes from the arena. A PUT's bytes are copied into the
//! arena by the worker's own CPU, which is work that a NIC would do for it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use crossbeam_queue::ArrayQueue;
use parking_lot::Mutex;
use slab::Slab;

use super::load::{Job, Load, OpError, Task};
use super::pattern::Pattern;
use super::tally::{DataPath, Tally};
use super::{Setup, Target};
use crate::ToolError;
use nvmerail_node::Node;
use nvmerail_node::config::Config;
use nvmerail_proto::checksum::chunk_digests;
use nvmerail_proto::config::ShardAssignment;
use nvmerail_proto::limits::{CHUNK, narrow};
use nvmerail_proto::wire::{Op, Remote, Reply, Request, RequestId, Status};
use nvmerail_server::{ClientId, ConnectionId, Fetch, Sink, Transport};
use nvmerail_sys::host::wake::{Waker, Watch};
use nvmerail_sys::memory::Slice;

/// A worker's part of a job.
struct WorkerJob {
    job: Job,
    /// What a client would send with each key's PUT, worked out beforehand, as it is not the node's work.
    digests: Arc<Vec<[u8; 4]>>,
    report: Sender<Tally>,
}

struct WorkerQueue {
    assignment: ShardAssignment,
    jobs: Arc<ArrayQueue<WorkerJob>>,
    waker: Arc<Waker>,
}

pub struct Local {
    node: Node,
    /// One for each worker, ordered by shard.
    queues: Vec<WorkerQueue>,
    digests: Arc<Vec<[u8; 4]>>,
    /// The key prefix of the pattern that `digests` belongs to.
    digests_of: String,
}

impl Local {
    pub fn start(config: &Config) -> Result<Self, ToolError> {
        let queues = Arc::new(Mutex::new(Vec::new()));
        let known = Arc::clone(&queues);
        let node = nvmerail_node::start_local(
            config,
            Arc::new(move |assignment: &ShardAssignment, waker| -> Vec<Box<dyn Transport>> {
                let jobs = Arc::new(ArrayQueue::new(1));
                known.lock().push(WorkerQueue {
                    assignment: assignment.clone(),
                    jobs: Arc::clone(&jobs),
                    waker,
                });
                vec![Box::new(Generator {
                    path: DataPath { shard: assignment.number, nic: None },
                    jobs,
                    client: None,
                    running: None,
                    fetches: VecDeque::new(),
                    name: Vec::new(),
                    inline: Vec::new(),
                })]
            }),
        )?;
        let queues = std::mem::take(&mut *queues.lock());
        Ok(Self { node, queues, digests: Arc::default(), digests_of: String::new() })
    }

    pub fn node(&self) -> &Node {
        &self.node
    }

    fn digests_for(&self, pattern: &Pattern) -> Result<Arc<Vec<[u8; 4]>>, ToolError> {
        let capacity = super::capacity_for(&self.node.status(), pattern.size());
        if pattern.keys > capacity {
            return Err(ToolError::Fill(format!("the drives have room for {capacity} such values at most")));
        }
        let (mut value, mut digests) = (vec![0; pattern.size()], Vec::new());
        pattern.fill(0, 0, &mut value);
        for key in 0..pattern.keys {
            pattern.stamp(key, 0, &mut value);
            digests.extend(chunk_digests(&value));
        }
        Ok(Arc::new(digests))
    }

    fn shards(&self) -> impl Iterator<Item = &[WorkerQueue]> {
        self.queues.chunk_by(|a, b| a.assignment.number == b.assignment.number)
    }
}

impl Target for Local {
    fn setup(&mut self) -> Result<Setup, ToolError> {
        let (target, node) = ("local".to_owned(), self.node.status());
        if let Some(shard) = node.shards.iter().find(|shard| shard.slots.is_empty()) {
            return Err(ToolError::failed(format!(
                "shard {} has no slot, and so can store nothing; measure a node of the cluster while it serves, with --server",
                shard.number
            )));
        }
        Ok(Setup { target, threads: None, nics: Vec::new(), node, cluster: None })
    }

    fn tags(&self) -> Vec<String> {
        self.shards()
            .filter_map(|queues| queues[0].assignment.map.tag_for(queues[0].assignment.number))
            .collect()
    }

    fn run(&mut self, job: &Job) -> Result<Tally, ToolError> {
        if job.writes() && self.digests_of != job.pattern.prefix {
            (self.digests, self.digests_of) = (self.digests_for(&job.pattern)?, job.pattern.prefix.clone());
        }
        let (report, reports) = mpsc::channel();
        let groups = self.shards().count();
        let parts = self.shards().enumerate().flat_map(|(group, queues)| {
            // A shard with nothing in flight would leave its keys out.
            let depth = ((job.depth + group) / groups).max(1);
            queues
                .iter()
                .enumerate()
                .map(move |(index, queue)| (queue, group, (depth + index) / queues.len()))
        });
        let parts: Vec<_> = parts.collect();
        let total = parts.iter().map(|(.., depth)| depth).sum();
        for (number, (queue, group, depth)) in parts.into_iter().enumerate() {
            let worker_job = WorkerJob {
                job: Job { group, ..job.part(number, depth, total) },
                digests: Arc::clone(&self.digests),
                report: report.clone(),
            };
            // The queue is empty unless the worker has died, which the wait below finds out.
            let _ = queue.jobs.push(worker_job);
            queue.waker.wake();
        }
        let (mut total, mut missing) = (Tally::default(), self.queues.len());
        while missing > 0 {
            match reports.recv_timeout(Duration::from_millis(200)) {
                Ok(tally) => {
                    total.merge(tally);
                    missing -= 1;
                }
                Err(RecvTimeoutError::Timeout) if self.node.is_running() => {}
                Err(_) => return Err(ToolError::Wrong("the node stopped during the benchmark".to_owned())),
            }
        }
        Ok(total)
    }
}

struct InFlight {
    task: Task,
    received: usize,
    is_wrong: bool,
}

struct Running {
    path: DataPath,
    load: Load,
    digests: Arc<Vec<[u8; 4]>>,
    report: Sender<Tally>,
    in_flight: Slab<InFlight>,
    ended: Vec<(Task, Result<(), OpError>)>,
}

struct Generator {
    path: DataPath,
    jobs: Arc<ArrayQueue<WorkerJob>>,
    client: Option<ClientId>,
    running: Option<Running>,
    fetches: VecDeque<Fetch>,
    name: Vec<u8>,
    inline: Vec<u8>,
}

impl Transport for Generator {
    fn poll(&mut self, now: Instant, sink: &mut dyn Sink) -> bool {
        let client = *self.client.get_or_insert_with(|| sink.opened(ConnectionId(0), None));
        if self.running.is_none() {
            let Some(WorkerJob { job, digests, report }) = self.jobs.pop() else { return false };
            let (in_flight, ended) = (Slab::with_capacity(job.depth), Vec::with_capacity(job.depth));
            self.running = Some(Running {
                path: self.path,
                load: Load::new(job, now),
                digests,
                report,
                in_flight,
                ended,
            });
        }
        let mut busy = !self.fetches.is_empty() | self.running.as_mut().is_some_and(Running::tally_ended);
        let Some(Running { load, digests, in_flight, .. }) = &mut self.running else { return false };
        // As much as one turn of reading a socket brings.
        let mut bytes = 0;
        while bytes < CHUNK
            && let Some(Fetch { tag, id, offset, mut into, .. }) = self.fetches.pop_front()
        {
            bytes += into.size();
            load.job.pattern.fill(in_flight[id.index()].task.key, offset.0, into.bytes_mut());
            sink.fetched(tag, Some(into));
        }

        let mut started = None;
        while in_flight.len() < load.job.depth
            && let Some(task) = load.next(*started.get_or_insert_with(Instant::now))
        {
            let (pattern, id) =
                (&load.job.pattern, in_flight.insert(InFlight { task, received: 0, is_wrong: false }));
            let (size, chunks) = (pattern.size(), pattern.size().div_ceil(CHUNK));
            let request = Request {
                id: RequestId(narrow(id)),
                op: task.op,
                key: pattern.name(task.key, &mut self.name),
                length: size as u64,
                capacity: size,
                digests: if task.op == Op::Put {
                    &digests[narrow::<usize, _>(task.key) * chunks..][..chunks]
                } else {
                    &[]
                },
                ..Request::default()
            };
            self.inline.resize(request.inline_len(), 0);
            pattern.fill(task.key, 0, &mut self.inline);
            sink.request(client, &request, &self.inline);
            busy = true;
        }
        if let Some(finished) =
            self.running.take_if(|running| running.in_flight.is_empty() && running.load.due().is_none())
        {
            // The benchmark has given up if no one listens.
            let _ = finished.report.send(finished.load.finish());
        }
        busy
    }

    fn send(&mut self, _: ConnectionId, reply: &Reply<'_>, payload: Option<Slice>, _: Remote) {
        let Some(Running { load, in_flight, ended, .. }) = &mut self.running else { return };
        let (pattern, sent) = (&load.job.pattern, &mut in_flight[reply.id.index()]);
        if let Some(payload) = payload {
            sent.is_wrong |= !pattern.matches(sent.task.key, sent.received, payload.bytes());
            sent.received += payload.size();
        }
        if reply.more {
            return;
        }
        let InFlight { task, received, is_wrong } = in_flight.remove(reply.id.index());
        let outcome = match (reply.status, task.op) {
            (Status::Ok, Op::Get) if is_wrong || received != pattern.size() => {
                Err(OpError::WrongBytes(pattern.name(task.key, &mut self.name).to_vec()))
            }
            (Status::Ok, _) | (Status::NotFound, Op::Delete) => Ok(()),
            (status, _) if reply.text.is_empty() => Err(OpError::Status(status)),
            _ => Err(OpError::Refused(reply.text.to_vec())),
        };
        ended.push((task, outcome));
    }

    fn fetch(&mut self, _: ConnectionId, fetch: Fetch, _: Remote) {
        self.fetches.push_back(fetch);
    }

    fn flush(&mut self, _: Instant) -> bool {
        !self.fetches.is_empty() | self.running.as_mut().is_some_and(Running::tally_ended)
    }

    fn expire(&mut self, _: Instant, _: Duration) {}

    /// Nothing would wake the worker when an operation is due.
    fn watch<'a>(&'a self, _: &mut Watch<'a>) -> bool {
        self.running.as_ref().is_none_or(|running| running.load.due().is_none())
    }
}

impl Running {
    fn tally_ended(&mut self) -> bool {
        if self.ended.is_empty() {
            return false;
        }
        let now = Instant::now();
        self.ended.drain(..).for_each(|(task, outcome)| self.load.end(task, self.path, outcome, now));
        true
    }
}
