//! The client itself: its connections, and the submit and wait calls that all others are built on.

use std::collections::VecDeque;
use std::fmt;
use std::time::{Duration, Instant};

use super::connection::{Connection, Finished};
use super::network::Network;
use super::operation::check_value_size;
use super::options::Spread;
use super::{Buffer, Completion, Error, ErrorKind, Operation, Options};
use crate::config::Address;
use crate::host::wake::Watch;
use crate::limits::narrow;
use crate::transport::{Dialer, LinkError};

/// How long a wait polls before it sleeps.
const SPIN: Duration = Duration::from_micros(100);
/// A connection unused for this long is checked before use: a write sent to a node that has
/// restarted would be in doubt for no reason.
const STALE: Duration = Duration::from_millis(1);
const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const LAST_BACKOFF: Duration = Duration::from_secs(1);

/// The way to one worker.
struct Route {
    worker: Option<u16>,
    connection: Option<Connection>,
    redial_at: Instant,
    backoff: Duration,
}

#[derive(Default)]
struct Done {
    pipelined: VecDeque<Completion>,
    blocking: Option<Completion>,
}

impl Done {
    fn push(&mut self, Finished { completion, is_blocking }: Finished) {
        if is_blocking { self.blocking = Some(completion) } else { self.pipelined.push_back(completion) }
    }
}

/// Connections to one node. It may move between threads; give each thread its own.
///
/// A broken connection fails the operations that were on it, and is made again when next needed.
pub struct Client {
    address: Address,
    pub(super) timeout: Duration,
    network: Box<dyn Network>,
    routes: Vec<Route>,
    turn: usize,
    done: Done,
    pub(super) staging: Option<Buffer>,
}

impl Client {
    /// Connects to a node that has no token, at a URL such as `rdma://192.0.2.1:7400`.
    pub fn connect(url: &str) -> Result<Self, Error> {
        Self::connect_with(url, Options::new())
    }

    /// Connects with a token, a timeout or other [`Options`].
    pub fn connect_with(url: &str, options: Options) -> Result<Self, Error> {
        let address = url.parse().map_err(|error| Error::new(ErrorKind::Invalid, format!("{error}")))?;
        Self::connect_over(Box::new(Dialer::new(options.token.clone(), options.rdma)), address, &options)
    }

    pub(crate) fn connect_over(
        network: Box<dyn Network>,
        address: Address,
        options: &Options,
    ) -> Result<Self, Error> {
        let Options { timeout, spread, .. } = *options;
        let mut client = Self {
            address,
            timeout,
            network,
            routes: Vec::new(),
            turn: 0,
            done: Done::default(),
            staging: None,
        };
        let workers =
            client.add_route(if let Spread::OneWorker(worker) = spread { worker } else { Some(0) })?;
        if spread == Spread::EveryWorker {
            (1..workers).try_for_each(|worker| client.add_route(Some(narrow(worker))).map(drop))?;
        }
        Ok(client)
    }

    fn add_route(&mut self, worker: Option<u16>) -> Result<usize, Error> {
        self.routes.push(Route {
            worker,
            connection: None,
            redial_at: self.network.now(),
            backoff: FIRST_BACKOFF,
        });
        self.dial(self.routes.len() - 1)
    }

    /// Returns how many workers the node has.
    fn dial(&mut self, route: usize) -> Result<usize, Error> {
        let route = &mut self.routes[route];
        match self.network.dial(&self.address, route.worker, self.network.now() + self.timeout) {
            Ok((link, welcome)) => {
                route.connection.insert(Connection::new(link, welcome.credits)).last_polled =
                    self.network.now();
                route.backoff = FIRST_BACKOFF;
                Ok(welcome.workers)
            }
            Err(error) => {
                route.redial_at = self.network.now() + route.backoff;
                route.backoff = LAST_BACKOFF.min(route.backoff * 2);
                Err(Error::from_link(&self.address, &error))
            }
        }
    }

    fn connections(&self) -> impl Iterator<Item = &Connection> {
        self.routes.iter().filter_map(|route| route.connection.as_ref())
    }

    /// Allocates `count` buffers of `len` bytes, on hugepages where there are some, and registers
    /// them with the NIC. That is slow, so do it once and reuse them.
    pub fn buffers(&mut self, count: usize, len: usize) -> Result<Vec<Buffer>, Error> {
        check_value_size(len as u64)?;
        let buffers =
            Buffer::allocate(count, len).map_err(|error| Error::new(ErrorKind::Memory, error.to_string()))?;
        for connection in self.routes.iter_mut().filter_map(|route| route.connection.as_mut()) {
            let registered =
                buffers.first().map_or(Ok(()), |buffer| connection.link.register(buffer.region()));
            registered.map_err(|error| Error::from_link(&self.address, &error))?;
        }
        Ok(buffers)
    }

    /// The operations that can be in flight before [`submit`](Self::submit) has to wait.
    pub fn max_in_flight(&self) -> usize {
        self.connections().map(Connection::credits).sum()
    }

