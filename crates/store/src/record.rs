//! What shows that a record is the right one, and whole: its header page, or for a headerless value the
//! checksum in its entry.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::extent::HEADER_FIELDS;
use crate::page::{Uuid, has_valid_crc, stamp_crc};
use crate::{Record, SortKey, Summary};
use nvmerail_proto::checksum::{BlockCrcs, MAX_BLOCKS, crc32c};
use nvmerail_proto::limits::{BLOCK, narrow};
use nvmerail_proto::offset::ValueOffset;

const MAGIC: [u8; 4] = *b"NVRR";

/// The key follows, and then a payload that fits.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Encoded {
    magic: [u8; 4],
    /// Of the rest of this struct and the key.
    crc: U32,
    identity: Identity,
    block_crcs: [U32; MAX_BLOCKS],
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Identity {
    drive: [u8; 16],
    version: U64,
    value_size: U32,
    offset: U32,
    len: U32,
    key_len: U16,
    reserved: [u8; 18],
}

const _: () = assert!(size_of::<Encoded>() == HEADER_FIELDS);

/// What was wrong with a record that a drive returned.
#[derive(Clone, Copy, Debug, thiserror::Error, PartialEq, Eq)]
pub enum Damage {
    #[error("its header fails its CRC")]
    Header,
    #[error("the drive returned another record, so a write was lost or misplaced")]
    WrongRecord,
    #[error("the block at byte {} of the value fails its CRC", .0.0)]
    Block(ValueOffset),
}

/// Of a headerless value, which is one block.
///
/// All data that ends in its own CRC32C has the same CRC32C, so that alone would let the old contents of
/// a page pass for the new after a lost write. A sum has carries, which no CRC can cancel.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Checksum {
    crc: U32,
    sum: U16,
}

impl Checksum {
    pub fn new(crc: u32, payload: &[u8]) -> Self {
        Self { crc: crc.into(), sum: folded_sum(payload).into() }
    }
}

#[inline]
fn folded_sum(payload: &[u8]) -> u16 {
    let (words, rest) = payload.as_chunks();
    let last = rest.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
    let sum = words.iter().fold(last, |sum, &word| sum.wrapping_add(u64::from_le_bytes(word)));
    (sum.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48) as u16
}

/// What one record of one value must hold. A headerless value is checked as a whole.
pub struct RecordCheck<'a> {
    pub(super) drive: Uuid,
    pub(super) value: &'a Summary,
    pub(super) record: &'a Record,
}

impl<'a> RecordCheck<'a> {
    fn identity(&self) -> Identity {
        Identity {
            drive: self.drive.0,
            version: self.value.version.0.into(),
            value_size: self.value.size.into(),
            offset: U32::new(narrow(self.record.offset.0)),
            len: U32::new(narrow(self.record.len)),
            key_len: self.value.key_len.into(),
            reserved: [0; 18],
        }
    }

    #[inline]
    pub fn payload_start(&self) -> usize {
        self.value.payload_start(self.record)
    }

    /// Completes a record whose payload is in place. The padding is zeroed, since the buffer last
    /// held another request's bytes.
    pub fn seal(&self, key: &[u8], crcs: impl FnOnce(&[u8]) -> BlockCrcs, record: &mut [u8]) {
        let (header, rest) = record.split_at_mut(self.payload_start());
        let (payload, padding) = rest.split_at_mut(self.record.len);
        padding.fill(0);
        if self.record.has_header {
            let mut block_crcs = [U32::ZERO; MAX_BLOCKS];
            block_crcs.iter_mut().zip(crcs(payload).as_slice()).for_each(|(to, &crc)| to.set(crc));
            let encoded = Encoded { magic: MAGIC, crc: 0.into(), identity: self.identity(), block_crcs };
            let (used, padding) = header.split_at_mut(HEADER_FIELDS + key.len());
            used[..HEADER_FIELDS].copy_from_slice(encoded.as_bytes());
            used[HEADER_FIELDS..].copy_from_slice(key);
            padding.fill(0);
            stamp_crc(used);
        }
    }

    /// Checks all of a record.
    pub fn check_whole(&self, record: &[u8]) -> Result<(), Damage> {
        let stored = self.stored_crcs(record)?;
        let (offset, len) = match self.record.has_header {
            true => (self.record.offset, self.record.len),
            false => (ValueOffset(0), self.value.size()),
        };
        let payload = &record[self.payload_start()..][..len];
        let found = BlockCrcs::of(payload);
        let wrong = found.as_slice().iter().zip(stored).position(|(&found, stored)| found != stored.get());
        wrong.map_or_else(|| self.check_sum(payload), |block| Err(Damage::Block(offset + block * BLOCK)))
    }

    /// For a payload whose CRCs are checked as well, if only by the client.
    #[inline]
    pub fn check_sum(&self, payload: &[u8]) -> Result<(), Damage> {
        match self.value.checksum.filter(|checksum| checksum.sum != folded_sum(payload)) {
            None => Ok(()),
            Some(checksum) if checksum.crc == crc32c(payload) => Err(Damage::WrongRecord),
            Some(_) => Err(Damage::Block(ValueOffset(0))),
        }
    }

    /// Checks the header at the start of `record`, if it has one, and returns the payload's CRCs.
    #[inline(always)]
    pub fn stored_crcs(&self, record: &'a [u8]) -> Result<&'a [U32], Damage> {
        if let Some(checksum) = &self.value.checksum {
            return Ok(std::slice::from_ref(&checksum.crc));
        }
        let (encoded, rest) = Encoded::ref_from_prefix(record).map_err(|_| Damage::Header)?;
        let key = rest.get(..encoded.identity.key_len.get().into()).ok_or(Damage::Header)?;
        if encoded.magic != MAGIC || !has_valid_crc(&record[..HEADER_FIELDS + key.len()]) {
            return Err(Damage::Header);
        }
        if encoded.identity.as_bytes() != self.identity().as_bytes()
            || SortKey::hash_part_of(key) != self.value.sort_key.hash_part()
        {
            return Err(Damage::WrongRecord);
        }
        Ok(&encoded.block_crcs[..self.record.len.div_ceil(BLOCK)])
    }
}
