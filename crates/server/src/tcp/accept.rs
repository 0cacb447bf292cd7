//! Accepting TCP clients and reading their hellos, off the workers' threads.

use std::collections::VecDeque;
use std::io::Read;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use super::transport::refuse;
use crate::accept_queues::AcceptQueues;
use crate::{Acceptor, HANDSHAKE_LIMIT, Listener};
use nvmerail_net::socket::moved;
use nvmerail_proto::wire::{GREETING, Hello, Refusal};
use nvmerail_sys::host::wake::Watch;

/// The most sockets that may wait for their hello. One more displaces the oldest.
const MAX_PENDING: usize = 256;

/// A socket whose hello has not all come.
struct PendingClient {
    socket: TcpStream,
    hello: [u8; GREETING],
    received: usize,
    deadline: Instant,
}

pub struct TcpAcceptor {
    listener: Listener,
    queues: Arc<AcceptQueues<(TcpStream, Hello)>>,
    pending: VecDeque<PendingClient>,
}

impl TcpAcceptor {
    pub fn new(listener: Listener, queues: Arc<AcceptQueues<(TcpStream, Hello)>>) -> Self {
        Self { listener, queues, pending: VecDeque::new() }
    }

    fn read_hello(&mut self, mut client: PendingClient, now: Instant) {
        let Ok(count) = moved(client.socket.read(&mut client.hello[client.received..])) else { return };
        client.received += count;
        let hello = &client.hello[..client.received];
        if hello.len() == GREETING || !Hello::could_start_with(hello) {
            if let Err((socket, refusal)) = self.queues.pass_by_hello(client.socket, hello) {
                refuse(&socket, refusal);
            }
        } else if now < client.deadline {
            if self.pending.len() == MAX_PENDING
                && let Some(oldest) = self.pending.pop_front()
            {
                refuse(&oldest.socket, Refusal::Busy);
            }
            self.pending.push_back(client);
        } else {
            refuse(&client.socket, Refusal::Late);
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
        for client in std::mem::take(&mut self.pending) {
            self.read_hello(client, now);
        }
        for socket in self.listener.accept() {
            let deadline = now + HANDSHAKE_LIMIT;
            self.read_hello(PendingClient { socket, hello: [0; GREETING], received: 0, deadline }, now);
        }
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        self.listener.watch(watch);
        self.pending.iter().for_each(|client| watch.readable(client.socket.as_fd()));
    }
}
