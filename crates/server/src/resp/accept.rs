//! Accepting Redis clients, off the workers' threads.

use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;

use super::Host;
use super::transport::{RespTransport, turn_away};
use crate::doors::Doors;
use crate::entrance::Entrance;
use crate::{Acceptor, Binding, Gate, ListenError, Listener, Transport};
use nvmerail_proto::config::Token;
use nvmerail_sys::host::wake::{Waker, Watch};
use nvmerail_sys::memory::Arena;

pub struct RespEntrance {
    password: Option<Token>,
    doors: Arc<Doors<TcpStream>>,
}

impl RespEntrance {
    pub fn new(password: Option<&Token>, wakers: &[Arc<Waker>]) -> Self {
        Self { password: password.cloned(), doors: Arc::new(Doors::new(wakers)) }
    }
}

impl Entrance for RespEntrance {
    fn listen(&mut self, binding: &Binding) -> Result<Box<dyn Acceptor>, ListenError> {
        Ok(Box::new(RespAcceptor { listener: Listener::bind(binding)?, doors: Arc::clone(&self.doors) }))
    }

    fn transport(&self, gate: Gate, _: &Arena) -> Result<Box<dyn Transport>, ListenError> {
        let host = Host { seat: gate.seat, password: self.password.clone() };
        Ok(Box::new(RespTransport::new(host, gate.worker, gate.quota, Arc::clone(&self.doors))?))
    }
}

struct RespAcceptor {
    listener: Listener,
    doors: Arc<Doors<TcpStream>>,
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
            if let Err((socket, _)) = self.doors.pass(socket, None) {
                turn_away(&socket);
            }
        }
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        self.listener.watch(watch);
    }
}
