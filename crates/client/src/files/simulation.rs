//! Writers, renamers, deleters and a sweeper race on a few keys of a model store. A seed decides whose
//! operation comes next, and who pauses or dies. The sweeper takes every writer for dead.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::File;
use super::commit::{Store, abort, begin, commit, keep_open, reclaim, release};
use crate::{Condition, Error, ErrorKind, Stat, Version};
use nvmerail_proto::parts::{PartList, UploadId};
use nvmerail_proto::wire::Retention;

const KEYS: [&[u8]; 3] = [b"a", b"b", b"c"];
const USERS: usize = 4;
const SWEEPER: usize = USERS;

#[derive(Clone)]
struct Stored {
    bytes: Vec<u8>,
    list: Option<PartList>,
    version: Version,
    /// Its writer has been told that it is stored.
    is_acknowledged: bool,
}

struct World {
    seed: u64,
    random: fastrand::Rng,
    values: BTreeMap<Vec<u8>, Stored>,
    versions: u64,
    running: Vec<usize>,
    turn: usize,
    /// A panic would leave the other threads waiting for their turns.
    violation: Option<String>,
}

impl World {
    fn is_whole(&self, list: &PartList) -> bool {
        (0..list.parts()).all(|number| self.values.contains_key(&list.upload.part_key(number)))
    }

    fn pass_turn(&mut self) {
        // Long runs of one are long pauses of the others.
        if !self.running.is_empty() && (!self.running.contains(&self.turn) || self.random.u8(..6) == 0) {
            self.turn = self.running[self.random.usize(..self.running.len())];
        }
    }

    fn check(&mut self, holds: bool, what: &str) {
        if !holds {
            self.violation.get_or_insert(format!("seed {}: {what}", self.seed));
        }
    }

    fn write(
        &mut self,
        key: &[u8],
        new: Option<(&[u8], Option<PartList>)>,
        condition: Condition,
    ) -> Result<Version, Error> {
        let old = self.values.get(key).cloned();
        if !condition.holds_for(old.as_ref().map(|old| old.version)) {
            return Err(Error::condition_failed(key, None));
        }
        self.versions += 1;
        let version = Version::from_u64(self.versions);
        match new {
            Some((bytes, list)) => {
                let is_rewrite = old.as_ref().is_some_and(|old| old.list == list);
                let is_harmless = is_rewrite || old.is_none() || list.is_none_or(|list| self.is_whole(&list));
                self.check(is_harmless, "a list without parts replaced a value");
                let is_acknowledged = is_rewrite && old.is_some_and(|old| old.is_acknowledged);
                self.values
                    .insert(key.to_vec(), Stored { bytes: bytes.to_vec(), list, version, is_acknowledged });
            }
            None => _ = self.values.remove(key),
        }
        self.check_files();
        Ok(version)
    }

    fn check_files(&mut self) {
        let mut lists =
            self.values.values().filter(|stored| stored.is_acknowledged).filter_map(|stored| stored.list);
        self.check(lists.all(|list| self.is_whole(&list)), "a file lost a part");
    }
}

struct Actor<'a> {
    world: &'a (Mutex<World>, Condvar),
    number: usize,
    /// It dies after this many more operations.
    life: usize,
}

