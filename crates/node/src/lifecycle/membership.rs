//! Whether a node's drives allow the slots that it is given: no stored key may be stranded.

use super::error::Cause;
use crate::config::Config;
use nvmerail_proto::config::ShardAssignment;
use nvmerail_proto::slots::Slot;
use nvmerail_proto::text::{Escaped, count};
use nvmerail_store::ShardScan;

const KEYS_STAY: &str =
    "keys never move, so go back to the earlier map and shards, and copy the values to a new cluster";

/// Comes before any shard is mounted, since that records its new slots.
pub(super) fn check_slots(
    config: &Config,
    assignments: &[ShardAssignment],
    scans: &[ShardScan],
) -> Result<(), Cause> {
    let (origin, hint) = match config.cluster.map {
        Some(_) => ("the cluster map", ""),
        None => (
            "with no `cluster.map`, the even split of the slots among this node's shards",
            ". If the node is part of a cluster, put `cluster.map` back",
        ),
    };
    let refuse = |what: String| Err(Cause::Membership(format!("{origin} {what}{hint}")));
    if let Some(loss) = assignments.iter().zip(scans).find_map(|(own, scan)| stranded_keys(own, scan)) {
        return refuse(loss);
    }
    match unverifiable_risk(assignments, scans).filter(|_| !config.cluster.accept_new_slots) {
        Some(risk) => refuse(format!(
            "{risk}. If no keys are at stake, or they are lost, start once with `nvmerail serve \
             --accept-new-slots`"
        )),
        None => Ok(()),
    }
}

/// Describes the keys that the shard's own drives show would become unreachable.
fn stranded_keys(assignment: &ShardAssignment, scan: &ShardScan) -> Option<String> {
    let (number, slots) = (assignment.number, assignment.slots());
    let before = &scan.recorded()?.slots;
    if let Some((keys, example)) = scan.keys_outside(slots) {
        let (keys, key, slot) = (count(keys, "key"), Escaped(&example), Slot::of(&example));
        return Some(format!(
            "would strand {keys} of shard {number}, such as \"{key}\" in slot {slot}: the shard's drives \
             served slots {before}, and it would get {slots}; {KEYS_STAY}"
        ));
    }
    let lost = before.without(slots);
    scan.missing().first().filter(|_| !lost.is_empty()).map(|(_, vacancy)| {
        format!(
            "takes slots {lost} from shard {number}, which could strand keys that cannot be seen now: {}. \
             Bring the drive back or replace it, under the earlier map",
            vacancy.reason
        )
    })
}

/// What could strand keys that lie elsewhere, so that only the operator can vouch for it.
fn unverifiable_risk(assignments: &[ShardAssignment], scans: &[ShardScan]) -> Option<String> {
    let (shards, division) = (|| assignments.iter().zip(scans), assignments[0].division());
    let recorded: Vec<_> =
        shards().filter_map(|(assignment, scan)| Some((assignment, scan.recorded()?))).collect();
    let stay = "keys never move, so go back to the earlier map and shards";
    if let Some((assignment, old)) =
        recorded.iter().find(|(assignment, old)| old.slots != *assignment.slots())
    {
        return Some(format!(
            "gives shard {} slots {} in place of {}, which would strand any keys that other nodes hold in \
             slots that change hands; {stay}",
            assignment.number,
            assignment.slots(),
            old.slots
        ));
    }
    let is_changed = recorded.iter().any(|(_, old)| old.division != division);
    // With no drive at all the node does not start, and for a better reason.
    let has_drive = scans.iter().any(|scan| !scan.recovered.is_empty());
    let unseen = shards().find(|(_, scan)| scan.recovered.is_empty());
    match unseen.filter(|_| has_drive && (is_changed || recorded.is_empty())) {
        Some((assignment, scan)) => Some(format!(
            "is new to this node's drives, and could strand keys of shard {} that cannot be seen now; bring \
             its drives back first ({})",
            assignment.number,
            scan.missing().first().map_or("", |(_, vacancy)| &vacancy.reason)
        )),
        None => is_changed
            .then(|| format!("adds, drops or changes a shard of this node, which could strand keys; {stay}")),
    }
}
