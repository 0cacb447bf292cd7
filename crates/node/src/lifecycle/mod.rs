//! From a config to a running node: drives, recovery, pinned workers and listeners.

mod admin;
mod budget;
mod check;
mod contents;
mod control;
mod coordinating;
mod cpus;
mod error;
mod format;
mod hardware;
mod launch;
mod listener;
mod membership;
mod monitor;
mod mount;
mod mounter;
mod offline;
mod overrides;
mod policy;
mod remount;
mod replace;
mod reserve;
mod resize;
mod scaffold;
mod secrets;
mod shard_drives;
mod status;
mod sweeping;
mod threads;
mod zero_copy;

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub use check::{Checked, Checker, check};
pub use contents::refuse_owned_drives;
pub use cpus::{Placement, arena_places, carriers, placements};
pub(crate) use error::Cause;
pub use error::NodeError;
pub use format::{Formatted, format, format_unless};
pub use launch::start_local;
pub use offline::{make_cache, replace_offline, resize_offline};
pub use overrides::IoOverrides;
pub use scaffold::{Scaffold, TOKEN};
pub use zero_copy::zero_copy_shortfall;

pub(crate) use self::mounter::Mounter;
#[cfg(test)]
pub(crate) use self::{membership::Seat, mounter::Incoming};

use self::admin::AdminThread;
use self::control::Control;
use self::monitor::Monitor;
use self::status::StatusReporter;
use crate::worker::PhaseTimes;
use nvmerail_proto::config::{Address, ConfigError};
use nvmerail_proto::stats::NodeStatus;

/// How long a process that is about to end waits for a failed drive to close.
const LAST_WAIT: Duration = Duration::from_secs(1);

/// How long a node that is about to stop tries to hand its slots over. It then redirects clients for a while, since
/// a write on a connection that closes would be in doubt.
const HANDOVER_LIMIT: Duration = Duration::from_secs(20);
const LINGER: Duration = Duration::from_millis(750);
const HANDOVER_POLL: Duration = Duration::from_millis(10);

/// A running node. Dropping it stops it.
pub struct Node {
    reporter: Arc<StatusReporter>,
    addresses: Vec<Address>,
    control: Arc<Control>,
    admin: Arc<Mutex<AdminThread>>,
    threads: Vec<JoinHandle<()>>,
    monitor: Option<Monitor>,
}

impl Node {
    /// Where it listens, shard by shard in the config's order, with the ports that it got.
    pub fn addresses(&self) -> &[Address] {
        &self.addresses
    }

    /// The same report that clients get.
    pub fn status(&self) -> NodeStatus {
        self.reporter.status()
    }

    /// Reads the files of its tokens and passwords again. If one is unusable, nothing changes.
    ///
    /// A connection whose secret is no longer among them gets no further request served.
    pub fn reload_secrets(&self) -> Result<(), ConfigError> {
        self.reporter.secrets.reload()
    }

    /// One for each worker, in the order of the status.
    #[doc(hidden)]
    pub fn stage_times(&self) -> Vec<PhaseTimes> {
        self.reporter.shards().iter().flat_map(|shard_state| shard_state.stage_times()).collect()
    }

    /// A time at which, or after which, every worker has made progress.
    #[doc(hidden)]
    pub fn oldest_tick(&self) -> Option<Instant> {
        self.reporter.oldest_tick()
    }

    /// `false` once one of its threads has died, which stops the others.
    pub fn is_running(&self) -> bool {
        !self.control.is_stopping()
    }

    /// Has the other copies of its slots take over, if there are any.
    #[doc(hidden)]
    pub fn hand_over(&self) {
        let mut shards = self.reporter.shards();
        shards.retain(|state| state.routing().accepted_losses.is_some() && !self.addresses.is_empty());
        for state in &shards {
            state.moves.lock().is_stopping = true;
            state.moves.wake_coordinator();
        }
        let (began, mut busy_at) = (Instant::now(), Instant::now());
        while !shards.is_empty() && self.is_running() && busy_at.elapsed() < LINGER {
            if began.elapsed() >= HANDOVER_LIMIT {
                return tracing::warn!(
                    "some slots were not handed over within {HANDOVER_LIMIT:?}; see `nvmerail cluster status`"
                );
            }
            std::thread::sleep(HANDOVER_POLL);
            if !shards.iter().all(|state| state.moves.lock().has_left) {
                busy_at = Instant::now();
            }
        }
    }

