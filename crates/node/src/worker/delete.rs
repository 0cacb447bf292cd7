//! DELETE: check the condition, and then commit as a PUT does.

use super::message::{Answer, Change};
use super::put::Committing;
use super::shard_state::KeyDrive;
use nvmerail_proto::wire::Request;
use nvmerail_store::Entry;

/// A key that is not there still goes to the drive's owner, since a PUT of it may be ahead of us there.
pub fn begin(route: KeyDrive<'_>, request: &Request<'_>) -> Result<Committing, Answer> {
    route.look_up(request, |_| ())?;
    let (KeyDrive { id: drive, sort_key, .. }, entry) = (route, Entry::Delete(request.key.into()));
    Ok(Committing::Ready(Change { drive, sort_key, condition: request.condition, entry }))
}
