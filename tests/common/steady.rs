//! Counts what a worker allocates and faults in while it serves GETs.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use nvmerail::client::{Buffer, Client, Operation};

use crate::fixture::{KIB, MIB, random_bytes};

static WATCHED_THREAD: AtomicU32 = AtomicU32::new(0);
static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

struct Counting;

// SAFETY: every call goes on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let watched = WATCHED_THREAD.load(Ordering::Relaxed);
        if watched != 0 && rustix::thread::gettid().as_raw_pid().cast_unsigned() == watched {
            ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        }
        // SAFETY: the caller's promises are those that this needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn page_faults(thread: u32) -> u64 {
    let stat = std::fs::read_to_string(format!("/proc/self/task/{thread}/stat")).unwrap();
    let fields: Vec<_> = stat.rsplit_once(") ").unwrap().1.split(' ').collect();
    let (minor, major) = (fields[7], fields[9]);
    minor.parse::<u64>().unwrap() + major.parse::<u64>().unwrap()
}

const SIZES: [usize; 5] = [100, 4 * KIB, 64 * KIB, MIB, 2 * MIB + 1];

/// Whole values and ranges of each size, and a key that is not there.
fn read(client: &mut Client, buffers: &mut Vec<Buffer>, rounds: usize) {
    for _ in 0..rounds {
        for (key, offset) in (0..6u8).flat_map(|key| [(key, 0), (key, 99)]) {
            let buffer = buffers.pop().unwrap();
            client.submit(Operation::get_range(&[key], offset, u64::MAX, buffer).tag(key.into()));
        }
        while let Some(done) = client.wait() {
            assert_eq!(done.result.is_ok(), done.tag < 5);
            buffers.extend(done.buffer);
        }
        // Long enough for the worker to go to sleep, which is part of its loop too.
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}

/// The node runs in this process with one worker, and nothing else here may fork meanwhile.
pub fn assert_gets_allocate_and_fault_nothing(client: &mut Client, rounds: usize) {
    let mut buffers = client.buffers(12, 3 * MIB).unwrap();
    assert_allocates_and_faults_nothing(client, |client| read(client, &mut buffers, rounds));
}

/// The same for any way to `read` the keys `[0]` to `[4]`, which are stored first.
pub fn assert_allocates_and_faults_nothing(client: &mut Client, mut read: impl FnMut(&mut Client)) {
    let worker = client.status().unwrap().workers().next().unwrap().thread_id;
    ALLOCATIONS.store(0, Ordering::Relaxed);
    WATCHED_THREAD.store(worker, Ordering::Relaxed);
    (0u8..).zip(SIZES).for_each(|(key, size)| _ = client.put([key], &random_bytes(1, size)).unwrap());
    assert!(ALLOCATIONS.load(Ordering::Relaxed) > 0 && page_faults(worker) > 0, "the counters are dead");

    read(client);
    // A timer's first run or the kernel's compaction may fault a page once. A GET's own would recur.
    let allocations = ALLOCATIONS.load(Ordering::Relaxed);
    let mut faults = Vec::new();
    while faults.last() != Some(&0) {
        assert!(faults.len() < 3, "every run of GETs faulted pages: {faults:?}");
        let before = page_faults(worker);
        read(client);
        faults.push(page_faults(worker) - before);
    }
    assert_eq!(ALLOCATIONS.load(Ordering::Relaxed), allocations, "GETs allocated");
    WATCHED_THREAD.store(0, Ordering::Relaxed);
}
