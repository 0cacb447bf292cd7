//! The client's own record of an operation, from its submission until its completion is taken.

use std::collections::VecDeque;

use smallvec::SmallVec;

use crate::operation::{Completion, Operation, Outcome};
use crate::{Condition, Error};
use nvmerail_proto::limits::PAGE;
use nvmerail_proto::wire::Op;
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
    pub tag: u64,
    pub shard: Option<usize>,
    /// Whether a blocking call is waiting for it.
    pub is_blocking: bool,
    /// How often it has been sent again, and the NIC that last failed it.
    pub repeats: usize,
    pub failed_nic: Option<usize>,
}

impl Job {
    pub fn new(operation: Operation<'_>, is_blocking: bool) -> Self {
        let capacity = operation.capacity();
        let Operation { op, key, buffers, is_vectored, offset, length, condition, tag, shard } = operation;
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
            tag,
            shard,
            is_blocking,
            repeats,
            failed_nic,
        }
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
}

impl Completions {
    pub fn push(&mut self, job: Job, result: Result<Outcome, Error>, shard: usize, nic: Option<usize>) {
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
