//! What a client asks.

use std::ops::RangeInclusive;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

use super::feed::MAX_FEED_MESSAGE;
use super::{Frame, Head, Kind, MAX_INLINE, Malformed, RequestId, Retention, Segment, Timestamp, Version};
use crate::limits::{MAX_BUFFERS, MAX_KEY, narrow};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum Op {
    /// One that a later release added. It is refused, and the connection lives on.
    #[default]
    Unknown = 0,
    Get = 1,
    Put = 2,
    Delete = 3,
    Stat = 4,
    List = 5,
    Status = 6,
    Replace = 7,
    Map = 8,
    /// Bytes from memory, with no drive and no CRC pass behind them.
    Probe = 9,
    Hardware = 10,
    /// A STAT that counts as a use in a cache.
    Touch = 11,
    /// Reads a file's [list of parts](crate::parts::PartList). On any other value it is a STAT.
    GetPartList = 12,
    PutPartList = 13,
    /// The only PUT that may store an [upload's](crate::parts::UploadId) record or part, which listings leave out.
    PutUpload = 16,
    /// A backup or a learner [asks](super::FeedPoll) what it has to copy next.
    Feed = 17,
    /// One shard's GET from another. It reads one version of any kind of value, whoever serves its slot.
    Copy = 18,
    /// The whole map as etcd has it, as far as the shard knows.
    Cluster = 19,
    /// Adds a drive to a shard, or removes one.
    Resize = 20,
    /// A backup or a learner [says](super::FeedConfirm) which changes it has made durable.
    Confirm = 21,
    /// Changes when a value expires. The value keeps its version.
    Expire = 22,
    /// The number of the shard's keys. This and those below are for Redis commands, and have no code on the wire.
    Count = 64,
    /// Deletes all of the shard's keys.
    Flush = 65,
    /// A STAT whose size is what the value takes on its drive.
    Footprint = 66,
}

/// What a GET and a PUT with [segments](super::Segment) have in place of their own codes.
const GET_SCATTERED: u8 = 14;
const PUT_GATHERED: u8 = 15;
/// Added to the code of a request that has a [`Retention`] before its key.
const HAS_RETENTION: u8 = 128;

impl Op {
    /// Whether it is about one key, and so belongs to that key's shard.
    pub fn is_on_key(self) -> bool {
        matches!(
            self,
            Self::Get | Self::Stat | Self::Touch | Self::GetPartList | Self::Copy | Self::Footprint
        ) || self.is_write()
    }

    pub fn is_put(self) -> bool {
        matches!(self, Self::Put | Self::PutPartList | Self::PutUpload)
    }

    pub fn is_write(self) -> bool {
        self.is_put() || matches!(self, Self::Delete | Self::Expire)
    }

    /// How long its key may be.
    #[inline]
    pub fn key_lens(self) -> RangeInclusive<usize> {
        let most = if matches!(self, Self::Feed | Self::Confirm) { MAX_FEED_MESSAGE } else { MAX_KEY };
        usize::from(self.is_on_key() || matches!(self, Self::Replace | Self::Resize))..=most
    }

    pub fn only_reads(self) -> bool {
        !self.is_write()
            && !matches!(
                self,
                Self::Unknown | Self::Replace | Self::Feed | Self::Confirm | Self::Resize | Self::Flush
            )
    }
}

/// What must be true of a key for an operation to go ahead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Condition {
    /// Nothing.
    #[default]
    Always,
    /// The key has no value. For PUT only.
    IfAbsent,
    /// The key's value has this version.
    IfVersion(Version),
    /// The key has a value. For PUT only.
    IfPresent,
}

impl Condition {
    #[doc(hidden)]
    pub fn holds_for(self, current: Option<Version>) -> bool {
        match self {
            Self::Always => true,
            Self::IfAbsent => current.is_none(),
            Self::IfVersion(wanted) => current == Some(wanted),
            Self::IfPresent => current.is_some(),
        }
    }
}

/// A client's registered buffer, as its NIC knows it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    pub address: u64,
    pub key: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Request<'a> {
    pub id: RequestId,
    pub op: Op,
    pub condition: Condition,
    pub retention: Retention,
    /// LIST: the prefix.
    pub key: &'a [u8],
    /// GET: the first byte. LIST: the cursor. A write: the [deadline](Self::deadline).
    pub offset: u64,
    /// GET: the most bytes. PUT: the value's size. LIST: the most keys.
    pub length: u64,
    /// The size of the buffer that takes the reply's payload.
    pub capacity: usize,
    pub remote: Remote,
    /// `remote` then holds the number and the CRC of the [segments](super::Segment).
    pub has_segments: bool,
    /// PUT: one digest per MiB.
    pub digests: &'a [[u8; 4]],
}

