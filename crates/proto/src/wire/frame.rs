//! Frames: a checksummed head (prefix and message), then an optional payload.

use smallvec::SmallVec;
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

use super::{MAX_HEAD, MAX_INLINE, Malformed, RequestId};
use crate::checksum::crc32c;
use crate::limits::{CHUNK, narrow};

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u16)]
pub enum Kind {
    Proof = 1,
    Welcome = 2,
    Denied = 3,
    Request = 4,
    Reply = 5,
    /// TCP: the node asks for a part of a PUT.
    Pull = 6,
    /// TCP: the client answers a pull.
    Data = 7,
    /// RDMA: carries nothing but the prefix's `receives`.
    Credit = 8,
    /// The node's last frame: why it ends the connection, in UTF-8.
    Goodbye = 9,
    /// The client gives a late write a new deadline.
    Renew = 10,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Prefix {
    /// Outside the CRC, because it is filled in at the moment of sending.
    receives: U32,
    crc: U32,
    kind: U16,
    message_len: U16,
    payload_len: U32,
}

const PREFIX: usize = size_of::<Prefix>();
const CHECKED_FROM: usize = 8;

/// An encoded prefix and message. A GET's request and replies fit without the heap.
///
/// The default has no bytes, and stands before the further pieces of a payload.
#[derive(Clone, Debug, Default)]
pub struct Head(SmallVec<[u8; 160]>);

impl Head {
    pub fn new(kind: Kind, message: &[&[u8]], payload_len: usize) -> Self {
        let prefix = Prefix {
            receives: 0.into(),
            crc: 0.into(),
            kind: (kind as u16).into(),
            message_len: U16::new(narrow(message.iter().map(|part| part.len()).sum::<usize>())),
            payload_len: U32::new(narrow(payload_len)),
        };
        let mut bytes = SmallVec::from_slice(prefix.as_bytes());
        message.iter().for_each(|part| bytes.extend_from_slice(part));
        assert!(bytes.len() <= MAX_HEAD);
        let crc = crc32c(&bytes[CHECKED_FROM..]);
        bytes[4..CHECKED_FROM].copy_from_slice(&crc.to_le_bytes());
        Self(bytes)
    }

    /// Tells an RDMA peer that this many more receives have been posted.
    pub fn grant(&mut self, receives: u32) {
        self.0[..4].copy_from_slice(&receives.to_le_bytes());
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    pub kind: Kind,
    pub receives: u32,
    pub message: &'a [u8],
    pub payload_len: usize,
    /// The payload if it is at most [`MAX_INLINE`]; otherwise empty, and it travels apart.
    pub inline: &'a [u8],
}

impl<'a> Frame<'a> {
    /// Parses the frame at the start of `bytes`; `None` if its end has not arrived.
    pub fn parse(bytes: &'a [u8]) -> Result<Option<Self>, Malformed> {
        let Ok((prefix, _)) = Prefix::ref_from_prefix(bytes) else { return Ok(None) };
        let kind = Kind::try_read_from_bytes(prefix.kind.get().as_bytes()).ok();
        let kind = kind.ok_or(Malformed("unknown frame kind"))?;
        let head_len = PREFIX + usize::from(prefix.message_len.get());
        let payload_len = prefix.payload_len.get() as usize;
        if head_len > MAX_HEAD || payload_len > CHUNK {
            return Err(Malformed("oversized frame"));
        }
        let Some((head, rest)) = bytes.split_at_checked(head_len) else { return Ok(None) };
        if crc32c(&head[CHECKED_FROM..]) != prefix.crc.get() {
            return Err(Malformed("a frame failed its checksum"));
        }
        let inline = rest.get(..if payload_len <= MAX_INLINE { payload_len } else { 0 });
        Ok(inline.map(|inline| Self {
            kind,
            receives: prefix.receives.get(),
            message: &head[PREFIX..],
            payload_len,
            inline,
        }))
    }

    /// The bytes that [`parse`](Self::parse) used.
    pub fn parsed_len(&self) -> usize {
        PREFIX + self.message.len() + self.inline.len()
    }

    pub fn has_bulk(&self) -> bool {
        self.payload_len > MAX_INLINE
    }
}

/// The message of a pull, and of the data that answers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    pub id: RequestId,
    pub offset: usize,
    pub len: usize,
}

impl Transfer {
    pub fn encode(&self, kind: Kind) -> Head {
        let fields = [self.id.0, narrow(self.offset), narrow(self.len)].map(U32::new);
        Head::new(kind, &[fields.as_bytes()], if kind == Kind::Data { self.len } else { 0 })
    }

    pub fn decode(frame: &Frame<'_>) -> Result<Self, Malformed> {
        let fields = <[U32; 3]>::read_from_bytes(frame.message);
        let [id, offset, len] = fields.map_err(|_| Malformed("bad transfer"))?.map(U32::get);
        let transfer = Self { id: RequestId(id), offset: offset as usize, len: len as usize };
        let payload_len = if frame.kind == Kind::Data { transfer.len } else { 0 };
        if transfer.len > CHUNK || frame.payload_len != payload_len {
            return Err(Malformed("bad transfer length"));
        }
        Ok(transfer)
    }
}
