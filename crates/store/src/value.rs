//! What is known of a stored value: its key, version and size, and where its records lie.
//!
//! It has the same bytes in the index as in the journal and in a checkpoint.

use std::ops::Deref;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::SortKey;
use crate::extent::{Extent, MAX_RECORDS, Record, inline_capacity, record_after};
use crate::record::Checksum;
use nvmerail_device::PageCount;
use nvmerail_proto::limits::{BLOCK, CHUNK, MAX_KEY, MAX_VALUE, narrow};
use nvmerail_proto::offset::ValueOffset;
use nvmerail_proto::wire::{FeedEntry, Version};

/// The longest encoding of a value.
pub const MAX_ENCODED: usize = size_of::<Fixed>() + MAX_KEY + 8 * MAX_RECORDS + 16;

/// The key's length shares a field with the flags.
const KEY_LEN: u16 = (1 << 11) - 1;
const HEADERLESS: u16 = 1 << 11;
const EXPIRES: u16 = 1 << 12;
const PINNED: u16 = 1 << 13;
const LISTS_PARTS: u16 = 1 << 14;
const UNKNOWN_FLAGS: u16 = 1 << 15;

#[derive(Default, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Fixed {
    key_len_and_flags: U16,
    records: U16,
    size: U32,
    version: U64,
}

impl Fixed {
    #[inline]
    fn key_len(&self) -> usize {
        (self.key_len_and_flags.get() & KEY_LEN).into()
    }

    #[inline]
    fn has(&self, flag: u16) -> bool {
        self.key_len_and_flags.get() & flag != 0
    }

    #[inline]
    fn extents_end(&self) -> usize {
        self.key_len() + 8 * usize::from(self.records.get())
    }

    #[inline]
    fn checksum_end(&self) -> usize {
        self.extents_end() + usize::from(self.has(HEADERLESS)) * size_of::<Checksum>()
    }

    #[inline]
    fn tail_len(&self) -> usize {
        self.checksum_end() + 8 * (usize::from(self.has(EXPIRES)) + usize::from(self.has(LISTS_PARTS)))
    }
}

/// What an entry may say of a value besides where it lies. A later entry can change it with no new version.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Attributes {
    /// In milliseconds since 1970.
    pub expires_at: Option<u64>,
    /// Against eviction.
    pub is_pinned: bool,
    /// If the value is a list of the parts of a file, the size of that file.
    pub whole_size: Option<u64>,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Value {
    fixed: Fixed,
    /// The key, the packed extents, and then the fields that the flags announce.
    tail: [u8],
}

impl Value {
    /// Takes one off the front of `bytes`, without checking its fields. `None` if it is not all there.
    #[inline]
    pub(super) fn split_off(bytes: &[u8]) -> Option<(&Self, &[u8])> {
        let (fixed, _) = Fixed::ref_from_prefix(bytes).ok()?;
        let (own, rest) = bytes.split_at_checked(size_of::<Fixed>() + fixed.tail_len())?;
        Some((Self::ref_from_bytes(own).ok()?, rest))
    }

    /// Whether its fields are within the limits, and its extents fit its size exactly.
    pub(super) fn is_sound(&self) -> bool {
        let (key_len, size) = (self.key().len(), self.size());
        let sizes = if self.is_headerless() { 1..=BLOCK } else { 0..=MAX_VALUE };
        let mut covered = ValueOffset(0);
        let fits = |record: Record| {
            let fills_its_extent = match record.is_inline() {
                true => record.offset.within_chunk() == 0 && record.len <= inline_capacity(key_len),
                false => {
                    record.extent.pages == PageCount::holding(record.payload_start(key_len) + record.len)
                }
            };
            covered = record.end();
            fills_its_extent && record.len > 0 && record.offset.within_chunk() + record.len <= CHUNK
        };
        (1..=MAX_KEY).contains(&key_len)
            && sizes.contains(&size)
            && self.extents().len() <= MAX_RECORDS
            && self.version().0 != 0
            && !self.fixed.has(UNKNOWN_FLAGS)
            && self.records().all(fits)
            && covered.0 == size
    }

