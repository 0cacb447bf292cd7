//! What every kind of request has: its index in the worker, its caller, and how far it has come.

use nvmerail_device::DriveId;
use nvmerail_proto::limits::narrow;
use nvmerail_proto::wire::{Failure, Remote, RequestId, Timestamp};
use nvmerail_server::{ClientId, Dialect};

/// How many records of one value are in the arena at once. Each occupies one lane of the request.
pub const WINDOW: usize = 4;

/// A request's place in its worker's table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestIndex(pub usize);

impl RequestIndex {
    /// Names one lane of this request to a transport.
    pub fn fetch_tag(self, lane: usize) -> u64 {
        (self.0 * WINDOW + lane) as u64
    }

    pub fn of_fetch(tag: u64) -> (Self, usize) {
        let tag: usize = narrow(tag);
        (Self(tag / WINDOW), tag % WINDOW)
    }
}

/// Whom to answer.
pub struct Caller {
    pub client: ClientId,
    pub id: RequestId,
    pub remote: Remote,
    pub dialect: Dialect,
    /// Only a write has one.
    pub deadline: Option<Timestamp>,
    /// Whether it is still in its client's [line](super::clients::ClientState) for memory.
    pub is_in_line: bool,
}

/// Why a request ends early.
pub enum Abort {
    /// The connection has closed, or its transport has cancelled the upload.
    Cancelled,
    Failed(Failure),
}

impl From<Failure> for Abort {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

pub enum Progress {
    /// An I/O, a fetch or another thread's answer is on its way.
    Pending,
    /// It holds none of the arena, and expects nothing.
    Blocked(Resource),
    Done,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    /// Any free memory.
    Arena,
    /// The part of the arena that one connection may hold.
    ClientShare(ClientId),
    /// The part of the arena that may wait for one drive.
    DriveShare(DriveId),
}

impl Resource {
    /// Whether several connections compete for it.
    pub fn is_shared(self) -> bool {
        !matches!(self, Self::ClientShare(_))
    }
}
