//! Sending from the arena without a copy, through io_uring's SEND_ZC on fixed buffers.
//!
//! Invariants:
//! - A send takes what fits and returns, as `sendmsg` does, so the transports keep their own queues.
//! - The kernel reads the bytes until the client has acknowledged them, whatever becomes of the request or the
//!   connection. A [`Loan`] keeps their range taken until the kernel reports that it is done.
//! - Loans cannot be spilled, so they get only a part of the arena. Beyond that, sends copy.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::net::TcpStream;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use io_uring::{IoUring, Probe, cqueue, opcode, types};
use slab::Slab;

use nvmerail_net::socket::{moved, send};
use nvmerail_proto::limits::{MAX_RECORD, narrow};
use nvmerail_sys::host::wake::Watch;
use nvmerail_sys::memory::{Arena, Loan};

/// The most sends that await their notification.
const MAX_SENDS: usize = 2048;

/// One worker's, for all of its sockets.
pub struct ZeroCopy {
    sender: RefCell<Sender>,
    /// Of the ring.
    descriptor: OwnedFd,
}

struct Sender {
    ring: IoUring,
    /// After `ring`, so that it stays mapped for as long as it is registered.
    arena: Arena,
    sends: Slab<Loan>,
    /// For each slab of the arena, how many of those read from it.
    sends_by_slab: Vec<u16>,
    /// How many more slabs may be lent.
    spare_slabs: usize,
    unreported_bytes: u64,
}

impl ZeroCopy {
    /// It belongs to the calling thread, and lends at most `limit` bytes of the arena.
    pub fn new(arena: &Arena, limit: usize) -> io::Result<Self> {
        let ring = IoUring::builder()
            .setup_cqsize(narrow(2 * MAX_SENDS))
            .setup_single_issuer()
            .setup_coop_taskrun()
            .setup_taskrun_flag()
            .build(1)?;
        let mut probe = Probe::new();
        ring.submitter().register_probe(&mut probe)?;
        if !probe.is_supported(opcode::SendZc::CODE) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        // SAFETY: the segments lie in the arena, which outlives the ring.
        unsafe { ring.submitter().register_buffers(&arena.segments()) }?;
        let descriptor = ring.as_fd().try_clone_to_owned()?;
        let sender = Sender {
            ring,
            arena: arena.clone(),
            sends: Slab::with_capacity(MAX_SENDS),
            sends_by_slab: vec![0; arena.region().size() / MAX_RECORD],
            spare_slabs: limit / MAX_RECORD,
            unreported_bytes: 0,
        };
        Ok(Self { sender: RefCell::new(sender), descriptor })
    }

    /// Sends what fits, and returns how much that was. It copies only the parts that it cannot lend.
    pub fn send(&self, socket: &TcpStream, mut parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let (sender, mut total) = (&mut *self.sender.borrow_mut(), 0);
        while let Some((place, loan)) =
            parts.iter().enumerate().find_map(|(place, part)| Some((place, sender.lend(part)?)))
        {
            let (copied, lent) = (&parts[..place], &parts[place]);
            let copied_len: usize = copied.iter().map(|part| part.len()).sum();
            let mut count = if copied_len > 0 { send(socket, copied, libc::MSG_MORE)? } else { 0 };
            if count == copied_len {
                count += sender.send(socket, lent, loan)?;
            }
            total += count;
            if count < copied_len + lent.len() {
                return Ok(total);
            }
            parts = &parts[place + 1..];
        }
        Ok(total + if parts.iter().all(|part| part.is_empty()) { 0 } else { send(socket, parts, 0)? })
    }

    /// Ends the loans that the kernel is done with. Returns the bytes sent from the arena since the last call.
    pub fn reap(&self) -> u64 {
        let sender = &mut *self.sender.borrow_mut();
        if !sender.sends.is_empty() {
            if sender.ring.submission().taskrun() {
                // The next call makes up for one that fails.
                let _ = sender.ring.submit();
            }
            sender.take_completions();
        }
        std::mem::take(&mut sender.unreported_bytes)
    }

    pub fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        watch.readable(self.descriptor.as_fd());
    }
}

impl Sender {
    fn lend(&self, bytes: &[u8]) -> Option<Loan> {
        let is_within_limit =
            |loan: &Loan| self.spare_slabs > 0 || self.sends_by_slab[loan.offset() / MAX_RECORD] > 0;
        self.arena.lend(bytes).filter(|loan| self.sends.len() < MAX_SENDS && is_within_limit(loan))
    }

