//! DELETE and EXPIRE: check the condition, and then commit as a PUT does.

use super::message::{Answer, Change, ChangeKind};
use super::put::Committing;
use super::shard_state::KeyDrive;
use nvmerail_proto::wire::{Op, Request};

/// A key that is not there still goes to the drive's owner, since a PUT of it may be ahead of us there.
pub fn begin(route: KeyDrive<'_>, request: &Request<'_>) -> Result<Committing, Answer> {
    route.look_up(request, |_| ())?;
    let mut change = Change::delete(route.id, route.sort_key, request.key, request.condition);
    if request.op == Op::Expire {
        change.kind = ChangeKind::SetExpiry(request.retention.expiry, request.retention.only);
    }
    Ok(Committing::Ready(change))
}
