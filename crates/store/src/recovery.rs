//! Rebuilding a drive's index: load the newest checkpoint, replay the journal, derive the free space.
//!
//! Invariants:
//! - It reads both copies of the metadata, and never the data. Only [`Recovered::mount`] writes.
//! - It can crash at any step and run again.
//! - Whatever bytes a drive returns, the outcome is a consistent index or an error, never a panic.

use std::collections::{BTreeMap, VecDeque};
use std::ops::{ControlFlow, Range};

use itertools::Itertools;

use crate::allocator::Allocator;
use crate::checkpoint_head::{CheckpointHead, Position};
use crate::draft::Need;
use crate::drive::MAX_EPOCH;
use crate::entry::Decoded;
use crate::extent::Extent;
use crate::index::Index;
use crate::loader::{Loader, Resources};
use crate::page::{Page, PageKind};
use crate::recency::Clock;
use crate::superblock::FORMAT_VERSION;
use crate::{Drive, Journal, Mirrored, StoreError, Superblock, Usage};
use nvmerail_device::{Access, Disk, IoError, PageCount, PageNo, READ_AHEAD};
use nvmerail_proto::limits::{PAGE, narrow};
use nvmerail_sys::memory::trim_heap;

/// How far past the journal's apparent end to look for proof that the end is really a gap.
const LOOKAHEAD_PAGES: u64 = 2048;
/// The bytes of an entry with a very short key.
const SHORT_ENTRY: usize = 32;
/// An index of this size leaves enough gaps in the heap to be worth returning.
const TRIMMED_FROM: u64 = 1 << 20;
/// A whole copy of a large drive's metadata would not fit in RAM. Beyond this, a checkpoint repairs it.
const MAX_REPAIRS: usize = 4096;

/// A drive's state as read. Nothing has been written yet.
pub struct Recovered {
    pub superblock: Superblock,
    pub(super) index: Index,
    pub usage: Usage,
    /// The cluster map that it holds, if that is intact.
    pub map: Option<Vec<u8>>,
    allocator: Allocator,
    journal: Journal,
    /// The highest epoch that anything on the drive has used.
    pub epoch: u32,
    /// Where its clock goes on.
    time: u32,
    flaws: Flaws,
}

/// What was wrong with the metadata, though not too wrong to read it.
#[derive(Default)]
struct Flaws {
    /// The newest pages to copy from the intact copy to the other, and how many came before them.
    repairs: VecDeque<Repair>,
    dropped_repairs: usize,
    has_damaged_superblock: bool,
    /// A page of the journal could not be read, so another recovery might find one more batch.
    may_have_missed_a_batch: bool,
}

/// It keeps the bytes that were checked, since a second read might return others.
#[derive(Clone)]
struct Repair {
    page: Box<[u8]>,
    to: PageNo,
}

pub fn recover(
    disk: &mut dyn Disk,
    superblock: Superblock,
    resources: Resources,
) -> Result<Recovered, StoreError> {
    let heads = checkpoint_heads(disk, &superblock)?;
    let newest = heads.first().ok_or(StoreError::Damaged("no copy of its checkpoint is intact"))?.0;
    // The checkpoint before serves as well, while the journal still leads from it past the newest.
    let mut read_from = |(head, repair): &(CheckpointHead, Option<Repair>)| {
        let head = CheckpointHead { replay_until: head.replay_until.max(newest.replay_until), ..*head };
        read(disk, superblock.clone(), head, repair.clone(), resources)
    };
    let mut found = read_from(&heads[0]).or_else(|error| match heads.get(1) {
        Some(older) if !matches!(error, StoreError::Io(IoError::TimedOut) | StoreError::OutOfMemory(_)) => {
            read_from(older).map_err(|_| error)
        }
        _ => Err(error),
    })?;
    if found.journal.checkpoint.number != newest.number {
        found.journal.checkpoint = heads[1].0;
        found.journal.demand_checkpoint();
    }
    found.epoch = found.epoch.max(newest.epoch);
    found.flaws.has_damaged_superblock = !superblock.has_two_copies(disk);
    Ok(found)
}

