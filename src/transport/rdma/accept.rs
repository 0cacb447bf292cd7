//! Listening with rdma_cm. A client's hello is the private data of its connection request.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use super::cm::{Channel, EventKind, Id};
use super::transport::RdmaTransport;
use super::verbs::Nic;
use crate::config::{Address, RdmaConfig, Scheme};
use crate::host::wake::{Waker, Watch};
use crate::memory::Arena;
use crate::transport::doors::Doors;
use crate::transport::frontend::Entrance;
use crate::transport::{Acceptor, Gate, ListenError, Transport};

pub struct Newcomer {
    pub id: Id,
    /// The RDMA READs that the client answers at once.
    pub reads: u8,
}

pub struct RdmaEntrance {
    settings: RdmaConfig,
    doors: Arc<Doors<Newcomer>>,
    nics: Vec<Nic>,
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
        let served = Nic::all().into_iter().filter(|&nic| id.nic().is_none_or(|bound| bound == nic));
        let new: Vec<_> = served.filter(|nic| !self.nics.contains(nic)).collect();
        self.nics.extend(new);
        Ok(Box::new(RdmaAcceptor { id, channel, local, doors: Arc::clone(&self.doors) }))
    }

    fn transport(&self, gate: Gate, arena: &Arena) -> Result<Box<dyn Transport>, ListenError> {
        Ok(Box::new(RdmaTransport::new(gate, Arc::clone(&self.doors), self.settings, &self.nics, arena)?))
    }
}

struct RdmaAcceptor {
    id: Id,
    channel: Arc<Channel>,
    local: SocketAddr,
    doors: Arc<Doors<Newcomer>>,
}

impl Acceptor for RdmaAcceptor {
    fn address(&self) -> Address {
        Address::new(Scheme::Rdma, self.local)
    }

    fn accept(&mut self, _: Instant) {
        while let Some(event) = self.channel.next() {
            match event.kind {
                EventKind::Request { id, reads } => {
                    if let Err((newcomer, refusal)) =
                        self.doors.admit(Newcomer { id, reads }, &event.greeting)
                    {
                        newcomer.id.reject(refusal);
                    }
                }
                EventKind::Ended(why) if event.token == self.id.token() => {
                    tracing::error!("{} no longer accepts clients: {why}; restart the node", self.address());
                }
                // A client that gave up on its way to a worker, whose handshake limit will end it.
                _ => {}
            }
        }
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        watch.readable(self.channel.fd());
    }
}
