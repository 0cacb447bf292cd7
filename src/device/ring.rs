//! One io_uring, as both backends that use it set it up and drive it.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use io_uring::{IoUring, cqueue, squeue};

use super::DeviceError;
use crate::config::Switch;
use crate::limits::narrow;
use crate::memory::{Arena, Region, Slice};

const SUBMISSION_ENTRIES: u32 = 256;
pub const NO_FILE: RawFd = -1;

/// Whether this process may use io_uring at all.
pub fn probe() -> Result<(), DeviceError> {
    IoUring::new(1).map(drop).map_err(DeviceError::NoUring)
}

/// The number of the fixed buffer that a slice of the arena lies in.
pub fn fixed_buffer_of(slice: &Slice) -> u16 {
    narrow(slice.buf().offset() / Arena::SEGMENT)
}

pub struct Ring<S: squeue::EntryMarker = squeue::Entry, C: cqueue::EntryMarker = cqueue::Entry> {
    ring: IoUring<S, C>,
    in_flight: usize,
}

impl<S: squeue::EntryMarker, C: cqueue::EntryMarker> Ring<S, C> {
    /// It belongs to the calling thread. Its table of `files` starts empty.
    pub fn new(completions: usize, files: usize, polled: bool) -> io::Result<Self> {
        let mut plain = IoUring::<S, C>::builder();
        plain.setup_cqsize(narrow(completions));
        if polled {
            plain.setup_iopoll();
        }
        // Completions then wait for our next system call instead of interrupting the CRC.
        let mut tuned = plain.clone();
        tuned.setup_single_issuer().setup_coop_taskrun().setup_taskrun_flag();
        let ring = match tuned.build(SUBMISSION_ENTRIES) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => plain.build(SUBMISSION_ENTRIES),
            built => built,
        }?;
        ring.submitter().register_files(&vec![NO_FILE; files])?;
        Ok(Self { ring, in_flight: 0 })
    }

    pub fn set_file(&self, place: usize, file: RawFd) -> io::Result<()> {
        self.ring.submitter().register_files_update(narrow(place), &[file]).map(drop)
    }

    /// Returns whether `region` is now the ring's fixed buffers.
    ///
    /// # Safety
    /// It must stay mapped for as long as the ring.
    pub unsafe fn register(
        &self,
        region: &Region,
        wanted: Switch,
        notes: &mut Vec<String>,
    ) -> Result<bool, DeviceError> {
        if wanted == Switch::Off {
            return Ok(false);
        }
        let len = region.size();
        let segment = |offset| libc::iovec {
            iov_base: region.base().as_ptr().wrapping_add(offset).cast(),
            iov_len: Arena::SEGMENT.min(len - offset),
        };
        let segments: Vec<_> = (0..len).step_by(Arena::SEGMENT).map(segment).collect();
        // SAFETY: the segments lie in the region, which the caller keeps mapped.
        match unsafe { self.ring.submitter().register_buffers(&segments) } {
            Ok(()) => Ok(true),
            Err(cause) if wanted == Switch::On => Err(DeviceError::FixedBuffers { len, cause }),
            Err(cause) => {
                let error = DeviceError::FixedBuffers { len, cause };
                notes.push(format!(
                    "fell back to plain READ and WRITE, which pin pages for every I/O: {error}"
                ));
                Ok(false)
            }
        }
    }

    /// The kernel would do this later, and a node that starts at once would find the memlock limit
    /// used up and the drives locked.
    pub fn unregister_all(&self) {
        let _ = self.ring.submitter().unregister_buffers();
        let _ = self.ring.submitter().unregister_files();
    }

    pub fn is_polled(&self) -> bool {
        self.ring.params().is_setup_iopoll()
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the ring keeps its descriptor open for as long as it is borrowed.
        unsafe { BorrowedFd::borrow_raw(self.ring.as_raw_fd()) }
    }

    /// A failed call leaves its entries queued, and the next one sends them.
    fn enter(&mut self) {
        let _ = self.ring.submit();
    }

    /// Sends what is queued. Returns whether some of it is still there.
    pub fn send(&mut self) -> bool {
        if !self.ring.submission().is_empty() {
            self.enter();
        }
        !self.ring.submission().is_empty()
    }

    /// Queues an entry. `false` if the kernel takes no more for now.
    ///
    /// # Safety
    /// The memory that it names must stay in place, and untouched, until it has completed.
    pub unsafe fn push(&mut self, entry: &S) -> bool {
        if self.ring.submission().is_full() {
            self.enter();
        }
        // SAFETY: the caller's promise is the one that this needs.
        let pushed = unsafe { self.ring.submission().push(entry) }.is_ok();
        self.in_flight += usize::from(pushed);
        pushed
    }

    /// The user data and the result of the next completion.
    pub fn next(&mut self) -> Option<(u64, i32)> {
        if self.in_flight == 0 {
            return None;
        }
        if self.ring.completion().is_empty()
            && (self.is_polled() || self.ring.submission().taskrun() || self.ring.submission().cq_overflow())
        {
            self.enter();
        }
        let entry: cqueue::Entry = self.ring.completion().next()?.into();
        self.in_flight -= 1;
        Some((entry.user_data(), entry.result()))
    }
}