/// The intact head of each checkpoint area, newest first, with the repair that its other copy needs.
fn checkpoint_heads(
    disk: &mut dyn Disk,
    superblock: &Superblock,
) -> Result<Vec<(CheckpointHead, Option<Repair>)>, StoreError> {
    let (layout, mut heads) = (&superblock.layout, Vec::new());
    for parity in 0..2 {
        walk(disk, layout.checkpoint(parity), 0, 1, |_, copies| {
            let intact = |copy: usize| {
                let head = CheckpointHead::open(superblock.drive, copies.bytes[copy])?;
                (head.number % 2 == parity && head.body_pages < layout.checkpoint_pages.0)
                    .then(|| (head, copies.repair_from(copy)))
            };
            heads.extend((0..2).filter_map(intact).max_by_key(|(head, _)| (head.number, head.epoch)));
            Ok(ControlFlow::Continue(()))
        })?;
    }
    heads.sort_by_key(|(head, _)| std::cmp::Reverse(head.number));
    Ok(heads)
}

fn read(
    disk: &mut dyn Disk,
    superblock: Superblock,
    checkpoint: CheckpointHead,
    repair: Option<Repair>,
    resources: Resources,
) -> Result<Recovered, StoreError> {
    let index = Index::new(superblock.layout.max_keys);
    let mut flaws = Flaws { repairs: VecDeque::from_iter(repair), ..Flaws::default() };
    let (end, parts) = std::thread::scope(|scope| {
        let mut reader = Reader {
            superblock: &superblock,
            loader: Loader::new(scope, &index, resources),
            flaws: &mut flaws,
        };
        reader.load(disk, &checkpoint)?;
        Ok::<_, StoreError>((reader.replay(disk, &checkpoint)?, reader.loader.finish()?))
    })?;
    let mut journal = Journal::new(checkpoint, end);
    if flaws.dropped_repairs > 0 {
        journal.demand_checkpoint();
    }
    let usage = parts.iter().fold(Usage::default(), |sum, part| sum.replacing(Usage::default(), part.usage));
    let owner_page = superblock.owner_page.map(|start| Extent { start, pages: PageCount(1) });
    let reserved = owner_page.into_iter().chain(superblock.stored_map.extents());
    let used = parts
        .into_iter()
        .map(|part| part.extents)
        .chain(reserved.map(|extent| vec![u64::from_le_bytes(extent.pack())]))
        .kmerge()
        .map(|packed| Extent::unpack(packed.to_le_bytes()));
    let allocator = Allocator::new(superblock.layout.data(), used)
        .filter(|_| usage.fits(&superblock.layout))
        .ok_or(StoreError::Damaged("its metadata claims space that it cannot have"))?;
    if usage.memory >= TRIMMED_FROM {
        trim_heap();
    }
    let (epoch, time) = (
        superblock.epoch.max(checkpoint.epoch).max(end.epoch),
        Clock::time_of_page(end.sequence - checkpoint.replay_from.sequence),
    );
    let map = superblock.stored_map.read(disk);
    Ok(Recovered { map, superblock, index, usage, allocator, journal, epoch, time, flaws })
}

impl Recovered {
    /// The ranges of the data area that are certain to hold no value, even before the drive is mounted.
    pub fn free_ranges(&self) -> impl Iterator<Item = Range<PageNo>> {
        self.allocator.holes().filter(|_| !self.flaws.may_have_missed_a_batch)
    }

    /// The pages of metadata that have only one intact copy.
    pub fn pages_to_repair(&self) -> usize {
        self.flaws.repairs.len() + self.flaws.dropped_repairs + usize::from(self.flaws.has_damaged_superblock)
    }

    /// The bytes that its records take.
    pub fn used_bytes(&self) -> u64 {
        self.usage.pages.bytes()
    }

