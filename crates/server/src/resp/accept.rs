//! Accepting Redis clients, off the workers' threads.

use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;

use super::transport::refuse;
use crate::accept_queues::AcceptQueues;
use crate::{Acceptor, Listener};
use nvmerail_sys::host::wake::Watch;

pub struct RespAcceptor {
    pub listener: Listener,
    pub queues: Arc<AcceptQueues<TcpStream>>,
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
            if let Err((socket, _)) = self.queues.pass(socket, None) {
                refuse(&socket);
            }
        }
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        self.listener.watch(watch);
    }
}
