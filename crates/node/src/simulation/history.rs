//! The reference model of one key, and the search for an order of its operations that explains them.
//!
//! A key is a register. Each operation must take effect at one moment between its start and its end.
//! One whose outcome is unknown may also have no effect. It may outlast the report of that, but not
//! a write that began after the report.
//!
//! A value may vanish once any wall clock has reached its time, and cannot be seen while all are past that.

use std::collections::BTreeSet;
use std::sync::Arc;

use nvmerail_proto::wire::{Condition, Version};

/// Names the bytes of one PUT.
pub type WriteId = usize;

#[derive(Clone, Debug)]
pub enum Action {
    /// The version is known if the write was acknowledged.
    Put {
        id: WriteId,
        size: u64,
        condition: Condition,
        expires_at: Option<u64>,
        version: Option<Version>,
    },
    Expire {
        condition: Condition,
        expires_at: Option<u64>,
        version: Option<Version>,
    },
    Delete {
        condition: Condition,
        removed: Option<Version>,
    },
    /// A DELETE that found nothing. It is a write all the same: nothing older may appear behind it.
    DeletedNothing,
    SawNothing,
    /// `among` lists the writes that the bytes which came could be from.
    Saw {
        version: Version,
        size: u64,
        among: Option<Vec<WriteId>>,
        /// Only a STAT tells it.
        expires_at: Option<Option<u64>>,
    },
}

#[derive(Clone, Debug)]
pub struct Event {
    pub began: u64,
    /// When its client was told.
    pub reported: u64,
    /// The same, except for a write in doubt.
    pub ended: u64,
    /// The lowest wall clock while it ran, and the highest up to its end.
    pub wall_times: (u64, u64),
    pub action: Action,
}

impl Event {
    /// One whose outcome its client learnt.
    pub fn new(began: u64, ended: u64, action: Action) -> Self {
        Self { began, reported: ended, ended, wall_times: (0, u64::MAX), action }
    }

    fn apply(&self, state: Option<Stored>, acknowledged: &BTreeSet<u64>) -> Option<Option<Stored>> {
        let has_expired =
            state.and_then(|stored| stored.expires_at).is_some_and(|time| time < self.wall_times.0);
        self.action.apply(state, acknowledged).filter(|_| !has_expired)
    }

