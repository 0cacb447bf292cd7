//! A client's RDMA connection.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use zerocopy::IntoBytes;

use super::REPLY_WINDOW;
use super::cm::{Channel, EventKind, Id};
use super::queue_pair::{self, Endpoint, SEND_DEPTH, Work};
use super::verbs::{CompletionQueue, Domain, Registration, Use, failed_with};
use crate::config::RdmaConfig;
use crate::host::wake::Watch;
use crate::memory::{Buffer, Region};
use crate::transport::link::{Greeter, Loans, Recipient};
use crate::transport::{Link, LinkError};
use crate::wire::{
    CREDITS, Challenge, Frame, GREETING, Head, Kind, Malformed, Remote, Reply, Request, RequestId, Welcome,
};

const RESOLVE_LIMIT: Duration = Duration::from_secs(2);

pub struct RdmaDialer {
    settings: RdmaConfig,
    domains: Vec<Arc<Domain>>,
}

impl RdmaDialer {
    pub fn new(settings: RdmaConfig) -> Self {
        Self { settings, domains: Vec::new() }
    }

    fn domain_of(&mut self, id: &Id) -> io::Result<Arc<Domain>> {
        let nic = id.nic().ok_or(io::ErrorKind::NotConnected)?;
        if let Some(known) = self.domains.iter().find(|domain| domain.nic == nic) {
            return Ok(Arc::clone(known));
        }
        // The domain outlives this id, so something else must keep the NIC open.
        super::verbs::Nic::all();
        Domain::new(nic, self.settings).inspect(|domain| self.domains.push(Arc::clone(domain)))
    }

    pub fn dial(
        &mut self,
        node: SocketAddr,
        greeter: &Greeter<'_>,
    ) -> Result<(Box<dyn Link>, Welcome), LinkError> {
        let channel = Channel::new().map_err(LinkError::NoRdma)?;
        let id = Id::new(&channel, self.settings.traffic_class).map_err(LinkError::NoRdma)?;
        id.resolve_address(node, RESOLVE_LIMIT).map_err(|cause| {
            io::Error::other(format!("no RDMA NIC reaches that address ({cause}); check `rdma link`"))
        })?;
        next_step(&channel, greeter)?;
        id.resolve_route(RESOLVE_LIMIT)?;
        next_step(&channel, greeter)?;

        let (domain, receives) = (self.domain_of(&id)?, REPLY_WINDOW as usize);
        let completions = CompletionQueue::new(&domain, receives + SEND_DEPTH)?;
        let mut endpoint =
            Endpoint::new(id, &completions, receives, 0).map_err(|(_, cause)| LinkError::Register(cause))?;
        (0..receives).try_for_each(|slot| endpoint.post_receive(slot))?;
        endpoint.id.connect(greeter.hello.as_bytes(), domain.reads_in)?;
        let transcript = greeter.answer(&next_step(&channel, greeter)?)?;

        let mut link = RdmaLink {
            endpoint,
            completions,
            channel,
            loans: Loans::default(),
            unsent: VecDeque::with_capacity(CREDITS),
            to_grant: 0,
            events_due: false,
        };
        link.endpoint.stage_send(transcript.proof().bytes(), &[]);
        let mut welcome = None;
        loop {
            link.arm();
            let any = link.exchange(|_, frame| {
                Greeter::conclude(&transcript, frame).map(|found| welcome = Some(found))
            })?;
            if let Some(welcome) = welcome {
                return Ok((Box::new(link), welcome));
            }
            if !any {
                let mut watch = Watch::default();
                link.watch(&mut watch);
                greeter.sleep(watch)?;
            }
        }
    }
}

/// Waits for the next step of connecting, and returns the private data that came with it.
fn next_step(channel: &Arc<Channel>, greeter: &Greeter<'_>) -> Result<[u8; GREETING], LinkError> {
    loop {
        if let Some(event) = channel.next() {
            return match event.kind {
                EventKind::Progress => Ok(event.greeting),
                EventKind::Ended(error) => Err(error.into()),
                _ => Err(match Challenge::decode(&event.greeting).map(|challenge| challenge.refusal()) {
                    Ok(Some(refusal)) => refusal.into(),
                    _ => io::Error::from(io::ErrorKind::ConnectionRefused).into(),
                }),
            };
        }
        let mut watch = Watch::default();
        watch.readable(channel.fd());
        greeter.sleep(watch)?;
    }
}

