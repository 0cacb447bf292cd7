//! The order of keys in an index and in a listing: by hash slot, and then by hash.

use nvmerail_proto::placement::KeyHash;
use nvmerail_proto::slots::{SLOTS, Slot};

const SLOT_BITS: u32 = SLOTS.ilog2();

/// A key's slot above the top bits of its hash. It is the same on every drive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct SortKey(pub u64);

impl SortKey {
    /// The low bits that a cursor leaves out, so that it is exact as a double, which is what many Redis
    /// clients make of it.
    pub(super) const BELOW_A_CURSOR: u32 = 12;

    #[inline]
    pub fn of(key: &[u8]) -> Self {
        Self::new(Slot::of(key), KeyHash::of(key))
    }

    #[inline]
    pub fn new(slot: Slot, hash: KeyHash) -> Self {
        Self(u64::from(slot.0) << (64 - SLOT_BITS) | hash.0 >> SLOT_BITS)
    }

    pub fn first_of(slot: Slot) -> Self {
        Self::new(slot, KeyHash(0))
    }

    pub fn last_of(slot: Slot) -> Self {
        Self::new(slot, KeyHash(u64::MAX))
    }

    #[inline]
    pub fn slot(self) -> Slot {
        Slot((self.0 >> (64 - SLOT_BITS)) as u16)
    }

    /// For hash tables. Unlike the top bits, it is even when all keys share a slot.
    #[inline]
    pub fn table_hash(self) -> u64 {
        self.0.rotate_left(32)
    }

    /// The part of it that comes from the hash, which is cheaper to work out than the slot.
    #[inline]
    pub(super) fn hash_part(self) -> u64 {
        self.0 << SLOT_BITS >> SLOT_BITS
    }

    #[inline]
    pub(super) fn hash_part_of(key: &[u8]) -> u64 {
        KeyHash::of(key).0 >> SLOT_BITS
    }

    pub(super) fn cursor(self) -> u64 {
        self.0 >> Self::BELOW_A_CURSOR
    }

    /// `None` past the last key.
    pub(super) fn at_cursor(cursor: u64) -> Option<Self> {
        cursor.checked_mul(1 << Self::BELOW_A_CURSOR).map(Self)
    }
}