    /// Whether it has every write that was acknowledged while it was mounted as `earlier`.
    pub fn continues(&self, earlier: &Drive) -> bool {
        self.journal.end.sequence >= earlier.durable_until()
    }

    /// Repairs the metadata, and makes `epoch` and the current format durable. After that the drive may be
    /// written. Its versions start from `random`.
    pub fn mount(
        mut self,
        disk: &mut dyn Disk,
        name: String,
        epoch: u32,
        random: u64,
    ) -> Result<(Drive, Journal), StoreError> {
        if epoch > MAX_EPOCH {
            return Err(StoreError::EpochsExhausted);
        }
        assert!(epoch > self.epoch, "the pages of an earlier mount could pass for this one's");
        if disk.needs_an_owner_page() && self.superblock.owner_page.is_none() {
            self.take_an_owner_page(disk, &name)?;
        }
        // After a process crash, what we read may still be only in the drive's cache.
        disk.flush()?;
        for repair in &self.flaws.repairs {
            write_unless_full(disk, repair.to, &repair.page[..])?;
        }
        let repaired = self.pages_to_repair() as u64;
        if self.superblock.version < FORMAT_VERSION {
            tracing::warn!(
                drive = name,
                "drive {name}: upgrading to disk format {FORMAT_VERSION}, which earlier releases cannot read"
            );
        }
        (self.superblock.epoch, self.superblock.version) = (epoch, FORMAT_VERSION);
        self.superblock.write(disk)?;
        self.allocator.set_write_unit(disk.write_unit());
        let drive = Drive::new(
            name,
            self.superblock,
            self.index,
            self.allocator,
            self.usage,
            Clock::starting_at(self.time),
            disk.lease(),
        );
        drive.start_versions(random);
        drive.note_checkpoint(self.journal.checkpoint.number);
        drive.health.repaired_pages.set(repaired);

        // An empty batch fixes the journal's end: no page that this recovery missed can come back.
        if self.journal.free_bytes(&drive) > 0 {
            let (mut page, end) = ([0; PAGE], self.journal.end);
            let (sequence, _) = self.journal.append(&drive, &[], &mut page);
            for at in drive.layout().journal().run(sequence, 1).0 {
                if !write_unless_full(disk, at, &page)? {
                    // The first real batch takes this place instead.
                    self.journal.end = end;
                }
            }
            disk.flush()?;
            self.journal.note_durable();
        }
        drive.note_durable(&self.journal);
        Ok((drive, self.journal))
    }

    /// Nodes that get here together have recovered the same state, and so compete for the same page.
    fn take_an_owner_page(&mut self, disk: &mut dyn Disk, name: &str) -> Result<(), StoreError> {
        let is_certain = !self.flaws.may_have_missed_a_batch;
        let Some(extents) = is_certain.then(|| self.allocator.allocate(Need::whole(PAGE, 0)).ok()).flatten()
        else {
            tracing::warn!(
                drive = name,
                "nothing keeps a second node off drive {name}, which has no free page for an owner page; delete a value, and restart"
            );
            return Ok(());
        };
        let is_unchanged = |now: &Superblock| {
            (now.drive, now.owner_page) == (self.superblock.drive, None) && now.epoch <= self.epoch
        };
        // A rival that has mounted it has replaced both. One alone may be from a crash, and have been unreadable before.
        let check_unchanged = |disk: &mut dyn Disk| match self.superblock.copies(disk) {
            [Err(error), Err(_)] => Err(error),
            copies if copies.iter().flatten().any(is_unchanged) => Ok(()),
            _ => Err(StoreError::Owned),
        };
        check_unchanged(disk)?;
        // The entry that freed the page may still be only in the drive's cache.
        disk.flush()?;
        if !disk.claim(extents[0].start, Access::Write)? {
            return Err(StoreError::Owned);
        }
        check_unchanged(disk)?;
        self.superblock.owner_page = Some(extents[0].start);
        Ok(())
    }
}

