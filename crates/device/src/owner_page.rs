//! Keeping other nodes off an NVMe-oF namespace that cannot be reserved, with a page that its owner keeps rewriting.
//!
//! A page that stands still is taken over. Nodes that take it at the same time each write it, wait, and read it
//! back, and only the last writer goes on: Fischer's mutual exclusion. The target enforces nothing, so an owner
//! stops by itself once its [`Lease`] is over.
//!
//! Invariants:
//! - An owner's lease is over before another node gets the page.
//! - An owner writes the page only while its lease lasts, and only after it has found its own bytes there.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::lease::{LEASE_TIME, MISSED_RENEWALS, RENEWAL_INTERVAL, Renewable, Renewer, since_boot};
use crate::{IoError, Lease, PageNo};
use nvmerail_proto::limits::PAGE;
use nvmerail_sys::host::random;

const MAGIC: [u8; 4] = *b"NVRO";
/// How often a node pauses between its write and its read-back. A rival's write takes at most one pause.
const SETTLING_PAUSES: u32 = 2;

/// Aligned for direct I/O. All that counts lies in the first sector, which cannot be torn.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, align(4096))]
pub struct OwnerPage {
    magic: [u8; 4],
    holder: U32,
    /// Changes with each renewal.
    count: U64,
    reserved: [u8; PAGE - 16],
}

/// Blocking I/O, from a thread that has no queue to the drive.
pub trait PageIo: Send + 'static {
    fn read(&mut self, at: PageNo, into: &mut OwnerPage) -> Result<(), IoError>;
    fn write(&mut self, at: PageNo, from: &mut OwnerPage) -> Result<(), IoError>;
}

impl PageIo for File {
    fn read(&mut self, at: PageNo, into: &mut OwnerPage) -> Result<(), IoError> {
        Ok(self.read_exact_at(into.as_mut_bytes(), at.byte_offset())?)
    }

    fn write(&mut self, at: PageNo, from: &mut OwnerPage) -> Result<(), IoError> {
        Ok(self.write_all_at(from.as_bytes(), at.byte_offset())?)
    }
}

/// A holder and its count. `None` is a page that no node owns.
type Mark = Option<(u32, u64)>;

pub struct Owner {
    drive: Box<dyn PageIo>,
    at: PageNo,
    holder: u32,
    count: u64,
    lease: Lease,
}

impl Owner {
    /// `holder` stays the same when a node opens a drive again, so that it need not wait for itself.
    pub fn new(drive: Box<dyn PageIo>, at: PageNo, holder: u32) -> Self {
        Self { drive, at, holder, count: u64::from_le_bytes(random()), lease: Lease::default() }
    }

    /// Whether no other node is alive on the drive. It writes nothing.
    pub fn finds_it_free(mut self) -> bool {
        self.await_standstill(&mut || std::thread::sleep(RENEWAL_INTERVAL)).is_some()
    }

    /// `None` if another node has the drive.
    pub fn claim(mut self) -> Result<Option<Renewer>, IoError> {
        let is_ours = self.take(|| std::thread::sleep(RENEWAL_INTERVAL))?;
        Ok(is_ours.then(|| Renewer::start(self.lease.clone(), self)).transpose()?)
    }

    fn read(&mut self) -> Result<Mark, IoError> {
        let mut page = OwnerPage::new_zeroed();
        self.drive.read(self.at, &mut page)?;
        Ok((page.magic == MAGIC).then_some((page.holder.get(), page.count.get())))
    }

    fn write(&mut self, mark: Mark) -> Result<(), IoError> {
        let mut page = OwnerPage::new_zeroed();
        if let Some((holder, count)) = mark {
            (page.magic, page.holder, page.count) = (MAGIC, holder.into(), count.into());
        }
        self.drive.write(self.at, &mut page)
    }

    fn is_ours(&self, mark: Mark) -> bool {
        mark.is_some_and(|(holder, _)| holder == self.holder)
    }

    /// When it began the read that showed the page to be free. `None` if the page keeps changing.
    ///
    /// One that cannot be read stands still too: its owner cannot renew either, and a write will mend it.
    fn await_standstill(&mut self, pause: &mut impl FnMut()) -> Option<Duration> {
        let (mut first, mut pauses) = (None, 0);
        loop {
            let (began, found) = (since_boot(), self.read());
            match found {
                Ok(mark) if mark.is_none() || self.is_ours(mark) => return Some(began),
                Ok(mark) if first.is_none() => (first, pauses) = (mark, 0),
                Ok(mark) if mark != first => return None,
                // Only this node's path may be at fault, since the page could be read before.
                Err(_) if pauses == MISSED_RENEWALS && first.is_some() => return None,
                _ if pauses == MISSED_RENEWALS => return Some(began),
                _ => {}
            }
            pause();
            pauses += 1;
        }
    }

