//! A client's RDMA connection.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::epoll::{self, EventData, EventFlags};
use smallvec::SmallVec;
use zerocopy::IntoBytes;

use super::REPLY_WINDOW;
use super::cm::{Channel, Event, EventKind, Id};
use super::endpoint::{Endpoint, Receives};
use super::lease::{Lease, Release, lost};
use super::messages::Work;
use super::verbs::{CompletionQueue, Domain, Registration, Use, failed_with, note_failure};
use crate::connection::{ClientHandshake, OnReply, RequestBuffers, is_copied};
use crate::{ClientConnection, ConnectionError, Dialed};
use nvmerail_proto::config::RdmaConfig;
use nvmerail_proto::os_error::is_out_of_descriptors;
use nvmerail_proto::queue_sizes::{MESSAGE, SEND_DEPTH};
use nvmerail_proto::stats::CLIENT_FAILED_COMPLETIONS;
use nvmerail_proto::wire::{
    CREDITS, Challenge, Frame, GREETING, Head, Kind, Malformed, Remote, Renewal, Reply, Request, Segment,
    Transfer,
};
use nvmerail_sys::host::fork::Creator;
use nvmerail_sys::host::wake::Watch;
use nvmerail_sys::memory::{Buffer, BufferList, Region};

const RESOLVE_LIMIT: Duration = Duration::from_secs(2);
/// A full send queue of the largest frames fits, wherever the ring wraps.
const RING_BYTES: usize = (SEND_DEPTH + 1) * MESSAGE;

/// librdmacm opens each NIC once, and a child of `fork` inherits those contexts but not their doorbells.
static FIRST_USER: OnceLock<Creator> = OnceLock::new();

pub struct RdmaDialer {
    settings: RdmaConfig,
    /// Weak, so that only leased objects keep a NIC open.
    domains: Mutex<Vec<Weak<Domain>>>,
    /// The traffic class that each node has asked for, so that only the first connection dials twice.
    adopted: Mutex<HashMap<SocketAddr, u8>>,
}

impl RdmaDialer {
    pub fn new(settings: RdmaConfig) -> Self {
        Self { settings, domains: Mutex::default(), adopted: Mutex::default() }
    }

    fn domain_of(&self, id: &Id) -> io::Result<Arc<Domain>> {
        let (nic, mut domains) = (id.bound_nic()?, self.domains.lock());
        domains.retain(|domain| domain.strong_count() > 0);
        let mut known = domains.iter().filter_map(Weak::upgrade);
        if let Some(domain) = known.find(|domain| Arc::ptr_eq(&domain.nic, &nic)) {
            return Ok(domain);
        }
        Domain::new(nic, self.settings).inspect(|domain| domains.push(Arc::downgrade(domain)))
    }

    /// On RoCE the class of the request is that of both directions, so a client with none takes the node's.
    pub fn dial(&self, node: SocketAddr, handshake: &ClientHandshake<'_>) -> Dialed {
        if !FIRST_USER.get_or_init(Creator::this_process).is_this_process() {
            return Err(ConnectionError::Forked);
        }
        if self.settings.traffic_class.is_some() {
            return self.dial_in(self.settings.traffic_class, node, handshake);
        }
        let mut class = self.adopted.lock().get(&node).copied();
        let adopting = ClientHandshake { hello: handshake.hello.adopting_class(), ..*handshake };
        let mut dialed = self.dial_in(class, node, &adopting);
        if let Err(ConnectionError::OtherClass(wanted)) = dialed {
            class = Some(wanted);
            dialed = self.dial_in(class, node, handshake);
        }
        // A node that was away may come back with none.
        match class.filter(|_| dialed.is_ok()) {
            Some(class) => self.adopted.lock().insert(node, class),
            None => self.adopted.lock().remove(&node),
        };
        dialed
    }

