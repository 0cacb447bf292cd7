//! One reliable connection: its message buffers, and the record of what its send queue holds.
//!
//! Invariant: memory that posted work may touch is held until that work completes or the queue pair is
//! destroyed. If the NIC will not destroy it, the memory is leaked.

use std::collections::VecDeque;
use std::io;
use std::mem::{self, ManuallyDrop};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rdma_mummy_sys as sys;

use super::cm::Id;
use super::nic::succeeded;
use super::verbs::{CompletionQueue, Registration, Use, created};
use nvmerail_proto::config::Pages;
use nvmerail_proto::limits::{MAX_KEY, narrow};
use nvmerail_proto::wire::{CREDITS, MAX_INLINE, Remote};
use nvmerail_sys::memory::{Region, Slice};

pub const SEND_DEPTH: usize = 64;
/// The largest frame: a PUT with the longest key and an inline value.
const MESSAGE: usize = MAX_KEY + MAX_INLINE + 256;
const WANTED_INLINE: u32 = 128;
const IS_RECEIVE: u64 = 1 << 31;

/// What a completion's id says: whose it is, and which receive or how much of the send queue.
pub enum Work {
    Receive { index: usize },
    Send { through: u32 },
}

pub fn decode(id: u64) -> (u32, Work) {
    let index: u32 = narrow(id & (IS_RECEIVE - 1));
    let work = if id & IS_RECEIVE == 0 {
        Work::Send { through: index }
    } else {
        Work::Receive { index: index as usize }
    };
    ((id >> 32) as u32, work)
}

/// A work request on the send queue, with the memory that it may touch until it completes.
pub enum Posted {
    Send { len: usize },
    Write { from: Slice },
    Read { tag: u64, into: Slice },
    Probe,
}

impl Posted {
    pub fn size(&self) -> usize {
        match self {
            Self::Send { len } => *len,
            Self::Write { from: slice } | Self::Read { into: slice, .. } => slice.size(),
            Self::Probe => 0,
        }
    }
}

struct Messages {
    registration: Registration,
    region: Region,
}

/// The part of a queue pair that can move between threads: all but the arena memory that it holds.
pub struct Endpoint {
    /// `None` once it has been fenced.
    raw: Option<NonNull<sys::ibv_qp>>,
    pub id: Id,
    messages: ManuallyDrop<Messages>,
    owner: u64,
    max_inline: usize,
    /// Work requests staged or posted, and completed, since the start.
    issued: u64,
    completed: u64,
    staged: Vec<(sys::ibv_send_wr, sys::ibv_sge)>,
    /// `false` if the NIC would not let go, in which case its memory is leaked.
    released: bool,
    _completions: Arc<CompletionQueue>,
}

// SAFETY: the verbs objects may move between threads, and `staged` points only into registered memory.
unsafe impl Send for Endpoint {}

impl Endpoint {
    /// Creates the queue pair. `owner` comes back in each completion.
    pub fn new(
        id: Id,
        completions: &Arc<CompletionQueue>,
        receives: usize,
        owner: u32,
    ) -> Result<Self, (Id, io::Error)> {
        let prepare = || {
            let region = Region::map((SEND_DEPTH + receives) * MESSAGE, Pages::Small, None, &mut Vec::new());
            let region = region.map_err(io::Error::other)?;
            // SAFETY: `Messages` drops the registration before the region.
            let registration = unsafe { Registration::new(&completions.domain, &region, Use::Messages) }?;
            let create = |inline| create(&id, completions, receives, inline);
            let (raw, max_inline) = create(WANTED_INLINE).or_else(|_| create(0))?;
            Ok((Messages { registration, region }, raw, max_inline))
        };
        let (messages, raw, max_inline) = match prepare() {
            Ok(prepared) => prepared,
            Err(error) => return Err((id, error)),
        };
        Ok(Self {
            raw: Some(raw),
            id,
            messages: ManuallyDrop::new(messages),
            owner: u64::from(owner) << 32,
            max_inline,
            issued: 0,
            completed: 0,
            staged: Vec::with_capacity(SEND_DEPTH),
            released: false,
            _completions: Arc::clone(completions),
        })
    }

    fn qp(&self) -> io::Result<*mut sys::ibv_qp> {
        self.raw.map(NonNull::as_ptr).ok_or_else(|| io::ErrorKind::NotConnected.into())
    }

    fn buffer(&self, index: usize) -> *mut u8 {
        assert!((index + 1) * MESSAGE <= self.messages.region.size());
        self.messages.region.base().as_ptr().wrapping_add(index * MESSAGE)
    }

