//! One io_uring, as both backends that use it set it up and drive it.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::rc::Rc;

use io_uring::{CompletionQueue, IoUring, SubmissionQueue, Submitter, cqueue, squeue};

use crate::{DeviceError, UringConfig};
use nvmerail_proto::config::Switch;
use nvmerail_proto::limits::narrow;
use nvmerail_sys::memory::{Arena, Slice};

const SUBMISSION_ENTRIES: u32 = 256;
/// How long the kernel's submission thread polls before it sleeps.
const SQPOLL_IDLE_MS: u32 = 20;
pub const NO_FILE: RawFd = -1;

/// Whether this process may use io_uring at all.
pub fn probe() -> Result<(), DeviceError> {
    IoUring::new(1).map(drop).map_err(DeviceError::of_ring)
}

/// How a ring is driven.
#[derive(Clone, Copy)]
pub struct Mode {
    pub iopoll: bool,
    pub sqpoll: bool,
    pub sqpoll_cpu: Option<usize>,
    /// Files, and the ring itself, are registered, which saves the kernel a look-up in each use.
    pub fixed_files: bool,
}

impl Mode {
    pub fn new(config: &UringConfig, iopoll: bool) -> Self {
        let UringConfig { sqpoll, sqpoll_cpu, fixed_files, .. } = *config;
        Self { iopoll, sqpoll, sqpoll_cpu, fixed_files: fixed_files != Switch::Off }
    }

    /// The end of a backend's description.
    pub fn describe(self) -> String {
        let files = if self.fixed_files { "" } else { " on unregistered files" };
        let polling = match (self.iopoll, self.sqpoll) {
            (true, true) => " with IOPOLL and SQPOLL",
            (true, false) => " with IOPOLL",
            (false, true) => " with SQPOLL",
            (false, false) => "",
        };
        format!("{files}{polling}")
    }
}

pub struct Ring<S: squeue::EntryMarker = squeue::Entry, C: cqueue::EntryMarker = cqueue::Entry> {
    /// It borrows from `ring`, and is kept because only it knows the ring's registered number.
    submitter: Submitter<'static>,
    ring: Rc<IoUring<S, C>>,
    pub mode: Mode,
    pub fixed_buffers: bool,
    /// After `ring`, so that it stays mapped for as long as it is registered.
    pub arena: Arena,
    in_flight: usize,
}

