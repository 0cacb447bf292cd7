//! Building an index from the entries that recovery reads, on several threads once there are many.
//!
//! Inserted as they come, each entry would miss the cache several times. So they wait in buckets, each for a
//! narrow range of the index, and a bucket is sorted and applied as a whole.
//!
//! Invariant: a key's entries all go to one bucket of one [`Part`], in their order.

use std::sync::mpsc::{self, SyncSender};
use std::thread::{Scope, ScopedJoinHandle};

use zerocopy::IntoBytes;

use crate::entry::Decoded;
use crate::index::{CellHead, Index, Packed};
use crate::{SortKey, StoreError, Usage, Value};
use nvmerail_proto::limits::{PAGE, narrow};
use nvmerail_sys::host::headroom::Headroom;
use nvmerail_sys::memory::prefetch;

/// A part is handed its entries once they have this many bytes. Any more, and malloc would map each batch anew.
const BATCH_BYTES: usize = 120 << 10;
/// So that the reader can go on while a part waits for a CPU.
const QUEUED_BATCHES: usize = 4;
/// There are then at most 1,024 buckets, whose ends all stay in the cache.
const GROUPS_PER_BUCKET: usize = 16;
/// A bucket grows in chunks of up to this size, whose memory the index then takes over.
const CHUNK_BYTES: usize = 32 << 10;
/// Partitions that get more entries later grow in larger steps than while they serve, and are shrunk at the end.
const SLACK: usize = 4;
/// A part grows by this much between two checks of the free memory.
const MEMORY_STEP: u64 = 512 << 10;
/// For what the other parts and drives take before their next check.
const MEMORY_MARGIN: u64 = 32 << 20;

/// What the recovery of one drive may use.
#[derive(Clone, Copy)]
pub struct Resources {
    /// Besides the one that reads.
    pub threads: usize,
    /// For entries that wait to be sorted. With less than they all take, the index is built in several passes.
    pub spare_bytes: u64,
}

impl Resources {
    /// For a node that is serving meanwhile.
    pub const FEW: Self = Self { threads: 1, spare_bytes: 4 << 20 };
}

/// An entry as it waits: its sort key, and then its cell. That of a DELETE has nothing but a key.
#[derive(Clone, Copy)]
struct Queued<'a> {
    sort_key: SortKey,
    cell: &'a [u8],
}

impl<'a> Queued<'a> {
    const VALUE_AT: usize = size_of::<CellHead>();

    /// Takes the first one off `bytes`, and returns it with its own bytes.
    #[inline]
    fn take(bytes: &mut &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (sort_key, rest) = bytes.split_first_chunk()?;
        let (value, _) = Value::split_off(&rest[Self::VALUE_AT..])?;
        let cell = &rest[..Self::VALUE_AT + size_of_val(value)];
        let own = bytes.split_off(..sort_key.len() + cell.len())?;
        Some((Self { sort_key: SortKey(u64::from_ne_bytes(*sort_key)), cell }, own))
    }

    #[inline]
    fn value(&self) -> &'a Value {
        Value::split_off(&self.cell[Self::VALUE_AT..]).expect("a cell is whole").0
    }
}

/// By sort key and then by key. Of a key's entries, the last stays last.
fn sorted<'a>(entries: &[Queued<'a>]) -> Vec<Queued<'a>> {
    // Plain numbers sort several times as fast, so each entry's place stands in for the low bits of its sort key.
    let places = entries.len().next_power_of_two() as u64 - 1;
    let mut order =
        Vec::from_iter(entries.iter().zip(0..).map(|(entry, place)| entry.sort_key.0 & !places | place));
    order.sort_unstable();
    let mut sorted = Vec::from_iter(order.iter().map(|number| entries[narrow::<usize, _>(number & places)]));
    for tied in
        sorted.chunk_by_mut(|a, b| a.sort_key.0 ^ b.sort_key.0 <= places).filter(|tied| tied.len() > 1)
    {
        tied.sort_by_key(|entry| (entry.sort_key, entry.value().key()));
    }
    sorted
}

/// What some of the index's groups hold.
pub struct Loaded {
    pub usage: Usage,
    /// Packed, and in order.
    pub extents: Vec<u64>,
}