    pub fn post_receive(&mut self, index: usize) -> io::Result<()> {
        let address = self.buffer(SEND_DEPTH + index) as u64;
        let mut entry = sys::ibv_sge {
            addr: address,
            length: narrow(MESSAGE),
            lkey: self.messages.registration.local_key,
        };
        let wr_id = self.owner | IS_RECEIVE | index as u64;
        let mut request =
            sys::ibv_recv_wr { wr_id, next: ptr::null_mut(), sg_list: &raw mut entry, num_sge: 1 };
        // SAFETY: the buffer is registered and outlives the queue pair; `&mut self` ends any borrow of it.
        succeeded(unsafe { sys::ibv_post_recv(self.qp()?, &raw mut request, &mut ptr::null_mut()) })
    }

    /// # Safety
    /// The receive in buffer `index` has completed and has not been posted again.
    pub unsafe fn received(&self, index: usize, len: usize) -> &[u8] {
        // SAFETY: the buffer lies in our region, and the caller knows that the NIC is done with it.
        unsafe { std::slice::from_raw_parts(self.buffer(SEND_DEPTH + index), len.min(MESSAGE)) }
    }

    pub fn free_entries(&self) -> usize {
        SEND_DEPTH - narrow::<usize, _>(self.issued - self.completed)
    }

    pub fn stage_send(&mut self, head: &[u8], inline: &[u8]) {
        let (buffer, len) = (self.buffer(narrow(self.issued % SEND_DEPTH as u64)), head.len() + inline.len());
        assert!(self.free_entries() > 0 && len <= MESSAGE);
        // SAFETY: the queue is not full, so the work request that last used this buffer has completed.
        let bytes = unsafe { std::slice::from_raw_parts_mut(buffer, len) };
        bytes[..head.len()].copy_from_slice(head);
        bytes[head.len()..].copy_from_slice(inline);
        let flags = if len <= self.max_inline { sys::ibv_send_flags::IBV_SEND_INLINE.0 } else { 0 };
        let entry = sys::ibv_sge {
            addr: buffer as u64,
            length: narrow(len),
            lkey: self.messages.registration.local_key,
        };
        self.stage(sys::ibv_wr_opcode::IBV_WR_SEND, flags, entry, Remote::default());
    }

    fn stage(&mut self, opcode: u32, flags: u32, entry: sys::ibv_sge, remote: Remote) {
        assert!(self.free_entries() > 0);
        // SAFETY: all-zero is a valid work request.
        let mut request: sys::ibv_send_wr = unsafe { mem::zeroed() };
        request.wr_id = self.owner | (self.issued % IS_RECEIVE);
        // Some NICs take an entry of length 0 for one of 2 GiB, so an empty request has none.
        request.num_sge = (entry.length > 0).into();
        request.opcode = opcode;
        request.send_flags = flags;
        request.wr.rdma = sys::rdma_t { remote_addr: remote.address, rkey: remote.key };
        self.staged.push((request, entry));
        self.issued += 1;
    }

    /// Posts what is staged with one doorbell. After an error only fencing is left.
    pub fn post(&mut self) -> io::Result<bool> {
        let Some((last, _)) = self.staged.last_mut() else { return Ok(false) };
        // The queue's entries come free only through a completion, so a list always ends in one.
        last.send_flags |= sys::ibv_send_flags::IBV_SEND_SIGNALED.0;
        let mut next = ptr::null_mut();
        for (request, entry) in self.staged.iter_mut().rev() {
            (request.sg_list, request.next) = (entry, next);
            next = request;
        }
        // SAFETY: the list is linked through `staged`, and the memory that it names is registered
        // and is held, by us or by a `QueuePair`, until it completes or the queue pair is gone.
        let outcome = succeeded(unsafe { sys::ibv_post_send(self.qp()?, next, &mut ptr::null_mut()) });
        self.staged.clear();
        outcome.map(|()| true)
    }

    /// Frees the send queue up to a completion. Returns how many work requests that was.
    pub fn complete(&mut self, through: u32) -> usize {
        let count = (u64::from(through) + 1).wrapping_sub(self.completed) % IS_RECEIVE;
        assert!(count <= self.issued - self.completed, "a completion for work that was never posted");
        self.completed += count;
        narrow(count)
    }

    /// Destroys the queue pair. `true` means that the NIC can no longer touch any memory through it.
    pub fn fence(&mut self) -> bool {
        if let Some(raw) = self.raw.take() {
            // SAFETY: both are alive. `rdma_destroy_qp` would hide a failure, so we do its work.
            self.released = unsafe {
                sys::rdma_disconnect(self.id.raw.as_ptr());
                self.id.raw.as_mut().qp = ptr::null_mut();
                matches!(sys::ibv_destroy_qp(raw.as_ptr()), 0 | libc::EIO | libc::ENODEV)
            };
        }
        self.released
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if self.fence() {
            // SAFETY: this is the only place that drops it.
            unsafe { ManuallyDrop::drop(&mut self.messages) };
        }
    }
}

