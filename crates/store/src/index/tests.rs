use std::collections::BTreeMap;

use super::*;
use crate::extent::Extent;
use crate::record::Checksum;
use crate::{Attributes, ValueBuf};
use nvmerail_device::{PageCount, PageNo};
use nvmerail_proto::limits::{CHUNK, MAX_KEY, MAX_VALUE};

fn small(key: &[u8], version: u64) -> ValueBuf {
    let extent = Extent { start: PageNo(version), pages: PageCount(1) }.pack();
    ValueBuf::new(key, Version(version), 100, &[extent], Some(Checksum::new(0, &[])), Attributes::default())
}

fn insert(index: &Index, value: &Value) -> Option<(Version, bool)> {
    let mut replaced = None;
    let note = |old: &Value, is_held| replaced = Some((old.version(), is_held));
    index.insert(SortKey::of(value.key()), &CellHead::new(0, false), value, SLACK, note);
    replaced
}

fn hold(index: &Index, key: &[u8]) -> Option<Hold> {
    index.with(SortKey::of(key), key, |mut value| value.hold(SortKey::of(key)))
}

/// The values in each scan.
fn scans(index: &Index) -> Vec<Vec<ValueBuf>> {
    let (mut all, mut next) = (Vec::new(), Some(SortKey::default()));
    while let Some(from) = next {
        let mut own = Vec::new();
        next = index.scan(from, |value| own.push(ValueBuf::from(&*value)));
        let is_within = |key: SortKey| key >= from && next.is_none_or(|end| key < end);
        assert!(own.iter().all(|value| is_within(SortKey::of(value.key()))));
        all.push(own);
    }
    all
}

/// What it has allocated beyond its base.
fn heap(index: &Index) -> u64 {
    let of_a_group = |group: &CachePadded<SpinMutex<Group, Yield>>| {
        let mut group = group.lock();
        let own: usize = group.partitions().iter().map(Partition::heap).sum();
        own + size_of_val(&group.partitions()[1..])
    };
    index.groups.iter().map(of_a_group).sum::<usize>() as u64
}

#[test]
fn random_operations_agree_with_a_map_and_free_each_value_once_when_its_last_hold_ends() {
    for seed in 0..12 {
        let (mut random, index) = (fastrand::Rng::with_seed(seed), Index::new(0));
        let (tag, keys) =
            (["", "{one}"][narrow::<usize, _>(seed % 2)], [30, 3000][narrow::<usize, _>(seed / 2 % 2)]);
        let (mut model, mut holds, mut unfreed) = (BTreeMap::new(), Vec::new(), BTreeMap::new());
        for version in 1..40_000 {
            let number = random.usize(..keys);
            let key = format!(
                "{tag}{number}{}",
                "-".repeat(if number % 50 == 0 { MAX_KEY - 20 } else { number % 9 })
            );
            let key = key.into_bytes();
            let mut displaced = None;
            // The index grows and shrinks by turns.
            match random.u64(..8) + 3 * (version / 10_000 % 2) {
                0..4 => {
                    let extents = vec![Extent { start: PageNo(1), pages: PageCount(257) }; MAX_VALUE / CHUNK];
                    let value = match random.u8(..) {
                        0 => ValueBuf::plain(&key, version, MAX_VALUE, &extents),
                        1..64 => ValueBuf::plain(&key, version, 0, &[]),
                        _ => small(&key, version),
                    };
                    displaced = insert(&index, &value);
                    assert_eq!(model.insert(key, value).map(|old| old.version()), displaced.map(|old| old.0));
                    unfreed.insert(version, 0);
                }
                4 => {
                    let held = hold(&index, &key);
                    assert_eq!(held.is_some(), model.contains_key(&key));
                    held.iter().for_each(|held| *unfreed.get_mut(&held.version.0).unwrap() += 1);
                    holds.extend(held.zip(model.get(&key).cloned()));
                }
                5 if !holds.is_empty() => {
                    let (held, value) = holds.swap_remove(random.usize(..holds.len()));
                    assert_eq!(index.with_held(&held, |found| ValueBuf::from(found)), value);
                    *unfreed.get_mut(&held.version.0).unwrap() -= 1;
                    index.release(&mut { held }, |last| displaced = Some((last.version(), false)));
                    let is_last = unfreed[&value.version().0] == 0 && model.get(value.key()) != Some(&value);
                    assert_eq!(displaced.is_some(), is_last);
                }
                _ => {
                    index.remove(SortKey::of(&key), &key, |old, is_held| {
                        displaced = Some((old.version(), is_held))
                    });
                    assert_eq!(model.remove(&key).map(|old| old.version()), displaced.map(|old| old.0));
                }
            }
            if let Some((Version(old), is_held)) = displaced {
                assert_eq!(unfreed[&old] > 0, is_held);
                if !is_held {
                    unfreed.remove(&old);
                }
            }
        }
        let stored = BTreeMap::from_iter(
            scans(&index).concat().into_iter().map(|value| (value.key().to_vec(), value)),
        );
        assert!(stored == model && index.keys.iter().map(Counter::get).sum::<u64>() == model.len() as u64);
    }
}

