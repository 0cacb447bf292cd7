//! Owners for the verbs objects: a protection domain, registered memory and a completion queue.

use std::io;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rdma_mummy_sys as sys;
use sys::ibv_access_flags as access;

use super::nic::{EventFlag, Nic, succeeded};
use nvmerail_proto::config::RdmaConfig;
use nvmerail_proto::limits::narrow;
use nvmerail_proto::stats::{FailedCompletions, RETRIES_EXCEEDED};
use nvmerail_sys::memory::Region;

/// From `infiniband/verbs.h`. It is an optional flag, which only `ibv_reg_mr_iova2` passes on.
const RELAXED_ORDERING: u32 = 1 << 20;
const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;
const MAX_READS: i32 = 16;
pub const POLL_BATCH: usize = 64;

pub fn created<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

pub struct Domain {
    pub nic: Arc<Nic>,
    pub(super) raw: NonNull<sys::ibv_pd>,
    /// The RDMA READs that this NIC can have outstanding, and can answer at once.
    pub reads_out: u8,
    pub reads_in: u8,
    pub max_completions: usize,
    /// 0 if it cannot share receives. On iWARP it must not: a send that finds none ends the connection.
    pub max_shared_receives: usize,
    /// Soft-RoCE never completes a shared receive whose sender dies in the middle of a message.
    pub loses_shared_receives: bool,
    is_iwarp: bool,
    relaxed_ordering: bool,
}

// SAFETY: libibverbs lets any thread use a protection domain.
unsafe impl Send for Domain {}
// SAFETY: as above.
unsafe impl Sync for Domain {}

impl Domain {
    pub fn new(nic: Arc<Nic>, settings: RdmaConfig) -> io::Result<Arc<Self>> {
        nic.check()?;
        let context = nic.context.as_ptr();
        let mut limits = MaybeUninit::<sys::ibv_device_attr>::zeroed();
        // SAFETY: the context is open and has a device, and all-zero is a valid `ibv_device_attr`.
        let (limits, transport, raw) = unsafe {
            succeeded(sys::ibv_query_device(context, limits.as_mut_ptr()))?;
            (limits.assume_init(), (*(*context).device).transport_type, created(sys::ibv_alloc_pd(context))?)
        };
        let is_iwarp = transport == sys::ibv_transport_type::IBV_TRANSPORT_IWARP;
        let can_share = limits.max_srq > 0 && !is_iwarp;
        Ok(Arc::new(Self {
            nic,
            raw,
            reads_out: narrow(limits.max_qp_init_rd_atom.clamp(0, MAX_READS)),
            reads_in: narrow(limits.max_qp_rd_atom.clamp(0, MAX_READS)),
            max_completions: narrow(limits.max_cqe.max(0)),
            max_shared_receives: if can_share { narrow(limits.max_srq_wr.max(0)) } else { 0 },
            loses_shared_receives: limits.vendor_id == SOFT_ROCE_VENDOR,
            is_iwarp,
            relaxed_ordering: settings.relaxed_ordering,
        }))
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: everything made in this domain holds it, so nothing is left.
        unsafe { sys::ibv_dealloc_pd(self.raw.as_ptr()) };
    }
}

#[derive(Clone, Copy)]
pub enum Use {
    Messages,
    Arena,
    ClientBuffers,
    /// A client's memory that may only be read.
    ClientSource,
}

fn access_flags(purpose: Use, is_iwarp: bool, relaxed_ordering: bool) -> u32 {
    let (local_write, remote_write, remote_read) = (
        access::IBV_ACCESS_LOCAL_WRITE.0,
        access::IBV_ACCESS_REMOTE_WRITE.0,
        access::IBV_ACCESS_REMOTE_READ.0,
    );
    let rights = match purpose {
        // iWARP delivers a READ as a remote write.
        Use::Arena if is_iwarp => local_write | remote_write,
        Use::Messages | Use::Arena => local_write,
        Use::ClientBuffers => local_write | remote_write | remote_read,
        Use::ClientSource => remote_read,
    };
    rights | if relaxed_ordering { RELAXED_ORDERING } else { 0 }
}

