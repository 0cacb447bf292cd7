//! The 4 KiB page that journals and checkpoints are made of: a header, then bytes of entries.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use nvmerail_proto::checksum::crc32c;
use nvmerail_proto::limits::{PAGE, narrow};

pub const PAGE_BODY: usize = PAGE - size_of::<Encoded>();

/// Every structure on a drive starts with four bytes of magic and the CRC of what follows them.
pub fn stamp_crc(bytes: &mut [u8]) -> u32 {
    let crc = crc32c(&bytes[8..]);
    bytes[4..8].copy_from_slice(&crc.to_le_bytes());
    crc
}

pub fn has_valid_crc(bytes: &[u8]) -> bool {
    bytes[4..8] == crc32c(&bytes[8..]).to_le_bytes()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageKind {
    Journal,
    CheckpointHead,
    CheckpointBody,
}

impl PageKind {
    fn magic(self) -> [u8; 4] {
        *match self {
            Self::Journal => b"NVRJ",
            Self::CheckpointHead => b"NVRH",
            Self::CheckpointBody => b"NVRC",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PageHeader {
    /// Journal: the count of pages before it since format. Checkpoint: its place in the area.
    pub sequence: u64,
    /// Journal: the first page of its batch; all before that were durable. Checkpoint: its number.
    pub group: u64,
    pub epoch: u32,
    /// Journal: the CRC of the page before it.
    pub previous_crc: u32,
    /// Journal: it is the last page of its batch.
    pub ends_group: bool,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Encoded {
    magic: [u8; 4],
    crc: U32,
    drive: [u8; 16],
    sequence: U64,
    group: U64,
    epoch: U32,
    previous_crc: U32,
    used: U16,
    ends_group: U16,
    reserved: [u8; 12],
}

/// An intact page of this drive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Page<'a> {
    pub header: PageHeader,
    pub crc: u32,
    pub body: &'a [u8],
}

impl PageHeader {
    /// Fills `page`, and returns its CRC.
    pub fn seal(&self, kind: PageKind, drive: Uuid, body: &[u8], page: &mut [u8]) -> u32 {
        let encoded = Encoded {
            magic: kind.magic(),
            crc: 0.into(),
            drive: drive.0,
            sequence: self.sequence.into(),
            group: self.group.into(),
            epoch: self.epoch.into(),
            previous_crc: self.previous_crc.into(),
            used: U16::new(narrow(body.len())),
            ends_group: u16::from(self.ends_group).into(),
            reserved: [0; 12],
        };
        assert_eq!(page.len(), PAGE);
        let (header, rest) = page.split_at_mut(size_of::<Encoded>());
        let (used, padding) = rest.split_at_mut(body.len());
        header.copy_from_slice(encoded.as_bytes());
        used.copy_from_slice(body);
        padding.fill(0);
        stamp_crc(page)
    }
}

impl<'a> Page<'a> {
    pub fn open(kind: PageKind, drive: Uuid, page: &'a [u8]) -> Option<Self> {
        let (encoded, rest) = Encoded::ref_from_prefix(page).ok()?;
        if encoded.magic != kind.magic() || encoded.drive != drive.0 || !has_valid_crc(page) {
            return None;
        }
        let header = PageHeader {
            sequence: encoded.sequence.get(),
            group: encoded.group.get(),
            epoch: encoded.epoch.get(),
            previous_crc: encoded.previous_crc.get(),
            ends_group: encoded.ends_group != 0,
        };
        Some(Self { header, crc: encoded.crc.get(), body: rest.get(..encoded.used.get().into())? })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Uuid(pub [u8; 16]);