    /// `loan` is that of `bytes`.
    fn send(&mut self, socket: &TcpStream, bytes: &[u8], loan: Loan) -> io::Result<usize> {
        let entry = opcode::SendZc::new(types::Fd(socket.as_raw_fd()), bytes.as_ptr(), narrow(bytes.len()))
            .buf_index(Some(narrow(loan.offset() / Arena::SEGMENT)))
            .flags(libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
        let sends = &mut self.sends_by_slab[loan.offset() / MAX_RECORD];
        (self.spare_slabs, *sends) = (self.spare_slabs - usize::from(*sends == 0), *sends + 1);
        let entry = entry.build().user_data(self.sends.insert(loan) as u64);
        // SAFETY: the kernel only reads the bytes, and their loan lasts until its last completion.
        unsafe { self.ring.submission().push(&entry) }.expect("each send leaves the queue before the next");
        // With MSG_DONTWAIT, the call that takes the entry also gives its result.
        let outcome = loop {
            if let Err(error) = self.ring.submit_and_wait(1) {
                let is_passing =
                    matches!(error.raw_os_error(), Some(libc::EINTR | libc::EAGAIN | libc::EBUSY));
                assert!(is_passing, "io_uring has stopped taking sends: {error}");
            }
            if let Some(outcome) = self.take_completions() {
                break outcome;
            }
        };
        let count = moved(usize::try_from(outcome).map_err(|_| io::Error::from_raw_os_error(-outcome)))?;
        self.unreported_bytes += count as u64;
        Ok(count)
    }

    /// Returns the result of a send, if that was among them.
    fn take_completions(&mut self) -> Option<i32> {
        let mut outcome = None;
        for completion in self.ring.completion() {
            if !cqueue::notif(completion.flags()) {
                outcome = Some(completion.result());
            }
            if !cqueue::more(completion.flags()) {
                let loan = self.sends.remove(narrow(completion.user_data()));
                let sends = &mut self.sends_by_slab[loan.offset() / MAX_RECORD];
                *sends -= 1;
                self.spare_slabs += usize::from(*sends == 0);
            }
        }
        outcome
    }
}

impl Drop for Sender {
    /// The kernel keeps the pages of any sends that are left, and the worker that could write to them has ended.
    fn drop(&mut self) {
        // The kernel would do this later, and a node that starts at once would find the memlock limit used up.
        if self.sends.is_empty() {
            let _ = self.ring.submitter().unregister_buffers();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::TcpListener;
    use std::time::{Duration, Instant};

    use socket2::SockRef;

    use super::*;
    use nvmerail_proto::config::Pages;
    use nvmerail_proto::limits::CHUNK;
    use nvmerail_sys::memory::Region;

    /// The second reads nothing by itself, so most of what the first sends stays unacknowledged.
    fn connection() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        SockRef::from(&listener).set_recv_buffer_size(16 << 10).unwrap();
        let sender = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        SockRef::from(&sender).set_send_buffer_size(200 << 10).unwrap();
        sender.set_nonblocking(true).unwrap();
        (sender, listener.accept().unwrap().0)
    }

    fn await_free_slabs(zero_copy: &ZeroCopy, arena: &Arena, slabs: usize) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while arena.free_bytes() != slabs * MAX_RECORD {
            assert!(Instant::now() < deadline, "the kernel has kept a buffer");
            let mut watch = Watch::default();
            zero_copy.watch(&mut watch);
            watch.sleep(Duration::from_secs(1));
            zero_copy.reap();
        }
    }

    #[test]
    fn a_buffer_is_kept_until_it_is_acknowledged_or_reset_and_only_so_many_are_lent() {
        let arena = Arena::new(Region::map(3 * MAX_RECORD, Pages::Small, None, &mut Vec::new()).unwrap());
        let zero_copy = ZeroCopy::new(&arena, 2 * MAX_RECORD).unwrap();
        let [read, reset, copied] = [(1, true), (2, true), (3, false)].map(|(byte, is_lent)| {
            let ((sender, receiver), mut buf) = (connection(), arena.take(CHUNK).unwrap());
            buf.fill(byte);
            let parts = [IoSlice::new(b"head"), IoSlice::new(&buf), IoSlice::new(b"tail")];
            let count = zero_copy.send(&sender, &parts).unwrap();
            assert!((64 << 10..CHUNK).contains(&count), "{count}");
            assert_eq!(zero_copy.reap(), if is_lent { count as u64 - 4 } else { 0 });
            // The node closes the connection, and the kernel goes on sending.
            (receiver, [&b"head"[..], &buf[..count - 4]].concat())
        });
        assert_eq!(arena.free_bytes(), MAX_RECORD);
        arena.take(CHUNK).unwrap().fill(0);

        for ((mut receiver, expected), free_slabs) in [(copied, 1), (read, 2)] {
            let mut received = Vec::new();
            receiver.read_to_end(&mut received).unwrap();
            assert!(received == expected);
            await_free_slabs(&zero_copy, &arena, free_slabs);
        }
        drop(reset);
        await_free_slabs(&zero_copy, &arena, 3);
    }
}