pub struct Registration {
    raw: NonNull<sys::ibv_mr>,
    pub domain: Arc<Domain>,
    pub local_key: u32,
    pub remote_key: u32,
}

// SAFETY: libibverbs lets any thread deregister memory.
unsafe impl Send for Registration {}
// SAFETY: a shared one only gives out its keys.
unsafe impl Sync for Registration {}

impl Registration {
    /// # Safety
    /// The region must outlive the registration.
    pub unsafe fn new(domain: &Arc<Domain>, region: &Region, purpose: Use) -> io::Result<Self> {
        let flags = access_flags(purpose, domain.is_iwarp, domain.relaxed_ordering);
        let start = region.base().as_ptr();
        // SAFETY: the range is the region's, and a registration that succeeded is readable.
        unsafe {
            let raw =
                sys::ibv_reg_mr_iova2(domain.raw.as_ptr(), start.cast(), region.size(), start as u64, flags);
            let raw = created(raw)?;
            Ok(Self {
                raw,
                domain: Arc::clone(domain),
                local_key: raw.as_ref().lkey,
                remote_key: raw.as_ref().rkey,
            })
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: we registered it, and do so only once.
        unsafe { sys::ibv_dereg_mr(self.raw.as_ptr()) };
    }
}

#[derive(Clone, Copy)]
pub struct WorkCompletion {
    pub id: u64,
    /// The number of its queue pair.
    pub queue_pair: u32,
    /// The bytes received, or the verbs status. The opcode is not valid on error, so `id` tells all.
    pub outcome: Result<usize, u32>,
}

pub struct CompletionQueue {
    pub(super) raw: NonNull<sys::ibv_cq>,
    channel: NonNull<sys::ibv_comp_channel>,
    is_broken: EventFlag,
    pub domain: Arc<Domain>,
}

// SAFETY: libibverbs locks a completion queue itself.
unsafe impl Send for CompletionQueue {}
// SAFETY: as above.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    /// It is never resized: Broadcom's driver spins meanwhile, and frees the live queue if the kernel refuses.
    pub fn new(domain: &Arc<Domain>, entries: usize) -> io::Result<Arc<Self>> {
        let (context, entries) = (domain.nic.context.as_ptr(), narrow(entries));
        // SAFETY: the context is open, and the channel is destroyed only if no queue came to use it.
        let queue = unsafe {
            let channel = created(sys::ibv_create_comp_channel(context))?;
            let raw = created(sys::ibv_create_cq(context, entries, ptr::null_mut(), channel.as_ptr(), 0));
            let raw = raw.inspect_err(|_| _ = sys::ibv_destroy_comp_channel(channel.as_ptr()))?;
            Self { raw, channel, is_broken: EventFlag::of(raw), domain: Arc::clone(domain) }
        };
        rustix::io::ioctl_fionbio(queue.fd(), true)?;
        Ok(Arc::new(queue))
    }

    /// Whether nothing can be expected of it any more, not even failed completions.
    pub fn is_dead(&self) -> bool {
        self.is_broken.is_raised() || self.domain.nic.is_lost()
    }

