//! One end of a reliable connection: its queue pair and its message buffers.
//!
//! Invariant: the buffers are held until the queue pair is destroyed. If the NIC will not destroy it,
//! they are leaked.

use std::io;
use std::mem::{self, ManuallyDrop};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use rdma_mummy_sys as sys;

use super::cm::Id;
use super::messages::{IS_RECEIVE, Messages, SharedReceives, is_destroyed};
use super::nic::{EventFlag, succeeded};
use super::send_ring::SendRing;
use super::verbs::{CompletionQueue, created};
use nvmerail_proto::limits::narrow;
use nvmerail_proto::queue_sizes::{MESSAGE, SEND_DEPTH};
use nvmerail_proto::wire::Remote;

pub(super) const WANTED_INLINE: usize = 128;
pub(super) const NOTHING: sys::ibv_sge = sys::ibv_sge { addr: 0, length: 0, lkey: 0 };

static MADE: AtomicU32 = AtomicU32::new(1);

pub enum Receives {
    Own(usize),
    Shared(Arc<SharedReceives>),
}

pub struct Endpoint {
    /// `None` once it has been fenced.
    raw: Option<NonNull<sys::ibv_qp>>,
    /// What its completions carry. It is unique on its NIC.
    pub number: u32,
    /// The high half of its work requests' ids, since a driver may reuse `number` at once. Never 0.
    owner: u64,
    pub id: Arc<Id>,
    receives: Receives,
    took_last_receive: EventFlag,
    /// Its own receives, and from `ring_start` on what it sends.
    messages: ManuallyDrop<Messages>,
    ring_start: usize,
    ring: SendRing,
    max_inline: usize,
    /// Work requests staged or posted, and completed, since the start.
    issued: u64,
    completed: u64,
    staged: Vec<(sys::ibv_send_wr, [sys::ibv_sge; 2])>,
    /// `false` if the NIC would not let go, in which case its memory is leaked.
    released: bool,
    _completions: Arc<CompletionQueue>,
}

// SAFETY: the verbs objects may move between threads, and `staged` points only into registered memory.
unsafe impl Send for Endpoint {}

impl Endpoint {
    /// Creates the queue pair, with its own receives posted. It sends from a ring of `ring_bytes`.
    pub fn new(
        id: &Arc<Id>,
        completions: &Arc<CompletionQueue>,
        receives: Receives,
        ring_bytes: usize,
        numa_node: Option<usize>,
    ) -> io::Result<Self> {
        let own = if let Receives::Own(count) = receives { count } else { 0 };
        let messages = Messages::new(&completions.domain, own * MESSAGE + ring_bytes, numa_node)?;
        let create = |inline| create(id, completions, &receives, inline);
        let (raw, max_inline) = create(narrow(WANTED_INLINE)).or_else(|_| create(0))?;
        let mut endpoint = Self {
            raw: Some(raw),
            // SAFETY: the queue pair was just created.
            number: unsafe { raw.as_ref().qp_num },
            owner: u64::from(MADE.fetch_add(1, Ordering::Relaxed).max(1)) << 32,
            id: Arc::clone(id),
            receives,
            took_last_receive: EventFlag::of(raw),
            messages: ManuallyDrop::new(messages),
            ring_start: own * MESSAGE,
            ring: SendRing::new(ring_bytes),
            max_inline,
            issued: 0,
            completed: 0,
            staged: Vec::with_capacity(SEND_DEPTH),
            released: false,
            _completions: Arc::clone(completions),
        };
        (0..own).try_for_each(|index| endpoint.post_own_receive(index))?;
        Ok(endpoint)
    }

    /// `false` for a completion of an earlier queue pair with the same number. A shared receive is no one's.
    #[inline]
    pub fn may_have_posted(&self, id: u64) -> bool {
        [0, self.owner].contains(&(id >> 32 << 32))
    }

    fn qp(&self) -> io::Result<*mut sys::ibv_qp> {
        self.raw.map(NonNull::as_ptr).ok_or_else(|| io::ErrorKind::NotConnected.into())
    }

    /// It does nothing for a shared receive, which is posted again even if its queue pair is gone.
    pub fn post_own_receive(&mut self, index: usize) -> io::Result<()> {
        let (Receives::Own(_), raw) = (&self.receives, self.qp()?) else { return Ok(()) };
        // SAFETY: the buffer is registered and outlives the queue pair; `&mut self` ends any borrow of it.
        self.messages.receive(self.owner, index, |request| unsafe {
            sys::ibv_post_recv(raw, request, &mut ptr::null_mut())
        })
    }

    /// # Safety
    /// The receive in buffer `index` has completed, and is not posted again while the bytes are borrowed.
    pub unsafe fn received(&self, index: usize, len: usize) -> &[u8] {
        let messages =
            if let Receives::Shared(queue) = &self.receives { &queue.messages } else { &self.messages };
        // SAFETY: the caller's promise is the one that this needs.
        unsafe { messages.received(index, len) }
    }

