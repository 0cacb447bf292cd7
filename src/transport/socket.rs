//! Non-blocking TCP sockets, for `tcp://` and `redis://` alike.

use std::io;
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

use super::ListenError;
use crate::config::Address;
use crate::host::wake::Watch;

const BACKLOG: i32 = 1024;
const ACCEPTS_IN_A_TURN: usize = 256;

pub fn configure(socket: &TcpStream) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    socket.set_nodelay(true)?;
    let probes =
        TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));
    SockRef::from(socket).set_tcp_keepalive(&probes)
}

/// 0 if the call would have blocked; an error at the end of the stream.
pub fn moved(outcome: io::Result<usize>) -> io::Result<usize> {
    match outcome {
        Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
        Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => Ok(0),
        other => other,
    }
}

/// Sends what fits. A fresh socket has room for a greeting; if not, the client times out.
pub fn offer(socket: &TcpStream, bytes: &[u8]) {
    let _ = SockRef::from(socket).send_with_flags(bytes, libc::MSG_NOSIGNAL);
}

pub struct Listener {
    socket: TcpListener,
    /// With the port that it really got.
    pub address: Address,
    /// Out of descriptors: the socket stays readable, so watching it would spin.
    is_starved: bool,
}

impl Listener {
    pub fn bind(address: &Address) -> Result<Self, ListenError> {
        let bind = || {
            let local = address.resolve()?[0];
            let socket = Socket::new(Domain::for_address(local), Type::STREAM.nonblocking(), None)?;
            socket.set_reuse_address(true)?;
            socket.bind(&local.into())?;
            socket.listen(BACKLOG)?;
            let socket = TcpListener::from(socket);
            Ok(Self {
                address: Address::new(address.scheme(), socket.local_addr()?),
                socket,
                is_starved: false,
            })
        };
        bind().map_err(|cause| ListenError::Bind { address: address.clone(), cause })
    }

    /// Some of the clients that wait, configured.
    pub fn accept(&mut self) -> Vec<TcpStream> {
        let (was_starved, mut accepted) = (std::mem::take(&mut self.is_starved), Vec::new());
        for _ in 0..ACCEPTS_IN_A_TURN {
            match self.socket.accept() {
                Ok((socket, _)) if configure(&socket).is_ok() => accepted.push(socket),
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    if !was_starved {
                        tracing::warn!(
                            "cannot accept on {} ({error}); raise the limit on open files",
                            self.address
                        );
                    }
                    self.is_starved = true;
                    break;
                }
            }
        }
        accepted
    }

    pub fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        if !self.is_starved {
            watch.readable(self.socket.as_fd());
        }
    }
}
