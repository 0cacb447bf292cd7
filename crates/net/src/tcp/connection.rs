//! A client's TCP connection.

use std::io::{self, Read};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::time::Instant;

use socket2::{Domain, SockRef, Socket, Type};
use zerocopy::IntoBytes;

use super::stream::{Inbound, Outbound};
use crate::connection::{ClientHandshake, OnReply, RequestBuffers};
use crate::socket::{self, configure, moved};
use crate::{ClientConnection, ConnectionError, Dialed};
use nvmerail_proto::wire::{
    CREDITS, Challenge, GREETING, Head, Hello, Kind, Malformed, Renewal, Reply, Request, Transfer,
};
use nvmerail_sys::host::wake::Watch;
use nvmerail_sys::memory::BufferList;

const STAGING: usize = 64 << 10;

struct TcpConnection {
    socket: TcpStream,
    inbound: Inbound,
    /// Each entry's payload lies within one of a request's buffers.
    outbound: Outbound<Transfer>,
    buffers: RequestBuffers,
    /// A reply whose large payload is on its way, and how much of that has come.
    arriving: Option<(Reply<'static>, usize)>,
    /// Each request's frames in `outbound`, which must leave before its buffer may.
    unsent: [usize; CREDITS],
}

pub fn dial(node: SocketAddr, handshake: &ClientHandshake<'_>) -> Dialed {
    let limit = handshake.deadline.checked_duration_since(Instant::now()).ok_or(ConnectionError::TimedOut)?;
    let socket = Socket::new(Domain::for_address(node), Type::STREAM, None)?;
    handshake.from.map_or(Ok(()), |from| socket.bind(&from.into()))?;
    socket.connect_timeout(&node.into(), limit)?;
    let mut socket = TcpStream::from(socket);
    configure(&socket)?;
    let send =
        |socket: &TcpStream, bytes: &[u8]| SockRef::from(socket).send_with_flags(bytes, libc::MSG_NOSIGNAL);

    send(&socket, handshake.hello.as_bytes())?;
    let (mut challenge, mut received) = ([0; GREETING], 0);
    while received < GREETING {
        handshake.wait(&[socket.as_fd()])?;
        received += moved(socket.read(&mut challenge[received..])).map_err(closed)?;
        if !Hello::could_start_with(&challenge[..received]) {
            Challenge::decode(&challenge)?;
        }
    }
    let transcript = handshake.answer(&challenge)?;
    send(&socket, transcript.proof().bytes())?;

    let mut inbound = Inbound::new(STAGING);
    let welcome = loop {
        if let Some(frame) = inbound.frame()? {
            break ClientHandshake::conclude(&transcript, &frame)?;
        }
        handshake.wait(&[socket.as_fd()])?;
        inbound.begin();
        inbound.fill(&socket).map_err(closed)?;
    };
    let outbound = Outbound::with_capacity(CREDITS);
    let connection = TcpConnection {
        socket,
        inbound,
        outbound,
        buffers: RequestBuffers::default(),
        arriving: None,
        unsent: [0; CREDITS],
    };
    Ok((Box::new(connection), welcome))
}

fn closed(error: io::Error) -> ConnectionError {
    if error.kind() == io::ErrorKind::UnexpectedEof { ConnectionError::Closed } else { error.into() }
}

impl TcpConnection {
    fn queue(&mut self, mut head: Head, payload: Transfer) {
        let (id, mut offset) = (payload.id, payload.offset);
        for len in self.buffers.payload(payload).map(<[u8]>::len).chain((payload.len == 0).then_some(0)) {
            self.unsent[id.index()] += 1;
            self.outbound.push(std::mem::take(&mut head), Transfer { id, offset, len });
            offset += len;
        }
    }

    fn write(&mut self) -> io::Result<bool> {
        if self.outbound.is_empty() {
            return Ok(false);
        }
        let sent = |part: Transfer| self.unsent[part.id.index()] -= 1;
        let written = self.outbound.write(
            |parts| socket::send(&self.socket, parts, 0),
            &self.buffers,
            |buffers, &part| buffers.payload(part).next().unwrap_or_default(),
            sent,
        )?;
        Ok(written.bytes > 0)
    }

    fn read(&mut self, deliver: &mut OnReply<'_>) -> Result<bool, ConnectionError> {
        self.inbound.begin();
        let mut any = false;
        loop {
            if let Some((reply, arrived)) = &mut self.arriving {
                let rest = Transfer {
                    id: reply.id,
                    offset: reply.piece.offset + *arrived,
                    len: reply.piece.len - *arrived,
                };
                let target = self.buffers.targets(rest)?.next().unwrap_or_default();
                let count = self.inbound.bulk(&self.socket, target).map_err(closed)?;
                *arrived += count;
                if *arrived == reply.piece.len {
                    deliver(self.buffers.deliver(*reply, &[])?)?;
                    self.arriving = None;
                } else if count == 0 {
                    return Ok(any);
                }
            } else if let Some(frame) = self.inbound.frame()? {
                match frame.kind {
                    Kind::Reply => {
                        let reply = Reply::decode(&frame)?;
                        if self.unsent.get(reply.id.index()) != Some(&0) {
                            return Err(Malformed("a reply came before its request had left").into());
                        }
                        if frame.has_bulk() {
                            self.arriving = Some((Reply { text: &[], ..reply }, 0));
                        } else {
                            deliver(self.buffers.deliver(reply, frame.inline)?)?;
                        }
                    }
                    Kind::Pull => {
                        let part = Transfer::decode(&frame)?;
                        self.buffers.check(part)?;
                        self.queue(part.encode(Kind::Data), part);
                    }
                    _ => return Err(ConnectionError::unexpected(&frame)),
                }
            } else if self.inbound.fill(&self.socket).map_err(closed)? == 0 {
                return Ok(any);
            }
            any = true;
        }
    }
}

impl ClientConnection for TcpConnection {
    fn submit(&mut self, request: Request<'_>, buffers: BufferList) {
        self.buffers.insert(request.id, buffers);
        self.queue(request.encode(), Transfer { id: request.id, offset: 0, len: request.inline_len() });
    }

    fn renew(&mut self, renewal: Renewal) {
        self.queue(renewal.encode(), Transfer { id: renewal.id, offset: 0, len: 0 });
    }

    fn poll(&mut self, deliver: &mut OnReply<'_>) -> Result<bool, ConnectionError> {
        // Read even if the write failed: what came before the break still counts, and may say why.
        let wrote = self.write();
        Ok(self.read(deliver)? || wrote?)
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        watch.readable(self.socket.as_fd());
        if !self.outbound.is_empty() {
            watch.writable(self.socket.as_fd());
        }
    }

    fn close(self: Box<Self>) -> RequestBuffers {
        // A child of `fork` may hold the socket open. It fails only if the connection has ended already.
        let _ = self.socket.shutdown(Shutdown::Both);
        self.buffers
    }
}
