//! Telling which of the shards that this one shares slots with have been silent for too long.
//!
//! No safety rests on it. A shard that is suspected wrongly only has to catch up.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::cluster::Id;
use crate::worker::context::Context;
use crate::worker::moves::Suspects;
use crate::worker::times::{LEASE, TAKEOVER};

/// A worker that has not ticked for this long has stood still, and so has not listened.
const LONGEST_TICK: Duration = Duration::from_secs(1);
/// A shard that has lost all of several nodes at once is most likely cut off itself, and gives them this long to act first.
const ISOLATION_DELAY: Duration = Duration::from_millis(1500);

#[derive(Default)]
pub struct FailureDetector {
    last_tick: Duration,
    listening_since: Duration,
}

impl FailureDetector {
    /// `primaries` has those that this shard backs, each with when it was last heard of.
    pub fn tick(&mut self, primaries: &[(Id, Duration)], cx: &Context) {
        let (state, now) = (&cx.shard_state, cx.shard_state.clock.now());
        if now - std::mem::replace(&mut self.last_tick, now) > LONGEST_TICK
            || !cx.routing.is_fit(&state.shard)
        {
            self.listening_since = now;
        }
        let (Some(map), backups) = (&cx.routing.map, state.with_feed(|feed| feed.renewals())) else { return };
        let all = || primaries.iter().chain(&backups);
        let is_live = |heard_at: Duration| now < heard_at + LONGEST_TICK;
        let nodes =
            || BTreeSet::from_iter(all().filter_map(|&(id, _)| Some(&map.shards[map.number_of(id)?].node)));
        let is_isolated = !all().any(|&(_, heard_at)| is_live(heard_at)) && nodes().len() > 1;
        let silent = |peers: &[(Id, Duration)], limit: Duration| {
            let limit = limit + if is_isolated { ISOLATION_DELAY } else { Duration::ZERO };
            Vec::from_iter(
                peers
                    .iter()
                    .filter(|(_, heard_at)| now >= self.listening_since.max(*heard_at) + limit)
                    .map(|&(id, _)| id),
            )
        };
        let shared = &mut *state.moves.lock();
        shared.suspects =
            Suspects { primaries: silent(primaries, TAKEOVER), backups: silent(&backups, LEASE) };
        shared.live_sources =
            primaries.iter().filter(|(_, heard_at)| is_live(*heard_at)).map(|&(id, _)| id).collect();
        shared.has_doubts = !all().all(|&(_, heard_at)| is_live(heard_at));
        if shared.has_doubts {
            state.moves.wake_coordinator();
        }
    }
}