fn bucket_of(index: &Index, sort_key: SortKey) -> usize {
    index.group_of(sort_key) / GROUPS_PER_BUCKET
}

/// Every `count`th bucket of the index, from `number` on.
struct Part<'a> {
    index: &'a Index,
    number: usize,
    count: usize,
    /// The chunks of each bucket of the index.
    buckets: Vec<Vec<Vec<u8>>>,
    waiting_bytes: u64,
    spare_bytes: u64,
    usage: Usage,
    /// What it took when the free memory was last checked.
    checked_memory: u64,
}

impl<'a> Part<'a> {
    fn new(index: &'a Index, number: usize, resources: Resources) -> Self {
        Self {
            index,
            number,
            count: resources.threads,
            buckets: vec![Vec::new(); index.group_count().div_ceil(GROUPS_PER_BUCKET)],
            waiting_bytes: 0,
            spare_bytes: resources.spare_bytes / resources.threads as u64,
            usage: Usage::default(),
            checked_memory: 0,
        }
    }

    fn own_buckets(&self) -> impl Iterator<Item = usize> + use<> {
        (self.number..self.buckets.len()).step_by(self.count)
    }

    fn receive(&mut self, mut batch: &[u8]) -> Result<(), StoreError> {
        while let Some((Queued { sort_key, .. }, bytes)) = Queued::take(&mut batch) {
            let chunks = &mut self.buckets[bucket_of(self.index, sort_key)];
            match chunks.last_mut() {
                Some(chunk) if bytes.len() <= chunk.capacity() - chunk.len() => {
                    chunk.extend_from_slice(bytes)
                }
                last => {
                    let doubled = last.map_or(0, |chunk| 2 * chunk.capacity());
                    let mut chunk = Vec::with_capacity(doubled.min(CHUNK_BYTES));
                    chunk.extend_from_slice(bytes);
                    chunks.push(chunk);
                }
            }
            self.waiting_bytes += bytes.len() as u64;
            if self.waiting_bytes > self.spare_bytes {
                self.own_buckets().try_for_each(|bucket| self.apply(bucket))?;
            }
        }
        self.check_growth()
    }

    /// Moves a bucket's entries into the index.
    fn apply(&mut self, bucket: usize) -> Result<(), StoreError> {
        let (index, chunks) = (self.index, std::mem::take(&mut self.buckets[bucket]));
        let mut entries = Vec::new();
        for mut bytes in chunks.iter().map(Vec::as_slice) {
            self.waiting_bytes -= bytes.len() as u64;
            // Each entry says where the next starts, so their cache misses would not overlap.
            bytes.iter().step_by(64).for_each(|line| prefetch(line));
            entries.extend(std::iter::from_fn(|| Some(Queued::take(&mut bytes)?.0)));
        }
        let mut entries = sorted(&entries);
        entries.dedup_by(|later, earlier| {
            let is_same = later.sort_key == earlier.sort_key && later.value().key() == earlier.value().key();
            if is_same {
                earlier.cell = later.cell;
            }
            is_same
        });
        let mut cells = Vec::new();
        for of_a_group in entries.chunk_by(|a, b| index.group_of(a.sort_key) == index.group_of(b.sort_key)) {
            let group = index.group_of(of_a_group[0].sort_key);
            if index.is_empty(group) {
                cells.clear();
                cells.extend(of_a_group.iter().map(|entry| (entry.sort_key, (entry.cell, entry.value()))));
                cells.retain(|(_, (_, value))| !value.is_only_a_key());
                self.fill(group, &cells);
            } else {
                of_a_group.iter().for_each(|entry| self.merge(entry));
            }
            self.check_growth()?;
        }
        Ok(())
    }

