//! What one worker has on one NIC: a completion queue, and a registration of its arena.

use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use crate::MAX_CONNECTIONS;
use nvmerail_net::rdma::nic::Nic;
use nvmerail_net::rdma::queue_pair::COMPLETIONS_PER_CONNECTION;
use nvmerail_net::rdma::verbs::{CompletionQueue, Domain, Registration, Use};
use nvmerail_proto::config::RdmaConfig;
use nvmerail_sys::memory::Region;

pub struct Port {
    pub completions: Arc<CompletionQueue>,
    pub arena: Registration,
    _region: Arc<Region>,
}

impl Port {
    pub fn open(nic: Arc<Nic>, settings: RdmaConfig, region: Arc<Region>) -> io::Result<Self> {
        let domain = Domain::new(nic, settings)?;
        let completions = CompletionQueue::growing(
            &domain,
            4 * COMPLETIONS_PER_CONNECTION,
            MAX_CONNECTIONS * COMPLETIONS_PER_CONNECTION,
        )?;
        // SAFETY: the port holds the region, and drops it after the registration.
        let arena = unsafe { Registration::new(&domain, &region, Use::Arena) }?;
        Ok(Self { completions, arena, _region: region })
    }

    /// Pinning a large arena takes too long for a worker that is serving.
    pub fn open_in_background(
        nic: Arc<Nic>,
        settings: RdmaConfig,
        region: Arc<Region>,
    ) -> io::Result<JoinHandle<io::Result<Self>>> {
        thread::Builder::new().name("rdma-open".to_owned()).spawn(move || Self::open(nic, settings, region))
    }

    /// So does unpinning it.
    pub fn close_in_background(self) {
        if let Err(error) = thread::Builder::new().name("rdma-close".to_owned()).spawn(move || drop(self)) {
            tracing::warn!("a worker paused to let go of a NIC, since no thread would start ({error})");
        }
    }

    pub fn is_on(&self, nic: &Arc<Nic>) -> bool {
        Arc::ptr_eq(&self.arena.domain.nic, nic)
    }
}
