//! Accepting TCP clients and reading their hellos, off the workers' threads.

use std::collections::VecDeque;
use std::io::Read;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use super::transport::{TcpTransport, refuse};
use crate::accept_queues::AcceptQueues;
use crate::listener_group::ListenerGroup;
use crate::{Acceptor, Binding, HANDSHAKE_LIMIT, HandshakeConfig, ListenError, Listener, Transport};
use nvmerail_net::socket::moved;
use nvmerail_proto::wire::{GREETING, Hello, Refusal};
use nvmerail_sys::host::wake::{Waker, Watch};
use nvmerail_sys::memory::Arena;

/// Past this many silent newcomers, the oldest makes room.
const MAX_UNGREETED: usize = 256;

pub struct TcpListeners(Arc<AcceptQueues<(TcpStream, Hello)>>);

impl TcpListeners {
    pub fn new(wakers: &[Arc<Waker>]) -> Self {
        Self(Arc::new(AcceptQueues::new(wakers)))
    }
}

impl ListenerGroup for TcpListeners {
    fn listen(&mut self, binding: &Binding) -> Result<Box<dyn Acceptor>, ListenError> {
        let (listener, accept_queues) = (Listener::bind(binding)?, Arc::clone(&self.0));
        Ok(Box::new(TcpAcceptor { listener, accept_queues, newcomers: VecDeque::new() }))
    }

    fn transport(&self, handshake: HandshakeConfig, _: &Arena) -> Result<Box<dyn Transport>, ListenError> {
        Ok(Box::new(TcpTransport::new(handshake, Arc::clone(&self.0))?))
    }
}

struct Newcomer {
    socket: TcpStream,
    hello: [u8; GREETING],
    received: usize,
    deadline: Instant,
}

struct TcpAcceptor {
    listener: Listener,
    accept_queues: Arc<AcceptQueues<(TcpStream, Hello)>>,
    newcomers: VecDeque<Newcomer>,
}

impl TcpAcceptor {
    fn listen_to(&mut self, mut newcomer: Newcomer, now: Instant) {
        let Ok(count) = moved(newcomer.socket.read(&mut newcomer.hello[newcomer.received..])) else { return };
        newcomer.received += count;
        let hello = &newcomer.hello[..newcomer.received];
        if hello.len() == GREETING || !Hello::could_start_with(hello) {
            if let Err((socket, refusal)) = self.accept_queues.admit(newcomer.socket, hello) {
                refuse(&socket, refusal);
            }
        } else if now < newcomer.deadline {
            if self.newcomers.len() == MAX_UNGREETED
                && let Some(oldest) = self.newcomers.pop_front()
            {
                refuse(&oldest.socket, Refusal::Busy);
            }
            self.newcomers.push_back(newcomer);
        } else {
            refuse(&newcomer.socket, Refusal::Late);
        }
    }
}

impl Acceptor for TcpAcceptor {
    fn local(&self) -> SocketAddr {
        self.listener.local
    }

    fn fault(&self) -> Option<String> {
        self.listener.fault()
    }

    fn accept(&mut self) {
        let now = Instant::now();
        for newcomer in std::mem::take(&mut self.newcomers) {
            self.listen_to(newcomer, now);
        }
        for socket in self.listener.accept() {
            let deadline = now + HANDSHAKE_LIMIT;
            self.listen_to(Newcomer { socket, hello: [0; GREETING], received: 0, deadline }, now);
        }
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        self.listener.watch(watch);
        self.newcomers.iter().for_each(|newcomer| watch.readable(newcomer.socket.as_fd()));
    }
}
