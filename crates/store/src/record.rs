//! The header page of a record. It says whose payload follows and carries that payload's CRCs.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::page::{Uuid, has_valid_crc, stamp_crc};
use crate::value::HEADER_FIELDS;
use crate::{Draft, Record, Value};
use nvmerail_proto::checksum::{BlockCrcs, MAX_BLOCKS};
use nvmerail_proto::limits::{BLOCK, PAGE, narrow};
use nvmerail_proto::offset::ValueOffset;
use nvmerail_proto::wire::Version;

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

/// The header that one record of one value must have.
pub struct RecordHeader<'a> {
    drive: Uuid,
    key: &'a [u8],
    version: Version,
    value_size: usize,
    pub(super) record: &'a Record,
}

/// Where a record's payload starts, from the start of the record.
pub fn payload_start(key: &[u8], is_inline: bool) -> usize {
    if is_inline { HEADER_FIELDS + key.len() } else { PAGE }
}

impl<'a> RecordHeader<'a> {
    #[inline(always)]
    pub(super) fn of(drive: Uuid, value: &'a Value, record: &'a Record) -> Self {
        Self { drive, key: value.key(), version: value.version(), value_size: value.size(), record }
    }

    pub(super) fn of_draft(drive: Uuid, draft: &'a Draft, record: &'a Record) -> Self {
        Self { drive, key: draft.key(), version: draft.version, value_size: draft.size(), record }
    }

    fn identity(&self) -> Identity {
        Identity {
            drive: self.drive.0,
            version: self.version.0.into(),
            value_size: U32::new(narrow(self.value_size)),
            offset: U32::new(narrow(self.record.offset.0)),
            len: U32::new(narrow(self.record.len)),
            key_len: U16::new(narrow(self.key.len())),
            reserved: [0; 18],
        }
    }

    fn key_end(&self) -> usize {
        size_of::<Encoded>() + self.key.len()
    }

    pub fn payload_start(&self) -> usize {
        payload_start(self.key, self.record.is_inline())
    }

    /// Completes a record whose payload is in place. The padding is zeroed, since the buffer last
    /// held another request's bytes.
    pub fn seal(&self, crcs: &BlockCrcs, record: &mut [u8]) {
        let mut block_crcs = [U32::ZERO; MAX_BLOCKS];
        block_crcs.iter_mut().zip(crcs.as_slice()).for_each(|(to, &crc)| to.set(crc));
        let encoded = Encoded { magic: MAGIC, crc: 0.into(), identity: self.identity(), block_crcs };
        record[..size_of::<Encoded>()].copy_from_slice(encoded.as_bytes());
        record[size_of::<Encoded>()..self.key_end()].copy_from_slice(self.key);
        record[self.key_end()..self.payload_start()].fill(0);
        record[self.payload_start() + self.record.len..].fill(0);
        stamp_crc(&mut record[..self.key_end()]);
    }

    /// Checks a whole record: its header and every block.
    pub fn check_whole(&self, record: &[u8]) -> Result<(), Damage> {
        let stored = self.check(&record[..PAGE])?;
        let found = BlockCrcs::of(&record[self.payload_start()..][..self.record.len]);
        let wrong = found.as_slice().iter().zip(stored).position(|(&found, stored)| found != stored.get());
        wrong.map_or(Ok(()), |block| Err(Damage::Block(self.record.offset + block * BLOCK)))
    }

    /// Checks a header page against the index, and returns the payload's CRCs.
    #[inline(always)]
    pub fn check<'p>(&self, page: &'p [u8]) -> Result<&'p [U32], Damage> {
        let (encoded, rest) = Encoded::ref_from_prefix(page).map_err(|_| Damage::Header)?;
        let key = rest.get(..encoded.identity.key_len.get().into()).ok_or(Damage::Header)?;
        if encoded.magic != MAGIC || !has_valid_crc(&page[..size_of::<Encoded>() + key.len()]) {
            return Err(Damage::Header);
        }
        if encoded.identity.as_bytes() != self.identity().as_bytes() || key != self.key {
            return Err(Damage::WrongRecord);
        }
        Ok(&encoded.block_crcs[..self.record.len.div_ceil(BLOCK)])
    }
}
