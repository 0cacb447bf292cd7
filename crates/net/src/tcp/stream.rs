//! Frames over a non-blocking socket, for both ends.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::net::TcpStream;

use crate::socket::moved;
use nvmerail_proto::limits::CHUNK;
use nvmerail_proto::wire::{Frame, Head, MAX_HEAD, MAX_INLINE, Malformed};

/// After one large payload another is likely, so only about one head is read ahead of it.
const LOOKAHEAD: usize = 128;
const FRAMES_PER_WRITE: usize = 64;
const WRITE_BYTES: usize = 2 << 20;

/// Heads and small payloads are read in batches. Large payloads go straight to their buffers.
pub struct Inbound {
    staging: Box<[u8]>,
    start: usize,
    end: usize,
    after_bulk: bool,
    /// What this turn may still read.
    budget: usize,
}

impl Inbound {
    /// It reads up to `staging` bytes at once.
    pub fn new(staging: usize) -> Self {
        assert!(staging >= 2 * (MAX_HEAD + MAX_INLINE));
        // Not zeros, which the allocator may leave unmapped until the first request needs them.
        Self { staging: vec![1; staging].into(), start: 0, end: 0, after_bulk: false, budget: 0 }
    }

    /// Starts a turn of reading. It ends when the socket comes up short, or after about 1 MiB.
    pub fn begin(&mut self) {
        self.budget = CHUNK;
    }

    /// The next frame that has been read. A large payload must be taken before the frame after it.
    pub fn frame(&mut self) -> Result<Option<Frame<'_>>, Malformed> {
        let frame = Frame::parse(&self.staging[self.start..self.end])?;
        if let Some(frame) = &frame {
            self.start += frame.parsed_len();
            self.after_bulk = frame.has_bulk();
        }
        Ok(frame)
    }

    fn spend(&mut self, count: usize, asked: usize) {
        self.budget = if count < asked { 0 } else { self.budget.saturating_sub(count) };
    }

    /// Reads more frames. Returns how many bytes came.
    pub fn fill(&mut self, mut socket: &TcpStream) -> io::Result<usize> {
        if self.budget == 0 {
            return Ok(0);
        }
        let size = self.staging.len();
        if self.start == self.end || size - self.end < MAX_HEAD + MAX_INLINE {
            self.staging.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        let wanted = if self.after_bulk && self.start == self.end { LOOKAHEAD } else { size - self.end };
        let count = moved(socket.read(&mut self.staging[self.end..][..wanted]))?;
        self.end += count;
        self.spend(count, wanted);
        Ok(count)
    }

    /// Fills the start of `rest`, which is what a large payload still lacks. Returns how much.
    pub fn bulk(&mut self, mut socket: &TcpStream, rest: &mut [u8]) -> io::Result<usize> {
        let wanted = rest.len();
        if self.start < self.end {
            let count = wanted.min(self.end - self.start);
            rest[..count].copy_from_slice(&self.staging[self.start..][..count]);
            self.start += count;
            return Ok(count);
        }
        if self.budget == 0 {
            return Ok(0);
        }
        let mut targets = [IoSliceMut::new(rest), IoSliceMut::new(&mut self.staging[..LOOKAHEAD])];
        let count = moved(socket.read_vectored(&mut targets))?;
        (self.start, self.end) = (0, count.saturating_sub(wanted));
        self.spend(count, wanted + LOOKAHEAD);
        Ok(count.min(wanted))
    }
}

/// Frames waiting for the socket. `P` holds or names a frame's payload.
pub struct Outbound<P> {
    frames: VecDeque<(Head, P)>,
    /// Of the first frame.
    written: usize,
}

impl<P> Outbound<P> {
    pub fn with_capacity(frames: usize) -> Self {
        Self { frames: VecDeque::with_capacity(frames), written: 0 }
    }

    pub fn push(&mut self, head: Head, payload: P) {
        if self.frames.is_empty() {
            // Rewinds the ring, so that a shallow queue keeps to the same few cache lines.
            self.frames.clear();
        }
        self.frames.push_back((head, payload));
    }

    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    pub fn payloads(&mut self) -> impl Iterator<Item = &mut P> {
        self.frames.iter_mut().map(|(_, payload)| payload)
    }

    /// Whether the stream is between two frames, where another may be put in.
    pub fn is_at_boundary(&self) -> bool {
        self.written == 0
    }

    /// Makes one write, and passes each frame that has left to `sent`.
    pub fn write<C: ?Sized>(
        &mut self,
        send: impl FnOnce(&[IoSlice<'_>]) -> io::Result<usize>,
        context: &C,
        bytes_of: impl for<'a> Fn(&'a C, &'a P) -> &'a [u8],
        mut sent: impl FnMut(P),
    ) -> io::Result<Written> {
        let mut parts = [IoSlice::new(&[]); 2 * FRAMES_PER_WRITE];
        let (mut used, mut offered) = (0, 0);
        for (head, payload) in self.frames.iter().take(FRAMES_PER_WRITE) {
            for part in [head.bytes(), bytes_of(context, payload)] {
                parts[used] = IoSlice::new(part);
                used += usize::from(!part.is_empty());
                offered += part.len();
            }
            if offered >= self.written + WRITE_BYTES {
                break;
            }
        }
        let mut parts = &mut parts[..used];
        IoSlice::advance_slices(&mut parts, self.written);
        let count = send(parts)?;
        self.written += count;
        let blocked = self.written < offered;
        while let Some((head, payload)) = self.frames.front() {
            let Some(rest) = self.written.checked_sub(head.bytes().len() + bytes_of(context, payload).len())
            else {
                break;
            };
            self.written = rest;
            self.frames.pop_front().into_iter().for_each(|(_, payload)| sent(payload));
        }
        Ok(Written { bytes: count, blocked })
    }
}

pub struct Written {
    pub bytes: usize,
    /// The socket took less than it was offered.
    pub blocked: bool,
}
