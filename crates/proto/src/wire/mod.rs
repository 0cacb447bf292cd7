//! The protocol's messages and their bytes, the same on every transport. See `docs/protocol.md`.
//!
//! Decoders take bytes from unauthenticated clients: they return an error for anything malformed, and never panic.

mod deadline;
mod feed;
mod frame;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod handshake;
#[cfg(test)]
mod properties;
mod reply;
mod request;
mod resize;
mod retention;
mod segments;

use std::fmt;

pub use deadline::{Renewal, Timestamp};
pub use feed::{FeedConfirm, FeedEntry, FeedPage, FeedPoll};
pub use frame::{Frame, Head, Kind, Transfer};
pub use handshake::{Challenge, GREETING, Hello, Refusal, Transcript, Welcome};
pub use reply::{Failure, Listed, Piece, Reply, Status};
pub use request::{Condition, Op, Remote, Replacement, Request};
pub use resize::{Resize, ResizePlan};
pub use retention::{Expiry, ExpiryCondition, Lifetime, Retention};
pub use segments::Segment;

/// In a LIST's cursor, it asks to pass over the drives that do not serve.
pub const LIST_WHAT_IS_LEFT: u64 = 1 << 54;
/// In a LIST's cursor, it asks for "moved" unless the shard serves the cursor's slot. The next cursor then leaves no slot out.
pub const LIST_BY_SLOT: u64 = 1 << 53;
/// The requests that a client may have in flight on one connection.
pub const CREDITS: usize = 128;
/// A payload up to this size travels with its message on every transport.
pub const MAX_INLINE: usize = 4096;
/// The largest frame head: a PUT with the longest key and the digests of the largest value.
pub const MAX_HEAD: usize = 3200;

/// The peer broke the protocol.
#[derive(Clone, Copy, Debug, thiserror::Error, PartialEq, Eq)]
#[error("protocol violation: {0}")]
pub struct Malformed(pub &'static str);

/// Names one write of a key. No two writes of a key share a version.
///
/// Compare versions only for equality: a later write may have a smaller number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Version(#[doc(hidden)] pub u64);

impl Version {
    /// Restores a version from [`to_u64`](Self::to_u64).
    pub fn from_u64(number: u64) -> Self {
        Self(number)
    }

    /// The number to keep or show. That of a stored value is never 0.
    pub fn to_u64(self) -> u64 {
        self.0
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A client's name for a request in flight on one connection, below [`CREDITS`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RequestId(pub u32);

impl RequestId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The number of a worker within its shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WorkerId(pub usize);
