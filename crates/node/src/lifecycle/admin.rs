//! The admin thread. It carries out the requests that would block a worker, and starts a thread for
//! each drive that is to be brought back, replaced or added, since that may take hours.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::control::Control;
use super::error::Cause;
use super::hardware;
use super::mounter::Mounter;
use super::remount::Remount;
use super::replace::{find_in_config, no_other_drive, reread_config};
use super::resize::resize;
use super::shard_drives::ShardDrives;
use crate::config::Config;
use crate::worker::{AdminReply, AdminRequest, Requester, ShardState};
use nvmerail_device::{DriveName, Drives};
use nvmerail_proto::limits::{MAX_DRIVES, PAGE};
use nvmerail_proto::wire::{Replacement, Resize, ResizePlan, Status};

pub(super) const TICK: Duration = Duration::from_millis(250);

#[derive(Clone)]
struct AdminShard {
    state: Arc<ShardState>,
    drives: Arc<Drives>,
    /// `None` for a shard that started with no drive, and so can take none.
    changes: Option<Arc<ShardDrives>>,
}

pub(super) struct AdminThread {
    config: Config,
    control: Arc<Control>,
    shards: Vec<AdminShard>,
    /// The drives that did not serve at the start, until the first tick.
    absent: Vec<(Arc<ShardDrives>, DriveName)>,
    remounts: Vec<JoinHandle<()>>,
    replacements: Vec<JoinHandle<()>>,
}

impl AdminThread {
    pub fn new(config: Config, control: Arc<Control>) -> Self {
        let (remounts, replacements) = (Vec::new(), Vec::new());
        Self { config, control, shards: Vec::new(), absent: Vec::new(), remounts, replacements }
    }

    /// In the order of the config.
    pub fn add_shard(&mut self, state: Arc<ShardState>, mounter: Option<Arc<Mounter>>, drives: Arc<Drives>) {
        let changes = mounter.map(|mounter| {
            Arc::new(ShardDrives::new(mounter, Arc::clone(&drives), Arc::clone(&self.control)))
        });
        if let Some(changes) = &changes {
            let listed = self.config.shards[self.shards.len()].drives.iter();
            let absent = listed.filter(|name| !changes.is_serving(name));
            self.absent.extend(absent.map(|name| (Arc::clone(changes), name.clone())));
        }
        self.shards.push(AdminShard { state, drives, changes });
    }

    /// A request may come through any shard, whichever the drive belongs to.
    pub fn tick(&mut self) {
        for threads in [&mut self.remounts, &mut self.replacements] {
            for ended in threads.extract_if(.., |thread| thread.is_finished()) {
                ended.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            }
        }
        self.start_remounts();
        for shard in 0..self.shards.len() {
            while let Some((request, requester)) = self.shards[shard].state.next_admin_request() {
                self.carry_out(request, requester, shard);
            }
        }
    }

    fn start_remounts(&mut self) {
        let ours = || Vec::from_iter(self.config.drives().cloned());
        let mut start = |name: DriveName, work: Box<dyn FnOnce() -> Result<(), Cause> + Send>| {
            // It ends early only because the node stops.
            match std::thread::Builder::new().name("remount".to_owned()).spawn(|| drop(work())) {
                Ok(thread) => self.remounts.push(thread),
                Err(cause) => {
                    tracing::error!("drive {name} stays out until a restart: {}", Cause::Thread(cause))
                }
            }
        };
        for (shard, name) in self.absent.drain(..) {
            let remount = Remount::new(&shard, name.clone(), ours());
            start(name, Box::new(|| remount.run()));
        }
        for shard in self.shards.iter().flat_map(|shard| &shard.changes) {
            for (claim, id, drive) in shard.take_failed() {
                let remount = Remount::new(shard, claim.name.clone(), ours());
                start(claim.name.clone(), Box::new(move || remount.run_after_failure(claim, id, drive)));
            }
        }
    }

    fn carry_out(&mut self, request: AdminRequest, requester: Requester, shard: usize) {
        let AdminShard { state, drives, .. } = self.shards[shard].clone();
        match request {
            AdminRequest::Replace(request) => self.start_change(state, requester, move |shards, config| {
                replace(shards, config, &request).map(AdminReply::Position)
            }),
            AdminRequest::Resize(order) => self.start_change(state, requester, move |shards, config| {
                let bytes =
                    serde_json::json!(resize(&changes_of(shards), config, &order)?).to_string().into_bytes();
                Ok(AdminReply::Document { bytes, capacity: PAGE })
            }),
            AdminRequest::Hardware { hosts, capacity } => {
                let described = hardware::describe(&hosts, drives.attachments().into_iter());
                let bytes = serde_json::json!(described).to_string().into_bytes();
                state.reply(requester, AdminReply::Document { bytes, capacity });
            }
        }
    }

    /// Does `change` on a thread of its own, with the config as its file has it now.
    fn start_change(
        &mut self,
        state: Arc<ShardState>,
        requester: Requester,
        change: impl FnOnce(&[AdminShard], &Config) -> Result<AdminReply, Cause> + Send + 'static,
    ) {
        let reply = move |outcome: Result<AdminReply, Cause>| {
            state.reply(
                requester,
                outcome.unwrap_or_else(|cause| AdminReply::Failed(Status::Io.because(cause.to_string()))),
            );
        };
        if self.replacements.len() == MAX_DRIVES {
            return reply(Err(Cause::Replace(format!(
                "{MAX_DRIVES} changes of drives are under way; wait for one to end"
            ))));
        }
        let (running, shards, own_reply) = (self.config.clone(), self.shards.clone(), reply.clone());
        let work = move || own_reply(reread_config(&running).and_then(|config| change(&shards, &config)));
        match std::thread::Builder::new().name("drive-change".to_owned()).spawn(work) {
            Ok(thread) => self.replacements.push(thread),
            Err(cause) => reply(Err(Cause::Thread(cause))),
        }
    }

    pub fn resize(&self, config: &Config, order: &Resize) -> Result<ResizePlan, Cause> {
        resize(&changes_of(&self.shards), config, order)
    }

    /// Returns the position that the drive took.
    pub fn replace(&self, config: &Config, request: &Replacement) -> Result<usize, Cause> {
        replace(&self.shards, config, request)
    }

    /// Once the workers have ended.
    pub fn close_drives(&self) {
        self.shards.iter().take(1).for_each(|shard| shard.drives.close_all());
    }

    /// Whether the threads for single drives all end within `limit`. One may be waiting for a silent drive.
    pub fn threads_end_within(&self, limit: Duration) -> bool {
        let (deadline, threads) = (Instant::now() + limit, || self.remounts.iter().chain(&self.replacements));
        while !threads().all(JoinHandle::is_finished) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(10));
        }
        threads().all(JoinHandle::is_finished)
    }

    pub fn take_threads(&mut self) -> Vec<JoinHandle<()>> {
        self.remounts.drain(..).chain(self.replacements.drain(..)).collect()
    }
}

fn replace(shards: &[AdminShard], config: &Config, request: &Replacement) -> Result<usize, Cause> {
    let listed = find_in_config(config, &request.drive)?;
    shards[listed.0]
        .changes
        .as_ref()
        .ok_or_else(|| no_other_drive(listed.0))?
        .replace(config, listed, request)
}

fn changes_of(shards: &[AdminShard]) -> Vec<Option<Arc<ShardDrives>>> {
    shards.iter().map(|shard| shard.changes.clone()).collect()
}
