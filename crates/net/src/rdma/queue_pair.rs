//! A node's queue pair, which moves arena memory, and the record of what its send queue holds.
//!
//! Invariant: memory that posted work may touch is held until that work completes or the queue pair is
//! destroyed. If the NIC will not destroy it, the memory is leaked.

use std::collections::VecDeque;
use std::mem;

use rdma_mummy_sys as sys;

use super::endpoint::{Endpoint, NOTHING, WANTED_INLINE};
use super::verbs::Registration;
use nvmerail_proto::limits::narrow;
use nvmerail_proto::queue_sizes::SEND_DEPTH;
use nvmerail_proto::wire::Remote;
use nvmerail_sys::memory::Slice;

const SIGNALLED: u32 = sys::ibv_send_flags::IBV_SEND_SIGNALED.0;

/// A work request on the send queue, with the memory that it may touch until it completes.
pub enum Posted {
    Send {
        len: usize,
        payload: Option<Slice>,
    },
    Write {
        from: Slice,
    },
    Read {
        tag: u64,
        into: Slice,
    },
    /// A probe, or an earlier piece of a scattered write or read.
    Bare,
}

impl Posted {
    pub fn size(&self) -> usize {
        match self {
            Self::Send { len, .. } => *len,
            Self::Write { from: slice } | Self::Read { into: slice, .. } => slice.size(),
            Self::Bare => 0,
        }
    }
}

/// The work that has not completed. Dropping it leaks that work's memory.
pub struct Outstanding {
    queue: VecDeque<Posted>,
    /// A write or a read of which some pieces are still to be staged. It joins the queue with its last.
    scattered: Option<Posted>,
}

impl Outstanding {
    /// # Safety
    /// Its endpoint has been [fenced](Endpoint::fence), with success.
    pub unsafe fn release(mut self) {
        self.queue.clear();
        self.scattered = None;
    }
}

impl Drop for Outstanding {
    fn drop(&mut self) {
        self.queue.drain(..).chain(self.scattered.take()).for_each(mem::forget);
    }
}

pub struct QueuePair {
    pub endpoint: Endpoint,
    posted: Outstanding,
    /// The pieces of the scattered transfer that are still to be staged, each with its length.
    pieces: VecDeque<(Remote, usize)>,
    arena_key: u32,
}

impl QueuePair {
    pub fn new(endpoint: Endpoint, arena: &Registration) -> Self {
        Self {
            endpoint,
            posted: Outstanding { queue: VecDeque::with_capacity(SEND_DEPTH), scattered: None },
            pieces: VecDeque::new(),
            arena_key: arena.local_key,
        }
    }

    /// So that another thread can destroy the endpoint.
    pub fn into_parts(self) -> (Endpoint, Outstanding) {
        (self.endpoint, self.posted)
    }

    /// Whether it can stage this many work requests, of which one is a send with a head of this length.
    pub fn has_space(&self, requests: usize, head_len: usize) -> bool {
        self.endpoint.has_space(requests, head_len.max(WANTED_INLINE))
    }

    /// The payload leaves from the arena, unless the whole frame fits in the work request.
    pub fn stage_send(&mut self, head: &[u8], mut payload: Option<Slice>) {
        // A completion of its own, so that a write's buffer is not held for the rest of the list.
        let flags =
            if matches!(self.posted.queue.back(), Some(Posted::Write { .. })) { SIGNALLED } else { 0 };
        let len = head.len() + payload.as_ref().map_or(0, Slice::size);
        let copied = payload.take_if(|_| len <= WANTED_INLINE);
        let rest = payload.as_ref().map_or(NOTHING, |slice| self.entry(slice));
        self.endpoint.stage_send_with(&[head, copied.as_ref().map_or(&[], Slice::bytes)], rest, flags);
        self.posted.queue.push_back(Posted::Send { len, payload });
    }

    pub fn stage_write(&mut self, from: Slice, to: Remote) {
        self.endpoint.stage(sys::ibv_wr_opcode::IBV_WR_RDMA_WRITE, 0, [self.entry(&from), NOTHING], to);
        self.posted.queue.push_back(Posted::Write { from });
    }

    pub fn stage_read(&mut self, tag: u64, into: Slice, from: Remote) {
        self.endpoint.stage(
            sys::ibv_wr_opcode::IBV_WR_RDMA_READ,
            SIGNALLED,
            [self.entry(&into), NOTHING],
            from,
        );
        self.posted.queue.push_back(Posted::Read { tag, into });
    }

    /// Begins a write or a read whose far end lies in several pieces, which may be more than the send queue holds.
    pub fn scatter(&mut self, transfer: Posted, pieces: impl Iterator<Item = (Remote, usize)>) {
        assert!(!self.is_scattering());
        self.pieces.extend(pieces);
        assert!(
            self.pieces.iter().map(|(_, len)| len).sum::<usize>() == transfer.size() && transfer.size() > 0
        );
        self.posted.scattered = Some(transfer);
    }

    pub fn is_scattering(&self) -> bool {
        self.posted.scattered.is_some()
    }

    /// Stages as many of those pieces as fit. Returns whether none is left.
    pub fn stage_pieces(&mut self) -> bool {
        let (opcode, mut entry) = match &self.posted.scattered {
            Some(Posted::Write { from }) => (sys::ibv_wr_opcode::IBV_WR_RDMA_WRITE, self.entry(from)),
            Some(Posted::Read { into, .. }) => (sys::ibv_wr_opcode::IBV_WR_RDMA_READ, self.entry(into)),
            _ => return true,
        };
        entry.addr += u64::from(entry.length) - self.pieces.iter().map(|&(_, len)| len as u64).sum::<u64>();
        while self.has_space(2, 0)
            && let Some((remote, len)) = self.pieces.pop_front()
        {
            let whole = self.posted.scattered.take_if(|_| self.pieces.is_empty());
            entry.length = narrow(len);
            self.endpoint.stage(
                opcode,
                if whole.is_some() { SIGNALLED } else { 0 },
                [entry, NOTHING],
                remote,
            );
            self.posted.queue.push_back(whole.unwrap_or(Posted::Bare));
            entry.addr += len as u64;
        }
        self.pieces.is_empty()
    }

    /// A write of nothing, which the peer's NIC acknowledges by itself and checks no key for.
    pub fn stage_probe(&mut self) {
        self.endpoint.stage(sys::ibv_wr_opcode::IBV_WR_RDMA_WRITE, 0, [NOTHING; 2], Remote::default());
        self.posted.queue.push_back(Posted::Bare);
    }

    fn entry(&self, slice: &Slice) -> sys::ibv_sge {
        sys::ibv_sge { addr: slice.address() as u64, length: narrow(slice.size()), lkey: self.arena_key }
    }

    pub fn complete(&mut self, through: u32) -> impl Iterator<Item = Posted> {
        self.posted.queue.drain(..self.endpoint.complete(through))
    }

    pub fn is_idle(&self) -> bool {
        self.posted.queue.is_empty()
    }

    /// The tags of the reads in flight.
    pub fn reads(&self) -> impl Iterator<Item = u64> {
        let tag_of = |posted: &Posted| if let Posted::Read { tag, .. } = posted { Some(*tag) } else { None };
        self.posted.queue.iter().chain(&self.posted.scattered).filter_map(tag_of)
    }
}
