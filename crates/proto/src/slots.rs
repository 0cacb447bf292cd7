//! The 16,384 hash slots that keys fall into, exactly as in Redis Cluster, and sets of them.
//!
//! This is part of the protocol and the disk format. Changing any result strands stored keys.

use std::fmt;
use std::ops::RangeInclusive;

use crate::limits::narrow;

pub const SLOTS: usize = 16_384;
pub const SLOT_WORDS: usize = SLOTS / 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot(pub u16);

impl Slot {
    pub const LAST: Self = Self(16_383);
    /// A listing's cursor has its slot above this many bits.
    const CURSOR_SHIFT: u32 = 38;

    /// `None` for what is no cursor.
    pub fn at_cursor(cursor: u64) -> Option<Self> {
        u16::try_from(cursor >> Self::CURSOR_SHIFT).ok().map(Self).filter(|&slot| slot <= Self::LAST)
    }

    /// Where its keys begin in a listing.
    pub fn cursor(self) -> u64 {
        u64::from(self.0) << Self::CURSOR_SHIFT
    }

    pub fn next(self) -> Option<Self> {
        (self < Self::LAST).then_some(Self(self.0 + 1))
    }

    #[inline]
    pub fn of(key: &[u8]) -> Self {
        Self(crc16(hash_tag(key).unwrap_or(key)) & Self::LAST.0)
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// For each byte, its CRC16/XMODEM when 0 to 7 zeros follow it.
const CRC16_TABLES: [[u16; 256]; 8] = {
    let (mut tables, mut byte) = ([[0; 256]; 8], 0_u16);
    while byte < 256 {
        let (mut crc, mut bits) = (byte << 8, 0);
        while bits < 64 {
            crc = crc << 1 ^ if crc >> 15 == 1 { 0x1021 } else { 0 };
            tables[bits / 8][byte as usize] = crc;
            bits += 1;
        }
        byte += 1;
    }
    tables
};

/// Every request needs it, and for the length of a key tables are several times as fast as SIMD.
#[inline]
fn crc16(bytes: &[u8]) -> u16 {
    let entry = |zeros: usize, byte: u8| CRC16_TABLES[zeros][usize::from(byte)];
    let (words, rest) = bytes.as_chunks();
    let crc = words.iter().fold(0_u16, |crc, &word| {
        let word = (u64::from_be_bytes(word) ^ u64::from(crc) << 48).to_le_bytes();
        (0..8).fold(0, |crc, zeros| crc ^ entry(zeros, word[zeros]))
    });
    rest.iter().fold(crc, |crc, &byte| crc << 8 ^ entry(0, crc.to_be_bytes()[0] ^ byte))
}

/// What lies between the first `{` and the next `}`, unless that is nothing.
#[inline]
fn hash_tag(key: &[u8]) -> Option<&[u8]> {
    // Most keys have none, and with no early exit the compiler looks at many bytes at once.
    if !key.iter().fold(false, |any, &byte| any | (byte == b'{')) {
        return None;
    }
    let rest = &key[key.iter().position(|&byte| byte == b'{')? + 1..];
    Some(&rest[..rest.iter().position(|&byte| byte == b'}')?]).filter(|tag| !tag.is_empty())
}

/// What a shard's drives record of the slots, so that a start under other ones is noticed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RecordedSlots {
    pub slots: SlotSet,
    /// A hash of the slots of all the node's shards. It shows a change even to a shard whose drives are absent.
    pub division: u64,
}

/// One bit for each slot.
#[derive(Clone, PartialEq, Eq)]
pub struct SlotSet(pub Box<[u64; SLOT_WORDS]>);

impl Default for SlotSet {
    fn default() -> Self {
        Self(Box::new([0; SLOT_WORDS]))
    }
}

impl SlotSet {
    pub fn all() -> Self {
        Self(Box::new([u64::MAX; SLOT_WORDS]))
    }

    /// Share number `part` of all slots, cut into `parts` that differ by one slot at most.
    pub fn share(part: usize, parts: usize) -> Self {
        (part * SLOTS / parts..(part + 1) * SLOTS / parts).map(|slot| Slot(narrow(slot))).collect()
    }

    /// Reads `0-99, 200, 300-399`.
    pub fn parse(text: &str) -> Option<Self> {
        if text.is_empty() {
            return Some(Self::default());
        }
        let slot = |text: &str| text.trim().parse().ok().filter(|&slot| slot <= Slot::LAST.0);
        let range = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            Some(slot(first)?..=slot(last)?).filter(|range| !range.is_empty())
        };
        let ranges = text.split(',').map(range).collect::<Option<Vec<_>>>()?;
        Some(ranges.into_iter().collect())
    }

    #[inline]
    pub fn contains(&self, Slot(slot): Slot) -> bool {
        self.0[usize::from(slot / 64)] >> (slot % 64) & 1 == 1
    }

    pub fn of(range: RangeInclusive<u16>) -> Self {
        Self::from_iter([range])
    }

    pub fn insert(&mut self, Slot(slot): Slot) {
        self.0[usize::from(slot / 64)] |= 1 << (slot % 64);
    }

    pub fn remove(&mut self, Slot(slot): Slot) {
        self.0[usize::from(slot / 64)] &= !(1 << (slot % 64));
    }

    pub fn includes(&self, other: &Self) -> bool {
        self.0.iter().zip(other.0.iter()).fold(0, |lacking, (own, theirs)| lacking | theirs & !own) == 0
    }

