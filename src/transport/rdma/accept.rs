//! Listening with rdma_cm. A client's hello is the private data of its connection request.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use super::cm::{Channel, EventKind, Id};
use super::lease::lost;
use super::nic::Nic;
use super::transport::{Newcomer, RdmaTransport};
use crate::config::{Address, RdmaConfig, Scheme};
use crate::host::wake::{Waker, Watch};
use crate::memory::Arena;
use crate::transport::dismissal::report;
use crate::transport::doors::Doors;
use crate::transport::entrance::Entrance;
use crate::transport::{Acceptor, Gate, ListenError, Transport};
use crate::wire::Hello;

pub struct RdmaEntrance {
    settings: RdmaConfig,
    doors: Arc<Doors<(Newcomer, Hello)>>,
    /// Those that the workers register with at the start. Weak, so that they can be removed.
    nics: Vec<Weak<Nic>>,
}

impl RdmaEntrance {
    pub fn new(settings: RdmaConfig, wakers: &[Arc<Waker>]) -> Self {
        Self { settings, doors: Arc::new(Doors::new(wakers)), nics: Vec::new() }
    }
}

impl Entrance for RdmaEntrance {
    fn listen(&mut self, address: &Address) -> Result<Box<dyn Acceptor>, ListenError> {
        let unavailable = |cause| ListenError::NoRdma { address: address.clone(), cause };
        let channel = Channel::new().map_err(unavailable)?;
        let id = Id::new(&channel, self.settings.traffic_class).map_err(unavailable)?;
        let local = address.resolve().and_then(|sockets| id.listen(sockets[0]));
        let local = local.map_err(|cause| ListenError::Bind { address: address.clone(), cause })?;
        let served = id.nic().map_or_else(Nic::all, |bound| bound.map(|nic| vec![nic]));
        for nic in served.map_err(unavailable)?.iter().map(Arc::downgrade) {
            if !self.nics.iter().any(|known| known.ptr_eq(&nic)) {
                self.nics.push(nic);
            }
        }
        let (doors, traffic_class) = (Arc::clone(&self.doors), self.settings.traffic_class);
        Ok(Box::new(RdmaAcceptor { id: Some(id), channel, local, traffic_class, doors, failure: None }))
    }

    fn transport(&self, gate: Gate, arena: &Arena) -> Result<Box<dyn Transport>, ListenError> {
        let nics = self.nics.iter().filter_map(Weak::upgrade);
        Ok(Box::new(RdmaTransport::new(gate, Arc::clone(&self.doors), self.settings, nics, arena)?))
    }
}

struct RdmaAcceptor {
    /// `None` while the NIC is away.
    id: Option<Id>,
    channel: Arc<Channel>,
    local: SocketAddr,
    traffic_class: Option<u8>,
    doors: Arc<Doors<(Newcomer, Hello)>>,
    /// Why the last try to listen again failed, so that each cause is logged once.
    failure: Option<String>,
}

impl RdmaAcceptor {
    fn stop_listening(&mut self, why: &io::Error) {
        self.id = None;
        tracing::error!("{} takes no clients until its NIC is back: {why}", self.address());
    }

    fn listen_again(&mut self) {
        let listening = Id::new(&self.channel, self.traffic_class).and_then(|id| {
            id.listen(self.local)?;
            id.nic().transpose().map(|_| id)
        });
        match listening {
            Ok(id) => {
                (self.id, self.failure) = (Some(id), None);
                tracing::info!("listening on {} again", self.address());
            }
            Err(error) if self.failure.replace(error.to_string()) != self.failure => {
                tracing::warn!("cannot listen on {} yet ({error}); check `rdma link`", self.address());
            }
            Err(_) => {}
        }
    }
}

impl Acceptor for RdmaAcceptor {
    fn address(&self) -> Address {
        Address::new(Scheme::Rdma, self.local)
    }

    fn accept(&mut self) {
        while let Some(event) = self.channel.next() {
            match event.kind {
                EventKind::Request { id, reads } => {
                    if let Err((newcomer, refusal)) =
                        self.doors.admit(Newcomer { id, reads }, &event.greeting)
                    {
                        report(newcomer.id.peer(), refusal);
                        newcomer.id.reject(refusal);
                    }
                }
                // The NIC was removed, or the address moved to another.
                EventKind::Ended(why) if self.id.as_ref().is_some_and(|id| id.token() == event.token) => {
                    self.stop_listening(&why);
                }
                // A client that gave up on its way to a worker, whose handshake limit will end it.
                _ => {}
            }
        }
        // rdma_cm may hear of a removal only after we have let go.
        if let Some(Err(_)) = self.id.as_ref().and_then(Id::nic) {
            self.stop_listening(&lost());
        }
        if self.id.is_none() {
            self.listen_again();
        }
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        watch.readable(self.channel.fd());
    }
}
