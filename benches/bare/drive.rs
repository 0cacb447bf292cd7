//! A file behind io_uring, with a fixed buffer on hugepages for each request.
#![allow(unsafe_code)]

use std::fs::OpenOptions;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use io_uring::types::{Fixed, FsyncFlags};
use io_uring::{IoUring, opcode, squeue};

use super::Options;
use nvmerail_proto::limits::{BLOCK, MAX_RECORD, PAGE, narrow};
use nvmerail_sys::memory::{Arena, Buf, Region};

/// The part of the file that the peers use too.
const DATA: std::ops::Range<usize> = 120 << 20..1870 << 20;
const JOURNALS: [usize; 2] = [1 << 20, 2000 << 20];
const JOURNAL_PAGES: usize = 256;
/// More at the drive at once was slower.
const MOST_BYTES: usize = 8 << 20;
const FIRST_BYTES: usize = 2 << 20;

pub enum Done {
    Read(Buf),
    Written,
    Journaled,
    Flushed,
}

pub struct Drive {
    ring: IoUring,
    arena: Arena,
    /// By the user data of its I/O, with whether that is a read.
    in_flight: Vec<Option<(Buf, bool)>>,
    at_drive: usize,
    /// Only for batches, each of which finds the drive idle.
    slow_start: Option<usize>,
    record: usize,
    journal: Buf,
    next_journal_page: usize,
}

const JOURNAL: u64 = u64::MAX;
const FLUSH: u64 = u64::MAX - 1;

impl Drive {
    pub fn open(file: &Path, options: &Options) -> Self {
        let file = OpenOptions::new().read(true).write(true).custom_flags(libc::O_DIRECT).open(file).unwrap();
        let region = Region::map((options.depth + 1) * MAX_RECORD, options.pages(), None, &mut Vec::new());
        let arena = Arena::new(region.unwrap());
        let ring =
            IoUring::builder().setup_single_issuer().setup_coop_taskrun().setup_taskrun_flag().build(256);
        let ring = ring.unwrap();
        ring.submitter().register_files(&[file.as_raw_fd()]).unwrap();
        // SAFETY: the segments lie in the arena, which is dropped after the ring.
        unsafe { ring.submitter().register_buffers(&arena.segments()) }.unwrap();
        Self {
            ring,
            journal: arena.take(PAGE).unwrap(),
            arena,
            in_flight: Vec::from_iter((0..options.depth).map(|_| None)),
            at_drive: 0,
            slow_start: options.batches.then_some(FIRST_BYTES),
            record: options.size + if options.size > BLOCK { PAGE } else { 0 },
            next_journal_page: 0,
        }
    }

    pub fn has_room(&self) -> bool {
        self.at_drive + self.record <= MOST_BYTES && self.slow_start.is_none_or(|most| self.at_drive <= most)
    }

    pub fn buffer(&self) -> Buf {
        self.arena.take(self.record).unwrap()
    }

    fn push(&mut self, entry: &squeue::Entry) {
        // SAFETY: its buffer is the journal's page, which nothing writes to, or stays in `in_flight` until it completes.
        unsafe { self.ring.submission().push(entry) }.unwrap();
    }

    fn transfer(&mut self, mut buf: Buf, is_read: bool) {
        let nth = fastrand::usize(..DATA.len() / self.record);
        let (address, len, offset) =
            (buf.as_mut_ptr(), narrow(self.record), (DATA.start + nth * self.record) as u64);
        let entry = match is_read {
            true => opcode::ReadFixed::new(Fixed(0), address, len, 0).offset(offset).build(),
            false => opcode::WriteFixed::new(Fixed(0), address, len, 0).offset(offset).build(),
        };
        let free = self.in_flight.iter().position(Option::is_none).unwrap();
        (self.in_flight[free], self.at_drive) = (Some((buf, is_read)), self.at_drive + self.record);
        self.push(&entry.user_data(free as u64));
    }

    pub fn read_at_random(&mut self) {
        self.transfer(self.buffer(), true);
    }

    /// On a drive that is nearly full, a value can only go where one that was overwritten lay.
    pub fn write_at_random(&mut self, buf: Buf) {
        self.transfer(buf, false);
    }

    /// Each of the two copies completes by itself.
    pub fn write_journal(&mut self) {
        self.next_journal_page = (self.next_journal_page + 1) % JOURNAL_PAGES;
        for start in JOURNALS {
            let write = opcode::WriteFixed::new(Fixed(0), self.journal.as_ptr(), narrow(PAGE), 0);
            self.push(
                &write.offset((start + self.next_journal_page * PAGE) as u64).build().user_data(JOURNAL),
            );
        }
    }

    pub fn flush(&mut self) {
        self.push(&opcode::Fsync::new(Fixed(0)).flags(FsyncFlags::DATASYNC).build().user_data(FLUSH));
    }

    pub fn submit(&mut self) {
        if !self.ring.submission().is_empty() {
            self.ring.submit().unwrap();
        }
    }

    /// Sleeps until something completes.
    pub fn wait(&mut self) {
        self.ring.submit_and_wait(1).unwrap();
    }

    pub fn reap(&mut self) -> Option<Done> {
        if self.ring.completion().is_empty() && self.ring.submission().taskrun() {
            self.ring.submit().unwrap();
        }
        let completion = self.ring.completion().next()?;
        let (done, expected) = match completion.user_data() {
            FLUSH => (Done::Flushed, 0),
            JOURNAL => (Done::Journaled, PAGE),
            place => {
                let (buf, is_read) = self.in_flight[narrow::<usize, _>(place)].take().unwrap();
                self.at_drive -= self.record;
                let grown = |most| if self.at_drive > 0 { most + self.record / 32 } else { FIRST_BYTES };
                self.slow_start = self.slow_start.map(grown);
                (if is_read { Done::Read(buf) } else { Done::Written }, self.record)
            }
        };
        assert_eq!(usize::try_from(completion.result()), Ok(expected), "an I/O failed");
        Some(done)
    }
}
