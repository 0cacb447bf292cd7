//! Accepting TCP clients and reading their hellos, off the workers' threads.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use socket2::{Domain, SockRef, Socket, Type};
use zerocopy::IntoBytes;

use super::stream::{configure, moved};
use super::transport::TcpTransport;
use crate::config::{Address, Scheme};
use crate::host::wake::{Waker, Watch};
use crate::memory::Arena;
use crate::transport::dismissal::report;
use crate::transport::doors::Doors;
use crate::transport::frontend::Entrance;
use crate::transport::{Acceptor, Gate, HANDSHAKE_LIMIT, ListenError, Transport};
use crate::wire::{Challenge, GREETING, Hello, Refusal};

const BACKLOG: i32 = 1024;
/// Past this many silent newcomers, the oldest makes room.
const MAX_UNGREETED: usize = 256;

pub struct TcpEntrance(Arc<Doors<TcpStream>>);

impl TcpEntrance {
    pub fn new(wakers: &[Arc<Waker>]) -> Self {
        Self(Arc::new(Doors::new(wakers)))
    }
}

impl Entrance for TcpEntrance {
    fn listen(&mut self, address: &Address) -> Result<Box<dyn Acceptor>, ListenError> {
        let bind = || {
            let local = address.resolve()?[0];
            let socket = Socket::new(Domain::for_address(local), Type::STREAM.nonblocking(), None)?;
            socket.set_reuse_address(true)?;
            socket.bind(&local.into())?;
            socket.listen(BACKLOG)?;
            let listener = TcpListener::from(socket);
            Ok((listener.local_addr()?, listener))
        };
        let (local, listener) =
            bind().map_err(|cause| ListenError::Bind { address: address.clone(), cause })?;
        let doors = Arc::clone(&self.0);
        Ok(Box::new(TcpAcceptor { listener, local, doors, newcomers: VecDeque::new(), starved: false }))
    }

    fn transport(&self, gate: Gate, _: &Arena) -> Result<Box<dyn Transport>, ListenError> {
        Ok(Box::new(TcpTransport::new(gate, Arc::clone(&self.0))?))
    }
}

struct Newcomer {
    socket: TcpStream,
    hello: [u8; GREETING],
    received: usize,
    deadline: Instant,
}

struct TcpAcceptor {
    listener: TcpListener,
    local: SocketAddr,
    doors: Arc<Doors<TcpStream>>,
    newcomers: VecDeque<Newcomer>,
    /// Out of descriptors: the listener stays readable, so watching it would spin.
    starved: bool,
}

/// Sends what fits. A fresh socket has room for a challenge; if not, the client times out.
pub fn offer(socket: &TcpStream, bytes: &[u8]) {
    let _ = SockRef::from(socket).send_with_flags(bytes, libc::MSG_NOSIGNAL);
}

pub fn refuse(socket: &TcpStream, refusal: Refusal, now: Instant) {
    report(socket.peer_addr().ok(), refusal, now);
    offer(socket, Challenge::refusing(refusal).as_bytes());
}

impl TcpAcceptor {
    fn listen_to(&mut self, mut newcomer: Newcomer, now: Instant) {
        let Ok(count) = moved(newcomer.socket.read(&mut newcomer.hello[newcomer.received..])) else { return };
        newcomer.received += count;
        let hello = &newcomer.hello[..newcomer.received];
        if hello.len() == GREETING || !Hello::could_start_with(hello) {
            if let Err((socket, refusal)) = self.doors.admit(newcomer.socket, hello) {
                refuse(&socket, refusal, now);
            }
        } else if now < newcomer.deadline {
            if self.newcomers.len() == MAX_UNGREETED
                && let Some(oldest) = self.newcomers.pop_front()
            {
                refuse(&oldest.socket, Refusal::Busy, now);
            }
            self.newcomers.push_back(newcomer);
        } else {
            refuse(&newcomer.socket, Refusal::Late, now);
        }
    }
}

impl Acceptor for TcpAcceptor {
    fn address(&self) -> Address {
        Address::new(Scheme::Tcp, self.local)
    }

    fn accept(&mut self, now: Instant) {
        for newcomer in std::mem::take(&mut self.newcomers) {
            self.listen_to(newcomer, now);
        }
        let was_starved = std::mem::take(&mut self.starved);
        for _ in 0..MAX_UNGREETED {
            match self.listener.accept() {
                Ok((socket, _)) if configure(&socket).is_ok() => {
                    let deadline = now + HANDSHAKE_LIMIT;
                    self.listen_to(Newcomer { socket, hello: [0; GREETING], received: 0, deadline }, now);
                }
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    if !was_starved {
                        tracing::warn!(
                            "cannot accept on {} ({error}); raise the limit on open files",
                            self.address()
                        );
                    }
                    self.starved = true;
                    break;
                }
            }
        }
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        if !self.starved {
            watch.readable(self.listener.as_fd());
        }
        self.newcomers.iter().for_each(|newcomer| watch.readable(newcomer.socket.as_fd()));
    }
}
