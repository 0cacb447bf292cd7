//! A shard's listeners: bound once, then split into acceptors and a transport for each worker.

use std::sync::Arc;

use crate::entrance::{Acceptor, Entrance};
#[cfg(feature = "rdma")]
use crate::{Binding, Gate, ListenError, Transport, rdma, resp, tcp};
use nvmerail_proto::config::{Address, RdmaConfig, Scheme, Token};
use nvmerail_sys::host::wake::Waker;
use nvmerail_sys::memory::Arena;

pub struct Frontend {
    entrances: Vec<(Scheme, Box<dyn Entrance>)>,
}

impl Frontend {
    /// It takes one of `bindings` for each address. `wakers` has one entry for each worker.
    pub fn bind(
        addresses: &[Address],
        bindings: impl Iterator<Item = Binding>,
        settings: RdmaConfig,
        redis_password: Option<&Token>,
        wakers: &[Arc<Waker>],
    ) -> Result<(Self, Vec<Box<dyn Acceptor>>), ListenError> {
        let mut entrances: Vec<(Scheme, Box<dyn Entrance>)> = Vec::new();
        let mut acceptors = Vec::new();
        for (address, binding) in addresses.iter().zip(bindings) {
            let known = entrances.iter().position(|(scheme, _)| *scheme == address.scheme());
            let index = known.unwrap_or(entrances.len());
            if known.is_none() {
                let entrance = match address.scheme() {
                    Scheme::Tcp => Some(Box::new(tcp::TcpEntrance::new(wakers)) as Box<dyn Entrance>),
                    Scheme::Rdma => rdma_entrance(settings, wakers),
                    Scheme::Redis => Some(Box::new(resp::RespEntrance::new(redis_password, wakers)) as _),
                };
                entrances.push((
                    address.scheme(),
                    entrance.ok_or_else(|| ListenError::NotBuilt(address.clone()))?,
                ));
            }
            acceptors.push(entrances[index].1.listen(&binding)?);
        }
        Ok((Self { entrances }, acceptors))
    }

    /// One worker's transports, with its arena registered where that is needed.
    pub fn transports(&self, gate: &Gate, arena: &Arena) -> Result<Vec<Box<dyn Transport>>, ListenError> {
        self.entrances.iter().map(|(_, entrance)| entrance.transport(gate.clone(), arena)).collect()
    }
}

#[cfg(feature = "rdma")]
fn rdma_entrance(settings: RdmaConfig, wakers: &[Arc<Waker>]) -> Option<Box<dyn Entrance>> {
    Some(Box::new(rdma::RdmaEntrance::new(settings, wakers)))
}

#[cfg(not(feature = "rdma"))]
fn rdma_entrance(_: RdmaConfig, _: &[Arc<Waker>]) -> Option<Box<dyn Entrance>> {
    None
}