#[test]
fn two_keys_that_share_a_version_are_told_apart() {
    let index = Index::new(0);
    let keys = Vec::from_iter((0..2000).map(|number| format!("{{one}}{number}").into_bytes()));
    keys.iter().for_each(|key| _ = insert(&index, &small(key, 7)));
    for (key, held) in keys.iter().zip(Vec::from_iter(keys.iter().map(|key| hold(&index, key).unwrap()))) {
        assert_eq!(index.with_version(held.sort_key, Version(7), |value| value.key() == key), Some(true));
        assert_eq!(insert(&index, &small(key, 8)), Some((Version(7), true)));
        assert!(index.with_version(held.sort_key, Version(7), |_| ()).is_none());
        let mut freed = None;
        index.release(&mut { held }, |value| freed = Some(value.key().to_vec()));
        assert_eq!(freed.as_ref(), Some(key));
    }
}

#[test]
fn a_key_takes_at_most_48_bytes_beyond_its_own_and_no_scan_grows_even_if_all_share_a_slot() {
    assert_eq!(memory_of(&small(b"12345678", 1)), INDEX_BYTES_PER_KEY + 9);
    for tag in ["plain", "{one}"] {
        let (index, key) = (Index::new(0), |number: u64| format!("{tag}{number:011}").into_bytes());
        for keys in 1..=150_000 {
            insert(&index, &small(&key(keys), keys));
            if keys % 10_000 == 0 {
                assert!(heap(&index) <= (48 + 16) * keys, "{} bytes for {keys} keys", heap(&index));
            }
        }
        assert!(scans(&index).iter().all(|values| values.len() < 400));
        for number in (1..=150_000).filter(|number| number % 100 != 0) {
            index.remove(SortKey::of(&key(number)), &key(number), |_, _| ());
        }
        assert!(heap(&index) <= 1500 * memory_of(&small(&key(1), 1)), "{} bytes are left", heap(&index));
    }
}

#[test]
fn the_keys_of_one_slot_are_found_without_a_look_at_most_others() {
    let index = Index::new(100_000);
    let key = |number: u64| {
        format!("{}{number}", if number.is_multiple_of(100) { "{wanted}" } else { "" }).into_bytes()
    };
    (1..=100_000).for_each(|number| _ = insert(&index, &small(&key(number), number)));
    let slot_of = |sort_key: SortKey| sort_key.0 >> 50;
    let (wanted, mut found, mut seen) = (slot_of(SortKey::of(b"wanted")), 0, 0);
    let mut next = Some(SortKey(wanted << 50));
    while let Some(from) = next.filter(|&from| slot_of(from) == wanted) {
        next =
            index.scan(from, |value| (found, seen) = (found + u32::from(value.key()[0] == b'{'), seen + 1));
    }
    assert!(found == 1000 && seen < 1400, "{found} among {seen}");
}
