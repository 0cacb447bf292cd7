//! The client itself, and the submit and wait calls that all others are built on.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::cluster_view::ClusterView;
use crate::job::Job;
use crate::network::Network;
use crate::operation::check_value_size;
use crate::routes::Routes;
use crate::{Buffer, Completion, Error, ErrorKind, Operation, Options};
use nvmerail_proto::config::{Address, ClusterMap, ShardAssignment};
use nvmerail_proto::limits::CHUNK;
use nvmerail_proto::os_error::explain;
use nvmerail_sys::host::fork::NotInherited;
use nvmerail_sys::host::wake::{Readiness, Watch};

/// How long a wait polls before it sleeps. A drive may finish a whole queue at once, and would stand idle while the client woke.
const SPIN: Duration = Duration::from_millis(1);
/// Writes wait for a commit, beside which a wake-up is short, and whose work may need this CPU.
const SPIN_FOR_WRITES: Duration = Duration::from_micros(50);
/// How late a sleep may end.
const OVERSLEEP: Duration = Duration::from_micros(500);
/// How often a call that waits asks whether it has been interrupted.
pub(super) const INTERRUPT_INTERVAL: Duration = Duration::from_millis(50);
const WORKERS_FOR_A_FILE: usize = 8;

type Interrupt = Box<dyn Fn() -> bool + Send>;

/// Connections to a node, or to all nodes of its cluster. It may move between threads; give each
/// thread its own.
///
/// Each operation goes to its key's shard, over the worker and the NIC that have the least
/// outstanding. If its slot has moved, it follows. A broken connection fails the operations that were on it, and is made again by a
/// short-lived thread while the others carry the load.
///
/// A child of `fork` may go on using it. There it starts with no operation outstanding, and makes connections of
/// its own. Those cannot be `rdma://` if the parent has used that.
pub struct Client {
    pub(super) routes: NotInherited<Routes>,
    pub(super) staging: Option<Buffer>,
    options: Options,
    readiness: Option<Readiness>,
    /// With when it is to be asked next.
    interrupt: Option<(Interrupt, Instant)>,
    /// The time that it has waited with nothing to do.
    #[doc(hidden)]
    pub idle: Duration,
}

impl Client {
    /// Connects to a node that has no token, at a URL such as `rdma://192.0.2.1:7400`, and to the
    /// rest of its cluster. Other nodes may be down.
    pub fn connect(url: &str) -> Result<Self, Error> {
        Self::connect_with(url, Options::new())
    }

    /// Connects with a token, a timeout or other [`Options`].
    pub fn connect_with(url: &str, options: Options) -> Result<Self, Error> {
        let address = url.parse().map_err(|error| Error::new(ErrorKind::Invalid, format!("{error}")))?;
        Self::connect_over(Arc::new(options.dialer()), address, &options)
    }

    #[doc(hidden)]
    pub fn connect_over(network: Arc<dyn Network>, seed: Address, options: &Options) -> Result<Self, Error> {
        Ok(Self::over(Routes::connect(network, seed, options)?, options))
    }

    /// A client of a shard's cluster, which `seed` leads to that shard. It has no connection yet.
    #[doc(hidden)]
    pub fn with_map(
        network: Arc<dyn Network>,
        ShardAssignment { map, number: home, version }: &ShardAssignment,
        seed: Address,
        options: &Options,
    ) -> Result<Self, Error> {
        let cluster = ClusterView::of(ClusterMap::clone(map), *version, seed, *home);
        Ok(Self::over(Routes::new(network, cluster, options.interfaces()?, options)?, options))
    }

    fn over(routes: Routes, options: &Options) -> Self {
        let (routes, options) = (NotInherited::new(routes), options.clone());
        Self { routes, staging: None, options, readiness: None, interrupt: None, idle: Duration::ZERO }
    }

    /// A second client of the same cluster, for another thread. It connects when it is first used, and
    /// can use the buffers of this one without registering them again.
    pub fn try_clone(&self) -> Result<Self, Error> {
        self.try_clone_with(&self.options)
    }

    /// The same, with enough connections for the parts of one file.
    pub(super) fn try_clone_for_a_file(&self) -> Result<Self, Error> {
        self.try_clone_with(&self.options.clone().workers(WORKERS_FOR_A_FILE))
    }

    fn try_clone_with(&self, options: &Options) -> Result<Self, Error> {
        let Routes { network, cluster, nics, .. } = &*self.routes;
        let network = match self.routes.is_inherited() {
            true => Arc::new(self.options.dialer()),
            false => Arc::clone(network),
        };
        Ok(Self::over(Routes::new(network, cluster.clone(), nics.clone(), options)?, options))
    }

    /// Comes before anything that could touch a connection, since those of a parent must be left alone.
    fn leave_parent(&mut self) -> Result<(), Error> {
        if self.routes.is_inherited() {
            *self = Self { interrupt: self.interrupt.take(), ..self.try_clone()? };
        }
        Ok(())
    }

