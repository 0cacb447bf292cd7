//! Accepting Redis clients, off the workers' threads.

use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;

use super::Host;
use super::transport::{RespTransport, turn_away};
use crate::accept_queues::AcceptQueues;
use crate::listener_group::ListenerGroup;
use crate::{Acceptor, Binding, HandshakeConfig, ListenError, Listener, Transport};
use nvmerail_proto::config::Token;
use nvmerail_sys::host::wake::{Waker, Watch};
use nvmerail_sys::memory::Arena;

pub struct RespListeners {
    password: Option<Token>,
    accept_queues: Arc<AcceptQueues<TcpStream>>,
}

impl RespListeners {
    pub fn new(password: Option<&Token>, wakers: &[Arc<Waker>]) -> Self {
        Self { password: password.cloned(), accept_queues: Arc::new(AcceptQueues::new(wakers)) }
    }
}

impl ListenerGroup for RespListeners {
    fn listen(&mut self, binding: &Binding) -> Result<Box<dyn Acceptor>, ListenError> {
        Ok(Box::new(RespAcceptor {
            listener: Listener::bind(binding)?,
            accept_queues: Arc::clone(&self.accept_queues),
        }))
    }

    fn transport(&self, handshake: HandshakeConfig, _: &Arena) -> Result<Box<dyn Transport>, ListenError> {
        let host = Host { assignment: handshake.assignment, password: self.password.clone() };
        Ok(Box::new(RespTransport::new(
            host,
            handshake.worker,
            handshake.quota,
            Arc::clone(&self.accept_queues),
        )?))
    }
}

struct RespAcceptor {
    listener: Listener,
    accept_queues: Arc<AcceptQueues<TcpStream>>,
}

impl Acceptor for RespAcceptor {
    fn local(&self) -> SocketAddr {
        self.listener.local
    }

    fn fault(&self) -> Option<String> {
        self.listener.fault()
    }

    fn accept(&mut self) {
        for socket in self.listener.accept() {
            if let Err((socket, _)) = self.accept_queues.pass(socket, None) {
                turn_away(&socket);
            }
        }
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        self.listener.watch(watch);
    }
}
