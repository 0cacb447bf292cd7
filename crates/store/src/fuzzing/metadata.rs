//! Journals and checkpoints written from a fuzzer's input, with its faults, for recovery to read.

use super::disk::SparseDisk;
use super::entries;
use super::oracle::{Contents, Expected, check_recovery};
use crate::checkpoint_head::{CheckpointHead, Position};
use crate::page::{PAGE_BODY, PageHeader, PageKind, Uuid, stamp_crc};
use crate::{BATCH_PAGES, Layout, Mirrored, format, plan_shard};
use nvmerail_device::{PageCount, PageNo};
use nvmerail_proto::fuzz_input::Input;
use nvmerail_proto::limits::{PAGE, narrow};

const DRIVE: Uuid = Uuid([7; 16]);

/// Recovers a drive whose journal comes from `bytes`.
pub fn journal(bytes: &[u8]) -> Vec<&'static str> {
    let mut writer = Writer::new(bytes);
    // The chain may start anywhere, so that a short input can wrap the ring.
    // At 0 it is also the chain of the format's checkpoint, which recovery may fall back to.
    let sequence = writer.input.number(61);
    let replay_from = Position { sequence, previous_crc: if sequence == 0 { 0 } else { 9 }, epoch: 1 };
    let replay_until = replay_from.sequence + writer.input.below(2) as u64;
    let head = CheckpointHead { number: 1, epoch: 1, body_pages: 0, replay_from, replay_until };
    let mut page = [0; PAGE];
    head.seal(DRIVE, &mut page);
    writer.layout.checkpoint(1).copies.into_iter().for_each(|at| writer.disk.set(at, &page));

    let mut expected = Expected::Holds(Contents::new());
    if writer.write_batches(replay_from, &mut expected) < replay_until {
        expected.refuse();
    }
    writer.check(expected)
}

/// Recovers a drive whose checkpoints come from `bytes`.
pub fn checkpoint(bytes: &[u8]) -> Vec<&'static str> {
    let mut writer = Writer::new(bytes);
    let mut expected = Expected::Holds(Contents::new());
    let mut number = 1 + 2 * writer.input.number(60);
    for epoch in 1..=1 + narrow::<u32, _>(writer.input.below(3)) {
        // An attempt that left no head is made again in the same area, after the next mount.
        if let Some(newest) = writer.write_checkpoint(number, epoch) {
            (expected, number) = (newest, number + 1);
        }
    }
    writer.check(expected)
}

struct Writer<'a> {
    input: Input<'a>,
    disk: SparseDisk,
    layout: Layout,
    next_data_page: PageNo,
    has_forged: bool,
}

impl<'a> Writer<'a> {
    fn new(bytes: &'a [u8]) -> Self {
        // As small as is sound, so that runs are quick and every limit is within reach.
        let planned = Layout::plan(PageCount(1 << 14), Some(24)).expect("the drive is large enough");
        let journal_pages = PageCount(2 * BATCH_PAGES as u64);
        let layout = Layout { journal_pages, checkpoint_pages: PageCount(6), ..planned };
        let mut disk = SparseDisk::new(layout.total_pages);
        format(&mut disk, &plan_shard(&[layout], || DRIVE.0)[0]).expect("the disk has no faults yet");
        Self { input: Input(bytes), disk, layout, next_data_page: layout.data().start, has_forged: false }
    }

