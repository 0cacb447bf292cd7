//! Building an index from the entries that recovery reads, on several threads once there are many.
//!
//! Invariant: a key's entries all go to one [`Part`], in their order.

use std::sync::mpsc::{self, SyncSender};
use std::thread::{Scope, ScopedJoinHandle};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::entry::Decoded;
use crate::index::{CellHead, Index};
use crate::{SortKey, StoreError, Usage, Value};
use nvmerail_proto::limits::narrow;
use nvmerail_sys::host::headroom::Headroom;

/// A part is handed its entries once they have this many bytes.
const BATCH_BYTES: usize = 128 << 10;
/// Partitions grow in larger steps than while they serve, and are shrunk at the end.
const SLACK: usize = 4;
/// A part grows by this much between two checks of the free memory.
const MEMORY_STEP: u64 = 512 << 10;
/// For what the other parts and drives take before their next check.
const MEMORY_MARGIN: u64 = 32 << 20;

/// In a batch, it comes before the value of a PUT or the key of a DELETE.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Queued {
    sort_key: u64,
    last_used: u32,
    /// 0 for a PUT.
    deleted_key_len: u32,
}

/// What some of the index's groups hold.
pub struct Loaded {
    pub usage: Usage,
    /// Packed, and in order.
    pub extents: Vec<u64>,
}

/// Every `count`th group of the index, from `number` on.
#[derive(Clone, Copy)]
struct Part<'a> {
    index: &'a Index,
    number: usize,
    count: usize,
    usage: Usage,
    /// What it took when the free memory was last checked.
    checked_memory: u64,
}

impl Part<'_> {
    fn apply(&mut self, mut batch: &[u8]) -> Result<(), StoreError> {
        while let Ok((Queued { sort_key, last_used, deleted_key_len }, rest)) =
            Queued::read_from_prefix(batch)
        {
            let (mut old, mut new) = Default::default();
            let note_old = |value: &Value, _| old = Usage::of(Some(value));
            if deleted_key_len == 0 {
                let value;
                (value, batch) = Value::split_off(rest).expect("a batch has whole values");
                new = Usage::of(Some(value));
                self.index.insert(
                    SortKey(sort_key),
                    &CellHead::new(last_used, false),
                    value,
                    SLACK,
                    note_old,
                );
            } else {
                let key;
                (key, batch) = rest.split_at(deleted_key_len as usize);
                self.index.remove(SortKey(sort_key), key, note_old);
            }
            self.usage = self.usage.replacing(old, new);
        }
        if self.usage.memory > self.checked_memory + MEMORY_STEP {
            self.checked_memory = self.usage.memory;
            check_memory(MEMORY_STEP)?;
        }
        Ok(())
    }

    fn finish(self) -> Result<Loaded, StoreError> {
        if self.usage.memory > MEMORY_STEP {
            check_memory(self.usage.records * size_of::<u64>() as u64)?;
        }
        let mut extents = Vec::with_capacity(narrow(self.usage.records));
        for group in (self.number..self.index.group_count()).step_by(self.count) {
            let note = |value: &Value| {
                extents.extend(value.packed_extents().iter().copied().map(u64::from_le_bytes))
            };
            self.index.shrink(group, note);
        }
        extents.sort_unstable();
        Ok(Loaded { usage: self.usage, extents })
    }
}

/// An allocation that fails would abort the process, and a cgroup would kill it, both without a word.
fn check_memory(wanted: u64) -> Result<(), StoreError> {
    // Where the limits cannot be read, the node says so as it settles its budget.
    let too_little = Headroom::now().ok().filter(|headroom| headroom.bytes < wanted + MEMORY_MARGIN);
    too_little.map_or(Ok(()), |headroom| Err(StoreError::OutOfMemory(headroom)))
}

enum Runner<'scope, 'env> {
    /// Until its first batch is full, and for good if there is no thread to be had.
    Here(Part<'env>),
    Thread(SyncSender<Vec<u8>>, ScopedJoinHandle<'scope, Result<Loaded, StoreError>>),
}

pub struct Loader<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    index: &'env Index,
    /// Each with the batch that is being filled for it.
    runners: Vec<(Runner<'scope, 'env>, Vec<u8>)>,
}

impl<'scope, 'env> Loader<'scope, 'env> {
    pub fn new(scope: &'scope Scope<'scope, 'env>, index: &'env Index, threads: usize) -> Self {
        let part =
            |number| Part { index, number, count: threads, usage: Usage::default(), checked_memory: 0 };
        Self {
            scope,
            index,
            runners: (0..threads).map(|number| (Runner::Here(part(number)), Vec::new())).collect(),
        }
    }

    /// `time` is by the drive's clock, and the entry's idle time counts back from it.
    #[inline]
    pub fn push(&mut self, entry: Decoded<'_>, time: u32) -> Result<(), StoreError> {
        let sort_key = SortKey::of(entry.key());
        let (last_used, deleted_key_len, bytes) = match entry {
            Decoded::Put(value, idle) => (time.saturating_sub(idle), 0, value.as_bytes()),
            Decoded::Delete(key) => (time, narrow(key.len()), key),
        };
        let number = self.index.group_of(sort_key) % self.runners.len();
        let (_, batch) = &mut self.runners[number];
        batch.extend_from_slice(Queued { sort_key: sort_key.0, last_used, deleted_key_len }.as_bytes());
        batch.extend_from_slice(bytes);
        if batch.len() < BATCH_BYTES { Ok(()) } else { self.hand_over(number) }
    }

    fn hand_over(&mut self, number: usize) -> Result<(), StoreError> {
        let (runner, batch) = &mut self.runners[number];
        let batch = std::mem::replace(batch, Vec::with_capacity(batch.len()));
        if let Runner::Here(mut part) = *runner {
            let (sender, batches) = mpsc::sync_channel::<Vec<u8>>(2);
            let work =
                move || batches.iter().try_for_each(|batch| part.apply(&batch)).and_then(|()| part.finish());
            if let Ok(thread) =
                std::thread::Builder::new().name("recover".to_owned()).spawn_scoped(self.scope, work)
            {
                *runner = Runner::Thread(sender, thread);
            }
        }
        match runner {
            Runner::Here(part) => part.apply(&batch),
            Runner::Thread(sender, _) if sender.send(batch).is_ok() => Ok(()),
            // It has ended early, so it has an error.
            Runner::Thread(..) => Self::finish_all(std::mem::take(&mut self.runners)).map(drop),
        }
    }

    pub fn finish(self) -> Result<Vec<Loaded>, StoreError> {
        Self::finish_all(self.runners)
    }

    fn finish_all(runners: Vec<(Runner<'scope, 'env>, Vec<u8>)>) -> Result<Vec<Loaded>, StoreError> {
        let (mut loaded, mut threads) = (Vec::new(), Vec::new());
        for (runner, batch) in runners {
            match runner {
                Runner::Here(mut part) => loaded.push(part.apply(&batch).and_then(|()| part.finish())),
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
