//! Writing damaged values anew from the other copies of their slots, with the same version.

use std::collections::BTreeMap;

use super::tasks::{Host, Origin, Outcome, Task, Tasks};
use crate::cluster::Id;
use crate::worker::context::Context;
use crate::worker::message::{Message, Requester};
use nvmerail_proto::slots::Slot;
use nvmerail_proto::text::Escaped;
use nvmerail_proto::wire::Version;
use nvmerail_store::SortKey;

/// With this many under way, the scrub's are left to its next pass.
const MOST_REPAIRS: usize = 4096;

struct Repair {
    /// The shards that have yet to be tried.
    copies: Vec<Id>,
    waiters: Vec<Requester>,
    is_running: bool,
}

/// By key and version.
#[derive(Default)]
pub struct Repairs(BTreeMap<(Box<[u8]>, u64), Repair>);

impl Repairs {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, key: Box<[u8]>, version: Version, waiter: Option<Requester>, cx: &Context) {
        if waiter.is_some() || self.0.len() < MOST_REPAIRS {
            let new = Repair {
                copies: cx.routing.other_copies(Slot::of(&key)),
                waiters: Vec::new(),
                is_running: false,
            };
            self.0.entry((key, version.0)).or_insert(new).waiters.extend(waiter);
        }
    }

    /// The next task, if one may start. It ends the repairs that have nothing left to try.
    pub fn next_task(&mut self, tasks: &Tasks, Host { cx, .. }: &mut Host<'_>) -> Option<Task> {
        loop {
            let may_start =
                |key: SortKey| !tasks.is_at_work_on(key, false) && !cx.routing.is_paused(key.slot());
            let (name, repair) = self
                .0
                .iter_mut()
                .find(|((key, _), repair)| !repair.is_running && may_start(SortKey::of(key)))?;
            let (sort_key, drives) = (SortKey::of(&name.0), &cx.routing.drives);
            let drive = cx.shard_state.shard.serving(drives.position_of_key(&name.0)).ok();
            let entry = drive.and_then(|(_, drive)| {
                drive.index.with_version(sort_key, Version(name.1), |value| value.feed_entry())
            });
            if let Some((entry, copy)) = entry.zip(repair.copies.pop()) {
                repair.is_running = true;
                return Some(Task::new(Origin::Repair(copy), sort_key, entry, drives));
            }
            let name = name.clone();
            self.end(&name, false, cx);
        }
    }

    pub fn on_ended(&mut self, Task { position, entry, .. }: Task, outcome: &Outcome, cx: &mut Context) {
        let name = (entry.key, entry.version.map_or(0, Version::to_u64));
        match (outcome, cx.shard_state.shard.serving(position)) {
            (Outcome::Done, Ok((_, drive))) => {
                let key = Escaped(&name.0);
                tracing::warn!(drive = drive.name, %key, "key \"{key}\" has been repaired from another copy");
                drive.note_repaired(&name.0);
                cx.shard_state.moves.lock().member.repaired_values += 1;
                self.end(&name, true, cx);
            }
            _ => self.0.get_mut(&name).expect("a repair outlives its task").is_running = false,
        }
    }

    fn end(&mut self, name: &(Box<[u8]>, u64), has_worked: bool, cx: &mut Context) {
        for Requester { worker, index } in self.0.remove(name).into_iter().flat_map(|repair| repair.waiters) {
            cx.post(worker, Message::Repaired(index, has_worked));
        }
    }
}
