//! Why an operation failed.

use crate::Stat;
use nvmerail_net::ConnectionError;
use nvmerail_proto::text::{Escaped, one_line};
use nvmerail_proto::wire::{Reply, Status};
use nvmerail_sys::host::nic::Interface;

/// The kinds of [`Error`]. Only [`OutcomeUnknown`](Self::OutcomeUnknown) leaves a write in doubt;
/// after any other, the write did not happen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// The key has no value.
    NotFound,
    /// The operation's condition did not hold. [`Error::found`] says what the key holds.
    ConditionFailed,
    /// What was asked for is larger than the buffer. [`Error::found`] gives the value's size.
    BufferTooSmall,
    /// The range starts past the value's end.
    OutOfRange,
    /// A key, a value or an argument is outside its limits.
    Invalid,
    /// The key's drive has no free space for the value, for another key, or for another pin.
    Full,
    /// Bytes failed their CRC, on the drive or on the way.
    Corrupt,
    /// The key's drive has failed, its node is shutting down, or its node of a cluster cannot be reached.
    Unavailable,
    /// The drive reported an error, or a read failed in a way that this release does not know.
    Io,
    /// The write may or may not have happened. Its drive may still be committing it, but then before
    /// any write that begins after this error, from any client.
    OutcomeUnknown,
    /// The node could not be reached, or the connection broke.
    Connection,
    /// The node did not answer a read in time.
    TimedOut,
    /// The node does not take the client's token, or only for reading.
    Denied,
    /// A buffer could not be allocated or registered.
    Memory,
    /// A node of another cluster, or of none, answers where one of this cluster should.
    MapMismatch,
    /// The caller gave the operation up.
    Cancelled,
    /// The key holds a file in parts, which one operation cannot read. [`Client::open`](crate::Client::open) can.
    InParts,
}

/// A failed operation. Its text names the cause and, where there is one, the fix.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    found: Option<Stat>,
    /// The size in the reply, which a report that did not fit has too.
    pub(super) size: u64,
}

/// [`downcast`](std::io::Error::downcast) gives it back.
impl From<Error> for std::io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

impl Error {
    /// What kind of failure it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// What the key held, where that is why the operation failed.
    pub fn found(&self) -> Option<Stat> {
        self.found
    }

    #[doc(hidden)]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), found: None, size: 0 }
    }

    #[doc(hidden)]
    pub fn not_found(key: &[u8]) -> Self {
        Self::new(ErrorKind::NotFound, format!("no such key \"{}\"", Escaped(key)))
    }

    /// That of the node's map, if the error is a redirect by a member of a cluster.
    pub(super) fn epoch(&self) -> Option<u64> {
        self.found.filter(|_| self.kind == ErrorKind::MapMismatch).map(|found| found.version.0)
    }

    pub(super) fn cancelled() -> Self {
        Self::new(ErrorKind::Cancelled, ConnectionError::Cancelled.to_string())
    }

    pub(super) fn condition_failed(key: &[u8], found: Option<Stat>) -> Self {
        let holds = found.map_or("no value".to_owned(), |found| format!("version {}", found.version));
        let message = format!("the condition failed: key \"{}\" has {holds}", Escaped(key));
        Self { found, ..Self::new(ErrorKind::ConditionFailed, message) }
    }

    pub(super) fn too_small(key: &[u8], found: Option<Stat>, size: u64) -> Self {
        let message =
            format!("key \"{}\" holds {size} bytes; give a larger buffer, or read a range", Escaped(key));
        Self { kind: ErrorKind::BufferTooSmall, message, found, size }
    }

    pub(super) fn out_of_range(key: &[u8], found: Option<Stat>, size: u64) -> Self {
        let message = format!("the offset is past the end: key \"{}\" holds {size} bytes", Escaped(key));
        Self { kind: ErrorKind::OutOfRange, message, found, size }
    }

    pub(super) fn map_changed() -> Self {
        Self::new(ErrorKind::MapMismatch, "the cluster's map has just changed; try again")
    }

    pub(super) fn unreadable(cause: impl std::fmt::Display) -> Self {
        Self::new(ErrorKind::Connection, format!("cannot read the node's reply: {cause}"))
    }

    pub(super) fn from_connection(
        place: impl std::fmt::Display,
        nic: Option<&Interface>,
        error: &ConnectionError,
    ) -> Self {
        let kind = match error {
            _ if error.is_denial() => ErrorKind::Denied,
            ConnectionError::TimedOut => ErrorKind::TimedOut,
            ConnectionError::Cancelled => ErrorKind::Cancelled,
            ConnectionError::NotNative | ConnectionError::NoDeadlines | ConnectionError::Forked => {
                ErrorKind::Invalid
            }
            ConnectionError::Register(_) => ErrorKind::Memory,
            _ => ErrorKind::Connection,
        };
        let through =
            nic.map_or_else(String::new, |nic| format!(", from NIC {} ({})", nic.name, nic.address));
        Self::new(kind, format!("{place}{through}: {error}"))
    }

    pub(super) fn in_doubt(key: &[u8], cause: impl std::fmt::Display) -> Self {
        let message = format!(
            "outcome unknown: the write of key \"{}\" may or may not have happened ({cause}); it cannot undo a later write, so write it again",
            Escaped(key)
        );
        Self::new(ErrorKind::OutcomeUnknown, message)
    }

    pub(super) fn from_reply(key: &[u8], is_write: bool, reply: &Reply<'_>) -> Self {
        let found = reply.version.map(|version| Stat { version, size: reply.size });
        let size = reply.size;
        let said = || match reply.text {
            [] => "the node gave no reason; see its log, and upgrade the client if it is older".to_owned(),
            text => one_line(&String::from_utf8_lossy(text)),
        };
        let (kind, message) = match reply.status {
            Status::NotFound => return Self::not_found(key),
            Status::OutcomeUnknown if is_write => return Self::in_doubt(key, said()),
            Status::ConditionFailed => return Self::condition_failed(key, found),
            Status::BufferTooSmall => return Self::too_small(key, found, size),
            Status::OutOfRange => return Self::out_of_range(key, found, size),
            Status::Invalid => (ErrorKind::Invalid, said()),
            Status::Full => (ErrorKind::Full, said()),
            Status::Corrupt => (ErrorKind::Corrupt, said()),
            Status::Unavailable => (ErrorKind::Unavailable, said()),
            Status::InParts => (ErrorKind::InParts, said()),
            Status::ReadOnly | Status::TokenWithdrawn => (ErrorKind::Denied, said()),
            Status::Moved => (ErrorKind::MapMismatch, said()),
            Status::Io | Status::OutcomeUnknown | Status::Ok => (ErrorKind::Io, said()),
        };
        Self { kind, message, found, size }
    }
}
