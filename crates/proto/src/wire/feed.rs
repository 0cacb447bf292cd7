//! How a follower, which is a backup or a learner, hears of the keys that it has to copy from its source.
//!
//! It has one poll in flight at a time, and the source answers that with a page once it has something to say.

use std::ops::RangeInclusive;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{Malformed, Version};
use crate::limits::{MAX_KEY, MAX_VALUE, narrow};
use crate::slots::{SLOT_WORDS, Slot, SlotSet};

/// A poll and a confirmation travel as the key of their request, and have at most this many bytes.
pub const MAX_FEED_MESSAGE: usize = 3072;

const BAD: Malformed = Malformed("bad message of a feed");

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FeedPoll {
    /// The ids of the two shards.
    pub source: [u8; 16],
    pub follower: [u8; 16],
    /// That of the last page, whose arrival this acknowledges. 0 opens a session.
    pub session: u64,
    /// Of the follower's map.
    pub epoch: u64,
    /// The follower has no room for a value of this size.
    pub room: u64,
    /// Whether it fails to make a change. It then grants no lease.
    pub is_stuck: bool,
    /// The slots that it follows, or wants to.
    pub wanted: SlotSet,
    /// Those in which it has now made up for every difference, as at most [`MOST_RUNS`](Self::MOST_RUNS) runs.
    pub level: Vec<RangeInclusive<u16>>,
    /// Asks for a listing from this sort key on.
    pub list_from: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FeedConfirm {
    pub follower: [u8; 16],
    pub session: u64,
    /// Has the poll answered at once, since the follower has something to put in the next.
    pub ends_poll: bool,
    /// At most [`MOST_CHANGES`](Self::MOST_CHANGES). Each stands for the earlier changes of its key too.
    pub changes: Vec<u64>,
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

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FeedPage {
    pub session: u64,
    /// Of the newest map that the source knows of.
    pub epoch: u64,
    /// The slots that the source may serve. It gives up its lease on all others.
    pub claimed: SlotSet,
    /// Those whose changes it sends from now on.
    pub slots: SlotSet,
    /// One for each of those that the last page did not have, or none if the source cannot tell.
    pub digests: Vec<u64>,
    /// Each with its number.
    pub changes: Vec<(u64, FeedEntry)>,
    /// If a listing was asked for: the last sort key that it covers, and every key up to there.
    pub listed_until: u64,
    pub listing: Vec<FeedEntry>,
}

type Bitmap = [U64; SLOT_WORDS];

fn bitmap_of(slots: &SlotSet) -> Bitmap {
    slots.0.map(U64::new)
}

fn slots_in(bitmap: &Bitmap) -> SlotSet {
    SlotSet(Box::new(bitmap.map(U64::get)))
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct PollHead {
    source: [u8; 16],
    follower: [u8; 16],
    session: U64,
    epoch: U64,
    room: U64,
    list_from: U64,
    lists: u8,
    is_stuck: u8,
    wanted: Bitmap,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct ConfirmHead {
    follower: [u8; 16],
    session: U64,
    ends_poll: u8,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct PageHead {
    session: U64,
    epoch: U64,
    listed_until: U64,
    digests: U16,
    claimed: Bitmap,
    slots: Bitmap,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct EntryHead {
    /// 0 in a listing.
    change: U64,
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

impl FeedPoll {
    pub const MOST_RUNS: usize = (MAX_FEED_MESSAGE - size_of::<PollHead>()) / size_of::<[U16; 2]>();

    pub fn encode(&self) -> Vec<u8> {
        let head = PollHead {
            source: self.source,
            follower: self.follower,
            session: self.session.into(),
            epoch: self.epoch.into(),
            room: self.room.into(),
            list_from: self.list_from.unwrap_or(0).into(),
            lists: self.list_from.is_some().into(),
            is_stuck: self.is_stuck.into(),
            wanted: bitmap_of(&self.wanted),
        };
        let runs = Vec::from_iter(self.level.iter().map(|run| [*run.start(), *run.end()].map(U16::new)));
        [head.as_bytes(), runs.as_bytes()].concat()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let (head, rest) = PollHead::ref_from_prefix(bytes).map_err(|_| BAD)?;
        let run = |[first, last]: &[U16; 2]| (last.get() <= Slot::LAST.0).then(|| first.get()..=last.get());
        let runs = <[[U16; 2]]>::ref_from_bytes(rest).map_err(|_| BAD)?;
        Ok(Self {
            source: head.source,
            follower: head.follower,
            session: head.session.get(),
            epoch: head.epoch.get(),
            room: head.room.get(),
            is_stuck: head.is_stuck != 0,
            wanted: slots_in(&head.wanted),
            level: runs.iter().map(run).collect::<Option<_>>().ok_or(BAD)?,
            list_from: (head.lists != 0).then(|| head.list_from.get()),
        })
    }
}

impl FeedConfirm {
    pub const MOST_CHANGES: usize = (MAX_FEED_MESSAGE - size_of::<ConfirmHead>()) / size_of::<U64>();

    pub fn encode(&self) -> Vec<u8> {
        let head = ConfirmHead {
            follower: self.follower,
            session: self.session.into(),
            ends_poll: self.ends_poll.into(),
        };
        head.as_bytes()
            .iter()
            .copied()
            .chain(self.changes.iter().flat_map(|number| number.to_le_bytes()))
            .collect()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let (head, rest) = ConfirmHead::ref_from_prefix(bytes).map_err(|_| BAD)?;
        let changes =
            <[U64]>::ref_from_bytes(rest).map_err(|_| BAD)?.iter().map(|number| number.get()).collect();
        Ok(Self {
            follower: head.follower,
            session: head.session.get(),
            ends_poll: head.ends_poll != 0,
            changes,
        })
    }
}

impl FeedEntry {
    pub fn absent(key: Box<[u8]>) -> Self {
        Self { key, ..Self::default() }
    }

    pub fn encoded_len(&self) -> usize {
        size_of::<EntryHead>() + self.key.len()
    }

    fn encode(&self, change: u64, out: &mut Vec<u8>) {
        let Self { key, version, size, expires_at, is_pinned, whole_size } = self;
        let flags =
            [(EXPIRES, expires_at.is_some()), (PINNED, *is_pinned), (LISTS_PARTS, whole_size.is_some())];
        let head = EntryHead {
            change: change.into(),
            version: version.map_or(0, Version::to_u64).into(),
            expires_at: expires_at.unwrap_or(0).into(),
            whole_size: whole_size.unwrap_or(0).into(),
            size: U32::new(narrow(*size)),
            key_len: U16::new(narrow(key.len())),
            flags: flags.into_iter().filter_map(|(flag, is_set)| is_set.then_some(flag)).sum(),
        };
        out.extend_from_slice(head.as_bytes());
        out.extend_from_slice(key);
    }

    /// Takes one off the front of `bytes`, with the number of its change.
    fn take(bytes: &mut &[u8]) -> Option<(u64, Self)> {
        let head;
        (head, *bytes) = EntryHead::ref_from_prefix(bytes).ok()?;
        let has = |flag| head.flags & flag != 0;
        let entry = Self {
            key: bytes.split_off(..usize::from(head.key_len.get()))?.into(),
            version: Some(Version(head.version.get())).filter(|version| version.0 != 0),
            size: head.size.get() as usize,
            expires_at: has(EXPIRES).then(|| head.expires_at.get()),
            is_pinned: has(PINNED),
            whole_size: has(LISTS_PARTS).then(|| head.whole_size.get()),
        };
        ((1..=MAX_KEY).contains(&entry.key.len()) && entry.size <= MAX_VALUE && head.flags < 2 * LISTS_PARTS)
            .then(|| (head.change.get(), entry))
    }
}

impl FeedPage {
    /// No page is longer.
    pub const CAPACITY: usize = 256 << 10;

    pub fn encode(&self) -> Vec<u8> {
        let head = PageHead {
            session: self.session.into(),
            epoch: self.epoch.into(),
            listed_until: self.listed_until.into(),
            digests: U16::new(narrow(self.digests.len())),
            claimed: bitmap_of(&self.claimed),
            slots: bitmap_of(&self.slots),
        };
        let digests = Vec::from_iter(self.digests.iter().copied().map(U64::new));
        let mut bytes = [head.as_bytes(), digests.as_bytes()].concat();
        self.changes.iter().for_each(|(number, entry)| entry.encode(*number, &mut bytes));
        self.listing.iter().for_each(|entry| entry.encode(0, &mut bytes));
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let (head, rest) = PageHead::ref_from_prefix(bytes).map_err(|_| BAD)?;
        let (digests, mut rest) =
            <[U64]>::ref_from_prefix_with_elems(rest, head.digests.get().into()).map_err(|_| BAD)?;
        let mut page = Self {
            session: head.session.get(),
            epoch: head.epoch.get(),
            claimed: slots_in(&head.claimed),
            slots: slots_in(&head.slots),
            digests: digests.iter().map(|digest| digest.get()).collect(),
            listed_until: head.listed_until.get(),
            ..Self::default()
        };
        while !rest.is_empty() {
            match FeedEntry::take(&mut rest).ok_or(BAD)? {
                (0, entry) => page.listing.push(entry),
                change => page.changes.push(change),
            }
        }
        Ok(page)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_reads_back_unless_it_is_cut() {
        let stored = FeedEntry {
            key: b"foo"[..].into(),
            version: Some(Version(7)),
            size: 32,
            expires_at: Some(0),
            is_pinned: true,
            whole_size: Some(1 << 40),
        };
        let page = FeedPage {
            session: 9,
            epoch: 3,
            claimed: SlotSet::all(),
            slots: SlotSet::of(12_000..=12_182),
            digests: vec![0, u64::MAX],
            changes: vec![(5, FeedEntry::absent(b"{foo}gone"[..].into()))],
            listed_until: 77,
            listing: vec![stored],
        };
        let bytes = page.encode();
        assert_eq!(FeedPage::decode(&bytes), Ok(page));
        assert!(FeedPage::decode(&bytes[..bytes.len() - 1]).is_err());
    }

    #[test]
    fn the_longest_poll_and_confirmation_fit_a_request_and_read_back() {
        let level = vec![1..=Slot::LAST.0; FeedPoll::MOST_RUNS];
        let poll = FeedPoll {
            source: [1; 16],
            wanted: SlotSet::of(5..=70),
            level,
            list_from: Some(0),
            ..FeedPoll::default()
        };
        let changes = vec![8; FeedConfirm::MOST_CHANGES];
        let confirm = FeedConfirm { follower: [2; 16], session: 4, ends_poll: true, changes };
        assert!(poll.encode().len().max(confirm.encode().len()) <= MAX_FEED_MESSAGE);
        assert_eq!(FeedPoll::decode(&poll.encode()).as_ref(), Ok(&poll));
        assert_eq!(FeedConfirm::decode(&confirm.encode()), Ok(confirm));
        assert!(FeedPoll::decode(&FeedPoll { level: vec![0..=16_384], ..poll }.encode()).is_err());
    }
}
