//! What the kernel has counted of this process, of memory and of block devices.
#![allow(unsafe_code)]

use std::time::Duration;

use nvmerail_sys::host::{attribute, names_in};

fn read_clock(clock: libc::clockid_t) -> Option<Duration> {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes only to `time`, and refuses a clock that does not exist.
    (unsafe { libc::clock_gettime(clock, &raw mut time) } == 0).then_some(())?;
    Some(Duration::new(time.tv_sec.try_into().ok()?, time.tv_nsec.try_into().ok()?))
}

/// The CPU time of a thread of this process.
pub fn thread_cpu_time(thread: u32) -> Option<Duration> {
    // How the kernel numbers the scheduler's clock of one thread.
    read_clock(!thread.cast_signed() << 3 | 6)
}

/// With that of its io-wq and SQPOLL threads, and of threads that have ended.
pub fn process_cpu_time() -> Option<Duration> {
    read_clock(libc::CLOCK_PROCESS_CPUTIME_ID)
}

/// Minor and major ones, of a thread of this process.
pub fn page_faults(thread: u32) -> Option<u64> {
    let stat = attribute(format!("/proc/self/task/{thread}/stat"))?;
    let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
    [7, 9].iter().map(|&place| fields.get(place)?.parse::<u64>().ok()).sum()
}

/// The threads that io_uring has started in this process for work that would block.
pub fn iowq_threads() -> Option<usize> {
    let threads = names_in("/proc/self/task");
    let names = threads.iter().filter_map(|thread| attribute(format!("/proc/self/task/{thread}/comm")));
    (!threads.is_empty()).then(|| names.filter(|name| name.starts_with("iou-wrk")).count())
}

/// By anyone on the machine, since it started.
pub fn pages_pinned() -> Option<u64> {
    // Without root, each CPU may hold back up to 125 pages for a second.
    let _ = std::fs::write("/proc/sys/vm/stat_refresh", "1");
    attribute("/proc/vmstat")?
        .lines()
        .find_map(|line| line.strip_prefix("nr_foll_pin_acquired ")?.parse().ok())
}

/// The reads and writes that a block device has completed, for anyone. An empty flush counts as a write.
pub fn block_requests(device_number: u64) -> Option<u64> {
    let (major, minor) = (rustix::fs::major(device_number), rustix::fs::minor(device_number));
    let stat = attribute(format!("/sys/dev/block/{major}:{minor}/stat"))?;
    let fields: Vec<_> = stat.split_whitespace().collect();
    [0, 4].iter().map(|&place| fields.get(place)?.parse::<u64>().ok()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use nvmerail_sys::host::cpu::thread_id;

    #[test]
    fn a_thread_s_faults_and_time_are_its_own() {
        let (thread, before) = (thread_id(), page_faults(thread_id()).unwrap());
        // Too large for the allocator to have at hand. Even on hugepages that is 32 faults.
        std::hint::black_box(vec![1_u8; 64 << 20]);
        assert!(page_faults(thread).unwrap() >= before + 32);
        let own = || read_clock(libc::CLOCK_THREAD_CPUTIME_ID).unwrap();
        assert!([own(), thread_cpu_time(thread).unwrap(), own(), process_cpu_time().unwrap()].is_sorted());
    }
}