    /// Passes one batch of completions to `each`. Returns how many there were.
    pub fn poll(&self, mut each: impl FnMut(WorkCompletion)) -> usize {
        let mut batch = [const { MaybeUninit::<sys::ibv_wc>::uninit() }; POLL_BATCH];
        // SAFETY: the queue is alive, and `batch` holds as many as we ask for.
        let count =
            unsafe { sys::ibv_poll_cq(self.raw.as_ptr(), narrow(POLL_BATCH), batch.as_mut_ptr().cast()) };
        // Some drivers have by then consumed good completions, which no one will see.
        let Ok(count) = usize::try_from(count) else {
            if self.is_broken.raise() {
                tracing::error!(
                    "polling an RDMA completion queue failed, so its connections end; see the kernel's log"
                );
            }
            return 0;
        };
        for entry in batch[..count].iter().map(MaybeUninit::as_ptr) {
            // SAFETY: the id, queue pair and status are always filled in, and the length on a good receive.
            each(unsafe {
                let outcome = match (*entry).status {
                    sys::ibv_wc_status::IBV_WC_SUCCESS
                        if (*entry).opcode == sys::ibv_wc_opcode::IBV_WC_RECV =>
                    {
                        Ok((*entry).byte_len as usize)
                    }
                    sys::ibv_wc_status::IBV_WC_SUCCESS => Ok(0),
                    status => Err(status),
                };
                WorkCompletion { id: (*entry).wr_id, queue_pair: (*entry).qp_num, outcome }
            });
        }
        count
    }

    /// Makes [`fd`](Self::fd) readable at the next completion.
    pub fn arm(&self) {
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel serves only this queue, and each event taken is acknowledged.
        unsafe {
            while sys::ibv_get_cq_event(self.channel.as_ptr(), &raw mut queue, &raw mut context) == 0 {
                sys::ibv_ack_cq_events(self.raw.as_ptr(), 1);
            }
            sys::ibv_req_notify_cq(self.raw.as_ptr(), 0);
        }
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel, and so its descriptor, lives as long as `self`.
        unsafe { BorrowedFd::borrow_raw(self.channel.as_ref().fd) }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: every queue pair holds this queue, so none is left, and all events are acknowledged.
        unsafe {
            sys::ibv_destroy_cq(self.raw.as_ptr());
            sys::ibv_destroy_comp_channel(self.channel.as_ptr());
        }
    }
}

/// Counts a failed completion, and warns of it unless it is a flush.
pub fn note_failure(counts: &FailedCompletions, status: u32, nic: &Nic, peer: Option<SocketAddr>) {
    let Some(name) = counts.count(status) else { return };
    let peer = peer.map_or_else(|| "a peer that has left".to_owned(), |peer| peer.to_string());
    let advice = match name {
        RETRIES_EXCEEDED => {
            "check that it is up, and then the cables, the lossless class and the ACK timeout"
        }
        _ => "unless it was just killed, see the kernel's log at both ends",
    };
    tracing::warn!(nic = nic.name(), "an RDMA transfer with {peer} failed with {name}; {advice}");
}

pub fn failed_with(status: u32) -> io::Error {
    // SAFETY: the library returns a string constant, or null if it is not loaded.
    let name = unsafe { sys::ibv_wc_status_str(status).as_ref().map(|name| std::ffi::CStr::from_ptr(name)) };
    io::Error::other(format!("the RDMA connection failed: {}", name.unwrap_or_default().to_string_lossy()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_client_can_reach_the_arena_except_where_iwarp_needs_it() {
        assert_eq!(access_flags(Use::Arena, false, false), access::IBV_ACCESS_LOCAL_WRITE.0);
        assert_eq!(access_flags(Use::Arena, true, false) & access::IBV_ACCESS_REMOTE_READ.0, 0);
    }

    #[test]
    fn failures_are_counted_under_the_library_s_names() {
        use sys::ibv_wc_status::*;
        let counts = FailedCompletions::default();
        let statuses =
            [IBV_WC_WR_FLUSH_ERR, IBV_WC_RETRY_EXC_ERR, IBV_WC_REM_ACCESS_ERR, IBV_WC_GENERAL_ERR, 99];
        let names =
            [None, Some("retry_exc_err"), Some("rem_access_err"), Some("general_err"), Some("unknown")];
        assert_eq!((statuses.map(|status| counts.count(status)), counts.read().len()), (names, 5));
    }

    #[test]
    fn relaxed_ordering_is_the_library_s_flag() {
        let added = access_flags(Use::Arena, false, true) ^ access_flags(Use::Arena, false, false);
        assert_eq!(added, access::IBV_ACCESS_RELAXED_ORDERING.0);
    }
}
