//! The deadline of a write, which keeps one that its client has given up on from landing later.

use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Frame, Head, Kind, Malformed, RequestId};

/// A reading of one shard's monotonic clock, in nanoseconds. It means nothing to another shard, or after a restart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(NonZeroU64);

impl Timestamp {
    /// The reading at `now` of a clock that started at `epoch`.
    pub fn at(epoch: Instant, now: Instant) -> Self {
        Self(NonZeroU64::MIN).plus(now.saturating_duration_since(epoch))
    }

    pub fn plus(self, time: Duration) -> Self {
        Self(self.0.saturating_add(time.as_nanos().try_into().unwrap_or(u64::MAX)))
    }

    /// On the wire, 0 stands for none.
    pub fn from_u64(nanoseconds: u64) -> Option<Self> {
        NonZeroU64::new(nanoseconds).map(Self)
    }

    pub fn to_u64(self) -> u64 {
        self.0.get()
    }

    pub fn encode(self) -> [u8; 8] {
        self.to_u64().to_le_bytes()
    }

    /// From the start of `bytes`.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        Self::from_u64(u64::from_le_bytes(*bytes.first_chunk()?))
    }
}

/// A new deadline for a write that the node has reported as late.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Renewal {
    pub id: RequestId,
    pub deadline: Timestamp,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Encoded {
    id: U32,
    deadline: U64,
}

impl Renewal {
    pub fn encode(&self) -> Head {
        let encoded = Encoded { id: self.id.0.into(), deadline: self.deadline.to_u64().into() };
        Head::new(Kind::Renew, &[encoded.as_bytes()], 0)
    }

    pub fn decode(frame: &Frame<'_>) -> Result<Self, Malformed> {
        let bad = Malformed("bad renewal");
        let Encoded { id, deadline } = Encoded::read_from_bytes(frame.message).map_err(|_| bad)?;
        let deadline = Timestamp::from_u64(deadline.get()).filter(|_| frame.payload_len == 0).ok_or(bad)?;
        Ok(Self { id: RequestId(id.get()), deadline })
    }
}
