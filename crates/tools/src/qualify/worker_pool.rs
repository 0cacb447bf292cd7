//! Real drives behind the node's own backends, and a pinned thread with an arena for each worker.

use std::collections::BTreeMap;
use std::os::unix::fs::FileTypeExt;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;
use std::time::Instant;

use itertools::Itertools;

use super::tally::Tally;
use super::testbed::{IoSetup, Subject, Testbed};
use super::worker::{self, Clock, Job};
use crate::system::throttle;
use crate::{NotMeasured, ToolError};
use nvmerail_device::{self as device, Access, Device, DeviceError, DriveName, Drives, OpenDrive};
use nvmerail_node::config::Config;
use nvmerail_proto::config::Pages;
use nvmerail_proto::limits::{CHUNK, PAGE};
use nvmerail_sys::host::nvme::BlockDevice;
use nvmerail_sys::host::topology::Topology;
use nvmerail_sys::host::{self, cpu, in_use};
use nvmerail_sys::memory::{Arena, Region};

struct WallClock;

impl Clock for WallClock {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn idle(&self, device: &dyn Device) {
        if device.awaits_a_kernel_thread() { std::thread::yield_now() } else { std::hint::spin_loop() }
    }
}

struct WorkerThread {
    jobs: Sender<Job>,
    tallies: Receiver<Vec<Tally>>,
    thread: JoinHandle<()>,
}

pub struct WorkerPool {
    drives: Arc<Drives>,
    subjects: Vec<Subject>,
    topology: Topology,
    io_setup: IoSetup,
    pages: Pages,
    arena_bytes: usize,
    most_workers: usize,
    threads: BTreeMap<usize, WorkerThread>,
    /// Why no more can start.
    refusal: Option<String>,
}

/// The usual fixes speak of a config, and here there is none.
fn unopened(error: DeviceError) -> ToolError {
    match error {
        DeviceError::Missing(name) => {
            ToolError::failed(format!("drive {name} was not found; put it back, or correct its name"))
        }
        DeviceError::WrongKind(name) => {
            ToolError::Usage(format!("drive {name} is neither a block device nor a regular file; name one"))
        }
        DeviceError::Twice(one, other) => {
            ToolError::Usage(format!("{one} and {other} are the same drive; name it once"))
        }
        DeviceError::NoNamespace(name) => ToolError::failed(format!(
            "drive {name} is not a whole NVMe namespace, which the passthru backend needs; use --backend uring"
        )),
        other => ToolError::failed(other),
    }
}

/// A node may share a disk or a file with others. A test of the hardware may not.
fn refuse_if_in_use(name: &DriveName) -> Result<(), DeviceError> {
    let user = device::kernel_path(name)
        .and_then(|path| in_use::user_of_file(&path).or_else(|| in_use::user_of_disk_under(&path)));
    user.map_or(Ok(()), |user| Err(DeviceError::InUse { drive: name.clone(), user }))
}

impl WorkerPool {
    /// Opens the drives of the config's one shard. A worker needs `bytes_for_a_drive` for each of its drives.
    pub fn open(config: &Config, access: Access, bytes_for_a_drive: usize) -> Result<Self, ToolError> {
        let (names, mut notes) = (&config.shards[0].drives, Vec::new());
        names.iter().try_for_each(refuse_if_in_use).map_err(ToolError::failed)?;
        let (drives, absences) =
            Drives::open_present(&config.device(), &[names], access, &mut notes).map_err(unopened)?.remove(0);
        absences.into_iter().next().map_or(Ok(()), |(_, error)| Err(unopened(error)))?;
        nvmerail_node::refuse_owned_drives(&drives).map_err(ToolError::failed)?;
        let (topology, allowed) = (Topology::of_this_machine(), cpu::allowed().map_err(ToolError::failed)?);
        let subjects: Vec<_> = names
            .iter()
            .zip(drives.held())
            .map(|(name, (_, drive))| subject(name, &drive, &topology, &allowed))
            .collect();
        if let Some(small) = subjects.iter().find(|subject| subject.pages < (CHUNK / PAGE) as u64) {
            let name = &small.name;
            return Err(ToolError::Usage(format!("drive {name} is too small; give one of at least 1 MiB")));
        }
        let most_workers = config.shards[0].workers.unwrap_or(usize::MAX).min(allowed.len());
        Ok(Self {
            io_setup: IoSetup { backend: Some(drives.backend()), io: None, notes },
            drives: Arc::new(drives),
            arena_bytes: bytes_for_a_drive * subjects.len().div_ceil(most_workers),
            subjects,
            topology,
            pages: config.memory.pages,
            most_workers,
            threads: BTreeMap::new(),
            refusal: None,
        })
    }

