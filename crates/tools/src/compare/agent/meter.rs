//! What a load costs the node in this process: counters before and after, divided by its operations.

use std::collections::BTreeSet;
use std::io;
use std::time::{Duration, Instant};

use crate::NotMeasured;
use crate::compare::readings::{Metric, Reading, Readings};
use crate::system::events::{CpuEvents, Events};
use crate::system::usage;
use nvmerail_device as device;
use nvmerail_node::{LoopPhase, Node, PhaseTimes};
use nvmerail_proto::checksum::BlockCrcs;
use nvmerail_proto::config::Backend;
use nvmerail_proto::limits::BLOCK;
use nvmerail_proto::os_error::{explain, is_out_of_descriptors};
use nvmerail_proto::stats::NodeStatus;
use nvmerail_sys::host::cpu;

/// Counting system calls slows them, so that is done apart from the rest, during the warm-up.
pub enum Meter {
    SystemCalls(io::Result<Events>),
    Costs(Box<Snapshot>, io::Result<CpuEvents>),
}

pub struct Snapshot {
    status: NodeStatus,
    /// These two by worker.
    stages: Vec<PhaseTimes>,
    worker_cpu: Vec<Option<Duration>>,
    process_cpu: Option<Duration>,
    page_faults: Option<u64>,
    pages_pinned: Option<u64>,
    block_requests: Option<u64>,
}

fn worker_threads(status: &NodeStatus) -> Vec<u32> {
    status.workers().map(|worker| worker.thread_id).collect()
}

/// What a reader of the figures has to know.
pub fn caveat() -> Option<String> {
    let is_partial = CpuEvents::of(&[cpu::thread_id()]).is_ok_and(|events| !events.include_kernel);
    is_partial.then(|| "dTLB misses and IPC leave out the kernel; run as root to count it too".to_owned())
}

impl Meter {
    pub fn start(node: &Node, system_calls: bool) -> Self {
        let threads = worker_threads(&node.status());
        if system_calls {
            return Self::SystemCalls(Events::system_calls(&threads));
        }
        let events = CpuEvents::of(&threads);
        Self::Costs(Box::new(Snapshot::take(node)), events)
    }

    pub fn stop(self, node: &Node, ops: u64, seconds: f64) -> Readings {
        let ops = ops as f64;
        let mut readings = match self {
            Self::SystemCalls(calls) => {
                let refused = |cause| match is_out_of_descriptors(&cause) {
                    true => format!("they cannot be counted {}", explain(&cause, &[])),
                    false => format!("counting them needs root, and a kernel with tracing ({cause})"),
                };
                let calls = calls.and_then(|mut calls| calls.total()).map_err(refused).map_err(NotMeasured);
                Readings([(Metric::Syscalls, calls.map(|calls| calls / ops))].into())
            }
            Self::Costs(before, events) => {
                let hardware = hardware(events, ops);
                let after = Snapshot::take(node);
                let mut readings = after.time_since(&before, ops, seconds);
                readings.0.extend(after.counts_since(&before, ops).into_iter().chain(hardware));
                readings.0.insert(Metric::CachedCrc, Ok(cached_crc_gib_per_s()));
                readings
            }
        };
        let is_infinite = |reading: &&mut Reading| reading.as_ref().is_ok_and(|figure| !figure.is_finite());
        for reading in readings.0.values_mut().filter(is_infinite) {
            *reading = Err(NotMeasured::because("the run was too short; raise --time"));
        }
        readings
    }
}

fn counter_error(cause: &io::Error) -> NotMeasured {
    NotMeasured::because(match cause.kind() {
        io::ErrorKind::PermissionDenied => {
            "the CPU's counters need root, or kernel.perf_event_paranoid at 2 or less"
        }
        io::ErrorKind::NotFound | io::ErrorKind::Unsupported => {
            "the CPU has no such counter, as in most virtual machines"
        }
        _ => return NotMeasured(format!("the CPU's counters cannot be read ({cause})")),
    })
}

fn hardware(events: io::Result<CpuEvents>, ops: f64) -> [(Metric, Reading); 2] {
    let (misses, ipc) = match events {
        Ok(CpuEvents { mut cycles, mut instructions, dtlb_misses, .. }) => (
            dtlb_misses
                .and_then(|mut misses| Ok(misses.total()? / ops))
                .map_err(|cause| counter_error(&cause)),
            instructions
                .total()
                .and_then(|done| Ok(done / cycles.total()?))
                .map_err(|cause| counter_error(&cause)),
        ),
        Err(cause) => (Err(counter_error(&cause)), Err(counter_error(&cause))),
    };
    [(Metric::DtlbMisses, misses), (Metric::Ipc, ipc)]
}

/// The best of some tries, since an interruption only ever slows one.
fn cached_crc_gib_per_s() -> f64 {
    let blocks = vec![1; 4 * BLOCK];
    let time_one = |_| {
        let began = Instant::now();
        std::hint::black_box(BlockCrcs::of(std::hint::black_box(&blocks)));
        began.elapsed()
    };
    blocks.len() as f64 / f64::from(1 << 30) / (0..32).map(time_one).min().unwrap_or_default().as_secs_f64()
}