fn create(
    id: &Id,
    completions: &CompletionQueue,
    receives: usize,
    inline: u32,
) -> io::Result<(NonNull<sys::ibv_qp>, usize)> {
    // SAFETY: all-zero is a valid set of attributes.
    let mut attributes: sys::ibv_qp_init_attr = unsafe { mem::zeroed() };
    attributes.send_cq = completions.raw.as_ptr();
    attributes.recv_cq = completions.raw.as_ptr();
    attributes.qp_type = sys::ibv_qp_type::IBV_QPT_RC;
    attributes.cap = sys::ibv_qp_cap {
        max_send_wr: narrow(SEND_DEPTH),
        max_recv_wr: narrow(receives),
        max_send_sge: 1,
        max_recv_sge: 1,
        max_inline_data: inline,
    };
    // SAFETY: the id, the domain and the queue are alive, and on the same NIC.
    let raw = unsafe {
        succeeded(sys::rdma_create_qp(
            id.raw.as_ptr(),
            completions.domain.raw.as_ptr(),
            &raw mut attributes,
        ))?;
        created(id.raw.as_ref().qp)?
    };
    Ok((raw, attributes.cap.max_inline_data.min(inline) as usize))
}

/// A node's queue pair, which also moves arena memory and holds it while it is in flight.
pub struct QueuePair {
    pub endpoint: Endpoint,
    posted: VecDeque<Posted>,
    arena_key: u32,
}

impl QueuePair {
    pub fn new(endpoint: Endpoint, arena: &Registration) -> Self {
        Self { endpoint, posted: VecDeque::with_capacity(SEND_DEPTH), arena_key: arena.local_key }
    }

    pub fn stage_send(&mut self, head: &[u8], inline: &[u8]) {
        let follows_write = matches!(self.posted.back(), Some(Posted::Write { .. }));
        self.endpoint.stage_send(head, inline);
        self.posted.push_back(Posted::Send { len: head.len() + inline.len() });
        // A completion of its own, so that the write's buffer is not held for the rest of the list.
        if follows_write && let Some((request, _)) = self.endpoint.staged.last_mut() {
            request.send_flags |= sys::ibv_send_flags::IBV_SEND_SIGNALED.0;
        }
    }

    pub fn stage_write(&mut self, from: Slice, to: Remote) {
        self.endpoint.stage(sys::ibv_wr_opcode::IBV_WR_RDMA_WRITE, 0, self.entry(&from), to);
        self.posted.push_back(Posted::Write { from });
    }

    pub fn stage_read(&mut self, tag: u64, into: Slice, from: Remote) {
        let signalled = sys::ibv_send_flags::IBV_SEND_SIGNALED.0;
        self.endpoint.stage(sys::ibv_wr_opcode::IBV_WR_RDMA_READ, signalled, self.entry(&into), from);
        self.posted.push_back(Posted::Read { tag, into });
    }

    /// A write of nothing, which the peer's NIC acknowledges by itself and checks no key for.
    pub fn stage_probe(&mut self) {
        let nothing = sys::ibv_sge { addr: 0, length: 0, lkey: 0 };
        self.endpoint.stage(sys::ibv_wr_opcode::IBV_WR_RDMA_WRITE, 0, nothing, Remote::default());
        self.posted.push_back(Posted::Probe);
    }

    fn entry(&self, slice: &Slice) -> sys::ibv_sge {
        sys::ibv_sge { addr: slice.address() as u64, length: narrow(slice.size()), lkey: self.arena_key }
    }

    pub fn complete(&mut self, through: u32) -> impl Iterator<Item = Posted> {
        self.posted.drain(..self.endpoint.complete(through))
    }

    pub fn is_idle(&self) -> bool {
        self.posted.is_empty()
    }

    /// The tags of the reads in flight.
    pub fn reads(&self) -> impl Iterator<Item = u64> {
        self.posted
            .iter()
            .filter_map(|posted| if let Posted::Read { tag, .. } = posted { Some(*tag) } else { None })
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        if !self.endpoint.fence() {
            tracing::error!("an RDMA queue pair could not be destroyed; its buffers stay out of use");
            mem::forget(mem::take(&mut self.posted));
        }
    }
}

/// Every request, and the two credit frames that can be on their way beside them.
pub const RECEIVES: usize = CREDITS + 2;

pub const COMPLETIONS_PER_CONNECTION: usize = RECEIVES + SEND_DEPTH;
/// The message buffers of a connection at the node.
pub const MESSAGE_BYTES: usize = (RECEIVES + SEND_DEPTH) * MESSAGE;
