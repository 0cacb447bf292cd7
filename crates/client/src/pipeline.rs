//! The client itself, and the submit and wait calls that all others are built on.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::job::Job;
use crate::network::Network;
use crate::operation::check_value_size;
use crate::routes::Routes;
use crate::{Buffer, Completion, Error, ErrorKind, Operation, Options};
use nvmerail_net::Dialer;
use nvmerail_proto::config::{Address, ClusterMap};

/// How long a wait polls before it sleeps. A drive may finish a whole queue at once, and would stand idle while the client woke.
const SPIN: Duration = Duration::from_millis(1);
/// Writes wait for a commit, beside which a wake-up is short, and whose work may need this CPU.
const SPIN_FOR_WRITES: Duration = Duration::from_micros(50);
/// How late a sleep may end.
const OVERSLEEP: Duration = Duration::from_micros(500);

/// Connections to a node, or to all nodes of its cluster. It may move between threads; give each
/// thread its own.
///
/// Each operation goes to its key's shard, over the worker and the NIC that have the least
/// outstanding. A broken connection fails the operations that were on it, and is made again by a
/// short-lived thread while the others carry the load.
pub struct Client {
    pub(super) routes: Routes,
    pub(super) staging: Option<Buffer>,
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
        Self::connect_over(Arc::new(Dialer::new(options.token.clone(), options.rdma)), address, &options)
    }

    #[doc(hidden)]
    pub fn connect_over(network: Arc<dyn Network>, seed: Address, options: &Options) -> Result<Self, Error> {
        Ok(Self { routes: Routes::connect(network, seed, options)?, staging: None, idle: Duration::ZERO })
    }

    /// The map that the client has learnt. A node that has no map file makes its own.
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
        buffers.first().map_or(Ok(()), |buffer| self.routes.register(buffer))?;
        Ok(buffers)
    }

    /// The operations that can be in flight on all connections together. [`submit`](Self::submit)
    /// waits while those of its key's shard are full.
    pub fn max_in_flight(&self) -> usize {
        self.routes.shards.iter().map(|remote| remote.credits).sum()
    }

    /// The submitted operations whose completions have not been taken yet.
    pub fn outstanding(&self) -> usize {
        self.routes.done.pipelined.len() + self.routes.unfinished()
    }

    /// Whether an operation is waiting for a connection.
    #[doc(hidden)]
    pub fn has_parked(&self) -> bool {
        self.routes.parked > 0
    }

    /// Starts an operation. It ends in exactly one [`Completion`], which also reports any error.
    ///
    /// Operations in flight together run in no particular order. They leave in batches: at the
    /// next [`flush`](Self::flush), or when [`poll`](Self::poll) or [`wait`](Self::wait) has no
    /// completion left to hand out.
    pub fn submit(&mut self, operation: Operation<'_>) {
        self.start(operation, false);
    }

    /// Sends what has been submitted, and takes in what has arrived, without waiting.
    pub fn flush(&mut self) {
        self.routes.pump(self.routes.network.now());
    }

    /// The next completion, if one is ready.
    pub fn poll(&mut self) -> Option<Completion> {
        if self.routes.done.pipelined.is_empty() {
            self.flush();
        }
        self.routes.done.pipelined.pop_front()
    }

    /// Waits for the next completion. `None` means that nothing is outstanding.
    pub fn wait(&mut self) -> Option<Completion> {
        self.drive_until(|routes| !routes.done.pipelined.is_empty() || routes.unfinished() == 0);
        self.routes.done.pipelined.pop_front()
    }

    /// Waits for the next completion, but not past `deadline`, which it meets by polling.
    #[doc(hidden)]
    pub fn wait_until(&mut self, deadline: Instant) -> Option<Completion> {
        self.drive(Some(deadline), |routes| !routes.done.pipelined.is_empty());
        self.routes.done.pipelined.pop_front()
    }

    /// Runs one operation to its end. The completions of others stay queued.
    #[doc(hidden)]
    pub fn call(&mut self, operation: Operation<'_>) -> Completion {
        self.start(operation, true);
        self.drive_until(|routes| !routes.done.blocking.is_empty());
        self.routes.done.blocking.remove(0)
    }

    pub(super) fn call_all<'a>(
        &mut self,
        operations: impl Iterator<Item = Operation<'a>>,
    ) -> Vec<Completion> {
        let count = operations.map(|operation| self.start(operation, true)).count();
        self.drive_until(|routes| routes.done.blocking.len() == count);
        std::mem::take(&mut self.routes.done.blocking)
    }

    fn start(&mut self, operation: Operation<'_>, is_blocking: bool) {
        let (checked, job) = (operation.check(), Job::new(operation, is_blocking));
        if let Err(error) = checked {
            let shard = self.routes.shard_of(&job);
            return self.routes.done.push(job, Err(error), shard, None);
        }
        self.drive_until(|routes| routes.has_capacity_for(&job));
        let now = self.routes.network.now();
        self.routes.poll_dials(now);
        self.routes.send(job, now);
    }

    fn drive_until(&mut self, is_reached: impl Fn(&Routes) -> bool) {
        self.drive(None, is_reached);
    }

    fn drive(&mut self, deadline: Option<Instant>, is_reached: impl Fn(&Routes) -> bool) {
        let (mut quiet_since, mut is_late) = (None, false);
        while !is_late && !is_reached(&self.routes) {
            let now = self.routes.network.now();
            let left = deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(now));
            is_late = left.is_zero();
            if self.routes.pump(now) || is_late {
                self.idle += quiet_since.take().map_or(Duration::ZERO, |since| now - since);
            } else if self.has_spun_enough(now - *quiet_since.get_or_insert(now)) && left > OVERSLEEP {
                self.routes.sleep(now, left - OVERSLEEP);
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