/// What a REPLACE asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Replacement {
    /// The new drive's name in the node's config.
    pub drive: String,
    pub position: Option<usize>,
    pub destroy: bool,
}

impl Replacement {
    pub fn of(request: &Request<'_>) -> Self {
        let drive = String::from_utf8_lossy(request.key).into_owned();
        Self { drive, position: request.offset.checked_sub(1).map(narrow), destroy: request.length == 1 }
    }

    /// A request's `offset` and `length`.
    pub fn fields(&self) -> (u64, u64) {
        (self.position.map_or(0, |position| position as u64 + 1), self.destroy.into())
    }
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Fixed {
    id: U32,
    op: u8,
    condition: u8,
    key_len: U16,
    version: U64,
    offset: U64,
    length: U64,
    capacity: U32,
    remote_key: U32,
    remote_address: U64,
}

impl<'a> Request<'a> {
    /// The bytes of value that travel with the request.
    pub fn inline_len(&self) -> usize {
        if self.op.is_put() && self.length <= MAX_INLINE as u64 { narrow(self.length) } else { 0 }
    }

    fn payload_len(&self) -> usize {
        if self.has_segments {
            narrow::<usize, _>(self.remote.address) * size_of::<Segment>()
        } else {
            self.inline_len()
        }
    }

    /// The time after which a write may not be ordered among the commits, if it has one.
    pub fn deadline(&self) -> Option<Timestamp> {
        Timestamp::from_u64(self.offset).filter(|_| self.op.is_write())
    }

    pub fn encode(&self) -> Head {
        let (condition, version) = match self.condition {
            Condition::Always => (0, 0),
            Condition::IfAbsent => (1, 0),
            Condition::IfVersion(version) => (2, version.0),
            Condition::IfPresent => (3, 0),
        };
        let retention = &self.retention.encode()[..self.retention.encoded_len()];
        let fixed = Fixed {
            id: self.id.0.into(),
            op: match self.op {
                Op::Get if self.has_segments => GET_SCATTERED,
                Op::Put if self.has_segments => PUT_GATHERED,
                op => op as u8,
            } + if retention.is_empty() { 0 } else { HAS_RETENTION },
            condition,
            key_len: U16::new(narrow(self.key.len())),
            version: version.into(),
            offset: self.offset.into(),
            length: self.length.into(),
            capacity: U32::new(narrow(self.capacity)),
            remote_key: self.remote.key.into(),
            remote_address: self.remote.address.into(),
        };
        let message = [fixed.as_bytes(), retention, self.key, self.digests.as_flattened()];
        Head::new(Kind::Request, &message, self.payload_len())
    }

    pub fn decode(frame: &Frame<'a>) -> Result<Self, Malformed> {
        let short = Malformed("short request");
        let (fixed, mut rest) = Fixed::ref_from_prefix(frame.message).map_err(|_| short)?;
        let code = fixed.op % HAS_RETENTION;
        let retention = if fixed.op == code { Retention::default() } else { Retention::take(&mut rest)? };
        let (key, digests) = rest.split_at_checked(fixed.key_len.get().into()).ok_or(short)?;
        let request = Self {
            id: RequestId(fixed.id.get()),
            op: match code {
                GET_SCATTERED => Op::Get,
                PUT_GATHERED => Op::Put,
                _ if code >= Op::Count as u8 => Op::Unknown,
                _ => Op::try_read_from_bytes(&[code]).unwrap_or_default(),
            },
            has_segments: matches!(code, GET_SCATTERED | PUT_GATHERED),
            retention,
            condition: match fixed.condition {
                0 => Condition::Always,
                1 => Condition::IfAbsent,
                2 => Condition::IfVersion(Version(fixed.version.get())),
                3 => Condition::IfPresent,
                _ => return Err(Malformed("unknown condition")),
            },
            key,
            offset: fixed.offset.get(),
            length: fixed.length.get(),
            capacity: fixed.capacity.get() as usize,
            remote: Remote { address: fixed.remote_address.get(), key: fixed.remote_key.get() },
            digests: digests.as_chunks().0,
        };
        if request.has_segments && (request.remote.address > MAX_BUFFERS as u64 || request.inline_len() > 0) {
            return Err(Malformed("a request has too many segments, or needs none"));
        }
        if frame.payload_len != request.payload_len() {
            return Err(Malformed("a request's payload has the wrong size"));
        }
        Ok(request)
    }
}
