//! Finding which of a worker's sockets are ready, for `tcp://` and `redis://` alike.

use std::io;
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd};

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, Event, EventData, EventFlags};

use nvmerail_proto::limits::narrow;
use nvmerail_sys::host::wake::Watch;

const EVENTS_IN_A_LOOK: usize = 64;

/// Each socket goes by the key that its transport gives it.
pub struct Poller {
    epoll: OwnedFd,
    ready: Vec<Event>,
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            ready: Vec::with_capacity(EVENTS_IN_A_LOOK),
        })
    }

    pub fn add(&self, socket: &TcpStream, key: usize, interest: EventFlags) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, socket, EventData::new_u64(key as u64), interest)?)
    }

    pub fn change(&self, socket: &TcpStream, key: usize, interest: EventFlags) -> io::Result<()> {
        Ok(epoll::modify(&self.epoll, socket, EventData::new_u64(key as u64), interest)?)
    }

    /// Closing a socket is not enough if a child process has a copy of the descriptor.
    pub fn remove(&self, socket: &TcpStream) {
        let _ = epoll::delete(&self.epoll, socket);
    }

    /// Returns whether [`next`](Self::next) has any. It does not wait.
    pub fn look(&mut self) -> bool {
        // An interrupted call finds nothing, and the next one makes up for it.
        let _ = epoll::wait(&self.epoll, spare_capacity(&mut self.ready), Some(&Timespec::default()));
        !self.ready.is_empty()
    }

    pub fn next(&mut self) -> Option<(usize, EventFlags)> {
        self.ready.pop().map(|event| (narrow(event.data.u64()), event.flags))
    }

    pub fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        watch.readable(self.epoll.as_fd());
    }
}
