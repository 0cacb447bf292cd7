//! Whether a node's drives allow the slots that it is given: no stored key may be stranded.

use super::error::Cause;
use crate::config::{Config, Seat};
use crate::slots::{Slot, SlotSet};
use crate::store::Survey;
use crate::text::{Escaped, count};

const KEYS_STAY: &str =
    "keys never move, so go back to the earlier map and shards, and copy the values to a new cluster";

/// Comes before any shard is mounted, since that records its new slots.
pub(super) fn check_slots(config: &Config, seats: &[Seat], surveys: &[Survey]) -> Result<(), Cause> {
    let (source, hint) = match config.cluster.map {
        Some(_) => ("the cluster map", ""),
        None => (
            "with no `cluster.map`, the even split of the slots among this node's shards",
            ". If the node is part of a cluster, put `cluster.map` back",
        ),
    };
    let refuse = |what: String| Err(Cause::Membership(format!("{source} {what}{hint}")));
    for (seat, survey) in seats.iter().zip(surveys) {
        check_shard(seat, survey).or_else(refuse)?;
    }
    match doubt(seats, surveys).filter(|_| !config.cluster.accept_new_slots) {
        Some(doubt) => refuse(format!(
            "{doubt}; {KEYS_STAY}. If the slots that change hands are empty or lost, start once with \
             `nvmerail serve --accept-new-slots`"
        )),
        None => Ok(()),
    }
}

/// What the shard's own drives can prove.
fn check_shard(seat: &Seat, survey: &Survey) -> Result<(), String> {
    let (number, slots) = (seat.number, seat.slots());
    let Some(before) = survey.recorded().map(|duty| &duty.slots) else { return Ok(()) };
    if let Some((keys, example)) = survey.keys_outside(slots) {
        let (keys, key, slot) = (count(keys, "key"), Escaped(&example), Slot::of(&example));
        return Err(format!(
            "would strand {keys} of shard {number}, such as \"{key}\" in slot {slot}: the shard's drives \
             served slots {before}, and it would get {slots}; {KEYS_STAY}"
        ));
    }
    let lost = before.without(slots);
    match survey.vacant().first().filter(|_| !lost.is_empty()) {
        Some((_, vacancy)) => Err(format!(
            "takes slots {lost} from shard {number}, which could strand keys that cannot be seen now: {}. \
             Bring the drive back or replace it, under the earlier map",
            vacancy.reason
        )),
        None => Ok(()),
    }
}

/// A change that could strand keys which lie elsewhere, so that only the operator can vouch for it.
fn doubt(seats: &[Seat], surveys: &[Survey]) -> Option<String> {
    let (shards, division) = (|| seats.iter().zip(surveys), seats[0].division());
    let recorded: Vec<_> = shards().filter_map(|(seat, survey)| Some((seat, survey.recorded()?))).collect();
    let is_changed =
        recorded.iter().any(|(seat, duty)| duty.division != division || duty.slots != *seat.slots());

    // With no drive at all the node does not start, and for a better reason.
    let has_drive = surveys.iter().any(|survey| !survey.recovered.is_empty());
    let unseen = shards().find(|(_, survey)| survey.recovered.is_empty());
    if let Some((seat, survey)) = unseen.filter(|_| has_drive && (is_changed || recorded.is_empty())) {
        return Some(format!(
            "is new to this node's drives, and could strand keys of shard {} that cannot be seen now ({})",
            seat.number,
            survey.vacant().first().map_or("", |(_, vacancy)| &vacancy.reason)
        ));
    }

    let (had, has) =
        recorded.iter().fold(Default::default(), |(had, has): (SlotSet, SlotSet), (seat, duty)| {
            (had.with(&duty.slots), has.with(seat.slots()))
        });
    let gained = has.without(&had);
    let holds_keys =
        surveys.iter().flat_map(|survey| &survey.recovered).any(|(_, found)| found.usage.keys > 0);
    if !gained.is_empty() {
        Some(format!(
            "gives this node slots {gained}, which it did not have, and would strand any keys that were \
             stored in them elsewhere"
        ))
    } else {
        // A node that is in use is a sign of a cluster that is. Only an empty one may shrink unasked.
        (is_changed && holds_keys).then(|| {
            "changes the slots of a node that holds keys, and could strand those of others".to_owned()
        })
    }
}
