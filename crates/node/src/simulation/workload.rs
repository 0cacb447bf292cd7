//! Random operations on a few keys, and the history that their replies make.

use std::ops::Range;
use std::sync::LazyLock;
use std::time::UNIX_EPOCH;

use super::history::{self, Action, Event, WriteId};
use nvmerail_client::{Buffer, Completion, Condition, Error, ErrorKind, Expiry, Operation, Version};
use nvmerail_proto::limits::{CHUNK, narrow};
use nvmerail_proto::slots::Slot;
use nvmerail_proto::wire::{LIST_BY_SLOT, Listed};

pub const LARGEST: usize = 2 * CHUNK + CHUNK / 4;
/// More operations than this on one key at once would make its history slow to check.
const MOST_OPEN: usize = 7;

/// Every value is a piece of this, which starts at its write's id.
static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; LARGEST + CHUNK];
    fastrand::Rng::with_seed(0).fill(&mut bytes);
    bytes
});

pub fn bytes_of(id: WriteId, size: usize) -> &'static [u8] {
    &BYTES[id..][..size]
}

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Put {
        id: WriteId,
        size: usize,
    },
    Get {
        offset: usize,
        length: u64,
    },
    Delete,
    Expire,
    Stat,
    /// Of every key, or of one range of slots.
    List {
        from: Option<Slot>,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Intent {
    pub key: usize,
    pub kind: Kind,
    pub condition: Condition,
    /// What a PUT or an EXPIRE asks for.
    expires_at: Option<u64>,
    /// The lowest wall clock when it began.
    began_at: u64,
    began: u64,
    /// It had left the client by then. One that waits for a connection may leave after a recovery.
    left: u64,
}

#[derive(Default)]
struct Key {
    name: Vec<u8>,
    events: Vec<Event>,
    writes: Vec<(WriteId, usize)>,
    last_seen: Option<Version>,
    in_flight: usize,
    /// Writes in doubt since the last recovery of its drive.
    in_doubt: usize,
    recoveries: Vec<u64>,
}

#[derive(Default)]
pub struct Workload {
    keys: Vec<Key>,
    sizes: Vec<usize>,
    /// Orders starts and ends. It also makes the ids of writes.
    clock: u64,
    pub is_cache: bool,
    /// Of those in doubt: they left their client only after the node had restarted.
    pub writes_that_waited_through_a_recovery: u64,
    pub asks_if_present: bool,
    pub has_expiry: bool,
    /// The lowest wall clock now, and the highest that there has been.
    wall_times: (u64, u64),
    /// When the lowest went back, and to what.
    set_backs: Vec<(u64, u64)>,
    /// It then lists by slot, and no recovery settles a write in doubt, but only a later write.
    pub is_cluster: bool,
}

/// A reply that shows a version but none of its bytes.
fn saw(version: Version, size: u64) -> Action {
    Action::Saw { version, size, among: None, expires_at: None }
}

impl Workload {
    /// Key number `n` starts with the byte `n`, and has the length given for it.
    pub fn new(key_lengths: impl Iterator<Item = usize>, sizes: Vec<usize>) -> Self {
        let keys =
            key_lengths.zip(0u8..).map(|(len, number)| Key { name: vec![number; len], ..Key::default() });
        Self { keys: keys.collect(), sizes, ..Self::default() }
    }

    pub fn names(&self) -> impl Iterator<Item = &[u8]> {
        self.keys.iter().map(|key| &key.name[..])
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// Call it whenever a wall clock has changed, with the lowest and the highest.
    pub fn note_wall_times(&mut self, (low, high): (u64, u64)) {
        self.set_backs.extend((low < self.wall_times.0).then_some((self.clock, low)));
        self.wall_times = (low, high.max(self.wall_times.1));
    }

    /// `None` if the key that it picked is too busy.
    pub fn choose(&mut self, random: &mut fastrand::Rng) -> Option<Intent> {
        // The low keys are hot, so that clients race on them.
        let among = random.usize(1..=self.keys.len());
        let (key, size) = (random.usize(..among), self.sizes[random.usize(..self.sizes.len())]);
        let Key { last_seen, in_flight, in_doubt, .. } = self.keys[key];
        let expires_at =
            (self.has_expiry && random.u8(..3) > 0).then(|| self.wall_times.0 + random.u64(..1500));
        let kind = match random.u8(..40) {
            0..6 if self.has_expiry => Kind::Expire,
            18..20 if self.has_expiry => Kind::Stat,
            0..18 => Kind::Put { id: narrow::<usize, _>(self.clock) % CHUNK, size },
            18..28 => Kind::Get { offset: 0, length: u64::MAX },
            28..32 => Kind::Get { offset: random.usize(..=size), length: random.u64(..=size as u64) },
            32..37 => Kind::Delete,
            37..39 => Kind::Stat,
            _ => Kind::List { from: self.is_cluster.then(|| Slot::of(&self.keys[key].name)) },
        };
        let condition = match (random.u8(..8), kind) {
            (0, Kind::Put { .. }) => Condition::IfAbsent,
            (1 | 2, Kind::Put { .. } | Kind::Get { .. } | Kind::Delete | Kind::Expire) => {
                last_seen.map_or(Condition::Always, Condition::IfVersion)
            }
            (3, Kind::Put { .. }) if self.asks_if_present => Condition::IfPresent,
            _ => Condition::Always,
        };
        (in_flight + in_doubt < MOST_OPEN).then(|| Intent { condition, expires_at, ..self.begin(key, kind) })
    }

    pub fn begin(&mut self, key: usize, kind: Kind) -> Intent {
        self.keys[key].in_flight += 1;
        if let Kind::Put { id, size } = kind {
            self.keys[key].writes.push((id, size));
        }
        let began = self.tick();
        Intent {
            key,
            kind,
            condition: Condition::Always,
            expires_at: None,
            began_at: self.wall_times.0,
            began,
            left: began,
        }
    }

    pub fn note_unsent(&self, intent: &mut Intent) {
        intent.left = self.clock;
    }

    /// Takes a buffer of [`LARGEST`] bytes from `buffers` if the operation needs one.
    pub fn operation<'a>(intent: &Intent, name: &'a [u8], buffers: &mut Vec<Buffer>) -> Operation<'a> {
        let mut buffer = || buffers.pop().expect("there is a buffer for every operation in flight");
        let operation = match intent.kind {
            Kind::Put { id, size } => {
                let mut buffer = buffer();
                buffer[..size].copy_from_slice(bytes_of(id, size));
                Operation::put(name, buffer, size).expiring(Expiry::of(intent.expires_at))
            }
            Kind::Get { offset, length } => Operation::get_range(name, offset as u64, length, buffer()),
            Kind::Delete => Operation::delete(name),
            Kind::Expire => Operation::expire(name, Expiry::of(intent.expires_at)),
            Kind::Stat => Operation::stat(name),
            Kind::List { from } => {
                Operation::list(b"", from.map_or(0, |slot| slot.cursor() | LIST_BY_SLOT), buffer())
            }
        };
        operation.only(intent.condition)
    }

    /// Adds a reply to the history. Returns its error if that tells nothing about the key.
    pub fn end<'a>(&mut self, intent: Intent, done: &'a Completion) -> Option<&'a Error> {
        let (Intent { kind, condition, expires_at, began, .. }, ended) = (intent, self.tick());
        let set_backs = self.set_backs.iter().rev().take_while(|&&(at, _)| at >= began);
        let wall_times =
            (set_backs.fold(intent.began_at, |low, &(_, time)| low.min(time)), self.wall_times.1);
        let event = |action| Event { wall_times, ..Event::new(began, ended, action) };
        let key = &mut self.keys[intent.key];
        key.in_flight -= 1;
        let bytes = |len| &done.buffer.as_ref().expect("a read returns its buffer")[..len];
        let action = match (&done.result, kind) {
            (Ok(page), Kind::List { from }) => {
                assert!(page.size == 0 || from.is_some(), "these few keys fit one page");
                let cursors = from.map_or(0, Slot::cursor)..if page.size == 0 { u64::MAX } else { page.size };
                self.note_listing(bytes(page.len), cursors, event);
                return None;
            }
            (Ok(outcome), _) => {
                let (version, size) = (outcome.version, outcome.size);
                key.last_seen = Some(version);
                match kind {
                    Kind::Put { id, size } => {
                        Action::Put { id, size: size as u64, condition, expires_at, version: Some(version) }
                    }
                    Kind::Delete => Action::Delete { condition, removed: Some(version) },
                    Kind::Expire => Action::Expire { condition, expires_at, version: Some(version) },
                    Kind::Get { offset, .. } => {
                        assert!(condition.holds_for(Some(version)));
                        let could_be = |&&(id, written): &&(WriteId, usize)| {
                            written as u64 == size && BYTES[id + offset..].starts_with(bytes(outcome.len))
                        };
                        let among = key.writes.iter().filter(could_be).map(|(id, _)| *id).collect();
                        Action::Saw { version, size, among: Some(among), expires_at: None }
                    }
                    _ => {
                        let time = outcome
                            .lifetime
                            .unwrap()
                            .expires_at()
                            .map(|time| time.duration_since(UNIX_EPOCH).unwrap());
                        Action::Saw {
                            version,
                            size,
                            among: None,
                            expires_at: Some(time.map(|time| narrow(time.as_millis()))),
                        }
                    }
                }
            }
            (Err(error), _) => match (error.kind(), error.found()) {
                (ErrorKind::OutcomeUnknown, _) => {
                    let action = match kind {
                        Kind::Put { id, size } => {
                            Action::Put { id, size: size as u64, condition, expires_at, version: None }
                        }
                        Kind::Expire => Action::Expire { condition, expires_at, version: None },
                        _ => Action::Delete { condition, removed: None },
                    };
                    let settled = key.recoveries.iter().copied().find(|&recovered| recovered > intent.left);
                    let has_waited = |&recovered: &u64| (began..=intent.left).contains(&recovered);
                    self.writes_that_waited_through_a_recovery +=
                        u64::from(key.recoveries.iter().any(has_waited));
                    key.in_doubt += usize::from(settled.is_none());
                    key.events.push(Event {
                        ended: settled.unwrap_or(u64::MAX),
                        ..Event::new(began, ended, action)
                    });
                    return Some(error);
                }
                (ErrorKind::NotFound, _) if matches!(kind, Kind::Delete) => Action::DeletedNothing,
                (ErrorKind::NotFound, _) => Action::SawNothing,
                (ErrorKind::ConditionFailed | ErrorKind::OutOfRange, found) => {
                    let holds = condition.holds_for(found.map(|found| found.version));
                    assert_eq!(holds, error.kind() == ErrorKind::OutOfRange, "{intent:?}: {error}");
                    found.map_or(Action::SawNothing, |found| saw(found.version, found.size))
                }
                _ => return Some(error),
            },
        };
        if self.is_cluster && action.is_write() && key.in_doubt > 0 {
            for event in
                key.events.iter_mut().filter(|event| event.ended == u64::MAX && event.reported < began)
            {
                (event.ended, key.in_doubt) = (ended, key.in_doubt - 1);
            }
        }
        key.events.push(event(action));
        None
    }

    fn note_listing(&mut self, page: &[u8], cursors: Range<u64>, event: impl Fn(Action) -> Event) {
        let mut listed = Listed::decode_all(page).unwrap();
        for key in self.keys.iter_mut().filter(|key| cursors.contains(&Slot::of(&key.name).cursor())) {
            let found =
                listed.iter().position(|entry| entry.key == key.name).map(|at| listed.swap_remove(at));
            let action = found.map_or(Action::SawNothing, |entry| saw(entry.version, entry.size.into()));
            key.events.push(event(action));
        }
        assert_eq!(listed, [], "listed twice, or never stored");
    }

    /// The key's drive has been recovered, so each write in doubt has happened by now or never will.
    pub fn note_recovery(&mut self, key: usize) {
        let now = self.tick();
        let key = &mut self.keys[key];
        key.recoveries.push(now);
        if std::mem::take(&mut key.in_doubt) > 0 {
            key.events.iter_mut().filter(|event| event.ended == u64::MAX).for_each(|event| event.ended = now);
        }
    }

    /// Panics unless every key's history is linearizable.
    pub fn check(&self) {
        for (number, key) in self.keys.iter().enumerate() {
            history::check(&key.events, self.is_cache).unwrap_or_else(|why| panic!("key {number}: {why}"));
            let is_judged = self.is_cluster && !self.is_cache;
            assert!(
                !is_judged || history::passes_porcupine(&key.events),
                "Porcupine rejects the history of key {number}"
            );
        }
    }
}
