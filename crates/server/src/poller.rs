//! Finding which of a worker's sockets are ready, and sending on them, for `tcp://` and `redis://` alike.

use std::io::{self, IoSlice};
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, Event, EventData, EventFlags};
use socket2::SockRef;

use crate::connection_table::{ConnectionTable, ServerConnection};
use crate::{ConnectionId, Sink, ZeroCopy};
use nvmerail_net::socket::{is_within_host, send};
use nvmerail_proto::limits::{MAX_CONNECTIONS, narrow};
use nvmerail_sys::host::wake::Watch;
use nvmerail_sys::memory::Charge;

const EVENTS_PER_POLL: usize = 64;
/// What the kernel may queue for one client beyond what is in flight. Less than this costs throughput.
const MOST_UNSENT: u64 = 512 << 10;
const LEAST_UNSENT: u64 = 32 << 10;
/// The kernel holds a part of the arena until a client acknowledges it, so it gives up on one that takes this long.
const ACKNOWLEDGE_WITHIN: Duration = Duration::from_secs(120);

pub struct Poller {
    epoll: OwnedFd,
    ready: Vec<Event>,
    zero_copy: Option<Rc<ZeroCopy>>,
    /// By connection. Within a host, the kernel would copy anyway.
    uses_zero_copy: Vec<bool>,
}

impl Poller {
    pub fn new(zero_copy: Option<Rc<ZeroCopy>>) -> io::Result<Self> {
        Ok(Self {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            ready: Vec::with_capacity(EVENTS_PER_POLL),
            zero_copy,
            uses_zero_copy: vec![false; MAX_CONNECTIONS],
        })
    }

    /// [Admits](ConnectionTable::admit) a new socket, and watches it for input.
    pub fn admit(
        &mut self,
        socket: &TcpStream,
        table: &ConnectionTable<impl ServerConnection>,
        bytes: usize,
    ) -> Option<(ConnectionId, Charge)> {
        // The kernel would take several MiB for a client that does not read. Reading those from the drive
        // holds the others up, and they count against the node's cgroup. Later clients get less, so that a full
        // worker's add up to about half of its quota.
        let unsent =
            (table.quota.limit() / (8 * table.len().max(128) as u64)).clamp(LEAST_UNSENT, MOST_UNSENT);
        SockRef::from(socket).set_tcp_notsent_lowat(narrow(unsent)).ok()?;
        let (id, charge) = table.admit(bytes)?;
        self.uses_zero_copy[id.0] = self.zero_copy.is_some() && !is_within_host(socket).ok()?;
        if self.uses_zero_copy[id.0] {
            SockRef::from(socket).set_tcp_user_timeout(Some(ACKNOWLEDGE_WITHIN)).ok()?;
        }
        epoll::add(&self.epoll, socket, EventData::new_u64(id.0 as u64), EventFlags::IN).ok()?;
        Some((id, charge))
    }

    /// Sends what fits, and returns how much that was.
    pub fn send(&self, socket: &TcpStream, id: ConnectionId, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        match &self.zero_copy {
            Some(zero_copy) if self.uses_zero_copy[id.0] => zero_copy.send(socket, parts),
            _ => send(socket, parts, 0),
        }
    }

    /// Call it in every poll, even with no connection left, since the kernel may hold buffers for longer.
    pub fn reap_sends(&self, sink: &mut dyn Sink) {
        self.zero_copy.iter().for_each(|zero_copy| sink.sent_without_copy(zero_copy.reap()));
    }

    pub fn change(&self, socket: &TcpStream, id: ConnectionId, interest: EventFlags) -> io::Result<()> {
        Ok(epoll::modify(&self.epoll, socket, EventData::new_u64(id.0 as u64), interest)?)
    }

    /// Closing a socket is not enough if a child process has a copy of the descriptor.
    pub fn remove(&self, socket: &TcpStream) {
        let _ = epoll::delete(&self.epoll, socket);
    }

    /// Returns whether [`next`](Self::next) has any. It does not wait.
    pub fn poll(&mut self) -> bool {
        // An interrupted call finds nothing, and the next one makes up for it.
        let _ = epoll::wait(&self.epoll, spare_capacity(&mut self.ready), Some(&Timespec::default()));
        !self.ready.is_empty()
    }

    pub fn next(&mut self) -> Option<(ConnectionId, EventFlags)> {
        self.ready.pop().map(|event| (ConnectionId(narrow(event.data.u64())), event.flags))
    }

    pub fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        watch.readable(self.epoll.as_fd());
        self.zero_copy.iter().for_each(|zero_copy| zero_copy.watch(watch));
    }
}
