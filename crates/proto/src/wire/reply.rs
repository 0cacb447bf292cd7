//! What a node answers.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

use super::{Frame, Head, Kind, Malformed, RequestId, Version};
use crate::checksum::{BlockCrcs, MAX_BLOCKS, block_crcs, crc32c, for_each_block_crc};
use crate::limits::{BLOCK, narrow};

const MAX_TEXT: usize = 3000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, TryFromBytes)]
#[repr(u16)]
pub enum Status {
    #[default]
    Ok = 0,
    NotFound = 1,
    ConditionFailed = 2,
    BufferTooSmall = 3,
    OutOfRange = 4,
    Invalid = 5,
    Full = 6,
    Corrupt = 7,
    Unavailable = 8,
    Io = 9,
    /// Also stands for any status that a later release adds, which may follow a write that happened.
    OutcomeUnknown = 10,
    /// The key belongs to the shard whose number is the reply's size. The reply's version is the map's epoch.
    Moved = 11,
    /// The key of a GET holds a file's list of parts.
    InParts = 12,
    /// The connection's token may only read.
    ReadOnly = 13,
    /// The node no longer takes the connection's token. The request may be sent again on a new connection.
    TokenWithdrawn = 14,
}

impl Status {
    pub fn because(self, text: impl Into<String>) -> Failure {
        Failure { status: self, text: text.into() }
    }
}

/// A status with its text: the cause and the fix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub status: Status,
    pub text: String,
}

/// Where a reply's payload belongs, and how to check it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Piece {
    /// In the client's buffer.
    pub offset: usize,
    pub len: usize,
    /// The bytes under the first CRC. Each later one covers 64 KiB, or what is left.
    pub first_block: usize,
    pub crcs: BlockCrcs,
}

impl Piece {
    pub fn of(offset: usize, payload: &[u8]) -> Self {
        let len = payload.len();
        Self { offset, len, first_block: len.min(BLOCK), crcs: BlockCrcs::of(payload) }
    }

    pub fn matches(&self, payload: &[u8]) -> bool {
        let cut = if self.first_block == BLOCK && payload.len() >= BLOCK { 0 } else { self.first_block };
        let Some((first, rest)) = payload.split_at_checked(cut) else { return false };
        let first = (!first.is_empty()).then(|| crc32c(first));
        first.into_iter().chain(block_crcs(rest)).eq(self.crcs.as_slice().iter().copied())
    }

    /// The same for a payload that lies in several places.
    pub fn matches_all<'a>(&self, payload: impl IntoIterator<Item = &'a [u8]>) -> bool {
        let (mut expected, mut all_match) = (self.crcs.as_slice().iter(), true);
        for_each_block_crc(self.first_block, payload, |crc| all_match &= expected.next() == Some(&crc));
        all_match && expected.next().is_none()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reply<'a> {
    pub id: RequestId,
    pub status: Status,
    /// Further replies to the same request follow.
    pub more: bool,
    pub version: Option<Version>,
    /// The whole value's size. LIST: the next cursor, or 0 at the end.
    pub size: u64,
    pub piece: Piece,
    /// GET: the position of the drive, for a client that finds the piece damaged.
    pub drive: usize,
    /// An error's text. A write with a deadline gets the node's clock here instead, unless it failed,
    /// and a STAT the value's [lifetime](super::Lifetime).
    pub text: &'a [u8],
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Fixed {
    id: U32,
    status: U16,
    more: u8,
    crc_count: u8,
    version: U64,
    size: U64,
    offset: U32,
    first_block: U32,
    drive: U32,
}

impl<'a> Reply<'a> {
    pub fn encode(&self) -> Head {
        let crcs = self.piece.crcs.as_slice();
        let fixed = Fixed {
            id: self.id.0.into(),
            status: (self.status as u16).into(),
            more: self.more.into(),
            crc_count: narrow(crcs.len()),
            version: self.version.map_or(0, Version::to_u64).into(),
            size: self.size.into(),
            offset: U32::new(narrow(self.piece.offset)),
            first_block: U32::new(narrow(self.piece.first_block)),
            drive: U32::new(narrow(self.drive)),
        };
        let mut encoded = [U32::ZERO; MAX_BLOCKS];
        encoded.iter_mut().zip(crcs).for_each(|(to, &crc)| to.set(crc));
        let text = &self.text[..self.text.len().min(MAX_TEXT)];
        let message = [fixed.as_bytes(), encoded[..crcs.len()].as_bytes(), text];
        Head::new(Kind::Reply, &message, self.piece.len)
    }

    pub fn decode(frame: &Frame<'a>) -> Result<Self, Malformed> {
        let bad = Malformed("bad reply");
        let (fixed, rest) = Fixed::ref_from_prefix(frame.message).map_err(|_| bad)?;
        let count = Some(usize::from(fixed.crc_count)).filter(|&count| count <= MAX_BLOCKS);
        let (crcs, text) = <[U32]>::ref_from_prefix_with_elems(rest, count.ok_or(bad)?).map_err(|_| bad)?;
        Ok(Self {
            id: RequestId(fixed.id.get()),
            status: Status::try_read_from_bytes(fixed.status.get().as_bytes())
                .unwrap_or(Status::OutcomeUnknown),
            more: fixed.more != 0,
            version: Some(Version(fixed.version.get())).filter(|version| version.0 != 0),
            size: fixed.size.get(),
            piece: Piece {
                offset: fixed.offset.get() as usize,
                len: frame.payload_len,
                first_block: fixed.first_block.get() as usize,
                crcs: crcs.iter().map(|crc| crc.get()).collect(),
            },
            drive: fixed.drive.get() as usize,
            text,
        })
    }
}

/// One key in the payload of a LIST reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listed<'a> {
    pub key: &'a [u8],
    pub version: Version,
    /// A file that is larger than this can say has [`u32::MAX`].
    pub size: u32,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct ListedFixed {
    version: U64,
    size: U32,
    key_len: U16,
}

impl<'a> Listed<'a> {
    pub const fn encoded_len(key_len: usize) -> usize {
        size_of::<ListedFixed>() + key_len
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        let key_len = U16::new(narrow(self.key.len()));
        let fixed = ListedFixed { version: self.version.0.into(), size: self.size.into(), key_len };
        out.extend_from_slice(fixed.as_bytes());
        out.extend_from_slice(self.key);
    }

    pub fn decode_all(mut bytes: &'a [u8]) -> Result<Vec<Self>, Malformed> {
        let bad = Malformed("bad listing");
        let mut all = Vec::new();
        while !bytes.is_empty() {
            let (fixed, rest) = ListedFixed::ref_from_prefix(bytes).map_err(|_| bad)?;
            let key;
            (key, bytes) = rest.split_at_checked(fixed.key_len.get().into()).ok_or(bad)?;
            all.push(Self { key, version: Version(fixed.version.get()), size: fixed.size.get() });
        }
        Ok(all)
    }
}