    /// The submitted operations whose completions have not been taken yet.
    pub fn outstanding(&self) -> usize {
        self.done.pipelined.len() + self.connections().map(Connection::in_flight).sum::<usize>()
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
        self.pump(self.network.now());
    }

    /// The next completion, if one is ready.
    pub fn poll(&mut self) -> Option<Completion> {
        if self.done.pipelined.is_empty() {
            self.flush();
        }
        self.done.pipelined.pop_front()
    }

    /// Waits for the next completion. `None` means that nothing is outstanding.
    pub fn wait(&mut self) -> Option<Completion> {
        self.drive_until(|client| !client.done.pipelined.is_empty() || client.outstanding() == 0);
        self.done.pipelined.pop_front()
    }

    /// Runs one operation to its end. The completions of others stay queued.
    pub(crate) fn call(&mut self, operation: Operation<'_>) -> Completion {
        self.start(operation, true);
        self.drive_until(|client| client.done.blocking.is_some());
        self.done.blocking.take().expect("that is what was waited for")
    }

    fn start(&mut self, operation: Operation<'_>, is_blocking: bool) {
        let chosen = operation.check().and_then(|()| self.choose_route());
        let ready = chosen.and_then(|route| {
            let connection = self.routes[route].connection.as_mut().expect("a chosen route is connected");
            let registered =
                operation.buffer.as_ref().map_or(Ok(()), |buffer| connection.link.register(buffer.region()));
            registered.map(|()| connection).map_err(|error| Error::from_link(&self.address, &error))
        });
        match ready {
            Ok(connection) => connection.submit(operation, is_blocking, self.timeout, self.network.now()),
            Err(error) => {
                let completion =
                    Completion { tag: operation.tag, buffer: operation.buffer, result: Err(error) };
                self.done.push(Finished { completion, is_blocking });
            }
        }
    }

    /// The connection with the least in flight. Equals take turns.
    fn choose_route(&mut self) -> Result<usize, Error> {
        loop {
            let now = self.network.now();
            self.reconnect(now)?;
            let count = self.routes.len();
            let load = |route: usize| {
                let connection = self.routes[route].connection.as_ref()?;
                (connection.in_flight() < connection.credits()).then(|| (connection.in_flight(), route))
            };
            let open = (1..=count).filter_map(|step| load((self.turn + step) % count));
            let Some((in_flight, route)) = open.min_by_key(|(in_flight, _)| *in_flight) else {
                self.drive_until(|client| {
                    client.connections().map(Connection::in_flight).sum::<usize>()
                        < client.max_in_flight().max(1)
                });
                continue;
            };
            self.turn = route;
            if let Some(connection) = &mut self.routes[route].connection
                && in_flight == 0
                && now.saturating_duration_since(connection.last_polled) > STALE
            {
                connection.link.arm();
                self.pump(now);
            }
            if self.routes[route].connection.is_some() {
                return Ok(route);
            }
        }
    }

    /// Redials what is due. It fails, after waiting out the backoff, only if nothing is connected.
    fn reconnect(&mut self, now: Instant) -> Result<(), Error> {
        for route in 0..self.routes.len() {
            let Route { connection: None, redial_at, .. } = self.routes[route] else { continue };
            if self.connections().next().is_none() {
                self.network.pause(redial_at.saturating_duration_since(now));
                self.dial(route)?;
            } else if now >= redial_at {
                // The others carry the load until it works.
                let _ = self.dial(route);
            }
        }
        Ok(())
    }

    fn pump(&mut self, now: Instant) -> bool {
        let mut moved = false;
        for route in 0..self.routes.len() {
            let Some(connection) = &mut self.routes[route].connection else { continue };
            if connection.in_flight() == 0 && now.saturating_duration_since(connection.last_polled) <= STALE {
                continue;
            }
            moved |= connection.poll(now, |finished| self.done.push(finished)).unwrap_or_else(|error| {
                self.close(route, &error);
                true
            });
        }
        moved
    }

    fn close(&mut self, route: usize, cause: &LinkError) {
        if let Some(connection) = self.routes[route].connection.take() {
            connection.close(&self.address, cause, |finished| self.done.push(finished));
        }
    }

    fn drive_until(&mut self, is_reached: impl Fn(&Self) -> bool) {
        let mut quiet_since = None;
        while !is_reached(self) {
            let now = self.network.now();
            if self.pump(now) {
                quiet_since = None;
            } else if now - *quiet_since.get_or_insert(now) > SPIN {
                self.sleep(now);
            }
        }
    }

    fn sleep(&mut self, now: Instant) {
        let is_busy = |connection: &&mut Connection| connection.in_flight() > 0;
        let busy = self.routes.iter_mut().filter_map(|route| route.connection.as_mut()).filter(is_busy);
        busy.for_each(|connection| connection.link.arm());
        if self.pump(now) {
            return;
        }
        let mut watch = Watch::default();
        self.connections()
            .filter(|connection| connection.in_flight() > 0)
            .for_each(|connection| connection.link.watch(&mut watch));
        if let Some(deadline) = self.connections().filter_map(Connection::deadline).min() {
            watch.sleep(deadline.saturating_duration_since(now));
        }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("address", &self.address).finish_non_exhaustive()
    }
}
