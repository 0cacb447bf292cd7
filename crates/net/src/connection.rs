//! A client's end of one connection, and what its transports share.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use crate::ConnectionError;
use nvmerail_proto::config::{Address, Token};
use nvmerail_proto::wire::{
    CREDITS, Challenge, Frame, Hello, Kind, Malformed, Renewal, Reply, Request, RequestId, Transcript,
    Transfer, Welcome,
};
use nvmerail_sys::host::wake::Watch;
use nvmerail_sys::memory::{Buffer, Region};

/// One reply, whose payload is already in the request's buffer.
pub struct Delivery<'a> {
    pub reply: Reply<'a>,
    /// Whether that payload matches its CRCs.
    pub intact: bool,
    buffers: &'a mut RequestBuffers,
}

impl Delivery<'_> {
    /// Takes back the request's buffer, if this is its last reply.
    pub fn into_buffer(self) -> Option<Buffer> {
        if self.reply.more { None } else { self.buffers.take(self.reply.id) }
    }
}

/// Takes a delivery, or refuses it and so ends the connection.
pub type OnReply<'a> = dyn FnMut(Delivery<'_>) -> Result<(), Malformed> + 'a;

/// Carries frames over one transport. It holds a request's buffer for as long as the network may touch it.
pub trait ClientConnection: Send {
    /// Makes buffers of this region usable. It does nothing the second time.
    fn register(&mut self, _region: &Arc<Region>) -> Result<(), ConnectionError> {
        Ok(())
    }

    /// Queues a request under a free id. Its buffer's region has been registered.
    fn submit(&mut self, request: Request<'_>, buffer: Option<Buffer>);

    /// Queues a new deadline for a write that the node has reported as late.
    fn renew(&mut self, renewal: Renewal);

    /// Sends what is queued and delivers what has arrived. Returns whether anything moved.
    fn poll(&mut self, deliver: &mut OnReply<'_>) -> Result<bool, ConnectionError>;

    /// Asks for a signal at the next event. One more `poll` must come before the sleep.
    fn arm(&mut self) {}

    fn watch<'a>(&'a self, watch: &mut Watch<'a>);

    /// Fences the connection, so that nothing can reach the buffers any more, and returns them.
    fn close(self: Box<Self>) -> RequestBuffers;
}

/// The buffers of the requests in flight.
pub struct RequestBuffers(Vec<Option<Buffer>>);

impl Default for RequestBuffers {
    fn default() -> Self {
        Self((0..CREDITS).map(|_| None).collect())
    }
}

impl RequestBuffers {
    pub fn insert(&mut self, id: RequestId, buffer: Option<Buffer>) {
        self.0[id.index()] = buffer;
    }

    pub fn take(&mut self, id: RequestId) -> Option<Buffer> {
        self.0.get_mut(id.index())?.take()
    }

    /// The bytes to send for a part. Empty if its request has no buffer.
    pub fn payload(&self, Transfer { id, offset, len }: Transfer) -> &[u8] {
        self.0[id.index()].as_ref().map_or(&[], |buffer| &buffer[offset..][..len])
    }

    pub fn part(&mut self, id: RequestId, offset: usize, len: usize) -> Result<&mut [u8], Malformed> {
        let buffer = self.0.get_mut(id.index()).and_then(Option::as_mut);
        let part = buffer.and_then(|buffer| buffer.part(offset..offset + len));
        part.ok_or(Malformed("the node named bytes outside the request's buffer"))
    }

    /// `inline` is the payload if it came with the reply and is not in the buffer yet.
    pub fn deliver<'a>(&'a mut self, reply: Reply<'a>, inline: &[u8]) -> Result<Delivery<'a>, Malformed> {
        let mut intact = true;
        if reply.piece.len > 0 {
            let part = self.part(reply.id, reply.piece.offset, reply.piece.len)?;
            part[..inline.len()].copy_from_slice(inline);
            intact = reply.piece.matches(part);
        }
        Ok(Delivery { reply, intact, buffers: self })
    }
}

pub type Dialed = Result<(Box<dyn ClientConnection>, Welcome), ConnectionError>;

/// One connection to make.
#[derive(Clone, Debug)]
pub struct Call {
    pub address: Address,
    /// The address of the client's NIC, or `None` to leave the choice to the routing table.
    pub from: Option<IpAddr>,
    pub worker: Option<u16>,
    pub deadline: Instant,
}

/// The client's half of one handshake.
pub(crate) struct ClientHandshake<'a> {
    pub hello: Hello,
    pub from: Option<SocketAddr>,
    pub deadline: Instant,
    pub token: Option<&'a Token>,
}

impl ClientHandshake<'_> {
    pub fn answer(&self, challenge: &[u8]) -> Result<Transcript, ConnectionError> {
        let challenge = Challenge::decode(challenge)?;
        match (challenge.refusal(), challenge.wants_token(), self.token) {
            (Some(refusal), ..) => Err(refusal.into()),
            (_, true, None) => Err(ConnectionError::TokenWanted),
            (_, false, Some(_)) => Err(ConnectionError::TokenUnwanted),
            _ => Ok(Transcript::new(self.token, &self.hello, &challenge)),
        }
    }

    pub fn conclude(transcript: &Transcript, frame: &Frame<'_>) -> Result<Welcome, ConnectionError> {
        match frame.kind {
            Kind::Welcome => Ok(transcript.read_welcome(frame)?),
            Kind::Denied => Err(ConnectionError::TokenWrong),
            _ => Err(ConnectionError::unexpected(frame)),
        }
    }

    /// Sleeps until one of the descriptors is readable, or fails if the deadline has passed.
    pub fn wait(&self, descriptors: &[BorrowedFd<'_>]) -> Result<(), ConnectionError> {
        let mut watch = Watch::default();
        descriptors.iter().for_each(|&descriptor| watch.readable(descriptor));
        watch.sleep(self.deadline.checked_duration_since(Instant::now()).ok_or(ConnectionError::TimedOut)?);
        Ok(())
    }
}