/// Follows the checkpoint and the journal, and hands their entries on.
struct Reader<'a, 'scope, 'env> {
    superblock: &'a Superblock,
    loader: Loader<'scope, 'env>,
    flaws: &'a mut Flaws,
}

impl Reader<'_, '_, '_> {
    fn load(&mut self, disk: &mut dyn Disk, head: &CheckpointHead) -> Result<(), StoreError> {
        let lost = || StoreError::Damaged("a page of its checkpoint is lost in both copies");
        let (drive, area) = (self.superblock.drive, self.superblock.layout.checkpoint(head.number));
        let mut entries = Vec::new();
        walk(disk, area, 1, head.body_pages, |sequence, copies| {
            let intact = |copy: usize| {
                let page = Page::open(PageKind::CheckpointBody, drive, copies.bytes[copy])?;
                (page.header == head.page_header(sequence)).then_some((copy, page))
            };
            let (copy, page) = intact(0).or_else(|| intact(1)).ok_or_else(lost)?;
            self.note_repair(copies.repair_from(copy));
            entries.extend_from_slice(page.body);
            self.take_whole_entries(&mut entries, Clock::CHECKPOINT)?;
            Ok(ControlFlow::Continue(()))
        })?;
        if entries.is_empty() { Ok(()) } else { Err(lost()) }
    }

    /// Returns the place after the last page that continues the chain.
    fn replay(&mut self, disk: &mut dyn Disk, head: &CheckpointHead) -> Result<Position, StoreError> {
        let gap = || StoreError::Damaged("a page of its journal is lost in both copies");
        let (drive, ring) = (self.superblock.drive, self.superblock.layout.journal());
        let mut end = head.replay_from;
        let mut batch = Vec::new();
        walk(disk, ring, end.sequence, ring.pages.0, |sequence, copies| {
            self.flaws.may_have_missed_a_batch |= copies.has_read_error;
            let pages = copies.bytes.map(|bytes| Page::open(PageKind::Journal, drive, bytes));
            let continues = |page: &Page<'_>| {
                let header = &page.header;
                (sequence, header.sequence, header.previous_crc)
                    == (end.sequence, end.sequence, end.previous_crc)
                    && header.epoch >= end.epoch
            };
            // Two that differ are from different mounts, and the later one overruled the other.
            let candidates = (0..2).filter_map(|copy| Some((copy, pages[copy].filter(continues)?)));
            let Some((copy, page)) = candidates.max_by_key(|(_, page)| page.header.epoch) else {
                // A torn batch is the normal end. A later batch proves that this page was durable.
                if pages.iter().flatten().any(|page| page.header.group > end.sequence) {
                    return Err(gap());
                }
                let done = sequence - end.sequence >= LOOKAHEAD_PAGES;
                return Ok(if done { ControlFlow::Break(()) } else { ControlFlow::Continue(()) });
            };
            self.note_repair(copies.repair_from(copy));
            if page.header.group == sequence {
                batch.clear();
            }
            batch.extend_from_slice(page.body);
            if page.header.ends_group {
                self.take_whole_entries(
                    &mut batch,
                    Clock::time_of_page(sequence - head.replay_from.sequence),
                )?;
                if !batch.is_empty() {
                    return Err(StoreError::Damaged("a batch of its journal ends inside an entry"));
                }
            }
            end = Position { sequence: sequence + 1, previous_crc: page.crc, epoch: page.header.epoch };
            Ok(ControlFlow::Continue(()))
        })?;
        if end.sequence < head.replay_until { Err(gap()) } else { Ok(end) }
    }

    fn note_repair(&mut self, repair: Option<Repair>) {
        self.flaws.repairs.extend(repair);
        if self.flaws.repairs.len() > MAX_REPAIRS {
            self.flaws.repairs.pop_front();
            self.flaws.dropped_repairs += 1;
        }
    }

    /// Leaves in `bytes` the start of an entry whose end is on a later page.
    fn take_whole_entries(&mut self, bytes: &mut Vec<u8>, time: u32) -> Result<(), StoreError> {
        let mut rest = bytes.as_slice();
        let mut entries = Vec::with_capacity(rest.len() / SHORT_ENTRY);
        while let Some(entry) = Decoded::take(&mut rest)? {
            entries.push(entry);
        }
        self.loader.extend(&entries, time)?;
        bytes.drain(..bytes.len() - rest.len());
        Ok(())
    }
}