    /// A DELETE is encoded as a value with nothing but a key.
    pub(super) fn is_only_a_key(&self) -> bool {
        (1..=MAX_KEY).contains(&self.key().len()) && self.fixed.as_bytes() == Self::before(self.key())
    }

    /// What comes before the key of such a value.
    pub(super) fn before(key: &[u8]) -> [u8; size_of::<Fixed>()] {
        zerocopy::transmute!(Fixed { key_len_and_flags: U16::new(narrow(key.len())), ..Fixed::default() })
    }

    #[inline]
    pub fn key(&self) -> &[u8] {
        &self.tail[..self.fixed.key_len()]
    }

    #[inline]
    pub fn version(&self) -> Version {
        Version(self.fixed.version.get())
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.fixed.size.get() as usize
    }

    #[inline]
    pub fn lists_parts(&self) -> bool {
        self.fixed.has(LISTS_PARTS)
    }

    /// The size that clients see: for a list of parts, that of its file.
    pub fn whole_size(&self) -> u64 {
        self.attributes().whole_size.unwrap_or(self.size() as u64)
    }

    #[inline]
    pub fn is_headerless(&self) -> bool {
        self.fixed.has(HEADERLESS)
    }

    #[inline]
    pub fn is_pinned(&self) -> bool {
        self.fixed.has(PINNED)
    }

    #[inline(always)]
    pub fn expires_at(&self) -> Option<u64> {
        self.fixed.has(EXPIRES).then(|| self.attributes().expires_at)?
    }

    /// It lasts through the millisecond of its expiry. `now` is asked only if it has one.
    #[inline(always)]
    pub fn has_expired(&self, now: impl FnOnce() -> u64) -> bool {
        self.expires_at().is_some_and(|time| time < now())
    }

    /// The same version in the same place.
    pub fn with_attributes(&self, attributes: Attributes) -> ValueBuf {
        ValueBuf::new(
            self.key(),
            self.version(),
            self.size(),
            self.packed_extents(),
            self.checksum(),
            attributes,
        )
    }

    /// Whether they differ at most in their attributes, given that they have the same key.
    pub(super) fn shares_records_with(&self, other: &Self) -> bool {
        self.version() == other.version() && self.packed_extents() == other.packed_extents()
    }

    #[inline(always)]
    fn checksum(&self) -> Option<Checksum> {
        let found = Checksum::ref_from_prefix(&self.tail[self.fixed.extents_end()..]).ok();
        found.filter(|_| self.is_headerless()).map(|(checksum, _)| *checksum)
    }

    pub fn attributes(&self) -> Attributes {
        let mut numbers = self.tail[self.fixed.checksum_end()..].as_chunks().0.iter();
        let mut next_if =
            |flag| self.fixed.has(flag).then(|| numbers.next().copied().map(u64::from_le_bytes))?;
        Attributes {
            expires_at: next_if(EXPIRES),
            is_pinned: self.is_pinned(),
            whole_size: next_if(LISTS_PARTS),
        }
    }

    /// What another shard or drive needs to know to copy it.
    pub fn feed_entry(&self) -> FeedEntry {
        let Attributes { expires_at, is_pinned, whole_size } = self.attributes();
        let (key, version, size) = (self.key().into(), Some(self.version()), self.size());
        FeedEntry { key, version, size, expires_at, is_pinned, whole_size }
    }

    /// A hash of its key, version and attributes. It is part of the protocol, since shards compare sums of these.
    #[inline]
    pub(super) fn digest(&self, SortKey(sort_key): SortKey) -> u64 {
        let Attributes { expires_at, is_pinned, .. } = self.attributes();
        let attributes = expires_at.map_or(0, |time| time << 2 | 2) | u64::from(is_pinned);
        xxhash_rust::xxh3::xxh3_64([sort_key, self.version().0, attributes].map(U64::new).as_bytes())
    }

    /// `sort_key` is that of its key.
    #[inline(always)]
    pub fn summary(&self, sort_key: SortKey) -> Summary {
        Summary {
            sort_key,
            version: self.version(),
            size: self.fixed.size.get(),
            key_len: narrow(self.fixed.key_len()),
            checksum: self.checksum(),
        }
    }

