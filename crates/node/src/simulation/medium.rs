//! One simulated drive: a platter behind a volatile cache, and everything that can go wrong with them.
//!
//! Faults that destroy bytes hit the data and one copy of the metadata, never both copies. The medium
//! notes whose record each fault touched, so that any other failure counts as a bug.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;

use nvmerail_device::{IoError, PageCount, PageNo};
use nvmerail_proto::limits::{BLOCK, PAGE, narrow};
use nvmerail_store::Layout;

const SECTOR: usize = 512;
/// Where a record's key starts. A simulated key's first byte is its number.
const KEY_OFFSET: usize = 128;
const EIO: IoError = IoError::Os(libc::EIO);

/// A bit for each key.
type KeySet = u64;

/// What the parts of one run share.
#[derive(Default)]
pub struct RunLog {
    pub step: Cell<u64>,
    /// For each key, the last step at which a fault touched an I/O of it.
    pub excused_at: RefCell<BTreeMap<usize, u64>>,
    /// By the first bytes of each page of a headerless value: the keys that it may be of, and whether it is
    /// that value's first page.
    headerless_pages: RefCell<BTreeMap<[u8; 8], (KeySet, bool)>>,
    /// How often each thing happened.
    pub tally: RefCell<BTreeMap<&'static str, u64>>,
}

impl RunLog {
    /// Only its bytes can tell a drive whose value it is given, if that has no header.
    pub fn note_put(&self, key: usize, value: &[u8]) {
        for (nth, page) in value.chunks(PAGE).enumerate().filter(|_| value.len() <= BLOCK) {
            let first = std::array::from_fn(|at| page.get(at).copied().unwrap_or(0));
            self.headerless_pages.borrow_mut().entry(first).or_insert((0, nth == 0)).0 |= 1 << key;
        }
    }

    pub fn count(&self, what: &'static str) {
        *self.tally.borrow_mut().entry(what).or_default() += 1;
    }
}

/// One I/O in this many has the fault; 0 means never.
#[derive(Clone, Copy, Debug, Default)]
pub struct Odds {
    /// The drive reports an error or a short transfer.
    pub errors: u32,
    /// The drive reports success, and has done something else.
    pub lies: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Presence {
    Present,
    Frozen,
    Gone,
}

pub struct Medium {
    pub layout: Layout,
    pub odds: Odds,
    pub presence: Presence,
    pub has_volatile_cache: bool,
    pub needs_an_owner_page: bool,
    /// Whether its fragile bytes can fail. Tearing the other superblock would then hit both copies.
    pub is_faulty: bool,
    /// The last step at which the drive had a reason not to serve.
    pub troubled_until: u64,
    /// Whether a checkpoint's body has been written and its head has not.
    pub is_in_checkpoint: bool,
    platter: Vec<u8>,
    /// Writes that have completed and are not durable, oldest first, and how many came before them.
    cache: VecDeque<(usize, Vec<u8>)>,
    flushed: u64,
    /// The bytes that faults may destroy: the data and one copy of the metadata.
    fragile: Range<usize>,
    /// By page.
    is_damaged: Vec<bool>,
    owners: Vec<KeySet>,
    random: fastrand::Rng,
    record: Rc<RunLog>,
}

fn bytes_at(at: PageNo, len: usize) -> Range<usize> {
    let start = narrow(at.byte_offset());
    start..start + len
}

fn pages_of(bytes: &Range<usize>) -> Range<usize> {
    bytes.start / PAGE..bytes.end.div_ceil(PAGE)
}

impl Medium {
    pub fn new(layout: Layout, mut random: fastrand::Rng, record: Rc<RunLog>) -> Self {
        let pages = narrow(layout.total_pages.0);
        let fragile =
            if random.bool() { 0..layout.data().end.0 } else { layout.data().start.0..layout.total_pages.0 };
        Self {
            layout,
            odds: Odds::default(),
            presence: Presence::Present,
            has_volatile_cache: true,
            needs_an_owner_page: false,
            is_faulty: false,
            troubled_until: 0,
            is_in_checkpoint: false,
            platter: vec![0; pages * PAGE],
            cache: VecDeque::new(),
            flushed: 0,
            fragile: bytes_at(PageNo(fragile.start), narrow::<usize, _>(fragile.end - fragile.start) * PAGE),
            is_damaged: vec![false; pages],
            owners: vec![0; pages],
            random,
            record,
        }
    }

