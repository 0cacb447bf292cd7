//! Property tests of every encoder and decoder of the disk format.

use std::ops::Range;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::Member;
use crate::checkpoint_head::{CheckpointHead, Position};
use crate::entry::{Decoded, encode_put};
use crate::extent::{Extent, MAX_RECORDS, inline_capacity};
use crate::page::{PAGE_BODY, Page, PageHeader, PageKind, Uuid};
use crate::record::Checksum;
use crate::{
    Attributes, Damage, Entry, Layout, RecordCheck, SortKey, Superblock, Value, ValueBuf, fuzzing, plan_shard,
};
use nvmerail_device::{PageCount, PageNo};
use nvmerail_proto::checksum::{BlockCrcs, crc32c};
use nvmerail_proto::config::WhenFull;
use nvmerail_proto::fuzz_input::assert_reaches;
use nvmerail_proto::limits::{BLOCK, CHUNK, MAX_DRIVES, MAX_KEY, MAX_VALUE, PAGE};
use nvmerail_proto::slots::{RecordedSlots, Slot};
use nvmerail_proto::wire::Version;

const KINDS: &[PageKind] = &[PageKind::Journal, PageKind::CheckpointHead, PageKind::CheckpointBody];

fn uuid() -> impl Strategy<Value = Uuid> {
    any::<[u8; 16]>().prop_map(Uuid)
}

fn other_than(uuid: Uuid) -> Uuid {
    Uuid((u128::from_le_bytes(uuid.0) ^ 1).to_le_bytes())
}

fn key() -> impl Strategy<Value = Vec<u8>> {
    prop_oneof![1..40_usize, 1..=MAX_KEY, Just(MAX_KEY)].prop_flat_map(|len| vec(any::<u8>(), len))
}

fn body() -> impl Strategy<Value = Vec<u8>> {
    prop_oneof![0..40_usize, 0..=PAGE_BODY, Just(PAGE_BODY)].prop_flat_map(|len| vec(any::<u8>(), len))
}

prop_compose! {
    fn superblock()(
        (drive, shard, position, epoch) in (uuid(), uuid(), any::<Index>(), any::<u32>()),
        members in vec((1..=u64::MAX, any::<u64>()), 1..=MAX_DRIVES),
        total_pages in prop_oneof![2048..1_u64 << 20, 2048..1_u64 << 47],
        max_keys in proptest::option::of(1..10_000_u64),
        when_full in select(&[None, Some(WhenFull::Refuse), Some(WhenFull::Evict)][..]), version in 1..=2_u32,
        owner_page in proptest::option::of(0..257_u64),
        (slots, division) in (vec(0..=Slot::LAST.0, 0..20), any::<u64>()),
    ) -> Superblock {
        let mut superblock = plan_shard(&[Layout::plan(PageCount(total_pages), max_keys).unwrap()], || drive.0).remove(0);
        (superblock.shard, superblock.position, superblock.epoch) = (shard, position.index(members.len()), epoch);
        superblock.members.all = members.into_iter().map(|(weight, generation)| Member { weight, generation, ..Member::default() }).collect();
        superblock.recorded_slots = RecordedSlots { slots: slots.into_iter().map(Slot).collect(), division };
        let owner_page = owner_page.map(|nth| superblock.layout.data().start + PageCount(nth));
        Superblock { when_full, version, owner_page, ..superblock }
    }
}

prop_compose! {
    fn page_header()(
        (sequence, group, epoch, previous_crc, ends_group) in any::<(u64, u64, u32, u32, bool)>(),
    ) -> PageHeader {
        PageHeader { sequence, group, epoch, previous_crc, ends_group }
    }
}

prop_compose! {
    fn checkpoint_head()(
        number in 0..1_u64 << 62, sequence in 0..1_u64 << 62,
        (epoch, body_pages, replay_until, previous_crc, from_epoch) in any::<(u32, u64, u64, u32, u32)>(),
    ) -> CheckpointHead {
        let replay_from = Position { sequence, previous_crc, epoch: from_epoch };
        CheckpointHead { number, epoch, body_pages, replay_from, replay_until }
    }
}

/// What a [`Value`] with headers is made from.
#[derive(Clone, Debug, PartialEq)]
struct Parts {
    key: Vec<u8>,
    version: Version,
    size: usize,
    extents: Vec<Extent>,
}

impl Parts {
    fn of(value: &Value) -> Self {
        let (key, extents) = (value.key().to_vec(), value.extents().collect());
        Self { key, version: value.version(), size: value.size(), extents }
    }

    fn value(&self) -> ValueBuf {
        ValueBuf::plain(&self.key, self.version.0, self.size, &self.extents)
    }
}