    /// Has the blocking calls ask `is_interrupted` every 50 ms, and fail as [cancelled](Self::cancel) for as
    /// long as it says so.
    pub fn interrupt_when(&mut self, is_interrupted: impl Fn() -> bool + Send + 'static) {
        self.interrupt = Some((Box::new(is_interrupted), self.routes.network.now() + INTERRUPT_INTERVAL));
    }

    pub(super) fn is_interrupted(&mut self) -> bool {
        let Some((is_interrupted, due)) = &mut self.interrupt else { return false };
        let now = self.routes.network.now();
        if now < *due || is_interrupted() {
            return now >= *due;
        }
        *due = now + INTERRUPT_INTERVAL;
        false
    }

    /// The map that the client has last learnt. A node that is in no cluster makes its own.
    pub fn map(&self) -> &ClusterMap {
        &self.routes.cluster.map
    }

    /// Why connections are missing: an error for each NIC and shard whose last dial failed.
    pub fn connection_errors(&self) -> Vec<Error> {
        self.routes.dial_errors().cloned().collect()
    }

    /// Allocates `count` buffers of `len` bytes, on hugepages where there are some, and registers
    /// them with the NIC. That is slow, so do it once and reuse them.
    pub fn buffers(&mut self, count: usize, len: usize) -> Result<Vec<Buffer>, Error> {
        check_value_size(len as u64)?;
        let buffers =
            Buffer::allocate(count, len).map_err(|error| Error::new(ErrorKind::Memory, error.to_string()))?;
        buffers.first().map_or(Ok(()), |buffer| self.register(buffer))?;
        Ok(buffers)
    }

    /// Registers [memory of your own](Buffer::from_raw_parts) with the NIC now, which its first operation would
    /// otherwise do. The registration covers every buffer that is split from it, and ends with the last of them.
    pub fn register(&mut self, buffer: &Buffer) -> Result<(), Error> {
        self.leave_parent()?;
        self.routes.register(buffer)
    }

    /// The operations that can be in flight on all connections together. [`submit`](Self::submit)
    /// waits while those of its key's shard are full.
    pub fn max_in_flight(&self) -> usize {
        self.routes.shards.iter().map(|remote| remote.credits).sum()
    }

    /// The submitted operations whose completions have not been taken yet.
    pub fn outstanding(&self) -> usize {
        if self.routes.is_inherited() {
            0
        } else {
            self.routes.done.pipelined.len() + self.routes.unfinished()
        }
    }

    /// Whether an operation is waiting for a connection, or for a newer map.
    #[doc(hidden)]
    pub fn has_parked(&self) -> bool {
        self.routes.parked > 0 || !self.routes.done.diverted.is_empty()
    }

    /// Starts an operation. It ends in exactly one [`Completion`], which also reports any error.
    ///
    /// Operations in flight together run in no particular order. They leave in batches: at the
    /// next [`flush`](Self::flush), or when [`poll`](Self::poll) or [`wait`](Self::wait) has no
    /// completion left to hand out.
    pub fn submit(&mut self, operation: Operation<'_>) {
        self.start(operation, false);
    }

    /// Whether [`submit`](Self::submit) would take an operation on this key without waiting.
    pub fn has_room_for(&self, key: &[u8]) -> bool {
        self.routes.is_inherited() || self.routes.has_capacity_at(self.map().shard_of(key))
    }

    /// Sends what has been submitted, and takes in what has arrived, without waiting.
    pub fn flush(&mut self) {
        if !self.routes.is_inherited() {
            let now = self.routes.network.now();
            self.routes.pump(now);
        }
    }

    fn next_completion(&mut self) -> Option<Completion> {
        if self.routes.is_inherited() { None } else { self.routes.done.pipelined.pop_front() }
    }

    /// The next completion, if one is ready.
    pub fn poll(&mut self) -> Option<Completion> {
        if self.routes.done.pipelined.is_empty() {
            self.flush();
        }
        self.next_completion()
    }

    /// Waits for the next completion. `None` means that nothing is outstanding.
    pub fn wait(&mut self) -> Option<Completion> {
        self.drive(None, |routes| !routes.done.pipelined.is_empty() || routes.unfinished() == 0);
        self.next_completion()
    }

    /// The same, but `None` may also mean that `limit` has passed. The operations then go on.
    pub fn wait_timeout(&mut self, limit: Duration) -> Option<Completion> {
        let deadline = self.routes.network.now().checked_add(limit);
        self.drive(deadline, |routes| !routes.done.pipelined.is_empty() || routes.unfinished() == 0);
        self.next_completion()
    }

    /// Waits for the next completion, but not past `deadline`, which it meets by polling.
    #[doc(hidden)]
    pub fn wait_until(&mut self, deadline: Instant) -> Option<Completion> {
        self.drive(Some(deadline), |routes| !routes.done.pipelined.is_empty());
        self.next_completion()
    }