/// A full file system must not keep a drive file from being read. `false` if it refused the write.
fn write_unless_full(disk: &mut dyn Disk, at: PageNo, page: &[u8]) -> Result<bool, StoreError> {
    match disk.write(at, page) {
        Err(error) if error.is_no_space() => Ok(false),
        written => Ok(written.map(|()| true)?),
    }
}

/// Both copies of one page. One that cannot be read is all zeros.
struct Copies<'a> {
    places: [PageNo; 2],
    bytes: [&'a [u8]; 2],
    has_read_error: bool,
}

impl Copies<'_> {
    fn repair_from(&self, intact: usize) -> Option<Repair> {
        (self.bytes[0] != self.bytes[1])
            .then(|| Repair { page: self.bytes[intact].into(), to: self.places[1 - intact] })
    }
}

/// Visits `count` pages of an area from `first` on.
fn walk(
    disk: &mut dyn Disk,
    area: Mirrored,
    first: u64,
    count: u64,
    mut visit: impl FnMut(u64, &Copies<'_>) -> Result<ControlFlow<()>, StoreError>,
) -> Result<(), StoreError> {
    let window: usize = narrow(count.min((READ_AHEAD / PAGE) as u64));
    let mut buffers = [vec![0; window * PAGE], vec![0; window * PAGE]];
    let mut next = first;
    let run_from = |index: u64| area.run(index, narrow((first + count - index).min(window as u64)));
    while next < first + count {
        let (starts, pages) = run_from(next);
        let mut read =
            |copy: usize| read_around_errors(disk, starts[copy], &mut buffers[copy][..pages * PAGE]);
        let (first_errors, second_errors) = (read(0)?, read(1)?);
        if let (following, pages @ 1..) = run_from(next + pages as u64) {
            following.into_iter().for_each(|start| disk.read_ahead(start, pages * PAGE));
        }
        for page in 0..pages {
            // Such a page may hold acknowledged entries, so it must not pass for the journal's end.
            if let (Some(&error), Some(_)) = (first_errors.get(&page), second_errors.get(&page)) {
                return Err(error.into());
            }
            let bytes = buffers.each_ref().map(|buffer| &buffer[page * PAGE..][..PAGE]);
            let places = starts.map(|start| start + PageCount(page as u64));
            let has_read_error = first_errors.contains_key(&page) || second_errors.contains_key(&page);
            if visit(next, &Copies { places, bytes, has_read_error })?.is_break() {
                return Ok(());
            }
            next += 1;
        }
    }
    Ok(())
}

/// The error of each page that was left as zeros, by its index in the buffer.
type Unreadable = BTreeMap<usize, IoError>;

/// One bad sector must not cost its neighbours.
fn read_around_errors(disk: &mut dyn Disk, at: PageNo, into: &mut [u8]) -> Result<Unreadable, IoError> {
    let mut unreadable = Unreadable::new();
    if disk.read(at, into).is_ok() {
        return Ok(unreadable);
    }
    for (index, page) in into.chunks_mut(PAGE).enumerate() {
        match disk.read(at + PageCount(index as u64), page) {
            Ok(()) => {}
            Err(IoError::TimedOut) => return Err(IoError::TimedOut),
            Err(error) => {
                page.fill(0);
                unreadable.insert(index, error);
            }
        }
    }
    Ok(unreadable)
}