prop_compose! {
    /// A value of at least `least` bytes, whose records are whole MiB or as short as on a fragmented drive.
    fn parts(least: usize)(
        key in key(), version in 1..=u64::MAX, start in 0..1_u64 << 47,
        size in prop_oneof![Just(least), least..2 * PAGE, least..3 * CHUNK, CHUNK..CHUNK + 2, Just(MAX_VALUE)],
        most_pages in prop_oneof![Just(CHUNK / PAGE), MAX_VALUE / PAGE / MAX_RECORDS..CHUNK / PAGE],
    ) -> Parts {
        let mut extents = Vec::new();
        for len in (0..size).step_by(CHUNK).map(|offset| CHUNK.min(size - offset)) {
            let payload = if len <= inline_capacity(key.len()) { 0 } else { len.div_ceil(PAGE) };
            for done in (0..payload.max(1)).step_by(most_pages) {
                let start = PageNo(start + 300 * extents.len() as u64);
                extents.push(Extent { start, pages: PageCount(1 + most_pages.min(payload - done) as u64) });
            }
        }
        Parts { key, version: Version(version), size, extents }
    }
}

fn sealed(seal: impl FnOnce(&mut [u8])) -> [u8; PAGE] {
    let mut page = [0xaa; PAGE];
    seal(&mut page);
    page
}

/// The first bit of `span` that can be flipped with the page still accepted.
fn unchecked_bit(
    mut page: [u8; PAGE],
    span: Range<usize>,
    accepts: impl Fn(&[u8; PAGE]) -> bool,
) -> Option<usize> {
    assert!(accepts(&page));
    (8 * span.start..8 * span.end).find(|bit| {
        page[bit / 8] ^= 1 << (bit % 8);
        let is_accepted = accepts(&page);
        page[bit / 8] ^= 1 << (bit % 8);
        is_accepted
    })
}