    fn dial_in(
        &self,
        traffic_class: Option<u8>,
        node: SocketAddr,
        handshake: &ClientHandshake<'_>,
    ) -> Dialed {
        let channel = Channel::new().map_err(ConnectionError::NoRdma)?;
        let id = Arc::new(Id::new(&channel, traffic_class).map_err(ConnectionError::NoRdma)?);
        id.set_ack_timeout(&self.settings)?;
        id.resolve_address(handshake.from, node, RESOLVE_LIMIT).map_err(|cause| {
            if is_out_of_descriptors(&cause) || cause.kind() == io::ErrorKind::OutOfMemory {
                return cause;
            }
            io::Error::other(format!("no RDMA NIC reaches that address ({cause}); check `rdma link`"))
        })?;
        next_step(&channel, handshake)?;
        id.resolve_route(RESOLVE_LIMIT)?;
        next_step(&channel, handshake)?;

        let (domain, receives) = (self.domain_of(&id)?, REPLY_WINDOW as usize + 1);
        let completions = CompletionQueue::new(&domain, receives + SEND_DEPTH)?;
        let mut endpoint = Endpoint::new(&id, &completions, Receives::Own(receives), RING_BYTES, None)
            .map_err(ConnectionError::Register)?;
        // The lease must be able to end it.
        drop(id);
        endpoint.id.connect(handshake.hello.as_bytes(), domain.reads_in)?;
        let transcript = handshake.answer(&next_step(&channel, handshake)?)?;

        endpoint.stage_send(&[transcript.proof().bytes()]);
        let signals = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(io::Error::from)?;
        epoll::add(&signals, completions.fd(), EventData::new_u64(0), EventFlags::IN)
            .map_err(io::Error::from)?;
        let mut connection = RdmaConnection {
            chosen_port: handshake.from.map(|_| endpoint.id.port()),
            queues: domain.nic.lease(Queues { endpoint, completions }),
            domain: Arc::downgrade(&domain),
            signals,
            channel,
            buffers: RequestBuffers::default(),
            unsent: VecDeque::with_capacity(CREDITS),
            to_grant: 0,
            events_due: false,
        };
        drop(domain);
        let mut welcome = None;
        loop {
            connection.arm();
            let any = connection.exchange(|_, frame| {
                ClientHandshake::conclude(&transcript, frame).map(|found| welcome = Some(found))
            })?;
            if let Some(welcome) = welcome {
                return Ok((Box::new(connection), welcome));
            }
            if !any {
                handshake.wait(&connection.descriptors())?;
            }
        }
    }
}

/// Waits for the next step of connecting, and returns the private data that came with it.
fn next_step(
    channel: &Arc<Channel>,
    handshake: &ClientHandshake<'_>,
) -> Result<[u8; GREETING], ConnectionError> {
    loop {
        if let Some(event) = channel.next() {
            return match event.kind {
                EventKind::Progress => Ok(event.greeting),
                EventKind::Ended(error) => Err(error.into()),
                _ => Err(
                    match Challenge::decode(&event.greeting).map(|said| (said.wanted_class(), said.refusal()))
                    {
                        Ok((Some(class), _)) => ConnectionError::OtherClass(class),
                        Ok((_, Some(refusal))) => refusal.into(),
                        _ => io::Error::from(io::ErrorKind::ConnectionRefused).into(),
                    },
                ),
            };
        }
        handshake.wait(&[channel.fd()])?;
    }
}

struct Queues {
    endpoint: Endpoint,
    completions: Arc<CompletionQueue>,
}

impl Release for Queues {
    fn release(mut self) -> bool {
        self.endpoint.fence()
    }
}

impl Release for Registration {}

/// A region's registration, kept with the region.
struct Attachment {
    domain: Weak<Domain>,
    remote_key: u32,
    _registration: Lease<Registration>,
}

struct RdmaConnection {
    /// Set if the caller chose the NIC. It may have others, so a link that is down is not waited out.
    chosen_port: Option<u8>,
    queues: Lease<Queues>,
    domain: Weak<Domain>,
    /// An epoll of the completion queue's descriptor, which may be closed during a sleep.
    signals: OwnedFd,
    channel: Arc<Channel>,
    buffers: RequestBuffers,
    /// Requests that wait for the send queue, each with its inline value or its segments.
    unsent: VecDeque<(Head, Transfer, Vec<Segment>)>,
    /// Receives posted again that the node has not been told of.
    to_grant: u32,
    events_due: bool,
}

impl RdmaConnection {
    fn descriptors(&self) -> [BorrowedFd<'_>; 3] {
        [self.signals.as_fd(), self.queues.evicted(), self.channel.fd()]
    }

    fn remote_key(&self, region: &Region) -> Option<u32> {
        let attachments = region.attachments();
        let mut ours = attachments.iter().filter_map(|attached| attached.downcast_ref::<Attachment>());
        Some(ours.find(|found| found.domain.ptr_eq(&self.domain))?.remote_key)
    }

    fn send(&mut self) -> io::Result<bool> {
        let endpoint = &mut self.queues.get()?.endpoint;
        while endpoint.has_space(1, 0) {
            let (mut head, inline, segments) = match self.unsent.pop_front() {
                Some((head, inline, segments)) => (head, Some(inline), segments),
                // At half the window, so that at most two of these are ever on their way.
                None if self.to_grant >= REPLY_WINDOW / 2 => {
                    (Head::new(Kind::Credit, &[], 0), None, Vec::new())
                }
                None => break,
            };
            head.grant(std::mem::take(&mut self.to_grant));
            let value = inline.into_iter().flat_map(|inline| self.buffers.payload(inline));
            let frame: SmallVec<[_; 4]> =
                [head.bytes(), segments.as_bytes()].into_iter().chain(value).collect();
            endpoint.stage_send(&frame);
        }
        endpoint.post()
    }