impl Snapshot {
    fn take(node: &Node) -> Self {
        let (pages_pinned, status) = (usage::pages_pinned(), node.status());
        let threads = worker_threads(&status);
        let devices = status.drives().map(|drive| device::block_device_under(&drive.name.parse().ok()?));
        let devices: Option<BTreeSet<_>> = devices.collect();
        Self {
            stages: node.stage_times(),
            // First, since that brings the process's sum up to date.
            worker_cpu: threads.iter().map(|&thread| usage::thread_cpu_time(thread)).collect(),
            process_cpu: usage::process_cpu_time(),
            page_faults: threads.iter().map(|&thread| usage::page_faults(thread)).sum(),
            pages_pinned,
            block_requests: devices.and_then(|devices| devices.into_iter().map(usage::block_requests).sum()),
            status,
        }
    }

    fn time_since(&self, before: &Self, ops: f64, seconds: f64) -> Readings {
        let (mut stages, mut busiest, mut at_drives, mut in_workers) =
            ([0.0; LoopPhase::ALL.len()], 0.0, 0, 0);
        for (worker, (now, then)) in self.stages.iter().zip(&before.stages).enumerate() {
            let ran = self.worker_cpu[worker].zip(before.worker_cpu[worker]).map(|(now, then)| now - then);
            let spent =
                LoopPhase::ALL.map(|stage| (now.busy[stage as usize] - then.busy[stage as usize]) as f64);
            let blocks = self.status.backend == Backend::Sync;
            let spent = on_cpu(spent, (now.stepping - then.stepping) as f64, ran, blocks);
            stages.iter_mut().zip(spent).for_each(|(sum, time)| *sum += time / 1e3 / ops);
            busiest = f64::max(busiest, spent.iter().sum::<f64>() / 1e9 / seconds);
            at_drives += now.at_drives - then.at_drives;
            in_workers += now.in_worker - then.in_worker;
        }
        let sums = [
            (Metric::Cpu, stages.iter().sum()),
            (Metric::WorkerBusy, busiest),
            (Metric::AtDrives, at_drives as f64 / 1e9 / seconds),
            (Metric::InWorkers, in_workers as f64 / 1e9 / seconds),
        ];
        Metric::stages().into_iter().zip(stages).chain(sums).collect()
    }

    fn counts_since(&self, before: &Self, ops: f64) -> [(Metric, Reading); 6] {
        let per_op = |count: fn(&Self) -> Option<u64>, missing: &str| {
            let counted =
                count(self).zip(count(before)).map(|(now, then)| now.saturating_sub(then) as f64 / ops);
            counted.ok_or_else(|| NotMeasured::because(missing))
        };
        let waits = |snapshot: &Self| {
            let workers = snapshot.status.workers().map(|worker| &worker.activity);
            Some(workers.map(|done| done.memory_waits + done.connection_waits + done.drive_waits).sum())
        };
        let process_cpu_us = |snapshot: &Self| snapshot.process_cpu?.as_micros().try_into().ok();
        let uncounted = "the kernel keeps no count for the device under the drives";
        let block_requests = match self.status.backend {
            Backend::Spdk => Err(NotMeasured::because("SPDK does not use the block layer")),
            Backend::Passthru => {
                Err(NotMeasured::because("the block layer does not count passthrough commands"))
            }
            // Recovery has read the drives, so zero means that the device keeps no statistics.
            _ if self.block_requests == Some(0) => Err(NotMeasured::because(uncounted)),
            _ => per_op(|snapshot| snapshot.block_requests, uncounted),
        };
        let iowq_threads = usage::iowq_threads().map(|count| count as f64);
        let no_proc = "/proc cannot be read";
        [
            (Metric::TotalCpu, per_op(process_cpu_us, "the process's clock cannot be read")),
            (Metric::PagesPinned, per_op(|at| at.pages_pinned, "/proc/vmstat does not count them")),
            (Metric::PageFaults, per_op(|snapshot| snapshot.page_faults, no_proc)),
            (Metric::BlockRequests, block_requests),
            (Metric::IowqThreads, iowq_threads.ok_or_else(|| NotMeasured::because(no_proc))),
            (Metric::MemoryWaits, per_op(waits, "")),
        ]
    }
}

/// The stopwatch runs on while a worker is off its CPU. One that `blocks` is then waiting in its
/// reap, and any other has been preempted, anywhere.
fn on_cpu<const N: usize>(
    mut stages: [f64; N],
    stepping: f64,
    ran: Option<Duration>,
    blocks: bool,
) -> [f64; N] {
    let away = ran.map_or(0.0, |ran| (stepping - ran.as_nanos() as f64).max(0.0));
    if blocks {
        stages[LoopPhase::Reap as usize] = (stages[LoopPhase::Reap as usize] - away).max(0.0);
    } else if away > 0.0 {
        stages.iter_mut().for_each(|time| *time *= 1.0 - away / stepping);
    }
    stages
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_off_the_cpu_is_not_busy_time() {
        let ran = |nanoseconds| Some(Duration::from_nanos(nanoseconds));
        assert_eq!(on_cpu([100.0, 800.0], 1000.0, ran(250), true), [100.0, 50.0]);
        assert_eq!(on_cpu([100.0, 800.0], 1000.0, ran(500), false), [50.0, 400.0]);
        assert_eq!(on_cpu([100.0, 800.0], 1000.0, ran(1100), false), [100.0, 800.0]);
    }
}