    fn start(&mut self, cpu: usize) -> Result<WorkerThread, ToolError> {
        let (drives, pages, bytes, node) =
            (Arc::clone(&self.drives), self.pages, self.arena_bytes, self.topology.cpu(cpu).numa_node);
        let ((jobs, inbox), (outbox, tallies), (report, ready)) =
            (mpsc::channel(), mpsc::channel(), mpsc::channel());
        let work = move || {
            let mut notes = Vec::new();
            let mut set_up = || -> Result<_, Box<dyn std::error::Error>> {
                cpu::pin(&[cpu])?;
                let arena = Arena::new(Region::map(bytes, pages, node, &mut notes)?);
                Ok((drives.device(&arena, &mut notes)?, arena))
            };
            match set_up() {
                Err(error) => drop(report.send(Err(ToolError::failed(error)))),
                Ok((mut device, arena)) => {
                    let io = format!("{}, on {}", device.describe(), arena.region().pages().describe());
                    let _ = report.send(Ok((io, notes)));
                    for job in inbox {
                        let _ = outbox.send(worker::run(&mut *device, &arena, &WallClock, &job));
                    }
                }
            }
        };
        let builder = std::thread::Builder::new().name(format!("qualify-{cpu}"));
        let thread = builder.spawn(work).map_err(ToolError::failed)?;
        let (io, notes) = match ready.recv().unwrap_or_else(|_| Err(panicked())) {
            Ok(started) => started,
            Err(why) => {
                // Until it has ended it holds the drives, which could then not go back to their driver.
                let _ = thread.join();
                return Err(why);
            }
        };
        self.io_setup.io.get_or_insert(io);
        self.io_setup.notes.extend(notes);
        Ok(WorkerThread { jobs, tallies, thread })
    }

    fn stop_all(&mut self) {
        let threads: Vec<_> =
            std::mem::take(&mut self.threads).into_values().map(|worker| worker.thread).collect();
        threads.into_iter().for_each(|thread| drop(thread.join()));
        self.refusal = None;
    }
}

fn panicked() -> ToolError {
    ToolError::failed("a worker has panicked")
}

fn subject(name: &DriveName, drive: &OpenDrive, topology: &Topology, allowed: &[usize]) -> Subject {
    let (attachment, path) = (drive.attachment(), device::kernel_path(name));
    let cards = attachment.iter().flat_map(|place| topology.pci_devices(place)).collect::<Vec<_>>();
    let nodes = attachment.as_ref().map(|place| topology.numa_nodes(place)).unwrap_or_default();
    let own_number = device::block_device_under(name);
    let is_block =
        path.iter().flat_map(|path| path.metadata()).any(|found| found.file_type().is_block_device());
    let disk = own_number.map(BlockDevice::new);
    let device_number = disk.as_ref().and_then(BlockDevice::number).or(own_number);
    let mut cpus: Vec<_> = allowed.iter().map(|&id| topology.cpu(id)).collect();
    cpus.sort_by_key(|cpu| {
        (cpu.numa_node.is_some_and(|node| !nodes.contains(&node)), cpu.core == 0, cpu.id != cpu.core)
    });
    Subject {
        name: name.clone(),
        pages: drive.pages().0,
        admin: drive.admin().map_err(NotMeasured::because),
        address: cards.first().copied().filter(|_| cards.len() == 1),
        is_file: path.as_ref().is_some_and(|path| path.is_file()),
        path,
        device_number,
        is_partition: is_block && device_number != own_number,
        neighbours: disk
            .iter()
            .filter(|_| is_block)
            .flat_map(BlockDevice::siblings)
            .map(|other| (other.id, other.device))
            .collect(),
        throttle: throttle::limits(topology, &host::cpu_cgroup())
            .into_iter()
            .find(|limit| Some(limit.device) == device_number)
            .map(|limit| limit.to_string()),
        cpus: cpus.into_iter().map(|cpu| cpu.id).collect(),
    }
}

impl Testbed for WorkerPool {
    fn subjects(&self) -> &[Subject] {
        &self.subjects
    }

    fn topology(&self) -> &Topology {
        &self.topology
    }

    fn io_setup(&self) -> IoSetup {
        // Every worker reports the same fallbacks.
        let notes = self.io_setup.notes.iter().unique().cloned().collect();
        IoSetup { notes, ..self.io_setup.clone() }
    }

    fn most_workers(&self) -> usize {
        self.most_workers
    }

    fn spawn(&mut self, cpu: usize) -> Result<(), ToolError> {
        if self.threads.contains_key(&cpu) {
            return Ok(());
        }
        if let Some(why) = &self.refusal {
            return Err(ToolError::failed(why));
        }
        let worker = self.start(cpu).inspect_err(|why| {
            if !self.threads.is_empty() {
                let note = format!("no more than {} workers could start: {why}", self.threads.len());
                self.io_setup.notes.push(note);
                self.refusal = Some(why.to_string());
            }
        })?;
        self.threads.insert(cpu, worker);
        Ok(())
    }

    fn run(&mut self, jobs: Vec<(usize, Job)>) -> Result<Vec<Tally>, ToolError> {
        let sent = jobs.into_iter().map(|(cpu, job)| self.threads[&cpu].jobs.send(job).map(|()| cpu));
        let mut tallies = Vec::new();
        for cpu in sent.collect::<Result<Vec<_>, _>>().map_err(|_| panicked())? {
            tallies.extend(self.threads[&cpu].tallies.recv().map_err(|_| panicked())?);
        }
        let abandoned = tallies.iter().filter(|tally| tally.faults.abandoned.is_some());
        let lost: Vec<_> = abandoned.map(|tally| tally.drive).collect();
        if !lost.is_empty() {
            // The next workers start with fresh memory, and without those drives.
            self.stop_all();
            self.drives.retain(|id| !lost.contains(&id.0));
            for drive in lost {
                self.subjects[drive].admin = Err(NotMeasured::because("it has stopped working"));
            }
        }
        Ok(tallies)
    }
}

impl Drop for WorkerPool {
    fn drop(&mut self) {
        self.stop_all();
    }
}
