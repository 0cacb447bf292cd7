//! A shard's listeners: bound once, then split into acceptors and a transport for each worker.

use std::sync::Arc;

use crate::listener_group::{Acceptor, ListenerGroup};
#[cfg(feature = "rdma")]
use crate::{Binding, HandshakeConfig, ListenError, Transport, rdma, resp, tcp};
use nvmerail_proto::config::{Address, RdmaConfig, Scheme, Token};
use nvmerail_sys::host::wake::Waker;
use nvmerail_sys::memory::Arena;

pub struct Frontend {
    listener_groups: Vec<(Scheme, Box<dyn ListenerGroup>)>,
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
        let mut listener_groups: Vec<(Scheme, Box<dyn ListenerGroup>)> = Vec::new();
        let mut acceptors = Vec::new();
        for (address, binding) in addresses.iter().zip(bindings) {
            let known = listener_groups.iter().position(|(scheme, _)| *scheme == address.scheme());
            let index = known.unwrap_or(listener_groups.len());
            if known.is_none() {
                let listener_group = match address.scheme() {
                    Scheme::Tcp => Some(Box::new(tcp::TcpListeners::new(wakers)) as Box<dyn ListenerGroup>),
                    Scheme::Rdma => rdma_listener_group(settings, wakers),
                    Scheme::Redis => Some(Box::new(resp::RespListeners::new(redis_password, wakers)) as _),
                };
                listener_groups.push((
                    address.scheme(),
                    listener_group.ok_or_else(|| ListenError::NotBuilt(address.clone()))?,
                ));
            }
            acceptors.push(listener_groups[index].1.listen(&binding)?);
        }
        Ok((Self { listener_groups }, acceptors))
    }

    /// One worker's transports, with its arena registered where that is needed.
    pub fn transports(
        &self,
        handshake: &HandshakeConfig,
        arena: &Arena,
    ) -> Result<Vec<Box<dyn Transport>>, ListenError> {
        self.listener_groups
            .iter()
            .map(|(_, listener_group)| listener_group.transport(handshake.clone(), arena))
            .collect()
    }
}

#[cfg(feature = "rdma")]
fn rdma_listener_group(settings: RdmaConfig, wakers: &[Arc<Waker>]) -> Option<Box<dyn ListenerGroup>> {
    Some(Box::new(rdma::RdmaListeners::new(settings, wakers)))
}

#[cfg(not(feature = "rdma"))]
fn rdma_listener_group(_: RdmaConfig, _: &[Arc<Waker>]) -> Option<Box<dyn ListenerGroup>> {
    None
}