    fn take(&mut self, mut pause: impl FnMut()) -> Result<bool, IoError> {
        let Some(seen_free) = self.await_standstill(&mut pause) else { return Ok(false) };
        self.write(Some((self.holder, self.count)))?;
        // A slow write may have hit a rival that has already gone on, and whose lease must run out first.
        let was_quick = since_boot() - seen_free < RENEWAL_INTERVAL;
        (0..if was_quick { SETTLING_PAUSES } else { MISSED_RENEWALS }).for_each(|_| pause());
        self.lease = Lease::until(since_boot() + LEASE_TIME);
        self.rewrite()
    }

    /// `false` if the page is no longer ours.
    fn rewrite(&mut self) -> Result<bool, IoError> {
        let (began, mark) = (since_boot(), self.read()?);
        if !self.is_ours(mark) || self.lease.is_over() {
            self.lease.end();
            return Ok(false);
        }
        self.count = self.count.wrapping_add(1);
        self.write(Some((self.holder, self.count)))?;
        self.lease.move_end(began + LEASE_TIME);
        Ok(true)
    }
}

impl Renewable for Owner {
    fn renew(&mut self) -> bool {
        // The lease runs out if the errors go on.
        self.rewrite().unwrap_or(true)
    }

    fn release(&mut self) {
        if self.read().is_ok_and(|mark| self.is_ours(mark)) && !self.lease.is_over() {
            let _ = self.write(None);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use parking_lot::Mutex;

    use super::*;

    /// `None` cannot be read.
    #[derive(Clone)]
    struct Shared(Arc<Mutex<Option<Vec<u8>>>>);

    impl PageIo for Shared {
        fn read(&mut self, _: PageNo, into: &mut OwnerPage) -> Result<(), IoError> {
            into.as_mut_bytes().copy_from_slice(self.0.lock().as_ref().ok_or(IoError::Os(libc::EIO))?);
            Ok(())
        }

        fn write(&mut self, _: PageNo, from: &mut OwnerPage) -> Result<(), IoError> {
            *self.0.lock() = Some(from.as_bytes().to_vec());
            Ok(())
        }
    }

    fn node(page: &Shared, holder: u32) -> Owner {
        Owner::new(Box::new(page.clone()), PageNo(9), holder)
    }

    fn pauses_to_take(owner: &mut Owner) -> u32 {
        let mut pauses = 0;
        assert_eq!(owner.take(|| pauses += 1), Ok(true));
        pauses
    }

    fn owned() -> (Shared, Owner) {
        let page = Shared(Arc::new(Mutex::new(Some(vec![7; PAGE]))));
        let mut first = node(&page, 1);
        assert_eq!(pauses_to_take(&mut first), SETTLING_PAUSES);
        (page, first)
    }

    #[test]
    fn an_owner_that_renews_is_left_alone_and_one_that_has_released_is_not_waited_for() {
        let (page, mut first) = owned();
        assert_eq!(node(&page, 2).take(|| assert!(first.renew())), Ok(false));
        assert!(first.renew() && !first.lease.is_over());
        first.release();
        assert_eq!(pauses_to_take(&mut node(&page, 2)), SETTLING_PAUSES);
    }

    #[test]
    fn an_owner_that_stands_still_is_outwaited_and_then_writes_nothing() {
        let (page, mut first) = owned();
        let mut second = node(&page, 2);
        assert!(RENEWAL_INTERVAL * (pauses_to_take(&mut second) - SETTLING_PAUSES) > LEASE_TIME);
        let before = page.0.lock().clone();
        assert!(!first.renew() && first.lease.is_over());
        first.release();
        assert!(*page.0.lock() == before && second.renew());
    }

    #[test]
    fn of_two_nodes_that_both_find_the_page_free_only_the_later_writer_goes_on() {
        let (page, mut first) = owned();
        first.release();
        let (mut early, mut late) = (node(&page, 2), node(&page, 3));
        assert_eq!(early.take(|| late.write(Some((3, 0))).unwrap()), Ok(false));
        assert!(early.lease.is_over() && pauses_to_take(&mut late) == SETTLING_PAUSES);
    }

    #[test]
    fn a_page_that_cannot_be_read_ends_the_renewals_and_is_mended_by_the_next_owner() {
        let (page, mut first) = owned();
        *page.0.lock() = None;
        assert!(first.renew() && page.0.lock().is_none());
        assert_eq!(pauses_to_take(&mut node(&page, 2)), MISSED_RENEWALS + SETTLING_PAUSES);
    }

    #[test]
    fn the_wait_for_a_dead_owner_starts_over_when_the_page_can_be_read_at_last() {
        let (page, _first) = owned();
        let (mark, mut pauses) = (page.0.lock().take(), 0);
        let pause = || {
            pauses += 1;
            if pauses == 9 {
                page.0.lock().clone_from(&mark);
            }
        };
        assert_eq!(node(&page, 2).take(pause), Ok(true));
        assert_eq!(pauses, 9 + MISSED_RENEWALS + SETTLING_PAUSES);
    }
}