    /// Whether it can stage this many work requests, of which one sends `len` bytes from the ring.
    pub fn has_space(&self, requests: usize, len: usize) -> bool {
        self.issued - self.completed + requests as u64 <= SEND_DEPTH as u64 && self.ring.has_space(len)
    }

    pub fn stage_send(&mut self, pieces: &[&[u8]]) {
        self.stage_send_with(pieces, NOTHING, 0);
    }

    /// Copies the pieces to the ring, and has the NIC append `rest` from where it lies.
    pub(super) fn stage_send_with(&mut self, pieces: &[&[u8]], rest: sys::ibv_sge, flags: u32) {
        let len = pieces.iter().map(|piece| piece.len()).sum();
        let offset = self.ring_start + self.ring.take(len);
        // SAFETY: the ring gives out only bytes whose last work request has completed.
        let mut free = unsafe { std::slice::from_raw_parts_mut(self.messages.address(offset, len), len) };
        for piece in pieces {
            free.split_off_mut(..piece.len()).expect("it fits them all").copy_from_slice(piece);
        }
        let is_inline = len <= self.max_inline && rest.length == 0;
        let flags = flags | if is_inline { sys::ibv_send_flags::IBV_SEND_INLINE.0 } else { 0 };
        let entries = [self.messages.entry(offset, len), rest];
        self.stage(sys::ibv_wr_opcode::IBV_WR_SEND, flags, entries, Remote::default());
    }

    pub(super) fn stage(&mut self, opcode: u32, flags: u32, entries: [sys::ibv_sge; 2], remote: Remote) {
        assert!(self.issued - self.completed < SEND_DEPTH as u64);
        // SAFETY: all-zero is a valid work request.
        let mut request: sys::ibv_send_wr = unsafe { mem::zeroed() };
        request.wr_id = self.owner | (self.issued % IS_RECEIVE);
        // Some NICs take an entry of length 0 for one of 2 GiB, so those are left out.
        request.num_sge = narrow(entries.iter().take_while(|entry| entry.length > 0).count());
        request.opcode = opcode;
        request.send_flags = flags;
        request.wr.rdma = sys::rdma_t { remote_addr: remote.address, rkey: remote.key };
        self.staged.push((request, entries));
        self.ring.note_staged(narrow(self.issued % SEND_DEPTH as u64));
        self.issued += 1;
    }

    /// Posts what is staged with one doorbell. After an error only fencing is left.
    pub fn post(&mut self) -> io::Result<bool> {
        let Some((last, _)) = self.staged.last_mut() else { return Ok(false) };
        // The queue's entries come free only through a completion, so a list always ends in one.
        last.send_flags |= sys::ibv_send_flags::IBV_SEND_SIGNALED.0;
        let mut next = ptr::null_mut();
        for (request, entries) in self.staged.iter_mut().rev() {
            (request.sg_list, request.next) = (entries.as_mut_ptr(), next);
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
        if self.completed == self.issued {
            self.ring.rewind();
        } else if count > 0 {
            self.ring.note_completed(narrow((self.completed - 1) % SEND_DEPTH as u64));
        }
        narrow(count)
    }

    /// Tells the peer, and has the NIC fail all further work.
    pub fn disconnect(&mut self) {
        // SAFETY: the id is alive. It fails only if the connection has ended or never began.
        unsafe { sys::rdma_disconnect(self.id.raw.as_ptr()) };
    }

    /// After a disconnect: whether each shared receive that it took has its completion.
    pub fn holds_no_shared_receive(&self) -> bool {
        matches!(self.receives, Receives::Own(_)) || self.took_last_receive.is_raised()
    }

    /// Destroys the queue pair. `true` means that the NIC can no longer touch any memory through it.
    pub fn fence(&mut self) -> bool {
        if let Some(raw) = self.raw.take() {
            self.disconnect();
            // SAFETY: both are alive. `rdma_destroy_qp` would hide a failure, so we do its work.
            self.released = unsafe {
                (*self.id.raw.as_ptr()).qp = ptr::null_mut();
                is_destroyed(sys::ibv_destroy_qp(raw.as_ptr()))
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
    receives: &Receives,
    inline: u32,
) -> io::Result<(NonNull<sys::ibv_qp>, usize)> {
    // SAFETY: all-zero is a valid set of attributes.
    let mut attributes: sys::ibv_qp_init_attr = unsafe { mem::zeroed() };
    attributes.send_cq = completions.raw.as_ptr();
    attributes.recv_cq = completions.raw.as_ptr();
    attributes.qp_type = sys::ibv_qp_type::IBV_QPT_RC;
    let cap = &mut attributes.cap;
    (cap.max_send_wr, cap.max_send_sge, cap.max_inline_data) = (narrow(SEND_DEPTH), 2, inline);
    match receives {
        Receives::Own(count) => (cap.max_recv_wr, cap.max_recv_sge) = (narrow(*count), 1),
        Receives::Shared(queue) => attributes.srq = queue.raw.as_ptr(),
    }
    // SAFETY: the id, the domain and the queues are alive, and on the same NIC.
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