    pub fn includes_range(&self, range: &RangeInclusive<u16>) -> bool {
        let first = Slot(*range.start());
        self.contains(first)
            && (range.len() == 1 || self.run_from(first).is_some_and(|run| run.end() >= range.end()))
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.0.iter().zip(other.0.iter()).fold(0, |both, (own, theirs)| both | own & theirs) != 0
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn within(&self, other: &Self) -> Self {
        self.combined(other, |own, theirs| own & theirs)
    }

    fn combined(&self, other: &Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        let mut set = self.clone();
        set.0.iter_mut().zip(other.0.iter()).for_each(|(own, &theirs)| *own = combine(*own, theirs));
        set
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Slot> + use<> {
        self.ranges().into_iter().flatten().map(Slot)
    }

    /// The first of its slots from `start` on, and those that follow it without a gap.
    pub fn run_from(&self, Slot(start): Slot) -> Option<RangeInclusive<u16>> {
        // A word at a time, since every page of a listing asks.
        let next = |mut slot: usize, is_set: bool| {
            while slot < SLOTS {
                let bits = (if is_set { self.0[slot / 64] } else { !self.0[slot / 64] }) >> (slot % 64);
                if bits != 0 {
                    return slot + bits.trailing_zeros() as usize;
                }
                slot = (slot / 64 + 1) * 64;
            }
            SLOTS
        };
        let first = next(start.into(), true);
        (first < SLOTS).then(|| narrow(first)..=narrow(next(first, false) - 1))
    }

    pub fn is_empty(&self) -> bool {
        *self.0 == [0; SLOT_WORDS]
    }

    pub fn with(&self, other: &Self) -> Self {
        self.combined(other, |own, theirs| own | theirs)
    }

    pub fn without(&self, other: &Self) -> Self {
        self.combined(other, |own, theirs| own & !theirs)
    }

    /// In order, each as long as it can be.
    pub fn ranges(&self) -> Vec<RangeInclusive<u16>> {
        std::iter::successors(self.run_from(Slot(0)), |run| self.run_from(Slot(run.end() + 1))).collect()
    }
}

impl FromIterator<Slot> for SlotSet {
    fn from_iter<I: IntoIterator<Item = Slot>>(slots: I) -> Self {
        let mut set = Self::default();
        slots.into_iter().for_each(|slot| set.insert(slot));
        set
    }
}

impl FromIterator<RangeInclusive<u16>> for SlotSet {
    fn from_iter<I: IntoIterator<Item = RangeInclusive<u16>>>(ranges: I) -> Self {
        let mut set = Self::default();
        for (first, last) in
            ranges.into_iter().filter(|range| !range.is_empty()).map(RangeInclusive::into_inner)
        {
            for word in first / 64..=last / 64 {
                let (low, high) = (first.saturating_sub(word * 64), (last - word * 64).min(63));
                set.0[usize::from(word)] |= u64::MAX << low & u64::MAX >> (63 - high);
            }
        }
        set
    }
}

impl fmt::Display for SlotSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let word = |range: &RangeInclusive<u16>| match range.clone().into_inner() {
            (first, last) if first == last => first.to_string(),
            (first, last) => format!("{first}-{last}"),
        };
        f.pad(&self.ranges().iter().map(word).collect::<Vec<_>>().join(", "))
    }
}

impl fmt::Debug for SlotSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{self}]")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_crc_of_every_length_is_xmodem_s() {
        let bytes = Vec::from_iter((0..=255_u8).map(|byte| byte.wrapping_mul(37)));
        for len in 0..=bytes.len() {
            let expected = crc_fast::checksum(crc_fast::CrcAlgorithm::Crc16Xmodem, &bytes[..len]);
            assert_eq!(u64::from(crc16(&bytes[..len])), expected);
        }
    }

    #[test]
    fn slots_are_those_of_redis_cluster() {
        let expected = [("123456789", 0x31c3), ("foo", 12_182), ("bar", 5061), ("somekey", 11_058), ("", 0)];
        expected.iter().for_each(|(key, slot)| assert_eq!(Slot::of(key.as_bytes()), Slot(*slot), "{key}"));
    }

    #[test]
    fn only_a_first_tag_that_is_not_empty_counts() {
        for (key, tag) in [
            ("{user}.name", Some("user")),
            ("a{b}{c}", Some("b")),
            ("a{{b}}c", Some("{b")),
            ("}a{b}", Some("b")),
            ("a{}{b}", None),
            ("a{b", None),
        ] {
            assert_eq!(hash_tag(key.as_bytes()), tag.map(str::as_bytes), "{key}");
        }
        assert_eq!(Slot::of(b"a{foo}b"), Slot::of(b"foo"));
    }

    #[test]
    fn what_is_not_a_list_of_ranges_is_refused() {
        for text in ["5-4", "0-16384", "-1", "1-2-3", "1,,2", "a"] {
            assert_eq!(SlotSet::parse(text), None, "{text}");
        }
    }

    proptest! {
        #[test]
        fn a_set_reads_back_from_its_text(ranges in proptest::collection::vec((0..16_000_u16, 0..384_u16), 0..9)) {
            let set: SlotSet = ranges.into_iter().flat_map(|(first, more)| first..=first + more).map(Slot).collect();
            prop_assert_eq!(SlotSet::parse(&set.to_string()), Some(set));
        }

        /// The library takes other paths for longer inputs.
        #[test]
        fn a_key_of_any_length_gets_the_bitwise_crc(key in proptest::collection::vec(0..b'{', 1..=1024)) {
            let shift = |crc: u16, _| (crc << 1) ^ if crc >> 15 == 1 { 0x1021 } else { 0 };
            let crc = key.iter().fold(0, |crc, &byte| (0..8).fold(crc ^ u16::from(byte) << 8, shift));
            prop_assert_eq!(Slot::of(&key), Slot(crc % 16_384));
        }
    }
}