    fn fill(&mut self, group: usize, cells: &[(SortKey, Packed<'_>)]) {
        let add = |sum: Usage, (_, (_, value)): &_| sum.replacing(Usage::default(), Usage::of(Some(*value)));
        self.usage = cells.iter().fold(self.usage, add);
        self.index.fill(group, cells);
    }

    fn merge(&mut self, entry: &Queued<'_>) {
        let (value, mut old) = (entry.value(), Usage::default());
        let note_old = |value: &Value, _| old = Usage::of(Some(value));
        let new = Some(value).filter(|value| !value.is_only_a_key());
        match new {
            Some(value) => {
                self.index.insert(entry.sort_key, CellHead::of(entry.cell), value, SLACK, note_old)
            }
            None => self.index.remove(entry.sort_key, value.key(), note_old),
        }
        self.usage = self.usage.replacing(old, Usage::of(new));
    }

    fn check_growth(&mut self) -> Result<(), StoreError> {
        let memory = self.usage.memory + self.waiting_bytes;
        if memory > self.checked_memory + MEMORY_STEP {
            self.checked_memory = memory;
            check_memory(MEMORY_STEP)?;
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Loaded, StoreError> {
        let mut extents = Vec::new();
        for bucket in self.own_buckets() {
            self.apply(bucket)?;
            let wanted = narrow::<usize, _>(self.usage.records) - extents.len();
            if wanted > extents.capacity() - extents.len() {
                // Doubling could waste more than the budget allows for.
                let wanted = wanted.max(extents.len() / 4);
                if self.usage.memory > MEMORY_STEP {
                    check_memory((wanted * size_of::<u64>()) as u64)?;
                }
                extents.reserve_exact(wanted);
            }
            let groups = (bucket * GROUPS_PER_BUCKET..self.index.group_count()).take(GROUPS_PER_BUCKET);
            let mut note = |value: &Value| {
                extents.extend(value.packed_extents().iter().copied().map(u64::from_le_bytes))
            };
            groups.for_each(|group| self.index.shrink(group, &mut note));
        }
        extents.sort_unstable();
        Ok(Loaded { usage: self.usage, extents })
    }
}

/// An allocation that fails would abort the process, and a cgroup would kill it, both without a word.
fn check_memory(wanted: u64) -> Result<(), StoreError> {
    // The budget leaves more than an eighth spare, so a node that ran under a small limit can start again.
    let margin = |headroom: &Headroom| MEMORY_MARGIN.min(headroom.limit / 8);
    // Where the limits cannot be read, the node says so as it settles its budget.
    let too_little = Headroom::now().ok().filter(|headroom| headroom.bytes < wanted + margin(headroom));
    too_little.map_or(Ok(()), |headroom| Err(StoreError::OutOfMemory(headroom)))
}

enum Runner<'scope, 'env> {
    /// If there was no thread to be had, or no need for one.
    Here(Part<'env>),
    Thread(SyncSender<Vec<u8>>, ScopedJoinHandle<'scope, Result<Loaded, StoreError>>),
}

pub struct Loader<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    index: &'env Index,
    resources: Resources,
    /// Each is started when its first batch is full, and has the batch that is being filled for it.
    runners: Vec<(Option<Runner<'scope, 'env>>, Vec<u8>)>,
}

impl<'scope, 'env> Loader<'scope, 'env> {
    pub fn new(scope: &'scope Scope<'scope, 'env>, index: &'env Index, resources: Resources) -> Self {
        let threads = resources.threads.min(index.group_count().div_ceil(GROUPS_PER_BUCKET));
        let runners = (0..threads).map(|_| (None, Vec::new())).collect();
        Self { scope, index, resources: Resources { threads, ..resources }, runners }
    }

    /// `time` is by the drive's clock, and the entries' idle times count back from it.
    pub fn extend(&mut self, entries: &[Decoded<'_>], time: u32) -> Result<(), StoreError> {
        // In a pass of their own the hashes overlap. Each copy would otherwise wait for its hash, and hold up the next.
        let route = |entry: &Decoded<'_>| {
            let sort_key = SortKey::of(entry.key());
            (sort_key, bucket_of(self.index, sort_key) % self.runners.len())
        };
        let routes = Vec::from_iter(entries.iter().map(route));
        entries
            .iter()
            .zip(routes)
            .try_for_each(|(&entry, (sort_key, number))| self.push(number, sort_key, entry, time))
    }

    #[inline]
    fn push(
        &mut self,
        number: usize,
        sort_key: SortKey,
        entry: Decoded<'_>,
        time: u32,
    ) -> Result<(), StoreError> {
        let (_, batch) = &mut self.runners[number];
        batch.extend(sort_key.0.to_ne_bytes());
        match entry {
            Decoded::Put(value, idle) => {
                batch.extend_from_slice(CellHead::new(time.saturating_sub(idle), false).as_bytes());
                batch.extend_from_slice(value.as_bytes());
            }
            Decoded::Delete(key) => batch
                .extend(CellHead::new(time, false).as_bytes().iter().chain(&Value::before(key)).chain(key)),
        }
        if batch.len() < BATCH_BYTES { Ok(()) } else { self.hand_over(number) }
    }

    fn hand_over(&mut self, number: usize) -> Result<(), StoreError> {
        let (runner, batch) = &mut self.runners[number];
        let batch = std::mem::replace(batch, Vec::with_capacity(batch.len() + PAGE));
        let start = || {
            let new_part = || Part::new(self.index, number, self.resources);
            let ((sender, batches), mut part) = (mpsc::sync_channel::<Vec<u8>>(QUEUED_BATCHES), new_part());
            let work = move || {
                batches.iter().try_for_each(|batch| part.receive(&batch)).and_then(|()| part.finish())
            };
            let thread =
                std::thread::Builder::new().name("recover".to_owned()).spawn_scoped(self.scope, work);
            thread.map_or_else(|_| Runner::Here(new_part()), |thread| Runner::Thread(sender, thread))
        };
        match runner.get_or_insert_with(start) {
            Runner::Here(part) => part.receive(&batch),
            Runner::Thread(sender, _) if sender.send(batch).is_ok() => Ok(()),
            // It has ended early, so it has an error.
            Runner::Thread(..) => self.finish().map(drop),
        }
    }

    pub fn finish(&mut self) -> Result<Vec<Loaded>, StoreError> {
        let (mut loaded, mut threads) = (Vec::new(), Vec::new());
        for (number, (runner, batch)) in self.runners.drain(..).enumerate() {
            match runner.unwrap_or_else(|| Runner::Here(Part::new(self.index, number, self.resources))) {
                Runner::Here(mut part) => loaded.push(part.receive(&batch).and_then(|()| part.finish())),
                Runner::Thread(sender, thread) => {
                    // If it has ended, joining it gives the reason.
                    let _ = sender.send(batch);
                    threads.push(thread);
                }
            }
        }
        let join = |thread: ScopedJoinHandle<'_, _>| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        loaded.into_iter().chain(threads.into_iter().map(join)).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::extent::Extent;
    use crate::record::Checksum;
    use crate::{Attributes, ValueBuf};
    use nvmerail_device::{PageCount, PageNo};
    use nvmerail_proto::wire::Version;

    #[test]
    fn each_key_gets_its_last_entry_however_many_threads_and_passes_there_are() {
        for (threads, spare_bytes, tag) in
            [(1, u64::MAX, ""), (3, u64::MAX, "{one}"), (3, 300_000, ""), (2, 100_000, "{one}"), (2, 0, "")]
        {
            let (index, mut model) = (Index::new(1 << 16), BTreeMap::new());
            let mut random = fastrand::Rng::with_seed(spare_bytes);
            let parts = std::thread::scope(|scope| {
                let mut loader = Loader::new(scope, &index, Resources { threads, spare_bytes });
                for number in 1..60_000 {
                    let key = format!("{tag}{}", random.u32(..20_000)).into_bytes();
                    if random.u8(..4) == 0 {
                        loader.extend(&[Decoded::Delete(&key)], number).unwrap();
                        model.remove(&key);
                        continue;
                    }
                    let extents = [Extent { start: PageNo(number.into()), pages: PageCount(1) }.pack()];
                    let (version, checksum) = (Version(number.into()), Some(Checksum::new(0, &[])));
                    let value = ValueBuf::new(&key, version, 9, &extents, checksum, Attributes::default());
                    loader.extend(&[Decoded::Put(&value, 0)], number).unwrap();
                    model.insert(key, number);
                }
                loader.finish().unwrap()
            });
            for (key, &number) in &model {
                let found = index.with(SortKey::of(key), key, |cell| (cell.version(), cell.last_used()));
                assert_eq!(found, Some((Version(number.into()), number)));
            }
            let mut listed = 0;
            index.for_each(|_| listed += 1);
            let counted: u64 = parts.iter().map(|part| part.usage.keys).sum();
            let extents: usize = parts.iter().map(|part| part.extents.len()).sum();
            assert_eq!([listed, narrow(counted), extents], [model.len(); 3]);
        }
    }
}
