//! A running listener: it accepts, and tells the log and the status when it goes down or comes back.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::report::StatusSource;
use nvmerail_proto::config::{Address, Scheme};
use nvmerail_proto::os_error::check_descriptors;
use nvmerail_server::Acceptor;
use nvmerail_sys::host::topology::Topology;
use nvmerail_sys::host::{nic, port};

/// Asking the kernel for its interfaces is too slow to do for each client.
const NETWORK_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct RunningListener {
    pub address: Address,
    pub acceptor: Box<dyn Acceptor>,
    source: Arc<StatusSource>,
    next_network_check: Instant,
    network_fault: Option<String>,
    reported: Option<String>,
}

impl RunningListener {
    pub fn new(address: Address, acceptor: Box<dyn Acceptor>, source: Arc<StatusSource>) -> Self {
        Self {
            address,
            acceptor,
            source,
            next_network_check: Instant::now(),
            network_fault: None,
            reported: None,
        }
    }

    pub fn turn(&mut self, now: Instant) {
        self.acceptor.accept();
        if now >= self.next_network_check {
            (self.network_fault, self.next_network_check) =
                (self.check_network(), now + NETWORK_CHECK_INTERVAL);
        }
        let fault = self.acceptor.fault().or_else(|| self.network_fault.clone());
        if fault != self.reported {
            match &fault {
                Some(why) => tracing::error!("listener {} is down: {why}", self.address),
                None => tracing::warn!("listening on {} again", self.address),
            }
            self.source.set_listener_fault(&self.address, fault.clone());
            self.reported = fault;
        }
    }

    fn check_network(&self) -> Option<String> {
        if self.address.scheme() != Scheme::Rdma || !self.address.is_wildcard() {
            return nic::why_unreachable(self.acceptor.local());
        }
        let is_down = !port::is_any_rdma_port_up(&Topology::of_this_machine()) && check_descriptors().is_ok();
        is_down.then(|| "no RDMA NIC is up; check `rdma link`".to_owned())
    }
}