    /// Arms a descriptor for an event loop, and returns it. It becomes readable when the client needs to be
    /// [polled](Self::poll).
    ///
    /// Call this again before each wait, after all submissions and polls. The descriptor stays the same.
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>, Error> {
        self.leave_parent()?;
        let failed = |cause| {
            Error::new(
                ErrorKind::Io,
                format!("cannot watch the client's connections {}", explain(&cause, &[])),
            )
        };
        let readiness = self.readiness.take().map_or_else(Readiness::new, Ok).map_err(failed)?;
        let (readiness, now) = (self.readiness.insert(readiness), self.routes.network.now());
        self.routes.dialing.waker.clear();
        let set = if !self.routes.arm(now) || !self.routes.done.pipelined.is_empty() {
            readiness.set(&Watch::default(), Some(Duration::ZERO))
        } else {
            let (mut watch, limit) = self.routes.watch(now);
            self.routes.dialing.waker.watch(&mut watch);
            readiness.set(&watch, (self.routes.unfinished() > 0).then_some(limit))
        };
        set.map_err(failed)?;
        Ok(Readiness::as_fd(readiness))
    }

    /// Gives up the operations whose tags `is_chosen` picks. Each still ends in a completion, and soon: a read as
    /// [`ErrorKind::Cancelled`], and a write that has left as [`ErrorKind::OutcomeUnknown`].
    ///
    /// It closes the connections that they are on. Other reads on those are sent again, but other writes end
    /// as "outcome unknown" too.
    pub fn cancel(&mut self, is_chosen: impl Fn(u64) -> bool) {
        if !self.routes.is_inherited() {
            let now = self.routes.network.now();
            self.routes.cancel(now, |job| is_chosen(job.tag));
        }
    }

    /// Runs one operation to its end. The completions of others stay queued.
    #[doc(hidden)]
    pub fn call(&mut self, operation: Operation<'_>) -> Completion {
        self.start(operation, true);
        self.next_blocking()
    }

    /// Runs operations together, and returns their completions in the same order, each tagged with its place.
    pub fn call_all<'a>(&mut self, operations: impl IntoIterator<Item = Operation<'a>>) -> Vec<Completion> {
        self.call_rest(0, operations)
    }

    /// Sends the operation at place `tag` of a batch, before the others are known. It waits only if there is no room.
    #[doc(hidden)]
    pub fn call_ahead(&mut self, tag: u64, operation: Operation<'_>) {
        self.start(operation.tag(tag), true);
        self.flush();
    }

    /// Ends a batch, of which `count` operations have been [sent ahead](Self::call_ahead).
    #[doc(hidden)]
    pub fn call_rest<'a>(
        &mut self,
        mut count: u64,
        operations: impl IntoIterator<Item = Operation<'a>>,
    ) -> Vec<Completion> {
        for operation in operations {
            // Its CRCs take long enough for the node to start on those before it.
            if operation.op.is_put() && operation.length >= CHUNK as u64 {
                self.flush();
            }
            self.start(operation.tag(count), true);
            count += 1;
        }
        let mut all = Vec::from_iter((0..count).map(|_| self.next_blocking()));
        all.sort_unstable_by_key(|done| done.tag);
        all
    }

    /// One must have been started.
    fn next_blocking(&mut self) -> Completion {
        self.drive(None, |routes| !routes.done.blocking.is_empty());
        self.routes.done.blocking.pop().expect("it was waited for")
    }

    pub(super) fn start(&mut self, operation: Operation<'_>, is_blocking: bool) {
        let (mut checked, job) =
            (self.leave_parent().and(operation.check()), Job::new(operation, is_blocking));
        if checked.is_ok() {
            self.drive(None, |routes| routes.has_capacity_at(routes.shard_of(&job)));
            checked = if is_blocking && self.is_interrupted() { Err(Error::cancelled()) } else { Ok(()) };
        }
        if let Err(error) = checked {
            let shard = self.routes.shard_of(&job);
            return self.routes.done.complete(job, Err(error), shard, None);
        }
        let now = self.routes.network.now();
        self.routes.poll_dials(now);
        self.routes.send(job, now);
    }

    pub(super) fn drive(&mut self, deadline: Option<Instant>, is_reached: impl Fn(&Routes) -> bool) {
        let (mut quiet_since, mut is_late) = (None, self.routes.is_inherited());
        let longest = if self.interrupt.is_some() { INTERRUPT_INTERVAL } else { Duration::MAX };
        while !is_late && !is_reached(&self.routes) {
            let now = self.routes.network.now();
            if self.is_interrupted() {
                self.routes.cancel(now, |job| job.is_blocking);
            }
            let left = deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(now));
            is_late = left.is_zero();
            if self.routes.pump(now) || is_late {
                self.idle += quiet_since.take().map_or(Duration::ZERO, |since| now - since);
            } else if self.has_spun_enough(now - *quiet_since.get_or_insert(now)) && left > OVERSLEEP {
                self.routes.sleep(now, longest.min(left - OVERSLEEP), &is_reached);
            }
        }
        // The last look before a sleep may have been the one that found something.
        self.idle += quiet_since.map_or(Duration::ZERO, |since| self.routes.network.now() - since);
    }

    fn has_spun_enough(&self, quiet: Duration) -> bool {
        quiet > SPIN || (quiet > SPIN_FOR_WRITES && self.routes.awaits_only_writes())
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("address", &self.routes.cluster.seed).finish_non_exhaustive()
    }
}
