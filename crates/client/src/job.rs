//! The client's own record of an operation, from its submission until its completion is taken.

use std::collections::VecDeque;
use std::time::Instant;

use smallvec::SmallVec;

use crate::operation::{Completion, Operation, Outcome};
use crate::{Condition, Error, ErrorKind};
use nvmerail_proto::limits::PAGE;
use nvmerail_proto::slots::Slot;
use nvmerail_proto::wire::{LIST_BY_SLOT, LIST_WHAT_IS_LEFT, Op, Retention};
use nvmerail_sys::memory::BufferList;

/// An operation that the client has taken over.
pub(super) struct Job {
    pub op: Op,
    pub key: SmallVec<[u8; 64]>,
    /// The connection holds them while the job is in flight.
    pub buffers: BufferList,
    pub is_vectored: bool,
    pub capacity: usize,
    pub offset: u64,
    pub length: u64,
    pub condition: Condition,
    pub retention: Retention,
    pub tag: u64,
    pub shard: Option<usize>,
    /// Whether a blocking call is waiting for it.
    pub is_blocking: bool,
    /// How often it has been sent again, and the NIC that last failed it.
    pub repeats: usize,
    pub failed_nic: Option<usize>,
    /// When it first had to wait for a newer map.
    pub diverted_at: Option<Instant>,
    /// Whether its slot has had a backup since then, which is about to take over.
    pub awaits_failover: bool,
}

impl Job {
    pub fn new(operation: Operation<'_>, is_blocking: bool) -> Self {
        let capacity = operation.capacity();
        let Operation { op, key, buffers, is_vectored, offset, length, condition, retention, tag, shard } =
            operation;
        let (key, repeats, failed_nic) = (SmallVec::from_slice(key), 0, None);
        Self {
            op,
            key,
            buffers,
            is_vectored,
            capacity,
            offset,
            length,
            condition,
            retention,
            tag,
            shard,
            is_blocking,
            repeats,
            failed_nic,
            diverted_at: None,
            awaits_failover: false,
        }
    }

    /// The slot that chooses its shard, unless its caller has.
    #[inline]
    pub fn slot(&self) -> Option<Slot> {
        match self.op {
            _ if self.shard.is_some() => None,
            Op::List => Slot::at_cursor(self.offset & !(LIST_BY_SLOT | LIST_WHAT_IS_LEFT)),
            op => op.is_on_key().then(|| Slot::of(&self.key)),
        }
    }

    /// Whether it has certainly had no effect, and a newer map might send it elsewhere.
    fn may_follow(&self, error: &Error) -> bool {
        // A drive that is failing gives I/O errors at first.
        matches!(
            error.kind(),
            ErrorKind::MapMismatch | ErrorKind::Unavailable | ErrorKind::Connection | ErrorKind::Io
        ) && self.slot().is_some()
            && self.buffers.size() >= self.capacity
    }

    pub fn is_write(&self) -> bool {
        self.op.is_write()
    }

    /// A buffer is missing if its NIC would not let go of it.
    pub fn can_be_repeated(&self) -> bool {
        self.op.only_reads() && self.buffers.size() >= self.capacity
    }

    /// What it counts for in the load of a worker or a NIC: the most that it moves, and its message.
    pub fn weight(&self) -> usize {
        PAGE + self.capacity.min(usize::try_from(self.length).unwrap_or(usize::MAX))
    }
}

/// The completions that have not been taken yet.
#[derive(Default)]
pub(super) struct Completions {
    pub pipelined: VecDeque<Completion>,
    pub blocking: Vec<Completion>,
    /// Whether the map can change. The next two are used only then.
    pub follows_moves: bool,
    pub diverted: Vec<Diverted>,
    /// The answers to the client's own requests for a map, each with the shard that was asked.
    pub maps: Vec<(usize, BufferList, Result<Outcome, Error>)>,
}

/// An operation that has failed at a shard which may no longer be its own.
pub(super) struct Diverted {
    pub job: Job,
    pub error: Error,
    pub shard: usize,
    pub nic: Option<usize>,
}

impl Completions {
    #[inline]
    pub fn push(&mut self, job: Job, result: Result<Outcome, Error>, shard: usize, nic: Option<usize>) {
        match result {
            _ if job.op == Op::Map => self.maps.push((shard, job.buffers, result)),
            Err(error) if self.follows_moves && job.may_follow(&error) => {
                self.diverted.push(Diverted { job, error, shard, nic })
            }
            _ => self.complete(job, result, shard, nic),
        }
    }

    #[inline]
    pub fn complete(&mut self, job: Job, result: Result<Outcome, Error>, shard: usize, nic: Option<usize>) {
        let BufferList(mut all) = job.buffers;
        let (buffer, buffers) =
            if job.is_vectored { (None, all.into_vec()) } else { (all.pop(), Vec::new()) };
        let completion = Completion { tag: job.tag, buffer, buffers, result, shard, nic };
        match job.is_blocking {
            true => self.blocking.push(completion),
            false => self.pipelined.push_back(completion),
        }
    }
}
