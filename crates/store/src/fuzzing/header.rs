//! Record headers and superblocks changed by a fuzzer's input, under a right CRC or a wrong one.

use super::disk::SparseDisk;
use super::entries;
use crate::DriveMap;
use crate::page::{Uuid, stamp_crc};
use crate::record::Checksum;
use crate::{Damage, Layout, RecordCheck, SortKey, Superblock, Value, ValueBuf, plan_shard};
use nvmerail_device::{Disk, PageCount, PageNo};
use nvmerail_proto::checksum::{BlockCrcs, crc32c};
use nvmerail_proto::fuzz_input::Input;
use nvmerail_proto::limits::{BLOCK, MAX_DRIVES, PAGE};
use nvmerail_proto::offset::ValueOffset;
use nvmerail_proto::slots::SLOTS;

/// Where the superblock's table of positions ends, and its slots begin.
const SLOTS_AT: usize = 104 + 16 * MAX_DRIVES;

/// Checks a record's header, or reads a pair of superblocks, that comes from `bytes`.
pub fn header(bytes: &[u8]) -> Vec<&'static str> {
    let mut input = Input(bytes);
    if input.one_in(2) { superblocks(&mut input) } else { record(&mut input).into_iter().collect() }
}

fn record(input: &mut Input<'_>) -> Option<&'static str> {
    let value = entries::value(input, &mut PageNo(1));
    let record = value.records().take(1 + input.below(8)).last()?;
    if !record.has_header {
        return Some(headerless(input, &value));
    }
    let summary = value.summary(SortKey::of(value.key()));
    let header = RecordCheck { drive: Uuid([7; 16]), value: &summary, record: &record };
    let seal = |crcs: &BlockCrcs| {
        let mut bytes = vec![0; record.extent.pages.buffer_len()];
        header.seal(value.key(), |_| *crcs, &mut bytes);
        bytes.truncate(PAGE);
        bytes
    };
    let blocks = record.len.div_ceil(BLOCK);
    let sealed = seal(&(1..).take(blocks).collect());

    let (mut page, key_end) = (sealed.clone(), 128 + value.key().len());
    let span = [128, key_end, PAGE][input.below(3)];
    input.patch(&mut page[..span]);
    if !input.one_in(4) {
        let claimed_end = 128 + usize::from(u16::from_le_bytes([page[44], page[45]]));
        stamp_crc(&mut page[..claimed_end.min(PAGE)]);
    }
    let is_same_record = page[8..64] == sealed[8..64] && page[128..key_end] == sealed[128..key_end];
    match header.stored_crcs(&page) {
        Ok(crcs) => {
            let crcs: BlockCrcs = crcs.iter().map(|crc| crc.get()).collect();
            assert!(is_same_record && page.starts_with(b"NVRR"), "another record passed for this one");
            assert_eq!(crcs.as_slice().len(), blocks);
            assert_eq!(seal(&crcs)[64..][..4 * blocks], page[64..][..4 * blocks]);
            Some("record")
        }
        Err(Damage::WrongRecord) => {
            assert!(!is_same_record, "the right record was taken for another");
            Some("wrong record")
        }
        Err(_) => {
            assert_ne!(page[..key_end], sealed[..key_end], "an intact header was refused");
            Some("damaged record")
        }
    }
}

/// Only the checksum in its entry stands between such a value and other bytes.
fn headerless(input: &mut Input<'_>, like: &Value) -> &'static str {
    let stored = vec![input.byte(); like.size()];
    let (checksum, extents) = (Checksum::new(crc32c(&stored), &stored), like.packed_extents());
    let value =
        ValueBuf::new(like.key(), like.version(), like.size(), extents, Some(checksum), like.attributes());
    let (summary, record) = (value.summary(SortKey::of(value.key())), value.record_to_read(ValueOffset(0)));
    let mut read = stored.clone();
    input.patch(&mut read);
    let is_accepted =
        RecordCheck { drive: Uuid([7; 16]), value: &summary, record: &record }.check_whole(&read).is_ok();
    assert_eq!(is_accepted, read == stored);
    if is_accepted { "headerless value" } else { "damaged headerless value" }
}

fn superblocks(input: &mut Input<'_>) -> Vec<&'static str> {
    let layout = Layout::plan(PageCount(2048 + input.number(40)), None).expect("the drive is large enough");
    let shard = plan_shard(&vec![layout; 1 + input.below(MAX_DRIVES)], || [7; 16]);
    let sealed = shard[input.below(shard.len())].encode();
    let mut disk =
        SparseDisk::new(if input.one_in(4) { PageCount(input.number(48)) } else { layout.total_pages });

    let mut intact = Vec::new();
    for at in Layout::superblocks(layout.total_pages) {
        let mut page = sealed;
        let span = [0, 104, SLOTS_AT, PAGE][input.below(4)];
        input.patch(&mut page[..span]);
        if !input.one_in(8) {
            stamp_crc(&mut page);
        }
        intact.extend(Superblock::decode(&page).inspect(|superblock| check_superblock(superblock, page)));
        if at.0 < disk.pages().0 {
            disk.set(at, &page);
            if input.one_in(16) {
                disk.spoil(at);
            }
        }
    }
    let Ok(chosen) = Superblock::read(&mut disk) else { return vec!["no superblock"] };
    assert!(intact.contains(&chosen) && chosen.layout.total_pages <= disk.pages());
    vec![if chosen.encode() == sealed { "superblock" } else { "forged superblock" }]
}

fn check_superblock(superblock: &Superblock, mut page: [u8; PAGE]) {
    // Only reserved bytes and the rows of unused positions may be lost.
    let (members, encoded) = (&superblock.members.all, superblock.encode());
    page[104 + 16 * members.len()..SLOTS_AT].fill(0);
    page[3208..3720][8 * members.len()..].fill(0);
    // The least of all drives' moved slots is worked out anew.
    page[SLOTS_AT + SLOTS / 8 + 14..][..2].copy_from_slice(&encoded[SLOTS_AT + SLOTS / 8 + 14..][..2]);
    assert_eq!(encoded[8..], page[8..]);

    // What a mount goes on to work out from it must be in bounds.
    let layout = &superblock.layout;
    for area in [layout.journal(), layout.checkpoint(0), layout.checkpoint(1)] {
        let [front, back] = area.copies.map(|start| start..start + area.pages);
        assert!(0 < front.start.0 && front.end <= layout.data().start);
        assert!(layout.data().end <= back.start && back.end.0 < layout.total_pages.0);
    }
    assert!(layout.data_bytes() > 0 && layout.checkpoint_capacity() > 0);
    assert!(superblock.owner_page.is_none_or(|at| layout.data().contains(&at)));
    let positions = [superblock.position, DriveMap::new(&superblock.members).position_of_key(&page[..104])];
    assert!(positions.iter().all(|&position| position < members.len()));
}
