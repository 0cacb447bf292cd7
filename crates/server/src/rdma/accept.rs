//! Listening with rdma_cm. A client's hello is the private data of its connection request.

use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use super::transport::{Newcomer, RdmaTransport};
use crate::accept_queues::AcceptQueues;
use crate::close_reason::report;
use crate::listener_group::ListenerGroup;
use crate::{Acceptor, Binding, HandshakeConfig, ListenError, Transport};
use nvmerail_net::rdma::cm::{Channel, EventKind, Id};
use nvmerail_net::rdma::lease::lost;
use nvmerail_net::rdma::nic::Nic;
use nvmerail_proto::config::{Address, RdmaConfig, Scheme};
use nvmerail_proto::os_error::explain;
use nvmerail_proto::wire::Hello;
use nvmerail_sys::host::wake::{Waker, Watch};
use nvmerail_sys::memory::Arena;

pub struct RdmaListeners {
    settings: RdmaConfig,
    accept_queues: Arc<AcceptQueues<(Newcomer, Hello)>>,
    /// Those that the workers register with at the start. Weak, so that they can be removed.
    nics: Vec<Weak<Nic>>,
}

impl RdmaListeners {
    pub fn new(settings: RdmaConfig, wakers: &[Arc<Waker>]) -> Self {
        Self { settings, accept_queues: Arc::new(AcceptQueues::new(wakers)), nics: Vec::new() }
    }
}

impl ListenerGroup for RdmaListeners {
    fn listen(&mut self, binding: &Binding) -> Result<Box<dyn Acceptor>, ListenError> {
        let address = Address::at(Scheme::Rdma, binding.place.clone());
        let unavailable = |cause| ListenError::NoRdma { address: address.clone(), cause };
        let channel = Channel::new().map_err(unavailable)?;
        let id = Id::new(&channel, self.settings.traffic_class).map_err(unavailable)?;
        let local = id.listen(binding.local, binding.only_ipv6).map_err(|cause| binding.refused(cause))?;
        let served = id.nic().map_or_else(Nic::all, |bound| bound.map(|nic| vec![nic]));
        for nic in served.map_err(unavailable)?.iter().map(Arc::downgrade) {
            if !self.nics.iter().any(|known| known.ptr_eq(&nic)) {
                self.nics.push(nic);
            }
        }
        let (accept_queues, traffic_class) = (Arc::clone(&self.accept_queues), self.settings.traffic_class);
        let binding = Binding { local, ..binding.clone() };
        Ok(Box::new(RdmaAcceptor { id: Ok(id), channel, binding, traffic_class, accept_queues }))
    }

    fn transport(
        &self,
        handshake: HandshakeConfig,
        arena: &Arena,
    ) -> Result<Box<dyn Transport>, ListenError> {
        let nics = self.nics.iter().filter_map(Weak::upgrade);
        Ok(Box::new(RdmaTransport::new(
            handshake,
            Arc::clone(&self.accept_queues),
            self.settings,
            nics,
            arena,
        )?))
    }
}

struct RdmaAcceptor {
    /// While the NIC is away, why the last try to listen again failed.
    id: Result<Id, String>,
    channel: Arc<Channel>,
    /// With the port that it got.
    binding: Binding,
    traffic_class: Option<u8>,
    accept_queues: Arc<AcceptQueues<(Newcomer, Hello)>>,
}

impl RdmaAcceptor {
    fn listen_again(&mut self) {
        let listening = Id::new(&self.channel, self.traffic_class).and_then(|id| {
            id.listen(self.binding.local, self.binding.only_ipv6)?;
            id.nic().transpose().map(|_| id)
        });
        let cases = [
            (&[libc::ENODEV, libc::ENOENT, libc::EADDRNOTAVAIL][..], "its NIC is away, so check `rdma link`"),
            (&[libc::EADDRINUSE], "stop what has taken its port"),
        ];
        self.id = listening.map_err(|cause| format!("it cannot listen {}", explain(&cause, &cases)));
    }
}

impl Acceptor for RdmaAcceptor {
    fn local(&self) -> SocketAddr {
        self.binding.local
    }

    fn fault(&self) -> Option<String> {
        self.id.as_ref().err().cloned()
    }

    fn accept(&mut self) {
        while let Some(event) = self.channel.next() {
            match event.kind {
                EventKind::Request { id, reads } => {
                    if let Err((newcomer, refusal)) =
                        self.accept_queues.admit(Newcomer { id, reads }, &event.greeting)
                    {
                        report(newcomer.id.peer(), refusal);
                        newcomer.id.reject(refusal);
                    }
                }
                // The NIC was removed, or the address moved to another.
                EventKind::Ended(why) if self.id.as_ref().is_ok_and(|id| id.token() == event.token) => {
                    self.id = Err(why.to_string());
                }
                // A client that gave up on its way to a worker, whose handshake limit will end it.
                _ => {}
            }
        }
        // rdma_cm may hear of a removal only after we have let go.
        if let Some(Err(_)) = self.id.as_ref().ok().and_then(Id::nic) {
            self.id = Err(lost().to_string());
        }
        if self.id.is_err() {
            self.listen_again();
        }
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        watch.readable(self.channel.fd());
    }
}