    fn check(mut self, expected: Expected) -> Vec<&'static str> {
        let expected = if self.has_forged { Expected::Anything } else { expected };
        check_recovery(&mut self.disk, &self.layout, &expected)
    }

    /// Cuts entries into the bodies of at most `most` pages, which need not be full.
    fn bodies<'b>(&mut self, run: &'b [u8], most: usize) -> Vec<&'b [u8]> {
        let len = if self.input.one_in(4) { 1 + self.input.below(256) } else { PAGE_BODY };
        run.chunks(len.max(run.len().div_ceil(most)).min(PAGE_BODY)).take(most).collect()
    }

    /// Returns the sequence at which replay must end.
    fn write_batches(&mut self, mut end: Position, expected: &mut Expected) -> u64 {
        let ring = self.layout.journal();
        let lap_end = end.sequence + ring.pages.0;
        let mut first_lost = None;
        while !self.input.is_empty() && end.sequence < lap_end {
            let run = entries::run(&mut self.input, &mut self.next_data_page);
            let bodies = self.bodies(&run, BATCH_PAGES.min(narrow(lap_end - end.sequence)));
            if bodies.is_empty() {
                continue;
            }
            let (group, epoch) = (end.sequence, end.epoch + u32::from(self.input.one_in(8)));
            let is_finished = !self.input.one_in(16);
            for (index, body) in bodies.iter().enumerate() {
                let Position { sequence, previous_crc, .. } = end;
                let ends_group = is_finished && index + 1 == bodies.len();
                let header = PageHeader { sequence, group, epoch, previous_crc, ends_group };
                let mut page = [0; PAGE];
                header.seal(PageKind::Journal, DRIVE, body, &mut page);
                if !self.write_page(ring, sequence, &mut page) {
                    first_lost.get_or_insert(sequence);
                } else if first_lost.is_some_and(|lost| lost < group) {
                    expected.refuse();
                }
                let previous_crc = u32::from_le_bytes(page.as_chunks().0[1]);
                end = Position { sequence: sequence + 1, previous_crc, epoch };
            }
            if is_finished && first_lost.is_none() {
                expected.apply(&bodies.concat());
            }
        }
        first_lost.unwrap_or(end.sequence)
    }

    /// Returns what recovery must make of it; `None` if no copy of its head survived.
    fn write_checkpoint(&mut self, number: u64, epoch: u32) -> Option<Expected> {
        let area = self.layout.checkpoint(number);
        let mut run = Vec::new();
        for _ in 0..=self.input.below(8) {
            run.extend(entries::run(&mut self.input, &mut self.next_data_page));
        }
        let bodies = self.bodies(&run, narrow(area.pages.0 - 1));
        // No journal leads here from an earlier checkpoint, so none can stand in for this one.
        let (replay_until, body_pages) = (epoch.into(), bodies.len() as u64);
        let replay_from = Position { sequence: replay_until, ..Position::default() };
        let head = CheckpointHead { number, epoch, body_pages, replay_from, replay_until };
        let mut expected = Expected::Holds(Contents::new());
        expected.apply(&bodies.concat());

        let mut page = [0; PAGE];
        for (sequence, body) in (1..).zip(bodies) {
            head.page_header(sequence).seal(PageKind::CheckpointBody, DRIVE, body, &mut page);
            if !self.write_page(area, sequence, &mut page) {
                expected.refuse();
            }
        }
        head.seal(DRIVE, &mut page);
        self.write_page(area, 0, &mut page).then_some(expected)
    }

    /// Writes both copies with the faults that the input picks. Returns whether one is intact.
    fn write_page(&mut self, area: Mirrored, index: u64, page: &mut [u8; PAGE]) -> bool {
        let places = area.run(index, 1).0;
        let fault = self.input.below(64);
        let (one, other) = (places[fault % 2], places[1 - fault % 2]);
        let mut rotten = *page;
        rotten[PAGE - 1] ^= 1;
        match fault {
            0..48 => places.into_iter().for_each(|at| self.disk.set(at, page)),
            // The other write was lost, so whatever lay there before remains.
            48..52 => self.disk.set(one, page),
            52..54 => {
                self.disk.set(one, page);
                self.disk.set(other, &rotten);
            }
            54..56 => {
                self.disk.set(one, page);
                self.disk.spoil(other);
            }
            56..58 => {
                self.disk.set(one, &rotten);
                self.disk.set(other, &[0; PAGE]);
                return false;
            }
            58..60 => {
                self.disk.set(other, page);
                self.forge(page);
                self.disk.set(one, page);
            }
            _ => {
                self.forge(page);
                places.into_iter().for_each(|at| self.disk.set(at, page));
            }
        }
        true
    }

    /// Changes the fields after the UUID, or the start of the body, under a right CRC.
    fn forge(&mut self, page: &mut [u8; PAGE]) {
        self.input.patch(&mut page[24..128]);
        stamp_crc(page);
        self.has_forged = true;
    }
}
