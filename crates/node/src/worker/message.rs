//! What workers send each other, and the node's other threads.

use std::sync::Arc;
use std::sync::mpsc::Sender;

use super::feed::FeedEvent;
use super::progress::RequestIndex;
use super::put::Committing;
use super::routing::Routing;
use nvmerail_device::{DeviceError, DriveId, DriveQueue, PageCount};
use nvmerail_proto::limits::narrow;
use nvmerail_proto::wire::{
    Condition, Expiry, ExpiryCondition, Failure, Lifetime, Replacement, Resize, Status, Timestamp, Version,
    WorkerId,
};
use nvmerail_store::{Attributes, Entry, Extents, Journal, Need, Shard, SortKey, Superblock, Value};

/// A last reply that has no payload.
#[derive(Debug, Default)]
pub struct Answer {
    pub status: Status,
    pub version: Option<Version>,
    pub size: usize,
    pub text: String,
    /// Only for a STAT.
    pub lifetime: Lifetime,
    /// The key has expired. This is no answer yet: the request is looked at anew once the key has been deleted.
    pub awaits_expiry: bool,
}

impl Answer {
    /// A status together with what the key holds.
    pub fn about(status: Status, value: Option<&Value>) -> Self {
        Self {
            status,
            version: value.map(Value::version),
            size: value.map_or(0, |value| narrow(value.whole_size())),
            ..Self::default()
        }
    }

    pub fn tells_of_its_key(&self) -> bool {
        use Status::{BufferTooSmall, ConditionFailed, InParts, NotFound, OutOfRange};
        matches!(self.status, Status::Ok | NotFound | ConditionFailed | BufferTooSmall | OutOfRange | InParts)
    }
}

impl From<Failure> for Answer {
    fn from(Failure { status, text }: Failure) -> Self {
        Self { status, text, ..Self::default() }
    }
}

/// A PUT whose data is on the drive, a DELETE, or a new time of expiry.
pub struct Change {
    pub drive: DriveId,
    pub sort_key: SortKey,
    pub condition: Condition,
    pub entry: Entry,
    pub kind: ChangeKind,
    /// A primary has decided it, so it is made whatever this shard's clock and its share for pins say.
    pub is_a_copy: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ChangeKind {
    /// With when a value expires, which its entry does not say yet.
    Write(Expiry),
    /// Its entry only names the key.
    SetExpiry(Expiry, ExpiryCondition),
    /// A DELETE that goes ahead only if the key has expired.
    Expiry,
}

impl Change {
    pub fn delete(drive: DriveId, sort_key: SortKey, key: &[u8], condition: Condition) -> Self {
        let (entry, kind) = (Entry::Delete(key.into()), ChangeKind::Write(Expiry::Never));
        Self { drive, sort_key, condition, entry, kind, is_a_copy: false }
    }

    pub fn expiry(drive: DriveId, sort_key: SortKey, key: &[u8]) -> Self {
        Self { kind: ChangeKind::Expiry, ..Self::delete(drive, sort_key, key, Condition::Always) }
    }

    /// Whether it may go ahead if its key holds `old`.
    pub fn holds_for(&self, old: Option<&Value>, now: u64) -> bool {
        let expires_at = old.and_then(Value::expires_at);
        self.condition.holds_for(old.map(Value::version))
            && match self.kind {
                ChangeKind::Write(_) => true,
                ChangeKind::SetExpiry(expiry, only) => {
                    only.holds_for(expires_at, expiry.resolve(now, expires_at))
                }
                ChangeKind::Expiry => old.is_some_and(|old| old.has_expired(|| now)),
            }
    }

    /// The entry to commit, if that is not its own.
    pub fn resolve(&self, old: Option<&Value>, now: u64) -> Option<Entry> {
        let (value, expiry) = match self.kind {
            ChangeKind::Write(Expiry::Never) | ChangeKind::Expiry => return None,
            ChangeKind::Write(expiry) => (self.entry.value()?, expiry),
            ChangeKind::SetExpiry(expiry, _) => (old?, expiry),
        };
        let expires_at = expiry.resolve(now, old.and_then(Value::expires_at));
        let is_pinned = value.is_pinned() || (expiry == Expiry::Keep && old.is_some_and(Value::is_pinned));
        // A time that has passed deletes the key at once.
        let deletes =
            self.entry.value().is_none() && !self.is_a_copy && expires_at.is_some_and(|time| time <= now);
        (!deletes).then(|| {
            Entry::Put(value.with_attributes(Attributes { expires_at, is_pinned, ..value.attributes() }))
        })
    }

    /// Gives a PUT's space back.
    pub fn abandon(self, shard: &Shard) {
        if let Entry::Put(value) = self.entry {
            shard.drive(self.drive).discard_value(&value);
        }
    }
}

pub struct Commit {
    /// `None` for an eviction, and for an expiry that makes way for a write.
    pub requester: Option<Requester>,
    pub change: Change,
}

/// What a PUT asks of its drive's owner.
#[derive(Clone, Copy)]
pub enum SpaceRequest {
    /// The right to take up to this much of a cache. See [`evict`](super::evict).
    Claim {
        pages: PageCount,
    },
    Space {
        need: Need,
        is_claimed: bool,
    },
}

pub(super) enum Message {
    Commit(Requester, Change, Option<Timestamp>),
    /// The owner's answer to a commit: `Late` or `Decided`.
    Returned(RequestIndex, Committing),
    /// The write's turn has come.
    Resume(RequestIndex),
    SpaceRequest(DriveId, Requester, SpaceRequest),
    /// With the extents, which are empty for a claim.
    Granted(RequestIndex, Result<Extents, Failure>),
    AdminReply(RequestIndex, AdminReply),
    Feed(FeedEvent),
    /// Has the learner replace a damaged value, perhaps for a GET that waits.
    Repair(Box<[u8]>, Version, Option<Requester>),
    /// With whether that has worked.
    Repaired(RequestIndex, bool),
    Amend(DriveId, Box<Amendment>),
    /// The sender is dropped once the routing has taken effect.
    Reroute(Arc<Routing>, Sender<()>),
    /// See [`Released`](super::shard_state::Released).
    Release {
        drive: DriveId,
        closed: Sender<()>,
        drained: Sender<()>,
    },
    Attach(DriveId, Box<DriveQueue>, Sender<Result<(), DeviceError>>),
    Adopt(DriveId, Box<Journal>, Sender<()>),
}

/// A change to what a drive records of its shard.
pub struct Amendment {
    pub newest: Superblock,
    pub map: Option<Arc<[u8]>>,
    /// Told once it is durable, with whether the drive holds that map. Dropped if the drive fails first.
    pub waiter: Sender<bool>,
}

/// Work that would block a worker, and so goes to the admin thread.
#[derive(Clone)]
pub enum AdminRequest {
    Replace(Replacement),
    Resize(Resize),
    /// `hosts` are the addresses that the client calls.
    Hardware {
        hosts: String,
        capacity: usize,
    },
}

pub enum AdminReply {
    /// The one that a replacement drive has filled.
    Position(usize),
    Failed(Failure),
    /// With the size of the client's buffer.
    Document {
        bytes: Vec<u8>,
        capacity: usize,
    },
}

/// Where a request waits for work that another thread does.
#[derive(Clone, Copy)]
pub struct Requester {
    pub(super) worker: WorkerId,
    pub(super) index: RequestIndex,
}
