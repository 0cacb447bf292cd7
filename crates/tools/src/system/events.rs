//! Counting events of some threads of this process, through the kernel's perf interface.

use std::io::{self, Read};

use perf_event::events::{Cache, CacheId, CacheOp, CacheResult, Event, Hardware, Tracepoint};
use perf_event::{Builder, Counter, ReadFormat};
use rustix::fs::{Mode, OFlags};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags};

const SYSTEM_CALL: &str = "events/raw_syscalls/sys_enter/id";

/// It counts from when it is made.
pub struct Events(Vec<Counter>);

/// The CPU's own counters.
pub struct CpuEvents {
    pub cycles: Events,
    pub instructions: Events,
    pub dtlb_misses: io::Result<Events>,
    /// An ordinary user may be allowed to count only outside the kernel.
    pub include_kernel: bool,
}

impl CpuEvents {
    pub fn of(threads: &[u32]) -> io::Result<Self> {
        let open = |include_kernel| {
            let misses = Cache { which: CacheId::DTLB, operation: CacheOp::READ, result: CacheResult::MISS };
            Ok(Self {
                cycles: Events::open(Hardware::CPU_CYCLES, threads, include_kernel)?,
                instructions: Events::open(Hardware::INSTRUCTIONS, threads, include_kernel)?,
                dtlb_misses: Events::open(misses, threads, include_kernel),
                include_kernel,
            })
        };
        open(true).or_else(|_: io::Error| open(false))
    }
}

impl Events {
    /// While this exists, every system call on the machine is a little slower.
    pub fn system_calls(threads: &[u32]) -> io::Result<Self> {
        let id = std::fs::read_to_string(format!("/sys/kernel/tracing/{SYSTEM_CALL}"))
            .or_else(|_| read_unmounted_tracefs(SYSTEM_CALL))?;
        Self::open(Tracepoint::with_id(id.trim().parse().map_err(io::Error::other)?), threads, true)
    }

    fn open(event: impl Event, threads: &[u32], include_kernel: bool) -> io::Result<Self> {
        let mut builder = Builder::new(event);
        builder.exclude_kernel(!include_kernel).enabled(true);
        builder.read_format(ReadFormat::TOTAL_TIME_ENABLED | ReadFormat::TOTAL_TIME_RUNNING);
        let counters = threads.iter().map(|thread| builder.observe_pid(thread.cast_signed()).build());
        counters.collect::<io::Result<_>>().map(Self)
    }

    /// The sum over the threads, scaled up where a counter had to take turns with others.
    pub fn total(&mut self) -> io::Result<f64> {
        let scaled = |counter: &mut Counter| {
            let read = counter.read_count_and_time()?;
            match (read.time_enabled, read.time_running) {
                (0, _) => Ok(0.0),
                (_, 0) => Err(io::Error::other("other programs have all of the CPU's counters")),
                (enabled, running) => Ok(read.count as f64 * (enabled as f64 / running as f64)),
            }
        };
        self.0.iter_mut().map(scaled).sum()
    }
}

/// The mount is attached nowhere, and ends with its descriptor.
fn read_unmounted_tracefs(path: &str) -> io::Result<String> {
    let context = rustix::mount::fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    rustix::mount::fsconfig_create(&context)?;
    let root =
        rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_RDONLY)?;
    let (file, mut text) = (rustix::fs::openat(&root, path, OFlags::CLOEXEC, Mode::empty())?, String::new());
    std::fs::File::from(file).read_to_string(&mut text).map(|_| text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn system_calls_are_counted_exactly_or_refused() {
        match Events::system_calls(&[nvmerail_sys::host::cpu::thread_id()]) {
            Ok(mut calls) => {
                let before = calls.total().unwrap();
                (0..1000).for_each(|_| _ = rustix::process::getppid());
                // Reading the counter is one too.
                assert_eq!(calls.total().unwrap() - before, 1001.0);
            }
            Err(refusal) => assert!(refusal.raw_os_error().is_some(), "{refusal}"),
        }
    }
}
