//! One worker's TCP connections.

use std::collections::VecDeque;
use std::io;
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, Event, EventData, EventFlags};
use slab::Slab;

use super::accept::{greet, refuse};
use super::stream::{Inbound, Outbound};
use crate::host::wake::Watch;
use crate::limits::narrow;
use crate::memory::Slice;
use crate::transport::doors::Doors;
use crate::transport::session::Session;
use crate::transport::{ConnectionId, Fetch, Gate, LinkError, MAX_CONNECTIONS, Sink, Transport};
use crate::wire::{CREDITS, Head, Hello, Kind, Malformed, Refusal, Remote, Reply, Transfer};

struct Outgoing {
    payload: Option<Slice>,
    ends_request: bool,
}

struct Connection {
    socket: TcpStream,
    session: Session,
    inbound: Inbound,
    outbound: Outbound<Outgoing>,
    /// The client answers pulls in order.
    pulls: VecDeque<Fetch>,
    /// How much of the first pull's payload has come, once its head has.
    arriving: Option<usize>,
    awaits_room: bool,
}

impl Connection {
    fn receive(
        &mut self,
        id: ConnectionId,
        gate: &Gate,
        now: Instant,
        sink: &mut dyn Sink,
    ) -> Result<(), LinkError> {
        self.inbound.begin();
        loop {
            if let (Some(arrived), Some(pull)) = (self.arriving, self.pulls.front_mut()) {
                let rest = &mut pull.into.bytes_mut()[arrived..];
                if rest.is_empty() {
                    self.arriving = None;
                    self.pulls
                        .pop_front()
                        .into_iter()
                        .for_each(|pull| sink.fetched(pull.tag, Some(pull.into)));
                    continue;
                }
                let count = self.inbound.bulk(&self.socket, rest)?;
                if count == 0 {
                    return Ok(());
                }
                self.arriving = Some(arrived + count);
                self.session.note_progress(now);
            } else if let Some(frame) = self.inbound.frame()? {
                if frame.kind == Kind::Data {
                    let answered = Transfer::decode(&frame)?;
                    let pull = self.pulls.front_mut().filter(|pull| transfer_of(pull) == answered);
                    let pull = pull.ok_or(Malformed("data that was not asked for"))?;
                    pull.into.bytes_mut()[..frame.inline.len()].copy_from_slice(frame.inline);
                    self.arriving = Some(frame.inline.len());
                } else if let Some(head) = self.session.receive(gate, id, &frame, sink)? {
                    self.outbound.push(head, Outgoing { payload: None, ends_request: false });
                }
            } else if self.inbound.fill(&self.socket)? == 0 {
                return Ok(());
            }
        }
    }
}

fn transfer_of(fetch: &Fetch) -> Transfer {
    Transfer { id: fetch.id, offset: fetch.offset, len: fetch.into.size() }
}

pub struct TcpTransport {
    gate: Gate,
    doors: Arc<Doors<TcpStream>>,
    epoll: OwnedFd,
    events: Vec<Event>,
    connections: Slab<Connection>,
    /// Those with frames to write and room in their socket.
    unflushed: Vec<usize>,
    /// Those to close at the next poll, which is where the worker can be told.
    doomed: Vec<usize>,
}

impl TcpTransport {
    pub fn new(gate: Gate, doors: Arc<Doors<TcpStream>>) -> io::Result<Self> {
        Ok(Self {
            gate,
            doors,
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            events: Vec::with_capacity(64),
            connections: Slab::new(),
            unflushed: Vec::with_capacity(MAX_CONNECTIONS),
            doomed: Vec::new(),
        })
    }

    fn open(&mut self, socket: TcpStream, hello: &Hello, now: Instant) {
        let key = EventData::new_u64(self.connections.vacant_key() as u64);
        if self.connections.len() == MAX_CONNECTIONS
            || epoll::add(&self.epoll, &socket, key, EventFlags::IN).is_err()
        {
            return refuse(&socket, Refusal::Busy);
        }
        let (session, challenge) = Session::begin(&self.gate, hello, now);
        greet(&socket, &challenge);
        self.connections.insert(Connection {
            socket,
            session,
            inbound: Inbound::new(),
            outbound: Outbound::with_capacity(2 * CREDITS),
            pulls: VecDeque::new(),
            arriving: None,
            awaits_room: false,
        });
    }