    /// The space that it takes on its drive, headers included.
    pub fn pages(&self) -> PageCount {
        self.extents().map(|extent| extent.pages).sum()
    }

    pub fn extents(&self) -> impl ExactSizeIterator<Item = Extent> {
        self.packed_extents().iter().copied().map(Extent::unpack)
    }

    #[inline(always)]
    pub(super) fn packed_extents(&self) -> &[[u8; 8]] {
        self.tail[self.fixed.key_len()..self.fixed.extents_end()].as_chunks().0
    }

    /// The record that follows `before`, or the first.
    #[inline(always)]
    pub fn record_after(&self, before: Option<&Record>) -> Option<Record> {
        record_after(self.packed_extents(), self.size(), !self.is_headerless(), before)
    }

    /// The record in which the byte at `offset` lies. A headerless value counts as one, however many extents it has.
    #[inline(always)]
    pub fn record_to_read(&self, offset: ValueOffset) -> Record {
        let mut record = self.record_after(None).expect("the offset is within the value");
        if self.is_headerless() {
            record.len = self.size();
        }
        while record.end() <= offset {
            record = self.record_after(Some(&record)).expect("the offset is within the value");
        }
        record
    }

    /// The extent in which the byte at `offset` lies.
    pub fn extent_from(&self, offset: usize) -> Extent {
        self.records().find(|record| record.end().0 > offset).expect("the offset is within the value").extent
    }

    pub fn records(&self) -> impl Iterator<Item = Record> {
        std::iter::successors(self.record_after(None), |record| self.record_after(Some(record)))
    }
}

/// Enough of a value to find it in its index, and to check the records that are read for it.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    pub sort_key: SortKey,
    pub version: Version,
    pub(super) size: u32,
    pub(super) key_len: u16,
    /// Only a headerless value has one.
    pub(super) checksum: Option<Checksum>,
}

impl Summary {
    #[inline]
    pub fn size(&self) -> usize {
        self.size as usize
    }

    /// Where the payload of one of its records starts.
    #[inline]
    pub fn payload_start(&self, record: &Record) -> usize {
        record.payload_start(self.key_len.into())
    }
}

/// A value outside an index.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ValueBuf(Box<[u8]>);

impl ValueBuf {
    /// With a `checksum` it is headerless. It is not checked.
    pub(super) fn new(
        key: &[u8],
        version: Version,
        size: usize,
        extents: &[[u8; 8]],
        checksum: Option<Checksum>,
        Attributes { expires_at, is_pinned, whole_size }: Attributes,
    ) -> Self {
        let flags = [
            (HEADERLESS, checksum.is_some()),
            (EXPIRES, expires_at.is_some()),
            (PINNED, is_pinned),
            (LISTS_PARTS, whole_size.is_some()),
        ];
        let flags: u16 = flags.into_iter().filter_map(|(flag, is_set)| is_set.then_some(flag)).sum();
        let fixed = Fixed {
            key_len_and_flags: U16::new(narrow::<u16, _>(key.len()) | flags),
            records: U16::new(narrow(extents.len())),
            size: U32::new(narrow(size)),
            version: version.0.into(),
        };
        let numbers = [expires_at, whole_size].map(|number| number.map(U64::new));
        let optional = [
            checksum.as_slice().as_bytes(),
            numbers[0].as_slice().as_bytes(),
            numbers[1].as_slice().as_bytes(),
        ];
        Self(
            [fixed.as_bytes(), key, extents.as_flattened(), optional[0], optional[1], optional[2]]
                .concat()
                .into(),
        )
    }

    /// One with headers and no attributes.
    #[cfg(any(test, fuzzing))]
    pub(super) fn plain(key: &[u8], version: u64, size: usize, extents: &[Extent]) -> Self {
        let packed = Vec::from_iter(extents.iter().map(|extent| extent.pack()));
        Self::new(key, Version(version), size, &packed, None, Attributes::default())
    }
}

impl From<&Value> for ValueBuf {
    fn from(value: &Value) -> Self {
        Self(value.as_bytes().into())
    }
}

impl Deref for ValueBuf {
    type Target = Value;

    fn deref(&self) -> &Value {
        Value::ref_from_bytes(&self.0).expect("it has at least the fixed fields")
    }
}