    /// Hands its slots over to their other copies, refuses new requests, gives those in flight a few seconds to finish, and frees the drives.
    pub fn stop(mut self) -> Result<(), NodeError> {
        self.hand_over();
        self.join()
    }

    /// For a process that ends next. It leaves the index to the kernel, since freeing it key by key takes long.
    ///
    /// `false` if a thread is still waiting for a silent drive, so that no library may be shut down under it.
    #[doc(hidden)]
    pub fn stop_before_exit(self) -> Result<bool, NodeError> {
        let mut node = std::mem::ManuallyDrop::new(self);
        node.stop_serving()?;
        let is_over = node.admin.lock().threads_end_within(LAST_WAIT);
        Ok(is_over)
    }

    fn stop_serving(&mut self) -> Result<(), NodeError> {
        self.control.stop();
        self.reporter.shards().iter().for_each(|shard_state| shard_state.moves.wake_coordinator());
        let panics = self.threads.drain(..).filter_map(|thread| thread.join().err()).count();
        let has_monitor_panicked = self.monitor.as_mut().is_some_and(Monitor::stop);
        self.admin.lock().close_drives();
        if has_monitor_panicked || panics > 0 { Err(Cause::Panicked.into()) } else { Ok(()) }
    }

    fn join(&mut self) -> Result<(), NodeError> {
        let stopped = self.stop_serving();
        let threads = self.admin.lock().take_threads();
        let panics = threads.into_iter().filter_map(|thread| thread.join().err()).count();
        if panics > 0 { Err(Cause::Panicked.into()) } else { stopped }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // A panic has been printed already, and `stop` is for those who want it as an error.
        let _ = self.join();
    }
}

impl std::fmt::Debug for Node {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Node").field("addresses", &self.addresses).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::time::Duration;

    use super::*;
    use nvmerail_proto::config::ShardAssignment;
    use nvmerail_proto::wire::{Remote, Reply};
    use nvmerail_server::{ConnectionId, Fetch, Sink, Transport};
    use nvmerail_sys::host::wake::Watch;
    use nvmerail_sys::memory::Slice;

    /// Panics once, on whichever worker polls it first after the flag is set.
    struct Panicking(Arc<AtomicBool>);

    impl Transport for Panicking {
        fn poll(&mut self, _: Instant, _: &mut dyn Sink) -> bool {
            assert!(!self.0.swap(false, Ordering::Relaxed), "a planted panic");
            false
        }

        fn send(&mut self, _: ConnectionId, _: &Reply<'_>, _: Option<Slice>, _: Remote) {}

        fn fetch(&mut self, _: ConnectionId, _: Fetch, _: Remote) {}

        fn flush(&mut self, _: Instant) -> bool {
            false
        }

        fn expire(&mut self, _: Instant, _: Duration) {}

        fn watch<'a>(&'a self, _: &mut Watch<'a>) -> bool {
            true
        }
    }

    #[test]
    fn one_worker_s_panic_ends_every_thread_and_frees_the_drives() {
        let folder = tempfile::tempdir().unwrap();
        let config = Scaffold::new().drive_size(16 << 20).shards(2).create(folder.path()).unwrap();
        let trigger = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&trigger);
        let node = start_local(
            &config,
            Arc::new(move |_: &ShardAssignment, _| {
                vec![Box::new(Panicking(Arc::clone(&flag))) as Box<dyn Transport>]
            }),
        )
        .unwrap();
        trigger.store(true, Ordering::Relaxed);
        let deadline = Instant::now() + Duration::from_secs(60);
        while !node.threads.iter().all(JoinHandle::is_finished) {
            assert!(Instant::now() < deadline, "a thread went on");
            std::thread::sleep(Duration::from_millis(10));
        }
        assert!(!node.is_running() && node.stop().unwrap_err().to_string().contains("panicked"));
        Checker::open(&config).unwrap();
    }
}