    fn close(&mut self, key: usize, sink: &mut dyn Sink) {
        let Some(connection) = self.connections.try_remove(key) else { return };
        // Closing is not enough if a child process has a copy of the descriptor.
        let _ = epoll::delete(&self.epoll, &connection.socket);
        self.unflushed.retain(|&other| other != key);
        connection.pulls.into_iter().for_each(|pull| sink.fetched(pull.tag, None));
        connection.session.end(sink);
    }

    fn serve(&mut self, event: Event, now: Instant, sink: &mut dyn Sink) -> Result<(), LinkError> {
        let (key, flags) = (narrow(event.data.u64()), event.flags);
        let connection = &mut self.connections[key];
        let mut was_waiting = connection.outbound.is_empty();
        if flags.contains(EventFlags::OUT) && connection.awaits_room {
            epoll::modify(&self.epoll, &connection.socket, event.data, EventFlags::IN)
                .map_err(io::Error::from)?;
            connection.awaits_room = false;
            was_waiting = true;
        }
        if flags != EventFlags::OUT {
            connection.receive(ConnectionId(key), &self.gate, now, sink)?;
        }
        if was_waiting && !connection.outbound.is_empty() {
            self.unflushed.push(key);
        }
        Ok(())
    }

    fn queue(&mut self, ConnectionId(key): ConnectionId, head: Head, outgoing: Outgoing) {
        let outbound = &mut self.connections[key].outbound;
        if outbound.is_empty() {
            self.unflushed.push(key);
        }
        outbound.push(head, outgoing);
    }
}

impl Transport for TcpTransport {
    fn poll(&mut self, now: Instant, sink: &mut dyn Sink) -> bool {
        let mut busy = !self.doomed.is_empty();
        while let Some(key) = self.doomed.pop() {
            self.close(key, sink);
        }
        while let Some((socket, hello)) = self.doors.next(self.gate.worker) {
            self.open(socket, &hello, now);
            busy = true;
        }
        if self.connections.is_empty() {
            return busy;
        }
        // An interrupted call finds nothing, and the next one makes up for it.
        let _ = epoll::wait(&self.epoll, spare_capacity(&mut self.events), Some(&Timespec::default()));
        while let Some(event) = self.events.pop() {
            if let Err(error) = self.serve(event, now, sink) {
                tracing::debug!("closing a TCP connection: {error}");
                self.close(narrow(event.data.u64()), sink);
            }
            busy = true;
        }
        busy
    }

    fn send(&mut self, connection: ConnectionId, reply: &Reply<'_>, payload: Option<Slice>, _: Remote) {
        self.queue(connection, reply.encode(), Outgoing { payload, ends_request: !reply.more });
    }

    fn fetch(&mut self, connection: ConnectionId, fetch: Fetch, _: Remote) {
        let pull = transfer_of(&fetch).encode(Kind::Pull);
        self.queue(connection, pull, Outgoing { payload: None, ends_request: false });
        self.connections[connection.0].pulls.push_back(fetch);
    }

    fn flush(&mut self, now: Instant) -> bool {
        let busy = !self.unflushed.is_empty();
        self.unflushed.retain(|&key| {
            let Connection { socket, session, outbound, awaits_room, .. } = &mut self.connections[key];
            let mut write = || {
                let written = outbound.write(
                    socket,
                    &(),
                    |(), outgoing| outgoing.payload.as_ref().map_or(&[], Slice::bytes),
                    |outgoing| {
                        if outgoing.ends_request {
                            session.reply_left();
                        }
                    },
                )?;
                if written.any {
                    session.note_progress(now);
                }
                if written.blocked {
                    let interest = EventFlags::IN | EventFlags::OUT;
                    epoll::modify(&self.epoll, &socket, EventData::new_u64(key as u64), interest)?;
                    *awaits_room = true;
                }
                io::Result::Ok(!written.blocked && !outbound.is_empty())
            };
            write().inspect_err(|_| self.doomed.push(key)).unwrap_or(false)
        });
        busy
    }

    fn expire(&mut self, now: Instant, stall_limit: Duration) {
        for (key, connection) in &mut self.connections {
            let waiting = !connection.outbound.is_empty() || !connection.pulls.is_empty();
            if connection.session.is_overdue(now, waiting, stall_limit) {
                self.doomed.push(key);
            }
        }
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) -> bool {
        watch.readable(self.epoll.as_fd());
        self.doomed.is_empty() && self.unflushed.is_empty()
    }
}