    fn check_present(&self) -> Result<(), IoError> {
        if self.presence == Presence::Gone { Err(IoError::Gone) } else { Ok(()) }
    }

    /// Where the superblock starts that is written whole or not at all.
    fn untorn(&self) -> Option<usize> {
        self.is_faulty.then(|| if self.fragile.start == 0 { self.platter.len() - PAGE } else { 0 })
    }

    fn happens(&mut self, odds: u32) -> bool {
        odds > 0 && self.random.u32(..odds) == 0
    }

    fn excuse(&self, bytes: &Range<usize>, fault: &'static str) {
        self.record.count(fault);
        let owners = self.owners[pages_of(bytes)].iter().fold(0, |all, keys| all | keys);
        let keys = (0..KeySet::BITS as usize).filter(|key| owners >> key & 1 == 1);
        self.record.excused_at.borrow_mut().extend(keys.map(|key| (key, self.record.step.get())));
    }

    pub fn trouble(&mut self, fault: &'static str) {
        self.record.count(fault);
        self.troubled_until = u64::MAX;
    }

    pub fn read(&mut self, at: PageNo, into: &mut [u8]) -> Result<(), IoError> {
        let place = bytes_at(at, into.len());
        self.check_present()?;
        let is_fragile = self.fragile.contains(&place.start);
        let part = self.random.usize(..into.len() / SECTOR) * SECTOR;
        let (len, result, fault) = match self.random.bool() {
            true if is_fragile && self.happens(self.odds.errors) => (part, Err(EIO), Some("read errors")),
            false if is_fragile && self.happens(self.odds.errors) => {
                (part, Err(IoError::PastEnd), Some("short reads"))
            }
            none if is_fragile && self.happens(self.odds.lies) => {
                (if none { 0 } else { part }, Ok(()), Some("reads that only claim success"))
            }
            _ => (
                into.len(),
                Ok(()),
                self.is_damaged[pages_of(&place)].contains(&true).then_some("reads of damage"),
            ),
        };
        fault.into_iter().for_each(|fault| self.excuse(&place, fault));
        into[..len].copy_from_slice(&self.platter[place.start..][..len]);
        for (start, bytes) in &self.cache {
            let overlap = place.start.max(*start)..(place.start + len).min(start + bytes.len());
            if !overlap.is_empty() {
                into[overlap.start - place.start..][..overlap.len()]
                    .copy_from_slice(&bytes[overlap.start - start..][..overlap.len()]);
            }
        }
        result
    }

    pub fn write(&mut self, at: PageNo, from: &[u8]) -> Result<(), IoError> {
        let (place, is_data) = (bytes_at(at, from.len()), self.layout.data().contains(&at));
        self.check_present()?;
        match &from[..4] {
            b"NVRR" if is_data => {
                self.owners[pages_of(&place)].fill(1 << (u32::from(from[KEY_OFFSET]) % KeySet::BITS))
            }
            _ if is_data => {
                let known = self.record.headerless_pages.borrow().get(&from[..8]).copied();
                let (keys, is_first) = known.unwrap_or((0, true));
                self.owners[pages_of(&place)].fill(keys);
                if !is_first {
                    self.record.count("scattered values with no header");
                }
            }
            b"NVRC" => self.is_in_checkpoint = true,
            b"NVRH" => self.is_in_checkpoint = false,
            b"NVRJ" if at == self.layout.journal().copies[0] => self.record.count("laps of a journal"),
            _ => {}
        }
        // One that fails a drive ends most of what there is to test, so it is rarer.
        if self.happens(self.odds.errors * if is_data { 1 } else { 8 }) {
            if is_data {
                self.excuse(&place, "write errors")
            } else {
                self.trouble("metadata write errors")
            }
            self.tear(place.start, from);
            return Err(if self.random.bool() { EIO } else { IoError::PastEnd });
        }
        let is_a_lie = self.fragile.contains(&place.start) && self.happens(self.odds.lies);
        self.is_damaged[pages_of(&place)].fill(is_a_lie);
        match self.random.u8(..3) {
            _ if !is_a_lie => self.cache.push_back((place.start, from.to_vec())),
            0 => self.record.count("lost writes"),
            1 => {
                self.record.count("torn writes");
                self.tear(place.start, from);
            }
            _ => {
                self.record.count("misdirected writes");
                let start =
                    self.random.usize(self.fragile.start..=self.fragile.end - from.len()) / PAGE * PAGE;
                self.is_damaged[pages_of(&(start..start + from.len()))].fill(true);
                self.cache.push_back((start, from.to_vec()));
            }
        }
        if !self.has_volatile_cache {
            self.write_back(self.completed_writes(), false);
        }
        Ok(())
    }