/// Gives `check` the header of one of the value's records, its CRCs, and the record as sealed over old bytes.
fn with_record<T>(
    drive: Uuid,
    parts: &Parts,
    which: Index,
    check: impl FnOnce(&RecordCheck<'_>, BlockCrcs, &[u8]) -> T,
) -> T {
    let value = parts.value();
    let record = value.records().nth(which.index(parts.extents.len())).unwrap();
    let header = RecordCheck { drive, value: &value.summary(SortKey::of(&parts.key)), record: &record };
    let crcs = (0x0101_0101..).take(record.len.div_ceil(BLOCK)).collect();
    let mut bytes = vec![0xaa; record.extent.pages.buffer_len()];
    header.seal(&parts.key, |_| crcs, &mut bytes);
    check(&header, crcs, &bytes)
}

proptest! {
    #[test]
    fn a_superblock_reads_back(superblock in superblock()) {
        prop_assert_eq!(Superblock::decode(&superblock.encode()), Ok(superblock));
    }

    #[test]
    fn a_page_reads_back_only_as_its_own_kind_and_on_its_own_drive(
        header in page_header(), kind in select(KINDS), drive in uuid(), body in body(),
    ) {
        let mut page = [0xaa; PAGE];
        let crc = header.seal(kind, drive, &body, &mut page);
        for &asked in KINDS {
            let expected = (asked == kind).then_some(Page { header, crc, body: &body });
            prop_assert_eq!(Page::open(asked, drive, &page), expected);
        }
        prop_assert_eq!(Page::open(kind, other_than(drive), &page), None);
        prop_assert!(page[PAGE - PAGE_BODY + body.len()..].iter().all(|&byte| byte == 0));
    }

    #[test]
    fn a_checkpoint_head_reads_back_only_on_its_own_drive(head in checkpoint_head(), drive in uuid()) {
        let page = sealed(|page| head.seal(drive, page));
        prop_assert_eq!(CheckpointHead::open(drive, &page), Some(head));
        prop_assert_eq!(CheckpointHead::open(other_than(drive), &page), None);
    }

    #[test]
    fn a_checkpoint_head_with_a_short_body_is_refused(head in checkpoint_head(), drive in uuid()) {
        let whole = sealed(|page| head.seal(drive, page));
        let Page { header, body, .. } = Page::open(PageKind::CheckpointHead, drive, &whole).unwrap();
        for cut in 0..body.len() {
            let page = sealed(|page| _ = header.seal(PageKind::CheckpointHead, drive, &body[..cut], page));
            prop_assert_eq!(CheckpointHead::open(drive, &page), None);
        }
    }

    #[test]
    fn an_extent_reads_back(start in 0..1_u64 << 48, pages in 0..1_u64 << 16, packed: [u8; 8]) {
        let extent = Extent { start: PageNo(start), pages: PageCount(pages) };
        prop_assert_eq!(Extent::unpack(extent.pack()), extent);
        prop_assert_eq!(Extent::unpack(packed).pack(), packed);
    }

    #[test]
    fn entries_read_back_one_after_another(parts in parts(0), key in key()) {
        let entries = [Entry::Put(parts.value()), Entry::Delete(key.clone().into())];
        let bytes = entries.each_ref().map(Entry::to_bytes);
        prop_assert_eq!(entries.each_ref().map(Entry::encoded_len), bytes.each_ref().map(Vec::len));
        let run = bytes.concat();
        let mut rest = run.as_slice();
        let [put, delete] = [(); 2].map(|()| Decoded::take(&mut rest).unwrap().unwrap());
        prop_assert!(matches!(put, Decoded::Put(value, 0) if Parts::of(value) == parts));
        prop_assert!(matches!(delete, Decoded::Delete(found) if found == key) && rest.is_empty());
    }

    #[test]
    fn attributes_read_back_and_so_does_an_idle_time_to_one_part_in_512(
        key in key(), (expires_at, is_pinned, whole_size) in any::<(Option<u64>, bool, Option<u64>)>(),
        is_headerless: bool, (idle, shift) in (any::<u32>(), 0..32_u32),
    ) {
        let (attributes, idle) = (Attributes { expires_at, is_pinned, whole_size }, idle >> shift);
        let (extent, checksum) = (Extent { start: PageNo(9), pages: PageCount(1) }, Checksum::new(7, b"x"));
        let value = ValueBuf::new(&key, Version(1), 1, &[extent.pack()], is_headerless.then_some(checksum), attributes);
        let mut bytes = Vec::new();
        encode_put(&value, idle, &mut bytes);
        let Ok(Some(Decoded::Put(found, found_idle))) = Decoded::take(&mut &bytes[..]) else { panic!("{bytes:?}") };
        prop_assert_eq!((found.key(), found.attributes(), found.is_headerless()), (&key[..], attributes, is_headerless));
        prop_assert!((idle - idle / 512..=idle).contains(&found_idle) && found.extents().eq([extent]));
    }

    #[test]
    fn an_entry_cut_anywhere_waits_for_the_rest(parts in parts(0), key in key()) {
        for bytes in [Entry::Put(parts.value()), Entry::Delete(key.into())].iter().map(Entry::to_bytes) {
            for cut in 0..bytes.len() {
                let mut rest = &bytes[..cut];
                prop_assert!(matches!(Decoded::take(&mut rest), Ok(None)) && rest.len() == cut, "cut at {cut}");
            }
        }
    }

    #[test]
    fn a_put_whose_extents_do_not_fit_its_size_is_refused(parts in parts(1), which: Index) {
        let with = |extents: &[Extent]| ValueBuf::plain(&parts.key, parts.version.0, parts.size, extents).is_sound();
        let (mut fewer, mut more) = (parts.extents.clone(), parts.extents.clone());
        more.push(fewer.remove(which.index(fewer.len())));
        prop_assert!(with(&parts.extents) && !with(&fewer) && !with(&more));
    }

    #[test]
    fn a_record_reads_back_with_its_payload_kept_and_its_padding_cleared(
        drive in uuid(), parts in parts(1), which: Index,
    ) {
        with_record(drive, &parts, which, |header, crcs, bytes| {
            let stored = header.stored_crcs(&bytes[..PAGE]).map(|stored| stored.iter().map(|crc| crc.get()).collect());
            prop_assert_eq!(stored, Ok(crcs));
            let (before, rest) = bytes.split_at(header.payload_start());
            let (payload, after) = rest.split_at(header.record.len);
            prop_assert!(payload == vec![0xaa; payload.len()]);
            prop_assert!(before[128 + parts.key.len()..].iter().chain(after).all(|&byte| byte == 0));
            Ok(())
        })?;
    }

    #[test]
    fn a_record_does_not_pass_for_another(drive in uuid(), parts in parts(1), which: Index) {
        let page = with_record(drive, &parts, which, |_, _, bytes| bytes[..PAGE].to_vec());
        let (mut other_key, mut other_version) = (parts.clone(), parts.clone());
        other_key.key[which.index(parts.key.len())] ^= 1;
        other_version.version.0 = parts.version.0 % u64::MAX + 1;
        for (drive, parts) in [(other_than(drive), &parts), (drive, &other_key), (drive, &other_version)] {
            let checked = with_record(drive, parts, which, |header, _, _| header.stored_crcs(&page).map(drop));
            prop_assert_eq!(checked, Err(Damage::WrongRecord));
        }
        let value = parts.value();
        let passes = |record| RecordCheck { drive, value: &value.summary(SortKey::of(&parts.key)), record: &record }.stored_crcs(&page).is_ok();
        prop_assert_eq!(value.records().map(passes).filter(|&passed| passed).count(), 1);
    }
}

proptest! {
    // Each case tries every bit and every length of a page.
    #![proptest_config(ProptestConfig::with_cases(8))]

    #[test]
    fn a_superblock_flipped_or_torn_anywhere_is_refused(superblock in superblock()) {
        let page = superblock.encode();
        prop_assert_eq!(unchecked_bit(page, 0..PAGE, |page| Superblock::decode(page).is_ok()), None);
        for cut in 0..PAGE {
            let torn = sealed(|torn| torn[..cut].copy_from_slice(&page[..cut]));
            prop_assert!(Superblock::decode(&torn).is_err(), "torn at {cut}");
        }
    }

    #[test]
    fn a_page_flipped_or_cut_anywhere_is_refused(
        header in page_header(), kind in select(KINDS), drive in uuid(), body in body(),
    ) {
        let page = sealed(|page| _ = header.seal(kind, drive, &body, page));
        prop_assert_eq!(unchecked_bit(page, 0..PAGE, |page| Page::open(kind, drive, page).is_some()), None);
        prop_assert!((0..PAGE).all(|cut| Page::open(kind, drive, &page[..cut]).is_none()));
    }

    #[test]
    fn a_checkpoint_head_flipped_or_cut_anywhere_is_refused(head in checkpoint_head(), drive in uuid()) {
        let page = sealed(|page| head.seal(drive, page));
        prop_assert_eq!(unchecked_bit(page, 0..PAGE, |page| CheckpointHead::open(drive, page).is_some()), None);
        prop_assert!((0..PAGE).all(|cut| CheckpointHead::open(drive, &page[..cut]).is_none()));
    }

    #[test]
    fn a_record_header_flipped_or_cut_anywhere_is_damaged(drive in uuid(), parts in parts(1), which: Index) {
        with_record(drive, &parts, which, |header, _, bytes| {
            let (page, key_end) = (*bytes.first_chunk().unwrap(), 128 + parts.key.len());
            prop_assert_eq!(unchecked_bit(page, 0..key_end, |page| header.stored_crcs(page) != Err(Damage::Header)), None);
            prop_assert!((0..key_end).all(|cut| header.stored_crcs(&page[..cut]) == Err(Damage::Header)));
            Ok(())
        })?;
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(1024))]

    #[test]
    fn any_journal_is_recovered_exactly_or_refused(input in vec(any::<u8>(), 0..256)) {
        fuzzing::journal(&input);
    }

    #[test]
    fn any_checkpoint_is_recovered_exactly_or_refused(input in vec(any::<u8>(), 0..256)) {
        fuzzing::checkpoint(&input);
    }

    #[test]
    fn any_header_that_is_accepted_encodes_back(input in vec(any::<u8>(), 0..128)) {
        fuzzing::header(&input);
    }
}

