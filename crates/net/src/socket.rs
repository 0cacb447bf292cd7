//! Non-blocking TCP sockets, for `tcp://` and `redis://` alike.

use std::io::{self, IoSlice};
use std::net::TcpStream;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};

pub fn configure(socket: &TcpStream) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    socket.set_nodelay(true)?;
    // Within a host nothing can be congested, and the pacing timers of BBR would take a third of the sender's
    // CPU. Every kernel has Reno, and lets any user choose it.
    if is_within_host(socket)? {
        SockRef::from(socket).set_tcp_congestion(b"reno")?;
    }
    let probes =
        TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));
    SockRef::from(socket).set_tcp_keepalive(&probes)
}

pub fn is_within_host(socket: &TcpStream) -> io::Result<bool> {
    let peer = socket.peer_addr()?.ip();
    Ok(peer.to_canonical().is_loopback() || peer == socket.local_addr()?.ip())
}

/// Sends what fits, and returns how much that was.
pub fn send(socket: &TcpStream, parts: &[IoSlice<'_>], flags: i32) -> io::Result<usize> {
    moved(SockRef::from(socket).send_vectored_with_flags(parts, flags | libc::MSG_NOSIGNAL))
}

/// 0 if the call would have blocked; an error at the end of the stream.
pub fn moved(outcome: io::Result<usize>) -> io::Result<usize> {
    match outcome {
        Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
        Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => Ok(0),
        other => other,
    }
}

/// Sends what fits. A fresh socket has space for a greeting; if not, the client times out.
pub fn offer(socket: &TcpStream, bytes: &[u8]) {
    let _ = SockRef::from(socket).send_with_flags(bytes, libc::MSG_NOSIGNAL);
}