struct RdmaLink {
    endpoint: Endpoint,
    completions: Arc<CompletionQueue>,
    channel: Arc<Channel>,
    loans: Loans,
    /// Requests that wait for the send queue, each with the length of its inline value.
    unsent: VecDeque<(Head, RequestId, usize)>,
    /// Receives posted again that the node has not been told of.
    to_grant: u32,
    events_due: bool,
}

impl RdmaLink {
    fn remote_key(&self, region: &Region) -> Option<u32> {
        let attachments = region.attachments();
        let mut registrations =
            attachments.iter().filter_map(|attached| attached.downcast_ref::<Registration>());
        Some(registrations.find(|found| Arc::ptr_eq(&found.domain, &self.completions.domain))?.remote_key)
    }

    fn send(&mut self) -> io::Result<bool> {
        while self.endpoint.room() > 0 {
            let (mut head, inline) = match self.unsent.pop_front() {
                Some((head, _, 0)) => (head, &[][..]),
                Some((head, id, len)) => {
                    (head, self.loans.bytes(id).and_then(|bytes| bytes.get(..len)).unwrap_or_default())
                }
                // At half the window, so that at most two of these are ever on their way.
                None if self.to_grant >= REPLY_WINDOW / 2 => (Head::new(Kind::Credit, &[], 0), &[][..]),
                None => break,
            };
            head.grant(std::mem::take(&mut self.to_grant));
            self.endpoint.stage_send(head.bytes(), inline);
        }
        self.endpoint.post()
    }

    fn exchange(
        &mut self,
        mut on_frame: impl FnMut(&mut Loans, &Frame<'_>) -> Result<(), LinkError>,
    ) -> Result<bool, LinkError> {
        let sent = self.send();
        let mut outcome = Ok(());
        let count = self.completions.poll(|completion| {
            let mut handle = || -> Result<(), LinkError> {
                let len = completion.outcome.map_err(failed_with)?;
                match queue_pair::decode(completion.id).1 {
                    Work::Send { through } => drop(self.endpoint.complete(through)),
                    Work::Receive { slot } => {
                        // SAFETY: this is the slot's completion, and it is posted again only below.
                        let bytes = unsafe { self.endpoint.received(slot, len) };
                        on_frame(&mut self.loans, &Frame::parse(bytes)?.ok_or(Malformed("short frame"))?)?;
                        self.endpoint.post_receive(slot)?;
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
        if count == 0 && std::mem::take(&mut self.events_due) && self.channel.next().is_some() {
            return Err(LinkError::Closed);
        }
        Ok(sent? || count > 0)
    }
}

impl Link for RdmaLink {
    fn register(&mut self, region: &Arc<Region>) -> Result<(), LinkError> {
        if self.remote_key(region).is_none() {
            // SAFETY: a region drops its attachments before its memory.
            let registration =
                unsafe { Registration::new(&self.completions.domain, region, Use::ClientBuffers) };
            region.attachments().push(Box::new(registration.map_err(LinkError::Register)?));
        }
        Ok(())
    }

    fn submit(&mut self, mut request: Request<'_>, buffer: Option<Buffer>) {
        if let Some(buffer) = &buffer {
            let key = self.remote_key(buffer.region()).expect("the client registers before it submits");
            request.remote = Remote { address: buffer.address() as u64, key };
        }
        self.loans.lend(request.id, buffer);
        self.unsent.push_back((request.encode(), request.id, request.inline_len()));
    }

    fn poll(&mut self, deliver: &mut Recipient<'_>) -> Result<bool, LinkError> {
        self.exchange(|loans, frame| {
            if frame.kind != Kind::Reply {
                return Err(Malformed("unexpected frame").into());
            }
            deliver(loans.deliver(Reply::decode(frame)?, frame.inline)?)?;
            Ok(())
        })
    }

    fn arm(&mut self) {
        self.completions.arm();
        self.events_due = true;
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        watch.readable(self.completions.fd());
        watch.readable(self.channel.fd());
    }

    fn close(mut self: Box<Self>) -> Loans {
        if self.endpoint.fence() { std::mem::take(&mut self.loans) } else { Loans::default() }
    }
}

impl Drop for RdmaLink {
    fn drop(&mut self) {
        if !self.endpoint.fence() {
            // The node could still write to them.
            std::mem::forget(std::mem::take(&mut self.loans));
        }
    }
}
