//! What one worker has on one NIC: its queues, and a registration of its arena.

use std::io;
use std::sync::Arc;

use crate::ListenError;
use nvmerail_net::rdma::messages::SharedReceives;
use nvmerail_net::rdma::nic::Nic;
use nvmerail_net::rdma::verbs::{CompletionQueue, Domain, POLL_BATCH, Registration, Use, WorkCompletion};
use nvmerail_proto::config::{RdmaConfig, Switch};
use nvmerail_proto::queue_sizes::{OWN_RECEIVES, QueueSizes};
use nvmerail_proto::stats::Counter;
use nvmerail_sys::host::memlock_limit;
use nvmerail_sys::memory::Region;

/// What all ports of one worker are made from.
pub struct PortPlan {
    pub settings: RdmaConfig,
    pub region: Arc<Region>,
    /// What the queues of one may pin.
    pub queue_bytes: usize,
}

pub struct Port {
    pub sizes: QueueSizes,
    pub receives: Option<Arc<SharedReceives>>,
    pub completions: Arc<CompletionQueue>,
    /// The completions polled, where finding the queue empty counts as a whole queue of them.
    polled: Counter,
    pub arena: Registration,
    _region: Arc<Region>,
}

struct Queues {
    sizes: QueueSizes,
    receives: Option<Arc<SharedReceives>>,
    completions: Arc<CompletionQueue>,
}

impl Queues {
    /// As large as the memlock limit and the NIC allow.
    fn new(domain: &Arc<Domain>, shares: bool, plan: &PortPlan, notes: &mut Vec<String>) -> io::Result<Self> {
        let most = QueueSizes::full(shares).on_nic(domain.max_completions, domain.max_shared_receives);
        let (mut sizes, mut refusal) = (most.within(plan.queue_bytes), None);
        let completions = loop {
            match (CompletionQueue::new(domain, sizes.completions()), sizes.halved()) {
                (Err(error), Some(half)) => (sizes, refusal) = (half, Some(error)),
                (made, _) => break made?,
            }
        };
        let share = |count| SharedReceives::new(domain, count, plan.region.numa_node());
        let receives = sizes.shared_receives.map(share).transpose()?;
        if sizes != most {
            let why = match refusal {
                Some(error) => {
                    format!("the NIC made no larger completion queue ({error}); see the kernel's log")
                }
                None => format!("the memlock limit is {}; raise it", memlock_limit()),
            };
            notes.push(format!(
                "a worker takes only {} RDMA connections on each NIC, because {why}",
                sizes.queue_pairs
            ));
        }
        Ok(Self { sizes, receives, completions })
    }
}

impl Port {
    /// If it has to settle for less than the NIC could do, it adds that to `notes`.
    pub fn open(nic: Arc<Nic>, plan: &PortPlan, notes: &mut Vec<String>) -> Result<Arc<Self>, ListenError> {
        let domain = Domain::new(nic, plan.settings).map_err(ListenError::RdmaQueues)?;
        // SAFETY: the port holds the region, and drops it after the registration.
        let arena =
            unsafe { Registration::new(&domain, &plan.region, Use::Arena) }.map_err(ListenError::Register)?;
        let can_share = domain.max_shared_receives >= OWN_RECEIVES;
        let shared = plan.settings.shared_receive_queue;
        if shared == Switch::On && !can_share {
            return Err(ListenError::NoSharedReceives(domain.nic.name()));
        }
        let shares = match shared {
            Switch::Auto => can_share && !domain.loses_shared_receives,
            asked => asked == Switch::On,
        };
        let queues = match Queues::new(&domain, shares, plan, notes) {
            Err(error) if shares && shared == Switch::Auto => {
                let queues = Queues::new(&domain, false, plan, notes);
                notes.extend(queues.is_ok().then(|| {
                    format!(
                        "fell back to receives for each connection: the NIC made no shared queue ({error})"
                    )
                }));
                queues
            }
            made => made,
        };
        let Queues { sizes, receives, completions } = queues.map_err(ListenError::RdmaQueues)?;
        let _region = Arc::clone(&plan.region);
        Ok(Arc::new(Self { sizes, receives, completions, polled: Counter::default(), arena, _region }))
    }

    pub fn nic(&self) -> &Arc<Nic> {
        &self.arena.domain.nic
    }

    pub fn is_dead(&self) -> bool {
        self.completions.is_dead() || self.receives.as_ref().is_some_and(|queue| queue.is_broken())
    }

    /// Only the worker calls it.
    pub fn poll(&self, each: impl FnMut(WorkCompletion)) -> usize {
        let count = self.completions.poll(each);
        self.polled.add(if count < POLL_BATCH { self.sizes.completions() } else { count } as u64);
        count
    }

    /// For [`has_polled`](Self::has_polled). It allows for a poll that is under way.
    pub fn mark(&self) -> u64 {
        self.polled.get() + 2 * self.sizes.completions() as u64
    }

    /// Whether the worker has taken every completion that was in the queue at the mark.
    pub fn has_polled(&self, mark: u64) -> bool {
        self.polled.get() >= mark
    }
}
