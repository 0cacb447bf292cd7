//! How a learner hears of the keys that it has to copy, a page at a time.

use std::ops::RangeInclusive;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

use super::{Malformed, Version};
use crate::limits::{MAX_KEY, MAX_VALUE, narrow};
use crate::slots::Slot;

/// It travels as the key of a FEED.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub struct FeedRequest {
    pub move_id: U64,
    /// That of the last page, which says that all of it is durable. 0 begins anew.
    pub ticket: U64,
    /// Of the learner's map.
    pub epoch: U64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, TryFromBytes)]
#[repr(u8)]
pub enum Phase {
    /// The learner must first drop what it has of these slots.
    Opened = 0,
    /// The keys that the slots held.
    Scanning = 1,
    /// The keys that have changed since.
    CatchingUp = 2,
    /// The last of those. Clients wait meanwhile.
    Paused = 3,
    /// The map has given the slots to the learner.
    Swapped = 4,
    Done = 5,
}

/// What a key holds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FeedEntry {
    pub key: Box<[u8]>,
    /// `None` if it has no value.
    pub version: Option<Version>,
    pub size: usize,
    pub expires_at: Option<u64>,
    pub is_pinned: bool,
    pub whole_size: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FeedPage {
    pub ticket: u64,
    pub phase: Phase,
    pub slots: RangeInclusive<u16>,
    pub entries: Vec<FeedEntry>,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct PageHead {
    ticket: U64,
    first_slot: U16,
    last_slot: U16,
    phase: u8,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct EntryHead {
    version: U64,
    expires_at: U64,
    whole_size: U64,
    size: U32,
    key_len: U16,
    flags: u8,
}

const EXPIRES: u8 = 1;
const PINNED: u8 = 2;
const LISTS_PARTS: u8 = 4;

impl FeedEntry {
    pub fn encoded_len(&self) -> usize {
        size_of::<EntryHead>() + self.key.len()
    }
}

impl FeedPage {
    /// No page is longer.
    pub const CAPACITY: usize = 256 << 10;

    pub fn encode(&self) -> Vec<u8> {
        let (first_slot, last_slot) = ((*self.slots.start()).into(), (*self.slots.end()).into());
        let head = PageHead { ticket: self.ticket.into(), first_slot, last_slot, phase: self.phase as u8 };
        let mut bytes = head.as_bytes().to_vec();
        for FeedEntry { key, version, size, expires_at, is_pinned, whole_size } in &self.entries {
            let flags =
                [(EXPIRES, expires_at.is_some()), (PINNED, *is_pinned), (LISTS_PARTS, whole_size.is_some())];
            let head = EntryHead {
                version: version.map_or(0, Version::to_u64).into(),
                expires_at: expires_at.unwrap_or(0).into(),
                whole_size: whole_size.unwrap_or(0).into(),
                size: U32::new(narrow(*size)),
                key_len: U16::new(narrow(key.len())),
                flags: flags.into_iter().filter_map(|(flag, is_set)| is_set.then_some(flag)).sum(),
            };
            bytes.extend_from_slice(head.as_bytes());
            bytes.extend_from_slice(key);
        }
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let bad = Malformed("bad page of a feed");
        let (head, mut rest) = PageHead::ref_from_prefix(bytes).map_err(|_| bad)?;
        let (slots, mut entries) = (head.first_slot.get()..=head.last_slot.get(), Vec::new());
        while !rest.is_empty() {
            let (entry, key);
            (entry, rest) = EntryHead::ref_from_prefix(rest).map_err(|_| bad)?;
            (key, rest) = rest.split_at_checked(entry.key_len.get().into()).ok_or(bad)?;
            let (size, has) = (entry.size.get() as usize, |flag| entry.flags & flag != 0);
            let is_sound = (1..=MAX_KEY).contains(&key.len())
                && size <= MAX_VALUE
                && entry.flags < 2 * LISTS_PARTS
                && slots.contains(&Slot::of(key).0);
            is_sound.then_some(()).ok_or(bad)?;
            entries.push(FeedEntry {
                key: key.into(),
                version: Some(Version(entry.version.get())).filter(|version| version.0 != 0),
                size,
                expires_at: has(EXPIRES).then(|| entry.expires_at.get()),
                is_pinned: has(PINNED),
                whole_size: has(LISTS_PARTS).then(|| entry.whole_size.get()),
            });
        }
        let phase = Phase::try_read_from_bytes(&[head.phase]).map_err(|_| bad)?;
        let page = Self { ticket: head.ticket.get(), phase, slots, entries };
        Some(page).filter(|page| *page.slots.end() <= Slot::LAST.0).ok_or(bad)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_reads_back_unless_it_is_cut_or_has_a_key_of_another_slot() {
        let stored = FeedEntry {
            key: b"foo"[..].into(),
            version: Some(Version(7)),
            size: 32,
            expires_at: Some(0),
            is_pinned: true,
            whole_size: Some(1 << 40),
        };
        let entries = vec![stored, FeedEntry { key: b"{foo}gone"[..].into(), ..FeedEntry::default() }];
        let page = FeedPage { ticket: 9, phase: Phase::Paused, slots: 12_000..=12_182, entries };
        let bytes = page.encode();
        assert_eq!(FeedPage::decode(&bytes).as_ref(), Ok(&page));
        assert!(FeedPage::decode(&bytes[..bytes.len() - 1]).is_err());
        assert!(FeedPage::decode(&FeedPage { slots: 0..=12_181, ..page }.encode()).is_err());
    }
}
