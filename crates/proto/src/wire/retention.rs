//! How long a value is kept: what a write asks for, and what a STAT tells. Times travel as milliseconds.

use std::time::{Duration, SystemTime};

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Malformed;
use crate::limits::narrow;

/// The latest time that Redis can name.
const LATEST: u64 = i64::MAX.cast_unsigned();

/// When a value expires, by its node's wall clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Expiry {
    /// It stays until it is deleted or evicted.
    #[default]
    Never,
    /// This long after the write takes effect, rounded up to a millisecond.
    After(Duration),
    /// At this time.
    At(SystemTime),
    /// When the key's old value would have. The new value keeps that one's pin too.
    Keep,
}

fn milliseconds(time: Duration) -> u64 {
    narrow(time.as_nanos().div_ceil(1_000_000).min(LATEST.into()))
}

fn time_of(milliseconds: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis(milliseconds)
}

impl Expiry {
    /// From a stored time.
    #[doc(hidden)]
    pub fn of(expires_at: Option<u64>) -> Self {
        expires_at.map_or(Self::Never, |time| Self::At(time_of(time)))
    }

    /// The time to store, for a key whose value has expired at `old` so far.
    #[doc(hidden)]
    pub fn resolve(self, now: u64, old: Option<u64>) -> Option<u64> {
        match self {
            Self::Never => None,
            Self::After(_) => Some(LATEST.min(now + self.encode().1)),
            Self::At(_) => Some(self.encode().1),
            Self::Keep => old,
        }
    }

    fn encode(self) -> (u8, u64) {
        match self {
            Self::Never => (0, 0),
            Self::After(time) => (1, milliseconds(time)),
            Self::At(time) => {
                (2, milliseconds(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()))
            }
            Self::Keep => (3, 0),
        }
    }
}

/// What must be true for an EXPIRE to go ahead. A value that never expires counts as expiring last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ExpiryCondition(pub u8);

impl ExpiryCondition {
    pub const IF_NONE: u8 = 1;
    pub const IF_SOME: u8 = 2;
    pub const IF_LATER: u8 = 4;
    pub const IF_EARLIER: u8 = 8;

    pub fn holds_for(self, old: Option<u64>, new: Option<u64>) -> bool {
        let order = new.unwrap_or(u64::MAX).cmp(&old.unwrap_or(u64::MAX));
        [
            (Self::IF_NONE, old.is_none()),
            (Self::IF_SOME, old.is_some()),
            (Self::IF_LATER, order.is_gt()),
            (Self::IF_EARLIER, order.is_lt()),
        ]
        .into_iter()
        .all(|(flag, holds)| holds || self.0 & flag == 0)
    }
}

/// What a PUT or an EXPIRE asks for. The default takes no bytes in a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Retention {
    pub expiry: Expiry,
    /// Only a PUT sets it.
    pub is_pinned: bool,
    pub only: ExpiryCondition,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct EncodedRetention {
    time: U64,
    kind: u8,
    is_pinned: u8,
    only: u8,
    reserved: u8,
}

impl Retention {
    pub const KEEP: Self = Self { expiry: Expiry::Keep, is_pinned: false, only: ExpiryCondition(0) };

    pub fn of(expiry: Expiry) -> Self {
        Self { expiry, ..Self::default() }
    }

    #[inline]
    pub fn encoded_len(&self) -> usize {
        if *self == Self::default() { 0 } else { size_of::<EncodedRetention>() }
    }

    pub(super) fn encode(&self) -> [u8; size_of::<EncodedRetention>()] {
        let ((kind, time), is_pinned) = (self.expiry.encode(), self.is_pinned.into());
        zerocopy::transmute!(EncodedRetention {
            time: time.into(),
            kind,
            is_pinned,
            only: self.only.0,
            reserved: 0
        })
    }

    /// Takes it off the front of `bytes`.
    pub(super) fn take(bytes: &mut &[u8]) -> Result<Self, Malformed> {
        let bad = Malformed("bad expiry or pin");
        let own = bytes.split_off(..size_of::<EncodedRetention>()).ok_or(bad)?;
        let EncodedRetention { time, kind, is_pinned, only, .. } =
            EncodedRetention::read_from_bytes(own).or(Err(bad))?;
        let expiry = match kind {
            1 => Expiry::After(Duration::from_millis(time.get())),
            2 => Expiry::of(Some(time.get())),
            3 => Expiry::Keep,
            _ => Expiry::Never,
        };
        let retention = Self { expiry, is_pinned: is_pinned == 1, only: ExpiryCondition(only % 16) };
        // What it does not understand must not be dropped, or a value would outlive its time.
        (retention.encode()[..retention.encoded_len()] == *own).then_some(retention).ok_or(bad)
    }
}

/// When a stored value expires, and whether it is pinned.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Lifetime {
    expires_at: U64,
    ttl: U64,
    expires: u8,
    is_pinned: u8,
}

impl Lifetime {
    #[doc(hidden)]
    pub fn new(expires_at: Option<u64>, is_pinned: bool, now: u64) -> Self {
        let (time, expires) = (expires_at.unwrap_or(0), expires_at.is_some().into());
        Self {
            expires_at: time.into(),
            ttl: time.saturating_sub(now).into(),
            expires,
            is_pinned: is_pinned.into(),
        }
    }

    /// From the text of a reply to a STAT, which is empty for the default.
    #[doc(hidden)]
    pub fn decode(text: &[u8]) -> Self {
        Self::read_from_prefix(text).map_or_else(|_| Self::default(), |(own, _)| own)
    }

    #[doc(hidden)]
    pub fn encode(&self) -> &[u8] {
        if *self == Self::default() { &[] } else { self.as_bytes() }
    }

    /// The time that was left when the node answered, or `None` if the value does not expire.
    pub fn ttl(&self) -> Option<Duration> {
        (self.expires != 0).then(|| Duration::from_millis(self.ttl.get()))
    }

    /// When it expires, by the node's clock.
    pub fn expires_at(&self) -> Option<SystemTime> {
        (self.expires != 0).then(|| time_of(self.expires_at.get()))
    }

    /// Whether a cache may not evict it.
    pub fn is_pinned(&self) -> bool {
        self.is_pinned != 0
    }
}
