//! Whether a node may start under its map: its peers must agree, and no stored key may be stranded.

use std::time::{Duration, Instant};

use super::error::Cause;
use super::mount::in_parallel;
use crate::client::{Known, dial};
use crate::config::{ClusterMap, Config, Scheme, Seat, Token};
use crate::slots::{Slot, SlotSet};
use crate::store::Survey;
use crate::text::{Escaped, count};
use crate::transport::{Call, Dialer, LinkError};

/// A peer that takes longer counts as down. Clients compare the maps again on every connection.
const PEER_LIMIT: Duration = Duration::from_secs(3);

const KEYS_STAY: &str =
    "keys never move, so go back to the earlier map and shards, and copy the values to a new cluster";

/// Asks every other node that is running for its map.
pub(super) fn consult_peers(
    config: &Config,
    token: Option<&Token>,
    seat: &Seat,
    notes: &mut Vec<String>,
) -> Result<(), Cause> {
    let (dialer, map) = (&Dialer::new(token.cloned(), config.rdma), &*seat.map);
    let peers = map.nodes().into_iter().filter(|&node| node != seat.shard().node);
    for (node, answer) in in_parallel(peers, |node| Ok((node, ask(dialer, map, node))))? {
        match answer {
            Ok(None) => {}
            Ok(Some(theirs)) => {
                return Err(Cause::Membership(format!(
                    "node {node} is running with another cluster map ({}); give every node the same map, \
                     and stop them all to change it",
                    map.difference(&theirs)
                )));
            }
            Err(error) if error.is_denial() => notes.push(format!(
                "node {node} does not have this node's token, so no client can use both; give all the same"
            )),
            Err(error) => tracing::info!("node {node} is not up, so its map was not compared: {error}"),
        }
    }
    Ok(())
}

/// Returns the peer's map if it differs.
fn ask(dialer: &Dialer, map: &ClusterMap, node: &str) -> Result<Option<ClusterMap>, LinkError> {
    let mut addresses = map.shards()[map.shards_of(node)[0]].addresses.clone();
    addresses.sort_by_key(|address| address.scheme() != Scheme::Tcp);
    let (deadline, mut outcome) = (Instant::now() + PEER_LIMIT, Ok(None));
    for address in addresses {
        let call = Call { address, from: None, worker: None, deadline };
        outcome = dial(dialer, &call, Known::Map(map.fingerprint())).map(|reached| reached.map);
        if outcome.as_ref().err().is_none_or(LinkError::is_denial) {
            break;
        }
    }
    outcome
}

/// Comes before any shard is mounted, since that records its new slots.
pub(super) fn check_slots(config: &Config, seats: &[Seat], surveys: &[Survey]) -> Result<(), Cause> {
    let source = match config.cluster.map {
        Some(_) => "the cluster map",
        None => "with no `cluster.map`, the even split of the slots among this node's shards",
    };
    let (mut had, mut has) = (SlotSet::default(), SlotSet::default());
    for (seat, survey) in seats.iter().zip(surveys) {
        let (number, slots) = (seat.number, seat.slots());
        let before = survey.recorded_slots().unwrap_or(slots);
        if let Some((keys, example)) = survey.keys_outside(slots) {
            let (keys, key, slot) = (count(keys, "key"), Escaped(&example), Slot::of(&example));
            return Err(Cause::Membership(format!(
                "{source} would strand {keys} of shard {number}, such as \"{key}\" in slot {slot}: the shard's \
                 drives served slots {before}, and it would get {slots}; {KEYS_STAY}"
            )));
        }
        let lost = before.without(slots);
        if let (false, Some((_, vacancy))) = (lost.is_empty(), survey.vacant().first()) {
            return Err(Cause::Membership(format!(
                "{source} takes slots {lost} from shard {number}, which could strand keys that cannot be seen \
                 now: {}. Bring the drive back or replace it, under the earlier map",
                vacancy.reason
            )));
        }
        (had, has) = (had.with(before), has.with(slots));
    }
    // An empty node knows no more than a new one, so only its peers can speak against it.
    let holds_keys =
        surveys.iter().flat_map(|survey| &survey.recovered).any(|(_, found)| found.usage.keys > 0);
    let gained = has.without(&had);
    if holds_keys && !gained.is_empty() && !config.cluster.accept_new_slots {
        return Err(Cause::Membership(format!(
            "{source} gives this node slots {gained}, which it did not have, and would strand any keys that \
             were stored in them elsewhere; {KEYS_STAY}. If those slots are empty or lost, start once with \
             `nvmerail serve --accept-new-slots`"
        )));
    }
    Ok(())
}
