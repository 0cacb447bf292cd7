//! A client's end of one connection, and what its transports share.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use crate::ConnectionError;
use nvmerail_proto::config::{Address, Token};
use nvmerail_proto::wire::{
    CREDITS, Challenge, Frame, Hello, Kind, MAX_INLINE, Malformed, Piece, Renewal, Reply, Request, RequestId,
    Transcript, Transfer, Welcome,
};
use nvmerail_sys::host::wake::Watch;
use nvmerail_sys::memory::{BufferList, Region};

/// One reply, whose payload is already in the request's buffer.
pub struct Delivery<'a> {
    pub reply: Reply<'a>,
    /// Whether that payload matches its CRCs.
    pub intact: bool,
    buffers: &'a mut RequestBuffers,
}

impl Delivery<'_> {
    /// Takes back the request's buffers, if this is its last reply.
    pub fn into_buffers(self) -> BufferList {
        if self.reply.more { BufferList::default() } else { self.buffers.take(self.reply.id) }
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

    /// Queues a request under a free id. Unless its buffers are [small](is_copied), their regions have been registered.
    fn submit(&mut self, request: Request<'_>, buffers: BufferList);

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

/// Whether a request of this capacity moves all its bytes within frames, so that no NIC needs its buffers.
pub fn is_copied(capacity: usize) -> bool {
    capacity <= MAX_INLINE
}

/// The buffers of the requests in flight.
pub struct RequestBuffers(Vec<BufferList>);

impl Default for RequestBuffers {
    fn default() -> Self {
        Self((0..CREDITS).map(|_| BufferList::default()).collect())
    }
}

impl RequestBuffers {
    pub fn insert(&mut self, id: RequestId, buffers: BufferList) {
        self.0[id.index()] = buffers;
    }

    pub fn take(&mut self, id: RequestId) -> BufferList {
        self.0.get_mut(id.index()).map(std::mem::take).unwrap_or_default()
    }

    /// The bytes to send for a part, in as many pieces as it has buffers.
    pub fn payload(&self, Transfer { id, offset, len }: Transfer) -> impl Iterator<Item = &[u8]> {
        self.0[id.index()].pieces(offset..offset + len)
    }

    pub fn check(&self, Transfer { id, offset, len }: Transfer) -> Result<(), Malformed> {
        let is_inside = self.0.get(id.index()).is_some_and(|buffers| offset + len <= buffers.size());
        is_inside.then_some(()).ok_or(Malformed("the node named bytes outside the request's buffer"))
    }

    /// Where a part that the node sends belongs.
    pub fn targets(&mut self, part: Transfer) -> Result<impl Iterator<Item = &mut [u8]>, Malformed> {
        self.check(part)?;
        let buffers = &mut self.0[part.id.index()];
        if !buffers.0.iter().all(|buffer| buffer.region().is_writable()) {
            return Err(Malformed("a write was answered with data"));
        }
        Ok(buffers.pieces_mut(part.offset..part.offset + part.len))
    }

    /// `inline` is the payload if it came with the reply and is not in the buffers yet.
    pub fn deliver<'a>(&'a mut self, reply: Reply<'a>, mut inline: &[u8]) -> Result<Delivery<'a>, Malformed> {
        let (Piece { offset, len, .. }, mut intact) = (reply.piece, true);
        if len > 0 {
            let mut pieces = self.targets(Transfer { id: reply.id, offset, len })?.map(|target| {
                let copied = inline.split_off(..target.len()).unwrap_or_default();
                target[..copied.len()].copy_from_slice(copied);
                &*target
            });
            let first = pieces.next().unwrap_or_default();
            intact = match first.len() == len {
                true => reply.piece.matches(first),
                false => reply.piece.matches_all([first].into_iter().chain(pieces)),
            };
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
