//! A shard's listeners: bound once, then split into acceptors and a transport for each worker.

use std::net::TcpStream;
use std::rc::Rc;
use std::sync::Arc;

use crate::accept_queues::AcceptQueues;
use crate::poller::Poller;
#[cfg(feature = "rdma")]
use crate::rdma::{RdmaListeners, RdmaTransport};
use crate::resp::{RespAcceptor, RespTransport};
use crate::tcp::{TcpAcceptor, TcpTransport};
use crate::{
    Acceptor, Binding, HandshakeConfig, ListenError, Listener, RdmaReport, RedisSettings, Transport, ZeroCopy,
};
use nvmerail_proto::config::{Address, RdmaConfig, Scheme};
use nvmerail_proto::wire::Hello;
use nvmerail_sys::host::wake::Waker;
use nvmerail_sys::memory::Arena;

/// What all listeners of one scheme share with the workers.
enum ListenerGroup {
    Tcp(Arc<AcceptQueues<(TcpStream, Hello)>>),
    Redis(Arc<AcceptQueues<TcpStream>>, RedisSettings),
    #[cfg(feature = "rdma")]
    Rdma(RdmaListeners),
}

impl ListenerGroup {
    fn listen(&mut self, binding: &Binding) -> Result<Box<dyn Acceptor>, ListenError> {
        Ok(match self {
            Self::Tcp(queues) => Box::new(TcpAcceptor::new(Listener::bind(binding)?, Arc::clone(queues))),
            Self::Redis(queues, _) => {
                Box::new(RespAcceptor { listener: Listener::bind(binding)?, queues: Arc::clone(queues) })
            }
            #[cfg(feature = "rdma")]
            Self::Rdma(listeners) => listeners.listen(binding)?,
        })
    }
}

pub struct Frontend {
    groups: Vec<(Scheme, ListenerGroup)>,
}

#[cfg_attr(not(feature = "rdma"), allow(unused_variables, unused_mut, clippy::ptr_arg))]
impl Frontend {
    /// It takes one of `bindings` for each address. `wakers` has one entry for each worker of the shard,
    /// and `node_workers` counts those of all shards.
    pub fn bind(
        addresses: &[Address],
        bindings: impl Iterator<Item = Binding>,
        settings: RdmaConfig,
        redis: &RedisSettings,
        wakers: &[Arc<Waker>],
        node_workers: usize,
    ) -> Result<(Self, Vec<Box<dyn Acceptor>>), ListenError> {
        let (mut groups, mut acceptors) = (Vec::new(), Vec::new());
        for (address, binding) in addresses.iter().zip(bindings) {
            let known = groups.iter().position(|(scheme, _)| *scheme == address.scheme());
            let index = known.unwrap_or(groups.len());
            if known.is_none() {
                let group = match address.scheme() {
                    Scheme::Tcp => ListenerGroup::Tcp(AcceptQueues::new(wakers)),
                    Scheme::Redis => ListenerGroup::Redis(AcceptQueues::new(wakers), redis.clone()),
                    #[cfg(feature = "rdma")]
                    Scheme::Rdma => ListenerGroup::Rdma(RdmaListeners::new(settings, wakers, node_workers)?),
                    _ => return Err(ListenError::NotBuilt(address.clone())),
                };
                groups.push((address.scheme(), group));
            }
            acceptors.push(groups[index].1.listen(&binding)?);
        }
        Ok((Self { groups }, acceptors))
    }

    /// `None` if the shard has no RDMA listener.
    pub fn rdma_report(&self) -> Option<Arc<RdmaReport>> {
        self.groups.iter().find_map(|(_, group)| match group {
            #[cfg(feature = "rdma")]
            ListenerGroup::Rdma(listeners) => Some(Arc::clone(&listeners.report)),
            _ => None,
        })
    }

    /// One worker's transports, with its arena registered where needed. Call it on that worker's thread.
    pub fn transports(
        &self,
        config: &HandshakeConfig,
        arena: &Arena,
        zero_copy: Option<ZeroCopy>,
        notes: &mut Vec<String>,
    ) -> Result<Vec<Box<dyn Transport>>, ListenError> {
        let zero_copy = zero_copy.map(Rc::new);
        let poller = || Poller::new(zero_copy.clone());
        let mut transport = |group: &ListenerGroup| -> Result<Box<dyn Transport>, ListenError> {
            Ok(match group {
                ListenerGroup::Tcp(queues) => Box::new(TcpTransport::new(config, queues, poller()?)),
                ListenerGroup::Redis(queues, settings) => {
                    Box::new(RespTransport::new(config, queues, settings.clone(), poller()?))
                }
                #[cfg(feature = "rdma")]
                ListenerGroup::Rdma(listeners) => {
                    Box::new(RdmaTransport::new(config, listeners, arena, notes)?)
                }
            })
        };
        self.groups.iter().map(|(_, group)| transport(group)).collect()
    }
}