impl<S: squeue::EntryMarker, C: cqueue::EntryMarker> Ring<S, C> {
    /// It belongs to the calling thread. Its table of `files` starts empty.
    pub fn new(completions: usize, files: usize, mode: Mode, arena: &Arena) -> io::Result<Self> {
        let mut plain = IoUring::<S, C>::builder();
        plain.setup_cqsize(narrow(completions));
        if mode.iopoll {
            plain.setup_iopoll();
        }
        if mode.sqpoll {
            plain.setup_sqpoll(SQPOLL_IDLE_MS);
            if let Some(cpu) = mode.sqpoll_cpu {
                plain.setup_sqpoll_cpu(narrow(cpu));
            }
        }
        let mut tuned = plain.clone();
        tuned.setup_single_issuer();
        if !mode.sqpoll {
            // Completions then wait for our next system call instead of interrupting the CRC.
            tuned.setup_coop_taskrun().setup_taskrun_flag();
        }
        let ring = Rc::new(match tuned.build(SUBMISSION_ENTRIES) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => plain.build(SUBMISSION_ENTRIES),
            built => built,
        }?);
        ring.submitter().register_files(&vec![NO_FILE; files])?;
        // SAFETY: the `Rc` keeps the ring in one place, never lends it mutably, and outlives this field.
        let submitter = unsafe { std::mem::transmute::<Submitter<'_>, Submitter<'static>>(ring.submitter()) };
        Ok(Self { submitter, ring, mode, fixed_buffers: false, arena: arena.clone(), in_flight: 0 })
    }

    pub fn set_file(&self, index: usize, file: RawFd) -> io::Result<()> {
        self.submitter.register_files_update(narrow(index), &[file]).map(drop)
    }

    /// Registers the ring and the arena, as far as `config` asks for it.
    pub fn register(&mut self, config: &UringConfig, notes: &mut Vec<String>) -> Result<(), DeviceError> {
        let mut fall_back = |wanted, error: DeviceError, fallback: &str| {
            if wanted == Switch::On {
                return Err(error);
            }
            notes.push(format!("fell back to {fallback}: {error}"));
            Ok(())
        };
        if self.mode.fixed_files
            && let Err(cause) = self.submitter.register_ring_fd()
        {
            let fallback = "a look-up of the ring in every call";
            fall_back(config.fixed_files, DeviceError::FixedRing(cause), fallback)?;
        }
        if config.fixed_buffers == Switch::Off {
            return Ok(());
        }
        let (len, segments) = (self.arena.region().size(), self.arena.segments());
        // SAFETY: the segments lie in the region, which outlives the ring.
        if let Err(cause) = unsafe { self.submitter.register_buffers(&segments) } {
            let fallback = "plain READ and WRITE, which pin pages for every I/O";
            return fall_back(config.fixed_buffers, DeviceError::FixedBuffers { len, cause }, fallback);
        }
        self.fixed_buffers = true;
        Ok(())
    }

    /// The index of the fixed buffer that a slice of the arena lies in, if they are in use.
    pub fn fixed_buffer_of(&self, slice: &Slice) -> Option<u16> {
        assert!(slice.buf().belongs_to(self.arena.region()));
        self.fixed_buffers.then(|| narrow(slice.buf().offset() / Arena::SEGMENT))
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }

    fn submissions(&mut self) -> SubmissionQueue<'_, S> {
        // SAFETY: only this method makes one, and it borrows all of `self` for as long as it lives.
        unsafe { self.ring.submission_shared() }
    }

    fn completions(&mut self) -> CompletionQueue<'_, C> {
        // SAFETY: as in `submissions`.
        unsafe { self.ring.completion_shared() }
    }

    /// A failed call leaves its entries queued, and the next one sends them.
    fn enter(&mut self) {
        let _ = self.submitter.submit();
    }

    /// Sends what is queued. Returns whether some of it is still there.
    pub fn send(&mut self) -> bool {
        if !self.submissions().is_empty() {
            self.enter();
        }
        !self.submissions().is_empty()
    }

    /// Queues an entry. `false` if the kernel takes no more for now.
    ///
    /// # Safety
    /// The memory that it names must stay in place, and untouched, until it has completed.
    pub unsafe fn push(&mut self, entry: &S) -> bool {
        if self.submissions().is_full() {
            self.enter();
        }
        // SAFETY: the caller's promise is the one that this needs.
        let pushed = unsafe { self.submissions().push(entry) }.is_ok();
        self.in_flight += usize::from(pushed);
        pushed
    }

    /// The user data and the result of the next completion.
    pub fn next(&mut self) -> Option<(u64, i32)> {
        if self.in_flight == 0 {
            return None;
        }
        if self.completions().is_empty()
            && (self.mode.iopoll || self.submissions().taskrun() || self.submissions().cq_overflow())
        {
            self.enter();
        }
        let entry: cqueue::Entry = self.completions().next()?.into();
        self.in_flight -= 1;
        Some((entry.user_data(), entry.result()))
    }
}

impl<S: squeue::EntryMarker, C: cqueue::EntryMarker> Drop for Ring<S, C> {
    fn drop(&mut self) {
        // The kernel would do this later, and a node that starts at once would find the memlock limit
        // used up and the drives locked. With operations in flight these calls might wait for them.
        if self.in_flight == 0 {
            let _ = self.submitter.unregister_buffers();
            let _ = self.submitter.unregister_files();
        }
        // Or the thread would keep the ring alive.
        let _ = self.submitter.unregister_ring_fd();
    }
}