#[test]
fn a_lost_write_of_a_headerless_value_is_noticed_even_if_old_and_new_end_in_their_own_crc() {
    let page_of = |number: u32| {
        let body = [&number.to_le_bytes()[..], &[7; PAGE - 8]].concat();
        [&body[..], &crc32c(&body).to_le_bytes()].concat()
    };
    let (new, extent) = (page_of(0), Extent { start: PageNo(9), pages: PageCount(1) });
    let checksum = Some(Checksum::new(crc32c(&new), &new));
    let value = ValueBuf::new(b"k", Version(1), PAGE, &[extent.pack()], checksum, Attributes::default());
    let (summary, record) = (value.summary(SortKey::of(b"k")), value.record_after(None).unwrap());
    let check = RecordCheck { drive: Uuid([7; 16]), value: &summary, record: &record };
    assert_eq!(check.check_whole(&new), Ok(()));
    for old in (1..1000).map(page_of) {
        assert_eq!((crc32c(&old), check.check_whole(&old)), (crc32c(&new), Err(Damage::WrongRecord)));
    }
    assert_eq!(
        unchecked_bit(*new.first_chunk().unwrap(), 0..PAGE, |page| check.check_whole(page).is_ok()),
        None
    );
}

#[test]
fn the_fuzz_targets_get_past_the_crcs() {
    let recovery = [
        "refused",
        "refused for its space",
        "mounted with keys",
        "mounted after a repair",
        "mounted with a forged page",
    ];
    assert_reaches(fuzzing::journal, 2000, &recovery);
    assert_reaches(fuzzing::checkpoint, 2000, &recovery);
    let headers = [
        "record",
        "wrong record",
        "damaged record",
        "headerless value",
        "damaged headerless value",
        "superblock",
        "forged superblock",
        "no superblock",
    ];
    assert_reaches(fuzzing::header, 2000, &headers);
}