impl<'a> Actor<'a> {
    fn turn(&mut self) -> Result<MutexGuard<'a, World>, Error> {
        self.life = self.life.checked_sub(1).ok_or_else(|| Error::in_doubt(b"", "it died"))?;
        let (mut world, changed) = (self.world.0.lock(), &self.world.1);
        if world.turn == self.number {
            world.pass_turn();
        }
        if world.turn != self.number {
            changed.notify_all();
        }
        changed.wait_while(&mut world, |world| world.turn != self.number);
        Ok(world)
    }

    fn leave(self) {
        let (mut world, changed) = (self.world.0.lock(), &self.world.1);
        changed.wait_while(&mut world, |world| world.turn != self.number);
        world.running.retain(|&other| other != self.number);
        world.pass_turn();
        changed.notify_all();
    }

    fn commit(&mut self, list: &PartList, key: &[u8]) -> Result<(), Error> {
        let version = commit(self, list, key, Condition::Always, Retention::default())?;
        let mut world = self.world.0.lock();
        world
            .values
            .get_mut(key)
            .into_iter()
            .for_each(|stored| stored.is_acknowledged |= stored.version == version);
        world.check_files();
        Ok(())
    }

    fn act(&mut self, random: &mut fastrand::Rng) -> Result<(), Error> {
        let [key, other] = [(); 2].map(|()| KEYS[random.usize(..KEYS.len())]);
        match random.u8(..8) {
            0..3 => {
                let list =
                    PartList { upload: UploadId(random.u128(..).to_le_bytes()), size: 1, part_size: 1 };
                begin(self, list.upload, false)?;
                self.put(&list.upload.part_key(0), b"part", Condition::Always)?;
                keep_open(self, list.upload)?;
                match self.commit(&list, key) {
                    Err(error) if error.kind() != ErrorKind::OutcomeUnknown => abort(self, list.upload, 1),
                    other => other,
                }
            }
            3..6 if key != other => {
                let Some(file @ File { list: Some(list), .. }) = self.open(key)? else { return Ok(()) };
                self.commit(&list, other)?;
                if random.bool() {
                    self.delete(key, file.is_current())?;
                    release(self, Some(file));
                }
                Ok(())
            }
            6 => self.put(key, b"plain", Condition::Always).map(drop),
            _ => self.delete(key, Condition::Always).map(drop),
        }
    }

    fn uploads(&mut self) -> Result<BTreeSet<[u8; 16]>, Error> {
        Ok(self.turn()?.values.keys().filter_map(|key| Some(UploadId::of_key(key)?.0.0)).collect())
    }

    fn sweep(&mut self) -> Result<(), Error> {
        for upload in self.uploads()?.into_iter().map(UploadId) {
            let seen = reclaim(self, upload, 1, None)?;
            reclaim(self, upload, 1, seen)?;
        }
        Ok(())
    }
}

impl Store for Actor<'_> {
    fn get(&mut self, key: &[u8]) -> Result<Option<(Vec<u8>, Version)>, Error> {
        Ok(self.turn()?.values.get(key).map(|stored| (stored.bytes.clone(), stored.version)))
    }

    fn open(&mut self, key: &[u8]) -> Result<Option<File>, Error> {
        let file = |&Stored { list, version, .. }: &Stored| File {
            key: key.to_vec(),
            stat: Stat { version, size: 1 },
            list,
        };
        Ok(self.turn()?.values.get(key).map(file))
    }

    fn put(&mut self, key: &[u8], value: &[u8], condition: Condition) -> Result<Version, Error> {
        self.turn()?.write(key, Some((value, None)), condition)
    }

    fn create(&mut self, key: &[u8], value: &[u8], _: bool) -> Result<Version, Error> {
        self.put(key, value, Condition::IfAbsent)
    }

    fn put_list(
        &mut self,
        key: &[u8],
        list: &PartList,
        condition: Condition,
        _: Retention,
    ) -> Result<Version, Error> {
        self.turn()?.write(key, Some((b"", Some(*list))), condition)
    }

    fn rewrite(&mut self, file: &File) -> Result<Version, Error> {
        self.turn()?.write(&file.key, Some((b"", file.list)), file.is_current())
    }

    fn delete(&mut self, key: &[u8], condition: Condition) -> Result<bool, Error> {
        let mut world = self.turn()?;
        if world.values.contains_key(key) {
            world.write(key, None, condition).map(|_| true)
        } else {
            Ok(false)
        }
    }

    fn delete_parts(&mut self, upload: UploadId, parts: u32) -> Result<(), Error> {
        (0..parts).try_for_each(|number| self.delete(&upload.part_key(number), Condition::Always).map(drop))
    }
}

fn run(seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let running = Vec::from_iter(0..=SWEEPER);
    let world = World {
        seed,
        random: random.fork(),
        values: BTreeMap::new(),
        versions: 0,
        running,
        turn: 0,
        violation: None,
    };
    let world = &(Mutex::new(world), Condvar::new());
    std::thread::scope(|scope| {
        for number in 0..=SWEEPER {
            let (mut actor, mut random) =
                (Actor { world, number, life: random.usize(30..150) }, random.fork());
            scope.spawn(move || {
                while actor.life > 0 {
                    // An error is a lost race, or its death.
                    _ = if number == SWEEPER { actor.sweep() } else { actor.act(&mut random) };
                }
                actor.leave();
            });
        }
    });
    let mut last = Actor { world, number: world.0.lock().turn, life: usize::MAX };
    last.sweep().unwrap();
    let (left, world) = (last.uploads().unwrap(), world.0.lock());
    assert_eq!(world.violation, None);
    let named = BTreeSet::from_iter(world.values.values().filter_map(|stored| Some(stored.list?.upload.0)));
    assert!(left.is_subset(&named), "seed {seed}: an upload that no key names was kept");
}

#[test]
fn no_pause_or_death_costs_a_file_or_leaks_a_part() {
    (0..4000).for_each(run);
}
