//! Sleeping on descriptors, and waking a sleeper from another thread.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};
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
        self.watch(&mut watch);
        watch.sleep(limit);
        self.cancel();
        if watch.polled.last().is_some_and(|event| !event.revents().is_empty()) {
            self.clear();
        }
    }

    /// For a sleeper that [watches](Self::watch) it by other means.
    pub fn clear(&self) {
        let _ = rustix::io::read(&self.event, &mut [0; 8]);
    }

    pub fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        watch.readable(self.event.as_fd());
    }
}

/// The descriptors that end a sleep.
#[derive(Default)]
pub struct Watch<'a> {
    polled: SmallVec<[PollFd<'a>; 64]>,
    /// For each, whether it is to become writable.
    writes: SmallVec<[bool; 64]>,
}

impl<'a> Watch<'a> {
    pub fn readable(&mut self, fd: BorrowedFd<'a>) {
        self.polled.push(PollFd::from_borrowed_fd(fd, PollFlags::IN));
        self.writes.push(false);
    }

    pub fn writable(&mut self, fd: BorrowedFd<'a>) {
        self.polled.push(PollFd::from_borrowed_fd(fd, PollFlags::OUT));
        self.writes.push(true);
    }

    /// May return early, for instance on a signal.
    pub fn sleep(&mut self, limit: Duration) {
        let _ = rustix::event::poll(&mut self.polled, Timespec::try_from(limit).ok().as_ref());
    }
}

/// One descriptor that becomes readable when a sleep on a [`Watch`] would end, for someone else's event loop.
pub struct Readiness {
    outer: OwnedFd,
    timer: OwnedFd,
    /// Made anew for each watch, since a number that was watched before may stand for another file by now.
    inner: Option<OwnedFd>,
}

impl Readiness {
    pub fn new() -> io::Result<Self> {
        let outer = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        epoll::add(&outer, &timer, EventData::new_u64(0), EventFlags::IN)?;
        Ok(Self { outer, timer, inner: None })
    }

    /// Replaces what it was set to. With no limit it waits for the watch alone.
    pub fn set(&mut self, watch: &Watch<'_>, limit: Option<Duration>) -> io::Result<()> {
        // Zero would stop the timer.
        let after = limit.map_or(Duration::ZERO, |limit| limit.max(Duration::from_nanos(1)));
        let it_value = Timespec::try_from(after).map_err(io::Error::other)?;
        timerfd_settime(
            &self.timer,
            TimerfdTimerFlags::empty(),
            &Itimerspec { it_interval: Timespec::default(), it_value },
        )?;
        // Closing is not enough while a child of `fork` has it open.
        self.inner.take().map_or(Ok(()), |inner| epoll::delete(&self.outer, inner))?;
        if watch.polled.is_empty() {
            return Ok(());
        }
        let inner = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for (fd, &writes) in watch.polled.iter().zip(&watch.writes) {
            let flags = if writes { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
            match epoll::add(&inner, fd, EventData::new_u64(0), flags) {
                Err(rustix::io::Errno::EXIST) if writes => {
                    epoll::modify(&inner, fd, EventData::new_u64(0), flags)?
                }
                Err(rustix::io::Errno::EXIST) => {}
                added => added?,
            }
        }
        epoll::add(&self.outer, &inner, EventData::new_u64(0), EventFlags::IN)?;
        self.inner = Some(inner);
        Ok(())
    }
}

impl AsFd for Readiness {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.outer.as_fd()
    }
}