    fn may_find_expired(&self, state: Option<Stored>) -> bool {
        state.and_then(|stored| stored.expires_at).is_some_and(|time| time <= self.wall_times.1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Stored {
    id: WriteId,
    size: u64,
    /// That of a write in doubt is learnt when it is first seen.
    version: Option<u64>,
    expires_at: Option<u64>,
}

impl Action {
    fn is_in_doubt(&self) -> bool {
        matches!(
            self,
            Self::Put { version: None, .. }
                | Self::Expire { version: None, .. }
                | Self::Delete { removed: None, .. }
        )
    }

    pub fn is_write(&self) -> bool {
        matches!(self, Self::Put { .. } | Self::Expire { .. } | Self::Delete { .. } | Self::DeletedNothing)
    }

    /// What the key holds afterwards, or `None` if this cannot have happened to `state`.
    fn apply(&self, state: Option<Stored>, acknowledged: &BTreeSet<u64>) -> Option<Option<Stored>> {
        let with_version = |version: Version| {
            let version = version.to_u64();
            let fits = state?.version.map_or(!acknowledged.contains(&version), |known| known == version);
            fits.then_some(Stored { version: Some(version), ..state? })
        };
        // No stored version is 0, so no condition names one that has not been seen.
        let current = state.map(|stored| Version::from_u64(stored.version.unwrap_or(0)));
        match *self {
            Self::Put { id, size, condition, expires_at, version } => condition
                .holds_for(current)
                .then_some(Some(Stored { id, size, version: version.map(Version::to_u64), expires_at })),
            Self::Expire { condition, expires_at, version } => {
                let stored = version.map_or(state, with_version).filter(|_| condition.holds_for(current));
                stored.map(|stored| Some(Stored { expires_at, ..stored }))
            }
            Self::Delete { condition, removed } => {
                let removed = removed.map_or(state, with_version);
                (removed.is_some() && condition.holds_for(current)).then_some(None)
            }
            Self::SawNothing | Self::DeletedNothing => state.is_none().then_some(None),
            Self::Saw { version, size, ref among, expires_at } => with_version(version)
                .filter(|stored| {
                    stored.size == size
                        && expires_at.is_none_or(|time| time == stored.expires_at)
                        && among.as_ref().is_none_or(|ids| ids.contains(&stored.id))
                })
                .map(Some),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NotLinearizable(String);

/// Returns the first event that no order explains, with the events that overlap it.
/// In a cache a value may also vanish at any moment, but never come back.
pub fn check(events: &[Event], is_cache: bool) -> Result<(), NotLinearizable> {
    let versions: Vec<_> = events
        .iter()
        .filter_map(|event| if let Action::Put { version, .. } = event.action { version } else { None })
        .collect();
    let acknowledged: BTreeSet<_> = versions.iter().map(|version| version.to_u64()).collect();
    if acknowledged.len() < versions.len() {
        return Err(NotLinearizable(format!("a version was used twice: {versions:?}")));
    }
    let moments = events
        .iter()
        .enumerate()
        .flat_map(|(index, event)| [(event.began, false, index), (event.ended, true, index)]);
    // A world is a state, and those of the open events that have taken effect in it, as bits.
    let (mut open, mut worlds) = (slab::Slab::new(), BTreeSet::from([(None, 0u64)]));
    for (_, is_end, index) in moments.collect::<BTreeSet<_>>() {
        if !is_end {
            assert!(open.insert(index) < 64, "too many operations overlap");
            continue;
        }
        let ending = open.iter().find(|(_, open)| **open == index).expect("an event begins before it ends").0;
        let (mut seen, mut unexplored) = (worlds.clone(), Vec::from_iter(worlds.iter().copied()));
        let mut after = BTreeSet::new();
        while let Some((state, done)) = unexplored.pop() {
            if done >> ending & 1 == 1 || events[index].action.is_in_doubt() {
                after.insert((state, done & !(1 << ending)));
            }
            if done >> ending & 1 == 1 {
                continue;
            }
            let may_vanish = is_cache || events[index].may_find_expired(state);
            unexplored.extend(Some((None, done)).filter(|&gone| may_vanish && seen.insert(gone)));
            let undone = open.iter().filter(|(bit, _)| done >> bit & 1 == 0);
            // A write shuts out those that were reported to be in doubt before it began.
            let shut_out_by = |write: &Event| {
                let is_shut_out = |other: &Event| other.action.is_in_doubt() && other.reported < write.began;
                let others =
                    open.iter().filter(|(_, other)| write.action.is_write() && is_shut_out(&events[**other]));
                others.fold(0u64, |bits, (bit, _)| bits | 1 << bit)
            };
            let mut next: Vec<_> = undone
                .filter_map(|(bit, &other)| {
                    Some((bit, shut_out_by(&events[other]), events[other].apply(state, &acknowledged)?))
                })
                .collect();
            // A read that fits now loses nothing by happening now.
            let is_an_expire = |bit: usize| matches!(events[open[bit]].action, Action::Expire { .. });
            if let Some(&read) = next
                .iter()
                .find(|&&(bit, shut_out, after)| after == state && shut_out == 0 && !is_an_expire(bit))
            {
                next = vec![read];
            }
            unexplored.extend(
                next.iter()
                    .map(|&(bit, shut_out, state)| (state, done | shut_out | 1 << bit))
                    .filter(|&world| seen.insert(world)),
            );
        }
        if after.is_empty() {
            let beside: Vec<_> = open.iter().map(|(_, &other)| &events[other]).collect();
            return Err(NotLinearizable(format!(
                "no order explains {:?}\nafter {worlds:?}\nbeside {beside:?}",
                events[index]
            )));
        }
        worlds = after;
        open.remove(ending);
    }
    Ok(())
}

/// The same register for the published checker. Its state is every value that the key may hold.
#[derive(Clone)]
struct Register;

impl porcupine_rs::Model for Register {
    type State = BTreeSet<Option<Stored>>;
    /// With the versions of all acknowledged writes.
    type Op = (Event, Arc<BTreeSet<u64>>);
    type Metadata = ();

    fn init() -> Self::State {
        [None].into()
    }

    fn step(states: &Self::State, (event, acknowledged): &Self::Op) -> (bool, Self::State) {
        let unchanged = states.iter().copied().filter(|_| event.action.is_in_doubt());
        let expired = states.iter().any(|&state| event.may_find_expired(state)).then_some(&None);
        let after = Self::State::from_iter(
            states
                .iter()
                .chain(expired)
                .filter_map(|&state| event.apply(state, acknowledged))
                .chain(unchanged),
        );
        (!after.is_empty(), after)
    }
}

/// Porcupine's verdict on the history of a store.
pub fn passes_porcupine(events: &[Event]) -> bool {
    let version = |event: &Event| if let Action::Put { version, .. } = event.action { version } else { None };
    let acknowledged = Arc::new(events.iter().filter_map(version).map(Version::to_u64).collect());
    let time = |moment: u64| moment.try_into().unwrap_or(i64::MAX);
    let operation = |event @ Event { began, ended, .. }: &Event| porcupine_rs::Operation::<Register> {
        client_id: None,
        call_time: time(*began),
        return_time: time(*ended),
        op: (event.clone(), Arc::clone(&acknowledged)),
        metadata: None,
    };
    porcupine_rs::check_operations(&Vec::from_iter(events.iter().map(operation)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn put(id: WriteId, is_acknowledged: bool) -> Action {
        let version = is_acknowledged.then_some(Version::from_u64(id as u64));
        Action::Put { id, size: 1, condition: Condition::Always, expires_at: None, version }
    }

    fn saw(id: WriteId) -> Action {
        Action::Saw {
            version: Version::from_u64(id as u64),
            size: 1,
            among: Some(vec![id]),
            expires_at: None,
        }
    }

    fn holds<const N: usize>(events: [(u64, u64, Action); N]) -> bool {
        let events = events.map(|(began, ended, action)| Event::new(began, ended, action));
        assert_eq!(check(&events, false).is_ok(), passes_porcupine(&events));
        passes_porcupine(&events)
    }

    #[test]
    fn a_cache_may_lose_a_value_but_may_not_bring_it_or_an_older_one_back() {
        let holds = |actions: &[Action]| {
            let event = |(at, action): (u64, &Action)| Event::new(2 * at, 2 * at + 1, action.clone());
            check(&Vec::from_iter((0..).zip(actions).map(event)), true).is_ok()
        };
        assert!(holds(&[put(1, true), saw(1), Action::SawNothing, put(2, true), saw(2)]));
        assert!(!holds(&[put(1, true), Action::SawNothing, saw(1)]));
        assert!(!holds(&[put(1, true), put(2, true), saw(1)]));
    }

    #[test]
    fn a_value_goes_neither_before_its_time_nor_after_and_stays_gone_when_the_clock_is_set_back() {
        let holds = |reads: &[(u64, Action)]| {
            let expire = Action::Expire {
                condition: Condition::Always,
                expires_at: Some(10),
                version: Some(Version(1)),
            };
            let (all, mut high) = ([&[(0, put(1, true)), (0, expire)], reads].concat(), 0);
            let events = Vec::from_iter((0..).zip(all).map(|(at, (time, action))| {
                high = time.max(high);
                Event { wall_times: (time, high), ..Event::new(2 * at, 2 * at + 1, action) }
            }));
            assert_eq!(check(&events, false).is_ok(), passes_porcupine(&events));
            passes_porcupine(&events)
        };
        assert!(holds(&[(9, saw(1)), (11, Action::SawNothing), (5, Action::SawNothing)]));
        assert!(!holds(&[(9, Action::SawNothing)]) && !holds(&[(11, saw(1))]));
        assert!(!holds(&[(11, Action::SawNothing), (5, saw(1))]));
    }

    #[test]
    fn overlapping_writes_take_either_order_but_only_one() {
        assert!(holds([(0, 3, put(1, true)), (1, 2, put(2, true)), (4, 5, saw(1))]));
        assert!(holds([(0, 3, put(1, true)), (1, 2, put(2, true)), (4, 5, saw(2))]));
        assert!(!holds([(0, 3, put(1, true)), (1, 2, put(2, true)), (4, 5, saw(2)), (6, 7, saw(1))]));
    }

    #[test]
    fn a_lost_write_and_a_stale_read_are_found() {
        assert!(!holds([(0, 1, put(1, true)), (2, 3, Action::SawNothing)]));
        assert!(!holds([(0, 1, put(1, true)), (2, 9, put(2, true)), (3, 4, saw(2)), (5, 6, saw(1))]));
    }

    #[test]
    fn a_write_in_doubt_may_happen_or_not_but_not_after_its_end() {
        assert!(holds([(0, 5, put(1, false)), (1, 2, Action::SawNothing), (6, 7, saw(1))]));
        assert!(holds([(0, 5, put(1, false)), (6, 7, Action::SawNothing)]));
        assert!(!holds([(0, 5, put(1, false)), (6, 7, Action::SawNothing), (8, 9, saw(1))]));
    }

    #[test]
    fn a_write_in_doubt_may_not_follow_a_write_that_began_after_its_report() {
        let holds = |reported, later: Action| {
            let event = |began, action| Event::new(began, began + 1, action);
            let in_doubt = Event { reported, ..Event::new(0, u64::MAX, put(1, false)) };
            check(&[in_doubt, event(2, later), event(6, saw(1))], false).is_ok()
        };
        assert!(holds(1, Action::SawNothing) && holds(4, put(2, true)) && holds(4, Action::DeletedNothing));
        assert!(!holds(1, put(2, true)) && !holds(1, Action::DeletedNothing));
    }
}
