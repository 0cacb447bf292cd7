//! Sleeping on descriptors, and waking a sleeper from another thread.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd};
use smallvec::SmallVec;

/// Wakes one thread. It costs a system call only while that thread is asleep.
pub struct Waker {
    event: OwnedFd,
    asleep: AtomicBool,
}

impl Waker {
    pub fn new() -> io::Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { event, asleep: AtomicBool::new(false) })
    }

    /// Call this after publishing the work.
    pub fn wake(&self) {
        fence(Ordering::SeqCst);
        if self.asleep.load(Ordering::Relaxed) && self.asleep.swap(false, Ordering::Relaxed) {
            // It only fails when the counter is full, and then the sleeper wakes anyway.
            let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
        }
    }

    /// Announces a sleep. The sleeper must look for work once more before it calls `sleep`.
    pub fn prepare(&self) {
        self.asleep.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// Withdraws [`prepare`](Self::prepare).
    pub fn cancel(&self) {
        self.asleep.store(false, Ordering::Relaxed);
    }

    /// Sleeps until woken, until something else that is watched is ready, or for `limit`.
    pub fn sleep<'a>(&'a self, mut watch: Watch<'a>, limit: Duration) {
        watch.readable(self.event.as_fd());
        watch.sleep(limit);
        self.cancel();
        if watch.0.last().is_some_and(|event| !event.revents().is_empty()) {
            let _ = rustix::io::read(&self.event, &mut [0; 8]);
        }
    }
}

/// The descriptors that end a sleep.
#[derive(Default)]
pub struct Watch<'a>(SmallVec<[PollFd<'a>; 64]>);

impl<'a> Watch<'a> {
    pub fn readable(&mut self, fd: BorrowedFd<'a>) {
        self.0.push(PollFd::from_borrowed_fd(fd, PollFlags::IN));
    }

    pub fn writable(&mut self, fd: BorrowedFd<'a>) {
        self.0.push(PollFd::from_borrowed_fd(fd, PollFlags::OUT));
    }

    /// May return early, for instance on a signal.
    pub fn sleep(&mut self, limit: Duration) {
        let _ = rustix::event::poll(&mut self.0, Timespec::try_from(limit).ok().as_ref());
    }
}