    fn exchange(
        &mut self,
        mut on_frame: impl FnMut(&mut RequestBuffers, &Frame<'_>) -> Result<(), ConnectionError>,
    ) -> Result<bool, ConnectionError> {
        let sent = self.send();
        let Queues { endpoint, completions } = &mut *self.queues.get()?;
        let mut outcome = Ok(());
        let count = completions.poll(|completion| {
            if let Err(status) = completion.outcome {
                note_failure(&CLIENT_FAILED_COMPLETIONS, status, &completions.domain.nic, endpoint.id.peer());
            }
            let mut handle = || -> Result<(), ConnectionError> {
                let len = completion.outcome.map_err(failed_with)?;
                match Work::of(completion.id) {
                    Work::Send { through } => drop(endpoint.complete(through)),
                    Work::Receive { index } => {
                        // SAFETY: this is the buffer's completion, and it is posted again only below.
                        let bytes = unsafe { endpoint.received(index, len) };
                        on_frame(&mut self.buffers, &Frame::parse(bytes)?.ok_or(Malformed("short frame"))?)?;
                        endpoint.post_own_receive(index)?;
                        self.to_grant += 1;
                    }
                }
                Ok(())
            };
            if outcome.is_ok() {
                outcome = handle();
            }
        });
        outcome?;
        // Only with nothing else to take, so that replies which came before a disconnect count.
        if count > 0 {
            return sent.map(|_| true).map_err(ConnectionError::from);
        }
        if completions.is_dead() {
            return Err(lost().into());
        }
        if self.chosen_port.is_some_and(|port| completions.domain.nic.is_down(port)) {
            return Err(io::Error::other("the RDMA NIC is down; check its link").into());
        }
        match std::mem::take(&mut self.events_due).then(|| self.channel.next()).flatten() {
            Some(Event { kind: EventKind::Ended(why), .. }) => Err(why.into()),
            Some(_) => Err(ConnectionError::Closed),
            None => Ok(sent?),
        }
    }
}

impl ClientConnection for RdmaConnection {
    fn register(&mut self, region: &Arc<Region>) -> Result<(), ConnectionError> {
        if region.size() == 0 || self.remote_key(region).is_some() {
            return Ok(());
        }
        let domain = Arc::clone(&self.queues.get()?.completions.domain);
        let purpose = if region.is_writable() { Use::ClientBuffers } else { Use::ClientSource };
        // SAFETY: a region drops its attachments before its memory, and a lease ends with its holder.
        let registration = unsafe { Registration::new(&domain, region, purpose) };
        let registration = registration.map_err(ConnectionError::Register)?;
        let mut attachments = region.attachments();
        let is_stale = |ours: &Attachment| ours.domain.strong_count() == 0;
        attachments.retain(|attached| !attached.downcast_ref().is_some_and(is_stale));
        attachments.push(Box::new(Attachment {
            domain: Weak::clone(&self.domain),
            remote_key: registration.remote_key,
            _registration: domain.nic.lease(registration),
        }));
        Ok(())
    }

    fn submit(&mut self, mut request: Request<'_>, buffers: BufferList) {
        let remote = |buffer: &Buffer| Remote {
            address: buffer.address() as u64,
            // It is missing only if the NIC has just gone, and then the request never leaves.
            key: self.remote_key(buffer.region()).unwrap_or_default(),
        };
        let mut segments = Vec::new();
        match &buffers.0[..] {
            _ if is_copied(request.capacity) || request.inline_len() > 0 => {}
            [only] => request.remote = remote(only),
            several => {
                segments.extend(several.iter().map(|buffer| Segment::new(remote(buffer), buffer.size())));
                Segment::announce(&segments, &mut request);
            }
        }
        self.buffers.insert(request.id, buffers);
        let inline = Transfer { id: request.id, offset: 0, len: request.inline_len() };
        self.unsent.push_back((request.encode(), inline, segments));
    }

    /// It uses the receive that the write's request did, which the node has posted again.
    fn renew(&mut self, renewal: Renewal) {
        self.unsent.push_back((renewal.encode(), Transfer { id: renewal.id, offset: 0, len: 0 }, Vec::new()));
    }

    fn poll(&mut self, deliver: &mut OnReply<'_>) -> Result<bool, ConnectionError> {
        self.exchange(|buffers, frame| {
            if frame.kind != Kind::Reply {
                return Err(ConnectionError::unexpected(frame));
            }
            deliver(buffers.deliver(Reply::decode(frame)?, frame.inline)?)?;
            Ok(())
        })
    }

    fn arm(&mut self) {
        if let Ok(queues) = self.queues.get() {
            queues.completions.arm();
        }
        self.events_due = true;
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        self.descriptors().into_iter().for_each(|descriptor| watch.readable(descriptor));
    }

    fn close(mut self: Box<Self>) -> RequestBuffers {
        if self.queues.end() { std::mem::take(&mut self.buffers) } else { RequestBuffers::default() }
    }
}

impl Drop for RdmaConnection {
    fn drop(&mut self) {
        if !self.queues.end() {
            // The node could still write to them.
            std::mem::forget(std::mem::take(&mut self.buffers));
        }
    }
}