    /// It wipes the pages even where it then reports an error, so any value that lay there is found out.
    pub fn deallocate(&mut self, at: PageNo, pages: PageCount) -> Result<(), IoError> {
        let data = self.layout.data();
        assert!(data.start <= at && at + pages <= data.end, "metadata was deallocated");
        self.check_present()?;
        let place = bytes_at(at, pages.buffer_len());
        self.platter[place.clone()].fill(0xde);
        self.cache.push_back((place.start, vec![0xde; place.len()]));
        let fails = self.happens(self.odds.errors);
        self.record.count(if fails { "failed deallocations" } else { "deallocations" });
        if fails { Err(EIO) } else { Ok(()) }
    }

    /// Caches any subset of a write's sectors.
    pub fn tear(&mut self, start: usize, bytes: &[u8]) {
        if Some(start) == self.untorn() {
            return;
        }
        let kept = (start..).step_by(SECTOR).zip(bytes.chunks(SECTOR)).filter(|_| self.random.bool());
        self.cache.extend(kept.map(|(at, sector)| (at, sector.to_vec())));
    }

    /// Names the writes that have completed, which are all that a flush sent now has to cover.
    pub fn completed_writes(&self) -> u64 {
        self.flushed + self.cache.len() as u64
    }

    pub fn flush(&mut self, covered: u64) -> Result<(), IoError> {
        self.check_present()?;
        // What a failed flush dropped is gone, and the next flush succeeds without it.
        let fails = self.happens(self.odds.errors * 8);
        if fails {
            self.trouble("flush errors");
        }
        self.write_back(covered, fails);
        if fails { Err(EIO) } else { Ok(()) }
    }

    /// Returns whether there was anything to lose.
    pub fn cut_power(&mut self) -> bool {
        let had_any = !self.cache.is_empty();
        self.write_back(self.completed_writes(), true);
        had_any
    }

    fn write_back(&mut self, until: u64, is_lossy: bool) {
        let count: usize = narrow(until.saturating_sub(self.flushed));
        self.flushed = self.flushed.max(until);
        let untorn = self.untorn();
        for (start, bytes) in self.cache.drain(..count) {
            let place = &mut self.platter[start..][..bytes.len()];
            match if is_lossy { self.random.u8(..3) } else { 0 } {
                0 => place.copy_from_slice(&bytes),
                1 => {}
                _ if Some(start) == untorn => {}
                _ => {
                    let sectors = place.chunks_mut(SECTOR).zip(bytes.chunks(SECTOR));
                    sectors.filter(|_| self.random.bool()).for_each(|(to, from)| to.copy_from_slice(from));
                }
            }
        }
    }

    /// Changes the first byte of a page that is durable.
    pub fn spoil(&mut self, at: PageNo) {
        self.platter[bytes_at(at, 1)].iter_mut().for_each(|byte| *byte = byte.wrapping_add(1));
    }

    /// Flips a bit, most often near the start of a page, where small values and entries lie.
    pub fn rot(&mut self) {
        let page = self.random.usize(self.fragile.clone()) / PAGE;
        let at = page * PAGE + (self.random.usize(..PAGE) >> self.random.u32(..6));
        self.platter[at] ^= 1 << self.random.u8(..8);
        self.is_damaged[page] = true;
        self.record.count("flipped bits");
    }
}
